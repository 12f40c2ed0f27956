"""`norn chat` with people's files and with commands, the same on a folder and on a server's URL."""

import os
import pty
import re
import signal
import socket
import subprocess
import sys
from importlib.metadata import version
from pathlib import Path
from unittest.mock import Mock

import pytest
import serving
import tiny
import tiny_vision
from documents import pdf, word, workbook
from PIL import Image
from serving import script
from typer.testing import CliRunner

from norn.scripts.chat.remote import RemoteConversation, ServerError
from norn.scripts.chat.session import Session, typed_paths
from norn.scripts.cli import app
from norn.scripts.common.files import Document
from norn.scripts.engine import pictures
from norn.scripts.engine.events import Settings
from norn.scripts.engine.scheduler import Engine
from norn.scripts.serve import Access

FACT, QUESTION = "The ferry to Orlop leaves at 7315.", "When does the ferry to Orlop leave?"
FILLER = "".join(f"Crow {number} slept.\n" for number in range(40))


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tiny.save(tiny.recalling(sliding_window=64), tmp_path_factory.mktemp("recalling"))


@pytest.fixture(scope="module")
def served():
    with serving.running(model=tiny.recalling(sliding_window=64)) as running:
        yield running


@pytest.fixture(params=["folder", "url"])
def model(request, folder, served):
    return folder if request.param == "folder" else served.url


@pytest.fixture(autouse=True)
def files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("NORN_API_KEY", raising=False)
    Path("docs/old").mkdir(parents=True)
    Path("docs/old/times.pdf").write_bytes(pdf(FILLER, f"{FACT}\n{FILLER}"))
    Path("docs/crows.docx").write_bytes(word("Crows sleep at night."))
    Path("a.md").write_text("Alpha.")
    Path("b.md").write_text(f"\n{FILLER}{FACT}\n{FILLER}", encoding="utf-16")


def chat(*arguments, typed=None, max_tokens=4, **variables):
    local = ["--dtype", "float32"] if any(isinstance(each, Path) for each in arguments) else []
    line = ["chat", *map(str, arguments), "--max-tokens", str(max_tokens), "--temperature", "0", *local]
    result = CliRunner().invoke(app, line, input=typed, env=variables, catch_exceptions=False)
    assert result.exit_code == 0, result.output
    return result


def at_a_terminal(monkeypatch, conversation, *lines):
    monkeypatch.setattr("builtins.input", Mock(side_effect=[*lines, EOFError]))
    monkeypatch.setattr("sys.stdin", Mock(isatty=lambda: True))
    Session(conversation, Settings(max_tokens=50)).converse()


def test_the_version_is_the_packages():
    assert CliRunner().invoke(app, ["--version"]).stdout == f"norn {version('norn-lm')}\n"


def test_a_server_gives_the_answers_sources_and_notes_that_a_folder_gives(folder, served):
    options = ["--file", "a.md", "docs", "--system", "Be brief."]
    local, remote = (chat(model, *options, typed=f"{QUESTION}\nAnd {QUESTION}\n") for model in (folder, served.url))
    assert remote.stdout == local.stdout
    assert remote.stderr.splitlines() == [line for line in local.stderr.splitlines() if line and "Loading" not in line]
    assert local.stdout.strip() and local.stderr.count(f"docs/old/times.pdf, page 2: {FACT}") == 2
    assert "times.pdf, page 1: Crow 39 slept.\n" in local.stderr  # that source runs on into the next page
    assert "cut at 4 tokens" in local.stderr and "docs: 2 files to read." in local.stderr
    assert FACT not in chat(served.url, *options, "--prompt", QUESTION, "--no-recall").stderr


def test_a_server_does_not_read_the_files_again_for_a_later_question(served, monkeypatch):
    read, forward = [], Engine._forward
    monkeypatch.setattr(
        Engine, "_forward", lambda engine, rows, *rest: read.extend(rows[0]) or forward(engine, rows, *rest)
    )
    conversation, settings = RemoteConversation(served.url, None), Settings(max_tokens=2, skim=False, recall=False)
    conversation.attach(Document("crows.txt", FILLER * 10))
    list(conversation.ask("One?", settings))
    first = len(read)
    list(conversation.ask("Two?", settings))
    assert len(read) - first < first / 5


