import json
from types import SimpleNamespace

import psutil
import pytest
from serving import running, script
from typer.testing import CliRunner

from norn.scripts.cli import app
from norn.scripts.lab.bench import serve


def test_the_benchmark_drives_a_real_server(tiny_folder, tmp_path, monkeypatch):
    monkeypatch.setattr(serve, "STORY_TOKENS", 4)
    (text := tmp_path / "text.txt").write_text("The quick brown fox. " * 40)
    options = ["--tokens", "600", "--requests", "10", "--dtype", "float32", "--json", str(tmp_path / "serve.json")]
    CliRunner().invoke(app, ["bench", "serve", str(tiny_folder), str(text), *options], catch_exceptions=False)
    results = json.loads((tmp_path / "serve.json").read_text())
    first_token, resident = results["first_token"], results["churn"]["resident_mb"]
    assert first_token["prompt_tokens"] == 600 + len("\n\nWho is the narrator?" + "user\n\nassistant\n") + 3
    assert first_token["new_question_cached_tokens"] == 512
    assert first_token["new_question_equals_cold"]
    assert len(resident) == 10
    assert 100 < min(resident) <= max(resident) < resident[0] + 50


def client_of(server, process=None):
    return serve.Client(server.url.removeprefix("http://"), process or psutil.Process())


def test_the_figures_follow_from_the_clock_and_the_tokens(monkeypatch):
    script(monkeypatch, "Yes", "Four")
    ticks = iter([10, 12, 13, 14, 17, 20, 21, 22, 23, 24, 25, 26, 30])  # each letter is a piece
    monkeypatch.setattr(serve, "time", SimpleNamespace(perf_counter=lambda: next(ticks)))
    with running() as server:
        assert client_of(server).ask(serve.said("Hi"), 9)[:3] == ("Yes", 2, 7)
        assert serve.tokens_per_second(client_of(server), 1) == 5 / 10  # with the token that ends the turn


def test_a_resumed_answer_that_differs_is_reported(monkeypatch):
    script(monkeypatch, "cold", "follow-up", "resumed", "other", "other")
    with running() as server:
        assert not serve.first_tokens(client_of(server), "A text.")["new_question_equals_cold"]


def test_churn_reports_growth_and_fails_on_a_wrong_status():
    sizes = iter(range(1, 11))
    leaking = SimpleNamespace(memory_info=lambda: SimpleNamespace(rss=next(sizes) * 10**6))
    with running() as server:
        assert serve.churn(client_of(server, leaking), 20)["resident_mb"] == list(range(1, 11))
    with running(max_prompt_tokens=1) as server, pytest.raises(OSError, match="status 413"):
        serve.churn(client_of(server), 20)
