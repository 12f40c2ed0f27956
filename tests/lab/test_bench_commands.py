import json

import pytest
from typer.testing import CliRunner

from norn.scripts.cli import app
from norn.scripts.lab.bench import commands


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


def test_a_command_is_timed_in_its_own_process_and_a_failure_is_never_a_timing(home, monkeypatch):
    norn("bench", "commands", home / "model", home / "book.txt", "--only", "help", "--json", home / "times.json")
    (row,) = json.loads((home / "times.json").read_text())["rows"]
    assert row["command"] == "help" and row["seconds"] > 0
    monkeypatch.setitem(commands.COMMANDS, "help", commands.Command("chat {model} --file missing.txt"))
    with pytest.raises(OSError, match=r"failed: .*missing\.txt"):
        list(commands.run(home / "model", home / "book.txt", ["help"]))
