"""Times the scan beside its peers, on the same inputs, once their outputs and gradients agree."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from itertools import product

import torch
from torch import Tensor

from ....titans_hrr_scan import scan
from ..tables import Row
from ..timing import relative_error, saved_bytes, steady_timer, take_turns
from .scan_peers import Form, Scan, norn

PUBLISHED = Form(heads=16, width=256)
LONGEST_LOOP = 4096
SHORTEST_FOR_BANDWIDTH = 4096
STEPS_A_GRAPH = 100
CHECKED_TOKENS = 128  # at each end


def random_inputs(form: Form, batch: int, length: int, device: torch.device, dtype: torch.dtype) -> list[Tensor]:
    torch.manual_seed(0)
    vectors = [torch.randn(batch, length, form.heads, form.width, device=device, dtype=dtype) for _ in range(3)]
    forgetting, scale = torch.rand(2, batch, length, form.heads, device=device)
    return [*vectors, 1 - 0.02 * forgetting, scale]


def _run_pass(run: Scan, form: Form, inputs: list[Tensor], backward: bool) -> Sequence[Tensor]:
    with torch.set_grad_enabled(backward):
        y = run(form, *inputs)
        return (y, *torch.autograd.grad(y, inputs, inputs[2].detach().to(y.dtype))) if backward else (y,)


def _ends(tensors: Sequence[Tensor]) -> list[Tensor]:
    return [torch.cat([x[:, :CHECKED_TOKENS], x[:, -CHECKED_TOKENS:]], 1).detach() for x in tensors]


def _reason_to_skip(name: str, form: Form, batch: int, length: int) -> str | None:
    if name == "plain loop" and length > LONGEST_LOOP:
        return f"not run past {LONGEST_LOOP} tokens"
    lanes = 2 * form.heads * form.copies * (form.width // 2 + 1)
    if name.startswith("accelerated-scan") and batch * length * lanes >= 2**31:
        return "past its 32-bit offsets"
    return None


def compare(form: Form, inputs: list[Tensor], peers: dict[str, Scan], backward: bool, rounds: int) -> Row:
    device, tolerance = inputs[0].device, 1e-3 if inputs[0].dtype == torch.float32 else 5e-2
    inputs = [x.detach().requires_grad_(backward) for x in inputs]
    works = {name: partial(_run_pass, run, form, inputs, backward) for name, run in {"norn": norn, **peers}.items()}
    ours, errors, left_out = _ends(works["norn"]()), {}, {}
    for name in peers:
        if reason := _reason_to_skip(name, form, *inputs[0].shape[:2]):
            left_out[name] = reason
            continue
        try:
            errors[name] = max(map(relative_error, ours, _ends(works[name]()), strict=True))
        except (RuntimeError, OSError) as error:  # out of memory, a length it does not take, or no compiler
            left_out[name] = f"{type(error).__name__}: {str(error).strip().splitlines()[0][:120]}"
    disagreeing = [name for name, error in errors.items() if not error < tolerance]
    agreeing = [name for name in errors if name not in disagreeing]
    times = take_turns({name: steady_timer(works[name], device) for name in ("norn", *agreeing)}, rounds, patience=2)
    row = {"times": times, "relative_errors": errors, "disagreeing": disagreeing, "left_out": left_out}
    if not agreeing:
        return row
    fastest = min(agreeing, key=lambda name: times[name]["seconds"])
    return {**row, "fastest_peer": fastest, "speedup": times[fastest]["seconds"] / times["norn"]["seconds"]}


def bandwidth(form: Form, inputs: list[Tensor], rounds: int) -> Row:
    """The forward pass beside a copy of the same bytes: q, k and v read once, and y written once."""
    source = torch.cat(inputs[:2])
    works = {"norn": partial(norn, form, *inputs), "copy": partial(torch.empty_like(source).copy_, source)}
    for work in works.values():
        work()
    times = take_turns({name: steady_timer(work, source.device) for name, work in works.items()}, rounds)
    share = times["copy"]["seconds"] / times["norn"]["seconds"]
    return {"bytes": 2 * source.nbytes, "times": times, "share_of_copy_bandwidth": share}


def one_step(form: Form, inputs: list[Tensor], rounds: int) -> Row:
    """On a GPU, the time is that of a step among others in a CUDA graph."""
    q, k, v, retention, scale = inputs
    work = partial(scan, q, k, v, retention, scale, form.blank_state(q), form.unit_keys, True)
    work()
    if not q.is_cuda:
        return {"times": take_turns({"norn": steady_timer(work, q.device)}, rounds)}
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        work()
        torch.cuda.synchronize(q.device)
    launches = sum(event.device_type.name == "CUDA" for event in profile.events() or ())
    with torch.cuda.device(q.device), torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        for _ in range(STEPS_A_GRAPH):
            work()
    replay = steady_timer(graph.replay, q.device)
    return {"times": take_turns({"norn": lambda: replay() / STEPS_A_GRAPH}, rounds), "launches": launches}


def kept_for_backward(form: Form, inputs: list[Tensor]) -> Row:
    leaves = [x.detach().requires_grad_() for x in inputs]
    return {"input_bytes": sum(x.nbytes for x in inputs), "saved_bytes": saved_bytes(partial(norn, form, *leaves))}


def run(
    forms: dict[str, Form],
    peers: dict[str, Scan],
    batches: Sequence[int],
    lengths: Sequence[int],
    device: torch.device,
    dtype: torch.dtype,
    rounds: int,
) -> Iterator[Row]:
    def measured(case: Row, form: Form, measure: Callable[[Form, list[Tensor]], Row]) -> Row:
        try:
            return case | measure(form, random_inputs(form, case["batch"], case["length"], device, dtype))
        except torch.OutOfMemoryError:
            return case | {"not_measured": "out of memory"}

    for (name, form), batch in product(forms.items(), batches):
        torch.compiler.reset()  # or the compiled peer would reach the limit on recompilations, and run eagerly
        packed, case = form._replace(packed=True), {"form": name, "batch": batch}
        for length, (measure, backward) in product(lengths, [("forward", False), ("forward and backward", True)]):
            rivals = partial(compare, peers=peers, backward=backward, rounds=rounds)
            yield measured(case | {"length": length, "measure": measure}, form, rivals)
        for length in lengths:
            if form.copies == 1 and length >= SHORTEST_FOR_BANDWIDTH:
                against_copy = partial(bandwidth, rounds=rounds)
                yield measured(case | {"length": length, "measure": "bandwidth"}, packed, against_copy)
        yield measured(case | {"length": 1, "measure": "step"}, packed, partial(one_step, rounds=rounds))
        middle = lengths[len(lengths) // 2]
        yield measured(case | {"length": middle, "measure": "kept for backward"}, packed, kept_for_backward)


def describe(row: Row) -> str:
    parts = [row["not_measured"]] if "not_measured" in row else []
    if "times" in row:
        parts.append(f"{row['times']['norn']['seconds'] * 1e3:.4g} ms")
    if "speedup" in row:
        parts.append(f"{row['speedup']:.2f}x the speed of {row['fastest_peer']}")
    if "share_of_copy_bandwidth" in row:
        parts.append(f"{row['share_of_copy_bandwidth']:.0%} of copy bandwidth")
    if "launches" in row:
        parts.append(f"launches: {row['launches']}")
    if "saved_bytes" in row:
        parts.append(f"{row['saved_bytes'] / row['input_bytes']:.2f}x the inputs' bytes")
    parts += [f"{name} DISAGREES" for name in row.get("disagreeing", ())]
    parts += [f"{name} left out ({reason})" for name, reason in row.get("left_out", {}).items()]
    return f"{row['form']}, batch {row['batch']}, {row['length']} tokens, {row['measure']}: {'; '.join(parts)}"
