"""Window, sinks and slots in one softmax.

Sinks and slots share one bank: a sink is a token whose priority nothing can beat.
Shapes as in layout_norn.py, with H key/value heads that each serve G query heads.
"""

from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers import initialization as init

from .configuration_norn import NornConfig
from .kernels_norn import Part, attend, with_fallback
from .layout_norn import Bank, Block, Layout, as_bias, attend_causally
from .linear_norn import linear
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

    def padding(self, count: int) -> list["Entries"]:
        return [self.blank(count)] if count else []


class Overwritten(NamedTuple):
    """What one step may replace in a layer's state: a place of the ring, and each head's weakest slot."""

    places: Tensor  # [B, H, 1 or 2]
    entries: Entries
    remark: Tensor  # [B, 1]

    def restore(self, state: Entries, remarks: Tensor) -> None:
        for tensor, old in zip(state, self.entries, strict=True):
            tensor.scatter_(2, self.places if old.ndim == 3 else self.places[..., None].expand_as(old), old)
        remarks.scatter_(1, self.places[:, 0, :1], self.remark)


class NornRMSNorm(nn.Module):
    def __init__(self, size: int, eps: float) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.ones(size))
        self.eps = eps

    def forward(self, x: Tensor) -> Tensor:
        return self.weight * F.rms_norm(x, x.shape[-1:], eps=self.eps)


class ZeroCenteredNorm(NornRMSNorm):
    """Its weight is the gain less 1. The sum is taken in fp32, where it is exact."""

    def reset_parameters(self) -> None:
        init.zeros_(self.weight)

    def forward(self, x: Tensor) -> Tensor:
        return (F.rms_norm(x.float(), x.shape[-1:], eps=self.eps) * (1 + self.weight.float())).to(x.dtype)


def make_norm(config: NornConfig, size: int | None = None) -> NornRMSNorm:
    kind = ZeroCenteredNorm if config.zero_centered_norms else NornRMSNorm
    return kind(size or config.hidden_size, config.rms_norm_eps)


