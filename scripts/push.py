"""`norn push`: uploads a Norn folder to the Hugging Face Hub."""

from pathlib import Path
from typing import Annotated

import typer

NEEDED = ("config.json", "modeling_norn.py", "model*.safetensors", "tokenizer_config.json")
NOT_UPLOADED = [".*", "*/.*", "__pycache__/*"]
REPLACED = ["model*.safetensors", "model.safetensors.index.json"]  # an earlier upload's would be loaded instead


def push(
    model: Annotated[Path, typer.Argument(help="A Norn folder.", show_default=False)],
    repo: Annotated[str, typer.Argument(help="USER/NAME on the Hub; made if it does not exist.", show_default=False)],
    private: Annotated[bool, typer.Option("--private", help="Upload only to a private repository.")] = False,
) -> None:
    """Upload a model's weights, code, tokenizer, template and card to the Hub."""
    from huggingface_hub import HfApi
    from huggingface_hub.utils import httpx

    if not model.is_dir():
        raise FileNotFoundError(f"there is no folder {model}")
    if missing := [pattern for pattern in NEEDED if not any(model.glob(pattern))]:
        raise FileNotFoundError(f"{model} is not a complete Norn model: it has no {', '.join(missing)}")
    hub = HfApi()
    try:
        url = hub.create_repo(repo, private=private or None, exist_ok=True)
        if private and not hub.model_info(url.repo_id).private:
            raise ValueError(f"{url.repo_id} exists and is public; make it private on the Hub, or choose another name")
        hub.upload_folder(
            repo_id=url.repo_id,
            folder_path=model,
            commit_message="Upload Norn model",
            ignore_patterns=NOT_UPLOADED,
            delete_patterns=REPLACED,
        )
    except httpx.HTTPError as error:
        response = getattr(error, "response", None)
        if response is not None and response.status_code in (401, 403):
            raise PermissionError(f"not allowed to write to {repo}; run `hf auth login` with a write token") from None
        raise OSError(f"could not upload to {hub.endpoint}: {error}") from None
    print(url)
