"""`norn duet`: an architect drafts and a verifier critiques, with two caches on one copy of the weights."""

import json
import re
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Annotated, NamedTuple

import typer

from ..common.arguments import Device, Dtype, EightBit, FourBit, Model, Overwrite
from ..engine.events import DEFAULT_MAX_TOKENS, Settings
from . import Files, MaxTokens, SamplingSeed, Temperature, Think

INSTRUCTIONS = {
    "architect": "You are the architect. Solve the task. When a verifier finds faults, answer with your whole "
    "solution again, corrected.",
    "verifier": "You are the verifier. Check the architect's draft against the task, and name each fault briefly. "
    "End with one line: VERDICT: APPROVE if the draft is right and complete, or else VERDICT: REVISE.",
}
NO_AGREEMENT = 3  # the exit status; 1 is an error and 2 is wrong usage


class DuetTurn(NamedTuple):
    round: int
    role: str
    text: str


def approves(critique: str) -> bool:
    """Only a last line that is the verdict counts, so quoting the instructions or the draft approves nothing."""
    return re.fullmatch(r"\W*verdict\W+approved?\W*", critique.strip().rpartition("\n")[2], re.IGNORECASE) is not None


def debate(task: str, rounds: int, ask: Callable[[int, str, str], str]) -> Iterator[DuetTurn]:
    """`ask(round, role, message)` gives that role's answer. Each role remembers its own earlier turns."""
    request, preamble = task, f"Task:\n{task}\n\n"
    for number in range(1, rounds + 1):
        draft = ask(number, "architect", request)
        yield DuetTurn(number, "architect", draft)
        critique = ask(number, "verifier", f"{preamble}Draft {number}:\n{draft}\n\nCheck it, and give your verdict.")
        yield DuetTurn(number, "verifier", critique)
        if approves(critique):
            return
        request, preamble = f"The verifier says:\n{critique}\n\nWrite your whole solution again, corrected.", ""


def duet(
    model: Model,
    prompt: Annotated[str, typer.Option(help="The task.", show_default=False)],
    files: Files = None,
    rounds: Annotated[int, typer.Option(min=1, help="The most drafts.")] = 3,
    transcript: Annotated[Path, typer.Option(help="Saved after every turn.")] = Path("duet.json"),
    overwrite: Overwrite = False,
    max_tokens: MaxTokens = DEFAULT_MAX_TOKENS,
    temperature: Temperature = None,
    seed: SamplingSeed = None,
    think: Think = True,
    device: Device = "auto",
    dtype: Dtype = "auto",
    four_bit: FourBit = False,
    eight_bit: EightBit = False,
) -> None:
    """Let an architect and a verifier work on a task until they agree. Exits with 3 if the rounds run out."""
    from ..common.outputs import check_output, write_text
    from .reading import read_documents, read_piped

    documents = read_documents(files) + read_piped(files)
    if not prompt.strip():
        raise ValueError("--prompt is empty")
    check_output(transcript, overwrite, mark=rb'\A\{\n "model": .*\n "task": ')

    from ..common.loading import load_for_replies, load_tokenizer
    from ..engine.conversation import Conversation
    from .terminal import attach_documents, notes, show_answer

    weights, tokenizer = load_for_replies(model, device, dtype, four_bit, eight_bit), load_tokenizer(model)
    pair = {role: Conversation(weights, tokenizer, system, think) for role, system in INSTRUCTIONS.items()}
    for conversation in pair.values():
        attach_documents(conversation, documents)
    settings = Settings(max_tokens=max_tokens, temperature=temperature, seed=seed)

    def ask(number: int, role: str, message: str) -> str:
        print(f"## Round {number}: {role}\n", flush=True)
        show_answer(pair[role], message, settings)
        print()
        return pair[role].messages[-1]["content"]

    turns, outcome = [], "unfinished"
    for turn in debate(prompt, rounds, ask):
        turns.append(turn._asdict())
        if turn.role == "verifier" and approves(turn.text):
            outcome = "agreed"
        elif len(turns) == 2 * rounds:
            outcome = "out of rounds"
        record = {"model": model, "task": prompt, "outcome": outcome, "turns": turns}
        write_text(transcript, json.dumps(record, indent=1, ensure_ascii=False) + "\n")
    if outcome != "agreed":
        notes.print(f"Out of rounds: the verifier approved none of {rounds} drafts. The transcript is {transcript}.")
        raise typer.Exit(NO_AGREEMENT)
    notes.print(f"Agreed in round {len(turns) // 2}. The transcript is {transcript}.")
