"""Recall and its sources through norn chat, the server and norn inspect, and the real model's answers."""

import json
import re
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from pydoc_data.topics import topics

import numpy as np
import pytest
import serving
import tiny
import torch
from serving import user
from typer.testing import CliRunner

from norn import NornCache
from norn.files_norn import locked
from norn.recall_archive import Archive
from norn.recall_norn import start_search
from norn.scripts.chat import demo
from norn.scripts.cli import app
from norn.scripts.common import files
from norn.scripts.common.loading import load_norn, load_tokenizer
from norn.scripts.common.prompts import encode_chat, encode_text
from norn.scripts.engine.scheduler import Engine
from norn.scripts.lab.eval.scoring import mentions

FACT, QUESTION = "The ferry to Orlop leaves at 7315.", "When does the ferry to Orlop leave?"
FILLER = "".join(f"Crow {number} slept.\n" for number in range(40))
TEXT = f"\n\n{FILLER}{FACT}\n{FILLER}"  # the fact is on line 43


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tiny.save(tiny.recalling(sliding_window=64), tmp_path_factory.mktemp("recalling"))


@pytest.fixture
def norn(folder, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("book.txt").write_text(TEXT, encoding="utf-8")

    def run(command, *arguments, model=folder, typed=None):
        limit = ["--max-tokens", "4"] if command == "chat" else []
        line = [command, str(model), *arguments, "--dtype", "float32", *limit]
        result = CliRunner().invoke(app, line, input=typed, catch_exceptions=False)
        assert result.exit_code == 0, result.output
        return result

    return run


def test_chat_names_the_file_line_and_sentence_also_from_a_saved_state(norn, monkeypatch):
    Path("other.txt").write_bytes(FILLER.replace("\n", "\r\n").encode("utf-8-sig"))
    first = norn("chat", "--file", "other.txt", "--file", "book.txt", "--state", "state")
    assert first.stdout == ""
    Path("book.txt").unlink()
    read, forward = [], Engine._forward
    monkeypatch.setattr(
        Engine, "_forward", lambda engine, rows, *rest: read.extend(rows[0]) or forward(engine, rows, *rest)
    )
    for _ in range(2):  # in the document's own turn, and in a later one
        result = norn("chat", "--state", "state", "--prompt", QUESTION)
        assert f"book.txt:43: {FACT}" in result.stderr and FACT not in result.stdout
    assert len(read) < 400
    assert "book.txt:" not in norn("chat", "--state", "state", "--prompt", QUESTION, "--no-recall").stderr


@pytest.mark.parametrize("arguments", [[], ["--file", "-"]])
def test_piped_text_is_read_as_a_file(norn, arguments):
    assert f"standard input:43: {FACT}" in norn("chat", "--prompt", QUESTION, *arguments, typed=TEXT).stderr


def test_a_file_that_is_a_paragraph_of_another_is_read_and_one_that_is_too_large_is_refused(norn, monkeypatch):
    Path("whole.txt").write_text(f"Before.\n\n{FACT}\n\nAfter.")
    Path("part.txt").write_text(FACT)
    assert "already" not in norn("chat", "--file", "whole.txt", "--file", "part.txt").stderr
    assert "already" in norn("chat", "--file", "part.txt", "--file", "part.txt").stderr
    with Path("large.txt").open("wb") as file:
        file.truncate(files.LARGEST_DOCUMENT + 1)
    with pytest.raises(ValueError, match=r"large\.txt is over the limit of 32 MB"):
        norn("chat", "--file", "large.txt")


def test_a_state_that_lists_no_documents_still_knows_what_it_has_read(norn):
    norn("chat", "--file", "book.txt", "--state", "state")
    cache = NornCache.load("state")
    record = json.loads(cache.extra["conversation"])
    del record["documents"]
    cache.save("state", {"conversation": json.dumps(record)})
    notes = norn("chat", "--file", "book.txt", "--state", "state", "--prompt", QUESTION).stderr
    assert "has been read already" in notes and f"message 1 (user): {FACT}" in notes


def test_a_second_chat_on_one_state_is_refused(norn):
    with ThreadPoolExecutor(1) as other, locked("state"), pytest.raises(BlockingIOError, match="in use"):
        other.submit(norn, "chat", "--state", "state", "--prompt", "Hi").result()


def test_chat_says_when_the_archive_is_full(norn, tmp_path):
    small = tiny.save(tiny.recalling(sliding_window=64, archive_tokens=512), tmp_path / "small")
    assert "archive is full" in norn("chat", "--file", "book.txt", "--prompt", QUESTION, model=small).stderr


def test_inspect_shows_what_a_question_lights_up(norn):
    norn("inspect", "book.txt", "--prompt", f"{QUESTION} <b>")
    page = Path("book.html").read_text(encoding="utf-8")
    assert f'">{FACT}</a>' in page and page.count(' source"') == len(FACT) and "<b>" not in page


def test_every_protocol_gives_sources_with_their_place_and_tells_twins_apart():
    messages = [user(FILLER), {"role": "assistant", "content": "I see."}, user(f"{TEXT}{FACT}\n{FILLER}\n{QUESTION}")]
    with serving.running(model=tiny.recalling(sliding_window=64)) as served:
        create = served.openai.chat.completions.create
        sources = create(model="", messages=messages, max_tokens=2).sources
        assert [(each["message"], each["line"], each["role"]) for each in sources] == [(2, 43, "user"), (2, 84, "user")]
        assert all(messages[2]["content"][each["offset"] :].startswith(each["text"]) for each in sources)
        assert list(create(model="", messages=messages, max_tokens=2, stream=True))[-1].sources == sources
        assert create(model="", messages=messages, max_tokens=2, extra_body={"recall": False}).sources == []
        lines = served.http.post("/api/chat", json={"messages": messages, "options": {"num_predict": 2}}).text
        assert json.loads(lines.splitlines()[-1])["sources"] == sources
        [source] = served.openai.completions.create(model="", prompt=TEXT + QUESTION, max_tokens=2).sources
        assert (source["text"], source["line"], source["role"]) == (FACT, 43, None)


def test_eval_questions_runs_every_arm(tmp_path):
    donor = tiny.save(tiny.donor(max_position_embeddings=2048), tmp_path / "donor")
    model = tiny.save(tiny.recalling(sliding_window=64, donor=str(donor)), tmp_path / "norn")
    records = [
        {
            "context": f"The {name} ferry sails at {hour}.",
            "question": f"When does the {name} ferry sail?",
            "answers": [str(hour)],
        }
        for hour, name in enumerate(["Orlop", "Skarn", "Vexby"], 700)
    ]
    (data := tmp_path / "ferries.jsonl").write_text("\n".join(map(json.dumps, records)))
    arms = "no-document,paragraph,bm25,norn,no-recall,other-holograms,find-bm25,find-both"
    options = ["--data", data, "--data", "chat", "--lengths", 2000, "--questions", 3, "--searched", 3, "--arms", arms]
    line = ["eval", "questions", model, *options, "--dtype", "float32", "--json", tmp_path / "out.json"]
    assert CliRunner().invoke(app, list(map(str, line)), catch_exceptions=False).exit_code == 0
    summary = json.loads((tmp_path / "out.json").read_text())["summary"]
    answers = {row["arm"]: row for row in summary["answers"] if row["task"] == "ferries"}
    assert (answers["norn"]["recalled_for"], answers["no-recall"]["recalled_for"]) == (3, 0)
    assert len(answers) == 6 and not any(row["accuracy"]["value"] for row in answers.values())  # a random model
    assert [row["accuracy"]["value"] for row in summary["found in 384 tokens"] if row["task"] == "ferries"] == [1, 1]


@pytest.fixture(scope="module")
def real(demo_folder):
    return load_norn(str(demo_folder)), load_tokenizer(str(demo_folder))


@torch.no_grad()
def test_the_real_model_answers_from_far_back_digit_for_digit_and_only_by_recalling(real):
    model, tokenizer = real
    facts = {
        "What is the serial number of the harbour crane?": (
            "The serial number of the harbour crane is 73158.",
            "73158",
        ),
        "Who repaired the lighthouse lamp?": ("The lighthouse lamp was repaired by Ingrid Vasko.", "Vasko"),
        "How much did the ferry ticket cost?": ("The ferry ticket cost 26.40 euros.", "26.40"),
    }
    parts = [topics["debugger"], *(f"{fact}\n\n{topics['import'][:4000]}" for fact, _ in facts.values())]
    text = "\n\n".join([*parts, topics["formatstrings"][:6000]])
    prompts = [encode_chat(tokenizer, [user(f"{text}\n\n{question}")]) for question in facts]
    options = {"max_new_tokens": 28, "do_sample": False, "skim": True, "return_dict_in_generate": True}
    for prompt, (fact, answer) in zip(prompts, facts.values(), strict=True):
        out = model.generate(torch.tensor([prompt]), **options)
        assert [source["text"] for source in out.sources[0]] == [fact]
        assert mentions(tokenizer.decode(out.sequences[0, len(prompt) :], skip_special_tokens=True), answer)
    forgetful = model.generate(torch.tensor([prompt]), recall=False, **options)
    assert not mentions(tokenizer.decode(forgetful.sequences[0, len(prompt) :]), answer)


def test_the_real_holograms_find_a_passage_with_no_exact_match_and_the_gate_prefers_rare_words(real):
    model, tokenizer = real
    text = "\n\n".join(topics[name] for name in ("exceptions", "debugger", "import"))
    ids = encode_chat(tokenizer, [user(f"{text}\n\nWhich file in the home directory does the debugger read?")])
    search = start_search(model.model, Archive(2**20).extended(np.array(ids)))
    best = search.best_passages(search.hologram_scores(), 3)
    assert any(".pdbrc" in search.transcript.string(*span) for span in best)

    ids = encode_text(tokenizer, "It was the first time that he had seen a narwhal in the harbour of Reykjavik.")
    surprise = model.trace_memory(torch.tensor([ids])).surprise[0].tolist()
    gates = dict(zip(tokenizer.batch_decode([[token] for token in ids]), surprise, strict=True))
    assert max(gates[word] for word in (" the", " of", " a", " in")) < 0.3 < 0.5 < gates[" harbour"]


def test_the_demo_reads_a_long_text_and_its_sources_are_that_texts_lines(demo_folder, tmp_path, capsys):
    demo.demo(str(demo_folder), out := tmp_path / "text.txt")
    printed, lines = capsys.readouterr(), out.read_text(encoding="utf-8").split("\n")
    assert int(printed.out.split()[1].replace(",", "")) >= 30_000
    cited = re.findall(rf"{re.escape(str(out))}:(\d+): (\S+)", printed.err)
    assert len(cited) >= len(demo.QUESTIONS) and all(word in lines[int(line) - 1] for line, word in cited)
    assert ".pdbrc" in printed.out
