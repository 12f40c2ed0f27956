import copy
import math

import pytest
import torch
import torch.nn.functional as F
from tiny import relative_error

from norn import NornConfig, titans_hrr
from norn.scan_titans_hrr import from_spectrum
from norn.titans_hrr_layer import MemoryState, TitansHRR

HIDDEN, HEADS, WIDTH = 24, 2, 10
PUBLISHED = {"memory_long_retention": False, "memory_key_conv": False, "memory_unit_keys": False, "memory_copies": 1}
VARIANTS = {"default": {}, "prior": {"memory_prior": True}, "published": PUBLISHED}
every_variant = pytest.mark.parametrize("settings", VARIANTS.values(), ids=VARIANTS)


def fresh(**settings):
    torch.manual_seed(0)
    sizes = {"hidden_size": HIDDEN, "num_attention_heads": 2, "memory_heads": HEADS, "memory_head_dim": WIDTH}
    return TitansHRR(NornConfig(**sizes | {"memory_copies": 3} | settings))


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


def test_a_fresh_key_is_the_previous_token_s_query():
    memory, seen = fresh(), []
    for projection in (memory.q_proj, memory.k_proj):
        projection.register_forward_hook(lambda module, args, output: seen.append(output))
    memory(torch.randn(1, 9, HIDDEN))
    queries, keys = seen
    assert relative_error(keys[:, 1:], queries[:, :-1]) < 1e-6


@every_variant
@pytest.mark.parametrize("marked", [False, True])
@torch.no_grad()
def test_any_cut_gives_the_same_output_and_state(settings, marked):
    memory, x = layer(**settings), torch.randn(3, 37, HIDDEN)
    marks = (torch.rand(3, 37) > 0.3, torch.rand(3, 37) < 0.15) if marked else (None, None)
    whole, last = memory(x, None, *marks)
    for sizes, in_place in (([1, 13, 2, 21], False), ([1] * 37, False), ([1] * 37, True)):
        output, state = in_pieces(memory, sizes, x, *marks, in_place)
        assert_close((output, *state), (whole, *last))


@every_variant
def test_skipped_tokens_leave_no_trace(settings):
    memory, x = layer(**settings), torch.randn(4, 37, HIDDEN)
    mask = torch.stack([torch.arange(37) >= 32, torch.arange(37) < 5, torch.rand(37) > 0.5, torch.arange(37) == 20])
    output, state = memory(x.masked_fill(~mask[..., None], math.nan), None, mask, ~mask)
    for row, real in enumerate(mask):
        alone, its_state = memory(x[row, real][None])
        assert_close((output[row, real], *(part[row] for part in state)), (alone[0], *(part[0] for part in its_state)))
    assert not memory.write_signals(x, None, mask)[1][~mask].any()


@every_variant
def test_packed_documents_equal_their_runs_alone_gradients_too(settings):
    memory, sizes = layer(**settings), [35, 1, 2, 30]
    x, weights = torch.randn(1, sum(sizes), HIDDEN, requires_grad=True), torch.randn(1, sum(sizes), HIDDEN)
    starts = torch.cat([torch.arange(size) == 0 for size in sizes])[None]
    _, earlier = memory(torch.randn(1, 5, HIDDEN))
    packed, state = memory(x, earlier, None, starts)
    runs = [memory(document) for document in x.split(sizes, 1)]
    apart = torch.cat([output for output, _ in runs], 1)
    assert_close((packed, *state), (apart, *runs[-1][1]))
    assert_close(*(torch.autograd.grad(output, [x, *memory.parameters()], weights) for output in (packed, apart)))


@every_variant
def test_the_future_does_not_leak(settings):
    memory, x = layer(**settings), torch.randn(1, 37, HIDDEN)
    changed = x.clone()
    changed[:, 20] = torch.randn(HIDDEN)
    before, after = memory(x)[0], memory(changed)[0]
    assert torch.equal(before[:, :20], after[:, :20])
    assert relative_error(before[:, 25:], after[:, 25:]) > 1e-3


@torch.no_grad()
def test_only_in_place_changes_the_given_state():
    memory, x = layer(), torch.randn(2, 9, HIDDEN)
    _, state = memory(x)
    before = copy.deepcopy(state)
    memory(x, state)
    _, expected = memory(x[:, :1], state)
    assert all(map(torch.equal, state, before))
    _, returned = memory(x[:, :1], state, in_place=True)
    assert all(ours is given for ours, given in zip(returned, state, strict=True))
    assert all(map(torch.equal, state, expected))


@torch.no_grad()
def test_the_step_traces_as_one_graph_of_real_tensors():
    memory, x, flags = layer(memory_prior=True), torch.randn(2, 9, HIDDEN), torch.tensor([[True], [False]])
    _, state = memory(x)
    expected, next_state = memory(x[:, :1], state, flags, flags)

    def backend(graph, inputs):
        values = [node.meta.get("example_value") for node in graph.graph.nodes]
        assert not any(value.is_complex() for value in values if isinstance(value, torch.Tensor))
        return graph

    output, _ = torch.compile(memory, fullgraph=True, backend=backend)(x[:, :1], state, flags, flags, True)
    assert_close((output, *state), (expected, *next_state))


def test_it_trains_after_running_in_inference_mode():
    memory, x = layer(memory_head_dim=22), torch.randn(1, 1, HIDDEN)  # a width whose tables no other test has made
    with torch.inference_mode():
        memory(x)
    _, state = memory(x)
    memory(x, memory(x, state)[1])[0].sum().backward()
    assert memory.v_proj.weight.grad.any()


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
    assert state.trace.dtype == torch.float32
    assert (state.trace - 0.664).abs().max() < 1e-3


@pytest.mark.parametrize("settings", [{}, PUBLISHED], ids=["default", "published"])
@pytest.mark.parametrize("forgetting", [-200.0, 200.0], ids=["keeps all", "keeps nothing"])
def test_20000_identical_tokens_stay_finite_in_fp16(settings, forgetting):
    memory = layer(**settings).half()
    memory.gates.bias.data[HEADS:] = forgetting
    output, state = memory(torch.randn(HIDDEN).half().expand(1, 20_000, HIDDEN))
    output[:, -8:].float().mean().backward()
    assert output.any()
    assert all(x.isfinite().all() for x in (output, *state, *(weight.grad for weight in memory.parameters())))


def test_it_runs_on_the_meta_device():
    with torch.device("meta"):
        output, _ = fresh()(torch.empty(2, 5, HIDDEN))
    assert output.shape == (2, 5, HIDDEN)
