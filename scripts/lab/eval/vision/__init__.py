"""`norn eval vision`."""

from pathlib import Path
from typing import Annotated

import typer

from ....common.arguments import Device, Dtype, FourBit, Json, Model, Seed
from ..choices import ModelSource


def eval_vision(
    model: Model,
    data: Annotated[Path | None, typer.Option(help="Held-out pictures: a folder of class folders.")] = None,
    scenes: Annotated[int, typer.Option(min=0, help="Fresh scenes of coloured shapes.")] = 64,
    far: Annotated[int, typer.Option(min=0, help="Pictures that are also asked about after a long text.")] = 16,
    distance: Annotated[int, typer.Option(min=1, help="Tokens of that text.")] = 4000,
    text: Annotated[
        list[str] | None, typer.Option(help="Its source; repeatable.", show_default="Python's language reference")
    ] = None,
    text_model: Annotated[str | None, typer.Option(help="The same model without vision, to compare logits.")] = None,
    peer: Annotated[str | None, typer.Option(help="Another image-text model, to ask the same questions.")] = None,
    ablate: Annotated[
        Path | None, typer.Option(help="Training pictures, on which stage one is run again with parts left out.")
    ] = None,
    sample: Annotated[int, typer.Option(min=1, help="Pictures, and scenes, that a peer or an ablation answers.")] = 16,
    seed: Seed = 0,
    device: Device = "auto",
    dtype: Dtype = "auto",
    four_bit: FourBit = False,
    json: Json = None,
) -> None:
    """Questions about held-out pictures and fresh scenes, each result beside its control."""
    if not (data or scenes):
        raise ValueError("there is nothing to ask about: give --data, --scenes or both")
    if ablate and not data:
        raise ValueError("--ablate needs held-out pictures in --data")
    from .evaluation import VisionControls, run
    from .exam import Exam

    controls = VisionControls(
        far=far, distance=distance, text=text or [], text_model=text_model, peer=peer, ablate=ablate, sample=sample
    )
    run(ModelSource(model, None, device, dtype, four_bit), Exam(data, scenes, seed), controls, json)
