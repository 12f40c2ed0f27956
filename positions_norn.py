"""Where each token stands: its position in its own document, its rotations, and what it may attend to.

All of it follows from positions, never from content, so a call works it out once for every layer.
Shapes: B rows, T tokens of a call, C tokens of a block, W window, S sinks plus slots, D head width.
"""

import math
from typing import NamedTuple

import torch
from torch import Tensor, nn
from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

from .configuration_norn import NornConfig

BLOCK = 128  # queries that attend together; each also pays for its block's other keys

# A priority is one int64: (position + lifetime) * 2^31 + position.
# Ties so go to the later token, and the position can be read back.
POSITION_RANGE = 2**31
PINNED = 2**62  # of the system turn
SINK = PINNED + 2**61
EMPTY = -(2**62)

LOOK_AHEAD = 12  # tokens, its own included, whose scores decide whether a token is part of a remark
EXACT_SHARE = 0.5  # of `slot_span`, over which the bank keeps true positions
PICTURE_TURNOVERS = 64  # a picture's extra lifetime, in multiples of the slots
TURN = 2**48  # fixed-point steps in a full circle


class Rotation(NamedTuple):
    cos: Tensor  # [B, 1, T, D]
    sin: Tensor  # its first half negated

    def __call__(self, x: Tensor) -> Tensor:
        rotated = torch.addcmul(x * self.cos, x.roll(x.shape[-1] // 2, -1), self.sin)
        return rotated if rotated.dtype == x.dtype else rotated.to(x.dtype)


class NornRotary(nn.Module):
    """The donor's RoPE. Angles are whole numbers, so they are as exact at a billion tokens as at ten."""

    def __init__(self, config: NornConfig) -> None:
        super().__init__()
        self.config = config
        steps, self.gain = self.frequencies()
        self.steps = nn.Buffer(steps, persistent=False)

    def frequencies(self) -> tuple[Tensor, float]:
        rope, width = self.config.rope_parameters, self.config.head_dim
        with torch.device("cpu"):
            if rope["rope_type"] == "default":
                radians, gain = 1.0 / rope["rope_theta"] ** (torch.arange(0, width, 2).float() / width), 1.0
            else:
                radians, gain = ROPE_INIT_FUNCTIONS[rope["rope_type"]](self.config)
        steps = (radians.double() * (TURN / math.tau)).round().long()
        return torch.cat([-steps, steps]), gain

    def forward(self, positions: Tensor, dtype: torch.dtype, scaled: bool = True) -> Rotation:
        steps = positions[:, None, :, None] * self.steps.to(positions.device)  # may wrap: TURN divides 2^64
        angles = (steps & (TURN - 1)).float() * (math.tau / TURN)
        gain = self.gain if scaled else 1.0
        return Rotation((angles.cos() * gain).to(dtype), (angles.sin() * gain).to(dtype))


class Tokens(NamedTuple):
    """The tokens of one call."""

    mask: Tensor | None  # [B, T], false where a token is skipped
    starts: Tensor | None  # [B, T], true where a new document begins
    before: Tensor  # [B, T + 1] real tokens of the document before each token, and after the last
    longest: int | None  # the longest document in the cache, if the host knows it without waiting for a GPU
    system: Tensor | None = None  # [B, T], true in a system turn that opens its document
    pictured: Tensor | None = None  # [B, T], true where a token is part of a picture

    @property
    def positions(self) -> Tensor:
        return self.before[:, :-1]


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


class Bank(NamedTuple):
    """How one block, or one step, meets the sinks and slots."""

    query_rotation: Rotation
    key_rotation: Rotation  # turns the key that each token pushes out of the window to its place in the bank
    followers: Tensor  # [B, C, LOOK_AHEAD] where that token and the next are, among the ring's and then the block's
    leaves: Tensor  # [B, C] false where no key is pushed out
    visible: Tensor  # block: [B, C, <= S + C], which candidates each query may rank; step: a bias [B, 1, 1, <= S]


class Block(NamedTuple):
    """How up to BLOCK tokens meet the window, which is a ring: position p is kept in place p % W."""

    window_bias: Tensor  # [B, C, ring places in use + C]
    ring_sources: Tensor  # [B, <= W] what each place holds afterwards, indexed as `Bank.followers`
    ring_filled: Tensor | None  # as that; None if the host knows that every place is
    bank: Bank | None  # None while nothing can have left the window


class Step(NamedTuple):
    """How one token a row meets the cache, which it updates in place."""

    window_bias: Tensor  # [B, 1, 1, ring places in use]
    rows: Tensor  # [B, 1, 1]; with the next two, the index of the token's place in the ring
    heads: Tensor  # [key/value heads, 1]
    place: Tensor  # [B, 1, 1]
    bank: Bank | None


class Layout(NamedTuple):
    window: int
    mask: Tensor | None
    starts: Tensor | None
    rotation: Rotation
    base_priority: Tensor  # [B, 1, T], of a token with no lifetime
    fade_in: Tensor | None  # [B, T, 1] the share of the document that is beyond the window
    faded_out: bool  # whether the host knows that share to be 0 throughout, and no gradient is wanted
    in_place: bool  # one token a row and no gradient: states are overwritten
    blocks: list[Block]
    step: Step | None
    stateless: bool = False  # the tokens attend to each other alone, with no cache and no memory


def as_bias(visible: Tensor, dtype: torch.dtype) -> Tensor:
    # Finite, so that a query with nothing to see gives no NaN.
    return visible.to(dtype).sub_(1).mul_(torch.finfo(dtype).max / 2)


def plan_layout(rotary: NornRotary, tokens: Tokens, dtype: torch.dtype, step: bool) -> Layout:
    config, positions = rotary.config, tokens.positions
    rank = positions * POSITION_RANGE
    if tokens.pictured is not None:  # the scorers were not fitted on pictures
        rank = rank + tokens.pictured.to(rank) * (PICTURE_TURNOVERS * config.num_slots * POSITION_RANGE)
    if tokens.system is not None:
        rank = rank.masked_fill(tokens.system & (positions < config.num_sinks + config.num_slots // 2), PINNED)
    inside = tokens.longest is not None and tokens.longest + positions.shape[1] <= config.sliding_window
    fade_in = None
    if config.memory_fade_in:
        fade_in = share_beyond_window(positions[..., None], config.sliding_window).to(dtype)
    bank_size = config.largest_bank
    blocks = [] if step or not config.sliding_window else range(0, positions.shape[1], BLOCK)
    return Layout(
        window=config.sliding_window,
        mask=tokens.mask,
        starts=tokens.starts,
        rotation=rotary(positions, dtype),
        base_priority=(rank.masked_fill(positions < config.num_sinks, SINK) + positions)[:, None],
        fade_in=fade_in,
        faded_out=config.memory_fade_in and inside and not torch.is_grad_enabled(),
        in_place=step,
        blocks=[_plan_block(rotary, tokens, first, bank_size, dtype) for first in blocks],
        step=_plan_step(rotary, tokens, bank_size, dtype) if step and config.sliding_window else None,
    )


def stateless_layout(rotary: NornRotary, positions: Tensor, dtype: torch.dtype) -> Layout:
    rotation = rotary(positions, dtype)
    return Layout(positions.shape[1], None, None, rotation, positions[:, None], None, False, False, [], None, True)


def share_beyond_window(positions: Tensor, window: int) -> Tensor:
    """Of the document up to and including each position."""
    return (1 - window / (positions + 1)).clamp(min=0)


def bank_positions(positions: Tensor, span: int) -> Tensor:
    """The bank has its own positions, which keep the tokens' order and never pass `span`."""
    exact = int(span * EXACT_SHARE)
    beyond, room = (positions - exact).clamp(min=0), span - exact
    return positions - beyond + beyond * room // (beyond + room).clamp(min=1)


def _bank_rotations(rotary: NornRotary, positions: Tensor, dtype: torch.dtype) -> tuple[Rotation, Rotation]:
    window = rotary.config.sliding_window
    leaving = (positions - window).clamp(min=0)
    compressed = bank_positions(leaving, rotary.config.slot_span)
    return rotary(compressed + window, dtype), rotary(compressed - leaving, dtype, scaled=False)


def _look_ahead(window: int, device: torch.device) -> Tensor:
    return torch.arange(LOOK_AHEAD, device=device).clamp(max=window - 1)


def _plan_step(rotary: NornRotary, tokens: Tokens, bank_size: int, dtype: torch.dtype) -> Step:
    window, positions = rotary.config.sliding_window, tokens.positions
    held = window + bank_size if tokens.longest is None else min(window + bank_size, tokens.longest + 1)
    # The window fills first, then the bank from its front.
    bias = as_bias(torch.arange(held, device=positions.device) <= positions[..., None, None], dtype)
    place, bank = positions % window, None
    if held > window:
        leaves = positions >= window if tokens.mask is None else (positions >= window) & tokens.mask
        followers = (positions[..., None] + _look_ahead(window, positions.device)) % window
        bank = Bank(*_bank_rotations(rotary, positions, dtype), followers, leaves, bias[..., window:])
    rows, heads = (torch.arange(n, device=place.device) for n in (len(place), rotary.config.num_key_value_heads))
    return Step(bias[..., :window], rows[:, None, None], heads[:, None], place[..., None], bank)


def _plan_block(rotary: NornRotary, tokens: Tokens, first: int, bank_size: int, dtype: torch.dtype) -> Block:
    window, block = rotary.config.sliding_window, slice(first, first + BLOCK)
    positions = tokens.positions[:, block]
    size = positions.shape[1]
    real = torch.ones_like(positions, dtype=torch.bool) if tokens.mask is None else tokens.mask[:, block]
    documents = torch.zeros_like(positions) if tokens.starts is None else tokens.starts[:, block].cumsum(1)
    length_before, length_after = positions[:, :1], positions[:, -1:] + real[:, -1:]
    longest = None if tokens.longest is None else tokens.longest + first
    in_use = window if longest is None else min(window, longest)
    places = torch.arange(window if longest is None else min(window, longest + size), device=positions.device)

    def ring_positions(length: Tensor) -> Tensor:  # negative where a place is empty
        return length - 1 - (length - 1 - places) % window

    real_so_far = real.cumsum(1)
    real_tokens = (~real).byte().argsort(dim=1, stable=True)

    def find(position: Tensor, nth_real: Tensor) -> Tensor:  # a negative `nth_real` is from before this block
        index = torch.where(nth_real < 0, position % window, in_use + real_tokens.gather(1, nth_real.clamp(min=0)))
        return index * (position >= 0)

    def with_cached(count: int) -> Tensor:  # [B, C, count + C] whether a key is of the query's document
        return documents[..., None] == nn.functional.pad(documents, (count, 0))[:, None]

    cached = ring_positions(length_before)[:, :in_use]
    distances = positions[..., None] - torch.cat([cached, positions], 1)[:, None]
    near = (distances >= 0) & (distances < window) & torch.cat([cached >= 0, real], 1)[:, None] & with_cached(in_use)

    bank = None
    if bank_size and (longest is None or longest + size > window):
        leaves = real & (positions >= window)
        held = bank_size if longest is None else min(bank_size, max(longest - window, 0))
        order = torch.arange(-held, size, device=positions.device)  # the bank's tokens arrived before any query
        present = torch.cat([order[:held] + held < length_before - window, leaves], 1)
        visible = (order <= order[held:, None]) & present[:, None] & with_cached(held)
        ahead = _look_ahead(window, positions.device) - window
        followers = find(*((count[..., None] + ahead).flatten(1) for count in (positions, real_so_far - 1)))
        bank = Bank(*_bank_rotations(rotary, positions, dtype), followers.view(-1, size, LOOK_AHEAD), leaves, visible)

    kept = ring_positions(length_after)
    filled = None if host_can_read(kept) and (kept >= 0).all() else kept >= 0
    return Block(as_bias(near, dtype), find(kept, real_so_far[:, -1:] - (length_after - kept)), filled, bank)
