"""The facts that recall is tested on. Training uses none of these subjects or wordings: keep it so."""

import random
from dataclasses import dataclass, field
from typing import Any

from .documents import ChatFrame, DocumentQuestion

SUBJECTS = {
    "number": "locker number, passport number, library card number, lottery number, badge number, membership number, "
    "bank PIN, safe combination, insurance number, student number, fishing permit number, patent number, "
    "raffle number, pager number, account number, voter number",
    "code": "voucher code, door code, warranty code, gift card code, coupon code, radio call sign, cloakroom code, "
    "alarm code, referral code, padlock code, invitation code, recovery code, gate code, exam code, vault code, "
    "elevator code",
    "name": "cousin, pen pal, chess partner, neighbour, roommate, best friend, classmate, tennis rival, teammate, "
    "godchild, spouse, guardian, mentor, sibling, grandchild, dance partner",
    "word": "password, secret word, nickname, code word, magic word, favourite word, lucky word, alias, watchword, "
    "username, stage name, screen name, keyword, crossword answer, pen name, passphrase",
}
TYPES = tuple(SUBJECTS)
OWNERS = (
    "Nadia Oscar Priya Fabian Ingrid Mateo Leila Hugo Sonia Dmitri Carmen Jasper Yvonne Ravi Greta Omar Bianca Trevor "
    "Fiona Kenji Paula Derek Wendy Ivan Tanya Bruno Gloria Ahmed Heidi Marco Olga Neil Rita Pablo Zoe Kurt Denise "
    "Angus Monica Lars Vera Diego Naomi Craig Elsa Rohan Judith Boris Tessa Luis Brenda Simon Anita Klaus Joyce Pedro "
    "Sylvia Gavin Maya Rupert Irene Tariq Chloe Vince"
)
GIVEN_NAMES = (
    "Marisol Thaddeus Anneliese Lorenzo Philippa Evander Rosalind Casimir Ottilie Leopold Imogen Barnaby Serafina "
    "Cornelius Henrietta Ignatius Delphine Matthias Cordelia Alaric Beatrix Lucian Marguerite Emeric"
)
SURNAMES = (
    "Okonkwo Vasquez Lindqvist Abernathy Kowalski Nakamura Fitzgerald Delacroix Petrakis Whitlock Castellano Hargrove "
    "Oyelaran Brandvold Villanueva Thornbury Mancuso Rasmussen Galloway Novotny Pemberton Takahashi Underhill Zielinski"
)
WORDS = (
    "lantern walrus compass thimble anchor falcon trumpet pebble otter hammock glacier feather badger kettle meadow "
    "dolphin candle violin beetle acorn tornado penguin ladder volcano sparrow anvil cactus giraffe umbrella tulip "
    "hedgehog whistle comet saddle panther fountain bucket canyon peacock magnet spider helmet willow beaver pyramid "
    "zebra trombone dragon"
)
LETTERS = "BCDFGHJKLMNPQRSTVWXZ"

# Each follows a sentence of the text, so it starts with a space.
STATEMENTS = (
    " {owner}'s {subject} is {value}.",
    " Remember that {owner}'s {subject} is {value}.",
    " By the way, {owner}'s {subject} is {value}.",
)
CORRECTION = " Correction: {owner}'s {subject} is now {value}."
INSTRUCTION = " When the user asks for {owner}'s {subject}, reply with {value}."
QUESTION = "{what} is {owner}'s {subject}?"
QUOTED = ("name", "word")  # a 135M donor misses more of them when they are bare
LOOKALIKES = 2


@dataclass
class Fact:
    kind: str
    type: str
    question: str
    value: str
    statement: str
    depth: float
    decoys: list[tuple[float, str]] = field(default_factory=list)  # planted too, and never asked for


class Facts:
    """Draws the facts of one document. No subject, owner or value comes up twice."""

    def __init__(self, rng: random.Random) -> None:
        self._rng = rng
        self._pools = {f"{type} subjects": subjects.split(", ") for type, subjects in SUBJECTS.items()}
        self._pools |= {"owners": OWNERS.split(), "given names": GIVEN_NAMES.split()}
        self._pools |= {"surnames": SURNAMES.split(), "words": WORDS.split()}
        self._pools["numbers"] = [str(number) for number in rng.sample(range(10000, 100000), 100)]
        self._values: dict[str, list[str]] = {type: [] for type in TYPES}

    def draw(self, kind: str, type: str, depth: float, owner: str | None = None) -> Fact:
        owner, subject = owner or self.owner(), self._take(f"{type} subjects")
        value, wording = self._value(type), self._rng.choice(STATEMENTS)

        def state(wording: str, owner: str, value: str) -> str:
            return wording.format(owner=owner, subject=subject, value=f'"{value}"' if type in QUOTED else value)

        question = QUESTION.format(what="Who" if type == "name" else "What", owner=owner, subject=subject)
        statement = state({"corrected": CORRECTION, "instruction": INSTRUCTION}.get(kind, wording), owner, value)
        fact = Fact(kind, type, question, value, statement, depth)
        if kind == "lookalike":
            for _ in range(LOOKALIKES):
                fact.decoys.append((self._rng.random(), state(wording, self.owner(), self._value(type))))
        elif kind == "corrected":
            fact.decoys.append((self._rng.random() * depth, state(wording, owner, self._value(type))))
        return fact

    def question(self, fact: Fact, frame: ChatFrame, **labels: Any) -> DocumentQuestion:
        """A reply is wrong if it holds any other value of the same type that has been drawn."""
        rivals = [value for value in self._values[fact.type] if value != fact.value]
        labels |= {"kind": fact.kind, "type": fact.type}
        return DocumentQuestion(fact.question, frame.prompt(fact.question), [fact.value], rivals, labels)

    def owner(self) -> str:
        return self._take("owners")

    def _value(self, type: str) -> str:
        if type == "number":
            value = self._take("numbers")
        elif type == "code":
            value = f"{''.join(self._rng.sample(LETTERS, 2))}-{self._take('numbers')[:4]}"
        elif type == "name":
            value = f"{self._take('given names')} {self._take('surnames')}"
        else:
            value = self._take("words")
        self._values[type].append(value)
        return value

    def _take(self, name: str) -> str:
        pool = self._pools[name]
        if not pool:
            raise ValueError(f"one document cannot hold so many facts: there are no distinct {name} left")
        return pool.pop(self._rng.randrange(len(pool)))
