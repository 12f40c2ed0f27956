"""A conversation that is read once, and that can be put away in a file and taken up later."""

import json
from collections.abc import Generator, Iterator
from datetime import date
from pathlib import Path
from typing import Any

from transformers import PreTrainedTokenizerBase

from ...cache_norn import NornCache
from ...identity_norn import origin_of
from ...modeling_norn import NornForCausalLM
from ...processing_norn import SeesAsAPerson
from ..common.files import Document
from ..common.prompts import Message, shared_length
from .dialogue import Attachment, Dialogue
from .events import Done, Event, Settings
from .pictures import Prompt, encode_prompt, image_part, parts_of
from .scheduler import Engine
from .snapshots import Snapshot
from .sources import locate_sources, message_text

MERGE_MARGIN = 2  # tokens before a question that its first characters could still merge with


class Conversation(Dialogue):
    def __init__(
        self,
        model: NornForCausalLM,
        tokenizer: PreTrainedTokenizerBase,
        system: str | None = None,
        think: bool = True,
        processor: SeesAsAPerson | None = None,
    ) -> None:
        super().__init__(system, think)
        self.engine, self.processor = Engine(model, tokenizer), processor
        # Llama 3's template writes the date into the system turn; a new one would void everything read.
        self.date = date.today().strftime("%d %b %Y")
        self._settled = Prompt([])

    def picture_part(self, picture: Any) -> dict[str, Any]:
        return image_part(picture, self.processor)

    def ask(self, question: str, settings: Settings) -> Generator[Event]:
        messages = self._followed_by(question)
        for event in self.engine.generate(self._encode(messages), settings):
            if isinstance(event, Done):
                places = locate_sources(self.engine.model, event, list(map(message_text, messages)))
                sources = [
                    {**source, **(place._asdict() if place else {})}
                    for source, place in zip(event.sources, places, strict=True)
                ]
                cut_at = len(event.tokens) if event.finish_reason == "length" else None
                self._add_turn(question, event.content, sources, cut_at, event.dropped_tokens)
            yield event

    def settle(self, settings: Settings) -> Iterator[Event]:
        """Reads all that does not depend on the next question, so that only the question is left to read."""
        one, other = (self._encode(self._followed_by(question)) for question in ("a", "1"))
        shared = shared_length(one.ids, other.ids)
        self._settled = self.engine.with_skimming(one, settings).head(max(shared - MERGE_MARGIN, 1))
        snapshot = self.engine.snapshots.longest_prefix(self._settled.key())
        if snapshot is None or snapshot.length < len(self._settled.ids):
            yield from self.engine.generate(self._settled, Settings(max_tokens=0))

    def save(self, path: Path) -> None:
        """Writes the state that `settle` reached, and the conversation's text and pictures."""
        snapshot = self.engine.snapshots.longest_prefix(self._settled.key())
        assert snapshot is not None
        record: dict[str, object] = {"messages": self.messages, "attached": self.attached, "date": self.date}
        record |= {"read": snapshot[:2], "pictures": self.pictures}
        record["documents"] = [
            (document.name, document.first_line, message, offset, len(document.text), document.labels)
            for document, message, offset in self.documents
        ]
        snapshot.cache.save(path, {"conversation": json.dumps(record)})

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
                # Before format 3 a state did not list its documents, so each message may be some, with no name.
                texts = [*(message_text({"content": parts_of(each)[-1:]}) for each in messages), attached]
                unnamed = [("", 1, message, 0, len(text)) for message, text in enumerate(texts)]
                self.documents = [_attachment(texts, *fields) for fields in record.get("documents", unnamed)]
                self.engine.snapshots.add(Snapshot(length, digest, cache))
            case _:
                raise ValueError(f"{path} is a Norn state with no conversation in it; norn chat did not write it")

    def _encode(self, messages: list[Message]) -> Prompt:
        variables = {"date_string": self.date, "enable_thinking": self.think}
        return encode_prompt(self.engine.tokenizer, self.processor, messages, **variables)


def _attachment(
    texts: list[str], name: str, first_line: int | None, message: int, offset: int, length: int, labels: Any = ()
) -> Attachment:
    return Attachment(Document(name, texts[message][offset : offset + length], first_line, labels), message, offset)
