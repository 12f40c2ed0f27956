"""The loop over layers of a model with block options, and early exit (`early_exit=True`).

With early exit each token goes only as deep as it needs. One that has halted is padding to the deeper layers, so each
layer has positions of its own.
"""

from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers import PreTrainedModel
from transformers import initialization as init

from .cache_norn import NornCache
from .configuration_norn import NornConfig
from .layout_norn import plan_layout
from .option_modules import store
from .positions_norn import NornRotary, Tokens, locate_tokens
from .precision_norn import KeptInFp32

HALTS_AT = 0.99
FEWEST_LAYERS = 2
PONDER_WEIGHT = 0.001


class Halting(KeptInFp32):
    def __init__(self, config: NornConfig) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.empty(config.hidden_size, dtype=torch.float32))
        self.bias = nn.Parameter(torch.empty(1, dtype=torch.float32))

    def reset_parameters(self) -> None:
        init.zeros_(self.weight)
        init.constant_(self.bias, -3.0)

    def forward(self, hidden: Tensor) -> Tensor:
        """The share [B, T] of a token's output that this layer asks for."""
        return ((F.rms_norm(hidden.float(), hidden.shape[-1:], eps=1e-6) * self.weight).sum(-1) + self.bias).sigmoid()


class Descent:
    """One call's way down the layers. `carried` [B, layers] are the cache's positions before the call."""

    def __init__(self, halting: Halting, rotary: NornRotary, tokens: Tokens, carried: Tensor, in_place: bool) -> None:
        self.halting, self.tokens, self.in_place = halting, tokens, in_place
        self.positions, self.rotaries = carried, rotary.for_each_layer(lambda own: own)
        self.undecided = torch.ones_like(tokens.positions, dtype=torch.bool) if tokens.mask is None else tokens.mask
        # Every layer needs its sinks, and must see a document begin. Their outputs halt as any other token's.
        self.always_run = self.undecided & (tokens.positions < max(rotary.config.num_sinks, 1))
        self.spent = torch.zeros_like(self.undecided, dtype=torch.float32)
        self.ponder_loss = torch.zeros_like(self.spent)
        self.output: Any = 0

    def through(self, index: int, layer: nn.Module, hidden: Tensor, state: Any, stored: Tensor | None) -> tuple:
        """As the layer's own call, on the tokens that are still running."""
        running = self.undecided | self.always_run
        width = running.shape[1] if torch.compiler.is_compiling() else int(running.sum(1).max())
        if not width and state is not None and not torch.is_grad_enabled():
            return hidden, state, None
        places = running.logical_not().byte().argsort(dim=1, stable=True)[:, : max(width, 1)]

        def gathered(tensor: Any) -> Any:
            return None if tensor is None else tensor.take_along_dim(_like(places, tensor), 1)

        mask = gathered(running)
        starts = None if self.tokens.starts is None else gathered(self.tokens.starts)
        tokens = locate_tokens(self.positions[:, index], places.shape[1], mask, starts, fresh=state is None)
        tokens = tokens._replace(system=gathered(self.tokens.system), pictured=gathered(self.tokens.pictured))
        self.positions[:, index] = tokens.before[:, -1]
        layout, inputs = plan_layout(self.rotaries[index], tokens, hidden.dtype, self.in_place), gathered(hidden)
        outputs, state, loss = layer(inputs, layout, state, gathered(stored))

        outputs = outputs.to(hidden.device).where(mask.unsqueeze(2), inputs)
        hidden = hidden.to(outputs.dtype).scatter(1, places.unsqueeze(2).expand_as(outputs), outputs)
        if loss is not None:
            loss = torch.zeros_like(self.spent).scatter(1, places, loss.to(hidden.device) * mask)
        self._decide(index + 1, hidden)
        return hidden, state, loss

    def _decide(self, depth: int, hidden: Tensor) -> None:
        asked = self.halting(hidden).to(hidden.device)
        halts = self.undecided
        if depth < self.positions.shape[1]:
            halts = halts & (self.spent + asked >= HALTS_AT) & (depth >= FEWEST_LAYERS)
        share = torch.where(halts, 1 - self.spent, asked * self.undecided)
        self.output = self.output + share.unsqueeze(2) * hidden
        self.ponder_loss = self.ponder_loss + PONDER_WEIGHT * (self.undecided + share * halts)
        self.spent, self.undecided = self.spent + share, self.undecided & ~halts


def run_with_options(
    backbone: PreTrainedModel, hidden: Tensor, tokens: Tokens, cache: NornCache, keeps_states: bool, keeps_inputs: bool
) -> tuple[Tensor, list[Tensor], list[Tensor]]:
    """The last hidden states, each layer's input if asked for, and the options' losses while training."""
    config, descent = backbone.config, None
    if config.early_exit:
        descent = Descent(backbone.halting, backbone.rotary_emb, tokens, cache.positions, tokens.is_step)
    else:
        plan = partial(plan_layout, tokens=tokens, dtype=hidden.dtype, step=tokens.is_step)
        layouts = backbone.rotary_emb.for_each_layer(plan)
        cache.positions.copy_(tokens.before[:, -1:])
    states, layer_inputs, losses, stored = cache.layer_states(), [], [], None
    for index, layer in enumerate(backbone.layers):
        layer_inputs += [hidden] if keeps_inputs else []
        if descent is None:
            output, state, loss = layer(hidden, layouts[index], states[index], stored)
        else:
            output, state, loss = descent.through(index, layer, hidden, states[index], stored)
        if config.depth_buffer and index % config.depth_buffer_every == 0:
            stored = store(stored, hidden)
        hidden, states[index] = output, state if keeps_states else None
        losses += [] if loss is None else [loss]
    cache.layers = states
    if descent is None:
        return hidden, layer_inputs, losses
    return descent.output.to(hidden.dtype), layer_inputs, losses + [descent.ponder_loss] * backbone.training


def _like(places: Tensor, tensor: Tensor) -> Tensor:
    return places.view(*places.shape, *[1] * (tensor.ndim - 2))
