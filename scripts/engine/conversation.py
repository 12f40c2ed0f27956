"""A conversation that is read once, and that can be put away in a file and taken up later."""

import json
from collections.abc import Generator, Iterator
from datetime import date
from pathlib import Path
from typing import Any, NamedTuple

from transformers import PreTrainedTokenizerBase

from ...cache_norn import NornCache
from ...identity_norn import origin_of
from ...modeling_norn import NornForCausalLM
from ...processing_norn import NornProcessor
from ..common.files import Document
from ..common.prompts import Message, shared_length, text_part
from .events import Done, Event, Settings
from .pictures import Prompt, encode_prompt, image_part, parts_of
from .scheduler import Engine
from .snapshots import Snapshot
from .sources import locate_sources, message_text

MERGE_MARGIN = 2  # tokens before a question that its first characters could still merge with


class _Attachment(NamedTuple):
    name: str
    first_line: int
    message: int
    offset: int  # in that message's text
    length: int


class Citation(NamedTuple):
    where: str
    text: str


class Conversation:
    def __init__(
        self,
        model: NornForCausalLM,
        tokenizer: PreTrainedTokenizerBase,
        system: str | None = None,
        think: bool = True,
        processor: NornProcessor | None = None,
    ) -> None:
        self.engine, self.think, self.processor = Engine(model, tokenizer), think, processor
        self.messages: list[Message] = [] if system is None else [{"role": "system", "content": system}]
        self.attached = ""  # documents that will open the next user message
        self.documents: list[_Attachment] = []
        self.pictures: list[dict[str, str]] = []  # image parts, which will stand before them
        # Llama 3's template writes the date into the system turn; a new one would void everything read.
        self.date = date.today().strftime("%d %b %Y")
        self._settled = Prompt([])

    def attach(self, document: Document, titled: bool = False) -> None:
        """`titled` puts its name before it, by which the model can tell it from others."""
        self.attached += f"File: {Path(document.name).name}\n\n" if titled else ""
        place = [len(self.messages), len(self.attached), len(document.text)]
        self.documents.append(_Attachment(document.name, document.first_line, *place))
        self.attached += f"{document.text}\n\n"

    def holds(self, document: Document) -> bool:
        texts = [*map(message_text, self.messages), self.attached]
        held = ((each.name, texts[each.message][each.offset :][: each.length]) for each in self.documents)
        return any(
            text == document.text if name else f"\n\n{document.text}\n\n" in f"\n\n{text}" for name, text in held
        )

    def citations(self, done: Done) -> list[Citation]:
        """Where each source of the latest reply stands: a file and a line, or a message."""
        texts, citations = [message_text(message) for message in self.messages], []
        for source, place in zip(done.sources, locate_sources(self.engine.model, done, texts), strict=True):
            where = "the prompt" if place is None else f"message {place.message + 1} ({source['role']})"
            for each in self.documents if place else ():
                if (
                    place
                    and each.name
                    and each.message == place.message
                    and 0 <= place.offset - each.offset < each.length
                ):
                    lines_before = texts[place.message].count("\n", each.offset, place.offset)
                    where = f"{each.name}:{each.first_line + lines_before}"
            citations.append(Citation(where, source["text"]))
        return citations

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
        record |= {"read": snapshot[:2], "pictures": self.pictures, "documents": self.documents}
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
                texts = enumerate([*map(message_text, messages), attached])
                unnamed = [("", 1, message, 0, len(text)) for message, text in texts]
                self.documents = [_Attachment(*fields) for fields in record.get("documents", unnamed)]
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
