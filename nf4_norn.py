"""Keeps bitsandbytes from repacking 4-bit weights unasked.

On a CPU with AVX512-BF16, a layer's first call in evaluation mode rewrites its weights for a faster kernel. From then
on no gradient passes through it, and the weights that it saves or merges are wrong. Some shapes fail outright.
"""

from importlib import import_module
from typing import Any

KERNEL_ROWS = 32  # the kernel takes output features in groups of this many


def allow_nf4_repacking(model: Any, allowed: bool = True) -> None:
    """Call it before the model's first use, and only if that copy will not be trained, merged, moved or saved."""
    for layer in model.modules():
        if hasattr(layer, "support_avx512bf16_for_cpu"):
            # transformers would take an import statement to mean that the model needs bitsandbytes.
            capable = import_module("bitsandbytes.functional").has_avx512bf16()
            fits = layer.out_features % KERNEL_ROWS == 0 and layer.in_features % layer.weight.blocksize == 0
            layer.support_avx512bf16_for_cpu = allowed and fits and capable
