"""What is needed to repeat a measurement: the command, the hardware, the library versions, the code and the weights."""

import hashlib
import platform
import re
import shlex
import sys
from datetime import date
from functools import cache
from importlib.metadata import version
from pathlib import Path
from typing import Any

import torch
from transformers.utils import cached_file

from ...contents_norn import is_data
from ..common.jobs import digest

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
