"""Reads many conversations in one pass, as a tree: what they begin with in common, a picture above all, is read once.

Inside its window a converted model is its donor, so the pass needs only attention and the MLPs. A far question stands
behind a long text, whose keys and values were computed once: it costs no more than a near one.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from ...positions_norn import Rotation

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
    """A text as later tokens meet it: for each layer, unrotated keys and values [1, heads, tokens, width]."""

    layers: list[tuple[Tensor, Tensor]]
    positions: Tensor
    gap: int  # how far it moves the far tokens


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


def answer_logits(model: Any, tree: Tree, pictures: Tensor, filler: Filler | None) -> Tensor:
    """[A, vocabulary]. `pictures` is [rows, hidden]."""
    backbone, ids = model.model, tree.ids.to(model.device)
    embeds = backbone.embed_tokens(ids.clamp(min=0))
    embeds = embeds.index_put((ids < 0,), pictures[-1 - ids[ids < 0]].to(embeds))
    hidden, _ = _read(backbone, embeds, tree, filler)
    return model.lm_head(backbone.norm(hidden[tree.askers]))


@torch.no_grad()
def read_filler(model: Any, ids: list[int]) -> list[tuple[Tensor, Tensor]]:
    tree = grow([Branch([*ids, 0], answer_start=len(ids) + 1)])
    return _read(model.model, model.model.embed_tokens(tree.ids.to(model.device)), tree, None)[1]


def _read(backbone: Any, hidden: Tensor, tree: Tree, filler: Filler | None) -> tuple[Tensor, list[Any]]:
    def rotation(positions: Tensor) -> Rotation:
        return backbone.rotary_emb(positions[None].to(hidden.device), hidden.dtype)

    visible, positions = tree.visible, tree.depths
    key_positions = positions
    if filler:
        visible = torch.cat([visible, tree.far[:, None].expand(-1, len(filler.positions))], 1)
        positions = positions + tree.far * filler.gap
        key_positions = torch.cat([positions, filler.positions])
    near = int((~tree.far).sum())
    sizes = [len(rows) for part in (visible[:near], visible[near:]) if len(part) for rows in part.split(BLOCK)]
    masks = visible.to(hidden.device).split(sizes)
    blocks = [(mask.any(0).nonzero()[:, 0], mask[:, mask.any(0)]) for mask in masks]
    turn_queries, turn_keys, kept = rotation(positions), rotation(key_positions), []
    hidden = hidden[None]
    for index, layer in enumerate(backbone.layers):
        q, k, v = layer.self_attn.project(layer.input_layernorm(hidden))
        kept.append((k, v))
        if filler:
            k, v = (torch.cat(pair, 2) for pair in zip((k, v), filler.layers[index], strict=True))
        k = turn_keys(k)
        attended = [
            F.scaled_dot_product_attention(
                rows, k.index_select(2, keys), v.index_select(2, keys), mask, enable_gqa=True
            )
            for rows, (keys, mask) in zip(turn_queries(q).split(sizes, 2), blocks, strict=True)
        ]
        hidden = hidden + layer.self_attn.o_proj(torch.cat(attended, 2).transpose(1, 2).flatten(2))
        hidden = hidden + layer.mlp(layer.post_attention_layernorm(hidden))
    return hidden[0], kept
