"""The Titans-HRR recurrence on packed spectra: a chunked path, a single step, and the choice of the Triton kernels.

A packed spectrum holds the F = D // 2 + 1 bins of a real vector as D reals: every real part, then the imaginary
parts of bins 1 to (D - 1) // 2. A state is fp32, [B, H, 2, R, F]: the real and imaginary planes of R copies.
For copy r and bin f, with g = (f + r) % F:

    Y_t[f]    = sum_r M_{t-1}[r, f] * conj(Q_t[g])
    M_t[r, f] = retention_t * M_{t-1}[r, f] + scale_t * K_t[g] * V_t[f]
"""

import math
from contextlib import AbstractContextManager, nullcontext
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

SOFTNESS = 0.01  # a unit key is z / sqrt(|z|^2 + SOFTNESS)
CHUNK = 32


class Tables(NamedTuple):
    forward: Tensor  # [D, D]: x @ forward is rfft(x), packed
    inverse: Tensor  # [D, D]: packed @ inverse is the irfft
    index: Tensor  # packed[index] * sign is [[re, im], [-im, re]] of bins 0 to F + R - 2, wrapping around
    sign: Tensor


def pack(spectrum: Tensor, width: int) -> Tensor:
    return torch.cat([spectrum.real, spectrum.imag[..., 1 : (width + 1) // 2]], -1)


def unpack(packed: Tensor) -> Tensor:
    width = packed.shape[-1]
    bins = width // 2 + 1
    return torch.complex(packed[..., :bins], F.pad(packed[..., bins:], (1, 1 - width % 2)))


def _build_tables(width: int, copies: int, device: torch.device) -> Tables:
    bins = width // 2 + 1
    place = torch.arange(width, device="cpu")
    frequency = torch.where(place < bins, place, place - bins + 1)
    angle = (place.unsqueeze(1) * frequency).double() * (2 * math.pi / width)
    forward = torch.where(place < bins, angle.cos(), -angle.sin())
    inverse = forward.T * torch.where(2 * frequency % width == 0, 1.0, 2.0).unsqueeze(1) / width

    real = torch.arange(bins + copies - 1, device="cpu") % bins
    has_imag = 2 * real % width != 0  # all but the DC and Nyquist bins
    imag, one = (real + bins - 1) * has_imag, torch.ones_like(real)
    index, sign = torch.cat([real, imag, imag, real]), torch.cat([one, one * has_imag, -one * has_imag, one])
    forward, inverse, sign = (table.float().contiguous().to(device) for table in (forward, inverse, sign))
    return Tables(forward, inverse, index.to(device), sign)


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


def without_autocast(device: torch.device) -> AbstractContextManager:
    """Entering torch.autocast costs as much as several small ops, so it is entered only to switch it off."""
    return torch.autocast(device.type, enabled=False) if torch.is_autocast_enabled(device.type) else nullcontext()


def to_spectrum(x: Tensor) -> Tensor:
    return x @ _tables(x.shape[-1], 1, x.device).forward.to(x.dtype)


def from_spectrum(packed: Tensor) -> Tensor:
    return packed @ _tables(packed.shape[-1], 1, packed.device).inverse.to(packed.dtype)


def scan(
    q: Tensor, k: Tensor, v: Tensor, retention: Tensor, scale: Tensor, state: Tensor, unit_keys: bool, in_place: bool
) -> tuple[Tensor, Tensor]:
    """Packed q, k, v [B, T, H, D] and fp32 gates [B, T, H] to the packed reads and the last state.

    `in_place` is for one token without gradients, and overwrites `state`.
    """
    if q.shape[1] == 1:
        return step(q, k, v, retention, scale, state, unit_keys, in_place)
    return chunked(q, k, v, retention, scale, state, unit_keys)


def step(
    q: Tensor, k: Tensor, v: Tensor, retention: Tensor, scale: Tensor, state: Tensor, unit_keys: bool, in_place: bool
) -> tuple[Tensor, Tensor]:
    """One token in real arithmetic, which compiles, and in few ops, which is what eager decoding pays for."""
    batch, _, heads, width = q.shape
    copies, bins = state.shape[-2:]
    _, _, index, sign = _tables(width, copies, q.device)
    z = (torch.cat([q, k, v]).view(-1, width).index_select(1, index) * sign).view(3, batch, heads, 2, 2, -1)
    value = z[2, :, :, 0, :, None, None, :bins]
    if unit_keys:
        z = z * (z * z).sum(3, keepdim=True).add_(SOFTNESS).rsqrt_()
    query, key, _ = z.unfold(-1, bins, 1).unbind()  # [B, H, 2, 2, R, F]
    read = (query * state.unsqueeze(2)).sum((3, 4)).view(batch, 1, heads, 2 * bins)
    bound = (key * value).sum(2)
    retention = retention.view(batch, heads, 1, 1, 1)
    state = state.mul_(retention) if in_place else state * retention
    state.addcmul_(bound, scale.view(batch, heads, 1, 1, 1))
    return torch.cat([read[..., :bins], read[..., bins + 1 : width + 1]], -1), state


def chunked(
    q: Tensor, k: Tensor, v: Tensor, retention: Tensor, scale: Tensor, state: Tensor, unit_keys: bool
) -> tuple[Tensor, Tensor]:
    memory = torch.complex(*state.unbind(2))
    reads = []
    for piece in zip(*(x.transpose(1, 2).split(CHUNK, 2) for x in (q, k, v, retention, scale)), strict=True):
        read, memory = _chunk(*piece, memory, unit_keys)
        reads.append(read.transpose(1, 2))
    return torch.cat(reads, 1), torch.stack([memory.real, memory.imag], 2)


def _decay_matrix(retention: Tensor) -> Tensor:
    """[..., C] to [..., C + 1, C + 1], where entry (t, j) is the product of retention[j:t], and 0 for j > t."""
    size = retention.shape[-1] + 1
    below = torch.ones(size, size, dtype=torch.bool, device=retention.device).tril(-1)
    return torch.where(below, F.pad(retention, (1, 0)).unsqueeze(-1), 1.0).cumprod(-2).tril()


def _unit(z: Tensor) -> Tensor:
    return z * (z.real.square() + z.imag.square() + SOFTNESS).rsqrt()


def _chunk(
    q: Tensor, k: Tensor, v: Tensor, retention: Tensor, scale: Tensor, memory: Tensor, unit_keys: bool
) -> tuple[Tensor, Tensor]:
    copies, bins = memory.shape[-2:]
    query, key, value = unpack(q.float()), unpack(k.float()), unpack(v.float() * scale.unsqueeze(-1))
    if unit_keys:
        query, key = _unit(query), _unit(key)
    query, key = (torch.cat([z, z[..., : copies - 1]], -1).unfold(-1, bins, 1) for z in (query.conj(), key))
    writes = torch.view_as_real(torch.cat([memory.unsqueeze(2), key * value.unsqueeze(-2)], 2))
    states = torch.view_as_complex((_decay_matrix(retention) @ writes.flatten(3)).view(writes.shape))
    before, last = states.split(q.shape[2], 2) if q.shape[2] > 1 else states.chunk(2, 2)
    return pack((before * query).sum(-2), q.shape[-1]), last.squeeze(2)
