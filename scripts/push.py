"""`norn push`: uploads a Norn model's own files to the Hugging Face Hub."""

import json
import sys
from pathlib import Path
from typing import Annotated

import typer

from ..contents_norn import (
    SETTINGS,
    TOKENIZER,
    WEIGHTS,
    check_intact,
    code_files,
    is_card_or_licence,
    is_data,
    leads_outside,
    model_files,
    public_settings,
)

NEEDED = ("config.json", "tokenizer_config.json")


def push(
    model: Annotated[Path, typer.Argument(help="A Norn folder.", show_default=False)],
    repo: Annotated[
        str | None, typer.Argument(help="USER/NAME on the Hub; made if it does not exist.", show_default=False)
    ] = None,
    private: Annotated[bool, typer.Option("--private", help="Upload only to a private repository.")] = False,
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Print the files that would go, and stop.")] = False,
) -> None:
    """Upload a model's weights, code, tokenizer, template and card to the Hub, and nothing else."""
    if not (repo or dry_run):
        raise ValueError("name the repository to upload to, as USER/NAME, or pass --dry-run")
    names = _choose_files(model)
    if dry_run:
        print(*names, sep="\n")
    else:
        print(_upload(model, names, str(repo), private))
    if others := _left_out(model, model, names):
        print(f"Left out, as no part of the model: {', '.join(others)}", file=sys.stderr)


def _choose_files(model: Path) -> list[str]:
    if not model.is_dir():
        raise FileNotFoundError(f"there is no folder {model}")
    names = model_files(model)
    missing = ({*NEEDED, *_weight_files(model)} - set(names)) | code_files(model, present=False)
    if missing:
        raise FileNotFoundError(f"{model} is not a complete Norn model: it has no {', '.join(sorted(missing))}")
    links = [name for name in names if leads_outside(model, name)]
    if needed := [name for name in links if not is_card_or_licence(name)]:
        raise ValueError(f"{model / needed[0]} is a link to a file outside the folder; copy it in to publish it")
    check_intact(model, SETTINGS, TOKENIZER, WEIGHTS)
    unused = set(filter(WEIGHTS.fullmatch, names)) - _weight_files(model)
    return [name for name in names if name not in {*links, *unused}]


def _weight_files(model: Path) -> set[str]:
    """Those that transformers would load."""
    index = model / "model.safetensors.index.json"
    if (model / "model.safetensors").exists() or not index.exists():
        return {"model.safetensors"}
    check_intact(model, WEIGHTS)
    return {index.name, *json.loads(index.read_bytes()).get("weight_map", {}).values()}


def _left_out(model: Path, folder: Path, names: list[str]) -> list[str]:
    """A folder from which nothing goes is named once."""
    others = []
    for path in sorted(folder.iterdir()):
        name = path.relative_to(model).as_posix()
        if any(chosen.startswith(f"{name}/") for chosen in names):
            others += _left_out(model, path, names)
        elif name not in names:
            others.append(f"{name}/" if path.is_dir() else name)
    return others


def _upload(model: Path, names: list[str], repo: str, private: bool) -> str:
    from huggingface_hub import CommitOperationAdd, CommitOperationDelete, HfApi
    from huggingface_hub.utils import httpx

    def is_stale(name: str) -> bool:
        is_lost_code = name.endswith(".py") and "/" not in name and not (model / name).exists()
        return name not in names and (is_data(name) or is_lost_code)

    hub = HfApi()
    try:
        url = hub.create_repo(repo, private=private or None, exist_ok=True)
        if private and not hub.model_info(url.repo_id).private:
            raise ValueError(f"{url.repo_id} exists and is public; make it private on the Hub, or choose another name")
        removals = [CommitOperationDelete(name) for name in filter(is_stale, hub.list_repo_files(url.repo_id))]
        additions = [
            CommitOperationAdd(name, public_settings(model / name) if SETTINGS.fullmatch(name) else model / name)
            for name in names
        ]
        hub.create_commit(url.repo_id, [*removals, *additions], commit_message="Upload Norn model")
    except httpx.HTTPError as error:
        response = getattr(error, "response", None)
        if response is not None and response.status_code in (401, 403):
            raise PermissionError(f"not allowed to write to {repo}; run `hf auth login` with a write token") from None
        raise OSError(f"could not upload to {hub.endpoint}: {error}") from None
    return url
