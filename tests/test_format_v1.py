"""A folder and a state of format version 1 must keep giving the logits that they gave when they were written.

`python tests/test_format_v1.py` wrote them. When a format changes, add a new fixture and keep this one.
"""

import shutil
from pathlib import Path

import tiny
import torch
from safetensors.torch import load_file, save_file

from norn import NornCache, NornForCausalLM

FIXTURE = Path(__file__).parent / "fixtures" / "v1"


@torch.no_grad()
def test_the_folder_and_the_state_give_their_recorded_logits():
    model, recorded = NornForCausalLM.from_pretrained(FIXTURE / "model"), load_file(FIXTURE / "expected.safetensors")
    cache, ids = NornCache.load(FIXTURE / "state.safetensors"), recorded["ids"]
    assert (model.config.format_version, cache.get_seq_length()) == (1, 50)
    assert tiny.relative_error(model(ids[:, 50:], cache=cache).logits, recorded["logits"]) < 1e-4
    assert tiny.relative_error(model(ids).logits[:, 50:], recorded["logits"]) < 1e-4


@torch.no_grad()
def write_fixture():
    shutil.rmtree(FIXTURE, ignore_errors=True)
    model = tiny.model(hidden_size=16, head_dim=8, intermediate_size=16, initializer_range=0.3, name_or_path="v1")
    model.save_pretrained(FIXTURE / "model")
    for code in FIXTURE.glob("model/*.py"):  # it is today's code that must read the files
        code.unlink()
    ids = tiny.ids(60)
    model(ids[:, :50]).cache.save(FIXTURE / "state.safetensors")
    save_file({"ids": ids, "logits": model(ids).logits[:, 50:].contiguous()}, FIXTURE / "expected.safetensors")


if __name__ == "__main__":
    write_fixture()
