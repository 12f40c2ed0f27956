"""Unitary Muon: each matrix moves along the orthogonal factor of its momentum."""

from collections import defaultdict

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

MOMENTUM, DECAY = 0.98, 0.05
SHARPENINGS = 24  # each lifts a small singular value by 15 / 8, so those from about 1e-6 of the norm reach 1
CLEANINGS = 2  # each returns to 0 what rounding noise has grown to


def polar(matrices: Tensor) -> Tensor:
    """U V^T of the SVD of each of [..., rows, columns], with zero singular values dropped. In fp32."""
    if matrices.shape[-2] < matrices.shape[-1]:
        return polar(matrices.mT).mT
    x = matrices.float()
    x = x / x.abs().amax((-2, -1), keepdim=True).clamp(min=torch.finfo(x.dtype).tiny)  # so that the norm is in range
    x = x / x.norm(dim=(-2, -1), keepdim=True).clamp(min=1)
    identity = torch.eye(x.shape[-1], device=x.device)
    for a, b, c in [(15 / 8, -10 / 8, 3 / 8)] * SHARPENINGS + [(0, 5 / 2, -3 / 2)] * CLEANINGS:
        gram = x.mT @ x
        x = x @ (a * identity + b * gram + c * gram @ gram)
    return x


class UnitaryMuon(torch.optim.AdamW):
    """The weights of linear layers take Muon's steps. Embeddings, the head and all the rest take AdamW's."""

    def __init__(self, model: PreTrainedModel, rate: float) -> None:
        head = model.get_output_embeddings()
        linear = {module.weight for module in model.modules() if isinstance(module, nn.Linear) and module is not head}
        trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
        groups = [
            {"params": [parameter for parameter in trained if (parameter in linear) == muon], "muon": muon}
            for muon in (False, True)
        ]
        super().__init__(groups, rate, betas=(0.9, 0.95), weight_decay=0.0)

    @torch.no_grad()
    def step(self, closure: None = None) -> None:  # type: ignore[override]
        adam, muon = self.param_groups
        self.param_groups = [adam]
        try:
            super().step()
        finally:
            self.param_groups = [adam, muon]

        by_shape = defaultdict(list)
        for weight in muon["params"]:
            if weight.grad is not None:
                momentum = self.state[weight].setdefault("momentum", torch.zeros_like(weight, dtype=torch.float32))
                self.state[weight].setdefault("step", torch.zeros(()))  # AdamW looks for one when it loads a state
                by_shape[weight.shape, weight.device].append((weight, momentum.mul_(MOMENTUM).add_(weight.grad)))
        for (shape, _), pairs in by_shape.items():
            weights, momenta = zip(*pairs, strict=True)
            for weight, direction in zip(weights, polar(torch.stack(momenta)), strict=True):
                weight.mul_(1 - DECAY * muon["lr"]).sub_(direction, alpha=muon["lr"] * 0.2 * max(shape) ** 0.5)
