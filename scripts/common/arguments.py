"""Arguments that several commands share. Imports nothing heavy."""

from pathlib import Path
from typing import Annotated, Literal

import typer

DtypeName = Literal["auto", "float32", "bfloat16", "float16"]

Model = Annotated[str, typer.Argument(help="A Norn folder or Hub name.", show_default=False)]
Device = Annotated[str, typer.Option(help="cpu, cuda, cuda:1, mps... auto takes a GPU when there is one.")]
Dtype = Annotated[DtypeName, typer.Option(help="auto is bfloat16; without it, float32 on a CPU and float16 on a GPU.")]
FourBit = Annotated[bool, typer.Option("--4bit", help="Load the weights in NF4.")]
Json = Annotated[Path | None, typer.Option("--json", help="Write the results here, and their plot beside them.")]
Overwrite = Annotated[bool, typer.Option("--overwrite", help="Replace the output if it exists.")]
Seed = Annotated[int, typer.Option(help="Seed of everything random.")]
Workers = Annotated[int | None, typer.Option(min=1, help="Runs at a time.", show_default="one a core; on a GPU, 1")]
