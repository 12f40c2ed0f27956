"""Trains the memory on the KL divergence from the donor. The donor reads each sequence once, before training."""

import hashlib
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from rich.progress import track
from safetensors.torch import load_file
from torch import Tensor

from ...cache_norn import write_tensors
from ..convert.added import AddedWeights
from ..convert.donor import Donor
from ..fit.calibration import build_calibration, read_texts
from ..fit.layers import is_added
from ..loading import load_model, load_norn, load_stored, load_tokenizer, speed_up
from ..outputs import check_output
from .run import Run, SegmentTrainer
from .sequences import IGNORED


class Taught(torch.utils.data.Dataset):
    """Sequences with the donor's last hidden states, which are far smaller than its logits."""

    def __init__(self, input_ids: Tensor, folder: Path, window: int) -> None:
        self.input_ids, self.folder, self.window = input_ids, folder, window

    def __len__(self) -> int:
        return len(self.input_ids)

    def path(self, row: int) -> Path:
        return self.folder / f"{row}.safetensors"

    def __getitem__(self, row: int) -> dict[str, Tensor]:
        ids = self.input_ids[row]
        # Trainer counts the tokens of a step by their labels. Inside the window there is nothing to learn.
        labels = ids.masked_fill(torch.arange(len(ids)) < self.window, IGNORED)
        return {"input_ids": ids, "labels": labels, "shift_labels": labels, **load_file(self.path(row))}


class DistillationTrainer(SegmentTrainer):
    def __init__(self, model: Any, *args: Any, **kwargs: Any) -> None:
        self.head = model.lm_head.weight.detach()  # the donor's too; kept whole, where FSDP would shard it
        super().__init__(model, *args, **kwargs)

    def compute_loss(self, model: Any, inputs: dict[str, Any], num_items_in_batch: Tensor, **_: Any) -> Tensor:
        scored = (inputs["labels"][0] != IGNORED).nonzero()[:, 0]
        logits = model(inputs["input_ids"], cache=inputs["cache"], logits_to_keep=scored).logits
        with torch.no_grad():
            target = F.linear(inputs["donor_hidden"][:, scored].to(self.head), self.head).float().log_softmax(-1)
        divergence = F.kl_div(logits.float().log_softmax(-1), target, log_target=True, reduction="sum")
        return divergence * self.accelerator.num_processes / num_items_in_batch


def distill(
    run: Run, name: str, donor_name: str | None, data: list[str], length: int, four_bit: bool, save_weights: Path | None
) -> None:
    if save_weights:
        check_output(save_weights, run.overwrite)
    tokenizer, texts = load_tokenizer(name), read_texts(data, length)
    stored = load_stored(name)
    config = stored.config
    if not (donor_name := donor_name or config.donor):
        raise ValueError(f"{name} names no donor; pass --donor")
    if not config.memory_layers:
        raise ValueError(f"{name} has no memory to train")
    donor = Donor(donor_name)
    if not torch.equal(donor.tensor("model.embed_tokens.weight"), stored.model.embed_tokens.weight):
        raise ValueError(f"{name} does not have the weights of {donor.name}: distill before fine-tuning")
    if not config.sliding_window < length <= donor.reach:
        raise ValueError(f"--length must be over the window, {config.sliding_window}, and at most {donor.reach}")

    assert run.steps
    input_ids = build_calibration(texts, tokenizer, run.steps * run.batch, length, run.seed).input_ids
    job = [donor.digest, hashlib.sha256(input_ids.numpy().tobytes()).hexdigest(), four_bit]
    dataset = Taught(input_ids, run.folder_for(job), config.sliding_window)
    _read_with_donor(run, donor, dataset, four_bit)

    model = load_norn(name, run.device, run.dtype, four_bit, unquantised=["lm_head", ".*memory"])
    model.requires_grad_(False)
    for index in config.memory_layers:
        model.model.layers[index].memory.float().requires_grad_()
    model.is_quantized = False  # Trainer would ask for adapters, not knowing that the memory is left unquantised
    model._keys_to_ignore_on_save = {key for key in model.state_dict() if ".memory." not in key}  # small checkpoints
    trainer = run.train(model, dataset, [job, config.weights_id], DistillationTrainer)
    note = f"The memory was then trained end to end against the donor, on {input_ids.numel():,} tokens."

    def build(weights: dict[str, Tensor]) -> Any:
        memory = {key: value for key, value in weights.items() if ".memory." in key}
        stored.load_state_dict(memory, strict=False)
        if save_weights:
            added = {key: value for key, value in stored.state_dict().items() if is_added(key)}
            AddedWeights.of(added, donor, config, note).save(save_weights)
        return stored

    run.finish(trainer, tokenizer, build, note)


@torch.no_grad()
def _read_with_donor(run: Run, donor: Donor, dataset: Taught, four_bit: bool) -> None:
    dataset.folder.mkdir(parents=True, exist_ok=True)
    own = range(run.processes.process_index, len(dataset), run.processes.num_processes)
    if missing := [row for row in own if not dataset.path(row).exists()]:
        teacher = speed_up(load_model(str(donor.folder), run.device, run.dtype, four_bit).model)
        for row in track(missing, "The donor reads", disable=not run.processes.is_main_process):
            hidden = teacher(dataset.input_ids[row, None].to(teacher.device), use_cache=False).last_hidden_state[0]
            write_tensors(dataset.path(row), {"donor_hidden": hidden.half()}, {})
    run.processes.wait_for_everyone()
