"""Ways to test Triton kernels without a GPU: in the interpreter, and by compiling them for one."""

import os
import re
import subprocess
import sys

import pytest
import torch

triton = pytest.importorskip("triton")

GPUS = torch.cuda.device_count()
INTERPRETED = triton.knobs.runtime.interpret
SM_89_SHARED_BYTES = 99 * 1024


def run_interpreted(tests):
    """Triton reads the variable once, on import, so this takes a process of its own."""
    command = [sys.executable, "-m", "pytest", "-p", "no:cacheprovider", tests]
    run = subprocess.run(command, env={**os.environ, "TRITON_INTERPRET": "1"}, capture_output=True, text=True)
    assert run.returncode == 0, run.stdout + run.stderr


def compile_instead_of_running(capability, monkeypatch):
    """The binaries of all launches from now on, by their hashes."""
    binaries = {}

    def compile_instead(kernel, *arguments, grid, warmup, **options):
        binary = compile_launch(capability, kernel, arguments, options)
        binaries[binary.hash] = binary

    monkeypatch.setattr(triton.JITFunction, "run", compile_instead)
    return binaries


def compile_launch(capability, kernel, arguments, options):
    """Specialises the arguments as a launch on that GPU would."""
    from triton.backends.compiler import GPUTarget
    from triton.compiler import ASTSource, make_backend
    from triton.runtime.jit import create_function_from_signature

    target = GPUTarget("cuda", capability, 32)
    backend = make_backend(target)
    bound = create_function_from_signature(kernel.signature, kernel.params, backend)(*arguments, **options)
    parsed, signature, constants, attributes = kernel._pack_args(backend, options, *bound)
    return triton.compile(ASTSource(kernel, signature, constants, attributes), target=target, options=vars(parsed))


def resources(binary, folder):
    (folder / "kernel.cubin").write_bytes(binary.asm["cubin"])
    command = [triton.knobs.nvidia.cuobjdump.path, "--dump-resource-usage", folder / "kernel.cubin"]
    usage = dict(re.findall(r"(\w+):(\d+)", subprocess.check_output(command, text=True)))
    return {"registers": int(usage["REG"]), "spilled": int(usage["STACK"]), "shared": binary.metadata.shared}
