"""Compiled programs, which are built by another process, kept on disk, and used from the moment that they are there.

AOTInductor turns a function of tensors into a shared library. Loading one takes milliseconds and needs no compiler.
A program is published only once it has agreed with its function on inputs of other sizes than it was traced with.
"""

import hashlib
import json
import os
import pickle
import platform
import shutil
import subprocess
import sys
import time
import traceback
import warnings
from collections.abc import Callable
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple, Protocol

import torch
from filelock import FileLock, Timeout
from huggingface_hub import cached_assets_path
from torch import Tensor, nn

from .files_norn import staged_file

RETRY_AFTER = 3600  # seconds, once a build has failed
TOLERANCE = {torch.float32: 1e-3, torch.float16: 2e-2, torch.bfloat16: 5e-2}  # of the relative error
JOB = f".{__package__}.job"  # a folder's own code and the installed package cannot read each other's jobs
WORKER = (
    "import importlib, json, os, sys; os.nice(19); sys.path[:] = json.loads(sys.argv[1]); "
    "importlib.import_module(sys.argv[2]).build_waiting_jobs(sys.argv[3])"
)
# How the files begin whose code can end up in a program.
TRACED = (
    "attention",
    "decoding",
    "kernels",
    "layout",
    "linear",
    "memory",
    "modeling",
    "option",
    "positions",
    "precision",
    "slots",
    "titans",
)
SETTINGS = {
    "compile_threads": 1,
    "cpp.enable_floating_point_contract_flag": "fast",  # fused multiply-adds
    "cpp.max_horizontal_fusion_size": 4,  # two products in one loop would spill its registers
}

# Tuned for other x86 CPUs, GCC loads a vector of integers in two halves through the stack, which is four times as slow.
FOR_INT8 = {"cpp.march": "native -mtune=skylake-avx512"} if platform.machine() == "x86_64" else {}

Program = Callable[[list[Tensor]], list[Tensor]]


class Example(NamedTuple):
    function: Callable[..., list[Tensor]]  # it may update its inputs in place
    inputs: list[Tensor]
    varying: list[tuple[int, ...]]  # each input's dimensions whose sizes may change


class Recipe(Protocol):
    """It is pickled for the other process."""

    def examples(self) -> list[Example]:
        """The first is traced, and the program must agree on all."""


def can_compile() -> bool:
    compiler = os.environ.get("CXX", "clang++" if sys.platform == "darwin" else "g++")
    return os.environ.get("NORN_COMPILE") != "0" and os.name == "posix" and shutil.which(compiler) is not None


@cache
def _code_and_hardware() -> str:
    files = sorted(path for path in Path(__file__).parent.glob("*.py") if path.name.startswith(TRACED))
    code = [path.read_text(encoding="utf-8") for path in files]
    cpu = sorted(torch.cpu.get_capabilities().items())
    return _digest(code, torch.__version__, platform.machine(), platform.libc_ver(), cpu)


def _digest(*parts: object) -> str:
    return hashlib.sha256(repr(parts).encode()).hexdigest()[:16]


class Programs:
    """With `wait`, a program that is missing is built before `find` returns."""

    def __init__(self, wait: bool) -> None:
        self.wait = wait
        self._found: dict[tuple, Program | None] = {}  # None for one that cannot be had
        self._worker: subprocess.Popen | None = None

    def find(self, key: tuple, device: torch.device, recipe: Callable[[], Recipe]) -> Program | None:
        """None until it is ready. The repr of `key` must name all that the program depends on."""
        key = (*key, torch.get_num_threads())
        try:
            while key not in self._found and not self._advance(key, device, recipe) and self.wait:
                time.sleep(0.2)
        except (OSError, RuntimeError) as error:
            self._found[key] = None
            warnings.warn(f"decoding is not compiled, and so is slower: {error}", RuntimeWarning, stacklevel=2)
        return self._found.get(key)

    def _advance(self, key: tuple, device: torch.device, recipe: Callable[[], Recipe]) -> bool:
        """Loads the program, or sees to it that it is being built."""
        folder = _folder()
        name = _digest(key, torch.cuda.get_device_capability(device) if device.type == "cuda" else None)
        path, job, log = (folder / f"{name}{suffix}" for suffix in (".pt2", JOB, ".log"))
        is_building = (self._worker is not None and self._worker.poll() is None) or _is_locked(folder)
        if path.exists():
            self._found[key] = _load(path, device)
            return True
        if not job.exists() and not (log.exists() and time.time() - log.stat().st_mtime < RETRY_AFTER):
            with staged_file(job) as partial:
                partial.write_bytes(pickle.dumps((torch.get_num_threads(), recipe())))
        if is_building:
            return False
        if not job.exists():
            raise RuntimeError(f"building failed; see {log}")
        if self._worker is not None and self._worker.returncode:
            raise RuntimeError(f"the process that builds ended with status {self._worker.returncode}")
        command = [sys.executable, "-P", "-c", WORKER, json.dumps(sys.path), __name__, str(folder)]
        quiet: dict[str, Any] = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.DEVNULL)
        self._worker = subprocess.Popen(command, process_group=0, **quiet)  # it outlives a short command, and Ctrl-C
        return False


