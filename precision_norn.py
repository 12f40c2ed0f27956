"""What must not lose precision: the modules that stay in fp32, and NF4 weights that bitsandbytes would repack.

On a CPU with AVX512-BF16, an NF4 layer's first call in evaluation mode rewrites its weights for a faster kernel. From
then on no gradient passes through it, and the weights that it saves or merges are wrong. So it must be asked for.
"""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from importlib import import_module
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from .linear_norn import ONLY_GENERATES, CompactLinear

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


KERNEL_ROWS = 32  # the kernel takes output features in groups of this many
REFUSAL = "this model's NF4 weights were repacked by allow_nf4_repacking(), so it can only generate; load it again to"


def allow_nf4_repacking(model: PreTrainedModel, allowed: bool = True) -> None:
    """Call it before the model's first use. Once repacked, that copy refuses to be trained, merged or saved."""
    for layer in model.modules():
        if hasattr(layer, "support_avx512bf16_for_cpu"):
            # transformers would take an import statement to mean that the model needs bitsandbytes.
            capable = import_module("bitsandbytes.functional").has_avx512bf16()
            fits = layer.out_features % KERNEL_ROWS == 0 and layer.in_features % layer.weight.blocksize == 0
            layer.support_avx512bf16_for_cpu = allowed and fits and capable
            if layer.support_avx512bf16_for_cpu:
                layer.register_forward_hook(_guard)


def refuse_repacked(model: PreTrainedModel) -> None:
    if any(map(_is_repacked, model.modules())):
        raise ValueError(f"{REFUSAL} save it")
    if any(isinstance(layer, CompactLinear) for layer in model.modules()):
        raise ValueError(f"{ONLY_GENERATES} save it")


def _is_repacked(layer: Any) -> bool:
    state = getattr(getattr(layer, "weight", None), "quant_state", None)
    return getattr(state, "packing_format_for_cpu", False)


def _guard(layer: Any, inputs: tuple[Tensor, ...], output: Tensor) -> Tensor:
    if not _is_repacked(layer):
        return output
    # Only unpacking reads the type, as peft does to merge. It would unpack the wrong weights, and now names the cause.
    layer.weight.quant_state.quant_type = "repacked by allow_nf4_repacking(): load the model again"
    return _NoWayBack.apply(output, inputs[0]) if inputs[0].requires_grad else output


class _NoWayBack(torch.autograd.Function):
    """The forward pass is right with gradients on, so only the backward pass is refused."""

    @staticmethod
    def forward(ctx: Any, output: Tensor, x: Tensor) -> Tensor:
        return output.clone()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> None:
        raise ValueError(f"{REFUSAL} train it")
