"""Who may call the server, its limits, and what it does when clients or the model misbehave."""

import gc
import json
import os
import random
import re
import signal
import socket
import subprocess
import sys
from contextlib import ExitStack, closing
from http.client import HTTPConnection

import httpx
import pytest
from serving import TOOL, endless, running, script, user, wait_until

from norn import NornCache
from norn.scripts.engine.scheduler import Job
from norn.scripts.serve import Access, bind, serve

CHAT = "/v1/chat/completions"
SHORT = {"messages": [user("Hi")], "max_tokens": 2}
LONG = {"messages": [user("Hi")], "max_tokens": 10**9}
APP = "https://app.example"


@pytest.fixture(scope="module")
def server():
    limits = {"max_batch": 2, "max_queue": 2, "max_prompt_tokens": 500, "max_body_mb": 0.01, "snapshot_mb": 0.1}
    with running(Access(origins=(APP,)), **limits) as started:
        yield started


def unanswered(server, body):
    """Sends a request and reads nothing; closing abandons it."""
    connection = HTTPConnection(server.url.removeprefix("http://"))
    connection.request("POST", CHAT, json.dumps(body))
    return closing(connection)


@pytest.mark.parametrize(
    ("path", "fields", "named"),
    [
        (CHAT, {"messages": None}, "messages"),
        (CHAT, {"messages": []}, "messages"),
        (CHAT, {"messages": [{"role": "narrator"}]}, "messages[0].role"),
        (CHAT, {"messages": [user(7)]}, "messages[0].content"),
        (
            CHAT,
            {"messages": [user([{"type": "image_url", "image_url": {"url": "a.png"}}])]},
            "messages[0].content[0].image_url.url",
        ),
        (
            CHAT,
            {"messages": [{"role": "assistant", "tool_calls": [{"function": {"name": 1}}]}]},
            "messages[0].tool_calls[0].function.name",
        ),
        (CHAT, {"max_tokens": 0}, "max_tokens"),
        (CHAT, {"max_tokens": "9"}, "max_tokens"),
        (CHAT, {"temperature": float("nan")}, "temperature"),
        (CHAT, {"stop": [1]}, "stop[0]"),
        (CHAT, {"n": 0}, "n"),
        (CHAT, {"top_logprobs": 21}, "top_logprobs"),
        (CHAT, {"response_format": {"type": "json_schema"}}, "response_format"),
        (CHAT, {"tools": [{"function": {}}]}, "tools[0].function.name"),
        (CHAT, {"tool_choice": "required"}, "tool_choice"),
        (CHAT, {"tools": [TOOL], "tool_choice": {"type": "function", "function": {"name": "x"}}}, "tool_choice"),
        ("/v1/completions", {"prompt": ""}, "prompt"),
        ("/v1/completions", {"prompt": [10**6]}, "prompt"),
        ("/v1/completions", {"prompt": ["a", 7]}, "prompt"),
        ("/api/chat", {"options": {"top_p": 2}}, "options.top_p"),
        ("/api/generate", {"prompt": "Hi", "images": ["a.png"]}, "images[0]"),
    ],
)
def test_a_malformed_request_gets_400_with_its_field(server, path, fields, named):
    response = server.http.post(path, content=json.dumps(SHORT | fields))
    error = response.json()["error"]
    assert response.status_code == 400
    assert (error if path.startswith("/api/") else error["message"]).startswith(f"{named}: ")


@pytest.mark.parametrize("body", [b"", b"{", b"[]", b"\xff", b"[" * 5000, b'{"messages": "\\ud800"}'], ids=range(6))
def test_a_body_that_is_no_json_object_gets_400(server, body):
    response = server.http.post(CHAT, content=body)
    assert (response.status_code, response.json()["error"]["param"]) == (400, "body")


def test_nulls_and_unknown_fields_are_let_through(server):
    fields = {"stop": None, "tools": None, "n": 1, "user": "x", "response_format": {"type": "text"}, "seed": 2**70}
    assert server.http.post(CHAT, json=SHORT | fields).status_code == 200


def test_too_much_gets_413(server):
    error = server.http.post(CHAT, json={"messages": [user("a" * 600)]})
    assert (error.status_code, error.json()["error"]["code"]) == (413, "context_length_exceeded")
    for body in (b" " * 10_001, iter([b" " * 6000] * 2)):  # with a Content-Length, and chunked
        error = server.http.post("/api/chat", content=body)
        assert (error.status_code, error.json()) == (413, {"error": "the request body is over the limit of 0.01 MB"})


@pytest.mark.parametrize("stream", [False, True])
def test_a_full_queue_gets_429_and_a_disconnect_stops_the_work(server, monkeypatch, stream):
    server.wait_until_idle()
    script(monkeypatch, *[endless] * 4, "Yes")
    engine = server.service.engine
    with ExitStack() as clients:
        for _ in range(4):
            clients.enter_context(unanswered(server, LONG | {"stream": stream}))
        wait_until(lambda: (len(engine.writing), len(engine.waiting)) == (2, 2))
        busy = server.http.post(CHAT, json=SHORT)
        assert (busy.status_code, busy.headers["retry-after"]) == (429, "1")
    server.wait_until_idle()
    assert server.http.post(CHAT, json=SHORT).status_code == 200


