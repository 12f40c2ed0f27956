"""Questions from reasoning-gym's generators, worded briefly. Each function gives None for a draw that is unfit."""

import re
from collections.abc import Callable
from random import Random
from string import ascii_lowercase, ascii_uppercase
from typing import Any

from reasoning_gym import create_dataset

from .forms import list_of, numbers, word
from .grading import Problem

# The generator's own lists hold names, such as Sky, that do not tell a sister from a brother.
MEN = ["James", "John", "Robert", "David", "Thomas", "Peter", "Daniel", "George", "Henry", "Edward"]
WOMEN = ["Mary", "Linda", "Susan", "Sarah", "Emma", "Anna", "Alice", "Lucy", "Grace", "Helen"]
# Not nieces, nephews or in-laws: the generator gives those the other person's sex or role.
RELATIONS = ("grandmother", "brother", "daughter", "uncle", "sister", "grandfather", "son", "mother")


class GymTask:
    """One entry of a generator."""

    def __init__(self, name: str, rng: Random, **config: Any) -> None:
        self.dataset = create_dataset(name, seed=rng.getrandbits(32), size=1, **config)
        self.entry = self.dataset[0]
        self.question, self.answer, self.facts = (self.entry[key] for key in ("question", "answer", "metadata"))

    def verifier(self, separator: str) -> Callable[[str], bool]:
        """The generator's verifier for a list. Only full marks count."""
        return lambda value: self.dataset.score_answer(value.replace(", ", separator), self.entry) == 1


def star_path(rng: Random) -> Problem:
    drawn = GymTask("path_star", rng, node_range=26, degree=3, min_path_length=2, max_path_length=4)
    task = drawn.question.strip().splitlines()[-1]
    edges = " ".join("-".join(ascii_uppercase[int(n)] for n in edge) for edge in re.findall(r"\|(\d+) (\d+)", task))
    path = [ascii_uppercase[node] for node in drawn.facts["goal_path"]]
    text = f"A graph has the edges {edges}. List the nodes on the path from {path[0]} to {path[-1]}, ends included."
    return Problem(text, ", ".join(path), list_of(*ascii_lowercase))


def grid_path(rng: Random) -> Problem | None:
    drawn = GymTask("shortest_path", rng, min_rows=4, max_rows=4, min_cols=4, max_cols=4, p_blocked=0.3)
    if not 3 <= len(moves := drawn.facts["solution"]) <= 7:
        return None
    grid = "\n".join(" ".join(row) for row in drawn.facts["matrix"])
    text = f"{grid}\nList the moves (up, down, left, right) of a shortest path from * to # that avoids every X."
    return Problem(text, ", ".join(moves), list_of("up", "down", "left", "right"), drawn.verifier(" "))


def relation(rng: Random) -> Problem:
    drawn = GymTask(
        "family_relationships", rng, min_family_size=6, max_family_size=10, male_names=MEN, female_names=WOMEN
    )
    story, facts = drawn.question.partition("\n")[0], drawn.facts
    return Problem(f"{story} In one word, what is {facts['person1']} to {facts['person2']}?", drawn.answer, word)


def siblings(rng: Random) -> Problem | None:
    drawn = GymTask("aiw", rng, task_type_weights=[1, 0, 0], max_entities=9)
    # One of the two templates asks about the brother of someone who was never introduced.
    introduced = drawn.question.count(drawn.question.split()[0]) == 2
    return Problem(drawn.question, drawn.answer) if introduced and " 1 " not in drawn.question else None


def coins(rng: Random) -> Problem | None:
    drawn = GymTask("coin_flip", rng, min_trials=3, max_trials=8)
    answer = "{numerator}/{denominator}".format(**drawn.facts["rational"])
    return Problem(f"{drawn.question} Give a fraction.", answer) if drawn.facts["k_heads"] > 1 else None


def dice(rng: Random) -> Problem:
    drawn = GymTask("dice", rng, num_dice=2, max_dice_size=rng.randint(6, 12))
    first, second = re.findall(r"d(\d+)", drawn.facts["puzzle"]["dice_str"])
    return Problem(
        f"Two fair dice are numbered 1 to {first} and 1 to {second}. "
        f"What is the probability of a total of {drawn.facts['puzzle']['target']} or more? Give a fraction.",
        drawn.answer,
    )


def gcd(rng: Random) -> Problem | None:
    drawn = GymTask("gcd", rng, min_value=20, max_value=500)
    text = "What is the greatest common divisor of {} and {}?".format(*drawn.facts["numbers"])
    return Problem(text, drawn.answer) if 3 < drawn.facts["result"] < min(drawn.facts["numbers"]) else None


def lcm(rng: Random) -> Problem | None:
    drawn = GymTask("lcm", rng, min_value=4, max_value=60)
    text = "What is the least common multiple of {} and {}?".format(*drawn.facts["numbers"])
    return Problem(text, drawn.answer) if drawn.facts["result"] > max(drawn.facts["numbers"]) else None


def prime_factors(rng: Random) -> Problem | None:
    drawn = GymTask("prime_factorization", rng, min_value=12, max_value=500)
    if not 2 <= len(factors := drawn.facts["factors"]) <= 5:
        return None
    text = f"List the prime factors of {drawn.facts['number']}, each as often as it occurs."
    return Problem(text, ", ".join(map(str, factors)), numbers, drawn.verifier("\u00d7"))


def prime_count(rng: Random) -> Problem:
    drawn = GymTask("count_primes", rng, max_n=120)
    return Problem("How many primes are there from {start} to {end}, inclusive?".format(**drawn.facts), drawn.answer)


def base_change(rng: Random) -> Problem:
    drawn = GymTask("base_conversion", rng, max_base=10, min_value=11, max_value=200)
    text = "Convert {source_repr} from base {source_base} to base {target_base}. Give only the digits."
    return Problem(text.format(**drawn.facts), drawn.answer)


def knights(rng: Random) -> Problem:
    drawn = GymTask("knights_knaves", rng, n_people=3)
    truthful, lying = (str(drawn.facts["knight_knave_terms"][role]) for role in ("knight", "knave"))
    text = "{} Write {} or {} for each of the three, in order.".format(
        drawn.question.partition(" So who is")[0], truthful, lying
    )
    roles = [truthful if honest else lying for honest in drawn.facts["solution"]]
    return Problem(text, ", ".join(roles), list_of(truthful, lying))


def _calculation(name: str, rng: Random, **config: int) -> Problem:
    drawn = GymTask(name, rng, **config)
    return Problem(f"What is {drawn.facts['expression']}?", drawn.answer)


def sums(rng: Random) -> Problem:
    return _calculation("chain_sum", rng, max_terms=4, max_digits=4)


def products(rng: Random) -> Problem:
    return _calculation("products", rng, max_digits=4)


def decimals(rng: Random) -> Problem:
    return _calculation("decimal_chain_sum", rng, max_terms=3, max_digits=2, max_decimal_places=3)
