"""Processes that see only what a new user would have installed, and that reach nothing but this machine."""

import os
import subprocess
import sysconfig
import venv
from importlib.metadata import distribution
from pathlib import Path

from packaging.requirements import Requirement

LOOPBACK_ONLY = """
import sys

def refuse_other_hosts(event, args):
    if event == "socket.getaddrinfo":
        host = args[0]
    elif event == "socket.connect" and isinstance(args[1], tuple):
        host = args[1][0]
    else:
        return
    if host != "127.0.0.1":
        raise RuntimeError(f"a test tried to reach {host}")

sys.addaudithook(refuse_other_hosts)
"""


def core_dependencies(*more):
    """Everything that Norn without extras requires, less Triton, which some builds of torch bring."""
    found, waiting = {}, ["norn-lm", *more]
    while waiting:
        package = distribution(waiting.pop())
        if package.name not in found and package.name != "triton":
            found[package.name] = package
            needs = map(Requirement, package.requires or [])
            waiting += [need.name for need in needs if not need.marker or need.marker.evaluate({"extra": ""})]
    return [package for name, package in found.items() if name != "norn-lm"]


def fresh_environment(folder, *more):
    """A virtual environment with links to Norn's core dependencies, and without Norn. Returns its bin folder."""
    venv.create(folder, symlinks=True)
    packages = Path(sysconfig.get_path("purelib", "venv", {"base": folder}))
    tops = {file.parts[0]: package for package in core_dependencies(*more) for file in package.files}
    for top in tops.keys() - {"..", "__pycache__"}:
        (packages / top).symlink_to(tops[top].locate_file(top))
    return folder / "bin"


def run(command, home, hub=None, check=True, **variables):
    """Runs in `home`, with none of the caller's tokens, proxies or caches. Without a stand-in `hub` it is offline."""
    guard = home / ".guard"
    guard.mkdir(exist_ok=True)
    (guard / "sitecustomize.py").write_text(LOOPBACK_ONLY)
    environment = {
        "PATH": os.environ["PATH"],
        "HOME": str(home),
        "PYTHONPATH": str(guard),
        "OMP_NUM_THREADS": "1",
        "NORN_COMPILE": "0",
        "CUDA_VISIBLE_DEVICES": "",
        "HF_HUB_DISABLE_TELEMETRY": "1",
        "HF_HUB_DISABLE_XET": "1",  # its client is native code, which the guard would not see
        **({"HF_ENDPOINT": hub.url, "HF_TOKEN": hub.token} if hub else {"HF_HUB_OFFLINE": "1"}),
        **variables,
    }
    done = subprocess.run(command, cwd=home, env=environment, stdin=subprocess.DEVNULL, capture_output=True, text=True)
    assert done.returncode == 0 or not check, done.stdout[-2000:] + done.stderr[-4000:]
    return done


def go_offline(monkeypatch):
    """For this process: TRL and datasets report their use unless told not to."""
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    monkeypatch.setattr("datasets.config.HF_HUB_OFFLINE", True)
