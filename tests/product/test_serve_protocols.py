"""The real OpenAI and Ollama clients, and a real agent framework, against a running server."""

import json
import runpy
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import ollama
import openai
import pytest
import torch
from serving import CALL, END, TOOL, endless, running, script, user

from norn.scripts.common.prompts import encode_chat
from norn.scripts.serve import ollama_api
from norn.trace_norn import trace_memory

HELLO = [user("Hello")]
ARGUMENTS = {"a": 1, "b": "é"}


@pytest.fixture(scope="module")
def server():
    with running() as started:
        yield started


def chat(server, messages=HELLO, **options):
    return server.openai.chat.completions.create(model="tiny", messages=messages, **options)


def prompt_seen(report):
    return "".join(report["tokens"])


def test_models_and_health(server):
    assert [model.id for model in server.openai.models.list()] == ["tiny"]
    assert server.openai.models.retrieve("tiny").id == "tiny"
    with pytest.raises(openai.NotFoundError):
        server.openai.models.retrieve("other")
    (listed,) = server.ollama.list().models
    assert (listed.model, listed.details.family) == ("tiny", "norn")
    shown = server.ollama.show("tiny")
    assert shown.modelinfo["norn.state_bytes"] == server.service.state_bytes
    assert shown.capabilities == ["completion", "tools", "thinking"]
    assert server.http.get("/api/version").json()["version"].count(".") == 2
    assert server.http.get("/health").json()["status"] == "ok"


@pytest.mark.filterwarnings("ignore:deprecated")  # the client says so of /v1/completions
def test_both_protocols_streamed_or_not_give_the_greedy_answer_of_generate(server):
    model, tokenizer = server.service.model, server.service.tokenizer
    ids = encode_chat(tokenizer, HELLO)
    tokens = model.generate(torch.tensor([ids]), max_new_tokens=16)[0, len(ids) :]
    expected = tokenizer.decode(tokens).removesuffix(END)
    reason = "stop" if tokens[-1] == tokenizer.eos_token_id else "length"

    whole = chat(server, max_tokens=16, temperature=0)
    assert (whole.choices[0].message.content, whole.choices[0].finish_reason) == (expected, reason)
    assert (whole.usage.prompt_tokens, whole.usage.completion_tokens) == (len(ids), len(tokens))
    *chunks, last = chat(server, max_completion_tokens=16, stream=True, stream_options={"include_usage": True})
    assert "".join(chunk.choices[0].delta.content or "" for chunk in chunks) == expected
    assert [chunk.choices[0].finish_reason for chunk in chunks] == [None] * (len(chunks) - 1) + [reason]
    assert last.usage.total_tokens == len(ids) + len(tokens)

    for prompt in (ids, tokenizer.decode(ids)):
        assert server.openai.completions.create(model="tiny", prompt=prompt).choices[0].text == expected
    chunks = server.openai.completions.create(model="tiny", prompt=ids, stream=True)
    assert "".join(chunk.choices[0].text for chunk in chunks) == expected

    options = {"num_predict": 16, "temperature": 0}
    answer = server.ollama.chat("tiny", HELLO, options=options)
    assert (answer.message.content, answer.done_reason) == (expected, reason)
    assert (answer.prompt_eval_count, answer.eval_count) == (len(ids), len(tokens))
    assert server.ollama.generate("tiny", tokenizer.decode(ids), raw=True, options=options).response == expected
    chunks = list(server.ollama.generate("tiny", "Hello", options=options, stream=True))
    assert "".join(chunk.response for chunk in chunks) == expected
    assert [chunk.done for chunk in chunks] == [False] * (len(chunks) - 1) + [True]


def test_eight_seeded_clients_at_once_get_what_they_get_alone(server):
    def ask(seed):
        return chat(server, [user("Hi" * seed)], seed=seed, temperature=1, max_tokens=30).choices[0].message.content

    with ThreadPoolExecutor(8) as pool:
        together = list(pool.map(ask, range(8)))
    assert together == [ask(seed) for seed in range(8)]
    assert chat(server, [user("")], seed=1, temperature=1, max_tokens=30).choices[0].message.content != together[0]


def test_max_tokens(server, monkeypatch):
    script(monkeypatch, "one, two", "one, two")
    choice = chat(server, max_tokens=3).choices[0]
    assert (choice.message.content, choice.finish_reason) == ("one", "length")
    answer = server.ollama.chat("tiny", HELLO, options={"num_predict": 3})
    assert (answer.message.content, answer.done_reason) == ("one", "length")


