"""The Titans-HRR memory layer: gated writes to a holographic state of fixed size. See docs/memory.md."""

import math
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers import initialization as init

from .configuration_norn import NornConfig
from .linear_norn import linear
from .precision_norn import KeptInFp32, without_autocast
from .scan_titans_hrr import from_spectrum, scan, to_spectrum

CONV_HISTORY = 3  # earlier tokens that the keys' convolution sees
HALF_LIVES = (100, 100_000)  # initial, in tokens, of the first and the last head


def titans_hrr(
    q: Tensor, k: Tensor, v: Tensor, retention: Tensor, scale: Tensor, state: Tensor | None = None
) -> tuple[Tensor, Tensor]:
    """The published recurrence, differentiable in every argument. With Q, K, V the rfft of q, k, v:

        y_t = irfft(M_{t-1} * conj(Q_t))
        M_t = retention_t * M_{t-1} + scale_t * K_t * V_t

    q, k, v are real [B, T, H, D] and the gates [B, T, H]. `state` is M, complex [B, H, D // 2 + 1], zero by default.
    Returns y, shaped and typed as q, and the last M in complex64.
    """
    if q.ndim != 4 or not q.shape == k.shape == v.shape or not q.shape[:3] == retention.shape == scale.shape:
        shapes = ", ".join(str(list(x.shape)) for x in (q, k, v, retention, scale))
        raise ValueError(f"titans_hrr takes q, k, v of [B, T, H, D] and two gates of [B, T, H], not {shapes}")
    batch, length, heads, width = q.shape
    shape = [batch, heads, width // 2 + 1]
    if state is None:
        state = q.new_zeros(shape, dtype=torch.complex64)
    if not state.is_complex() or list(state.shape) != shape:
        raise ValueError(f"the state must be complex and {shape}, not {state.dtype} and {list(state.shape)}")
    if length == 0:
        return q.clone(), state.to(torch.complex64)

    planes = torch.stack([state.real, state.imag], 2).unsqueeze(3).float()
    precision = q.dtype if q.is_cuda and q.dtype == torch.bfloat16 else torch.float32  # spectra overflow fp16
    with without_autocast(q.device):
        query, key, value = (to_spectrum(x.to(precision)) for x in (q, k, v))
        read, planes = scan(query, key, value, retention.float(), scale.float(), planes, False, False)
        return from_spectrum(read).to(q.dtype), torch.complex(*planes.squeeze(3).unbind(2))


class MemoryState(NamedTuple):
    trace: Tensor  # fp32 [B, H, 2, R, F]: the real and imaginary planes of M's copies
    conv_inputs: Tensor  # [B, 3, hidden]: the last normalised inputs, oldest first; [B, 0, hidden] with no convolution


class Prior(nn.Module):
    """A learned state for the start of a document."""

    def __init__(self, heads: int, bins: int) -> None:
        super().__init__()
        self.radius = nn.Parameter(torch.empty(heads, bins, dtype=torch.float32))
        self.angle = nn.Parameter(torch.empty(heads, bins, dtype=torch.float32))

    def forward(self) -> Tensor:
        """[H, 2, 1, F]: the same in every copy."""
        planes = self.radius.clamp(0, 2).unsqueeze(1) * torch.stack([self.angle.cos(), self.angle.sin()], 1)
        return planes.unsqueeze(2).float()


class Gates(KeptInFp32):
    """The parameters that stay in fp32: those of surprise, rate and retention, and the prior."""

    def __init__(self, config: NornConfig) -> None:
        super().__init__()
        heads, width = config.memory_heads, config.memory_head_dim
        self.long_retention = config.memory_long_retention
        self.initializer_range = config.initializer_range

        def parameter(*shape: int) -> nn.Parameter:
            return nn.Parameter(torch.empty(shape, dtype=torch.float32))

        self.surprise_weight, self.surprise_bias = parameter(1, 2 * width), parameter(1)
        # One product gives the rate of every head, then its forgetting.
        self.weight, self.bias = parameter(2 * heads, config.hidden_size), parameter(2 * heads)
        self.prior = Prior(heads, width // 2 + 1) if config.memory_prior else None

    def reset_parameters(self) -> None:
        heads = len(self.bias) // 2
        forgetting = torch.full((heads,), -2.0, dtype=torch.float32, device="cpu")
        if self.long_retention:
            shortest, longest = map(math.log, HALF_LIVES)
            half_lives = torch.linspace(longest, shortest, heads, dtype=torch.float32, device="cpu").flip(0).exp()
            forgetting = torch.expm1(math.log(2) / half_lives).log()
        init.copy_(self.bias, F.pad(forgetting, (heads, 0)))
        init.normal_(self.weight, std=self.initializer_range)
        init.normal_(self.surprise_weight, std=self.initializer_range)
        init.zeros_(self.surprise_bias)
        if self.prior is not None:
            init.constant_(self.prior.radius, 0.1)
            init.uniform_(self.prior.angle, -math.pi, math.pi)

    def forward(self, x: Tensor, q: Tensor, k: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Surprise, scale and retention, each fp32 [B, T, H]."""
        with without_autocast(x.device):
            rate, forgetting = F.linear(x.float(), self.weight.float(), self.bias.float()).chunk(2, -1)
            pair = torch.cat([q, k], -1).float()
            surprise = F.linear(pair, self.surprise_weight.float(), self.surprise_bias.float()).sigmoid().squeeze(-1)
        return surprise, F.softplus(rate) * surprise, forgetting.neg().sigmoid()


class ReadNorm(nn.RMSNorm):
    """Works in its input's precision, not its weight's: a read can pass the range of fp16 until it is normalised."""

    def forward(self, x: Tensor) -> Tensor:
        return F.rms_norm(x, self.normalized_shape, self.weight.to(x.dtype), self.eps)


class TitansHRR(nn.Module):
    """The projections of q, k and v give packed spectra (see scan_titans_hrr.py), so they need no transform."""

    def __init__(self, config: NornConfig) -> None:
        super().__init__()
        hidden, inner = config.hidden_size, config.memory_heads * config.memory_head_dim
        self.heads, self.width, self.copies = config.memory_heads, config.memory_head_dim, config.memory_copies
        self.unit_keys = config.memory_unit_keys
        self.in_norm = nn.RMSNorm(hidden, eps=1e-6)
        self.key_conv = nn.Parameter(torch.empty(CONV_HISTORY + 1, hidden)) if config.memory_key_conv else None
        self.q_proj = nn.Linear(hidden, inner, bias=False)
        self.k_proj = nn.Linear(hidden, inner, bias=False)
        self.v_proj = nn.Linear(hidden, inner, bias=False)
        self.gate_proj = nn.Linear(hidden, inner, bias=False)
        self.gates = Gates(config)
        self.out_norm = ReadNorm(inner, eps=1e-6)
        self.out_proj = nn.Linear(inner, hidden, bias=False)
        self.reset_parameters()

    def reset_parameters(self) -> None:
        self.gates.reset_parameters()
        init.ones_(self.in_norm.weight)
        init.ones_(self.out_norm.weight)
        if self.key_conv is not None:
            previous_token = torch.arange(CONV_HISTORY + 1, device="cpu") == CONV_HISTORY - 1
            init.copy_(self.key_conv, previous_token.unsqueeze(1))
        if self.unit_keys:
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
        x, starts = self._prepare(x, mask, starts)
        q, k, conv_inputs = self._queries_and_keys(x, state, mask, starts)
        v = linear(self.v_proj, x).view(q.shape)
        _, scale, retention = self._gates(x, q, k, mask)
        trace = self._blank_trace(x) if state is None else state.trace
        if in_place and state is not None:
            conv_inputs = state.conv_inputs.copy_(conv_inputs)
        with without_autocast(x.device):
            if starts is None:
                read, trace = scan(q, k, v, retention, scale, trace, self.unit_keys, in_place)
            else:
                read, trace = self._scan_documents(q, k, v, retention, scale, trace, starts, in_place)
            if silent:
                return x.new_zeros(()), MemoryState(trace, conv_inputs)
            y = self.out_norm(from_spectrum(read).flatten(2)).to(x.dtype)
        return linear(self.out_proj, y * F.silu(linear(self.gate_proj, x))), MemoryState(trace, conv_inputs)

    def write_signals(
        self, x: Tensor, state: MemoryState | None = None, mask: Tensor | None = None, starts: Tensor | None = None
    ) -> tuple[Tensor, Tensor]:
        """The surprise and the write scale that `forward` would use, each [B, T, H]."""
        x, starts = self._prepare(x, mask, starts)
        q, k, _ = self._queries_and_keys(x, state, mask, starts)
        return self._gates(x, q, k, mask)[:2]

    def _prepare(self, x: Tensor, mask: Tensor | None, starts: Tensor | None) -> tuple[Tensor, Tensor | None]:
        if mask is not None:
            x = torch.where(mask.unsqueeze(-1), x, 0.0)
            starts = None if starts is None else starts & mask
        return self.in_norm(x), starts

    def _queries_and_keys(
        self, x: Tensor, state: MemoryState | None, mask: Tensor | None, starts: Tensor | None
    ) -> tuple[Tensor, Tensor, Tensor]:
        batch, length, hidden = x.shape
        if self.key_conv is None:
            mixed, history = x, x.new_zeros(batch, 0, hidden)
        else:
            history = x.new_zeros(batch, CONV_HISTORY, hidden) if state is None else state.conv_inputs
            convolve = _convolve_one if length == 1 else _convolve
            mixed, history = convolve(x, history, self.key_conv, mask, starts)
        shape = (batch, length, self.heads, self.width)
        return linear(self.q_proj, x).view(shape), linear(self.k_proj, mixed).view(shape), history

    def _gates(self, x: Tensor, q: Tensor, k: Tensor, mask: Tensor | None) -> tuple[Tensor, Tensor, Tensor]:
        surprise, scale, retention = self.gates(x, q, k)
        if mask is None:
            return surprise, scale, retention
        real = mask.unsqueeze(-1)
        return surprise * real, scale * real, torch.where(real, retention, 1.0)

    def _blank_trace(self, x: Tensor) -> Tensor:
        """The trace at the start of a document: zero, or the prior in every copy."""
        trace = x.new_zeros(len(x), self.heads, 2, self.copies, self.width // 2 + 1, dtype=torch.float32)
        return trace if self.gates.prior is None else trace + self.gates.prior()

    def _scan_documents(
        self,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        retention: Tensor,
        scale: Tensor,
        trace: Tensor,
        starts: Tensor,
        in_place: bool,
    ) -> tuple[Tensor, Tensor]:
        if starts.shape[1] == 1:
            restarted = torch.where(starts.view(-1, 1, 1, 1, 1), self._blank_trace(q), trace)
            trace = trace.copy_(restarted) if in_place else restarted
            return scan(q, k, v, retention, scale, trace, self.unit_keys, in_place)

        # A document's first token reads nothing and retains nothing.
        first = starts.unsqueeze(-1)
        read, trace = scan(q, k, v, retention.masked_fill(first, 0), scale, trace, self.unit_keys, False)
        read = read.masked_fill(first.unsqueeze(-1), 0)
        if self.gates.prior is None:
            return read, trace

        # The recurrence is linear, so what remains of the prior is read apart and added.
        prior, share = self._blank_trace(q), _retained_since_start(retention, starts)
        prior_read, _ = scan(q, k, v, torch.ones_like(scale), torch.zeros_like(scale), prior, self.unit_keys, False)
        return read + prior_read * share[:, :-1, :, None], trace + prior * share[:, -1, :, None, None, None]


def _latest(marks: Tensor, values: Tensor, default: int) -> Tensor:
    """For each of T + 1 places, the value (they must not decrease) at the last mark up to it. `marks` is [B, T]."""
    return torch.where(F.pad(marks, (0, 1)), values, default).cummax(1).values


def _retained_since_start(retention: Tensor, starts: Tensor) -> Tensor:
    """[B, T + 1, H]: the product of the retentions from the latest start to just before each place; 0 with no start."""
    logs = F.pad(retention.clamp(min=1e-30).log().double().cumsum(1), (0, 0, 1, 0))
    start = _latest(starts, torch.arange(logs.shape[1], device=starts.device), -1).unsqueeze(-1)
    return (logs - logs.take_along_dim(start.clamp(min=0), 1)).exp().float() * (start >= 0)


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
        first = 0 if starts is None else _latest(starts, before, 0)
        ranks = [before - lag for lag in range(CONV_HISTORY, 0, -1)]
        rows = torch.arange(len(x), device=x.device).unsqueeze(1)
        taps = [inputs[rows, real_places.gather(1, rank)] * (rank >= first).unsqueeze(-1) for rank in ranks]
    mixed = x * weight[-1]
    for tap, tap_weight in zip(taps, weight[:-1], strict=True):
        mixed = mixed.addcmul(tap[:, :-1], tap_weight)
    return mixed, torch.stack([tap[:, -1] for tap in taps], 1)
