"""The Titans-HRR recurrence on packed spectra: a plain loop, a single step, a chunked path, and the choice of one.

A packed spectrum holds the F = D // 2 + 1 bins of a real vector as D reals: every real part, then the imaginary
parts of bins 1 to (D - 1) // 2. A state is fp32, [B, H, 2, R, F]: the real and imaginary planes of R copies.
For copy r and bin f, with g = (f + r) % F:

    Y_t[f]    = sum_r M_{t-1}[r, f] * conj(Q_t[g])
    M_t[r, f] = retention_t * M_{t-1}[r, f] + strength_t * K_t[g] * V_t[f]
"""

import math
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from .kernels_norn import runs_triton, with_fallback
from .memory_layer import chunks_with_decay
from .precision_norn import without_autocast

SOFTNESS = 0.01  # a unit key is z / sqrt(|z|^2 + SOFTNESS)


class Tables(NamedTuple):
    forward: Tensor  # [D, D]: x @ forward is rfft(x), packed
    inverse: Tensor  # [D, D]: packed @ inverse is the irfft
    places: Tensor  # packed[places] * sign is [[re, im], [-im, re]] of bins 0 to F + R - 2, wrapping around
    sign: Tensor


def pack(spectrum: Tensor, width: int) -> Tensor:
    return torch.cat([spectrum.real, spectrum.imag[..., 1 : (width + 1) // 2]], -1)


def unpack(packed: Tensor) -> Tensor:
    width = packed.shape[-1]
    bins = width // 2 + 1
    return torch.complex(packed[..., :bins], F.pad(packed[..., bins:], (1, 1 - width % 2)))


def unit(z: Tensor) -> Tensor:
    return z * (z.real.square() + z.imag.square() + SOFTNESS).rsqrt()


def _build_tables(width: int, copies: int, device: torch.device) -> Tables:
    """On the device itself and in fp32, so that they do not split the CUDA graph of a step that is being compiled."""
    bins = width // 2 + 1
    place = torch.arange(width, device=device)
    frequency = torch.where(place < bins, place, place - bins + 1)
    turns = (place.unsqueeze(1) * frequency + width // 2) % width - width // 2  # a small angle is a precise one
    angle = turns.float() * (2 * math.pi / width)
    forward = torch.where(place < bins, angle.cos(), -angle.sin())
    inverse = forward.T * torch.where(2 * frequency % width == 0, 1, 2).unsqueeze(1) / width

    real = torch.arange(bins + copies - 1, device=device) % bins
    has_imag = 2 * real % width != 0  # all but the DC and Nyquist bins
    imag, one = (real + bins - 1) * has_imag, torch.ones_like(real)
    places, sign = torch.cat([real, imag, imag, real]), torch.cat([one, one * has_imag, -one * has_imag, one])
    return Tables(forward, inverse.contiguous(), places, sign.float())


_TABLES: dict[tuple[int, int, torch.device], Tables] = {}


def _tables(width: int, copies: int, device: torch.device) -> Tables:
    """Not functools.cache, which torch.compile sees through: it would rebuild the tables at every step."""
    key = (width, copies, device)
    if key not in _TABLES:
        if torch.compiler.is_compiling():
            return _build_tables(*key)
        with torch.inference_mode(False):  # autograd may use them later
            _TABLES[key] = _build_tables(*key)
    return _TABLES[key]


def to_spectrum(x: Tensor) -> Tensor:
    return x @ _tables(x.shape[-1], 1, x.device).forward.to(x.dtype)


def from_spectrum(packed: Tensor) -> Tensor:
    return packed @ _tables(packed.shape[-1], 1, packed.device).inverse.to(packed.dtype)


def scan(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    retention: Tensor,
    strength: Tensor,
    state: Tensor,
    unit_keys: bool,
    in_place: bool,
    use_kernels: bool = True,
) -> tuple[Tensor, Tensor]:
    """Packed q, k, v [B, T, H, D] and fp32 gates [B, T, H] to the packed reads and the last state.

    `in_place` is for one token without gradients, and overwrites `state`.
    """
    arguments = q, k, v, retention, strength, state, unit_keys, in_place
    compiles_a_step = q.shape[1] == 1 and torch.compiler.is_compiling()  # which a compiler fuses itself
    if use_kernels and runs_triton(q) and not compiles_a_step:
        return with_fallback("Triton", _in_triton, _in_torch, *arguments)
    return _in_torch(*arguments)


def _in_triton(
    q: Tensor, k: Tensor, v: Tensor, retention: Tensor, strength: Tensor, state: Tensor, unit_keys: bool, in_place: bool
) -> tuple[Tensor, Tensor]:
    from .fused_titans_hrr import fused_scan

    return fused_scan(q, k, v, retention, strength, state, SOFTNESS if unit_keys else 0.0, in_place)


def _in_torch(
    q: Tensor, k: Tensor, v: Tensor, retention: Tensor, strength: Tensor, state: Tensor, unit_keys: bool, in_place: bool
) -> tuple[Tensor, Tensor]:
    if q.shape[1] == 1:
        return step(q, k, v, retention, strength, state, unit_keys, in_place)
    return chunked(q, k, v, retention, strength, state, unit_keys)


def loop(
    q: Tensor, k: Tensor, v: Tensor, retention: Tensor, strength: Tensor, state: Tensor, unit_keys: bool
) -> tuple[Tensor, Tensor]:
    """The recurrence as written, in the state's precision. Every other path is checked against it."""
    query, key, value = (unpack(x.to(state.dtype)) for x in (q, k, v))
    if unit_keys:
        query, key = (z / (z.real**2 + z.imag**2 + SOFTNESS).sqrt() for z in (query, key))
    query, key = (torch.stack([z.roll(-r, -1) for r in range(state.shape[3])], 3) for z in (query, key))
    memory, reads = torch.complex(*state.unbind(2)), []
    tokens = (
        x.unbind(1) for x in (query, key, value.unsqueeze(3), retention[..., None, None], strength[..., None, None])
    )
    for query_t, key_t, value_t, retention_t, strength_t in zip(*tokens, strict=True):
        reads.append((memory * query_t.conj()).sum(2))
        memory = retention_t * memory + strength_t * key_t * value_t
    return pack(torch.stack(reads, 1), q.shape[-1]), torch.stack([memory.real, memory.imag], 2)


def step(
    q: Tensor, k: Tensor, v: Tensor, retention: Tensor, strength: Tensor, state: Tensor, unit_keys: bool, in_place: bool
) -> tuple[Tensor, Tensor]:
    """One token in real arithmetic, which compiles, and in few ops, which is what eager decoding pays for."""
    batch, _, heads, width = q.shape
    copies, bins = state.shape[-2:]
    _, _, places, sign = _tables(width, copies, q.device)
    z = (torch.cat([q, k, v]).reshape(-1, width).index_select(1, places) * sign).view(3, batch, heads, 2, 2, -1)
    value = z[2, :, :, 0, :, None, None, :bins]
    if unit_keys:
        z = z * (z * z).sum(3, keepdim=True).add_(SOFTNESS).rsqrt_()
    query, key, _ = z.unfold(-1, bins, 1).unbind()  # [B, H, 2, 2, R, F]
    read = (query * state.unsqueeze(2)).sum((3, 4)).view(batch, 1, heads, 2 * bins)
    bound = (key * value).sum(2)
    retention = retention.view(batch, heads, 1, 1, 1)
    state = state.mul_(retention) if in_place else state * retention
    state.addcmul_(bound, strength.view(batch, heads, 1, 1, 1))
    return torch.cat([read[..., :bins], read[..., bins + 1 : width + 1]], -1), state


def chunked(
    q: Tensor, k: Tensor, v: Tensor, retention: Tensor, strength: Tensor, state: Tensor, unit_keys: bool
) -> tuple[Tensor, Tensor]:
    query, key, value = (unpack(x.float()) for x in (q, k, v * strength.unsqueeze(-1)))
    if unit_keys:
        query, key = unit(query), unit(key)
    read, memory = chunked_complex(query, key, value, retention, torch.complex(*state.unbind(2)))
    return pack(read, q.shape[-1]), torch.stack([memory.real, memory.imag], 2)


def chunked_complex(
    query: Tensor, key: Tensor, value: Tensor, retention: Tensor, memory: Tensor
) -> tuple[Tensor, Tensor]:
    """`chunked` on complex spectra [B, T, H, F], with the values already scaled, and a complex memory [B, H, R, F]."""
    query, key, value, retention = (x.transpose(1, 2) for x in (query, key, value, retention))
    if (copies := memory.shape[2]) > 1:
        query, key = (torch.cat([z, z[..., : copies - 1]], -1) for z in (query, key))
    read, memory = _ChunkedScan.apply(query, key, value, retention, memory)
    return read.transpose(1, 2), memory


def superpose(key: Tensor, value: Tensor, strength: Tensor, copies: int) -> Tensor:
    """The state [P, R, F] that the Titans-HRR recurrence writes from zero with a retention of 1.

    `key` and `value` are complex [P, T, F]. With nothing to read on the way, the scan is one matrix product.
    """
    bins = torch.arange(key.shape[-1], device=key.device)
    pairs = (value * strength.unsqueeze(-1)).mT @ key
    return pairs[:, bins, (bins + bins[:copies, None]) % len(bins)]


class _ChunkedScan(torch.autograd.Function):
    """Complex query and key [B, H, T, F + R - 1], scaled value [B, H, T, F] and memory [B, H, R, F].

    Only one chunk's states exist at a time: the backward pass recomputes them from the state entering the chunk.
    """

    @staticmethod
    def forward(
        ctx: Any, query: Tensor, key: Tensor, value: Tensor, retention: Tensor, memory: Tensor
    ) -> tuple[Tensor, Tensor]:
        bins = value.shape[-1]
        reads, edges = [], []
        rotated = (_rotations(z, bins) for z in (_conj(query), key))
        for q_conj, k, v, decay in chunks_with_decay(retention, *rotated, value):
            if any(ctx.needs_input_grad):
                edges.append(memory)
            states = _product(decay, torch.cat([memory.unsqueeze(2), k * v.unsqueeze(3)], 2))
            memory = states[:, :, -1].clone()
            reads.append(_sum_copies(states[:, :, :-1] * q_conj))
        ctx.save_for_backward(query, key, value, retention, *edges)
        return torch.cat(reads, 2), memory

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, d_read: Tensor, d_memory: Tensor) -> tuple[Tensor, ...]:
        query, key, value, retention, *edges = ctx.saved_tensors
        rotated = (_rotations(z, value.shape[-1]) for z in (query, key, _conj(key)))
        chunks = chunks_with_decay(retention, *rotated, value.unsqueeze(3), d_read.contiguous().unsqueeze(3))
        gradients = []
        with without_autocast(query.device):
            for (q, k, k_conj, v, dy, decay), edge in zip(reversed(chunks), reversed(edges), strict=True):
                before = _product(decay[:, :, :-1], torch.cat([edge.unsqueeze(2), k * v], 2))
                d_writes = _product(decay.mT, torch.cat([dy * q, d_memory.unsqueeze(2)], 2))
                d_memory, d_after = d_writes[:, :, 0], d_writes[:, :, 1:]
                d_query, d_key = _overlap_add(before * _conj(dy)), _overlap_add(d_after * _conj(v))
                d_retention = (torch.view_as_real(before) * torch.view_as_real(d_after)).sum((3, 4, 5))
                gradients.append((d_query, d_key, _sum_copies(d_after * k_conj), d_retention))
        return *(torch.cat(parts[::-1], 2) for parts in zip(*gradients, strict=True)), d_memory


def _conj(z: Tensor) -> Tensor:
    return z.conj().resolve_conj()  # left lazy, it would be resolved after broadcasting to every copy


def _rotations(z: Tensor, bins: int) -> Tensor:
    """[..., F + R - 1] seen as [..., R, F]."""
    return z.unfold(-1, bins, 1)


def _overlap_add(z: Tensor) -> Tensor:
    """The transpose of `_rotations`: row r is moved r places right, and the rows are summed."""
    copies, bins = z.shape[-2:]
    if copies > 1:
        z = F.pad(z, (0, copies)).flatten(-2)[..., :-copies].unflatten(-1, (copies, bins + copies - 1))
    return _sum_copies(z)


def _sum_copies(z: Tensor) -> Tensor:
    if z.shape[3] == 1:
        return z.squeeze(3)
    return torch.view_as_complex(torch.view_as_real(z).sum(3))  # faster than the complex sum


def _product(matrix: Tensor, states: Tensor) -> Tensor:
    """A real matrix times complex [B, H, C + 1, R, F], along time."""
    planes = torch.view_as_real(states)
    return torch.view_as_complex((matrix @ planes.flatten(3)).unflatten(3, planes.shape[3:]))
