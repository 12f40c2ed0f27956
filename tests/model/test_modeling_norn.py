import itertools
import random

import pytest
import tiny
import torch

from norn import NornCache, NornConfig, NornForCausalLM

DEVICES = ["cpu", *(["cuda"] if torch.cuda.is_available() else [])]


def read(model, ids, sizes, **columns):
    cache, logits = NornCache(), []
    for start, stop in itertools.pairwise([0, *itertools.accumulate(sizes)]):
        given = {name: tensor[:, start:stop] for name, tensor in columns.items()}
        logits.append(model(ids[:, start:stop], cache=cache, **given).logits)
    return torch.cat(logits, 1), cache


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("sizes", [[1, 13, 23], [1] * 45, [200, 1, 1, 130]])
@torch.no_grad()
def test_cutting_the_input_changes_nothing(sizes, device):
    model, ids = tiny.model().to(device), tiny.ids(sum(sizes)).to(device)
    whole, (logits, cache) = model(ids), read(model, ids, sizes)
    assert tiny.relative_error(logits, whole.logits) < 1e-4
    tiny.assert_same_state(cache, whole.cache)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("seed", range(24))
@torch.no_grad()
def test_however_padded_packed_and_cut_each_document_equals_its_run_alone(seed, device):
    rng = random.Random(seed)
    model = tiny.model(
        seed,
        sliding_window=rng.choice([1, 5, 8, 140]),
        num_sinks=rng.choice([0, 2]),
        num_slots=rng.choice([0, 1, 9]),
        slot_shares=[None, [1.0, 5.0], [3.0, 1.0]][seed % 3],
        memory_fade_in=rng.random() < 0.5,
        memory_prior=rng.random() < 0.3,
        system_start_ids=[1, 50],
        system_end_id=2,
    ).to(device)
    length = rng.choice([30, 90, 300])
    ids, mask = tiny.ids(length, rows=3, seed=seed), torch.zeros(3, length, dtype=torch.long)
    positions, documents = torch.zeros_like(ids), []
    for row in range(3):
        count = rng.randint(4, length)
        columns = rng.choice([range(count), range(length - count, length), sorted(rng.sample(range(length), count))])
        edges = [0, *sorted(rng.sample(range(1, count), rng.randint(0, 2))), count]
        for start, stop in itertools.pairwise(edges):
            document = torch.tensor(columns[start:stop])
            mask[row, document], positions[row, document] = 1, torch.arange(len(document))
            if len(document) > 5 and rng.random() < 0.5:
                ids[row, document[:5]] = torch.tensor([1, 50, 7, 8, 2])
            documents.append((row, document, stop == count))
    sizes = []
    while sum(sizes) < length:
        sizes.append(min(rng.choice([1, 1, 1, 2, 17, 150]), length - sum(sizes)))

    ids, mask, positions = (tensor.to(device) for tensor in (ids, mask, positions))
    logits, cache = read(model, ids, sizes, attention_mask=mask, position_ids=positions)
    for row, document, is_last in documents:
        alone = model(ids[row, document][None])
        assert tiny.relative_error(logits[row, document], alone.logits[0]) < 1e-4
        if is_last:
            tiny.assert_same_state(cache.select([row]), alone.cache)


@pytest.mark.parametrize("gradients", [False, True])
def test_the_future_does_not_leak(gradients):
    model, ids = tiny.model(), tiny.ids(60)
    changed = ids.clone()
    changed[0, 20] += 1
    with torch.set_grad_enabled(gradients):
        before, after = model(ids).logits, model(changed).logits
    torch.testing.assert_close(before[:, :20], after[:, :20], atol=1e-5, rtol=0)
    assert tiny.relative_error(before[:, 50:], after[:, 50:]) > 1e-3


def gradients_of(model, loss):
    return torch.cat([gradient.flatten() for gradient in torch.autograd.grad(loss, list(model.parameters()))])


def test_packed_documents_give_the_gradients_of_their_runs_alone():
    model, documents = tiny.model().train(), [tiny.ids(37), tiny.ids(29, seed=1)]
    ids, positions = torch.cat(documents, 1), torch.cat([torch.arange(37), torch.arange(29)])[None]
    packed = model(ids, position_ids=positions, labels=ids).loss
    alone = sum(model(document, labels=document, num_items_in_batch=36 + 28).loss for document in documents)
    assert tiny.relative_error(gradients_of(model, packed), gradients_of(model, alone)) < 1e-4


def test_checkpointing_gives_the_same_gradients_with_a_carried_cache():
    model, ids = tiny.model().train(), tiny.ids(80)

    def second_segment():
        cache = model(ids[:, :40]).cache.detach()
        return gradients_of(model, model(ids[:, 40:], cache=cache, labels=ids[:, 40:]).loss)

    plain = second_segment()
    model.gradient_checkpointing_enable()
    assert tiny.relative_error(second_segment(), plain) < 1e-5


@torch.no_grad()
def test_a_long_prompt_is_read_in_chunks():
    model, ids = tiny.model(), tiny.ids(2100)
    whole, lengths = model(ids), []
    model.model.layers[0].register_forward_pre_hook(lambda _, args: lengths.append(args[0].shape[1]))
    chunked = model(ids, logits_to_keep=3)
    assert lengths == [1024, 1024, 52]
    assert tiny.relative_error(chunked.logits, whole.logits[:, -3:]) < 1e-4
    assert chunked.cache.nbytes == model(ids[:, :1]).cache.nbytes


@torch.no_grad()
def test_full_prefill_attends_to_the_whole_first_call_and_then_shrinks():
    ids = tiny.ids(50, rows=2)
    mask = (torch.arange(50) >= torch.tensor([[0], [7]])).long()
    first = tiny.model(full_prefill=True)(ids, attention_mask=mask)
    wide = tiny.model(sliding_window=64)(ids, attention_mask=mask)
    assert tiny.relative_error(first.logits[:, 7:], wide.logits[:, 7:]) < 1e-5
    assert first.cache.nbytes == tiny.model()(ids).cache.nbytes


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@torch.no_grad()
def test_half_precision_stays_close(dtype):
    ids = tiny.ids(70)
    expected = tiny.model(num_slots=0)(ids).logits
    logits, _ = read(tiny.model(num_slots=0).to(dtype), ids, [60] + [1] * 10)
    assert logits.dtype == dtype
    assert tiny.relative_error(logits.float(), expected) < 0.06


@pytest.mark.parametrize(("preset", "parameters"), [("v20-5b", 5.36e9), ("v20-9b", 9.55e9)])
def test_presets_have_the_published_sizes(preset, parameters):
    with torch.device("meta"):
        model = NornForCausalLM(NornConfig.from_preset(preset))
    assert model.num_parameters() == pytest.approx(parameters, rel=0.005)


@pytest.mark.parametrize(
    "fields",
    [
        {"sliding_window": -1},
        {"num_slots": 1.5},
        {"num_key_value_heads": 4},
        {"head_dim": 63},
        {"memory_layers": [30]},
        {"memory_type": "lstm"},
        {"memory_copies": 34},
        {"slot_span": 8000},
    ],
)
def test_an_impossible_config_names_its_field(fields):
    with pytest.raises(ValueError, match=next(iter(fields))):
        NornConfig(**fields)
