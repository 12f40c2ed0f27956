"""The scan built from other libraries' kernels. Each peer maps q, k, v, retention and scale to the reads."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from ....titans_hrr_layer import titans_hrr
from ....titans_hrr_scan import chunked, loop, pack, scan, unit, unpack

COMPILED_PIECE = 128  # tokens a call: torch.compile unrolls the loop over chunks

Scan = Callable[..., Tensor]
Recurrence = Callable[[Tensor, Tensor], Tensor]  # complex writes [B, T, H, R, F] and retention [B, T, H] to states


class Form(NamedTuple):
    heads: int
    width: int
    copies: int = 1
    unit_keys: bool = False
    packed: bool = False  # whether inputs and reads are packed spectra, as in the layer

    def blank_state(self, q: Tensor) -> Tensor:
        return q.new_zeros(len(q), self.heads, 2, self.copies, self.width // 2 + 1, dtype=torch.float32)


def norn(form: Form, *inputs: Tensor) -> Tensor:
    q, k, v, retention, scale = inputs
    if form.packed:
        return scan(q, k, v, retention, scale, form.blank_state(q), form.unit_keys, False)[0]
    return titans_hrr(q, k, v, retention, scale)[0]


def around_recurrence(recurrence: Recurrence, form: Form, *inputs: Tensor) -> Tensor:
    """Binds, runs a library's first-order recurrence on every lane, and reads."""
    *vectors, retention, scale = inputs
    query, key, value = ((unpack if form.packed else torch.fft.rfft)(x.float()) for x in vectors)
    if form.unit_keys:
        query, key = unit(query), unit(key)
    bins = value.shape[-1]
    query, key = (
        z.unsqueeze(3) if form.copies == 1 else torch.cat([z, z[..., : form.copies - 1]], -1).unfold(-1, bins, 1)
        for z in (query, key)
    )
    states = recurrence(key * (value * scale.unsqueeze(-1)).unsqueeze(3), retention)
    reads = states[:, :-1] * query[:, 1:].conj()
    reads = reads.squeeze(3) if form.copies == 1 else reads.sum(3)
    y = pack(reads, form.width) if form.packed else torch.fft.irfft(reads, form.width)
    return F.pad(y.to(vectors[0].dtype), (0, 0, 0, 0, 1, 0))


def around_own_path(path: Callable, piece: int | None, form: Form, *inputs: Tensor) -> Tensor:
    *vectors, retention, scale = inputs
    if not form.packed:
        vectors = [pack(torch.fft.rfft(x.float()), form.width) for x in vectors]
    state, reads = form.blank_state(scale), []
    for part in zip(*(x.split(piece or scale.shape[1], 1) for x in (*vectors, retention, scale)), strict=True):
        read, state = path(*(x.contiguous() for x in part), state, form.unit_keys)
        reads.append(read)
    y = torch.cat(reads, 1)
    return (y if form.packed else torch.fft.irfft(unpack(y), form.width)).to(inputs[0].dtype)


def _real_lanes(writes: Tensor, gate: Tensor) -> tuple[Tensor, Tensor]:
    planes = torch.view_as_real(writes)
    return planes.flatten(2), gate[..., None, None, None].expand_as(planes).flatten(2)


def hgrn(kernel: Callable, writes: Tensor, retention: Tensor) -> Tensor:
    states, _ = kernel(*_real_lanes(writes, retention.log()))
    return torch.view_as_complex(states.reshape(*writes.shape, 2))


def time_last_real(kernel: Callable, writes: Tensor, retention: Tensor) -> Tensor:
    tokens, gates = (x.mT.contiguous() for x in _real_lanes(writes, retention))
    return torch.view_as_complex(kernel(gates, tokens).mT.contiguous().view(*writes.shape, 2))


def time_last_complex(kernel: Callable, writes: Tensor, retention: Tensor) -> Tensor:
    gates = retention.to(writes.dtype)[..., None, None].expand_as(writes)
    states = kernel(*(x.movedim(1, -1).contiguous().flatten(1, 3) for x in (gates, writes)))
    return states.unflatten(1, writes.shape[2:]).movedim(-1, 1)


def _warp_scan(gates: Tensor, tokens: Tensor) -> Tensor:
    from accelerated_scan.warp import scan  # built with nvcc on import; without nvcc this peer alone fails

    return scan(gates, tokens)


def library_recurrences(gpu: bool) -> dict[str, Recurrence]:
    if not gpu:
        from accelerated_scan import ref

        return {"accelerated-scan (reference)": partial(time_last_real, ref.scan)}

    from accelerated_scan import complex as triton_scan
    from fla.ops.hgrn import chunk_hgrn, fused_recurrent_hgrn

    return {
        "fla chunk_hgrn": partial(hgrn, chunk_hgrn),
        "fla fused_recurrent_hgrn": partial(hgrn, fused_recurrent_hgrn),
        "accelerated-scan (Triton)": partial(time_last_complex, triton_scan.scan),
        "accelerated-scan (CUDA)": partial(time_last_real, _warp_scan),
    }


def peers(gpu: bool, compile: bool) -> dict[str, Scan]:
    runs: dict[str, Scan] = {name: partial(around_recurrence, run) for name, run in library_recurrences(gpu).items()}
    if compile:
        compiled = torch.compile(chunked, dynamic=False)
        runs["compiled chunked path"] = partial(around_own_path, compiled, COMPILED_PIECE)
    return {**runs, "plain loop": partial(around_own_path, loop, None)}
