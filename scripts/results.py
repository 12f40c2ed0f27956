"""Writes a measurement with what is needed to repeat it: the command, the hardware and the library versions."""

import json
import platform
import re
import shlex
import sys
from datetime import date
from importlib.metadata import version
from pathlib import Path
from typing import Any

import torch

from .outputs import check_output, write_text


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


def check_results_path(path: Path | None) -> None:
    """Before the work starts. A plot is drawn beside the file."""
    if path is None:
        return
    if path.suffix == ".png":
        raise ValueError(f"--json {path} is the name that the plot would take; end it in .json")
    path.parent.mkdir(parents=True, exist_ok=True)
    check_output(path, overwrite=True)


def scratch_folder(path: Path) -> Path:
    """Hidden beside a results file, for what saves work on a rerun."""
    return path.with_name(f".{path.stem}_cache")


def write_results(path: Path, results: dict[str, Any]) -> None:
    record = {
        "command": command(),
        "date": date.today().isoformat(),
        "hardware": hardware(),
        "versions": {name: version(name) for name in ("norn-lm", "torch", "transformers")},
        **results,
    }
    path.parent.mkdir(parents=True, exist_ok=True)
    write_text(path, json.dumps(record, indent=1) + "\n")
