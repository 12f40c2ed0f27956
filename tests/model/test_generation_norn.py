import copy
import logging
import re
from threading import Thread

import pytest
import tiny
import torch
from torch._dynamo.testing import CompileCounterWithBackend
from torch._inductor.utils import run_and_get_code
from transformers import CompileConfig, DynamicCache, StaticCache, TextIteratorStreamer, pipeline

from norn import NornCache, NornForCausalLM

NEW = {"max_new_tokens": 8, "min_new_tokens": 8}


@pytest.fixture(scope="module")
def model():
    return tiny.model(system_start_ids=[1, 50], system_end_id=2)


@torch.no_grad()
def reread(model, ids, count=8):
    """Greedy decoding that reads the whole sequence again for every token, and never ends."""
    for _ in range(count):
        logits = model(ids).logits[:, -1].index_fill(1, torch.tensor(2), -torch.inf)
        ids = torch.cat([ids, logits.argmax(-1, keepdim=True)], 1)
    return ids


def padded(rows, side):
    pad = torch.nn.utils.rnn.pad_sequence
    return {
        "input_ids": pad([row[0] for row in rows], True, padding_side=side),
        "attention_mask": pad([torch.ones_like(row[0]) for row in rows], True, padding_side=side),
    }


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"prefill_chunk_size": 7},
        {"use_cache": False},
        {"use_cache": False, "prefill_chunk_size": 7},
        {"cache_implementation": "static"},
        {"do_sample": True, "top_k": 1},
    ],
    ids=str,
)
@pytest.mark.parametrize("side", ["left", "right"])
def test_each_row_of_a_batch_decodes_as_if_it_were_reread_alone(model, side, options):
    rows = [tiny.ids(5), tiny.ids(37, seed=1)]
    out = model.generate(**padded(rows, side), **NEW, **options)
    assert torch.equal(out[:, -8:], torch.cat([reread(model, row)[:, -8:] for row in rows]))


def test_five_windows_of_decoding_equal_one_parallel_pass(model):
    out = model.generate(
        tiny.ids(1), max_new_tokens=40, min_new_tokens=40, return_dict_in_generate=True, output_logits=True
    )
    assert tiny.relative_error(torch.stack(out.logits, 1), model(out.sequences[:, :-1]).logits) < 1e-4


def test_sampled_sequences_differ_and_each_has_its_own_state(model):
    torch.manual_seed(0)
    options = {"do_sample": True, "num_return_sequences": 3, "return_dict_in_generate": True, "output_logits": True}
    out = model.generate(tiny.ids(40), **NEW, **options)
    assert len(out.sequences.unique(dim=0)) == 3
    assert tiny.relative_error(torch.stack(out.logits, 1), model(out.sequences).logits[:, 39:-1]) < 1e-4


def test_beams_equal_beam_search_without_a_cache_also_from_an_earlier_turn(model):
    ids, beams = tiny.ids(45, rows=2), {"num_beams": 3, "num_return_sequences": 2, **NEW}
    expected = model.generate(ids, use_cache=False, **beams)
    assert torch.equal(model.generate(ids, **beams), expected)
    with torch.no_grad():
        assert torch.equal(model.generate(ids, cache=model(ids[:, :30]).cache, **beams), expected)


@pytest.mark.parametrize("name", ["cache", "past_key_values"])
@pytest.mark.parametrize("keep", [lambda cache: cache, copy.deepcopy, NornCache.clone])
@pytest.mark.parametrize("chunk", [None, 4])
def test_a_second_turn_equals_a_cold_run(model, name, keep, chunk):
    first = model.generate(tiny.ids(40), **NEW, return_dict_in_generate=True)
    ids, cache = torch.cat([first.sequences, tiny.ids(11, seed=1)], 1), keep(getattr(first, name))
    assert torch.equal(model.generate(ids, **{name: cache}, **NEW, prefill_chunk_size=chunk), reread(model, ids))
    assert cache.get_seq_length() == ids.shape[1] + 7
    assert cache is first.cache or first.cache.get_seq_length() == 47


