"""Fits a donor's added weights, with progress shown and a checkpoint after every layer."""

import itertools
from pathlib import Path
from typing import Any, NamedTuple

import torch
from rich.console import Console
from rich.progress import Progress as Bars
from transformers import AutoModelForCausalLM, PreTrainedTokenizerBase

from ...configuration_norn import NornConfig
from ..common.devices import pick_device, pick_dtype
from ..common.jobs import Checkpoint, digest
from ..common.loading import load_model, speed_up
from .added import AddedWeights
from .donor import FP32_PARAMETERS, Donor
from .fit.calibration import build_calibration, read_texts
from .fit.layers import FitState, LayerFitter
from .fit.prose import library_texts, write_prose

LONGEST_SEQUENCE = 8192


class FitOptions(NamedTuple):
    texts: list[str]
    tokens: int
    divide_slots: bool
    seed: int
    device: str
    dtype: str
    four_bit: bool


def fit(
    donor: Donor, config: NornConfig, tokenizer: PreTrainedTokenizerBase, fitting: FitOptions, resume_file: Path
) -> AddedWeights:
    """Dividing the slots sets the config's `slot_shares`."""
    device, console = pick_device(fitting.device), Console(stderr=True)
    dtype = torch.bfloat16 if pick_dtype(fitting.dtype, device) == torch.bfloat16 else torch.float32
    divided = fitting.divide_slots and config.num_slots > 0
    # Long enough for tokens to compete for the slots, where the donor reaches that far.
    length = min(3 * (config.sliding_window + config.num_slots), donor.reach, LONGEST_SEQUENCE, fitting.tokens)
    length = max(length, config.sliding_window + 128)
    sequences = -(-fitting.tokens // length)
    texts = read_texts(fitting.texts, length)
    settings = [config.to_dict(), donor.digest, texts, fitting.tokens, divided, fitting.seed, str(dtype)]
    checkpoint = Checkpoint(resume_file, digest(settings))

    with Bars(console=console, speed_estimate_period=3600) as bars:
        if resumed := checkpoint.load():
            input_ids, state = resumed.pop("input_ids"), FitState(**resumed)
            console.print(f"Resuming after step {state.steps_done}")
        else:
            technical = library_texts()[: -(-len(texts) // 4) or sequences // 3 + 1]  # code looks back most
            texts = (texts or _own_prose(donor, tokenizer, fitting, bars)) + technical
            input_ids, state = build_calibration(texts, tokenizer, sequences, length, fitting.seed), FitState()
        fitter = LayerFitter(config, donor.tensors, input_ids, divided, device, dtype, fitting.seed)
        fitter.apply_shares(state)
        task = bars.add_task("Fitting layers", total=fitter.steps, completed=state.steps_done)
        for reached in itertools.chain([] if resumed else [state], fitter.run(state)):
            checkpoint.save({"input_ids": input_ids, **vars(reached)})
            bars.update(task, completed=reached.steps_done)
            if reached.steps_done and not console.is_terminal:
                left = bars.tasks[task].time_remaining
                eta = "" if left is None else f", {left / 60:.1f} minutes left"
                console.print(f"Fitting: step {reached.steps_done} of {fitter.steps}{eta}")
    if shares := state.explained:
        console.print(
            f"On held-out text, a memory layer closes {sum(shares) / len(shares):.1%} of the gap to the donor"
        )
    source = "supplied text" if fitting.texts else "the donor's own prose and Python's standard library"
    training = f"They were fitted layer by layer on {input_ids.numel():,} tokens of {source}."
    return AddedWeights.of(state.added, donor, config, training)


def _own_prose(donor: Donor, tokenizer: PreTrainedTokenizerBase, fitting: FitOptions, bars: Bars) -> list[str]:
    prose = write_prose(_load_writer(donor, fitting), tokenizer, fitting.tokens, fitting.seed, bars)
    torch.cuda.empty_cache()
    return prose


def _load_writer(donor: Donor, fitting: FitOptions) -> Any:
    device = pick_device(fitting.device)
    is_large_on_cpu = donor.num_parameters > FP32_PARAMETERS and device.type == "cpu"
    dtype = "bfloat16" if fitting.dtype == "auto" and is_large_on_cpu else fitting.dtype
    # Of a multimodal donor, only the language model is loaded.
    text_model = {"config": donor.config, "key_mapping": dict(donor.family.renamed)} if donor.family.text_config else {}
    if fitting.four_bit or device.type != "cuda":
        return speed_up(load_model(str(donor.folder), fitting.device, dtype, fitting.four_bit, **text_model))
    # What does not fit on the GPU waits in RAM.
    room = {device.index or 0: int(0.7 * torch.cuda.mem_get_info(device)[0]), "cpu": 2**50}
    return AutoModelForCausalLM.from_pretrained(
        donor.folder, dtype=pick_dtype(dtype, device), device_map="auto", max_memory=room, **text_model
    )
