"""The fast ways to do a matmul and attention, each with a public way to fall back on.

`linear` is a function and not a subclass, since quantisers replace only modules whose type is exactly nn.Linear.
`attend` takes one softmax over two sets of keys, each with its own rotation; its shapes are as in attention_norn.py.
"""

import math
import warnings
from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

import torch
import torch.nn.functional as F
from torch import Tensor, nn

Result = TypeVar("Result")

FAILED: set[str] = set()  # the kernels that this process has given up


def with_fallback(name: str, kernel: Callable[..., Result], public: Callable[..., Result], *args: Any) -> Result:
    """A kernel is given up, with one warning, if it fails on arguments that `public` accepts."""
    if name in FAILED:
        return public(*args)
    try:
        return kernel(*args)
    except Exception as error:  # a missing C compiler alone comes as any of three kinds
        # Gradient checkpointing stops its second pass by raising.
        if isinstance(error, torch.OutOfMemoryError) or type(error).__module__ == "torch.utils.checkpoint":
            raise
        reason = f"{type(error).__name__}: {' '.join(str(error).split())[:200]}"
    result = public(*args)
    FAILED.add(name)
    warnings.warn(f"{name} cannot run here, so Norn takes a slower way ({reason})", RuntimeWarning, stacklevel=2)
    return result


FEW_TOKENS = 8  # up to here, a product is limited by reading the weights
SPLIT_FROM = 2**17  # weights; a smaller matrix is not worth a second thread
SEVERAL_TOKENS = 4  # with fewer, converting or rearranging the weights costs more than it saves
WIDENED = 2**21  # weights at a time, so that the copy stays in the CPU's cache
TOKEN_GROUP = 32  # oneDNN keeps most of a megabyte for each shape that it meets, so it is shown few
EMULATED = {  # widening is right anywhere, so a torch that cannot say is taken to emulate
    dtype
    for dtype, name in ((torch.bfloat16, "bf16"), (torch.float16, "fp16"))
    if torch.backends.mkldnn.is_available() and not getattr(torch.ops.mkldnn, f"_is_mkldnn_{name}_supported", bool)()
}
# With AVX-512 on an AMD CPU, oneDNN is twice as fast as the BLAS that torch uses for fp32.
WIDE_VECTORS = torch.backends.mkldnn.is_available() and torch.backends.cpu.get_cpu_capability() == "AVX512"
BY_ONEDNN = {torch.float32, torch.bfloat16} if WIDE_VECTORS else set()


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


class Part(NamedTuple):
    """One set of keys, with the queries rotated as that set needs."""

    queries: Tensor  # [B, H * G, C, D]
    keys: Tensor  # [B, H, N, D]
    values: Tensor
    bias: Tensor  # [B, H or 1, C, N]


def attend(window: Part, bank: Part | None, dropout: float = 0.0) -> Tensor:
    """One softmax over both parts, [B, H * G, C, D]."""
    near = q, k, v, bias = _grouped(window)
    learns = q.requires_grad or k.requires_grad or v.requires_grad
    if bank is None:
        out = F.scaled_dot_product_attention(q, k, v, bias, dropout)
    elif q.is_cpu and not dropout:
        kernel = _MergedOnCpu.apply if learns else _merged
        out = with_fallback("torch's CPU attention kernel", kernel, _widened, *near, *_grouped(bank))
    elif not (dropout or learns) and _efficient_kernel_applies(q, k, v):
        out = with_fallback("torch's efficient attention kernel", _merged, _widened, *near, *_grouped(bank))
    else:
        out = _widened(*near, *_grouped(bank), dropout=dropout)
    return out.reshape(window.queries.shape)


def _widened(*parts: Tensor, dropout: float = 0.0) -> Tensor:
    """One public call that works anywhere: at twice the width, each key meets only its own rotation."""
    q, k, v, bias, far_q, far_k, far_v, far_bias = parts
    width = q.shape[-1]
    keys = torch.cat([F.pad(k, (0, width)), F.pad(far_k, (width, 0))], 2)
    values = F.pad(torch.cat([v, far_v], 2), (0, width))
    queries, bias = torch.cat([q, far_q], 3), torch.cat([bias.expand(*far_bias.shape[:3], -1), far_bias], 3)
    return F.scaled_dot_product_attention(queries, keys, values, bias, dropout, scale=width**-0.5)[..., :width]