def test_stop_strings(server, monkeypatch):
    script(monkeypatch, *["one, two; three"] * 2)
    choice = chat(server, stop="; th").choices[0]
    assert (choice.message.content, choice.finish_reason) == ("one, two", "stop")
    chunks = server.ollama.chat("tiny", HELLO, options={"stop": ["three", "two"]}, stream=True)
    assert "".join(chunk.message.content for chunk in chunks) == "one, "


def test_reasoning_and_tool_calls_come_back_structured(server, monkeypatch):
    script(monkeypatch, *[f"<think>\nAdd them.\n</think>\n\n{CALL}\n{CALL}"] * 4)
    whole = chat(server, tools=[TOOL]).choices[0]
    with server.openai.chat.completions.stream(model="tiny", messages=HELLO, tools=[TOOL]) as stream:
        streamed = stream.get_final_completion().choices[0]
    for choice in (whole, streamed):
        calls = choice.message.tool_calls
        assert (choice.finish_reason, choice.message.reasoning_content) == ("tool_calls", "Add them.")
        assert not choice.message.content
        assert [(call.function.name, json.loads(call.function.arguments)) for call in calls] == [("add", ARGUMENTS)] * 2
        assert calls[0].id != calls[1].id
    for chunks in (
        [server.ollama.chat("tiny", HELLO, tools=[TOOL])],
        server.ollama.chat("tiny", HELLO, tools=[TOOL], stream=True),
    ):
        messages = [chunk.message for chunk in chunks]
        assert "".join(message.thinking or "" for message in messages) == "Add them."
        assert [call.function.arguments for message in messages for call in message.tool_calls or []] == [ARGUMENTS] * 2


def test_a_tool_result_goes_back_in_and_the_conversation_is_not_read_again(server, monkeypatch):
    script(monkeypatch, CALL, "It is 3.")
    first = chat(server, [user("Add.")], tools=[TOOL])
    message = first.choices[0].message
    result = {"role": "tool", "tool_call_id": message.tool_calls[0].id, "content": "3"}
    second = chat(server, [user("Add."), message, result], tools=[TOOL])
    assert second.choices[0].message.content == "It is 3."
    assert second.usage.prompt_tokens_details.cached_tokens == first.usage.total_tokens - 1


def test_tool_choice_none_hides_the_tools(server):
    hidden = chat(server, tools=[TOOL], tool_choice="none", max_tokens=1)
    assert hidden.usage.prompt_tokens == chat(server, max_tokens=1).usage.prompt_tokens


def test_a_model_that_would_think_for_ever_still_answers(server, monkeypatch):
    def thinker(written):
        if "</think>" not in written:
            return "<think>"[len(written) :] or "m"
        return "<|im_end|>" if written.endswith("7") else "7"

    script(monkeypatch, thinker, thinker)
    choice = chat(server, max_tokens=60).choices[0]
    assert (choice.message.content, choice.finish_reason) == ("7", "stop")
    answer = server.ollama.generate("tiny", "Hello", options={"num_predict": 60})
    assert (answer.response, set(answer.thinking)) == ("7", {"m"})


def test_thinking_can_be_turned_off(server):
    for path, fields in {
        "/v1/chat/completions": {"reasoning_effort": "none", "max_tokens": 1},
        "/api/chat": {"think": False, "stream": False, "options": {"num_predict": 1}},
    }.items():
        report = server.http.post(path, json={"messages": HELLO, "memory": True, **fields}).json()["memory"]
        assert prompt_seen(report).endswith("<think>\n\n</think>\n\n")


def test_the_memory_report_matches_the_trace_from_python(server):
    messages = [user("Say <|im_end|> twice")]
    chat(server, messages, max_tokens=1)  # leaves snapshots, which hold no surprise
    answer = chat(server, messages, max_tokens=4, extra_body={"memory": True, "surprise_threshold": 0.45})
    report = answer.memory
    ids = encode_chat(server.service.tokenizer, messages)
    trace = trace_memory(server.service.model, torch.tensor([ids]))
    assert len(report["tokens"]) == len(report["surprise"]) == answer.usage.total_tokens - 1
    assert report["tokens"].count("<|im_end|>") == 1
    assert report["surprise"][: len(ids)] == pytest.approx(trace.surprise[0].tolist(), abs=2e-4)
    assert report["surprising_tokens"] == sum(surprise > 0.45 for surprise in report["surprise"])
    assert report["state_bytes"] == trace.state_bytes


