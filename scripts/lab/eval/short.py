"""`norn eval short`: LAMBADA, PIQA and ARC-Easy, with lm-eval's own prompts and scoring."""

import logging
import random
from dataclasses import dataclass
from importlib.resources import files
from operator import sub
from pathlib import Path

import yaml
from datasets import Dataset
from lm_eval.api.task import ConfigurableTask
from lm_eval.evaluator import evaluate
from lm_eval.models.huggingface import HFLM

from ...common import data
from ...common.jobs import digest
from ..results import note
from ..tables import Row, Tables, accuracy, bootstrap, by_arm, grouped
from .arms import Arms
from .plots import plot_short
from .results import ArmResults, open_model_results

DEFINITIONS = {"lambada": "lambada/lambada_openai.yaml", "piqa": "piqa/piqa.yaml", "arc-easy": "arc/arc_easy.yaml"}
FIELDS = {
    "lambada": ("text",),
    "piqa": ("goal", "sol1", "sol2", "label"),
    "arc-easy": ("question", "choices", "answerKey"),
}
METRICS = ("acc", "acc_norm")
ITEMS_A_SAVE = 200


def read_items(task: str, source: str, limit: int | None, seed: int) -> dict[str, Row]:
    """A seeded sample by case name. A larger `limit` takes the same items and more."""
    items: list[tuple[str, Row]] = []
    for record in data.read_records(source, "test"):
        if missing := [name for name in FIELDS[task] if record.fields.get(name) is None]:
            raise ValueError(f'{record.where} has no field "{missing[0]}", which {task} needs')
        item = {name: record.fields[name] for name in FIELDS[task]}
        if "label" in item:
            item["label"] = int(item["label"])  # a CSV file gives text
        items.append((f"{task} {len(items)} {digest(item)}", item))
    random.Random(seed).shuffle(items)
    return dict(items[:limit])


def score(harness: HFLM, task: str, items: dict[str, Row]) -> dict[str, list[Row]]:
    config = yaml.safe_load(files("lm_eval.tasks").joinpath(DEFINITIONS[task]).read_text(encoding="utf-8"))
    splits = {"test": Dataset.from_list(list(items.values()))}
    config |= {"training_split": None, "validation_split": None, "test_split": "test"}
    loaded = ConfigurableTask(config={**config, "custom_dataset": lambda **_: splits})
    scored = evaluate(harness, {"tasks": {config["task"]: loaded}, "groups": {}}, bootstrap_iters=0)
    samples = sorted(scored["samples"][config["task"]], key=lambda sample: sample["doc_id"])
    return {
        case: [{"case": case, "task": task, **{name: bool(sample[name]) for name in METRICS if name in sample}}]
        for case, sample in zip(items, samples, strict=True)
    }


def measure(arms: Arms, arm: str, task: str, items: dict[str, Row], results: ArmResults, batch_size: int) -> None:
    lacking = [case for case in items if results.lacking([arm], case)]
    for start in range(0, len(lacking), ITEMS_A_SAVE):
        model = arms.model(arm)
        model.config.use_cache = False
        harness = HFLM(model, backend="causal", tokenizer=arms.tokenizer, batch_size=batch_size)
        cases = lacking[start : start + ITEMS_A_SAVE]
        results.add(arm, score(harness, task, {case: items[case] for case in cases}))
        note(f"{arm}, {task}: {start + len(cases)} of {len(lacking)} items read")


def summarise(rows: list[Row]) -> Tables:
    scores = [{**row, "metric": name, "correct": row[name]} for row in rows for name in METRICS if name in row]
    table = []
    for labels, group in grouped(scores, "task", "metric"):
        arms = by_arm(group)
        for arm, own in arms.items():
            change = None if arm == "donor" else bootstrap(sub, "correct", own, arms.get("donor", []))
            table.append({**labels, "arm": arm, **accuracy(own), "minus_donor": change})
    return {"by task": table}


@dataclass(kw_only=True)
class ShortOptions:
    sources: dict[str, str]
    limit: int | None
    seed: int
    batch_size: int


def run(arms: Arms, options: ShortOptions, path: Path | None) -> None:
    logging.getLogger("lm_eval").setLevel(logging.ERROR)  # it warns of every model and data set passed as an object
    items = {task: read_items(task, source, options.limit, options.seed) for task, source in options.sources.items()}
    with open_model_results(path, {"measure": "short", "seed": options.seed}, arms, summarise, plot_short) as results:
        for arm in arms.by_model():
            for task in items:
                measure(arms, arm, task, items[task], results, options.batch_size)
