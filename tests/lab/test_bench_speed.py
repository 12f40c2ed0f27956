"""The speed benchmarks at toy sizes: what they compare, check and write. Nothing here depends on a timing."""

import json

import pytest
import tiny
import torch
from typer.testing import CliRunner

from norn import NornConfig
from norn.scripts.lab import bench, timing
from norn.scripts.lab.bench import kernel, model, scan_peers
from norn.scripts.lab.bench.generating import TimedSequence
from norn.scripts.lab.bench.pairs import random_pair

CPU = torch.device("cpu")
QUICK = ["--rounds", "1", "--no-compile", "--device", "cpu", "--dtype", "float32"]
FORM = scan_peers.Form(heads=2, width=8, copies=3, unit_keys=True, packed=True)


def norn_bench(*arguments):
    return CliRunner().invoke(bench.app, [*map(str, arguments), *QUICK], catch_exceptions=False).output


@pytest.fixture(scope="module")
def pair():
    config = NornConfig(**tiny.BACKBONE, **tiny.CACHE, **tiny.MEMORY, qk_norm=True)
    return random_pair(config, "cpu", "float32", four_bit=False)


@pytest.fixture(scope="module")
def folders(pair, tmp_path_factory):
    norn, donor = (tiny.save(built, tmp_path_factory.mktemp("bench")) for built in pair)
    return norn, "--donor", donor


def test_rivals_alternate_and_report_their_median():
    order, times = [], iter([5.0, 1.0, 2.0, 7.0, 100.0, 3.0])
    timers = {name: lambda name=name: (order.append(name), next(times))[1] for name in "ab"}
    result = timing.take_turns(timers, 3, patience=float("inf"))
    assert order == list("abbaab")
    assert (result["a"]["seconds"], result["b"]["seconds"]) == (7.0, 2.0)


def test_bench_kernel_checks_and_times_both_forms(tmp_path, monkeypatch):
    monkeypatch.setattr(kernel, "SHORTEST_FOR_BANDWIDTH", 16)
    norn_bench("kernel", "--lengths", "8,16", "--heads", 2, "--width", 8, "--copies", 3, "--json", tmp_path / "k.json")
    rows = json.loads((tmp_path / "k.json").read_text())["rows"]
    measures = {"forward", "forward and backward", "step", "kept for backward"}
    expected = {(form, measure) for form in ("converted", "published") for measure in measures}
    assert {(row["form"], row["measure"]) for row in rows} == expected | {("published", "bandwidth")}
    for row in rows:
        if row["measure"].startswith("forward"):
            assert set(row["times"]) == {"norn", "accelerated-scan (reference)", "plain loop"}
            assert max(row["relative_errors"].values()) < 1e-4
    assert (tmp_path / "k.png").read_bytes().startswith(b"\x89PNG")


def test_a_peer_with_a_wrong_gradient_or_an_error_is_not_timed():
    def wrong_gradient(form, q, *rest):
        return scan_peers.norn(form, 2 * q - q.detach(), *rest)

    def failing(*_):
        raise torch.OutOfMemoryError("no room")

    inputs, peers = kernel.random_inputs(FORM, 1, 8, CPU, torch.float32), {"wrong": wrong_gradient, "big": failing}
    assert set(kernel.compare(FORM, inputs, peers, backward=False, rounds=1)["times"]) == {"norn", "wrong"}
    row = kernel.compare(FORM, inputs, peers, backward=True, rounds=1)
    assert (list(row["times"]), row["disagreeing"]) == (["norn"], ["wrong"])
    assert row["left_out"] == {"big": "OutOfMemoryError: no room"}


