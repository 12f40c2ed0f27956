"""A conversation whose model runs in `norn serve`. Needs only the standard library."""

import base64
import json
import mimetypes
from collections.abc import Generator, Iterator
from contextlib import closing, contextmanager, suppress
from http.client import HTTPConnection, HTTPException, HTTPResponse, HTTPSConnection
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

from ..engine.dialogue import Dialogue
from ..engine.events import Content, Event, Progress, Reasoning, Settings
from .terminal import printable

GREETING_SECONDS = 120  # a server takes its port first, and answers once its model has loaded
BAD_REQUEST, UNAUTHORISED, TOO_LARGE = 400, 401, 413


class ServerError(OSError):
    """The server gave no complete answer. The conversation is as it was before the question."""


class RefusedRequestError(ServerError):
    """Sending the same again would not help."""


class RemoteConversation(Dialogue):
    def __init__(self, url: str, api_key: str | None, system: str | None = None, think: bool = True) -> None:
        super().__init__(system, think)
        self.url = (url if "://" in url else f"http://{url}").rstrip("/").removesuffix("/v1")
        self.api_key = (api_key or "").strip()
        if not (self.api_key.isascii() and self.api_key.isprintable()):
            raise ValueError("the API key has characters that cannot be sent")
        with self._request("/v1/models", timeout=GREETING_SECONDS) as response:
            self.model = json.load(response)["data"][0]["id"]

    def picture_part(self, picture: Path) -> dict[str, Any]:
        if not picture.is_file():
            raise FileNotFoundError(f"there is no file {picture}")
        kind, encoded = mimetypes.guess_type(picture)[0] or "image/png", base64.b64encode(picture.read_bytes())
        return {"type": "image_url", "image_url": {"url": f"data:{kind};base64,{encoded.decode()}"}}

    def ask(self, question: str, settings: Settings) -> Generator[Event]:
        chosen = {name: getattr(settings, name) for name in ("max_tokens", "temperature", "seed", "recall", "skim")}
        body = {
            "model": self.model,
            "messages": self._followed_by(question),
            "stream": True,
            "stream_options": {"include_usage": True},
            "chat_template_kwargs": {"enable_thinking": self.think},
            **{name: value for name, value in chosen.items() if value is not None},
        }
        answer, finish_reason = "", None
        fields: dict[str, Any] = {}  # the latest of each, over all chunks
        with self._request("/v1/chat/completions", body) as response:
            for line in map(bytes.decode, response):
                match line.split(maxsplit=5):
                    case [":", "read", read, "of", total, _]:
                        yield Progress(int(read), int(total))
                    case ["data:", *words] if words != ["[DONE]"]:
                        fields |= json.loads(line.removeprefix("data:"))
                        if "error" in fields:
                            raise ServerError(printable(f"{self.url} says: {fields['error']['message']}"))
                        for choice in fields["choices"]:
                            finish_reason = choice["finish_reason"]
                            if text := choice["delta"].get("reasoning_content"):
                                yield Reasoning(text)
                            if text := choice["delta"].get("content"):
                                answer += text
                                yield Content(text)
            if "usage" not in fields:
                raise ServerError(f"{self.url} stopped before the answer was complete")
            cut_at = fields["usage"]["completion_tokens"] if finish_reason == "length" else None
        self._add_turn(question, answer, fields.get("sources", ()), cut_at, fields.get("archive_dropped_tokens", 0))

    @contextmanager
    def _request(self, path: str, body: object = None, timeout: float | None = None) -> Iterator[HTTPResponse]:
        """Goes through no proxy and follows no redirect, so the documents and the key reach this address alone."""
        headers = {"Content-Type": "application/json"}
        headers |= {"Authorization": f"Bearer {self.api_key}"} if self.api_key else {}
        data = None if body is None else json.dumps(body, ensure_ascii=False).encode(errors="replace")
        connection, prefix = self._connection(timeout)
        try:
            with closing(connection):  # which also stops a reply that is no longer read
                with suppress(BrokenPipeError, ConnectionResetError):  # a refusal may come before all is sent
                    connection.request("GET" if data is None else "POST", prefix + path, data, headers)
                with connection.getresponse() as response:
                    if response.status != 200:
                        raise self._refusal(response)
                    yield response
        except ServerError:
            raise
        except ConnectionRefusedError:
            raise ServerError(f"nothing answers at {self.url}; start a server with: norn serve MODEL") from None
        except (OSError, HTTPException) as error:
            raise ServerError(printable(f"the connection to {self.url} failed: {error}")) from None
        except ValueError, LookupError, TypeError:
            raise ServerError(f"{self.url} does not answer as norn serve does") from None

    def _connection(self, timeout: float | None) -> tuple[HTTPConnection, str]:
        try:
            address = urlsplit(self.url)
            kind = HTTPSConnection if address.scheme == "https" else HTTPConnection
            if address.hostname:
                return kind(address.hostname, address.port or kind.default_port, timeout=timeout), address.path
        except ValueError, HTTPException:
            pass
        raise ValueError(f"{self.url} is not an address such as http://127.0.0.1:8000")

    def _refusal(self, response: HTTPResponse) -> ServerError:
        if response.status == UNAUTHORISED:
            fault = "refused the API key" if self.api_key else "needs an API key"
            return ServerError(f"{self.url} {fault}; set NORN_API_KEY or --api-key")
        reason = f"{response.status} {response.reason}"
        with suppress(ValueError, LookupError, TypeError):
            reason = json.load(response)["error"]["message"]
        kind = RefusedRequestError if response.status in (BAD_REQUEST, TOO_LARGE) else ServerError
        return kind(printable(f"{self.url} says: {reason}"))
