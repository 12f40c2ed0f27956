"""The suite's questions: their answers, worked out again from their text alone, and how replies are graded."""

import json
import math
import random
import re
from collections import Counter
from fractions import Fraction
from itertools import combinations, count, permutations, product

import networkx as nx
import pytest
import sympy

from norn.scripts.common.jobs import digest
from norn.scripts.lab.eval.reasoning import GROUPS, forms, gym, published
from norn.scripts.lab.eval.reasoning.grading import ModelReply, Problem, grade
from norn.scripts.lab.eval.reasoning.prompting import Prompting
from norn.scripts.lab.eval.reasoning.suite import TASKS, build_suite

ARC = {
    "question": "Which?",
    "choices": {"text": ["ice", "hot steam.", "B"], "label": ["1", "2", "3"]},
    "answerKey": "2",
}


def write_lines(path, records):
    path.write_text("".join(json.dumps(record) + "\n" for record in records))
    return str(path)


@pytest.fixture(scope="module")
def sources(tmp_path_factory):
    folder = tmp_path_factory.mktemp("published")
    sums = [{"question": f"Add 1000 to {n}.", "answer": f"It is 7.\n#### {n + 1000:,}"} for n in range(80)]
    choices = [{**ARC, "question": f"Which, {n}?", "answerKey": "12"[n % 2]} for n in range(80)]
    return write_lines(folder / "gsm8k.jsonl", sums), write_lines(folder / "arc.jsonl", choices)


@pytest.fixture(scope="module")
def suite(sources):
    return build_suite(0, GROUPS, *sources)


def of_task(suite, task):
    return [case.question for case in suite if case.name.split()[0] == task]


def verdict(question, reply):
    return grade(question, ModelReply(reply))[1]


def test_a_thousand_different_questions_and_any_prefix_is_even(suite):
    assert len(suite) == len({case.name for case in suite}) == len({case.question.text for case in suite}) == 1000
    for limit in (15, 100, 1000):
        sizes = Counter(case.group for case in suite[:limit])
        assert len(sizes) == 15 and max(sizes.values()) - min(sizes.values()) <= 1


def test_a_seed_gives_the_same_questions_in_every_process(suite):
    """Each process hashes strings differently. If this must change, results/reasoning.json must be measured again."""
    assert digest([(case.name, case.question.text, case.question.answer) for case in suite]) == "4a4117cc7ece"


def test_a_group_does_not_depend_on_the_others_and_another_seed_is_no_shift(suite):
    def texts(cases):
        return [case.question.text for case in cases if case.group == "graphs"]

    assert texts(build_suite(0, ["graphs"], "unread", "unread")) == texts(suite)
    assert not set(texts(build_suite(1, ["graphs"], "unread", "unread"))) & set(texts(suite))


def integers(text):
    return list(map(int, re.findall(r"\d+", text)))


def from_numbers(solve):
    return lambda text: solve(*integers(text))


def printed(text):
    lines = []
    exec(text.partition("\n")[2], {"print": lines.append})
    return lines[0]


def calculated(text):
    return eval(re.sub(r"[\d.]+", r"Fraction('\g<0>')", text.removeprefix("What is ").rstrip("?")))


def star_path(text):
    graph = nx.Graph(re.findall(r"(\w)-(\w)", text))
    (path,) = nx.all_simple_paths(graph, *re.search(r"from (\w) to (\w)", text).groups())
    return path


def grid_paths(text):
    cells = {(y, x): cell for y, row in enumerate(text.splitlines()[:-1]) for x, cell in enumerate(row.split())}
    graph = nx.grid_2d_graph(4, 4).subgraph(place for place in cells if cells[place] != "X")
    places = {cell: place for place, cell in cells.items()}
    names = {(-1, 0): "up", (1, 0): "down", (0, -1): "left", (0, 1): "right"}
    paths = nx.all_shortest_paths(graph, places["*"], places["#"])
    return [[names[b[0] - a[0], b[1] - a[1]] for a, b in nx.utils.pairwise(path)] for path in paths]


