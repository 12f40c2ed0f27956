"""What each token of a call may attend to. It follows from positions alone, so it is planned once for like layers.

Shapes: B rows, T tokens of a call, C tokens of a block, W window, S sinks plus slots.
"""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor, nn

from .kernels_norn import runs_triton
from .positions_norn import NornRotary, Rotation, Tokens, bank_positions, host_can_read, share_beyond_window
from .slots_norn import LOOK_AHEAD, base_priority

# Queries that attend together. Each also pays for its block's other keys, but a GPU pays more for the launches.
CPU_BLOCK, GPU_BLOCK, FUSED_BLOCK = 128, 512, 1024
STEPS_AHEAD = 16  # each attends to as many places as the last, so more would not pay

Attend = Callable[[Tensor, Tensor, Tensor], Tensor]  # from rotated queries and keys, and values, [B, heads, T, D]


class Bank(NamedTuple):
    """How one block, or one step, meets the sinks and slots."""

    query_rotation: Rotation
    key_rotation: Rotation  # turns the key that each token pushes out of the window to its place in the bank
    followers: Tensor  # [B, C, LOOK_AHEAD] where that token and the next are, among the ring's and then the block's
    leaves: Tensor  # [B, C] false where no key is pushed out
    visible: Tensor  # block: [B, C, <= S + C], which candidates each query may rank; step: a bias [B, 1, T, <= S]
    spans: Tensor | None = None  # `visible`, as the Triton kernels take it


class Block(NamedTuple):
    """How a block's tokens meet the window, which is a ring: position p is kept in place p % W."""

    window_bias: Tensor  # [B, C, ring places in use + C]
    ring_sources: Tensor  # [B, <= W] what each place holds afterwards, indexed as `Bank.followers`
    ring_filled: Tensor | None  # as that; None if the host knows that every place is
    bank: Bank | None  # None while nothing can have left the window
    spans: Tensor | None  # `window_bias`, as the Triton kernels take it; None where they do not run


class Step(NamedTuple):
    """How tokens meet the cache one at a time, which they update in place."""

    window_bias: Tensor  # [B, 1, T, ring places in use]
    rows: Tensor  # [B, 1, 1]; with the next two, the index of a token's place in the ring
    heads: Tensor  # [key/value heads, 1]
    place: Tensor  # [B, T, 1]
    bank: Bank | None


class Layout(NamedTuple):
    window: int
    mask: Tensor | None
    starts: Tensor | None
    rotation: Rotation
    base_priority: Tensor  # [B, 1, T], of a token with no lifetime
    fade_in: Tensor | None  # [B, T, 1] the share of the document that is beyond the window
    faded_out: bool  # whether the host knows that share to be 0 throughout, and no gradient is wanted
    in_place: bool  # a token at a time and no gradient: states are overwritten
    blocks: list[Block]
    step: Step | None
    attend: Attend | None = None  # takes the place of the window and the bank, which are then not kept
    undoable: bool = False  # each layer returns what each token overwrote

    def of_token(self, index: int) -> "Layout":
        """One of several steps."""
        t, step = slice(index, index + 1), self.step
        if step is not None:
            if (bank := step.bank) is not None:
                rotations = bank.query_rotation.of_tokens(t), bank.key_rotation.of_tokens(t)
                bank = Bank(*rotations, bank.followers[:, t], bank.leaves[:, t], bank.visible[:, :, t])
            step = step._replace(window_bias=step.window_bias[:, :, t], place=step.place[:, t], bank=bank)
        mask, fade_in = (None if each is None else each[:, t] for each in (self.mask, self.fade_in))
        rotation, priority = self.rotation.of_tokens(t), self.base_priority[:, :, t]
        return self._replace(mask=mask, rotation=rotation, base_priority=priority, fade_in=fade_in, step=step)


def as_bias(visible: Tensor, dtype: torch.dtype) -> Tensor:
    # Finite, so that a query with nothing to see gives no NaN.
    return visible.to(dtype).sub_(1).mul_(torch.finfo(dtype).max / 2)


def plan_layout(rotary: NornRotary, tokens: Tokens, dtype: torch.dtype, step: bool, undoable: bool = False) -> Layout:
    config, positions = rotary.config, tokens.positions
    inside = tokens.longest is not None and tokens.longest + positions.shape[1] <= config.sliding_window
    fade_in = None
    if config.memory_fade_in:
        fade_in = share_beyond_window(positions[..., None], config.sliding_window).to(dtype)
    bank_size, learns = rotary.bank_size, torch.is_grad_enabled()
    fused = config.use_kernels and runs_triton(positions) and not (learns or torch.compiler.is_compiling())
    size = FUSED_BLOCK if fused else CPU_BLOCK if positions.is_cpu else GPU_BLOCK
    rotation = rotary(positions, dtype)
    blocks = [] if step or not config.sliding_window else range(0, positions.shape[1], size)
    return Layout(
        window=rotary.window,
        mask=tokens.mask,
        starts=tokens.starts,
        rotation=rotation,
        base_priority=base_priority(config, tokens),
        fade_in=fade_in,
        faded_out=config.memory_fade_in and inside and not (learns or tokens.uniform),
        in_place=step,
        blocks=[_plan_block(rotary, tokens, slice(first, first + size), bank_size, dtype, fused) for first in blocks],
        step=_plan_step(rotary, tokens, bank_size, rotation) if step and config.sliding_window else None,
        undoable=undoable,
    )


