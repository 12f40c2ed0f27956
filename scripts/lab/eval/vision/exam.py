"""The cases of `norn eval vision`, how a reply is marked, and the tables."""

import operator
import tomllib
from collections.abc import Sequence
from itertools import groupby, zip_longest
from pathlib import Path
from statistics import fmean
from typing import Any, NamedTuple

from ....vision.boxes import Box, parse_boxes
from ....vision.examples import Example, from_scene, read_class_folders
from ....vision.scenes import COLOURS, SHAPES, SIDES, draw_scenes
from ...plots import panel_grid, save_figure
from ...tables import Row, Tables, accuracy, bootstrap, by_arm
from ..scoring import words

ASKED = tomllib.loads(Path(__file__).with_name("exam.toml").read_text(encoding="utf-8"))


class PictureQuestion(NamedTuple):
    measure: str
    text: str
    answer: str | Box
    options: Sequence[str] = ()

    def mark(self, reply: str) -> Row:
        """A reply chooses the first option that it names, or its first box."""
        choice = next(iter(parse_boxes(reply)), None) if self.measure == "box" else first_named(reply, self.options)
        return {"measure": self.measure, "question": self.text, "answer": self.answer, "reply": reply, "choice": choice}


class PictureCase(NamedTuple):
    name: str
    example: Example
    questions: list[PictureQuestion]


class Exam:
    def __init__(self, folder: Path | None, scenes: int, seed: int) -> None:
        self.folder, self.seed = folder, seed
        examples = read_class_folders(folder) if folder else []
        classes = [list(group) for _, group in groupby(examples, lambda example: example.concept)]
        self.concepts = [str(group[0].concept) for group in classes]
        self.photos: list[PictureCase] = []  # the classes take turns, so that the first few are a fair sample
        for turn, row in enumerate(zip_longest(*classes)):
            for kind, example in enumerate(row):
                if example is not None:
                    asked = {"named": ASKED["named"][0], "reworded": _in_turn(ASKED["reworded"], turn + kind)}
                    questions = [PictureQuestion(*pair, self.concepts[kind], self.concepts) for pair in asked.items()]
                    self.photos.append(PictureCase(f"photo {len(self.photos):05}", example, questions))
        self.scenes: list[PictureCase] = []
        for number, scene in enumerate(draw_scenes(scenes, f"evaluation {seed}")):
            options: dict[str, Any] = {"colour": list(COLOURS), "shape": SHAPES, "side": SIDES, "box": ()}
            questions = [PictureQuestion(m, _in_turn(ASKED[m], number), getattr(scene, m), options[m]) for m in options]
            self.scenes.append(PictureCase(f"scene {number:05}", from_scene(scene), questions))


def unrelated_question(number: int) -> PictureQuestion:
    text, answer = _in_turn(list(ASKED["unrelated"].items()), number)
    return PictureQuestion("unrelated", text, answer, [answer])


def first_named(reply: str, options: Sequence[str]) -> str | None:
    """Of two names that start at one word, the longer: a "car mirror" is not a "car"."""
    said = f" {' '.join(words(reply))} "
    found = [
        (at, -len(name), option)
        for option in options
        for name in (option, *ASKED["synonyms"].get(option, ()))
        for ending in ("", "s")
        if (at := said.find(f" {' '.join(words(name))}{ending} ")) >= 0
    ]
    return min(found)[2] if found else None


def summarise(rows: list[Row]) -> Tables:
    arms = by_arm(row for row in rows if "reply" in row)
    if "peer" in arms and "norn" in arms:
        asked = {(row["case"], row["measure"]) for row in arms["peer"]}
        arms["norn, on the peer's cases"] = [row for row in arms["norn"] if (row["case"], row["measure"]) in asked]
    answers = [
        {"arm": arm, "measure": measure, **_scores([row for row in own if row["measure"] == measure])}
        for arm, own in arms.items()
        for measure in dict.fromkeys(row["measure"] for row in own)
    ]
    tokens = []
    for arm, own in by_arm(row for row in rows if "norm" in row).items():
        top = accuracy(labelled) if (labelled := [row for row in own if "correct" in row]) else {}
        norm = round(fmean(row["norm"] for row in own), 4)
        tokens.append({"arm": arm, "n": top.get("n"), "concept top-1": top.get("accuracy"), "norm / text's": norm})
    text = [{name: row[name] for name in ("tokens", "logits equal")} for row in rows if "logits equal" in row]
    return {"Answers": answers, "Visual tokens": tokens, "Text alone": text}


def plot(tables: Tables, path: Path) -> None:
    rows = tables["Answers"][::-1]
    figure, (axes,) = panel_grid(1, columns=1, width=8, height=1 + 0.25 * len(rows))
    labels = [f"{row['arm']}: {row['measure']} ({row['n']})" for row in rows]
    axes.barh(labels, [row["score"]["value"] for row in rows])
    axes.plot([row["shuffled"] or float("nan") for row in rows], labels, "k|", label="pictures shuffled")
    axes.set(xlim=(0, 1), xlabel="share right, or mean IoU of boxes")
    figure.legend(loc="outside upper right")
    save_figure(figure, path)


def _scores(rows: list[Row]) -> Row:
    """A greedy reply depends only on its picture and question, so all shuffles of the pictures are scored at once."""
    boxes = rows[0]["measure"] == "box"
    score = _overlap if boxes else operator.eq
    marked = [{"case": index, "correct": score(row["choice"], row["answer"])} for index, row in enumerate(rows)]
    shuffled = round(fmean(score(one["choice"], other["answer"]) for one in rows for other in rows), 4)
    estimate = bootstrap(lambda mean: mean, "correct", marked) if boxes else accuracy(marked)["accuracy"]
    return {"n": len(rows), "score": estimate, "shuffled": None if "unrelated" in rows[0]["measure"] else shuffled}


def _overlap(choice: Any, answer: Any) -> float:
    return Box(*choice).iou(Box(*answer)) if choice else 0


def _in_turn(choices: list[Any], turn: int) -> Any:
    return choices[turn % len(choices)]
