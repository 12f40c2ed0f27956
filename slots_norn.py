"""Decides which tokens get a slot. A token's priority is its position plus its lifetime."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers import initialization as init

from .configuration_norn import NornConfig
from .linear_norn import cpu_product
from .positions_norn import Tokens, count_since
from .precision_norn import KeptInFp32, without_autocast

# A priority is one int64: (position + lifetime) * 2^31 + position.
# Ties so go to the later token, and the position can be read back.
POSITION_RANGE = 2**31
PINNED = 2**62  # of the system turn
SINK = PINNED + 2**61
EMPTY = -(2**62)

LOOK_AHEAD = 12  # tokens, its own included, whose scores decide whether a token is part of a remark
PICTURE_TURNOVERS = 64  # a picture's extra lifetime, in multiples of the slots
# The most that a head's own interest can give, in multiples of the slots. Some common tokens are wanted very much, and
# without a limit their old copies would fill the bank.
HEAD_TURNOVERS = 16


class SlotScorer(KeptInFp32):
    """A lifetime says how much a key/value head will want from the token.

    With `slot_remarks` it has a second part, for a remark: a statement that stands out from its text. Its first words
    rarely show it, so that part waits until the token leaves the window, and then also weighs the tokens that followed.

    Choosing slots has no gradient, so the weights are buffers: `norn convert` fits them and fine-tuning leaves them.
    """

    def __init__(self, config: NornConfig) -> None:
        super().__init__()
        self.horizon, self.heads = config.slot_horizon, config.num_key_value_heads
        size, scores = config.scorer_size, config.num_key_value_heads + config.slot_remarks
        self.hidden_weight = nn.Buffer(torch.empty(size, config.hidden_size, dtype=torch.float32))
        self.hidden_bias = nn.Buffer(torch.empty(size, dtype=torch.float32))
        self.score_weight = nn.Buffer(torch.empty(scores, size, dtype=torch.float32))
        self.score_bias = nn.Buffer(torch.empty(scores, dtype=torch.float32))
        self.remark = RemarkLifetime(config) if config.slot_remarks else None

    def reset_parameters(self) -> None:
        """Unfitted lifetimes are all equal, so the slots keep the latest tokens."""
        for buffer in self.buffers():
            init.zeros_(buffer)

    def forward(self, x: Tensor, slots: int) -> tuple[Tensor, Tensor]:
        """Each head's part of the lifetime [B, H, T], and each token's remark score [B, T]."""
        product = cpu_product if x.is_cpu and torch.compiler.is_compiling() else F.linear
        with without_autocast(x.device):
            hidden = F.silu(product(x.detach().to(self.hidden_weight.dtype), self.hidden_weight, self.hidden_bias))
            scores = product(hidden, self.score_weight, self.score_bias).float()
        lifetimes = _lifetime(scores[..., : self.heads], self.horizon).clamp_(max=HEAD_TURNOVERS * slots)
        return lifetimes.mT, scores[..., self.heads :].sum(-1)


class RemarkLifetime(nn.Module):
    def __init__(self, config: NornConfig) -> None:
        super().__init__()
        self.horizon = config.slot_horizon
        self.weight = nn.Buffer(torch.empty(LOOK_AHEAD, dtype=torch.float32))
        self.bias = nn.Buffer(torch.empty(1, dtype=torch.float32))

    def forward(self, remarks: Tensor, followers: Tensor) -> Tensor:
        """[B, 1, C], from remark scores [B, N] and the places in them [B, C, LOOK_AHEAD] of each token and the next."""
        scores = remarks.gather(1, followers.flatten(1)).view(followers.shape)
        return _lifetime((scores * self.weight).sum(2) + self.bias, self.horizon)[:, None]


def _lifetime(score: Tensor, horizon: int) -> Tensor:
    """Exponential in the score, with a soft limit so that a full bank still admits new tokens."""
    return score.sigmoid().mul_(horizon).long()


def base_priority(config: NornConfig, tokens: Tokens) -> Tensor:
    """[B, 1, T], before a layer's scorer adds a lifetime."""
    positions = tokens.positions
    rank = positions * POSITION_RANGE
    # The scorers were not fitted on pictures. A tiled one would take every slot, and is re-read instead.
    if tokens.pictured is not None and not config.pixel_shuffle:
        rank = rank + tokens.pictured.to(rank) * (PICTURE_TURNOVERS * config.num_slots * POSITION_RANGE)
    if tokens.system is not None:
        rank = rank.masked_fill(tokens.system & (positions < config.num_sinks + config.num_slots // 2), PINNED)
    return (rank.masked_fill(positions < config.num_sinks, SINK) + positions)[:, None]


def find_system_turn(config: NornConfig, ids: Tensor, tokens: Tokens, closed: Tensor) -> tuple[Tensor, Tensor]:
    """Which tokens [B, T] are in a system turn that opens their document.

    Also returns whether that turn is over [B, T + 1], before each token and after the last, going on from `closed` [B].
    """
    opening, positions = config.system_start_ids or [], tokens.positions
    strays = torch.zeros_like(ids, dtype=torch.bool)
    for position, token in enumerate(opening):
        strays |= (positions == position) & (ids != token)
    closes = strays | ((ids == config.system_end_id) & (positions >= len(opening)))
    over = count_since(closes if tokens.mask is None else closes & tokens.mask, tokens.starts, closed.long()) > 0
    return ~(over[:, :-1] | strays), over


@torch.no_grad()
def marker_ids(config: NornConfig, embedding: nn.Module, embeds: Tensor) -> Tensor:
    """The ids of the tokens that mark a system turn, recognised by their embeddings; -1 elsewhere."""
    ids = torch.full(embeds.shape[:2], -1, device=embeds.device)
    for marker in {*(config.system_start_ids or ()), config.system_end_id} - {None}:
        token = ids.new_tensor([marker])
        ids = token.where((embeds == embedding(token).to(embeds)).all(-1), ids)
    return ids
