import json

import pytest
from typer.testing import CliRunner

from norn.scripts.cli import app
from norn.scripts.lab.bench import commands
from norn.scripts.lab.eval.choices import ARMS


def norn(*arguments):
    return CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False)


@pytest.fixture(scope="module")
def home(tmp_path_factory, tiny_donor_folder):
    home = tmp_path_factory.mktemp("commands")
    (home / "book.txt").write_text("The river rose, and the mill stood still. " * 300)
    sizes = ["--window", 16, "--slots", 8, "--calibration-tokens", 200]
    norn("convert", tiny_donor_folder, home / "model", *sizes, "--text", home / "book.txt")
    return home


def test_every_line_is_a_command_that_works(home, monkeypatch):
    monkeypatch.setattr(commands, "SCALES", (2,))
    monkeypatch.setattr(commands, "_seconds", lambda arguments: norn(*arguments).exit_code)
    statuses = {
        row["command"]: row["seconds"] for row in commands.run(home / "model", home / "book.txt", commands.COMMANDS)
    }
    expected = {name: 0 for name, command in commands.COMMANDS.items() if not command.vision}
    assert statuses == expected | {"duet": commands.NO_AGREEMENT}


def test_a_model_with_an_archive_and_divided_slots_is_timed_and_set_beside_its_controls(home, tmp_path):
    config = json.loads((home / "model" / "config.json").read_text())
    assert config["archive_tokens"] and config["slot_shares"]
    sizes = ["--lengths", "32,5000", "--read-up-to", 32, "--tokens", 1, "--rounds", 1]
    timed = norn("bench", "model", home / "model", *sizes, "--no-compile", "--sections", "short,long,batch,rows")
    assert "decode at 5000 tokens, norn" in timed.stdout
    norn(
        "eval",
        "recall",
        home / "model",
        "--lengths",
        300,
        "--documents",
        1,
        "--cases",
        "one",
        "--json",
        tmp_path / "recall.json",
    )
    results = json.loads((tmp_path / "recall.json").read_text())
    assert set(results["readings"]) == set(ARMS) - {"donor"}  # which was trained on fewer tokens
    assert results["arms"]["window"]["window"] < 100  # the archive's bytes buy the window no tokens


def test_a_command_is_timed_in_its_own_process_and_a_failure_is_never_a_timing(home, monkeypatch):
    norn("bench", "commands", home / "model", home / "book.txt", "--only", "help", "--json", home / "times.json")
    (row,) = json.loads((home / "times.json").read_text())["rows"]
    assert row["command"] == "help" and row["seconds"] > 0
    monkeypatch.setitem(commands.COMMANDS, "help", commands.Command("chat {model} --file missing.txt"))
    with pytest.raises(OSError, match=r"failed: .*missing\.txt"):
        list(commands.run(home / "model", home / "book.txt", ["help"]))
