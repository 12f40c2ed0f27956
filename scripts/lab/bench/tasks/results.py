"""The task bench's results, by run: stored after every run, and added to when the command is run again."""

from collections.abc import Iterator
from contextlib import contextmanager
from itertools import product
from pathlib import Path

from .....files_norn import PATIENCE, locked
from ...provenance import code_digest, command, stamp
from ...results import Results, open_results
from ...tables import Row, Tables
from .summary import summarise, with_costs_apart
from .training import TaskRun

SAME_RUN = ("task", "arm", "rate", "seed")


class TaskResults:
    def __init__(self, file: Results) -> None:
        self.file = file
        self.commands: list[str] = []
        self.runs: list[Row] = []
        self.untrained: Tables = {}
        self._read()

    def _read(self) -> None:
        if stored := self.file.read("norn bench tasks", "commands", "runs", "untrained"):
            self.commands, self.runs, self.untrained = stored["commands"], stored["runs"], stored["untrained"]

    def lacking(self, runs: list[TaskRun]) -> list[TaskRun]:
        """Refuses runs that would stand in one table with others that were trained differently."""
        labels = [run.label for run in runs]
        for label, done in product(labels, self.runs):
            if done["task"] == label["task"] and done["plan"] != label["plan"]:
                raise ValueError(
                    f"{self.file.path} holds {done['task']} with another --setting, --steps or --text; "
                    "choose another --json"
                )
            if done["arm"] == label["arm"] and done["recipe"] != label["recipe"]:
                raise ValueError(f"{self.file.path} holds another arm named {done['arm']}; choose another --json")
        current = [done for done in self.runs if done.get("stamp", {}).get("code") == code_digest()]
        return [
            run
            for run, label in zip(runs, labels, strict=True)
            if not any(label.items() <= done.items() for done in current)
        ]

    def tables(self) -> Tables:
        return with_costs_apart(summarise(self.runs)) | self.untrained

    def add(self, *runs: Row, **untrained: list[Row]) -> None:
        """A run takes the place of the same one by earlier code."""
        with locked(self.file.path, PATIENCE):
            self._read()  # another command may have added to the file meanwhile
            again = [[run[field] for field in SAME_RUN] for run in runs]
            self.runs = [done for done in self.runs if [done[field] for field in SAME_RUN] not in again]
            self.runs += [{**run, "stamp": stamp()} for run in runs]
            self.untrained |= untrained
            self.commands = list(dict.fromkeys([*self.commands, command()]))
            head = {"commands": self.commands, "summary": summarise(self.runs), "untrained": self.untrained}
            self.file.write({**head, "runs": self.runs})


@contextmanager
def open_task_results(path: Path | None) -> Iterator[TaskResults]:
    with open_results(path, resumed=True, shared=True) as file:
        yield TaskResults(file)
