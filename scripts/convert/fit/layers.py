"""Runs the donor one layer at a time, and fits each layer's added weights on the way.

A first pass fits the slot scorers and the holograms, and measures each layer's need for slots. A second, through the
layers that have a memory, runs Norn beside the donor and fits the memory to the gap between them. Only one layer is
ever on the device, and no gradient passes through the donor.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field

import torch
from torch import Tensor

from ....configuration_norn import FULL, NornConfig
from ....layout_norn import Layout, plan_layout, uncached_layout
from ....modeling_norn import NornBlock
from ....positions_norn import NornRotary, locate_tokens
from .holograms import fit_holograms
from .memory import fit_memory
from .shares import change_without_slots, need_for_slots, shares_for
from .slots import attend_and_tally, fit_scorer, lifetime_shifts

MEMORY_SEQUENCES = 4  # at least; otherwise a third of the calibration

Weights = dict[str, Tensor]


def is_added(name: str) -> bool:
    return any(part in name for part in (".scorer.", "memory.", "holograms.", "spelling."))


@dataclass
class FitState:
    """Everything needed to go on from a step."""

    steps_done: int = 0
    needs: list[float] = field(default_factory=list)
    explained: list[float] = field(default_factory=list)  # the share of the gap that each memory closes
    added: Weights = field(default_factory=dict)  # by their names in the model
    scratch: Weights = field(default_factory=dict)  # the streams [sequences, T, hidden], and samples of scores


@dataclass
class LayerFitter:
    config: NornConfig
    donor_weights: Callable[[str], Weights]  # those under a prefix, without it
    input_ids: Tensor  # [sequences, T]
    divide_slots: bool
    device: torch.device
    dtype: torch.dtype
    seed: int

    @property
    def steps(self) -> int:
        return self.config.num_hidden_layers + max(self.config.memory_layers, default=-1) + 1

    @torch.no_grad()
    def run(self, state: FitState) -> Iterator[FitState]:
        """Updates `state`, and yields it after each layer of each pass. Sets the config's `slot_shares`."""
        layers = self.config.num_hidden_layers
        for step in range(state.steps_done, self.steps):
            torch.manual_seed(self.seed + step)  # so that a resumed run gives the same weights
            if step < layers:
                self._survey(step, state)
            else:
                self._fit_memory(step - layers, state)
            if step == layers - 1:
                self._scale_lifetimes(state)
            state.steps_done = step + 1
            yield state

    def _block(self, index: int, added: Weights) -> NornBlock:
        prefix, block = f"model.layers.{index}.", NornBlock(self.config, index)
        own = {name.removeprefix(prefix): weight for name, weight in added.items() if name.startswith(prefix)}
        block.load_state_dict(self.donor_weights(prefix) | own, strict=False)
        return block.to(self.device, self.dtype).eval()

    def _embed(self, ids: Tensor) -> Tensor:
        embeds = self.donor_weights("model.embed_tokens.")["weight"][ids].to(self.dtype)
        return embeds * torch.tensor(self.config.embedding_scale or 1, dtype=self.dtype)

    def _survey(self, index: int, state: FitState) -> None:
        config, block = self.config, self._block(index, {})
        if index == 0:
            state.scratch["donor"] = self._embed(self.input_ids)
        stream, layout = state.scratch["donor"], uncached_layout(self._rotary(index), self._positions, self.dtype)
        if config.layer_kind(index) == FULL:
            self._survey_attention(index, block, layout, state)
        else:
            stream.copy_(self._each_row(stream, lambda row: block(row, layout)[0]))
        if config.archive_tokens and index + 1 == config.hologram_depth:
            state.added |= fit_holograms(config, stream.flatten(0, 1), self.input_ids.flatten())

    def _survey_attention(self, index: int, block: NornBlock, layout: Layout, state: FitState) -> None:
        config, stream, attention = self.config, state.scratch["donor"], block.self_attn
        assert attention is not None
        inputs, worth = self._each_row(stream, block.input_layernorm), []
        changes: list[tuple[Tensor, float]] = []

        def output(heads: Tensor, places: Tensor) -> Tensor:
            x = inputs[len(changes), None].to(self.device)[:, places]  # of the row that is being read
            return block.after_attention(
                attention.output(heads, attention.project(x)[3] if attention.is_gated else None)
            )

        def attend(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
            heads, tally = attend_and_tally(q[0], k[0], v[0], config.sliding_window)
            worth.append(tally.cpu())
            changes.append(change_without_slots(config, output, q, k, v, heads[None]))
            return heads[None]

        layout = layout._replace(attend=attend)
        stream.copy_(self._each_row(stream, lambda row: block(row, layout)[0]))
        state.needs.append(sum(map(need_for_slots, changes, stream, strict=True)))
        if config.num_slots:
            weights, state.scratch[f"scores.{index}"] = fit_scorer(config, inputs, torch.stack(worth), self.device)
            state.added |= {f"model.layers.{index}.self_attn.scorer.{name}": each for name, each in weights.items()}

    def _scale_lifetimes(self, state: FitState) -> None:
        self.apply_shares(state)
        for index in self.config.full_layers if self.config.num_slots else ():
            slots = self.config.layer_slots[index]
            shifts = lifetime_shifts(state.scratch.pop(f"scores.{index}"), slots, self.config.slot_horizon)
            state.added[f"model.layers.{index}.self_attn.scorer.score_bias"] += shifts

    def apply_shares(self, state: FitState) -> None:
        if self.divide_slots and 0 < len(state.needs) == len(self.config.full_layers):
            self.config.slot_shares = shares_for(state.needs)

    def _fit_memory(self, index: int, state: FitState) -> None:
        config, block = self.config, self._block(index, state.added)
        if index == 0:
            embeds = self._embed(self.input_ids[: max(MEMORY_SEQUENCES, len(self.input_ids) // 3)])
            state.scratch = {"donor": embeds, "norn": embeds.clone()}
        donor, norn, rotary = state.scratch["donor"], state.scratch["norn"], self._rotary(index)
        whole = uncached_layout(rotary, self._positions, self.dtype)
        tokens = locate_tokens(self._positions[:, 0], donor.shape[1], None, None, fresh=True)
        bounded = plan_layout(rotary, tokens, self.dtype, step=False)

        donor.copy_(self._each_row(donor, lambda row: block.mix_tokens(row, whole)[0]))
        inputs = self._each_row(norn, block.input_layernorm).float()
        norn.copy_(self._each_row(norn, lambda row: block.mix_tokens(row, bounded._replace(faded_out=True))[0]))
        if (memory := block.memory) is not None:
            fade_in = torch.ones_like(self._positions[..., None]) if bounded.fade_in is None else bounded.fade_in
            weight = (
                donor.float().norm(dim=-1, keepdim=True).clamp(min=1e-6).reciprocal()
            )  # later layers see directions
            gap, window = donor.float() - norn, config.sliding_window
            state.explained.append(fit_memory(memory.float(), inputs, gap, weight, fade_in[0], window))
            norn += self._each_row(inputs, lambda row: memory(row)[0] * fade_in)
            state.added |= memory.cpu().state_dict(prefix=f"model.layers.{index}.memory.")
        for stream in (donor, norn):
            stream.copy_(self._each_row(stream, block.feed_forward))

    def _rotary(self, index: int) -> NornRotary:
        return NornRotary(self.config, self.config.attending(index))

    @property
    def _positions(self) -> Tensor:
        return torch.arange(self.input_ids.shape[1], device=self.device)[None]

    def _each_row(self, stream: Tensor, change: Callable[[Tensor], Tensor]) -> Tensor:
        return torch.cat([change(row.to(self.device)).cpu() for row in stream.split(1)])
