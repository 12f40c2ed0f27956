"""The contract of a memory, alone and in a model. Whatever is registered is tested."""

import copy
import math

import bitsandbytes as bnb
import pytest
import tiny
import torch
from layers import HIDDEN, PUBLISHED, assert_close, fresh, in_pieces, layer
from tiny import relative_error
from transformers import BitsAndBytesConfig
from typer.testing import CliRunner

import norn
from norn import NornCache, NornConfig, NornForCausalLM, memory_low_rank, titans_hrr_layer, titans_hrr_scan
from norn.modeling_norn import MEMORIES
from norn.scripts.cli import app

DEFAULTS = {kind: {"memory_type": kind} for kind in MEMORIES}
VARIANTS = DEFAULTS | {
    "hrr with a prior": {"memory_prior": True},
    "hrr as published": PUBLISHED,
    "delta with decay": {"memory_type": "delta", "memory_decay": True, "memory_features": "none"},
    "delta, shared conv": {"memory_type": "delta", "memory_shared_conv": True, "memory_features": "rand_linear"},
}
MODELS = DEFAULTS | {"verace": {"memory_type": "rotation", "second_memory_type": "unitary", "sliding_window": 0}}
every_memory = pytest.mark.parametrize("settings", DEFAULTS.values(), ids=DEFAULTS)
every_variant = pytest.mark.parametrize("settings", VARIANTS.values(), ids=VARIANTS)
every_model = pytest.mark.parametrize("settings", MODELS.values(), ids=MODELS)


@every_variant
def test_the_loop_the_chunks_and_the_steps_agree_gradients_too(settings, monkeypatch):
    memory, x, weights = layer(**settings), torch.randn(2, 70, HIDDEN, requires_grad=True), torch.randn(2, 70, HIDDEN)

    def results(sizes):
        output, state = in_pieces(memory, sizes, x)
        loss = (output * weights).sum() + state.matrix.sum()
        return output, *state, *torch.autograd.grad(loss, [x, *memory.parameters()])

    chunks, steps = results([3, 67]), results([1] * 70)
    monkeypatch.setattr(memory_low_rank, "chunked", memory_low_rank.loop)
    monkeypatch.setattr(titans_hrr_layer, "scan", lambda *arguments: titans_hrr_scan.loop(*arguments[:7]))
    loop = results([70])
    assert_close(chunks, loop)
    assert_close(steps, loop)
    assert all(gradient.any() for gradient in loop[3:])


@every_memory
def test_a_fresh_key_is_the_previous_token_s_query(settings):
    memory, seen = fresh(**settings), []
    for projection in (memory.q_proj, memory.k_proj):
        projection.register_forward_hook(lambda module, args, output: seen.append(output))
    memory(torch.randn(1, 9, HIDDEN))
    queries, keys = seen
    assert relative_error(keys[:, 1:], queries[:, :-1]) < 1e-6


@every_variant
@pytest.mark.parametrize("marked", [False, True])
@torch.no_grad()
def test_any_cut_gives_the_same_output_and_state(settings, marked):
    memory, x = layer(**settings), torch.randn(3, 37, HIDDEN)
    marks = (torch.rand(3, 37) > 0.3, torch.rand(3, 37) < 0.15) if marked else (None, None)
    whole, last = memory(x, None, *marks)
    for sizes, in_place in (([1, 13, 2, 21], False), ([1] * 37, False), ([1] * 37, True)):
        output, state = in_pieces(memory, sizes, x, *marks, in_place)
        assert_close((output, *state), (whole, *last))


@every_variant
def test_skipped_tokens_leave_no_trace(settings):
    memory, x = layer(**settings), torch.randn(4, 37, HIDDEN)
    mask = torch.stack([torch.arange(37) >= 32, torch.arange(37) < 5, torch.rand(37) > 0.5, torch.arange(37) == 20])
    output, state = memory(x.masked_fill(~mask[..., None], math.nan), None, mask, ~mask)
    for row, real in enumerate(mask):
        alone, its_state = memory(x[row, real][None])
        assert_close((output[row, real], *(part[row] for part in state)), (alone[0], *(part[0] for part in its_state)))
    assert not memory.write_signals(x, None, mask)[1][~mask].any()


@every_variant
def test_packed_documents_equal_their_runs_alone_gradients_too(settings):
    memory, sizes = layer(**settings), [35, 1, 2, 30]
    x, weights = torch.randn(1, sum(sizes), HIDDEN, requires_grad=True), torch.randn(1, sum(sizes), HIDDEN)
    starts = torch.cat([torch.arange(size) == 0 for size in sizes])[None]
    _, earlier = memory(torch.randn(1, 5, HIDDEN))
    packed, state = memory(x, earlier, None, starts)
    runs = [memory(document) for document in x.split(sizes, 1)]
    apart = torch.cat([output for output, _ in runs], 1)
    assert_close((packed, *state), (apart, *runs[-1][1]))
    assert_close(*(torch.autograd.grad(output, [x, *memory.parameters()], weights) for output in (packed, apart)))


