"""Times `norn serve` beside llama.cpp's server, which runs the donor. Both get the same requests, and take turns."""

import json
import shutil
import socket
import subprocess
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing, contextmanager, suppress
from functools import partial
from http.client import HTTPConnection
from itertools import count
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import psutil
import torch

from ....decoding_programs import wait_for_builds
from ...common.loading import load_config, load_tokenizer
from ...common.prompts import Message, encode_text
from ..tables import Row
from ..timing import take_turns
from .serve import ANIMALS, CLIENTS, Answer, Client, said, started_server

REPLY_TOKENS, BATCHED_TOKENS = 64, 128
READ_TOKENS, QUOTED_TOKENS = 512, 96
BATCHED_AT = (1024, 4096)
ROOM = 512  # in llama.cpp's context, for the template and the reply
RIVALS = {"norn": "llama.cpp", "norn --8bit": "llama.cpp Q8_0", "norn drafting": "norn --no-draft"}


def find_program() -> str:
    if not (program := shutil.which("llama-server")):
        raise FileNotFoundError("this needs llama.cpp's llama-server on the PATH, built for this CPU")
    return program


def _post(client: Client, path: str, body: dict[str, Any]) -> None:
    with closing(HTTPConnection(client.address)) as connection:
        connection.request("POST", path, json.dumps(body), {"Content-Type": "application/json"})
        if (response := connection.getresponse()).status != 200:
            raise OSError(f"llama-server answered {path} with {response.read().decode()[:200]}")


@contextmanager
def started_llama(gguf: Path, tokens: int, slots: int, states: str) -> Iterator[Client]:
    """With its defaults, but for a context that holds `tokens` in each slot even past the donor's trained length."""
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    options = {
        "--model": gguf,
        "--port": port,
        "--threads": torch.get_num_threads(),
        "--n-gpu-layers": 0,
        "--parallel": slots,
        "--ctx-size": slots * (tokens + ROOM),
        "--override-kv": f"llama.context_length=int:{2**20}",
        "--slot-save-path": states,
    }
    command = [find_program(), "--offline", *(str(word) for option in options.items() for word in option)]
    with subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as process:
        try:
            client = Client(f"127.0.0.1:{port}", psutil.Process(process.pid))
            while process.poll() is None:
                with suppress(OSError):
                    client.ask(said("Hello"), 2)
                    break
                time.sleep(0.2)
            else:
                raise OSError(f"llama-server could not load {gguf}")
            yield client
        finally:
            process.terminate()


class Requests:
    def __init__(self, model: str, text: str, longest: int) -> None:
        self.tokenizer, config = load_tokenizer(model), load_config(model)
        self.ids = encode_text(self.tokenizer, text)
        if len(self.ids) < (needed := max(longest, 16 * READ_TOKENS)):
            raise ValueError(f"the text has {len(self.ids)} tokens, and this needs {needed}")
        ends = {self.tokenizer.eos_token_id, self.tokenizer.pad_token_id, config.bos_token_id} - {None}
        self.endless = {"logit_bias": {str(token): -100 for token in ends}}

    def passage(self, start: int, tokens: int) -> str:
        return self.tokenizer.decode(self.ids[start : start + tokens])

    def story(self, length: int, number: int = 0) -> list[Message]:
        return said(f"{self.passage(0, length)}\n\nWrite a long story about a {ANIMALS[number]}.".lstrip())

    def sampled(self, client: Client, length: int, tokens: int, number: int = 0) -> Answer:
        """At a temperature of 1, since a greedy reply soon repeats itself, which drafts would make too easy."""
        return client.ask(self.story(length, number), tokens, temperature=1, seed=number, **self.endless)

    def seconds_a_token(self, client: Client, length: int) -> float:
        return _seconds_a_token([self.sampled(client, length, REPLY_TOKENS)])

    def seconds_a_token_in_all(self, client: Client, length: int) -> float:
        with ThreadPoolExecutor(CLIENTS) as pool:
            return _seconds_a_token(
                list(pool.map(partial(self.sampled, client, length, BATCHED_TOKENS), range(CLIENTS)))
            )

    def seconds_to_read(self, client: Client, starts: Iterator[int]) -> float:
        """For each token. Every turn has a passage that the server has not seen."""
        answer = client.ask(said(self.passage(next(starts), READ_TOKENS)), 1, **self.endless)
        return answer.seconds / answer.usage["prompt_tokens"]

    def quotation(self, number: int) -> list[Message]:
        passage = self.passage(number * READ_TOKENS, QUOTED_TOKENS)
        return said(f"Repeat this text exactly, word for word:\n\n{passage}")


def _seconds_a_token(answers: Sequence[Answer]) -> float:
    """Over the time in which all the replies were being written."""
    start, stop = max(each.arrivals[0] for each in answers), min(each.arrivals[-1] for each in answers)
    if stop <= start:
        raise ValueError("the server did not write these replies at the same time")
    shares = (sum(start < at <= stop for at in each.arrivals) / len(each.arrivals) for each in answers)
    return (stop - start) / sum(
        share * each.usage["completion_tokens"] for share, each in zip(shares, answers, strict=True)
    )


