"""A donor's experts and recurrent layers. They are transformers' own modules, which Norn builds and gives their state.

Shapes: B rows, T tokens of a call.
"""

from importlib import import_module
from typing import Any

import torch
from torch import Tensor, nn
from transformers import AutoConfig

from .configuration_norn import BORROWED, NornConfig
from .memory_layer import MemoryState


def borrow(config: NornConfig, part: str, *arguments: Any) -> nn.Module:
    settings = dict(config.borrowed_config or {})
    family = settings.pop("model_type")
    own = AutoConfig.for_model(family, **settings, experts_implementation="auto")
    code = import_module(type(own).__module__.replace(".configuration_", ".modeling_"))
    return getattr(code, BORROWED[family][part])(own, *arguments)


class OneCall:
    """What a recurrent layer asks of a transformers cache. It overwrites nothing, so gradients pass through it."""

    def __init__(self, state: MemoryState) -> None:
        self.matrix, self.conv_inputs = state

    def get_conv_state(self, *_: Any, **__: Any) -> None:
        """Given one, the layer would update it in place."""

    def update_conv_state(self, inputs: Tensor, *_: Any, **__: Any) -> Tensor:
        joined = torch.cat([self.conv_inputs.to(inputs.dtype), inputs], 2)
        self.conv_inputs = joined[:, :, inputs.shape[2] :].clone(memory_format=torch.contiguous_format)
        return joined

    def get_recurrent_state(self, *_: Any, **__: Any) -> Tensor:
        return self.matrix

    def get_recurrent_states_to_keep(self, *_: Any) -> int:
        return 0

    def update_recurrent_state(self, matrix: Tensor, *_: Any) -> None:
        self.matrix = matrix.float()


def read_recurrent(
    layer: nn.Module, x: Tensor, state: MemoryState | None, mask: Tensor | None, starts: Tensor | None, in_place: bool
) -> tuple[Tensor, MemoryState]:
    """As a memory's `forward`. The layer itself cannot skip a token in mid-text, or begin a document there."""
    state = state or _blank(layer, x)
    if in_place:
        out, after = _run(layer, x, state)
        for old, new in zip(state, after, strict=True):
            old.copy_(new if mask is None else new.where(mask.view(-1, *[1] * (new.ndim - 1)), old))
        return out, state
    if (mask is None or mask.all()) and (starts is None or not starts.any()):
        return _run(layer, x, state)
    real = x.new_ones(x.shape[:2], dtype=torch.bool) if mask is None else mask
    documents = torch.zeros_like(real, dtype=torch.long) if starts is None else starts.cumsum(1)
    outs, states = [], []
    for row, tokens in enumerate(x):
        own = MemoryState(*(tensor[row, None] for tensor in state))
        numbers, sizes = documents[row, real[row]].unique_consecutive(return_counts=True)
        for number, text in zip(numbers.tolist(), tokens[real[row]].split(sizes.tolist()), strict=False):
            out, own = _run(layer, text[None], _blank(layer, text[None]) if number else own)
            outs.append(out[0])
        states.append(own)
    out = torch.zeros_like(x).index_put((real,), torch.cat(outs).to(x.dtype)) if outs else torch.zeros_like(x)
    return out, MemoryState(*map(torch.cat, zip(*states, strict=True)))


def _run(layer: nn.Module, x: Tensor, state: MemoryState) -> tuple[Tensor, MemoryState]:
    out = layer(x, cache=(call := OneCall(state)))
    return out, MemoryState(call.matrix, call.conv_inputs)


def _blank(layer: Any, x: Tensor) -> MemoryState:
    return MemoryState(
        x.new_zeros(len(x), layer.num_v_heads, layer.head_k_dim, layer.head_v_dim, dtype=torch.float32),
        x.new_zeros(len(x), layer.conv_dim, layer.conv_kernel_size - 1),
    )