def relation(text):
    parents = {}
    for *couple, children in re.findall(r"(\w+) is married to (\w+)\. They have [a-z ]+ called ([^.]+)", text):
        parents |= dict.fromkeys(re.findall(r"[A-Z]\w+", children), frozenset(couple))
    one, other = re.search(r"what is (\w+) to (\w+)", text).groups()
    own, theirs = parents.get(one, set()), parents.get(other, set())
    grandparents = {name for parent in theirs for name in parents.get(parent, ())}
    holds = {
        ("father", "mother"): one in theirs,
        ("son", "daughter"): other in own,
        ("brother", "sister"): own & theirs,
        ("grandfather", "grandmother"): one in grandparents,
        ("uncle", "aunt"): own & grandparents and one not in theirs,
    }
    (words,) = (words for words in holds if holds[words])
    return words[one in gym.WOMEN]


def knights(text):
    truthful, lying = re.search(r"Write (\w+) or (\w+)", text).groups()
    introduction = re.search(r"inhabitants: (\w+), (\w+), and (\w+)\.", text)
    names, claim = introduction.groups(), r"(\w+) is an? (\w+)"
    said = re.findall(rf"(if )?{claim}(?: (and|or|then|if and only if) {claim})?", text[introduction.end() :])
    joins = {"": lambda a, _: a, "and": min, "or": max, "then": lambda a, b: a <= b, "if and only if": bool.__eq__}

    def fits(roles):
        role = dict(zip(names, roles, strict=True))
        truths = [joins[join](role[a] == x, role.get(b) == y) for _, a, x, join, b, y in said]
        return truths == [own == truthful for own in roles]

    (roles,) = filter(fits, product((truthful, lying), repeat=3))
    return list(roles)


def syllogism(text):
    """Searches for a counterexample among sets of three individuals, which is as many as the statements can need."""
    statements = re.findall(r"(all|no|some) (\w+) are (not )?(\w+)", text.lower())
    terms = sorted({term for _, a, _, b in statements for term in (a, b)})
    for members in product(range(8), repeat=3):
        sets = dict(zip(terms, members, strict=True))
        truths = [
            bool(sets[a] & (~sets[b] if negated or word == "all" else sets[b])) == (word == "some")
            for word, a, negated, b in statements
        ]
        if truths == [True, True, False]:
            return "no"
    return "yes"


def intervention(text):
    graph = nx.DiGraph(re.findall(r"(\w) causes (\w)", text))
    return "yes" if nx.has_path(graph, *re.findall(r"change (\w)", text)) else "no"


def elimination(text):
    people, pets = re.findall(r"[A-Z]\w+", text)[:3], re.findall(r"\ba (\w+)", text)[1:]
    ways = [dict(zip(pets, owners, strict=True)) for owners in permutations(people)]
    (owner,) = {way[text.split()[-1][:-1]] for way in ways if not any(f"{way[p]} has no {p}" in text for p in pets)}
    return owner


def banned_letters(text):
    (left,) = (word for word in text[:-1].split(": ")[1].split(", ") if not set(word) & set(re.findall('"(.)"', text)))
    return left


def letter_analogy(text):
    """Each letter of the result comes from one place, moved along the alphabet by one amount."""
    a, b, c, d, asked = re.fullmatch(r"(\w+) \w+ (\w+), and (\w+) \w+ (\w+)\. What does (\w+) become\?", text).groups()
    rules = [
        lambda word, order=order, steps=steps: "".join(chr(ord(word[i]) + n) for i, n in zip(order, steps, strict=True))
        for order in permutations(range(4))
        for steps in product((0, 1), repeat=4)
    ]
    (answer,) = {rule(asked) for rule in rules if (rule(a), rule(c)) == (b, d)}
    return answer


def recurrence(_, x, __, factor, offset, modulus, steps):
    return (factor**steps * x + offset * sum(factor**n for n in range(steps))) % modulus


def bubble_pass(*values):
    return [min(max(values[: n + 1]), values[n + 1]) for n in range(len(values) - 1)] + [max(values)]


def stack(text):
    held = []
    for value in re.findall(r"push (\d)|pop", text):
        held.append(value) if value else held.pop()
    return held


def coins(text):
    heads, flips = integers(text)
    totals = map(sum, product((0, 1), repeat=flips))
    return Fraction(sum(n == heads or (n > heads and "at least" in text) for n in totals), 2**flips)


def dice(_, first, __, second, total):
    return Fraction(sum(a + b + 2 >= total for a in range(first) for b in range(second)), first * second)


