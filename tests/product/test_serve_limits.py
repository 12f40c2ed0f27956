"""Every list and wait has a limit, and what one request does is its own."""

import json
import socket
import threading
from contextlib import ExitStack
from dataclasses import replace

import pytest
import tiny
import torch
from serving import CALL, TOOL, endless, running, script, user, wait_until
from test_serve_guards import CHAT, LONG, SHORT, unanswered

from norn.scripts.serve import Access, bind, run


@pytest.fixture(scope="module")
def server():
    with running() as started:
        yield started


def connect(server, sent=b""):
    client = socket.socket()
    client.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 1024)
    client.settimeout(60)
    client.connect(("127.0.0.1", int(server.url.rpartition(":")[2])))
    client.sendall(sent)
    return client


def head(length):
    return f"POST {CHAT} HTTP/1.1\r\nHost: localhost\r\nContent-Length: {length}\r\n\r\n".encode()


def called(arguments, count=1):
    return {"role": "assistant", "tool_calls": [{"function": {"name": "f", "arguments": arguments}}] * count}


@pytest.mark.parametrize(
    ("fields", "status", "says"),
    [
        (lambda: {"messages": [{"role": "user"}] * 400_000}, 413, "200,000 values"),
        (lambda: {"tools": [{"function": {"name": "f"}}] * 200_000}, 413, "200,000 values"),
        (lambda: {"messages": [called(json.dumps({"a": [[]] * 1000}), 200)]}, 413, "200,000 values"),
        (lambda: {"unknown": json.loads("[" * 100 + "]" * 100)}, 400, "80 deep"),
        (lambda: {"messages": [{"role": "user"}] * 10_001}, 400, "at most 10000"),
        (lambda: {"tools": [TOOL] * 513}, 400, "at most 512"),
        (lambda: {"messages": [user([{"type": "text", "text": ""}] * 1025)]}, 400, "at most 1024"),
        (lambda: {"messages": [called("{}", 1025)]}, 400, "at most 1024"),
        (lambda: {"stop": ["a"] * 33}, 400, "at most 32"),
        (lambda: {"unknown": '\\"[{,' * 300_000}, 200, "choices"),
    ],
    ids=range(10),
)
def test_every_list_has_a_limit(server, fields, status, says):
    response = server.http.post(CHAT, json=SHORT | fields())
    assert (response.status_code, says in response.text) == (status, True)


def test_the_health_check_and_a_question_do_not_wait_for_large_bodies_to_be_parsed(server, monkeypatch):
    parse, parsing, release = run.parse_body, threading.Semaphore(0), threading.Event()

    def slowly(schema, text, limit):
        if len(text) > 10**5:
            parsing.release()
            release.wait()
        return parse(schema, text, limit)

    monkeypatch.setattr(run, "parse_body", slowly)
    with ExitStack() as clients:
        clients.callback(release.set)
        for _ in range(2):
            clients.enter_context(unanswered(server, SHORT | {"unknown": "a" * 10**5}))
            assert parsing.acquire(timeout=60)
        assert server.http.get("/health").status_code == server.http.post(CHAT, json=SHORT).status_code == 200


def test_uploads_count_against_the_queue_and_against_each_other():
    with running(max_batch=1, max_queue=19, max_body_mb=0.1) as server, ExitStack() as clients:
        for _ in range(17):
            clients.enter_context(connect(server, head(10**5) + b" " * (10**5 - 1)))
        wait_until(lambda: [each.arriving for each in list(server.service.runs)] == [10**5 - 1] * 16)
        assert server.http.post(CHAT, json=SHORT).status_code == 200
        wait_until(lambda: server.service.load == 16)
        for _ in range(4):
            clients.enter_context(connect(server, head(10)))
        wait_until(lambda: server.service.load == 20)
        assert server.http.post(CHAT, json=SHORT).status_code == 429


def test_a_client_that_stops_sending_is_dropped():
    with running(timeout_seconds=0.2) as server:
        for sent in (b"", b"POST /v1", head(10) + b"{", head(10**9) + b"{"):
            with connect(server, sent) as client:
                while client.recv(1024):
                    pass
        server.wait_until_idle()


def test_a_stream_that_is_never_read_is_dropped(monkeypatch):
    script(monkeypatch, endless)
    body = json.dumps(LONG | {"stream": True}).encode()
    with running(timeout_seconds=0.4, max_reply_tokens=10**9) as server:
        server.service.name = "a long name in every chunk fills the buffers sooner" * 100
        with connect(server, head(len(body)) + body) as client:
            assert client.recv(12) == b"HTTP/1.1 200"
            server.wait_until_idle()


def test_a_request_does_not_wait_for_ever(monkeypatch):
    script(monkeypatch, endless, endless)
    with running(max_batch=1, max_reply_tokens=10**9) as server, unanswered(server, LONG):
        wait_until(lambda: any(len(job.reply.tokens) > 1 for job in server.service.engine.writing))
        server.http.get("/health")
        server.service.limits = replace(server.service.limits, max_wait_seconds=0.05)
        assert server.http.post(CHAT, json=SHORT).status_code == 429


def test_snapshots_are_not_shared_between_keys():
    def cached(key):
        body = {"messages": [user("A private text. " * 20)], "max_tokens": 1}
        usage = server.http.post(CHAT, json=body, headers={"Authorization": f"Bearer {key}"}).json()["usage"]
        return usage["prompt_tokens_details"]["cached_tokens"] > 0

    with running(Access(api_keys=("one", "two"))) as server:
        assert [cached(key) for key in ("one", "two", "one", "two")] == [False, False, True, True]


def test_nan_logits_fail_their_own_request(monkeypatch):
    model = tiny.model()
    model.get_input_embeddings().weight.data[tiny.tokenizer().encode("!")] = torch.nan
    script(monkeypatch, endless, "Oh! No", "Oh! No")
    with running(model=model, max_reply_tokens=10**9) as server, unanswered(server, LONG):
        wait_until(lambda: server.service.engine.writing)
        (bystander,) = server.service.engine.writing
        response = server.http.post(CHAT, json=LONG)
        assert (response.status_code, "not finite" in response.text) == (500, True)
        assert "not finite" in server.http.post("/api/chat", json=LONG).text.splitlines()[-1]
        assert bystander in server.service.engine.jobs


def test_an_odd_schema_or_reply_is_no_failure(server, monkeypatch):
    tool = {"function": {"name": "add", "parameters": {"properties": {"b": {"anyOf": True}}}}}
    script(monkeypatch, CALL, "<tool_call>" + "[" * 100)
    first, second = (server.http.post(CHAT, json=LONG | {"tools": [tool]}).json()["choices"][0] for _ in range(2))
    assert (first["finish_reason"], second["message"]["content"]) == ("tool_calls", "<tool_call>" + "[" * 100)


def test_a_port_is_taken_before_the_model_loads():
    with bind("127.0.0.1", 0) as first, pytest.raises(OSError, match="cannot listen"):
        bind(*first.getsockname())
