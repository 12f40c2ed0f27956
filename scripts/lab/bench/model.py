"""Times a Norn model beside its donor through plain `generate`. Each section yields rows of one contender's time."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch

from ...common.loading import speed_up
from ..tables import Row
from ..timing import relative_error, take_turns
from .generating import TimedSequence, twin_of
from .pairs import ModelPair

SHORT_PROMPT = 128
TOLERANCE = 0.25  # of logits; a trained memory and half precision move them a little, and another model wholly
BATCH_LENGTH = 32768
CPU_MEMORY = 16 * 2**30  # the memory that the largest batch must fit, where there is no GPU to ask
FLAT_FROM = 4096
ROWS = 8
TRAINED_LENGTHS = (200, 2000)
MEASURES = ("prefill", "decode", "prefill in a batch", "decode in a batch", "training step")

Sequences = dict[tuple[str, int], TimedSequence]  # by contender and prompt length


class TimingPlan(NamedTuple):
    lengths: Sequence[int]
    read_up_to: int
    rounds: int
    tokens: int
    compile: bool


def _agreement(what: str, actual: torch.Tensor, expected: torch.Tensor) -> Row:
    error = relative_error(actual, expected)
    if not error < TOLERANCE:
        raise ValueError(f"{what} differ by {error:.2g} of their size, so timing them would compare different models")
    return {"measure": "agreement", "of": what, "relative_error": error}


@torch.no_grad()
def check_outputs(pair: ModelPair) -> Row:
    if pair.norn.config.vocab_size != pair.donor.config.vocab_size:
        raise ValueError("the model and the donor have different vocabularies; pass its own donor as --donor")
    ids = TimedSequence(pair.norn, min(SHORT_PROMPT, pair.norn.config.sliding_window)).ids
    return _agreement("Norn's and the donor's logits inside the window", *(model(ids).logits for model in pair))


def _timed(
    measure: str, timers: Mapping[tuple[str, int], Callable[[], float]], rounds: int, **limit: float
) -> list[Row]:
    times = take_turns(timers, rounds, **limit)
    return [{"measure": measure, "contender": name, "length": length, **time} for (name, length), time in times.items()]


def _read(models: dict[str, Any], length: int, plan: TimingPlan, sequences: Sequences) -> Iterator[Row]:
    new = {(name, length): TimedSequence(model, length) for name, model in models.items()}
    try:
        rows = _timed("prefill", {key: sequence.prefill for key, sequence in new.items()}, plan.rounds)
    except torch.OutOfMemoryError:
        del new["donor", length]
        rows = [{"measure": "prefill", "contender": "donor", "length": length, "not_measured": "out of memory"}]
    if len(new) == 1:
        rows += _timed("prefill", {key: sequence.prefill for key, sequence in new.items()}, plan.rounds)
    sequences |= new
    yield from rows


def _add_faster(
    pair: ModelPair, sequences: Sequences, keys: Sequence[tuple[str, int]], plan: TimingPlan
) -> Iterator[Row]:
    """Norn with fast decoding, and the donor through torch.compile. Each is checked against its eager step."""
    fast = twin_of(pair.norn).enable_fast_decoding(wait=True)
    for name, length in keys:
        eager, contender = sequences[name, length], "norn fast" if name == "norn" else "donor compiled"
        if name != "norn" and not plan.compile:
            continue
        twin = eager.fast(fast) if name == "norn" else eager.compiled(plan.rounds + 2, plan.tokens)
        twin.decode(1)
        if name != "norn" and not hasattr(twin.model, "_compiled_call"):
            reason = "generate does not compile this model"
            yield {"measure": "decode", "contender": contender, "length": length, "not_measured": reason}
            continue
        eager.decode(1)
        what = f"the logits of {name} and {contender} after {length} tokens"
        yield _agreement(what, twin.first_step_logits, eager.first_step_logits)
        twin.decode(1)
        sequences[contender, length] = twin


def _decode(sequences: Sequences, plan: TimingPlan) -> list[Row]:
    timers: dict[tuple[str, int], Callable[[], float]] = {
        key: partial(sequence.decode, plan.tokens) for key, sequence in sequences.items()
    }
    return _timed("decode", timers, plan.rounds, patience=float("inf"))


def _warm_up(models: Iterable[Any]) -> None:
    for model in models:
        sequence = TimedSequence(model, SHORT_PROMPT)
        sequence.prefill()
        sequence.decode(1)


def short(pair: ModelPair, plan: TimingPlan) -> Iterator[Row]:
    sequences: Sequences = {}
    models = pair._asdict()
    if pair.donor.device.type == "cpu" and not getattr(pair.donor, "is_quantized", False):
        models["donor with Norn's matmuls"] = speed_up(twin_of(pair.donor))
    _warm_up(models.values())
    yield from _read(models, SHORT_PROMPT, plan, sequences)
    yield from _add_faster(pair, sequences, list(sequences)[:2], plan)
    yield from _decode(sequences, plan)


def long(pair: ModelPair, plan: TimingPlan) -> Iterator[Row]:
    """Each length is read from an empty cache, which is the donor's fastest way. Then all decode in turns."""
    sequences: Sequences = {}
    _warm_up(pair)
    read = [length for length in plan.lengths if length <= plan.read_up_to]
    for length in read:
        yield from _read(pair._asdict(), length, plan, sequences)
    for length in plan.lengths[len(read) :]:
        sequences["norn", length] = sequences["norn", read[-1]].moved_on(length)
    # Norn's step has one shape. The donor's is compiled anew for each length, so only for its longest.
    donor = [key for key in sequences if key[0] == "donor"]
    yield from _add_faster(pair, sequences, [*(key for key in sequences if key[0] == "norn"), *donor[-1:]], plan)
    unread = {"cache": f"not read: the cache after {read[-1]} tokens, with its positions moved on to this length"}
    yield from (row if row["length"] in read else row | unread for row in _decode(sequences, plan))


