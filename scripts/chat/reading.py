"""Reads the files and folders that a command was given, and says what it left out."""

import re
import sys
from pathlib import Path
from typing import Any

from ..common.files import STANDARD_INPUT, Document, read_document
from .terminal import note

PICTURE = re.compile(r"(?i)[^.].*\.(png|jpe?g|webp|gif|bmp|tiff?|avif)")


def read_documents(paths: list[Path] | None) -> list[Document]:
    """A file that was named and cannot be read is an error. An empty one is skipped, if there are others."""
    documents, empty = [], []
    for path in paths or []:
        if path != STANDARD_INPUT and path.is_dir():
            found = _read_folder(path)
            empty += [] if found else [f"{path} has no document in it"]
        else:
            document = _read_file(path)
            found = [document] if document.text.strip() else []
            empty += [] if found else [f"{document.name} is empty"]
        documents += found
    if empty and not documents:
        raise ValueError(empty[0])
    for remark in empty:
        note(f"{remark}.")
    return documents


def read_piped(paths: list[Path] | None) -> list[Document]:
    """What was piped to a command that takes its question from --prompt."""
    if sys.stdin is None or sys.stdin.isatty() or STANDARD_INPUT in (paths or ()):
        return []
    document = _read_file(STANDARD_INPUT)
    return [document] if document.text.strip() else []


def find_pictures(paths: list[Path] | None) -> list[Path]:
    """A folder's are in the order of their names, in which page 10 follows page 9."""

    def by_name(path: Path) -> list[Any]:
        return [int(part) if index % 2 else part for index, part in enumerate(re.split(r"(\d+)", path.name.lower()))]

    pictures = []
    for path in paths or []:
        if not path.exists():
            raise FileNotFoundError(f"there is no file {path}")
        inside = [each for each in path.iterdir() if PICTURE.fullmatch(each.name)] if path.is_dir() else [path]
        if not inside:
            raise ValueError(f"{path} has no picture in it")
        pictures += sorted(inside, key=by_name)
    return pictures


def _read_file(path: Path) -> Document:
    if (document := read_document(path)).warning:
        note(document.warning)
    return document


def _read_folder(path: Path) -> list[Document]:
    from ..common.folders import read_folder

    folder = read_folder(path)
    for refusal in folder.refusals:
        note(f"Skipped: {refusal}")
    for document in folder.documents:
        if document.warning:
            note(document.warning)
    skipped = ", ".join(f"{count:,} {reason}" for reason, count in sorted(folder.skipped.items()))
    count = len(folder.documents)
    note(f"{path}: {count:,} {'file' if count == 1 else 'files'} to read{f'; skipped {skipped}' if skipped else ''}.")
    return folder.documents
