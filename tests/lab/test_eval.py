"""`norn eval` and the demo, run on a tiny Norn that has its donor's weights."""

import json
import os
import shutil
import sys

import isolation
import pytest
import tiny
import torch
import torch.nn.functional as F
from typer.testing import CliRunner

from norn import NornCache
from norn.scripts.common.loading import load_model
from norn.scripts.lab.eval import answers, app, quiz, stream, text
from norn.scripts.lab.eval.arms import token_bytes, with_memory_of, with_slots_of
from norn.scripts.lab.eval.choices import ARMS
from norn.scripts.lab.eval.documents import Corpus

TRAINED = 768
RECALL = "recall --lengths 512 --documents 2 --cases one=2,instruction"


@pytest.fixture(scope="module")
def world(tmp_path_factory):
    """A folder with a donor, two Norns that differ only in their added weights, and a text."""
    folder = tmp_path_factory.mktemp("eval")
    donor = tiny.donor(max_position_embeddings=TRAINED)
    tiny.save(donor, folder / "donor")
    for seed, name in enumerate(("norn", "retrained")):
        norn = tiny.model(seed, max_position_embeddings=TRAINED, donor=str(folder / "donor"))
        norn.load_state_dict(donor.state_dict(), strict=False)
        tiny.save(norn, folder / name)
    (folder / "text.txt").write_text(" ".join(f"The square of {n} is {n * n}." for n in range(300)))
    return folder


@pytest.fixture
def run(world, tmp_path, monkeypatch):
    isolation.go_offline(monkeypatch)

    def run(command, *more, model="norn", to="out.json"):
        name, *options = command.split()
        corpus = [] if name == "short" else ["--text", world / "text.txt"]
        arguments = [name, world / model, *options, *more, *corpus, "--dtype", "float32", "--json", tmp_path / to]
        result = CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False)
        assert result.exit_code == 0, result.output
        assert (tmp_path / to).with_suffix(".png").read_bytes().startswith(b"\x89PNG")
        return json.loads((tmp_path / to).read_text())

    return run


def spy(monkeypatch, module, fail_at=None):
    """Lists the length of each reading, and can interrupt one as Ctrl-C would."""
    lengths = []

    def read(model, ids, cache, *_):
        if len(lengths) == fail_at:
            raise InterruptedError
        lengths.append(len(ids))
        answers.read(model, ids, cache)

    monkeypatch.setattr(module, "read", read)
    return lengths


def write_lines(path, rows):
    path.write_text("\n".join(map(json.dumps, rows)))
    return path


@pytest.mark.parametrize(("build", "room"), [(tiny.model, 1), (tiny.donor, 2**30), (tiny.donor, 70_000)])
def test_questions_asked_together_get_the_replies_of_generate(build, room, monkeypatch):
    monkeypatch.setattr(answers, "COPIED_BYTES", room)
    model, document = build(), tiny.ids(60)[0].tolist()
    model.generation_config.eos_token_id = list(range(3, 272, 14))  # so that replies end at different times
    prompts = [tiny.ids(length, seed=length)[0].tolist() for length in (1, 5, 12, 23, 30)]
    answers.read(model, document, cache := answers.empty_cache(model))
    replies = answers.generate(model, cache, prompts)
    assert len(set(map(len, replies))) > 2
    for prompt, reply in zip(prompts, replies, strict=True):
        alone = model.generate(torch.tensor([document + prompt]), max_new_tokens=32, do_sample=False)[0].tolist()
        new = alone[len(document + prompt) :]
        assert reply == (new[:-1] if new[-1] in model.generation_config.eos_token_id else new)
    assert answers.generate(model, cache, prompts[:2]) == replies[:2]


@torch.no_grad()
@pytest.mark.parametrize("length", [12, 90])
def test_a_swap_changes_its_own_part_and_no_other(length):
    model = tiny.model()
    own, other = (model(tiny.ids(length, seed=seed)).cache for seed in (1, 2))
    before = own.clone()
    slots, memory = with_slots_of(own, other, 2), with_memory_of(own, other)
    tiny.assert_same_state(own, before)
    tiny.assert_same_state(with_slots_of(slots, own, 2), own)
    assert torch.equal(memory.layers[1].memory.matrix, other.layers[1].memory.matrix)
    assert torch.equal(memory.layers[1].attention.keys, own.layers[1].attention.keys)
    assert torch.equal(slots.layers[1].memory.matrix, own.layers[1].memory.matrix)

    def values(cache, sinks):
        positions, bank = cache.kept_positions(1), cache.layers[1].attention.values[:, :, 8:]
        return bank[(positions >= 0) & ((positions < 2) == sinks)].flatten().sort().values

    assert torch.equal(values(slots, True), values(own, True))
    assert torch.equal(values(slots, False), values(other, False))
    assert torch.equal(slots.layers[1].attention.keys[:, :, :8], own.layers[1].attention.keys[:, :, :8])


