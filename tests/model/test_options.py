"""What every block option must keep true."""

import options
import pytest
import tiny
import torch

from norn import NornCache, NornConfig, NornForCausalLM
from norn.scripts.common.loading import load_model

every_option = pytest.mark.parametrize("name", options.EVERY)


@every_option
@torch.no_grad()
def test_padded_packed_and_cut_each_document_equals_its_run_alone(name):
    model, ids = options.model(name, system_start_ids=[1, 50], system_end_id=2), tiny.ids(60, rows=3)
    ids[0, :6] = torch.tensor([1, 50, 7, 8, 9, 2])
    documents = [(0, range(60)), (1, range(23, 60)), (2, range(0, 30, 2)), (2, range(31, 55))]
    mask, positions = torch.zeros_like(ids), torch.zeros_like(ids)
    for row, columns in documents:
        mask[row, columns], positions[row, columns] = 1, torch.arange(len(columns))
    cache, sizes = NornCache(), [1, 13, 1, 1, 15, 1, 28]
    pieces = zip(*(tensor.split(sizes, 1) for tensor in (ids, mask, positions)), strict=True)
    logits = torch.cat([model(*piece, cache=cache).logits for piece in pieces], 1)
    for row, columns in documents:
        assert tiny.relative_error(logits[row, columns], model(ids[row, columns][None]).logits[0]) < 1e-4
    assert cache.nbytes == model(ids[:, :1]).cache.nbytes


@every_option
@torch.no_grad()
def test_generating_with_a_cache_equals_generating_without(name):
    model, ids = options.model(name), tiny.ids(20, rows=2)
    for beams in (1, 2):
        cached, plain = (model.generate(ids, max_new_tokens=5, num_beams=beams, use_cache=use) for use in (True, False))
        assert torch.equal(cached, plain)


@every_option
@torch.no_grad()
def test_a_saved_model_goes_on_from_a_saved_state(name, tmp_path):
    model, ids = options.model(name), tiny.ids(50)
    model.save_pretrained(tmp_path)
    model(ids[:, :30]).cache.save(tmp_path / "state")
    logits = NornForCausalLM.from_pretrained(tmp_path)(ids[:, 30:], cache=NornCache.load(tmp_path / "state")).logits
    assert tiny.relative_error(logits, model(ids).logits[:, 30:]) < 1e-4


@pytest.mark.parametrize("name", ["together", "verace"])
def test_every_weight_learns_and_accumulating_or_checkpointing_changes_nothing(name):
    model, ids = options.model(name).train(), tiny.ids(40, rows=2)

    def gradients(batches):
        model.zero_grad()
        for rows in batches:
            model(rows, labels=rows, use_cache=False, num_items_in_batch=2 * 39).loss.backward()
        assert [name for name, weight in model.named_parameters() if not weight.grad.any()] == []
        return torch.cat([weight.grad.flatten() for weight in model.parameters()])

    whole = gradients([ids])
    model.gradient_checkpointing_enable()
    assert tiny.relative_error(gradients(ids.split(1)), whole) < 1e-4


@pytest.mark.parametrize("settings", [{"dtype": "bfloat16"}, {"dtype": "float32", "four_bit": True}])
def test_the_options_run_in_half_precision_and_nf4(settings, tmp_path):
    model, ids = options.model("together", initializer_range=0.03), tiny.ids(30)
    model.save_pretrained(tmp_path)
    loaded = load_model(str(tmp_path), "cpu", **settings)
    assert loaded.generate(ids, max_new_tokens=3, min_new_tokens=3, do_sample=True).shape == (1, 33)
    assert torch.cosine_similarity(loaded(ids).logits.float(), model(ids).logits, -1).median() > 0.9


@pytest.mark.parametrize("name", ["depth-buffer", "critic", "adapters"])
@torch.no_grad()
def test_added_to_a_trained_model_an_option_starts_by_changing_nothing(name, tmp_path):
    model, ids = tiny.model(), tiny.ids(30)
    model.save_pretrained(tmp_path)
    extended = NornForCausalLM.from_pretrained(tmp_path, **options.OPTIONS[name])
    assert extended.num_parameters() > model.num_parameters()
    assert torch.equal(extended(ids).logits, model(ids).logits)


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"mlp_type": "mixture", "mixture_top_k": 65}, "mixture_top_k"),
        ({"mlp_type": "mixture", "hidden_act": "gelu"}, "hidden_act"),
        ({"early_exit": True, "num_hidden_layers": 1}, "at least 2"),
        ({"depth_buffer": True, "depth_buffer_every": 0}, "depth_buffer_every"),
        ({"adapter_bank": True, "memory_layers": []}, "memory_layers"),
        ({"adapter_threshold": 1.0}, "adapter_threshold"),
        ({"sliding_window": 0, "memory_layers": []}, "no attention"),
        ({"slot_shares": [1.0]}, "slot_shares"),
    ],
)
def test_what_cannot_work_is_refused_by_the_config(fields, message):
    with pytest.raises(ValueError, match=message):
        NornConfig(**fields)
