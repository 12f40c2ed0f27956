"""Fast decoding: the model's own blocks, compiled one kind at a time, and on a GPU replayed as one CUDA graph."""

from collections import OrderedDict
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_map_only

from .attention_norn import Entries, Overwritten
from .cache_norn import LayerState, NornCache
from .configuration_norn import NornConfig
from .decoding_programs import Program, Programs, can_compile
from .decoding_recipes import block_recipe, head_recipe, named_tensors, tensors_of
from .kernels_norn import with_fallback
from .layout_norn import Layout, StepsAhead
from .linear_norn import LOOPED_TOKENS, TOKENS_A_LOOP, CompactLinear, is_bare, linear, make_compact
from .memory_layer import MemoryState
from .positions_norn import Call

STEP_TOKENS = TOKENS_A_LOOP  # the most that one row reads in a compiled call: a token and its draft
GRAPHS = 4  # kept, each for the addresses of one cache
COMPILED_MODULES = (f"{__package__}.", "torch.nn.", "transformers.activations", "transformers.models.qwen3_5.")
UNSEEN_BY_BLOCKS = ("_name_or_path", "donor", "weights_id", "slot_shares", "auto_map", "transformers_version")


def enable_fast_decoding(model: Any, wait: bool = False) -> Any:
    """Makes a model for inference decode faster, and returns it. See docs/generating.md.

    Its blocks are compiled in the background, once for each shape of model, and it decodes eagerly until then. With
    `wait`, a step waits for them instead.
    """
    backbone = model.eval().get_decoder()
    if not backbone.config.has_block_options:  # those decide on the host what to run
        backbone.fast_decoder = FastDecoder(wait)
    # Only compiled code gains from bf16, but any gains from leaving bitsandbytes' own int8 products.
    if getattr(model, "is_loaded_in_8bit", False) or (backbone.fast_decoder is not None and can_compile()):
        make_compact(model)
    return model


class Weights(NamedTuple):
    """A module as its program takes it."""

    module: Any
    tensors: list[Tensor]
    kind: str | None  # the same for modules that one program serves; None for one that stays eager
    is_bare: bool  # nothing in it is hooked or offloaded


def _weights_of(module: Any, settings: str) -> Weights:
    named = named_tensors(module)
    are_own = all(type(each).__module__.startswith(COMPILED_MODULES) for each in module.modules())
    bare = all(map(is_bare, module.modules()))
    are_plain = all(type(each) in (Tensor, nn.Parameter) and each.is_contiguous() for each in named.values())
    devices = {tensor.device for tensor in named.values()}
    shapes = [(name, each.shape, each.dtype) for name, each in named.items()]
    is_local = hasattr(module, "attending") and module.attending.is_local
    kind = repr((settings, is_local, shapes, devices))
    compiles = are_own and bare and are_plain and len(devices) == 1 and devices.pop().type in ("cpu", "cuda")
    return Weights(module, list(named.values()), kind if compiles else None, bare)


class FastDecoder:
    def __init__(self, wait: bool) -> None:
        self.programs, self.compiles = Programs(wait), can_compile()
        self._weights: dict[nn.Module, Weights] = {}
        self._graphs: OrderedDict[tuple, Graph | None] = OrderedDict()  # None after a first step, which warms up
        self._stream: Any = None
        self._planner = StepsAhead()

    def __reduce__(self) -> tuple:
        return FastDecoder, (self.programs.wait,)

    def forget(self) -> None:
        """Every prompt calls this, so that a model which has been moved, hooked or given an adapter is seen afresh."""
        self._weights.clear()
        self._graphs.clear()
        self._planner = StepsAhead()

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
            read = partial(read, blocks=partial(self._blocks, backbone.config, layers), planner=self._planner)
        # A replay overwrites its last outputs, which a cache that can still be cropped is holding.
        if not (call.hidden.is_cuda and is_whole and not cache.past and all(weights.is_bare for weights in layers)):
            return read(call)
        return self._replayed(read, call, cache, undoable)

    def _replayed(self, read: Callable[[Call], Any], call: Call, cache: NornCache, undoable: bool) -> Any:
        shapes = tuple(None if tensor is None else (tensor.shape, tensor.dtype) for tensor in call)
        key = (addresses := _addresses(cache)), shapes, undoable, torch.is_inference_mode_enabled()
        self._stream = self._stream or torch.cuda.Stream(call.hidden.device)
        if key not in self._graphs:
            reading = _on_stream(self._stream, partial(read, call))  # libraries set themselves up for each stream
            if _addresses(cache) == addresses:  # a step that replaces a tensor cannot be replayed
                self._graphs[key] = None
            if len(self._graphs) > GRAPHS:
                self._graphs.popitem(last=False)
            return reading
        self._graphs.move_to_end(key)
        if self._graphs[key] is None:
            self._graphs[key] = with_fallback("A CUDA graph", Graph, lambda *_: None, self._stream, read, call)
        return (self._graphs[key] or read)(call)

    def _blocks(
        self, config: NornConfig, layers: list[Weights], hidden: Tensor, layouts: list[Layout]
    ) -> list[Callable]:
        """What stands for each layer in this step."""
        shape = min(len(hidden), 2), hidden.shape[1], hidden.dtype, layouts[0].undoable
        planned = {key: tensors_of(layout) for key, layout in {id(layout): layout for layout in layouts}.items()}
        programs: dict[str | None, Program | None] = {
            kind: self.programs.find((kind, *shape), hidden.device, partial(block_recipe, config, module, *shape))
            for kind, module in {weights.kind: weights.module for weights in layers if weights.kind}.items()
        }
        return [
            partial(_run_block, program, planned[id(layout)], weights)
            if (program := programs.get(weights.kind))
            else weights.module
            for weights, layout in zip(layers, layouts, strict=True)
        ]

    def project(self, head: nn.Module, config: NornConfig, hidden: Tensor) -> Tensor:
        """`head(hidden)`. BLAS on a GPU needs no help with a layer that is not compact."""
        tokens, weights = hidden.flatten(0, -2), self._weights_of(head, config)
        helps = (hidden.is_cpu or type(head) is CompactLinear) and 0 < len(tokens) <= LOOPED_TOKENS
        if self.compiles and helps and weights.kind and hidden.device == weights.tensors[0].device:
            shape = min(len(tokens), 2), hidden.dtype
            if program := self.programs.find((weights.kind, *shape), hidden.device, partial(head_recipe, head, *shape)):
                return program([tokens.contiguous(), *weights.tensors])[0].unflatten(0, hidden.shape[:-1])
        return linear(head, hidden)


def _run_block(
    program: Program, planned: list[Tensor], weights: Weights, hidden: Tensor, layout: Layout, state: LayerState
) -> tuple[Tensor, LayerState]:
    held = [*(state.attention or ()), *([] if state.remarks is None else [state.remarks])]
    held += [*(state.memory or ()), *(state.second_memory or ()), *(state.recurrent or ())]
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
            state.memory and MemoryState(take(), take()),
            state.second_memory and MemoryState(take(), take()),
            state.recurrent and MemoryState(take(), take()),
        )
        for _ in range(hidden.shape[1])
    )
    return hidden, state._replace(before=tuple(before))


def _addresses(cache: NornCache) -> tuple[int, ...]:
    return tuple(tensor.data_ptr() for tensor in cache.tensors().values())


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
        self.graph, self.call = torch.cuda.CUDAGraph(), tree_map_only(Tensor, Tensor.clone, call)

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
