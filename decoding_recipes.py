"""What is compiled for fast decoding: a block's step and the output head, with examples of their inputs.

A recipe holds a module without its weights. They are inputs of the program, which so serves all layers of a kind.
"""

from collections.abc import Callable
from copy import deepcopy
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.func import functional_call
from torch.utils._pytree import tree_flatten, tree_leaves, tree_unflatten

from .attention_norn import Entries
from .configuration_norn import NornConfig
from .decoding_programs import Example
from .layout_norn import plan_layout
from .linear_norn import LOOPED_TOKENS, CompactLinear, replace_layers
from .positions_norn import NornRotary, locate_tokens

TRACED_ROWS = 6  # not a whole number of a product's groups, or the trace might take every batch to be one


def named_tensors(module: nn.Module) -> dict[str, Tensor]:
    return dict(sorted([*module.named_parameters(), *module.named_buffers()]))


def tensors_of(tree: Any) -> list[Tensor]:
    return [leaf.contiguous() for leaf in tree_leaves(tree) if isinstance(leaf, Tensor)]


def skeleton(module: nn.Module) -> nn.Module:
    """A copy without its weights."""

    def hollow(tensor: Tensor) -> Tensor:
        shape = torch.empty_like(tensor, device="meta")
        return nn.Parameter(shape, requires_grad=False) if isinstance(tensor, nn.Parameter) else shape

    return deepcopy(module, {id(tensor): hollow(tensor) for tensor in named_tensors(module).values()})


def _with_random_weights(hollow: nn.Module, device: torch.device) -> tuple[Callable, list[Tensor]]:
    """The module as a function of its weights and its arguments, and weights under which every part matters."""
    holder, weights = nn.Sequential(hollow), []
    if device.type == "cpu":  # where a trace would not take an nn.Linear to be plain
        replace_layers(holder, lambda old: CompactLinear(old.weight, old.bias) if type(old) is nn.Linear else old)
    for name, shape in (named := named_tensors(holder[0])).items():
        spread = 1e-3 if name.endswith("scale") and shape.ndim == 1 else shape.shape[-1] ** -0.5
        if shape.is_floating_point():
            weights.append((torch.randn(shape.shape, device=device) * spread + ("norm" in name)).to(shape.dtype))
        else:
            numbers = torch.randn(shape.view(torch.int8).shape, device=device) * 40
            weights.append(numbers.clamp(-127, 127).char().view(shape.dtype))
    return lambda tensors, *args: functional_call(holder[0], dict(zip(named, tensors, strict=True)), args), weights


class HeadRecipe(NamedTuple):
    head: Any
    device: torch.device
    rows: int  # 2 for any more than one
    dtype: torch.dtype

    def examples(self) -> list[Example]:
        run, weights = _with_random_weights(self.head, self.device)
        return [
            Example(
                lambda x, *tensors: [run(tensors, x)],
                [torch.randn(rows, self.head.in_features, dtype=self.dtype, device=self.device), *weights],
                [(0,) * (rows > 1), *[()] * len(weights)],
            )
            for rows in ((1,) if self.rows == 1 else (TRACED_ROWS, 2, LOOPED_TOKENS))
        ]


class BlockRecipe(NamedTuple):
    config: NornConfig
    block: Any
    device: torch.device
    rows: int  # 2 for any more than one
    length: int
    dtype: torch.dtype
    undoable: bool

    def examples(self) -> list[Example]:
        run, weights = _with_random_weights(self.block, self.device)
        rotary, many = NornRotary(self.config, self.block.attending).to(self.device), self.rows > 1
        full = 2 * (rotary.window + rotary.bank_size) + 2
        # Traced on a state that is all window and all in use, a program would take every state to be.
        traced = full if rotary.bank_size else max(rotary.window - self.length - 1, 1)
        cases = [(TRACED_ROWS if many else 1, traced, 0), (1 + many, 1, 0), *((1 + 2 * many, full, n) for n in (3, -1))]
        return [self._example(run, weights, rotary, *case) for case in cases]

    def _example(
        self, run: Callable, weights: list[Tensor], rotary: NornRotary, rows: int, position: int, more_slots: int
    ) -> Example:
        with self.device:
            hidden = torch.randn(rows, self.length, self.config.hidden_size, dtype=self.dtype)
            mask = torch.ones(rows, self.length, dtype=torch.bool)
            tokens = locate_tokens((position - torch.arange(rows)).clamp(min=0), self.length, mask, None, fresh=False)
        layout = plan_layout(rotary, tokens._replace(uniform=True), self.dtype, True, self.undoable)
        state = run(weights, hidden, layout._replace(undoable=True) if self.length > 1 else layout, None)[1]
        state = state._replace(before=())
        if (entries := state.attention) is not None:
            size = entries.keys.shape[2] + (more_slots if self.block.self_attn.scorer else 0)
            entries = entries.join(entries).span(0, size)
            entries = Entries(*map(Tensor.contiguous, entries))
            keys, values = torch.randn_like(entries.keys), torch.randn_like(entries.values)
            state = state._replace(
                attention=Entries(keys, values, torch.randint_like(entries.priority, position << 31))
            )
        leaves, structure = tree_flatten((hidden, layout, state))
        inputs = tensors_of(leaves)

        def step(*tensors: Tensor) -> list[Tensor]:
            given = iter(tensors)
            arguments = tree_unflatten(
                [next(given) if isinstance(each, Tensor) else each for each in leaves], structure
            )
            out, after = run(list(given), *arguments)
            return tensors_of((out, after.before))

        widths = {id(tensor): 2 for tensor in state.attention or ()}
        if layout.step is not None:
            widths |= {id(bias): 3 for bias in (layout.step.window_bias, layout.step.bank and layout.step.bank.visible)}
        varying = [
            (0,) * (rows > 1 and leaf is not getattr(layout.step, "heads", None))
            + ((widths[id(leaf)],) if id(leaf) in widths else ())
            for leaf in leaves
            if isinstance(leaf, Tensor)
        ]
        return Example(step, [*(each.clone() for each in inputs), *weights], [*varying, *[()] * len(weights)])


def block_recipe(config: NornConfig, block: nn.Module, *shape: Any) -> BlockRecipe:
    return BlockRecipe(config, skeleton(block), next(block.parameters()).device, *shape)


def head_recipe(head: nn.Module, *shape: Any) -> HeadRecipe:
    return HeadRecipe(skeleton(head), next(head.parameters()).device, *shape)
