"""Counts what a prompt makes a GPU launch, on the meta device. A launch costs the same time however little it does."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any
from unittest.mock import patch

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from transformers import Qwen3ForCausalLM

from .... import fused_attention, fused_titans_hrr
from ....configuration_norn import NornConfig
from ....modeling_norn import NornForCausalLM
from .pairs import qwen3_like

TOKENS = 1024
LAUNCH_NOTHING = ("empty", "new_empty", "empty_like", "_unsafe_view", "lift_fresh")


class Counter(TorchDispatchMode):
    """Of every operation but views and allocations."""

    def __init__(self) -> None:
        super().__init__()
        self.operations = self.triton_kernels = 0

    def __torch_dispatch__(self, operation: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        self.operations += not (operation.is_view or operation.overloadpacket.__name__ in LAUNCH_NOTHING)
        return operation(*args, **kwargs or {})

    def launch(self, *_: Any, **__: Any) -> None:
        self.operations += 1
        self.triton_kernels += 1


@contextmanager
def counting() -> Iterator[Counter]:
    counter = Counter()
    with (
        patch.object(fused_attention, "launch", counter.launch),
        patch.object(fused_titans_hrr, "launch", counter.launch),
        counter,
    ):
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
        counts[name] = {"operations": counter.operations, "triton_kernels": counter.triton_kernels}
    return {"tokens": TOKENS, **counts, "ratio": counts["norn"]["operations"] / counts["qwen3"]["operations"]}
