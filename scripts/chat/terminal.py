"""Shows an engine's events: answers on standard output; progress, reasoning and notes on standard error."""

import re
from collections.abc import Iterable
from contextlib import closing

import typer
from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, TimeRemainingColumn
from rich.progress import Progress as ProgressBar

from ..common.files import Document
from ..engine.dialogue import Dialogue
from ..engine.events import Content, Done, Event, Progress, Reasoning, Settings

# A model can repeat a document's escape sequences, which a terminal would obey.
CONTROL_CHARACTERS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")

notes = Console(stderr=True, style="dim", markup=False, highlight=False, emoji=False, soft_wrap=True)


def printable(text: str) -> str:
    return CONTROL_CHARACTERS.sub("", text)


def note(text: str) -> None:
    notes.print(printable(text))


def reading_bar() -> ProgressBar:
    columns = ("Reading", BarColumn(), MofNCompleteColumn(), "tokens", TimeRemainingColumn())
    console = Console(stderr=True)
    return ProgressBar(
        *columns, console=console, transient=True, redirect_stdout=False, disable=not console.is_terminal
    )


def attach_documents(conversation: Dialogue, documents: list[Document]) -> None:
    for document in conversation.attach(*documents):
        note(f"{document.name} has been read already.")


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
    if isinstance(last, Reasoning):
        notes.print("\n")
    return last if isinstance(last, Done) else None


def show_answer(conversation: Dialogue, question: str, settings: Settings) -> None:
    with closing(conversation.ask(question, settings)) as events:
        show(events)
    print(flush=True)
    if cut_at := conversation.outcome.cut_at:
        note(f"The reply was cut at {cut_at} tokens; --max-tokens raises the limit.")


def show_sources(conversation: Dialogue) -> None:
    for where, text in conversation.outcome.citations:
        note(f"  {where}: {' '.join(text.split())}")
    if dropped := conversation.outcome.dropped_tokens:
        note(f"The archive is full: the first {dropped:,} tokens can no longer be recalled.")
