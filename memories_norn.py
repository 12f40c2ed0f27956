"""The memories that `memory_type` can name."""

from typing import Any

from .configuration_norn import NornConfig
from .titans_hrr_layer import TitansHRR

MEMORIES: dict[str, Any] = {"hrr": TitansHRR}


def check_memory(config: NornConfig, kind: str) -> None:
    if kind not in MEMORIES:
        raise ValueError(f"memory_type must be {' or '.join(map(repr, MEMORIES))}, not {kind!r}")
    if kind == "hrr" and config.memory_copies > (bins := config.memory_head_dim // 2 + 1):
        raise ValueError(
            f"memory_copies ({config.memory_copies}) must not exceed the {bins} frequency bins of "
            f"memory_head_dim {config.memory_head_dim}: further copies would repeat the first"
        )
