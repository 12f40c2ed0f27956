import json

from typer.testing import CliRunner

from norn.scripts.bench import serve
from norn.scripts.cli import app


def test_the_benchmark_drives_a_real_server(tiny_folder, tmp_path, monkeypatch):
    monkeypatch.setattr(serve, "STORY_TOKENS", 4)
    (text := tmp_path / "text.txt").write_text("The quick brown fox. " * 40)
    options = ["--tokens", "600", "--requests", "10", "--dtype", "float32", "--json", str(tmp_path / "serve.json")]
    CliRunner().invoke(app, ["bench", "serve", str(tiny_folder), str(text), *options], catch_exceptions=False)
    results = json.loads((tmp_path / "serve.json").read_text())
    assert results["first_token"]["new_question_cached_tokens"] == 512
    assert results["first_token"]["new_question_equals_cold"]
    assert len(results["churn"]["resident_mb"]) == 10
