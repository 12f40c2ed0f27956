"""Holds the README, the manual and the reports to the code: examples run, links resolve and commands parse."""

import re
import shlex
import shutil
import sys
from pathlib import Path

import isolation
import pytest
import serving
import tiny
import tiny_vision
import typer
from stand_in_hub import StandInHub

from norn.scripts.cli import app

ROOT = Path(__file__).parents[2]
MANUAL = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
PAGES = [*MANUAL, *sorted(ROOT.glob("results/*.md"))]
FENCE = re.compile(r"```(\w*)\n(.*?)```", re.DOTALL)
FACT = "The spare key is under the millstone."
RUN_PAGES = """
import runpy, sys
from norn import QUICK_TASKS

QUICK_TASKS["recall"] = QUICK_TASKS["recall"]._replace(steps=1, rates=(0.01,), test_rows=2)
for page in sys.argv[1:]:
    names = runpy.run_path(f"page_{page}.py")
    # The folder's own code ran, beside the installed NornCache.
    assert "path" not in names or type(names["model"]).__module__.startswith("transformers_modules."), page
"""

every_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: page.relative_to(ROOT).as_posix())


def blocks(page, language):
    return [code for kind, code in FENCE.findall(page.read_text(encoding="utf-8")) if kind == language]


def prose(page):
    return FENCE.sub("", page.read_text(encoding="utf-8"))


def test_the_examples_run(tiny_folder, tmp_path, monkeypatch):
    """Each page has one namespace, and tiny models stand in for those that it names."""
    tiny.save(tiny.recalling(tie_word_embeddings=True), tmp_path / "models" / "norn-135m")
    shutil.copytree(tiny_folder, tmp_path / "models" / "my-v20-9b")
    filler = "The river rose, and the mill stood still.\n\n" * 26
    (tmp_path / "book.txt").write_text(f"{filler}{FACT}\n\n{filler}")
    tiny_vision.save(tiny_vision.model(), tmp_path / "models" / "norn-135m-vision")
    tiny_vision.picture(0).save(tmp_path / "photo.jpg")
    examples = {page.stem: "\n".join(found) for page in MANUAL if (found := blocks(page, "python"))}
    serving.script(monkeypatch, "The Nile.")
    with StandInHub() as hub, serving.running() as server:
        for name, code in examples.items():
            code = code.replace("http://127.0.0.1:8000", server.url)
            (tmp_path / f"page_{name}.py").write_text(code, encoding="utf-8")
        done = isolation.run([sys.executable, "-c", RUN_PAGES, *examples], tmp_path, hub, HF_UPDATE_DOWNLOAD_COUNTS="0")

    for printed in ("The Nile.", f"Source: {FACT}", "delta-wide"):
        assert printed in done.stdout
    for written in ("book.state", "boxed.png", "norn-nf4/modeling_norn.py", "norn-tuned/model.safetensors"):
        assert (tmp_path / written).is_file()
    assert "quantization_config" not in (tmp_path / "norn-tuned" / "config.json").read_text()
    assert "chat_template.jinja" in hub.files["you/norn-135m"]


def anchors(page):
    """As GitHub makes them from headings."""
    headings = re.findall(r"(?m)^#+ (.*)", prose(page))
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@every_page
def test_the_links_resolve(page):
    broken = []
    for link in re.findall(r"\]\((?!https?://)([^)\s]+)\)", prose(page)):
        name, _, anchor = link.partition("#")
        target = page.parent / name if name else page
        if not target.exists() or (anchor and anchor not in anchors(target)):
            broken.append(link)
    assert not broken


def command_lines(page):
    """The arguments of each `norn` command in the page's shell blocks, less comments, pipes and redirections."""
    for line in "".join(blocks(page, "sh")).replace("\\\n", " ").splitlines():
        for arguments in re.findall(r"(?:^|[|&] +|-m )norn(?:\.scripts\.cli)? ([^<>|&]*)", line):
            yield shlex.split(arguments, comments=True)


def find_command(words):
    """The command that the first words name, and the other words."""
    command = typer.main.get_command(app)
    while words and not words[0].startswith("-") and hasattr(command, "commands"):
        command, words = command.commands[words[0]], words[1:]
    return command, words


@every_page
def test_the_command_lines_parse(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for folder in ("results", "runs/kvpress/bin"):  # for the options whose paths must exist
        Path(folder).mkdir(parents=True)
    for file in ("runs/donor.gguf", "runs/f16.gguf", "runs/q8_0.gguf", "runs/kvpress/bin/python"):
        Path(file).touch()
    for words in command_lines(page):
        command, arguments = find_command(words)
        if "--help" not in arguments:
            command.make_context("norn", arguments)


@every_page
def test_the_commands_that_sentences_name_exist(page):
    """These may leave out their arguments and their options' values."""
    for mention in re.findall(r"`norn\s([^`]+)`", prose(page)):
        command, words = find_command(mention.split())
        known = {"--help", *(name for option in command.params for name in (*option.opts, *option.secondary_opts))}
        assert {word for word in words if word.startswith("--")} <= known, mention
