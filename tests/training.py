"""Small `norn train` command lines, and the files that they read."""

import json

import tiny
from safetensors.torch import load_file
from typer.testing import CliRunner

from norn.scripts.cli import app

CPU = ["--device", "cpu", "--dtype", "float32"]
LINE = "Élodie rang bell {}. Nobody came, so she waited.\n"


def norn(*arguments):
    return CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False)


def weights(folder):
    return load_file(folder / "model.safetensors")


def chat(number):
    return [{"role": "user", "content": f"Who rang {number}?"}, {"role": "assistant", "content": "Élodie did."}]


def write_inputs(folder, donor):
    (folder / "story.txt").write_text("".join(map(LINE.format, range(99))), encoding="utf-8")
    (folder / "chats.jsonl").write_text("".join(json.dumps({"messages": chat(n)}) + "\n" for n in range(24)))
    (folder / "config.json").write_text(json.dumps(tiny.BACKBONE | tiny.CACHE | tiny.MEMORY))
    sizes = ["--window", "16", "--slots", "8", "--calibration-tokens", "300"]
    norn("convert", donor, folder / "converted", *sizes, "--text", folder / "story.txt")
    return folder


def command(kind, files, out, *more):
    start = {
        "pretrain": [files / "config.json", "--data", files / "story.txt", "--tokenizer", files / "converted"],
        "distill": [files / "converted", "--data", files / "story.txt"],
        "finetune": [files / "converted", "--data", files / "chats.jsonl", "--rehearse", files / "story.txt"],
    }[kind]
    sizes = ["--length", "100", "--segment", "40", "--batch", "2", "--steps", "6", "--save-every", "2"]
    return ["train", kind, start[0], out, *start[1:], *sizes, *CPU, *more]
