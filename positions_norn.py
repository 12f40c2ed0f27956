"""Where each token stands: its position in its own document, and its rotation (RoPE).

Shapes: B rows, T tokens of a call, D head width.
"""

import math
from collections.abc import Callable
from copy import copy
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

from .configuration_norn import Attending, NornConfig

EXACT_SHARE = 0.5  # of `slot_span`, over which the bank keeps true positions
TURN = 2**48  # fixed-point steps in a full circle


class Rotation(NamedTuple):
    cos: Tensor  # [B, 1, T, D], or narrower where only the front of a head turns
    sin: Tensor  # its first half negated

    def __call__(self, x: Tensor) -> Tensor:
        if (width := self.cos.shape[-1]) != x.shape[-1]:
            return torch.cat([self(x[..., :width]), x[..., width:]], -1)
        rotated = torch.addcmul(x * self.cos, x.roll(x.shape[-1] // 2, -1), self.sin)
        return rotated if rotated.dtype == x.dtype else rotated.to(x.dtype)

    def of_tokens(self, tokens: slice) -> "Rotation":
        return Rotation(self.cos[:, :, tokens], self.sin[:, :, tokens])


class NornRotary(nn.Module):
    """The donor's RoPE. Angles are whole numbers, so they are as exact at a billion tokens as at ten.

    The model's own serves the layers of full attention, and holds a variant for each other way of attending.
    """

    def __init__(self, config: NornConfig, attending: Attending | None = None) -> None:
        super().__init__()
        self.config, self.attending = config, attending or Attending()
        steps, self.gain = self.frequencies()
        self.steps = nn.Buffer(steps, persistent=False)
        of_layers = [] if attending else [config.attending(index) for index in range(config.num_hidden_layers)]
        ways = list(dict.fromkeys([self.attending, *of_layers]))
        self.variants = nn.ModuleList(NornRotary(config, way) for way in ways[1:])
        self.layer_ways = [ways.index(way) for way in of_layers]

    @property
    def window(self) -> int:
        return (self.config.local_window or 0) if self.attending.is_local else self.config.sliding_window

    @property
    def bank_size(self) -> int:
        return 0 if self.attending.is_local else self.config.largest_bank

    def for_each_layer[Plan](self, plan: Callable[[Any], Plan]) -> list[Plan]:
        """`plan` of each layer's rotary, called once for the layers that share one."""
        plans = [plan(rotary) for rotary in (self, *self.variants)]
        return [plans[way] for way in self.layer_ways]

    def frequencies(self) -> tuple[Tensor, float]:
        config = self.config
        if self.attending.is_local and config.local_rope_parameters:
            config = copy(config)
            config.rope_parameters = dict(config.local_rope_parameters or {})
        rope = config.rope_parameters
        width = int(config.head_dim * rope.get("partial_rotary_factor", 1))
        with torch.device("cpu"):
            if not self.attending.rotates:
                radians, gain = torch.zeros(width // 2), 1.0
            elif rope["rope_type"] == "default":
                radians, gain = 1.0 / rope["rope_theta"] ** (torch.arange(0, width, 2).float() / width), 1.0
            else:
                radians, gain = ROPE_INIT_FUNCTIONS[rope["rope_type"]](config)
        steps = (radians.double() * (TURN / math.tau)).round().long()
        return torch.cat([-steps, steps]), gain

    def forward(self, positions: Tensor, dtype: torch.dtype, scaled: bool = True) -> Rotation:
        steps = positions[:, None, :, None] * self.steps.to(positions.device)  # may wrap: TURN divides 2^64
        angles = (steps & (TURN - 1)).float() * (math.tau / TURN)
        gain = self.gain if scaled else 1.0
        return Rotation((angles.cos() * gain).to(dtype), (angles.sin() * gain).to(dtype))


class Call(NamedTuple):
    """What the layers are given. All but `hidden` are [B, T]."""

    hidden: Tensor
    ids: Tensor | None  # enough of them to find the system turn; None if the model pins none
    mask: Tensor | None
    starts: Tensor | None
    pictured: Tensor | None

    def of_tokens(self, tokens: slice) -> "Call":
        return Call(self.hidden[:, tokens], *(None if each is None else each[:, tokens] for each in self[1:]))


class Tokens(NamedTuple):
    """The tokens of one call."""

    mask: Tensor | None  # [B, T], false where a token is skipped
    starts: Tensor | None  # [B, T], true where a new document begins
    before: Tensor  # [B, T + 1] real tokens of the document before each token, and after the last
    longest: int | None  # the longest document in the cache, if the host knows it without waiting for a GPU
    system: Tensor | None = None  # [B, T], true in a system turn that opens its document
    pictured: Tensor | None = None  # [B, T], true where a token is part of a picture
    uniform: bool = False  # plan even the parts that these tokens do not need, so that one compiled block serves all

    @property
    def positions(self) -> Tensor:
        return self.before[:, :-1]

    @property
    def is_step(self) -> bool:
        """One token a row and no gradient, so that states can be overwritten."""
        return self.before.shape[1] == 2 and self.starts is None and not torch.is_grad_enabled()


def host_can_read(tensor: Tensor) -> bool:
    """Whether branching on it is free: no wait for a GPU, and no break in a compiled graph."""
    return tensor.is_cpu and not torch.compiler.is_compiling()


def count_since(flags: Tensor, starts: Tensor | None, carried: Tensor) -> Tensor:
    """[B, T + 1] flags set before each token and after the last, counted on from `carried` or from the latest start."""
    counts = torch.cat([carried[:, None], flags.long()], 1).cumsum(1)
    if starts is None:
        return counts
    return counts - (counts * nn.functional.pad(starts, (0, 1))).cummax(1).values


def locate_tokens(carried: Tensor, length: int, mask: Tensor | None, starts: Tensor | None, fresh: bool) -> Tokens:
    real = carried.new_ones(len(carried), length) if mask is None else mask
    longest = 0 if fresh else None
    if host_can_read(carried):
        longest = int(carried.max())
    return Tokens(mask, starts, count_since(real, starts, carried), longest)


def share_beyond_window(positions: Tensor, window: int) -> Tensor:
    """Of the document up to and including each position."""
    return (1 - window / (positions + 1)).clamp(min=0)


def bank_positions(positions: Tensor, span: int) -> Tensor:
    """The bank has its own positions, which keep the tokens' order and never pass `span`."""
    exact = int(span * EXACT_SHARE)
    beyond, room = (positions - exact).clamp(min=0), span - exact
    return positions - beyond + beyond * room // (beyond + room).clamp(min=1)


def mask_and_starts(
    hidden: Tensor, mask: Tensor | None, position_ids: Tensor | None
) -> tuple[Tensor | None, Tensor | None]:
    """Which tokens [B, T] are real, and which start a document."""
    rows, length, _ = hidden.shape
    if length == 0:
        raise ValueError("the input has no tokens")
    if mask is not None:
        if mask.ndim != 2 or mask.shape[1] < length:
            raise ValueError(f"attention_mask must be [rows, at least {length} tokens], not {list(mask.shape)}")
        mask = mask[:, -length:].to(hidden.device, torch.bool)
    starts = None
    if position_ids is not None:
        starts = (position_ids.to(hidden.device) == 0).expand(rows, length)
        starts = starts if mask is None else starts & mask
        if length == 1 and not torch.compiler.is_compiling() and not starts.any():
            starts = None
    return mask, starts


def pad_left(rows: list[list[int]], device: torch.device, pad: int = 0, width: int = 0) -> tuple[Tensor, Tensor]:
    """Input ids and their attention mask, at least `width` wide."""
    width = max(width, *map(len, rows))
    padded = torch.tensor([[-1] * (width - len(row)) + row for row in rows], device=device)
    return padded.where(padded >= 0, pad), (padded >= 0).long()
