"""Arguments that several commands share, and readers of lists with commas. Imports nothing heavy."""

from collections.abc import Sequence
from pathlib import Path
from typing import Annotated, Literal

import typer

DtypeName = Literal["auto", "float32", "bfloat16", "float16"]

Model = Annotated[str, typer.Argument(help="A Norn folder or Hub name.", show_default=False)]
Device = Annotated[str, typer.Option(help="cpu, cuda, cuda:1, mps... auto takes a GPU when there is one.")]
Dtype = Annotated[DtypeName, typer.Option(help="auto is bfloat16; without it, float32 on a CPU and float16 on a GPU.")]
FourBit = Annotated[bool, typer.Option("--4bit", help="Load the weights in NF4.")]
EightBit = Annotated[bool, typer.Option("--8bit", help="Load the weights in int8.")]
Json = Annotated[Path | None, typer.Option("--json", help="Write the results here, and their plot beside them.")]
Overwrite = Annotated[bool, typer.Option("--overwrite", help="Replace the output if it exists.")]
Seed = Annotated[int, typer.Option(help="Seed of everything random.")]
Workers = Annotated[int | None, typer.Option(min=1, help="Runs at a time.", show_default="one a core; on a GPU, 1")]


def names(option: str, text: str, known: Sequence[str]) -> list[str]:
    given = [name.strip() for name in text.split(",")]
    if unknown := [name for name in given if name not in known]:
        raise ValueError(f"{option} has {unknown[0]!r}; the choices are {', '.join(known)}")
    return [name for name in known if name in given]


def numbers(option: str, text: str) -> list[int]:
    parts = [part.strip() for part in text.split(",")]
    if not all(part.isdecimal() and int(part) for part in parts):
        raise ValueError(f"{option} takes positive whole numbers separated by commas, not {text!r}")
    return sorted({int(part) for part in parts})
