"""Reads a call's arguments: checks them, cuts a long input into chunks, and finds its documents and system turns."""

from itertools import pairwise

import torch
from torch import Tensor, nn

from .configuration_norn import NornConfig
from .positions_norn import Tokens, count_since

Inputs = dict[str, Tensor | None]


def pad_left(rows: list[list[int]], device: torch.device, pad: int = 0, width: int = 0) -> tuple[Tensor, Tensor]:
    """Input ids and their attention mask, at least `width` wide."""
    width = max(width, *map(len, rows))
    padded = torch.tensor([[-1] * (width - len(row)) + row for row in rows], device=device)
    return padded.where(padded >= 0, pad), (padded >= 0).long()


def split_inputs(inputs: Inputs, size: int, last_at_least: int) -> list[Inputs]:
    if size < 1:
        raise ValueError(f"prefill_chunk_size must be at least 1, not {size}")
    tokens = inputs["inputs_embeds"] if inputs["input_ids"] is None else inputs["input_ids"]
    if tokens is None or tokens.shape[1] <= max(size, last_at_least):
        return [inputs]
    # Counted from the end, since a mask may also cover the tokens that the cache has read.
    edges = [*range(-tokens.shape[1], -last_at_least + 1, size), None]
    return [
        {name: None if tensor is None else tensor[:, start:stop] for name, tensor in inputs.items()}
        for start, stop in pairwise(edges)
    ]


def mask_and_starts(
    hidden: Tensor, mask: Tensor | None, position_ids: Tensor | None
) -> tuple[Tensor | None, Tensor | None]:
    """Which tokens [B, T] are real, and which start a document."""
    rows, length, _ = hidden.shape
    if length == 0:
        raise ValueError("the input has no tokens")
    if mask is not None:
        if mask.ndim != 2 or mask.shape[1] < length:
            raise ValueError(f"attention_mask must be [rows, at least {length} tokens], not {list(mask.shape)}")
        mask = mask[:, -length:].to(hidden.device, torch.bool)
    starts = None
    if position_ids is not None:
        starts = (position_ids.to(hidden.device) == 0).expand(rows, length)
        starts = starts if mask is None else starts & mask
        if length == 1 and not torch.compiler.is_compiling() and not starts.any():
            starts = None
    return mask, starts


def find_system_turn(config: NornConfig, ids: Tensor, tokens: Tokens, closed: Tensor) -> Tensor:
    """Which tokens [B, T] are in a system turn that opens their document. Sets in `closed` [B] where it is over."""
    opening, positions = config.system_start_ids or [], tokens.positions
    strays = torch.zeros_like(ids, dtype=torch.bool)
    for position, token in enumerate(opening):
        strays |= (positions == position) & (ids != token)
    closes = strays | ((ids == config.system_end_id) & (positions >= len(opening)))
    closings = count_since(closes if tokens.mask is None else closes & tokens.mask, tokens.starts, closed.long())
    closed.copy_(closings[:, -1] > 0)
    return (closings[:, :-1] == 0) & ~strays


@torch.no_grad()
def marker_ids(config: NornConfig, embedding: nn.Module, embeds: Tensor) -> Tensor:
    """The ids of the tokens that mark a system turn, recognised by their embeddings; -1 elsewhere."""
    ids = torch.full(embeds.shape[:2], -1, device=embeds.device)
    for marker in {*(config.system_start_ids or ()), config.system_end_id} - {None}:
        token = ids.new_tensor([marker])
        ids = token.where((embeds == embedding(token).to(embeds)).all(-1), ids)
    return ids