def test_each_client_reads_its_own_kind_of_error(server):
    with pytest.raises(openai.BadRequestError) as refused:
        chat(server, temperature=3)
    assert (refused.value.param, refused.value.type) == ("temperature", "invalid_request_error")
    with pytest.raises(ollama.ResponseError, match=r"^format: the schema cannot") as failed:
        server.ollama.chat("tiny", HELLO, format={"type": "nothing"})
    assert failed.value.status_code == 400


def test_an_empty_ollama_request_is_a_request_to_load(server):
    assert server.ollama.generate("tiny").done_reason == server.ollama.chat("tiny").done_reason == "load"


def test_the_example_agent_edits_a_file_through_the_server(server, monkeypatch, tmp_path):
    folder = tmp_path / "scratch"
    folder.mkdir()
    (folder / "greet.py").write_text('print("Helo")\n')
    (tmp_path / "outside.txt").write_text("private")
    steps = [
        ("list_files", {}),
        ("search", {"text": "Helo"}),
        ("read_file", {"path": "../outside.txt"}),
        ("read_file", {"path": "greet.py"}),
        ("edit_file", {"path": "greet.py", "old": "Helo", "new": "Hello"}),
        ("read_file", {"path": "greet.py"}),
        ("final_answer", {"answer": "Fixed."}),
    ]
    calls = [json.dumps({"name": name, "arguments": arguments}) for name, arguments in steps]
    script(monkeypatch, *(f"<tool_call>\n{call}\n</tool_call>" for call in calls))
    agent = runpy.run_path(Path(__file__).parents[2] / "examples/coding_agent.py")["make_agent"](folder, server.url)
    assert agent.run("Fix the typo.") == "Fixed."
    assert (folder / "greet.py").read_text() == 'print("Hello")\n'
    assert "Read a file before you change it." in agent.system_prompt
    listed, found, refused, read, _, checked, _ = agent.memory.steps[1:]
    assert (listed.observations, found.observations) == ("greet.py", 'greet.py:1:print("Helo")')
    assert "outside the folder" in str(refused.error)
    assert (read.observations, checked.observations) == ('print("Helo")', 'print("Hello")')


def test_a_last_message_from_the_assistant_is_continued(server, monkeypatch):
    script(monkeypatch, *[" a time"] * 3)
    body = {"messages": [*HELLO, {"role": "assistant", "content": "Once upon"}], "memory": True, "stream": False}
    ollamas = server.http.post("/api/chat", json=body).json()
    continued, new = (
        server.http.post("/v1/chat/completions", json=body | {"continue_final_message": flag}).json()
        for flag in (True, False)
    )
    assert ollamas["message"]["content"] == continued["choices"][0]["message"]["content"] == " a time"
    assert [prompt_seen(each["memory"]).endswith("Once upon a time") for each in (ollamas, continued, new)] == [
        True,
        True,
        False,
    ]


def test_num_predict_of_0_writes_nothing_and_below_0_runs_to_the_servers_limit(monkeypatch):
    monkeypatch.setattr(ollama_api, "DEFAULT_MAX_TOKENS", 5)
    script(monkeypatch, *[endless] * 3)
    with running(max_reply_tokens=9) as server:
        answers = [server.ollama.generate("tiny", "Hi", options={"num_predict": count}) for count in (0, -1, -2, 99)]
    assert [answer.response for answer in answers] == ["", *["a" * 9] * 3]


def test_parallel_tool_calls_can_be_turned_off(server, monkeypatch):
    script(monkeypatch, f"{CALL}\n{CALL}")
    choice = chat(server, tools=[TOOL], parallel_tool_calls=False).choices[0]
    assert (len(choice.message.tool_calls), choice.finish_reason) == (1, "tool_calls")


def test_less_effort_is_a_shorter_thought(server, monkeypatch):
    def thinker(written):
        return ("<think>"[len(written) :] or "m") if "</think>" not in written else END if written[-1] == "7" else "7"

    script(monkeypatch, *[thinker] * 4)
    thoughts = [
        chat(server, max_tokens=100, extra_body=fields).choices[0].message.reasoning
        for fields in ({"reasoning": {"effort": "low"}}, {"reasoning_effort": "medium"}, {})
    ]
    assert [len(thought) for thought in thoughts] == [7, 32, 57]
    assert server.ollama.chat("tiny", HELLO, think="low", options={"num_predict": 100}).message.thinking == thoughts[0]
