"""bitsandbytes' NF4 weights, in the form that a compiled loop can read. Its own CPU product unpacks them at every step.

A matrix [R, K] is int32 `words` [R, K / 8] of eight codes each, and the `largest` magnitude [R, K / 64] of each block.
"""

from importlib import import_module
from typing import Any

import torch
from torch import Tensor

BLOCK = 64
# A table cannot be looked up a vector at a time. NF4's values are quantiles of one odd curve, at seven equal steps
# below zero and eight above, and u P(u^2) / Q(u^2) meets all sixteen to within fp32's rounding.
NUMERATOR = (-6.266235964002448, 24.03450496959563, -20.455229042690156)
DENOMINATOR = (-16.719967131512576, 45.2789264389746, -32.24591934533636)  # after a leading 1


def words_and_largest(layer: Any) -> tuple[Tensor, Tensor] | None:
    """None for a layer that is not NF4 on a CPU in the default blocks, or that has a faster kernel of its own."""
    state = getattr(layer.weight, "quant_state", None)
    if state is None or not layer.weight.is_cpu or layer.support_avx512bf16_for_cpu or layer.in_features % BLOCK:
        return None
    if (state.quant_type, state.blocksize) != ("nf4", BLOCK):
        return None
    largest = state.absmax
    if state.nested:
        largest = _library().dequantize_blockwise(largest, state.state2) + state.offset
    rows = layer.out_features
    return layer.weight.data.view(rows, -1).view(torch.int32), largest.float().view(rows, -1)


def unpacked(words: Tensor, largest: Tensor, dtype: torch.dtype) -> Tensor:
    shape = len(words), 8 * words.shape[1]
    state = _library().QuantState(largest.flatten(), shape, blocksize=BLOCK, quant_type="nf4", dtype=dtype)
    return _library().dequantize_4bit(words.view(torch.uint8).view(-1, 1), state)


def _library() -> Any:
    """transformers would take an import statement to mean that the model needs bitsandbytes."""
    return import_module("bitsandbytes.functional")


def in_nibble_lanes(words: Tensor, largest: Tensor, x: Tensor) -> tuple[Tensor, Tensor]:
    """The weights [R, K / 64, 8 places in a word, 8 words], and the inputs [N, K] laid out likewise."""
    shifts = 4 * (torch.arange(8, dtype=torch.int32, device=words.device) ^ 1)  # a byte's high half comes first
    steps = ((words.unflatten(1, (-1, 1, 8)) >> shifts[:, None]) & 15).float() - 7
    u = torch.minimum(steps * (1 / 7), steps * (1 / 8))
    (a, b, c), (d, e, f), s = NUMERATOR, DENOMINATOR, u * u
    values = u * ((a * s + b) * s + c) / (((s + d) * s + e) * s + f)
    return values * largest[:, :, None, None], x.unflatten(1, (-1, 8, 8)).mT
