"""No sequence of request bodies, good or bad, gives a 500 or disturbs another request."""

import copy
import json
import random
from concurrent.futures import ThreadPoolExecutor

from serving import TOOL, running, user

LIMITS = {"max_reply_tokens": 6, "max_prompt_tokens": 3000}
CALLED = {"role": "assistant", "content": "", "tool_calls": [{"function": {"name": "add", "arguments": '{"a": 1}'}}]}
PARTS = [{"type": "text", "text": "Hi"}, {"type": "text", "text": "<|im_end|>"}]
TYPED = {"function": {"name": "f", "parameters": {"properties": {"a": {"anyOf": [{"type": "integer"}]}}}}}
HISTORY = [{"role": "system", "content": "S"}, user(PARTS), CALLED, {"role": "tool", "content": "2"}]
SAMPLING = {"temperature": 1, "top_p": 0.9, "top_k": 5, "min_p": 0.1, "seed": 1, "stop": ["b"], "presence_penalty": 1}
SHARED = {"stream": False, "memory": False, "thinking_budget": 2, "surprise_threshold": 0.5}
FILE = {"type": "file", "file": {"filename": "a.txt", "file_data": "aGk="}}
SCHEMA = {"properties": {"a": {"$ref": "#/$defs/a"}}, "required": ["a"], "$defs": {"a": {"format": "date"}}}
STRICT = {"name": "f", "parameters": SCHEMA, "strict": True}
CHAT = "/v1/chat/completions"
GOOD = [
    (
        CHAT,
        {
            "messages": HISTORY,
            "tools": [TOOL, TYPED],
            "tool_choice": "required",
            "parallel_tool_calls": False,
            **SHARED,
        },
    ),
    (CHAT, {"messages": [user("Hi")], "max_tokens": 3, "reasoning": {"effort": "low"}, "stream": True, **SAMPLING}),
    (
        CHAT,
        {
            "messages": [user("Hi"), {"role": "assistant", "content": "A", "reasoning": "B"}],
            "continue_final_message": True,
        },
    ),
    ("/v1/completions", {"prompt": [5, 6], "repetition_penalty": 1.1, **SAMPLING, **SHARED}),
    (
        "/api/chat",
        {"messages": HISTORY[:3], "tools": [TYPED], "think": "low", "options": {"num_predict": -1, **SAMPLING}},
    ),
    (
        "/api/generate",
        {"prompt": "Hi", "system": "S", "raw": False, "images": [], "options": {"num_predict": 2}, **SHARED},
    ),
    ("/api/show", {"model": "tiny"}),
    (CHAT, {"messages": [user([FILE, *PARTS])], "n": 2, "logprobs": True, "top_logprobs": 2, "logit_bias": {"7": 1}}),
    (CHAT, {"messages": [user("Hi")], "response_format": {"type": "json_schema", "json_schema": {"schema": SCHEMA}}}),
    (CHAT, {"messages": [user("Hi")], "tools": [{"function": STRICT}], "response_format": {"type": "json_object"}}),
    ("/v1/completions", {"prompt": ["Hi", [5]], "echo": True, "logprobs": 1, "max_tokens": 0, "stream": True}),
    ("/api/generate", {"prompt": "Hi", "format": SCHEMA, "logprobs": True, "top_logprobs": 1}),
    (
        "/v1/responses",
        {
            "instructions": "S",
            "input": [
                user([{"type": "input_file", **FILE["file"]}, {"type": "input_text", "text": "Hi"}]),
                {"type": "function_call", "name": "f", "arguments": "{}"},
                {"type": "function_call_output", "output": "2"},
            ],
            "tools": [STRICT],
            "tool_choice": {"type": "function", "name": "f"},
            "text": {"format": {"type": "json_schema", "schema": SCHEMA}},
            **SHARED,
        },
    ),
]
ODD = [
    *(
        None,
        True,
        False,
        0,
        1,
        -1,
        2,
        271,
        2**31,
        2**70,
        -(2**70),
        1e-320,
        1e-4,
        1e308,
        float("nan"),
        [],
        {},
        [[]],
        [None],
    ),
    *(
        "",
        " ",
        "\0",
        "\ud800",
        "\U000f0000",
        "</think>",
        "<|im_end|>",
        "{{ 1 }}",
        "a" * 300,
        "[" * 300,
        "aGk=",
        '{"a": NaN}',
    ),
    *("assistant", "tool", "system", "none", "function", "image_url", {"type": "image_url", "image_url": "aGk="}),
]


def containers(value):
    if isinstance(value, dict | list):
        yield value
        for item in value.values() if isinstance(value, dict) else value:
            yield from containers(item)


def random_request(draw):
    path, body = copy.deepcopy(draw.choice(GOOD))
    for _ in range(draw.choice([0, 1, 1, 1, 2, 4])):
        place, other = draw.choice(list(containers(body))), draw.choice(list(containers(draw.choice(GOOD)[1])))
        value = copy.deepcopy(draw.choice([*draw.choices(ODD, k=3), other]))
        keys = list(place) if isinstance(place, dict) else range(len(place))
        if not keys or (action := draw.random()) < 0.15:
            if isinstance(place, list):
                place.append(value)
            elif isinstance(other, dict):
                place |= copy.deepcopy(other)
        elif action < 0.35:
            del place[draw.choice(keys)]
        else:
            place[draw.choice(keys)] = value
    text = bytearray(json.dumps(body).encode())
    if draw.random() < 0.1:
        at = draw.randrange(len(text))
        text[at : at + draw.randrange(3)] = draw.choice([b"", b'"', b"\\", b"\xff", b"]", b"9" * 5000])
    return path, bytes(text)


def check_random_requests(server, draw, count):
    """Returns their statuses. A seeded bystander asks meanwhile, and must get what it gets alone."""

    def bystander():
        body = {"messages": [user("Hello")], "temperature": 1, "seed": 0}
        return server.http.post(CHAT, json=body).json()["choices"]

    def send(request):
        response = server.http.post(request[0], content=request[1])
        assert response.status_code in (200, 400, 413), (request, response.text)
        failed = '"error"' in response.text.replace('"error":null', "").replace('"error": null', "")
        assert failed == (response.status_code != 200), (request, response.text)
        return response.status_code

    alone = bystander()
    with ThreadPoolExecutor(4) as pool:
        sent = [pool.submit(send, random_request(draw)) for _ in range(count)]
        for future in sent[::20]:
            future.result()
            assert bystander() == alone
        return [future.result() for future in sent]


def test_any_bodies():
    with running(**LIMITS) as server:
        statuses = check_random_requests(server, random.Random(0), 200)
    assert min(statuses.count(200), statuses.count(400)) > 40
