"""What every memory layer shares: projections, the convolution, the output gate, padding and packing.

A memory adds its gates and its recurrence. See docs/research.md.
"""

from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers import initialization as init

from .configuration_norn import NornConfig
from .linear_norn import linear
from .option_modules import AdapterBank
from .precision_norn import without_autocast

CONV_HISTORY = 3  # earlier tokens that the convolution sees


class MemoryState(NamedTuple):
    matrix: Tensor  # real, fp32, rows first; the rest of its shape is the memory's own
    conv_inputs: Tensor  # [B, 3, hidden]: the last normalised inputs, oldest first; [B, 0, hidden] with no convolution


class Steps(NamedTuple):
    """What a recurrence is given. A skipped token has a strength of 0 and a retention of 1."""

    q: Tensor  # [B, T, H, D]
    k: Tensor
    v: Tensor
    retention: Tensor  # fp32 [B, T, H]
    strength: Tensor


class ReadNorm(nn.RMSNorm):
    """Works in its input's precision, not its weight's: a read can pass the range of fp16 until it is normalised."""

    def forward(self, x: Tensor) -> Tensor:
        return F.rms_norm(x, self.normalized_shape, self.weight.to(x.dtype), self.eps)


class Memory(nn.Module):
    """`gates(x, q, k)` gives surprise, strength and retention, each fp32 [B, T, H], and has `reset_parameters`."""

    reads_a_head = 1  # the width of a head's read, in multiples of memory_head_dim
    starts_matched = True  # whether W_q starts equal to W_k, so that a query finds what followed the same token

    def __init__(self, config: NornConfig, gates: Any) -> None:
        super().__init__()
        hidden, inner = config.hidden_size, config.memory_heads * config.memory_head_dim
        self.heads, self.width, self.shared_conv = (
            config.memory_heads,
            config.memory_head_dim,
            config.memory_shared_conv,
        )
        self.in_norm = nn.RMSNorm(hidden, eps=1e-6)
        self.key_conv = nn.Parameter(torch.empty(CONV_HISTORY + 1, hidden)) if config.memory_key_conv else None
        self.q_proj = nn.Linear(hidden, inner, bias=False)
        self.k_proj = nn.Linear(hidden, inner, bias=False)
        self.v_proj = nn.Linear(hidden, inner, bias=False)
        self.gate_proj = nn.Linear(hidden, self.reads_a_head * inner, bias=False)
        self.gates = gates
        self.out_norm = ReadNorm(self.reads_a_head * inner, eps=1e-6)
        self.out_proj = nn.Linear(self.reads_a_head * inner, hidden, bias=False)
        self.adapters = AdapterBank(config) if config.adapter_bank else None

    def blank_matrix(self, x: Tensor) -> Tensor:
        """The matrix at the start of a document, for as many rows as `x` has."""
        raise NotImplementedError

    def scan(self, steps: Steps, matrix: Tensor, starts: Tensor | None, in_place: bool) -> tuple[Tensor, Tensor]:
        """The recurrence: reads [B, T, H, ...] and the last matrix. At `starts`, it begins from a blank one."""
        raise NotImplementedError

    def decode(self, read: Tensor) -> Tensor:
        """The part of reading that does not touch the matrix, and that a silent call can skip."""
        return read

    def reset_parameters(self) -> None:
        self.gates.reset_parameters()
        init.ones_(self.in_norm.weight)
        init.ones_(self.out_norm.weight)
        if self.key_conv is not None and self.shared_conv:
            init.uniform_(self.key_conv, -0.5, 0.5)  # as nn.Conv1d starts
        elif self.key_conv is not None:
            previous_token = torch.arange(CONV_HISTORY + 1, device="cpu") == CONV_HISTORY - 1
            init.copy_(self.key_conv, previous_token.unsqueeze(1))
        if self.starts_matched and not self.shared_conv:
            init.normal_(self.k_proj.weight, std=0.5 * self.k_proj.in_features**-0.5)
            init.copy_(self.q_proj.weight, self.k_proj.weight)

    def forward(
        self,
        x: Tensor,
        state: MemoryState | None = None,
        mask: Tensor | None = None,
        starts: Tensor | None = None,
        in_place: bool = False,
        silent: bool = False,
    ) -> tuple[Tensor, MemoryState]:
        """x is [B, T, hidden]. `mask` and `starts` are bool [B, T].

        A token whose mask is False changes nothing; one whose start is True begins a new document.
        `in_place` is for one token without gradients, and overwrites the tensors of `state`.
        `silent` only writes, and returns a scalar 0 as the output.
        """
        x, keyed, conv_inputs, starts = self._inputs(x, state, mask, starts)
        steps, surprise = self._steps(x, keyed, mask)
        matrix = self.blank_matrix(x) if state is None else state.matrix
        if in_place and state is not None:
            conv_inputs = state.conv_inputs.copy_(conv_inputs)
        with without_autocast(x.device):
            read, matrix = self.scan(steps, matrix, starts, in_place)
            if silent:
                return x.new_zeros(()), MemoryState(matrix, conv_inputs)
            y = self.out_norm(self.decode(read).flatten(2)).to(x.dtype)
        out = linear(self.out_proj, y * F.silu(linear(self.gate_proj, x)))
        return out if self.adapters is None else out + self.adapters(x, surprise), MemoryState(matrix, conv_inputs)

    def write_signals(
        self, x: Tensor, state: MemoryState | None = None, mask: Tensor | None = None, starts: Tensor | None = None
    ) -> tuple[Tensor, Tensor]:
        """The surprise and the strength of the write that `forward` would use, each [B, T, H]."""
        steps, surprise = self._steps(*self._inputs(x, state, mask, starts)[:2], mask)
        return surprise if mask is None else surprise * mask.unsqueeze(-1), steps.strength

    def _inputs(
        self, x: Tensor, state: MemoryState | None, mask: Tensor | None, starts: Tensor | None
    ) -> tuple[Tensor, Tensor, Tensor, Tensor | None]:
        """The input of all but the keys, that of the keys, the convolution's next history, and the real starts."""
        batch, length, hidden = x.shape
        if mask is not None:
            x = torch.where(mask.unsqueeze(-1), x, 0.0)
            starts = None if starts is None else starts & mask
        x = self.in_norm(x)
        if self.key_conv is None:
            return x, x, x.new_zeros(batch, 0, hidden), starts
        history = x.new_zeros(batch, CONV_HISTORY, hidden) if state is None else state.conv_inputs
        convolve = _convolve_one if length == 1 else _convolve
        keyed, history = convolve(x, history, self.key_conv, mask, starts)
        if self.shared_conv:
            x = keyed = F.silu(keyed)
        return x, keyed, history, starts

    def _steps(self, x: Tensor, keyed: Tensor, mask: Tensor | None) -> tuple[Steps, Tensor]:
        shape = (*x.shape[:2], self.heads, self.width)
        q, k = linear(self.q_proj, x).view(shape), linear(self.k_proj, keyed).view(shape)
        surprise, strength, retention = self.gates(x, q, k)
        if mask is not None:
            real = mask.unsqueeze(-1)
            strength, retention = strength * real, torch.where(real, retention, 1.0)
        return Steps(q, k, linear(self.v_proj, x).view(shape), retention, strength), surprise


