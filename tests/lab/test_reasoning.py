"""`norn eval reasoning`, on tiny folders and against the real server."""

import json
import shutil
import sys
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest
import serving
import tiny
import torch
from typer.testing import CliRunner

from norn.scripts.common.prompts import encode_chat
from norn.scripts.lab.eval import app
from norn.scripts.lab.eval.reasoning import local, report, server
from norn.scripts.lab.eval.reasoning.prompting import Prompting
from norn.scripts.lab.eval.reasoning.suite import build_suite
from norn.scripts.serve import Access

KEY = "a-secret-key"


@pytest.fixture
def run(tmp_path, monkeypatch):
    monkeypatch.delenv("NORN_API_KEY", raising=False)

    def run(*arguments, limit=4, tokens=5, chart=False):
        options = ["--groups", "arithmetic", "--limit", limit, "--max-tokens", tokens, "--dtype", "float32"]
        line = list(map(str, ["reasoning", *options, *arguments, "--json", tmp_path / "out.json"]))
        monkeypatch.setattr(sys, "argv", ["norn", "eval", *line])
        monkeypatch.setattr(
            "norn.scripts.lab.eval.reasoning.run.plot_reasoning", report.plot_reasoning if chart else no_chart
        )
        result = CliRunner().invoke(app, line, catch_exceptions=False)
        assert result.exit_code == 0, result.output
        return json.loads((tmp_path / "out.json").read_text()) | {"printed": result.output}

    return run


def no_chart(tables, path):
    """Drawing takes longer than a tiny run does."""


def with_a_new_default(to_dict):
    """As after an upgrade, which must not cost the stored replies."""
    return lambda config: {"added_later": 1, **to_dict(config)}


def column(results, arm, field):
    return [row[field] for _, (row,) in sorted(results["readings"][str(arm)].items())]


def spy(monkeypatch, fail_at=None):
    """Lists the size of each batch, and can interrupt one as Ctrl-C would."""
    sizes = []

    def generate(model, cache, prompts, limit):
        if len(sizes) == fail_at:
            raise InterruptedError
        sizes.append(len(prompts))
        return [[3]] * len(prompts)

    monkeypatch.setattr(local, "generate", generate)
    return sizes


@pytest.mark.parametrize(
    "build",
    [
        lambda: tiny.model(sliding_window=64),
        tiny.donor,
        lambda: tiny.donor("mistral", sliding_window=16),
    ],
    ids=["norn", "llama", "another architecture"],
)
def test_batched_replies_are_each_prompts_own_greedy_ones(build, tmp_path):
    model, tokenizer, prompting = build(), tiny.tokenizer(), Prompting(False, 6, 3)
    questions = {text: text for text in ("Why?", "Why? Say why.", "What is <|im_end|> for?", "How?")}
    alone = {}
    for text in questions:
        prompt = torch.tensor([encode_chat(tokenizer, prompting.messages(text))])
        alone[text] = model.generate(prompt, do_sample=False, max_new_tokens=6)[0, prompt.shape[1] :].tolist()
    end = next(token for token in alone["Why?"][1:] if any(token not in ids for ids in alone.values()))
    model.generation_config.update(eos_token_id=end, do_sample=True, repetition_penalty=5.0)
    folder = local.LocalModel(str(tiny.save(model, tmp_path)), "cpu", "float32", False)
    with folder.opened():
        replies = dict(folder.answer(questions, prompting))
    for text, ids in alone.items():
        kept = ids[: ids.index(end)] if end in ids else ids
        assert replies[text] == (tokenizer.decode(kept, skip_special_tokens=True), end not in ids)


def test_a_converted_model_gives_its_donors_replies(run, tiny_donor_folder, tmp_path):
    norn = tiny.model(sliding_window=1024, memory_layers=[])
    norn.load_state_dict(tiny.donor().state_dict(), strict=False)
    results = run(tiny_donor_folder, tiny.save(norn, tmp_path / "$norn_$"), "--direct", chart=True)
    assert all(column(results, tiny_donor_folder, "reply"))
    paired = results["summary"]["against the first model"][-1]
    assert (paired["arm"], paired["n"], paired["identical_replies"]) == (str(tmp_path / "$norn_$"), 4, 4)
    assert "guessing" in results["printed"]
    assert (tmp_path / "out.png").read_bytes().startswith(b"\x89PNG")


def test_a_run_resumes_grows_and_notices_a_changed_model(run, tiny_folder, tiny_donor_folder, tmp_path, monkeypatch):
    model = shutil.copytree(tiny_folder, tmp_path / "model")
    spy(monkeypatch, fail_at=1)
    with pytest.raises(InterruptedError):
        run(model, "--batch-size", 3)
    sizes = spy(monkeypatch)
    monkeypatch.setattr(tiny.NornConfig, "to_dict", with_a_new_default(tiny.NornConfig.to_dict))
    run(f"{model}/", limit=6)
    assert sizes == [3]
    assert list(run(tiny_donor_folder, limit=2)["arms"]) == [str(model), str(tiny_donor_folder)]
    tiny.save(tiny.model(seed=1), model)
    results = run(model, tiny_donor_folder, limit=2)
    assert sizes == [3, 2, 2] and len(column(results, model, "reply")) == 2
    (backup,) = (tmp_path / ".out_cache").iterdir()
    assert len(column(json.loads(backup.read_text()), model, "reply")) == 6


