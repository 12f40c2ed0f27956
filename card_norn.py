"""Keeps a converted model's card true once the donor's weights have been trained."""

import re
from collections.abc import Mapping

import torch
from torch import Tensor

ADDED_PARTS = re.compile(r"memory\.|scorer\.|holograms\.|spelling\.|vision\.")
SAMPLES = 256  # of each tensor
CLAIMS = {
    rb"\s+For the first \d+ tokens it gives the donor's logits\.": b"",
    rb"The donor's weights are unchanged\.": b"It has been fine-tuned since, so its weights are no longer the donor's.",
}


def sample_donor_weights(weights: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Enough to tell later whether they were trained."""
    return {
        name: tensor.detach().flatten()[:: tensor.numel() // SAMPLES | 1].to("cpu", copy=True)
        for name, tensor in weights.items()
        if type(tensor.data) is Tensor and not tensor.is_meta and not ADDED_PARTS.search(name)  # not shards
    }


def true_card(card: bytes, loaded: Mapping[str, Tensor], weights: Mapping[str, Tensor]) -> bytes:
    """`loaded` is the sample that was taken when the card was read."""
    now = sample_donor_weights(weights)
    if not all(torch.equal(loaded[name].to(now[name].dtype), now[name]) for name in loaded.keys() & now.keys()):
        for claim, truth in CLAIMS.items():
            card = re.sub(claim, truth, card)
    return card
