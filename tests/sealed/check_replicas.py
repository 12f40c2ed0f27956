"""`norn serve --replicas 2`, as a command."""

import json
import os
import re
import signal
import subprocess
import sys
from ipaddress import ip_address
from pathlib import Path
from types import SimpleNamespace

import httpx
import psutil
import pytest
import tiny
from serving import user, wait_until

CHAT = "/v1/chat/completions"
FILLER = "".join(f"Crow {number} slept.\n" for number in range(40))
LONG = {"messages": [user("Hi")], "max_tokens": 30_000, "logit_bias": {"2": -100}}


def packets_without_a_route():
    """Counts every attempt of any process here to reach past loopback, a UDP socket's `connect` included."""
    names, counts = (line.split() for line in Path("/proc/net/snmp").read_text().splitlines()[:2])
    six = dict(map(str.split, Path("/proc/net/snmp6").read_text().splitlines()))
    return int(counts[names.index("OutNoRoutes")]) + int(six["Ip6OutNoRoutes"])


@pytest.fixture(scope="module")
def served(tmp_path_factory):
    folder = tiny.save(tiny.recalling(sliding_window=64), tmp_path_factory.mktemp("replicas") / "tiny")
    command = [sys.executable, "-m", "norn.scripts.cli", "serve", "tiny", "--port", "0", "--replicas", "2"]
    keyed = os.environ | {"NORN_API_KEY": "secret"}
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True, env=keyed, cwd=folder.parent) as process:
        try:
            line = process.stderr.readline()
            said = re.fullmatch(r"Serving tiny at (\S+)\n", line)
            assert said, line
            started = psutil.Process(process.pid).children(recursive=True)
            with httpx.Client(base_url=said[1], headers={"Authorization": "Bearer secret"}, timeout=100) as http:
                yield SimpleNamespace(http=http, processes=started)
        finally:
            process.send_signal(signal.SIGINT)
        assert "Traceback" not in process.stderr.read()
    wait_until(lambda: not any(each.is_running() and each.status() != psutil.STATUS_ZOMBIE for each in started))
    assert packets_without_a_route() == 0


def test_everything_listens_on_loopback(served):
    addresses = [ip_address(each.laddr.ip) for each in psutil.net_connections() if each.status == psutil.CONN_LISTEN]
    assert len(addresses) > 5
    assert [each for each in addresses if not (getattr(each, "ipv4_mapped", None) or each).is_loopback] == []


def test_the_page_and_the_guards_are_those_of_one_server(served):
    http, stranger = served.http, {"Authorization": ""}
    assert "<title>Norn" in http.get("/", headers=stranger | {"Accept": "text/html"}).text
    assert http.get("/page/model", headers=stranger).status_code == 401
    assert http.post(CHAT, json=LONG, headers=stranger).status_code == 401
    assert http.get("/health", headers={"Host": "rebound.example"}).status_code == 403
    assert http.post(CHAT, content=b"{").json()["error"]["param"] == "body"
    assert http.post(CHAT, content=b" " * 8_000_001).status_code == 413
    assert http.post("/page/documents?name=a.txt", content=b"Hello").json()["sections"][0]["text"] == "Hello"


def test_a_reply_streams_and_stops_when_its_client_leaves(served):
    session = {"X-Session-Id": "mine"}

    def load():
        return served.http.get("/health", headers=session).json()["requests"]

    with served.http.stream("POST", CHAT, json=LONG | {"stream": True}, headers=session) as response:
        lines = response.iter_lines()
        assert json.loads(next(lines).removeprefix("data: "))["model"] == "tiny"
        assert load() == 1
    wait_until(lambda: not load())


def test_follow_ups_are_not_read_again_and_outlive_their_replica(served):
    def ask(messages):
        response = served.http.post(CHAT, json={"messages": messages, "max_tokens": 6, "temperature": 0})
        reply = response.raise_for_status().json()
        return SimpleNamespace(
            replica=response.headers["x-norn-replica"],
            said=(reply["choices"][0]["message"]["content"], reply["sources"]),
            tokens=reply["usage"]["prompt_tokens"],
            cached=reply["usage"]["prompt_tokens_details"]["cached_tokens"],
        )

    chats = []
    while len(chats) < 6 or len({answer.replica for _, answer in chats}) < 2:
        assert len(chats) < 40, "one replica gets everything"
        opening = user(f"Log {len(chats)}.\n{FILLER}The ferry leaves at {len(chats)}.\n{FILLER}\nWho slept?")
        first = ask([opening])
        messages = [opening, {"role": "assistant", "content": first.said[0]}, user("When does the ferry leave?")]
        second = ask(messages)
        assert second.replica == first.replica and second.cached >= first.tokens and second.said[1]
        chats.append((messages, second))

    victim, _ = (each for each in served.processes if each.is_running() and "ServeReplica" in each.cmdline()[0])
    victim.kill()
    after = [(before, ask(messages)) for messages, before in chats]
    assert all(now.said == before.said for before, now in after)
    moved = [(before, now) for before, now in after if now.replica != before.replica]
    assert moved and len({now.replica for _, now in after}) == 1
    assert all(now.cached < before.cached for before, now in moved)
