"""A folder and a state of each released format must keep giving the logits that they gave when they were written.

`python tests/test_formats.py` writes the fixture of a new version. Those of earlier versions never change.
"""

from pathlib import Path

import options
import pytest
import tiny
import torch
from safetensors.torch import load_file, save_file

from norn import NornCache, NornForCausalLM
from norn.configuration_norn import FORMAT_VERSION

FIXTURES = Path(__file__).parent / "fixtures"
SMALL = {"hidden_size": 16, "head_dim": 8, "intermediate_size": 16, "initializer_range": 0.3, "memory_head_dim": 8}
KINDS = {
    "hrr-delta": ("together", {"second_memory_type": "delta", "memory_feature_dim": 16, "slot_shares": [1, 2, 3, 4]}),
    "verace": ("verace", {}),
}


@pytest.mark.parametrize("name", ["v1", "v2/hrr-delta", "v2/verace"])
@torch.no_grad()
def test_the_folder_and_the_state_give_their_recorded_logits(name):
    folder = FIXTURES / name
    model, recorded = NornForCausalLM.from_pretrained(folder / "model"), load_file(folder / "expected.safetensors")
    cache, ids = NornCache.load(folder / "state.safetensors"), recorded["ids"]
    assert (model.config.format_version, cache.get_seq_length()) == (int(name[1]), 50)
    assert tiny.relative_error(model(ids[:, 50:], cache=cache).logits, recorded["logits"]) < 1e-4
    assert tiny.relative_error(model(ids).logits[:, 50:], recorded["logits"]) < 1e-4


@torch.no_grad()
def write_fixture(kind):
    folder, (option, fields) = FIXTURES / f"v{FORMAT_VERSION}" / kind, KINDS[kind]
    folder.mkdir(parents=True)
    model, ids = options.model(option, **SMALL, **fields, name_or_path=kind), tiny.ids(60)
    model.save_pretrained(folder / "model")
    for code in folder.glob("model/*.py"):  # it is today's code that must read the files
        code.unlink()
    model(ids[:, :50]).cache.save(folder / "state.safetensors")
    save_file({"ids": ids, "logits": model(ids).logits[:, 50:].contiguous()}, folder / "expected.safetensors")


if __name__ == "__main__":
    for kind in KINDS:
        write_fixture(kind)