def test_a_server_is_shown_pictures(monkeypatch):
    Image.new("RGB", (30, 20), "red").save("red.jpg")
    with serving.running(model=tiny_vision.model(), processor=tiny_vision.processor()) as seeing:
        shown, encode = [], pictures.open_picture
        monkeypatch.setattr(pictures, "open_picture", lambda data, name: shown.append(data) or encode(data, name))
        assert "seen already" in chat(seeing.url, "--image", "red.jpg", "red.jpg", "--prompt", "What?").stderr
    assert set(shown) == {Path("red.jpg").read_bytes()}  # once to look it over, and once to read it


def test_a_state_keeps_the_pages_and_sheets(folder):
    Path("times.xlsx").write_bytes(workbook(Crows=[[FILLER]], Ferries=[[FACT]], More=[[FILLER]]))
    chat(folder, "--state", "state", typed="/file times.xlsx\n")
    Path("times.xlsx").unlink()
    notes = chat(folder, "--state", "state", "--prompt", QUESTION).stderr
    assert re.search(rf"times\.xlsx, sheet Ferries: .*{FACT}", notes)


def test_inspect_reads_a_folder(folder):
    assert CliRunner().invoke(app, ["inspect", str(folder), "docs"], catch_exceptions=False).stdout == "docs.html\n"
    text = re.sub(r"<[^>]*>", "", Path("docs.html").read_text(encoding="utf-8"))
    assert "File: old/times.pdf" in text and FACT in text


@pytest.mark.parametrize(
    "line",
    [
        "URL --file a.md b.md --file docs/crows.docx",
        "--file a.md b.md docs/crows.docx URL",
        "--seed 1 URL --file=a.md b.md docs/crows.docx --no-think",
        "--file a.md URL --file b.md --file docs/crows.docx",
    ],
)
def test_file_takes_the_names_that_a_shell_gives_it(served, line):
    assert chat(*line.replace("URL", served.url).split(), typed="/file").stderr == "a.md\nb.md\ndocs/crows.docx\n"


def test_an_unquoted_question_is_not_taken_for_files(served):
    result = CliRunner().invoke(app, ["chat", served.url, "--file", "a.md", "--prompt", "Read", "b.md"])
    assert result.exit_code == 2


def test_commands_read_files_repeat_sources_and_leave(model, monkeypatch):
    script(monkeypatch, "One", "Two")
    lines = ["/help", "/sources", "/nope", "/etc is what?", "/file *.md", "/file a.md", QUESTION, "/sources", "/bye"]
    result = chat(model, typed="\n".join([*lines, "Never asked"]), max_tokens=9)
    assert result.stdout == "One\nTwo\n"
    expected = ["/file NAME", "No sources", "no command /nope", "Added 2 files", "a.md has been read already"]
    assert re.search(".*".join([*expected, *[f"b.md:42: {FACT}"] * 2]), result.stderr, re.DOTALL)


def test_names_are_typed_as_in_a_shell_or_just_as_they_are(monkeypatch, tmp_path):
    monkeypatch.setenv("HOME", str(tmp_path))
    Path(odd := "Zoë's notes [1].txt").touch()
    assert typed_paths(odd) == typed_paths(f'"{odd}"') == [Path(odd)]
    assert typed_paths("~/a.md **/*.pdf no\\ such") == [tmp_path / "a.md", Path("docs/old/times.pdf"), Path("no such")]


def test_a_bad_file_ends_a_script_but_not_a_chat_at_a_terminal(served, monkeypatch, capsys):
    with pytest.raises(ValueError, match=r"there is no file or folder c\.md"):
        chat(served.url, typed="/file a.md c.md\nHi")
    script(monkeypatch, "Yes")
    at_a_terminal(monkeypatch, conversation := RemoteConversation(served.url, None), "/file a.md c.md", "Hi")
    assert [message["content"] for message in conversation.messages] == ["Hi", "Yes"]
    assert "c.md" in capsys.readouterr().err


