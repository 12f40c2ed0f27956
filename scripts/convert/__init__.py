"""`norn convert` and `norn add-recall`."""

from pathlib import Path
from typing import Annotated

import typer

from ..common.arguments import Device, Dtype, Model, Overwrite, Seed

CALIBRATION_TOKENS = 27648


def convert(
    donor: Annotated[str, typer.Argument(help="A model or a peft adapter, as a folder or Hub name, or a GGUF file.")],
    out: Annotated[Path | None, typer.Argument(help="The Norn repository to write.")] = None,
    check: Annotated[
        bool, typer.Option("--check", help="Only say whether it converts, and its sizes, from its config.")
    ] = False,
    window: Annotated[int | None, typer.Option(min=1, help="Latest tokens kept.", show_default="512")] = None,
    slots: Annotated[int | None, typer.Option(min=0, help="Older tokens kept, by worth.", show_default="512")] = None,
    sinks: Annotated[int | None, typer.Option(min=0, help="First tokens kept.", show_default="4")] = None,
    cache_budget: Annotated[
        str | None, typer.Option(help="Size the window and slots to this cache in bfloat16, such as 200MB.")
    ] = None,
    memory_type: Annotated[
        str | None, typer.Option(help="hrr, delta, rotation or unitary.", show_default="hrr, or that of --weights")
    ] = None,
    archive_tokens: Annotated[
        int | None, typer.Option(min=0, help="Latest tokens that can be recalled; 0 for none.", show_default="1048576")
    ] = None,
    divide_slots: Annotated[
        bool | None, typer.Option(help="Divide the slots between layers by need.", show_default="divide-slots")
    ] = None,
    text: Annotated[
        list[str] | None, typer.Option(help="Calibrate on this file, folder or data set. Repeatable.")
    ] = None,
    calibration_tokens: Annotated[
        int, typer.Option(min=1, help="More fit better and take longer.")
    ] = CALIBRATION_TOKENS,
    weights: Annotated[
        Path | None, typer.Option(help="Take the added weights from this file, and fit nothing.")
    ] = None,
    save_weights: Annotated[Path | None, typer.Option(help="Also write the added weights alone to this file.")] = None,
    vision: Annotated[str | None, typer.Option(help="Add this SigLIP tower, to read pictures.")] = None,
    projector: Annotated[Path | None, typer.Option(help="Take a trained projector from this file.")] = None,
    projector_size: Annotated[
        int | None, typer.Option(min=1, help="A new projector's hidden width.", show_default="2048")
    ] = None,
    merge: Annotated[
        bool | None, typer.Option(help="A new projector makes one token of 2 x 2 patches.", show_default="merge")
    ] = None,
    device: Device = "auto",
    dtype: Dtype = "auto",
    four_bit: Annotated[
        bool, typer.Option("--4bit", help="Write calibration text in NF4. The saved weights stay the donor's own.")
    ] = False,
    seed: Seed = 0,
    overwrite: Overwrite = False,
) -> None:
    """Turn a pretrained model into a Norn repository. Run it again to resume after an interruption."""
    from ..common.files import claimed_model_folder
    from ..common.outputs import check_weights_output

    chosen = window, slots, sinks, cache_budget, memory_type, archive_tokens
    if check:
        if weights or vision:
            raise ValueError("--check reads the donor's config alone; leave --weights and --vision out")
        from .check import check as check_donor
        from .sizing import CacheSizes

        return check_donor(donor, CacheSizes(*chosen))
    if out is None:
        raise typer.BadParameter("give the folder to write, or --check", param_hint="OUT")
    shapes_projector = projector_size is not None or merge is not None
    if not vision and (projector or shapes_projector):
        raise ValueError("--projector, --projector-size and --merge need --vision")
    if projector and shapes_projector:
        raise ValueError("a --projector file has its own sizes; leave --projector-size and --merge out")
    if weights and divide_slots is not None:
        raise ValueError("--divide-slots is measured while fitting, and a --weights file has its own division")
    check_weights_output(save_weights, out, overwrite)
    with claimed_model_folder(out, overwrite):
        from .donor import Donor
        from .fitting import FitOptions
        from .run import run
        from .sizing import CacheSizes
        from .unpacking import scratch_beside
        from .vision import VisionChoices

        fitting = FitOptions(text or [], calibration_tokens, divide_slots is not False, seed, device, dtype, four_bit)
        vision_choices = VisionChoices(vision, projector, projector_size, merge, seed) if vision else None
        with scratch_beside(out) as scratch:
            run(Donor(donor, scratch), out, CacheSizes(*chosen), weights or fitting, vision_choices, save_weights)


def add_recall(
    model: Model,
    out: Annotated[Path, typer.Argument(help="The Norn repository to write.")],
    archive_tokens: Annotated[
        int | None, typer.Option(min=1, help="Latest tokens that can be recalled.", show_default="1048576")
    ] = None,
    text: Annotated[
        list[str] | None, typer.Option(help="Calibrate on this file, folder or data set. Repeatable.")
    ] = None,
    device: Device = "auto",
    seed: Seed = 0,
    overwrite: Overwrite = False,
) -> None:
    """Give a Norn model an archive and holograms, or fit its holograms again. Its other weights stay as they are."""
    from ..common.files import claimed_model_folder

    with claimed_model_folder(out, overwrite):
        from .upgrade import add_recall

        add_recall(model, out, archive_tokens, text or [], CALIBRATION_TOKENS, device, seed)
