"""The base of the memories whose state is a matrix. A subclass says how a token changes it: see scan_low_rank.py."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers import initialization as init

from .configuration_norn import NornConfig
from .memory_layer import Memory, Steps
from .precision_norn import KeptInFp32, without_autocast
from .scan_low_rank import Update, chunked, step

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
    """The trace is [B, H, key width, read width], and starts at zero."""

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

    def blank_trace(self, x: Tensor) -> Tensor:
        return x.new_zeros(len(x), self.heads, self.key_width, self.reads_a_head * self.width, dtype=torch.float32)

    def scan(self, steps: Steps, trace: Tensor, starts: Tensor | None, in_place: bool) -> tuple[Tensor, Tensor]:
        if starts is not None:  # a document's first token retains nothing
            steps = steps._replace(retention=steps.retention.masked_fill(starts.unsqueeze(-1), 0))
        q, k, v, retention, strength = (x.transpose(1, 2).flatten(0, 1).float() for x in steps)
        update, state = self.update(q, k, v, strength[..., None, None]), trace.view(len(q), *trace.shape[2:])
        if q.shape[1] > 1:
            read, state = self.solve(update, retention, state, steps.q.dtype)
        else:
            read, state = step(update, retention, state, self.reads_first, in_place)
        read = read.unflatten(0, (-1, self.heads)).transpose(1, 2)
        if starts is not None and self.reads_first:
            read = read.masked_fill(starts[..., None, None], 0)
        return read, trace if in_place else state.view_as(trace)

    def solve(self, update: Update, retention: Tensor, state: Tensor, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
        """Several tokens. `dtype` is the model's, which tells a subclass how precise a kernel has to be."""
        return chunked(update, retention, state, self.reads_first)
