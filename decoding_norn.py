"""Fast decoding: the model's own blocks, compiled one kind at a time, and on a GPU replayed as one CUDA graph.

A block's weights are inputs of its program, so that one program serves all layers of a kind.
"""

from collections import OrderedDict
from collections.abc import Callable
from copy import deepcopy
from functools import partial
from importlib import import_module
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.func import functional_call
from torch.utils._pytree import tree_flatten, tree_leaves, tree_unflatten

from .attention_norn import Entries, Overwritten
from .cache_norn import LayerState, NornCache
from .compiled_norn import Example, Program, Programs, can_compile
from .configuration_norn import NornConfig
from .kernels_norn import with_fallback
from .layout_norn import Layout, plan_layout
from .linear_norn import LOOPED_TOKENS, TOKENS_A_LOOP, CompactLinear, is_bare, is_plain_on_cpu, linear
from .memory_layer import MemoryState
from .positions_norn import Call, NornRotary, locate_tokens

STEP_TOKENS = TOKENS_A_LOOP  # the most that one row reads in a compiled call: a token and its draft
GRAPHS = 4  # kept, each for the addresses of one cache
TRACED_ROWS = 6
OWN_MODULES = (f"{__package__}.", "torch.nn.", "transformers.activations")
UNSEEN_BY_BLOCKS = ("_name_or_path", "donor", "weights_id", "slot_shares", "auto_map", "transformers_version")


def enable_fast_decoding(model: Any, wait: bool = False) -> Any:
    """Makes a model for inference decode several times as fast, and returns it. See docs/generating.md.

    Its blocks are compiled in the background, once for each shape of model, and it decodes eagerly until then. With
    `wait`, a step waits for them instead.
    """
    backbone = model.eval().get_decoder()
    if not backbone.config.has_block_options:  # those decide on the host what to run
        backbone.fast_decoder = FastDecoder(wait)
    in_8_bits = getattr(model, "is_loaded_in_8bit", False)
    if in_8_bits or (backbone.fast_decoder is not None and can_compile()):  # only compiled code gains from bf16
        _replace_layers(model, partial(_compacted, in_8_bits=in_8_bits))
    return model


def _replace_layers(model: nn.Module, replacement: Callable[[Any], nn.Module]) -> None:
    for parent in list(model.modules()):
        for name, layer in parent.named_children():
            if isinstance(layer, nn.Linear) and is_bare(layer):
                setattr(parent, name, replacement(layer))


@torch.no_grad()
def _compacted(layer: Any, in_8_bits: bool) -> nn.Module:
    """A step takes as long as reading the weights, so they are kept in the fewest bits that hold them exactly."""
    weight = layer.weight
    if hasattr(weight, "SCB"):  # bitsandbytes' int8, with each row's largest magnitude
        return CompactLinear(weight.data, layer.bias, (layer.state.SCB if weight.SCB is None else weight.SCB) / 127)
    if in_8_bits and type(layer) is nn.Linear:  # the output head, which bitsandbytes leaves because it may be tied
        # transformers would take an import statement to mean that the model needs bitsandbytes.
        numbers, largest, _ = import_module("bitsandbytes.functional").int8_vectorwise_quant(weight.half())
        return CompactLinear(numbers, layer.bias, largest / 127)
    if is_plain_on_cpu(layer) and weight.dtype == torch.float32 and torch.equal(narrow := weight.bfloat16(), weight):
        return CompactLinear(narrow, layer.bias)
    return layer


class Weights(NamedTuple):
    """A module as its program takes it."""

    module: Any
    tensors: list[Tensor]
    kind: str | None  # the same for modules that one program serves; None for one that stays eager
    is_bare: bool  # nothing in it is hooked or offloaded


def _weights_of(module: nn.Module, settings: str) -> Weights:
    named = _named_tensors(module)
    are_own = all(type(each).__module__.startswith(OWN_MODULES) for each in module.modules())
    bare = all(map(is_bare, module.modules()))
    are_plain = all(type(each) in (Tensor, nn.Parameter) and each.is_contiguous() for each in named.values())
    devices = {tensor.device for tensor in named.values()}
    kind = repr((settings, [(name, each.shape, each.dtype) for name, each in named.items()], devices))
    compiles = are_own and bare and are_plain and len(devices) == 1 and devices.pop().type in ("cpu", "cuda")
    return Weights(module, list(named.values()), kind if compiles else None, bare)


def _named_tensors(module: nn.Module) -> dict[str, Tensor]:
    return dict(sorted([*module.named_parameters(), *module.named_buffers()]))


