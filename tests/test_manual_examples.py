"""Runs the Python examples of the pages about the Hugging Face libraries, each page in one namespace."""

import re
import shutil
import sys
from pathlib import Path

import isolation
import tiny
from stand_in_hub import StandInHub

DOCS = Path(__file__).parents[1] / "docs"
PAGES = ["generating", "quantising", "fine-tuning", "publishing"]
RUN_PAGES = """
import runpy, sys
for page in sys.argv[1:]:
    names = runpy.run_path(f"{page}.py")
    # The folder's own code ran, beside the installed NornCache.
    assert type(names["model"]).__module__.startswith("transformers_modules."), page
"""


def test_the_examples_run(tiny_folder, tmp_path):
    tiny.save(tiny.model(tie_word_embeddings=True), tmp_path / "models" / "norn-135m")
    shutil.copytree(tiny_folder, tmp_path / "models" / "my-v20-9b")
    (tmp_path / "book.txt").write_text("The river rose, and the mill stood still.\n\n" * 55)
    for page in PAGES:
        examples = re.findall(r"```python\n(.*?)```", (DOCS / f"{page}.md").read_text(encoding="utf-8"), re.DOTALL)
        (tmp_path / f"{page}.py").write_text("\n".join(examples), encoding="utf-8")
    with StandInHub() as hub:
        isolation.run([sys.executable, "-c", RUN_PAGES, *PAGES], tmp_path, hub, HF_UPDATE_DOWNLOAD_COUNTS="0")
    for written in ("book.state", "norn-nf4/modeling_norn.py", "norn-tuned/model.safetensors"):
        assert (tmp_path / written).is_file()
    assert "chat_template.jinja" in hub.files["you/norn-135m"]
