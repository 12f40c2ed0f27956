"""A model with the layers of each donor family keeps the promises that a Llama's does."""

import copy
import random

import pytest
import tiny
import torch
from peft import LoraConfig, get_peft_model
from test_recall_norn import FACT, QUESTION, filler
from transformers import AutoModelForCausalLM, BitsAndBytesConfig

from norn import NornCache, NornConfig, NornForCausalLM
from norn.scripts.common.prompts import encode_chat
from norn.scripts.engine.events import Settings
from norn.scripts.engine.pictures import Prompt
from norn.scripts.engine.scheduler import Engine

each_family = pytest.mark.parametrize("family", tiny.TRAITS)
AS_CONVERTED = {"sliding_window": 40, "memory_fade_in": True}


def assert_close(actual, expected):
    assert tiny.relative_error(actual, expected) < 1e-4


@each_family
@torch.no_grad()
def test_inside_the_window_it_is_its_donor(family):
    model, donor, ids = tiny.like(family, **AS_CONVERTED), tiny.donor(family), tiny.ids(40, 2)
    expected = donor(ids, output_hidden_states=True)
    assert_close(model(ids).logits, expected.logits)
    model.config.hologram_depth = 2
    alone = donor(torch.nn.functional.pad(ids[:1], (1, 0)), output_hidden_states=True).hidden_states
    if len(alone) > 3:  # the last are normalised
        assert_close(model.model.early_states(ids[0].numpy()), alone[2][0, 1:])
    assert_close(tiny.like(family, full_prefill=True, memory_layers=[])(ids).logits, expected.logits)


@pytest.mark.parametrize(
    ("family", "options"),
    [*((family, {}) for family in tiny.TRAITS), ("gemma3_text", {"early_exit": True, "depth_buffer": True})],
)
@torch.no_grad()
def test_a_text_read_in_pieces_and_from_a_saved_state_is_the_text_read_whole(family, options, tmp_path):
    model, ids, logits = tiny.like(family, **options), tiny.ids(70, 2), []
    whole, cache = model(ids), NornCache()
    for piece in ids.split([1, 13, 1, 1, 40, *[1] * 14], 1):
        logits.append(model(piece, cache=cache).logits)
        if piece.shape[1] > 1:
            cache.save(tmp_path / "state")
            cache = NornCache.load(tmp_path / "state")
    assert_close(torch.cat(logits, 1), whole.logits)
    tiny.assert_same_state(cache, whole.cache)
    assert cache.nbytes == model(ids[:, :1]).cache.nbytes


@each_family
@torch.no_grad()
def test_padding_anywhere_never_enters_the_state(family):
    model, ids, places = tiny.like(family), tiny.ids(44, 3), torch.arange(44)
    mask = torch.stack([places >= 38, places < 5, places % 3 > 0])
    cache = NornCache()
    pieces = zip(*(each.split([30, 12, 1, 1], 1) for each in (ids, mask)), strict=True)
    logits = torch.cat([model(*piece, cache=cache).logits for piece in pieces], 1)
    for row in range(3):
        alone = model(ids[row, mask[row]][None])
        assert_close(logits[row, mask[row]], alone.logits[0])
        tiny.assert_same_state(cache.select([row]), alone.cache)


@each_family
def test_packed_documents_do_not_mix_in_logits_or_gradients(family):
    model, documents = tiny.like(family).train(), tiny.ids(50).split([21, 1, 28], 1)
    model.activation_checkpointing_enable()
    positions = torch.cat([torch.arange(each.shape[1]) for each in documents])[None]
    results = []
    for calls in ([(torch.cat(documents, 1), None, positions)], [(each,) for each in documents]):
        model.zero_grad()
        (logits := torch.cat([model(*call).logits for call in calls], 1)).square().sum().backward()
        results.append((logits, torch.cat([weight.grad.flatten() for weight in model.parameters()])))
    for packed, apart in zip(*results, strict=True):
        assert_close(packed, apart)


@each_family
@torch.no_grad()
def test_drafted_tokens_are_taken_back(family):
    model, draw = tiny.like(family), random.Random(0)
    plain, drafting = model(tiny.ids(9)).cache, model(tiny.ids(9)).cache
    drafting.activate_past_recording()
    for turn in range(4):
        ids, kept = tiny.ids(5, seed=turn), draw.randint(1, 4)
        logits = model(ids, cache=drafting).logits
        drafting.crop(kept - 5)
        assert_close(logits[:, :kept], model(ids[:, :kept], cache=plain).logits)
        tiny.assert_same_state(drafting, plain)


