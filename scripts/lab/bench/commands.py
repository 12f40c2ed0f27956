"""Times each command as a user runs it, in a process of its own, on a small input and on one ten times as large."""

import json
import re
import shlex
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from ...chat.duet import NO_AGREEMENT
from ...common.files import read_text
from ...common.loading import load_config
from ..tables import Row

SCALES = (1, 10)
WORDS = 200  # of {excerpt}, at scale 1
TRAINING = "{out} --steps {size} --batch 1"


class Command(NamedTuple):
    line: str  # {size} grows with the scale, and so does {excerpt}, a file
    size: int = 0  # 0 if it has no input that could grow
    unit: str = ""
    vision: bool = False


COMMANDS = {
    "help": Command("--help"),
    "chat": Command("chat {model} --file {excerpt} --state {state} --prompt Who? --max-tokens 8", WORDS, "words"),
    "chat-resumed": Command("chat {model} --state {state} --prompt Why? --max-tokens 8", WORDS, "words"),
    "inspect": Command("inspect {model} {excerpt} --out {out}", WORDS, "words"),
    "duet": Command("duet {model} --prompt Count. --rounds {size} --max-tokens 8 --transcript {out}", 1, "rounds"),
    "convert": Command("convert {donor} {out} --text {text} --calibration-tokens {size}", 640, "tokens"),
    "distill": Command(f"train distill {{model}} {TRAINING} --data {{text}} --length {{past_window}}", 1, "steps"),
    "finetune": Command(f"train finetune {{model}} {TRAINING} --data {{chats}} --length 128", 1, "steps"),
    "pretrain": Command(
        f"train pretrain {{model}} {TRAINING} --data {{text}} --length 128 --tokenizer {{model}}", 1, "steps"
    ),
    "recall": Command("eval recall {model} --lengths {size} --documents 1 --cases one=2 --arms norn", 300, "tokens"),
    "text": Command("eval text {model} --length {size} --arms norn", 256, "tokens"),
    "stream": Command("eval stream {model} --tokens {size} --every {size}", 300, "tokens"),
    "reasoning": Command("eval reasoning {model} --direct --groups arithmetic --limit {size}", 3, "questions"),
    "projector": Command(f"train projector {{model}} {TRAINING} --scenes {{size}} --align-steps 1", 1, "steps", True),
    "vision": Command("eval vision {model} --scenes {size}", 1, "scenes", True),
    "export": Command("export mmproj {model} {out}", vision=True),
}


def run(model: str, text: Path, chosen: Sequence[str]) -> Iterator[Row]:
    config, words = load_config(model), re.findall(r"\S+\s*", read_text(text))
    if len(words) < WORDS * SCALES[-1]:
        raise ValueError(f"{text} has {len(words)} words, and this needs {WORDS * SCALES[-1]}")
    with tempfile.TemporaryDirectory() as home:
        turns = [{"role": "user", "content": "Go on."}, {"role": "assistant", "content": "".join(words[:60])}]
        (chats := Path(home, "chats.jsonl")).write_text(json.dumps({"messages": turns}))
        fields = {"model": model, "donor": config.donor, "text": text, "chats": chats}
        fields["past_window"] = config.sliding_window + 128
        for name in chosen:
            line, size, unit, vision = COMMANDS[name]
            if "{donor}" in line and not config.donor:
                raise ValueError(f"{model} names no donor that is on this machine; leave {name} out with --only")
            if vision and config.vision_config is None:
                continue
            for scale in SCALES if size else SCALES[:1]:
                (excerpt := Path(home, "excerpt.txt")).write_text("".join(words[: WORDS * scale]), encoding="utf-8")
                with tempfile.TemporaryDirectory() as scratch:
                    files = {"excerpt": excerpt, "state": Path(home, f"{scale}.state"), "out": Path(scratch, "out")}
                    arguments = [part.format(**fields, **files, size=size * scale) for part in line.split()]
                    yield {"command": name, "size": size * scale, "unit": unit, "seconds": _seconds(arguments)}


def _seconds(arguments: list[str]) -> float:
    start = time.perf_counter()
    command = [sys.executable, "-m", "norn.scripts.cli", *arguments]
    done = subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, text=True)
    if done.returncode not in (0, NO_AGREEMENT):
        raise OSError(f"norn {shlex.join(arguments)} failed: {done.stderr.strip()[-300:]}")
    return round(time.perf_counter() - start, 2)
