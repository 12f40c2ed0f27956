"""LangChain, LiteLLM and lm-eval against a running server. The first two run where they can reach only loopback."""

import sys
from pathlib import Path

import isolation
import pytest
import torch
from lm_eval.api.instance import Instance
from lm_eval.models.openai_completions import LocalCompletionsAPI
from serving import running


@pytest.fixture(scope="module")
def server():
    with running(max_reply_tokens=120) as started:
        yield started


@pytest.mark.parametrize("framework", ["langchain", "litellm"])
def test_a_framework_works_on_its_default_settings(server, framework, tmp_path):
    program = Path(__file__).parents[1] / "apps" / f"use_{framework}.py"
    done = isolation.run([sys.executable, program, server.url], tmp_path, LANGSMITH_TRACING="false")
    assert "tried to reach" not in done.stdout + done.stderr


@pytest.mark.parametrize("batch_size", [1, 2])
def test_lm_eval_gets_the_models_own_likelihoods(server, tiny_folder, batch_size):
    model, tokenizer = server.service.model, server.service.tokenizer
    client = LocalCompletionsAPI(f"{server.url}/v1/completions", model=str(tiny_folder), batch_size=batch_size)
    pairs = [("The sky is", " blue."), ("One, two,", " three")]
    answers = client.loglikelihood([Instance("loglikelihood", {}, pair, 0) for pair in pairs])
    for (context, ending), (total, is_greedy) in zip(pairs, answers, strict=True):
        ids = torch.tensor(tokenizer.encode(context + ending))
        with torch.no_grad():
            logprobs = model(ids[None]).logits[0, :-1].log_softmax(-1).gather(1, ids[1:, None])
        assert (total, is_greedy) == (pytest.approx(logprobs[-len(ending) :].sum().item(), abs=1e-3), False)
