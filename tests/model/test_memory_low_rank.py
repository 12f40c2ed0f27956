"""`delta`, `rotation` and `unitary` against their equations, written out here with whole matrices."""

import pytest
import torch
import torch.nn.functional as F
from layers import HEADS, HIDDEN, WIDTH, assert_close, fresh, in_pieces, layer
from tiny import relative_error

from norn import memory_delta, memory_low_rank
from norn.memory_layer import Steps
from norn.memory_low_rank import Update, chunked, loop, unit
from norn.scripts.lab.bench.tasks.invariants import strayed

EYE = torch.eye(WIDTH, dtype=torch.float64)


def reads_of_one_head(memory, q, k, v, retention, strength):
    steps = Steps(
        *(x.float()[None, :, None].expand(1, -1, HEADS, *x.shape[1:]) for x in (q, k, v, retention, strength))
    )
    return memory.scan(steps, memory.blank_matrix(steps.q), None, False)[0][0, :, 0].double()


@pytest.mark.parametrize("features", ("quad2", "none", "rand_linear"))
def test_delta_is_the_gated_delta_rule_read_before_the_write(features):
    memory = fresh(memory_type="delta", memory_features=features)
    (q, k, v), (alpha, beta) = torch.randn(3, 70, WIDTH), torch.rand(2, 70)
    state, expected = torch.zeros(WIDTH, memory.key_width), []
    for query, key, value, a, b in zip(*memory.features(torch.stack([q, k])), v, alpha, beta, strict=True):
        expected.append(state @ query)
        state = a * state + b * torch.outer(value - a * state @ key, key)
    assert relative_error(reads_of_one_head(memory, q, k, v, alpha, beta), torch.stack(expected)) < 1e-5


def rotation_factor(k, v, delta):
    generator = delta * (torch.outer(v, k) - torch.outer(k, v))
    return torch.linalg.solve(EYE - generator / 2, EYE + generator / 2)


def unitary_factor(k, v, gamma):
    half, c = 0.5j * gamma, k @ v
    plus, minus = half / (1 - half * (1 + c)), -half / (1 + half * (1 - c))
    return EYE + plus * torch.outer(k + v, k + v) + minus * torch.outer(k - v, k - v)


@pytest.mark.parametrize(("kind", "factor"), [("rotation", rotation_factor), ("unitary", unitary_factor)])
def test_the_state_is_the_product_of_the_tokens_factors(kind, factor, monkeypatch):
    monkeypatch.setattr(memory_low_rank, "SOFTNESS", 0.0)  # the formula for U needs lengths of exactly 1
    memory = fresh(memory_type=kind)
    (q, k, v), strength = F.normalize(torch.randn(3, 70, WIDTH).double(), dim=-1), torch.rand(70).double()
    state, expected = EYE, []
    for query, *token in zip(q, k, v, strength, strict=True):
        turn = factor(*token)
        state = state.to(turn) @ turn
        read = state @ query.to(turn) - query
        expected.append(torch.view_as_real(read).flatten() if read.is_complex() else read)
    assert relative_error(reads_of_one_head(memory, q, k, v, torch.ones(70), strength), torch.stack(expected)) < 1e-5


@pytest.mark.parametrize(
    ("settings", "strongest"),
    [({"memory_type": "delta"}, 0.99), ({"memory_type": "rotation"}, 0.1), ({"memory_type": "unitary"}, 0.1)],
)
def test_the_gates_have_their_published_ranges(settings, strongest):
    memory = fresh(**settings, memory_decay=True)
    x = torch.zeros(1, 1, HIDDEN)
    decays = settings["memory_type"] == "delta"
    assert memory.gates(x, x, x)[2].flatten().tolist() == pytest.approx([0.999 if decays else 1] * 2)
    memory.gates.bias.data = torch.tensor([200.0, -200.0]).repeat(1 + decays)
    _, strength, retention = memory.gates(x, x, x)
    assert strength.flatten().tolist() == pytest.approx([strongest, 0])
    assert retention.flatten().tolist() == [1, 0.5 if decays else 1]


