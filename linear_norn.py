"""Linear layers, with faster ways of multiplying on a CPU.

A function and not a subclass: quantisers replace only modules whose type is exactly nn.Linear.
"""

import math
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from .kernels_norn import with_fallback

FEW_TOKENS = 8  # up to here, a product is limited by reading the weights
SPLIT_FROM = 2**17  # weights; a smaller matrix is not worth a second thread
SEVERAL_TOKENS = 4  # with fewer, converting or rearranging the weights costs more than it saves
WIDENED = 2**21  # weights at a time, so that the copy stays in the CPU's cache
LARGE_BLOCK = 31 * 2**20  # bytes; glibc ignores a block of over 32 MiB
TOKEN_GROUP = 32  # oneDNN keeps most of a megabyte for each shape that it meets, so it is shown few
EMULATED = {  # widening is right anywhere, so a torch that cannot say is taken to emulate
    dtype
    for dtype, name in ((torch.bfloat16, "bf16"), (torch.float16, "fp16"))
    if torch.backends.mkldnn.is_available() and not getattr(torch.ops.mkldnn, f"_is_mkldnn_{name}_supported", bool)()
}
# With AVX-512 on an AMD CPU, oneDNN is twice as fast as the BLAS that torch uses for fp32.
WIDE_VECTORS = torch.backends.mkldnn.is_available() and torch.backends.cpu.get_cpu_capability() == "AVX512"
BY_ONEDNN = {torch.float32, torch.bfloat16} if WIDE_VECTORS else set()


def keep_freed_memory() -> None:
    """glibc hands freed memory back to the system, to be faulted in again by every layer, until it has seen a large
    block go. It then keeps twice that much, which makes a long prompt a sixth faster to read."""
    torch.empty(LARGE_BLOCK, dtype=torch.uint8, device="cpu")


def is_plain_on_cpu(layer: nn.Module) -> bool:
    """An nn.Linear that nothing has quantised, offloaded or hooked."""
    return (
        type(layer) is nn.Linear
        and type(weight := layer.weight) is nn.Parameter
        and weight.is_cpu
        and not _may_be_hooked(layer)
        and "forward" not in vars(layer)  # accelerate's offloading
    )


def _may_be_hooked(layer: nn.Module) -> bool:
    try:
        return bool(layer._forward_hooks or layer._forward_pre_hooks or nn.modules.module._has_any_global_hook())
    except AttributeError:  # torch keeps these private
        return True


def linear(layer: Any, x: Tensor, any_layout: bool = False) -> Tensor:
    """`layer(x)`. With `any_layout`, the result may lie in memory feature by feature, which BLAS writes faster."""
    if torch.is_grad_enabled() or not is_plain_on_cpu(layer) or torch.is_autocast_enabled("cpu"):
        return layer(x)
    return cpu_product(x, layer.weight, layer.bias, any_layout)


def cpu_product(x: Tensor, weight: Tensor, bias: Tensor | None = None, any_layout: bool = False) -> Tensor:
    rows, width = weight.shape
    tokens = x.numel() // width
    if tokens == 1 and torch.compiler.is_compiling():
        out = (weight.float() * x.float().unsqueeze(-2)).sum(-1).to(x.dtype)  # compiles to one loop, on every thread
    elif tokens >= SEVERAL_TOKENS and x.dtype in EMULATED:
        wide = x.float()
        out = torch.cat([F.linear(wide, part.float()).to(x.dtype) for part in weight.split(-(-WIDENED // width))], -1)
    elif tokens >= SEVERAL_TOKENS and x.dtype in BY_ONEDNN and not torch.compiler.is_compiling():
        flat = x.reshape(tokens, width)
        if tokens > FEW_TOKENS and tokens % TOKEN_GROUP:
            flat = F.pad(flat, (0, 0, 0, -tokens % TOKEN_GROUP))
        out = with_fallback("oneDNN's linear kernel", _by_onednn, F.linear, flat, weight, bias)
        return out[:tokens].view(*x.shape[:-1], rows)
    elif 0 < tokens <= FEW_TOKENS and x.dtype == torch.float32 and (parts := _parts(rows, width)) > 1:
        # BLAS reads the matrix of so thin a product on one thread. As a batch of slices, every thread reads one.
        columns = x.reshape(1, tokens, width).mT.expand(parts, -1, -1)
        out = torch.bmm(weight.reshape(parts, -1, width), columns)
        out = (out if tokens == 1 else out.view(rows, tokens).T.contiguous()).view(*x.shape[:-1], rows)
    elif any_layout and tokens > FEW_TOKENS and x.dtype == torch.float32:
        out = (weight @ x.flatten(0, -2).T).T.unflatten(0, x.shape[:-1])
    else:
        return F.linear(x, weight, bias)
    return out if bias is None else out + bias


def _by_onednn(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    return torch.ops.mkldnn._linear_pointwise(x, weight, bias, "none", [], "")


def _parts(rows: int, width: int) -> int:
    if rows * width < SPLIT_FROM or torch.compiler.is_compiling():
        return 1
    return math.gcd(rows, 1 << (torch.get_num_threads() - 1).bit_length())
