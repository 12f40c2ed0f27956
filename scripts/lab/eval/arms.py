"""The model under test and its controls."""

from collections.abc import Iterator, Sequence
from math import ceil
from typing import Any

import torch
from transformers import PreTrainedModel

from ....cache_norn import NornCache
from ....identity_norn import weights_digest
from ....modeling_norn import NornForCausalLM
from ...common.jobs import digest
from ...common.loading import load_model, load_norn, load_tokenizer
from ...convert.fit.layers import is_added
from .answers import read
from .choices import PRESSES, SWAPS, ModelSource

WINDOW_SINKS = 4


def token_bytes(model: PreTrainedModel) -> int:
    """What one token adds to a cache that keeps everything."""
    config = model.config
    layers = len(getattr(config, "full_layers", range(config.num_hidden_layers)))
    return 2 * layers * config.num_key_value_heads * config.head_dim * model.dtype.itemsize


class Arms:
    """The chosen arms, each a model and a state. One model is held at a time, and the swapped arms share Norn's."""

    def __init__(self, source: ModelSource, chosen: Sequence[str]) -> None:
        self.source = source
        self.skim = False  # whether documents that are asked about are skimmed, by the arms that have an archive
        norn = load_norn(source.model, source.device, source.dtype, source.four_bit, eight_bit=source.eight_bit)
        self._held: dict[tuple[str, bool], Any] = {("norn", source.is_quantised): norn}
        self.config, self.tokenizer = norn.config, load_tokenizer(source.model)
        self.device, self.dtype = norn.device, str(norn.dtype).removeprefix("torch.")
        self.donor = source.donor or self.config.donor

        if not (self.config.sliding_window and self.config.full_layers):
            raise ValueError(
                f"{source.model} has sliding_window=0 or no full attention, so no window of equal bytes to set beside"
            )
        absent = set()  # controls for a part that this model does not have
        absent |= set() if self.config.num_slots else {"other-slots", "no-slots"}
        absent |= set() if self.config.memory_layers else {"other-memory"}
        self.chosen = [arm for arm in chosen if arm not in absent]
        if not self.chosen:
            raise ValueError(f"{source.model} lacks the part that {', '.join(chosen)} would test")
        if {"donor", *PRESSES} & set(self.chosen):
            self.require_donor()

        read(norn, [0], state := NornCache())
        self.cache_bytes = state.nbytes
        # The archive is left out: it holds no keys or values.
        # So are the layers that stay the donor's own, which are the same in every arm.
        kept = tuple(f"layers.{index}." for index in range(len(state.layers)) if index not in self.config.full_layers)
        bounded = sum(tensor.nbytes for name, tensor in state.tensors().items() if not name.startswith(kept))
        self.equal_tokens = ceil(bounded / token_bytes(norn))
        self.window = min(max(self.equal_tokens - WINDOW_SINKS, 1), self.config.trained_length)
        self.identities = self._identities(norn)

    def _identities(self, norn: NornForCausalLM) -> dict[str, dict[str, Any]]:
        """What each arm's results depend on. Stored results are kept for as long as this stays the same."""
        weights = norn.state_dict().items()
        backbone = [(name, tensor) for name, tensor in weights if not is_added(name)]
        stored = self.config.get_config_dict(self.source.model)[0]  # not the defaults that a later Norn may add
        config = {key: value for key, value in stored.items() if not key.startswith(("_", "transform"))}
        whole = {"weights": weights_digest(weights), "config": digest(config)}
        return {
            "donor": {"model": self.donor},
            "window": {"weights": weights_digest(backbone), "window": self.window, "sinks": WINDOW_SINKS},
            **{arm: {**whole, "cache_bytes": self.cache_bytes} for arm in ("norn", *SWAPS)},
            "no-slots": whole,
            **{press: {"model": self.donor, "tokens_kept": self.equal_tokens} for press in PRESSES},
        }

    def require_donor(self) -> str:
        if not self.donor:
            raise ValueError(f"{self.source.model} names no donor; pass --donor")
        return self.donor

    def by_model(self) -> dict[str, list[str]]:
        """The chosen arms that each model serves. Norn is first, since it is already loaded."""
        served = {"norn": ("norn", *SWAPS), "no-slots": ("no-slots",), "window": ("window",), "donor": ("donor",)}
        return {name: arms for name in served if (arms := [arm for arm in served[name] if arm in self.chosen])}

    def model(self, name: str, quantised: bool = True) -> PreTrainedModel:
        key = name, self.source.is_quantised and quantised
        if key not in self._held:
            self.release()
            window = {"sliding_window": self.window, "num_sinks": WINDOW_SINKS, "slot_span": 0, "full_prefill": False}
            overrides: dict[str, dict[str, Any]] = {
                "no-slots": {"num_slots": 0},
                "window": {**window, "num_slots": 0, "memory_layers": [], "adapter_bank": False, "archive_tokens": 0},
            }
            folder = self.require_donor() if name == "donor" else self.source.model
            bits: dict[str, Any] = {
                "four_bit": self.source.four_bit and key[1],
                "eight_bit": self.source.eight_bit and key[1],
            }
            self._held[key] = load_model(folder, self.source.device, self.dtype, **bits | overrides.get(name, {}))
        return self._held[key]

    def release(self) -> None:
        self._held.clear()

    @property
    def stand_in_tokens(self) -> int:
        """How much of a document is read when it only lends its state: enough for tokens to compete for slots."""
        return 4 * (self.config.sliding_window + self.config.num_slots)

    def states(self, arms: Sequence[str], own: Any, other: Any) -> Iterator[tuple[str, Any]]:
        """Each arm with the cache that it answers from. A swapped one is a copy."""
        for arm in arms:
            if arm == "other-slots":
                yield arm, with_slots_of(own, other, self.config.num_sinks)
            elif arm == "other-memory":
                yield arm, with_memory_of(own, other)
            else:
                yield arm, own


def with_memory_of(own: NornCache, other: NornCache) -> NornCache:
    swapped = own.clone()
    for ours, theirs in zip(swapped.layers, other.layers, strict=True):
        for target, source in ((ours.memory, theirs.memory), (ours.second_memory, theirs.second_memory)):
            if target is not None and source is not None:
                target.matrix.copy_(source.matrix)
    return swapped


def with_slots_of(own: NornCache, other: NornCache, sinks: int) -> NornCache:
    """The window, the sinks and the memory stay `own`'s."""

    def bank_in_order(cache: NornCache, layer: int) -> Any:  # sinks first, empty slots last
        positions = cache.kept_positions(layer)
        order = positions.where(positions >= 0, torch.iinfo(torch.long).max).argsort(2)
        return cache.layers[layer].attention.span(-positions.shape[2]).take(order)

    swapped = own.clone()
    for layer, state in enumerate(swapped.layers):
        if not own.kept_positions(layer).numel():
            continue
        bank = bank_in_order(own, layer).span(0, sinks).join(bank_in_order(other, layer).span(sinks))
        for target, source in zip(state.attention.span(-bank.keys.shape[2]), bank, strict=True):
            target.copy_(source)
    return swapped
