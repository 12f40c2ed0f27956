"""The archive's index: a Titans-HRR state for each passage, kept as one sign bit a number.

With x a token's whitened state after the model's first layers, and K, V two projections to spectra:

    M           = sum over the passage of  strength_t * K(x_t) * V(x_t)
    score(M, u) = < sign(M), K(x_u) * V(x_u) >      for a token u of the question

The score estimates the sum of u's squared cosines with the passage's tokens, so it matches words in context.
Shapes: P passages, T tokens, F bins, R copies.
"""

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers import initialization as init

from .configuration_norn import NornConfig
from .precision_norn import without_autocast
from .recall_archive import HOLOGRAM_BYTES, PASSAGE
from .titans_hrr_scan import superpose

COPIES = 16
BINS = HOLOGRAM_BYTES * 8 // (2 * COPIES)
BYTES_AT_ONCE = 32  # of every hologram, so that their table stays in the CPU's cache


class Holograms(nn.Module):
    """No gradient reaches these weights, so they are buffers: `norn convert` fits them and fine-tuning leaves them."""

    def __init__(self, config: NornConfig) -> None:
        super().__init__()
        hidden = config.hidden_size
        self.mean = nn.Buffer(torch.empty(hidden))
        self.whitening = nn.Buffer(torch.empty(hidden, hidden))
        self.spectra = nn.Buffer(torch.empty(4 * BINS, hidden))  # K, then V; real and imaginary parts alternate
        self.surprise_weight = nn.Buffer(torch.empty(1, hidden))
        self.surprise_bias = nn.Buffer(torch.empty(1))

    def reset_parameters(self) -> None:
        for buffer in (self.mean, self.surprise_weight, self.surprise_bias):
            init.zeros_(buffer)
        init.copy_(self.whitening, torch.eye(len(self.mean)))
        init.copy_(self.spectra, torch.cat([nn.init.orthogonal_(torch.empty(2 * BINS, len(self.mean))) for _ in "KV"]))

    def forward(self, hidden: Tensor) -> Tensor:
        """Unit vectors x, in fp32, in which no direction is more common than another."""
        centred = F.normalize(hidden.float(), dim=-1) - self.mean
        return F.normalize(_product(centred, self.whitening), dim=-1)

    def surprise(self, x: Tensor) -> Tensor:
        """The surprise gate [...]: near 0 for a word that any text has, and near 1 for a rare one."""
        return (_product(x, self.surprise_weight) + self.surprise_bias).sigmoid().squeeze(-1)

    def bind(self, x: Tensor, strength: Tensor) -> Tensor:
        """[P, T, hidden] to real states [P, bits]."""
        key, value = torch.view_as_complex(_product(x, self.spectra).unflatten(-1, (2, BINS, 2))).unbind(-2)
        return torch.view_as_real(superpose(key, value, strength, COPIES)).flatten(1)

    def gates(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """Surprise and the write's strength, [T]. Tokens of a passage that resemble each other share one strength."""
        passages, surprise = _in_passages(x), self.surprise(x)
        with without_autocast(x.device):
            overlap = (passages @ passages.mT).square().sum(-1).clamp(min=1)
        return surprise, surprise / overlap.flatten()[: len(x)]

    def write(self, x: Tensor) -> bytes:
        """The holograms of [T, hidden]."""
        states = self.bind(_in_passages(x), _in_passages(self.gates(x)[1][:, None]).squeeze(2))
        return np.packbits((states > 0).cpu().numpy()).tobytes()

    def score(self, holograms: bytes, x: Tensor) -> Tensor:
        """[holograms, T] on the CPU: how strongly each holds each of a question's tokens [T, hidden]."""
        probes = self.bind(x[:, None], x.new_ones(len(x), 1)).cpu().T.reshape(HOLOGRAM_BYTES, 8, len(x))
        # What each of a byte's 256 values adds to the scores, so that the bits need no unpacking.
        signs = torch.from_numpy(np.unpackbits(np.arange(256, dtype=np.uint8)[:, None], axis=1)) * 2.0 - 1
        stored = np.frombuffer(holograms, np.uint8).reshape(-1, HOLOGRAM_BYTES)
        places, scores = np.arange(BYTES_AT_ONCE, dtype=np.int32) * 256, torch.zeros(len(stored), len(x))
        for start in range(0, HOLOGRAM_BYTES, BYTES_AT_ONCE):
            part = slice(start, start + BYTES_AT_ONCE)
            worth = (signs @ probes[part]).flatten(0, 1).float()
            scores += F.embedding_bag(torch.from_numpy(stored[:, part] + places), worth, mode="sum")
        return scores


def _in_passages(x: Tensor) -> Tensor:
    return F.pad(x, (0, 0, 0, -len(x) % PASSAGE)).unflatten(0, (-1, PASSAGE))


def _product(x: Tensor, weight: Tensor) -> Tensor:
    return F.linear(x.to(weight), weight).float()
