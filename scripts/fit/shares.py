"""Divides the slots between the layers. A few layers do nearly all of a donor's looking back, and many do none."""

from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor

from ...configuration_norn import NornConfig
from ...positions_norn import NornRotary
from .layers import Weights, donor_block

SEQUENCES = 12  # texts differ severalfold in how much they are looked back at
OPENING = 8  # times the sinks: the first tokens draw attention, but a few slots hold them
DILUTION = 0.75  # below 1, as the stream grows with depth and so dilutes an early layer's change
SHARPNESS = 0.7  # a layer's slots grow as its need to this power
FLOOR = 0.125  # of the mean, which even a layer with no need gets


@torch.no_grad()
def measure_shares(
    config: NornConfig, donor_layer: Callable[[int], Weights], embeds: Tensor, device: torch.device
) -> list[float]:
    """A layer's need is how much its output changes, beside the stream, when it sees only window and opening."""
    hidden = embeds[:SEQUENCES].to(device, copy=True)
    keys = torch.arange(hidden.shape[1], device=device)
    queries = keys[max(config.sliding_window, len(keys) * 2 // 3) :, None]
    near = (keys <= queries) & ((keys > queries - config.sliding_window) | (keys < OPENING * max(config.num_sinks, 1)))
    rotation, last = NornRotary(config)(keys[None], torch.float32), slice(-len(queries), None)
    needs = torch.zeros(config.num_hidden_layers)
    for index in range(config.num_hidden_layers):
        block = donor_block(config, index, donor_layer, device)
        attention = block.self_attn
        assert attention is not None
        for row in hidden.split(1):
            q, k, v = attention.project(block.input_layernorm(row))
            q, k = rotation(q), rotation(k)
            whole = F.scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=True)
            windowed = F.scaled_dot_product_attention(q[:, :, last], k, v, near, enable_gqa=True)
            whole, windowed = (attention.o_proj(out.transpose(1, 2).flatten(2)) for out in (whole, windowed))
            row += whole
            row += block.mlp(block.post_attention_layernorm(row))
            # The variance, since the memory makes up for a change that is the same at every token.
            change = (whole[0, last] - windowed[0]).var(0).sum()
            needs[index] += (change / row[0, last].square().sum(1).median() ** DILUTION).item()
    weights = needs.clamp(min=1e-12) ** SHARPNESS
    return [round(share, 3) for share in (FLOOR + (1 - FLOOR) * weights / weights.mean()).tolist()]
