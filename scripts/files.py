"""Reads users' text and weights, and writes folders that appear whole or not at all."""

import json
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from safetensors import SafetensorError, safe_open


def read_text(path: Path) -> str:
    try:
        text = path.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError as error:
        raise ValueError(f"{path} is not UTF-8 text (byte {error.start}); save it as UTF-8") from None
    if "\0" in text:
        raise ValueError(f"{path} is not UTF-8 text (it has NUL bytes); save it as UTF-8")
    return text


def read_noted_tensors(path: Path, format: str, kind: str, writer: str) -> tuple[dict[str, Any], dict[str, Any]]:
    """The tensors and notes in one of Norn's small weight files. `kind` and `writer` name it in messages."""
    if not path.is_file():
        raise FileNotFoundError(f"there is no file {path}")
    try:
        with safe_open(path, "pt") as file:
            metadata, tensors = file.metadata() or {}, file.get_tensors()
    except SafetensorError as error:
        raise ValueError(f"{path} is truncated, or is not {kind}: {error}") from None
    if metadata.get("format") != format:
        raise ValueError(f"{path} is not {kind}; {writer} writes one")
    return tensors, json.loads(metadata["notes"])


def check_model_output(path: Path, overwrite: bool) -> None:
    if not path.exists() or (path.is_dir() and not any(path.iterdir())):
        return
    if not (path / "modeling_norn.py").is_file():
        raise FileExistsError(f"{path} exists and is not a Norn model; choose another output")
    if not overwrite:
        raise FileExistsError(f"{path} exists; pass --overwrite to replace it")


@contextmanager
def staged_model_folder(path: Path, overwrite: bool) -> Iterator[Path]:
    """Yields an empty folder that becomes `path` if the block ends without an error."""
    check_model_output(path, overwrite)
    path = path.resolve()
    path.parent.mkdir(parents=True, exist_ok=True)
    scratch = Path(tempfile.mkdtemp(prefix=f".{path.name}.", dir=path.parent))
    new, old = scratch / "new", scratch / "old"
    try:
        new.mkdir()
        yield new
        check_model_output(path, overwrite)
        if path.exists():
            path.rename(old)
        new.rename(path)
    finally:
        if old.exists() and not path.exists():
            old.rename(path)
        shutil.rmtree(scratch)
