"""One job's failure, and one owner's snapshots, are their own."""

from dataclasses import replace

import pytest
import tiny
import torch
from test_engine import GREEDY, make_engine, prompt_of, run, submit

from norn.scripts.engine.events import NotFiniteError


def test_snapshots_are_found_only_by_their_owner():
    engine, prompt = make_engine(tiny.model()), prompt_of(40)
    cached = [run(engine, prompt, replace(GREEDY, owner=owner)).cached_tokens for owner in (1, 2, 1, 2, 0)]
    assert cached == [0, 0, 32, 32, 0]


@pytest.mark.parametrize("value", [torch.nan, torch.inf])
@pytest.mark.parametrize("max_tokens", [0, 5])
def test_logits_that_are_not_finite_raise_and_leave_no_snapshot(value, max_tokens):
    engine = make_engine(tiny.model())
    engine.model.model.norm.weight.data[0] = value
    with pytest.raises(NotFiniteError):
        run(engine, prompt_of(40), replace(GREEDY, max_tokens=max_tokens))
    assert not engine.jobs
    assert not len(engine.snapshots)


@pytest.mark.parametrize("fault", ["NaN in the prompt", "NaN in the reply", "exception"])
def test_a_job_fails_alone(fault):
    model, poison = tiny.model(), 270
    model.get_input_embeddings().weight.data[poison] = torch.nan
    engine, prompts = make_engine(model, max_batch=3), [prompt_of(9, seed) for seed in range(3)]
    prompts[1] += [poison] * (fault == "NaN in the prompt")
    (_, first), (job, failed), (_, last) = (submit(engine, prompt, GREEDY) for prompt in prompts)
    job.sampler.pick = lambda logits, written, banned: 1 // (3 - len(written)) + 5 if fault == "exception" else poison
    while engine.jobs:
        engine.step()
    assert isinstance(failed[-1], ZeroDivisionError if fault == "exception" else NotFiniteError)
    for events, prompt in ((first, prompts[0]), (last, prompts[2])):
        assert events[-1].tokens == run(make_engine(model), prompt).tokens
