from copy import copy

import bitsandbytes as bnb
import pytest
import tiny
import torch
from peft import LoraConfig, get_peft_model
from torch._dynamo.testing import CompileCounterWithBackend
from transformers import BitsAndBytesConfig, CompileConfig

from norn import NornCache, NornForCausalLM
from norn.scripts.common.loading import load_norn


def load_nf4(folder, dtype=torch.bfloat16, **settings):
    nf4 = BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4", **settings)
    return NornForCausalLM.from_pretrained(folder, quantization_config=nf4, dtype=dtype, device_map="cpu")


@torch.no_grad()
def test_nf4_equals_the_plain_model_with_the_rounded_weights(tiny_folder):
    packed, plain, ids = load_nf4(tiny_folder, torch.float32), tiny.model(), tiny.ids(60)
    linears = {name: module for name, module in packed.named_modules() if isinstance(module, bnb.nn.Linear4bit)}
    assert len(linears) == 2 * 7 + 5
    for name, linear in linears.items():
        plain.get_submodule(name).weight.copy_(bnb.functional.dequantize_4bit(linear.weight, linear.weight.quant_state))
    assert tiny.relative_error(packed(ids).logits, plain(ids).logits) < 1e-4


@torch.no_grad()
def test_nf4_generates_saves_and_reloads_with_gates_scorer_and_state_in_fp32(tiny_folder, tmp_path):
    model, ids = load_nf4(tiny_folder), tiny.ids(60)
    model.save_pretrained(tmp_path)
    reloaded = NornForCausalLM.from_pretrained(tmp_path, device_map="cpu")
    exact = {
        name: tensor for name, tensor in tiny.model().state_dict().items() if ".gates." in name or ".scorer." in name
    }
    outs = []
    for each in (model, reloaded):
        torch.testing.assert_close({name: each.state_dict()[name] for name in exact}, exact, rtol=0, atol=0)
        outs.append(each.generate(ids, max_new_tokens=8, return_dict_in_generate=True, output_logits=True))
        assert outs[-1].cache.layers[1].memory.matrix.dtype == torch.float32
    assert reloaded.is_loaded_in_4bit
    torch.testing.assert_close(outs[0].logits, outs[1].logits, rtol=0, atol=0)

    NornForCausalLM.from_pretrained(tiny_folder)(ids).cache.save(tmp_path / "state")
    assert reloaded(ids, cache=NornCache.load(tmp_path / "state")).cache.get_seq_length() == 120


@pytest.mark.parametrize("double_quant", [False, True])
def test_generating_spoils_neither_training_nor_saving_on_a_cpu_that_could_repack(double_quant, tmp_path, monkeypatch):
    monkeypatch.setattr(bnb.nn.modules, "has_avx512bf16", lambda: True)
    tiny.model(memory_head_dim=32).save_pretrained(tmp_path / "plain")  # every shape suits the repacking
    model, ids = load_nf4(tmp_path / "plain", bnb_4bit_use_double_quant=double_quant), tiny.ids(30)

    def gradient():
        return torch.autograd.grad(model.train()(ids, labels=ids).loss, model.model.embed_tokens.weight)[0]

    before = gradient()
    logits = model.eval().generate(ids, max_new_tokens=2, return_dict_in_generate=True, output_logits=True).logits[0]
    assert torch.equal(gradient(), before)
    model.save_pretrained(tmp_path / "nf4")
    with torch.no_grad():
        reloaded = NornForCausalLM.from_pretrained(tmp_path / "nf4", device_map="cpu")
        assert torch.equal(reloaded(ids, logits_to_keep=1).logits[:, 0].float(), logits)


