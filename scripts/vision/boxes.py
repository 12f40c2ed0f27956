"""Boxes as text: `[ymin, xmin, ymax, xmax]`, in thousandths of the picture's height and width."""

import re
from collections.abc import Iterable
from typing import NamedTuple

from PIL import Image, ImageDraw

from ...processing_norn import open_picture

SCALE = 1000
WRITTEN = re.compile(r"\[" + ",".join([r"\s*(\d{1,4})\s*"] * 4) + r"\]", re.ASCII)


class Box(NamedTuple):
    ymin: int
    xmin: int
    ymax: int
    xmax: int

    def __str__(self) -> str:
        return str(list(self))

    @property
    def area(self) -> int:
        return max(self.ymax - self.ymin, 0) * max(self.xmax - self.xmin, 0)

    def iou(self, other: Box) -> float:
        """Intersection over union."""
        shared = Box(*map(max, self[:2], other[:2], strict=True), *map(min, self[2:], other[2:], strict=False)).area
        return shared and shared / (self.area + other.area - shared)

    def in_pixels(self, width: int, height: int) -> tuple[float, float, float, float]:
        """Left, top, right and bottom, as Pillow takes them."""
        across, down = width / SCALE, height / SCALE
        return self.xmin * across, self.ymin * down, self.xmax * across, self.ymax * down


def parse_boxes(text: str) -> list[Box]:
    """The boxes in a reply, in order. Four numbers that enclose nothing, or that leave the picture, are no box."""
    boxes = (Box(*map(int, numbers)) for numbers in WRITTEN.findall(text))
    return [box for box in boxes if box.area and max(box) <= SCALE]


def draw_boxes(picture: object, boxes: Iterable[Box], colour: str = "magenta") -> Image.Image:
    """A copy of the picture as the model saw it, upright and in RGB, with the boxes outlined."""
    drawn = open_picture(picture).copy()
    pen = ImageDraw.Draw(drawn)
    for box in boxes:
        pen.rectangle(box.in_pixels(*drawn.size), outline=colour, width=max(max(drawn.size) // 150, 2))
    return drawn
