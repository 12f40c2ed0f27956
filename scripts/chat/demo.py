"""Reads Python's language reference, asks what it says, and prints each answer with its source."""

import time
from pathlib import Path
from pydoc_data.topics import topics
from typing import Annotated

import typer

from ..common.arguments import Device, Dtype, FourBit, Model
from ..common.files import read_document
from ..common.loading import load_for_replies, load_tokenizer
from ..common.outputs import write_text
from ..common.process import run_program
from ..engine.conversation import Conversation
from ..engine.events import Settings
from .terminal import show, show_answer, show_sources

TOPICS = ("debugger", "formatstrings", "string-methods", "exceptions", "import", "specialnames")
QUESTIONS = (
    "What is the debugger's prompt?",
    "Which file in the user's home directory does the debugger read?",
    "Which option uses a comma for a thousands separator?",
    "How often do tab positions occur by default?",
    "Which model of error handling does Python use?",
)


def demo(
    model: Model,
    out: Annotated[Path, typer.Option(help="Where the text is put, so that a source can be looked up.")] = Path(
        "runs/python-reference.txt"
    ),
    device: Device = "auto",
    dtype: Dtype = "auto",
    four_bit: FourBit = False,
) -> None:
    """Read a long text into a state of fixed size, and answer from what it says."""
    out.parent.mkdir(parents=True, exist_ok=True)
    write_text(out, "\n".join(topics[name] for name in TOPICS))
    norn, settings = load_for_replies(model, device, dtype, four_bit), Settings(48, temperature=0)
    conversation = Conversation(norn, load_tokenizer(model))
    conversation.attach(read_document(out))
    unasked = conversation.attached

    started = time.perf_counter()
    read = show(conversation.settle(settings))
    assert read is not None
    print(f"Read {len(read.prompt):,} tokens of {out} in {time.perf_counter() - started:.0f} s.")
    for question in QUESTIONS:
        conversation.messages, conversation.attached = [], unasked  # each is asked afresh
        print(f"\n> {question}", flush=True)
        show_answer(conversation, question, settings)
        show_sources(conversation)


if __name__ == "__main__":
    run_program(lambda: typer.run(demo))
