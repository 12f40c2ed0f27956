"""Builds an arm's model with as many parameters as the transformer has, and counts what it costs."""

import math
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.utils.flop_counter import FlopCounterMode, sdpa_flop_count
from transformers import LlamaConfig, LlamaForCausalLM, PreTrainedModel

from .....cache_norn import NornCache
from .....configuration_norn import NornConfig
from .....modeling_norn import NornForCausalLM
from ...timing import saved_bytes
from .arms import ARMS, Arm
from .settings import Shape

TOLERANCE = 0.02  # of the transformer's parameters


def build(arm: Arm, shape: Shape, vocabulary: int, seed: int) -> PreTrainedModel:
    width = matched_mlp_width(arm, shape, vocabulary)
    torch.manual_seed(seed)
    return _model(arm, shape, vocab_size=vocabulary, intermediate_size=width)


def matched_mlp_width(arm: Arm, shape: Shape, vocabulary: int) -> int:
    """The MLP makes up the difference in parameters."""

    def parameters(arm: Arm, **fields: int) -> int:
        with torch.device("meta"):
            return _model(arm, shape, vocab_size=vocabulary, **fields).num_parameters()

    wanted = parameters(ARMS["transformer"])
    narrowest, next_wider = (parameters(arm, intermediate_size=width) for width in (1, 2))
    added = max(0, round((wanted - narrowest) / (next_wider - narrowest)))
    if abs((reached := narrowest + added * (next_wider - narrowest)) / wanted - 1) > TOLERANCE:
        raise ValueError(
            f"{arm.name} has {reached:,} parameters, not within {TOLERANCE:.0%} of the transformer's {wanted:,}"
        )
    return 1 + added


def _model(arm: Arm, shape: Shape, **fields: int) -> PreTrainedModel:
    overrides = arm.overrides or {}
    settings = shape.fields(overrides.get("memory_type", NornConfig.memory_type)) | overrides | fields
    if arm.overrides is not None:
        return NornForCausalLM(NornConfig(**settings))
    return LlamaForCausalLM(LlamaConfig(**{name: settings[name] for name in settings.keys() & vars(LlamaConfig())}))


def costs(model: PreTrainedModel, ids: Tensor) -> dict[str, int]:
    """For one sequence, `ids` [1, T]. FLOPs are those of the matrix products and solves that a forward pass runs."""
    aten = torch.ops.aten
    uncounted = {
        aten._scaled_dot_product_flash_attention_for_cpu: lambda q, k, v, *_, **__: sdpa_flop_count(q, k, v),
        aten.baddbmm_: lambda _, left, right, **__: 2 * math.prod(left) * right[-1],
        aten.linalg_solve_triangular: _solve_flops,
    }
    with torch.no_grad(), FlopCounterMode(display=False, custom_mapping=uncounted) as counter:
        cache = model(ids, use_cache=True).cache
    # The second row adds activations and no weights.
    one, two = (saved_bytes(partial(model, ids.repeat(rows, 1), use_cache=False)) for rows in (1, 2))
    if isinstance(cache, NornCache):
        state_bytes = cache.nbytes
        memory_floats = sum(tensor.numel() for name, tensor in cache.tensors().items() if name.endswith(".trace"))
    else:
        state_bytes, memory_floats = sum(layer.keys.nbytes + layer.values.nbytes for layer in cache.layers), 0
    return {
        "parameters": model.num_parameters(),
        "flops_a_token": counter.get_total_flops() // ids.numel(),
        "activation_bytes_a_token": (two - one) // ids.numel(),
        "state_bytes": state_bytes,
        "memory_floats": memory_floats,
    }


def _solve_flops(matrix: Tensor, columns: Tensor, **_: Any) -> int:
    return (4 if matrix.is_complex() else 1) * matrix.numel() * columns.shape[-1]


_solve_flops._get_raw = True  # type: ignore[attr-defined]  # the counter then passes tensors, not shapes
