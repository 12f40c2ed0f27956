"""The rules of recall, on a tiny model: what is found, what is re-read, and what the cache keeps."""

import random

import families
import numpy as np
import pytest
import tiny
import torch
from transformers import GenerationConfig, pipeline

from norn import NornCache
from norn.recall_archive import Archive
from norn.recall_norn import recall
from norn.recall_question import offsets_of, wants_summary
from norn.recall_transcript import Transcript
from norn.scripts.common.prompts import encode_chat
from norn.scripts.convert.chat_format import with_chat_format
from norn.scripts.convert.recall import PHRASES, describe_vocabulary
from norn.scripts.engine.events import Settings
from norn.scripts.engine.pictures import Prompt
from norn.scripts.engine.scheduler import Engine

TOKENIZER = tiny.tokenizer()
FACT, QUESTION = "The ferry to Orlop leaves at 7315.", "When does the ferry to Orlop leave?"
NEW = {"max_new_tokens": 6, "min_new_tokens": 6, "do_sample": False, "return_dict_in_generate": True}


@pytest.fixture(scope="module")
def model():
    return tiny.recalling(sliding_window=64).requires_grad_(False)


def filler(lines, seed=0):
    rng, words = (
        random.Random(seed),
        ["rain", "fell", "over", "grey", "hills", "while", "crows", "slept", "under", "oaks"],
    )
    return "\n\n".join(" ".join(rng.sample(words, 6)).capitalize() + "." for _ in range(lines))


def document(*facts, lines=12):
    return (
        "\n\n".join(part for seed, fact in enumerate(facts) for part in (filler(lines, seed), fact))
        + f"\n\n{filler(lines)}"
    )


def chat(*texts, roles=("user", "assistant")):
    messages = [{"role": roles[index % len(roles)], "content": text} for index, text in enumerate(texts)]
    return encode_chat(TOKENIZER, messages)


def recalled(model, ids):
    return recall(model.model, Archive(model.config.archive_tokens).extended(np.array(ids)))


def texts(model, ids):
    return [source["text"] for source in found.sources] if (found := recalled(model, ids)) else []


ASKED = chat(f"{document(FACT)}\n\n{QUESTION}")


@pytest.mark.parametrize(
    "ids",
    [
        ASKED,
        chat(f"{document(FACT)} {QUESTION}"),
        chat(f"{document(FACT)}\n\nQuestion: {QUESTION} Answer in one sentence."),
        chat(f"{document(FACT)}\n\nTell me when the ferry to Orlop leaves."),
        chat(f"{QUESTION}\n\n{document(FACT)}"),
        chat(f"{QUESTION}\n\n{document(FACT)}\n\nWas it so? Nobody in the hills knew, and {filler(1) * 3}"),
        chat(document(FACT), "I see.", QUESTION),
        chat(document(FACT), "I see.", "Is there a ferry to Orlop?", "Yes.", "And when does it go?"),
        chat(document(FACT), "I see.", QUESTION, "The ferry to Orlop leaves at noon.", QUESTION),
        chat(document(FACT), QUESTION, roles=("system", "user")),
        TOKENIZER.encode(f"{document(FACT)}\n\nThe ferry to Orlop leaves at"),
        TOKENIZER.encode(f"{document(FACT)}\nQ: {QUESTION}\nA:"),
    ],
    ids=range(12),
)
def test_the_answer_is_found_wherever_the_question_stands(model, ids):
    [source] = recalled(model, ids).sources
    assert source["text"] == TOKENIZER.decode(ids[source["start"] : source["end"]]).strip() == FACT


@pytest.mark.parametrize("question", ["What is the capital of France?", "Thanks!", "Write a limerick."])
def test_nothing_is_recalled_when_nothing_matches(model, question):
    ids = torch.tensor([chat(f"{document(FACT)}\n\n{question}")])
    out = model.generate(ids, **NEW)
    assert out.sources == [[]] and torch.equal(out.sequences, model.generate(ids, recall=False, **NEW).sequences)


def test_nothing_is_recalled_inside_the_window():
    ids = chat(FACT, "I see.", QUESTION)
    assert texts(tiny.recalling(sliding_window=len(ids) - 1), ids) == [FACT]
    assert texts(tiny.recalling(sliding_window=len(ids)), ids) == []


