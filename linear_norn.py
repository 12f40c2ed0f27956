"""The fastest way to do each matmul, and a layer that keeps its weights in fewer bits than its activations.

`linear` is a function and not a subclass, since quantisers replace only modules whose type is exactly nn.Linear.
Shapes: N tokens, K input features.
"""

import math
from collections.abc import Callable
from functools import partial, reduce
from importlib import import_module
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from .kernels_norn import in_memory, with_fallback
from .linear_nf4 import in_nibble_lanes, unpacked, words_and_largest

FEW_TOKENS = 8  # up to here, a product is limited by reading the weights
SPLIT_FROM = 2**17  # weights; a smaller matrix is not worth a second thread
SEVERAL_TOKENS = 4  # with fewer, converting or rearranging the weights costs more than it saves
LOOPED_TOKENS = 16  # up to here, a compiled loop beats BLAS
TOKENS_A_LOOP = 4  # that share each weight as it is loaded; the sums of more would not fit AVX2's registers
STREAMS = 4  # parts of a matrix that one token's loop reads side by side; a core fetches one alone more slowly
WIDENED = 2**21  # weights at a time, so that the copy stays in the CPU's cache
TOKEN_GROUP = 32  # oneDNN keeps most of a megabyte for each shape that it meets, so it is shown few
EMULATED = {  # widening is right anywhere, so a torch that cannot say is taken to emulate
    dtype
    for dtype, name in ((torch.bfloat16, "bf16"), (torch.float16, "fp16"))
    if torch.backends.mkldnn.is_available() and not getattr(torch.ops.mkldnn, f"_is_mkldnn_{name}_supported", bool)()
}
# With AVX-512 on an AMD CPU, oneDNN is twice as fast as the BLAS that torch uses for fp32.
WIDE_VECTORS = torch.backends.mkldnn.is_available() and torch.backends.cpu.get_cpu_capability() == "AVX512"
BY_ONEDNN = {torch.float32, torch.bfloat16} if WIDE_VECTORS else set()
ONLY_GENERATES = "enable_fast_decoding() made this model's weights compact, so it can only generate; load it again to"


class CompactLinear(nn.Linear):
    """Its weights are bf16 under fp32 activations, int8 with a `scale` for each row, or NF4 with one for each block.

    On a CPU, int8 and NF4 weights are kept several to an int32, as the compiled product loads them.
    """

    bias: Any
    scale: Tensor | None

    def __init__(self, weight: Tensor, bias: nn.Parameter | None, scale: Tensor | None = None) -> None:
        super().__init__(weight.shape[1] * (8 if _is_nf4(scale) else 1), len(weight), bias=False, device="meta")
        if weight.dtype == torch.int8 and weight.is_cpu and self.in_features % 4 == 0:
            weight = weight.view(torch.int32)
        self.weight, self.bias, self.training = nn.Parameter(weight, requires_grad=False), bias, False
        self.register_buffer("scale", scale, persistent=False)

    def forward(self, x: Tensor, any_layout: bool = False) -> Tensor:
        if self.training:
            raise ValueError(f"{ONLY_GENERATES} train it")
        if _is_looped(x):
            out = _looped_product(x, self.weight, self.scale)
        elif x.is_cpu:
            out = _widened_product(x, self.weight, self.scale, any_layout)
        else:
            out = F.linear(x, _widen(self.weight, self.scale, x.dtype))
        return out if self.bias is None else out + self.bias.to(out.dtype)


def _is_nf4(scale: Tensor | None) -> bool:
    return scale is not None and scale.ndim == 2


def is_plain_on_cpu(layer: nn.Module) -> bool:
    """An nn.Linear that nothing has quantised, offloaded or hooked."""
    return (
        type(layer) is nn.Linear and type(weight := layer.weight) is nn.Parameter and weight.is_cpu and is_bare(layer)
    )


