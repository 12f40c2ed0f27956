import json
import sys
from concurrent.futures import ThreadPoolExecutor
from operator import sub

import pytest
import tiny
from typer.testing import CliRunner

from norn.scripts.cli import app
from norn.scripts.lab import provenance
from norn.scripts.lab.eval import results
from norn.scripts.lab.results import open_results
from norn.scripts.lab.tables import accuracy, bootstrap


def opened(path):
    return results.open_arm_results(path, {}, {"norn": {}}, lambda rows: {}, lambda tables, path: None)


@pytest.mark.parametrize("command", ["kernel", "memory", "serve model text", "commands model text", "model name"])
def test_no_bench_replaces_another_programs_file(command, tmp_path):
    (path := tmp_path / "package.json").write_text('{"command": "npm test"}')
    done = CliRunner().invoke(app, ["bench", *command.split(), "--json", str(path)])
    assert isinstance(done.exception, FileExistsError)
    assert [file.read_text() for file in tmp_path.iterdir()] == ['{"command": "npm test"}']


def test_a_bench_replaces_its_own_results_and_no_other_commands(tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "argv", ["norn", "bench", "kernel", "--rounds", "1"])
    with open_results(path := tmp_path / "out.json") as written:
        written.write({})
    with open_results(path):
        monkeypatch.setattr(sys, "argv", ["norn", "bench", "memory"])
    with pytest.raises(FileExistsError), open_results(path):
        pass


def test_a_picture_is_not_replaced_by_a_plot(tmp_path):
    (tmp_path / "out.png").write_bytes(b"\x89PNG a photograph")
    with pytest.raises(FileExistsError, match=r"out\.png"), opened(tmp_path / "out.json"):
        pass


def test_two_evaluations_cannot_share_a_file(tmp_path):
    second = opened(tmp_path / "out.json")
    with opened(tmp_path / "out.json"), ThreadPoolExecutor(1) as other, pytest.raises(BlockingIOError):
        other.submit(second.__enter__).result()


def test_each_reading_keeps_its_stamp_and_other_code_measures_again(tmp_path, monkeypatch):
    path, stamp = tmp_path / "out.json", provenance.stamp()
    for day in ("Monday", "Tuesday"):
        monkeypatch.setattr(results, "stamp", lambda day=day: stamp | {"date": day})
        with opened(path) as held:
            held.add("norn", {f"read on {day}": []})
    stamps = {group["stamp"]["date"]: group["readings"] for group in json.loads(path.read_text())["stamps"]}
    assert stamps == {day: {"norn": [f"read on {day}"]} for day in ("Monday", "Tuesday")}
    monkeypatch.setattr(results, "code_digest", lambda: "edited")
    with opened(path) as held:
        assert held.lacking(["norn"], "read on Monday")


def test_a_donor_changed_in_place_is_another_donor(tmp_path):
    before = provenance.files_digest(str(tiny.save(tiny.donor(), tmp_path)))
    (tmp_path / "notes.txt").touch()
    assert (
        provenance.files_digest(str(tmp_path))
        == before
        != provenance.files_digest(str(tiny.save(tiny.donor(seed=1), tmp_path)))
    )


def test_questions_that_succeed_together_count_as_one_document():
    rows = [{"case": case, "document": case // 50, "correct": case < 100} for case in range(200)]
    apart = [{"case": row["case"], "correct": row["correct"]} for row in rows]
    wrong = [row | {"correct": False} for row in rows]
    assert accuracy(rows)["accuracy"] == bootstrap(sub, "correct", rows, wrong) == {"value": 0.5, "low": 0, "high": 1}
    assert accuracy(apart)["accuracy"]["low"] > 0.4 < bootstrap(sub, "correct", apart, wrong)["low"]
