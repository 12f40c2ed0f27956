from pathlib import Path
from typing import Annotated

import typer

from ...common.arguments import Device, Dtype, FourBit, Json, Model, Workers, names, numbers
from .tasks import bench_tasks

app = typer.Typer(no_args_is_help=True)

SECTIONS = ("short", "long", "batch", "nf4", "rows", "training")

Rounds = Annotated[int, typer.Option(min=1, help="Turns that each contender takes; slow measurements take fewer.")]
Compile = Annotated[bool, typer.Option("--compile/--no-compile", help="Also time the contenders that torch.compile.")]


@app.callback()
def bench() -> None:
    """Measure speed and memory."""


@app.command("kernel")
def time_scan(
    lengths: Annotated[
        str | None, typer.Option(help="Tokens.", show_default="64,512,4096; on a GPU also 16384,65536")
    ] = None,
    batches: Annotated[str | None, typer.Option(help="Rows.", show_default="1; on a GPU 1,8")] = None,
    heads: Annotated[int, typer.Option(min=1, help="Heads of the converted form.")] = 8,
    width: Annotated[int, typer.Option(min=2, help="Head width of the converted form.")] = 128,
    copies: Annotated[int, typer.Option(min=1, help="Copies of the converted form.")] = 8,
    rounds: Rounds = 5,
    compile: Compile = True,
    device: Device = "auto",
    dtype: Dtype = "auto",
    json: Json = None,
) -> None:
    """The scan beside its peers: as published, and as converted models run it."""
    token_counts = numbers("--lengths", lengths) if lengths else None
    row_counts = numbers("--batches", batches) if batches else None
    if copies > width // 2 + 1:
        raise ValueError(f"--copies must not exceed the {width // 2 + 1} frequency bins of --width {width}")
    from ..results import open_results
    from .reports import KernelOptions, report_kernel
    from .scan_peers import Form

    converted = Form(heads, width, copies, unit_keys=True, packed=True)
    options = KernelOptions(
        lengths=token_counts, batches=row_counts, rounds=rounds, compile=compile, device=device, dtype=dtype
    )
    with open_results(json) as results:
        report_kernel(converted, options, results)


@app.command("model")
def time_model(
    model: Annotated[str | None, typer.Argument(help="A Norn folder or Hub name.", show_default=False)] = None,
    preset: Annotated[str | None, typer.Option(help="Instead of MODEL: v20-5b or v20-9b, with random weights.")] = None,
    donor: Annotated[str | None, typer.Option(help="Its folder or Hub name.", show_default="the model's own")] = None,
    sections: Annotated[
        str | None, typer.Option(help=f"Some of {', '.join(SECTIONS)}. They add to the results in --json.")
    ] = None,
    lengths: Annotated[str | None, typer.Option(help="Long prompts, in tokens.", show_default="512 to 131072")] = None,
    read_up_to: Annotated[
        int | None,
        typer.Option(min=1, help="Past this, only Norn's decoding is timed.", show_default="32768; on a GPU 65536"),
    ] = None,
    tokens: Annotated[int, typer.Option(min=1, help="Tokens decoded in each turn.")] = 12,
    rounds: Rounds = 5,
    compile: Compile = True,
    device: Device = "auto",
    dtype: Dtype = "auto",
    json: Json = None,
) -> None:
    """A model beside its donor through `generate`: prefill, decoding and the largest batch."""
    if (model is None) == (preset is None):
        raise ValueError("give either MODEL or --preset")
    chosen = names("--sections", sections, SECTIONS) if sections else SECTIONS
    token_counts = numbers("--lengths", lengths) if lengths else None
    from ..results import open_results
    from .reports import TimedModel, plan_for, report_model

    plan = plan_for(device, token_counts, read_up_to, rounds=rounds, tokens=tokens, compile=compile)
    with open_results(json, resumed=True) as results:
        report_model(TimedModel(model, preset, donor, device, dtype), chosen, plan, results)


@app.command("llama.cpp")
def time_beside_llama_cpp(
    model: Model,
    file: Annotated[Path, typer.Argument(help="A long text, from which the prompts are cut.", show_default=False)],
    gguf: Annotated[Path, typer.Option(exists=True, dir_okay=False, help="The donor in f16.", show_default=False)],
    q8_0: Annotated[
        Path | None, typer.Option("--q8", exists=True, dir_okay=False, help="The donor in Q8_0, to meet --8bit.")
    ] = None,
    lengths: Annotated[str, typer.Option(help="Prompts, in tokens, besides a short one.")] = "1024,4096,32768",
    rounds: Rounds = 4,
    json: Json = None,
) -> None:
    """`norn serve` beside llama-server with the donor, on the CPU: reading, decoding, drafts and eight clients."""
    token_counts = numbers("--lengths", lengths)
    from ...common.files import read_text
    from ..results import open_results
    from .llama_cpp import describe, run

    with open_results(json, plotted=False) as results:
        rows = []
        for row in run(model, read_text(file), gguf, q8_0, token_counts, rounds):
            print(describe(row), flush=True)
            rows.append(row)
            results.write({"rows": rows})


