"""Generated scenes: one coloured shape on a plain ground, whose every property is known."""

import math
import random
from typing import NamedTuple

from PIL import Image, ImageDraw

from .boxes import SCALE, Box

COLOURS = {
    "red": (220, 30, 30),
    "green": (30, 160, 50),
    "blue": (30, 70, 220),
    "yellow": (240, 215, 20),
    "purple": (135, 40, 170),
    "orange": (250, 135, 15),
}
SHAPES = ("circle", "square", "triangle", "star")
SIDES = ("left", "right")
SIZES = (250, 500)  # in thousandths of the picture, as are the next two
MARGIN = 50
OFF_CENTRE = 80  # the least distance of a shape's centre from the middle, so that it has a side
PIXELS = 448
TINT = 20  # how far each channel of a colour strays


class Scene(NamedTuple):
    colour: str
    shape: str
    side: str
    box: Box
    ink: tuple[int, ...]
    ground: tuple[int, ...]

    def draw(self) -> Image.Image:
        picture = Image.new("RGB", (PIXELS, PIXELS), self.ground)
        pen = ImageDraw.Draw(picture)
        left, top, right, bottom = self.box.in_pixels(PIXELS, PIXELS)
        if self.shape == "circle":
            pen.ellipse((left, top, right, bottom), self.ink)
        else:
            corners = _corners(self.shape)
            pen.polygon([(left + x * (right - left), top + y * (bottom - top)) for x, y in corners], self.ink)
        return picture


def draw_scenes(count: int, seed: str) -> list[Scene]:
    """More scenes of one seed begin with the same ones. Training and evaluation use seeds that cannot be equal."""
    rng = random.Random(seed)
    return [_scene(rng) for _ in range(count)]


def _scene(rng: random.Random) -> Scene:
    colour, shape, side = rng.choice(list(COLOURS)), rng.choice(SHAPES), rng.choice(SIDES)
    size = rng.randint(*SIZES)
    top = rng.randint(MARGIN, SCALE - MARGIN - size)
    gap = rng.randint(MARGIN, (SCALE - size) // 2 - OFF_CENTRE)
    left = gap if side == "left" else SCALE - gap - size
    ink = tuple(min(max(channel + rng.randint(-TINT, TINT), 0), 255) for channel in COLOURS[colour])
    grey = rng.randint(200, 255)
    ground = tuple(grey - rng.randint(0, TINT // 2) for _ in range(3))
    return Scene(colour, shape, side, Box(top, left, top + size, left + size), ink, ground)


def _corners(shape: str) -> list[tuple[float, float]]:
    """In a unit square, of which they touch every edge."""
    if shape == "square":
        return [(0, 0), (1, 0), (1, 1), (0, 1)]
    if shape == "triangle":
        return [(0.5, 0), (1, 1), (0, 1)]
    points = [(0.4 if step % 2 else 1, step * math.pi / 5) for step in range(10)]
    half_width, height = math.sin(2 * math.pi / 5), 1 + math.cos(math.pi / 5)
    return [(0.5 + r * math.sin(angle) / (2 * half_width), (1 - r * math.cos(angle)) / height) for r, angle in points]
