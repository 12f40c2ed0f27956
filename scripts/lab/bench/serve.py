"""Times a real `norn serve` over HTTP: first tokens after a long document, throughput, and memory under churn."""

import json
import random
import re
import subprocess
import sys
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager
from http.client import HTTPConnection
from statistics import median
from typing import Any, NamedTuple

import psutil

from ...common.prompts import Message

CLIENTS = 8
ANSWER_TOKENS = 16
STORY_TOKENS = 96
REPEATS = 3
MEMORY_SAMPLES = 10
QUESTIONS = ("Who is the narrator?", "Where does it begin?")
ANIMALS = ("fox", "whale", "crow", "horse", "mouse", "bear", "wolf", "swan")


class Answer(NamedTuple):
    text: str
    first_token_seconds: float
    seconds: float
    usage: dict[str, Any]
    arrivals: list[float]  # of each piece of text, by the clock


class Client:
    def __init__(self, address: str, process: psutil.Process) -> None:
        self.address, self.process = address, process

    def send(self, messages: list[Message], max_tokens: int, **fields: Any) -> closing[HTTPConnection]:
        options = {"temperature": 0, "stream": True, "stream_options": {"include_usage": True}}
        body = {"messages": messages, "max_tokens": max_tokens, **options, **fields}
        connection = HTTPConnection(self.address)
        connection.request("POST", "/v1/chat/completions", json.dumps(body))
        return closing(connection)

    def ask(self, messages: list[Message], max_tokens: int, **fields: Any) -> Answer:
        start, arrivals, text = time.perf_counter(), list[float](), ""
        with self.send(messages, max_tokens, **fields) as connection:
            for line in (response := connection.getresponse()):
                if not line.startswith(b"data: {"):
                    continue
                chunk = json.loads(line.removeprefix(b"data: "))
                if "usage" in chunk:
                    end = time.perf_counter()
                    return Answer(text, min(arrivals, default=end) - start, end - start, chunk["usage"], arrivals)
                delta = chunk["choices"][0]["delta"] if "choices" in chunk else {}
                if piece := (delta.get("reasoning") or "") + (delta.get("content") or ""):
                    text += piece
                    arrivals.append(time.perf_counter())
        raise OSError(f"the server gave no answer (status {response.status})")


@contextmanager
def started_server(arguments: list[str]) -> Iterator[Client]:
    command = [sys.executable, "-m", "norn.scripts.cli", "serve", *arguments, "--port", "0", "--api-key", ""]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process, ThreadPoolExecutor(1) as log:
        assert process.stderr
        try:
            for line in process.stderr:
                if address := re.match(r"Serving .* at http://(\S+)", line):
                    log.submit(sys.stderr.writelines, process.stderr)  # a full pipe would block the server
                    yield Client(address[1], psutil.Process(process.pid))
                    return
                sys.stderr.write(line)
            raise OSError("the server did not start")
        finally:
            process.terminate()


def said(text: str) -> list[Message]:
    return [{"role": "user", "content": text}]


def story(index: int) -> list[Message]:
    return said(f"Write a long story about a {ANIMALS[index]}.")


def tokens_per_second(client: Client, clients: int) -> float:
    """From the first request to the last token, so reading the prompts counts."""
    start = time.perf_counter()
    with ThreadPoolExecutor(clients) as pool:
        answers = list(pool.map(lambda index: client.ask(story(index), STORY_TOKENS), range(clients)))
    return sum(answer.usage["completion_tokens"] for answer in answers) / (time.perf_counter() - start)


def throughput(client: Client) -> dict[str, Any]:
    runs = [(tokens_per_second(client, 1), tokens_per_second(client, CLIENTS)) for _ in range(REPEATS)]
    one, many = (median(speeds) for speeds in zip(*runs, strict=True))
    return {"one_client_tokens_per_s": one, "eight_clients_tokens_per_s": many, "ratio": many / one}


def first_tokens(client: Client, document: str) -> dict[str, Any]:
    """Reads the document twice: once timed, and once to check a resumed answer, with a story written meanwhile."""
    first, second = (said(f"{document}\n\n{question}") for question in QUESTIONS)
    cold = client.ask(first, ANSWER_TOKENS)
    follow_up = client.ask([*first, {"role": "assistant", "content": cold.text}, *said(QUESTIONS[1])], ANSWER_TOKENS)
    new_question = client.ask(second, ANSWER_TOKENS)
    with ThreadPoolExecutor(1) as pool:
        checking = pool.submit(client.ask, second, ANSWER_TOKENS, memory=True)  # `memory` uses no snapshot
        time.sleep(cold.first_token_seconds / 20)
        bystander = client.ask(story(0), STORY_TOKENS)
        overlapped = not checking.done()
    return {
        "prompt_tokens": cold.usage["prompt_tokens"],
        "cold_s": cold.first_token_seconds,
        "follow_up_s": follow_up.first_token_seconds,
        "follow_up_speedup": cold.first_token_seconds / follow_up.first_token_seconds,
        "new_question_s": new_question.first_token_seconds,
        "new_question_speedup": cold.first_token_seconds / new_question.first_token_seconds,
        "new_question_cached_tokens": new_question.usage["prompt_tokens_details"]["cached_tokens"],
        "new_question_equals_cold": new_question.text == checking.result().text,
        "bystander_first_token_s": bystander.first_token_seconds,
        "bystander_tokens_per_s": bystander.usage["completion_tokens"] / bystander.seconds,
        "bystander_overlapped": overlapped,
    }


def churn(client: Client, requests: int) -> dict[str, Any]:
    """A third each of good, malformed and abandoned requests."""
    draw, resident = random.Random(0), []
    for number in range(1, requests + 1):
        kind, messages = draw.choice(("good", "malformed", "abandoned")), said(f"Count from {number}.")
        if kind == "good":
            client.ask(messages, 2)
        else:
            with client.send(messages, 1000, top_p=-1 if kind == "malformed" else 1) as connection:
                if (status := connection.getresponse().status) != (400 if kind == "malformed" else 200):
                    raise OSError(f"a request that was {kind} got status {status}")
        if number % max(requests // MEMORY_SAMPLES, 1) == 0:
            client.ask(messages, 2)
            resident.append(round(client.process.memory_info().rss / 1e6))
    return {"requests": requests, "resident_mb": resident}


def run(arguments: list[str], document: str, requests: int) -> Iterator[tuple[str, dict[str, Any]]]:
    with started_server(arguments) as client:
        client.ask(story(0), ANSWER_TOKENS)  # warms up
        yield "throughput", throughput(client)
        yield "first_token", first_tokens(client, document)
        yield "churn", churn(client, requests)