@every_variant
def test_the_future_does_not_leak(settings):
    memory, x = layer(**settings), torch.randn(1, 37, HIDDEN)
    changed = x.clone()
    changed[:, 20] = torch.randn(HIDDEN)
    before, after = memory(x)[0], memory(changed)[0]
    assert torch.equal(before[:, :20], after[:, :20])
    assert relative_error(before[:, 25:], after[:, 25:]) > 1e-3


@every_memory
@torch.no_grad()
def test_only_in_place_changes_the_given_state(settings):
    memory, x = layer(**settings), torch.randn(2, 9, HIDDEN)
    _, state = memory(x)
    before = copy.deepcopy(state)
    memory(x, state)
    _, expected = memory(x[:, :1], state)
    assert all(map(torch.equal, state, before))
    _, returned = memory(x[:, :1], state, in_place=True)
    assert all(ours is given for ours, given in zip(returned, state, strict=True))
    assert all(map(torch.equal, state, expected))


@every_memory
@torch.no_grad()
def test_the_step_traces_as_one_graph(settings):
    memory, x, flags = layer(**settings, memory_prior=True), torch.randn(2, 9, HIDDEN), torch.tensor([[True], [False]])
    _, state = memory(x)
    expected, next_state = memory(x[:, :1], state, flags, flags)

    def backend(graph, inputs):
        values = [node.meta.get("example_value") for node in graph.graph.nodes]
        is_complex = any(value.is_complex() for value in values if isinstance(value, torch.Tensor))
        assert is_complex == (settings["memory_type"] == "unitary")  # the compiler fuses real arithmetic only
        return graph

    torch.compiler.reset()
    output, _ = torch.compile(memory, fullgraph=True, backend=backend)(x[:, :1], state, flags, flags, True)
    assert_close((output, *state), (expected, *next_state))


@every_memory
def test_it_trains_after_running_in_inference_mode(settings):
    memory, x = (
        layer(**settings, memory_head_dim=22),
        torch.randn(1, 1, HIDDEN),
    )  # a width whose tables no other test has made
    with torch.inference_mode():
        memory(x)
    _, state = memory(x)
    memory(x, memory(x, state)[1])[0].sum().backward()
    assert memory.v_proj.weight.grad.any()


@every_memory
@torch.no_grad()
def test_a_silent_call_writes_the_same_state(settings):
    memory, x = layer(**settings), torch.randn(2, 9, HIDDEN)
    output, state = memory(x, silent=True)
    assert output == 0
    assert all(map(torch.equal, state, memory(x)[1]))


@pytest.mark.parametrize("settings", [*DEFAULTS.values(), PUBLISHED], ids=[*DEFAULTS, "hrr as published"])
def test_20000_identical_tokens_stay_finite_in_fp16(settings):
    memory = layer(**settings).half()
    memory.gates.bias.data = torch.tensor([200.0, 200.0, -200.0, 200.0])[
        : len(memory.gates.bias)
    ]  # every gate at an end
    x = torch.randn(HIDDEN).half().expand(1, 20_000, HIDDEN)
    with torch.no_grad():
        _, state = memory(x[:, 1000:])
    output, state = memory(x[:, :1000], state)
    output[:, -8:].float().mean().backward()
    assert output.any()
    assert all(x.isfinite().all() for x in (output, *state, *(weight.grad for weight in memory.parameters())))


@every_memory
@pytest.mark.parametrize("lowering", ["to", "autocast"])
@torch.no_grad()
def test_the_gates_and_the_state_stay_in_fp32(settings, lowering):
    memory, x = layer(**settings), torch.randn(2, 40, HIDDEN)
    expected, _ = memory(x)
    if lowering == "to":
        memory, x = memory.to(torch.bfloat16), x.bfloat16()
    with torch.autocast("cpu", torch.bfloat16, enabled=lowering == "autocast"):
        output, state = in_pieces(memory, [38, 1, 1], x)
    assert {tensor.dtype for tensor in (state.matrix, *memory.gates.parameters())} == {torch.float32}
    assert relative_error(output.float(), expected) < 0.05


@every_memory
def test_it_runs_on_the_meta_device(settings):
    with torch.device("meta"):
        output, _ = fresh(**settings)(torch.empty(2, 5, HIDDEN))
    assert output.shape == (2, 5, HIDDEN)


