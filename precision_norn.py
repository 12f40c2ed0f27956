"""Where a half-precision model works in fp32: for accuracy, and for speed on CPUs with no half-precision arithmetic."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

MIN_TOKENS = 12  # with fewer, widening the weights costs more than it saves
NATIVE = (
    {
        torch.bfloat16: torch.ops.mkldnn._is_mkldnn_bf16_supported,
        torch.float16: torch.ops.mkldnn._is_mkldnn_fp16_supported,
    }
    if torch.backends.mkldnn.is_available()
    else {}
)


class KeptInFp32(nn.Module):
    """`model.to(bfloat16)` moves this module without rounding it, which would shift half-lives and lifetimes."""

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> "KeptInFp32":
        def keeping_precision(tensor: Tensor) -> Tensor:
            moved = fn(tensor)
            return tensor.to(moved.device) if moved.itemsize < tensor.itemsize == 4 else moved

        return super()._apply(keeping_precision, recurse)


def without_autocast(device: torch.device) -> AbstractContextManager:
    """Entering torch.autocast costs as much as several small ops, so it is entered only to switch it off."""
    enabled = device.type != "meta" and torch.is_autocast_enabled(device.type)
    return torch.autocast(device.type, enabled=False) if enabled else nullcontext()


class _WidenedLinear(TorchFunctionMode):
    def __torch_function__(self, func: Callable, types: Any, args: tuple = (), kwargs: dict | None = None) -> Any:
        if func is not F.linear or kwargs or not args[0].is_cpu:
            return func(*args, **(kwargs or {}))
        return func(*(tensor if tensor is None else tensor.float() for tensor in args)).to(args[0].dtype)


def fast_products(x: Tensor) -> AbstractContextManager:
    """Inside, linear layers that read `x` [B, T, width] multiply in fp32 if this CPU would emulate its dtype."""
    if torch.compiler.is_compiling() or torch.is_grad_enabled() or not x.is_cpu or x.shape[:-1].numel() < MIN_TOKENS:
        return nullcontext()
    return _WidenedLinear() if x.dtype in NATIVE and not NATIVE[x.dtype]() else nullcontext()
