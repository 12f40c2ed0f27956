"""Turns a GGUF file, `.bin` weights or a peft adapter into a folder of safetensors, by the libraries' own loaders."""

import json
import pickle
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from importlib import import_module
from pathlib import Path
from typing import Any

import torch
from huggingface_hub import ModelCard, ModelCardData, snapshot_download
from transformers import AutoModelForCausalLM, AutoModelForImageTextToText
from transformers.utils import find_adapter_config_file, has_file

from ...contents_norn import CARD, HUB_NAME, LICENCES, SETTINGS, TOKENIZER, WEIGHTS, check_intact, leads_outside
from ...hub_norn import refuse_mismatched, refuse_missing
from ..common.loading import load_tokenizer
from .gguf_file import GgufFile

DOWNLOADED = ["*.json", "*.jinja", "*.txt", "*.model", "README.md", "LICENSE*", "NOTICE*"]
PICKLED = "pytorch_model*.bin"
REPORTING = {"output_loading_info": True, "ignore_mismatched_sizes": True}


@contextmanager
def scratch_beside(out: Path) -> Iterator[Path]:
    """Where a donor is unpacked for the claimed `out`. The system's temporary folder is often too small."""
    scratch = (out := out.resolve()).with_name(f".{out.name}.donor")
    shutil.rmtree(scratch, ignore_errors=True)  # a killed conversion's
    try:
        yield scratch
    finally:
        shutil.rmtree(scratch, ignore_errors=True)


def fetch(name: str, weights: str = "model*.safetensors") -> Path:
    """Its folder. Pickled weights are downloaded only where there are no others."""
    if Path(name).is_dir():
        folder = Path(name).resolve()
    else:
        folder = Path(snapshot_download(name, allow_patterns=[weights, *DOWNLOADED])).resolve()
        if not any(folder.glob(weights)):
            snapshot_download(name, allow_patterns=[PICKLED])
    check_intact(folder, SETTINGS, TOKENIZER, WEIGHTS)
    return folder


def is_pickled(folder: Path) -> bool:
    return not any(folder.glob("model*.safetensors")) and any(folder.glob(PICKLED))


def has_tokenizer(folder: Path) -> bool:
    return any((folder / name).is_file() for name in ("tokenizer.json", "tokenizer.model", "vocab.json"))


def base_of_adapter(name: str) -> str | None:
    """The model that `name` adapts; None if it is no adapter."""
    if not (Path(name).is_dir() or HUB_NAME.fullmatch(name)):
        return None
    if (file := find_adapter_config_file(name)) is None:
        return None
    wholes = (
        f"{weights}{index}" for weights in ("model.safetensors", "pytorch_model.bin") for index in ("", ".index.json")
    )
    if any(has_file(name, whole) for whole in wholes):
        raise ValueError(
            f"{name} has a LoRA adapter beside its weights, which may or may not include it; "
            "move the adapter's files to a folder of their own, and convert that or what is left"
        )
    try:
        base = json.loads(Path(file).read_bytes())["base_model_name_or_path"]
    except (ValueError, LookupError, TypeError) as error:
        raise ValueError(f"{file} is not an adapter's config: {error!r}") from None
    if not base:
        raise ValueError(f"{file} names no model to adapt; set its base_model_name_or_path")
    return base


def unpack_gguf(file: GgufFile, dtype: torch.dtype, out: Path) -> None:
    model = _whole(file.path, *file.load_model(dtype=dtype, **REPORTING))
    model.hf_quantizer = None  # it is plain now, and the quantiser would refuse to save it
    vars(model.config).pop("quantization_config", None)
    model.save_pretrained(out, save_original_format=False)
    (out / "generation_config.json").unlink(missing_ok=True)  # the file has no sampling settings
    file.load_tokenizer().save_pretrained(out)
    ModelCard(f"---\n{ModelCardData(**file.licence).to_yaml()}\n---\n").save(out / CARD)


def unpack_pickled(folder: Path, out: Path) -> None:
    _save(_load(folder, AutoModelForCausalLM, "auto"), out, folder)


def merge_adapter(name: str, base: Path, dtype: torch.dtype, out: Path) -> None:
    peft, folder = import_module("peft"), fetch(name, "adapter_model.*")
    settings = peft.PeftConfig.from_pretrained(folder)
    if settings.is_prompt_learning:
        raise ValueError(f"{name} learns a prompt ({settings.peft_type.value}), which cannot be merged into weights")
    if not any(folder.glob("adapter_model.*")):
        raise FileNotFoundError(f"{name} has no adapter_model.safetensors")
    is_multimodal = any(".language_model." in key for key in peft.load_peft_weights(str(folder), device="cpu"))
    model = _load(base, AutoModelForImageTextToText if is_multimodal else AutoModelForCausalLM, dtype)
    if has_tokenizer(folder) and (size := len(load_tokenizer(str(folder), alone=True))) > len(
        model.get_input_embeddings().weight
    ):
        model.resize_token_embeddings(size)
    try:
        adapted = peft.PeftModel(model, settings)
        report = adapted.load_adapter(str(folder), "default", torch_device="cpu")
        for key in sorted([*report.missing_keys, *report.unexpected_keys]):
            raise ValueError(f"only one of them has {key}")
        merged = adapted.merge_and_unload()
    except (ValueError, RuntimeError) as error:
        raise ValueError(f"{name} cannot be merged into {settings.base_model_name_or_path}: {error}") from None
    _save(merged, out, base, folder)


def _load(folder: Path, kind: Any, dtype: torch.dtype | str) -> Any:
    try:
        model, report = kind.from_pretrained(folder, dtype=dtype, trust_remote_code=False, **REPORTING)
    except (pickle.UnpicklingError, EOFError, RuntimeError) as error:
        reason = " ".join(str(error).split())[:200]
        raise ValueError(f"the weights in {folder} are damaged, or are not only tensors: {reason}") from None
    return _whole(folder, model, report)


def _whole(path: Path, model: Any, report: dict[str, Any]) -> Any:
    for key in sorted(report["unexpected_keys"]):
        raise ValueError(f"{path} has a tensor {key}, for which transformers has no place")
    refuse_missing(path, report["missing_keys"])
    refuse_mismatched(path, report)
    return model


def _save(model: Any, out: Path, base: Path, *others: Path) -> None:
    """With the card and licences of `base`, and the last tokenizer, template and sampling that any folder has."""
    model.save_pretrained(out, save_original_format=False)
    (out / "generation_config.json").unlink(missing_ok=True)
    folders = [base, *others]
    tokenizer = max((place for place, folder in enumerate(folders) if has_tokenizer(folder)), default=0)
    for place, folder in enumerate(folders):
        for path in [*folder.iterdir(), *folder.glob("additional_chat_templates/*")]:
            name = path.relative_to(folder).as_posix()
            is_notice = (LICENCES.fullmatch(name) or name == CARD) and not (place or leads_outside(folder, name))
            is_setting = name == "generation_config.json" or (TOKENIZER.fullmatch(name) and place >= tokenizer)
            if path.is_file() and (is_notice or is_setting):
                (out / name).parent.mkdir(exist_ok=True)
                shutil.copyfile(path, out / name)
