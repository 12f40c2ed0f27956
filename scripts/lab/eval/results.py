"""An evaluation's results, by arm: stored after every reading, and added to when the command is run again."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from pathlib import Path

from ...common.jobs import digest
from ...common.outputs import write_text
from ..provenance import code_digest, command, files_digest, stamp
from ..results import Results, note, open_results
from ..tables import Row, Tables, print_tables
from .arms import Arms
from .choices import PRESSES

Summarise = Callable[[list[Row]], Tables]
Plot = Callable[[Tables, Path], None]


class ArmResults:
    """`readings[arm][key]` holds the rows of one finished piece of work."""

    def __init__(self, file: Results, settings: Row, identities: dict[str, Row], summarise: Summarise) -> None:
        self.file, self.settings, self.summarise = file, settings, summarise
        self.identities = dict(identities)
        self.commands: list[str] = []
        self.readings: dict[str, dict[str, list[Row]]] = {}
        self.stamps: dict[str, dict[str, Row]] = {}  # of each reading
        if stored := file.read("norn eval", "commands", "settings", "arms", "readings"):
            self._resume(stored)
        self.identify(identities)

    def _resume(self, stored: Row) -> None:
        for name, value in self.settings.items():
            if (held := stored["settings"].get(name)) != value:
                raise ValueError(
                    f"{self.file.path} holds results with {name} {held}, and this run has {value}; "
                    "choose another --json"
                )
        self.commands, self.readings = stored["commands"], stored["readings"]
        self.identities.update(stored["arms"])
        unstamped = {name: stored.get(name) for name in stamp()}
        self.stamps = {arm: dict.fromkeys(keys, unstamped) for arm, keys in self.readings.items()}
        for group in stored.get("stamps", ()):
            for arm, keys in group["readings"].items():
                self.stamps.setdefault(arm, {}).update(dict.fromkeys(keys, group["stamp"]))

    def identify(self, identities: dict[str, Row]) -> None:
        """Says what these arms are now, and drops the readings of those that were something else, or other code's."""
        if stale := [arm for arm in self.readings if arm in identities and not self._holds(arm, identities[arm])]:
            stored = self.file.path.read_bytes()
            backup = self.file.scratch_file(f"{digest(stored)}.json")
            write_text(backup, stored.decode())
            note(f"The model, donor or code has changed: dropping {', '.join(stale)}. The old file is kept as {backup}")
        self.readings = {arm: rows for arm, rows in self.readings.items() if arm not in stale}
        for arm, identity in identities.items():
            self.identities[arm] = self.identities[arm] if arm in self.readings else identity

    def _holds(self, arm: str, identity: Row) -> bool:
        same_code = all(self.stamps[arm][key]["code"] == code_digest() for key in self.readings[arm])
        return same_code and identity.items() <= self.identities[arm].items()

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
        self.file.write({**head, "summary": self.summarise(self.rows()), "readings": self.readings})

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


def open_model_results(
    path: Path | None, settings: Row, arms: Arms, summarise: Summarise, plot: Plot
) -> AbstractContextManager[ArmResults]:
    """`open_arm_results`, for a model and its controls."""
    settings = {**settings, "dtype": arms.dtype, **arms.source.quantisation, "skim": arms.skim}
    identities = dict(arms.identities)
    # Divergences are measured from the donor, so with a reference every arm depends on it.
    dependent = [arm for arm in identities if "reference" in settings or arm in ("donor", *PRESSES)]
    if path and arms.donor and set(dependent) & set(arms.chosen):
        donor = {"donor_files": files_digest(arms.donor)}
        identities |= {arm: identities[arm] | donor for arm in dependent}
    return open_arm_results(path, settings, identities, summarise, plot)


@contextmanager
def open_arm_results(
    path: Path | None, settings: Row, identities: dict[str, Row], summarise: Summarise, plot: Plot
) -> Iterator[ArmResults]:
    """Prints and plots what has been measured when the block ends, even if it was interrupted."""
    with open_results(path, resumed=True) as file:
        results = ArmResults(file, settings, identities, summarise)
        try:
            yield results
        finally:
            if rows := results.rows():
                print_tables(tables := summarise(rows))
                file.draw(plot, tables)
