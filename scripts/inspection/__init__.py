"""`norn inspect`: one HTML page that shows what a model keeps of a text."""

from pathlib import Path
from typing import Annotated

import typer

from ..chat import read_documents
from ..common.arguments import Device, Dtype, FourBit, Model, Overwrite
from ..common.outputs import check_output, write_text


def inspect(
    model: Model,
    file: Annotated[Path, typer.Argument(help="A UTF-8 text.", show_default=False)],
    out: Annotated[Path | None, typer.Option(help="Default: the file's name with .html, in this folder.")] = None,
    prompt: Annotated[str | None, typer.Option(help="Also show what this question lights up.")] = None,
    threshold: Annotated[float, typer.Option(min=0, max=1, help="Count the tokens with more surprise.")] = 0.5,
    overwrite: Overwrite = False,
    device: Device = "auto",
    dtype: Dtype = "auto",
    four_bit: FourBit = False,
) -> None:
    """Write a page that shows which tokens the slots kept, and how strongly each was written to memory."""
    [document] = read_documents([file])
    if prompt is not None and not prompt.strip():
        raise ValueError("--prompt is empty")
    out = out or Path(f"{file.stem}.html")
    if out.exists() and file.exists() and out.samefile(file):
        raise ValueError(f"the page would replace {file} itself; choose another with --out")
    check_output(out, overwrite, mark=rb"<title>.*: what .* kept</title>")

    from ..common.loading import load_norn, load_tokenizer
    from .page import read, render

    reading = read(load_norn(model, device, dtype, four_bit), load_tokenizer(model), document.text, prompt)
    write_text(out, render(reading, file.name, Path(model).name or model, threshold))
    typer.echo(out)
