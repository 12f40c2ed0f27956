"""What decides a request's replica, and the page's own routes. tests/sealed/ runs both for real."""

import json
import math
import random

import pytest
from serving import running, user

from norn.scripts.serve import Access, Limits
from norn.scripts.serve.gateway import OPENING, conversation_of
from norn.scripts.serve.replicas import share_of

BOOK = "word " * OPENING


def named(**fields):
    return conversation_of(json.dumps(fields).encode(), Limits())


def test_a_conversation_keeps_its_name_as_it_grows_and_in_every_protocol():
    system, reply = {"role": "system", "content": BOOK}, {"role": "assistant", "content": "Yes."}
    parts = [{"type": "text", "text": "H"}, {"type": "text", "text": "i"}]
    forms = [{"messages": [system, user("Hi")]}, {"messages": [user(parts), reply, user("So?")]}, {"input": "Hi"}]
    assert {named(**form) for form in forms} == {named(prompt="Hi")} != {""}
    assert named(messages=[user(f"{BOOK}Who?")]) == named(messages=[user(f"{BOOK}Why?")])
    assert named(messages=[system, user("Hi")]) != named(messages=[system, user("Ho")])


def test_any_body_gets_a_name_or_none():
    draw = random.Random(0)

    def value(depth):
        if not depth or draw.random() < 0.2:
            return draw.choice([None, 3, "", "user", "\ud800", []])
        if draw.random() < 0.5:
            return [value(depth - 1) for _ in range(2)]
        return {"role": "user"} | {key: value(depth - 1) for key in draw.sample(["content", "text", "role"], 2)}

    assert {len(named(messages=value(5))) for _ in range(2000)} == {0, 64}
    assert {conversation_of(body, Limits()) for body in (b"", b"\xff", b"[" * 5000, b"7")} == {""}


def test_the_replicas_always_fit_the_cluster():
    draw = random.Random(0)
    for _ in range(500):
        nodes = [{"CPU": draw.randint(1, 16), "GPU": draw.choice([0, 0, 1, 2, 8])} for _ in range(draw.randint(1, 4))]
        count, on_gpu = draw.randint(1, 20), draw.random() < 0.5
        cpus, gpus = share_of(nodes, count, on_gpu).values()
        assert bool(gpus) == (on_gpu and any(node["GPU"] for node in nodes))

        def room(amount, share):  # Ray puts a fraction on one device
            return math.inf if not share else amount // share if share >= 1 else amount * int(1 / share)

        assert sum(min(room(node["CPU"], cpus), room(node["GPU"], gpus)) for node in nodes) >= count


@pytest.fixture(scope="module")
def keyed():
    with running(Access(api_keys=("secret",))) as started:
        yield started.http


def test_only_a_browser_gets_the_page(keyed):
    page, other = keyed.get("/", headers={"Accept": "text/html,*/*;q=0.8"}), keyed.get("/")
    assert page.headers["content-type"].startswith("text/html") and other.json()["status"] == "ok"
    assert "Accept" in page.headers["vary"] and "default-src 'none'" in page.headers["content-security-policy"]
    statuses = [keyed.get(f"/static/{name}").status_code for name in ("main.js", "page.py", "..%2Fpage.py")]
    assert statuses == [200, 404, 404]


def test_the_pages_calls_need_the_key_and_have_a_limit(keyed):
    assert keyed.get("/page/model").status_code == keyed.post("/page/documents", content=b"Hi").status_code == 401
    key = {"Authorization": "Bearer secret"}
    largest = keyed.get("/page/model", headers=key).json()["largest_file"]
    assert keyed.post("/page/documents", content=b"a" * (largest + 1), headers=key).status_code == 413
