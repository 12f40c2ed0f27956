"""Writes a file whole or not at all. Imports nothing heavy."""

import os
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path


@contextmanager
def staged_file(path: str | os.PathLike) -> Iterator[Path]:
    """Yields a place to write, which takes the place of `path` if the block ends without an error."""
    path = Path(path).resolve()
    if not path.parent.is_dir():
        raise FileNotFoundError(f"could not write {path}: there is no folder {path.parent}")
    with tempfile.TemporaryDirectory(prefix=f".{path.name}.", dir=path.parent) as scratch:
        yield (partial := Path(scratch, "partial"))
        with partial.open("rb+") as file:
            os.fsync(file.fileno())
        partial.replace(path)
