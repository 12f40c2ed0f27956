"""The fast ways to attend, each with a public way to fall back on, and what all kernels share.

`attend` takes one softmax over two sets of keys, each with its own rotation; its shapes are as in attention_norn.py.
"""

import warnings
from collections.abc import Callable
from functools import reduce
from importlib.util import find_spec
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

FAILED: set[str] = set()  # the kernels that this process has given up
TRITON_DEVICES = set() if find_spec("triton") is None else {"meta", "cuda"} if torch.version.cuda else {"meta"}


def with_fallback[Result](
    name: str, kernel: Callable[..., Result], public: Callable[..., Result], *args: Any
) -> Result:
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


def runs_triton(tensor: Tensor) -> bool:
    return tensor.device.type in TRITON_DEVICES


def launch(kernel: Any, programs: int, first: Tensor, *args: Any, **options: Any) -> None:
    """On one axis, since the others stop at 65,535. Like any op, a kernel computes nothing on the meta device."""
    if not first.is_meta:
        with torch.cuda.device_of(first):
            kernel[(programs,)](first, *args, enable_fp_fusion=True, **options)


def in_memory(tensor: Tensor) -> Tensor:
    """Makes a compiler store it. It might otherwise compute it again in every loop that reads it."""
    tensor = tensor.contiguous()
    return tensor.as_strided(tensor.shape, tensor.stride())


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
    if window.queries.shape[2] == 1 and torch.compiler.is_compiling() and not dropout:
        out = _looped([near] if bank is None else [near, _grouped(bank)])
    elif bank is None:
        out = F.scaled_dot_product_attention(q, k, v, bias, dropout)
    elif q.is_cpu and not dropout:
        kernel = _MergedOnCpu.apply if learns else _merged
        out = with_fallback("torch's CPU attention kernel", kernel, _widened, *near, *_grouped(bank))
    elif not (dropout or learns) and _efficient_kernel_applies(q, k, v):
        out = with_fallback("torch's efficient attention kernel", _merged, _widened, *near, *_grouped(bank))
    else:
        out = _widened(*near, *_grouped(bank), dropout=dropout)
    return out.reshape(window.queries.shape)


def _looped(parts: list[tuple[Tensor, Tensor, Tensor, Tensor]]) -> Tensor:
    """One token a row, as sums that compile to one pass over the keys and one over the values, in fp32."""
    scores = []
    for q, k, _, bias in parts:
        queries = in_memory(q.float() * q.shape[3] ** -0.5).unbind(2)
        scores.append(torch.stack([(k.float() * each[:, :, None]).sum(3) for each in queries], 2) + bias)
    top = reduce(torch.maximum, (each.amax(3, keepdim=True) for each in scores))
    weights = [in_memory((each - top).exp()) for each in scores]
    totals = (
        torch.stack([(v.float() * head[..., None]).sum(2) for head in each.unbind(2)], 2)
        for each, (_, _, v, _) in zip(weights, parts, strict=True)
    )
    mass = reduce(torch.add, (each.sum(3, keepdim=True) for each in weights))
    return (reduce(torch.add, totals) / mass).to(parts[0][0].dtype)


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
