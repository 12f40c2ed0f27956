"""`norn inspect`: one HTML page that shows what a model keeps of a text."""

from pathlib import Path
from typing import Annotated

import typer

from ..common.arguments import Device, Dtype, FourBit, Model, Overwrite


def inspect(
    model: Model,
    file: Annotated[Path, typer.Argument(help="A document, or a folder of them.", show_default=False)],
    out: Annotated[Path | None, typer.Option(help="Default: the file's name with .html, in this folder.")] = None,
    prompt: Annotated[str | None, typer.Option(help="Also show what this question lights up.")] = None,
    threshold: Annotated[float, typer.Option(min=0, max=1, help="Count the tokens with more surprise.")] = 0.5,
    overwrite: Overwrite = False,
    device: Device = "auto",
    dtype: Dtype = "auto",
    four_bit: FourBit = False,
) -> None:
    """Write a page that shows which tokens the slots kept, and how strongly each was written to memory."""
    from ..chat.reading import read_documents
    from ..common.outputs import check_output, write_text

    documents = read_documents([file])
    text = "\n\n".join((document.heading if len(documents) > 1 else "") + document.text for document in documents)
    named = file.resolve() if file.is_dir() else file  # "." has no name
    if prompt is not None and not prompt.strip():
        raise ValueError("--prompt is empty")
    out = out or Path(f"{named.stem}.html")
    if out.exists() and file.exists() and out.samefile(file):
        raise ValueError(f"the page would replace {file} itself; choose another with --out")
    check_output(out, overwrite, mark=rb"<title>.*: what .* kept</title>")

    from ..common.loading import load_norn, load_tokenizer
    from .page import read, render

    reading = read(load_norn(model, device, dtype, four_bit), load_tokenizer(model), text, prompt)
    write_text(out, render(reading, named.name, Path(model).name or model, threshold))
    typer.echo(out)
