"""Each private or optional kernel is made unavailable, and the result stays the same."""

import sys
import warnings

import pytest
import tiny
import torch
from transformers import GenerationMixin

from norn import NornForCausalLM, hooks_norn, kernels_norn, linear_norn, memory_delta
from norn.scripts.common import devices

CPU_KERNEL = "_scaled_dot_product_flash_attention_for_cpu"


@pytest.fixture(autouse=True)
def nothing_given_up(monkeypatch):
    monkeypatch.setattr(kernels_norn, "FAILED", set())


def broken(*_, **__):
    raise RuntimeError("Failed to find C compiler")


def results(model):
    ids = tiny.ids(70)
    loss = model.train()(ids, labels=ids).loss
    out = model.eval().generate(ids, max_new_tokens=3, return_dict_in_generate=True, output_logits=True)
    return torch.autograd.grad(loss, model.model.embed_tokens.weight), out.logits


def without_triton(patch):
    patch.setattr(kernels_norn, "TRITON_DEVICES", {"cpu"})
    patch.setitem(sys.modules, "norn.fused_attention", None)
    patch.setitem(sys.modules, "norn.fused_titans_hrr", None)


def without_fla(patch):
    patch.setattr(memory_delta, "FLA_DEVICE", "cpu")
    patch.setitem(sys.modules, "fla.ops.gated_delta_rule", None)


def without_onednn(patch):
    patch.setattr(linear_norn, "BY_ONEDNN", {torch.float32})
    patch.setattr(torch.ops.mkldnn, "_linear_pointwise", broken, raising=False)


@pytest.mark.parametrize(
    "remove",
    [
        without_triton,
        without_fla,
        without_onednn,
        lambda patch: patch.setattr(torch.ops.aten, CPU_KERNEL, broken),
        lambda patch: patch.setattr(torch.ops.aten, f"{CPU_KERNEL}_backward", broken),
    ],
    ids=["triton", "fla", "onednn", "attention", "attention backward"],
)
def test_a_kernel_that_fails_gives_one_warning_and_the_same_results(remove, monkeypatch):
    model = tiny.model(memory_type="delta", memory_feature_dim=32).bfloat16() if remove is without_fla else tiny.model()
    expected = results(model)
    remove(monkeypatch)
    with pytest.warns(RuntimeWarning, match="cannot run here") as caught:
        torch.testing.assert_close(results(model), expected, rtol=1e-3, atol=1e-4)
    assert len(caught) == 1


def test_use_kernels_turns_triton_and_fla_off(tmp_path, monkeypatch):
    tiny.model(second_memory_type="delta", memory_feature_dim=32).save_pretrained(tmp_path)
    without_triton(monkeypatch)
    without_fla(monkeypatch)
    results(NornForCausalLM.from_pretrained(tmp_path, dtype=torch.bfloat16, use_kernels=False))
    assert not kernels_norn.FAILED


def test_bad_input_and_checkpointing_cost_no_kernel():
    with pytest.raises(RuntimeError):
        kernels_norn.with_fallback("any", broken, broken)
    (model := tiny.model()).gradient_checkpointing_enable()
    results(model)
    assert not kernels_norn.FAILED


@torch.no_grad()
def test_a_gpu_without_the_efficient_kernel_is_never_given_it(monkeypatch):
    torch.manual_seed(0)
    parts = [kernels_norn.Part(*torch.randn(3, 1, 2, 5, 8), torch.zeros(1, 1, 5, 5)) for _ in range(2)]
    expected = kernels_norn.attend(*parts)
    monkeypatch.setattr(torch.Tensor, "is_cpu", False)
    monkeypatch.setattr(torch.Tensor, "is_cuda", True)
    monkeypatch.setattr(torch.backends.cuda, "can_use_efficient_attention", lambda _: False)
    with warnings.catch_warnings(action="error"):
        torch.testing.assert_close(kernels_norn.attend(*parts), expected)
    monkeypatch.setattr(torch.backends.cuda, "can_use_efficient_attention", lambda _: True)
    with pytest.warns(RuntimeWarning, match="efficient attention"):
        torch.testing.assert_close(kernels_norn.attend(*parts), expected)


@pytest.mark.parametrize(("capability", "dtype"), [((7, 5), torch.float16), ((8, 0), torch.bfloat16)])
def test_auto_is_fp16_on_a_gpu_without_bf16(capability, dtype, monkeypatch):
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: capability)
    assert devices.pick_dtype("auto", torch.device("cuda")) == dtype


def test_a_device_that_fails_its_trial_is_not_used(monkeypatch, capsys):
    seed = torch.get_rng_state()
    assert devices.find_fault(torch.device("cpu")) is None
    assert torch.equal(torch.get_rng_state(), seed)
    monkeypatch.setattr(torch.accelerator, "current_accelerator", lambda **_: torch.device("meta"))
    monkeypatch.setattr(torch.accelerator, "device_count", lambda: 1)
    assert devices.pick_device() == torch.device("cpu")
    assert "meta cannot run Norn" in capsys.readouterr().err
    with pytest.raises(ValueError, match="cannot run Norn"):
        devices.pick_device("meta")


@pytest.mark.parametrize("changed", [None, lambda self, input_ids, model_kwargs: None])
def test_a_changed_private_hook_is_named(changed, monkeypatch):
    monkeypatch.setattr(GenerationMixin, "_prefill", changed) if changed else monkeypatch.delattr(
        GenerationMixin, "_prefill"
    )
    with pytest.raises(ImportError, match=r"GenerationMixin\._prefill, which Norn builds on, has changed"):
        hooks_norn.check_hooks()


def test_every_private_hook_that_norn_overrides_is_checked():
    ours, theirs = set(), set()
    for base in NornForCausalLM.__mro__:
        private = {name for name in vars(base) if name.startswith("_") and not name.startswith(("__", "_abc"))}
        (ours if base.__module__.startswith("norn.") else theirs).update(private)
    assert ours & theirs <= {name for hooks in hooks_norn.HOOKS.values() for name in hooks}
