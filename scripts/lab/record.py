"""A measurement's JSON file: written after every reading, and resumed from when the command is run again."""

import hashlib
import json
import sys
import tempfile
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any

from transformers.utils import cached_file

from ...contents_norn import is_data
from ..common.outputs import write_text
from .eval.choices import PRESSES
from .results import claimed_results, code_digest, command, scratch_folder, stamp, write_results
from .tables import Row, Tables, print_tables

if TYPE_CHECKING:
    from .eval.arms import Arms


def digest(value: Any) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True, default=str).encode()).hexdigest()[:12]


def files_digest(model: str) -> str:
    """Changes with any byte of a folder's weights or settings, and with a Hub repository's commit."""
    if not Path(model).is_dir():
        return Path(cached_file(model, "config.json")).parent.name[:12]
    sums = {}
    for path in Path(model).iterdir():
        if path.suffix == ".bin" or is_data(path.name) or path.name.startswith("adapter_"):
            with path.open("rb") as file:
                sums[path.name] = hashlib.file_digest(file, "sha256").hexdigest()
    return digest(sums)


def note(message: str) -> None:
    print(message, file=sys.stderr)


class Record:
    """`readings[arm][key]` holds the rows of one finished piece of work."""

    def __init__(self, path: Path, settings: Row, identities: dict[str, Row], summarise: Callable[..., Tables]) -> None:
        self.path, self.settings, self.summarise = path, settings, summarise
        self.identities = dict(identities)
        self.commands: list[str] = []
        self.readings: dict[str, dict[str, list[Row]]] = {}
        self.stamps: dict[str, dict[str, Row]] = {}  # of each reading
        if path.exists():
            self._resume()
        self.identify(identities)

    def _resume(self) -> None:
        try:
            stored = json.loads(self.path.read_text(encoding="utf-8"))
            settings, identities, self.commands = dict(stored["settings"]), stored["arms"], stored["commands"]
            self.readings = dict(stored["readings"])
            self.identities.update(identities)
            unstamped = {name: stored.get(name) for name in stamp()}
            self.stamps = {arm: dict.fromkeys(keys, unstamped) for arm, keys in self.readings.items()}
            for group in stored.get("stamps", ()):
                for arm, keys in group["readings"].items():
                    self.stamps.setdefault(arm, {}).update(dict.fromkeys(keys, group["stamp"]))
        except (ValueError, KeyError, TypeError):
            raise ValueError(f"{self.path} exists and was not written by norn eval; choose another --json") from None
        for name, value in self.settings.items():
            if settings.get(name) != value:
                raise ValueError(
                    f"{self.path} holds results with {name} {settings.get(name)}, and this run has {value}; "
                    "choose another --json"
                )

    def identify(self, identities: dict[str, Row]) -> None:
        """Says what these arms are now, and drops the readings of those that were something else, or other code's."""
        if stale := [arm for arm in self.readings if arm in identities and not self._holds(arm, identities[arm])]:
            stored = self.path.read_bytes()
            backup = self.scratch() / f"{digest(stored)}.json"
            write_text(backup, stored.decode())
            note(f"The model, donor or code has changed: dropping {', '.join(stale)}. The old file is kept as {backup}")
        self.readings = {arm: rows for arm, rows in self.readings.items() if arm not in stale}
        for arm, identity in identities.items():
            self.identities[arm] = self.identities[arm] if arm in self.readings else identity

    def _holds(self, arm: str, identity: Row) -> bool:
        same_code = all(self.stamps[arm][key]["code"] == code_digest() for key in self.readings[arm])
        return same_code and identity.items() <= self.identities[arm].items()

    def scratch(self) -> Path:
        folder = scratch_folder(self.path)
        folder.mkdir(exist_ok=True)
        return folder

    def lacking(self, arms: list[str], key: str) -> list[str]:
        return [arm for arm in arms if key not in self.readings.get(arm, {})]

    def add(self, arm: str, readings: dict[str, list[Row]]) -> None:
        self.readings.setdefault(arm, {}).update(readings)
        self.stamps.setdefault(arm, {}).update(dict.fromkeys(readings, stamp()))
        self.commands = list(dict.fromkeys([*self.commands, command()]))
        self.save()

    def save(self) -> None:
        arms = {arm: identity for arm, identity in self.identities.items() if arm in self.readings}
        head = {"commands": self.commands, "settings": self.settings, "arms": arms, "stamps": self._by_stamp()}
        write_results(self.path, {**head, "summary": self.summarise(self.rows()), "readings": self.readings})

    def _by_stamp(self) -> list[Row]:
        groups: dict[str, Row] = {}
        for arm, readings in self.readings.items():
            for key in readings:
                group = groups.setdefault(digest(made := self.stamps[arm][key]), {"stamp": made, "readings": {}})
                group["readings"].setdefault(arm, []).append(key)
        return list(groups.values())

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
    settings = {**settings, "dtype": arms.dtype, "4bit": arms.source.four_bit, "skim": arms.skim}
    identities = dict(arms.identities)
    # Divergences are measured from the donor, so with a reference every arm depends on it.
    dependent = [arm for arm in identities if "reference" in settings or arm in ("donor", *PRESSES)]
    if path and arms.donor and set(dependent) & set(arms.chosen):
        donor = {"donor_files": files_digest(arms.donor)}
        identities |= {arm: identities[arm] | donor for arm in dependent}
    return open_record(path, settings, identities, summarise, plot)


@contextmanager
def open_record(
    path: Path | None,
    settings: Row,
    identities: dict[str, Row],
    summarise: Callable[[list[Row]], Tables],
    plot: Callable[[Tables, Path], None],
) -> Iterator[Record]:
    """Prints and plots what has been measured when the block ends, even if it was interrupted."""
    with claimed_results(path, resumed=True), tempfile.TemporaryDirectory() as temporary:
        record = Record(path or Path(temporary, "results.json"), settings, identities, summarise)
        try:
            yield record
        finally:
            if rows := record.rows():
                print_tables(tables := summarise(rows))
                if path:
                    plot(tables, path.with_suffix(".png"))
