"""Runs the speed benchmarks, and prints, saves and draws each row as it comes."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import chain
from typing import Any, NamedTuple

import torch

from ...common.loading import pick_device, pick_dtype
from ..provenance import command, hardware, stamp
from ..results import Results
from ..tables import Row
from . import kernel, model
from .pairs import ModelPair, load_pair, preset_config, random_pair
from .plots import plot_kernel, plot_model
from .scan_peers import Form, peers


@dataclass(kw_only=True)
class KernelOptions:
    lengths: Sequence[int] | None
    batches: Sequence[int] | None
    rounds: int
    compile: bool
    device: str
    dtype: str


def report_kernel(converted: Form, options: KernelOptions, results: Results) -> None:
    place = pick_device(options.device)
    precision, gpu = pick_dtype(options.dtype, place), place.type == "cuda"
    lengths = options.lengths or ([64, 512, 4096, 16384, 65536] if gpu else [64, 512, 4096])
    batches = options.batches or ([1, 8] if gpu else [1])
    forms = {"converted": converted, "published": kernel.PUBLISHED}
    setting = {"device": str(place), "dtype": str(precision), "forms": {n: form._asdict() for n, form in forms.items()}}
    rows = []
    with torch.cuda.device(place if gpu else -1):  # the peers launch on the current GPU
        for row in kernel.run(forms, peers(gpu, options.compile), batches, lengths, place, precision, options.rounds):
            print(kernel.describe(row), flush=True)
            rows.append(row)
            results.write({**setting, "rows": rows})
    results.draw(plot_kernel, rows)
    if disagreeing := sorted({name for row in rows for name in row.get("disagreeing", ())}):
        raise ValueError(f"Norn's scan disagrees with {', '.join(disagreeing)}; those cases have no comparison")


class TimedModel(NamedTuple):
    """What `norn bench model` times: a model, or a preset."""

    model: str | None
    preset: str | None
    donor: str | None
    device: str
    dtype: str

    def load(self, four_bit: bool) -> ModelPair:
        if self.model:
            return load_pair(self.model, self.donor, self.device, self.dtype, four_bit)
        return random_pair(preset_config(str(self.preset)), self.device, self.dtype, four_bit)

    def setting(self) -> dict[str, Any]:
        place = pick_device(self.device)
        resolved = self._replace(device=str(place), dtype=str(pick_dtype(self.dtype, place)))
        return {"subject": resolved._asdict(), "hardware": hardware()}


def plan_for(
    device: str, lengths: Sequence[int] | None, read_up_to: int | None, *, rounds: int, tokens: int, compile: bool
) -> model.TimingPlan:
    cpu = pick_device(device).type == "cpu"
    lengths = lengths or ([512, 1024, 2048, 4096, 8192, 32768, 131072] if cpu else [1024, 4096, 16384, 65536, 131072])
    read_up_to = read_up_to or (32768 if cpu else 65536)
    if lengths[0] > read_up_to:
        raise ValueError(f"--lengths needs one that is read, of at most --read-up-to {read_up_to}")
    return model.TimingPlan(lengths, read_up_to, rounds, tokens, compile)


def _sections(subject: TimedModel, chosen: Sequence[str], plan: model.TimingPlan) -> Iterator[Row]:
    for four_bit in (False, True):
        if not (sections := [name for name in chosen if (name == "nf4") == four_bit]):
            continue
        torch.compiler.reset()  # frees the last pair's graphs
        pair = subject.load(four_bit)
        if four_bit and pair.norn.device.type == "cpu":
            plan = plan._replace(compile=False)  # bitsandbytes' products are opaque to the compiler
        for name in sections:
            yield from (
                {"section": name, **row} for row in chain([model.check_outputs(pair)], model.SECTIONS[name](pair, plan))
            )
        del pair


def report_model(subject: TimedModel, chosen: Sequence[str], plan: model.TimingPlan, results: Results) -> None:
    setting = subject.setting()
    earlier = results.read("norn bench model", "commands", "rows", *setting) or {**setting, "commands": {}, "rows": []}
    if not setting.items() <= earlier.items():
        raise FileExistsError(f"{results.path} holds the timings of another model or machine; choose another --json")
    commands, rows, begun = earlier["commands"], earlier["rows"], set()
    stamps = earlier.get("stamps") or {section: {key: earlier.get(key) for key in stamp()} for section in commands}
    for row in _sections(subject, chosen, plan):
        print(model.describe(row), flush=True)
        if (section := row["section"]) not in begun:
            begun.add(section)
            rows = [kept for kept in rows if kept["section"] != section]
            commands[section], stamps[section] = command(), stamp()
        rows.append(row)
        results.write({**setting, "commands": commands, "stamps": stamps, **model.summarise(rows), "rows": rows})
    for line in model.describe_summary(model.summarise(rows)):
        print(line)
    results.draw(plot_model, rows)
