"""Assembles the subcommands, and turns what a user can put right into one line and a non-zero exit."""

import sys

import typer

from . import bench, chat, convert, duet, eval, inspection, plot, push, serve, train, vision

EXTRAS = {
    "PIL": "vision",
    "accelerated_scan": "bench",
    "bitsandbytes": "nf4",
    "datasets": "train",
    "fastapi": "serve",
    "fla": "bench",
    "gguf": "vision",
    "joblib": "bench",
    "lm_eval": "eval",
    "matplotlib": "eval",
    "openai": "eval",
    "peft": "train",
    "psutil": "eval",
    "pydantic": "serve",
    "reasoning_gym": "eval",
    "starlette": "serve",
    "triton": "kernels",
    "uvicorn": "serve",
}

app = typer.Typer(
    help="Language models with a fixed-size state that still remember.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)
app.command()(convert.convert)
app.command()(chat.chat)
app.command()(push.push)
app.command()(serve.serve)
app.command()(inspection.inspect)
app.command()(duet.duet)
app.command()(plot.plot)
app.add_typer(train.app, name="train")
app.add_typer(eval.app, name="eval")
app.add_typer(bench.app, name="bench")
app.add_typer(
    export := typer.Typer(help="Write a model's parts for other programs.", no_args_is_help=True), name="export"
)
train.app.command("projector")(vision.train_projector)
eval.app.command("vision")(vision.eval_vision)
export.command("mmproj")(vision.export_mmproj)


def main() -> None:
    try:
        app()
    except ModuleNotFoundError as error:
        package = (error.name or "").partition(".")[0]
        if package not in EXTRAS:
            raise
        sys.exit(f"norn: this needs {package}. In Norn's checkout, run: pip install '.[{EXTRAS[package]}]'")
    except (OSError, ValueError) as error:
        sys.exit(f"norn: {' '.join(str(error).split())}")


if __name__ == "__main__":
    main()