class StepsAhead:
    """`plan_layout` for decoding. Many steps take hardly longer to plan than one, so it plans the next ones too."""

    def __init__(self) -> None:
        self._planned: dict[NornRotary, dict[tuple, Layout]] = {}  # by the dtype and each row's position

    def __call__(self, rotary: NornRotary, tokens: Tokens, dtype: torch.dtype, step: bool, undoable: bool) -> Layout:
        is_plain = tokens.is_step and not undoable and tokens.system is None and tokens.pictured is None
        if not (is_plain and host_can_read(tokens.before) and tokens.mask is not None and tokens.mask.all()):
            return plan_layout(rotary, tokens, dtype, step, undoable)
        positions = [before for before, _ in tokens.before.tolist()]
        if (key := (dtype, *positions)) not in (planned := self._planned.get(rotary, {})):
            before = tokens.positions + torch.arange(STEPS_AHEAD + 1, device=tokens.before.device)
            ahead = tokens._replace(before=before, mask=tokens.mask.repeat(1, STEPS_AHEAD))
            layout = plan_layout(rotary, ahead, dtype, step)
            planned = {(dtype, *(each + t for each in positions)): layout.of_token(t) for t in range(STEPS_AHEAD)}
            self._planned[rotary] = planned
        return planned[key]


def attend_causally(q: Tensor, k: Tensor, v: Tensor, window: int | None = None) -> Tensor:
    near = None if window is None else q.new_ones(q.shape[2], q.shape[2], dtype=torch.bool).tril().triu(1 - window)
    return nn.functional.scaled_dot_product_attention(q, k, v, near, is_causal=near is None, enable_gqa=True)


def uncached_layout(rotary: NornRotary, positions: Tensor, dtype: torch.dtype, attend: Attend | None = None) -> Layout:
    """For a pass that keeps nothing: by default the donor's own, in which a token sees all that its layer can."""
    attend = attend or partial(attend_causally, window=rotary.window if rotary.attending.is_local else None)
    return Layout(0, None, None, rotary(positions, dtype), positions[:, None], None, False, False, [], None, attend)


def _bank_rotations(rotary: NornRotary, positions: Tensor, dtype: torch.dtype) -> tuple[Rotation, Rotation]:
    window = rotary.window
    leaving = (positions - window).clamp(min=0)
    compressed = bank_positions(leaving, rotary.config.slot_span)
    return rotary(compressed + window, dtype), rotary(compressed - leaving, dtype, scaled=False)


def _look_ahead(window: int, device: torch.device) -> Tensor:
    return torch.arange(LOOK_AHEAD, device=device).clamp(max=window - 1)


def _plan_step(rotary: NornRotary, tokens: Tokens, bank_size: int, rotation: Rotation) -> Step:
    window, positions, dtype = rotary.window, tokens.positions, rotation.cos.dtype
    held = (
        window + bank_size if tokens.longest is None else min(window + bank_size, tokens.longest + positions.shape[1])
    )
    # The window fills first, then the bank from its front.

    def filled(start: int, stop: int) -> Tensor:
        return as_bias(torch.arange(start, stop, device=positions.device) <= positions[:, None, :, None], dtype)

    place, bank = positions % window, None
    if held > window or (tokens.uniform and bank_size):
        leaves = positions >= window if tokens.mask is None else (positions >= window) & tokens.mask
        followers = (positions[..., None] + _look_ahead(window, positions.device)) % window
        # While no token has left the window, any rotation will do for the empty bank.
        rotations = _bank_rotations(rotary, positions, dtype) if held > window else (rotation, rotation)
        bank = Bank(*rotations, followers, leaves, filled(window, max(held, window + 1)))
    rows, heads = (torch.arange(n, device=place.device) for n in (len(place), rotary.config.num_key_value_heads))
    return Step(filled(0, min(held, window)), rows[:, None, None], heads[:, None], place[..., None], bank)


def _plan_block(
    rotary: NornRotary, tokens: Tokens, block: slice, bank_size: int, dtype: torch.dtype, fused: bool
) -> Block:
    """Plans a block of tokens, whose keys are laid after those of the ring's places in use.

    It answers three questions by index into that row of keys. Which may each query see (`window_bias`)? Which key does
    each token push out of the window, towards the bank (`followers`)? Which does each place of the ring hold
    afterwards (`ring_sources`)? A skipped token has no position of its own, so tokens are found by counting real ones,
    and a new document may start anywhere in the block.
    """
    window, positions = rotary.window, tokens.positions[:, block]
    size = positions.shape[1]
    real = torch.ones_like(positions, dtype=torch.bool) if tokens.mask is None else tokens.mask[:, block]
    documents = torch.zeros_like(positions) if tokens.starts is None else tokens.starts[:, block].cumsum(1)
    length_before, length_after = positions[:, :1], positions[:, -1:] + real[:, -1:]
    longest = None if tokens.longest is None else tokens.longest + block.start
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
        rotations, spans = _bank_rotations(rotary, positions, dtype), _spans(visible) if fused else None
        bank = Bank(*rotations, followers.view(-1, size, LOOK_AHEAD), leaves, visible, spans)

    kept = ring_positions(length_after)
    filled = None if host_can_read(kept) and (kept >= 0).all() else kept >= 0
    sources = find(kept, real_so_far[:, -1:] - (length_after - kept))
    return Block(as_bias(near, dtype), sources, filled, bank, _spans(near) if fused else None)


def _spans(visible: Tensor) -> Tensor:
    """[B, 2, N] the first query that sees each key and the one after the last, from [B, C, N]. They are one run."""
    since = visible.byte().argmax(1)
    return torch.stack([since, since + visible.sum(1)], 1).int()
