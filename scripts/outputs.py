"""Single files that commands write: checked before the work starts, and written whole or not at all."""

import os
from pathlib import Path

from ..files_norn import staged_file


def check_output(path: Path, overwrite: bool) -> None:
    if path.is_dir():
        raise IsADirectoryError(f"{path} is a folder; name a file")
    if path.exists() and not path.is_file():
        raise FileExistsError(f"{path} is not a regular file")
    if path.exists() and not overwrite:
        raise FileExistsError(f"{path} exists; pass --overwrite to replace it")
    if not os.access(path.resolve().parent, os.W_OK):
        raise OSError(f"{path} cannot be written: its folder is missing or read-only")


def write_text(path: Path, text: str) -> None:
    with staged_file(path) as partial:
        partial.write_text(text, encoding="utf-8")
