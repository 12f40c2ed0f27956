"""Fast decoding gives what eager decoding does: while it compiles, once it has, and where it cannot."""

import copy

import pytest
import tiny
import torch
from bitsandbytes.nn import Linear4bit
from peft import LoraConfig, get_peft_model
from transformers import BitsAndBytesConfig

from norn import NornCache, NornForCausalLM, decoding_norn, decoding_programs, kernels_norn
from norn.decoding_recipes import block_recipe, head_recipe
from norn.linear_norn import CompactLinear, _looped_product, make_compact

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
NEW = {"max_new_tokens": 24, "eos_token_id": None, "return_dict_in_generate": True, "output_logits": True}


@pytest.fixture(autouse=True)
def compiling(monkeypatch):
    monkeypatch.setenv("NORN_COMPILE", "1")
    monkeypatch.setattr(kernels_norn, "FAILED", set())
    yield
    assert not kernels_norn.FAILED


@pytest.fixture
def nothing_ready(monkeypatch):
    monkeypatch.setattr(decoding_programs.Programs, "find", lambda *_: None)


def eager_and_fast(wait=False):
    """One kind of block, whose layers differ in their slots."""
    settings = {"memory_layers": [0, 1], "slot_shares": [1.0, 4.0], "system_start_ids": [1, 50], "system_end_id": 2}
    eager = tiny.model(**settings, memory_fade_in=True).bfloat16().float().to(DEVICE)
    return eager, copy.deepcopy(eager).enable_fast_decoding(wait)


def assert_same_replies(fast, eager, ids, **options):
    ours, theirs = fast.generate(ids.to(DEVICE), **NEW, **options), eager.generate(ids.to(DEVICE), **NEW, **options)
    assert torch.equal(ours.sequences, theirs.sequences)
    torch.testing.assert_close(ours.logits, theirs.logits, rtol=1e-3, atol=1e-4)
    tiny.assert_same_state(ours.cache, theirs.cache)


def test_compiled_blocks_equal_eager_ones_and_are_found_again_without_building(monkeypatch):
    (eager, fast), runs, run = eager_and_fast(), [], decoding_norn._run_block
    monkeypatch.setattr(decoding_norn, "_run_block", lambda *args: (runs.append(1), run(*args))[1])
    mask = (torch.arange(20) >= torch.tensor([[0], [19], [7]])).long().to(DEVICE)
    cases = [(tiny.ids(20, 3), {"attention_mask": mask}), (tiny.ids(2, 9), {}), (tiny.ids(30), {"num_beams": 2})]
    assert_same_replies(fast, eager, cases[0][0], **cases[0][1])
    assert not runs

    fast.enable_fast_decoding(wait=True)
    for ids, options in cases:
        assert_same_replies(fast, eager, ids, **options)
    assert runs

    runs.clear()
    monkeypatch.setattr(decoding_programs, "WORKER", "raise SystemExit(1)")
    assert_same_replies(eager_and_fast()[1], eager, tiny.ids(5, 2))
    assert runs


@torch.no_grad()
def test_a_compiled_draft_can_be_taken_back(monkeypatch):
    monkeypatch.setattr(decoding_norn.FastDecoder, "project", lambda _, head, __, hidden: head(hidden))
    models = eager_and_fast(wait=True)
    caches = [model(tiny.ids(3).to(DEVICE)).cache for model in models]
    for turn in range(12):
        logits = []
        for model, cache in zip(models, caches, strict=True):
            cache.activate_past_recording()
            logits.append(model(tiny.ids(4 if turn % 4 else 8, seed=turn).to(DEVICE), cache=cache).logits)
            cache.crop(-(turn % 5))
        torch.testing.assert_close(*logits, rtol=1e-3, atol=1e-4)
    tiny.assert_same_state(*caches)
    assert all(models[1].model.fast_decoder.programs._found.values())


