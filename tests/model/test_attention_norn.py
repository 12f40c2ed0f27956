import functools

import pytest
import tiny
import torch

from norn import NornCache
from norn.kernels_norn import _attend_with_mass
from norn.layout_norn import plan_layout
from norn.positions_norn import locate_tokens


def plain_attention(attention, rotary, x):
    """The rule of docs/model.md, one query and one head at a time."""
    config = attention.config
    window, span = config.sliding_window, config.slot_span
    q, k, v = (tensor[0] for tensor in attention.project(x)[:3])
    scorer, (lifetimes, remarks) = attention.scorer, attention.scorer(x, config.layer_slots[0])

    @functools.cache
    def priority(j, head):
        ahead = remarks[0, [j + min(offset, window - 1) for offset in range(12)]]
        remark = (ahead @ scorer.remark.weight + scorer.remark.bias).sigmoid() * config.slot_horizon
        return j + int(lifetimes[0, head, j]) + int(remark)

    def compressed(position):
        half = span // 2
        return position if position <= half else half + (position - half) * half // position

    def logit(query, key, distance):
        return rotary(torch.tensor([[distance]]), x.dtype)(query[None, None, None]).flatten() @ key / len(key) ** 0.5

    out = torch.zeros_like(q)
    for head in range(len(q)):
        shared = head // (len(q) // len(k))
        for t in range(x.shape[1]):
            gone = list(range(t - window + 1))
            ranked = sorted(gone[config.num_sinks :], key=lambda j: (priority(j, shared), j), reverse=True)
            distances = {j: t - j for j in range(len(gone), t + 1)}
            for j in gone[: config.num_sinks] + ranked[: config.layer_slots[0]]:
                distances[j] = window + compressed(t - window) - compressed(j)
            weights = torch.stack([logit(q[head, t], k[shared, j], d) for j, d in distances.items()]).softmax(0)
            out[head, t] = weights @ v[shared, list(distances)]
    return attention.o_proj(out.transpose(0, 1).flatten(1))[None]


@pytest.mark.parametrize(("span", "shares"), [(0, None), (16, [1.0, 3.0])])
def test_blocks_follow_the_plain_rule_with_and_without_gradients(span, shares):
    backbone = tiny.model(slot_span=span, slot_shares=shares).model
    attention, x = backbone.layers[0].self_attn, torch.randn(1, 150, 64)
    tokens = locate_tokens(torch.zeros(1, dtype=torch.long), 150, None, None, fresh=True)
    layout = plan_layout(backbone.rotary_emb, tokens, x.dtype, step=False)
    with torch.no_grad():
        expected = plain_attention(attention, backbone.rotary_emb, x)
        assert tiny.relative_error(attention(x, layout, None, None)[0], expected) < 1e-5
    assert tiny.relative_error(attention(x, layout, None, None)[0], expected) < 1e-5


@torch.no_grad()
def test_the_window_is_exactly_its_length():
    model, ids = tiny.model(num_hidden_layers=1, num_sinks=0, num_slots=0), tiny.ids(30)

    def after_changing(back):
        changed = ids.clone()
        changed[0, -1 - back] += 1
        return model(changed).logits[0, -1]

    assert not torch.equal(after_changing(7), model(ids).logits[0, -1])
    assert torch.equal(after_changing(8), model(ids).logits[0, -1])


@torch.no_grad()
def test_equal_scores_keep_the_latest_tokens():
    model = tiny.model()
    model.model.layers[0].self_attn.scorer.reset_parameters()
    kept = model(tiny.ids(40)).cache.kept_positions(0)
    assert kept[0, 0].sort().values.tolist() == [0, 1, *range(26, 32)]


@pytest.mark.parametrize("through", ["input_ids", "inputs_embeds"])
@pytest.mark.parametrize(
    ("turn", "pinned"), [([1, 50, 60, 61, 2], 5), ([1, 50, *range(60, 80), 2], 8), ([1, 51, 60, 2], 2)]
)
@torch.no_grad()
def test_a_system_turn_keeps_up_to_half_of_the_slots(turn, pinned, through):
    model = tiny.model(num_slots=12, system_start_ids=[1, 50], system_end_id=2)
    ids = torch.cat([torch.tensor([turn]), tiny.ids(300)], 1)
    given = ids if through == "input_ids" else model.get_input_embeddings()(ids)
    cache = NornCache()
    for piece in given.split([1, 2, 1, ids.shape[1] - 4], 1):
        model(**{through: piece}, cache=cache)
    for layer in cache.layers:
        priority = layer.attention.priority
        assert (priority[priority >= 2**62] % 2**31).sort().values.tolist() == sorted(list(range(pinned)) * 2)


@torch.no_grad()
def test_layers_divide_the_slots_and_a_long_system_turn_never_takes_a_sinks_place():
    ids = torch.cat([torch.tensor([[1, 50, *range(60, 80), 2]]), tiny.ids(99)], 1)
    settings = {"num_slots": 12, "system_start_ids": [1, 50], "system_end_id": 2}
    even, divided = (tiny.model(**settings, slot_shares=shares)(ids).cache for shares in (None, [0.1, 1.0]))
    assert divided.nbytes == even.nbytes
    assert [divided.kept_positions(layer).shape[2] for layer in range(2)] == [2 + 3, 2 + 21]
    assert divided.kept_positions(0).sort().values[0, :, :2].tolist() == [[0, 1], [0, 1]]


@torch.no_grad()
def test_a_million_tokens_on_the_window_attends_alike_and_slots_admit():
    ids = tiny.ids(60)
    model = tiny.model(num_sinks=0, num_slots=0, memory_layers=[])
    cache = model(tiny.ids(20, seed=1)).cache
    cache.positions += 1_000_000
    assert tiny.relative_error(model(ids, cache=cache).logits[:, 20:], model(ids).logits[:, 20:]) < 1e-5

    model = tiny.model()
    cache = model(tiny.ids(40, seed=1)).cache
    cache.positions += 1_000_000
    assert ((model(ids, cache=cache).cache.kept_positions(0) > 1_000_000).sum(-1) == 6).all()


def test_the_gpu_kernel_is_called_with_shapes_that_it_accepts():
    device = "cuda" if torch.cuda.is_available() else "meta"
    q, k = torch.ones(2, 3, 5, 16, device=device), torch.ones(2, 1, 21, 16, device=device).expand(-1, 3, -1, -1)
    out, mass = _attend_with_mass(q, k, k, torch.zeros(2, 1, 5, 21, device=device))
    assert (out.shape, mass.shape) == (q.shape, q.shape[:3])
