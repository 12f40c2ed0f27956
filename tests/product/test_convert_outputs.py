"""What a conversion writes about itself, and what it refuses before it fits."""

import json
import shutil

import pytest
from typer.testing import CliRunner

from norn.scripts.cli import app
from norn.scripts.common.loading import load_config
from norn.scripts.convert import fitting


def convert(donor, out, *more):
    (text := out.with_name("story.txt")).write_text("Nobody came, so she waited.\n" * 99)
    arguments = [donor, out, "--window", 16, "--slots", 8, "--calibration-tokens", 200, "--text", text, *more]
    CliRunner().invoke(app, ["convert", *map(str, arguments)], catch_exceptions=False)


def test_a_folder_names_its_own_memory_and_no_local_path(tiny_donor_folder, tmp_path):
    donor, out = shutil.copytree(tiny_donor_folder, tmp_path / "donor"), tmp_path / "out"
    settings = json.loads((path := donor / "tokenizer_config.json").read_text())
    path.write_text(json.dumps(settings | {"merges_file": str(donor / "merges.txt")}))
    out.mkdir()
    convert(donor, out, "--memory-type", "delta", "--save-weights", out / "added.safetensors")
    convert(donor, out, "--weights", out / "added.safetensors", "--overwrite")
    assert (out / "added.safetensors").exists() and not list(out.glob("*.1"))
    assert not any(str(tmp_path).encode() in file.read_bytes() for file in out.iterdir())
    assert load_config(str(out)).donor == str(donor)
    card = (out / "README.md").read_text()
    assert "|\n| `delta` memory |" in card and "Titans-HRR memory" not in card


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("donor/adapter_config.json", "{}", "LoRA adapter"),
        ("donor/generation_config.json", '{"eos', r"generation_config\.json is truncated"),
        ("donor/tokenizer.json", '{"version', r"tokenizer\.json is truncated"),
        ("donor/README.md", "---\nlicense: [\n---\n", r"README\.md cannot be read"),
        (".out.resume", "cut short", r"\.out\.resume is truncated"),
    ],
)
def test_what_would_fail_later_is_refused_before_the_fit(
    name, content, message, tiny_donor_folder, tmp_path, monkeypatch
):
    donor = shutil.copytree(tiny_donor_folder, tmp_path / "donor")
    (tmp_path / name).write_text(content)
    monkeypatch.delattr(fitting, "build_calibration")
    with pytest.raises(ValueError, match=message):
        convert(donor, tmp_path / "out")
