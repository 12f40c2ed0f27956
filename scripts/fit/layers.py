"""Runs the donor and Norn side by side, one layer at a time, and fits each layer's added weights on the way.

Only one layer is ever on the device, and no gradient passes through the donor.
"""

from collections.abc import Callable, Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from ...configuration_norn import NornConfig
from ...modeling_norn import NornBlock
from ...positions_norn import Layout, NornRotary, locate_tokens, plan_layout
from .memory import fit_memory
from .slots import attend_and_tally, fit_scorer

Weights = dict[str, Tensor]


class Progress(NamedTuple):
    """Everything needed to go on from a layer."""

    layers_done: int
    donor_stream: Tensor  # [sequences, T, hidden], fp32 on the CPU
    norn_stream: Tensor
    added: Weights  # by their names in the model
    explained: dict[str, float]  # by memory layer: the share of the gap between the streams that it closes


def is_added(name: str) -> bool:
    return ".scorer." in name or "memory." in name


def donor_block(
    config: NornConfig, index: int, donor_layer: Callable[[int], Weights], device: torch.device
) -> NornBlock:
    """The donor's layer, with added weights that are not yet fitted."""
    block = NornBlock(config, index)
    block.load_state_dict(donor_layer(index), strict=False)
    return block.to(device).eval()


@torch.no_grad()
def fit_layers(
    config: NornConfig,
    donor_layer: Callable[[int], Weights],
    progress: Progress,
    planted: Tensor,
    device: torch.device,
    seed: int,
) -> Iterator[Progress]:
    """Yields after each layer. The streams of `progress` are updated in place."""
    _, donor_stream, norn_stream, added, explained = progress
    tokens = locate_tokens(torch.zeros(1, dtype=torch.long, device=device), planted.shape[1], None, None, fresh=True)
    layout = plan_layout(NornRotary(config), tokens, torch.float32, step=False)
    for index in range(progress.layers_done, config.num_hidden_layers):
        torch.manual_seed(seed + index)  # so that a resumed run gives the same weights
        block = donor_block(config, index, donor_layer, device)
        share = _fit_block(block, config, layout, donor_stream, norn_stream, planted)
        if share is not None:
            explained[str(index)] = share
        for name, weight in block.state_dict().items():
            if is_added(name):
                added[f"model.layers.{index}.{name}"] = weight.cpu()
        yield progress._replace(layers_done=index + 1)


def _fit_block(
    block: NornBlock, config: NornConfig, layout: Layout, donor_stream: Tensor, norn_stream: Tensor, planted: Tensor
) -> float | None:
    attention, device, share = block.self_attn, layout.base_priority.device, None
    assert attention is not None

    def add(stream: Tensor, inputs: Tensor, branch: Callable[[Tensor], Tensor]) -> None:
        for row, row_inputs in zip(stream.split(1), inputs.split(1), strict=True):
            row += branch(row_inputs.to(device)).cpu()

    worth = []

    def donor_attention(hidden: Tensor) -> Tensor:
        q, k, v = attention.project(block.input_layernorm(hidden))
        out, tally = attend_and_tally(layout.rotation(q)[0], layout.rotation(k)[0], v[0], config.sliding_window)
        worth.append(tally.cpu())
        return attention.o_proj(out.transpose(0, 1).flatten(1))

    add(donor_stream, donor_stream, donor_attention)

    x = torch.empty_like(norn_stream)
    for row, hidden in zip(x, norn_stream, strict=True):
        row.copy_(block.input_layernorm(hidden.to(device)))
    if attention.scorer is not None:
        steps = min(max(planted.numel() // 150, 100), 1500)
        fit_scorer(attention.scorer, config, x, torch.stack(worth), planted, steps)
    add(norn_stream, x, lambda inputs: attention(inputs, layout, None, None)[0])

    if (memory := block.memory) is not None:
        fade_in = torch.ones_like(x[:1, :, :1], device=device) if layout.fade_in is None else layout.fade_in
        weight = donor_stream.norm(dim=-1, keepdim=True).clamp(min=1e-6).reciprocal()  # later layers see directions
        gap = donor_stream - norn_stream
        share = fit_memory(memory, x, gap, weight, fade_in[0], config.sliding_window)
        add(norn_stream, x, lambda inputs: memory(inputs)[0] * fade_in)

    for stream in (donor_stream, norn_stream):
        pieces = stream.view(-1, stream.shape[-1])
        for piece in pieces.split(1024):
            piece += block.mlp(block.post_attention_layernorm(piece.to(device))).cpu()
    return share