def make_compact(model: nn.Module) -> None:
    """A step takes as long as reading the weights, so they are kept in the fewest bits that hold them exactly."""
    replace_layers(model, partial(_compacted, in_8_bits=getattr(model, "is_loaded_in_8bit", False)))


@torch.no_grad()
def _compacted(layer: Any, in_8_bits: bool) -> nn.Module:
    weight = layer.weight
    if hasattr(weight, "SCB"):  # bitsandbytes' int8, with each row's largest magnitude
        return CompactLinear(weight.data, layer.bias, (layer.state.SCB if weight.SCB is None else weight.SCB) / 127)
    if (nf4 := words_and_largest(layer)) is not None:
        return CompactLinear(nf4[0], layer.bias, nf4[1])
    if in_8_bits and type(layer) is nn.Linear:  # the output head, which bitsandbytes leaves because it may be tied
        # transformers would take an import statement to mean that the model needs bitsandbytes.
        numbers, largest, _ = import_module("bitsandbytes.functional").int8_vectorwise_quant(weight.half())
        return CompactLinear(numbers, layer.bias, largest / 127)
    if is_plain_on_cpu(layer) and weight.dtype == torch.float32 and torch.equal(narrow := weight.bfloat16(), weight):
        return CompactLinear(narrow, layer.bias)
    return layer


def replace_layers(model: nn.Module, replacement: Callable[[Any], nn.Module]) -> None:
    for parent in list(model.modules()):
        for name, layer in parent.named_children():
            if isinstance(layer, nn.Linear) and is_bare(layer):
                setattr(parent, name, replacement(layer))


def is_bare(module: nn.Module) -> bool:
    """Whether calling it runs its class's `forward` and nothing else."""
    try:
        hooked = module._forward_hooks or module._forward_pre_hooks or nn.modules.module._has_any_global_hook()
    except AttributeError:  # torch keeps these private
        return False
    return not hooked and "forward" not in vars(module)  # as accelerate's offloading sets it


def linear(layer: Any, x: Tensor, any_layout: bool = False) -> Tensor:
    """`layer(x)`. With `any_layout`, the result may lie in memory feature by feature, which BLAS writes faster."""
    if type(layer) is CompactLinear:
        return layer(x, any_layout)
    if torch.is_grad_enabled() or not is_plain_on_cpu(layer) or torch.is_autocast_enabled("cpu"):
        return layer(x)
    return cpu_product(x, layer.weight, layer.bias, any_layout)


def cpu_product(x: Tensor, weight: Tensor, bias: Tensor | None = None, any_layout: bool = False) -> Tensor:
    rows, width = weight.shape
    tokens = x.numel() // width
    if _is_looped(x):
        out = _looped_product(x, weight)
    elif tokens >= SEVERAL_TOKENS and x.dtype in EMULATED:
        out = _widened_product(x, weight, None, any_layout)
    elif tokens >= SEVERAL_TOKENS and x.dtype in BY_ONEDNN and not torch.compiler.is_compiling():
        flat = x.reshape(tokens, width)
        if tokens > FEW_TOKENS and tokens % TOKEN_GROUP:
            flat = F.pad(flat, (0, 0, 0, -tokens % TOKEN_GROUP))
        out = with_fallback("oneDNN's linear kernel", _by_onednn, F.linear, flat, weight, bias)
        return out[:tokens].view(*x.shape[:-1], rows)
    elif 0 < tokens <= FEW_TOKENS and x.dtype == torch.float32 and (parts := _parts(rows, width)) > 1:
        # BLAS reads the matrix of so thin a product on one thread. As a batch of slices, every thread reads one.
        columns = x.reshape(1, tokens, width).mT.expand(parts, -1, -1)
        out = torch.bmm(weight.reshape(parts, -1, width), columns)
        out = (out if tokens == 1 else out.view(rows, tokens).T.contiguous()).view(*x.shape[:-1], rows)
    elif any_layout and tokens > FEW_TOKENS and x.dtype == torch.float32:
        out = (weight @ x.flatten(0, -2).T).T.unflatten(0, x.shape[:-1])
    else:
        return F.linear(x, weight, bias)
    return out if bias is None else out + bias