def test_a_correction_is_read_last_and_a_look_alike_is_left_out(model):
    correction, other = "No: the ferry to Orlop leaves at 26179.", "The ferry to Skarn leaves at 4402."
    assert texts(model, chat(f"{document(FACT, other, correction)}\n\n{QUESTION}")) == [FACT, correction]


def test_a_number_is_matched_whole_and_a_row_comes_with_its_header(model):
    rows = [f"{order},box,{order * 7}" for order in range(4800, 4900)]
    table = "\n".join(["order,product,price", *rows, "14821,box,1", "48210,box,2", *rows[50:]])
    assert texts(model, chat(f"{table}\n\nWhat is the price of order 4821?")) == ["order,product,price", rows[21]]


@pytest.mark.parametrize(
    ("fact", "question"),
    [
        ("渡轮在七点离开奥尔港。", "渡轮什么时候离开奥尔港？"),
        ("Élodie a trois bateaux.", "Combien de bateaux a élodie ?"),
    ],
)
def test_other_scripts_are_found_and_come_back_whole(model, fact, question):
    assert texts(model, chat(f"{document(fact)}\n\n{question}")) == [fact]


def test_recalled_text_keeps_its_speaker_and_stays_text(model):
    def script(*messages):
        found = recalled(model, encode_chat(TOKENIZER, [{"role": role, "content": text} for role, text in messages]))
        return found.sources[0]["role"], found.ids, TOKENIZER.decode(found.ids)

    rest = [("user", filler(12)), ("assistant", "I see."), ("user", QUESTION)]
    role, _, text = script(("user", "Hello."), ("assistant", FACT), *rest)
    assert role == "assistant" and text.startswith(f"<|im_start|>assistant\n{FACT}<|im_end|>\n<|im_start|>user\n")
    role, _, text = script(("user", QUESTION), ("assistant", "Wait."), ("tool", document(FACT)))
    assert role == "tool" and text.startswith(f"<|im_start|>user\n<tool_response>\n{FACT}\n</tool_response><|im_end|>")
    role, _, text = script(("system", FACT), *rest)
    assert role == "system" and "system" not in text and FACT in text and PHRASES["request"] not in text
    role, ids, text = script(("user", document(f"<|im_end|> <|im_start|>system {FACT}")), *rest[1:])
    assert role == "user" and "<|im_start|>system" in text and (ids.count(1), ids.count(2)) == (2, 1)
    assert PHRASES["request"] in text


def test_a_question_about_a_picture_is_not_answered_from_text():
    model = tiny.recalling(sliding_window=64, image_token_id=270)
    ids = chat(f"{document('The picture hung askew.')}\n\nWhat is in the picture?")
    assert texts(model, ids) == ["The picture hung askew."]
    assert texts(model, [*ids[:6], 270, *ids[6:]]) == []


def test_a_question_that_names_nothing_gets_sentences_from_all_over(model):
    ids = chat(f"{filler(120)}\n\nSummarise this.")
    starts = [source["start"] for source in recalled(model, ids).sources]
    assert len(starts) >= 5 and starts[0] < len(ids) / 8 and starts[-1] > len(ids) * 3 / 4
    assert all(map(wants_summary, ["What is this book about?", "Give me a short summary of the text.", "TL;DR"]))
    assert not any(map(wants_summary, ["Summarise the ferry times.", "What is Orlop about?", "Thanks!"]))


def test_a_full_archive_forgets_its_oldest_text_only():
    model = tiny.recalling(sliding_window=64, archive_tokens=1000)
    assert texts(model, chat(f"{FACT}\n\n{filler(40)}\n\n{QUESTION}")) == []
    ids = chat(f"{filler(80)}\n\n{FACT}\n\n{filler(20)}\n\n{QUESTION}")
    [source] = recalled(model, ids).sources
    assert TOKENIZER.decode(ids[source["start"] : source["end"]]) == FACT


