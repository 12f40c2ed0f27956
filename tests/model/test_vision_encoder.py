"""Pictures through the model and `generate`."""

import pytest
import tiny
import tiny_vision
import torch
from tiny_vision import TOKEN, TOKENS, TOWER, encode, user

from norn import NornCache
from norn.scripts.common.loading import load_norn
from norn.vision_encoder import merge_patches

GREEDY = {"max_new_tokens": 6, "do_sample": False, "eos_token_id": None}
CHATS = [[user(1, "Compare", 2, "these.")], [user("No picture here.")], [user("And this?", 3)]]


@pytest.fixture(scope="module")
def model():
    return tiny_vision.model().requires_grad_(False)


def test_merging_takes_blocks_of_two_by_two_and_pads_an_odd_grid():
    merged = merge_patches(torch.arange(1.0, 10).view(1, 9, 1))
    assert merged.tolist() == [[[1, 2, 4, 5], [3, 0, 6, 0], [7, 8, 0, 0], [9, 0, 0, 0]]]


@pytest.mark.parametrize(("size", "merge", "tokens"), [(24, True, 9), (20, True, 9), (20, False, 25)])
def test_a_config_alone_gives_a_tower_that_trains(size, merge, tokens):
    model = tiny_vision.model(vision_config=TOWER | {"image_size": size}, merge_patches=merge).train()
    ids = torch.cat([torch.full((1, tokens), TOKEN), tiny.ids(5)], 1)
    model(ids, pixel_values=torch.randn(1, 3, size, size), labels=ids).loss.backward()
    assert all(weight.grad is not None for weight in model.model.vision.parameters())
    assert model.model.vision.tower.embeddings.patch_embedding.weight.grad.any()


def test_text_alone_gives_the_text_models_logits_bit_for_bit(model):
    text_model, ids = tiny.model(seed=1), tiny.ids(40)
    assert not text_model.load_state_dict(model.state_dict(), strict=False).missing_keys
    ids[0, 7] = TOKEN  # a stray placeholder is a token like any other
    with torch.no_grad():
        assert torch.equal(model(ids).logits, text_model(ids).logits)


def test_each_picture_changes_only_what_follows_it(model):
    first, second = (encode([user(1, "and", seed, "?")]) for seed in (2, 3))
    start = int((first.input_ids[0] == TOKEN).nonzero()[TOKENS])
    changed = (model(**first).logits != model(**second).logits).any(-1)[0]
    assert changed.tolist() == [place >= start for place in range(len(changed))]


@pytest.mark.parametrize("chunk", [4, 13])
def test_a_picture_may_straddle_a_chunk(model, chunk):
    inputs = encode(CHATS[0])
    whole, chunked = model(**inputs), model(**inputs, logits_to_keep=1, prefill_chunk_size=chunk)
    assert tiny.relative_error(chunked.logits[:, -1], whole.logits[:, -1]) < 1e-4
    tiny.assert_same_state(chunked.cache, whole.cache)


@pytest.mark.parametrize(("side", "options"), [("left", {}), ("right", {}), ("left", {"num_beams": 2})])
def test_each_row_of_a_mixed_batch_equals_its_run_alone(model, side, options):
    together = model.generate(**encode(CHATS, padding=True, padding_side=side), **GREEDY, **options)
    for row, chat in zip(together, CHATS, strict=True):
        assert torch.equal(row[-6:], model.generate(**encode(chat), **GREEDY, **options)[0, -6:])


def test_beams_with_two_pictures_equal_beams_on_embeddings(model):
    inputs = encode(CHATS[0])
    embeds, _ = model.model.embed(inputs.input_ids, inputs.pixel_values)
    wide = tiny_vision.model(sliding_window=128)  # so that pictures' longer lifetimes play no part
    expected = wide.generate(inputs_embeds=embeds, num_beams=3, num_return_sequences=3, **GREEDY)
    for use_cache in (True, False):
        found = wide.generate(**inputs, num_beams=3, num_return_sequences=3, use_cache=use_cache, **GREEDY)
        assert torch.equal(found[:, -6:], expected)


@pytest.mark.parametrize(
    ("later", "kept"), [(["More?"], slice(None)), ([2, "?"], slice(None)), ([2, "?"], slice(1, 2))]
)
def test_a_later_turn_continues_from_a_cache_that_has_read_pictures(model, later, kept):
    chat = [user(1, "What?"), {"role": "assistant", "content": "That."}, user(*later)]
    cache, whole = NornCache(), encode(chat)
    model(**encode(chat[:1]), cache=cache)
    resumed = model.generate(**{**whole, "pixel_values": whole.pixel_values[kept]}, cache=cache, **GREEDY)
    assert torch.equal(resumed, model.generate(**whole, **GREEDY))


def test_pictures_that_do_not_match_their_placeholders_are_refused(model):
    inputs = encode(CHATS[0])
    for call in (model, model.generate):
        for pixels, count in ((inputs.pixel_values[:1], 1), (None, 0)):
            with pytest.raises(ValueError, match=f"18 placeholder tokens and {count} pictures"):
                call(inputs.input_ids, pixel_values=pixels)
    with pytest.raises(ValueError, match="pixel_values must be"):
        model(inputs.input_ids, pixel_values=inputs.pixel_values[..., :20])
    with pytest.raises(ValueError, match="reads no pictures"):
        tiny.model().generate(**inputs)


def test_a_picture_goes_through_nf4(model, tmp_path):
    quantised = load_norn(str(tiny_vision.save(model, tmp_path)), "cpu", "float32", four_bit=True)
    pixels = encode([user(1, 2)]).pixel_values
    with torch.no_grad():
        assert 0 < tiny.relative_error(quantised.model.vision(pixels), model.model.vision(pixels)) < 0.2
    assert quantised.generate(**encode(CHATS[0]), **GREEDY).shape[1] == encode(CHATS[0]).input_ids.shape[1] + 6