@each_family
def test_the_engine_with_fast_decoding_and_drafts_replies_as_generate_does(family):
    model, prompt, bias = tiny.like(family), [40] * 9 + [41, 40, 40], {40: 30.0, 41: 30.0}
    options = {"max_new_tokens": 16, "do_sample": False, "sequence_bias": {(id,): by for id, by in bias.items()}}
    expected = model.generate(torch.tensor([prompt]), **options)[0, len(prompt) :].tolist()
    engine, crops = Engine(model.enable_fast_decoding(), tiny.tokenizer()), []
    engine.drafts = True
    with model.model.norm.register_forward_hook(lambda _, inputs, __: crops.append(inputs[0].shape[1])):
        *_, done = engine.generate(Prompt(prompt), Settings(16, temperature=0, logit_bias=bias))
    assert done.tokens == expected and 4 in crops


@each_family
@torch.no_grad()
def test_a_saved_model_loads_whole_and_in_nf4_it_is_the_nf4_donor(family, tmp_path):
    model, ids = tiny.like(family, **AS_CONVERTED), tiny.ids(60)
    model.save_pretrained(tmp_path / "norn")
    assert torch.equal(NornForCausalLM.from_pretrained(tmp_path / "norn")(ids).logits, model(ids).logits)
    tiny.donor(family).save_pretrained(tmp_path / "donor")
    nf4 = {"quantization_config": BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4"), "device_map": "cpu"}
    ours = NornForCausalLM.from_pretrained(tmp_path / "norn", **nf4)(ids).logits
    donor = AutoModelForCausalLM.from_pretrained(tmp_path / "donor", **nf4).train()  # so that nothing is repacked
    assert_close(ours[:, :40], donor(ids[:, :40]).logits)
    assert tiny.relative_error(ours, model(ids).logits) > 1e-2


@each_family
def test_a_lora_adapter_learns_in_every_projection_and_merges(family):
    model, ids = tiny.like(family), tiny.ids(30)
    before = model(ids).logits
    adapted = get_peft_model(model, LoraConfig(r=2, target_modules="all-linear"))
    adapted(ids, labels=ids).loss.backward()
    assert all(weight.grad.any() for name, weight in adapted.named_parameters() if "lora_B" in name)
    torch.optim.SGD(adapted.parameters(), 1).step()
    after = adapted(ids).logits
    assert tiny.relative_error(after, before) > 1e-2
    assert_close(adapted.merge_and_unload()(ids).logits, after)


@each_family
def test_a_fact_from_beyond_the_window_is_recalled(family):
    model, tokenizer = tiny.like(family, tiny.recalling, sliding_window=64), tiny.tokenizer()
    ids = encode_chat(tokenizer, [{"role": "user", "content": f"{filler(3)} {FACT} {filler(6)}\n\n{QUESTION}"}])
    reply = model.generate(torch.tensor([ids]), max_new_tokens=2, return_dict_in_generate=True)
    assert FACT in reply.sources[0][0]["text"]


@pytest.mark.parametrize("family", ["gemma3_text", "qwen3_5_moe_text"])
@torch.no_grad()
def test_only_full_attention_has_slots_and_a_new_model_is_initialised(family):
    model = NornForCausalLM(copy.deepcopy(tiny.like(family, slot_shares=[2.0]).config))
    output = model(tiny.ids(40))
    assert [output.cache.kept_positions(layer).numel() for layer in range(3)] == [0, 2 * 8, 0]
    assert output.logits.isfinite().all() and not model.model.norm.weight.any()
    assert all(0.05 < weight.std() < 0.2 for weight in model.model.layers[0].mlp.parameters())


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"layer_kinds": ["full_attention"]}, "for each of 2 layers"),
        ({"layer_kinds": ["sliding_attention"] * 2}, "need a local_window"),
        ({"layer_kinds": ["linear_attention"] * 2, "borrowed_config": {"model_type": "qwen3_moe"}}, "for recurrent"),
        ({"expert_layers": [0]}, "borrowed_config's model_type"),
        ({"layers_without_rope": [2]}, "distinct layers below 2"),
    ],
)
def test_a_config_that_describes_no_model_is_refused(fields, message):
    with pytest.raises(ValueError, match=message):
        NornConfig(**tiny.BACKBONE, **fields)


@each_family
def test_older_code_is_told_that_it_cannot_read_the_model(family):
    assert tiny.like(family, format_version=1).config.to_dict()["format_version"] == 4
