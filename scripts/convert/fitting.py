"""Fits a donor's added weights, with progress shown and a checkpoint after every layer."""

import hashlib
import itertools
import json
from pathlib import Path
from typing import Any, NamedTuple

import torch
from rich.console import Console
from rich.progress import Progress as Bars
from safetensors import safe_open
from transformers import AutoModelForCausalLM

from ...cache_norn import write_tensors
from ...configuration_norn import NornConfig
from ..fit.calibration import Calibration, build_calibration, read_texts
from ..fit.layers import Progress, Weights, fit_layers
from ..fit.prose import count_steps, library_texts, write_prose
from ..fit.shares import measure_shares
from ..loading import load_model, pick_device, pick_dtype, speed_up
from .added import AddedWeights
from .donor import Donor

LONGEST_SEQUENCE = 8192
DIVIDED_SPAN = 7680
FP32_PARAMETERS = 10**9  # a larger donor writes its prose in half precision on any CPU, to fit in memory

Shares = list[float] | None


class Fitting(NamedTuple):
    texts: list[str]
    tokens: int
    divide_slots: bool
    seed: int
    device: str
    dtype: str
    four_bit: bool


def fit(donor: Donor, config: NornConfig, tokenizer: Any, fitting: Fitting, checkpoint: Path) -> AddedWeights:
    """Dividing the slots sets the config's `slot_shares` and lengthens its `slot_span`."""
    if divided := fitting.divide_slots and config.num_slots > 0:
        config.slot_span = min(DIVIDED_SPAN, donor.reach - config.sliding_window)
    device, console = pick_device(fitting.device), Console(stderr=True)
    # Long enough for tokens to compete for the slots, where the donor reaches that far.
    length = min(3 * (config.sliding_window + config.num_slots), donor.reach, LONGEST_SEQUENCE, fitting.tokens)
    length = max(length, config.sliding_window + 128)
    sequences = -(-fitting.tokens // length)
    texts = read_texts(fitting.texts, length)
    # A checkpoint serves only the job that wrote it.
    job = json.dumps([config.to_dict(), donor.digest, texts, fitting.tokens, divided, fitting.seed], sort_keys=True)
    job = hashlib.sha256(job.encode()).hexdigest()

    def donor_layer(index: int) -> Weights:
        return donor.tensors(f"model.layers.{index}.")

    with Bars(console=console, speed_estimate_period=3600) as bars:
        if resumed := _load_checkpoint(checkpoint, job):
            calibration, progress, config.slot_shares = resumed
            console.print(f"Resuming after layer {progress.layers_done}")
        else:
            # Some technical text is always mixed in, or all of it would later look like a remark.
            technical = library_texts()[: -(-len(texts) // 8) or sequences // 3 + 1]
            texts = (texts or _own_prose(donor, tokenizer, fitting, bars)) + technical
            calibration = build_calibration(texts, tokenizer, sequences, length, fitting.seed)
            stream = donor.tensor("model.embed_tokens.weight")[calibration.input_ids].float()
            if divided:
                console.print("Dividing the slots between the layers")
                config.slot_shares = measure_shares(config, donor_layer, stream, device)
            progress = Progress(0, stream, stream.clone(), {}, {})
        task = bars.add_task("Fitting layers", total=config.num_hidden_layers, completed=progress.layers_done)
        layers = fit_layers(config, donor_layer, progress, calibration.planted, device, fitting.seed)
        for progress in itertools.chain([] if resumed else [progress], layers):  # noqa: B020
            _save_checkpoint(checkpoint, job, calibration, progress, config.slot_shares)
            bars.update(task, completed=progress.layers_done)
            if progress.layers_done and not console.is_terminal:
                left = bars.tasks[task].time_remaining
                eta = "" if left is None else f", {left / 60:.1f} minutes left"
                console.print(f"Fitted layer {progress.layers_done} of {config.num_hidden_layers}{eta}")
    if shares := list(progress.explained.values()):
        console.print(
            f"On held-out text, a memory layer closes {sum(shares) / len(shares):.1%} of the gap to the donor"
        )
    source = "supplied text" if fitting.texts else "the donor's own prose and Python's standard library"
    training = f"They were fitted layer by layer on {calibration.input_ids.numel():,} tokens of {source}."
    return AddedWeights.of(progress.added, donor, config, training)


def _own_prose(donor: Donor, tokenizer: Any, fitting: Fitting, bars: Bars) -> list[str]:
    task = bars.add_task("The donor writes prose", total=count_steps(fitting.tokens))
    prose = write_prose(
        _load_writer(donor, fitting), tokenizer, fitting.tokens, fitting.seed, lambda: bars.advance(task)
    )
    torch.cuda.empty_cache()
    return prose


def _load_writer(donor: Donor, fitting: Fitting) -> Any:
    dtype = "bfloat16" if fitting.dtype == "auto" and donor.num_parameters > FP32_PARAMETERS else fitting.dtype
    device = pick_device(fitting.device)
    if fitting.four_bit or device.type != "cuda":
        return speed_up(load_model(str(donor.folder), fitting.device, dtype, fitting.four_bit))
    # What does not fit on the GPU waits in RAM.
    room = {device.index or 0: int(0.7 * torch.cuda.mem_get_info(device)[0]), "cpu": 2**50}
    return AutoModelForCausalLM.from_pretrained(
        donor.folder, dtype=pick_dtype(dtype, device), device_map="auto", max_memory=room
    )


def _save_checkpoint(path: Path, job: str, calibration: Calibration, progress: Progress, shares: Shares) -> None:
    streams = {"donor_stream": progress.donor_stream, "norn_stream": progress.norn_stream}
    notes = {"job": job, "progress": json.dumps([progress.layers_done, progress.explained, shares])}
    write_tensors(path, calibration._asdict() | streams | progress.added, notes)


def _load_checkpoint(path: Path, job: str) -> tuple[Calibration, Progress, Shares] | None:
    if not path.exists():
        return None
    with safe_open(path, "pt") as file:
        if (notes := file.metadata())["job"] != job:
            return None
        tensors = {name: tensor.clone() for name, tensor in file.get_tensors().items()}
    calibration = Calibration(*map(tensors.pop, Calibration._fields))
    streams = tensors.pop("donor_stream"), tensors.pop("norn_stream")
    layers_done, explained, shares = json.loads(notes["progress"])
    return calibration, Progress(layers_done, *streams, tensors, explained), shares
