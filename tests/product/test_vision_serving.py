"""Pictures in `norn chat` and on both of the server's protocols."""

import pytest
import tiny_vision
from serving import TOOL, running
from tiny_vision import TOKENS, data_url, file_bytes, greedy, picture, user
from typer.testing import CliRunner

from norn.scripts.cli import app
from norn.scripts.engine.scheduler import Engine

CHAT = "/v1/chat/completions"


@pytest.fixture(scope="module")
def model():
    return tiny_vision.model()


@pytest.fixture(scope="module")
def server(model):
    with running(model=model, processor=tiny_vision.processor(), max_pictures=2) as served:
        served.service.engine.piece = 8  # every picture straddles a piece
        yield served


def message(*parts):
    def part(value):
        url = value.get("url") if isinstance(value, dict) else None
        if isinstance(value, str):
            return {"type": "text", "text": value}
        return {"type": "image_url", "image_url": {"url": url or data_url(picture(value))}}

    return {"role": "user", "content": [part(value) for value in parts]}


def ask(server, *parts, **options):
    return server.openai.chat.completions.create(
        model="tiny", messages=[message(*parts)], max_tokens=8, temperature=0, **options
    )


def test_both_protocols_answer_as_generate_does(server, model):
    assert ask(server, "Is", 1, "like", 2).choices[0].message.content == greedy(model, [user("Is", 1, "like", 2)])
    expected, options = greedy(model, [user(3, "What?")]), {"num_predict": 8, "temperature": 0}
    files = [file_bytes(picture(3))]
    assert server.ollama.generate("tiny", "What?", images=files, options=options).response == expected
    chat = [{"role": "user", "content": "What?", "images": files}]
    assert server.ollama.chat("tiny", chat, options=options).message.content == expected
    assert "vision" in server.ollama.show("tiny").capabilities


def test_a_snapshot_belongs_to_the_pictures_content(server, model):
    first, other, again = (ask(server, seed, "A rather long question.") for seed in (4, 5, 4))
    assert other.usage.prompt_tokens_details.cached_tokens <= len("<user\n")
    assert again.usage.prompt_tokens_details.cached_tokens > TOKENS + len("<user\n")
    assert other.choices[0].message.content == greedy(model, [user(5, "A rather long question.")])
    assert again.choices[0].message.content == first.choices[0].message.content


def test_pictures_go_with_tools_and_with_the_memory_report(server, monkeypatch):
    template = server.service.tokenizer.chat_template
    monkeypatch.setattr(server.service.tokenizer, "chat_template", template.replace("<tool_call>", "<call>"))
    monkeypatch.setattr(server.service.engine, "piece", 256)
    reply = ask(server, 1, "Not <|image_pad|>", tools=[TOOL], extra_body={"memory": True})
    assert reply.memory["tokens"].count("<|image_pad|>") == TOKENS


@pytest.mark.parametrize(
    ("path", "body", "status", "says"),
    [
        (CHAT, {"messages": [message({"url": "http://127.0.0.1:1/a.png"})]}, 400, "never opens a path or a URL"),
        (CHAT, {"messages": [message({"url": "data:image/png;base64,AAAA"})]}, 400, "picture 1 is damaged"),
        (CHAT, {"messages": [message({"url": "AAAAA"})]}, 400, "not valid base64"),
        (CHAT, {"messages": [{"role": "user", "content": [{"type": "image_url"}]}]}, 400, "needs the field image_url"),
        (CHAT, {"messages": [message(1, 2, 3)]}, 413, "3 pictures are over the limit of 2"),
        ("/v1/completions", {"prompt": "<|image_pad|>" * TOKENS}, 400, "9 placeholder tokens and 0 pictures"),
        ("/api/generate", {"prompt": "Hi", "raw": True, "images": ["AAAA"]}, 400, "raw prompt"),
    ],
)
def test_a_bad_picture_is_refused(server, path, body, status, says):
    response = server.http.post(path, json=body)
    assert (response.status_code, says in response.text) == (status, True), response.text


def test_a_path_that_reads_as_base64_is_not_opened(server, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    picture(1).save("abcd", "PNG")
    response = server.http.post("/api/generate", json={"prompt": "Hi", "images": ["abcd"]})
    assert (response.status_code, "damaged" in response.text) == (400, True)


def test_a_text_model_refuses_pictures(tiny_folder, tmp_path):
    with running() as served:
        assert "reads no pictures" in served.http.post(CHAT, json={"messages": [message(1)]}).json()["error"]["message"]
    with pytest.raises(ValueError, match="reads no pictures"):
        CliRunner().invoke(app, ["chat", str(tiny_folder), "--image", "a.png"], catch_exceptions=False)


def test_chat_keeps_a_picture_in_its_state(model, tmp_path, monkeypatch):
    folder, state = tiny_vision.save(model, tmp_path / "model"), tmp_path / "state"
    picture(1).save(path := tmp_path / "one.png")

    def chat(*arguments):
        common = ["chat", folder, "--max-tokens", "8", "--temperature", "0", "--dtype", "float32"]
        return CliRunner().invoke(app, list(map(str, [*common, *arguments])), input="", catch_exceptions=False)

    direct = chat("--image", path, "--prompt", "What?").stdout
    assert direct != chat("--prompt", "What?").stdout
    chat("--image", path, "--state", state)
    path.rename(moved := tmp_path / "moved.png")
    looked, forward = [], Engine._forward
    monkeypatch.setattr(Engine, "_forward", lambda *args: looked.extend(args[4]) or forward(*args))
    assert chat("--state", state, "--prompt", "What?").stdout == direct
    assert "seen already" in chat("--state", state, "--image", moved, "--prompt", "And?").stderr
    assert not looked