class FastDecoder:
    def __init__(self, wait: bool) -> None:
        self.programs, self.compiles = Programs(wait), can_compile()
        self._weights: dict[nn.Module, Weights] = {}
        self._graphs: OrderedDict[tuple, Graph | None] = OrderedDict()  # None after a first step, which warms up
        self._stream: Any = None

    def __reduce__(self) -> tuple:
        return FastDecoder, (self.programs.wait,)

    def forget(self) -> None:
        """Every prompt calls this, so that a model which has been moved, hooked or given an adapter is seen afresh."""
        self._weights.clear()

    def _weights_of(self, module: nn.Module, config: NornConfig) -> Weights:
        if module not in self._weights:
            settings = {name: value for name, value in vars(config).items() if name not in UNSEEN_BY_BLOCKS}
            self._weights[module] = _weights_of(module, repr(sorted(settings.items())))
        return self._weights[module]

    def read(self, backbone: Any, call: Call, cache: NornCache, undoable: bool, is_whole: bool) -> Any:
        """As `backbone.read`, for up to STEP_TOKENS a row. They are a whole call of the model, or part of one."""
        rows, length, _ = call.hidden.shape
        layers = [self._weights_of(layer, backbone.config) for layer in backbone.layers]
        fits = rows * length <= LOOPED_TOKENS or not call.hidden.is_cpu
        read = partial(backbone.read, cache=cache, undoable=undoable)
        if self.compiles and fits and any(weights.kind for weights in layers):
            if call.mask is None:
                call = call._replace(mask=call.hidden.new_ones(rows, length, dtype=torch.bool))
            read = partial(read, blocks=partial(self._blocks, backbone.config, layers))
        # A replay overwrites its last outputs, which a cache that can still be cropped is holding.
        if not (call.hidden.is_cuda and is_whole and not cache.past and all(weights.is_bare for weights in layers)):
            return read(call)
        key = (
            *(None if tensor is None else (tensor.shape, tensor.dtype) for tensor in call),
            undoable,
            torch.is_inference_mode_enabled(),
            *(tensor.data_ptr() for tensor in cache.tensors().values()),
            *(tensor.data_ptr() for weights in layers for tensor in weights.tensors),
        )
        return self._replayed(key, read, call)

    def _replayed(self, key: tuple, read: Callable[[Call], Any], call: Call) -> Any:
        self._stream = self._stream or torch.cuda.Stream(call.hidden.device)
        if key not in self._graphs:
            self._graphs[key] = None
            if len(self._graphs) > GRAPHS:
                self._graphs.popitem(last=False)
            return _on_stream(self._stream, partial(read, call))  # libraries set themselves up for each stream
        self._graphs.move_to_end(key)
        if self._graphs[key] is None:
            self._graphs[key] = with_fallback("A CUDA graph", Graph, lambda *_: None, self._stream, read, call)
        return (self._graphs[key] or read)(call)

    def _blocks(self, config: NornConfig, layers: list[Weights], hidden: Tensor, layout: Layout) -> list[Callable]:
        """What stands for each layer in this step."""
        shape, planned = (min(len(hidden), 2), hidden.shape[1], hidden.dtype, layout.undoable), _tensors_of(layout)
        programs = {
            kind: self.programs.find((kind, *shape), hidden.device, partial(_block_recipe, config, module, *shape))
            for kind, module in {weights.kind: weights.module for weights in layers if weights.kind}.items()
        }
        return [
            partial(_run_block, program, planned, weights)
            if (program := programs.get(weights.kind))
            else weights.module  # type: ignore[arg-type]
            for weights in layers
        ]

    def project(self, head: nn.Module, config: NornConfig, hidden: Tensor) -> Tensor:
        """`head(hidden)`. BLAS on a GPU needs no help with a layer that is not compact."""
        tokens, weights = hidden.flatten(0, -2), self._weights_of(head, config)
        helps = (hidden.is_cpu or type(head) is CompactLinear) and 0 < len(tokens) <= LOOPED_TOKENS
        if self.compiles and helps and weights.kind and hidden.device == weights.tensors[0].device:
            shape = min(len(tokens), 2), hidden.dtype
            recipe = lambda: HeadRecipe(_skeleton(head), hidden.device, *shape)  # noqa: E731
            if program := self.programs.find((weights.kind, *shape), hidden.device, recipe):
                return program([tokens.contiguous(), *weights.tensors])[0].unflatten(0, hidden.shape[:-1])
        return linear(head, hidden)


def _tensors_of(tree: Any) -> list[Tensor]:
    return [leaf.contiguous() for leaf in tree_leaves(tree) if isinstance(leaf, Tensor)]


def _run_block(
    program: Program, planned: list[Tensor], weights: Weights, hidden: Tensor, layout: Layout, state: LayerState
) -> tuple[Tensor, LayerState]:
    held = [*(state.attention or ()), *([] if state.remarks is None else [state.remarks])]
    held += [*(state.memory or ()), *(state.second_memory or ())]
    # A program checks nothing, and trusts its inputs to be as they were traced.
    if not all(map(Tensor.is_contiguous, held)) or (state.attention and state.attention.keys.dtype != hidden.dtype):
        return weights.module(hidden, layout, state)
    hidden, *overwritten = program([hidden.contiguous(), *planned, *held, *weights.tensors])
    if not overwritten:
        return hidden, state
    take = partial(next, iter(overwritten))
    before = (
        LayerState(
            state.attention and Overwritten(take(), Entries(take(), take(), take()), take()),
            None,
            *(memory and MemoryState(take(), take()) for memory in (state.memory, state.second_memory)),
        )
        for _ in range(hidden.shape[1])
    )
    return hidden, state._replace(before=tuple(before))


