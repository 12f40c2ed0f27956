"""`norn chat`: a conversation in the terminal, about files and pictures if you like."""

import sys
from contextlib import nullcontext
from pathlib import Path
from typing import Annotated, Any

import typer

from ...files_norn import locked
from ..common.arguments import Device, Dtype, FourBit, Model
from ..common.files import STANDARD_INPUT, Document, read_document
from ..engine.events import DEFAULT_MAX_TOKENS, Settings

Files = Annotated[list[Path] | None, typer.Option("--file", help="A UTF-8 text to read first, or -. Repeatable.")]
MaxTokens = Annotated[int, typer.Option(min=1, help="The longest reply, reasoning included.")]
Temperature = Annotated[float | None, typer.Option(min=0, max=2, help="0 is greedy. Default: the model's own.")]
SamplingSeed = Annotated[int | None, typer.Option(help="Makes sampling repeatable.")]
Think = Annotated[bool, typer.Option(help="Let a reasoning model think before it answers.")]


def read_documents(paths: list[Path] | None) -> list[Document]:
    documents = [read_document(path) for path in paths or []]
    for document in documents:
        if not document.text.strip():
            raise ValueError(f"{document.name} is empty")
    return documents


def read_piped(paths: list[Path] | None) -> list[Document]:
    """What was piped to a command that takes its question from --prompt."""
    if sys.stdin is None or sys.stdin.isatty() or STANDARD_INPUT in (paths or ()):
        return []
    document = read_document(STANDARD_INPUT)
    return [document] if document.text.strip() else []


def read_pictures(paths: list[Path] | None) -> list[tuple[Path, Any]]:
    if not paths:
        return []
    from ...processing_norn import open_picture

    return [(path, open_picture(path)) for path in paths]


def chat(
    model: Model,
    files: Files = None,
    images: Annotated[
        list[Path] | None, typer.Option("--image", help="A picture to look at first. Repeatable.")
    ] = None,
    prompt: Annotated[str | None, typer.Option(help="Print the answer to this and exit.")] = None,
    state: Annotated[
        Path | None, typer.Option(help="Continue from this file, and keep the conversation in it.")
    ] = None,
    read_only: Annotated[bool, typer.Option("--read-only", help="Leave the --state file as it is.")] = False,
    system: Annotated[str | None, typer.Option(help="The system prompt of a new conversation.")] = None,
    max_tokens: MaxTokens = DEFAULT_MAX_TOKENS,
    temperature: Temperature = None,
    seed: SamplingSeed = None,
    think: Think = True,
    recall: Annotated[bool, typer.Option(help="Re-read what answers a question, and print it.")] = True,
    skim: Annotated[bool, typer.Option(help="Read the middle of a long text for the archive alone.")] = True,
    device: Device = "auto",
    dtype: Dtype = "auto",
    four_bit: FourBit = False,
) -> None:
    """Chat with a model. Only the answers go to standard output."""
    if prompt is not None and not prompt.strip():
        raise ValueError("--prompt is empty")
    documents = read_documents(files) + ([] if prompt is None else read_piped(files))
    if read_only and not (state and state.is_file()):
        raise ValueError("--read-only needs a --state file that exists")

    with locked(state) if state and not read_only else nullcontext():
        from ..common.loading import load_norn, load_processor, load_tokenizer
        from ..engine.conversation import Conversation
        from .session import Session, StateFile

        processor, pictures = load_processor(model, required=bool(images)), read_pictures(images)
        state_file = StateFile(state, read_only) if state else None
        weights = load_norn(model, device, dtype, four_bit, only_generates=True)
        conversation = Conversation(weights, load_tokenizer(model), system, think, processor)
        settings = Settings(max_tokens=max_tokens, temperature=temperature, seed=seed, recall=recall, skim=skim)
        session = Session(conversation, settings, state_file)
        session.read(documents, pictures)
        if prompt is None:
            session.converse()
        else:
            session.answer(prompt)