def _row(measure: str, length: int, times: Mapping[str, Mapping[str, Any]]) -> Row:
    rates = {name: 1 / each["seconds"] for name, each in times.items()}
    speedups = {ours: rates[ours] / rates[theirs] for ours, theirs in RIVALS.items() if {ours, theirs} <= rates.keys()}
    return {"measure": measure, "length": length, "tokens_per_second": rates, "speedups": speedups, "times": times}


def _in_turns(clients: Mapping[str, Client], timer: Callable[[Client], float], rounds: int) -> dict[str, Any]:
    return take_turns({name: partial(timer, client) for name, client in clients.items()}, rounds, patience=60)


def _after(
    length: int, norns: dict[str, Client], ggufs: dict[str, Path], requests: Requests, rounds: int
) -> Iterator[Row]:
    """Only the first GGUF file reads the prompt, which may take many minutes. The others are given its cache."""

    @contextmanager
    def llamas(slots: int) -> Iterator[dict[str, Client]]:
        with ExitStack() as stack:
            yield {
                name: stack.enter_context(started_llama(gguf, length, slots, states)) for name, gguf in ggufs.items()
            }

    def share(clients: Mapping[str, Client], slots: int) -> None:
        _post(clients["llama.cpp"], f"/slots/{slots - 1}?action=save", {"filename": "read"})
        for client in clients.values():
            for slot in range(slots):
                _post(client, f"/slots/{slot}?action=restore", {"filename": "read"})

    with TemporaryDirectory() as states:
        with llamas(1) as theirs:
            first = {
                name: requests.sampled(each, length, 1)
                for name, each in [*norns.items(), *theirs.items()][: len(norns) + 1]
            }
            share(theirs, 1)
            if length >= BATCHED_AT[-1]:
                yield _row(
                    "reading",
                    length,
                    {name: {"seconds": each.seconds / each.usage["prompt_tokens"]} for name, each in first.items()},
                )
            yield _row(
                "decoding", length, _in_turns(norns | theirs, partial(requests.seconds_a_token, length=length), rounds)
            )
        if length in BATCHED_AT:
            with llamas(CLIENTS) as theirs:
                theirs["llama.cpp"].ask(requests.story(length), 1, id_slot=CLIENTS - 1)
                share(theirs, CLIENTS)
                timer = partial(requests.seconds_a_token_in_all, length=length)
                yield _row("eight clients", length, _in_turns(norns | theirs, timer, 2))


def _drafts(clients: dict[str, Client], requests: Requests, rounds: int) -> Iterator[Row]:
    """Greedy replies, each of which both servers write in turn."""
    cases: dict[str, Callable] = {"a quotation": requests.quotation, "a story": partial(requests.story, 0)}
    for measure, messages in cases.items():
        answers: dict[str, list[Answer]] = {name: [] for name in clients}
        for number in range(min(2 * rounds, len(ANIMALS))):
            for name in list(clients)[:: -1 if number % 2 else 1]:
                answers[name].append(clients[name].ask(messages(number), QUOTED_TOKENS))
        times = {
            name: {
                "seconds": sum(one.seconds - one.first_token_seconds for one in each)
                / sum(one.usage["completion_tokens"] - 1 for one in each)
            }
            for name, each in answers.items()
        }
        same = [one.text == other.text for one, other in zip(*answers.values(), strict=True)]
        yield _row(measure, QUOTED_TOKENS, times) | {"replies": len(same), "equal_replies": sum(same)}


def run(model: str, text: str, gguf: Path, q8_0: Path | None, lengths: Sequence[int], rounds: int) -> Iterator[Row]:
    find_program()
    requests, ggufs = (
        Requests(model, text, max(lengths)),
        {"llama.cpp": gguf} | ({"llama.cpp Q8_0": q8_0} if q8_0 else {}),
    )
    with ExitStack() as stack:
        flags = [[], ["--no-draft"], *([["--8bit"]] if q8_0 else [])]
        norns = {
            " ".join(["norn", *each]): stack.enter_context(started_server([model, "--device", "cpu", *each]))
            for each in flags
        }
        for _ in range(2):  # the first round asks for every program, and the second loads them
            for client in norns.values():
                with ThreadPoolExecutor(2) as pool:
                    list(pool.map(partial(requests.sampled, client, 0, 16), range(2)))
                client.ask(requests.quotation(len(ANIMALS)), QUOTED_TOKENS // 2)
            wait_for_builds()
        yield from _drafts(
            {"norn drafting": norns["norn"], "norn --no-draft": norns.pop("norn --no-draft")}, requests, rounds
        )
        with TemporaryDirectory() as states, ExitStack() as short:
            clients = norns | {
                name: short.enter_context(started_llama(each, READ_TOKENS, 1, states)) for name, each in ggufs.items()
            }
            timers = {
                name: partial(requests.seconds_to_read, each, count(READ_TOKENS, READ_TOKENS))
                for name, each in clients.items()
            }
            yield _row("reading", READ_TOKENS, take_turns(timers, rounds, patience=60))
        for length in (0, *lengths):
            yield from _after(length, norns, ggufs, requests, rounds)


def describe(row: Row) -> str:
    rates = ", ".join(f"{name} {rate:.1f}" for name, rate in row["tokens_per_second"].items())
    speedups = ", ".join(f"{speedup:.2f}x {RIVALS[name]}" for name, speedup in row["speedups"].items())
    return f"{row['measure']}, {row['length']} tokens: {rates} tokens/s; {speedups}"
