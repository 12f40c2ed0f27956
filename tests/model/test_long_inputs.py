import json

import isolation
import lm_eval
import pytest
import tiny
import torch
from lm_eval.models.huggingface import HFLM
from lm_eval.tasks import TaskManager
from torch.utils.flop_counter import FlopCounterMode

from norn.scripts.lab.bench.memory import peak_bytes


def test_plain_generate_takes_the_same_memory_for_a_longer_prompt_beyond_its_ids():
    model = tiny.model()
    short, long = (
        peak_bytes(lambda ids=ids: model.generate(ids, max_new_tokens=2), model.device)
        for ids in (tiny.ids(2100), tiny.ids(8400))
    )
    assert short > 1024 * 128 * 4  # a chunk's MLP is seen
    assert long - short <= 4 * 8 * (8400 - 2100)  # a few copies of the ids; one hidden state is 256 bytes a token


@torch.no_grad()
def test_ten_times_the_prompt_is_ten_times_the_arithmetic():
    def count(length):
        attention = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu
        formulas = {attention: lambda q, k, *_, **__: 4 * q.numel() * k[2]}
        with FlopCounterMode(display=False, custom_mapping=formulas) as counter:
            tiny.model()(tiny.ids(length), logits_to_keep=1)
        assert counter.get_flop_counts()["Global"][attention]
        return counter.get_total_flops()

    assert count(2560) / count(256) == pytest.approx(10, rel=0.03)


@pytest.mark.parametrize("forgetting", [-200, 200], ids=["retention 1", "retention 0"])
def test_20000_identical_tokens_stay_finite_in_fp16(forgetting):
    model, ids = tiny.model(num_hidden_layers=1, memory_layers=[0]).half(), torch.full((1, 20000), 7)
    with torch.no_grad():
        model.model.layers[0].memory.gates.bias.chunk(2)[1].fill_(forgetting)
        cache = model(ids[:, :-300], logits_to_keep=1).cache
    out = model(ids[:, -300:], cache=cache, labels=ids[:, -300:])
    out.loss.backward()
    assert out.logits.isfinite().all()
    assert all(weight.grad.isfinite().all() for weight in model.parameters())


def test_lm_eval_reads_a_prompt_past_the_donors_length_whole(tmp_path, monkeypatch):
    isolation.go_offline(monkeypatch)
    model, tokenizer = tiny.model(max_position_embeddings=64), tiny.tokenizer()
    tokenizer.model_max_length = 64
    model.save_pretrained(tmp_path / "model")
    tokenizer.save_pretrained(tmp_path / "model")
    prompt = "The code is 48213. " + "Then nothing happened. " * 100 + "The code is"
    (tmp_path / "cases.jsonl").write_text(json.dumps({"prompt": prompt, "answer": " 48213"}))
    task = {
        "dataset_path": "json",
        "dataset_kwargs": {"data_files": {"test": str(tmp_path / "cases.jsonl")}, "cache_dir": str(tmp_path)},
        "test_split": "test",
        "doc_to_text": "prompt",
        "doc_to_target": "answer",
    }
    tasks = [
        task | {"task": "score", "output_type": "loglikelihood"},
        task
        | {"task": "write", "output_type": "generate_until", "generation_kwargs": {"until": [], "max_gen_toks": 6}},
    ]
    harness = HFLM(str(tmp_path / "model"), device="cpu", trust_remote_code=True)
    samples = lm_eval.simple_evaluate(
        harness, tasks=tasks, task_manager=TaskManager(include_defaults=False), bootstrap_iters=0
    )["samples"]

    ids = tokenizer.encode(prompt + " 48213", return_tensors="pt")
    expected = model(ids).logits[0, -7:-1].log_softmax(-1).gather(1, ids[0, -6:, None]).sum()
    assert samples["score"][0]["filtered_resps"][0][0] == pytest.approx(expected.item(), rel=1e-5)
    written = model.generate(ids[:, :-6], max_new_tokens=6)[0, -6:]
    assert samples["write"][0]["filtered_resps"] == [tokenizer.decode(written, skip_special_tokens=True)]