def test_the_server_outlives_a_failure_of_the_model(server):
    def fail(*_):
        raise MemoryError

    with server.service.model.register_forward_hook(fail):
        assert server.http.post(CHAT, json=SHORT).status_code == 500
        assert '"server_error"' in server.http.post(CHAT, json=SHORT | {"stream": True}).text
        assert "MemoryError" in server.http.post("/api/chat", json=SHORT).json()["error"]
    assert server.http.post(CHAT, json=SHORT).status_code == 200


@pytest.mark.parametrize(
    ("headers", "status"),
    [
        ({"Host": "localhost:8000"}, 200),
        ({"Host": "[::1]:8000"}, 200),
        ({"Host": "host.docker.internal:8000"}, 200),
        ({"Host": "HOST.containers.internal"}, 200),
        ({"Host": "laptop.local"}, 200),
        ({"Host": "chat.localhost:8000"}, 200),
        ({"Host": socket.gethostname()}, 200),
        ({"Host": "172.17.0.1:8000"}, 200),
        ({"Host": "0.0.0.0:8000"}, 200),
        ({"Host": "1.2.3.4"}, 403),
        ({"Host": "host.docker.internal.example"}, 403),
        ({"Host": "notlocal"}, 403),
        ({"Host": "rebound.example"}, 403),
        ({"Host": "127.0.0.1.example"}, 403),
        ({"Host": "["}, 403),
        ({"Origin": "https://other.example"}, 403),
        ({"Origin": "null"}, 403),
        ({"Origin": "http://laptop.local"}, 403),
        ({"Host": "laptop.local", "Origin": "https://laptop.local"}, 200),
        ({"Origin": APP}, 200),
    ],
)
def test_a_foreign_host_or_origin_is_refused(server, headers, status):
    response = server.http.post(CHAT, json=SHORT, headers=headers)
    assert response.status_code == status
    assert response.headers.get("access-control-allow-origin") == (APP if headers.get("Origin") == APP else None)


def test_a_key_is_demanded_everywhere_but_at_the_health_check():
    with running(Access(api_keys=("other", "secret"), loopback=False)) as keyed:
        for path in ("/v1/models", "/api/tags"):
            statuses = [
                keyed.http.get(path, headers={"Host": "box.example", "Authorization": value}).status_code
                for value in (b"", b"Bearer wrong", b"Bearer \xe9", b"Bearer secret")
            ]
            assert statuses == [401, 401, 401, 200]
        assert keyed.http.get("/health").status_code == 200


def test_the_command_refuses_an_open_address_without_a_key_and_a_taken_port():
    with pytest.raises(ValueError, match="needs a key"):
        serve("unused", host="0.0.0.0", port=0)
    with bind("127.0.0.1", 0) as taken, pytest.raises(OSError, match="cannot listen"):
        serve("unused", port=taken.getsockname()[1])


def test_nothing_is_left_behind_by_a_thousand_mixed_requests(server):
    def alive():
        gc.collect()
        kinds = [type(thing) for thing in gc.get_objects()]
        return kinds.count(Job), kinds.count(NornCache) - len(server.service.engine.snapshots)

    def status_when_free(body):
        while (status := server.http.post(CHAT, json=body).status_code) == 429:
            server.wait_until_idle()
        return status

    server.wait_until_idle()
    draw, (jobs, caches) = random.Random(0), alive()
    for number in range(1000):
        kind, body = draw.random(), {"messages": [user(str(number))], "stream": draw.random() < 0.5}
        if kind < 0.25:
            assert status_when_free(body | {"max_tokens": 2}) == 200
        elif kind < 0.75:
            assert status_when_free(body | {"top_p": -1}) == 400
        else:
            with unanswered(server, body):
                server.http.get("/health")
    # An abandoned request may still be on its way to the engine when the server looks idle.
    wait_until(lambda: (left := alive())[0] <= jobs and left[1] <= caches)
    assert len(server.service.engine.snapshots) * server.service.state_bytes <= 0.1e6
    assert status_when_free(SHORT) == 200


def test_the_command_serves_until_interrupted(tiny_folder):
    command = [sys.executable, "-m", "norn.scripts.cli", "serve", tiny_folder, "--port", "0"]
    keys = os.environ | {"NORN_API_KEY": "one two"}
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True, env=keys) as process:
        try:
            url = re.fullmatch(r"Serving \S+ at (http://127.0.0.1:\d+)\n", process.stderr.readline())[1]
            response = httpx.post(url + CHAT, json=SHORT, headers={"Authorization": "Bearer two"}, timeout=60)
            assert response.json()["model"] == tiny_folder.name
        finally:
            process.send_signal(signal.SIGINT)
        assert "Traceback" not in process.stderr.read()
