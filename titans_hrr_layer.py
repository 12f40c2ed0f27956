"""The Titans-HRR memory layer: gated writes to a holographic state of fixed size. See docs/model.md."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers import initialization as init

from .configuration_norn import NornConfig
from .memory_layer import Memory, Steps
from .precision_norn import KeptInFp32, without_autocast
from .titans_hrr_scan import chunked_complex, from_spectrum, scan, to_spectrum

HALF_LIVES = (100, 100_000)  # initial, in tokens, of the first and the last head


def titans_hrr(
    q: Tensor, k: Tensor, v: Tensor, retention: Tensor, strength: Tensor, state: Tensor | None = None
) -> tuple[Tensor, Tensor]:
    """The published recurrence, differentiable in every argument. With Q, K, V the rfft of q, k, v:

        y_t = irfft(M_{t-1} * conj(Q_t))
        M_t = retention_t * M_{t-1} + strength_t * K_t * V_t

    q, k, v are real [B, T, H, D] and the gates [B, T, H]. `state` is M, complex [B, H, D // 2 + 1], zero by default.
    Returns y, shaped and typed as q, and the last M in complex64.
    """
    if q.ndim != 4 or not q.shape == k.shape == v.shape or not q.shape[:3] == retention.shape == strength.shape:
        shapes = ", ".join(str(list(x.shape)) for x in (q, k, v, retention, strength))
        raise ValueError(f"titans_hrr takes q, k, v of [B, T, H, D] and two gates of [B, T, H], not {shapes}")
    batch, length, heads, width = q.shape
    shape = [batch, heads, width // 2 + 1]
    if state is None:
        state = q.new_zeros(shape, dtype=torch.complex64)
    if not state.is_complex() or list(state.shape) != shape:
        raise ValueError(f"the state must be complex and {shape}, not {state.dtype} and {list(state.shape)}")
    if length == 0:
        return q.clone(), state.to(torch.complex64)
    if q.is_cpu and length > 1:  # there an FFT is much cheaper than the product that gives packed spectra
        with without_autocast(q.device):
            query, key, value = (torch.fft.rfft(x.float()) for x in (q, k, v * strength.float().unsqueeze(-1)))
            read, memory = chunked_complex(query, key, value, retention.float(), state.to(torch.complex64).unsqueeze(2))
            return torch.fft.irfft(read, width).to(q.dtype), memory.squeeze(2)

    planes = torch.stack([state.real, state.imag], 2).unsqueeze(3).float()
    precision = q.dtype if q.is_cuda and q.dtype == torch.bfloat16 else torch.float32  # spectra overflow fp16
    with without_autocast(q.device):
        query, key, value = (to_spectrum(x.to(precision)) for x in (q, k, v))
        read, planes = scan(query, key, value, retention.float(), strength.float(), planes, False, False)
        return from_spectrum(read).to(q.dtype), torch.complex(*planes.squeeze(3).unbind(2))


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
        """Surprise, strength and retention, each fp32 [B, T, H]."""
        with without_autocast(x.device):
            rate, forgetting = F.linear(x.float(), self.weight.float(), self.bias.float()).chunk(2, -1)
            pair = torch.cat([q, k], -1).float()
            surprise = F.linear(pair, self.surprise_weight.float(), self.surprise_bias.float()).sigmoid().squeeze(-1)
        return surprise, F.softplus(rate) * surprise, forgetting.neg().sigmoid()


class HRRMemory(Memory):
    """The projections of q, k and v give packed spectra (see titans_hrr_scan.py), so they need no transform.

    The matrix is [B, H, 2, R, F]: the real and imaginary planes of M's copies.
    """

    def __init__(self, config: NornConfig) -> None:
        super().__init__(config, Gates(config))
        self.config, self.copies = config, config.memory_copies
        self.unit_keys = self.starts_matched = config.memory_unit_keys
        self.reset_parameters()

    def blank_matrix(self, x: Tensor) -> Tensor:
        """Zero, or the prior in every copy."""
        matrix = x.new_zeros(len(x), self.heads, 2, self.copies, self.width // 2 + 1, dtype=torch.float32)
        return matrix if self.gates.prior is None else matrix + self.gates.prior()

    def decode(self, read: Tensor) -> Tensor:
        return from_spectrum(read)

    def scan(self, steps: Steps, matrix: Tensor, starts: Tensor | None, in_place: bool) -> tuple[Tensor, Tensor]:
        q, k, v, retention, strength = steps

        def run(retention: Tensor, strength: Tensor, matrix: Tensor, in_place: bool) -> tuple[Tensor, Tensor]:
            return scan(q, k, v, retention, strength, matrix, self.unit_keys, in_place, self.config.use_kernels)

        if starts is None:
            return run(retention, strength, matrix, in_place)
        if starts.shape[1] == 1:
            restarted = torch.where(starts.view(-1, 1, 1, 1, 1), self.blank_matrix(q), matrix)
            matrix = matrix.copy_(restarted) if in_place else restarted
            return run(retention, strength, matrix, in_place)

        # A document's first token reads nothing and retains nothing.
        first = starts.unsqueeze(-1)
        read, matrix = run(retention.masked_fill(first, 0), strength, matrix, False)
        read = read.masked_fill(first.unsqueeze(-1), 0)
        if self.gates.prior is None:
            return read, matrix

        # The recurrence is linear, so what remains of the prior is read apart and added.
        prior, share = self.blank_matrix(q), _retained_since_start(retention, starts)
        prior_read, _ = run(torch.ones_like(strength), torch.zeros_like(strength), prior, False)
        return read + prior_read * share[:, :-1, :, None], matrix + prior * share[:, -1, :, None, None, None]


class TitansHRR(HRRMemory):
    """The layer on its own, for a model of yours: `y, state = layer(x, state)` with x of [batch, tokens, hidden_size].

    It normalises its input and returns what to add to the residual stream. `options` are NornConfig's other `memory_`
    fields without that prefix, such as `unit_keys=False`.
    """

    def __init__(self, hidden_size: int, heads: int = 2, head_dim: int = 64, copies: int = 8, **options: bool) -> None:
        if unknown := options.keys() - {"long_retention", "key_conv", "unit_keys", "prior", "shared_conv"}:
            raise TypeError(f"TitansHRR has no option {unknown.pop()!r}")
        fields = {"heads": heads, "head_dim": head_dim, "copies": copies, **options}
        memory = {f"memory_{name}": value for name, value in fields.items()}
        super().__init__(NornConfig(hidden_size=hidden_size, head_dim=2, **memory))


def _retained_since_start(retention: Tensor, starts: Tensor) -> Tensor:
    """[B, T + 1, H]: the product of the retentions from the latest start to just before each place; 0 with no start."""
    started = F.pad(starts, (0, 1)).unsqueeze(-1)
    logs = F.pad(retention.clamp(min=1e-30).log(), (0, 0, 1, 0)).masked_fill(started, 0)
    # Sums over spans that double, and stop at a start. Differences of one running sum would need float64.
    for span in (2**power for power in range(starts.shape[1].bit_length())):
        logs = logs + F.pad(logs, (0, 0, span, -span)).masked_fill(started, 0)
        started = started | F.pad(started, (0, 0, span, -span))
    return logs.exp() * started
