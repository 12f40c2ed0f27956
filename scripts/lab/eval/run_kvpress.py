"""Answers questions from a cache that kvpress has compressed. Stands alone, since it runs in kvpress's environment.

Reads a job as JSON on standard input, and prints one line for each case: its replies, as JSON.
"""

import json
import sys
from contextlib import redirect_stdout
from typing import Any

import kvpress
import torch
from transformers import pipeline

# None of these sees the question, as Norn does not while it reads. AdaKV lets heads share a layer's budget.
PRESSES = {
    "kvzip": lambda ratio: kvpress.KVzipPress(ratio, kvzip_plus_normalization=True),
    "expected-attention": lambda ratio: kvpress.AdaKVPress(kvpress.ExpectedAttentionPress(ratio, epsilon=1e-2)),
    "compactor": lambda ratio: kvpress.AdaKVPress(kvpress.CompactorPress(ratio)),
    "keydiff": kvpress.KeyDiffPress,
}


def answer(reader: Any, job: dict[str, Any], case: dict[str, Any]) -> list[str]:
    ratio = max(0.0, 1 - (job["tokens_kept"] + 0.5) / len(case["ids"]))  # kvpress rounds the count down
    inputs = {
        "context_ids": torch.tensor([case["ids"]]),
        "questions_ids": [torch.tensor([prompt]) for prompt in case["prompts"]],
    }
    return reader.forward(inputs, press=PRESSES[job["press"]](ratio), max_new_tokens=job["answer_tokens"])


def main() -> None:
    job, results = json.load(sys.stdin), sys.stdout
    with redirect_stdout(sys.stderr):
        torch.manual_seed(0)
        reader = pipeline("kv-press-text-generation", job["model"], device=job["device"], dtype=job["dtype"])
        for case in job["cases"]:
            print(json.dumps(answer(reader, job, case)), file=results, flush=True)


if __name__ == "__main__":
    main()