def _on_stream(stream: torch.cuda.Stream, work: Callable[[], Any]) -> Any:
    stream.wait_stream(current := torch.cuda.current_stream(stream.device))
    try:
        with torch.cuda.stream(stream):
            return work()
    finally:
        current.wait_stream(stream)


class Graph:
    """One step's launches, which are replayed on new inputs. Capturing it runs nothing."""

    def __init__(self, stream: torch.cuda.Stream, read: Callable[[Call], Any], call: Call) -> None:
        self.graph, self.call = torch.cuda.CUDAGraph(), Call(*(each if each is None else each.clone() for each in call))

        def capture() -> Any:  # torch.cuda.graph would also collect garbage and empty the allocator's cache
            self.graph.capture_begin(capture_error_mode="thread_local")
            try:
                return read(self.call)
            finally:
                self.graph.capture_end()

        self.reading = _on_stream(stream, capture)

    def __call__(self, call: Call) -> Any:
        for fixed, given in zip(self.call, call, strict=True):
            if fixed is not None and given is not None:
                fixed.copy_(given)
        self.graph.replay()
        return self.reading._replace(hidden=self.reading.hidden.clone())


def _skeleton(module: nn.Module) -> nn.Module:
    """A copy without its weights."""

    def hollow(tensor: Tensor) -> Tensor:
        shape = torch.empty_like(tensor, device="meta")
        return nn.Parameter(shape, requires_grad=False) if isinstance(tensor, nn.Parameter) else shape

    return deepcopy(module, {id(tensor): hollow(tensor) for tensor in _named_tensors(module).values()})


def _with_random_weights(skeleton: nn.Module, device: torch.device) -> tuple[Callable, list[Tensor]]:
    """The module as a function of its weights and its arguments, and weights under which every part matters."""
    holder, weights = nn.Sequential(skeleton), []
    if device.type == "cpu":  # where a trace would not take an nn.Linear to be plain
        _replace_layers(holder, lambda old: CompactLinear(old.weight, old.bias) if type(old) is nn.Linear else old)
    for name, shape in (named := _named_tensors(holder[0])).items():
        spread = 40 if shape.dtype == torch.int8 else 1e-3 if name.endswith("scale") else shape.shape[-1] ** -0.5
        drawn = torch.randn(shape.shape, device=device) * spread + ("norm" in name)
        weights.append(drawn.clamp(-127, 127).to(shape.dtype))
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
    block: nn.Module
    device: torch.device
    rows: int  # 2 for any more than one
    length: int
    dtype: torch.dtype
    undoable: bool

    def examples(self) -> list[Example]:
        run, weights = _with_random_weights(self.block, self.device)
        full, many = 2 * (self.config.sliding_window + self.config.largest_bank) + 2, self.rows > 1
        cases = [(TRACED_ROWS if many else 1, full, 0), (1 + many, 1, 0), (3 if many else 1, full, 3)]
        return [self._example(run, weights, *case) for case in cases]

    def _example(self, run: Callable, weights: list[Tensor], rows: int, position: int, more_slots: int) -> Example:
        with self.device:
            hidden = torch.randn(rows, self.length, self.config.hidden_size, dtype=self.dtype)
            mask, rotary = torch.ones(rows, self.length, dtype=torch.bool), NornRotary(self.config).to(self.device)
            tokens = locate_tokens(torch.arange(rows) + position, self.length, mask, None, fresh=False)
        layout = plan_layout(rotary, tokens._replace(uniform=True), self.dtype, True, self.undoable)
        state = run(weights, hidden, layout._replace(undoable=True) if self.length > 1 else layout, None)[1]
        state = state._replace(before=())
        if (entries := state.attention) is not None:
            entries = entries.join(entries.span(0, more_slots if self.config.num_slots else 0))
            drawn = (torch.randn_like(tensor) for tensor in entries[:2])
            state = state._replace(attention=Entries(*drawn, torch.randint_like(entries.priority, position << 31)))
        leaves, structure = tree_flatten((hidden, layout, state))
        inputs = _tensors_of(leaves)

        def step(*tensors: Tensor) -> list[Tensor]:
            given = iter(tensors)
            arguments = tree_unflatten(
                [next(given) if isinstance(each, Tensor) else each for each in leaves], structure
            )
            out, after = run(list(given), *arguments)
            return _tensors_of((out, after.before))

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


def _block_recipe(config: NornConfig, block: nn.Module, *shape: Any) -> BlockRecipe:
    return BlockRecipe(config, _skeleton(block), next(block.parameters()).device, *shape)
