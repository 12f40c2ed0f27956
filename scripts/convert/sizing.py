"""Chooses the sizes of the cache and of the memory for a donor."""

import re
from typing import Any, NamedTuple

import torch

from ...configuration_norn import NornConfig
from ...memory_layer import Memory
from ...modeling_norn import MEMORIES, NornForCausalLM
from ...recall_archive import PAGE, archive_bytes
from .donor import DonorOutline
from .recall import ARCHIVE_TOKENS, hologram_depth
from .vision import ARCHIVED_PICTURES

WINDOW, SLOTS, SINKS = 512, 512, 4
BESIDE_A_PICTURE = 256  # tokens, at least
SLOT_SPAN = 7680
LAYERS_FOR_A_MEMORY = 16  # the memories stand in early layers: deeper ones close almost none of the gap
MEMORY_SHARE = 0.1  # of one layer's share of the donor's parameters, at most
MEMORY_COPIES = 8
UNITS = {"": 1, "k": 10**3, "m": 10**6, "g": 10**9, "ki": 2**10, "mi": 2**20, "gi": 2**30}


class CacheSizes(NamedTuple):
    window: int | None
    slots: int | None
    sinks: int | None
    cache_budget: str | None
    memory_type: str | None
    archive_tokens: int | None


def make_config(
    donor: DonorOutline, sizes: CacheSizes, fitted_for: dict[str, Any], markers: dict[str, Any], vision: dict[str, Any]
) -> NornConfig:
    """`fitted_for` are the settings that ready-made added weights came with; the user's sizes override them."""
    window, slots, sinks, budget, memory_type, archive_tokens = sizes
    if memory_type and fitted_for.get("memory_type", memory_type) != memory_type:
        raise ValueError(f"--memory-type is {memory_type}, and --weights were fitted for {fitted_for['memory_type']}")
    if archive_tokens and fitted_for.get("archive_tokens") == 0:
        raise ValueError("--weights has no holograms for --archive-tokens; convert without it, then `norn add-recall`")
    layers, bounded = donor.config.num_hidden_layers, donor.bare_config.full_layers
    # A memory makes up for what attention loses, which is nothing in a layer that stays as it is.
    memory_layers = bounded[1::2] if len(bounded) == layers else bounded
    defaults = {
        "sliding_window": min(_window_for(vision), donor.reach // 2),
        "num_slots": SLOTS,
        "num_sinks": SINKS,
        "slot_span": SLOT_SPAN,
        "slot_remarks": False,
        "archive_tokens": ARCHIVE_TOKENS,
        "hologram_depth": hologram_depth(layers),
        "memory_layers": memory_layers[: -(-layers // LAYERS_FOR_A_MEMORY)],
        "memory_fade_in": True,
        **_memory_size(donor, memory_type or NornConfig.memory_type),
        **vision,
        **fitted_for,
    }

    def sized(window: int | None, slots: int | None) -> NornConfig:
        chosen = {"sliding_window": window, "num_slots": slots, "num_sinks": sinks, "memory_type": memory_type}
        chosen["archive_tokens"] = archive_tokens
        fields: dict[str, Any] = defaults | {name: value for name, value in chosen.items() if value is not None}
        if (room := donor.reach - fields["sliding_window"]) < 0:
            raise ValueError(f"--window {window} is longer than {donor.name} can attend: {donor.reach} tokens")
        fields["slot_span"] = min(fields["slot_span"], room)
        return NornConfig(**donor.settings, **fields, **markers, donor=donor.source, dtype=donor.dtype)

    if budget is None:
        return sized(window, slots)
    if window is not None and slots is not None:
        raise ValueError("--cache-budget leaves nothing to choose when both --window and --slots are given")
    if archive_tokens is None and defaults["archive_tokens"]:  # it gets up to half of the budget
        while archive_bytes(defaults["archive_tokens"]) > parse_bytes(budget) // 2:
            defaults["archive_tokens"] = defaults["archive_tokens"] // (2 * PAGE) * PAGE
    while 4 * sized(1, 0).archive_picture_bytes > parse_bytes(budget):  # and its pictures up to a quarter
        defaults["archive_picture_tokens"] //= 2
    smallest = cache_bytes(sized(1, 0))
    if not bounded:
        raise ValueError(f"--cache-budget has nothing to size: {donor.name} has no layer of full attention")
    tokens = 1 + (parse_bytes(budget) - smallest) // (cache_bytes(sized(2, 0)) - smallest)
    if window is None:
        window = min(tokens // 2, donor.reach // 2) if slots is None else min(tokens - slots, donor.reach)
    if window < 1 or window > tokens:
        raise ValueError(f"--cache-budget {budget} is too small: it holds {max(tokens, 0)} tokens beside the sinks")
    return sized(window, tokens - window if slots is None else slots)


def _window_for(vision: dict[str, Any]) -> int:
    """It holds the largest picture, with room for the tags between its tiles, a question and an answer."""
    picture = vision.get("archive_picture_tokens", 0) // ARCHIVED_PICTURES
    return max(WINDOW, -(-picture // BESIDE_A_PICTURE) * BESIDE_A_PICTURE + BESIDE_A_PICTURE)


def parse_bytes(text: str) -> int:
    match = re.fullmatch(r"(\d+(?:\.\d+)?) *([kmg]i?|)b?", text.strip().lower())
    if not match:
        raise ValueError(f"--cache-budget must be a size such as 26MB or 1.5GiB, not {text!r}")
    return int(float(match[1]) * UNITS[match[2]])


@torch.no_grad()
def cache_bytes(config: NornConfig) -> int:
    """One row's cache in bfloat16, counted by running the model on the meta device."""
    with torch.device("meta"):
        model = NornForCausalLM(config).to(torch.bfloat16).train()  # while training, no weight is read to name it
        return model(torch.zeros(1, 1, dtype=torch.long), use_cache=True).cache.nbytes


def _memory_size(donor: DonorOutline, kind: str) -> dict[str, int]:
    """The widest memory within MEMORY_SHARE. Its projections are nearly all of it."""
    projections = 3 + 2 * MEMORIES.get(kind, Memory).reads_a_head  # the config refuses an unknown kind
    hidden, layers = donor.config.hidden_size, donor.config.num_hidden_layers
    rows = int(MEMORY_SHARE * donor.num_parameters / (layers * hidden)) - 6  # the convolution and a norm take 5
    for width in (128, 64, 32, 16, 8, 4, 2):
        if (heads := rows // (projections * width + 3)) >= 2:
            break
    return {"memory_heads": max(heads, 1), "memory_head_dim": width, "memory_copies": min(MEMORY_COPIES, width // 2)}
