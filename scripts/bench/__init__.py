import typer

from ..options import Device, Json

app = typer.Typer(no_args_is_help=True)


@app.callback()
def bench() -> None:
    """Measure speed and memory."""


@app.command()
def memory(device: Device = "auto", json: Json = None) -> None:
    """Bytes that the two presets need in NF4: measured on a GPU, counted from two layers on a CPU."""
    from ..loading import pick_device
    from ..results import write_results
    from .memory import describe, run

    results = run(pick_device(device))
    print(describe(results))
    if json:
        write_results(json, results)
