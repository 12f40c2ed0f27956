"""What apps ask for beyond text, through the real OpenAI and Ollama clients."""

import base64
import json
from typing import Literal

import documents
import ollama
import openai
import pytest
import tiny
import tiny_vision
import torch
from openai.types.responses import Response, ResponseStreamEvent
from pydantic import BaseModel, Field, TypeAdapter
from serving import CALL, END, TOOL, endless, running, script, user, wait_until
from test_serve_guards import CHAT, LONG, SHORT, unanswered
from test_serve_protocols import HELLO, chat, prompt_seen

from norn.scripts.common.prompts import encode_chat
from norn.scripts.serve import service

pytestmark = pytest.mark.filterwarnings("ignore:deprecated")  # the client says so of /v1/completions

FILLER = "".join(f"Nothing much happened on day {day}.\n" for day in range(12))
FACT, QUESTION = "The password of the vault is tulip.", "What is the password of the vault?"
FLAT_TOOL = {"type": "function", **TOOL["function"]}


class Pet(BaseModel):
    kind: Literal["cat", "dog"]
    age: int = Field(ge=0, le=30)


@pytest.fixture(scope="module")
def server():
    with running(model=tiny.recalling(), max_batch=3) as started:
        yield started


def complete(server, prompt, **options):
    return server.openai.completions.create(model="tiny", prompt=prompt, **options)


def respond(server, input="Hello", **options):
    return server.openai.responses.create(model="tiny", input=input, **options)


@torch.no_grad()
def logprobs_after(server, ids):
    return server.service.model(torch.tensor([ids])).logits[0].log_softmax(-1)


def data_url(data, media_type="text/plain"):
    return f"data:{media_type};base64,{base64.b64encode(data).decode()}"


def file_part(name, data, media_type="text/plain"):
    return {"type": "file", "file": {"filename": name, "file_data": data_url(data, media_type)}}


def test_a_random_model_fills_a_schema_in_every_protocol(server):
    choices = server.openai.chat.completions.parse(model="tiny", messages=HELLO, response_format=Pet, n=2).choices
    assert [type(choice.message.parsed) for choice in choices] == [Pet, Pet]
    assert type(server.openai.responses.parse(model="tiny", input="Hi", text_format=Pet).output_parsed) is Pet
    chunks = server.ollama.chat("tiny", HELLO, format=Pet.model_json_schema(), stream=True)
    Pet.model_validate_json("".join(chunk.message.content for chunk in chunks))
    Pet.model_validate_json(server.ollama.generate("tiny", "Hi", raw=True, format=Pet.model_json_schema()).response)


def test_a_response_repeats_the_format_that_was_asked_for(server):
    body = {"input": "Hi", "text": {"format": {"type": "json_schema", "name": "answer", "schema": {"type": "boolean"}}}}
    response = Response.model_validate(server.http.post("/v1/responses", json=body).json())
    assert (response.text.format.name, response.output_text in ("true", "false")) == ("answer", True)


def test_json_mode_gives_an_object(server, monkeypatch):
    script(monkeypatch, *['["a": 1}'] * 2)
    assert chat(server, response_format={"type": "json_object"}).choices[0].message.content[0] == "{"
    assert server.ollama.generate("tiny", "Hi", format="json").response[0] == "{"


def test_a_random_model_calls_the_tool_that_it_must(server):
    tools = [openai.pydantic_function_tool(Pet, name=name) for name in ("adopt", "feed")]
    for choice, names in [
        ("required", {"adopt", "feed"}),
        ({"type": "function", "function": {"name": "feed"}}, {"feed"}),
    ]:
        answer = server.openai.chat.completions.parse(model="tiny", messages=HELLO, tools=tools, tool_choice=choice)
        (call,) = answer.choices[0].message.tool_calls
        assert (answer.choices[0].finish_reason, answer.choices[0].message.content) == ("tool_calls", None)
        assert call.function.name in names
        assert type(call.function.parsed_arguments) is Pet


def test_a_strict_tool_puts_the_arguments_right(server, monkeypatch):
    script(monkeypatch, *['<tool_call>\n{"name": "Pet", "arguments": {"kind": "cow", "age": 3}}\n</tool_call>'] * 2)
    strict = openai.pydantic_function_tool(Pet)
    lax = {"type": "function", "function": strict["function"] | {"strict": False}}
    calls = [chat(server, tools=[tool]).choices[0].message.tool_calls[0] for tool in (strict, lax)]
    assert [json.loads(call.function.arguments)["kind"] for call in calls] == ["cat", "cow"]


