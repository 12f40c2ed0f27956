"""Reads users' documents and weights, and writes model folders, replacing only what Norn wrote."""

import codecs
import hashlib
import io
import json
import re
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext
from pathlib import Path
from typing import Any, NamedTuple

from safetensors import SafetensorError, safe_open

from ...contents_norn import CARD, SETTINGS, WEIGHTS, is_card_or_licence, model_files, public_settings
from ...files_norn import locked, staged_folder
from . import formats
from .errors import how_to_install

STANDARD_INPUT = Path("-")
HIDDEN = (".", "~$")  # the second starts the file with which Office marks a document as open
PDF_HEADER = b"%PDF-"
LARGEST_DOCUMENT = 32 * 10**6  # bytes of text; about eight times what the default archive holds
STRAY_SHARE = 0.02  # of a text may be NULs, which logs and fixed-width exports leave
SEAL = re.compile(rb"\n<!-- written by Norn: ([0-9a-f ]*) -->\n")


class Document(NamedTuple):
    name: str
    text: str  # without the blank lines around it
    first_line: int | None = 1  # None where the text's lines are not the file's
    labels: Sequence[tuple[int, str]] = ()  # where in `text` each page, slide, sheet or section starts: (0, "page 1")
    warning: str | None = None  # about a part that could not be read
    title: str | None = None  # what the model is told that it is called, if not the last part of `name`

    @property
    def heading(self) -> str:
        """Stands above it in a prompt that holds several documents."""
        title = (self.title or Path(self.name).name).encode(errors="replace").decode()  # a name need not be UTF-8
        return f"File: {title}\n\n"

    def label_at(self, offset: int) -> str | None:
        return next((label for start, label in reversed(self.labels) if start <= offset), None)

    def where(self, offset: int) -> str:
        """Such as "notes.txt:12" or "report.pdf, page 3", for a character of `text`."""
        if self.first_line is not None:
            line = self.first_line + self.text.count("\n", 0, offset)
            return f"{self.name}:{line}"
        return f"{self.name}, {label}" if (label := self.label_at(offset)) else self.name


def parse_document(name: str, data: bytes) -> Document:
    """The name's ending gives the format, and any other file is text. A ValueError names the file and its fault."""
    if len(data) > (limit := _size_limit(name, data)):
        raise ValueError(f"{name} is over the limit of {limit // 10**6} MB for a document")
    if data and (suffix := _format(name, data)):
        return _joined(name, _sections(name, data, suffix))
    text = _decoded(name, data)
    return Document(name, text.strip("\n"), len(text) - len(text.lstrip("\n")) + 1)


def read_document(path: Path) -> Document:
    """A path of "-" is standard input."""
    name = "standard input" if path == STANDARD_INPUT else str(path)
    if path != STANDARD_INPUT and not path.exists():
        address = "; Norn opens no addresses, so download it first" if re.match(r"https?:", name) else ""
        raise FileNotFoundError(f"there is no file or folder {name}{address}")
    if path != STANDARD_INPUT and path.is_dir():
        raise IsADirectoryError(f"{name} is a folder, and this takes one file")
    with nullcontext(sys.stdin.buffer) if path == STANDARD_INPUT else path.open("rb") as file:
        head = file.read(len(PDF_HEADER))
        return parse_document(name, head + file.read(_size_limit(name, head)))


def read_text(path: Path) -> str:
    """As `read_document`, but a text file may be of any size and keeps its blank lines."""
    name, data = str(path), path.read_bytes()
    return parse_document(name, data).text if _format(name, data) else _decoded(name, data)


def encoding_of(name: str, data: bytes, whole: bool = True) -> str:
    """UTF-8, UTF-16, UTF-32 or Windows-1252. `whole` is False for a file's start, which may end inside a character."""
    try:
        codecs.getincrementaldecoder(unicode := json.detect_encoding(data))().decode(data, whole)
    except UnicodeDecodeError as error:
        from charset_normalizer import from_bytes

        if unicode == "utf-8" and _is_mostly_utf8(data):  # Windows-1252 would garble all its other accents
            raise ValueError(f"{name} is UTF-8 with a damaged byte at {error.start}; save it again as UTF-8") from None
        # Given more code pages to choose from, it misreads short texts.
        if unicode == "utf-8" and from_bytes(data, cp_isolation=["cp1252"]).best():
            return "cp1252"
        raise ValueError(f"{name} is not text in UTF-8, UTF-16 or Windows-1252; save it as UTF-8") from None
    return unicode


def is_binary(name: str, head: bytes) -> bool:
    """Neither text nor a format that Norn reads, to judge by its first bytes."""
    if _format(name, head) or b"\0" not in head:
        return False
    text = head.decode(json.detect_encoding(head), "replace")
    return "\0" in text and text.count("\0") + text.count("\ufffd") > STRAY_SHARE * len(text)


def _is_mostly_utf8(data: bytes) -> bool:
    text = data.decode("utf-8", "replace")
    return len(text) - len(text.encode("ascii", "ignore")) > 2 * text.count("\ufffd")


def _format(name: str, head: bytes) -> str | None:
    suffix = ".pdf" if head.startswith(PDF_HEADER) else Path(name).suffix.lower()  # a pipe has no name
    return suffix if suffix in formats.FORMATS else None


def _size_limit(name: str, head: bytes) -> int:
    return LARGEST_DOCUMENT if _format(name, head) in (None, *formats.WEB_PAGES) else formats.LARGEST_UNPACKED


def _decoded(name: str, data: bytes) -> str:
    if is_binary(name, data):
        raise ValueError(f"{name} is not text (it has NUL bytes), nor a PDF, Office, EPUB or HTML file")
    return io.TextIOWrapper(io.BytesIO(data), encoding=encoding_of(name, data)).read().replace("\0", "")


def _sections(name: str, data: bytes, suffix: str) -> list[formats.Section]:
    html = _decoded(name, data) if suffix in formats.WEB_PAGES else None
    try:
        if html is not None:
            return formats.web_page(html)
        return formats.pdf_pages(data) if suffix == ".pdf" else formats.office_sections(data, suffix)
    except ModuleNotFoundError:
        raise ValueError(f"{name} needs the documents extra. {how_to_install('documents')}") from None
    except formats.UnreadableError as error:
        raise ValueError(f"{name} {error}") from None
    except Exception as error:  # a parser can trip over a damaged file anywhere
        raise ValueError(f"{name} is damaged, or is not a {suffix} file") from error


def _joined(name: str, sections: list[formats.Section]) -> Document:
    texts, labels, length = [], [], 0
    for label, text, _ in sections:
        if text.strip():
            labels += [(length, label)] if label else []
            texts.append(text.strip("\n").rstrip())
            length += len(texts[-1]) + 2
    if length > LARGEST_DOCUMENT:
        raise ValueError(f"{name} holds more text than the limit of {LARGEST_DOCUMENT // 10**6} MB for a document")
    scanned = sum(section.scanned for section in sections)
    if scanned and not texts:
        raise ValueError(f"{name} is scanned: its pages are pictures, with no text. Run OCR on it first")
    warning = f"{name} has pictures with no text on {scanned} of its {len(sections)} pages, which were not read."
    return Document(name, "\n\n".join(texts), None, tuple(labels), warning if scanned else None)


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
    except OSError, ValueError, KeyError, TypeError:  # a damaged model may be replaced too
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
