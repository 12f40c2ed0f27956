"""`accelerate launch` with two CPU processes, against one process."""

import json
import os
import re
import subprocess
import sys
from importlib.resources import files
from pathlib import Path

import pytest
import tiny
import torch
from training import command, norn, weights, write_inputs

from norn.scripts.common.loading import load_norn

LAUNCHERS = {"ddp": ["--multi_gpu"], "fsdp": ["--config_file", files("norn.scripts.train") / "fsdp.yaml"]}
JOBS = {
    "pretrain": ["pretrain"],
    "distill": ["distill"],
    "lora": ["finetune"],
    "full": ["finetune", "--method", "full", "--lr", "1e-3"],
    "bf16": ["distill", "--dtype", "bfloat16"],  # as on a GPU
}


def lines(inputs, folder):
    return [list(map(str, command(kind, inputs, folder / name, *more))) for name, (kind, *more) in JOBS.items()]


def losses(output):
    return [float(loss) for loss in re.findall(r"'loss': '?([\d.e-]+)", output)]


@pytest.fixture(scope="module")
def alone(tmp_path_factory):
    """The inputs' folder, which also gets what one process trains, and that process's losses."""
    folder = tmp_path_factory.mktemp("alone")
    write_inputs(folder, tiny.save(tiny.donor(tie_word_embeddings=True), folder / "donor"))
    return folder, losses("".join(norn(*line).output for line in lines(folder, folder)))


@pytest.mark.parametrize("launcher", LAUNCHERS)
def test_two_processes_resume_after_one_is_killed_and_train_what_one_does(launcher, alone, tmp_path):
    inputs, expected = alone

    def launch(**variables):
        line = [sys.executable, "-m", "accelerate.commands.launch", *LAUNCHERS[launcher], "--num_processes", "2"]
        line += ["--main_process_ip", "127.0.0.1", Path(__file__).with_name("train_process.py")]
        line.append(json.dumps(lines(inputs, tmp_path)))
        environment = os.environ | {"GLOO_SOCKET_IFNAME": "lo", **variables}
        return subprocess.run(line, env=environment, capture_output=True, text=True, timeout=400)

    killed = launch(DIE_AT_STEP="3")
    assert killed.returncode and "SIGKILL" in killed.stderr, killed.stderr
    assert not (tmp_path / "pretrain").exists()
    resumed = launch()
    assert not resumed.returncode, resumed.stderr
    assert "Resuming from checkpoint-2" in resumed.stdout
    assert len(expected) == 3 * len(JOBS)
    assert losses(killed.stdout + resumed.stdout) == pytest.approx(expected, rel=2e-3)
    ids = tiny.ids(40)
    for name in JOBS:
        tolerance = 1e-3 if name == "bf16" else 1e-4
        torch.testing.assert_close(weights(tmp_path / name), weights(inputs / name), rtol=0, atol=tolerance)
        ours, theirs = (load_norn(str(folder / name), "cpu", "float32")(ids).logits for folder in (tmp_path, inputs))
        assert tiny.relative_error(ours, theirs) < 10 * tolerance
