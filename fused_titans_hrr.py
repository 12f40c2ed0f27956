"""Triton kernels for the Titans-HRR scan. titans_hrr_scan.py defines the recurrence and the layouts.

A tile is CHUNK tokens by BLOCK bins of one head, and a complex tile is a (real, imaginary) pair. Inside a chunk
every state is one product with a triangular matrix of retentions. Between chunks only the state is carried.
"""

# Triton reads a kernel's annotations as compiler directives, so only the constants have them.
# ruff: noqa: ANN001, ANN201, ANN202
# mypy: allow-untyped-defs

from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .kernels_norn import launch

try:  # transformers would demand any package that remote code imports outside a `try`
    import triton
    import triton.language as tl
except ImportError as error:
    raise ImportError("Norn's GPU kernels need Triton: pip install triton") from error

CHUNK = tl.constexpr(32)
BLOCK = tl.constexpr(16)
ENOUGH_PROGRAMS = 1024  # time is split into segments until a sweep has this many
SEGMENT_CHUNKS = 16  # at least; shorter segments would not repay the launch that summarises them


@triton.jit
def _times(a, b):
    return a[0] * b[0] - a[1] * b[1], a[0] * b[1] + a[1] * b[0]


@triton.jit
def _add_times_conj(total, a, b):
    return total[0] + a[0] * b[0] + a[1] * b[1], total[1] + a[1] * b[0] - a[0] * b[1]


@triton.jit
def _rotate(bins, by, S: tl.constexpr):
    """(bins + by) % F. Lanes past the last bin stay past it."""
    if S.copies > 1:
        bins = tl.where(bins < S.bins, (bins + by + S.bins) % S.bins, bins)
    return bins


@triton.jit
def _load(packed, rows, bins, S: tl.constexpr):
    """Bins of packed spectra. The masks keep to the row and no tighter, so that the loads can be vectorised."""
    first, offsets, valid = rows
    at = packed + first * S.width + offsets[:, None] * S.width + bins
    real = tl.load(at, valid[:, None] & (bins < S.width), 0.0).to(tl.float32)
    imag = tl.load(at + (S.bins - 1), valid[:, None] & (bins < S.width - S.bins + 1), 0.0).to(tl.float32)
    return tl.where(bins < S.bins, real, 0.0), tl.where(bins > 0, imag, 0.0)


@triton.jit
def _store(packed, rows, bins, z, S: tl.constexpr):
    first, offsets, valid = rows
    at = packed + first * S.width + offsets[:, None] * S.width + bins
    tl.store(at, z[0], valid[:, None] & (bins < S.bins))
    tl.store(at + (S.bins - 1), z[1], valid[:, None] & (bins > 0) & (bins < S.width - S.bins + 1))


@triton.jit
def _load_key(packed, rows, bins, S: tl.constexpr):
    real, imag = _load(packed, rows, bins, S)
    if S.softness > 0:
        gain = tl.rsqrt(real * real + imag * imag + S.softness)
        real, imag = real * gain, imag * gain
    return real, imag


@triton.jit
def _store_key_gradient(gradient, packed, rows, bins, dz, S: tl.constexpr):
    d_real, d_imag = dz
    if S.softness > 0:
        real, imag = _load(packed, rows, bins, S)
        gain = tl.rsqrt(real * real + imag * imag + S.softness)
        radial = (d_real * real + d_imag * imag) * gain * gain
        d_real, d_imag = (d_real - radial * real) * gain, (d_imag - radial * imag) * gain
    _store(gradient, rows, bins, (d_real, d_imag), S)


@triton.jit
def _state_places(states, index, copy, bins, S: tl.constexpr):
    place = copy * S.bins + bins
    return states + index * (2 * S.copies * S.bins) + place, (bins < S.bins) & (place < S.copies * S.bins)


@triton.jit
def _load_state(states, index, copy, bins, S: tl.constexpr):
    at, valid = _state_places(states, index, copy, bins, S)
    return tl.load(at, valid, 0.0), tl.load(at + S.copies * S.bins, valid, 0.0)


