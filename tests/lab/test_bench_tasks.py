"""`norn bench tasks`: the tasks ask what they should, the comparison is fair, and a run resumes."""

import json
import re
from pathlib import Path

import pytest
import torch
from typer.testing import CliRunner

from norn import compare_memories
from norn.scripts.cli import app
from norn.scripts.lab.bench.tasks import TRAINED, speed, training
from norn.scripts.lab.bench.tasks.arms import ARMS, Arm
from norn.scripts.lab.bench.tasks.models import build, costs
from norn.scripts.lab.bench.tasks.problems import Characters
from norn.scripts.lab.bench.tasks.settings import QUARTER, QUICK_TASKS, SETTINGS, SMALL_TASKS
from norn.scripts.lab.bench.tasks.summary import COSTS, TIMES, summarise
from norn.scripts.lab.bench.tasks.training import TaskRun, draw, train

CPU = torch.device("cpu")
BRIEF = QUICK_TASKS["recall"]._replace(steps=4, rows=2, test_rows=4)


def bench(*arguments):
    return CliRunner().invoke(app, ["bench", "tasks", *map(str, arguments)], catch_exceptions=False)


def rows(task, size):
    ids, answers = draw(SMALL_TASKS[task], "test", 50, 0, size)
    return zip(ids.tolist(), answers.tolist(), strict=True)


@pytest.mark.parametrize("pairs", [1, 128])
def test_recall_asks_128_times_for_the_value_of_a_stored_key(pairs):
    for ids, answers in rows("recall", pairs):
        stored = dict(zip(ids[: 2 * pairs : 2], ids[1 : 2 * pairs : 2], strict=True))
        assert len(stored) == pairs
        assert all(1 <= key <= 255 < value <= 511 for key, value in stored.items())
        assert answers == [stored[key] for key in ids[2 * pairs :]]
        assert len(answers) == 128


@pytest.mark.parametrize("length", [24, 64, 512])
def test_induction_asks_what_followed_a_token_that_came_once(length):
    for ids, answers in rows("length", length):
        body, cues = ids[:-8], ids[-8:]
        assert len(ids) == length
        assert [body.count(cue) for cue in cues] == [1] * 8
        assert answers == [body[body.index(cue) + 1] for cue in cues]


@pytest.mark.parametrize(("task", "layouts"), [("copy", 50), ("spaced-copy", 1)])
def test_copying_recites_16_tokens_from_64_places(task, layouts):
    places = set()
    for ids, answers in rows(task, 16):
        assert answers == [token for token in ids[:64] if token]
        assert ids[64:] == [1, *answers[:15]]
        places.add(tuple(map(bool, ids)))
    assert len(places) == layouts


def test_the_splits_share_nothing():
    plan = QUICK_TASKS["characters"]._replace(task=Characters(8, "a" * 180 + "é" * 10 + "世" * 10))
    splits = ("train", "validation", "test")
    assert [draw(plan, split, 500, 0).ids.unique().tolist() for split in splits] == [[0], [1], [2]]
    assert len({str(draw(BRIEF, split, 1, 0, 32).ids) for split in splits}) == 3


@pytest.mark.parametrize("setting", SETTINGS)
def test_every_arm_has_the_transformer_s_parameters_within_2_percent(setting):
    assert tuple(SETTINGS[setting]) == TRAINED
    plans = SETTINGS[setting].values() if setting == "quick" else [SETTINGS[setting]["characters"]]
    for plan in plans:
        with torch.device("meta"):
            counts = [build(ARMS[arm], plan.shape, plan.task.vocabulary, 0).num_parameters() for arm in plan.arms]
        assert counts == pytest.approx([counts[0]] * len(counts), rel=0.02)
    with pytest.raises(ValueError, match="not within 2%"):
        build(Arm("wide", {"memory_heads": 9}), QUARTER, 128, 0)


def test_costs_are_counted():
    ids = torch.zeros(1, 64, dtype=torch.long)
    transformer, window, delta = (
        costs(build(ARMS[arm], QUARTER, 128, 0), ids) for arm in ("transformer", "window", "delta")
    )
    weights = 2 * (4 * 32 * 32 + 3 * 32 * 85) + 128 * 32
    assert transformer["flops_a_token"] == 2 * weights + 2 * 4 * 64 * 32
    assert transformer["state_bytes"] == 2 * 2 * 64 * 32 * 4
    assert delta["memory_floats"] == 2 * 64 * 16
    assert delta["state_bytes"] - window["state_bytes"] == 4 * (delta["memory_floats"] + 3 * 32)
    assert delta["activation_bytes_a_token"] > window["activation_bytes_a_token"] > 0


def test_delta_learns_to_recall(tmp_path):
    result = train(
        TaskRun("recall", QUICK_TASKS["recall"]._replace(steps=100), ARMS["delta"], 1.2e-2, 0), CPU, tmp_path
    )
    assert result["validation"][0]["accuracy"] < 0.5 < 0.95 < result["test"][0]["accuracy"]


