"""A folder and a state of each released format must keep giving the logits that they gave when they were written.

Run as a script, with tests/ on PYTHONPATH, it writes the fixture of a new version. Earlier ones never change.
"""

import json
from pathlib import Path

import numpy as np
import pytest
import tiny
import tiny_vision
import torch
from safetensors.torch import load_file, save_file

from norn import NornCache, NornForCausalLM
from norn.configuration_norn import FORMAT_VERSION

FIXTURES = Path(__file__).parents[1] / "fixtures"
SMALL = {"hidden_size": 16, "head_dim": 8, "intermediate_size": 16, "initializer_range": 0.3, "memory_head_dim": 8}
PICTURES = {"vision_config": tiny_vision.TOWER, "image_token_id": 259, "pixel_shuffle": 2, "archive_picture_tokens": 20}
KINDS = {  # of the latest version
    "pictures": lambda: tiny.recalling(**SMALL, **PICTURES, archive_tokens=1024, name_or_path="pictures"),
    "recurrent": lambda: tiny.like("qwen3_5_moe_text", name_or_path="recurrent"),
    "local": lambda: tiny.like("gemma3_text", name_or_path="local"),
}


@pytest.mark.parametrize(
    "name", ["v1", "v2/hrr-delta", "v2/verace", "v3/archive", "v4/pictures", "v4/recurrent", "v4/local"]
)
@torch.no_grad()
def test_the_folder_and_the_state_give_their_recorded_logits(name):
    folder = FIXTURES / name
    model, recorded = NornForCausalLM.from_pretrained(folder / "model"), load_file(folder / "expected.safetensors")
    cache, ids = NornCache.load(folder / "state.safetensors"), recorded["ids"]
    read = ids.shape[1] - 10
    assert (model.config.format_version, cache.get_seq_length()) == (int(name[1]), read)
    assert tiny.relative_error(model(ids[:, read:], cache=cache).logits, recorded["logits"]) < 1e-4
    assert (
        tiny.relative_error(model(ids, pixel_values=recorded.get("pixel_values")).logits[:, read:], recorded["logits"])
        < 1e-4
    )


@torch.no_grad()
def test_a_recorded_archive_has_the_tokens_and_holograms_that_are_written_today():
    folder = FIXTURES / "v3/archive"
    model, ids = NornForCausalLM.from_pretrained(folder / "model"), load_file(folder / "expected.safetensors")["ids"]
    [recorded] = NornCache.load(folder / "state.safetensors").archives
    [fresh] = model(ids[:, :-10], cache=NornCache()).cache.archives
    assert recorded[:5] == fresh[:5]
    bits = [np.unpackbits(np.frombuffer(b"".join(archive.holograms), np.uint8)) for archive in (recorded, fresh)]
    assert len(bits[0]) == 8 * 8192 and (bits[0] == bits[1]).mean() > 0.999


@torch.no_grad()
def test_a_recorded_archive_holds_its_picture():
    folder = FIXTURES / "v4/pictures"
    model, recorded = NornForCausalLM.from_pretrained(folder / "model"), load_file(folder / "expected.safetensors")
    kept = NornCache.load(folder / "state.safetensors").archives[0].picture_between(5, 14, 2 * SMALL["hidden_size"])
    expected = model.model.vision(recorded["pixel_values"]).flatten()
    assert tiny.relative_error(torch.frombuffer(bytearray(kept), dtype=torch.bfloat16).float(), expected) < 1e-2


@pytest.mark.parametrize("name", ["v1", "v2/hrr-delta"])
def test_generate_goes_on_from_a_state_that_does_not_know_its_tokens(name, tmp_path):
    model = NornForCausalLM.from_pretrained(FIXTURES / name / "model")
    ids = load_file(FIXTURES / name / "expected.safetensors")["ids"]
    NornCache.load(FIXTURES / name / "state.safetensors").save(tmp_path / "again")
    resumed = model.generate(ids, cache=NornCache.load(tmp_path / "again"), max_new_tokens=4, do_sample=False)
    assert torch.equal(resumed, model.generate(ids, max_new_tokens=4, do_sample=False))


@pytest.mark.parametrize(("fields", "version"), [({}, 1), ({"slot_shares": [1, 2]}, 2), ({"depth_buffer": True}, 2)])
def test_an_old_folder_is_saved_under_the_version_that_it_needs(fields, version, tmp_path):
    NornForCausalLM.from_pretrained(FIXTURES / "v1/model", **fields).save_pretrained(tmp_path)
    assert json.loads((tmp_path / "config.json").read_text())["format_version"] == version


@torch.no_grad()
def write_fixture(kind):
    folder = FIXTURES / f"v{FORMAT_VERSION}" / kind
    folder.mkdir(parents=True)
    model, ids, pictures = KINDS[kind](), tiny.ids(100), {}
    if model.model.vision is not None:
        ids[:, 5:14], pictures = model.config.image_token_id, {"pixel_values": torch.randn(1, 3, 24, 24)}
    model.save_pretrained(folder / "model")
    for code in folder.glob("model/*.py"):  # it is today's code that must read the files
        code.unlink()
    model(ids[:, :-10], **pictures, cache=NornCache()).cache.save(folder / "state.safetensors")
    logits = model(ids, **pictures).logits[:, -10:].contiguous()
    save_file({"ids": ids, "logits": logits, **pictures}, folder / "expected.safetensors")


if __name__ == "__main__":
    for kind in KINDS:
        write_fixture(kind)
