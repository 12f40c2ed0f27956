"""Replies from an OpenAI-compatible server."""

import os
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor, as_completed
from contextlib import contextmanager
from urllib.parse import urlsplit

import openai

from ...tables import Row
from .grading import ModelReply
from .prompting import Prompting, Replies

KEY_VARIABLE = "NORN_API_KEY"  # not OPENAI_API_KEY, which should not go to whatever address is given
RETRIES = 4
LONGEST_ERROR = 300


class ServedModel:
    def __init__(self, address: str) -> None:
        parts = urlsplit(address)
        if "@" in parts.netloc or parts.query:
            raise ValueError(
                f"an address is written to the results, so it takes no password or query; set {KEY_VARIABLE}"
            )
        if not parts.hostname or parts.port == 0:  # reading the port checks it
            raise ValueError(f"{address} is not an address such as http://127.0.0.1:8000/v1")
        self.url = f"{parts.scheme}://{parts.netloc}{parts.path.rstrip('/') or '/v1'}"
        self.key = os.environ.get(KEY_VARIABLE, "").strip()
        if not (self.key.isascii() and self.key.isprintable()):
            raise ValueError(f"{KEY_VARIABLE} holds characters that a header cannot carry")
        self.client = openai.OpenAI(base_url=self.url, api_key=self.key or "none", max_retries=RETRIES)
        self.model = parts.fragment or self._only_model()
        self.name = f"{self.url}#{self.model}"

    @contextmanager
    def opened(self) -> Iterator[Row]:
        with self.client:
            yield {"address": self.url, "model": self.model}

    def answer(self, questions: dict[str, str], prompting: Prompting) -> Replies:
        pool = ThreadPoolExecutor(prompting.batch_size)
        try:
            names = {pool.submit(self._ask, text, prompting): name for name, text in questions.items()}
            for done in as_completed(names):
                yield names[done], done.result()
        finally:
            pool.shutdown(wait=False, cancel_futures=True)

    def _only_model(self) -> str:
        with self._explained():
            served = [model.id for model in self.client.with_options(max_retries=0, timeout=30).models.list()]
        if len(served) != 1:
            raise ValueError(f"{self.url} serves {len(served)} models, {served[:10]}; name one as {self.url}#NAME")
        return served[0]

    def _ask(self, question: str, prompting: Prompting) -> ModelReply:
        with self._explained():
            choice = self.client.chat.completions.create(
                model=self.model,
                messages=prompting.messages(question),  # type: ignore[arg-type]
                max_tokens=prompting.max_tokens,
                temperature=0,
                extra_body={"chat_template_kwargs": options} if (options := prompting.template_options) else None,
            ).choices[0]
            return ModelReply("".join(choice.message.content or ""), choice.finish_reason == "length")

    @contextmanager
    def _explained(self) -> Iterator[None]:
        """A failed request stops the run. Counted as a wrong answer, it would lower the score unseen."""
        try:
            yield
        except openai.AuthenticationError:
            raise PermissionError(f"{self.url} wants an API key, or another one; set {KEY_VARIABLE}") from None
        except openai.APIError as error:
            reason = f"{error} {error.__cause__ or ''}"
            reason = reason.replace(self.key, "[key]") if self.key else reason
            raise OSError(f"{self.url}: {reason[:LONGEST_ERROR]}") from None
        except AttributeError, LookupError, TypeError, ValueError:  # the client does not check what it is sent
            raise ValueError(f"{self.url} does not answer as an OpenAI-compatible server does") from None
