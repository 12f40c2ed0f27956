"""The archive and its holograms, and what a cache knows of its own tokens and model."""

import os
import random
import threading
from itertools import pairwise

import numpy as np
import pytest
import tiny
import torch
from peft import LoraConfig, get_peft_model
from safetensors import safe_open
from safetensors.torch import load_file, save_file

from norn import NornCache, NornForCausalLM
from norn.recall_archive import PAGE, Archive
from norn.titans_hrr_scan import chunked_complex, superpose


@pytest.fixture(scope="module")
def model():
    return tiny.recalling(archive_tokens=1024).requires_grad_(False)


def test_a_hologram_is_the_state_that_the_titans_hrr_scan_writes():
    torch.manual_seed(0)
    key, value = torch.randn(2, 3, 64, 1, 33, dtype=torch.complex64)
    strength, blank = torch.rand(3, 64, 1), torch.zeros(3, 1, 4, 33, dtype=torch.complex64)
    _, state = chunked_complex(key, key, value * strength[..., None], torch.ones_like(strength), blank)
    assert tiny.relative_error(superpose(key[:, :, 0], value[:, :, 0], strength[:, :, 0], 4), state[:, 0]) < 1e-5


def test_a_few_of_a_passages_tokens_light_up_its_hologram_alone(model):
    backbone, ids = model.model, tiny.ids(PAGE)[0].numpy()
    x = backbone.holograms(backbone.early_states(ids))
    x = torch.nn.functional.normalize(x - x.mean(0), dim=-1)
    holograms = backbone.holograms.write(x)
    for passage in range(8):
        cue = x[passage * 64 + 10 :][:24]
        assert backbone.holograms.score(holograms, cue).sum(1).argmax() == passage


@pytest.mark.parametrize("seed", range(5))
def test_an_archive_is_the_same_however_its_tokens_arrive(seed):
    rng, ids = random.Random(seed), np.arange(3000)
    cuts = [0, *sorted(rng.sample(range(3000), 20)), 3000]
    archive = Archive(1000)
    for start, stop in pairwise(cuts):
        archive = archive.extended(ids[start:stop]).indexed(lambda page: page[:2].tobytes())
    assert archive == Archive(1000).extended(ids).indexed(lambda page: page[:2].tobytes())
    assert (archive.length, archive.dropped) == (3000, 2000)
    assert archive.ids().tolist() == list(range(archive.first, 3000)) and archive.first <= 2000
    assert archive.first_difference(ids) is None
    for place, expected in [(5, -1), (2345, 2345)]:
        assert archive.first_difference(np.where(ids == place, 0, ids)) == expected


def test_the_archive_holds_the_real_tokens_of_the_current_document_whatever_the_calls(model):
    ids = tiny.ids(700, rows=2)
    mask = torch.rand(2, 700, generator=torch.Generator().manual_seed(0)) > 0.1
    whole, pieces = model(ids, mask, cache=NornCache()).cache, NornCache()
    for start, stop in [(0, 300), (300, 301), (301, 302), (302, 700)]:
        model(ids[:, start:stop], mask[:, start:stop], cache=pieces)
    assert whole.archives == pieces.archives
    for row, archive in enumerate(whole.archives):
        assert archive == model(ids[row, mask[row]][None], cache=NornCache()).cache.archives[0]
        assert archive.ids().tolist() == ids[row, mask[row]].tolist() and len(archive.holograms) == 1

    model(ids[:, :40], position_ids=torch.arange(40)[None], cache=whole)
    assert whole.get_seq_length() == 40
    assert [archive.ids().tolist() for archive in whole.archives] == ids[:, :40].tolist()


def test_the_size_is_fixed_while_copies_share_pages_and_files_hold_only_the_filled_part(model, tmp_path):
    short, full = (model(tiny.ids(length), cache=NornCache()).cache for length in (5, 2600))
    assert short.nbytes == full.nbytes
    assert all(a is b for a, b in zip(full.clone().archives[0].holograms, full.archives[0].holograms, strict=True))
    for name, cache in [("short", short), ("full", full)]:
        cache.save(tmp_path / name)
        assert NornCache.load(tmp_path / name).archives == cache.archives
    grown = (tmp_path / "full").stat().st_size - (tmp_path / "short").stat().st_size
    assert 2 * 10240 <= grown < 2 * 10240 + 1000


def test_compiled_steps_archive_their_tokens_too(model):
    ids = tiny.ids(520)
    cache, step = model(ids[:, :508]).cache, torch.compile(model, backend="eager", fullgraph=True)
    for place in range(508, 519):
        step(ids[:, place : place + 1], cache=cache)
    model(ids[:, 519:], cache=cache)
    assert cache.archives == model(ids, cache=NornCache()).cache.archives


@pytest.mark.parametrize("make", [tiny.model, tiny.recalling])
def test_generate_refuses_a_sequence_that_the_cache_has_not_read(make):
    model, ids = make(), tiny.ids(90)
    cache, changed = model(ids[:, :40]).cache.detach(), ids.clone()
    changed[0, 17] += 1
    for given, place in [(changed, 17), (ids[:, 40:], 0)]:
        with pytest.raises(ValueError, match=f"differs at token {place} "):
            model.generate(given, cache=cache, max_new_tokens=1)
    assert cache.get_seq_length() == 40


