"""What a model's folder consists of, and so all that is ever replaced or published. Imports nothing heavy.

No file holds a path of this machine: a config calls a local donor by an alias, noted in the Hugging Face cache.
"""

import hashlib
import json
import re
from contextlib import suppress
from pathlib import Path
from typing import Any

from safetensors import SafetensorError, safe_open

from .files_norn import staged_file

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


def is_card_or_licence(name: str) -> bool:
    return name == CARD or bool(LICENCES.fullmatch(name))


def is_data(name: str) -> bool:
    return any(kind.fullmatch(name) for kind in (WEIGHTS, SETTINGS, TOKENIZER))


def model_files(folder: Path) -> list[str]:
    """The names of the model's weights, settings, tokenizer, code, card and licences."""
    paths = [*folder.iterdir(), *folder.glob("additional_chat_templates/*")]
    names = (path.relative_to(folder).as_posix() for path in paths if not path.is_dir())
    return sorted(
        {name for name in names if is_data(name) or is_card_or_licence(name)} | code_files(folder, present=True)
    )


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


ALIAS = re.compile(r"local:([0-9a-f]{16})")
HUB_NAME = re.compile(r"\w[\w.-]*(/\w[\w.-]*)?")
PATH_FIELD = re.compile(r"_?name_or_path|cache_dir|\w+_file")  # where libraries note what they loaded


def public_donor(donor: str | None, card: str = "") -> str | None:
    """A Hub name as it is, and an alias for a path. A converted model's `card` quotes only a Hub name in full."""
    if not donor or ALIAS.fullmatch(donor):
        return donor
    disowned = "(the donor)" in card and f"`{donor}`" not in card
    if HUB_NAME.fullmatch(donor) and not disowned and not Path(donor).exists():
        return donor
    path = str(Path(donor).resolve()).encode(errors="surrogateescape")
    key = hashlib.sha256(path).hexdigest()[:16]
    with suppress(OSError):  # without the note, commands ask for --donor
        _note(key).parent.mkdir(parents=True, exist_ok=True)
        with staged_file(_note(key)) as partial:
            partial.write_bytes(path)
    return f"local:{key}"


def locate_donor(donor: str | None) -> str | None:
    """Undoes `public_donor`. None for an alias from another machine."""
    if not (alias := ALIAS.fullmatch(donor or "")):
        return donor
    return note.read_bytes().decode(errors="surrogateescape") if (note := _note(alias[1])).is_file() else None


def public_settings(path: Path) -> bytes:
    """The content of one of a model's config files, less any local path."""
    content = path.read_bytes()
    stored = json.loads(content)
    public = _without_paths(stored)
    if "donor" in public:
        card = path.with_name(CARD)
        public["donor"] = public_donor(public["donor"], card.read_text("utf-8", "replace") if card.is_file() else "")
    return content if public == stored else (json.dumps(public, indent=2, ensure_ascii=False) + "\n").encode()


def _without_paths(fields: dict[str, Any]) -> dict[str, Any]:
    return {
        name: _without_paths(value) if isinstance(value, dict) else value
        for name, value in fields.items()
        if not (value and isinstance(value, str) and PATH_FIELD.fullmatch(name))
    }


def _note(key: str) -> Path:
    from huggingface_hub import constants  # late, so that the command line starts at once

    return Path(constants.HF_ASSETS_CACHE, "norn", "donors", key)