def test_stored_replies_are_graded_again_and_other_questions_refused(run, tiny_folder, tmp_path, monkeypatch):
    spy(monkeypatch)
    stored = run(tiny_folder, limit=1)
    (row,) = stored["readings"][str(tiny_folder)]["sums 0"]
    row["reply"] = row["answer"]
    (tmp_path / "out.json").write_text(json.dumps(stored))
    assert column(run(tiny_folder, limit=1), tiny_folder, "verdict") == ["right"]
    row["question"] = "What is 1 + 1?"
    (tmp_path / "out.json").write_text(json.dumps(stored))
    for options, message in {
        (): 'another question as "sums 0"',
        ("--seed", 1): "seed 0",
        ("--direct",): "direct False",
        ("--max-tokens", 6): "max_tokens 5",
    }.items():
        with pytest.raises(ValueError, match=message):
            run(tiny_folder, *options)
    assert json.loads((tmp_path / "out.json").read_text()) == stored


def test_a_server_gives_its_folders_replies_and_its_key_is_not_kept(run, tiny_folder, monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", KEY)
    with serving.running(Access(api_keys=(KEY,))) as served:
        with pytest.raises(PermissionError, match="set NORN_API_KEY"):
            run(served.url)
        monkeypatch.setenv("NORN_API_KEY", KEY)
        results = run(tiny_folder, served.url, "--direct", limit=2)
    assert list(results["arms"]) == [str(tiny_folder), f"{served.url}/v1#tiny"]
    assert results["summary"]["against the first model"][-1]["identical_replies"] == 2
    assert KEY not in json.dumps(results)


def test_verdicts_and_the_paired_difference(run, monkeypatch):
    answers = [case.question.answer for case in build_suite(0, ["arithmetic"], "", "")[:4]]
    first = [f"<think>Hm.</think>Answer: {answers[0]}", "Answer: 0.5", "No idea.", serving.endless]
    second = [first[0], answers[1], answers[2], "0.5"]
    serving.script(monkeypatch, *first, *second)
    with serving.running() as served:
        one, two = f"{served.url}/v1#one", f"{served.url}/v1#two"
        results = run(one, two, "--batch-size", 1, tokens=48)
    verdicts = [
        results["readings"][one][name][0]["verdict"] for name in ("sums 0", "products 0", "decimals 0", "sums 1")
    ]
    assert verdicts == ["right", "wrong", "unreadable", "cut off"]
    scores = [(row["accuracy"]["value"], row["unreadable"], row["cut_off"]) for row in results["summary"]["by group"]]
    assert scores[-2:] == [(0.25, 1, 1), (0.75, 0, 0)]
    paired = results["summary"]["against the first model"][-1]
    assert [paired["difference"]["value"], paired["gained"], paired["lost"], paired["identical_replies"]] == [
        0.5,
        2,
        0,
        1,
    ]


@contextmanager
def answering(*responses):
    """A server that gives these statuses and JSON bodies in turn."""
    pending = list(responses)

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            self.rfile.read(int(self.headers.get("Content-Length", 0)))
            status, body = pending.pop(0) if len(pending) > 1 else pending[0]
            self.send_response(status)
            self.send_header("Content-Type", "application/json")
            self.send_header("Retry-After", "0.001")
            self.end_headers()
            self.wfile.write(json.dumps(body).encode())

        do_GET = do_POST

    with HTTPServer(("127.0.0.1", 0), Handler) as listening:
        threading.Thread(target=listening.serve_forever, args=(0.01,)).start()
        try:
            yield f"http://127.0.0.1:{listening.server_port}/v1"
        finally:
            listening.shutdown()


def test_a_failed_request_is_retried_and_then_stops_the_run_unscored(run, tmp_path, monkeypatch):
    monkeypatch.setenv("NORN_API_KEY", KEY)
    reply = {"choices": [{"message": {"content": None}, "finish_reason": "stop"}]}
    with answering((429, {}), (200, reply), (400, {"error": {"message": f"no such thing for {KEY}"}})) as url:
        with pytest.raises(OSError, match=r"400.*no such thing for \[key\]"):
            run(f"{url}#m", "--batch-size", 1)
        assert column(json.loads((tmp_path / "out.json").read_text()), f"{url}#m", "verdict") == ["unreadable"]


@pytest.mark.parametrize(
    ("body", "name", "message"),
    [
        ({"data": [{"id": "a"}, {"id": "b"}]}, "", r"serves 2 models, \['a', 'b'\]; name one"),
        ("a page", "", "does not answer as an OpenAI-compatible server"),
        ({"choices": []}, "#m", "does not answer as an OpenAI-compatible server"),
    ],
)
def test_an_unfit_server_is_named(run, body, name, message):
    with answering((200, body)) as url, pytest.raises(ValueError, match=message):
        run(url + name, limit=1)


def test_bad_arguments_are_refused_before_any_work(run, tiny_folder, tmp_path, monkeypatch):
    bare = shutil.copytree(tiny_folder, tmp_path / "bare", ignore=shutil.ignore_patterns("*.jinja"))
    sizes = spy(monkeypatch)
    with answering((500, {})) as url:
        for arguments, message in {
            (tmp_path / "missing",): "there is no folder",
            (bare,): "has no chat template",
            (tiny_folder,): "given twice",
            ("--groups", "poetry"): "the choices are graphs",
            ("--groups", "science", "--arc-easy", tmp_path / "arc.jsonl"): "there is no file",
            (url.replace("//", f"//me:{KEY}@"),): "takes no password",
            (f"{url}?key={KEY}",): "takes no password or query",
            ("http://",): "is not an address",
            (url,): "Error code: 500",
        }.items():
            with pytest.raises((OSError, ValueError), match=message) as refusal:
                run(tiny_folder, *arguments)
            assert KEY not in str(refusal.value)
        monkeypatch.setenv(server.KEY_VARIABLE, "two\nlines")
        with pytest.raises(ValueError, match="a header cannot carry"):
            run(url)
    assert not sizes and not (tmp_path / "out.json").exists()
