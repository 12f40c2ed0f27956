"""Shows an engine's events: answers on standard output; progress, reasoning and notes on standard error."""

import re
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import typer
from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, TimeRemainingColumn
from rich.progress import Progress as ProgressBar

from ..common.files import Document
from ..engine.conversation import Conversation
from ..engine.events import Content, Done, Event, Progress, Reasoning

# A model can repeat a document's escape sequences, which a terminal would obey.
CONTROL_CHARACTERS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")

notes = Console(stderr=True, style="dim", markup=False, highlight=False, emoji=False, soft_wrap=True)


def printable(text: str) -> str:
    return CONTROL_CHARACTERS.sub("", text)


def reading_bar() -> ProgressBar:
    columns = ("Reading", BarColumn(), MofNCompleteColumn(), "tokens", TimeRemainingColumn())
    console = Console(stderr=True)
    return ProgressBar(
        *columns, console=console, transient=True, redirect_stdout=False, disable=not console.is_terminal
    )


def attach_documents(conversation: Conversation, documents: list[Document]) -> None:
    """Several documents are told apart by their names. One that the conversation holds is not read again."""
    for document in documents:
        if conversation.holds(document):
            notes.print(f"{printable(document.name)} has been read already.")
        else:
            conversation.attach(document, titled=len(documents) > 1)


def attach_pictures(conversation: Conversation, pictures: list[tuple[Path, Any]]) -> None:
    for path, picture in pictures:
        if not conversation.attach_picture(picture):
            notes.print(f"{printable(str(path))} has been seen already.")


def show(events: Iterable[Event]) -> Done | None:
    last: Event | None = None
    with reading_bar() as bar:
        task = bar.add_task("", total=None)
        for event in events:
            if isinstance(event, Progress):
                bar.update(task, completed=event.read, total=event.total)
                continue
            if last is None and not bar.disable:
                bar.stop()
            if isinstance(last, Reasoning) and not isinstance(event, Reasoning):
                notes.print("\n")
            if isinstance(event, Reasoning):
                notes.print(printable(event.text), end="")
            elif isinstance(event, Content):
                typer.echo(printable(event.text).encode(), nl=False)  # UTF-8, whatever the locale can spell
            last = event
    if isinstance(last, Done) and last.tokens:
        print(flush=True)
        if last.finish_reason == "length":
            notes.print(f"The reply was cut at {len(last.tokens)} tokens; --max-tokens raises the limit.")
    return last if isinstance(last, Done) else None


def show_sources(conversation: Conversation, done: Done | None) -> None:
    if done is None:
        return
    for where, text in conversation.citations(done):
        notes.print(printable(f"  {where}: {' '.join(text.split())}"))
    if done.dropped_tokens:
        notes.print(f"The archive is full: the first {done.dropped_tokens:,} tokens can no longer be recalled.")
