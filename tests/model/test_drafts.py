"""Taking tokens back leaves no trace, so drafted decoding gives what plain decoding does."""

import random

import pytest
import tiny
import torch

from norn import NornCache

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
NEW = {"max_new_tokens": 40, "eos_token_id": None, "return_dict_in_generate": True}
CONFIGS = {
    "default": {"system_start_ids": [1, 50], "system_end_id": 2, "memory_fade_in": True},
    "silent inside the window": {"sliding_window": 24, "memory_fade_in": True},
    "divided slots": {"slot_shares": [1.0, 4.0]},
    "window alone": {"num_sinks": 0, "num_slots": 0, "memory_layers": []},
    "no attention": {"sliding_window": 0, "memory_layers": [0, 1]},
    "two memories": {"memory_type": "delta", "memory_feature_dim": 32, "second_memory_type": "rotation"},
}


@pytest.mark.parametrize("config", CONFIGS.values(), ids=CONFIGS)
@torch.no_grad()
def test_a_cropped_cache_is_the_one_that_never_read_those_tokens(config):
    model, draw = tiny.model(**config).to(DEVICE), random.Random(0)
    start = torch.tensor([[1, 50, 60], [9, 9, 9]], device=DEVICE)
    plain, drafting = model(start).cache, model(start).cache
    drafting.activate_past_recording()
    for turn in range(14):
        ids, mask = tiny.ids(length := draw.randint(1, 11), 2, turn).to(DEVICE), torch.rand(2, length).to(DEVICE) < 0.9
        ids[0, -1] = 2  # would end the system turn
        logits, kept = model(ids, mask, cache=drafting).logits, draw.randint(0, length)
        drafting.crop(kept - length)
        for t in range(kept):
            expected = model(ids[:, t : t + 1], mask[:, t : t + 1], cache=plain).logits
            torch.testing.assert_close(logits[mask[:, t], t], expected[mask[:, t], 0], rtol=1e-3, atol=1e-4)
        assert (drafting.archives, drafting.get_seq_length()) == (plain.archives, plain.get_seq_length())
        torch.testing.assert_close(drafting.tensors(), plain.tensors(), rtol=1e-3, atol=1e-4)
    assert plain.positions.min() > 20


@torch.no_grad()
def test_only_recorded_tokens_can_be_taken_back():
    model = tiny.model()
    cache = model(tiny.ids(9)).cache
    with pytest.raises(ValueError, match="activate_past_recording"):
        cache.crop(-1)
    cache.activate_past_recording()
    model(tiny.ids(3), cache=cache)
    for count in (-4, 2):
        with pytest.raises(ValueError, match="between -3 and 0"):
            cache.crop(count)
    model(tiny.ids(2), position_ids=torch.arange(2)[None], cache=cache)
    with pytest.raises(ValueError, match="between -0 and 0"):
        cache.crop(-1)


@pytest.mark.parametrize(
    "options",
    [
        lambda model: {"prompt_lookup_num_tokens": 5},
        lambda model: {"assistant_model": tiny.model(), "assistant_confidence_threshold": 0},
        lambda model: {"assistant_model": tiny.model(seed=1)},
        lambda model: {"assistant_model": tiny.donor()},
    ],
    ids=["lookup", "itself", "another", "donor"],
)
def test_drafted_decoding_equals_greedy_and_leaves_the_same_cache(options):
    model, ids = tiny.model(), tiny.ids(12).repeat(1, 3)
    plain, drafted = model.generate(ids, **NEW), model.generate(ids, **NEW, **options(model))
    assert torch.equal(drafted.sequences, plain.sequences)
    tiny.assert_same_state(drafted.cache, plain.cache)
    assert not drafted.cache.is_croppable


def test_drafts_save_calls_and_continue_a_given_cache():
    model, ids, calls = tiny.model(), tiny.ids(30), []
    plain = model.generate(ids, **NEW)
    model(ids[:, :20], cache=(cache := NornCache()))
    model.model.norm.register_forward_hook(lambda *_: calls.append(1))
    (twin := tiny.model()).generation_config.assistant_confidence_threshold = 0
    assert torch.equal(
        model.generate(ids, cache=cache.detach(), assistant_model=twin, **NEW).sequences, plain.sequences
    )
    assert len(calls) < 8


def test_norn_drafts_for_a_transformer():
    donor, ids = tiny.donor(), tiny.ids(30)
    assert torch.equal(donor.generate(ids, assistant_model=tiny.model(), **NEW)[0], donor.generate(ids, **NEW)[0])


def test_drafted_decoding_recalls():
    model, tokenizer = tiny.recalling(sliding_window=64), tiny.tokenizer()
    text = "The vault opens with a copper key. " + "Nothing of note happens here. " * 30 + "\n\nWhat opens the vault?"
    ids = tokenizer.apply_chat_template(
        [{"role": "user", "content": text}], add_generation_prompt=True, return_tensors="pt"
    )
    plain, drafted = model.generate(**ids, **NEW), model.generate(**ids, **NEW, prompt_lookup_num_tokens=3)
    assert "copper" in drafted.sources[0][0]["text"]
    assert (drafted.sequences.tolist(), drafted.sources) == (plain.sequences.tolist(), plain.sources)
    tiny.assert_same_state(drafted.cache, plain.cache)
