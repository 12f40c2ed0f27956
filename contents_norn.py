"""What a model's folder consists of. Only these files are ever replaced or published. Imports nothing heavy."""

import json
import re
from pathlib import Path

from safetensors import SafetensorError, safe_open

CARD = "README.md"
LICENCES = re.compile(r"(LICEN[CS]E|NOTICE)([-_.][A-Z][A-Z0-9.-]*)?(\.txt|\.md)?")
WEIGHTS = re.compile(r"model(-\d{5}-of-\d{5})?\.safetensors|model\.safetensors\.index\.json")
SETTINGS = re.compile(r"(generation_|processor_|preprocessor_|tokenizer_)?config\.json")
TOKENIZER = re.compile(
    r"(tokenizer|tokenizer_config|special_tokens_map|added_tokens|vocab|tekken|chat_template)\.json"
    r"|tokenizer\.model|merges\.txt|(chat_template|additional_chat_templates/\w+)\.jinja"
)
ENTRY_MODULES = ("configuration_norn", "modeling_norn", "processing_norn")  # the rest of the code is what they import
LFS_POINTER = b"version https://git-lfs"


def is_paper(name: str) -> bool:
    return name == CARD or bool(LICENCES.fullmatch(name))


def is_data(name: str) -> bool:
    return any(kind.fullmatch(name) for kind in (WEIGHTS, SETTINGS, TOKENIZER))


def model_files(folder: Path) -> list[str]:
    """The names of the model's weights, settings, tokenizer, code, card and licences."""
    paths = [*folder.iterdir(), *folder.glob("additional_chat_templates/*")]
    names = (path.relative_to(folder).as_posix() for path in paths if not path.is_dir())
    return sorted({name for name in names if is_data(name) or is_paper(name)} | code_files(folder, present=True))


def code_files(folder: Path, present: bool) -> set[str]:
    """The files that the model's code calls for: those that the folder has, or those that it lacks."""
    found, waiting = set(), list(ENTRY_MODULES)
    while waiting:
        path = folder / f"{waiting.pop()}.py"
        if path.name not in found and path.is_file():
            waiting += re.findall(r"(?m)^\s*from \.(\w+) import", path.read_text(encoding="utf-8", errors="replace"))
        found.add(path.name)
    optional = set() if present else {"processing_norn.py"}
    return {name for name in found - optional if (folder / name).is_file() == present}


def leads_outside(folder: Path, name: str) -> bool:
    """Whether it is a link to elsewhere. In the Hub's cache every file is a link to a blob, and those do not count."""
    folder, target = folder.resolve(), (folder / name).resolve()
    return not (target.is_relative_to(folder) or ("snapshots" in folder.parts and "blobs" in target.parts))


def check_intact(folder: Path, *kinds: re.Pattern) -> None:
    """Refuses the first file of these kinds that cannot be read, where a library would skip it or name no file."""
    for path in sorted(path for path in folder.iterdir() if any(kind.fullmatch(path.name) for kind in kinds)):
        with path.open("rb") as file:
            if file.read(len(LFS_POINTER)) == LFS_POINTER:
                raise ValueError(f"{path} is a Git LFS pointer, not the file itself; run `git lfs pull` there")
        try:
            if path.suffix == ".safetensors":
                safe_open(path, "numpy")
            elif path.suffix == ".json" and not isinstance(json.loads(path.read_text(encoding="utf-8")), dict):
                raise ValueError("it is not a JSON object")
        except (SafetensorError, ValueError) as error:
            raise ValueError(f"{path} is truncated or damaged: {error}") from None
