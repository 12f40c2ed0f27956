"""`norn train`."""

from pathlib import Path
from typing import Annotated, Literal

import typer

from ..common.arguments import Device, Dtype, FourBit, Model, Overwrite, Seed
from ..common.outputs import check_weights_output
from .recipe import Recipe

app = typer.Typer(help="Train a Norn model. Run a command again to resume it.", no_args_is_help=True)

Out = Annotated[Path, typer.Argument(help="The trained repository to write.", show_default=False)]
Data = Annotated[list[str], typer.Option(help="A file, folder or data set name. Repeatable.", show_default=False)]
Steps = Annotated[int | None, typer.Option(min=1, help="Optimiser steps.", show_default="one pass over the data")]
Length = Annotated[int, typer.Option(min=2, help="Tokens of a sequence, through which the cache is carried.")]
Segment = Annotated[int, typer.Option(min=1, help="Tokens of one backward pass. Memory grows with this, not --length.")]
Batch = Annotated[int, typer.Option(min=1, help="Sequences a step, over all processes.")]
Accumulate = Annotated[int, typer.Option(min=1, help="Split each process's share of a batch into this many passes.")]
Rate = Annotated[float, typer.Option("--lr", min=0, help="Peak learning rate.")]
Optimizer = Annotated[Literal["adamw", "muon"], typer.Option(help="muon is Unitary Muon, with AdamW for the rest.")]
SaveEvery = Annotated[int, typer.Option(min=1, help="Steps between checkpoints.")]


@app.command()
def distill(
    model: Model,
    out: Out,
    data: Data,
    donor: Annotated[str | None, typer.Option(help="Where the donor is.", show_default="as the config says")] = None,
    teacher: Annotated[
        str | None, typer.Option(help="Learn from this model, of the same vocabulary, in place of the donor.")
    ] = None,
    adapters: Annotated[bool, typer.Option("--adapters", help="Add an adapter bank, and train it too.")] = False,
    steps: Annotated[int, typer.Option(min=1, help="Optimiser steps.")] = 200,
    length: Length = 4096,
    segment: Segment = 1024,
    batch: Batch = 1,
    accumulate: Accumulate = 1,
    rate: Rate = 2e-4,
    optimizer: Optimizer = "adamw",
    save_every: SaveEvery = 20,
    save_weights: Annotated[Path | None, typer.Option(help="Also write the added weights alone to this file.")] = None,
    device: Device = "auto",
    dtype: Dtype = "auto",
    four_bit: FourBit = False,
    seed: Seed = 0,
    overwrite: Overwrite = False,
) -> None:
    """Train the memory end to end on the KL divergence from the frozen donor, or from another teacher."""
    check_weights_output(save_weights, out, overwrite)
    from .distillation import distill
    from .run import TrainingRun

    recipe = Recipe(
        steps=steps, segment=segment, batch=batch, accumulate=accumulate, rate=rate, optimizer=optimizer, seed=seed
    )
    with TrainingRun(out, recipe, save_every=save_every, device=device, dtype=dtype, overwrite=overwrite) as run:
        distill(
            run,
            model,
            donor_name=donor,
            teacher_name=teacher,
            adapters=adapters,
            data=data,
            length=length,
            four_bit=four_bit,
            save_weights=save_weights,
        )


@app.command()
def finetune(
    model: Model,
    out: Out,
    data: Data,
    method: Annotated[Literal["full", "lora", "qlora"], typer.Option(help="Adapters are merged at the end.")] = "lora",
    rank: Annotated[int, typer.Option(min=1, help="Of the adapters.")] = 16,
    rehearse: Annotated[
        list[str] | None, typer.Option(help="General text or chats to mix in, against forgetting. Repeatable.")
    ] = None,
    rehearsal_share: Annotated[float, typer.Option(min=0, max=0.9, help="Their share of the tokens.")] = 0.2,
    steps: Steps = None,
    length: Annotated[int, typer.Option(min=2, help="Tokens of a packed sequence; raised to the longest chat.")] = 2048,
    segment: Segment = 2048,
    batch: Batch = 2,
    accumulate: Accumulate = 1,
    rate: Annotated[
        float | None, typer.Option("--lr", min=0, help="Peak learning rate.", show_default="2e-4, or 2e-5 for full")
    ] = None,
    optimizer: Optimizer = "adamw",
    save_every: SaveEvery = 20,
    device: Device = "auto",
    dtype: Dtype = "auto",
    four_bit: Annotated[bool, typer.Option("--4bit", help="The same as --method qlora.")] = False,
    seed: Seed = 0,
    overwrite: Overwrite = False,
) -> None:
    """Train on conversations (records with `messages`), learning from the assistant's turns."""
    if four_bit and method == "full":
        raise ValueError("weights in NF4 cannot be trained; drop --4bit, or use --method qlora")
    from .finetuning import finetune
    from .run import TrainingRun

    if rate is None:
        rate = 2e-5 if method == "full" else 2e-4
    recipe = Recipe(
        steps=steps, segment=segment, batch=batch, accumulate=accumulate, rate=rate, optimizer=optimizer, seed=seed
    )
    with TrainingRun(out, recipe, save_every=save_every, device=device, dtype=dtype, overwrite=overwrite) as run:
        method = "qlora" if four_bit else method
        finetune(
            run,
            model,
            data=data,
            rehearse=rehearse or [],
            share=rehearsal_share,
            length=length,
            method=method,
            rank=rank,
        )


@app.command()
def pretrain(
    config: Annotated[str, typer.Argument(help="A preset, a JSON file of NornConfig fields, or a Norn model.")],
    out: Out,
    data: Data,
    tokenizer: Annotated[str, typer.Option(help="Folder or Hub name.")] = "HuggingFaceTB/SmolLM2-135M-Instruct",
    steps: Steps = None,
    length: Length = 4096,
    segment: Segment = 1024,
    batch: Batch = 4,
    accumulate: Accumulate = 1,
    rate: Rate = 1e-3,
    optimizer: Optimizer = "adamw",
    save_every: SaveEvery = 100,
    device: Device = "auto",
    dtype: Dtype = "auto",
    seed: Seed = 0,
    overwrite: Overwrite = False,
) -> None:
    """Train a new model from scratch on text."""
    from .pretraining import pretrain
    from .run import TrainingRun

    recipe = Recipe(
        steps=steps, segment=segment, batch=batch, accumulate=accumulate, rate=rate, optimizer=optimizer, seed=seed
    )
    with TrainingRun(out, recipe, save_every=save_every, device=device, dtype=dtype, overwrite=overwrite) as run:
        pretrain(run, config, tokenizer, data, length)
