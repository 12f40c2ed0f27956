"""What is particular to `hrr`. test_memory_types.py holds what every memory must do."""

import math

import pytest
import torch
import torch.nn.functional as F
from layers import HEADS, HIDDEN, PUBLISHED, WIDTH, assert_close, fresh, layer
from tiny import relative_error

from norn import TitansHRR, titans_hrr
from norn.memory_layer import MemoryState
from norn.titans_hrr_scan import from_spectrum


@pytest.mark.parametrize("prior", [False, True])
def test_with_the_four_changes_off_it_is_the_published_layer(prior):
    memory, raw = layer(**PUBLISHED, memory_prior=prior), torch.randn(2, 37, HIDDEN)
    gates, x = memory.gates, F.rms_norm(raw, [HIDDEN], memory.in_norm.weight, 1e-6)
    q, k, v = (
        projection(x).unflatten(2, (HEADS, WIDTH)) for projection in (memory.q_proj, memory.k_proj, memory.v_proj)
    )
    surprise = torch.sigmoid(torch.cat([q, k], -1) @ gates.surprise_weight[0] + gates.surprise_bias)
    rate = F.softplus(x @ gates.weight[:HEADS].T + gates.bias[:HEADS])
    retention = 1 - torch.sigmoid(x @ gates.weight[HEADS:].T + gates.bias[HEADS:])
    first = torch.polar(gates.prior.radius.clamp(0, 2), gates.prior.angle).expand(2, -1, -1) if prior else None
    y, _ = titans_hrr(*map(from_spectrum, (q, k, v)), retention, rate * surprise, first)
    y = F.rms_norm(y.flatten(2), [HEADS * WIDTH], memory.out_norm.weight, 1e-6)

    assert relative_error(memory(raw)[0], memory.out_proj(y * F.silu(memory.gate_proj(x)))) < 1e-4
    assert_close(memory.write_signals(raw), (surprise, rate * surprise))


def test_initial_values():
    assert fresh(**PUBLISHED).gates.bias.tolist() == [0, 0, -2, -2]
    memory = fresh(memory_heads=4)
    half_lives = math.log(2) / F.softplus(memory.gates.bias[4:])
    assert half_lives.tolist() == pytest.approx([100, 1_000, 10_000, 100_000], rel=1e-3)
    assert torch.equal(memory.q_proj.weight, memory.k_proj.weight)


@pytest.mark.parametrize("lowering", ["to", "autocast"])
@pytest.mark.parametrize("sizes", [[4096], [1] * 256 + [3840]], ids=["whole", "steps"])
@torch.no_grad()
def test_retention_keeps_its_precision_in_bf16(lowering, sizes):
    memory, x = fresh(), torch.zeros(1, 4096, HIDDEN)
    memory.gates.bias[HEADS:] = -math.log(9999)  # a retention of 0.9999
    if lowering == "to":
        memory, x = memory.to(torch.bfloat16), x.bfloat16()
    state = MemoryState(torch.ones(1, HEADS, 2, 3, WIDTH // 2 + 1), x[:, :3])
    with torch.autocast("cpu", torch.bfloat16, enabled=lowering == "autocast"):
        for piece in x.split(sizes, 1):
            _, state = memory(piece, state)
    assert state.matrix.dtype == torch.float32
    assert (state.matrix - 0.664).abs().max() < 1e-3


def test_the_layer_is_made_from_plain_arguments_and_goes_on_from_its_state():
    torch.manual_seed(0)
    layer, x = TitansHRR(24, heads=2, head_dim=16, copies=4, unit_keys=False), torch.randn(2, 30, 24)
    whole, _ = layer(x)
    first, state = layer(x[:, :11])
    torch.testing.assert_close(torch.cat([first, layer(x[:, 11:], state)[0]], 1), whole, atol=1e-4, rtol=1e-4)
    whole.square().sum().backward()
    assert whole.shape == x.shape and all(weight.grad.any() for weight in layer.parameters())
    with pytest.raises(TypeError, match="no option 'decay'"):
        TitansHRR(24, decay=True)
