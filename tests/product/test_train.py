import json
import resource
import shutil
import signal

import pytest
import tiny
import torch
from safetensors.torch import load_file
from training import LINE, chat, command, norn, weights, write_inputs
from typer.testing import CliRunner

from norn.scripts.cli import app
from norn.scripts.common.data import Record
from norn.scripts.common.loading import load_model
from norn.scripts.common.prompts import encode_chat
from norn.scripts.convert.fit.calibration import build_calibration
from norn.scripts.train import run as training_run
from norn.scripts.train.sequences import PackedSequences, chat_documents, text_document


@pytest.fixture(scope="module")
def files(tmp_path_factory, tiny_donor_folder):
    return write_inputs(tmp_path_factory.mktemp("training"), tiny_donor_folder)


@torch.no_grad()
def loss_of(folder, ids):
    return load_model(str(folder), "cpu", "float32")(ids, labels=ids).loss.item()


@pytest.mark.parametrize("optimizer", ["adamw", "muon"])
def test_pretraining_learns_its_text(optimizer, files, tmp_path):
    norn(*command("pretrain", files, tmp_path, "--steps", "25", "--lr", "1e-2", "--optimizer", optimizer))
    assert loss_of(tmp_path, tiny.tokenizer()(LINE.format(512), return_tensors="pt").input_ids) < 1.5


@pytest.mark.parametrize("method", ["full", "lora", "qlora"])
def test_finetuning_learns_the_replies_and_saves_plain_weights(method, files, tmp_path):
    norn(*command("finetune", files, tmp_path, "--method", method, "--lr", "5e-3"))
    ids = torch.tensor([encode_chat(tiny.tokenizer(), chat(77), add_generation_prompt=False)])
    assert loss_of(tmp_path, ids) < loss_of(files / "converted", ids) - 0.3
    before, after = weights(files / "converted"), weights(tmp_path)
    assert {name: value.dtype for name, value in before.items()} == {name: value.dtype for name, value in after.items()}
    card = (tmp_path / "README.md").read_text()
    assert "fine-tuned" in card and "unchanged" not in card and "donor's logits" not in card


@pytest.mark.parametrize("more", [[], ["--4bit"]])
def test_distilling_moves_only_the_memory_and_lowers_the_divergence(more, files, tiny_donor_folder, tmp_path):
    out, added = tmp_path / "out", tmp_path / "added.safetensors"
    norn(*command("distill", files, out, "--steps", "12", "--lr", "4e-3", "--save-weights", added, *more))
    before, after = weights(files / "converted"), weights(out)
    changed = {name for name in before if not torch.equal(before[name], after[name])}
    assert changed == {name for name in before if ".memory." in name}
    assert all(torch.equal(value, after[name]) for name, value in load_file(added).items())

    unseen = "".join(map(LINE.format, range(500, 550)))
    ids = build_calibration([unseen], tiny.tokenizer(), sequences=8, length=100, seed=1)
    with torch.no_grad():
        donor, old, new = (
            load_model(str(folder), "cpu", "float32", four_bit=bool(more))(ids).logits.log_softmax(-1)
            for folder in (tiny_donor_folder, files / "converted", out)
        )
    assert (donor.exp() * (donor - new)).sum() < (donor.exp() * (donor - old)).sum()


def test_adapters_are_distilled_from_a_larger_teacher_of_the_same_vocabulary(files, tmp_path):
    teacher = tiny.donor(seed=1, hidden_size=96, num_hidden_layers=3, vocab_size=300)
    folder = tiny.save(teacher, tmp_path / "teacher")
    norn(*command("distill", files, tmp_path / "out", "--teacher", folder, "--adapters", "--lr", "1e-2"))
    ids = tiny.tokenizer()(LINE.format(512) * 2, return_tensors="pt").input_ids
    old, new = (load_model(str(path), "cpu", "float32") for path in (files / "converted", tmp_path / "out"))
    assert new.model.layers[1].memory.adapters.out_proj.weight.any()
    target, before, after = (model(ids).logits[..., :259].log_softmax(-1) for model in (teacher, old, new))
    assert (target.exp() * (before - after)).sum() < 0

    tokenizer = tiny.tokenizer()
    tokenizer.add_tokens(["another"])
    tokenizer.save_pretrained(folder)
    with pytest.raises(ValueError, match="does not have the vocabulary"):
        norn(*command("distill", files, tmp_path / "refused", "--teacher", folder))


@pytest.mark.parametrize(("kind", "optimizer"), [("pretrain", "muon"), ("distill", "adamw"), ("finetune", "adamw")])
def test_an_interrupted_run_resumes_to_the_same_weights(kind, optimizer, files, tmp_path, monkeypatch):
    norn(*command(kind, files, tmp_path / "whole", "--optimizer", optimizer))

    def interrupt(self, args, state, control, **_):
        if state.global_step == 4:  # the checkpoint is written, and not yet marked as complete
            raise KeyboardInterrupt
        mark(self, args, state, control)

    mark = training_run._Checkpoints.on_save
    with monkeypatch.context() as patch:
        patch.setattr(training_run._Checkpoints, "on_save", interrupt)
        assert norn(*command(kind, files, tmp_path / "cut", "--optimizer", optimizer)).exit_code
    assert (
        "Resuming from checkpoint-2" in norn(*command(kind, files, tmp_path / "cut", "--optimizer", optimizer)).output
    )
    torch.testing.assert_close(weights(tmp_path / "cut"), weights(tmp_path / "whole"), rtol=0, atol=0)
    assert sorted(path.name for path in tmp_path.iterdir()) == ["cut", "whole"]