class NornAttention(nn.Module):
    def __init__(self, config: NornConfig, index: int) -> None:
        super().__init__()
        self.config = config
        slots = config.layer_slots[index]
        self.is_local = config.attending(index).is_local
        self.bank_size = 0 if self.is_local else config.num_sinks + slots
        self.head_dim, self.dropout = config.head_dim, config.attention_dropout
        query_size, key_size = config.num_attention_heads * self.head_dim, config.num_key_value_heads * self.head_dim
        self.is_fused, self.is_gated = config.fused_projections, config.attention_gate
        self.sizes = query_size * (1 + self.is_gated), key_size, key_size
        # Every kernel scales by the head's width, so any other scale goes into the queries.
        self.query_gain = (config.attention_scale or self.head_dim**-0.5) / self.head_dim**-0.5
        if self.is_fused:
            self.qkv_proj = nn.Linear(config.hidden_size, sum(self.sizes), bias=config.attention_bias)
        else:
            self.q_proj, self.k_proj, self.v_proj = (
                nn.Linear(config.hidden_size, size, bias=config.attention_bias) for size in self.sizes
            )
        self.o_proj = nn.Linear(query_size, config.hidden_size, bias=config.attention_output_bias)
        self.q_norm = make_norm(config, self.head_dim) if config.qk_norm else None
        self.k_norm = make_norm(config, self.head_dim) if config.qk_norm else None
        self.scorer = SlotScorer(config) if slots else None

    def forward(
        self, x: Tensor, layout: Layout, state: Entries | None, remarks: Tensor | None
    ) -> tuple[Tensor, Entries | None, Tensor | None, list[Overwritten]]:
        """`remarks` [B, W] are the remark scores of the tokens in the ring.

        Returns the output, the state and the remarks anew, and what each token overwrote if the layout is undoable.
        """
        q, k, v, gate = self.project(x)
        if layout.attend is not None:
            return self.output(layout.attend(layout.rotation(q), layout.rotation(k), v), gate), None, None, []
        # Read from the state, since one compiled block serves layers with different shares of the slots.
        bank_size = self.bank_size if state is None else state.keys.shape[2] - layout.window
        priority, new_remarks = self._score(x, layout, k.shape[1], bank_size - self.config.num_sinks)
        new = Entries(layout.rotation(k), v, priority)
        overwritten: list[Overwritten] = []
        attends_to_all = self.config.full_prefill and state is None and not self.is_local
        if state is None or remarks is None:
            state, remarks = new.blank(layout.window + bank_size), new_remarks.new_zeros(len(x), layout.window)
            if layout.step is not None:
                state = Entries(*(tensor.contiguous() for tensor in state))
        elif state.keys.dtype != v.dtype:
            state = Entries(state.keys.to(v.dtype), state.values.to(v.dtype), state.priority)
        if layout.step is None:
            out, state, remarks = self._read_blocks(q, new, new_remarks, layout, state, remarks)
        elif layout.undoable:
            outs = []
            for t in range(x.shape[1]):
                overwritten.append(_about_to_be_overwritten(one := layout.of_token(t), state, remarks))
                token = q[:, :, t : t + 1], new.span(t, t + 1), new_remarks[:, t : t + 1]
                outs.append(self._read_step(*token, one, state, remarks))
            out = torch.cat(outs, 2)
        else:
            out = self._read_step(q, new, new_remarks, layout, state, remarks)
        if attends_to_all:
            out = self.attend_to_all(layout.rotation(q), new.keys, v, layout)
        return self.output(out, gate), state, remarks, overwritten

    def output(self, heads: Tensor, gate: Tensor | None) -> Tensor:
        heads = heads.transpose(1, 2)
        return linear(self.o_proj, (heads if gate is None else heads * gate.sigmoid()).flatten(2))

    def project(self, x: Tensor) -> tuple[Tensor, Tensor, Tensor, Tensor | None]:
        """Unrotated queries, keys and values, [B, heads, T, D], and any gate on the output, [B, T, heads, D]."""
        if self.is_fused:
            q, k, v = (part.contiguous() for part in linear(self.qkv_proj, x).split(self.sizes, 2))
        else:
            q, k, v = linear(self.q_proj, x), linear(self.k_proj, x), linear(self.v_proj, x)
        shape, gate = (*x.shape[:2], -1, self.head_dim), None
        q, k, v = q.view(shape), k.view(shape), v.view(shape)
        if self.is_gated:
            q, gate = q.unflatten(2, (-1, 2)).unbind(3)
        if self.q_norm is not None and self.k_norm is not None:
            q, k = self.q_norm(q).to(v.dtype), self.k_norm(k).to(v.dtype)
        if self.query_gain != 1:
            q = q * self.query_gain
        return q.transpose(1, 2), k.transpose(1, 2), v.transpose(1, 2), gate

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

    def _score(self, x: Tensor, layout: Layout, heads: int, slots: int) -> tuple[Tensor, Tensor]:
        if self.scorer is None:
            return layout.base_priority.expand(-1, heads, -1), x.new_zeros(x.shape[:2], dtype=torch.float32)
        lifetime, remarks = self.scorer(x, slots)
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
        sizes = [block.window_bias.shape[1] for block in layout.blocks]
        pieces = [new_remarks.split(sizes, 1), *(tensor.split(sizes, 2) for tensor in (q, layout.rotation(q), *new))]
        for block, block_remarks, block_q, rotated_q, *block_new in zip(layout.blocks, *pieces, strict=True):
            in_use = block.window_bias.shape[2] - block_q.shape[2]
            recent = ring.span(0, in_use).join(Entries(*block_new))
            remarks = torch.cat([remarks[:, :in_use], block_remarks], 1)
            far_q = candidates = None
            if block.bank is not None:
                leavers = self._for_bank(recent.take(block.bank.followers[:, None, :, 0]), remarks, block.bank)
                held = min(self.bank_size, block.bank.visible.shape[2] - block_q.shape[2])
                far_q, candidates = block.bank.query_rotation(block_q), bank.span(0, held).join(leavers)
            arguments = rotated_q, recent, far_q, candidates, block
            if block.spans is None or (self.dropout and self.training):
                out, stays = self._attend_in_torch(*arguments)
            else:
                out, stays = with_fallback("Triton", self._attend_in_triton, self._attend_in_torch, *arguments)
            outs.append(out)
            bank = bank if candidates is None else _gather_bank(candidates, stays, self.bank_size)
            ring = recent.take(block.ring_sources[:, None])
            remarks = remarks.gather(1, block.ring_sources)
            if block.ring_filled is not None:
                ring, remarks = ring.where(block.ring_filled[:, None]), remarks * block.ring_filled
        # Early in a document, only the places in use were carried from block to block.
        unused_ring, unused_bank = layout.window - ring.keys.shape[2], self.bank_size - bank.keys.shape[2]
        state = ring.join(*ring.padding(unused_ring), bank, *bank.padding(unused_bank))
        return outs[0] if len(outs) == 1 else torch.cat(outs, 2), state, F.pad(remarks, (0, unused_ring))

    def _attend_in_torch(
        self, q: Tensor, recent: Entries, far_q: Tensor | None, candidates: Entries | None, block: Block
    ) -> tuple[Tensor, Any]:
        """The block's output, and which of the bank's candidates [B, H, N] hold a slot after it."""
        near, dropout = Part(q, recent.keys, recent.values, block.window_bias[:, None]), self.dropout * self.training
        if far_q is None or candidates is None or block.bank is None:
            return attend(near, None, dropout), None
        present = _of_candidates(block.bank.visible, candidates, q.shape[2])[:, None]
        bias = _bank_bias(present, candidates.priority, self.bank_size, q.dtype)
        return attend(near, Part(far_q, candidates.keys, candidates.values, bias), dropout), bias[:, :, -1] == 0

    def _attend_in_triton(
        self, q: Tensor, recent: Entries, far_q: Tensor | None, candidates: Entries | None, block: Any
    ) -> tuple[Tensor, Any]:
        from .fused_attention import attend_in_spans, evict

        near, length = Part(q, recent.keys, recent.values, block.spans), q.shape[2]
        if far_q is None or candidates is None:
            return attend_in_spans(near, None), None
        spans = evict(candidates.priority, _of_candidates(block.bank.spans, candidates, length), self.bank_size)
        return attend_in_spans(near, Part(far_q, candidates.keys, candidates.values, spans)), spans[:, :, 1] == length

    def _read_step(
        self, q: Tensor, new: Entries, new_remarks: Tensor, layout: Layout, state: Entries, remarks: Tensor
    ) -> Tensor:
        """Updates `state` and `remarks` in place."""
        step: Any = layout.step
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


