"""Shows how the memory takes each token in."""

from contextlib import ExitStack
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .cache_norn import NornCache
from .memory_layer import Memory


class MemoryTrace(NamedTuple):
    """`surprise` and `strength` are [rows, tokens], averaged over the heads of every memory layer."""

    surprise: Tensor  # the surprise gate, from 0 to 1
    strength: Tensor  # the scale of the write: surprise times the memory's rate
    logits: Tensor  # [rows, 1, vocabulary], after the last token
    cache: NornCache

    @property
    def state_bytes(self) -> int:
        return self.cache.nbytes

    def count_surprising(self, threshold: float = 0.5) -> int:
        return int((self.surprise > threshold).sum())


def memories_of(model: Any) -> list[Memory]:
    return [module for module in model.modules() if isinstance(module, Memory)]


@torch.no_grad()
def trace_memory(
    model: Any,
    input_ids: Tensor,
    attention_mask: Tensor | None = None,
    cache: NornCache | None = None,
    pixel_values: Tensor | None = None,
) -> MemoryTrace:
    """Reads `input_ids` as a plain call does, in flat memory, and records the gates on the way."""
    if not (memories := memories_of(model)):
        raise ValueError("this model has no memory layers to trace")
    chunks: list[Tensor] = []  # each [2, rows, tokens], summed over the layers

    def record(memory: Memory, args: tuple) -> None:
        signals = torch.stack(memory.write_signals(*args[:4])).mean(-1).to(input_ids.device)
        chunks.append(signals if memory is memories[0] else chunks.pop() + signals)

    with ExitStack() as hooks:
        for memory in memories:
            hooks.enter_context(memory.register_forward_pre_hook(record))
        outputs = model(
            input_ids, attention_mask, cache=cache, pixel_values=pixel_values, use_cache=True, logits_to_keep=1
        )
    surprise, strength = torch.cat(chunks, -1) / len(memories)
    return MemoryTrace(surprise, strength, outputs.logits, outputs.cache)
