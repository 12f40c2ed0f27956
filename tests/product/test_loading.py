"""A folder loads whole or is refused, in one line that names the cause."""

import json
import shutil

import pytest
import tiny
import torch
from safetensors.torch import load_file, save_file

from norn import NornForCausalLM, NornForSequenceClassification, NornModel
from norn.scripts.common.errors import plain_errors
from norn.scripts.common.loading import load_config, load_model, load_tokenizer


@pytest.fixture
def folder(tiny_folder, tmp_path):
    return shutil.copytree(tiny_folder, tmp_path / "model")


def drop(folder, part):
    tensors = load_file(path := folder / "model.safetensors")
    name = next(name for name in sorted(tensors) if part in name)
    save_file({key: value.clone() for key, value in tensors.items() if key != name}, path)
    return name


def edit_config(folder, **fields):
    (path := folder / "config.json").write_text(json.dumps(json.loads(path.read_text()) | fields))


@pytest.mark.parametrize("part", ["mlp.up_proj", "memory.gates", "scorer", "lm_head"])
def test_a_missing_tensor_is_named(part, folder):
    with pytest.raises(ValueError, match=f"has no tensor {drop(folder, part)}"):
        NornForCausalLM.from_pretrained(folder, adapter_bank=True)


def test_a_donor_with_a_missing_tensor_is_refused(tiny_donor_folder, tmp_path):
    shutil.copytree(tiny_donor_folder, tmp_path, dirs_exist_ok=True)
    with pytest.raises(ValueError, match=f"has no tensor {drop(tmp_path, 'up_proj')}"):
        load_model(str(tmp_path))


def test_new_heads_and_parts_switched_on_or_off_still_load(folder, tmp_path):
    NornModel.from_pretrained(folder)
    for overrides in (
        {"num_slots": 0},
        {"memory_layers": []},
        {"adapter_bank": True},
        {"num_hidden_layers": 1, "memory_layers": []},
    ):
        NornForCausalLM.from_pretrained(folder, **overrides)
    NornForSequenceClassification.from_pretrained(folder, num_labels=3).save_pretrained(tmp_path / "classifier")
    drop(tmp_path / "classifier", "score.weight")
    with pytest.raises(ValueError, match=r"no tensor score\.weight"):
        NornForSequenceClassification.from_pretrained(tmp_path / "classifier")


@pytest.mark.parametrize("name", ["config.json", "generation_config.json", "model.safetensors", "tokenizer.json"])
@pytest.mark.parametrize("damage", ["truncated", "Git LFS"])
def test_a_damaged_file_is_named(name, damage, folder):
    whole = (folder / name).read_bytes()
    (folder / name).write_bytes(whole[:-9] if damage == "truncated" else b"version https://git-lfs.github.com/spec/v1")
    with pytest.raises(ValueError, match=f"{name} is (a )?{damage}"):
        (load_tokenizer if name == "tokenizer.json" else NornForCausalLM.from_pretrained)(str(folder))


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"rms_norm_eps": "small"}, "config.json is not a usable config.*rms_norm_eps"),
        ({"qk_norm": "false"}, "config.json is not a usable config.*qk_norm"),
        ({"memory_layers": 3}, "config.json is not a usable config"),
        ({"rope_parameters": []}, "config.json is not a usable config"),
        ({"intermediate_size": 96}, r"down_proj.weight of shape \[64, 128\]"),
        ({"num_hidden_layers": 1, "memory_layers": []}, "its config has no place"),
    ],
)
def test_a_wrong_config_is_one_line(fields, message, folder):
    edit_config(folder, **fields)
    with pytest.raises(SystemExit, match=message), plain_errors():
        load_model(str(folder))


def test_a_bug_keeps_its_traceback_and_a_refusal_can_be_given_one(monkeypatch):
    with pytest.raises(ValueError, match="invalid literal"), plain_errors():
        int("bug")
    with pytest.raises(SystemExit, match=r"norn: there is no file missing\.json"), plain_errors():
        load_config("missing.json")
    monkeypatch.setenv("NORN_TRACEBACK", "1")
    with pytest.raises(FileNotFoundError), plain_errors():
        load_config("missing.json")


@torch.no_grad()
def test_the_card_stops_vouching_for_the_donor_once_its_weights_are_trained(folder, tmp_path):
    card = "It is small. For the first 8 tokens it gives the donor's logits.\nThe donor's weights are unchanged.\n"
    (folder / "README.md").write_text(card)
    model = NornForCausalLM.from_pretrained(folder)
    model.model.layers[1].memory.out_proj.weight.add_(1)
    model.half().save_pretrained(tmp_path / "distilled")
    assert (tmp_path / "distilled" / "README.md").read_text() == card
    model.model.layers[0].self_attn.q_proj.weight.add_(0.01)
    model.save_pretrained(tmp_path / "distilled")
    assert (tmp_path / "distilled" / "README.md").read_text().startswith("It is small.\nIt has been fine-tuned")


def test_a_saved_model_names_no_path_and_still_finds_its_donor(tiny_donor_folder, tmp_path):
    tiny.model(donor=str(tiny_donor_folder)).save_pretrained(tmp_path)
    assert tiny_donor_folder.name not in (tmp_path / "config.json").read_text()
    assert load_config(str(tmp_path)).donor == str(tiny_donor_folder)
