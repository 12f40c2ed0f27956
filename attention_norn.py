"""Window, sinks and slots in one softmax.

Sinks and slots share one bank: a sink is a token whose priority nothing can beat.
Shapes as in layout_norn.py, with H key/value heads that each serve G query heads.
"""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from .configuration_norn import NornConfig
from .kernels_norn import Part, attend, linear
from .layout_norn import BLOCK, Bank, Layout, Step, as_bias, attend_causally
from .positions_norn import host_can_read
from .slots_norn import EMPTY, POSITION_RANGE, SlotScorer


class Entries(NamedTuple):
    """Tokens as attention keeps them. A layer's state is W + S of them: the ring, then the bank."""

    keys: Tensor  # [B, H, N, D], rotated
    values: Tensor
    priority: Tensor  # [B, H, N]

    def span(self, start: int, stop: int | None = None) -> "Entries":
        return Entries(*(tensor[:, :, start:stop] for tensor in self))

    def join(self, *others: "Entries") -> "Entries":
        return Entries(*(torch.cat(parts, 2) for parts in zip(self, *others, strict=True)))

    def take(self, index: Tensor) -> "Entries":
        """`index` is [B, H or 1, M]."""
        rows, heads, count = self.priority.shape
        # Copying whole vectors by a flat index is several times faster on a CPU than `gather`.
        index = index + torch.arange(0, rows * heads * count, count, device=index.device).view(rows, heads, 1)
        flat = index.flatten()
        return Entries(*(tensor.flatten(0, 2).index_select(0, flat).unflatten(0, index.shape) for tensor in self))

    def where(self, keep: Tensor, other: "Entries | None" = None) -> "Entries":
        """These entries where `keep` [B, H or 1, N] is true, else `other`'s or empty ones."""
        keys, values, priority = other or (0, 0, EMPTY)
        wide = keep[..., None]
        return Entries(
            self.keys.where(wide, keys), self.values.where(wide, values), self.priority.where(keep, priority)
        )

    def blank(self, count: int) -> "Entries":
        """Empty entries of this kind, which take no memory until they are copied."""
        shape = (*self.keys.shape[:2], count, self.keys.shape[-1])
        zeros = self.keys.new_zeros(()).expand(shape)
        return Entries(zeros, zeros, self.priority.new_full((), EMPTY).expand(shape[:3]))


class NornRMSNorm(nn.Module):
    def __init__(self, size: int, eps: float) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.ones(size))
        self.eps = eps

    def forward(self, x: Tensor) -> Tensor:
        return self.weight * F.rms_norm(x, x.shape[-1:], eps=self.eps)


