"""How a question is put. Every model gets the same messages, with no system turn, which some templates refuse."""

from collections.abc import Generator
from contextlib import AbstractContextManager
from typing import Any, NamedTuple, Protocol

from ....common.prompts import Message
from ...tables import Row
from .grading import ModelReply

WORKING = 'Work the problem out. Then end with a line that holds "Answer:" and the answer alone.'
DIRECT = 'Reply to each question with "Answer:" and the answer alone.'
# They show the forms of an answer. None is a task of the suite.
EXAMPLES = (
    ("How many days are there in three weeks?", "Answer: 21"),
    ("Which of these is a colour?\nA. table\nB. river\nC. green\nGive the letter.", "Answer: C"),
    ("List the first three odd numbers.", "Answer: 1, 3, 5"),
    ("In one word, which season follows spring?", "Answer: summer"),
    ("What is half of 50?", "Answer: 25"),
    ("A spider sits on a wall. A fly joins it. How many legs are on the wall?", "Answer: 14"),
)

Replies = Generator[tuple[str, ModelReply]]


class Prompting(NamedTuple):
    direct: bool
    max_tokens: int
    batch_size: int

    def messages(self, question: str) -> list[Message]:
        first, *later = [text for pair in EXAMPLES for text in pair] + [question] if self.direct else [question]
        turns = [f"{DIRECT if self.direct else WORKING}\n\n{first}", *later]
        return [{"role": ("user", "assistant")[index % 2], "content": text} for index, text in enumerate(turns)]

    @property
    def template_options(self) -> dict[str, Any]:
        return {"enable_thinking": False} if self.direct else {}


class Answerer(Protocol):
    """Making one checks it cheaply, so that a mistake in the last model shows before the first is run."""

    name: str

    def opened(self) -> AbstractContextManager[Row]:
        """It can answer inside the block, which gets what its replies depend on."""

    def answer(self, questions: dict[str, str], prompting: Prompting) -> Replies:
        """Each question's name with its reply, in any order."""
