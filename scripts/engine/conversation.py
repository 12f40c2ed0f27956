"""A conversation that is read once, and that can be put away in a file and taken up later."""

import json
from collections.abc import Generator, Iterator
from datetime import date
from pathlib import Path
from typing import Any

from ...cache_norn import NornCache
from ...identity_norn import origin_of
from ..prompts import Message, shared_length, text_part
from .events import Done, Event, Settings
from .pictures import Prompt, encode_prompt, image_part, parts_of
from .scheduler import Engine
from .snapshots import Snapshot

MERGE_MARGIN = 2  # tokens before a question that its first characters could still merge with


class Conversation:
    def __init__(
        self, model: Any, tokenizer: Any, system: str | None = None, think: bool = True, processor: Any = None
    ) -> None:
        self.engine, self.think, self.processor = Engine(model, tokenizer), think, processor
        self.messages: list[Message] = [] if system is None else [{"role": "system", "content": system}]
        self.attached = ""  # documents that will open the next user message
        self.pictures: list[dict[str, str]] = []  # image parts, which will stand before them
        # Llama 3's template writes the date into the system turn; a new one would void everything read.
        self.date = date.today().strftime("%d %b %Y")
        self._settled = Prompt([])

    def attach(self, document: str) -> None:
        self.attached += f"{document}\n\n"

    def holds(self, document: str) -> bool:
        texts = [self.attached, *(part["text"] for part in self._user_parts() if part["type"] == "text")]
        return any(f"\n\n{document}\n\n" in f"\n\n{text}" for text in texts)

    def attach_picture(self, picture: Any) -> bool:
        """False, and nothing changes, if the conversation holds this picture already."""
        part = image_part(picture, self.processor)
        if is_new := part not in self.pictures + self._user_parts():
            self.pictures = [*self.pictures, part]
        return is_new

    def ask(self, question: str, settings: Settings) -> Generator[Event, None, None]:
        """The turn joins the conversation only once its answer is complete."""
        messages = self._followed_by(question)
        for event in self.engine.generate(self._encode(messages), settings):
            if isinstance(event, Done):
                self.messages = [*messages, {"role": "assistant", "content": event.content}]
                self.attached, self.pictures = "", []
            yield event

    def settle(self) -> Iterator[Event]:
        """Reads all that does not depend on the next question, so that only the question is left to read."""
        one, other = (self._encode(self._followed_by(question)) for question in ("a", "1"))
        shared = shared_length(one.ids, other.ids)
        self._settled = one.head(max(shared - MERGE_MARGIN, 1))
        snapshot = self.engine.snapshots.longest_prefix(self._settled.key())
        if snapshot is None or snapshot.length < len(self._settled.ids):
            yield from self.engine.generate(self._settled, Settings(max_tokens=0))

    def save(self, path: Path) -> None:
        """Writes the state that `settle` reached, and the conversation's text and pictures."""
        snapshot = self.engine.snapshots.longest_prefix(self._settled.key())
        assert snapshot is not None
        record = {"messages": self.messages, "attached": self.attached, "date": self.date, "read": snapshot[:2]}
        snapshot.cache.save(path, {"conversation": json.dumps(record | {"pictures": self.pictures})})

    def restore(self, path: Path, cache: NornCache) -> None:
        """Takes up the conversation in `cache`, which was loaded from `path`."""
        try:
            cache.check_origin(origin_of(self.engine.model.get_decoder()))
        except ValueError as error:
            raise ValueError(f"{path}: {error}") from None
        match record := json.loads(cache.extra.pop("conversation", "null")):
            case {"messages": list(messages), "attached": str(attached), "date": str(day), "read": [length, digest]}:
                self.messages, self.attached, self.date = messages, attached, day
                self.pictures = record.get("pictures", [])
                self.engine.snapshots.add(Snapshot(length, digest, cache))
            case _:
                raise ValueError(f"{path} is a Norn state with no conversation in it; norn chat did not write it")

    def _followed_by(self, question: str) -> list[Message]:
        text = self.attached + question.strip()
        content = [*self.pictures, text_part(text)] if self.pictures else text
        return [*self.messages, {"role": "user", "content": content}]

    def _user_parts(self) -> list[dict[str, Any]]:
        return [part for message in self.messages if message["role"] == "user" for part in parts_of(message)]

    def _encode(self, messages: list[Message]) -> Prompt:
        variables = {"date_string": self.date, "enable_thinking": self.think}
        return encode_prompt(self.engine.tokenizer, self.processor, messages, **variables)
