import pytest
import tiny
import torch
from torch import nn

from norn import kernels_norn, linear_norn
from norn.linear_norn import linear


def _in_bf16_by_blas(kernel):
    usable = {torch.float32} if torch.backends.mkldnn.is_available() else set()
    return lambda x, *rest: (kernel if x.dtype in usable else nn.functional.linear)(x, *rest)


@pytest.fixture(autouse=True, params=["emulated bf16", "onednn", "blas"])
def every_fast_path(monkeypatch, request):
    if request.param == "onednn" and (
        torch.bfloat16 in linear_norn.EMULATED or not torch.backends.mkldnn.is_available()
    ):
        # oneDNN has no bf16 on this CPU, so only the padding and reshaping round its kernel are tested.
        monkeypatch.setattr(linear_norn, "_by_onednn", _in_bf16_by_blas(linear_norn._by_onednn))
    monkeypatch.setattr(kernels_norn, "FAILED", set())
    monkeypatch.setattr(
        linear_norn, "BY_ONEDNN", {torch.float32, torch.bfloat16} if request.param == "onednn" else set()
    )
    monkeypatch.setattr(linear_norn, "EMULATED", {torch.bfloat16} if request.param == "emulated bf16" else set())
    monkeypatch.setattr(torch, "get_num_threads", lambda: 3)
    monkeypatch.setattr(linear_norn, "WIDENED", 2**16)
    yield
    assert not kernels_norn.FAILED


@pytest.mark.parametrize("shape", [(1, 1), (3, 1), (2, 4), (2, 9), (5,)])
@pytest.mark.parametrize("rows", [512, 514, 515])
@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 1e-5), (torch.bfloat16, 1e-2)])
@torch.no_grad()
def test_it_gives_what_the_layer_does(shape, rows, dtype, tolerance):
    torch.manual_seed(0)
    layer, x = nn.Linear(300, rows, dtype=dtype), torch.randn(*shape, 600, dtype=dtype)[..., ::2]
    out = linear(layer, x)
    assert (out.dtype, out.shape, out.is_contiguous()) == (dtype, (*shape, rows), True)
    assert tiny.relative_error(out.float(), layer(x).float()) < tolerance
    assert tiny.relative_error(linear(layer, x, any_layout=True).float(), out.float()) < tolerance


@torch.no_grad()
def test_weights_may_lie_in_memory_in_any_order():
    torch.manual_seed(0)
    layer, x = nn.Linear(300, 512, bias=False), torch.randn(2, 9, 300)
    for weight in (torch.randn(300, 512).T, torch.randn(512, 600)[:, ::2], torch.randn(300).expand(512, -1)):
        layer.weight = nn.Parameter(weight)
        assert tiny.relative_error(linear(layer, x), layer(x)) < 1e-5


@torch.no_grad()
def test_hooks_still_run():
    layer = nn.Linear(300, 512)
    layer.register_forward_hook(lambda _, __, out: torch.zeros_like(out))
    assert not linear(layer, torch.ones(1, 1, 300)).any()
