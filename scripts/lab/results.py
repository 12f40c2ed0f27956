"""The store of results: one JSON file for each measurement, with its plot and its scratch folder beside it."""

import json
import re
import shlex
import sys
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from pathlib import Path
from typing import Any

from ...files_norn import locked
from ..common.outputs import ANY_PLOT_MARK, PLOT_MARK, check_output, write_text
from .provenance import command, stamp
from .tables import Row


class Results:
    """Made by `open_results`. Every file opens with the command and the stamp of its last writer."""

    def __init__(self, path: Path, kept: bool) -> None:
        self.path, self.kept = path, kept
        self.scratch = path.with_name(f".{path.stem}_cache")  # for what saves work on a rerun

    def read(self, writer: str, *fields: str) -> Row | None:
        """None if there is no file yet. One that lacks any of `fields` is not that of the command `writer`."""
        if not self.path.exists():
            return None
        try:
            stored = json.loads(self.path.read_bytes())
        except ValueError:
            stored = None
        if not (isinstance(stored, dict) and stored.keys() >= set(fields)):
            raise FileExistsError(f"{self.path} exists and was not written by {writer}; choose another --json")
        return stored

    def write(self, fields: Row) -> None:
        write_text(self.path, json.dumps({"command": command(), **stamp(), **fields}, indent=1) + "\n")

    def scratch_file(self, name: str) -> Path:
        self.scratch.mkdir(exist_ok=True)
        return self.scratch / name

    def draw(self, plot: Callable[[Any, Path], None], data: Any) -> None:
        if self.kept:
            plot(data, self.path.with_suffix(".png"))


@contextmanager
def open_results(
    path: Path | None, *, resumed: bool = False, shared: bool = False, plotted: bool = True
) -> Iterator[Results]:
    """Checks the file before the work starts, and holds it until the work ends. With no `path`, it is temporary.

    A `resumed` file is added to, and `read` refuses another's. Any other is replaced, if the same command wrote it.
    Several commands may add to a `shared` file at once: each locks it only while it reads and writes.
    """
    if path is None:
        with tempfile.TemporaryDirectory() as folder:
            yield Results(Path(folder, "results.json"), kept=False)
        return
    if path.suffix.lower() == ".png":
        raise ValueError(f"--json {path} is the name that the plot would take; end it in .json")
    path.parent.mkdir(parents=True, exist_ok=True)
    check_output(path, overwrite=True)
    if plotted:
        check_output(path.with_suffix(".png"), overwrite=True, mark=ANY_PLOT_MARK if path.exists() else PLOT_MARK)
    with nullcontext() if shared else locked(path):
        if not resumed:
            own = json.dumps(shlex.join(["norn", *sys.argv[1:3]])).removesuffix('"')
            check_output(path, overwrite=True, mark=rb'"command": ?' + re.escape(own.encode()))
        yield Results(path, kept=True)


def note(message: str) -> None:
    """Progress goes to standard error, so that standard output holds only the results."""
    print(message, file=sys.stderr)
