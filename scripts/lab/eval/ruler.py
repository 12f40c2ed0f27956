"""`norn eval ruler`: the RULER tasks that need no download, with lm-eval's own prompts, generation and scoring."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass
from importlib import import_module
from importlib.resources import files
from operator import truediv
from pathlib import Path
from typing import Any
from unittest.mock import patch

import numpy as np
from datasets import Dataset
from lm_eval.api.task import ConfigurableTask
from lm_eval.evaluator import evaluate
from lm_eval.models.huggingface import HFLM
from lm_eval.tasks._yaml_loader import load_yaml

from ..results import note
from ..tables import Row, Tables, bootstrap, by_arm, grouped
from .arms import Arms
from .plots import plot_ruler
from .results import open_model_results

DONOR_LENGTH = 4096
# Each task's module, the function that makes its data set, and the one under it that is asked for 500 samples.
MAKERS = {
    "niah_single_1": ("niah_utils", "niah_single_1", "generate_samples"),
    "niah_multikey_2": ("niah_utils", "niah_multikey_2", "generate_samples"),
    "niah_multikey_3": ("niah_utils", "niah_multikey_3", "generate_samples"),
    "vt": ("vt_utils", "get_vt_dataset", "sys_vartrack_w_noise_random"),
    "cwe": ("cwe_utils", "get_cw_dataset", "sys_word_pair_random"),
    "fwe": ("fwe_utils", "fwe_download", "sys_kwext"),
}


def make_samples(task: str, tokenizer: str, length: int, count: int) -> Dataset:
    with patch("nltk.download"):  # lm-eval would fetch a sentence splitter that these tasks do not use
        module = import_module(f"lm_eval.tasks.ruler.{MAKERS[task][0]}")
    sample = getattr(module, MAKERS[task][2])

    def fewer(*args: Any, num_samples: int = count, **kwargs: Any) -> Any:
        return sample(*args, num_samples=min(num_samples, count), **kwargs)

    with patch.object(module, MAKERS[task][2], fewer):
        return getattr(module, MAKERS[task][1])(pretrained=tokenizer, max_seq_lengths=[length])["test"]


def score(harness: HFLM, task: str, samples: Dataset, length: int, skim: bool) -> list[Row]:
    with patch("nltk.download"):
        config = load_yaml(Path(str(files("lm_eval.tasks") / "ruler" / f"{task}.yaml")))
    config["metric_list"] = [{**config["metric_list"][0], "metric": str(each)} for each in {length, DONOR_LENGTH}]
    config["generation_kwargs"] |= {"skim": True} if skim else {}
    loaded = ConfigurableTask(config={**config, "custom_dataset": lambda **_: {"test": samples}})
    tasks = {"tasks": {config["task"]: loaded}, "groups": {}}
    scored = evaluate(harness, tasks, bootstrap_iters=0, apply_chat_template=True, fewshot_as_multiturn=False)
    return [
        {
            "task": task,
            "length": length,
            "case": f"{task} {sample['doc_id']}",
            "answers": sample["doc"]["outputs"],
            "reply": sample["filtered_resps"][0],
            "score": sample[str(length)],
        }
        for sample in scored["samples"][config["task"]]
    ]


def summarise(rows: list[Row]) -> Tables:
    rows = rows + [{**row, "task": "needles"} for row in rows if row["task"].startswith("niah")]
    table = []
    for labels, group in grouped(rows, "task", "length"):
        donor = [row for row in rows if (row["arm"], row["task"]) == ("donor", labels["task"])]
        for arm, own in by_arm(group).items():
            ratio = None if arm == "donor" else bootstrap(truediv, "score", own, donor)
            entry = {"n": len(own), "score": bootstrap(np.asarray, "score", own), "over_donor_at_4K": ratio}
            table.append({**labels, "arm": arm, **entry})
    return {"by task": table}


@dataclass(kw_only=True)
class RulerOptions:
    tasks: Sequence[str]
    lengths: Sequence[int]
    count: int
    batch_size: int


def run(arms: Arms, options: RulerOptions, path: Path | None) -> None:
    logging.getLogger("lm_eval").setLevel(logging.ERROR)
    with open_model_results(path, {"measure": "ruler"}, arms, summarise, plot_ruler) as results:
        for arm in arms.by_model():
            model = arms.model(arm)
            harness = HFLM(model, backend="causal", tokenizer=arms.tokenizer, batch_size=options.batch_size)
            skims = arms.skim and bool(getattr(model.config, "archive_tokens", 0))
            for length in [DONOR_LENGTH] if arm == "donor" else options.lengths:
                for task in options.tasks:
                    if len(results.readings.get(arm, {}).get(key := f"{task} at {length}", ())) < options.count:
                        samples = make_samples(task, arms.source.model, length, options.count)
                        results.add(arm, {key: (rows := score(harness, task, samples, length, skims))})
                        note(f"{arm}, {key}: {sum(row['score'] for row in rows):g} of {len(rows)}")
