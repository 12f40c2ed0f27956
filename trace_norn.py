"""Shows how the memory takes each token in."""

import threading
from contextlib import ExitStack
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from transformers import PreTrainedModel

from .cache_norn import NornCache
from .memory_layer import Memory
from .recall_archive import ID, PAGE, Archive


class MemoryTrace(NamedTuple):
    """`surprise` and `strength` are [rows, tokens]: the holograms', or else the mean of every memory layer's heads."""

    surprise: Tensor  # the surprise gate, from 0 to 1
    strength: Tensor  # the scale of the write: surprise times a rate
    logits: Tensor  # [rows, 1, vocabulary], after the last token
    cache: NornCache

    @property
    def state_bytes(self) -> int:
        return self.cache.nbytes

    def count_surprising(self, threshold: float = 0.5) -> int:
        return int((self.surprise > threshold).sum())


def memories_of(model: PreTrainedModel) -> list[Memory]:
    return [module for module in model.modules() if isinstance(module, Memory)]


@torch.no_grad()
def trace_memory(
    model: PreTrainedModel,
    input_ids: Tensor,
    attention_mask: Tensor | None = None,
    cache: NornCache | None = None,
    pixel_values: Tensor | None = None,
) -> MemoryTrace:
    """Reads `input_ids` as a plain call does, in flat memory, and records the gates on the way."""
    backbone, memories = model.get_decoder(), memories_of(model)
    if backbone.holograms is None and not memories:
        raise ValueError("this model has no memory layers to trace")
    before = cache.archives if cache is not None and cache.layers else [Archive(0)] * len(input_ids)
    chunks: list[Tensor] = []  # each [2, rows, tokens], summed over the layers
    thread = threading.get_ident()

    def record(memory: Memory, args: tuple) -> None:
        if threading.get_ident() == thread:  # other threads' calls meet the same hooks
            signals = torch.stack(memory.write_signals(*args[:4])).mean(-1).to(input_ids.device)
            chunks.append(signals if memory is memories[0] else chunks.pop() + signals)

    with ExitStack() as hooks:
        for memory in memories if backbone.holograms is None else ():
            hooks.enter_context(memory.register_forward_pre_hook(record))
        outputs = model(
            input_ids, attention_mask, cache=cache, pixel_values=pixel_values, use_cache=True, logits_to_keep=1
        )
    if backbone.holograms is None:
        surprise, strength = torch.cat(chunks, -1) / len(memories)
    else:
        surprise, strength = _hologram_gates(backbone, before, input_ids, attention_mask)
    return MemoryTrace(surprise, strength, outputs.logits, outputs.cache)


def _hologram_gates(backbone: PreTrainedModel, before: list[Archive], input_ids: Tensor, mask: Tensor | None) -> Tensor:
    """[2, rows, tokens]. Each token is read in its own page, as when its hologram is written."""
    gates = input_ids.new_zeros(2, *input_ids.shape, dtype=torch.float32)
    real = torch.ones_like(input_ids, dtype=torch.bool) if mask is None else mask[:, -input_ids.shape[1] :].bool()
    for row, archive in enumerate(before):
        earlier = np.frombuffer(archive.tail, ID)
        if len(ids := np.concatenate([earlier, input_ids[row, real[row]].cpu().numpy()])):
            states = (backbone.holograms(backbone.early_states(ids[at : at + PAGE])) for at in range(0, len(ids), PAGE))
            pages = torch.cat([torch.stack(backbone.holograms.gates(x)) for x in states], 1)
            gates[:, row, real[row]] = pages[:, len(earlier) :].to(gates)
    return gates
