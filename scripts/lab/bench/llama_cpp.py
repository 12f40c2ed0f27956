"""Times llama.cpp on the donor's GGUF file, through its own llama-bench."""

import json
import shutil
import subprocess
import time
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import torch

from ..tables import Row
from ..timing import summary
from .model import SHORT_PROMPT, TimingPlan
from .pairs import ModelPair

READ_ONCE_PAST = 4096  # longer prompts cost too much to read for each measure and each setting


def find_program() -> str:
    if not (program := shutil.which("llama-bench")):
        raise FileNotFoundError("--gguf needs llama-bench on the PATH; conda-forge's llama.cpp package has it")
    return program


def _bench(gguf: Path, rounds: int, flash: Sequence[int], prompt: int, depth: int, tokens: int) -> list[dict[str, Any]]:
    options = {
        "--model": gguf.resolve(),
        "--threads": torch.get_num_threads(),
        "--n-gpu-layers": 0,
        "--repetitions": rounds,
        "--flash-attn": ",".join(map(str, flash)),
        "--n-prompt": prompt,
        "--n-depth": depth,
        "--n-gen": tokens,
        "--output": "json",
    }
    command = [find_program(), *(str(word) for option in options.items() for word in option)]
    run = subprocess.run(command, capture_output=True, text=True)
    if run.returncode:
        raise OSError(f"llama-bench failed on {gguf}: {run.stderr.strip()[-200:]}")
    return json.loads(run.stdout)


def _row(measure: str, length: int, test: dict[str, Any], seconds: list[float]) -> Row:
    settings = {key: test[key] for key in ("build_commit", "model_type", "type_k", "flash_attn", "n_threads")}
    return {"measure": measure, "contender": "llama.cpp", "length": length, **summary(seconds), "settings": settings}


def _fastest(measure: str, length: int, tests: list[dict[str, Any]]) -> Row:
    test = min(tests, key=lambda test: test["avg_ns"])
    return _row(measure, length, test, [ns / 1e9 / max(1, test["n_gen"]) for ns in test["samples_ns"]])


def run(gguf: Path, pair: ModelPair, plan: TimingPlan) -> Iterator[Row]:
    """Flash attention is tried off and on. Long prompts keep the setting that read the last one faster."""
    theirs, ours = _bench(gguf, 1, [0], 1, 0, 0)[0]["model_n_params"], pair.donor.num_parameters()
    if theirs != ours:
        raise ValueError(f"{gguf} has {theirs:,} parameters and the donor {ours:,}, so it is another model")
    flash = [1]
    for length in sorted({SHORT_PROMPT, *(length for length in plan.lengths if length <= plan.read_up_to)}):
        if length <= READ_ONCE_PAST:
            rounds = plan.rounds if length <= 512 else 1
            prefill = _fastest("prefill", length, _bench(gguf, rounds, [0, 1], length, 0, 0))
            flash = [int(prefill["settings"]["flash_attn"])]
            yield prefill
            yield _fastest("decode", length, _bench(gguf, plan.rounds, [0, 1], 0, length, plan.tokens))
            continue
        start = time.perf_counter()
        [test] = _bench(gguf, plan.rounds, flash, 0, length, plan.tokens)
        reading = time.perf_counter() - start - sum(test["samples_ns"]) / 1e9
        how = "the untimed part of the decoding run, which includes loading the model and copying the cache"
        yield _row("prefill", length, test, [reading]) | {"cache": how}
        yield _fastest("decode", length, [test])
