"""Writes a measurement with what is needed to repeat it: the command, the hardware and the library versions."""

import hashlib
import json
import platform
import re
import shlex
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import date
from functools import cache
from importlib.metadata import version
from pathlib import Path
from typing import Any

import torch

from ...files_norn import locked
from ..common.outputs import ANY_PLOT_MARK, PLOT_MARK, check_output, write_text

MEASURING_CODE = (
    "*.py",
    *(f"scripts/{name}/**/*.*" for name in ("engine", "lab/eval", "lab/bench/tasks", "vision")),
    *(f"scripts/common/{name}.py" for name in ("data", "loading", "prompts")),
)
RUN_AFRESH = ("grading.py", "plots.py", "report.py", "summary.py", "tables.py")  # on stored readings, by every run


def hardware() -> dict[str, Any]:
    cpuinfo = Path("/proc/cpuinfo")
    names = re.findall(r"model name\s*: (.*)", cpuinfo.read_text()) if cpuinfo.exists() else []
    return {
        "cpu": names[0] if names else platform.processor(),
        "cpu_capability": torch.backends.cpu.get_cpu_capability(),
        "threads": torch.get_num_threads(),
        "gpu": torch.cuda.get_device_name() if torch.cuda.is_available() else None,
    }


def command() -> str:
    return shlex.join(["norn", *sys.argv[1:]])


def stamp() -> dict[str, Any]:
    """When, where and by what code a measurement is made."""
    versions = {name: version(name) for name in ("norn-lm", "torch", "transformers")}
    return {"date": date.today().isoformat(), "hardware": hardware(), "versions": versions, "code": code_digest()}


@cache
def code_digest() -> str:
    """Changes with the model's code, the measuring code, torch or transformers."""
    root = Path(__file__).parents[2]
    sources = sorted(
        path
        for pattern in MEASURING_CODE
        for path in root.glob(pattern)
        if path.name not in RUN_AFRESH and path.suffix != ".pyc"
    )
    parts = [version(name).encode() for name in ("torch", "transformers")] + [path.read_bytes() for path in sources]
    return hashlib.sha256(b"\0".join(parts)).hexdigest()[:12]


def check_results_path(path: Path, plotted: bool = True) -> None:
    """Before the work starts. The caller reads any file that is there, and refuses one that is not its own."""
    if path.suffix.lower() == ".png":
        raise ValueError(f"--json {path} is the name that the plot would take; end it in .json")
    path.parent.mkdir(parents=True, exist_ok=True)
    check_output(path, overwrite=True)
    if plotted:
        check_output(path.with_suffix(".png"), overwrite=True, mark=ANY_PLOT_MARK if path.exists() else PLOT_MARK)


@contextmanager
def claimed_results(path: Path | None, *, resumed: bool = False, plotted: bool = True) -> Iterator[None]:
    """Holds a results file for a whole run. One that is not `resumed` replaces only the same command's results."""
    if path is None:
        yield
        return
    check_results_path(path, plotted)
    with locked(path):
        if not resumed:
            own = json.dumps(shlex.join(["norn", *sys.argv[1:3]])).removesuffix('"')
            check_output(path, overwrite=True, mark=rb'"command": ?' + re.escape(own.encode()))
        yield


def scratch_folder(path: Path) -> Path:
    """Hidden beside a results file, for what saves work on a rerun."""
    return path.with_name(f".{path.stem}_cache")


def write_results(path: Path, results: dict[str, Any]) -> None:
    record = {"command": command(), **stamp(), **results}
    path.parent.mkdir(parents=True, exist_ok=True)
    write_text(path, json.dumps(record, indent=1) + "\n")