def test_any_damage_to_a_state_file_is_refused(model, tmp_path):
    model(tiny.ids(600), cache=NornCache()).cache.save(good := tmp_path / "good", {"note": "kept"})
    data, rng, bad = good.read_bytes(), random.Random(0), tmp_path / "bad"
    header = 8 + len(data[8 : 8 + int.from_bytes(data[:8], "little")].rstrip())
    for _ in range(300):
        at = rng.randrange(header if rng.random() < 0.5 else len(data))
        flipped = data[:at] + bytes([data[at] ^ (1 << rng.randrange(8))]) + data[at + 1 :]
        damaged = rng.choice([flipped, data[:at], data[:at] + bytes(4096) + data[at + 4096 :], data + b"x"])
        if damaged != data:
            bad.write_bytes(damaged)
            with pytest.raises(ValueError, match="bad"):
                NornCache.load(bad)
    with safe_open(good, "pt") as file:
        save_file({name: x for name, x in load_file(good).items() if "layers.1" not in name}, bad, file.metadata())
    with pytest.raises(ValueError, match="checksum"):
        NornCache.load(bad)


def with_adapter(model):
    return get_peft_model(model, LoraConfig(target_modules=["q_proj"], init_lora_weights=False)).eval()


def trained(model):
    model(tiny.ids(20), labels=tiny.ids(20)).loss.backward()
    torch.optim.Adam(model.parameters(), 1e-4).step()
    return model


def edited(model):
    weights = load_file(path := f"{model.name_or_path}/model.safetensors")
    weights["model.layers.1.mlp.up_proj.weight"] = weights["model.layers.1.mlp.up_proj.weight"] * 1.1
    save_file({name: weight.clone() for name, weight in weights.items()}, f"{path}.new", {"format": "pt"})
    os.replace(f"{path}.new", path)
    return NornForCausalLM.from_pretrained(model.name_or_path)


def with_other_eps(model):
    return NornForCausalLM.from_pretrained(model.name_or_path, rms_norm_eps=1e-3)


@pytest.mark.parametrize("change", [with_adapter, trained, edited, with_other_eps])
def test_a_state_is_refused_by_a_model_that_has_changed(change, tmp_path):
    model = NornForCausalLM.from_pretrained(tiny.save(tiny.recalling(), tmp_path / "model"))
    cache = model(tiny.ids(30)).cache.detach()
    cache.save(tmp_path / "state")
    changed = change(model)
    for state in (cache, NornCache.load(tmp_path / "state")):
        with pytest.raises(ValueError, match="this state was written by"):
            changed(tiny.ids(5), cache=state)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_a_state_is_taken_by_the_same_weights_in_another_dtype(dtype, tmp_path):
    folder = tiny.save(tiny.recalling(), tmp_path / "model")
    NornForCausalLM.from_pretrained(folder)(tiny.ids(30)).cache.save(tmp_path / "state")
    cache = NornCache.load(tmp_path / "state")
    NornForCausalLM.from_pretrained(folder, dtype=dtype)(tiny.ids(5), cache=cache)
    assert cache.get_seq_length() == 35


def test_a_cache_whose_call_was_interrupted_is_refused(model, tmp_path):
    def interrupt(*_):
        raise KeyboardInterrupt

    cache = model(tiny.ids(30)).cache
    with model.model.layers[1].register_forward_pre_hook(interrupt), pytest.raises(KeyboardInterrupt):
        model(tiny.ids(1), cache=cache)
    for use in (lambda: model(tiny.ids(1), cache=cache.clone()), lambda: cache.save(tmp_path / "state")):
        with pytest.raises(ValueError, match="did not finish"):
            use()


def test_two_threads_each_trace_their_own_tokens():
    model, inputs, traces = tiny.model(), [tiny.ids(20), tiny.ids(31, seed=1)], {}
    expected, meeting = [model.trace_memory(ids).surprise for ids in inputs], threading.Barrier(2, timeout=60)

    def meet(*_):
        meeting.wait()  # so that each runs while the other's hooks are in place

    model.model.layers[0].register_forward_pre_hook(meet)
    model.model.norm.register_forward_pre_hook(meet)
    threads = [threading.Thread(target=lambda n=n: traces.update({n: model.trace_memory(inputs[n])})) for n in (0, 1)]
    for step in (threading.Thread.start, threading.Thread.join):
        for thread in threads:
            step(thread)
    assert all(torch.equal(traces[n].surprise, expected[n]) for n in (0, 1))


def test_an_offloaded_model_takes_a_cache_under_either_name_and_recalls(tmp_path):
    folder = tiny.save(tiny.recalling(), tmp_path / "model")
    places = {"model.layers.0": "disk", "model.holograms": "disk", "model.spelling": "disk", "lm_head": "cpu"}
    places |= {f"model.{name}": "cpu" for name in ("embed_tokens", "layers.1", "norm", "rotary_emb")}
    offloaded = NornForCausalLM.from_pretrained(folder, device_map=places, offload_folder=tmp_path / "offload")
    plain, ids = NornForCausalLM.from_pretrained(folder), tiny.ids(30)
    with torch.no_grad():
        logits, _ = offloaded(ids[:, 20:], past_key_values=offloaded(ids[:, :20]).cache, return_dict=False)
        assert tiny.relative_error(logits, plain(ids).logits[:, 20:]) < 1e-4
    ids = tiny.tokenizer()("The code is 77.\nRain fell.\nWhat is the code?", return_tensors="pt").input_ids
    options = {"max_new_tokens": 3, "do_sample": False, "return_dict_in_generate": True}
    ours, expected = (each.generate(ids, **options) for each in (offloaded, plain))
    assert ours.sources == expected.sources != [[]] and torch.equal(ours.sequences, expected.sequences)
