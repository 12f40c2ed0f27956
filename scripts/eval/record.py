"""A measurement's JSON file: written after every reading, and resumed from when the command is run again."""

import hashlib
import json
import sys
import tempfile
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any

from ..results import check_results_path, command, scratch_folder, write_results
from .tables import Row, Tables, print_tables

if TYPE_CHECKING:
    from .arms import Arms


def digest(value: Any) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True, default=str).encode()).hexdigest()[:12]


def note(message: str) -> None:
    print(message, file=sys.stderr)


class Record:
    """`readings[arm][key]` holds the rows of one finished piece of work."""

    def __init__(self, path: Path, settings: Row, identities: dict[str, Row], summarise: Callable[..., Tables]) -> None:
        self.path, self.settings, self.summarise = path, settings, summarise
        self.identities = dict(identities)
        self.commands: list[str] = []
        self.readings: dict[str, dict[str, list[Row]]] = {}
        check_results_path(path)
        if path.exists():
            self._resume()
        self.identify(identities)

    def _resume(self) -> None:
        try:
            stored = json.loads(self.path.read_text(encoding="utf-8"))
            settings, identities, self.commands = dict(stored["settings"]), stored["arms"], stored["commands"]
            self.readings = dict(stored["readings"])
            self.identities.update(identities)
        except (ValueError, KeyError, TypeError):
            raise ValueError(f"{self.path} exists and was not written by norn eval; choose another --json") from None
        for name, value in self.settings.items():
            if settings.get(name) != value:
                raise ValueError(
                    f"{self.path} holds results with {name} {settings.get(name)}, and this run has {value}; "
                    "choose another --json"
                )

    def identify(self, identities: dict[str, Row]) -> None:
        """Says what these arms are now, and drops the readings of those that were something else."""
        if stale := [arm for arm in self.readings if arm in identities and identities[arm] != self.identities[arm]]:
            stored = self.path.read_bytes()
            backup = self.scratch() / f"{digest(stored)}.json"
            backup.write_bytes(stored)
            note(f"The model has changed: dropping {', '.join(stale)}. The earlier file is kept as {backup}")
        self.readings = {arm: rows for arm, rows in self.readings.items() if arm not in stale}
        self.identities.update(identities)

    def scratch(self) -> Path:
        folder = scratch_folder(self.path)
        folder.mkdir(exist_ok=True)
        return folder

    def lacking(self, arms: list[str], key: str) -> list[str]:
        return [arm for arm in arms if key not in self.readings.get(arm, {})]

    def add(self, arm: str, readings: dict[str, list[Row]]) -> None:
        self.readings.setdefault(arm, {}).update(readings)
        self.commands = list(dict.fromkeys([*self.commands, command()]))
        self.save()

    def save(self) -> None:
        arms = {arm: identity for arm, identity in self.identities.items() if arm in self.readings}
        head = {"commands": self.commands, "settings": self.settings, "arms": arms}
        write_results(self.path, {**head, "summary": self.summarise(self.rows()), "readings": self.readings})

    def rows(self) -> list[Row]:
        return [
            {"arm": arm, **row}
            for arm in self.identities
            for _, rows in sorted(self.readings.get(arm, {}).items())
            for row in rows
        ]


def recording(
    path: Path | None,
    settings: Row,
    arms: "Arms",
    summarise: Callable[[list[Row]], Tables],
    plot: Callable[[Tables, Path], None],
) -> AbstractContextManager[Record]:
    """`open_record`, for a model and its controls."""
    settings = {**settings, "dtype": arms.dtype, "4bit": arms.loading.four_bit}
    return open_record(path, settings, arms.identities, summarise, plot)


@contextmanager
def open_record(
    path: Path | None,
    settings: Row,
    identities: dict[str, Row],
    summarise: Callable[[list[Row]], Tables],
    plot: Callable[[Tables, Path], None],
) -> Iterator[Record]:
    """Prints and plots what has been measured when the block ends, even if it was interrupted."""
    with tempfile.TemporaryDirectory() as temporary:
        record = Record(path or Path(temporary, "results.json"), settings, identities, summarise)
        try:
            yield record
        finally:
            if rows := record.rows():
                print_tables(tables := summarise(rows))
                if path:
                    plot(tables, path.with_suffix(".png"))
