import json
import resource
import signal
from itertools import islice
from pydoc_data.topics import topics

import pytest
import tiny
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM, AutoTokenizer, GenerationConfig
from typer.testing import CliRunner

from norn.scripts.cli import app
from norn.scripts.common.loading import load_model
from norn.scripts.common.prompts import CHAT_TEMPLATE
from norn.scripts.convert import repository
from norn.scripts.convert.fit.layers import LayerFitter, is_added
from norn.scripts.convert.fit.slots import fit_scorer
from norn.slots_norn import SlotScorer

QUICK = ["--window", "32", "--slots", "16", "--calibration-tokens", "400"]
LLAMA3 = {"factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0, "original_max_position_embeddings": 32}
YARN = {"factor": 4.0, "original_max_position_embeddings": 64}


def convert(*arguments):
    return CliRunner().invoke(app, ["convert", *map(str, arguments)], catch_exceptions=False)


def weights(folder):
    return {name: value for file in folder.glob("*.safetensors") for name, value in load_file(file).items()}


@pytest.fixture(scope="module")
def text(tmp_path_factory):
    path = tmp_path_factory.mktemp("text") / "story.txt"
    path.write_text(
        "".join(f"Élodie rang bell {n}. Nobody came, so she waited.\n" for n in range(99)), encoding="utf-8"
    )
    return path


@pytest.mark.parametrize(
    ("family", "settings"),
    [
        ("llama", {"rope_parameters": {"rope_type": "llama3", "rope_theta": 5e5, **LLAMA3}, "mlp_bias": True}),
        ("llama", {"tie_word_embeddings": True, "attention_bias": True, "eos_token_id": [2, 0]}),
        ("mistral", {"sliding_window": 64}),
        ("qwen2", {"rope_parameters": {"rope_type": "yarn", "rope_theta": 1e4, **YARN}}),
        ("qwen3", {"head_dim": 32}),
    ],
)
@torch.no_grad()
def test_inside_the_window_a_converted_model_is_its_donor(family, settings, tmp_path):
    donor = tiny.donor(family, **settings)
    convert(tiny.save(donor, tmp_path / "donor"), tmp_path / "norn", *QUICK)
    model, ids = load_model(str(tmp_path / "norn"), "cpu", "float32"), tiny.ids(32)
    assert tiny.relative_error(model(ids).logits, donor(ids).logits) < 1e-4
    assert model.generation_config.eos_token_id == donor.generation_config.eos_token_id
    memory = model.model.layers[1].memory
    assert memory.out_proj.weight.any()
    assert sum(weight.numel() for weight in memory.parameters()) <= 0.05 * donor.num_parameters()


@torch.no_grad()
def test_inside_the_window_the_demo_model_is_the_real_donor(demo_folder):
    model = load_model(str(demo_folder), "cpu", "float32")
    donor = AutoModelForCausalLM.from_pretrained(model.config.donor, dtype=torch.float32)
    ids = AutoTokenizer.from_pretrained(model.config.donor)(json.__doc__, return_tensors="pt").input_ids[:, :512]
    assert ids.shape[1] == 512
    assert tiny.relative_error(model(ids).logits, donor(ids).logits) < 1e-4
    assert model.config.system_start_ids == [1, 9690]
    assert "apache-2.0" in (demo_folder / "README.md").read_text()


@torch.no_grad()
def test_the_fitted_memory_brings_the_model_closer_to_its_donor(tiny_donor_folder, text, tmp_path):
    convert(tiny_donor_folder, tmp_path, *QUICK[:4], "--calibration-tokens", "3000", "--text", text)
    model, donor = load_model(str(tmp_path), "cpu", "float32"), load_model(str(tiny_donor_folder), "cpu", "float32")
    ids = tiny.tokenizer()("Élodie rang bell 512. Nobody came, so she waited.\n" * 3, return_tensors="pt").input_ids
    fitted = tiny.relative_error(model(ids).logits, donor(ids).logits)
    model.model.layers[1].memory.out_proj.weight.zero_()
    without_memory = tiny.relative_error(model(ids).logits, donor(ids).logits)
    assert fitted < 0.98 * without_memory


@torch.no_grad()
def test_the_demo_models_fitted_scorers_bring_it_closer_to_its_donor_than_unfitted_ones(demo_folder):
    model = load_model(str(demo_folder), "cpu", sliding_window=128, num_slots=64, memory_layers=[], archive_tokens=0)
    ids = AutoTokenizer.from_pretrained(model.config.donor)(topics["formatstrings"], return_tensors="pt").input_ids
    ids = ids[:, :900]
    expected = load_model(model.config.donor, "cpu")(ids, logits_to_keep=300).logits.float().log_softmax(-1)

    def divergence():
        own = model(ids, logits_to_keep=300).logits.float().log_softmax(-1)
        return torch.nn.functional.kl_div(own[0], expected[0], reduction="batchmean", log_target=True)

    fitted = divergence()
    for layer in model.model.layers:
        for buffer in layer.self_attn.scorer.buffers():
            buffer.zero_()
    assert fitted < 0.9 * divergence()


def test_scorers_are_fitted_to_the_attention_that_a_token_gets():
    torch.manual_seed(0)
    config, x = tiny.model().config, torch.randn(8, 200, 64)
    wanted = torch.stack([x[..., 0] > 1, x[..., 1] > 1], -1)
    weights, _ = fit_scorer(config, x, wanted.float(), torch.device("cpu"))
    scorer = SlotScorer(tiny.model(slot_remarks=False).config)
    scorer.load_state_dict(weights)
    lifetimes = scorer(x, 10**6)[0].mT.float()
    for head in range(2):
        assert lifetimes[..., head][wanted[..., head]].mean() > 1.5 * lifetimes[..., head][~wanted[..., head]].mean()


def test_a_layer_whose_attention_changes_nothing_gets_the_fewest_slots(text, tmp_path):
    donor = tiny.donor()
    donor.model.layers[0].self_attn.o_proj.weight.data.zero_()
    convert(tiny.save(donor, tmp_path / "donor"), tmp_path / "norn", *QUICK, "--text", text)
    assert load_model(str(tmp_path / "norn")).config.layer_slots == [2, 30]


@pytest.mark.parametrize("steps", [1, 3])
def test_an_interrupted_conversion_resumes_to_the_same_weights(steps, tiny_donor_folder, text, tmp_path, monkeypatch):
    arguments = [*QUICK, "--text", text, "--divide-slots"]
    convert(tiny_donor_folder, tmp_path / "whole", *arguments)
    run = LayerFitter.run

    def interrupted(*args):
        yield from islice(run(*args), steps)
        raise KeyboardInterrupt

    with monkeypatch.context() as patch:
        patch.setattr(LayerFitter, "run", interrupted)
        assert convert(tiny_donor_folder, tmp_path / "cut", *arguments).exit_code
    assert not (tmp_path / "cut").exists()
    assert f"Resuming after step {steps}" in convert(tiny_donor_folder, tmp_path / "cut", *arguments).output
    torch.testing.assert_close(weights(tmp_path / "cut"), weights(tmp_path / "whole"), rtol=0, atol=0)
    assert sorted(path.name for path in tmp_path.iterdir()) == ["cut", "whole"]


def test_saved_added_weights_rebuild_the_model_and_fit_no_other_donor(tiny_donor_folder, text, tmp_path, monkeypatch):
    added = tmp_path / "added.safetensors"
    fitting = ["--text", text, "--memory-type", "rotation", "--save-weights", added]
    convert(tiny_donor_folder, tmp_path / "fitted", *QUICK, *fitting)
    monkeypatch.setattr(repository, "SHARD_SIZE", "100KB")
    convert(tiny_donor_folder, tmp_path / "rebuilt", "--weights", added)
    torch.testing.assert_close(weights(tmp_path / "rebuilt"), weights(tmp_path / "fitted"), rtol=0, atol=0)
    assert load_model(str(tmp_path / "rebuilt")).config.sliding_window == 32
    with pytest.raises(ValueError, match="fitted for rotation"):
        convert(tiny_donor_folder, tmp_path / "wrong", "--weights", added, "--memory-type", "delta")
    with pytest.raises(ValueError, match="has other weights"):
        convert(tiny.save(tiny.donor(seed=1), tmp_path / "other"), tmp_path / "wrong", "--weights", added)


def test_4bit_saves_the_donors_own_weights(tiny_donor_folder, tmp_path):
    convert(tiny_donor_folder, tmp_path, *QUICK, "--4bit")
    kept = {name: value for name, value in weights(tmp_path).items() if not is_added(name)}
    torch.testing.assert_close(kept, weights(tiny_donor_folder), rtol=0, atol=0)


@torch.no_grad()
def test_a_cache_budget_is_filled_and_not_passed(tiny_donor_folder, text, tmp_path):
    convert(tiny_donor_folder, tmp_path, "--cache-budget", "20kB", *QUICK[4:], "--text", text)
    assert 19_500 < load_model(str(tmp_path), "cpu", "bfloat16")(tiny.ids(99)).cache.nbytes <= 20_000
    convert(tiny_donor_folder, tmp_path, "--cache-budget", "100kB", *QUICK[4:], "--text", text, "--overwrite")
    model = load_model(str(tmp_path), "cpu", "bfloat16")
    assert model.config.archive_tokens == 2048
    assert 99_000 < model(tiny.ids(99)).cache.nbytes <= 100_000


@torch.no_grad()
def test_recall_is_added_to_a_fine_tuned_folder_whose_logits_stay_the_same(tiny_donor_folder, text, tmp_path):
    convert(tiny_donor_folder, tmp_path / "plain", *QUICK, "--text", text, "--archive-tokens", "0")
    tuned = load_model(str(tmp_path / "plain"), "cpu", "float32", format_version=2)
    assert not any("holograms" in name or "spelling" in name for name in weights(tmp_path / "plain"))
    tuned.model.layers[0].mlp.up_proj.weight.mul_(1.5)
    tiny.save(tuned, tmp_path / "tuned")
    arguments = ["add-recall", str(tmp_path / "tuned"), str(tmp_path / "recalling"), "--text", str(text)]
    assert CliRunner().invoke(app, arguments, catch_exceptions=False).exit_code == 0

    model = load_model(str(tmp_path / "recalling"), "cpu", "float32")
    assert (model.config.format_version, model.config.archive_tokens) == (3, 2**20)
    assert "at most 21.0 MB, with an archive of 1,048,576 tokens" in (tmp_path / "recalling/README.md").read_text()
    assert torch.equal(model(tiny.ids(99)).logits, tuned(tiny.ids(99)).logits)
    ids = tiny.tokenizer()(text.read_text("utf-8") + "Who rang bell 37?", return_tensors="pt").input_ids
    [[source]] = model.generate(ids, max_new_tokens=1, return_dict_in_generate=True).sources
    assert "Élodie rang bell 37." in source["text"]


@pytest.mark.parametrize("template", [None, "{% for m in messages %}[{{ m.role }}] {{ m.content }}{% endfor %}"])
def test_the_donor_keeps_its_template_and_loses_its_repetition_penalty(template, text, tmp_path):
    folder, tokenizer = tmp_path / "donor", tiny.tokenizer()
    tiny.donor().save_pretrained(folder)
    tokenizer.chat_template = template
    tokenizer.save_pretrained(folder)
    GenerationConfig(do_sample=True, temperature=0.7, repetition_penalty=1.1).save_pretrained(folder)
    convert(folder, tmp_path / "norn", *QUICK, "--text", text)
    assert (tmp_path / "norn" / "chat_template.jinja").read_text() == (template or CHAT_TEMPLATE)
    settings = GenerationConfig.from_pretrained(tmp_path / "norn")
    assert (settings.temperature, settings.repetition_penalty) == (0.7, None)


def edit_config(**fields):
    def damage(folder):
        path = folder / "config.json"
        path.write_text(json.dumps(json.loads(path.read_text()) | fields))

    return damage


def add_tensor(folder):
    save_file(weights(folder) | {"model.layers.0.extra": torch.ones(1)}, folder / "model.safetensors")


@pytest.mark.parametrize(
    ("damage", "arguments", "message"),
    [
        (edit_config(model_type="gemma"), [], "is a gemma model"),
        (edit_config(num_hidden_layers=3), [], "has no tensor model.layers.2"),
        (edit_config(tie_word_embeddings=True), [], "head that differs"),
        (edit_config(quantization_config={"quant_method": "awq"}), [], "is quantised"),
        (add_tensor, [], "cannot reproduce"),
        (lambda folder: (folder / "model.safetensors").unlink(), [], "has no model.safetensors"),
        (lambda folder: (folder / "model.safetensors").write_bytes(b"x" * 99), [], "truncated"),
        (lambda folder: (folder / "tokenizer.json").unlink(), [], "no tokenizer"),
        (None, ["--window", "300"], "longer than"),
        (None, ["--cache-budget", "1kB"], "too small"),
        (None, ["--cache-budget", "lots"], "such as 26MB"),
        (None, ["--memory-type", "lstm"], "memory_type"),
        (None, ["--weights", "added", "--divide-slots"], "its own division"),
        (None, ["--text", "missing.txt"], "no file or folder"),
    ],
)
def test_what_cannot_be_converted_is_refused_and_leaves_nothing(damage, arguments, message, tmp_path):
    folder = tiny.save(tiny.donor(), tmp_path / "donor")
    if damage:
        damage(folder)
    with pytest.raises((ValueError, OSError), match=message):
        convert(folder, tmp_path / "norn", *arguments)
    assert [path.name for path in tmp_path.iterdir()] == ["donor"]


def test_a_failed_write_keeps_the_old_model_and_nothing_is_replaced_unasked(tiny_donor_folder, text, tmp_path):
    out, added = tmp_path / "norn", tmp_path / "added.safetensors"
    convert(tiny_donor_folder, out, *QUICK, "--text", text, "--save-weights", added)
    before = {path: path.read_bytes() for path in tmp_path.rglob("*") if path.is_file()}
    with pytest.raises(FileExistsError, match="--overwrite"):
        convert(tiny_donor_folder, out, "--weights", added)
    with pytest.raises(FileExistsError, match="not a Norn model"):
        convert(tiny_donor_folder, tmp_path, "--weights", added, "--overwrite")

    limits, handler = resource.getrlimit(resource.RLIMIT_FSIZE), signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    resource.setrlimit(resource.RLIMIT_FSIZE, (100_000, limits[1]))
    try:
        with pytest.raises(OSError, match="could not write"):
            convert(tiny_donor_folder, out, "--weights", added, "--overwrite")
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
        signal.signal(signal.SIGXFSZ, handler)
    assert {path: path.read_bytes() for path in tmp_path.rglob("*") if path.is_file()} == before