@pytest.fixture
def any_cpu_repacks(monkeypatch):
    """Where the CPU lacks bitsandbytes' kernel, its own repacking still runs, and the product is done by unpacking."""

    def product(x, packed, out, state):
        weight, plain = bnb.functional._convert_weight_packed_for_cpu_inverse(packed.data, copy(state))
        plain.absmax, plain.quant_type = state.absmax.T.flatten().float(), "nf4"
        return x @ bnb.functional.dequantize_4bit(weight, plain).to(x.dtype).T

    if not bnb.functional.has_avx512bf16():
        monkeypatch.setattr(bnb.functional, "has_avx512bf16", lambda: True)
        monkeypatch.setattr(bnb.functional, "gemv_4bit", product)


@torch.no_grad()
def test_a_model_that_only_generates_is_repacked_where_the_shape_allows(tiny_folder, any_cpu_repacks):
    fast, plain = (load_norn(str(tiny_folder), "cpu", "bfloat16", True, only_generates=only) for only in (True, False))
    for seed in range(2):
        ids = tiny.ids(8, seed=seed)
        assert tiny.relative_error(fast(ids).logits, plain(ids).logits) < 0.05

    def repacked(layer):
        return getattr(layer.weight.quant_state, "packing_format_for_cpu", False)

    assert repacked(fast.model.layers[0].mlp.up_proj)
    assert not repacked(fast.model.layers[1].memory.out_proj) and not repacked(plain.model.layers[0].mlp.up_proj)


def test_a_repacked_model_refuses_to_be_saved_trained_or_merged(tiny_folder, tmp_path, any_cpu_repacks):
    model, ids = load_nf4(tiny_folder), tiny.ids(8)
    model.allow_nf4_repacking()
    model.generate(ids, max_new_tokens=1)
    with pytest.raises(ValueError, match="load it again to save it"):
        model.save_pretrained(tmp_path)
    assert not list(tmp_path.iterdir())
    loss = model(ids, labels=ids).loss
    with pytest.raises(ValueError, match="load it again to train it"):
        loss.backward()
    with pytest.raises((ValueError, RuntimeError), match="repacked by allow_nf4_repacking"):
        get_peft_model(model, LoraConfig(target_modules=["up_proj"])).merge_and_unload()


@pytest.mark.parametrize(
    "load",
    [
        load_nf4,
        lambda folder: NornForCausalLM.from_pretrained(folder, dtype=torch.bfloat16),
        lambda folder: NornForCausalLM.from_pretrained(folder).to(torch.bfloat16),
    ],
    ids=["nf4", "loaded in bf16", "cast to bf16"],
)
@torch.no_grad()
def test_a_retention_of_0_9999_leaves_0_664_after_4096_tokens(load, tmp_path):
    built = tiny.model(num_hidden_layers=1, memory_layers=[0])
    memory = built.model.layers[0].memory
    memory.gates.weight.zero_()
    rate, forgetting = memory.gates.bias.chunk(2)
    rate.fill_(-100)  # nothing is written
    forgetting.fill_(1e-4).logit_()
    built.save_pretrained(tmp_path)
    model = load(tmp_path)
    cache = model(tiny.ids(1)).cache
    cache.layers[0].memory.matrix.fill_(1)
    model(tiny.ids(4000), cache=cache, logits_to_keep=1)
    for token in tiny.ids(96).split(1, 1):
        model(token, cache=cache)
    trace = cache.layers[0].memory.matrix
    torch.testing.assert_close(trace, torch.full_like(trace, 0.664), atol=1e-3, rtol=0)


def test_an_nf4_step_compiles_to_one_graph(tiny_folder):
    backend = CompileCounterWithBackend("aot_eager")
    config = CompileConfig(fullgraph=True, mode=None, backend=lambda graph, inputs: backend(graph, inputs))
    config._compile_all_devices = True
    model, ids = load_nf4(tiny_folder, torch.float32), tiny.ids(30)
    eager = model.generate(ids, max_new_tokens=6)
    assert torch.equal(model.generate(ids, max_new_tokens=6, compile_config=config), eager)
    assert backend.frame_count == 1
