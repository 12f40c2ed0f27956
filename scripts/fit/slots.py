"""Fits one layer's slot scorer: what the donor's attention will want from a token, and whether it is a remark."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ...configuration_norn import NornConfig
from ...positions_norn import LOOK_AHEAD
from ...scorer_norn import SlotScorer

QUERY_BLOCK = 128
BATCH = 512
# A remark's lifetime, in multiples of the slots, when this share of ordinary tokens looks more like a remark than it.
REMARK_LIFETIMES = {0.04: 0.5, 0.01: 18}
MEAN_LIFETIME = 4  # of a head's own part, in multiples of the slots


def attend_and_tally(q: Tensor, k: Tensor, v: Tensor, window: int) -> tuple[Tensor, Tensor]:
    """The donor's attention for one sequence, from rotated [heads, T, D] inputs, and each token's worth [T, H].

    Worth is the attention that a token gets from beyond the window. Each weight is squared: thinly spread attention
    changes little when some of it is lost, and a sharp look back cannot be replaced.
    """
    heads, length, width = k.shape
    q = q.unflatten(0, (heads, -1)) * width**-0.5
    future = q.new_ones(QUERY_BLOCK, QUERY_BLOCK, dtype=torch.bool).triu(1)
    out, worth = torch.empty_like(q), q.new_zeros(heads, length)
    for start in range(0, length, QUERY_BLOCK):
        stop = min(start + QUERY_BLOCK, length)
        logits = (q[:, :, start:stop].flatten(1, 2) @ k[:, :stop].mT).unflatten(1, (-1, stop - start))
        logits[..., start:].masked_fill_(future[: stop - start, : stop - start], -math.inf)
        weights = logits.softmax(-1)
        out[:, :, start:stop] = (weights.flatten(1, 2) @ v[:, :stop]).unflatten(1, (-1, stop - start))
        if stop > window:
            worth[:, : stop - window] += weights[..., : stop - window].square_().sum(1).tril_(start - window).sum(1)
    return out.flatten(0, 1), worth.T


def fit_scorer(scorer: SlotScorer, config: NornConfig, x: Tensor, worth: Tensor, planted: Tensor, steps: int) -> None:
    """`x` is [sequences, T, hidden], `worth` [sequences, T, H] and `planted` [sequences, T]."""
    device, (sequences, length, _) = scorer.hidden_weight.device, x.shape
    exposure = _exposure(length, config).repeat(sequences)[:, None] * ~planted.flatten()[:, None]
    x, worth, planted = x.flatten(0, 1), worth.flatten(0, 1) * (exposure > 0), planted.flatten()
    sample = torch.randperm(len(x))[:32768]
    worth = worth.clamp(max=worth[sample].quantile(0.9995, dim=0))  # a few tokens act as sinks and take nearly all
    worth = worth * (exposure.sum() / worth.sum(0).clamp(min=1e-30))
    mean, spread = x[sample].mean(0).to(device), x[sample].std(0).clamp(min=1e-6).to(device)

    hidden = nn.Linear(config.hidden_size, config.scorer_size, device=device)
    score = nn.Linear(config.scorer_size, config.num_key_value_heads + 1, device=device)

    def scores_of(tokens: Tensor) -> Tensor:
        return score(F.silu(hidden((x[tokens].to(device) - mean) / spread)))

    parameters = [*hidden.parameters(), *score.parameters()]
    rate = 0.1 * config.hidden_size**-0.5
    optimizer = torch.optim.AdamW(parameters, min(rate, 0.01), weight_decay=0.3, fused=True)
    schedule = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: min((step + 1) / 30, 1 - step / steps))
    for tokens in torch.randint(len(x), (steps, BATCH)):
        with torch.enable_grad():
            scores = scores_of(tokens)
            log_worth, remark = scores[:, :-1].clamp(max=12), scores[:, -1]
            # Poisson regression, whose best answer is the log of the expected worth.
            worth_loss = (log_worth.exp() * exposure[tokens].to(device) - log_worth * worth[tokens].to(device)).mean()
            (0.1 * worth_loss + F.binary_cross_entropy_with_logits(remark, planted[tokens].to(remark))).backward()
        nn.utils.clip_grad_norm_(parameters, 0.3)
        optimizer.step()
        optimizer.zero_grad()
        schedule.step()

    with torch.no_grad():
        scores = torch.cat([scores_of(tokens) for tokens in torch.arange(len(x)).split(4096)]).cpu()
        shift = _head_shifts(scores[sample[~planted[sample]], :-1], scorer.slots) - math.log(config.slot_horizon)
        scorer.hidden_weight.copy_(hidden.weight / spread)
        scorer.hidden_bias.copy_(hidden.bias - scorer.hidden_weight @ mean)
        scorer.score_weight.copy_(score.weight)
        scorer.score_bias.copy_(score.bias + F.pad(shift, (0, 1)).to(device))
        weight, bias = _fit_look_ahead(scores[:, -1], planted, config, scorer.slots)
        scorer.remark.weight.copy_(weight)
        scorer.remark.bias.copy_(bias - math.log(config.slot_horizon))


def _exposure(length: int, config: NornConfig) -> Tensor:
    """How much chance each position had to be looked at from beyond the window. Query t spreads itself over t keys."""
    later_queries = (1 / torch.arange(1.0, length + 1)).flip(0).cumsum(0).flip(0)
    exposure = F.pad(later_queries[config.sliding_window :], (0, config.sliding_window))[:length]
    exposure[: config.num_sinks] = 0
    return exposure


def _head_shifts(log_worth: Tensor, slots: int) -> Tensor:
    """What turns each head's log worth into a log lifetime, such that the tokens compete for the room there is."""
    budget = MEAN_LIFETIME * slots
    shift = torch.zeros_like(log_worth[0])
    for _ in range(30):  # tokens that would stay for good count as a few turnovers of the bank
        shift += (budget / (log_worth + shift).exp().clamp(max=8 * budget).mean(0)).log()
    return shift


def _fit_look_ahead(remarks: Tensor, planted: Tensor, config: NornConfig, slots: int) -> tuple[Tensor, Tensor]:
    """The weights and bias that give a log lifetime from the remark scores of a token and of those after it."""
    offsets = torch.arange(LOOK_AHEAD).clamp(max=config.sliding_window - 1)
    ahead = torch.arange(len(remarks) - LOOK_AHEAD)[:, None] + offsets
    inputs, labels = F.pad(remarks[ahead], (0, 1), value=1.0).double(), planted[ahead]
    weight = inputs.new_zeros(LOOK_AHEAD + 1)
    for _ in range(10):  # logistic regression by Newton's method, damped for a set that it could separate
        chance = (inputs @ weight).sigmoid()
        curvature = inputs.T @ (inputs * (chance * (1 - chance))[:, None]) + 10 * torch.eye(len(weight))
        weight -= torch.linalg.solve(curvature, inputs.T @ (chance - labels[:, 0].double()) + 10 * weight)

    (common, short), (rare, long) = REMARK_LIFETIMES.items()
    ordinary = (inputs @ weight)[~labels.any(1)].sort(descending=True).values
    low, high = ordinary[int(common * len(ordinary))], ordinary[int(rare * len(ordinary))]
    gain = math.log(long / short) / (high - low).clamp(min=0.1)
    return gain * weight[:-1], gain * (weight[-1] - low) + math.log(short * slots)
