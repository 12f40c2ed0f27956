"""Pictures with a question each: freshly drawn signs, receipts and bar charts, and photographs of known classes."""

import random
from itertools import cycle, islice
from pathlib import Path
from typing import Any, NamedTuple

from PIL import Image, ImageDraw, ImageFont

from .....processing_norn import open_picture
from ..scoring import mentions

PLACES = "harbour mill castle market orchard station bridge forest garden tower valley island meadow quarry abbey"
GOODS = "apples bread butter cheese coffee eggs honey lemons milk olives pasta rice salmon sugar tea"
COLOURS = ("darkgreen", "darkred", "navy", "saddlebrown", "purple", "teal")
OTHER_NAMES = {
    "airplane": ["plane", "aircraft", "jet", "aeroplane"],
    "boat": ["ship", "ferry"],
    "cellphone": ["phone"],
    "cup": ["mug"],
    "dog": ["dalmatian", "puppy"],
    "motorcycle": ["motorbike", "bike"],
}


class Item(NamedTuple):
    kind: str  # the noun by which a question may point to it
    picture: Any
    question: str  # with a place for that
    answers: list[str]
    rivals: list[str] = []

    def is_answered_by(self, reply: str) -> bool:
        found = any(mentions(reply, form) for answer in self.answers for form in (answer, f"{answer}s"))
        return found and not any(mentions(reply, rival) for rival in self.rivals)


def _canvas(size: tuple[int, int], colour: str) -> tuple[Any, Any]:
    picture = Image.new("RGB", size, colour)
    return picture, ImageDraw.Draw(picture)


def sign(rng: random.Random) -> Item:
    words = f"{rng.choice(PLACES.split())} {rng.randint(11, 99)}".upper()
    picture, pen = _canvas((900, 400), rng.choice(COLOURS))
    pen.rounded_rectangle((20, 20, 880, 380), 30, outline="white", width=10)
    pen.text((450, 200), words, "white", ImageFont.load_default(110), anchor="mm")
    return Item("sign", picture, "What does {} say?", [words])


def receipt(rng: random.Random) -> Item:
    prices = {name: rng.randint(120, 1900) for name in rng.sample(GOODS.split(), 4)}
    picture, pen = _canvas((400, 820), "white")
    font = ImageFont.load_default(34)
    pen.text((200, 70), f"{rng.choice(PLACES.split())} store".upper(), "black", font, anchor="mm")
    for line, (name, cents) in enumerate([*prices.items(), ("TOTAL", total := sum(prices.values()))]):
        top = 170 + 90 * line + 60 * (name == "TOTAL")
        pen.text((30, top), name, "black", font)
        pen.text((370, top), f"{cents / 100:.2f}", "black", font, anchor="ra")
    pen.line((30, 550, 370, 550), "black", 3)
    return Item("receipt", picture, "What is the total on {}?", [f"{total / 100:.2f}"])


def chart(rng: random.Random) -> Item:
    bars = dict(zip(rng.sample(GOODS.split(), 4), rng.sample(range(20, 100, 10), 4), strict=True))
    picture, pen = _canvas((900, 440), "white")
    font, colour = ImageFont.load_default(30), rng.choice(COLOURS)
    for place, (name, value) in enumerate(bars.items()):
        middle, top = 150 + 200 * place, 370 - 3.5 * value
        pen.rectangle((middle - 60, top, middle + 60, 370), colour)
        pen.text((middle, top - 6), str(value), "black", font, anchor="md")
        pen.text((middle, 380), name, "black", font, anchor="ma")
    pen.line((40, 370, 860, 370), "black", 2)
    *others, tallest = sorted(bars, key=bars.__getitem__)
    return Item("chart", picture, "Which item has the highest value in {}?", [tallest], others)


def draw_items(count: int, photos: Path, seed: int) -> list[Item]:
    """The four kinds in turn."""
    rng = random.Random(seed)
    if not (classes := [folder for folder in sorted(photos.iterdir()) if folder.is_dir()]):
        raise ValueError(f"{photos} has no class folders in it")
    folders = cycle(rng.sample(classes, len(classes)))

    def photo(rng: random.Random) -> Item:
        folder = next(folders)
        names = [folder.name, *OTHER_NAMES.get(folder.name, [])]
        return Item("photo", open_picture(rng.choice(sorted(folder.iterdir()))), "What is in {}?", names)

    return [draw(rng) for draw in islice(cycle((sign, receipt, chart, photo)), count)]
