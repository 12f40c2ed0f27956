"""Questions that are answered by inference: analogies, constraints, causes, syllogisms and false premises."""

import tomllib
from collections.abc import Callable
from importlib.resources import files
from itertools import permutations, product
from random import Random
from string import ascii_lowercase

from .forms import IMPOSSIBLE, number_or_impossible, one_of, word, yes_or_no
from .grading import Problem

WORDS = tomllib.loads(files(__package__).joinpath("words.toml").read_text(encoding="utf-8"))


def _next_letter(letter: str) -> str:
    return chr(ord(letter) + 1)


LETTER_RULES: tuple[Callable[[str], str], ...] = (
    lambda letters: letters[::-1],
    lambda letters: letters[1:] + letters[0],
    lambda letters: letters[-1] + letters[1:-1] + letters[0],
    lambda letters: letters[:-1] + _next_letter(letters[-1]),
    lambda letters: "".join(map(_next_letter, letters)),
)
# A statement's wording, whether it claims that someone exists, and whether that someone has the predicate.
QUANTIFIERS = (
    ("All {} are {}", False, False),
    ("No {} are {}", False, True),
    ("Some {} are {}", True, True),
    ("Some {} are not {}", True, False),
)
KINDS = list(product((False, True), repeat=3))  # of individual: which of three terms apply to it
WORLDS = [[kind for bit, kind in enumerate(KINDS) if present >> bit & 1] for present in range(2 ** len(KINDS))]


def _yes_or_no(text: str, holds: bool) -> Problem:
    return Problem(f"{text} Yes or no?", "yes" if holds else "no", yes_or_no)


def word_analogy(rng: Random) -> Problem:
    (a, b), (c, d) = rng.sample(list(rng.choice(list(WORDS["pairs"].values())).items()), 2)
    return Problem(f'"{a}" is to "{b}" as "{c}" is to which word?', d, word)


def letter_analogy(rng: Random) -> Problem:
    rule = rng.choice(LETTER_RULES)
    a, b, c = ("".join(rng.sample(ascii_lowercase[:-1], 4)) for _ in range(3))
    return Problem(f"{a} becomes {rule(a)}, and {b} becomes {rule(b)}. What does {c} become?", rule(c), word)


def banned_letters(rng: Random) -> Problem | None:
    listed, (first, second) = rng.sample(WORDS["nouns"], 5), rng.sample("aeiorlnt", 2)
    left = [noun for noun in listed if first not in noun and second not in noun]
    text = f'Which of these words has no "{first}" and no "{second}": {", ".join(listed)}?'
    return Problem(text, left[0], one_of(*listed), chance=1 / len(listed)) if len(left) == 1 else None


def banned_numbers(rng: Random) -> Problem | None:
    floor, (first, second), digit = rng.randint(10, 90), sorted(rng.sample((2, 3, 5, 7), 2)), str(rng.randint(1, 9))
    answer = next(n for n in range(floor + 1, 1000) if n % first and n % second and digit not in str(n))
    text = (
        f"What is the smallest whole number above {floor} that is not divisible by {first}, "
        f"is not divisible by {second} and has no digit {digit}?"
    )
    return Problem(text, str(answer)) if answer > floor + 1 else None


def elimination(rng: Random) -> Problem | None:
    people, pets = rng.sample(WORDS["names"], 3), rng.sample(WORDS["pets"], 3)
    denied, asked = rng.sample(list(product(people, pets)), 3), rng.choice(pets)
    ways = [dict(zip(pets, owners, strict=True)) for owners in permutations(people)]
    owners = {way[asked] for way in ways if all(way[pet] != person for person, pet in denied)}
    if len(owners) != 1 or sum(pet == asked for _, pet in denied) > 1:  # two denials would give it away
        return None
    text = "{}, {} and {} each own a different pet: a {}, a {} or a {}. ".format(*people, *pets)
    text += "".join(f"{person} has no {pet}. " for person, pet in denied)
    return Problem(f"{text}Who has the {asked}?", owners.pop(), one_of(*map(str.lower, people)), chance=1 / len(people))


def intervention(rng: Random) -> Problem | None:
    """In a tree of causes everything is correlated, and only what lies downstream responds."""
    names = rng.sample("PQRSTUVW", 5)
    causes = {name: rng.choice(names[:index]) for index, name in enumerate(names) if index}
    changed, watched = rng.sample(names, 2)
    upstream = [watched]
    while upstream[-1] in causes:
        upstream.append(causes[upstream[-1]])
    if causes.get(watched) == changed:
        return None
    links = " ".join(f"{cause} causes {effect}." for effect, cause in rng.sample(list(causes.items()), len(causes)))
    text = f"{links} There are no other links. If we intervene to change {changed}, can that change {watched}?"
    return _yes_or_no(text, changed in upstream)


def counterfactual(rng: Random) -> Problem:
    """What was seen fixes the hidden term, which then carries over to what might have been."""
    rate, fee, (actual, imagined) = rng.randint(2, 9), rng.randint(2, 20), rng.sample(range(2, 10), 2)
    name = rng.choice(WORDS["names"])
    return Problem(
        f"A taxi charges a fixed fee plus ${rate} a mile. {name} rode {actual} miles and paid ${fee + rate * actual}. "
        f"How many dollars would {name} have paid had the ride been {imagined} miles?",
        str(fee + rate * imagined),
    )


def syllogism(rng: Random) -> Problem | None:
    """Checked in every possible world. reasoning-gym's own check lets an undistributed middle term pass."""
    terms = rng.sample(WORDS["nonsense"], 3)
    statements = [(rng.choice(QUANTIFIERS), rng.sample(pair, 2)) for pair in ((0, 1), (1, 2), (0, 2))]

    def refutes(world: list[tuple[bool, ...]]) -> bool:
        truths = [
            any(kind[subject] and kind[predicate] == has for kind in world) == exists
            for (_, exists, has), (subject, predicate) in statements
        ]
        return truths == [True, True, False]

    refuting = list(filter(refutes, WORLDS))
    if refuting and not any(all(any(kind[term] for kind in world) for term in range(3)) for world in refuting):
        return None  # it turns on whether a term may be empty, on which logicians differ
    first, second, claim = (text.format(terms[a], terms[b]) for (text, _, _), (a, b) in statements)
    return _yes_or_no(f"{first}. {second}. Does it follow that {claim.lower()}?", not refuting)


def _premise(text: str, answer: int, sound: bool) -> Problem:
    """Sound and unsound questions are worded alike, so that refusing them all gets only half."""
    text = f'{text} If the question assumes something false, answer "{IMPOSSIBLE}".'
    return Problem(text, str(answer) if sound else IMPOSSIBLE, number_or_impossible)


def square_root(rng: Random) -> Problem:
    root, excess = rng.randint(6, 30), rng.choice((0, rng.randint(1, 9)))
    return _premise(f"Which positive whole number has the square {root * root + excess}?", root, not excess)


def spending(rng: Random) -> Problem:
    held, (first, second) = rng.randint(10, 30), rng.sample(range(3, 16), 2)
    text = f"A jar held {held} coins. {first} were taken out, and then {second} more. How many are left in it?"
    return _premise(text, held - first - second, first + second <= held)


def triangle(rng: Random) -> Problem | None:
    sides = rng.sample(range(2, 21), 3)
    text = "What is the perimeter of a triangle with sides {}, {} and {}?".format(*sides)
    return None if 2 * max(sides) == sum(sides) else _premise(text, sum(sides), 2 * max(sides) < sum(sides))
