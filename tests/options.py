"""Tiny models with block options, in which every option changes the output."""

import tiny
import torch

MIXTURE = {"mlp_type": "mixture", "mixture_components": 8, "mixture_rank": 4, "mixture_top_k": 3}
OPTIONS = {
    "mixture": MIXTURE,
    "early-exit": {"early_exit": True},
    "depth-buffer": {"depth_buffer": True, "depth_buffer_every": 2},
    "critic": {"energy_critic": True},
    "adapters": {"adapter_bank": True},
}
VERACE = {"memory_type": "rotation", "second_memory_type": "unitary", "sliding_window": 0, "memory_layers": range(4)}
TOGETHER = {name: value for option in OPTIONS.values() for name, value in option.items()}
EVERY = {**OPTIONS, "together": TOGETHER, "verace": VERACE | TOGETHER | {"adapter_bank": False}}


def model(name, seed=0, **config):
    built = tiny.model(seed, **{"num_hidden_layers": 4, **EVERY[name], **config})
    for weight_name, weight in built.named_parameters():
        if weight_name.endswith((".gain", ".query", ".gate", "adapters.out_proj.weight", "halting.weight")):
            torch.nn.init.normal_(weight, std=0.3)
    if built.model.halting is not None:
        torch.nn.init.zeros_(built.model.halting.bias)
    return built
