"""Fits the holograms' whitening and surprise gate to a model's early states. Both have a closed form."""

import torch
import torch.nn.functional as F
from torch import Tensor

from ....configuration_norn import NornConfig
from ....recall_holograms import Holograms

MOST_TOKENS = 32768
EIGENVALUE_FLOOR = 0.3  # of their mean, so that directions which the calibration text lacks are not blown up
COMMON, RARE = 4.0, 10.0  # -ln of a token's frequency at which the gate should be shut, and open


@torch.no_grad()
def fit_holograms(config: NornConfig, hidden: Tensor, ids: Tensor) -> dict[str, Tensor]:
    """`hidden` is [tokens, width]. Returns the weights by their names in the model."""
    holograms, chosen = Holograms(config), torch.randperm(len(ids))[:MOST_TOKENS]
    holograms.reset_parameters()
    states = F.normalize(hidden[chosen].float().cpu(), dim=-1)
    holograms.mean.copy_(states.mean(0))
    variances, directions = torch.linalg.eigh(states.T.cov())
    whitening = (directions / (variances.clamp(min=0) + EIGENVALUE_FLOOR * variances.mean()).sqrt()).T
    holograms.whitening.copy_(whitening / whitening.abs().max())

    rarity = -(ids.bincount()[ids[chosen]] / len(ids)).log()
    target = ((rarity - COMMON) / (RARE - COMMON)).clamp(0.04, 0.9).logit()
    inputs = F.pad(holograms(states), (0, 1), value=1.0)
    gate = torch.linalg.solve(inputs.T @ inputs + torch.eye(inputs.shape[1]), inputs.T @ target)
    holograms.surprise_weight.copy_(gate[:-1])
    holograms.surprise_bias.copy_(gate[-1:])
    return holograms.state_dict(prefix="model.holograms.")
