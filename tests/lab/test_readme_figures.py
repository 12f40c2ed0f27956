"""The README's figures are those of the files in results/."""

import json
import re
from pathlib import Path

ROOT = Path(__file__).parents[2]
README = (ROOT / "README.md").read_text(encoding="utf-8")
TASKS = {"SQuAD": "squad_v1.1_dev_subset", "FairytaleQA": "fairytaleqa_test"}
LENGTHS = {"32K": 32768, "128K": 131072, "1M": 1040000}
ARMS = ("norn", "paragraph", "bm25", "no-recall", "no-document")  # the table's columns


def results(name):
    return json.loads((ROOT / "results" / f"{name}.json").read_bytes())


def test_the_table_of_questions():
    measured = {
        (row["task"], row["length"], row["arm"]): round(100 * row["accuracy"]["value"])
        for row in results("questions")["summary"]["answers"]
    }
    rows = re.findall(rf"(?m)^\| ({'|'.join(TASKS)}) \| (\w+) \|(.*)", README)
    assert len(rows) == len(TASKS) * len(LENGTHS)
    for task, length, cells in rows:
        expected = [measured[TASKS[task], LENGTHS[length], arm] for arm in ARMS]
        assert list(map(int, re.findall(r"(\d+)%", cells))) == expected


def test_the_size_and_the_speeds():
    bench, text = results("bench-recall"), " ".join(README.split())
    assert f"{bench['memory']['state_bytes'] / 1e6:.1f} MB" in text
    assert f"{round(bench['reading']['skimmed_tokens_per_second'], -2):,.0f} tokens a second" in text
    assert f"{bench['first_token']['norn']['seconds']:.1f} seconds" in text
