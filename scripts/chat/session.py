"""The turns of `norn chat`, and the commands that can be typed between them."""

import glob
import os
import re
import shlex
import sys
from collections.abc import Callable
from contextlib import suppress
from importlib import import_module
from pathlib import Path
from typing import Any

from ..common.files import Document
from ..engine.dialogue import Dialogue
from ..engine.events import Settings
from .reading import read_documents
from .remote import RefusedRequestError, ServerError
from .terminal import attach_documents, note, show, show_answer, show_sources

HELP = """\
/file NAME...  Read files or folders; a name may hold *. Alone, list what has been read.
/sources       Show the sources of the latest answer again.
/help          Show this.
/bye           Leave, as Ctrl-D does. Ctrl-C stops an answer."""


class FileError(ValueError):
    """/file could not read what it was given, and changed nothing."""


class Session:
    def __init__(self, conversation: Dialogue, settings: Settings, save: Callable[[], None] | None = None) -> None:
        self.conversation, self.settings, self.save = conversation, settings, save

    def read(self, documents: list[Document], pictures: list[Path]) -> None:
        """With a state, the documents are saved before any question: reading them is the costly part."""
        before, titled = self._unasked(), len(pictures) > 1 or bool(self.conversation.picture_parts())
        for path in pictures:
            if not self.conversation.attach_picture(path, path.name if titled else None):
                note(f"{path} has been seen already.")
        attach_documents(self.conversation, documents)
        if self.save and self._unasked() != before:
            self.save()

    def answer(self, question: str) -> None:
        show_answer(self.conversation, question, self.settings)
        show_sources(self.conversation)
        if self.save:
            self.save()

    def converse(self) -> None:
        """A question or a command a line, until the input ends. At a terminal, Ctrl-C drops the turn in progress."""
        if not sys.stdin.isatty():
            with suppress(EOFError):
                for line in sys.stdin:
                    self._obey(line)
            return
        with suppress(ImportError):  # gives input() line editing and history; Windows has its own
            import_module("readline")
        self._read_ahead()
        note("/help lists the commands. Ctrl-C stops an answer, and Ctrl-D leaves.")
        while True:
            try:
                self._obey(input("> "))
            except KeyboardInterrupt:
                note("")
            except (FileError, ServerError) as error:
                note(str(error))
                if isinstance(error, RefusedRequestError) and any(self._unasked()):
                    self.conversation.detach()  # or every later question would be refused too
                    note("The files that went with this question were dropped.")
            except EOFError:
                return

    def _obey(self, line: str) -> None:
        """A question may start with a slash too, as "/etc is for what?" does."""
        match line.split(maxsplit=1):
            case []:
                pass
            case ["/bye"]:
                raise EOFError
            case ["/help" | "/?"]:
                note(HELP)
            case ["/sources"]:
                if not self.conversation.outcome.citations:
                    note("No sources: an answer has them when it re-reads text from further back than the window.")
                show_sources(self.conversation)
            case ["/file"]:
                names = [each.document.name for each in self.conversation.documents if each.document.name]
                note("\n".join(names) or "No file has been read. Name one: /file notes.txt")
            case ["/file", names]:
                self._read_named(names.strip())
            case [word] if re.fullmatch(r"/[a-z]+", word):
                note(f"There is no command {word}; /help lists them.")
            case _:
                self.answer(line)

    def _read_named(self, names: str) -> None:
        try:
            documents = read_documents(typed_paths(names))
        except (OSError, ValueError) as error:
            raise FileError(str(error)) from None
        before = len(self.conversation.documents)
        self.read(documents, [])
        self._read_ahead()
        if added := self.conversation.documents[before:]:
            note(f"Added {added[0].document.name if len(added) == 1 else f'{len(added):,} files'}.")

    def _read_ahead(self) -> None:
        if any(self._unasked()):
            show(self.conversation.settle(self.settings))

    def _unasked(self) -> tuple[str, list[dict[str, Any]]]:
        return self.conversation.attached, self.conversation.pictures


def typed_paths(line: str) -> list[Path]:
    """As a shell reads them, with quotes, ~ and *. One name needs no quotes, whatever is in it."""
    names = [line]
    if not os.path.exists(os.path.expanduser(line)):
        with suppress(ValueError):  # an open quote
            names = shlex.split(line.replace("\\", "/") if os.name == "nt" else line)
    paths: list[Path] = []
    for name in map(os.path.expanduser, names):
        matches = [] if os.path.exists(name) else sorted(glob.glob(name, recursive=True))
        paths += [Path(match).absolute() if match == "-" else Path(match) for match in matches or [name]]
    return paths