@triton.jit
def _store_state(states, index, copy, bins, z, S: tl.constexpr):
    at, valid = _state_places(states, index, copy, bins, S)
    tl.store(at, z[0], valid)
    tl.store(at + S.copies * S.bins, z[1], valid)


@triton.jit
def _locate(pieces, S: tl.constexpr):
    """This program's bins [1, BLOCK], its row of B * H in 64 bits, and which of `pieces` it takes."""
    program = tl.program_id(0)
    bins = program % S.blocks * BLOCK + tl.arange(0, BLOCK)[None, :]
    head, rest = program // S.blocks % S.heads, program // (S.blocks * S.heads)
    return bins, (rest // pieces).to(tl.int64) * S.heads + head, rest % pieces


@triton.jit
def _chunk_rows(row, chunk, length, S: tl.constexpr):
    """Where a chunk's tokens are in [B, T, H]: the first in 64 bits, offsets from it, and which of them exist."""
    t = tl.arange(0, CHUNK)
    return (row // S.heads * length + chunk * CHUNK) * S.heads + row % S.heads, t * S.heads, t < length - chunk * CHUNK


@triton.jit
def _gates(retention, strength, rows, tokens_left, S: tl.constexpr):
    """Strengths, and products of retentions: before each token, after it, between two, and over the chunk."""
    first, offsets, valid = rows
    t = tl.arange(0, CHUNK)
    at = retention + first + offsets
    previous = tl.load(at - S.heads, (t > 0) & (t <= tokens_left), 1.0)
    following = tl.load(at + S.heads, (t < CHUNK - 1) & (t + 1 < tokens_left), 1.0)
    before, after = tl.cumprod(previous, 0), tl.cumprod(following, 0, reverse=True)
    between = tl.cumprod(tl.where(t[:, None] > t[None, :] + 1, previous[:, None], 1.0), 0)
    between = tl.where(t[:, None] > t[None, :], between, 0.0)
    whole = tl.sum(tl.where(t == 0, after, 0.0)) * tl.load(retention + first)
    return tl.load(strength + first + offsets, valid, 0.0)[:, None], before[:, None], after[:, None], between, whole


@triton.jit
def _spread(state, share, matrix, writes, S: tl.constexpr):
    """The state at every token of a chunk: its share of the state at the chunk's edge, plus the writes since."""
    real = tl.dot(matrix, writes[0], share * state[0], input_precision=S.precision)
    imag = tl.dot(matrix, writes[1], share * state[1], input_precision=S.precision)
    return real, imag


@triton.jit
def _bind(k, v, rows, key_bins, value_bins, weight, S: tl.constexpr):
    value = _load(v, rows, value_bins, S)
    return _times(_load_key(k, rows, key_bins, S), (value[0] * weight, value[1] * weight))


@triton.jit(do_not_specialize=["length", "segments", "span"])
def sweep_kernel(
    q, k, v, retention, strength, first, summaries, kept, edges, last, y, length, segments, span,
    S: tl.constexpr, SUMMARISE: tl.constexpr, REVERSE: tl.constexpr,
):  # fmt: skip
    """Carries one copy through a segment of `span` chunks.

    SUMMARISE starts from zero, and stores the result and the retention over the segment in `summaries` and `kept`.
    Otherwise it starts from those, and stores `last`, the state entering each chunk if `edges` is given, and the
    reads if `y` is (with one copy). REVERSE carries the state's gradient back in time, given q for k and dY for v.
    """
    bins, row, piece = _locate((segments - 1 if SUMMARISE else segments) * S.copies, S)
    segment, copy = piece // S.copies, piece % S.copies
    chunks = tl.cdiv(length, CHUNK)
    real, imag = tl.zeros((1, BLOCK), tl.float32), tl.zeros((1, BLOCK), tl.float32)
    retained = tl.full((), 1.0, tl.float32)
    if not SUMMARISE:
        real, imag = _load_state(first, row, copy, bins, S)
        for earlier in range(segment):
            share = tl.load(kept + row * segments + earlier)
            summary = _load_state(summaries, row * segments + earlier, copy, bins, S)
            real, imag = share * real + summary[0], share * imag + summary[1]

    for i in tl.range(segment * span, tl.minimum(segment * span + span, chunks), num_stages=3):
        chunk = chunks - 1 - i if REVERSE else i
        rows = _chunk_rows(row, chunk, length, S)
        size, before, after, between, whole = _gates(retention, strength, rows, length - chunk * CHUNK, S)
        writes = _bind(k, v, rows, _rotate(bins, copy, S), bins, 1.0 if REVERSE else size, S)
        if edges is not None:
            _store_state(edges, row * chunks + chunk, copy, bins, (real, imag), S)
        if y is not None:
            states = _spread((real, imag), before, between, writes, S)
            _store(y, rows, bins, _add_times_conj((0.0, 0.0), states, _load_key(q, rows, bins, S)), S)
        weight = before if REVERSE else after
        real = whole * real + tl.sum(weight * writes[0], 0, keep_dims=True)
        imag = whole * imag + tl.sum(weight * writes[1], 0, keep_dims=True)
        retained *= whole

    if SUMMARISE:
        _store_state(summaries, row * segments + segment, copy, bins, (real, imag), S)
        tl.store(kept + row * segments + segment, retained)  # every program of the segment stores the same number
    elif segment == segments - 1:
        _store_state(last, row, copy, bins, (real, imag), S)


@triton.jit(do_not_specialize=["length"])
def read_kernel(q, k, v, retention, strength, edges, y, length, S: tl.constexpr):
    """The reads of one chunk, summed over the copies."""
    chunks = tl.cdiv(length, CHUNK)
    bins, row, chunk = _locate(chunks, S)
    rows = _chunk_rows(row, chunk, length, S)
    size, before, _, between, _ = _gates(retention, strength, rows, length - chunk * CHUNK, S)
    zero = tl.zeros((CHUNK, BLOCK), tl.float32)
    read = zero, zero
    for copy in range(S.copies):
        rotated = _rotate(bins, copy, S)
        edge = _load_state(edges, row * chunks + chunk, copy, bins, S)
        states = _spread(edge, before, between, _bind(k, v, rows, rotated, bins, size, S), S)
        read = _add_times_conj(read, states, _load_key(q, rows, rotated, S))
    _store(y, rows, bins, read, S)


@triton.jit(do_not_specialize=["length"])
def backward_kernel(
    q, k, v, retention, strength, edges, dy, d_edges, dq, dk, dv, d_gates, length,
    S: tl.constexpr, KEYS: tl.constexpr, VALUES: tl.constexpr,
):  # fmt: skip
    """Recomputes a chunk's states M and their gradients G, and from them the gradients of its inputs.

    Copies pair a key's bin with several of a value's. So that no two programs add to one place, KEYS gives the
    program's bins to q and k and rotates the values, and VALUES does the reverse. With one copy both hold at once.
    """
    chunks = tl.cdiv(length, CHUNK)
    bins, row, chunk = _locate(chunks, S)
    rows = _chunk_rows(row, chunk, length, S)
    size, before, after, between, _ = _gates(retention, strength, rows, length - chunk * CHUNK, S)
    zero = tl.zeros((CHUNK, BLOCK), tl.float32)
    d_query, d_key, d_value, d_retention = (zero, zero), (zero, zero), (zero, zero), zero
    for copy in tl.range(S.copies, disable_licm=True):  # hoisted loads would spill registers
        key_bins = bins if KEYS else _rotate(bins, copy, S)
        value_bins = bins if VALUES else _rotate(bins, -copy, S)
        edge = _load_state(edges, row * chunks + chunk, copy, value_bins, S)
        m = _spread(edge, before, between, _bind(k, v, rows, key_bins, value_bins, size, S), S)
        d_edge = _load_state(d_edges, row * chunks + chunk, copy, value_bins, S)
        g = _spread(d_edge, after, tl.trans(between), _bind(q, dy, rows, key_bins, value_bins, 1.0, S), S)
        if KEYS:
            d_query = _add_times_conj(d_query, m, _load(dy, rows, value_bins, S))
            d_key = _add_times_conj(d_key, g, _load(v, rows, value_bins, S))
        if VALUES:
            d_value = _add_times_conj(d_value, g, _load_key(k, rows, key_bins, S))
            d_retention += g[0] * m[0] + g[1] * m[1]

    if KEYS:
        _store_key_gradient(dq, q, rows, bins, d_query, S)
        _store_key_gradient(dk, k, rows, bins, (d_key[0] * size, d_key[1] * size), S)
    if VALUES:
        _store(dv, rows, bins, (d_value[0] * size, d_value[1] * size), S)
        value = _load(v, rows, bins, S)
        first, offsets, valid = rows
        at = d_gates + ((first + offsets) * S.blocks + tl.program_id(0) % S.blocks) * 2  # [B, T, H, blocks, 2]
        tl.store(at, tl.sum(d_retention, 1), valid)
        tl.store(at + 1, tl.sum(d_value[0] * value[0] + d_value[1] * value[1], 1), valid)


@triton.jit
def step_kernel(q, k, v, retention, strength, state, new_state, y, S: tl.constexpr, GROUP: tl.constexpr):
    """One token, GROUP copies at a time. `new_state` may be `state`."""
    bins, row, _ = _locate(1, S)
    only = tl.arange(0, 1)
    rows = row, only, only == 0
    keep, size = tl.load(retention + row), tl.load(strength + row)
    zero = tl.zeros((GROUP, BLOCK), tl.float32)
    read = zero, zero
    for group in range(0, S.copies, GROUP):
        copy = group + tl.arange(0, GROUP)[:, None]
        rotated = _rotate(bins, copy, S)
        old = _load_state(state, row, copy, bins, S)
        read = _add_times_conj(read, old, _load_key(q, rows, rotated, S))
        write = _bind(k, v, rows, rotated, bins, size, S)
        _store_state(new_state, row, copy, bins, (keep * old[0] + write[0], keep * old[1] + write[1]), S)
    _store(y, rows, bins, (tl.sum(read[0], 0, keep_dims=True), tl.sum(read[1], 0, keep_dims=True)), S)


class Sizes(NamedTuple):
    """What a kernel is compiled for."""

    heads: int
    width: int
    bins: int
    copies: int
    blocks: int
    softness: float  # of unit keys; 0 without them
    precision: str  # of the products inside a chunk; the carried state is always fp32

    @classmethod
    def of(cls, q: Tensor, state: Tensor, softness: float) -> "Sizes":
        heads, width = q.shape[2:]
        copies, bins = state.shape[-2:]
        precision = "tf32x3" if q.dtype == torch.float32 else "tf32"
        return cls(heads, width, bins, copies, triton.cdiv(bins, BLOCK.value), softness, precision)


def _launch(kernel: Any, pieces: int, sizes: Sizes, q: Tensor, *args: Any, **options: Any) -> None:
    """One program for each block of bins, head, piece and row."""
    options = {"S": sizes, "num_warps": 2, "num_stages": 1, **options}
    launch(kernel, sizes.blocks * sizes.heads * pieces * len(q), q, *args, **options)


def _sweep(
    inputs: tuple[Tensor, ...], first: Tensor, sizes: Sizes, keep_edges: bool, y: Tensor | None, reverse: bool
) -> tuple[Tensor | None, Tensor]:
    batch, length, heads, _ = inputs[0].shape
    chunks = triton.cdiv(length, CHUNK.value)
    wanted = max(1, ENOUGH_PROGRAMS // (batch * heads * sizes.blocks * sizes.copies))
    span = max(SEGMENT_CHUNKS, triton.cdiv(chunks, wanted))
    segments = triton.cdiv(chunks, span)
    summaries = first.new_empty(batch, heads, segments, *first.shape[2:])
    kept, last = first.new_empty(batch, heads, segments), torch.empty_like(first)
    edges = first.new_empty(batch, heads, chunks, *first.shape[2:]) if keep_edges else None
    shared, counts = (*inputs, first, summaries, kept), (length, segments, span)
    if segments > 1:
        pieces = (segments - 1) * sizes.copies
        _launch(sweep_kernel, pieces, sizes, *shared, None, None, None, *counts, SUMMARISE=True, REVERSE=reverse)
    pieces = segments * sizes.copies
    _launch(sweep_kernel, pieces, sizes, *shared, edges, last, y, *counts, SUMMARISE=False, REVERSE=reverse)
    return edges, last


def _empty_reads(q: Tensor) -> Tensor:
    return torch.empty_like(q, dtype=q.dtype if q.dtype == torch.bfloat16 else torch.float32)  # reads overflow fp16


def _forward(
    inputs: tuple[Tensor, ...], state: Tensor, sizes: Sizes, keep_edges: bool
) -> tuple[Tensor, Tensor, Tensor | None]:
    y, length, single = _empty_reads(inputs[0]), inputs[0].shape[1], sizes.copies == 1
    edges, last = _sweep(inputs, state, sizes, keep_edges or not single, y if single else None, reverse=False)
    if not single:
        _launch(read_kernel, triton.cdiv(length, CHUNK.value), sizes, *inputs, edges, y, length)
    return y, last, edges


class _FusedScan(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, sizes: Sizes, state: Tensor, *inputs: Tensor) -> tuple[Tensor, Tensor]:
        y, last, edges = _forward(inputs, state, sizes, keep_edges=True)
        ctx.sizes = sizes
        ctx.save_for_backward(*inputs, edges)
        return y, last

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, dy: Tensor, d_last: Tensor) -> tuple[Tensor | None, ...]:
        q, k, v, retention, strength, edges = ctx.saved_tensors
        sizes, length, dy = ctx.sizes, q.shape[1], dy.contiguous()
        d_edges, d_state = _sweep((q, q, dy, retention, strength), d_last.contiguous(), sizes, True, None, reverse=True)
        dq, dk, dv = torch.empty_like(q), torch.empty_like(k), torch.empty_like(v)
        d_gates = strength.new_empty(*strength.shape, sizes.blocks, 2)
        args = (q, k, v, retention, strength, edges, dy, d_edges, dq, dk, dv, d_gates, length)
        run = partial(_launch, backward_kernel, triton.cdiv(length, CHUNK.value), sizes, *args)
        if sizes.copies == 1:
            run(KEYS=True, VALUES=True)
        else:  # two warps would spill registers
            run(KEYS=True, VALUES=False, num_warps=4)
            run(KEYS=False, VALUES=True, num_warps=4)
        return None, d_state, dq, dk, dv, *d_gates.sum(3).unbind(-1)


@torch.compiler.disable
def fused_scan(
    q: Tensor, k: Tensor, v: Tensor, retention: Tensor, strength: Tensor, state: Tensor, softness: float, in_place: bool
) -> tuple[Tensor, Tensor]:
    sizes = Sizes.of(q, state, softness)
    inputs, first = tuple(x.contiguous() for x in (q, k, v, retention, strength)), state.contiguous()
    if torch.is_grad_enabled() and any(x.requires_grad for x in (*inputs, first)):
        return _FusedScan.apply(sizes, first, *inputs)
    if q.shape[1] > 1:
        return _forward(inputs, first, sizes, keep_edges=False)[:2]
    y, last = _empty_reads(inputs[0]), first if in_place else torch.empty_like(first)
    group = min(8, triton.next_power_of_2(sizes.copies))
    # One warp: a second could hold the same lanes, and read the state after the first has overwritten it.
    _launch(step_kernel, 1, sizes, *inputs, first, last, y, GROUP=group, num_warps=1)
    return y, state.copy_(last) if in_place and last is not state else last
