from pathlib import Path
from typing import Annotated

import typer

from ..options import Device, Dtype, FourBit, Json, Model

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


@app.command("serve")
def time_server(
    model: Model,
    file: Annotated[Path, typer.Argument(help="A long UTF-8 text to ask about.", show_default=False)],
    tokens: Annotated[int, typer.Option(min=1, help="How much of the text to use.")] = 32768,
    requests: Annotated[int, typer.Option(min=1, help="Mixed good, malformed and abandoned requests.")] = 1000,
    device: Device = "auto",
    dtype: Dtype = "auto",
    four_bit: FourBit = False,
    json: Json = None,
) -> None:
    """The server's throughput, its first token after a long document, and its memory over many requests."""
    from ..files import read_text
    from ..loading import load_tokenizer
    from ..prompts import encode_text
    from ..results import write_results
    from .serve import run

    tokenizer = load_tokenizer(model)
    ids = encode_text(tokenizer, read_text(file))
    if len(ids) < tokens:
        raise ValueError(f"{file} has {len(ids)} tokens, fewer than --tokens {tokens}")
    arguments = [model, "--device", device, "--dtype", dtype, *(["--4bit"] if four_bit else [])]
    results = {}
    for name, figures in run(arguments, tokenizer.decode(ids[:tokens]), requests):
        results[name] = figures
        for figure, value in figures.items():
            print(f"{name}.{figure}: {round(value, 2) if isinstance(value, float) else value}", flush=True)
    if json:
        write_results(json, results)
