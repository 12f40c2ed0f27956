"""Norn: language models with a fixed-size state. Names load on first use, so the command line starts at once."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from .cache_norn import NornCache as NornCache
    from .configuration_norn import NornConfig as NornConfig
    from .modeling_norn import NornForCausalLM as NornForCausalLM
    from .modeling_norn import NornForSequenceClassification as NornForSequenceClassification
    from .modeling_norn import NornModel as NornModel
    from .titans_hrr_layer import titans_hrr as titans_hrr

_MODULES = {
    "NornCache": "cache_norn",
    "NornConfig": "configuration_norn",
    "NornForCausalLM": "modeling_norn",
    "NornForSequenceClassification": "modeling_norn",
    "NornModel": "modeling_norn",
    "titans_hrr": "titans_hrr_layer",
}
__all__ = list(_MODULES)


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module 'norn' has no attribute {name!r}")
    return getattr(import_module(f".{_MODULES[name]}", __name__), name)