def test_recall_reads_each_document_once_a_model_and_skips_the_donor_past_its_length(run, world, monkeypatch):
    lengths = spy(monkeypatch, quiz)
    result = run("recall --lengths 512,1024 --checkpoints 800 --documents 2 --cases one=2,instruction")
    assert sum(lengths) == 3 * 2 * (512 + 1024) + 2 * 512
    counts = {(row["arm"], row["length"]): row["n"] for row in result["summary"]["overall"]}
    assert all(counts[arm, 512] == 6 for arm in ARMS)
    assert {arm for arm, length in counts if length == 800} == set(ARMS) - {"donor"}
    replies = {
        arm: str([row["reply"] for row in rows["document 0 of 512 at 512"]]) for arm, rows in result["readings"].items()
    }
    assert len(set(replies.values())) == len(ARMS)

    window, size = result["arms"]["window"], token_bytes(load_model(str(world / "donor"), dtype="float32"))
    assert 0 <= (window["window"] + window["sinks"]) * size - result["arms"]["norn"]["cache_bytes"] < size


def test_an_interrupted_run_resumes_to_the_same_result(run, monkeypatch):
    command = "recall --lengths 512 --documents 3 --cases one --arms norn,other-slots"
    whole = run(command, to="whole.json")
    spy(monkeypatch, quiz, fail_at=3)
    with pytest.raises(InterruptedError):
        run(command)
    lengths = spy(monkeypatch, quiz)
    assert run(command)["readings"] == whole["readings"]
    assert lengths == [512, 56]  # the third document, and its stand-in partner


def test_new_weights_keep_the_donor_and_the_window_and_lose_nothing(run, tmp_path, monkeypatch):
    old = run(RECALL, "--arms", "donor,window,norn,no-slots")
    lengths = spy(monkeypatch, quiz)
    new = run(RECALL, "--arms", "donor,window,norn", model="retrained")
    assert lengths == [512, 512] and "no-slots" not in new["readings"]
    assert [new["readings"][arm] == old["readings"][arm] for arm in ("donor", "window", "norn")] == [True, True, False]
    assert [json.loads(file.read_text()) for file in tmp_path.glob(".out_cache/*.json")] == [old]
    with pytest.raises(ValueError, match="holds results with seed 0, and this run has 1"):
        run(RECALL, "--seed", 1)


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("recall --arms norn,kvzip", "--arms has 'kvzip'"),
        ("recall --lengths 4k", "positive whole numbers"),
        ("recall --cases five", "--cases has 'five'"),
        ("recall --lengths 100", "100 tokens cannot hold"),
        ("recall --cases one=70", "cannot hold so many facts"),
        ("text --documents 3", "must be even"),
        ("text --length 1000", "multiple of 256"),
        ("text --length 8192", "too few for 2 documents"),
        ("stream --arms donor", "--arms has 'donor'"),
    ],
)
def test_impossible_requests_are_refused(run, tmp_path, command, message):
    with pytest.raises(ValueError, match=message):
        run(command)
    assert not list(tmp_path.iterdir())


def test_a_file_of_another_kind_is_not_overwritten(run, world, tmp_path):
    shutil.copy(world / "norn" / "config.json", tmp_path / "out.json")
    with pytest.raises(FileExistsError, match="was not written by norn eval"):
        run(RECALL)
    assert (tmp_path / "out.json").read_text() == (world / "norn" / "config.json").read_text()


@torch.no_grad()
def test_text_equals_a_direct_computation(run, world):
    table = {(row["arm"], row["to"]): row for row in run("text --length 1024")["summary"]["by position"]}
    (pair,) = text.build_pairs(Corpus(tiny.tokenizer(), [str(world / "text.txt")]), 1024, 2, 1, 0)
    donor, norn = (load_model(str(world / name), dtype="float32") for name in ("donor", "norn"))
    p, q = (model(pair.ids[:, :-1]).logits.log_softmax(-1) for model in (donor, norn))
    kl = (p.exp() * (p - q)).sum(-1)
    assert table["norn", 512]["kl"]["value"] == pytest.approx(kl[:, :512].mean().item(), rel=1e-3)
    assert table["norn", 1024]["kl"]["value"] == pytest.approx(kl[:, 512:TRAINED].mean().item(), rel=1e-3)
    loss = F.nll_loss(q[:, 512:].flatten(0, 1), pair.ids[:, 513:].flatten())
    assert table["norn", 1024]["perplexity"]["value"] == pytest.approx(loss.exp().item(), rel=1e-3)
    assert (table["donor", 1024]["tokens"], table["norn", 1024]["tokens"]) == (512, 1024)

    cache = norn(pair.ids[:, :512]).cache
    swapped = norn(pair.ids[:, 512:TRAINED], cache=with_memory_of(cache, cache.select([1, 0]))).logits.log_softmax(-1)
    expected = (p[:, 512:TRAINED].exp() * (p[:, 512:TRAINED] - swapped)).sum(-1).mean() / kl[:, 512:TRAINED].mean()
    assert table["other-memory", 1024]["kl_over_norn"]["value"] == pytest.approx(expected.item(), rel=1e-4)
    assert expected.item() != pytest.approx(1, rel=1e-3)