def test_a_run_that_dies_in_its_last_write_resumes_to_the_same_weights(files, tmp_path, monkeypatch):
    norn(*command("pretrain", files, tmp_path / "whole"))
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr(training_run.TrainingRun, "write", lambda *_: 1 / 0)
        norn(*command("pretrain", files, tmp_path / "cut"))
    norn(*command("pretrain", files, tmp_path / "cut"))
    assert "for 6 steps" in (tmp_path / "cut" / "README.md").read_text()
    torch.testing.assert_close(weights(tmp_path / "cut"), weights(tmp_path / "whole"), rtol=0, atol=0)


@pytest.mark.parametrize("steps", [1, 3])
def test_a_run_that_diverges_writes_nothing(steps, files, tmp_path):
    out = shutil.copytree(files / "converted", tmp_path / "out")
    with pytest.raises(ValueError, match="not finite"):
        norn(*command("finetune", files, out, "--steps", steps, "--save-every", 20, "--lr", "1e30", "--overwrite"))
    torch.testing.assert_close(weights(out), weights(files / "converted"), rtol=0, atol=0)


def test_a_checkpoint_that_cannot_be_written_is_named(files, tmp_path):
    limits, handler = resource.getrlimit(resource.RLIMIT_FSIZE), signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    resource.setrlimit(resource.RLIMIT_FSIZE, (600_000, limits[1]))  # the weights fit, and the optimiser does not
    try:
        with pytest.raises(OSError, match=r"could not write a checkpoint in .*\.out\.training"):
            norn(*command("pretrain", files, tmp_path / "out"))
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
        signal.signal(signal.SIGXFSZ, handler)


def test_accumulating_matches_one_pass(files, tmp_path):
    norn(*command("pretrain", files, tmp_path / "one"))
    norn(*command("pretrain", files, tmp_path / "accumulated", "--accumulate", "2"))
    torch.testing.assert_close(weights(tmp_path / "accumulated"), weights(tmp_path / "one"), rtol=0, atol=1e-4)


def test_segments_with_the_cache_carried_give_the_loss_of_one_pass(files, tmp_path):
    def first_loss(segment):
        output = norn(*command("pretrain", files, tmp_path / segment, "--segment", segment, "--lr", "0")).output
        return output.split("'loss': ")[1].split(",")[0]

    assert first_loss("7") == first_loss("100")


def test_only_replies_are_learned_even_where_the_template_rewrites_history():
    tokenizer, thought = tiny.tokenizer(), {"role": "assistant", "content": "<think>\nHm.\n</think>\n\nYes."}
    documents = chat_documents(tokenizer, Record("here", {"messages": [chat(1)[0], thought, *chat(2)]}))
    learned = [tokenizer.decode(document.ids[document.learned]) for document in documents]
    assert [text.count("Hm.") for text in learned] == [0, 1]
    assert learned[0].endswith("Élodie did.<|im_end|>\n")
    assert not any("Who" in text for text in learned)


def test_packing_keeps_every_token_and_never_predicts_across_documents():
    documents = [text_document(tiny.tokenizer(), "x" * size) for size in (3, 25, 6, 1, 9)]
    rows = list(PackedSequences(documents, 10))
    assert sum(row["attention_mask"].sum() for row in rows) == sum(len(document.ids) for document in documents)
    assert all((row["labels"][row["position_ids"] == 0] == -100).all() for row in rows)


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("{not json", "line 2 is not JSON"),
        ('{"text": "hello"}', 'line 2 needs "messages"'),
        ('{"messages": [{"role": "robot", "content": "hi"}]}', "line 2: message 1 has role 'robot'"),
        ('{"messages": [{"role": "user", "content": ""}]}', "line 2: message 1 has no text"),
        ('{"messages": [{"role": "user", "content": "hi"}]}', "line 2 needs an assistant's reply"),
    ],
)
def test_bad_data_is_refused_with_its_line_before_training(line, message, files, tmp_path):
    (tmp_path / "bad.jsonl").write_text(json.dumps({"messages": chat(1)}) + "\n" + line)
    with pytest.raises(ValueError, match=message):
        norn("train", "finetune", files / "converted", tmp_path / "out", "--data", tmp_path / "bad.jsonl")
    assert [path.name for path in tmp_path.iterdir()] == ["bad.jsonl"]


def test_the_small_preset_is_pretrained_from_the_command_line(tiny_folder, tmp_path):
    (text := tmp_path / "text.txt").write_text("Crows slept. " * 60)
    sizes = ["--steps", 2, "--length", 256, "--batch", 1]
    line = ["train", "pretrain", "small", tmp_path / "out", "--data", text, "--tokenizer", tiny_folder, *sizes]
    assert CliRunner().invoke(app, list(map(str, line)), catch_exceptions=False).exit_code == 0
    assert json.loads((tmp_path / "out/config.json").read_text())["hidden_size"] == 128


def test_fsdp_says_what_it_cannot_do(files, tmp_path, monkeypatch):
    monkeypatch.setenv("ACCELERATE_USE_FSDP", "true")
    with pytest.raises(ValueError, match="cannot shard weights in NF4"):
        norn(*command("distill", files, tmp_path, "--4bit"))
    assert "holds the whole model" in norn(*command("pretrain", files, tmp_path, "--steps", 1)).output