SOLVERS = {
    "star_path": star_path,
    "grid_path": lambda text: grid_paths(text)[-1],
    "relation": relation,
    "siblings": from_numbers(lambda _, sisters: sisters + 1),
    "letter_analogy": letter_analogy,
    "recurrence": from_numbers(recurrence),
    "fibonacci": from_numbers(lambda a, b, m, n: (a * sympy.fibonacci(n - 2) + b * sympy.fibonacci(n - 1)) % m),
    "power": from_numbers(lambda base, exponent, modulus: base**exponent % modulus),
    "arrangements": lambda text: len(set(permutations(text.split()[-2]))),
    "teams": from_numbers(lambda a, b, m, n: len(list(product(combinations(range(m), a), combinations(range(n), b))))),
    "coins": coins,
    "dice": from_numbers(dice),
    "gcd": from_numbers(math.gcd),
    "lcm": from_numbers(math.lcm),
    "prime_factors": from_numbers(lambda n: sympy.factorint(n, multiple=True)[::-1]),
    "prime_count": from_numbers(lambda start, end: sum(map(sympy.isprime, range(start, end + 1)))),
    **dict.fromkeys(("assignments", "loop", "aliasing"), printed),
    "bubble_pass": from_numbers(bubble_pass),
    "stack": stack,
    "base_change": from_numbers(lambda n, old, new: "".join(map(str, sympy.ntheory.digits(int(str(n), old), new)[1:]))),
    "banned_letters": banned_letters,
    "banned_numbers": from_numbers(
        lambda floor, a, b, digit: next(
            n for n in count(floor + 1) if math.gcd(n, a * b) == 1 and str(digit) not in str(n)
        )
    ),
    "elimination": elimination,
    "intervention": intervention,
    "counterfactual": from_numbers(lambda rate, actual, paid, imagined: paid + rate * (imagined - actual)),
    "syllogism": syllogism,
    "knights": knights,
    "square_root": from_numbers(lambda n: math.isqrt(n) if math.isqrt(n) ** 2 == n else "impossible"),
    "spending": from_numbers(lambda held, a, b: held - a - b if held >= a + b else "impossible"),
    "triangle": from_numbers(lambda *s: sum(s) if all(a + b > c for a, b, c in permutations(s)) else "impossible"),
    **dict.fromkeys(("sums", "products", "decimals"), calculated),
}


@pytest.mark.parametrize(
    "task", sorted({task.__name__ for tasks in TASKS.values() for task in tasks} - {"word_analogy"})
)
def test_the_text_alone_gives_the_answer(suite, task):
    questions = of_task(suite, task)
    assert len(questions) >= 16
    for question in questions:
        solved = SOLVERS[task](question.text)
        written = " ".join(map(str, solved)) if isinstance(solved, list) else solved
        assert verdict(question, f"Answer: {written}") == "right", (question, solved)


def test_verifiers_take_every_right_answer_and_give_no_part_marks(suite):
    several = 0
    for question in of_task(suite, "grid_path"):
        paths = grid_paths(question.text)
        several += len(paths) > 1
        assert {verdict(question, ", ".join(path)) for path in paths} == {"right"}
        back = {"up": "down", "down": "up", "left": "right", "right": "left"}[paths[0][0]]
        assert verdict(question, ", ".join([paths[0][0], back, *paths[0]])) == "wrong"  # it arrives, but late
    assert several
    for question in of_task(suite, "prime_factors"):
        assert verdict(question, str(integers(question.text)[0])) == "wrong"


def test_echoes_hedges_and_substrings_never_score(suite):
    for case in suite:
        question, answer = case.question, case.question.answer
        others = (other.answer for other in of_task(suite, case.name.split()[0]))
        readable = (text for text in (*others, *re.findall(r"\w+", question.text)) if question.form(text))
        other = next(text for text in readable if not question.accepts(question.form(text)))
        assert verdict(question, answer) == verdict(question, f"So.\n**Answer:** {answer}.") == "right"
        assert verdict(question, other) == "wrong"
        for reply in (
            question.text,
            Prompting(False, 1, 1).messages(question.text)[0]["content"],
            f"Answer: {question.text}",
            f"Answer: {answer} or {other}",
            f"Answer: {other}, {answer}",
            f"Answer: not {answer}",
            f"{other}\n{answer}",
            f"Answer: {answer}\n{other}",
            f"Answer: {other}\nAnswer: {answer}",
            f"\\boxed{{{other}}} \\boxed{{{answer}}}",
            f"<think>Answer: {answer}</think>",
            f"{answer}11",
        ):
            assert verdict(question, reply) != "right", (case, reply)