def test_text_in_nf4_is_compared_with_the_unquantised_model(run):
    donor, norn = run("text --length 512 --score-every 2 --arms donor,norn --4bit")["summary"]["by position"]
    assert donor["tokens"] == norn["tokens"] == 512
    assert 0 < donor["kl"]["value"] < norn["kl"]["value"]
    assert 0 < norn["kl_unquantised"]["value"] < norn["kl"]["value"]


def test_qa_asks_every_question_of_each_paragraph_past_the_gap(run, tmp_path):
    rows = [
        {"context": f"Town {n} has {n}0 wells.", "question": question, "answers": {"text": [f"{n}0"]}}
        for n in range(1, 5)
        for question in ("How many wells?", "Wells?")
    ]
    result = run("qa --passages 2 --gap 200 --data", write_lines(tmp_path / "squad.jsonl", rows))
    assert [(row["arm"], row["n"]) for row in result["summary"]["by task"]] == [(arm, 8) for arm in ARMS]
    assert min(row["distance"] for rows in result["readings"]["norn"].values() for row in rows) >= 200
    rows[2]["answers"]["text"] = []
    with pytest.raises(ValueError, match='line 3: "answers" must hold'):
        run("qa --data", write_lines(tmp_path / "squad.jsonl", rows))


@torch.no_grad()
def test_short_scores_as_the_likelihoods_say_and_extends_its_sample(run, world, tmp_path):
    piqa = [{"goal": f"Goal {n}", "sol1": f"a{n}", "sol2": f"{n}b", "label": n % 2} for n in range(10)]
    arc = [{"question": "Why?", "choices": {"text": ["So.", "No."], "label": ["A", "B"]}, "answerKey": "B"}]
    data = {"piqa": piqa, "arc-easy": arc, "lambada": [{"text": "The last word"}]}
    sources = [
        part for task, rows in data.items() for part in (f"--{task}", write_lines(tmp_path / f"{task}.jsonl", rows))
    ]
    run("short --arms donor,norn --tasks piqa --limit 4", *sources)
    result = run("short --arms donor,norn", *sources)
    counts = {(row["task"], row["metric"]): row["n"] for row in result["summary"]["by task"] if row["minus_donor"]}
    assert (counts["piqa", "acc"], counts["arc-easy", "acc_norm"], counts["lambada", "acc"]) == (10, 1, 1)

    norn, tokenizer = load_model(str(world / "norn"), dtype="float32"), tiny.tokenizer()
    scored = {int(case.split()[1]): row for case, (row,) in result["readings"]["norn"].items() if "piqa" in case}
    for number, item in enumerate(piqa):
        ids = torch.tensor(
            tokenizer([f"Question: {item['goal']}\nAnswer: {item[s]}" for s in ("sol1", "sol2")]).input_ids
        )
        best = min((0, 1), key=lambda row: norn(ids[row, None], labels=ids[row, None]).loss)
        assert scored[number]["acc"] == (best == item["label"])


def test_a_stream_resumes_from_its_saved_cache_to_the_same_result(run, monkeypatch):
    def stops(result):
        return {key: {**stop, "resident_bytes": 0} for key, (stop,) in result["readings"]["norn"].items()}

    command = "stream --tokens 2048 --every 512"
    whole = run(command, "--arms", "norn,other-memory", to="whole.json")
    assert [(row["age"], row["n"]) for row in whole["summary"]["by age"]][::2] == [(512, 8), (1024, 6), (2048, 2)]
    assert all(row["finite"] and row["over_first"] for row in whole["summary"]["by position"])
    spy(monkeypatch, stream, fail_at=3)
    with pytest.raises(InterruptedError):
        run(command)
    lengths = spy(monkeypatch, stream)
    assert stops(run(command)) == stops(whole)
    assert lengths == [512]
    assert stops(run(command, model="retrained")) != stops(whole)
    assert lengths == [512] * 5


def test_a_state_that_overflowed_is_reported():
    answers.read(tiny.model(), [5] * 20, cache := NornCache())
    cache.layers[1].memory.matrix[0, 0, 0, 0, 0] = torch.inf
    assert not stream.health(cache, torch.device("cpu"))["finite"]


def test_a_python_without_kvpress_is_named(run):
    with pytest.raises(OSError, match="keydiff failed in"):
        run(RECALL, "--arms", "keydiff", "--kvpress", sys.executable)


@pytest.mark.skipif("KVPRESS_PYTHON" not in os.environ, reason="kvpress needs an environment of its own")
def test_kvpress_answers_the_same_cases(run):
    result = run(RECALL, "--arms", "donor,keydiff", "--kvpress", os.environ["KVPRESS_PYTHON"])
    donor, press = (
        [row["case"] for rows in result["readings"][arm].values() for row in rows] for arm in result["arms"]
    )
    assert donor == press and len(press) == 6
