"""Small seeded memory layers."""

import torch
from tiny import relative_error

from norn import NornConfig
from norn.modeling_norn import MEMORIES

HIDDEN, HEADS, WIDTH = 24, 2, 10
PUBLISHED = {"memory_long_retention": False, "memory_key_conv": False, "memory_unit_keys": False, "memory_copies": 1}


def fresh(**settings):
    torch.manual_seed(0)
    sizes = {"hidden_size": HIDDEN, "num_attention_heads": 2, "memory_heads": HEADS, "memory_head_dim": WIDTH}
    config = NornConfig(**sizes | {"memory_copies": 3} | settings)
    return MEMORIES[config.memory_type](config)


def layer(**settings):
    """Every parameter is moved off its initial value, so that none can be ignored unnoticed."""
    memory = fresh(**settings)
    with torch.no_grad():
        for weight in memory.parameters():
            weight.add_(0.2 * torch.randn_like(weight))
    return memory


def assert_close(actual, expected, tolerance=1e-4):
    for ours, theirs in zip(actual, expected, strict=True):
        assert ours.shape == theirs.shape
        assert relative_error(ours, theirs) < tolerance


def in_pieces(memory, sizes, x, mask=None, starts=None, in_place=False):
    state, outputs, begin = None, [], 0
    for size in sizes:
        x_, mask_, starts_ = (None if part is None else part[:, begin : begin + size] for part in (x, mask, starts))
        output, state = memory(x_, state, mask_, starts_, in_place)
        outputs.append(output)
        begin += size
    return torch.cat(outputs, 1), state
