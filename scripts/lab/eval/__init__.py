"""`norn eval`: what a model remembers, each result beside its controls."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from ...common.arguments import Device, Dtype, EightBit, FourBit, Json, Model, Seed, names, numbers
from .choices import ARMS, PRESSES, QUESTION_ARMS, READERS, RULER_TASKS, SWAPS, TASKS, ModelSource, case_counts
from .reasoning import eval_reasoning

if TYPE_CHECKING:
    from .arms import Arms

app = typer.Typer(
    help="Measure what a model remembers, beside its controls. With --json, a rerun resumes.", no_args_is_help=True
)

ArmNames = Annotated[str | None, typer.Option("--arms", help=f"Some of {', '.join(ARMS)}. All, if unset.")]
BatchSize = Annotated[int, typer.Option(min=1, help="Questions answered at once.")]
Donor = Annotated[str | None, typer.Option(help="The donor's folder or Hub name.", show_default="the model's own")]
Kvpress = Annotated[
    Path | None,
    typer.Option(
        exists=True, dir_okay=False, help=f"A Python that has kvpress. It adds the arms {', '.join(PRESSES)}."
    ),
]
Skim = Annotated[bool, typer.Option(help="Skim the middle of a long document, as norn chat does.")]
Text = Annotated[
    list[str] | None,
    typer.Option(help="A file, folder or datasets name; repeatable.", show_default="Python's language reference"),
]


def _load_arms(chosen: str | None, known: tuple[str, ...], source: ModelSource) -> "Arms":
    arms = names("--arms", chosen, known) if chosen else known
    if source.four_bit and set(arms) & set(PRESSES):
        raise ValueError("kvpress is not run in NF4; drop --4bit or --kvpress")
    from .arms import Arms

    return Arms(source, arms)


@app.command("questions")
def questions_command(
    model: Model,
    data: Annotated[
        list[str] | None,
        typer.Option(
            help="A data set with SQuAD's fields, or code, log, table or chat; repeatable.",
            show_default="rajpurkar/squad",
        ),
    ] = None,
    text: Text = None,
    lengths: Annotated[str, typer.Option(help="Document lengths in tokens.")] = "32768",
    questions: Annotated[int, typer.Option(min=1, help="Questions answered about each document.")] = 100,
    searched: Annotated[int, typer.Option(min=1, help="Questions for the find- arms, which write no answer.")] = 400,
    unrelated: Annotated[str | None, typer.Option(help="Also ask these, of a data set with ARC's fields.")] = None,
    arms: Annotated[str, typer.Option("--arms", help=f"Some of {', '.join(QUESTION_ARMS)}.")] = ",".join(READERS),
    skim: Skim = True,
    donor: Donor = None,
    batch_size: BatchSize = 16,
    seed: Seed = 0,
    device: Device = "auto",
    dtype: Dtype = "auto",
    four_bit: FourBit = False,
    eight_bit: EightBit = False,
    json: Json = None,
) -> None:
    """Questions about what a long document says, beside the donor with the right paragraph and behind BM25."""
    sizes = numbers("--lengths", lengths)
    from .questions import QuestionOptions, run

    options = QuestionOptions(
        sources=data or ["rajpurkar/squad"],
        text=text or [],
        lengths=sizes,
        questions=questions,
        searched=searched,
        unrelated=unrelated,
        skim=skim,
        seed=seed,
        batch_size=batch_size,
    )
    run(_load_arms(arms, QUESTION_ARMS, ModelSource(model, donor, device, dtype, four_bit, eight_bit)), options, json)


@app.command("recall")
def recall_command(
    model: Model,
    text: Text = None,
    lengths: Annotated[str, typer.Option(help="Document lengths in tokens.")] = "4096,32768",
    documents: Annotated[int, typer.Option(min=1, help="Documents of each length.")] = 4,
    cases: Annotated[
        str, typer.Option(help="The cases in each document. one=1 hides a single fact.")
    ] = "one=4,four=1,lookalike=2,corrected=2,instruction=2",
    checkpoints: Annotated[str | None, typer.Option(help="Also ask at these lengths, of the facts so far.")] = None,
    arms: ArmNames = None,
    skim: Skim = True,
    kvpress: Kvpress = None,
    donor: Donor = None,
    batch_size: BatchSize = 16,
    seed: Seed = 0,
    device: Device = "auto",
    dtype: Dtype = "auto",
    four_bit: FourBit = False,
    json: Json = None,
) -> None:
    """Facts planted at every depth of real text, asked for in a chat."""
    sizes, counts = numbers("--lengths", lengths), case_counts(cases)
    stops = numbers("--checkpoints", checkpoints) if checkpoints else []
    from .recall import RecallOptions, run

    loaded = _load_arms(arms, ARMS + PRESSES if kvpress else ARMS, ModelSource(model, donor, device, dtype, four_bit))
    loaded.skim = skim
    options = RecallOptions(
        sources=text or [],
        lengths=sizes,
        checkpoints=stops,
        documents=documents,
        cases=counts,
        seed=seed,
        batch_size=batch_size,
        kvpress=kvpress,
    )
    run(loaded, options, json)


@app.command("text")
def text_command(
    model: Model,
    text: Text = None,
    length: Annotated[int, typer.Option(min=256, help="Tokens in a document.")] = 8192,
    documents: Annotated[int, typer.Option(min=2, help="Documents from each source; an even number.")] = 2,
    score_every: Annotated[int, typer.Option(min=1, help="Score one piece of 256 tokens in this many.")] = 1,
    arms: ArmNames = None,
    donor: Donor = None,
    seed: Seed = 0,
    device: Device = "auto",
    dtype: Dtype = "auto",
    four_bit: FourBit = False,
    eight_bit: EightBit = False,
    json: Json = None,
) -> None:
    """KL divergence from the donor, and perplexity, by position."""
    from .text import TextOptions, run

    loaded = _load_arms(arms, ARMS, ModelSource(model, donor, device, dtype, four_bit, eight_bit))
    options = TextOptions(sources=text or [], length=length, documents=documents, every=score_every, seed=seed)
    run(loaded, options, json)


@app.command("qa")
def qa_command(
    model: Model,
    data: Annotated[
        list[str] | None,
        typer.Option(help="SQuAD or bAbI, by path or datasets name; repeatable.", show_default="rajpurkar/squad"),
    ] = None,
    text: Text = None,
    documents: Annotated[int, typer.Option(min=1, help="Documents for each --data.")] = 4,
    passages: Annotated[int, typer.Option(min=1, help="Paragraphs or stories in each document.")] = 4,
    gap: Annotated[int, typer.Option(min=0, help="Tokens of text after the last passage, at least.")] = 2000,
    arms: ArmNames = None,
    skim: Skim = True,
    kvpress: Kvpress = None,
    donor: Donor = None,
    batch_size: BatchSize = 16,
    seed: Seed = 0,
    device: Device = "auto",
    dtype: Dtype = "auto",
    four_bit: FourBit = False,
    json: Json = None,
) -> None:
    """SQuAD paragraphs and bAbI stories, read long before their questions."""
    from .qa import QaOptions, run

    loaded = _load_arms(arms, ARMS + PRESSES if kvpress else ARMS, ModelSource(model, donor, device, dtype, four_bit))
    loaded.skim = skim
    options = QaOptions(
        tasks=data or ["rajpurkar/squad"],
        sources=text or [],
        documents=documents,
        passages=passages,
        gap=gap,
        seed=seed,
        batch_size=batch_size,
        kvpress=kvpress,
    )
    run(loaded, options, json)


@app.command("short")
def short_command(
    model: Model,
    tasks: Annotated[str, typer.Option(help="The tasks to run.")] = ",".join(TASKS),
    lambada: Annotated[str, typer.Option(help="A path or datasets name.")] = "EleutherAI/lambada_openai:default:test",
    piqa: Annotated[str, typer.Option(help="A path or datasets name.")] = "baber/piqa::validation",
    arc_easy: Annotated[str, typer.Option(help="A path or datasets name.")] = "allenai/ai2_arc:ARC-Easy:test",
    limit: Annotated[int | None, typer.Option(min=1, help="Items sampled from each task.", show_default="all")] = None,
    arms: ArmNames = None,
    donor: Donor = None,
    batch_size: BatchSize = 8,
    seed: Seed = 0,
    device: Device = "auto",
    dtype: Dtype = "auto",
    four_bit: FourBit = False,
    json: Json = None,
) -> None:
    """LAMBADA, PIQA and ARC-Easy through lm-eval. Items start from an empty state, so no arm is swapped."""
    sources = dict(zip(TASKS, (lambada, piqa, arc_easy), strict=True))
    chosen = {task: sources[task] for task in names("--tasks", tasks, TASKS)}
    from .short import ShortOptions, run

    loaded = _load_arms(
        arms, tuple(arm for arm in ARMS if arm not in SWAPS), ModelSource(model, donor, device, dtype, four_bit)
    )
    options = ShortOptions(sources=chosen, limit=limit, seed=seed, batch_size=batch_size)
    run(loaded, options, json)


@app.command("ruler")
def ruler_command(
    model: Model,
    tasks: Annotated[str, typer.Option(help="The tasks to run.")] = ",".join(RULER_TASKS),
    lengths: Annotated[str, typer.Option(help="Prompt lengths in tokens. The donor reads 4096.")] = "32768",
    samples: Annotated[int, typer.Option(min=1, max=500, help="Of each task and length.")] = 34,
    arms: Annotated[str, typer.Option("--arms", help="Some of donor, norn.")] = "donor,norn",
    skim: Skim = True,
    donor: Donor = None,
    batch_size: BatchSize = 4,
    device: Device = "auto",
    dtype: Dtype = "auto",
    four_bit: FourBit = False,
    json: Json = None,
) -> None:
    """The RULER tasks that need no download, through lm-eval."""
    chosen, sizes = names("--tasks", tasks, RULER_TASKS), numbers("--lengths", lengths)
    from .ruler import RulerOptions, run

    loaded = _load_arms(arms, ("donor", "norn"), ModelSource(model, donor, device, dtype, four_bit))
    loaded.skim = skim
    options = RulerOptions(tasks=chosen, lengths=sizes, count=samples, batch_size=batch_size)
    run(loaded, options, json)


@app.command("stream")
def stream_command(
    model: Model,
    text: Text = None,
    tokens: Annotated[int, typer.Option(min=1, help="Read to the first stop at or past this many tokens.")] = 2**20,
    every: Annotated[int, typer.Option(min=256, help="Tokens between stops.")] = 2**15,
    arms: ArmNames = "norn",
    batch_size: BatchSize = 16,
    seed: Seed = 0,
    device: Device = "auto",
    dtype: Dtype = "auto",
    four_bit: FourBit = False,
    json: Json = None,
) -> None:
    """One very long document: drift, finiteness, resident memory and recall by age. The donor cannot read it."""
    from .stream import LongStreamOptions, run

    loaded = _load_arms(
        arms, tuple(arm for arm in ARMS if arm != "donor"), ModelSource(model, None, device, dtype, four_bit)
    )
    options = LongStreamOptions(sources=text or [], tokens=tokens, every=every, seed=seed, batch_size=batch_size)
    run(loaded, options, json)


app.command("reasoning")(eval_reasoning)