def test_a_layer_with_a_short_window_can_be_compiled(tmp_path):
    model = tiny.like("gemma3_text", memory_layers=[])
    assert model.model.layers[0].attending.is_local
    decoding_programs.build(
        block_recipe(model.config, model.model.layers[0], 2, 1, torch.float32, False), tmp_path / "a.pt2"
    )
    assert (tmp_path / "a.pt2").exists()  # only once it has agreed with the eager layer


def test_without_a_compiler_it_is_eager_and_the_weights_stay_as_they_are(monkeypatch, tmp_path):
    monkeypatch.setenv("CXX", "no-such-compiler")
    eager, fast = eager_and_fast(wait=True)
    assert_same_replies(fast, eager, tiny.ids(20))
    fast.save_pretrained(tmp_path)


def test_a_build_that_fails_gives_one_warning_for_each_program_and_the_same_reply(monkeypatch, tmp_path):
    monkeypatch.setattr(decoding_programs, "cached_assets_path", lambda *_: tmp_path)
    monkeypatch.setattr(decoding_programs, "WORKER", "raise SystemExit(3)")
    eager, fast = eager_and_fast(wait=True)
    with pytest.warns(RuntimeWarning, match="status 3") as caught:
        assert_same_replies(fast, eager, tiny.ids(20))
    assert len(caught) <= 2


def test_a_programs_results_outlast_its_next_call(tmp_path):
    decoding_programs.build(head_recipe(torch.nn.Linear(8, 16, bias=False), 1, torch.float32), tmp_path / "a.pt2")
    program, weight = decoding_programs._load(tmp_path / "a.pt2", torch.device("cpu")), torch.randn(16, 8)
    inputs = torch.randn(2, 1, 8)
    torch.testing.assert_close(torch.stack([program([x, weight])[0] for x in inputs]), inputs @ weight.T)


def test_a_program_that_disagrees_with_its_function_is_not_kept(monkeypatch, tmp_path):
    monkeypatch.setattr(torch._inductor, "aoti_compile_and_package", lambda *_, **__: None)
    monkeypatch.setattr(decoding_programs, "_load", lambda *_: lambda inputs: [inputs[0] @ inputs[1].float().T * 1.01])
    recipe = head_recipe(torch.nn.Linear(8, 16, bias=False), 1, torch.float32)
    with pytest.raises(ValueError, match="disagree"):
        decoding_programs.build(recipe, tmp_path / "a.pt2")
    assert not list(tmp_path.iterdir())


@pytest.mark.usefixtures("nothing_ready")
def test_hooks_and_adapters_that_come_later_are_seen():
    (eager, fast), calls = eager_and_fast(), []
    assert_same_replies(fast, eager, tiny.ids(20))
    fast.model.layers[0].mlp.register_forward_hook(lambda *_: calls.append(1))
    get_peft_model(fast, LoraConfig(target_modules=["q_proj"], layers_to_transform=[1])).eval()
    fast.generate(tiny.ids(20).to(DEVICE), **NEW)
    assert len(calls) == NEW["max_new_tokens"]
    assert [fast.model.fast_decoder._weights[layer].kind for layer in fast.model.layers] == [None, None]


@pytest.mark.usefixtures("nothing_ready")
@pytest.mark.skipif(DEVICE != "cpu", reason="fp32 weights are made compact on a CPU")
@torch.no_grad()
def test_compact_weights_are_exact_share_states_and_refuse_training_and_saving(tmp_path):
    eager, fast = eager_and_fast()
    assert fast.model.layers[0].mlp.up_proj.weight.dtype == torch.bfloat16
    assert type(tiny.model().enable_fast_decoding().lm_head) is torch.nn.Linear  # bf16 would round these
    eager(tiny.ids(30)).cache.save(tmp_path / "state")
    logits = (model(tiny.ids(9), cache=NornCache.load(tmp_path / "state")).logits for model in (fast, eager))
    torch.testing.assert_close(*logits)
    for refused in (lambda: fast.save_pretrained(tmp_path), lambda: fast.train()(tiny.ids(3))):
        with pytest.raises(ValueError, match="load it again"):
            refused()


