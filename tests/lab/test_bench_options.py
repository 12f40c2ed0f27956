import json

from typer.testing import CliRunner

from norn.scripts.cli import app
from norn.scripts.lab.bench import options


def test_every_option_is_trained_and_early_exit_is_timed_at_about_half_depth(tmp_path, monkeypatch):
    monkeypatch.setattr(options, "PREFILL", {"layers": 6, "rows": 1, "tokens": 64})
    monkeypatch.setattr(options, "RATES", (4e-3,))
    monkeypatch.setattr(options, "ROWS", 2)
    arguments = ["bench", "options", "--steps", "2", "--seeds", "1", "--workers", "1", "--json", f"{tmp_path}/o.json"]
    CliRunner().invoke(app, arguments, catch_exceptions=False)
    results = json.loads((tmp_path / "o.json").read_text())
    rows = results["summary"]["characters"]
    assert {row["arm"] for row in rows} == {arm.name for arm in options.ARMS}
    assert len({row["bits"]["value"] for row in rows}) == len(rows)
    plain, exiting = results["untrained"]["prefill"]
    assert plain["mean_depth"] == 6
    assert 2.5 < exiting["mean_depth"] < 3.7
