"""Describes a picture: the one given, or a freshly drawn scene, in which Norn's own projector also finds the shape."""

import random
from pathlib import Path
from typing import Annotated

import typer

from ...files_norn import staged_file
from ...processing_norn import open_picture
from ..common.arguments import Device, Dtype, FourBit, Model
from ..common.loading import load_for_replies, load_processor
from ..common.process import run_program
from ..engine.conversation import Conversation
from ..engine.events import Done, Settings
from .boxes import draw_boxes, parse_boxes
from .scenes import draw_scenes

QUESTIONS = {
    "described": "Describe this picture in one sentence.",
    "named": "What is in this picture?",
    "box": "Give the bounding box of the shape.",
}
DRAWN = Path("runs/demo-vision.png")


def demo(
    model: Model,
    picture: Annotated[Path | None, typer.Argument(show_default="a fresh scene")] = None,
    seed: Annotated[int | None, typer.Option(help="Draws the same scene each time.", show_default="fresh")] = None,
    device: Device = "auto",
    dtype: Dtype = "auto",
    four_bit: FourBit = False,
) -> None:
    """Describe a picture."""
    (scene,) = draw_scenes(1, f"demo {random.random() if seed is None else seed}")
    seen, processor = open_picture(picture or scene.draw()), load_processor(model, required=True)
    conversation = Conversation(
        load_for_replies(model, device, dtype, four_bit), processor.tokenizer, processor=processor
    )

    def ask(measure: str) -> str:
        conversation.messages = []  # each question is asked afresh
        conversation.attach_picture(seen)
        *_, done = conversation.ask(QUESTIONS[measure], Settings(max_tokens=64, temperature=0))
        assert isinstance(done, Done)
        print(f"\n{QUESTIONS[measure]}\n  {done.content}")
        return done.content

    print(f"Looking at {picture or f'a fresh scene: {scene.colour} {scene.shape}, {scene.side}, at {scene.box}'}")
    has_own_projector = not conversation.engine.model.config.pixel_shuffle  # which was trained on these questions
    ask("named" if has_own_projector else "described")
    if picture is None and has_own_projector:
        boxes = parse_boxes(ask("box"))
        DRAWN.parent.mkdir(exist_ok=True)
        with staged_file(DRAWN) as partial:
            draw_boxes(seen, boxes).save(partial)
        print(f"\nThe box overlaps the true one by {boxes[0].iou(scene.box) if boxes else 0:.2f} (IoU): see {DRAWN}")


if __name__ == "__main__":
    run_program(lambda: typer.run(demo))