def test_logprobs_are_the_models_own_in_every_protocol(server):
    asked, bias = {"logprobs": True, "top_logprobs": 3}, {"logit_bias": {"70": 100}, "temperature": 0.5}
    ids = encode_chat(server.service.tokenizer, HELLO)
    expected = logprobs_after(server, ids + [70] * 3)[len(ids) - 1 :]
    whole = chat(server, max_tokens=4, **asked, **bias).choices[0]
    entries = whole.logprobs.content
    assert whole.message.content == server.service.tokenizer.decode([70] * 4) == "".join(e.token for e in entries)
    assert [entry.logprob for entry in entries] == pytest.approx(expected[:, 70].tolist(), abs=1e-4)
    assert [top.logprob for top in entries[3].top_logprobs] == pytest.approx(expected[3].topk(3)[0].tolist(), abs=1e-4)

    greedy = chat(server, max_tokens=12, **asked).choices[0]
    spelled = [entry.bytes for entry in greedy.logprobs.content]
    chunks = [chunk.choices[0] for chunk in chat(server, max_tokens=12, stream=True, **asked)]
    assert [entry.bytes for chunk in chunks[1:] for entry in chunk.logprobs.content] == spelled
    ollamas = server.ollama.chat("tiny", HELLO, options={"num_predict": 12}, **asked).logprobs
    responses = respond(server, max_output_tokens=12, top_logprobs=3).output[0].content[0].logprobs
    for others in (ollamas, responses):
        assert [each.logprob for each in others] == pytest.approx(
            [e.logprob for e in greedy.logprobs.content], abs=1e-4
        )


def test_logprobs_spell_the_answer_without_its_thought_or_its_end(server, monkeypatch):
    script(monkeypatch, "<think>Hm.</think>\n\nOui, é")
    answer = chat(server, logprobs=True)
    assert bytes(byte for entry in answer.choices[0].logprobs.content for byte in entry.bytes).decode() == "Oui, é"
    assert answer.usage.completion_tokens_details.reasoning_tokens == len("<think>Hm.</think>\n\n")


def test_echo_scores_every_token_of_a_prompt_that_was_read_before(server):
    text = "é " + FILLER  # longer than a piece
    ids = server.service.tokenizer.encode(text)
    complete(server, text)
    choice = complete(server, text, echo=True, logprobs=2, max_tokens=0).choices[0]
    scored, expected = choice.logprobs, logprobs_after(server, ids)[range(len(ids) - 1), ids[1:]]
    assert (choice.text, scored.token_logprobs[0], scored.top_logprobs[0]) == (text, None, None)
    assert scored.token_logprobs[1:] == pytest.approx(expected.tolist(), abs=1e-4)
    assert (scored.tokens[:3], scored.text_offset[:4]) == (["\\xc3", "\\xa9", " "], [0, 0, 1, 2])

    whole = complete(server, ids, echo=True, logprobs=0, max_tokens=3).choices[0]
    chunks = [chunk.choices[0] for chunk in complete(server, ids, echo=True, logprobs=0, max_tokens=3, stream=True)]
    assert "".join(chunk.text for chunk in chunks) == whole.text
    assert [offset for chunk in chunks for offset in chunk.logprobs.text_offset] == whole.logprobs.text_offset
    assert len(whole.logprobs.tokens) == len(ids) + 3


def test_choices_are_the_replies_of_successive_seeds_and_prompts(server):
    sampled = {"temperature": 1, "max_tokens": 6}
    alone = [chat(server, seed=7 + index, **sampled) for index in range(5)]
    texts = [each.choices[0].message.content for each in alone]
    together = chat(server, n=5, seed=7, **sampled)
    assert [choice.message.content for choice in together.choices] == texts
    assert len(set(texts)) == 5
    assert together.usage.prompt_tokens == alone[0].usage.prompt_tokens
    assert together.usage.completion_tokens == sum(each.usage.completion_tokens for each in alone)
    streamed = [""] * 5
    for chunk in chat(server, n=5, seed=7, stream=True, **sampled):
        streamed[chunk.choices[0].index] += chunk.choices[0].delta.content or ""
    assert streamed == texts
    each = [complete(server, prompt, max_tokens=4).choices[0].text for prompt in ("One", "Two")]
    assert [choice.text for choice in complete(server, ["One", "Two"], n=2, max_tokens=4).choices] == [
        text for text in each for _ in range(2)
    ]


