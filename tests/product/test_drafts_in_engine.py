"""Drafts change how many calls a reply takes, and nothing else."""

import random

import pytest
import tiny

from norn.scripts.common.loading import load_norn, load_tokenizer
from norn.scripts.common.prompts import encode_chat
from norn.scripts.engine.drafts import DRAFT, LONGEST_MATCH, SHORTEST_MATCH, Drafter
from norn.scripts.engine.events import Settings
from norn.scripts.engine.pictures import Prompt
from norn.scripts.engine.scheduler import Engine


def plainly_drafted(text):
    for matched in range(LONGEST_MATCH, SHORTEST_MATCH - 1, -1):
        for end in range(len(text) - DRAFT, matched - 1, -1):
            if text[end - matched : end] == text[-matched:]:
                return text[end : end + DRAFT]
    return []


@pytest.mark.parametrize("seed", range(20))
def test_a_draft_is_what_followed_the_longest_and_latest_match(seed):
    draw = random.Random(seed)
    prompt, reply = draw.choices(range(1 + seed % 3), k=draw.randint(1, 60)), []
    drafter = Drafter(prompt, None)
    for _ in range(30):
        reply += draw.choices(range(1 + seed % 3), k=draw.randint(1, 4))
        assert drafter.draft(reply) == plainly_drafted(prompt + reply)


def test_no_draft_holds_a_picture_and_wrong_drafts_become_rarer():
    assert Drafter([1, 2, 3, 4, 9, 9, 7], 9).draft([1, 2, 3]) == []
    drafter = Drafter([1, 2, 3, 4, 5, 6, 7, 8, 9], None)
    assert drafter.draft([1, 2, 3]) == [4, 5, 6]
    drafter.learn(0)
    assert (drafter.draft([1, 2, 3, 4]), drafter.draft([1, 2, 3, 4, 5])) == ([], [6, 7, 8])


def reply_and_calls(model, tokenizer, prompt, settings, drafts):
    engine, calls = Engine(model, tokenizer), []
    engine.drafts = drafts
    with model.model.norm.register_forward_hook(lambda *_: calls.append(1)):
        *_, done = engine.generate(Prompt(prompt), settings)
    return done, len(calls), engine.snapshots.longest_prefix(Prompt(prompt + done.tokens).key())


@pytest.mark.parametrize("max_tokens", range(21, 25))
def test_sampled_replies_and_their_snapshots_are_the_same(max_tokens):
    model, bias = tiny.model(), {40: 30.0, 41: 28.0}  # two tokens, so that many drafts are right and many wrong
    settings, prompt = Settings(max_tokens, temperature=1, seed=max_tokens, logit_bias=bias), [40] * 9 + [41, 40, 40]
    (ours, calls, kept), (theirs, plain_calls, plain_kept) = (
        reply_and_calls(model, tiny.tokenizer(), prompt, settings, drafts) for drafts in (True, False)
    )
    assert ours.tokens == theirs.tokens and calls < plain_calls
    assert (kept.length, kept.cache.archives) == (len(prompt) + max_tokens - 1, plain_kept.cache.archives)
    tiny.assert_same_state(kept.cache, plain_kept.cache)


def test_the_demo_model_quotes_in_under_half_of_the_calls(demo_folder):
    model, tokenizer = load_norn(str(demo_folder), "cpu", "float32"), load_tokenizer(str(demo_folder))
    text = (
        "The harbour at Kirkwall was closed for nine days, after a trawler lost its rudder and struck the north pier."
    )
    prompt = encode_chat(tokenizer, [{"role": "user", "content": f"Repeat this text exactly:\n\n{text}"}])
    (ours, calls, _), (theirs, plain_calls, _) = (
        reply_and_calls(model, tokenizer, prompt, Settings(40, temperature=0), drafts) for drafts in (True, False)
    )
    assert ours.tokens == theirs.tokens and text in ours.content
    assert calls < plain_calls / 2