def test_bench_model_adds_sections_to_one_file(folders, tmp_path):
    path, sizes = tmp_path / "m.json", ["--lengths", "32,64,5000", "--read-up-to", 64, "--tokens", 1]
    norn_bench("model", *folders, "--sections", "short,batch", *sizes, "--json", path)
    output = norn_bench("model", *folders, "--sections", "long,batch,nf4", *sizes, "--json", path)
    results = json.loads(path.read_text())
    assert set(results["commands"]) == {"short", "long", "batch", "nf4"}

    curves = model.seconds_by_length(results["rows"], "decode")
    lengths = {"norn": [32, 64, 128, 5000], "donor": [32, 64, 128], "norn in NF4": [128], "donor in NF4": [128]}
    lengths |= {"norn fast": lengths["norn"], "norn fast in NF4": [128], "donor with Norn's matmuls": [128]}
    assert {name: list(curve) for name, curve in curves.items()} == lengths
    assert [row["length"] for row in results["rows"] if "not read" in row.get("cache", "")] == [5000, 5000]
    assert "decode, norn against donor" in output

    ours, theirs = (row for row in results["rows"] if row["measure"] == "largest batch")
    assert theirs["bytes"]["cache_a_row"] == 32768 * 2 * 2 * 2 * 16 * 4  # layers, keys and values, heads, width, fp32
    assert ours["rows"] > theirs["rows"]
    assert path.with_suffix(".png").exists()


def test_batches_and_training_steps_are_timed_for_both_models(folders, monkeypatch):
    monkeypatch.setattr(model, "TRAINED_LENGTHS", (20, 40))
    output = norn_bench("model", *folders, "--sections", "rows,training", "--tokens", 1)
    for measure in ("prefill in a batch", "decode in a batch", "training step"):
        assert f"{measure}, norn against donor" in output


def test_decoding_again_continues_the_same_greedy_sequence(pair):
    for built in pair:
        sequence = TimedSequence(built, 20)
        sequence.prefill()
        sequence.decode(1)
        sequence.decode(2)
        prompt, new = sequence.ids[:, :20], sequence.ids.shape[1] - 20
        expected = built.generate(prompt, attention_mask=torch.ones_like(prompt), max_new_tokens=new)
        assert torch.equal(sequence.ids, expected)


def test_compiled_contenders_are_checked_against_eager_ones(pair, monkeypatch):
    compile = torch.compile
    monkeypatch.setattr(torch, "compile", lambda call, **_: compile(call, backend="eager"))  # traces, builds nothing
    rows = list(model.short(pair, model.TimingPlan([], 1, rounds=2, tokens=1, compile=True)))
    timed = {row["contender"] for row in rows if row["measure"] == "decode" and "seconds" in row}
    assert timed == {"norn", "donor", "norn fast", "donor compiled", "donor with Norn's matmuls"}
    assert [row["relative_error"] < 1e-4 for row in rows if row["measure"] == "agreement"] == [True, True]


@pytest.mark.parametrize(
    ("speedups", "length"), [({1: 0.5, 2: 1.2, 4: 0.9, 8: 1.1, 16: 3}, 8), ({1: 2, 2: 3}, 1), ({1: 2, 2: 0.9}, None)]
)
def test_norn_overtakes_where_it_stays_ahead(speedups, length):
    assert model.overtakes_at(speedups) == length


def test_another_model_is_not_taken_for_the_donor(folders, tiny_donor_folder):
    with pytest.raises(ValueError, match="would compare different models"):
        norn_bench("model", folders[0], "--donor", tiny_donor_folder, "--sections", "short")


def test_a_file_of_other_results_is_left_alone(folders, tmp_path):
    (path := tmp_path / "notes.json").write_text("[1, 2]")
    with pytest.raises(FileExistsError, match="not written by norn bench model"):
        norn_bench("model", *folders, "--json", path)
    assert path.read_text() == "[1, 2]"


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["model"], "either MODEL or --preset"),
        (["model", "m", "--sections", "llama.cpp"], "the choices are"),
        (["model", "m", "--lengths", "99999"], "--read-up-to"),
        (["model", "--preset", "v21"], "unknown preset"),
        (["kernel", "--lengths", "4k"], "whole numbers"),
        (["kernel", "--width", "8", "--copies", "6"], "5 frequency bins"),
    ],
)
def test_bad_options_are_named(arguments, message):
    with pytest.raises(ValueError, match=message):
        norn_bench(*arguments)
