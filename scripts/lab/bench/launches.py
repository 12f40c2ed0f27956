"""Counts what a prompt makes a GPU launch, on the meta device. A launch costs the same time however little it does."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any
from unittest.mock import patch

import torch
import torch.nn.functional as F
from torch.utils._python_dispatch import TorchDispatchMode
from transformers import Qwen3ForCausalLM

from .... import fused_attention, fused_titans_hrr
from ....configuration_norn import NornConfig
from ....modeling_norn import NornForCausalLM
from .pairs import qwen3_like

TOKENS = 1024
LAUNCH_NOTHING = ("empty", "new_empty", "empty_like", "_unsafe_view", "lift_fresh")
# A GPU launches one kernel for each of these, where the meta device runs several operations or none.
KERNELS = (
    (F, "scaled_dot_product_attention"),
    (F, "rms_norm"),
    (fused_attention, "launch"),
    (fused_titans_hrr, "launch"),
)


class Counter(TorchDispatchMode):
    """Of every operation but views and allocations."""

    def __init__(self) -> None:
        super().__init__()
        self.operations = 0

    def __torch_dispatch__(self, operation: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        self.operations += not (operation.is_view or operation.overloadpacket.__name__ in LAUNCH_NOTHING)
        return operation(*args, **kwargs or {})

    def as_one(self, kernel: Callable) -> Callable:
        def counted(*args: Any, **kwargs: Any) -> Any:
            before, result = self.operations, kernel(*args, **kwargs)
            self.operations = before + 1
            return result

        return counted


@contextmanager
def counting() -> Iterator[Counter]:
    with ExitStack() as stack, Counter() as counter:
        for module, name in KERNELS:
            stack.enter_context(patch.object(module, name, counter.as_one(getattr(module, name))))
        yield counter


@torch.no_grad()
def run(config: NornConfig) -> dict[str, Any]:
    """Each model reads TOKENS after as many others, by when Norn's window and slots are in use."""
    counts = {}
    with torch.device("meta"):
        models = {"norn": NornForCausalLM(config), "qwen3": Qwen3ForCausalLM(qwen3_like(config))}
        ids = torch.zeros(1, TOKENS, dtype=torch.long)
    for name, model in models.items():
        model.eval().bfloat16()
        cache = model(ids, logits_to_keep=1).cache
        with counting() as counter:
            model(ids, cache=cache, logits_to_keep=1)
        counts[name] = counter.operations
    return {"tokens": TOKENS, **counts, "ratio": counts["norn"] / counts["qwen3"]}
