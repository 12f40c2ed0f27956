"""Linear layers, with faster ways of multiplying on a CPU.

A function and not a subclass: quantisers replace only modules whose type is exactly nn.Linear.
"""

import math

import torch
import torch.nn.functional as F
from torch import Tensor, nn

FEW_TOKENS = 8  # up to here, a product is limited by reading the weights
SPLIT_FROM = 2**17  # weights; a smaller matrix is not worth a second thread
WIDEN_FROM = 4  # tokens; with fewer, converting the weights to fp32 costs more than it saves
WIDENED = 2**21  # weights at a time, so that the copy stays in the CPU's cache
EMULATED = {
    dtype
    for dtype, name in ((torch.bfloat16, "bf16"), (torch.float16, "fp16"))
    if torch.backends.mkldnn.is_available() and not getattr(torch.ops.mkldnn, f"_is_mkldnn_{name}_supported")()
}


def linear(layer: nn.Module, x: Tensor) -> Tensor:
    """`layer(x)`. Anything but a plain, unhooked nn.Linear running on a CPU without gradients is simply called."""
    if (
        type(layer) is not nn.Linear
        or not x.is_cpu
        or torch.is_grad_enabled()
        or torch.is_autocast_enabled("cpu")
        or layer._forward_hooks
        or layer._forward_pre_hooks
        or nn.modules.module._has_any_global_hook()
        or "forward" in vars(layer)  # accelerate's offloading
        or type(weight := layer.weight) is not nn.Parameter
    ):
        return layer(x)
    return cpu_product(x, weight, layer.bias)


def cpu_product(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    rows, width = weight.shape
    tokens = x.numel() // width
    if tokens == 1 and torch.compiler.is_compiling():
        out = (weight.float() * x.float().unsqueeze(-2)).sum(-1).to(x.dtype)  # compiles to one loop, on every thread
    elif tokens >= WIDEN_FROM and x.dtype in EMULATED:
        wide = x.float()
        out = torch.cat([F.linear(wide, part.float()).to(x.dtype) for part in weight.split(-(-WIDENED // width))], -1)
    elif 0 < tokens <= FEW_TOKENS and x.dtype == torch.float32 and (parts := _parts(rows, width)) > 1:
        # BLAS reads the matrix of so thin a product on one thread. As a batch of slices, every thread reads one.
        columns = x.reshape(1, tokens, width).mT.expand(parts, -1, -1)
        out = torch.bmm(weight.reshape(parts, -1, width), columns)
        out = (out if tokens == 1 else out.view(rows, tokens).T.contiguous()).view(*x.shape[:-1], rows)
    else:
        return F.linear(x, weight, bias)
    return out if bias is None else out + bias


def _parts(rows: int, width: int) -> int:
    if rows * width < SPLIT_FROM or torch.compiler.is_compiling():
        return 1
    return math.gcd(rows, 1 << (torch.get_num_threads() - 1).bit_length())
