"""Keeps this machine's paths out of a model's files.

A config calls a local donor by an alias. The path that the alias stands for is noted in the user's Hugging Face cache.
"""

import hashlib
import json
import re
from contextlib import suppress
from pathlib import Path
from typing import Any

from .contents_norn import CARD
from .files_norn import staged_file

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