def test_an_interrupted_run_resumes_to_the_same_result(tmp_path, monkeypatch):
    run, steps = TaskRun("recall", BRIEF, ARMS["delta"], 0.01, 0), []
    whole, train_step = train(run, CPU, tmp_path), training.train_step

    def stopping_once(*arguments):
        steps.append(None)
        if len(steps) == 3:
            raise KeyboardInterrupt
        train_step(*arguments)

    monkeypatch.setattr(training, "train_step", stopping_once)
    monkeypatch.setattr(training, "SAVE_EVERY", 0)
    with pytest.raises(KeyboardInterrupt):
        train(run, CPU, tmp_path)
    resumed = train(run, CPU, tmp_path)
    assert len(steps) == 5
    assert (resumed["validation"], resumed["test"]) == (whole["validation"], whole["test"])
    assert not list(tmp_path.iterdir())


def test_an_arm_s_row_is_the_median_at_the_rate_that_validation_chose():
    def run(rate, seed, validated, tested, longer):
        checks = [{"sequences": 10, "accuracy": tested, "bits": 1}, {"sequences": 20, "accuracy": validated, "bits": 1}]
        tests = [{"size": 8, "accuracy": tested}, {"size": 64, "accuracy": longer}]
        label = {"task": "length", "arm": "hrr", "rate": rate, "seed": seed, "trained_size": 8}
        return dict.fromkeys(COSTS + TIMES, 0) | label | {"validation": checks, "test": tests}

    runs = [
        run(0.1, 0, 0.5, 1.0, 1.0),
        run(0.2, 0, 0.95, 0.8, 0.4),
        run(0.2, 1, 1, 0.95, 0.95),
        run(0.2, 2, 0.1, 0.2, 0),
    ]
    [row] = summarise(runs)["length"]
    assert (row["rate"], row["seeds"], row["solve_rate"], row["sequences_to_solve"]) == (0.2, 3, 0.33, 20)
    assert (row["accuracy"], row["kept"]["value"]) == ({"value": 0.8, "low": 0.2, "high": 0.95}, 0.5)


def test_the_manual_s_example_runs(tmp_path, monkeypatch, capsys):
    page = (Path(__file__).parents[2] / "docs/research.md").read_text(encoding="utf-8")
    section = page.partition("# Comparing memories\n")[2]
    monkeypatch.chdir(tmp_path)
    monkeypatch.setitem(QUICK_TASKS, "recall", BRIEF._replace(steps=1, rates=(0.01,)))
    exec(re.search(r"```python\n(.*?)```", section, re.DOTALL)[1].replace("seeds=3", "seeds=1"), {})
    assert "'arm': 'delta-wide'" in capsys.readouterr().out


def test_an_arm_can_bring_its_optimizer(tmp_path):
    path, frozen = tmp_path / "out.json", Arm("frozen", {}, lambda model, rate: torch.optim.SGD(model.parameters(), 0))
    compare_memories({"recall": BRIEF._replace(rates=(0.01,))}, [frozen], seeds=1, path=path)
    assert len({check["bits"] for check in json.loads(path.read_text())["runs"][0]["validation"]}) == 1
    with pytest.raises(ValueError, match="another arm named frozen"):
        compare_memories({"recall": BRIEF}, [Arm("frozen", {})], seeds=1, path=path)


def test_the_command_writes_a_file_and_a_plot_and_adds_to_them(tmp_path, monkeypatch):
    monkeypatch.setitem(SETTINGS, "quick", {task: plan._replace(test_rows=2) for task, plan in QUICK_TASKS.items()})
    path = tmp_path / "new" / "tasks.json"
    options = ["--steps", 2, "--seeds", 2, "--workers", 1, "--device", "cpu", "--json", path]
    bench("--tasks", "recall,length,characters", "--arms", "transformer", *options)
    first = json.loads(path.read_text())["runs"]
    output = bench("--tasks", "recall,invariants", "--arms", "transformer,verace", *options).stdout
    stored = json.loads(path.read_text())
    assert stored["runs"][:9] == first
    assert [(run["arm"], run["seed"]) for run in stored["runs"][9:]] == [("verace", 0), ("verace", 0), ("verace", 1)]
    assert all(name in output for name in ("characters", "verace", "at_512", "norm_drift"))
    assert sorted(file.name for file in path.parent.iterdir()) == ["tasks.json", "tasks.png"]
    with pytest.raises(ValueError, match="another --setting, --steps or --text"):
        bench("--tasks", "recall", "--arms", "window", "--json", path)
    assert json.loads(path.read_text()) == stored


def test_steps_are_timed_against_the_transformer(monkeypatch):
    monkeypatch.setattr(speed, "LANGUAGE", QUARTER)
    monkeypatch.setattr(speed, "ROWS", {70: 1})
    transformer, delta = speed.time_steps([ARMS["delta"]], CPU)
    assert (transformer["against_transformer"], delta["arm"], delta["tokens"]) == (1, "delta", 70)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--arms", "lstm"], "the choices are"),
        (["--tasks", "sorting"], "the choices are"),
        (["--rates", "0.1,nan"], "between 0 and 1"),
        (["--rates", "fast"], "between 0 and 1"),
        (["--text", "short.txt"], "needs 1280 characters"),
        (["--json", "short.txt"], "not written by"),
        (["--json", "plot.png"], "end it in .json"),
    ],
)
def test_bad_input_is_refused_before_any_training(arguments, message, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "short.txt").write_text("Too short.")
    with pytest.raises((ValueError, FileExistsError), match=message):
        bench(*arguments)
    assert [file.read_text() for file in tmp_path.iterdir()] == ["Too short."]