@pytest.mark.parametrize("numbers", [torch.float64, torch.complex128])
@pytest.mark.parametrize(
    ("length", "rank", "read_first"), [(2, 1, True), (32, 2, False), (65, 3, True), (63, 1, False)]
)
def test_the_solver_equals_the_loop_at_any_rank_and_at_retentions_of_0_and_1(numbers, length, rank, read_first):
    torch.manual_seed(0)
    query, keys = torch.randn(3, length, 7).double(), unit(torch.randn(3, length, rank, 7).double())
    values, erasure = (
        torch.randn(3, length, rank, 5, dtype=numbers),
        torch.rand(3, length, rank, rank, dtype=numbers) / 4,
    )
    retention = (3 * torch.rand(3, length).double() - 0.2).clamp(0, 1)
    state = torch.randn(3, 7, 10 if numbers.is_complex else 5).double()
    leaves = [x.requires_grad_() for x in (query, keys, values, erasure, retention, state)]

    def results(path):
        outputs = path(Update(*leaves[:4]), retention, state, read_first)
        return *outputs, *torch.autograd.grad(sum(output.sin().sum() for output in outputs), leaves)

    assert_close(results(chunked), results(loop), 1e-10)


def test_quad2_has_a_fixed_table_of_distinct_pairs_and_less_crosstalk_than_its_controls():
    memories = {
        kind: fresh(memory_type="delta", memory_features=kind, memory_head_dim=32)
        for kind in ("quad2", "none", "rand_linear")
    }
    keys = torch.randn(1, 512, 32)
    features = {kind: memory.features(keys)[0] for kind, memory in memories.items()}
    crosstalk = {kind: (x @ x.T).triu(1).abs().sum().item() / (512 * 511 / 2) for kind, x in features.items()}
    assert [x.shape[1] for x in features.values()] == [256, 32, 256]
    assert crosstalk["quad2"] < 0.06 < 0.13 < min(crosstalk["none"], crosstalk["rand_linear"])

    # Saved models depend on these tables, and do not hold them.
    pairs, signs = (memory_delta._draw_table(kind, 32, 256, torch.device("cpu")) for kind in ("quad2", "rand_linear"))
    x, pairs = unit(keys[0]), pairs[:, 32:]
    assert relative_error(features["quad2"], unit(torch.cat([x, 32**0.5 * x[:, pairs[0]] * x[:, pairs[1]]], 1))) < 1e-6
    assert pairs.unique(dim=1).shape == (2, 224)
    assert (pairs[0] < pairs[1]).all()
    assert ((pairs * torch.arange(224)).sum(1).tolist(), (signs * torch.arange(256)).sum().item()) == (
        [239433, 510451],
        -4458,
    )


@pytest.mark.parametrize("kind", ["rotation", "unitary"])
@torch.no_grad()
def test_the_invariants_hold_for_100000_tokens_in_bf16(kind):
    memory, state = layer(memory_type=kind).to(torch.bfloat16), None
    x = torch.randn(2, 100_000, HIDDEN).bfloat16()
    x[1] = x[1, 0]
    for piece in (*x[:, :200].split(1, 1), x[:, 200:]):
        _, state = memory(piece, state)
    assert state.matrix.abs().max() > 0.5
    for errors in map(strayed, state.matrix):
        assert errors["norm_drift"] < 1e-4
        assert errors["unitarity_error"] < 1e-3
    assert strayed(1.01 * state.matrix[0])["unitarity_error"] > 1e-3


@pytest.mark.skipif(
    not (memory_delta.FLA_DEVICE and torch.cuda.is_available()), reason="needs a GPU and flash-linear-attention"
)
def test_flash_linear_attention_s_kernel_equals_the_solver(monkeypatch):
    memory = layer(memory_type="delta", memory_head_dim=32, memory_decay=True).to("cuda", torch.bfloat16)
    x = torch.randn(2, 300, HIDDEN).to("cuda", torch.bfloat16).requires_grad_()
    marks = torch.rand(2, 300).cuda() > 0.2, torch.rand(2, 300).cuda() < 0.02

    def results():
        output, state = in_pieces(memory, [100, 200], x, *marks)
        return output, state.matrix, *torch.autograd.grad(output.float().sin().sum(), [x, *memory.parameters()])

    fused = results()
    monkeypatch.setattr(memory_delta, "FLA_DEVICE", None)
    assert_close(fused, results(), 0.05)