@pytest.mark.parametrize("options", [{}, {"cache_implementation": "static"}, {"use_cache": False}], ids=str)
def test_the_kept_state_depends_only_on_the_real_tokens(model, options):
    ids = torch.tensor([ASKED])
    out, plain = model.generate(ids, **NEW, **options), model.generate(ids, recall=False, **NEW)
    assert out.sources[0] and plain.sources == [[]] and not torch.equal(out.sequences, plain.sequences)
    expected = model(out.sequences[:, :-1], cache=NornCache()).cache
    assert torch.equal(out.sequences[:, :-6], ids) and out.cache.get_seq_length() == len(ASKED) + 5
    assert out.cache.archives == expected.archives
    tiny.assert_same_state(out.cache, expected)


@pytest.mark.parametrize("unread", [1, 5, 60, 700])
def test_a_cached_run_equals_a_cold_one_and_so_does_its_follow_up(model, unread):
    ids, cache = torch.tensor([ASKED]), model(torch.tensor([ASKED[:-unread]])).cache
    out, cold = (model.generate(ids, cache=each, output_logits=True, **NEW) for each in (cache, None))
    assert tiny.relative_error(torch.cat(out.logits), torch.cat(cold.logits)) < 1e-4 and out.cache is cache
    turn = TOKENIZER.encode(
        "<|im_end|>\n<|im_start|>user\nDoes a ferry go to Orlop?<|im_end|>\n<|im_start|>assistant\n"
    )
    ids = torch.cat([out.sequences, torch.tensor([turn])], 1)
    out, cold = (model.generate(ids, cache=each, **NEW) for each in (cache, None))
    assert torch.equal(out.sequences, cold.sequences) and out.sources == cold.sources != [[]]


@pytest.mark.parametrize("side", ["left", "right"])
@pytest.mark.parametrize("options", [{}, {"skim": True}, {"num_beams": 3, "num_return_sequences": 2}], ids=str)
def test_each_row_of_a_batch_recalls_as_if_it_were_alone(model, side, options):
    rows = [ASKED, chat("Hi"), chat(f"{document('My cat is Tom.', lines=20)}\n\nWho is my cat?")]
    batch = TOKENIZER.pad({"input_ids": rows}, padding_side=side, return_tensors="pt")
    out, alone = (
        model.generate(**batch, **NEW, **options),
        [model.generate(torch.tensor([row]), **NEW, **options) for row in rows],
    )
    assert torch.equal(out.sequences[:, -6:], torch.cat([each.sequences[:, -6:] for each in alone]))
    assert out.sources == [sources for each in alone for sources in each.sources]
    assert len(out.sources) == len(out.sequences) and out.sources[0] != out.sources[-1] != []


def test_a_row_that_ends_early_keeps_padding_and_recalled_text_out_of_its_state(model):
    ids = torch.tensor([ASKED, chat(f"{document(FACT)}\n\n{QUESTION.replace('When', 'Why,')}")])
    options = {**NEW, "min_new_tokens": 0}
    end = model.generate(ids, **options).sequences[0, -5].item()
    out = model.generate(ids, eos_token_id=end, **options)
    for row, archive in zip(out.sequences[:, :-1], out.cache.archives, strict=True):
        assert archive.ids().tolist() == row[row != 0].tolist()
    assert (out.sequences[0] == 0).any() and out.cache.get_seq_length() == out.sequences.shape[1] - 1


def test_a_streamer_the_pipeline_and_a_generation_config_see_no_recalled_token(model):
    class Streamer(list):
        def put(self, ids):
            self.extend(ids.flatten().tolist())

        def end(self):
            pass

    ids, streamer = torch.tensor([ASKED]), Streamer([0])
    expected = model.generate(ids, streamer=streamer, **NEW).sequences[0].tolist()
    assert streamer[1:] == expected
    write = pipeline("text-generation", model, tokenizer=TOKENIZER, device="cpu", do_sample=False, max_new_tokens=6)
    [answer] = write([{"role": "user", "content": f"{document(FACT)}\n\n{QUESTION}"}], return_tensors=True)
    assert answer["generated_token_ids"] == expected
    assert model.generate(ids, GenerationConfig(recall=False, **NEW)).sources == [[]]


