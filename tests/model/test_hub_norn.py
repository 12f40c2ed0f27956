import json
import runpy
import shutil
import sys
from pathlib import Path
from types import SimpleNamespace

import isolation
import pytest
import tiny
import torch
from huggingface_hub import ModelCard
from stand_in_hub import StandInHub

from norn import NornForCausalLM, NornModel, configuration_norn

CARD = "---\nbase_model: some/donor\nlicense: apache-2.0\ntags:\n- norn\n---\n# Converted from some/donor\n"

WITHOUT_NORN = """
import importlib.util, sys, torch
from transformers import AutoModel, AutoModelForCausalLM, AutoModelForSequenceClassification, AutoTokenizer, pipeline

assert not any(map(importlib.util.find_spec, ["norn", "triton", "bitsandbytes", "PIL"]))
load = lambda auto, name, **options: auto.from_pretrained(name, trust_remote_code=True, **options)
ids, results = torch.load("ids.pt"), {}

load(AutoModelForSequenceClassification, "first", num_labels=3).save_pretrained("classifier")
results["classes"] = load(AutoModelForSequenceClassification, "classifier")(ids).logits
load(AutoModelForCausalLM, "first").save_pretrained("second")
load(AutoModelForCausalLM, "second").save_pretrained("third")
model, tokenizer = load(AutoModelForCausalLM, "third"), load(AutoTokenizer, "first")
load(AutoModel, "third").save_pretrained("backbone")
results["hidden"] = load(AutoModel, "backbone")(ids).last_hidden_state

model.push_to_hub("me/model-first", tags=["mine"])
tokenizer.push_to_hub("me/model-first")
tokenizer.push_to_hub("me/tokenizer-first")
load(AutoModelForCausalLM, "me/model-first").push_to_hub("me/tokenizer-first")
model.push_to_hub("me/edited")
for repo in ("me/tokenizer-first", "me/by-command"):
    results[repo] = load(AutoModelForCausalLM, repo).generate(ids, max_new_tokens=8)
    assert load(AutoTokenizer, repo).chat_template == tokenizer.chat_template
results["piped"] = pipeline("text-generation", "me/by-command", trust_remote_code=True)("Hi", max_new_tokens=2)
torch.save(results, "results.pt")
"""

DEMO_WITHOUT_NORN = """
import sys
from transformers import AutoModelForCausalLM, AutoTokenizer

tokenizer = AutoTokenizer.from_pretrained(sys.argv[1], trust_remote_code=True)
model = AutoModelForCausalLM.from_pretrained(sys.argv[1], trust_remote_code=True, dtype="float32", device_map="auto")
messages = [{"role": "user", "content": "What is the capital of France?"}]
inputs = tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_dict=True, return_tensors="pt")
print(tokenizer.decode(model.generate(**inputs, max_new_tokens=12, do_sample=False)[0]))
"""


@pytest.fixture(scope="module")
def python_without_norn(tmp_path_factory):
    return isolation.fresh_environment(tmp_path_factory.mktemp("environment")) / "python"


@pytest.fixture(scope="module")
def travelled(tiny_folder, python_without_norn, tmp_path_factory):
    """A model after loads, saves, uploads and downloads, in a process without Norn or any optional library."""
    home = tmp_path_factory.mktemp("home")
    shutil.copytree(tiny_folder, home / "first")
    (home / "first" / "README.md").write_text(CARD)
    (home / "first" / "LICENSE").write_text("The donor's terms.")
    torch.save(tiny.ids(40), home / "ids.pt")
    with StandInHub() as hub:
        hub.private["me/edited"], hub.files["me/edited"] = False, {"README.md": b"---\n{}\n---\nMy own words\n"}
        isolation.run([sys.executable, "-m", "norn.scripts.cli", "push", "first", "me/by-command"], home, hub)
        isolation.run([python_without_norn, "-c", WITHOUT_NORN], home, hub)
    return SimpleNamespace(home=home, files=hub.files, results=torch.load(home / "results.pt"))


