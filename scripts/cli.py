"""Assembles the subcommands."""

from typing import Annotated

import typer

from . import chat, convert, inspection, push, serve, train, vision
from .chat import duet
from .chat.command import SeveralNames
from .common.process import run_program
from .lab import bench, eval, redraw
from .lab.eval.vision import eval_pictures, eval_vision

app = typer.Typer(
    help="Language models with a fixed-size state that still remember.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)
app.command()(convert.convert)
app.command()(convert.add_recall)
app.command(cls=SeveralNames)(chat.chat)
app.command()(push.push)
app.command()(serve.serve)
app.command()(inspection.inspect)
app.command(cls=SeveralNames)(duet.duet)
app.command()(redraw.plot)
app.add_typer(train.app, name="train")
app.add_typer(eval.app, name="eval")
app.add_typer(bench.app, name="bench")
app.add_typer(
    export := typer.Typer(help="Write a model's parts for other programs.", no_args_is_help=True), name="export"
)
train.app.command("projector")(vision.train_projector)
eval.app.command("pictures")(eval_pictures)
eval.app.command("vision")(eval_vision)
export.command("mmproj")(vision.export_mmproj)


def show_version(asked: bool) -> None:
    if asked:
        from importlib.metadata import version

        typer.echo(f"norn {version('norn-lm')}")
        raise typer.Exit


@app.callback()
def options(
    version: Annotated[
        bool, typer.Option("--version", help="Print the version and exit.", callback=show_version, is_eager=True)
    ] = False,
) -> None:
    pass


def main() -> None:
    run_program(app)


if __name__ == "__main__":
    main()
