"""`norn bench tasks`: trains small models from scratch to compare the memories. See docs/research.md."""

from typing import Annotated, Literal

import typer

from ....common.arguments import Device, Json, Workers, names
from .arms import ARMS

TRAINED = ("recall", "induction", "length", "copy", "spaced-copy", "characters")
UNTRAINED = ("speed", "invariants")


def bench_tasks(
    setting: Annotated[
        Literal["quick", "small", "published"],
        typer.Option(help="quick: 10 minutes on two cores. small: full-size tasks, few steps. published: for a GPU."),
    ] = "quick",
    tasks: Annotated[
        str | None, typer.Option(help=f"Some of {', '.join(TRAINED + UNTRAINED)}.", show_default="the first six")
    ] = None,
    arms: Annotated[
        str | None, typer.Option(help=f"Some of {', '.join(ARMS)}.", show_default="the setting's, for each task")
    ] = None,
    seeds: Annotated[int, typer.Option(min=1, help="Runs of each arm at its best learning rate.")] = 3,
    rates: Annotated[
        str | None, typer.Option(help="Learning rates that every arm tries.", show_default="the setting's two")
    ] = None,
    steps: Annotated[
        int | None, typer.Option(min=1, help="Of each run; tokens, for invariants.", show_default="the setting's")
    ] = None,
    text: Annotated[
        list[str] | None,
        typer.Option(help="A file, folder or data set for the character model.", show_default="Python's manual"),
    ] = None,
    workers: Workers = None,
    device: Device = "auto",
    json: Json = None,
) -> None:
    """Train the memories from scratch beside a transformer. Run it again with the same --json to resume or add."""
    chosen = names("--tasks", tasks, TRAINED + UNTRAINED) if tasks else list(TRAINED)
    chosen_arms = [ARMS[name] for name in names("--arms", arms, list(ARMS))] if arms else None
    learning_rates = _rates(rates) if rates else None
    from .run import Comparison, run

    comparison = Comparison(arms=chosen_arms, seeds=seeds, workers=workers, device=device, path=json)
    run(comparison, chosen, setting=setting, rates=learning_rates, steps=steps, text=text or [])


def _rates(text: str) -> tuple[float, ...]:
    try:
        rates = tuple(sorted({float(part) for part in text.split(",")}))
    except ValueError:
        rates = ()
    if not rates or not all(0 < rate < 1 for rate in rates):
        raise ValueError(f"--rates takes numbers between 0 and 1 separated by commas, not {text!r}")
    return rates