def test_files_that_the_server_refuses_do_not_block_later_questions(monkeypatch, capsys):
    Path("large.txt").write_text(FILLER * 20_000)
    script(monkeypatch, "Yes")
    with serving.running(max_body_mb=0.1) as small:
        at_a_terminal(monkeypatch, conversation := RemoteConversation(small.url, None), "/file large.txt", "Hm?", "Hi")
    assert [message["content"] for message in conversation.messages] == ["Hi", "Yes"]
    assert re.search(r"over the limit of 0\.1 MB.*\n.*dropped", capsys.readouterr().err)


def test_reasoning_and_control_characters_from_a_server_stay_off_standard_output(served, monkeypatch):
    script(monkeypatch, "<think>Hm.</think>\n\nYes\x1b[2J,\u2028 é  data: [DONE]")
    result = chat(f"{served.url}/v1/", "--prompt", "Hi", max_tokens=100)
    assert (result.stdout, result.stderr) == ("Yes[2J,\u2028 é  data: [DONE]\n", "Hm.\n\n")


def test_a_failure_in_the_middle_of_an_answer_adds_no_turn(served, monkeypatch):
    script(monkeypatch, lambda written: 1 / (2 - len(written)) and "a")
    conversation = RemoteConversation(served.url, None)
    with pytest.raises(ServerError, match="says: the model failed"):
        list(conversation.ask("Hi", Settings()))
    assert conversation.messages == []


def test_the_key_comes_from_the_option_or_the_environment():
    with serving.running(Access(api_keys=("secret",))) as locked:
        for options, fault in ([], "needs an API key"), (["--api-key", "wrong"], "refused the API key"):
            with pytest.raises(ServerError, match=fault):
                chat(locked.url, *options)
        first = chat(locked.url, "--prompt", "Hi", "--api-key", "secret").stdout
        assert first.strip() and first == chat(locked.url, "--prompt", "Hi", NORN_API_KEY="secret").stdout


@pytest.mark.parametrize("option", ["--state s", "--read-only", "--device cpu", "--dtype float32", "--4bit", "--8bit"])
def test_an_option_that_cannot_apply_to_a_server_is_named(served, option):
    with pytest.raises(ValueError, match=f"{option.split()[0]} .*server"):
        chat(served.url, *option.split())


def test_a_wrong_address_is_named(served):
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        with pytest.raises(ServerError, match=r"nothing answers at http://127\.0\.0\.1:\d+; start"):
            chat(f"127.0.0.1:{unused.getsockname()[1]}")
    with pytest.raises(ServerError, match="/other/v1/models: Not Found"):
        chat(f"{served.url}/other")
    with pytest.raises(ValueError, match="is not an address"):
        chat("http://127.0.0.1:port")


def test_ctrl_c_stops_the_servers_reply_and_nothing_heavy_is_imported(served, monkeypatch):
    script(monkeypatch, serving.endless, "Fine")
    ours, theirs = pty.openpty()
    seen = bytearray()

    def expect(text):
        start = len(seen)
        while text not in seen[start:]:
            seen.extend(os.read(ours, 1))

    command = [sys.executable, "-X", "importtime", "-m", "norn.scripts.cli", "chat", served.url, "--file", "docs"]
    command += ["--max-tokens", "30000"]  # so that the reply cannot end before the signal, however busy the machine
    with subprocess.Popen(command, stdin=theirs, stdout=theirs, stderr=theirs) as process:
        os.close(theirs)
        try:
            expect(b"Ctrl-D leaves")
            os.write(ours, b"Go on\n")
            expect(b"aaaa")
            process.send_signal(signal.SIGINT)
            expect(b"> ")
            served.wait_until_idle()
            os.write(ours, b"Again\n/bye\n")
            expect(b"Fine")
            assert process.wait(60) == 0
        finally:
            process.kill()
            os.close(ours)
    imported = set(re.findall(r"\| +(\w+)", seen.decode()))
    assert "typer" in imported and not imported & {"torch", "transformers", "huggingface_hub", "fastapi"}
    assert b"cut at" not in seen
