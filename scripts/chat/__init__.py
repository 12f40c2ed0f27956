"""`norn chat`: a conversation in the terminal, about files and pictures if you like."""

import re
from contextlib import nullcontext
from functools import partial
from pathlib import Path
from typing import Annotated

import typer

from ..common.arguments import Device, Dtype, EightBit, FourBit
from ..engine.events import DEFAULT_MAX_TOKENS, Settings

ADDRESS = re.compile(r"https?://|(localhost|[\d.]+|\[[\da-f:]+\]):\d+(/|$)", re.IGNORECASE)

Files = Annotated[
    list[Path] | None,
    typer.Option("--file", help="Documents or folders to read first, or -: text, PDF, Office, EPUB or HTML."),
]
MaxTokens = Annotated[int, typer.Option(min=1, help="The longest reply, reasoning included.")]
Temperature = Annotated[float | None, typer.Option(min=0, max=2, help="0 is greedy. Default: the model's own.")]
SamplingSeed = Annotated[int | None, typer.Option(help="Makes sampling repeatable.")]
Think = Annotated[bool, typer.Option(help="Let a reasoning model think before it answers.")]


def chat(
    model: Annotated[
        str, typer.Argument(help="A Norn folder or Hub name, or the URL of a running norn serve.", show_default=False)
    ],
    files: Files = None,
    images: Annotated[
        list[Path] | None, typer.Option("--image", help="Pictures, or folders of them, to look at first.")
    ] = None,
    prompt: Annotated[str | None, typer.Option(help="Print the answer to this and exit.")] = None,
    state: Annotated[
        Path | None, typer.Option(help="Continue from this file, and keep the conversation in it.")
    ] = None,
    read_only: Annotated[bool, typer.Option("--read-only", help="Leave the --state file as it is.")] = False,
    system: Annotated[str | None, typer.Option(help="The system prompt of a new conversation.")] = None,
    max_tokens: MaxTokens = DEFAULT_MAX_TOKENS,
    temperature: Temperature = None,
    seed: SamplingSeed = None,
    think: Think = True,
    recall: Annotated[bool, typer.Option(help="Re-read what answers a question, and print it.")] = True,
    skim: Annotated[bool, typer.Option(help="Read the middle of a long text for the archive alone.")] = True,
    api_key: Annotated[str | None, typer.Option(envvar="NORN_API_KEY", help="For a server that asks for one.")] = None,
    device: Device = "auto",
    dtype: Dtype = "auto",
    four_bit: FourBit = False,
    eight_bit: EightBit = False,
) -> None:
    """Chat with a model. Only the answers go to standard output."""
    from .reading import find_pictures, read_documents, read_piped
    from .remote import RemoteConversation
    from .session import Session

    if prompt is not None and not prompt.strip():
        raise ValueError("--prompt is empty")
    if remote := ADDRESS.match(model):
        if state or read_only:
            raise ValueError("--state and --read-only need a model on this machine; a server keeps its own states")
        loading = {"--device": device != "auto", "--dtype": dtype != "auto", "--4bit": four_bit, "--8bit": eight_bit}
        if given := [option for option, is_given in loading.items() if is_given]:
            raise ValueError(f"{given[0]} cannot apply to a server, whose model is loaded; give it to norn serve")
    documents = read_documents(files) + ([] if prompt is None else read_piped(files))
    if read_only and not (state and state.is_file()):
        raise ValueError("--read-only needs a --state file that exists")
    settings = Settings(max_tokens=max_tokens, temperature=temperature, seed=seed, recall=recall, skim=skim)

    def run(session: Session, pictures: list[Path]) -> None:
        session.read(documents, pictures)
        if prompt is None:
            session.converse()
        else:
            session.answer(prompt)

    if remote:
        run(Session(RemoteConversation(model, api_key, system, think), settings), find_pictures(images))
        return

    from ...files_norn import locked

    with locked(state) if state and not read_only else nullcontext():
        from ..common.loading import load_for_replies, load_processor, load_tokenizer
        from ..engine.conversation import Conversation
        from .state import StateFile

        processor, pictures = load_processor(model, required=bool(images)), find_pictures(images)
        state_file = StateFile(state, read_only) if state else None
        weights = load_for_replies(model, device, dtype, four_bit, eight_bit)
        conversation = Conversation(weights, load_tokenizer(model), system, think, processor)
        if state_file:
            state_file.restore(conversation)
        save = partial(state_file.save, conversation, settings) if state_file else None
        run(Session(conversation, settings, save), pictures)
