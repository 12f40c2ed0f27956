"""`norn eval vision`, for a projector of Norn's own, and `norn eval pictures`, for a donor that had vision."""

from pathlib import Path
from typing import Annotated

import typer

from ....common.arguments import Device, Dtype, FourBit, Json, Model, Seed, numbers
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


def eval_pictures(
    model: Model,
    photos: Annotated[Path, typer.Option(exists=True, file_okay=False, help="A folder of class folders.")],
    text: Annotated[Path, typer.Option(help="A long text, to stand between a picture and its question.")],
    questions: Annotated[str, typer.Option(help="SQuAD records, to ask about something else.")],
    pictures: Annotated[int, typer.Option(min=4, help="A quarter each of signs, receipts, charts and photos.")] = 40,
    far: Annotated[int, typer.Option(min=1, help="Of those, how many are also asked about later, and in pairs.")] = 12,
    distances: Annotated[str, typer.Option(help="Tokens between.")] = "4000,32000",
    seed: Seed = 0,
    device: Device = "auto",
    dtype: Dtype = "auto",
    json: Json = None,
) -> None:
    """Pictures beside the donor: at once, after a long text, among many, and in pairs. Run it again to resume."""
    lengths = numbers("--distances", distances)
    from .remembering import Material, run

    run(model, Material(photos, text, questions, pictures, far, lengths, seed), device, dtype, json)
