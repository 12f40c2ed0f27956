import pickle
import resource

import pytest
import tiny
import torch
from safetensors import safe_open
from safetensors.torch import save_file

from norn import NornCache, NornForCausalLM


@pytest.fixture(autouse=True)
def no_gradients():
    with torch.no_grad():
        yield


@pytest.fixture
def model(tiny_folder):
    return NornForCausalLM.from_pretrained(tiny_folder)


@pytest.fixture
def state(model, tmp_path):
    model(tiny.ids(50)).cache.save(tmp_path / "book.state", extra={"title": "Æsop"})
    return tmp_path / "book.state"


def test_the_size_is_the_same_at_2000_and_32000_tokens(model):
    short, long = (model(tiny.ids(length), logits_to_keep=1).cache for length in (2000, 32000))
    assert (long.get_seq_length(), long.nbytes) == (32000, short.nbytes)


def test_the_demo_models_cache_is_at_most_46_mb(demo_folder):
    model = NornForCausalLM.from_pretrained(demo_folder, dtype=torch.bfloat16)
    assert 20e6 < model(tiny.ids(2)).cache.nbytes <= 46e6


@pytest.mark.parametrize("length", [1, 20])
def test_a_loaded_state_continues_exactly(model, state, length):
    loaded, ids = NornCache.load(state), tiny.ids(length, seed=1)
    assert (loaded.get_seq_length(), loaded.extra) == (50, {"title": "Æsop"})
    expected = model(ids, cache=model(tiny.ids(50)).cache).logits
    assert torch.equal(model(ids, cache=pickle.loads(pickle.dumps(loaded))).logits, expected)
    assert torch.equal(model(ids, cache=loaded).logits, expected)


def test_a_state_follows_its_model_to_another_dtype_and_folder(model, state, tmp_path):
    model.to(torch.bfloat16).save_pretrained(tmp_path / "moved")
    cache = NornForCausalLM.from_pretrained(tmp_path / "moved")(tiny.ids(1), cache=NornCache.load(state)).cache
    assert cache.layers[1].attention.keys.dtype == torch.bfloat16
    assert cache.layers[1].memory.matrix.dtype == torch.float32


def test_another_models_state_is_refused_by_name(tiny_folder, state, tmp_path):
    other = NornForCausalLM.from_pretrained(tiny.save(tiny.model(seed=1), tmp_path / "other"))
    with pytest.raises(ValueError, match=f"another model: {tiny_folder}.*not {tmp_path}/other"):
        other.generate(tiny.ids(51), cache=NornCache.load(state), max_new_tokens=1)
    with pytest.raises(ValueError, match=r"sliding_window=8.*sliding_window=9"):
        NornForCausalLM.from_pretrained(tiny_folder, sliding_window=9)(tiny.ids(1), cache=NornCache.load(state))


@pytest.mark.parametrize("length", [0, 5, 200, -1])
def test_a_truncated_state_is_refused_by_name(state, length):
    state.write_bytes(state.read_bytes()[:length])
    with pytest.raises(ValueError, match=r"book\.state is truncated"):
        NornCache.load(state)


def test_other_files_and_later_formats_are_refused_by_name(tiny_folder, state):
    with pytest.raises(ValueError, match=r"model\.safetensors is not a Norn state"):
        NornCache.load(tiny_folder / "model.safetensors")
    with pytest.raises(FileNotFoundError, match=str(tiny_folder)):
        NornCache.load(tiny_folder)
    with safe_open(state, "pt") as file:
        save_file(file.get_tensors(), state.with_name("later"), file.metadata() | {"format_version": "99"})
    with pytest.raises(ValueError, match="later has state format 99"):
        NornCache.load(state.with_name("later"))


def test_a_save_that_fails_leaves_the_old_state_and_nothing_else(model, state):
    before, cache = state.read_bytes(), model(tiny.ids(9)).cache
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    with pytest.raises(OSError, match=r"could not write .*book\.state"):
        resource.setrlimit(resource.RLIMIT_FSIZE, (1000, limits[1]))
        try:
            cache.save(state)
        finally:
            resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert state.read_bytes() == before
    assert list(state.parent.iterdir()) == [state]


def test_rows_can_be_joined_and_copied(model):
    documents, ids = [tiny.ids(5), tiny.ids(37, seed=1)], tiny.ids(1, rows=3, seed=2)
    joined = NornCache.cat([model(document).cache for document in documents])
    logits = model(ids, cache=joined.select([1, 0, 1])).logits
    for row, source in enumerate([1, 0, 1]):
        alone = model(torch.cat([documents[source], ids[row, None]], 1)).logits
        assert tiny.relative_error(logits[row], alone[0, -1:]) < 1e-4
    tiny.assert_same_state(joined.select([1]), model(documents[1]).cache)


@pytest.mark.parametrize("modes", [(True, True, False), (False, True, False), (True, False, True)])
def test_a_cache_goes_in_and_out_of_inference_mode(model, modes):
    ids, cache = tiny.ids(41), NornCache()
    for piece, inference in zip(ids.split(20, 1), modes, strict=True):
        with torch.inference_mode(inference), torch.no_grad():
            logits = model(piece, cache=cache).logits
    assert tiny.relative_error(logits, model(ids).logits[:, -1:]) < 1e-4


def test_rollback_is_refused(model):
    with pytest.raises(ValueError, match="can take back only"):
        model(tiny.ids(9)).cache.crop(-1)
