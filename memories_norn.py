"""The memories that `memory_type` can name."""

from typing import Any

from .configuration_norn import NornConfig
from .memory_cayley import RotationMemory, UnitaryMemory
from .memory_delta import DeltaMemory
from .titans_hrr_layer import TitansHRR

MEMORIES: dict[str, Any] = {
    "hrr": TitansHRR,
    "delta": DeltaMemory,
    "rotation": RotationMemory,
    "unitary": UnitaryMemory,
}


def check_memory(config: NornConfig, kind: str) -> None:
    if kind not in MEMORIES:
        field = "memory_type" if kind == config.memory_type else "second_memory_type"
        raise ValueError(f"{field} must be {' or '.join(map(repr, MEMORIES))}, not {kind!r}")
    if config.memory_shared_conv and not config.memory_key_conv:
        raise ValueError("memory_shared_conv needs the convolution that memory_key_conv=False removes")
    MEMORIES[kind].check(config)
