"""A real server on loopback, and scripted model output for what a random model would never say."""

import math
import threading
import time
from collections import deque
from contextlib import contextmanager
from dataclasses import dataclass

import httpx
import ollama
import openai
import tiny

from norn.scripts.engine import scheduler
from norn.scripts.serve import Access, Limits, bind
from norn.scripts.serve.app import make_server
from norn.scripts.serve.service import Service

END = "<|im_end|>"
CALL = '<tool_call>\n{"name": "add", "arguments": {"a": 1, "b": "é"}}\n</tool_call>'
TOOL = {"type": "function", "function": {"name": "add", "description": "Adds.", "parameters": {"type": "object"}}}


def user(text):
    return {"role": "user", "content": text}


def script(monkeypatch, *replies, tokenizer=None):
    """The model runs, but each request samples the next of `replies`: a text, or a function of the text so far."""
    queue, tokenizer = deque(replies), tokenizer or tiny.tokenizer()

    class Scripted:
        def __init__(self, settings, generation_config):
            self.reply = queue.popleft() if settings.max_tokens else None

        def pick(self, logits, written, banned):
            if callable(self.reply):
                wanted = tokenizer.encode(self.reply(tokenizer.decode(written)))
            else:
                wanted = tokenizer.encode(self.reply + tokenizer.eos_token)[len(written) :]
            allowed = (token for token in wanted if token not in banned and logits[token] > -math.inf)
            return next(allowed, int(logits.argmax()))

    monkeypatch.setattr(scheduler, "Sampler", Scripted)


def endless(_):
    return "a"


def wait_until(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline, "it never happened"
        time.sleep(0.005)


@dataclass
class Running:
    url: str
    service: Service
    http: httpx.Client
    openai: openai.OpenAI
    ollama: ollama.Client

    def wait_until_idle(self):
        wait_until(lambda: not self.service.load and not self.service.engine.jobs)


@contextmanager
def running(access=None, model=None, processor=None, tokenizer=None, **limits):
    tokenizer = processor.tokenizer if processor else tokenizer or tiny.tokenizer()
    service = Service(model or tiny.model(), tokenizer, "tiny", Limits(**limits), processor)
    server, listener = make_server(service, access or Access()), bind("127.0.0.1", 0)
    url = f"http://127.0.0.1:{listener.getsockname()[1]}"
    thread = threading.Thread(target=server.run, args=([listener],))
    thread.start()
    try:
        with (
            httpx.Client(base_url=url, timeout=60) as http,
            openai.OpenAI(base_url=f"{url}/v1", api_key="none", max_retries=0) as client,
        ):
            yield Running(url, service, http, client, ollama.Client(url))
    finally:
        server.should_exit = True
        thread.join()