def batch(pair: ModelPair, plan: TimingPlan) -> Iterator[Row]:
    """Counted, not run: the rows whose caches fit beside the weights, from the bytes of a real cache."""
    device = pair.norn.device
    memory = torch.cuda.get_device_properties(device).total_memory if device.type == "cuda" else CPU_MEMORY
    for name, model in pair._asdict().items():
        sequence = TimedSequence(model, SHORT_PROMPT)
        sequence.prefill()
        if name == "norn" and device.type == "cuda":  # the archive stays in main memory
            row_bytes = sum(tensor.nbytes for tensor in sequence.cache.tensors().values())
        elif name == "norn":
            row_bytes = sequence.cache.nbytes
        else:
            held = sum(layer.keys.nbytes + layer.values.nbytes for layer in sequence.cache.layers)
            row_bytes = held * BATCH_LENGTH // SHORT_PROMPT
        weights = model.get_memory_footprint()
        sizes = {"memory": memory, "weights": weights, "cache_a_row": row_bytes}
        rows = max(0, (memory - weights) // row_bytes)
        yield {"measure": "largest batch", "contender": name, "length": BATCH_LENGTH, "rows": rows, "bytes": sizes}


def rows_together(pair: ModelPair, plan: TimingPlan) -> Iterator[Row]:
    """The short prompt in several rows at once. Rates are those of each row."""
    _warm_up(pair)
    sequences = {
        (name, SHORT_PROMPT): TimedSequence(model, SHORT_PROMPT, ROWS) for name, model in pair._asdict().items()
    }
    yield from _timed("prefill in a batch", {key: sequence.prefill for key, sequence in sequences.items()}, plan.rounds)
    yield from (row | {"measure": "decode in a batch"} for row in _decode(sequences, plan))


def training(pair: ModelPair, plan: TimingPlan) -> Iterator[Row]:
    for model in pair:
        TimedSequence(model, 2).train()
    for length in TRAINED_LENGTHS:
        timers = {(name, length): TimedSequence(model, length).train for name, model in pair._asdict().items()}
        yield from _timed("training step", timers, plan.rounds)


SECTIONS = {"short": short, "long": long, "batch": batch, "nf4": short, "rows": rows_together, "training": training}


def seconds_by_length(rows: Sequence[Row], measure: str) -> dict[str, dict[int, float]]:
    """For each contender; the NF4 section's carry its name."""
    curves: dict[str, dict[int, float]] = {}
    for row in rows:
        if row["measure"] == measure and "seconds" in row:
            name = row["contender"] + (" in NF4" if row["section"] == "nf4" else "")
            curves.setdefault(name, {})[row["length"]] = row["seconds"]
    return {name: dict(sorted(curve.items())) for name, curve in curves.items()}


def overtakes_at(speedups: dict[int, float]) -> int | None:
    """The shortest length from which Norn is faster at every length measured."""
    behind = max((length for length, speedup in speedups.items() if speedup <= 1), default=0)
    return min((length for length in speedups if length > behind), default=None)


def summarise(rows: Sequence[Row]) -> dict[str, Any]:
    comparisons, spreads = [], []
    for measure in MEASURES:
        curves = seconds_by_length(rows, measure)
        for name, ours in curves.items():
            if not name.startswith("norn"):
                continue
            for rival, theirs in curves.items():
                speedups = {length: theirs[length] / ours[length] for length in ours if length in theirs}
                if speedups and not rival.startswith("norn") and ("NF4" in name) == ("NF4" in rival):
                    names = {"measure": measure, "contender": name, "rival": rival}
                    comparisons.append({**names, "speedups": speedups, "overtakes_at": overtakes_at(speedups)})
            a_token = {n: time / (n if measure == "prefill" else 1) for n, time in ours.items() if n >= FLAT_FROM}
            if len(a_token) > 1:
                spread = max(a_token.values()) / min(a_token.values())
                spreads.append({"measure": measure, "contender": name, "lengths": [*a_token], "spread": spread})
    return {"comparisons": comparisons, "slowest_over_fastest_token": spreads}


def describe(row: Row) -> str:
    if row["measure"] == "agreement":
        return f"{row['section']}: {row['of']} agree to {row['relative_error']:.1e}"
    if "seconds" in row:
        figure = f"{(1 if row['measure'].startswith('decode') else row['length']) / row['seconds']:.1f} tokens/s"
    else:
        figure = row.get("not_measured") or f"{row['rows']} rows (counted)"
    note = f" ({row['cache']})" if "cache" in row else ""
    return f"{row['section']}: {row['measure']} at {row['length']} tokens, {row['contender']}: {figure}{note}"


def describe_summary(summary: dict[str, Any]) -> Iterator[str]:
    for row in summary["comparisons"]:
        ratios = ", ".join(f"{speedup:.2f}x at {length}" for length, speedup in row["speedups"].items())
        ahead = f"ahead from {row['overtakes_at']}" if row["overtakes_at"] else "does not overtake"
        yield f"{row['measure']}, {row['contender']} against {row['rival']}: {ratios}; {ahead}"
    for row in summary["slowest_over_fastest_token"]:
        span = f"from {row['lengths'][0]} to {row['lengths'][-1]}"
        yield f"{row['measure']}, {row['contender']}: the time a token varies by {row['spread'] - 1:.0%} {span}"