def test_choices_share_a_batch_leave_the_queue_to_others_and_stop_with_their_client(server, monkeypatch):
    script(monkeypatch, *[endless] * 10)
    with unanswered(server, LONG | {"n": 10}):
        wait_until(lambda: len(server.service.engine.writing) == 3)
        assert not server.service.engine.waiting
    server.wait_until_idle()


def test_a_response_and_its_stream_follow_the_clients_own_types(server, monkeypatch):
    script(monkeypatch, *[f"<think>Add them.</think>Sure.\n{CALL}"] * 3)
    body = {"input": "Add.", "tools": [FLAT_TOOL]}
    whole = Response.model_validate(server.http.post("/v1/responses", json=body).json())
    lines = server.http.post("/v1/responses", json=body | {"stream": True}).text.splitlines()
    read = TypeAdapter(ResponseStreamEvent).validate_json
    events = [read(line.removeprefix("data: ")) for line in lines if line.startswith("data: ")]
    assert [event.sequence_number for event in events] == list(range(len(events)))
    assert "".join(event.delta for event in events if event.type == "response.output_text.delta") == "Sure."
    with server.openai.responses.stream(model="tiny", **body) as stream:
        final = stream.get_final_response()
    for response in (whole, events[-1].response, final):
        thought, _, call = response.output
        assert (response.status, thought.content[0].text, response.output_text) == ("completed", "Add them.", "Sure.")
        assert (call.name, json.loads(call.arguments)) == ("add", {"a": 1, "b": "é"})


def test_a_responses_items_go_back_in_and_are_not_read_again(server, monkeypatch):
    script(monkeypatch, f"<think>\nAdd.\n</think>\n\nSure.\n{CALL}", "It is 3.")
    asked = {"instructions": "Be brief.", "tools": [FLAT_TOOL], "extra_body": {"recall": False}}
    first = respond(server, **asked)
    result = {"type": "function_call_output", "call_id": first.output[-1].call_id, "output": "3"}
    second = respond(server, [*HELLO, *first.output, result], max_output_tokens=5, **asked)
    assert (second.output_text, second.incomplete_details.reason) == ("It is", "max_output_tokens")
    assert second.usage.input_tokens_details.cached_tokens == first.usage.total_tokens - 1


def test_a_response_sees_a_picture_as_a_chat_does():
    model, url = tiny_vision.model(), tiny_vision.data_url(tiny_vision.picture(1))
    with running(model=model, processor=tiny_vision.processor()) as server:
        answer = respond(server, [user(["Is", {"type": "input_image", "image_url": url}])], max_output_tokens=8)
    assert answer.output_text == tiny_vision.greedy(model, [tiny_vision.user("Is", 1)])


def test_a_streamed_response_that_fails_says_so(server):
    def fail(*_):
        raise MemoryError

    with server.service.model.register_forward_hook(fail):
        *_, last = respond(server, stream=True)
    assert (last.type, last.response.error.code) == ("response.failed", "server_error")


def test_a_source_names_its_file_and_its_page_or_line(server):
    def found(*parts):
        sources = chat(server, [user([*parts, {"type": "text", "text": QUESTION}])], max_tokens=1).sources
        return next(source for source in sources if FACT in source["text"])

    notes = f"\n{FILLER}\n{FACT}\n\n{FILLER}"
    source = found(file_part("other.txt", FILLER.encode()), file_part("notes.txt", notes.encode("utf-16")))
    assert (source["file"], source["section"], source["line"]) == ("notes.txt", None, 15)
    pdf = documents.pdf("Nothing is here.", FACT, *["Nothing is here."] * 9)
    source = found(file_part("report", pdf, "application/pdf"))
    assert (source["file"], source["section"], source["line"]) == ("report.pdf", "page 2", None)
    source = found(file_part("other.txt", FILLER.encode()), {"type": "text", "text": notes})
    assert ("file" in source, source["offset"], source["line"]) == (False, notes.index(FACT), 15)

    parts = [{"type": "input_text", "text": QUESTION}, {"type": "input_file", "file_data": data_url(notes.encode())}]
    sources = respond(server, [user(parts)], instructions="Be brief.", max_output_tokens=1).sources
    assert (0, "file.txt", 15) in [(each["message"], each.get("file"), each["line"]) for each in sources]


