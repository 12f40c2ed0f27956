"""Triton kernels for a block of prefill: which tokens keep their slots, and one softmax over the window and the bank.

Each key is seen by one run of the block's queries, its span [since, until). So no bias is built, and tiles that no
query sees are skipped. Shapes as in attention_norn.py.
"""

# Triton reads a kernel's annotations as compiler directives, so only the constants have them.
# ruff: noqa: ANN001, ANN201, ANN202
# mypy: allow-untyped-defs

import math
from typing import NamedTuple

import torch
from torch import Tensor

from .kernels_norn import Part, launch

try:  # transformers would demand any package that remote code imports outside a `try`
    import triton
    import triton.language as tl
except ImportError as error:
    raise ImportError("Norn's GPU kernels need Triton: pip install triton") from error

RANKED = tl.constexpr(16)  # candidates a program
RIVALS = tl.constexpr(128)  # that they meet at a time
SCANNED = tl.constexpr(1024)  # spans at a time


@triton.jit(do_not_specialize=["count", "size", "heads"])
def evict_kernel(priority, spans, cut_spans, count, size, heads):
    """Ends each candidate's span where the `size`-th better one of its document arrives. They are in arrival order."""
    tiles = tl.cdiv(count, RANKED)
    row, own = (tl.program_id(0) // tiles).to(tl.int64), tl.program_id(0) % tiles * RANKED + tl.arange(0, RANKED)
    priority, spans, cut_spans = priority + row * count, spans + row // heads * 2 * count, cut_spans + row * 2 * count
    rank, until = tl.load(priority + own, own < count, 0), tl.load(spans + count + own, own < count, 0)
    ahead, cut = tl.zeros((RANKED,), tl.int32), until
    for start in range(0, count, RIVALS):
        rival = start + tl.arange(0, RIVALS)
        same_document = tl.load(spans + count + rival, rival < count, -1)[None, :] == until[:, None]
        better = same_document & (tl.load(priority + rival, rival < count, 0)[None, :] > rank[:, None])
        evicts = better & (ahead[:, None] + tl.cumsum(better.to(tl.int32), 1) >= size)
        arrival = tl.load(spans + rival, rival < count, 0)
        cut = tl.minimum(cut, tl.min(tl.where(evicts, arrival[None, :], until[:, None]), 1))
        ahead += tl.sum(better.to(tl.int32), 1)
    tl.store(cut_spans + own, tl.load(spans + own, own < count, 0), own < count)
    tl.store(cut_spans + count + own, cut, own < count)


@triton.jit
def _keys_in_sight(spans, count, first, S: tl.constexpr):
    """The range of keys that holds all those which a tile of queries sees."""
    low, high = count, 0 * count
    for start in range(0, count, SCANNED):
        key = start + tl.arange(0, SCANNED)
        since, until = tl.load(spans + key, key < count, 0), tl.load(spans + count + key, key < count, 0)
        seen = tl.maximum(since, first) < tl.minimum(until, first + S.queries)
        low = tl.minimum(low, tl.min(tl.where(seen, key, count)))
        high = tl.maximum(high, tl.max(tl.where(seen, key + 1, 0)))
    return low // S.keys * S.keys, high


@triton.jit
def _add_part(softmax, q, keys, values, spans, count, first, S: tl.constexpr):
    """Takes one more set of keys into a running softmax: the top score, the mass and the weighted values."""
    top, mass, total = softmax
    t, d = first + tl.arange(0, S.queries)[:, None], tl.arange(0, S.padded)[None, :]
    low, high = _keys_in_sight(spans, count, first, S)
    for start in range(low, high, S.keys):
        key = start + tl.arange(0, S.keys)
        at, valid = key[:, None] * S.width + d, (key < count)[:, None] & (d < S.width)
        since, until = tl.load(spans + key, key < count, 0), tl.load(spans + count + key, key < count, 0)
        scores = tl.dot(q, tl.trans(tl.load(keys + at, valid, 0.0)), input_precision=S.precision) * S.scale
        scores = tl.where((since[None, :] <= t) & (t < until[None, :]), scores, -float("inf"))
        higher = tl.maximum(top, tl.max(scores, 1))
        weights, kept = tl.exp2(scores - higher[:, None]), tl.exp2(top - higher)
        v = tl.load(values + at, valid, 0.0)
        total = tl.dot(weights.to(v.dtype), v, total * kept[:, None], input_precision=S.precision)
        top, mass = higher, mass * kept + tl.sum(weights, 1)
    return top, mass, total


@triton.jit(do_not_specialize=["length", "count", "far_count"])
def attention_kernel(
    q, keys, values, spans, count, far_q, far_keys, far_values, far_spans, far_count, out, length, S: tl.constexpr
):
    """One tile of one query head. Queries and `out` are [B, C, H * G, D]."""
    program, all_heads = tl.program_id(0), S.heads * S.group
    tiles = tl.cdiv(length, S.queries)
    row, head = (program // (tiles * all_heads)).to(tl.int64), program % all_heads
    first = (tiles - 1 - program // all_heads % tiles) * S.queries  # the last tiles have the most to do
    t, d = first + tl.arange(0, S.queries)[:, None], tl.arange(0, S.padded)[None, :]
    at, valid = ((row * length + t) * all_heads + head) * S.width + d, (t < length) & (d < S.width)
    shared = row * S.heads + head // S.group

    zero = tl.zeros((S.queries,), tl.float32)
    softmax = zero - 1e30, zero, tl.zeros((S.queries, S.padded), tl.float32)
    offset, spans = shared * count * S.width, spans + row * 2 * count
    softmax = _add_part(softmax, tl.load(q + at, valid, 0.0), keys + offset, values + offset, spans, count, first, S)
    if far_q is not None:
        offset, query = shared * far_count * S.width, tl.load(far_q + at, valid, 0.0)
        far_spans += shared * 2 * far_count
        softmax = _add_part(softmax, query, far_keys + offset, far_values + offset, far_spans, far_count, first, S)
    tl.store(out + at, softmax[2] / tl.maximum(softmax[1], 1e-30)[:, None], valid)


class Tiling(NamedTuple):
    """What `attention_kernel` is compiled for."""

    heads: int
    group: int
    width: int
    padded: int
    queries: int
    keys: int
    scale: float  # of scores, for a base of 2
    precision: str


def evict(priority: Tensor, spans: Tensor, size: int) -> Tensor:
    """From the spans [B, 2, N] in which candidates are present, those [B, H, 2, N] in which they hold a slot."""
    rows, heads, count = priority.shape
    cut, programs = spans.new_empty(rows, heads, 2, count), rows * heads * triton.cdiv(count, RANKED.value)
    launch(evict_kernel, programs, priority.contiguous(), spans.contiguous(), cut, count, size, heads)
    return cut


def attend_in_spans(window: Part, bank: Part | None) -> Tensor:
    """As `attend`, with spans in place of the biases: the window's [B, 2, N], and the bank's from `evict`."""
    rows, all_heads, length, width = window.queries.shape
    heads, padded = window.keys.shape[1], max(triton.next_power_of_2(width), 16)
    exact = window.keys.dtype == torch.float32
    queries, keys = 32 if exact or padded > 128 else 64, 32 if exact or padded > 64 else 64  # more would spill
    scale, precision = math.log2(math.e) / math.sqrt(width), "tf32x3" if exact else "tf32"
    tiling = Tiling(heads, all_heads // heads, width, padded, queries, keys, scale, precision)

    def arguments(part: Part | None) -> tuple:
        if part is None:
            return None, None, None, None, 0
        return *(tensor.contiguous() for tensor in (part.queries.transpose(1, 2), *part[1:])), part.keys.shape[2]

    out, programs = window.queries.new_empty(rows, length, all_heads, width), triton.cdiv(length, queries) * all_heads
    launch(attention_kernel, rows * programs, *arguments(window), *arguments(bank), out, length, S=tiling, num_stages=2)
    return out.transpose(1, 2)
