"""Runs a kernel that torch keeps private, or that another package brings, with a public way to fall back on."""

import warnings
from collections.abc import Callable
from typing import Any, TypeVar

import torch

Result = TypeVar("Result")

FAILED: set[str] = set()  # the kernels that this process has given up


def with_fallback(name: str, kernel: Callable[..., Result], public: Callable[..., Result], *args: Any) -> Result:
    """A kernel is given up, with one warning, if it fails on arguments that `public` accepts."""
    if name in FAILED:
        return public(*args)
    try:
        return kernel(*args)
    except Exception as error:  # a missing C compiler alone comes as any of three kinds
        # Gradient checkpointing stops its second pass by raising.
        if isinstance(error, torch.OutOfMemoryError) or type(error).__module__ == "torch.utils.checkpoint":
            raise
        reason = f"{type(error).__name__}: {' '.join(str(error).split())[:200]}"
    result = public(*args)
    FAILED.add(name)
    warnings.warn(f"{name} cannot run here, so Norn takes a slower way ({reason})", RuntimeWarning, stacklevel=2)
    return result
