"""A matrix memory that each token changes by a low rank: a plain loop, a single step, and one chunked solver.

A token has R real keys b_r. With S the state [K, V], `held` what it holds under those keys, and u what is written:

    held_r = retention * b_r S_{t-1}
    u_r    = values_r - sum_s erasure[r, s] * held_s
    S_t    = retention * S_{t-1} + sum_r outer(b_r, u_r)

The read is query S_t, or query S_{t-1} with `read_first`. If the values and the erasure are complex, the state and the
reads hold each number as two neighbouring reals, so every large product is real. N stands for rows times heads.
"""

from functools import partial, reduce
from typing import NamedTuple

import torch
from torch import Tensor

from .chunks_norn import chunks_with_decay


class Update(NamedTuple):
    query: Tensor  # [N, T, K]
    keys: Tensor  # [N, T, R, K]
    values: Tensor  # [N, T, R, V]
    erasure: Tensor  # [N, T, R, R]


def loop(update: Update, retention: Tensor, state: Tensor, read_first: bool) -> tuple[Tensor, Tensor]:
    """The recurrence as written; `retention` is [N, T]. Every other path is checked against it."""
    numbers = update.values.dtype
    memory, reads = _as_numbers(state, numbers), []
    for query, keys, values, erasure, kept in zip(*(x.unbind(1) for x in (*update, retention)), strict=True):
        before, keys = memory, keys.to(numbers)
        memory = kept[:, None, None] * memory
        memory = memory + keys.mT @ (values - erasure @ keys @ memory)
        reads.append(query[:, None].to(numbers) @ (before if read_first else memory))
    return _as_reals(torch.cat(reads, 1)), _as_reals(memory)


def step(update: Update, retention: Tensor, state: Tensor, read_first: bool, in_place: bool) -> tuple[Tensor, Tensor]:
    """One token. `in_place` overwrites `state`, and is for calls without gradients."""
    query, keys, values, erasure = update
    keys, kept = keys.squeeze(1), retention.unsqueeze(-1)
    read = query @ state if read_first else None
    state = state.mul_(kept) if in_place else state * kept
    written = _as_reals(values - _erased(erasure, _as_numbers(keys @ state, values.dtype).unsqueeze(1))).squeeze(1)
    state = state.baddbmm_(keys.mT, written) if in_place else state.baddbmm(keys.mT, written)
    return query @ state if read is None else read, state


def chunked(update: Update, retention: Tensor, state: Tensor, read_first: bool) -> tuple[Tensor, Tensor]:
    """In a chunk, each write depends on the earlier ones linearly, so one triangular solve finds them all."""
    rank, reads = update.keys.shape[2], []
    solve = partial(torch.linalg.solve_triangular, upper=False, unitriangular=True)
    for query, keys, values, erasure, decay in chunks_with_decay(retention, *update):
        keys = keys.flatten(1, 2)  # [N, C R, K]
        # What is left of the entering state, and of each write, in the C + 1 states.
        entering, writes = decay[..., :1], decay[..., 1:]
        earlier = writes[:, 1:].tril(-1).repeat_interleave(rank, 2)
        writes = writes.repeat_interleave(rank, 2)

        overlaps = _erased(erasure, keys.bmm(keys.mT).unflatten(1, (-1, rank)) * earlier.unsqueeze(2))
        held = _as_numbers(keys.bmm(state).unflatten(1, (-1, rank)) * entering[:, 1:, None], values.dtype)
        wanted = values - _erased(erasure, held)
        written = _as_reals(solve(overlaps.flatten(1, 2), wanted.flatten(1, 2)))  # (I + overlaps) written = wanted

        seen = slice(None, -1) if read_first else slice(1, None)
        reads.append((query.bmm(state) * entering[:, seen]).baddbmm_(query.bmm(keys.mT) * writes[:, seen], written))
        state = (state * entering[:, -1:]).baddbmm_(keys.mT, written * writes[:, -1, :, None])
    return torch.cat(reads, 1), state


def _erased(erasure: Tensor, held: Tensor) -> Tensor:
    """`erasure @ held` for [N, T, R, X]. BLAS is slow at so many products so small."""
    if held.shape[2] == 1:
        return erasure * held
    return reduce(torch.add, map(torch.mul, erasure.split(1, 3), held.split(1, 2)))


def _as_numbers(reals: Tensor, dtype: torch.dtype) -> Tensor:
    return torch.view_as_complex(reals.unflatten(-1, (-1, 2)).contiguous()) if dtype.is_complex else reals


def _as_reals(numbers: Tensor) -> Tensor:
    return torch.view_as_real(numbers).flatten(-2) if numbers.is_complex() else numbers
