"""Pictures with what is known of them: from class folders, image-text records and generated scenes."""

import tomllib
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from PIL import Image

from ...processing_norn import open_picture
from ..common.data import Record, read_records
from .boxes import Box
from .scenes import Scene

WORDINGS = tomllib.loads(Path(__file__).with_name("wordings.toml").read_text(encoding="utf-8"))
SUFFIXES = (".jpg", ".jpeg", ".png", ".webp", ".gif", ".bmp", ".tif", ".tiff", ".avif")
BOX_STEP = 100  # a small frozen model copies one digit of a coordinate well


class Topic(NamedTuple):
    questions: list[str]  # wordings of one question
    answer: str


class Example(NamedTuple):
    picture: Callable[[], Image.Image]
    topics: list[Topic]
    caption: str | None = None  # what stage one has the picture's tokens spell
    concept: str | None = None  # its class, which the caption names


def read_examples(source: str) -> list[Example]:
    path = Path(source)
    if (path / "metadata.jsonl").is_file():
        path = path / "metadata.jsonl"
    elif path.is_dir():
        return read_class_folders(path)
    return [_from_record(record, path.parent) for record in read_records(str(path) if path.exists() else source)]


def read_class_folders(folder: Path) -> list[Example]:
    """Each subfolder's name says what its pictures show."""
    if not folder.is_dir():
        raise FileNotFoundError(f"there is no folder {folder}")
    examples = []
    for subfolder in filter(Path.is_dir, _visible(folder, "*")):
        concept = " ".join(subfolder.name.replace("_", " ").split())
        topics = [_topic("naming", name=_with_article(concept))]
        files = [file for file in _visible(subfolder, "**/*") if file.suffix.lower() in SUFFIXES]
        examples += [Example(partial(open_picture, file), topics, topics[0].answer, concept) for file in files]
    if not examples:
        raise ValueError(f"{folder} has no class folders with pictures in them, such as {folder / 'dog' / '1.jpg'}")
    return examples


def from_scene(scene: Scene) -> Example:
    box = Box(*((edge + BOX_STEP // 2 - 1) // BOX_STEP * BOX_STEP or BOX_STEP for edge in scene.box))
    facts = {**scene._asdict(), "box": box, "name": _with_article(f"{scene.colour} {scene.shape}")}
    naming, looks, side, where = (_topic(kind, **facts) for kind in ("naming", "looks", "side", "box"))
    topics = [Topic(naming.questions + looks.questions, looks.answer), side, where]
    return Example(scene.draw, topics, caption=f"{looks.answer} {where.answer} {looks.answer}")


def _from_record(record: Record, folder: Path) -> Example:
    fields = {name: value for name, value in record.fields.items() if value not in (None, "")}
    source: bytes | Image.Image | Path
    match fields.get("image", fields.get("file_name")):
        case {"bytes": bytes(source)} | (Image.Image() as source):
            pass
        case {"path": str(name)} | str(name):
            source = folder / name
        case _:
            raise ValueError(f'{record.where} has no picture in "image"; its fields are {list(fields)}')
    picture = partial(open_picture, source, f"{record.where}: the picture")
    if "question" in fields:
        return Example(picture, [Topic([record.text("question")], record.text("answer"))])
    caption = record.text("caption" if "caption" in fields else "text").strip()
    return Example(picture, [Topic(WORDINGS["naming"]["questions"], caption)], caption=caption)


def _topic(kind: str, **facts: Any) -> Topic:
    questions, answer = WORDINGS[kind]["questions"], WORDINGS[kind]["answer"]
    return Topic([question.format(**facts) for question in questions], answer.format(**facts))


def _with_article(name: str) -> str:
    return f"{'an' if name[:1].lower() in 'aeiou' else 'a'} {name}"


def _visible(folder: Path, pattern: str) -> Iterator[Path]:
    for path in sorted(folder.glob(pattern)):
        if not any(part.startswith(".") for part in path.relative_to(folder).parts):
            yield path
