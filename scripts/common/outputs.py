"""Single files that commands write: checked before the work starts, and written whole or not at all."""

import os
import re
from pathlib import Path

from ...files_norn import staged_file

WEIGHTS_MARK = rb'"format": ?"norn-(?!state)'  # in the header of a file of added weights, or of a projector
PLOT_MARK, ANY_PLOT_MARK = rb"Author\0Norn", rb"Software\0Matplotlib"
MARK_WITHIN = 2**20  # bytes


def check_output(path: Path, overwrite: bool, mark: bytes = b"") -> None:
    """`mark` is a pattern near the start of every file of this kind that Norn writes. No other file is replaced."""
    if path.is_dir():
        raise IsADirectoryError(f"{path} is a folder; name a file")
    if path.exists() and not path.is_file():
        raise FileExistsError(f"{path} is not a regular file")
    if mark and path.exists() and path.stat().st_size:
        with path.open("rb") as file:
            if not re.search(mark, file.read(MARK_WITHIN)):
                raise FileExistsError(f"{path} exists and was not written by this command; choose another name")
    if path.exists() and not overwrite:
        raise FileExistsError(f"{path} exists; pass --overwrite to replace it")
    if not os.access(path.resolve().parent, os.W_OK):
        raise OSError(f"{path} cannot be written: its folder is missing or read-only")


def check_weights_output(path: Path | None, model: Path, overwrite: bool) -> None:
    """For --save-weights, beside the folder `model` that the same command writes."""
    if path is None:
        return
    if path.resolve() == model.resolve():
        raise ValueError(f"--save-weights {path} is the name of the model's folder; choose another")
    check_output(path, overwrite, WEIGHTS_MARK)


def write_text(path: Path, text: str) -> None:
    with staged_file(path) as partial:
        partial.write_text(text, encoding="utf-8")