class NornAttention(nn.Module):
    def __init__(self, config: NornConfig, index: int) -> None:
        super().__init__()
        self.config = config
        slots = config.layer_slots[index]
        self.bank_size = config.num_sinks + slots
        self.head_dim, self.dropout = config.head_dim, config.attention_dropout
        query_size, key_size = config.num_attention_heads * self.head_dim, config.num_key_value_heads * self.head_dim
        self.q_proj = nn.Linear(config.hidden_size, query_size, bias=config.attention_bias)
        self.k_proj = nn.Linear(config.hidden_size, key_size, bias=config.attention_bias)
        self.v_proj = nn.Linear(config.hidden_size, key_size, bias=config.attention_bias)
        self.o_proj = nn.Linear(query_size, config.hidden_size, bias=config.attention_output_bias)
        self.q_norm = NornRMSNorm(self.head_dim, config.rms_norm_eps) if config.qk_norm else None
        self.k_norm = NornRMSNorm(self.head_dim, config.rms_norm_eps) if config.qk_norm else None
        self.scorer = SlotScorer(config, slots) if slots else None

    def forward(
        self, x: Tensor, layout: Layout, state: Entries | None, remarks: Tensor | None
    ) -> tuple[Tensor, Entries | None, Tensor | None]:
        """`remarks` [B, W] are the remark scores of the tokens in the ring. Returns the output and both anew."""
        q, k, v = self.project(x)
        if layout.attend is not None:
            return self.output(layout.attend(layout.rotation(q), layout.rotation(k), v)), None, None
        priority, new_remarks = self._score(x, layout, heads=k.shape[1])
        new = Entries(layout.rotation(k), v, priority)
        attends_to_all = self.config.full_prefill and state is None
        if state is None or remarks is None:
            state, remarks = new.blank(layout.window + self.bank_size), new_remarks.new_zeros(len(x), layout.window)
            if layout.step is not None:
                state = Entries(*(tensor.contiguous() for tensor in state))
        elif state.keys.dtype != v.dtype:
            state = Entries(state.keys.to(v.dtype), state.values.to(v.dtype), state.priority)
        if layout.step is None:
            out, state, remarks = self._read_blocks(q, new, new_remarks, layout, state, remarks)
        else:
            out = self._read_step(q, new, new_remarks, layout, layout.step, state, remarks)
        if attends_to_all:
            out = self.attend_to_all(layout.rotation(q), new.keys, v, layout)
        return self.output(out), state, remarks

    def output(self, heads: Tensor) -> Tensor:
        return linear(self.o_proj, heads.transpose(1, 2).flatten(2))

    def project(self, x: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Unrotated queries, keys and values, [B, heads, T, D]."""
        shape = (*x.shape[:2], -1, self.head_dim)
        q, k, v = (
            linear(self.q_proj, x).view(shape),
            linear(self.k_proj, x).view(shape),
            linear(self.v_proj, x).view(shape),
        )
        if self.q_norm is not None and self.k_norm is not None:
            q, k = self.q_norm(q).to(v.dtype), self.k_norm(k).to(v.dtype)
        return q.transpose(1, 2), k.transpose(1, 2), v.transpose(1, 2)

    @staticmethod
    def attend_to_all(q: Tensor, k: Tensor, v: Tensor, layout: Layout) -> Tensor:
        """The donor's attention, on rotated queries and keys."""
        if layout.mask is None and layout.starts is None:
            return attend_causally(q, k, v)
        visible = q.new_ones(1, q.shape[2], q.shape[2], dtype=torch.bool).tril()
        if layout.mask is not None:
            visible = visible & layout.mask[:, None]
        if layout.starts is not None:
            documents = layout.starts.cumsum(1)
            visible = visible & (documents[..., None] == documents[:, None])
        return F.scaled_dot_product_attention(q, k, v, as_bias(visible[:, None], q.dtype), enable_gqa=True)

    def _score(self, x: Tensor, layout: Layout, heads: int) -> tuple[Tensor, Tensor]:
        if self.scorer is None:
            return layout.base_priority.expand(-1, heads, -1), x.new_zeros(x.shape[:2], dtype=torch.float32)
        lifetime, remarks = self.scorer(x)
        return layout.base_priority.add(lifetime, alpha=POSITION_RANGE), remarks

    def _for_bank(self, leavers: Entries, remarks: Tensor, bank: Bank) -> Entries:
        """Tokens that leave the window, with the rotation and the final priority that they have in the bank."""
        priority = leavers.priority
        if self.scorer is not None and self.scorer.remark is not None:
            priority = priority.add(self.scorer.remark(remarks, bank.followers), alpha=POSITION_RANGE)
        return Entries(bank.key_rotation(leavers.keys), leavers.values, priority)

    def _read_blocks(
        self, q: Tensor, new: Entries, new_remarks: Tensor, layout: Layout, state: Entries, remarks: Tensor
    ) -> tuple[Tensor, Entries, Tensor]:
        ring, bank, outs = state.span(0, layout.window), state.span(layout.window), []
        pieces = [new_remarks.split(BLOCK, 1), *(tensor.split(BLOCK, 2) for tensor in (q, layout.rotation(q), *new))]
        for block, block_remarks, block_q, rotated_q, *block_new in zip(layout.blocks, *pieces, strict=True):
            in_use = block.window_bias.shape[2] - block_q.shape[2]
            recent = ring.span(0, in_use).join(Entries(*block_new))
            remarks = torch.cat([remarks[:, :in_use], block_remarks], 1)
            far = None
            if block.bank is not None:
                leavers = self._for_bank(recent.take(block.bank.followers[:, None, :, 0]), remarks, block.bank)
                far, bank = _admit(block_q, leavers, bank, block.bank, self.bank_size)
            outs.append(
                attend(
                    Part(rotated_q, recent.keys, recent.values, block.window_bias[:, None]),
                    far,
                    self.dropout * self.training,
                )
            )
            ring = recent.take(block.ring_sources[:, None])
            remarks = remarks.gather(1, block.ring_sources)
            if block.ring_filled is not None:
                ring, remarks = ring.where(block.ring_filled[:, None]), remarks * block.ring_filled
        # Early in a document, only the places in use were carried from block to block.
        unused_ring, unused_bank = layout.window - ring.keys.shape[2], self.bank_size - bank.keys.shape[2]
        state = ring.join(ring.blank(unused_ring), bank, bank.blank(unused_bank))
        return outs[0] if len(outs) == 1 else torch.cat(outs, 2), state, F.pad(remarks, (0, unused_ring))

    def _read_step(
        self, q: Tensor, new: Entries, new_remarks: Tensor, layout: Layout, step: Step, state: Entries, remarks: Tensor
    ) -> Tensor:
        """Updates `state` and `remarks` in place."""
        window, places = layout.window, step.place
        if step.bank is not None or layout.mask is not None:
            leaver = Entries(*(tensor[step.rows, step.heads, places] for tensor in state))
        if layout.mask is not None:
            new = new.where(layout.mask[:, None], leaver)
            new_remarks = new_remarks.where(layout.mask, remarks.gather(1, places.squeeze(1)))
        if step.bank is not None:
            candidate = self._for_bank(leaver, remarks, step.bank)
            weakest, spot = state.priority[:, :, window:].min(2, keepdim=True)
            admitted = (candidate.priority > weakest) & step.bank.leaves[:, None]
            # If the candidate is turned away, the new token is written twice.
            places = torch.cat([places.expand_as(spot), torch.where(admitted, spot + window, places)], 2)
            new = new.join(candidate.where(admitted, new))
        # One index_put_ a tensor is what torch.compile keeps in place; it would copy the cache for a scatter.
        for tensor, values in zip(state, new, strict=True):
            tensor.index_put_((step.rows, step.heads, places), values)
        remarks.index_put_((step.rows, step.place), new_remarks.unsqueeze(2))
        far = None if step.bank is None else _part(step.bank.query_rotation(q), state, window, step.bank.visible)
        return attend(_part(layout.rotation(q), state, 0, step.window_bias), far)


def _part(q: Tensor, state: Entries, start: int, bias: Tensor) -> Part:
    count = bias.shape[3]
    if count > (room := state.keys.shape[2] - start):  # the bias is for the layer with the most slots
        count, bias = room, bias[..., :room]
    return Part(q, state.keys.narrow(2, start, count), state.values.narrow(2, start, count), bias)


def _admit(q: Tensor, leavers: Entries, held: Entries, bank: Bank, size: int) -> tuple[Part, Entries]:
    """What each query of a block sees beyond its window, and what the bank of `size` holds after the block."""
    _, heads, arrivals = leavers.priority.shape
    in_use = min(size, bank.visible.shape[2] - arrivals)
    candidates = held.span(0, in_use).join(leavers)
    present = torch.cat([bank.visible[..., :in_use], bank.visible[..., -arrivals:]], 2)[:, None]  # [B, 1, C, S + C]
    bias = as_bias(present, q.dtype).expand(-1, heads, -1, -1)
    if (excess := in_use + arrivals - size) > 0:
        # The best `size` candidates are seen whenever they are present, so only the others need ranking.
        weakest = candidates.priority.topk(excess, largest=False).indices[:, :, None].expand(-1, -1, arrivals, -1)
        contested = present.expand_as(bias).gather(3, weakest)
        survives = contested.cumsum(3) > present.sum(3, keepdim=True) - size
        bias = bias.scatter(3, weakest, as_bias(contested & survives, q.dtype))
    kept, places = (bias[:, :, -1] == 0).sort(dim=2, descending=True, stable=True)
    kept, held = kept[..., :size], candidates.take(places[..., :size])
    far = Part(bank.query_rotation(q), candidates.keys, candidates.values, bias)
    return far, held if host_can_read(kept) and kept.all() else held.where(kept)
