"""`norn train projector` and `norn export mmproj`."""

from pathlib import Path
from typing import Annotated

import typer

from ..common.arguments import Device, Dtype, FourBit, Model, Overwrite, Seed
from ..common.outputs import check_output, check_weights_output
from ..train.recipe import Recipe


def train_projector(
    model: Annotated[str, typer.Argument(help="A model from `norn convert --vision`.", show_default=False)],
    out: Annotated[Path, typer.Argument(help="The trained repository to write.", show_default=False)],
    data: Annotated[
        list[str] | None, typer.Option(help="A folder of class folders, or an image-text file or data set. Repeatable.")
    ] = None,
    scenes: Annotated[int, typer.Option(min=0, help="Generated scenes of coloured shapes, which teach boxes.")] = 0,
    text: Annotated[
        list[str] | None, typer.Option(help="Text to put between some pictures and their questions. Repeatable.")
    ] = None,
    align_steps: Annotated[int, typer.Option(min=0, help="Of stage one, which does not run the language model.")] = 300,
    steps: Annotated[int, typer.Option(min=0, help="Of stage two, through the frozen language model.")] = 100,
    batch: Annotated[int, typer.Option(min=1, help="Pictures a step of stage two.")] = 4,
    rate: Annotated[float, typer.Option("--lr", min=0, help="Peak learning rate of stage two.")] = 1e-4,
    save_weights: Annotated[Path | None, typer.Option(help="Also write the projector alone to this file.")] = None,
    device: Device = "auto",
    dtype: Dtype = "auto",
    four_bit: FourBit = False,
    seed: Seed = 0,
    overwrite: Overwrite = False,
) -> None:
    """Train the projector, and nothing else, so that the model can answer questions about pictures."""
    if not (data or scenes):
        raise ValueError("there is nothing to train on: give --data, --scenes or both")
    check_weights_output(save_weights, out, overwrite)
    from ..train.run import TrainingRun
    from .training import SAVE_EVERY, ProjectorPlan, run

    plan = ProjectorPlan(data=data or [], scenes=scenes, text=text or [], align_steps=align_steps)
    recipe = Recipe(steps=steps, segment=1, batch=batch, accumulate=1, rate=rate, optimizer="adamw", seed=seed)
    with TrainingRun(out, recipe, save_every=SAVE_EVERY, device=device, dtype=dtype, overwrite=overwrite) as job:
        run(model, job, plan, save_weights, four_bit)


def export_mmproj(
    model: Model,
    out: Annotated[Path, typer.Argument(help="The GGUF file to write.", show_default=False)],
    overwrite: Overwrite = False,
) -> None:
    """Write the tower and projector for llama.cpp, which runs them beside the donor and not with Norn's memory."""
    check_output(out, overwrite, mark=rb"(?s)\AGGUF.*internvl")
    from .mmproj import export

    export(model, out)
