"""What each block option is worth: small character models on one text and budget, and early exit's saving in time."""

import math
from functools import partial

import torch

from ....configuration_norn import NornConfig
from ....modeling_norn import NornForCausalLM
from ...train.muon import UnitaryMuon
from ..tables import Tables
from ..timing import seconds_a_call, take_turns
from .tasks.arms import Arm
from .tasks.settings import Shape, TaskPlan, plan_for

SHAPE = Shape(64, 4, 16, memory_layers=(1, 3), matrix_heads=(2, 16, 64), hrr_heads=(1, 32, 8))
ROWS, RATES = 16, (1e-3, 2e-3, 4e-3, 8e-3)

# The published sizes, scaled to this width and depth.
MIXTURE = {"mlp_type": "mixture", "mixture_components": 16, "mixture_rank": 4, "mixture_top_k": 2}
DEPTH_BUFFER = {"depth_buffer": True, "depth_buffer_every": 2}
VERACE = {
    "memory_type": "rotation",
    "second_memory_type": "unitary",
    "memory_layers": list(range(SHAPE.layers)),
    "sliding_window": 0,
    "early_exit": True,
    "energy_critic": True,
}
ARMS = [
    Arm("plain", {}),
    Arm("mixture", MIXTURE),
    Arm("early-exit", {"early_exit": True}),
    Arm("depth-buffer", DEPTH_BUFFER),
    Arm("critic", {"energy_critic": True}),
    Arm("adapters", {"adapter_bank": True}),
    Arm("muon", {}, UnitaryMuon),
    Arm("verace-whole", VERACE | MIXTURE | DEPTH_BUFFER, UnitaryMuon),
]
PREFILL = {"layers": 12, "rows": 4, "tokens": 256}


def training_plan(text: list[str], steps: int) -> TaskPlan:
    return plan_for("quick", "characters", text)._replace(shape=SHAPE, steps=steps, rows=ROWS, rates=RATES)


@torch.no_grad()
def time_early_exit(device: torch.device, rounds: int = 5) -> Tables:
    """Random weights at the demo model's width. Tokens halt at scattered depths, half way down on average."""
    layers, rows, tokens = PREFILL.values()
    torch.manual_seed(0)
    fields = {"num_hidden_layers": layers, "num_key_value_heads": 3, "weights_id": "random"}
    plain, exiting = (NornForCausalLM(NornConfig(**fields, early_exit=on)).to(device).eval() for on in (False, True))
    halting, share = exiting.model.halting, 0.99 / (layers / 2 - 0.5)
    halting.weight.normal_(std=0.4 * len(halting.weight) ** -0.5)
    halting.bias.fill_(math.log(share / (1 - share)))
    ids = torch.randint(plain.config.vocab_size, (rows, tokens), device=device)
    models = {"plain": plain, "early-exit": exiting}
    reads = {name: partial(model, ids, logits_to_keep=1) for name, model in models.items()}
    depths = {name: read().cache.positions.sum().item() / ids.numel() for name, read in reads.items()}
    times = take_turns({name: partial(seconds_a_call, read, device) for name, read in reads.items()}, rounds)
    table = [
        {
            "arm": name,
            **PREFILL,
            "mean_depth": round(depths[name], 2),
            "seconds": round(time["seconds"], 3),
            "speedup": round(times["plain"]["seconds"] / time["seconds"], 2),
        }
        for name, time in times.items()
    ]
    return {"prefill": table}
