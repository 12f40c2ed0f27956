"""Reads many conversations in one pass, as a tree: what they begin with in common, a picture above all, is read once.

Inside its window a converted model is its donor, so the pass needs only attention and the MLPs. A far question stands
behind a long text, whose cache was computed once: it costs little more than a near one.
"""

from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from ...cache_norn import LayerState, NornCache
from ...layout_norn import uncached_layout
from ...modeling_norn import NornForCausalLM
from ...positions_norn import bank_positions, share_beyond_window

BLOCK = 64  # queries that attend together, to the keys that any of them can see


class Branch(NamedTuple):
    ids: list[int]  # a negative id, -1 - n, stands for row n of the pictures' tokens
    answer_start: int
    far_start: int | None = None  # the tokens from here on stand behind the long text


class Tree(NamedTuple):
    ids: Tensor  # [N], the far tokens last
    depths: Tensor  # [N] positions in a token's own conversation
    far: Tensor  # [N]
    visible: Tensor  # [N, N] each token's ancestors, and itself
    askers: Tensor  # [A] the tokens that predict a token of an answer
    answers: Tensor  # [A]


class Filler(NamedTuple):
    """A long text as the next token meets it, with the window's keys turned to the bank's positions."""

    layers: list[tuple[Tensor, Tensor, LayerState]]  # keys and values [1, heads, tokens, width], and the memories
    gap: int  # how far it moves the far tokens
    fade_in: float


def grow(branches: Sequence[Branch]) -> Tree:
    nodes: dict[tuple[int, int, bool], int] = {}  # by parent, id and whether it is far
    predictions: dict[tuple[int, int], None] = {}
    for ids, answer_start, far_start in branches:
        node = -1
        for depth, token in enumerate(ids[:-1]):
            node = nodes.setdefault((node, token, far_start is not None and depth >= far_start), len(nodes))
            if depth + 1 >= answer_start:
                predictions[node, ids[depth + 1]] = None
    visible = torch.eye(len(nodes), dtype=torch.bool)
    for (parent, _, _), node in nodes.items():
        if parent >= 0:
            visible[node] |= visible[parent]
    _, tokens, far = torch.tensor(list(nodes)).T
    askers, answers = torch.tensor(list(predictions), dtype=torch.long).view(-1, 2).T
    order = far.argsort(stable=True)
    visible = visible[order][:, order]
    return Tree(tokens[order], visible.sum(1) - 1, far[order].bool(), visible, order.argsort()[askers], answers)


@torch.no_grad()
def as_filler(model: NornForCausalLM, cache: NornCache, far_start: int) -> Filler:
    """Leaves out the bank's `far_start` earliest tokens, since the tree's own stand in their place.

    Those keep their true positions, as they do in the bank if half of `slot_span` covers them.
    """
    window, length = model.config.sliding_window, cache.get_seq_length()
    place = window + int(bank_positions(torch.tensor(length - window), model.config.slot_span))
    turn = model.model.rotary_emb(torch.tensor([[place - length]], device=model.device), model.dtype, scaled=False)
    layers = []
    for index, state in enumerate(cache.clone().layers):
        positions = cache.kept_positions(index)
        ring, later = state.attention.span(0, window), positions.argsort(2)[..., (positions[0, 0] < 0).sum() :]
        seen = ring._replace(keys=turn(ring.keys)).join(state.attention.span(window).take(later[..., far_start:]))
        layers.append((seen.keys, seen.values, state))
    return Filler(layers, place - far_start, float(share_beyond_window(torch.tensor(length), window)))


def answer_logits(model: NornForCausalLM, tree: Tree, pictures: Tensor, filler: Filler | None) -> Tensor:
    """[A, vocabulary]. `pictures` is [rows, hidden]."""
    backbone, ids = model.model, tree.ids.to(model.device)
    embeds = backbone.embed_tokens(ids.clamp(min=0))
    embeds = embeds.index_put((ids < 0,), pictures[-1 - ids[ids < 0]].to(embeds))
    return model.lm_head(backbone.norm(_read(backbone, embeds[None], tree, filler)[0, tree.askers]))


def _read(backbone: Any, hidden: Tensor, tree: Tree, filler: Filler | None) -> Tensor:
    positions, near = tree.depths + tree.far * (filler.gap if filler else 0), int((~tree.far).sum())
    visible = tree.visible.to(hidden.device)
    masks = [mask for part in visible.tensor_split([near]) if len(part) for mask in part.split(BLOCK)]
    blocks = [(mask.any(0).nonzero()[:, 0], mask[:, mask.any(0)]) for mask in masks]

    def attend(text: tuple[Tensor, ...], q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        attended = []
        for number, (rows, (seen, mask)) in enumerate(zip(q.split([*map(len, masks)], 2), blocks, strict=True)):
            keys, values = k.index_select(2, seen), v.index_select(2, seen)
            if text and number * BLOCK >= near:
                keys, values = torch.cat([keys, text[0]], 2), torch.cat([values, text[1]], 2)
                mask = F.pad(mask, (0, text[0].shape[2]), value=True)
            attended.append(F.scaled_dot_product_attention(rows, keys, values, mask, enable_gqa=True))
        return torch.cat(attended, 2)

    layout = uncached_layout(backbone.rotary_emb, positions[None].to(hidden.device), hidden.dtype)
    if filler:  # the far questions pass through a memory one after another, which is near enough
        far = tree.far[None].to(hidden.device)
        layout = layout._replace(mask=far, fade_in=(filler.fade_in * far[..., None]).to(hidden.dtype))
    for index, layer in enumerate(backbone.layers):
        text, state = (filler.layers[index][:2], filler.layers[index][2]) if filler else ((), None)
        hidden = layer(hidden, layout._replace(attend=partial(attend, text)), state)[0]
    return hidden
