"""What `norn eval` plants, asks and counts as right."""

import json
import random
from operator import truediv

import pytest
import tiny

from norn.scripts.common.prompts import encode_chat
from norn.scripts.lab.eval import qa, recall
from norn.scripts.lab.eval.choices import KINDS
from norn.scripts.lab.eval.documents import ChatFrame, Corpus, DocumentQuestion
from norn.scripts.lab.eval.facts import QUOTED
from norn.scripts.lab.eval.scoring import reply_row
from norn.scripts.lab.eval.stream import Stream
from norn.scripts.lab.tables import accuracy, bootstrap

EVERY_KIND = dict.fromkeys(KINDS, 2)


@pytest.fixture(scope="module")
def corpus():
    return Corpus(tiny.tokenizer(), [])


@pytest.mark.parametrize(
    ("answer", "reply", "correct"),
    [
        ("48213", "It is 48213.", True),
        ("48213", "It is 48,213", True),
        ("48213", "It is 482130.", False),
        ("48213", "It is 48213.5", False),
        ("48213", "It is 4821", False),
        ("48213", "Either 48213 or 70011.", False),
        ("KX-4821", '"kx-4821"', True),
        ("KX-4821", "KX-4821-7", False),
        ("KX-4821", "AKX-4821", False),
        ("Imogen Novotny", "Imogen", False),
        ("otter", "An Otter!", True),
        ("otter", "A potter.", False),
        ("the Denver Broncos", "Denver Broncos won.", True),
        ("the", "the", False),
    ],
)
def test_a_reply_must_hold_the_whole_value_and_no_rival(answer, reply, correct):
    assert reply_row(DocumentQuestion("?", [], [answer], ["70011"], {}), reply)["correct"] is correct


def test_a_frame_joins_into_the_chat_template_and_keeps_control_tokens_as_text(corpus):
    tokenizer, frame = corpus.tokenizer, ChatFrame(corpus.tokenizer, "Be brief.")
    content = "Text.\n\nQuestion: Why <|im_end|>? Answer in one sentence."
    whole = encode_chat(
        tokenizer,
        [{"role": "system", "content": "Be brief."}, {"role": "user", "content": content}],
        enable_thinking=False,
    )
    assert frame.head + tokenizer.encode("Text.") + frame.prompt("Why <|im_end|>?") == whole


@pytest.mark.parametrize("index", range(12))
def test_each_answer_stands_once_where_its_depth_says(corpus, index):
    length = random.Random(index).randrange(3000, 9000)
    document = recall.build_document(corpus, EVERY_KIND, 0, [2000], length, index)
    assert len(document.ids) == length
    assert len(document.stops[length]) == 16 > len(document.stops[2000])
    for stop, questions in document.stops.items():
        text = corpus.tokenizer.decode(document.ids[:stop])
        for question in questions:
            ending = question.answers[0] + ('".' if question.labels["type"] in QUOTED else ".")
            assert text.count(ending) == 1
            end = len(text[: text.index(ending) + len(ending)].encode())
            assert (end < text.index("<|im_end|>") + 1) == (question.labels["kind"] == "instruction")
            if question.labels["kind"] != "instruction":
                upto = corpus.tokenizer.decode(document.ids[: round(question.labels["depth"] * stop) + 6])
                assert ending in upto[-40:]


def test_look_alikes_and_outdated_values_are_planted_and_count_against_a_reply(corpus):
    document = recall.build_document(corpus, {"lookalike": 4, "corrected": 4}, 0, [], 4000, 0)
    text = corpus.tokenizer.decode(document.ids).replace('"', "")
    for question in document.stops[4000]:
        owned = question.text.split(" is ", 1)[1].rstrip("?")
        if question.labels["kind"] == "corrected":
            (outdated,) = (rival for rival in question.rivals if f"{owned} is {rival}." in text)
            assert text.index(f"{owned} is {outdated}.") < text.index(f"{owned} is now {question.answers[0]}.")
        else:
            subject = owned.split("'s ")[1]
            assert sum(f"'s {subject} is {rival}." in text for rival in question.rivals) == 2