@every_model
def test_beams_with_a_cache_equal_beams_without(settings):
    model, ids = tiny.model(**settings), tiny.ids(20, rows=2)
    mask = (torch.arange(20) >= torch.tensor([[0], [7]])).long()
    options = {"num_beams": 3, "max_new_tokens": 6, "return_dict_in_generate": True, "output_scores": True}
    cached, plain = (model.generate(ids, attention_mask=mask, use_cache=use, **options) for use in (True, False))
    assert torch.equal(cached.sequences, plain.sequences)
    assert relative_error(cached.sequences_scores, plain.sequences_scores) < 1e-4


@every_model
@torch.no_grad()
def test_the_model_and_its_state_survive_saving_and_every_way_of_loading(settings, tmp_path):
    model, ids = tiny.model(**settings), tiny.ids(50)
    model.save_pretrained(tmp_path)
    model(ids[:, :40]).cache.save(tmp_path / "state")
    expected = model(ids).logits[:, 40:]
    on_disk = dict.fromkeys(("model.embed_tokens", "model.norm", "model.rotary_emb", "lm_head"), "cpu")
    offloaded = {"device_map": on_disk | {"model.layers": "disk"}, "offload_folder": tmp_path / "offload"}
    for way in ({}, {"device_map": "cpu"}, offloaded):
        loaded = NornForCausalLM.from_pretrained(tmp_path, **way)
        assert relative_error(loaded(ids[:, 40:], cache=NornCache.load(tmp_path / "state")).logits, expected) < 1e-5


@every_model
@torch.no_grad()
def test_nf4_equals_the_plain_model_with_the_rounded_weights(settings, tmp_path):
    plain, ids = tiny.model(**settings), tiny.ids(60)
    plain.save_pretrained(tmp_path)
    nf4 = BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4")
    packed = NornForCausalLM.from_pretrained(tmp_path, quantization_config=nf4, dtype=torch.float32, device_map="cpu")
    linears = {name: module for name, module in packed.named_modules() if isinstance(module, bnb.nn.Linear4bit)}
    assert sum(".memory." in name for name in linears) == 5
    for name, linear in linears.items():
        plain.get_submodule(name).weight.copy_(bnb.functional.dequantize_4bit(linear.weight, linear.weight.quant_state))
    assert relative_error(packed(ids).logits, plain(ids).logits) < 1e-4


@pytest.mark.parametrize("kind", MEMORIES)
@torch.no_grad()
def test_a_converted_model_equals_its_donor_in_the_window_and_uses_its_memory_beyond(kind, tiny_donor_folder, tmp_path):
    sentence = "Élodie rang bell 512. Nobody came, so she waited.\n"
    (text := tmp_path / "text.txt").write_text(sentence * 60, encoding="utf-8")
    options = ["--window", 32, "--slots", 16, "--calibration-tokens", 400, "--text", text, "--memory-type", kind]
    arguments = ["convert", tiny_donor_folder, tmp_path / "norn", *options]
    CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False)
    model = NornForCausalLM.from_pretrained(tmp_path / "norn", dtype=torch.float32)
    ids, memory = tiny.tokenizer()(sentence * 3, return_tensors="pt").input_ids, model.model.layers[1].memory
    logits = model(ids).logits
    assert type(memory) is MEMORIES[kind]
    assert relative_error(logits[:, :32], tiny.donor()(ids[:, :32]).logits) < 1e-4
    memory.out_proj.weight.zero_()
    assert relative_error(model(ids).logits, logits) > 1e-3


def test_a_memory_of_the_users_own_keeps_the_same_contract(monkeypatch):
    class AdditiveMemory(norn.LowRankMemory):
        def update(self, q, k, v, strength):
            return norn.Update(norn.unit(q), norn.unit(k)[:, :, None], strength * v[:, :, None], 0 * strength)

    monkeypatch.setitem(norn.MEMORIES, "additive", AdditiveMemory)
    test_the_loop_the_chunks_and_the_steps_agree_gradients_too({"memory_type": "additive"}, monkeypatch)
    test_skipped_tokens_leave_no_trace({"memory_type": "additive"})


@pytest.mark.parametrize(
    "fields",
    [
        {"second_memory_type": "lstm"},
        {"memory_features": "cubic", "memory_type": "delta"},
        {"memory_feature_dim": 64, "memory_type": "delta"},
        {"memory_feature_dim": 2081, "memory_type": "delta"},
        {"memory_feature_dim": 256.0, "second_memory_type": "delta"},
        {"memory_shared_conv": True, "memory_key_conv": False},
    ],
)
def test_an_impossible_memory_names_its_field(fields):
    with pytest.raises(ValueError, match=next(iter(fields))):
        NornConfig(**fields)