@pytest.mark.usefixtures("nothing_ready")
@torch.no_grad()
def test_8_bit_weights_are_close_and_share_states(tiny_folder, tmp_path):
    exact = NornForCausalLM.from_pretrained(tiny_folder, device_map=DEVICE)
    config = BitsAndBytesConfig(load_in_8bit=True)
    small = NornForCausalLM.from_pretrained(tiny_folder, device_map=DEVICE, quantization_config=config)
    layers = [layer for layer in small.enable_fast_decoding().modules() if isinstance(layer, torch.nn.Linear)]
    assert {(type(each), each.weight.nbytes / each.in_features / each.out_features) for each in layers} == {
        (CompactLinear, 1)
    }
    exact(ids := tiny.ids(7).to(DEVICE)).cache.save(tmp_path / "state")
    logits = (model(ids[:, :2], cache=NornCache.load(tmp_path / "state")).logits for model in (small, exact))
    assert 1e-4 < tiny.relative_error(*logits) < 0.05


@pytest.mark.parametrize("tokens", [1, 2, 4, 7])
@pytest.mark.parametrize(("rows", "width"), [(9, 64), (12, 64), (10, 30)])
def test_the_compiled_product_of_int8_weights(tokens, rows, width):
    torch.manual_seed(0)
    weight, scale = torch.randint(-128, 128, (rows, width)).char(), torch.rand(rows)
    x, layer = torch.randn(tokens, 1, width), CompactLinear(weight, None, scale)
    for actual in (_looped_product(x, layer.weight, scale), layer(x)):
        assert tiny.relative_error(actual, x @ weight.float().T * scale) < 1e-5


@pytest.mark.parametrize("tokens", [1, 3, 20])
@pytest.mark.parametrize("nested", [False, True])
@torch.no_grad()
def test_the_compiled_product_of_nf4_weights_is_that_of_bitsandbytes(tokens, nested):
    torch.manual_seed(0)
    theirs = Linear4bit(192, 10, quant_type="nf4", compress_statistics=nested).to("cpu")
    theirs.support_avx512bf16_for_cpu = False
    make_compact(holder := torch.nn.Sequential(theirs))
    x, ours = torch.randn(tokens, 1, 192), holder[0]
    for actual in (_looped_product(x, ours.weight, ours.scale) + ours.bias, ours(x)):
        assert tiny.relative_error(actual, theirs(x)) < 1e-5


@pytest.mark.usefixtures("nothing_ready")
@pytest.mark.skipif(DEVICE != "cpu", reason="a GPU has bitsandbytes' own kernel")
def test_nf4_blocks_can_be_compiled_and_give_the_same_reply(tiny_folder):
    config = BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4")
    eager, fast = (
        NornForCausalLM.from_pretrained(tiny_folder, device_map="cpu", quantization_config=config) for _ in range(2)
    )
    assert_same_replies(fast.enable_fast_decoding(), eager, tiny.ids(20))
    assert fast.model.fast_decoder._weights[fast.model.layers[0]].kind


@pytest.mark.skipif(DEVICE != "cuda", reason="needs a GPU")
@pytest.mark.usefixtures("nothing_ready")
def test_on_a_gpu_a_reply_is_replayed_from_a_graph(monkeypatch):
    (eager, fast), replays, replay = eager_and_fast(), [], torch.cuda.CUDAGraph.replay
    monkeypatch.setattr(torch.cuda.CUDAGraph, "replay", lambda graph: (replays.append(1), replay(graph)))
    for rows in (1, 3, 1):
        assert_same_replies(fast, eager, tiny.ids(20, rows))
    assert len(replays) >= 3 * (NEW["max_new_tokens"] - 2)
    assert_same_replies(fast, eager, tiny.ids(7).repeat(1, 3), prompt_lookup_num_tokens=3)
