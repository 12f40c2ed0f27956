"""A matrix memory that each token changes by a low rank: a plain loop, a single step, and one chunked solver.

A token has R real keys b_r. With S the state [K, V], `held` what it holds under those keys, and u what is written:

    held_r = retention * b_r S_{t-1}
    u_r    = values_r - sum_s erasure[r, s] * held_s
    S_t    = retention * S_{t-1} + sum_r outer(b_r, u_r)

The read is query S_t, or query S_{t-1} with `read_first`. If the values and the erasure are complex, the state and the
reads hold each number as two neighbouring reals, so every large product is real. N stands for rows times heads.
"""

import math
from functools import partial, reduce
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers import initialization as init

from .configuration_norn import NornConfig
from .memory_layer import Memory, Steps, chunks_with_decay
from .precision_norn import KeptInFp32, without_autocast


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


SOFTNESS = 0.01
INITIAL_RETENTION = 0.999  # where it is learned; at the gate's middle, 0.75, nothing lasts until it is asked for


def unit(x: Tensor) -> Tensor:
    """Softly, so that the gradient is bounded at zero, which is where a document's first key starts."""
    return x * (torch.linalg.vector_norm(x, dim=-1, keepdim=True).square() + SOFTNESS).rsqrt()


class WriteGates(KeptInFp32):
    """strength = strongest * sigmoid(.), and retention = 0.5 + 0.5 sigmoid(.) if it is learned, else 1."""

    def __init__(self, config: NornConfig, strongest: float, decays: bool) -> None:
        super().__init__()
        self.heads, self.strongest, self.decays = config.memory_heads, strongest, decays
        self.initializer_range = config.initializer_range
        # One product gives the surprise of every head, then its retention.
        self.weight = nn.Parameter(torch.empty((1 + decays) * self.heads, config.hidden_size, dtype=torch.float32))
        self.bias = nn.Parameter(torch.empty(len(self.weight), dtype=torch.float32))

    def reset_parameters(self) -> None:
        bias = torch.zeros(len(self.bias), dtype=torch.float32, device="cpu")
        bias[self.heads :] = math.log((INITIAL_RETENTION - 0.5) / (1 - INITIAL_RETENTION))
        init.copy_(self.bias, bias)
        init.normal_(self.weight, std=self.initializer_range)

    def forward(self, x: Tensor, q: Tensor, k: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        with without_autocast(x.device):
            gates = F.linear(x.float(), self.weight.float(), self.bias.float()).sigmoid()
        if not self.decays:
            return gates, self.strongest * gates, torch.ones_like(gates)
        surprise, kept = gates.chunk(2, -1)
        return surprise, self.strongest * surprise, 0.5 + 0.5 * kept


class LowRankMemory(Memory):
    """The matrix is [B, H, key width, read width], and starts at zero."""

    strongest = 1.0  # the bound on a write's strength
    can_decay = True  # whether `memory_decay` applies
    reads_first = True  # a token reads the state as it was before its own write

    def __init__(self, config: NornConfig) -> None:
        super().__init__(config, WriteGates(config, self.strongest, self.can_decay and config.memory_decay))
        self.key_width = self.width
        self.reset_parameters()

    def update(self, q: Tensor, k: Tensor, v: Tensor, strength: Tensor) -> Update:
        """q, k and v are fp32 [N, T, D] and `strength` [N, T, 1, 1]. A strength of 0 must write and erase nothing."""
        raise NotImplementedError

    def blank_matrix(self, x: Tensor) -> Tensor:
        return x.new_zeros(len(x), self.heads, self.key_width, self.reads_a_head * self.width, dtype=torch.float32)

    def scan(self, steps: Steps, matrix: Tensor, starts: Tensor | None, in_place: bool) -> tuple[Tensor, Tensor]:
        if starts is not None:  # a document's first token retains nothing
            steps = steps._replace(retention=steps.retention.masked_fill(starts.unsqueeze(-1), 0))
        q, k, v, retention, strength = (x.transpose(1, 2).flatten(0, 1).float() for x in steps)
        update, state = self.update(q, k, v, strength[..., None, None]), matrix.view(len(q), *matrix.shape[2:])
        if q.shape[1] > 1:
            read, state = self.solve(update, retention, state, steps.q.dtype)
        else:
            read, state = step(update, retention, state, self.reads_first, in_place)
        read = read.unflatten(0, (-1, self.heads)).transpose(1, 2)
        if starts is not None and self.reads_first:
            read = read.masked_fill(starts[..., None, None], 0)
        return read, matrix if in_place else state.view_as(matrix)

    def solve(self, update: Update, retention: Tensor, state: Tensor, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
        """Several tokens. `dtype` is the model's, which tells a subclass how precise a kernel has to be."""
        return chunked(update, retention, state, self.reads_first)
