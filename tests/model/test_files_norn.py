import json
import os
import shutil
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from itertools import count

import pytest

from norn.files_norn import files_in, locked, staged_file
from norn.scripts.common.files import claimed_model_folder, staged_model_folder
from norn.scripts.common.outputs import check_weights_output

KILLED_SAVE = """
import os, signal, sys
from norn.files_norn import staged_file
with staged_file(sys.argv[1]) as partial:
    partial.write_text("a conversation")
    os.kill(os.getpid(), signal.SIGKILL)
"""
USERS = {".git/HEAD": "ref", "donor/config.json": "{}", "train.py": "mine", "chat.state": "said", "NOTICE": "mine"}


def contents(folder):
    return {name: (folder / name).read_text() for name in files_in(folder)}


def fill(folder, files):
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)


def write_model(out, release):
    files = {
        "config.json": json.dumps({"model_type": "norn", "release": release}),
        "modeling_norn.py": f"from .part_{release} import name",
        f"part_{release}.py": "",
        f"model-0000{release}-of-00009.safetensors": "weights",
        "README.md": f"card {release}\n",
    }
    with claimed_model_folder(out, overwrite=True), staged_model_folder(out) as folder:
        fill(folder, files | ({"LICENSE": "the first donor's"} if release == 1 else {}))
    return contents(out)


def test_overwriting_replaces_all_that_norn_wrote_and_nothing_else(tmp_path):
    write_model(out := tmp_path / "out", 1)
    fill(out, USERS)
    assert write_model(out, 2) == write_model(tmp_path / "fresh", 2) | USERS
    assert sorted(os.listdir(tmp_path)) == ["fresh", "out"]


def test_a_users_file_that_is_in_the_way_is_set_aside(tmp_path):
    edited = write_model(tmp_path, 1)["README.md"] + "My words."
    fill(tmp_path, {"README.md": edited, "README.md.1": "earlier", "part_2.py": "mine"})
    after = write_model(tmp_path, 2)
    assert [after[name] for name in ("README.md.1", "README.md.2", "part_2.py.1")] == ["earlier", edited, "mine"]


@pytest.mark.parametrize(
    "files",
    [
        {"pyproject.toml": "", "__init__.py": "", "config.json": '{"model_type": "norn"}'},
        {"config.json": '{"model_type": "llama"}', "model.safetensors": ""},
        {".git/HEAD": "ref"},
    ],
    ids=["checkout", "donor", "project"],
)
def test_a_folder_that_only_has_norns_code_is_refused(files, tmp_path):
    fill(tmp_path, files := files | {"modeling_norn.py": ""})
    with pytest.raises(FileExistsError, match="not a Norn model"):
        write_model(tmp_path, 2)
    assert contents(tmp_path) == files


def test_a_kill_at_any_step_leaves_no_mixture_that_loads_and_the_next_run_repairs_it(tmp_path, monkeypatch):
    home, move, steps = tmp_path / "home", shutil.move, count()
    write_model(home / "out", 1)
    fill(home / "out", USERS)
    old = contents(home / "out")

    def copy_then_move(*paths):  # the copy is what a kill at this moment would leave
        shutil.copytree(home, tmp_path / f"killed-{next(steps)}")
        move(*paths)

    with monkeypatch.context() as patch:
        patch.setattr(shutil, "move", copy_then_move)
        new = write_model(home / "out", 2)
    repaired = []
    for killed in tmp_path.glob("killed-*"):
        assert contents(killed / "out") == old or not (killed / "out" / "config.json").exists()
        with locked(killed / "out"):
            repaired.append(contents(killed / "out"))
        assert os.listdir(killed) == ["out"]
    assert (repaired.count(old), repaired.count(new), len(repaired)) == (6, 5, 11)


def test_the_next_run_clears_what_a_killed_save_left(tmp_path):
    (state := tmp_path / "state").write_text("before")
    assert subprocess.run([sys.executable, "-c", KILLED_SAVE, state]).returncode == -signal.SIGKILL
    assert "a conversation" in contents(tmp_path).values()
    with locked(state):
        pass
    assert contents(tmp_path) == {"state": "before"}


def test_the_holder_of_a_lock_writes_and_others_are_refused(tmp_path):
    def take():
        with locked(tmp_path / "link"):
            pass

    (tmp_path / "link").symlink_to(state := tmp_path / "state")
    with ThreadPoolExecutor(1) as other:
        with locked(state):
            with staged_file(state) as partial:
                partial.write_text("mine")
            with pytest.raises(BlockingIOError, match="in use by another"):
                other.submit(take).result()
        other.submit(take).result()
    assert contents(tmp_path) == {"link": "mine", "state": "mine"}


def test_racing_writers_lose_no_update(tmp_path):
    def add(_):
        with locked(total, patience=600), staged_file(total) as partial:
            partial.write_text(total.read_text() + "x")

    (total := tmp_path / "total").touch()
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(add, range(40)))
    assert contents(tmp_path) == {"total": "x" * 40}


def test_saved_weights_replace_no_other_file(tiny_donor_folder, tmp_path):
    with pytest.raises(FileExistsError, match="not written by this command"):
        check_weights_output(tiny_donor_folder / "model.safetensors", tmp_path, overwrite=True)
