"""Reads users' text, and writes folders that appear whole or not at all."""

import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path


def read_text(path: Path) -> str:
    try:
        text = path.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError as error:
        raise ValueError(f"{path} is not UTF-8 text (byte {error.start}); save it as UTF-8") from None
    if "\0" in text:
        raise ValueError(f"{path} is not UTF-8 text (it has NUL bytes); save it as UTF-8")
    return text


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
