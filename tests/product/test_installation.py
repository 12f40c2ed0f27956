"""Installs Norn without extras into fresh environments outside the checkout, and uses it there."""

import re
import shutil
import subprocess
import sys
from pathlib import Path

import isolation
import pytest

ROOT = Path(__file__).parents[2]
PIP = [sys.executable, "-m", "pip", "--quiet"]
HEAVY = {"torch", "transformers", "numpy", "huggingface_hub"}


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    """A git repository of the files that a commit would hold."""
    folder = tmp_path_factory.mktemp("norn-source")
    listing = ["git", "ls-files", "-z", "--cached", "--others", "--exclude-standard"]
    for name in subprocess.check_output(listing, cwd=ROOT, text=True).split("\0"):
        if (ROOT / name).is_file():
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(ROOT / name, folder / name)
    git = ["git", "-C", folder, "-c", "user.name=test", "-c", "user.email=test@example.com"]
    for step in (["init"], ["add", "."], ["commit", "--message=Norn"]):
        isolation.run([*git, *step], tmp_path_factory.getbasetemp())
    return folder


def install(what, home, *build_tools):
    programs = isolation.fresh_environment(home / "environment", *build_tools)
    options = ["--no-index", "--no-deps", "--no-build-isolation"]
    isolation.run([*PIP, "--python", programs / "python", "install", *options, what], home)
    return lambda *args, **options: isolation.run([programs / "norn", *args], home, **options)


@pytest.fixture(scope="module")
def from_wheel(source, tmp_path_factory):
    home = tmp_path_factory.mktemp("wheel")
    isolation.run([sys.executable, "-m", "build", "--no-isolation", "--outdir", home, source], home)
    [wheel] = home.glob("*.whl")
    return install(wheel, home)


@pytest.fixture(scope="module")
def from_git(source, tmp_path_factory):
    return install(f"git+{source.as_uri()}", tmp_path_factory.mktemp("git"), "setuptools")


@pytest.mark.parametrize("installed", ["from_wheel", "from_git"])
def test_convert_and_chat_work(installed, tiny_donor_folder, tiny_folder, tmp_path, request):
    norn = request.getfixturevalue(installed)
    norn(
        "convert", tiny_donor_folder, tmp_path / "norn", "--window", "16", "--slots", "8", "--calibration-tokens", "400"
    )
    assert {path.name for path in tiny_folder.iterdir()} <= {path.name for path in (tmp_path / "norn").iterdir()}
    assert norn(
        "chat", tmp_path / "norn", "--prompt", "Hello", "--max-tokens", "8", "--temperature", "0"
    ).stdout.strip()


@pytest.mark.parametrize("command", ["", "convert", "chat", "push", "serve", "train", "eval", "bench"])
def test_help_imports_nothing_heavy(from_wheel, command):
    done = from_wheel(*command.split(), "--help", PYTHONPROFILEIMPORTTIME="1")
    imported = set(re.findall(r"\| +(\w+)", done.stderr))
    assert "Usage" in done.stdout
    assert "typer" in imported
    assert not imported & HEAVY


@pytest.mark.parametrize(("command", "extra"), [(["chat", "--4bit", "--prompt", "Hello"], "nf4"), (["serve"], "serve")])
def test_a_missing_extra_is_named_with_the_command_that_installs_it(from_wheel, tiny_folder, command, extra):
    done = from_wheel(*command, tiny_folder, check=False)
    [line] = done.stderr.splitlines()
    assert done.returncode == 1
    assert re.search(rf"pip install .*\[{extra}\]", line)
