"""The turns of `norn chat`, and the file that keeps them."""

import sys
from contextlib import closing, suppress
from importlib import import_module
from pathlib import Path
from typing import Any

from ...cache_norn import NornCache
from ..common.files import Document
from ..common.outputs import check_output
from ..engine.conversation import Conversation
from ..engine.events import Settings
from .terminal import attach_documents, attach_pictures, notes, show, show_sources


class StateFile:
    """Fails before the model is loaded if it can, and replaces only the very file that it read or wrote."""

    def __init__(self, path: Path, read_only: bool) -> None:
        self.path, self.read_only = path, read_only
        if not read_only:
            check_output(path, overwrite=True)
        self._version = self._current_version()
        self._cache = NornCache.load(path) if self._version else None

    def restore(self, conversation: Conversation) -> None:
        if self._cache is None:
            return
        system = conversation.messages
        conversation.restore(self.path, self._cache)
        if conversation.messages[: len(system)] != system:
            raise ValueError(f"{self.path} began with another system prompt; leave --system out, or start a new state")

    def save(self, conversation: Conversation, settings: Settings) -> None:
        if self.read_only:
            return
        show(conversation.settle(settings))
        if self._current_version() not in (self._version, None):
            raise FileExistsError(f"{self.path} was changed by another program, so this turn was not saved in it")
        conversation.save(self.path)
        self._version = self._current_version()

    def _current_version(self) -> tuple[int, int] | None:
        return (self.path.stat().st_ino, self.path.stat().st_mtime_ns) if self.path.exists() else None


class Session:
    def __init__(self, conversation: Conversation, settings: Settings, state: StateFile | None) -> None:
        self.conversation, self.settings, self.state = conversation, settings, state
        if state:
            state.restore(conversation)

    def read(self, documents: list[Document], pictures: list[tuple[Path, Any]]) -> None:
        """With a state, the documents are saved before any question: reading them is the costly part."""
        before = self._unasked()
        attach_pictures(self.conversation, pictures)
        attach_documents(self.conversation, documents)
        if self.state and self._unasked() != before:
            self.state.save(self.conversation, self.settings)

    def _unasked(self) -> tuple[str, list[dict[str, str]]]:
        return self.conversation.attached, self.conversation.pictures

    def answer(self, question: str) -> None:
        with closing(self.conversation.ask(question, self.settings)) as events:
            done = show(events)
        show_sources(self.conversation, done)
        if self.state:
            self.state.save(self.conversation, self.settings)

    def converse(self) -> None:
        """One question a line, until the input ends. At a terminal, Ctrl-C drops the turn in progress."""
        if not sys.stdin.isatty():
            for line in filter(str.strip, sys.stdin):
                self.answer(line)
            return
        with suppress(ImportError):  # gives input() line editing and history; Windows has its own
            import_module("readline")
        if any(self._unasked()):
            show(self.conversation.settle(self.settings))
        notes.print("Ctrl-C stops an answer, and Ctrl-D leaves.")
        while True:
            try:
                if (question := input("> ")).strip():
                    self.answer(question)
            except KeyboardInterrupt:
                notes.print()
            except EOFError:
                return
