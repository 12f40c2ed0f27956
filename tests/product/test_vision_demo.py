"""The shipped projector, on the real tower and donor."""

import re
from pathlib import Path

from norn.scripts.vision import demo


def test_the_demo_describes_a_fresh_scene_and_finds_its_shape(tmp_path, monkeypatch, capsys):
    folder = Path(__file__).parents[2] / "models" / "norn-135m-vision"
    assert folder.is_dir(), "run `make models/norn-135m-vision` first"
    monkeypatch.chdir(tmp_path)
    demo.demo(str(folder), seed=0, device="cpu", dtype="float32")
    truth, answers = capsys.readouterr().out.split("\n", 1)
    colour, shape, side = re.search(r"scene: (\w+) (\w+), (\w+)", truth).groups()
    assert f"{colour} {shape}" in answers
    assert f"on the {side}." in answers
    assert float(re.search(r"by (\S+) \(IoU", answers)[1]) > 0.25
    assert (tmp_path / demo.DRAWN).is_file()