def test_guessing_takes_the_best_blind_strategy_and_two_way_tasks_are_balanced(suite):
    for task in ("intervention", "syllogism", "square_root", "spending", "triangle", "gcd", "arc_easy"):
        cases = [case for case in suite if case.name.split()[0] == task]
        commonest = max(Counter(case.question.answer for case in cases).values())
        assert sum(case.guessing for case in cases) == commonest
        assert task == "arc_easy" or commonest <= math.ceil(len(cases) / 2)
    assert {case.guessing for case in suite if case.name.startswith("elimination")} == {1 / 3}


@pytest.mark.parametrize(
    ("reply", "given"),
    [
        ("1,250", "1250"),
        ("The answer is $1250.00.", "1250"),
        ("First 3, then 4.\n\n**Final Answer:**\n$$\\boxed{1{,}250}$$", "1250"),
        ("Answer: \\boxed{\\$1250 \\text{ dollars}}", "1250"),
        ("So it is \\(\\boxed{\\dfrac{6}{16}}\\), as we saw.", "3/8"),
        ("<think>Answer: 5</think>The answer is 6. No, wait.\nanswer: .375", "3/8"),
        ("Answer: \u221212\n\nThat is because 3 - 15 is negative.", "-12"),
        ("Answer: 25%", "25"),
        ("Answer: 12,50", None),
        ("Answer: 1250 thousand", None),
        ("Answer: 2*3", None),
        ("Answer: 2**3", None),
        ("Answer: 5!", None),
        ("Answer: 1/0", None),
        ("Answer: 1e999999999", None),
        ("Answer: __import__('os').getpid()", None),
        ("I get 1250 somewhere along the way", None),
        ("", None),
    ],
)
def test_reading_a_number(reply, given):
    assert grade(Problem("", "1250"), ModelReply(reply))[0] == given


def test_reading_a_choice():
    question = published.arc_question(published.Record("here", ARC))
    assert question.text == "Which?\nA. ice\nB. hot steam.\nC. B\nGive the letter."
    assert {verdict(question, reply) for reply in ("B", "(b)", "B. hot steam", "**B) Hot steam.**", "hot steam")} == {
        "right"
    }
    assert {verdict(question, reply) for reply in ("B. ice", "A, B", "Both", "steam", "D")} == {"unreadable"}


def test_a_reply_that_was_cut_off_is_not_read():
    assert grade(Problem("", "12"), ModelReply("Answer: 12", cut_off=True)) == (None, "cut off")


def test_any_reply_gets_a_verdict(suite):
    """At these lengths, a pattern that backtracks or an integer that is converted would not come back."""
    questions = list({case.name.split()[0]: case.question for case in suite}.values())
    pieces = ["answer", "Answer:", "answer is", "\\boxed{", "\\text{", "\\frac{1", "}", "9", "1,", " ", "\n", "*", "/"]
    pieces += ["<think>", "up ", "\u00d7", "\u00b2", "\u0663", "\ud800", "\0", "-", ".", "0"]
    for piece in pieces:
        assert verdict(questions[0], "Answer" + piece * 200_000) == "unreadable"
    rng = random.Random(0)
    for _ in range(300):
        reply = "".join(rng.choice(pieces) * rng.choice((1, 1, 1, 90)) for _ in range(rng.randint(1, 5)))
        assert {verdict(question, reply) for question in questions} <= {"right", "wrong", "unreadable"}
    assert forms.numbers("2 \u00d7 2 * 3 and 5") == "2, 2, 3, 5"


@pytest.mark.parametrize(
    ("group", "record", "message"),
    [
        ("word-problems", {"question": "Q", "answer": "#### many"}, 'line 1: "answer" must be a number'),
        ("word-problems", {"text": "Q"}, 'line 1 has no field "question"'),
        ("word-problems", {"question": "Q", "answer": "#### 1"}, "holds 1 different questions, and the suite takes 67"),
        ("science", {**ARC, "answerKey": "E"}, 'line 1 needs "choices"'),
        ("science", {**ARC, "choices": ["ice"]}, 'line 1 needs "choices"'),
    ],
)
def test_unfit_data_is_named(tmp_path, group, record, message):
    path = write_lines(tmp_path / "data.jsonl", [record])
    with pytest.raises(ValueError, match=message):
        build_suite(0, [group], path, path)
