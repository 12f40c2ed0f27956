"""One training run on Trainer: segments with the cache carried, checkpoints, resuming, and the finished folder."""

import atexit
import os
import shutil
from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager, ExitStack, nullcontext
from dataclasses import KW_ONLY, astuple, dataclass
from pathlib import Path
from typing import Any, Self

import torch
from accelerate import PartialState
from safetensors import SafetensorError
from torch import Tensor, nn
from torch.distributed.fsdp import MixedPrecisionPolicy
from transformers import (
    PreTrainedTokenizerBase,
    ProcessorMixin,
    Trainer,
    TrainerCallback,
    TrainingArguments,
    default_data_collator,
)

from ...cache_norn import NornCache
from ...contents_norn import CARD
from ...modeling_norn import NornForCausalLM
from ..common.devices import pick_device, pick_dtype
from ..common.files import claimed_model_folder, staged_model_folder
from ..common.jobs import digest
from .muon import UnitaryMuon
from .recipe import Recipe

COMPLETE = "complete"  # a file that marks a checkpoint as wholly written


class SegmentTrainer(Trainer):
    """Reads each batch a segment at a time. The cache is carried on; gradients stop at a segment's start."""

    segment: int
    muon: bool

    def create_accelerator_and_postprocess(self) -> None:
        """FSDP's own mixed precision would round the carried state and the fp32 gates, so autocast takes its place."""
        super().create_accelerator_and_postprocess()
        if self.is_fsdp_enabled and self.accelerator.is_fsdp2:
            self.accelerator.state.fsdp_plugin.mixed_precision_policy = MixedPrecisionPolicy()

    def autocast_smart_context_manager(self, *_: Any, **__: Any) -> AbstractContextManager:
        return self.accelerator.autocast() if self.is_fsdp_enabled else nullcontext()

    def create_optimizer(self, *args: Any, **kwargs: Any) -> Any:
        if self.muon and self.optimizer is None:  # type: ignore[has-type]
            if self.is_fsdp_enabled:
                raise ValueError("--optimizer muon needs whole matrices, and FSDP splits them")
            self.optimizer = UnitaryMuon(self.model, self.args.learning_rate)
        return super().create_optimizer(*args, **kwargs)

    def training_step(
        self, model: nn.Module, inputs: dict[str, Tensor], num_items_in_batch: Tensor | None = None
    ) -> Tensor:
        cache, losses = NornCache(), []
        for pieces in zip(*(tensor.split(self.segment, 1) for tensor in inputs.values()), strict=True):
            segment = {name: piece.contiguous() for name, piece in zip(inputs, pieces, strict=True)}
            losses.append(super().training_step(model, {**segment, "cache": cache}, num_items_in_batch))
            cache.detach()
        return torch.stack(losses).sum()


def check_finite(tensors: Iterable[Tensor]) -> None:
    if not all(tensor.isfinite().all() for tensor in tensors):
        raise ValueError("training diverged: its numbers are not finite, so no model was written; lower --lr")


