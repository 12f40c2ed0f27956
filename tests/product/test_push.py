import json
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


def test_only_the_models_files_go_and_they_replace_the_earlier_ones(push, hub, tiny_folder, tmp_path):
    strays = [".env", "chat.state", "model-chat.safetensors", "train.py", "model-00001-of-00009.safetensors"]
    for name in strays:
        shutil.copy(tiny_folder / "model.safetensors", tmp_path / "model" / name)
    (tmp_path / "private").write_text("secret")
    (tmp_path / "model" / "LICENSE").symlink_to(tmp_path / "private")
    own = {path.name: path.read_bytes() for path in tiny_folder.iterdir()}
    assert push("model", "--dry-run", HF_HUB_OFFLINE="1").stdout.split() == sorted(own)
    assert not hub.private

    hub.private["me/norn"] = False
    hub.files["me/norn"] = {"model-00001-of-00002.safetensors": b"old", "gone_norn.py": b"old", "notes.txt": b"kept"}
    done = push("model", "me/norn")
    assert done.stdout == f"{hub.url}/me/norn\n"
    assert done.stderr.strip().endswith(", ".join(sorted([*strays, "LICENSE"])))
    assert hub.files["me/norn"] == {"notes.txt": b"kept"} | own


@pytest.mark.parametrize("donor", ["/home/someone/llama", "someone/llama"])
def test_an_older_folders_local_paths_stay_behind(donor, push, hub, tmp_path):
    (tmp_path / "model" / "README.md").write_text("---\n{}\n---\nThis is `llama` (the donor).")
    for name, field in (("config.json", "donor"), ("tokenizer_config.json", "vocab_file")):
        path = tmp_path / "model" / name
        path.write_text(json.dumps(json.loads(path.read_text()) | {field: donor}))
    assert push("model", "me/norn").returncode == 0
    assert not any(b"someone/llama" in content for content in hub.files["me/norn"].values())


def test_a_needed_file_that_is_a_link_to_elsewhere_is_refused(push, tmp_path):
    (tmp_path / "model" / "tokenizer.json").rename(tmp_path / "elsewhere")
    (tmp_path / "model" / "tokenizer.json").symlink_to(tmp_path / "elsewhere")
    assert "is a link to a file outside" in push("model", "--dry-run").stderr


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
