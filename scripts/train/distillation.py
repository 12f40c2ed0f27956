"""Trains the memory on the KL divergence from a teacher, which reads each sequence once, before training."""

import hashlib
from functools import partial
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from rich.progress import track
from safetensors.torch import load_file
from torch import Tensor, nn

from ...cache_norn import write_tensors
from ...modeling_norn import NornForCausalLM
from ..common.loading import load_model, load_norn, load_stored, load_tokenizer, speed_up
from ..convert.added import AddedWeights
from ..convert.donor import Donor
from ..convert.fit.calibration import build_calibration, read_texts
from ..convert.fit.layers import is_added
from .run import SegmentTrainer, TrainingRun
from .sequences import IGNORED


class TeacherStates(torch.utils.data.Dataset):
    """Sequences with the teacher's last hidden states, which are far smaller than its logits."""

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
    def __init__(self, *args: Any, head: Tensor, **kwargs: Any) -> None:
        self.head = head  # the teacher's. Models pad a vocabulary by different amounts, so the shorter one counts
        super().__init__(*args, **kwargs)

    def compute_loss(self, model: nn.Module, inputs: dict[str, Any], num_items_in_batch: Tensor, **_: Any) -> Tensor:
        scored = (inputs["labels"][0] != IGNORED).nonzero()[:, 0]
        logits = model(inputs["input_ids"], cache=inputs["cache"], logits_to_keep=scored).logits[..., : len(self.head)]
        with torch.no_grad():
            target = F.linear(inputs["teacher_hidden"][:, scored].to(self.head), self.head).float().log_softmax(-1)
        divergence = F.kl_div(logits.float().log_softmax(-1), target, log_target=True, reduction="sum")
        return divergence * self.accelerator.num_processes / num_items_in_batch


def distill(
    run: TrainingRun,
    name: str,
    *,
    donor_name: str | None,
    teacher_name: str | None,
    adapters: bool,
    data: list[str],
    length: int,
    four_bit: bool,
    save_weights: Path | None,
) -> None:
    if four_bit and run.wants_fsdp:
        raise ValueError("FSDP cannot shard weights in NF4; drop --4bit, or launch with --multi_gpu")
    tokenizer, texts = load_tokenizer(name), read_texts(data, length)
    added = {"adapter_bank": True} if adapters else {}
    stored = load_stored(name, **added)
    config = stored.config
    if not config.memory_layers:
        raise ValueError(f"{name} has no memory to train")
    donor = _donor_of(stored, name, donor_name) if save_weights or not teacher_name else None
    teacher = Donor(teacher_name) if teacher_name else donor
    assert teacher is not None and run.recipe.steps
    if teacher_name and load_tokenizer(teacher_name).get_vocab() != tokenizer.get_vocab():
        raise ValueError(f"{teacher_name} does not have the vocabulary of {name}")
    if not config.sliding_window < length <= teacher.reach:
        raise ValueError(f"--length must be over the window, {config.sliding_window}, and at most {teacher.reach}")

    input_ids = build_calibration(texts, tokenizer, run.recipe.steps * run.recipe.batch, length, run.recipe.seed)
    job = ["teacher", teacher.digest, hashlib.sha256(input_ids.numpy().tobytes()).hexdigest(), four_bit]
    dataset = TeacherStates(input_ids, run.folder_for(job), config.sliding_window)
    _read_with_teacher(run, teacher, dataset, four_bit)

    model = load_norn(name, run.device, run.dtype, four_bit, unquantised=["lm_head", ".*memory"], **added)
    model.requires_grad_(False)
    for module_name, module in model.named_modules():
        if module_name.endswith("memory"):
            module.float().requires_grad_()
    model.is_quantized = False  # Trainer would ask for adapters, not knowing that the memory is left unquantised
    model._keys_to_ignore_on_save = {key for key in model.state_dict() if "memory." not in key}  # small checkpoints
    head = teacher.tensor("model.embed_tokens.weight" if teacher.config.tie_word_embeddings else "lm_head.weight")
    make_trainer = partial(DistillationTrainer, head=head[: config.vocab_size].to(run.device, run.precision))
    trainer = run.train(model, dataset, [job, config.weights_id, adapters], make_trainer)
    note = f"The memory was then trained end to end against {teacher.name}, on {input_ids.numel():,} tokens."

    def build(weights: dict[str, Tensor]) -> Any:
        stored.load_state_dict({key: value for key, value in weights.items() if "memory." in key}, strict=False)
        if save_weights and donor:
            fitted = {key: value for key, value in stored.state_dict().items() if is_added(key)}
            AddedWeights.of(fitted, donor, config, note).save(save_weights)
        return stored

    run.finish(trainer, tokenizer, build, note)


def _donor_of(model: NornForCausalLM, name: str, donor_name: str | None) -> Donor:
    if not (donor_name := donor_name or model.config.donor):
        raise ValueError(f"{name} names no donor; pass --donor")
    donor = Donor(donor_name)
    if not torch.equal(donor.tensor("model.embed_tokens.weight"), model.model.embed_tokens.weight):
        raise ValueError(f"{name} does not have the weights of {donor.name}: distill before fine-tuning")
    return donor


@torch.no_grad()
def _read_with_teacher(run: TrainingRun, teacher: Donor, dataset: TeacherStates, four_bit: bool) -> None:
    dataset.folder.mkdir(parents=True, exist_ok=True)
    own = range(run.processes.process_index, len(dataset), run.processes.num_processes)
    if missing := [row for row in own if not dataset.path(row).exists()]:
        reader = speed_up(load_model(str(teacher.folder), run.device, run.dtype, four_bit).model)
        for row in track(missing, "The teacher reads", disable=not run.processes.is_main_process):
            hidden = reader(dataset.input_ids[row, None].to(reader.device), use_cache=False).last_hidden_state[0]
            write_tensors(dataset.path(row), {"teacher_hidden": hidden.half()}, {})
    run.processes.wait_for_everyone()