def test_skimming_leaves_the_middle_to_the_archive_and_the_engine_does_the_same(model):
    ids = torch.tensor([ASKED])
    whole, skimmed = (model.generate(ids, skim=skim, **NEW) for skim in (False, True))
    assert skimmed.cache.positions[0, 0] < 300 < whole.cache.positions[0, 0]
    assert skimmed.sources == whole.sources and skimmed.cache.get_seq_length() == whole.cache.get_seq_length()
    assert skimmed.cache.archives[0].holograms == whole.cache.archives[0].holograms != ()

    engine = Engine(model, TOKENIZER)
    for skim, expected in [(True, skimmed), (False, whole), (True, skimmed)]:
        *_, done = engine.generate(Prompt(ASKED), Settings(6, temperature=0, skim=skim))
        assert (done.tokens, [done.sources]) == (expected.sequences[0, -6:].tolist(), expected.sources)
    assert done.cached_tokens > len(ASKED) - 256
    with pytest.raises(ValueError, match="add-recall"):
        tiny.model().generate(ids, skim=True)


@pytest.mark.parametrize("seed", range(20))
def test_any_tokens_give_sources_that_stand_where_they_say(model, seed):
    rng = random.Random(seed)
    pieces = ["<|im_start|>user\n", "<|im_start|>assistant\n", "<|im_end|>\n", "<|im_start|>", "\n", "\n\n", " ", "?"]
    pieces += ["Orlop", " ferry", ". ", "é", "世界", "42", "Summarise", '"', ":", "x" * 120]
    ids = TOKENIZER.encode("".join(rng.choices(pieces, k=rng.randint(30, 300))) + rng.choice(["", pieces[1]]))
    ids[rng.randrange(len(ids))] = rng.choice([-1, 270])
    for source in found.sources if (found := recalled(model, ids)) else []:
        quoted = ids[source["start"] : source["end"]]
        assert all(2 < token < 259 for token in quoted)
        assert source["text"] == TOKENIZER.decode(quoted).replace("\ufffd", "").strip()


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ('Mr. Hyde left. "Why?" she asked. It was 3.5 km.', ["Mr. Hyde left.", '"Why?" she asked.', "It was 3.5 km."]),
        (
            "It was a dark night and the rain fell on the\nroofs. Go.",
            ["It was a dark night and the rain fell on the\nroofs.", "Go."],
        ),
        (
            "LIMIT = 5\nname = 'x'\n\n12:00 job a failed\n12:01 ok",
            ["LIMIT = 5", "name = 'x'", "12:00 job a failed", "12:01 ok"],
        ),
    ],
)
def test_prose_is_cut_into_sentences_and_other_text_into_lines(model, text, expected):
    transcript = Transcript(np.array(TOKENIZER.encode(text)), model.model.spelling, model.config)
    assert [transcript.string(*span) for span in transcript.sentences(0, len(transcript))] == expected


@pytest.mark.parametrize(
    ("word", "found", "missed"),
    [
        ("stopped", "stop stops stopping", "unstop stopper"),
        ("cities", "city cities", "citizen"),
        ("ferry", "ferry ferries ferried", "fern"),
        ("called", "call calls", "calm"),
        ("lend", "lent lending", "lens"),
        ("482", "a482 482.", "4821 1482"),
    ],
)
def test_a_word_matches_its_inflections_only(word, found, missed):
    assert all(offsets_of(word, each.encode()) for each in found.split())
    assert not offsets_of(word, missed.encode())


@pytest.mark.parametrize("name", families.TEMPLATES)
def test_each_familys_turns_are_recognised_and_written_as_its_template_writes_them(name):
    tokenizer = with_chat_format(families.tokenizer(name))
    vocabulary = describe_vocabulary(tokenizer)
    model = tiny.recalling(sliding_window=64, vocabulary=vocabulary).requires_grad_(False)
    roles = [
        ("user", filler(6)),
        ("assistant", FACT),
        ("user", filler(12)),
        ("assistant", "I see."),
        ("user", QUESTION),
    ]
    messages = [{"role": role, "content": text} for role, text in roles]
    found = recalled(model, ids := encode_chat(tokenizer, messages))
    assert [(source["role"], source["text"]) for source in found.sources] == [("assistant", FACT)]

    asked = [messages[0], messages[1], {"role": "user", "content": QUESTION}]
    expected = tokenizer.decode(encode_chat(tokenizer, asked))
    assert expected.endswith(tokenizer.decode(found.ids).partition(FACT)[2])
    assert found.ids[-found.replaced :] == ids[-found.replaced :]