@app.command("launches")
def count_launches(
    preset: Annotated[str, typer.Option(help="v20-5b or v20-9b.")] = "v20-5b", json: Json = None
) -> None:
    """The operations that 1,024 prompt tokens make a GPU launch, beside Qwen3's. It needs Triton but no GPU."""
    from ..results import open_results
    from .launches import run
    from .pairs import preset_config

    with open_results(json, plotted=False) as results:
        counts = run(preset_config(preset))
        print("Norn: {norn}; Qwen3: {qwen3}; {ratio:.2f}x".format(**counts))
        results.write({"preset": preset, **counts})


@app.command("memory")
def count_memory(device: Device = "auto", json: Json = None) -> None:
    """Bytes that the two presets need in NF4: measured on a GPU, counted from two layers on a CPU."""
    from ...common.loading import pick_device
    from ..results import open_results
    from .memory import describe, run

    with open_results(json, plotted=False) as results:
        print(describe(counted := run(pick_device(device))))
        results.write(counted)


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
    from ...common.files import read_text
    from ...common.loading import load_tokenizer
    from ...common.prompts import encode_text
    from ..results import open_results
    from .serve import run

    with open_results(json, plotted=False) as results:
        tokenizer = load_tokenizer(model)
        ids = encode_text(tokenizer, read_text(file))
        if len(ids) < tokens:
            raise ValueError(f"{file} has {len(ids)} tokens, fewer than --tokens {tokens}")
        arguments = [model, "--device", device, "--dtype", dtype, *(["--4bit"] if four_bit else [])]
        sections = {}
        for name, figures in run(arguments, tokenizer.decode(ids[:tokens]), requests):
            sections[name] = figures
            for figure, value in figures.items():
                print(f"{name}.{figure}: {round(value, 2) if isinstance(value, float) else value}", flush=True)
        results.write(sections)


@app.command("recall")
def time_recall(
    model: Model,
    file: Annotated[Path, typer.Argument(help="A UTF-8 text, which is repeated as needed.", show_default=False)],
    tokens: Annotated[int, typer.Option(min=1024, help="Of the document.")] = 2**20,
    donor: Annotated[str | None, typer.Option(help="Its folder or Hub name.", show_default="the model's own")] = None,
    device: Device = "auto",
    dtype: Dtype = "auto",
    json: Json = None,
) -> None:
    """Skimming a long document, and the first token of an answer about it."""
    from ...common.files import read_text
    from ...common.loading import load_model, load_norn, load_tokenizer
    from ..results import open_results
    from .recall import run

    with open_results(json, plotted=False) as results:
        text, norn = read_text(file), load_norn(model, device, dtype)
        if not (norn.config.archive_tokens and (donor := donor or norn.config.donor)):
            raise ValueError(f"{model} must have an archive, and a donor or --donor")
        sections = {}
        for name, figures in run(norn, load_model(donor, device, dtype), load_tokenizer(model), text, tokens):
            sections[name] = figures
            print(f"{name}: {figures}", flush=True)
        results.write(sections)


@app.command("commands")
def time_commands(
    model: Model,
    file: Annotated[Path, typer.Argument(help="A UTF-8 text of at least 2,000 words.", show_default=False)],
    only: Annotated[str | None, typer.Option(help="Some of the commands, such as chat,convert.")] = None,
    json: Json = None,
) -> None:
    """Each command from start to exit, on a small input and on one ten times as large."""
    from ..results import open_results
    from .commands import COMMANDS, run

    with open_results(json, plotted=False) as results:
        rows = []
        for row in run(model, file, names("--only", only, list(COMMANDS)) if only else list(COMMANDS)):
            print("{command}, {size} {unit}: {seconds} s".format(**row), flush=True)
            rows.append(row)
            results.write({"rows": rows})


@app.command("options")
def compare_options(
    text: Annotated[
        list[str] | None, typer.Option(help="A file, folder or data set to train on.", show_default="Python's manual")
    ] = None,
    steps: Annotated[int, typer.Option(min=1, help="Of each run.")] = 300,
    seeds: Annotated[int, typer.Option(min=1, help="Runs of each option at its best learning rate.")] = 3,
    workers: Workers = None,
    device: Device = "auto",
    json: Json = None,
) -> None:
    """Each block option beside the plain model: loss, time and memory. Run it again with the same --json to resume."""
    from .options import ARMS, time_early_exit, training_plan
    from .tasks.run import Comparison

    comparison = Comparison(arms=ARMS, seeds=seeds, workers=workers, device=device, path=json)
    comparison.run({"characters": training_plan(text or [], steps)}, time_early_exit)


app.command("tasks")(bench_tasks)
