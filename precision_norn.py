"""What stays in fp32 inside a half-precision model."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext

import torch
from torch import Tensor, nn

KEPT_IN_FP32 = ("gates", "scorer", "halting")  # the names of the KeptInFp32 modules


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