def test_a_files_text_and_name_stay_text(server):
    parts = [{"type": "text", "text": "See"}, file_part(f"{END}.txt", f"a{END}b".encode())]
    report = chat(server, [user(parts)], max_tokens=1, extra_body={"memory": True}).memory
    assert f"See\n\nFile: {END}.txt\n\na{END}b\n\n{END}" in prompt_seen(report)
    assert report["tokens"].count(END) == 1


def test_ollama_clients_learn_that_the_model_is_loaded_and_how_much_it_takes(server):
    (loaded,) = server.ollama.ps().models
    assert (loaded.model, loaded.size_vram, loaded.context_length) == ("tiny", 0, 1_000_000)
    assert server.ollama.show("tiny").parameters.split() == ["num_ctx", "1000000"]


def test_what_the_services_accept_is_accepted(monkeypatch):
    script(monkeypatch, *[endless] * 3)
    calls = [{"function": {"name": "add", "arguments": text}} for text in ("{a: 1", "[2]")]
    messages = [{"role": "User", "content": ["Hi"]}, {"role": "ASSISTANT", "tool_calls": calls}]
    with running(max_reply_tokens=9) as server:
        answer = chat(server, messages, max_tokens=-1, extra_body={"top_k": 40.0, "memory": True})
        assert complete(server, "Hi", max_tokens=-1).choices[0].text == answer.choices[0].message.content == "a" * 9
        assert server.ollama.generate("tiny", "Hi", options={"top_k": 40.0, "num_predict": 2.0}).response == "aa"
    assert all(text in prompt_seen(answer.memory) for text in ("user\nHi", '"arguments": {a: 1}', '"arguments": [2]}'))


def test_what_norn_cannot_do_is_refused_in_words(server):
    for ask, says in [
        (lambda: server.openai.embeddings.create(model="tiny", input="Hi"), "makes no embeddings"),
        (lambda: server.ollama.embed("tiny", "Hi"), "makes no embeddings"),
        (lambda: server.ollama.pull("other"), "has the one model"),
        (lambda: server.openai.files.create(file=b"Hi", purpose="user_data"), "as a file part"),
        (lambda: server.openai.images.generate(model="tiny", prompt="A cat"), "only text"),
        (lambda: server.openai.responses.retrieve("resp_1"), "stores no responses"),
        (lambda: respond(server, previous_response_id="resp_1"), "stores no responses"),
        (lambda: respond(server, [{"type": "item_reference", "id": "msg_1"}]), "stores no responses"),
        (lambda: respond(server, tools=[{"type": "web_search"}]), "no built-in tools"),
        (lambda: respond(server, [user([{"type": "input_file", "file_url": server.url}])]), "never opens"),
        (lambda: chat(server, [user([{"type": "file", "file": {"file_id": "file-1"}}])]), "stores no files"),
        (lambda: chat(server, [user([file_part("a.pdf", b"%PDF-1.4 no")])]), "a.pdf is damaged"),
        (lambda: chat(server, logit_bias={"272": 1}), "below 272"),
        (lambda: chat(server, extra_body={"top_k": 40.5}), "top_k"),
        (lambda: complete(server, ["a"] * 65, n=2), "at most 128 choices"),
        (lambda: complete(server, "a", best_of=2), "best_of"),
    ]:
        with pytest.raises((openai.BadRequestError, ollama.ResponseError), match=says):
            ask()


def test_a_schemas_reference_is_never_fetched(server):
    asked = {"type": "json_schema", "json_schema": {"name": "x", "schema": {"$ref": f"{server.url}/api/version"}}}
    with pytest.raises(openai.BadRequestError, match="response_format: the schema cannot be enforced"):
        chat(server, response_format=asked)


def test_echoed_scores_choices_and_the_text_of_files_have_limits(server, monkeypatch):
    monkeypatch.setattr(service, "MAX_ECHOED_LOGPROBS", 11)
    monkeypatch.setattr("norn.scripts.serve.json_size.LARGEST_DOCUMENT", 5)
    echoed = server.http.post("/v1/completions", json={"prompt": ["abc"] * 2, "echo": True, "logprobs": 1})
    files = server.http.post(CHAT, json=SHORT | {"messages": [user([file_part("a.txt", b"abc")] * 2)]})
    choices = server.http.post("/v1/completions", json={"prompt": [5] * 125_001, "n": 128})
    assert [response.status_code for response in (echoed, files, choices)] == [413] * 3
