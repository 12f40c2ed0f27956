import shutil
import sys

import isolation
import pytest
from stand_in_hub import StandInHub


@pytest.fixture
def hub():
    with StandInHub() as hub:
        yield hub


@pytest.fixture
def push(tiny_folder, tmp_path, hub):
    shutil.copytree(tiny_folder, tmp_path / "model")
    command = [sys.executable, "-m", "norn.scripts.cli", "push"]
    return lambda *args, **variables: isolation.run([*command, *args], tmp_path, hub, check=False, **variables)


def test_the_folder_is_uploaded_less_hidden_files_and_replaces_earlier_weights(push, hub, tiny_folder, tmp_path):
    (tmp_path / "model" / ".env").write_text("secret")
    hub.private["me/norn"] = False
    hub.files["me/norn"] = {"model-00001-of-00002.safetensors": b"old", "notes.txt": b"kept"}
    assert push("model", "me/norn").stdout == f"{hub.url}/me/norn\n"
    assert hub.files["me/norn"] == {"notes.txt": b"kept"} | {
        path.name: path.read_bytes() for path in tiny_folder.iterdir()
    }


def test_private_never_uploads_to_a_public_repository(push, hub):
    assert push("model", "me/new", "--private").returncode == 0
    assert hub.private["me/new"]
    hub.private["me/open"] = False
    assert "is public" in push("model", "me/open", "--private").stderr
    assert not hub.files["me/open"]


@pytest.mark.parametrize(
    ("args", "variables", "words"),
    [
        (["absent", "me/norn"], {}, "there is no folder absent"),
        ([".", "me/norn"], {}, "not a complete Norn model"),
        (["model", "me/a/b"], {}, "me/a/b"),
        (["model", "me/norn"], {"HF_TOKEN": ""}, "hf auth login"),
        (["model", "me/norn"], {"HF_HUB_OFFLINE": "1"}, "offline"),
    ],
)
def test_a_failure_is_one_line_and_uploads_nothing(push, hub, args, variables, words):
    done = push(*args, **variables)
    [line] = done.stderr.splitlines()
    assert done.returncode == 1
    assert words in line
    assert not hub.private


def test_a_hub_that_hangs_up_is_named(push, hub, monkeypatch):
    monkeypatch.setattr(hub.RequestHandlerClass, "do_POST", lambda _: None)
    assert push("model", "me/norn").stderr.startswith(f"norn: could not upload to {hub.url}")