class _Checkpoints(TrainerCallback):
    def on_step_end(self, args: Any, state: Any, control: Any, model: nn.Module, **_: Any) -> None:
        last = state.global_step >= state.max_steps
        if last or control.should_save:
            check_finite(weight for weight in model.parameters() if weight.requires_grad)
        control.should_log |= last
        control.should_save &= not last  # resumed from its last step, Trainer would take one more

    def on_save(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        PartialState().wait_for_everyone()
        if state.is_world_process_zero:
            Path(args.output_dir, f"checkpoint-{state.global_step}", COMPLETE).touch()

    def on_log(self, args: Any, state: Any, control: Any, logs: dict[str, float], **_: Any) -> None:
        check_finite([torch.tensor(float(logs.get("loss", 0)))])


@dataclass
class TrainingRun:
    out: Path
    recipe: Recipe
    _: KW_ONLY
    save_every: int
    device: str
    dtype: str
    overwrite: bool

    def __post_init__(self) -> None:
        self.out = self.out.resolve()
        self.scratch = self.out.with_name(f".{self.out.name}.training")
        place = pick_device(self.device)
        self.processes = PartialState(cpu=place.type == "cpu")
        if self.processes.use_distributed:  # not sooner: freeing the wrapped model after its group can deadlock
            atexit.register(self.processes.destroy_process_group)
        if place.index and self.processes.num_processes == 1:
            raise ValueError(f"Trainer takes the first GPU that it sees: set CUDA_VISIBLE_DEVICES={place.index}")
        self.device, self.precision = str(self.processes.device), pick_dtype(self.dtype, place)
        self.wants_fsdp = os.environ.get("ACCELERATE_USE_FSDP") == "true"
        self.passes = self.processes.num_processes * self.recipe.accumulate
        if (batch := self.recipe.batch) % self.passes:
            raise ValueError(f"--batch {batch} must be a multiple of processes times --accumulate ({self.passes})")
        torch.manual_seed(self.recipe.seed)

    def __enter__(self) -> Self:
        self._claim = ExitStack()
        if self.processes.is_main_process:
            self._claim.enter_context(claimed_model_folder(self.out, self.overwrite))
        return self

    def __exit__(self, *_: object) -> None:
        self._claim.close()

    def tokens(self, length: int) -> int | None:
        return self.recipe.steps and self.recipe.steps * self.recipe.batch * length

    def folder_for(self, *job: object) -> Path:
        """A scratch folder that only the same job finds again."""
        return self.scratch / digest(job)

    def train(
        self, model: nn.Module, dataset: Any, job: object, make_trainer: Callable[..., Any] = SegmentTrainer
    ) -> Any:
        if not len(dataset):
            raise ValueError("the data has no token to learn from")
        recipe = self.recipe
        folder = self.folder_for(job, *astuple(recipe), *["fsdp"] * self.wants_fsdp)  # its checkpoints differ
        arguments = TrainingArguments(
            output_dir=str(folder),
            max_steps=recipe.steps or -1,
            num_train_epochs=1,
            per_device_train_batch_size=recipe.batch // self.passes,
            gradient_accumulation_steps=recipe.accumulate,
            learning_rate=recipe.rate,
            lr_scheduler_type="cosine_with_min_lr",
            lr_scheduler_kwargs={"min_lr_rate": 0.1},
            warmup_steps=(recipe.steps or len(dataset) // recipe.batch) // 20,
            adam_beta2=0.95,
            bf16=self.precision == torch.bfloat16,
            fp16=self.precision == torch.float16,
            use_cpu=self.device.startswith("cpu"),
            save_steps=self.save_every,
            save_total_limit=2,
            logging_steps=min(10, self.save_every),
            logging_nan_inf_filter=False,
            seed=recipe.seed,
            remove_unused_columns=False,
            dataloader_pin_memory=False,
            ddp_find_unused_parameters=False,
            report_to="none",
        )
        if self.processes.num_processes == 1:
            arguments._n_gpu = min(arguments.n_gpu, 1)  # DataParallel would share one cache between its replicas
        trainer = make_trainer(
            model, arguments, data_collator=default_data_collator, train_dataset=dataset, callbacks=[_Checkpoints()]
        )
        trainer.segment, trainer.muon = recipe.segment, recipe.optimizer == "muon"
        if self.wants_fsdp and not trainer.is_fsdp_enabled:
            self.processes.print("accelerate shards only across several GPUs, so each process holds the whole model")
        checkpoints = [marker.parent for marker in folder.glob(f"checkpoint-*/{COMPLETE}")]
        latest = max(checkpoints, key=lambda path: int(path.name.rpartition("-")[2]), default=None)
        if latest:
            self.processes.print(f"Resuming from {latest.name}")
        try:
            trainer.train(resume_from_checkpoint=latest and str(latest))
        except (OSError, RuntimeError, SafetensorError) as error:
            if not trainer.control.should_save:
                raise
            cause = "is the disk full" + ", or has a process died" * self.processes.use_distributed
            raise OSError(f"could not write a checkpoint in {folder}; {cause}? ({error})") from error
        return trainer

    def finish(
        self, trainer: Any, tokenizer: PreTrainedTokenizerBase, build: Callable[[dict[str, Tensor]], Any], note: str
    ) -> None:
        """`build` makes the model to save from the trained state dict, which is whole even under FSDP."""
        weights = trainer.accelerator.get_state_dict(trainer.model_wrapped)
        if self.processes.is_main_process:
            model = build(weights)
            card = model.carried_files.get(CARD, b"# A Norn model\n") + f"\n## Training\n\n{note}\n".encode()
            model.carried_files = {**model.carried_files, CARD: card}
            self.write(model, tokenizer)
        self.processes.wait_for_everyone()

    def write(self, model: NornForCausalLM, reader: PreTrainedTokenizerBase | ProcessorMixin) -> None:
        """Saves a model with its tokenizer or processor, and only then drops the checkpoints."""
        with torch.no_grad():  # weights can be finite, and too large to compute with
            check_finite([*model.parameters(), model.eval()(torch.arange(2)[None], use_cache=False).logits])
        with staged_model_folder(self.out) as folder:
            try:
                model.save_pretrained(folder)
                reader.save_pretrained(folder)
            except Exception as error:  # the tokenizers library raises nothing narrower, even for a full disk
                raise OSError(f"could not write {self.out}: {error}") from error
        shutil.rmtree(self.scratch, ignore_errors=True)
        print(f"Wrote {self.out}")