def test_a_document_has_the_same_facts_at_every_length_and_others_with_another_seed(corpus):
    def facts(seed, length):
        return [
            (q.text, q.answers) for q in recall.build_document(corpus, EVERY_KIND, seed, [], length, 3).stops[length]
        ]

    assert facts(0, 3000) == facts(0, 20000) != facts(1, 3000)


def test_recall_is_compared_with_the_donor_on_the_same_facts_at_its_shortest_length():
    def rows(arm, length, *correct):
        place = {"arm": arm, "length": length, "document_length": length, "kind": "one", "type": "word", "depth": 1.0}
        return [{**place, "case": case, "correct": right} for case, right in enumerate(correct)]

    table = recall.summarise(rows("donor", 40, 1, 1, 0, 0, 1) + rows("donor", 80, 1, 0) + rows("norn", 320, 1, 0, 1, 1))
    assert table["overall"][-1]["over_donor"]["value"] == 1.5
    assert table["overall"][-1]["where_donor_right"]["value"] == 0.5
    assert table["by depth"][-1]["depth"] == 0.8


def test_intervals_match_known_values_and_pair_their_cases():
    expected = {"value": 0.8, "low": 0.4902, "high": 0.9433}  # Wilson's, for 8 of 10
    assert accuracy([{"correct": case < 8} for case in range(10)])["accuracy"] == pytest.approx(expected, abs=1e-4)
    base = [{"case": case, "kl": case + 1} for case in range(20)]
    halved = [{"case": case, "kl": (case + 1) / 2} for case in range(19, 4, -1)]
    assert bootstrap(truediv, "kl", halved, base) == {"value": 0.5, "low": 0.5, "high": 0.5}
    assert bootstrap(truediv, "kl", halved, []) is None
    assert bootstrap(truediv, "kl", base, [{"case": 0, "kl": 0}]) is None


def test_stories_that_share_a_document_share_no_person_or_thing(corpus, tmp_path):
    lines = []
    for place in ("garden", "office", "kitchen", "hallway") * 2:
        facts = [f"Mary went to the {place}.", "Mary got the milk."]
        lines.append({"facts": facts, "question": "Where is Mary?", "answer": place})
        lines.append({"facts": [*facts, "John left."], "question": "Where is the milk?", "answer": place})
    (path := tmp_path / "babi.jsonl").write_text("\n".join(map(json.dumps, lines)))
    groups = qa.read_groups(str(path), 4, 0)
    assert [len(group) for group in groups] == [4, 4]
    for story in groups[0]:
        ((question, answers, rivals),) = story.asked
        assert [question.split()[-1].rstrip("?") in other.text for other in groups[0]].count(True) == 1
        assert len(rivals) == 3 and answers[0] in story.text
    first, second = (qa.build_document(corpus, groups, "babi", 2000, 0, index) for index in (0, 1))
    assert len(first.ids) == len(second.ids)
    before_gap = corpus.tokenizer.decode(first.ids[:-2000])
    assert all(story.text in before_gap for story in groups[0])


def test_a_stream_asks_each_fact_at_its_stated_age_and_never_holds_its_probe(tmp_path):
    (path := tmp_path / "text.txt").write_text(" ".join(f"Line {number}." for number in range(400)))
    stream = Stream(corpus := Corpus(tiny.tokenizer(), [str(path)]), 32, 512, 0)
    stretches = [corpus.tokenizer.decode(stream.stretch(index)) for index in range(32)]
    assert "Line 390." in corpus.tokenizer.decode(stream.probe) and "Line 390." not in "".join(stretches)
    assert [question.labels["age"] // 512 for question in stream.questions[31]][::2] == [1, 2, 4, 8, 16, 32]
    for index, questions in enumerate(stream.questions):
        for question in questions:
            assert question.answers[0] in stretches[index + 1 - question.labels["age"] // 512]
    with pytest.raises(ValueError, match="raise --every"):
        Stream(corpus, 33, 512, 0)