def at_latest_mark(marks: Tensor, values: Tensor, default: int) -> Tensor:
    """For each of T + 1 places, the value (they must not decrease) at the last mark up to it. `marks` is [B, T]."""
    return torch.where(F.pad(marks, (0, 1)), values, default).cummax(1).values


def _convolve_one(
    x: Tensor, history: Tensor, weight: Tensor, mask: Tensor | None, starts: Tensor | None
) -> tuple[Tensor, Tensor]:
    window = torch.cat([history if starts is None else history.masked_fill(starts.unsqueeze(-1), 0), x], 1)
    latest = window[:, 1:] if mask is None else torch.where(mask.unsqueeze(-1), window[:, 1:], history)
    return (window * weight).sum(1, keepdim=True), latest


def _convolve(
    x: Tensor, history: Tensor, weight: Tensor, mask: Tensor | None, starts: Tensor | None
) -> tuple[Tensor, Tensor]:
    """A causal depthwise convolution over the real tokens of each document, and the next history."""
    length = x.shape[1]
    inputs = torch.cat([history, x], 1)
    # taps[i][:, t] is the input 3 - i real tokens before place t, for t from 0 to T.
    if mask is None and starts is None:
        taps = [inputs[:, i : i + length + 1] for i in range(CONV_HISTORY)]
    else:
        real = F.pad(x.new_ones(x.shape[:2], dtype=torch.bool) if mask is None else mask, (CONV_HISTORY, 0), value=True)
        real_places = real.logical_not().byte().argsort(dim=1, stable=True)
        before = real.cumsum(1)[:, CONV_HISTORY - 1 :]
        first = 0 if starts is None else at_latest_mark(starts, before, 0)
        ranks = [before - lag for lag in range(CONV_HISTORY, 0, -1)]
        rows = torch.arange(len(x), device=x.device).unsqueeze(1)
        taps = [inputs[rows, real_places.gather(1, rank)] * (rank >= first).unsqueeze(-1) for rank in ranks]
    mixed = x * weight[-1]
    for tap, tap_weight in zip(taps, weight[:-1], strict=True):
        mixed = mixed.addcmul(tap[:, :-1], tap_weight)
    return mixed, torch.stack([tap[:, -1] for tap in taps], 1)


CHUNK = 32


def chunks_with_decay(retention: Tensor, *sequences: Tensor) -> list[tuple[Tensor, ...]]:
    """Cuts [..., T, ...] into chunks of C tokens, each followed by its decay matrix [..., C + 1, C + 1].

    `retention` is [..., T]. Entry (t, j) of the matrix is the product of retention[j:t], and 0 for j > t. It takes the
    state entering the chunk and the C writes to the C + 1 states. Products, unlike sums of logarithms, are exact at a
    retention of 0.
    """
    time, length = retention.ndim - 1, retention.shape[-1]
    padded = F.pad(F.pad(retention, (0, -length % CHUNK), value=1.0).unflatten(time, (-1, CHUNK)), (1, 0))
    below = torch.ones(CHUNK + 1, CHUNK + 1, dtype=torch.bool, device=retention.device).tril(-1)
    *decays, last = torch.where(below, padded.unsqueeze(-1), 1.0).cumprod(-2).tril().unbind(time)
    size = length - CHUNK * len(decays) + 1
    return list(zip(*(x.split(CHUNK, time) for x in sequences), [*decays, last[..., :size, :size]], strict=True))
