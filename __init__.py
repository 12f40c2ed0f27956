"""Norn: language models with a fixed-size state. Names load on first use, so the command line starts at once."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from .cache_norn import NornCache as NornCache
    from .configuration_norn import NornConfig as NornConfig
    from .modeling_norn import NornForCausalLM as NornForCausalLM
    from .modeling_norn import NornForSequenceClassification as NornForSequenceClassification
    from .modeling_norn import NornModel as NornModel
    from .titans_hrr_layer import TitansHRR as TitansHRR
    from .titans_hrr_layer import titans_hrr as titans_hrr

_NAMES = {
    "cache_norn": ("NornCache",),
    "configuration_norn": ("NornConfig",),
    "memory_low_rank": ("LowRankMemory", "Update", "unit"),
    "modeling_norn": ("MEMORIES", "NornForCausalLM", "NornForSequenceClassification", "NornModel"),
    "titans_hrr_layer": ("TitansHRR", "titans_hrr"),
    "scripts.common.prompts": ("encode_chat",),
    "scripts.lab.bench.tasks.arms": ("ARMS", "Arm"),
    "scripts.lab.bench.tasks.protocol": ("compare_memories",),
    "scripts.lab.bench.tasks.settings": ("QUICK_TASKS",),
}
_MODULES = {name: module for module, names in _NAMES.items() for name in names}
__all__ = list(_MODULES)


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module 'norn' has no attribute {name!r}")
    return getattr(import_module(f".{_MODULES[name]}", __name__), name)
