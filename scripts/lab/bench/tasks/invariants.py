"""How far `rotation` and `unitary` stray from their invariants in a bf16 model with random weights."""

import torch
from torch import Tensor

from .....cache_norn import NornCache
from .....configuration_norn import NornConfig
from .....memory_low_rank import Update, step
from .....modeling_norn import PREFILL_CHUNK, NornModel
from ...tables import Row

TOKENS = 100_000
INPUTS = ("random tokens", "one token repeated")
VERACE = {
    "vocab_size": 256,
    "hidden_size": 64,
    "intermediate_size": 64,
    "num_hidden_layers": 1,
    "num_attention_heads": 1,
    "initializer_range": 0.1,
    "sliding_window": 0,
    "memory_layers": [0],
    "memory_type": "rotation",
    "second_memory_type": "unitary",
    "memory_head_dim": 32,
    "weights_id": "untrained",
}


def strayed(trace: Tensor) -> Row:
    """Of the worst head of one row's trace: the relative drift of the norm, and the norm of S^H S - I."""
    width, trace = trace.shape[-2], trace.cpu().double()
    identity = torch.eye(width, dtype=torch.float64)
    state = identity + (trace if trace.shape[-1] == width else torch.view_as_complex(trace.unflatten(-1, (-1, 2))))
    drift, error = (
        torch.linalg.matrix_norm(state) / width**0.5 - 1,
        torch.linalg.matrix_norm(state.mH @ state - identity),
    )
    return {"norm_drift": float(f"{drift.abs().max():.2g}"), "unitarity_error": float(f"{error.max():.2g}")}


def _solve_by_steps(update: Update, retention: Tensor, state: Tensor, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    """The state's arithmetic in decoding, without the cost of a call to the model for every token."""
    tokens = zip(*(x.split(1, 1) for x in (*update, retention)), strict=True)
    reads = [step(Update(*token), kept, state, read_first=False, in_place=True)[0] for *token, kept in tokens]
    return torch.cat(reads, 1), state


@torch.inference_mode()
def measure_invariants(device: torch.device, tokens: int | None = None) -> list[Row]:
    torch.manual_seed(0)
    model = NornModel(NornConfig(**VERACE)).to(device, torch.bfloat16).eval()
    ids = torch.randint(model.config.vocab_size, (len(INPUTS), tokens or TOKENS), device=device)
    ids[1] = ids[1, 0]
    table = []
    for path in ("chunked", "step"):
        if path == "step":
            model.layers[0].memory.solve = model.layers[0].second_memory.solve = _solve_by_steps
        cache = NornCache()
        for piece in ids.split(PREFILL_CHUNK, 1):
            model(piece, cache=cache)
        for memory, part in (("rotation", "memory"), ("unitary", "second_memory")):
            for name, trace in zip(INPUTS, cache.tensors()[f"layers.0.{part}.trace"], strict=True):
                table.append({"memory": memory, "path": path, "input": name, "tokens": ids.shape[1], **strayed(trace)})
    return table