def test_every_auto_class_gives_the_same_model_without_norn(travelled):
    model, ids, results = tiny.model(), tiny.ids(40), travelled.results
    torch.testing.assert_close(results["hidden"], model.model(ids).last_hidden_state)
    assert results["classes"].shape == (1, 3)
    assert results["piped"][0]["generated_text"].startswith("Hi")
    for repo in ("me/tokenizer-first", "me/by-command"):
        assert torch.equal(results[repo], model.generate(ids, max_new_tokens=8))


def test_code_card_and_identity_travel_through_every_save(travelled):
    def carried(folder):
        files = {path.name: path.read_bytes() for path in folder.iterdir() if path.suffix in (".py", ".md", "")}
        return files, json.loads((folder / "config.json").read_text())["weights_id"]

    for name in ("second", "third", "backbone", "classifier"):
        assert carried(travelled.home / name) == carried(travelled.home / "first")


@pytest.mark.parametrize("repo", ["me/model-first", "me/tokenizer-first", "me/by-command"])
def test_a_push_uploads_the_whole_repository_with_its_own_card(travelled, repo):
    assert set(travelled.files[repo]) == {path.name for path in (travelled.home / "first").iterdir()}
    card = ModelCard(travelled.files[repo]["README.md"].decode())
    assert (card.data.license, card.text.strip()) == ("apache-2.0", "# Converted from some/donor")
    assert card.data.tags == (["norn"] if repo == "me/by-command" else ["norn", "mine"])


def test_a_card_written_on_the_hub_is_not_overwritten(travelled):
    assert b"My own words" in travelled.files["me/edited"]["README.md"]


def test_the_demo_model_answers_where_norn_is_not_installed(demo_folder, python_without_norn, tmp_path):
    assert "Paris" in isolation.run([python_without_norn, "-c", DEMO_WITHOUT_NORN, demo_folder], tmp_path).stdout


def test_an_old_transformers_is_refused_before_any_of_its_names_is_used(monkeypatch):
    monkeypatch.setitem(sys.modules, "transformers", SimpleNamespace(__version__="4.57.1"))
    with pytest.raises(ImportError, match=r"needs transformers 5\.27 or newer, and this is 4\.57\.1"):
        runpy.run_path(configuration_norn.__file__)


def test_a_later_model_format_is_refused(tiny_folder, tmp_path):
    config = json.loads(Path(tiny_folder, "config.json").read_text())
    (tmp_path / "config.json").write_text(json.dumps(config | {"format_version": 99}))
    with pytest.raises(ValueError, match="format version 99"):
        NornModel.from_pretrained(tmp_path)


SPLIT = {"model.embed_tokens": "cpu", "model.rotary_emb": "cpu", "model.norm": "cpu", "lm_head": "disk"}


@pytest.mark.parametrize(
    "placement",
    [
        {},
        {"device_map": "auto"},
        {"device_map": "auto", "max_memory": {"cpu": 400_000}},
        {"device_map": SPLIT | {"model.layers": "disk"}},
        {"device_map": SPLIT | {"model.layers": "disk"}, "offload_buffers": True},
    ],
    ids=["plain", "auto", "auto with disk", "layers on disk", "buffers on disk"],
)
@pytest.mark.parametrize("config", [{}, {"memory_prior": True, "qk_norm": True}], ids=str)
@torch.no_grad()
def test_loading_changes_no_tensor_and_no_logit(placement, config, tmp_path):
    original, ids = tiny.model(**config), tiny.ids(40)
    for weight in original.parameters():
        weight.add_(0.05 * torch.randn_like(weight))  # so that nothing is at its initial value
    original.save_pretrained(tmp_path / "saved")
    loaded = NornForCausalLM.from_pretrained(tmp_path / "saved", offload_folder=tmp_path / "offload", **placement)
    assert ("disk" in getattr(loaded, "hf_device_map", {}).values()) == (placement not in ({}, {"device_map": "auto"}))
    torch.testing.assert_close(loaded(ids).logits.cpu(), original(ids).logits)
    assert torch.equal(loaded.generate(ids, max_new_tokens=6), original.generate(ids, max_new_tokens=6))

    loaded.save_pretrained(tmp_path / "again")
    again = NornForCausalLM.from_pretrained(tmp_path / "again")
    torch.testing.assert_close(again.state_dict(), original.state_dict(), rtol=0, atol=0)
    assert again.config.weights_id == original.config.weights_id
