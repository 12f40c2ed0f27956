"""Runs the Python examples of the README and the manual, each page in one namespace."""

import re
import shutil
import sys
from pathlib import Path

import isolation
import tiny
import tiny_vision
from stand_in_hub import StandInHub

DOCS = Path(__file__).parents[2] / "docs"
PAGES = [
    DOCS.parent / "README.md",
    *(DOCS / f"{name}.md" for name in ("generating", "quantising", "fine-tuning", "publishing")),
    *(DOCS / f"{name}.md" for name in ("vision", "memory", "options", "configuration")),
]
RUN_PAGES = """
import runpy, sys
for page in sys.argv[1:]:
    names = runpy.run_path(f"{page}.py")
    # The folder's own code ran, beside the installed NornCache.
    assert "path" not in names or type(names["model"]).__module__.startswith("transformers_modules."), page
"""


def test_the_examples_run(tiny_folder, tmp_path):
    tiny.save(tiny.model(tie_word_embeddings=True), tmp_path / "models" / "norn-135m")
    shutil.copytree(tiny_folder, tmp_path / "models" / "my-v20-9b")
    (tmp_path / "book.txt").write_text("The river rose, and the mill stood still.\n\n" * 55)
    tiny_vision.save(tiny_vision.model(), tmp_path / "models" / "norn-135m-vision")
    tiny_vision.picture(0).save(tmp_path / "photo.jpg")
    for page in PAGES:
        examples = re.findall(r"```python\n(.*?)```", page.read_text(encoding="utf-8"), re.DOTALL)
        assert examples, page
        (tmp_path / f"{page.stem}.py").write_text("\n".join(examples), encoding="utf-8")
    with StandInHub() as hub:
        isolation.run(
            [sys.executable, "-c", RUN_PAGES, *(page.stem for page in PAGES)],
            tmp_path,
            hub,
            HF_UPDATE_DOWNLOAD_COUNTS="0",
        )
    for written in ("book.state", "boxed.png", "norn-nf4/modeling_norn.py", "norn-tuned/model.safetensors"):
        assert (tmp_path / written).is_file()
    assert "quantization_config" not in (tmp_path / "norn-tuned" / "config.json").read_text()
    assert "chat_template.jinja" in hub.files["you/norn-135m"]
