"""Fits one layer's slot scorer to what the donor's attention will want from each token."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ....configuration_norn import NornConfig
from ...common.schedules import triangle_schedule

QUERY_BLOCK = 128
BATCH = 512
SAMPLE = 4096  # tokens whose scores are kept, to scale the lifetimes once the layer's slots are known
MEAN_LIFETIME = 12  # in multiples of the slots


def attend_and_tally(q: Tensor, k: Tensor, v: Tensor, window: int) -> tuple[Tensor, Tensor]:
    """The donor's attention for one sequence, from rotated [heads, T, D] inputs, and each token's worth [T, H].

    Worth is the attention that a token gets from beyond the window. Each weight is squared: thinly spread attention
    changes little when some of it is lost, and a sharp look back cannot be replaced.
    """
    heads, length, width = k.shape
    q = q.unflatten(0, (heads, -1)) * width**-0.5
    future = q.new_ones(QUERY_BLOCK, QUERY_BLOCK, dtype=torch.bool).triu(1)
    out, worth = torch.empty_like(q), q.new_zeros(heads, length, dtype=torch.float32)
    for start in range(0, length, QUERY_BLOCK):
        stop = min(start + QUERY_BLOCK, length)
        logits = (q[:, :, start:stop].flatten(1, 2) @ k[:, :stop].mT).unflatten(1, (-1, stop - start))
        logits[..., start:].masked_fill_(future[: stop - start, : stop - start], -math.inf)
        weights = logits.softmax(-1)
        out[:, :, start:stop] = (weights.flatten(1, 2) @ v[:, :stop]).unflatten(1, (-1, stop - start))
        if stop > window:
            edge = max(start - window, 0)  # every query of the block is more than a window past the keys before it
            far = weights[..., : stop - window].square()
            far[..., edge:] *= torch.ones_like(far[0, 0, :, edge:]).tril_(start - window - edge)
            worth[:, : stop - window] += (far.new_ones(heads, 1, far[0, ..., 0].numel()) @ far.flatten(1, 2))[:, 0]
    return out.flatten(0, 1), worth.T


def fit_scorer(config: NornConfig, x: Tensor, worth: Tensor, device: torch.device) -> tuple[dict[str, Tensor], Tensor]:
    """`x` is [sequences, T, hidden] and `worth` [sequences, T, H].

    Returns the weights of a scorer that gives each token's log worth, and a sample [N, H] of its scores.
    """
    exposure = _exposure(x.shape[1], config).repeat(len(x))[:, None]
    x, worth = x.flatten(0, 1), worth.flatten(0, 1) * (exposure > 0)
    sample, steps = torch.randperm(len(x))[:SAMPLE], min(max(len(x) // 150, 100), 1500)
    worth = worth.clamp(max=worth[:: len(x) // 2**20 + 1].quantile(0.9995, dim=0))  # a few tokens act as sinks
    worth = worth * (exposure.sum() / worth.sum(0).clamp(min=1e-30))
    spread, mean = torch.std_mean(x[sample].to(device, torch.float32), 0)
    spread = spread.clamp(min=1e-6)

    hidden = nn.Linear(config.hidden_size, config.scorer_size, device=device)
    score = nn.Linear(config.scorer_size, config.num_key_value_heads, device=device)

    def scores_of(tokens: Tensor) -> Tensor:
        return score(F.silu(hidden((x[tokens].to(device) - mean) / spread)))

    parameters = [*hidden.parameters(), *score.parameters()]
    rate = 0.1 * config.hidden_size**-0.5
    optimizer = torch.optim.AdamW(parameters, min(rate, 0.01), weight_decay=0.3, fused=True)
    schedule = triangle_schedule(optimizer, warm_up=30, steps=steps)
    for tokens in torch.randint(len(x), (steps, BATCH)):
        with torch.enable_grad():
            log_worth = scores_of(tokens).clamp(max=12)
            # Poisson regression, whose best answer is the log of the expected worth.
            (log_worth.exp() * exposure[tokens].to(device) - log_worth * worth[tokens].to(device)).mean().backward()
        nn.utils.clip_grad_norm_(parameters, 1.0)
        optimizer.step()
        optimizer.zero_grad()
        schedule.step()

    weights = {
        "hidden_weight": hidden.weight / spread,
        "hidden_bias": hidden.bias - (hidden.weight / spread) @ mean,
        "score_weight": score.weight,
        "score_bias": score.bias,
    }
    return {name: weight.detach().cpu() for name, weight in weights.items()}, scores_of(sample).cpu()


def _exposure(length: int, config: NornConfig) -> Tensor:
    """How much chance each position had to be looked at from beyond the window. Query t spreads itself over t keys."""
    later_queries = (1 / torch.arange(1.0, length + 1)).flip(0).cumsum(0).flip(0)
    exposure = F.pad(later_queries[config.sliding_window :], (0, config.sliding_window))[:length]
    exposure[: config.num_sinks] = 0
    return exposure


def lifetime_shifts(log_worth: Tensor, slots: int, horizon: int) -> Tensor:
    """What turns each head's log worth into its score, such that the tokens compete for the room there is."""
    budget = MEAN_LIFETIME * slots
    shift = torch.zeros_like(log_worth[0])
    for _ in range(30):  # tokens that would stay for good count as a few turnovers of the bank
        shift += (budget / (log_worth + shift).exp().clamp(max=8 * budget).mean(0)).log()
    return shift - math.log(horizon)
