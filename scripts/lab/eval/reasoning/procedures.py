"""Questions that are answered by following steps: sequences, counting, programs and algorithms."""

from collections.abc import Iterable
from math import comb, factorial, prod
from random import Random

from .forms import numbers
from .grading import Problem


def _listed(values: Iterable[int]) -> str:
    return ", ".join(map(str, values))


def recurrence(rng: Random) -> Problem:
    modulus, steps = rng.choice((11, 13, 17, 19, 23)), rng.randint(2, 5)
    start, factor, offset = (rng.randint(2, 9) for _ in range(3))
    x = start
    for _ in range(steps):
        x = (factor * x + offset) % modulus
    text = f"x(0) = {start} and x(n+1) = ({factor} * x(n) + {offset}) mod {modulus}. What is x({steps})?"
    return Problem(text, str(x))


def fibonacci(rng: Random) -> Problem:
    modulus, place, terms = rng.randint(10, 19), rng.randint(5, 9), [rng.randint(1, 9), rng.randint(1, 9)]
    while len(terms) < place:
        terms.append(sum(terms[-2:]) % modulus)
    return Problem(
        f"A sequence starts {_listed(terms[:2])}. Each later term is the sum of the two before it, mod {modulus}. "
        f"What is term number {place}?",
        str(terms[-1]),
    )


def power(rng: Random) -> Problem:
    base, exponent, modulus = rng.randint(2, 9), rng.randint(10, 99), rng.choice((11, 13, 17, 19, 23))
    return Problem(f"What is {base}^{exponent} mod {modulus}?", str(pow(base, exponent, modulus)))


def arrangements(rng: Random) -> Problem:
    letters = "".join(rng.choices("ABCD", k=rng.randint(4, 7)))
    count = factorial(len(letters)) // prod(factorial(letters.count(letter)) for letter in "ABCD")
    return Problem(f"How many distinct orderings do the letters of {letters} have?", str(count))


def teams(rng: Random) -> Problem:
    adults, children = rng.randint(4, 8), rng.randint(4, 8)
    some_adults, some_children = rng.randint(2, 3), rng.randint(2, 3)
    return Problem(
        f"How many teams of {some_adults} adults and {some_children} children can be chosen "
        f"from {adults} adults and {children} children?",
        str(comb(adults, some_adults) * comb(children, some_children)),
    )


def _program(answer: int, *lines: str) -> Problem:
    return Problem("\n".join(("What does this Python print?", *lines)), str(answer))


def assignments(rng: Random) -> Problem:
    values = dict(zip("ab", rng.sample(range(2, 10), 2), strict=True))
    lines = ["a, b = {a}, {b}".format(**values)]
    for target in "aba":
        left, right = rng.sample("ab", 2)
        x, y, sign = values[left], values[right], rng.choice("+-*")
        values[target] = {"+": x + y, "-": x - y, "*": x * y}[sign]
        lines.append(f"{target} = {left} {sign} {right}")
    return _program(values["a"], *lines, "print(a)")


def loop(rng: Random) -> Problem:
    start, stop, divisor = rng.randint(1, 4), rng.randint(7, 12), rng.randint(2, 4)
    total = sum(i for i in range(start, stop) if i % divisor)
    lines = ("s = 0", f"for i in range({start}, {stop}):", f"    if i % {divisor}:", "        s += i", "print(s)")
    return _program(total, *lines)


def aliasing(rng: Random) -> Problem:
    items, place, value, copies = rng.sample(range(1, 10), 3), rng.randrange(3), rng.randint(10, 20), rng.random() < 0.5
    total = sum(items) + (0 if copies else value - items[place])
    return _program(total, f"a = {items}", "b = a[:]" if copies else "b = a", f"b[{place}] = {value}", "print(sum(a))")


def bubble_pass(rng: Random) -> Problem | None:
    before = rng.sample(range(1, 10), rng.randint(5, 6))
    after = list(before)
    for i in range(len(after) - 1):
        after[i : i + 2] = sorted(after[i : i + 2])
    text = f"What is the list {_listed(before)} after one left-to-right pass of an ascending bubble sort?"
    return None if after in (before, sorted(before)) else Problem(text, _listed(after), numbers)


def stack(rng: Random) -> Problem | None:
    held: list[int] = []
    steps = []
    for value in rng.sample(range(1, 10), 8):
        pops = bool(held) and rng.random() < 0.4
        held = held[:-1] if pops else [*held, value]
        steps.append("pop" if pops else f"push {value}")
    text = f"On an empty stack: {', '.join(steps)}. List what is left, from bottom to top."
    return Problem(text, _listed(held), numbers) if 2 <= len(held) <= 4 else None
