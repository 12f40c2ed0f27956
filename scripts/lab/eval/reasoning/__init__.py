"""`norn eval reasoning`: 1,000 seeded questions in 15 groups, for model folders and OpenAI-compatible servers."""

from typing import Annotated

import typer

from ....common.arguments import Device, Dtype, FourBit, Json, Seed, names

QUESTIONS = 1000
GROUPS = (
    "graphs",
    "kinship",
    "analogies",
    "word-problems",
    "modular-sequences",
    "combinatorics",
    "number-theory",
    "code-tracing",
    "algorithms",
    "negative-constraints",
    "causal",
    "logic",
    "false-premises",
    "science",
    "arithmetic",
)
WORKING_TOKENS, DIRECT_TOKENS = 2048, 24


def eval_reasoning(
    models: Annotated[
        list[str],
        typer.Argument(
            help="Folders, Hub names or addresses (http://HOST/v1#NAME). Each is compared with the first.",
            show_default=False,
        ),
    ],
    direct: Annotated[bool, typer.Option("--direct", help="Ask for the answer alone, with no working.")] = False,
    max_tokens: Annotated[
        int | None,
        typer.Option(min=1, help="Tokens in a reply.", show_default=f"{WORKING_TOKENS}, or {DIRECT_TOKENS} if direct"),
    ] = None,
    groups: Annotated[str | None, typer.Option(help=f"Some of {', '.join(GROUPS)}. All, if unset.")] = None,
    limit: Annotated[
        int, typer.Option(min=1, max=QUESTIONS, help="Ask this many, spread evenly over the groups.")
    ] = QUESTIONS,
    gsm8k: Annotated[str, typer.Option(help="A path or datasets name.")] = "openai/gsm8k:main:test",
    arc_easy: Annotated[str, typer.Option(help="A path or datasets name.")] = "allenai/ai2_arc:ARC-Easy:test",
    batch_size: Annotated[int, typer.Option(min=1, help="Questions answered, or requests open, at once.")] = 8,
    seed: Seed = 0,
    device: Device = "auto",
    dtype: Dtype = "auto",
    four_bit: FourBit = False,
    json: Json = None,
) -> None:
    """1,000 reasoning questions in 15 groups, for any chat model. A server's key is read from NORN_API_KEY."""
    chosen = names("--groups", groups, GROUPS) if groups else GROUPS
    from .prompting import Prompting
    from .run import find_models, run
    from .suite import build_suite

    prompting = Prompting(direct, max_tokens or (DIRECT_TOKENS if direct else WORKING_TOKENS), batch_size)
    found = find_models(models, device, dtype, four_bit)
    run(found, build_suite(seed, chosen, gsm8k, arc_easy), limit, prompting, seed, json)
