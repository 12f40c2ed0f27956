"""Reads users' text and weights, and writes model folders, replacing only what Norn wrote."""

import hashlib
import io
import json
import re
import sys
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from pathlib import Path
from typing import Any, NamedTuple

from safetensors import SafetensorError, safe_open

from ...contents_norn import CARD, SETTINGS, WEIGHTS, is_card_or_licence, model_files, public_settings
from ...files_norn import locked, staged_folder

STANDARD_INPUT = Path("-")
LARGEST_DOCUMENT = 32 * 10**6  # bytes; about eight times what the default archive holds
SEAL = re.compile(rb"\n<!-- written by Norn: ([0-9a-f ]*) -->\n")


class Document(NamedTuple):
    name: str
    text: str  # without the blank lines around it
    first_line: int = 1


def read_text(path: Path) -> str:
    return _decoded(path.read_bytes(), str(path))


def read_document(path: Path) -> Document:
    """A path of "-" is standard input."""
    name = "standard input" if path == STANDARD_INPUT else str(path)
    with nullcontext(sys.stdin.buffer) if path == STANDARD_INPUT else path.open("rb") as file:
        data = file.read(LARGEST_DOCUMENT + 1)
    if len(data) > LARGEST_DOCUMENT:
        raise ValueError(f"{name} is over the limit of {LARGEST_DOCUMENT // 10**6} MB for a document")
    text = _decoded(data, name)
    return Document(name, text.strip("\n"), len(text) - len(text.lstrip("\n")) + 1)


def _decoded(data: bytes, name: str) -> str:
    try:
        text = io.TextIOWrapper(io.BytesIO(data), encoding="utf-8-sig").read()
    except UnicodeDecodeError as error:
        raise ValueError(f"{name} is not UTF-8 text (byte {error.start}); save it as UTF-8") from None
    if "\0" in text:
        raise ValueError(f"{name} is not UTF-8 text (it has NUL bytes); save it as UTF-8")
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
    if (path / "pyproject.toml").exists() and (path / "__init__.py").exists():
        raise FileExistsError(f"{path} is a source checkout, not a Norn model; choose another output")
    if not _is_norn_model(path):
        raise FileExistsError(f"{path} exists and is not a Norn model; choose another output")
    if not overwrite:
        raise FileExistsError(f"{path} exists; pass --overwrite to replace it")


@contextmanager
def claimed_model_folder(path: Path, overwrite: bool) -> Iterator[None]:
    """Held from before the work starts until the model is written, so that no other command shares its checkpoints."""
    path.resolve().parent.mkdir(parents=True, exist_ok=True)
    with locked(path):
        check_model_output(path, overwrite)
        yield


@contextmanager
def staged_model_folder(path: Path) -> Iterator[Path]:
    """Yields an empty folder, whose model takes the place of the one in the claimed `path`."""
    with staged_folder(path, _written_by_norn) as folder:
        yield folder
        for name in filter(SETTINGS.fullmatch, model_files(folder)):
            (folder / name).write_bytes(public_settings(folder / name))
        if (card := folder / CARD).exists():
            checksums = b" ".join(_checksum(folder / name) for name in filter(is_card_or_licence, model_files(folder)))
            card.write_bytes(SEAL.sub(b"", card.read_bytes()) + b"\n<!-- written by Norn: %s -->\n" % checksums)


def _is_norn_model(path: Path) -> bool:
    if not (path / "modeling_norn.py").is_file():
        return False
    try:
        return json.loads((path / "config.json").read_bytes())["model_type"] == "norn"
    except (OSError, ValueError, KeyError, TypeError):  # a damaged model may be replaced too
        return any(map(WEIGHTS.fullmatch, model_files(path)))


def _written_by_norn(folder: Path) -> list[str]:
    """Users edit cards and add licences, so those count only while they are as the card's seal says."""
    if not _is_norn_model(folder):
        return []
    seal = SEAL.search((folder / CARD).read_bytes()) if (folder / CARD).is_file() else None
    sealed = seal[1].split() if seal else []
    return [
        name
        for name in model_files(folder)
        if not is_card_or_licence(name) or ((folder / name).is_file() and _checksum(folder / name) in sealed)
    ]


def _checksum(path: Path) -> bytes:
    return hashlib.sha256(SEAL.sub(b"", path.read_bytes())).hexdigest()[:12].encode()