def _folder() -> Path:
    return cached_assets_path("norn", "compiled", _code_and_hardware())


def wait_for_builds() -> None:
    """Of the programs that any process has asked for, within RETRY_AFTER."""
    deadline = time.monotonic() + RETRY_AFTER
    while (any(_folder().glob(f"*{JOB}")) or _is_locked(_folder())) and time.monotonic() < deadline:
        time.sleep(1)


def _is_locked(folder: Path) -> bool:
    try:
        with FileLock(folder / "lock", blocking=False):
            return False
    except Timeout:
        return True


def _load(path: Path, device: torch.device) -> Program:
    on_gpu = device.type == "cuda"  # where a CUDA graph can only capture a program that takes no locks
    try:
        # The public loader wraps this one. It would import the compiler, and flatten the inputs at every call.
        loader = torch._C._aoti.AOTIModelPackageLoader(str(path), "model", on_gpu, 1, device.index if on_gpu else -1)
    except RuntimeError:
        path.unlink(missing_ok=True)  # so that the next run builds it again
        raise
    if on_gpu:
        return loader.boxed_run
    # A result that was computed on the stack is returned in a buffer that the next call overwrites.
    return lambda inputs: [result.clone() for result in loader.boxed_run(inputs)]


def build_waiting_jobs(folder: str) -> None:
    """The other process. A job becomes a log first, so that one which crashes it is not taken up again at once."""
    with FileLock(Path(folder, "lock")):
        while jobs := sorted(Path(folder).glob(f"*{JOB}"), key=os.path.getmtime):
            name, pickled = str(jobs[0]).removesuffix(JOB), jobs[0].read_bytes()
            (log := Path(f"{name}.log")).write_text("The build was interrupted.\n")
            jobs[0].unlink()
            try:
                threads, recipe = pickle.loads(pickled)
                torch.set_num_threads(threads)
                build(recipe, Path(f"{name}.pt2"))
                log.unlink()
            except Exception:
                log.write_text(traceback.format_exc())


class _Traced(nn.Module):
    def __init__(self, function: Callable[..., list[Tensor]]) -> None:
        super().__init__()
        self.function = function

    def forward(self, inputs: list[Tensor]) -> list[Tensor]:
        return self.function(*inputs)


@torch.no_grad()
def build(recipe: Recipe, path: Path) -> None:
    function, inputs, varying = (examples := recipe.examples())[0]
    shapes = [dict.fromkeys(dimensions, torch.export.Dim.AUTO) for dimensions in varying]
    exported = torch.export.export(_Traced(function), (inputs,), dynamic_shapes=(shapes,))
    unchecked = path.with_suffix(".unchecked.pt2")
    settings = SETTINGS | (FOR_INT8 if any(tensor.dtype == torch.int32 for tensor in inputs) else {})
    settings["aot_inductor.allow_stack_allocation"] = inputs[0].is_cpu  # making tensors takes a quarter of a step
    torch._inductor.aoti_compile_and_package(exported, package_path=str(unchecked), inductor_configs=settings)
    program = _load(unchecked, inputs[0].device)
    for example in examples:
        copies = [tensor.clone() for tensor in example.inputs]
        actual, expected = [*program(copies[:]), *copies], [*example.function(*example.inputs), *example.inputs]
        for number, (ours, theirs) in enumerate(zip(actual, expected, strict=True)):
            if ours.shape != theirs.shape or not _is_close(ours, theirs, TOLERANCE[inputs[0].dtype]):
                raise ValueError(f"the program and its function disagree on tensor {number}, of {list(theirs.shape)}")
    unchecked.replace(path)


def _is_close(ours: Tensor, theirs: Tensor, tolerance: float) -> bool:
    wanted = theirs.double().clamp(-1e30, 1e30)  # not a bias's largest numbers, whose squares overflow
    return bool((ours.double().clamp(-1e30, 1e30) - wanted).norm() <= tolerance * wanted.norm())
