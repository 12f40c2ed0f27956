"""The model, the product and the lab each import only from those before them, and nothing imports in a circle."""

import ast
import re
import subprocess
import sys
from graphlib import TopologicalSorter
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
FILES = {
    ".".join(path.relative_to(ROOT).with_suffix("").parts): path
    for path in [*ROOT.glob("*.py"), *ROOT.glob("scripts/**/*.py")]
}
BROUGHT_BY_TORCH_AND_TRANSFORMERS = {"filelock", "huggingface_hub", "numpy", "packaging", "safetensors"}


def imports(name):
    """The project's modules by their full names, and other packages by their first."""
    for node in ast.walk(ast.parse(FILES[name].read_text(encoding="utf-8"))):
        if isinstance(node, ast.Import):
            yield from (alias.name.partition(".")[0] for alias in node.names)
        elif isinstance(node, ast.ImportFrom) and not node.level:
            yield node.module.partition(".")[0]
        elif isinstance(node, ast.ImportFrom):
            base = [*name.split(".")[: -node.level], *filter(None, [node.module])]
            for alias in node.names:
                options = (
                    ".".join([*base, *end]) for end in ([alias.name], [alias.name, "__init__"], [], ["__init__"])
                )
                yield next(option for option in options if option in FILES)


def floor(name):
    return name.startswith("scripts.") + name.startswith("scripts.lab.") + 2 * (name == "scripts.cli")


@pytest.mark.parametrize("level", range(3))
def test_no_floor_imports_from_a_later_one(level):
    names = [name for name in FILES if floor(name) == level]
    assert len(names) > 20
    assert [(name, other) for name in names for other in imports(name) if other in FILES and floor(other) > level] == []


def test_the_model_needs_only_torch_and_transformers():
    needed = {other for name in FILES if not floor(name) for other in imports(name)} - FILES.keys()
    allowed = {"torch", "transformers", "triton", "PIL", *BROUGHT_BY_TORCH_AND_TRANSFORMERS, *sys.stdlib_module_names}
    assert "torch" in needed and needed <= allowed


@pytest.mark.parametrize("depth", [2, 3, 4, 9])
def test_no_package_or_module_imports_in_a_circle(depth):
    """A package's own `__init__` holds its commands, which load the rest late; at full depth it is left out."""
    graph = {}
    for name in FILES:
        for other in filter(FILES.__contains__, imports(name)):
            ours, theirs = (".".join(each.split(".")[:depth]) for each in (name, other))
            if ours != theirs and not ours.endswith("__init__"):
                graph.setdefault(ours, set()).add(theirs)
    assert len(list(TopologicalSorter(graph).static_order())) > 30


def test_no_two_classes_share_a_name_that_could_mean_anything():
    classes = [name for path in FILES.values() for name in re.findall(r"(?m)^class (\w+)", path.read_text("utf-8"))]
    vague = ("Run", "Plan", "Record", "Question", "Progress", "Exam", "Case", "Span", "Pair", "Stream", "Document")
    assert "Question" in classes and [name for name in vague if classes.count(name) > 1] == []


def test_importing_and_building_change_no_setting_of_the_process():
    program = """
import os, transformers
from transformers.models.auto.configuration_auto import CONFIG_MAPPING
settings = lambda: (transformers.logging.is_progress_bar_enabled(), transformers.logging.get_verbosity(),
                    "norn" in CONFIG_MAPPING, {k: v for k, v in os.environ.items() if k.startswith("HF_")})
before = settings()
import norn, norn.scripts.cli, norn.scripts.common.loading
norn.NornForCausalLM(norn.NornConfig.from_preset("small", vocab_size=16))
assert settings() == before
"""
    subprocess.run([sys.executable, "-c", program], check=True)
