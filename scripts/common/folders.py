"""Reads the documents in a folder, and counts what it leaves out."""

import os
import re
from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

from pathspec import GitIgnoreSpec

from .files import HIDDEN, LARGEST_DOCUMENT, Document, is_binary, read_document

HEAD = 8192  # bytes that tell a binary file from a text
Rules = list[tuple[Path, GitIgnoreSpec]]  # each .gitignore and its folder, the nearest first


@dataclass
class Folder:
    documents: list[Document] = field(default_factory=list)
    skipped: Counter[str] = field(default_factory=Counter)  # by reason; a folder that is left out counts once
    refusals: list[str] = field(default_factory=list)  # why each unreadable file was


def read_folder(root: Path) -> Folder:
    """In the order of the files' names. One that cannot be read does not stop the others."""
    folder, size = Folder(), 0
    for path, reason in _entries(root, _rules_above(root.resolve())):
        try:
            if reason or _is_binary_file(path):
                folder.skipped[reason or "binary"] += 1
            elif (document := read_document(path)).text.strip():
                folder.documents.append(document._replace(title=path.relative_to(root).as_posix()))
                size += len(document.text)
            else:
                folder.skipped["empty"] += 1
        except (OSError, ValueError) as error:
            folder.skipped["unreadable"] += 1
            folder.refusals.append(str(error))
        if size > LARGEST_DOCUMENT:
            raise ValueError(f"{root} holds more text than the limit of {LARGEST_DOCUMENT // 10**6} MB; name a part")
    return folder


def _entries(folder: Path, rules: Rules) -> Iterator[tuple[Path, str | None]]:
    """Each file, and the reason to skip it if there is one."""
    real = folder.resolve()
    rules = _rules_of(real) + rules
    for path in sorted(folder.iterdir()):
        if path.name.startswith(HIDDEN):
            yield path, "hidden"
        elif path.is_symlink():  # it could lead to any file on the machine
            yield path, "linked"
        elif _is_ignored(real / path.name, rules):
            yield path, "ignored"
        elif path.is_dir() and os.access(path, os.R_OK | os.X_OK):
            yield from _entries(path, rules)
        else:
            yield path, None if path.is_file() else "unreadable"


def _rules_of(folder: Path) -> Rules:
    if not (file := folder / ".gitignore").is_file():
        return []
    spec = GitIgnoreSpec([])
    for line in file.read_text("utf-8-sig", "replace").splitlines():
        with suppress(ValueError, re.error):  # git passes over a pattern that it cannot read
            spec += GitIgnoreSpec.from_lines([line])
    return [(folder, spec)]


def _rules_above(root: Path) -> Rules:
    """Those of the repository around it, unless they ignore the very folder that was asked for."""
    rules: Rules = []
    for folder in (root, *root.parents):
        rules += _rules_of(folder) if folder != root else []
        if (folder / ".git").exists():
            return [] if _is_ignored(root, rules) else rules
    return []


def _is_ignored(path: Path, rules: Rules) -> bool:
    ending = "/" if path.is_dir() else ""
    verdicts = (spec.check_file(path.relative_to(folder).as_posix() + ending).include for folder, spec in rules)
    return next((verdict for verdict in verdicts if verdict is not None), False)


def _is_binary_file(path: Path) -> bool:
    with path.open("rb") as file:
        return is_binary(path.name, file.read(HEAD))