def _grouped(part: Part) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Views in which a group of query heads shares its keys and its bias without a copy."""
    q, k, v, bias = part
    (rows, heads, count, width), length = k.shape, q.shape[2]
    if bias.dtype != q.dtype:  # under autocast
        bias = bias.clamp(min=torch.finfo(q.dtype).min / 2).to(q.dtype)
    if length == 1:  # the query heads pose as tokens, so that the keys are read once
        return q.reshape(rows, heads, -1, width), k, v, bias
    q = q.reshape(rows * heads, -1, length, width)
    k, v = (tensor.reshape(rows * heads, 1, count, width).expand(-1, q.shape[1], -1, -1) for tensor in (k, v))
    return q, k, v, bias.expand(-1, heads, -1, -1).reshape(rows * heads, 1, length, count)


def _efficient_kernel_applies(q: Tensor, k: Tensor, v: Tensor) -> bool:
    """It has no bf16 before sm_80, for one."""
    if not q.is_cuda or q.shape[-1] % 8:
        return False
    return torch.backends.cuda.can_use_efficient_attention(
        torch.backends.cuda.SDPAParams(q, k, v, None, 0.0, False, False)
    )


def _merged(*parts: Tensor) -> Tensor:
    return _merge(parts[:4], parts[4:])[0]


def _merge(window: tuple[Tensor, ...], bank: tuple[Tensor, ...]) -> tuple[Tensor, Tensor, Tensor]:
    """The output, and the log of each part's mass."""
    (near, near_mass), (far, far_mass) = _attend_with_mass(*window), _attend_with_mass(*bank)
    return near.lerp(far, (far_mass - near_mass).sigmoid().to(near.dtype)[..., None]), near_mass, far_mass


class _MergedOnCpu(torch.autograd.Function):
    """Given the merged output and mass, the kernel's own backward pass gives each part's exact gradients."""

    @staticmethod
    def forward(ctx: Any, *parts: Tensor) -> Tensor:
        out, near_mass, far_mass = _merge(parts[:4], parts[4:])
        ctx.save_for_backward(out, near_mass.logaddexp(far_mass), *parts)
        return out

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, d_out: Tensor) -> tuple[Tensor | None, ...]:
        name = "the backward pass of torch's CPU attention kernel"
        gradients = with_fallback(name, _kernel_gradients, _recomputed_gradients, d_out, *ctx.saved_tensors)
        return *gradients[:3], None, *gradients[3:], None


def _kernel_gradients(d_out: Tensor, out: Tensor, mass: Tensor, *parts: Tensor) -> tuple[Tensor, ...]:
    kernel = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu_backward
    near, far = (
        kernel(d_out, q, k, v, out, mass, 0.0, False, attn_mask=bias) for q, k, v, bias in (parts[:4], parts[4:])
    )
    return *near, *far


@torch.enable_grad()
def _recomputed_gradients(d_out: Tensor, out: Tensor, mass: Tensor, *parts: Tensor) -> tuple[Tensor, ...]:
    near, far = ([tensor.detach().requires_grad_() for tensor in part] for part in (parts[:3], parts[4:7]))
    return torch.autograd.grad(_widened(*near, parts[3], *far, parts[7]), near + far, d_out)


def _attend_with_mass(q: Tensor, k: Tensor, v: Tensor, bias: Tensor) -> tuple[Tensor, Tensor]:
    """SDPA's own kernels, called directly for the log-sum-exp that the public function drops."""
    if q.is_cpu:
        return torch.ops.aten._scaled_dot_product_flash_attention_for_cpu(q, k, v, attn_mask=bias)
    count = k.shape[2]
    aligned = F.pad(bias, (0, 16 - count % 16))[..., :count].expand(*q.shape[:3], count)
    out, mass, *_ = torch.ops.aten._scaled_dot_product_efficient_attention(q, k, v, aligned, True)
    return out, mass[..., : q.shape[2]]
