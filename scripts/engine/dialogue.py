"""A conversation's messages, documents and sources, wherever its model runs. Imports nothing heavy."""

from abc import ABC, abstractmethod
from collections.abc import Generator, Iterable, Iterator
from itertools import pairwise
from typing import Any, NamedTuple

from ..common.files import Document
from .events import Event, Settings


class Attachment(NamedTuple):
    document: Document
    message: int
    offset: int  # in that message's text


class Citation(NamedTuple):
    where: str
    text: str


class Outcome(NamedTuple):
    """What is known of a reply beside its text."""

    citations: tuple[Citation, ...] = ()
    cut_at: int | None = None  # tokens, if it did not end by itself
    dropped_tokens: int = 0  # of the conversation's first, for which the archive had no room


class Dialogue(ABC):
    def __init__(self, system: str | None = None, think: bool = True) -> None:
        self.think = think
        self.messages: list[dict[str, Any]] = [] if system is None else [{"role": "system", "content": system}]
        self.attached = ""  # documents that will open the next user message
        self.documents: list[Attachment] = []
        self.pictures: list[dict[str, Any]] = []  # image parts and their titles, which will stand before them
        self.outcome = Outcome()  # of the latest reply

    @abstractmethod
    def ask(self, question: str, settings: Settings) -> Generator[Event]:
        """The turn joins the conversation only once its answer is complete."""

    @abstractmethod
    def picture_part(self, picture: Any) -> dict[str, Any]: ...

    def settle(self, settings: Settings) -> Iterator[Event]:
        """Reads ahead of the next question, where the model can."""
        return iter(())

    def attach(self, *documents: Document) -> list[Document]:
        """Returns those that it holds already, which are not read again. Several are told apart by their titles."""
        titled, pieces, offset = len(self.documents) + len(documents) > 1, [self.attached], len(self.attached)
        texts, held = {each.document.text for each in self.documents}, []
        unnamed = [f"\n\n{each.document.text}" for each in self.documents if not each.document.name]
        for document in documents:
            if document.text in texts or any(f"\n\n{document.text}\n\n" in text for text in unnamed):
                held.append(document)
                continue
            texts.add(document.text)
            heading = document.heading if titled else ""
            self.documents.append(Attachment(document, len(self.messages), offset + len(heading)))
            pieces.append(f"{heading}{document.text}\n\n")
            offset += len(pieces[-1])
        self.attached = "".join(pieces)
        return held

    def attach_picture(self, picture: Any, title: str | None = None) -> bool:
        """False, and nothing changes, if the conversation holds this picture already."""
        part = self.picture_part(picture)
        if is_new := part not in self.picture_parts():
            self.pictures = [*self.pictures, *([{"type": "text", "text": f"File: {title}\n"}] if title else []), part]
        return is_new

    def picture_parts(self) -> list[dict[str, Any]]:
        """Those of all messages, and their titles."""
        contents = (each["content"] for each in self.messages if isinstance(each["content"], list))
        return [part for parts in contents for part in parts[:-1]] + self.pictures

    def detach(self) -> None:
        """Forgets the documents and pictures that no question has followed yet."""
        self.documents = [each for each in self.documents if each.message < len(self.messages)]
        self.attached, self.pictures = "", []

    def _followed_by(self, question: str) -> list[dict[str, Any]]:
        text = self.attached + question.strip()
        content = [*self.pictures, {"type": "text", "text": text}] if self.pictures else text
        return [*self.messages, {"role": "user", "content": content}]

    def _add_turn(
        self, question: str, answer: str, sources: Iterable[dict[str, Any]], cut_at: int | None, dropped_tokens: int
    ) -> None:
        """`sources` are as in the server's replies."""
        citations = tuple(citation for source in sources for citation in self._citations(source))
        self.messages = [*self._followed_by(question), {"role": "assistant", "content": answer}]
        self.attached, self.pictures, self.outcome = "", [], Outcome(citations, cut_at, dropped_tokens)

    def _citations(self, source: dict[str, Any]) -> list[Citation]:
        """One for each file, page or sheet that the source runs through."""
        if "picture" in source:
            parts = [{"type": "image"}, *self.picture_parts()]
            before = [one for one, other in pairwise(parts) if other["type"] != "text"][source["picture"] - 1]
            return [Citation(before.get("text", "a picture").removeprefix("File: ").strip(), source["text"])]
        if source.get("message") is None:
            return [Citation("the prompt", source["text"])]
        content = self._followed_by("")[source["message"]]["content"]
        titles, citations = (
            0 if isinstance(content, str) else sum(len(part.get("text", "")) for part in content[:-1]),
            [],
        )
        for document, message, offset in self.documents:
            if document.name and message == source["message"]:
                start = source["offset"] - titles - offset
                first, last = max(start, 0), min(start + len(source["text"]), len(document.text))
                cuts = [first, *(cut for cut, _ in document.labels if first < cut < last), last]
                citations += [
                    Citation(document.where(cut), text)
                    for cut, end in pairwise(cuts)
                    if cut < end and (text := source["text"][cut - start : end - start]).strip()
                ]
        return citations or [Citation(f"message {source['message'] + 1} ({source['role']})", source["text"])]