def _by_onednn(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    return torch.ops.mkldnn._linear_pointwise(x, weight, bias, "none", [], "")


def _parts(rows: int, width: int) -> int:
    return 1 if rows * width < SPLIT_FROM else math.gcd(rows, 1 << (torch.get_num_threads() - 1).bit_length())


def _widen(weight: Tensor, scale: Tensor | None, dtype: torch.dtype) -> Tensor:
    if scale is None:
        return weight.to(dtype)
    return (
        unpacked(weight, scale, dtype) if _is_nf4(scale) else weight.view(torch.int8).to(dtype).mul_(scale.unsqueeze(1))
    )


def _widened_product(x: Tensor, weight: Tensor, scale: Tensor | None, any_layout: bool) -> Tensor:
    wide, rows, outs = x.float() if x.dtype in EMULATED else x, -(-WIDENED // x.shape[-1]), []
    for start in range(0, len(weight), rows):
        part = _widen(weight[start : start + rows], None if scale is None else scale[start : start + rows], wide.dtype)
        out = F.linear(wide, part) if torch.is_grad_enabled() else cpu_product(wide, part, None, any_layout)
        outs.append(out.to(x.dtype))
    return outs[0] if len(outs) == 1 else torch.cat(outs, -1)


def _is_looped(x: Tensor) -> bool:
    return torch.compiler.is_compiling() and x.numel() <= LOOPED_TOKENS * x.shape[-1]


def _looped_product(x: Tensor, weight: Tensor, scale: Tensor | None = None) -> Tensor:
    """Sums that compile to one loop over the weights, on every thread. It reads them as stored, and adds in fp32."""
    flat = x.flatten(0, -2).float()
    tokens = flat.shape[0]
    group = 1 if tokens == 1 else TOKENS_A_LOOP
    flat = flat[torch.arange((tokens + group - 1) // group * group, device=x.device).clamp(max=tokens - 1)]
    streams = math.gcd(len(weight), STREAMS) if group == 1 and weight.is_cpu and not _is_nf4(scale) else 1
    lanes, inputs, offset = [weight.float()], flat[:, None], None
    if scale is not None and _is_nf4(scale):
        values, laid_out = in_nibble_lanes(weight, scale, flat)
        lanes, inputs, scale = [values], laid_out[:, None], None
    elif weight.dtype == torch.int32:
        lanes, inputs, offset = _in_byte_lanes(weight, flat)
    sums = [
        reduce(torch.add, (lane[:, None] * token[:, i] for i, lane in enumerate(part))).sum([*range(2, inputs.ndim)])
        for token in in_memory(inputs).unflatten(0, (-1, group)).unbind(1)
        for part in zip(*(lane.chunk(streams) for lane in lanes), strict=True)
    ]
    out = (torch.cat(sums) if group == 1 else torch.stack(sums, -1).flatten(1)).T
    out = out if offset is None else out - offset
    return (out if scale is None else out * scale)[:tokens].to(x.dtype).contiguous().view(*x.shape[:-1], -1)


def _in_byte_lanes(weight: Tensor, x: Tensor) -> tuple[list[Tensor], Tensor, Tensor]:
    """The compiler loads int8 slowly, so four weights are loaded as one int32, and masks take them apart.

    Byte i then counts 256^i times, and the three lower ones are read as unsigned, 128 too high. Returns those lanes,
    the inputs [N, 4, K / 4] that they meet, and the excess [N, 1] of their products.
    """
    words, inputs = weight ^ 0x808080, x.unflatten(1, (-1, 4)).unbind(2)
    lanes = [(words & mask).float() for mask in (0xFF, 0xFF00, 0xFF0000, -0x1000000)]
    excess = 128 * (inputs[0] + inputs[1] + inputs[2]).sum(1, keepdim=True)
    return lanes, torch.stack([each / 256**i for i, each in enumerate(inputs)], 1), excess
