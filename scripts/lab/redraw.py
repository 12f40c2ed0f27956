"""`norn plot`: draws every plot again from the results that it shows."""

import json
import shlex
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any

import typer


def plot(folder: Annotated[Path, typer.Argument(exists=True, file_okay=False, help="Holds --json files.")]) -> None:
    """Redraw the plot of each results file in a folder."""
    if not (paths := sorted(folder.glob("*.json"))):
        raise FileNotFoundError(f"{folder} has no .json file")
    drawers = _drawers()
    for path in paths:
        try:
            results = json.loads(path.read_bytes())
            command = " ".join(shlex.split(results["command"])[1:3])
            if command in drawers:
                field, draw = drawers[command]
                draw(results[field], path.with_suffix(".png"))
                print(f"Drew {path.with_suffix('.png')}")
        except (ValueError, KeyError, TypeError) as error:
            raise ValueError(f"{path} is not a results file as norn writes them: {error!r}") from None


def _drawers() -> dict[str, tuple[str, Callable[[Any, Path], None]]]:
    """For the command that wrote a file: which of its fields is drawn, and by what."""
    from .bench import plots as bench
    from .bench.tasks.plots import plot as plot_runs
    from .eval import plots as measures
    from .eval.reasoning.report import plot_reasoning
    from .eval.vision.exam import plot as plot_vision

    return {
        "bench kernel": ("rows", bench.plot_kernel),
        "bench model": ("rows", bench.plot_model),
        "bench options": ("runs", plot_runs),
        "bench tasks": ("runs", plot_runs),
        "eval qa": ("summary", measures.plot_qa),
        "eval questions": ("summary", measures.plot_questions),
        "eval reasoning": ("summary", plot_reasoning),
        "eval recall": ("summary", measures.plot_recall),
        "eval ruler": ("summary", measures.plot_ruler),
        "eval short": ("summary", measures.plot_short),
        "eval stream": ("summary", measures.plot_stream),
        "eval text": ("summary", measures.plot_text),
        "eval vision": ("summary", plot_vision),
    }