def test_a_row_that_ends_early_keeps_the_padding_out_of_its_state(model):
    ids, question = tiny.ids(30, rows=2), tiny.ids(6, rows=2, seed=1)
    end = reread(model, ids[:1])[0, 32].item()
    first = model.generate(ids, max_new_tokens=8, eos_token_id=end, return_dict_in_generate=True)
    both = torch.cat([first.sequences, question], 1)
    assert (both[0] == 0).sum() >= 5
    out = model.generate(both, attention_mask=both != 0, cache=first.cache, **NEW)
    for row, tokens in zip(out, both, strict=True):
        assert torch.equal(row[-8:], reread(model, tokens[tokens != 0][None])[0, -8:])
    assert first.cache.positions[:, 0].tolist() == ((both != 0).sum(1) + 7).tolist()


def test_two_conversations_interleaved_on_one_model_do_not_mix(model):
    talks, caches = [tiny.ids(30), tiny.ids(21, seed=1)], [NornCache(), NornCache()]
    expected = [reread(model, talk, 16) for talk in talks]
    for turn in (0, 1, 0, 1):
        talks[turn] = model.generate(talks[turn], cache=caches[turn], **NEW)
    assert all(map(torch.equal, talks, expected))


@pytest.mark.parametrize("make", [DynamicCache, lambda config: StaticCache(config=config, max_cache_len=64)])
def test_an_empty_cache_made_for_llama_comes_to_hold_the_state(model, make):
    cache, ids = make(config=model.config), tiny.ids(30)
    first = model.generate(ids, past_key_values=cache, **NEW)
    assert torch.equal(model.generate(first, past_key_values=cache, **NEW), reread(model, ids, 16))


def test_embeddings_stand_for_their_ids_system_turn_included(model):
    ids = torch.cat([torch.tensor([[1, 50, 7, 8, 2]]), tiny.ids(60)], 1)
    embeds = model.get_input_embeddings()(ids)
    out = model.generate(inputs_embeds=embeds, **NEW, prefill_chunk_size=16, return_dict_in_generate=True)
    assert torch.equal(out.sequences, reread(model, ids)[:, -8:])
    assert set(range(5)) <= set(out.cache.kept_positions(0)[0, 0].tolist())


def test_hidden_states_cover_the_whole_prompt_and_every_step(model):
    options = {"output_hidden_states": True, "return_dict_in_generate": True, "prefill_chunk_size": 7}
    out = model.generate(tiny.ids(30), **NEW, **options)
    expected = model(out.sequences[:, :-1], output_hidden_states=True).hidden_states
    assert len(expected) == 3
    for steps, whole in zip(zip(*out.hidden_states, strict=True), expected, strict=True):
        assert tiny.relative_error(torch.cat(steps, 1), whole) < 1e-4


@pytest.mark.parametrize("keep", [1, 20, 100, torch.tensor([0, 17])], ids=str)
def test_logits_to_keep(model, keep):
    ids = tiny.ids(40)
    expected = model(ids).logits[:, slice(-keep, None) if isinstance(keep, int) else keep]
    assert tiny.relative_error(model(ids, logits_to_keep=keep, prefill_chunk_size=9).logits, expected) < 1e-4


def test_a_streamer_gets_the_text_up_to_a_stop_string(model):
    tokenizer, ids = tiny.tokenizer(), tiny.ids(30)
    letters = tokenizer.encode("abcdefghijklmnopqrstuvwxyz")
    options = {"max_new_tokens": 20, "suppress_tokens": sorted(set(range(272)) - set(letters))}
    text = tokenizer.decode(model.generate(ids, **options)[0, 30:])
    streamer, stop = TextIteratorStreamer(tokenizer, skip_prompt=True, timeout=60), text[9:12]
    options |= {"streamer": streamer, "stop_strings": [stop], "tokenizer": tokenizer}
    Thread(target=model.generate, args=[ids], kwargs=options).start()
    assert "".join(streamer) == text[: text.index(stop) + 3]


