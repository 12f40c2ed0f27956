"""The file that keeps a conversation of `norn chat`."""

from pathlib import Path

from ...cache_norn import NornCache
from ..common.outputs import check_output
from ..engine.conversation import Conversation
from ..engine.events import Settings
from .terminal import show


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