def _about_to_be_overwritten(layout: Layout, state: Entries, remarks: Tensor) -> Overwritten:
    step: Any = layout.step
    places = step.place.expand(-1, state.keys.shape[1], -1).contiguous()
    if step.bank is not None:
        spot = state.priority[:, :, layout.window :].min(2, keepdim=True).indices
        places = torch.cat([places, spot + layout.window], 2)
    entries = Entries(*(tensor[step.rows, step.heads, places] for tensor in state))
    return Overwritten(places, entries, remarks.gather(1, step.place.squeeze(1)))


def _part(q: Tensor, state: Entries, start: int, bias: Tensor) -> Part:
    count = torch.sym_min(bias.shape[3], state.keys.shape[2] - start)  # the bias is for the layer with the most slots
    return Part(q, state.keys.narrow(2, start, count), state.values.narrow(2, start, count), bias.narrow(3, 0, count))


def _of_candidates(planned: Tensor, candidates: Entries, arrivals: int) -> Tensor:
    """The plan is for the layer with the most slots. These are its columns for one layer's held tokens and arrivals."""
    if (held := candidates.keys.shape[2] - arrivals) + arrivals == planned.shape[2]:
        return planned
    return torch.cat([planned[..., :held], planned[..., -arrivals:]], 2)


def _bank_bias(present: Tensor, priority: Tensor, size: int, dtype: torch.dtype) -> Tensor:
    """[B, H, C, N] which candidates each query sees: the best `size` of those `present` [B, 1, C, N] for it."""
    bias = as_bias(present, dtype).expand(-1, priority.shape[1], -1, -1)
    if (excess := priority.shape[2] - size) <= 0:
        return bias
    # The best `size` candidates are seen whenever they are present, so only the others need ranking.
    weakest = priority.topk(excess, largest=False).indices[:, :, None].expand(-1, -1, present.shape[2], -1)
    contested = present.expand_as(bias).gather(3, weakest)
    survives = contested.cumsum(3) > present.sum(3, keepdim=True) - size
    return bias.scatter(3, weakest, as_bias(contested & survives, dtype))


def _gather_bank(candidates: Entries, stays: Tensor, size: int) -> Entries:
    stays, places = stays.sort(dim=2, descending=True, stable=True)
    stays, held = stays[..., :size], candidates.take(places[..., :size])
    return held if host_can_read(stays) and stays.all() else held.where(stays)