def test_the_pipeline_takes_batches_and_chats(tiny_folder):
    model, tokenizer = NornForCausalLM.from_pretrained(tiny_folder), tiny.tokenizer()
    write = pipeline("text-generation", model, tokenizer=tokenizer, device="cpu", do_sample=False, **NEW)
    texts = ["Hi", "A prompt that is longer than the window and the slots."]
    for text, [answer] in zip(texts, write(texts, batch_size=2, return_tensors=True), strict=True):
        assert (
            answer["generated_token_ids"][-8:]
            == reread(model, tokenizer.encode(text, return_tensors="pt"))[0, -8:].tolist()
        )
    [answer] = write([{"role": "user", "content": "Hi"}])
    assert [message["role"] for message in answer["generated_text"]] == ["user", "assistant"]


def test_the_donors_trained_length_is_no_limit_and_draws_no_warning(caplog, monkeypatch):
    monkeypatch.setattr(logging.getLogger("transformers"), "propagate", True)
    assert tiny.model(max_position_embeddings=32).generate(tiny.ids(50), eos_token_id=None).shape == (1, 70)
    assert "predefined maximum length" not in caplog.text


def test_what_cannot_work_is_refused(model):
    ids, donor = tiny.ids(20), tiny.donor()
    for target, options, error, words in [
        (tiny.model(early_exit=True), {"prompt_lookup_num_tokens": 3}, ValueError, "take rejected tokens back"),
        (model, {"cache_implementation": "quantized"}, ValueError, "its own cache"),
        (model, {"cache_implementation": "paged"}, ValueError, "paged cache"),
        (model, {"prefill_chunk_size": -1}, ValueError, "prefill_chunk_size"),
        (model, {"cache": donor(ids[:, :5]).cache}, TypeError, "DynamicCache"),
        (model, {"cache": model(ids).cache}, ValueError, "at least one token"),
        (model, {"cache": model(tiny.ids(5, rows=2)).cache}, ValueError, "2 rows"),
        (model, {"cache": NornCache(), "use_cache": False}, ValueError, "use_cache"),
    ]:
        with pytest.raises(error, match=words):
            target.generate(ids, max_new_tokens=4, **options)


def test_a_compiled_step_is_one_graph_for_every_length_and_updates_the_cache_in_place(model):
    backend = CompileCounterWithBackend("aot_eager")
    config = CompileConfig(fullgraph=True, mode=None, backend=lambda graph, inputs: backend(graph, inputs))
    config._compile_all_devices = True
    compiled, addresses = copy.deepcopy(model), []

    def note_addresses(ids, scores):
        addresses.append([tensor.data_ptr() for tensor in cache.tensors().values()])
        return scores

    for lengths in [(2, 5), (37, 150)]:
        batch, cache = padded([tiny.ids(length) for length in lengths], "left"), NornCache()
        out = compiled.generate(**batch, **NEW, cache=cache, compile_config=config, logits_processor=[note_addresses])
        assert torch.equal(out, model.generate(**batch, **NEW))
        assert addresses[-8:] == addresses[-1:] * 8
    assert backend.frame_count == 1
    waits_for_the_device = {"item", "tolist", "nonzero", "masked_select", "unique", "_local_scalar_dense"}
    [graph] = backend.graphs
    assert not waits_for_the_device & {getattr(node.target, "__name__", node.target) for node in graph.graph.nodes}


def test_inductor_does_not_copy_the_cache_in_a_step():
    model, ids = tiny.model(num_hidden_layers=1, sliding_window=23, num_slots=12), tiny.ids(50)
    with torch.no_grad():
        cache = model(ids).cache
        expected = model(ids[:, :1], cache=(eager := cache.clone())).logits
        out, code = run_and_get_code(torch.compile(model, fullgraph=True), ids[:, :1], cache=cache)
    assert tiny.relative_error(out.logits, expected) < 1e-4
    tiny.assert_same_state(cache, eager)
    allocated = re.findall(r"empty_strided_cpu\(\(([^)]*)\)", code[0])
    assert allocated
    assert not {"1, 2, 37, 16", "1, 2, 23, 16", "1, 2, 14, 16"} & set(allocated)
