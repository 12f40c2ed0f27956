"""The generation core, on a tiny model in fp32."""

import random

import pytest
import tiny
import torch
from serving import user
from transformers import GenerationConfig

from norn.scripts.common.prompts import encode_chat
from norn.scripts.engine.events import Content, Done, Progress, Settings
from norn.scripts.engine.pictures import Prompt
from norn.scripts.engine.sampling import Sampler
from norn.scripts.engine.scheduler import STEPS_BETWEEN_PIECES, Engine, Job

GREEDY = Settings(max_tokens=12, temperature=0)


@pytest.fixture(scope="module")
def model():
    return tiny.model()


def make_engine(model, **options):
    engine = Engine(model, tiny.tokenizer(), **options)
    engine.piece = 16
    return engine


def run(engine, prompt, settings=GREEDY):
    *_, done = engine.generate(Prompt(prompt), settings)
    return done


def submit(engine, prompt, settings):
    events = []
    engine.waiting.append(job := Job(engine, Prompt(prompt), settings, events.append))
    return job, events


def prompt_of(length, seed=0):
    return tiny.ids(length, seed=seed)[0].tolist()


@pytest.mark.parametrize("length", [1, 16, 17, 100])
def test_greedy_equals_generate(model, length):
    expected = model.generate(tiny.ids(length), max_new_tokens=12, do_sample=False)[0, length:].tolist()
    assert run(make_engine(model), prompt_of(length)).tokens == expected


@pytest.mark.parametrize("seed", range(3))
def test_each_job_gets_its_answer_alone_however_others_join_and_leave(model, seed):
    draw, engine, submitted, widest = random.Random(seed), make_engine(model, max_batch=4, snapshots=6), [], 0
    shared = prompt_of(70)
    for index in range(10):
        prompt = shared[: draw.randrange(70)] + prompt_of(draw.randint(1, 20), seed=index + 1)
        settings = Settings(max_tokens=draw.randint(1, 20), temperature=draw.choice([0, 1]), seed=index)
        submitted.append((prompt, settings, *submit(engine, prompt, settings)))
        for _ in range(draw.randrange(5)):
            engine.step()
        if draw.random() < 0.3:
            draw.choice(submitted)[2].cancelled = True
    while engine.jobs:
        engine.step()
        widest = max(widest, len(engine.writing))
    assert 1 < widest <= 4
    assert len(engine.snapshots) == 6
    for prompt, settings, job, events in submitted:
        if not job.cancelled:
            assert events[-1].tokens == run(make_engine(model), prompt, settings).tokens


def test_a_new_question_resumes_near_the_end_of_the_document(model):
    engine, document = make_engine(model, snapshots=20), prompt_of(600)
    run(engine, document + prompt_of(20, seed=1))
    second = document + prompt_of(20, seed=2)
    done = run(engine, second)
    assert done.cached_tokens == 592
    assert done.tokens == run(make_engine(model), second).tokens


def test_a_snapshot_that_is_not_a_prefix_is_not_used(model):
    engine, prompt = make_engine(model), prompt_of(100)
    run(engine, prompt)
    assert run(engine, [prompt[0] + 1, *prompt[1:]]).cached_tokens == 0


def test_a_follow_up_resumes_after_the_reply(model):
    engine, prompt = make_engine(model), prompt_of(40)
    reply = run(engine, prompt).tokens
    follow_up = prompt + reply + prompt_of(5, seed=1)
    done = run(engine, follow_up)
    assert done.cached_tokens == len(prompt + reply) - 1
    assert done.tokens == run(make_engine(model), follow_up).tokens


def test_a_template_that_rewrites_history_resumes_from_the_last_turn_it_kept(model):
    engine, first = make_engine(model), [user("A first question, of some length.")]
    run(engine, encode_chat(engine.tokenizer, first, enable_thinking=False))
    answer = {"role": "assistant", "content": "Yes.", "reasoning_content": "Dropped."}
    second = encode_chat(engine.tokenizer, [*first, answer, user("Why?")])
    done = run(engine, second)
    assert done.cached_tokens >= len(encode_chat(engine.tokenizer, first, add_generation_prompt=False)) - 1
    assert done.tokens == run(make_engine(model), second).tokens


def test_replies_and_short_prompts_go_on_during_a_long_prompt(model):
    engine = make_engine(model, max_batch=3)
    engine.end_tokens = set()
    writer, _ = submit(engine, prompt_of(5), Settings(max_tokens=500))
    long, _ = submit(engine, prompt_of(2000, seed=1), GREEDY)
    while long.read < 4 * engine.piece:
        engine.step()
    assert len(writer.reply.tokens) >= 2 * STEPS_BETWEEN_PIECES
    _, events = submit(engine, prompt_of(10, seed=2), GREEDY)
    while Progress(10, 10) not in events:
        engine.step()
    assert long.read == 4 * engine.piece


def test_two_questions_at_once_share_the_reading_of_their_document(model):
    engine, document = make_engine(model, max_batch=2), prompt_of(200)
    jobs = [submit(engine, document + prompt_of(5, seed=seed), GREEDY)[0] for seed in (1, 2)]
    while engine.jobs:
        engine.step()
    assert sorted(job.cached for job in jobs) == [0, 192]


def test_a_cancelled_prompt_stops_and_a_retry_goes_on_from_there(model):
    engine, prompt = make_engine(model), prompt_of(400)
    job, events = submit(engine, prompt, GREEDY)
    for _ in range(3):
        engine.step()
    job.cancelled = True
    engine.step()
    assert not engine.jobs
    assert not any(isinstance(event, Content | Done) for event in events)
    assert run(engine, prompt).cached_tokens == 48


def picks(logits, written=(), config=None, **settings):
    sampler = Sampler(Settings(seed=0, **settings), config or GenerationConfig())
    return {sampler.pick(torch.tensor(logits), list(written), ()) for _ in range(200)}


def test_sampling_follows_the_request_and_then_the_model():
    logits = [0.0, -0.1, -1.0, -1.1]
    assert picks(logits) == {0}
    assert picks(logits, temperature=1) == {0, 1, 2, 3}
    assert picks(logits, temperature=1, top_k=3) == {0, 1, 2}
    assert picks(logits, temperature=1, min_p=0.5) == {0, 1}
    config = GenerationConfig(do_sample=True, top_p=0.6)
    assert picks(logits, config=config) == {0, 1}
    assert picks(logits, config=config, temperature=0) == {0}


def test_penalties_count_the_reply_and_never_the_prompt(model):
    assert picks([2.0, 1.9], [0], repetition_penalty=1.15) == {1}
    assert picks([2.0, 1.5], [0, 0], presence_penalty=0.3) == {0}
    assert picks([2.0, 1.5], [0, 0], frequency_penalty=0.3) == {1}
    prompt = list(range(3, 272))
    first = run(make_engine(model), prompt, Settings(max_tokens=1, repetition_penalty=10, presence_penalty=2))
    assert first.tokens == run(make_engine(model), prompt).tokens[:1]
