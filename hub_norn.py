"""What travels with the weights when a model is saved or pushed: its code, its identity, its card and its licence."""

import re
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import torch
from huggingface_hub import ModelCard
from torch import Tensor
from transformers import PreTrainedConfig, PreTrainedModel
from transformers.dynamic_module_utils import custom_object_save
from transformers.utils import cached_file

from .contents_norn import CARD, WEIGHTS, check_intact, is_card_or_licence, leads_outside, model_files, public_donor
from .files_norn import staged_file
from .hooks_norn import check_hooks
from .identity_norn import weights_digest
from .precision_norn import allow_nf4_repacking, refuse_repacked

AUTO_MAP = {
    "AutoConfig": "configuration_norn.NornConfig",
    "AutoModel": "modeling_norn.NornModel",
    "AutoModelForCausalLM": "modeling_norn.NornForCausalLM",
    "AutoModelForSequenceClassification": "modeling_norn.NornForSequenceClassification",
}
PROCESSOR = "processor_config.json"
MODEL_SETTINGS = re.compile(r"(generation_)?config\.json")
FETCHED = ("generation_config.json", PROCESSOR, CARD, "LICENSE", "LICENSE.txt", "LICENSE.md", "NOTICE", "NOTICE.txt")
BLANK_CARD_SAYS = "This model card has been automatically generated."
WHERE_TO_LOOK = ("cache_dir", "force_download", "local_files_only", "proxies", "revision", "subfolder", "token")


check_hooks()


def auto_map(config: PreTrainedConfig) -> dict[str, str]:
    if config.vision_config is None:
        return dict(AUTO_MAP)
    processor = "NornTilingProcessor" if config.pixel_shuffle else "NornProcessor"
    return AUTO_MAP | {
        "AutoModelForImageTextToText": AUTO_MAP["AutoModelForCausalLM"],
        "AutoProcessor": f"processing_norn.{processor}",
    }


def refuse_missing(name: Any, missing: Iterable[str]) -> None:
    for key in sorted(missing):
        raise ValueError(f"{name} has no tensor {key}, which its config calls for")


def refuse_mismatched(name: Any, report: dict[str, Any]) -> None:
    for key, stored, expected in sorted(report["mismatched_keys"]):
        raise ValueError(f"{name} has {key} of shape {list(stored)}, and the config calls for {list(expected)}")


def _fetch_small_files(name: Any, where: dict[str, Any]) -> Path | None:
    """The folder that holds them, which for a Hub name is in the cache. None if it has no config."""
    lenient = {"_raise_exceptions_for_missing_entries": False, "_raise_exceptions_for_connection_errors": False}
    config, *_ = (cached_file(name, file, **where, **lenient) for file in ("config.json", *FETCHED))
    return Path(config).parent if config else None


class NornHubMixin(PreTrainedModel):
    carried_files: Mapping[str, bytes] = {}  # the card, licence and processor files of the repository that it came from
    loaded_sample: Mapping[str, torch.Tensor] = {}
    allow_nf4_repacking = allow_nf4_repacking

    @classmethod
    def from_pretrained(cls, pretrained_model_name_or_path: Any, *args: Any, **kwargs: Any) -> Any:
        """A folder loads whole or is refused."""
        name, where = pretrained_model_name_or_path, {key: kwargs[key] for key in WHERE_TO_LOOK if key in kwargs}
        if folder := name and _fetch_small_files(name, where):
            check_intact(folder, MODEL_SETTINGS, WEIGHTS)
        reporting = {"output_loading_info": True, "ignore_mismatched_sizes": True}
        model, report = super().from_pretrained(name, *args, **kwargs | reporting)
        if not kwargs.get("ignore_mismatched_sizes"):
            refuse_mismatched(name, report)
        if folder and (report["missing_keys"] or report["unexpected_keys"]):
            cls._check_against_own_config(name, folder, report)
        if kwargs.get("use_kernels") is not None:  # transformers takes this one for itself
            model.config.use_kernels = kwargs["use_kernels"]
        allow_nf4_repacking(model, False)
        if folder:
            carried = (file for file in model_files(folder) if is_card_or_licence(file) or file == PROCESSOR)
            model.carried_files = {
                file: (folder / file).read_bytes() for file in carried if not leads_outside(folder, file)
            }
            model.loaded_sample = sample_donor_weights(model.state_dict())
        return (model, report) if kwargs.get("output_loading_info") else model

    @classmethod
    def _check_against_own_config(cls, name: Any, folder: Path, report: dict[str, Any]) -> None:
        """A caller may add a classifier, and switch parts on or off. The folder must hold what it says itself."""
        config = cls.config_class.from_pretrained(folder)
        with torch.device("meta"):
            own = {key.removeprefix("model.") for key in cls(config).state_dict()}
        if cls.__name__ not in (config.architectures or ()):
            own.discard("score.weight")
        refuse_missing(name, [key for key in report["missing_keys"] if key.removeprefix("model.") in own])
        for key in sorted(key.removeprefix("model.") for key in report["unexpected_keys"]):
            if key.startswith("layers.") and key not in own:
                raise ValueError(f"{name} has a tensor {key}, for which its config has no place")

    def save_pretrained(self, save_directory: str | Path, *args: Any, **kwargs: Any) -> None:
        refuse_repacked(self)
        self.config.auto_map = auto_map(self.config)
        prefix = "" if self.base_model is self else f"{self.base_model_prefix}."
        weights = kwargs.get("state_dict") or self.state_dict()
        backbone = {name.removeprefix(prefix): tensor for name, tensor in weights.items() if name.startswith(prefix)}
        # Quantised and offloaded weights are the ones that were loaded, and keep their id.
        if all(
            (tensor.is_floating_point() or name.startswith("spelling.")) and not tensor.is_meta
            for name, tensor in backbone.items()
        ):
            self.config.weights_id = weights_digest(backbone.items())
        donor, card = self.config.donor, self.carried_files.get(CARD, b"")
        self.config.donor = public_donor(donor, card.decode(errors="replace"))
        try:
            super().save_pretrained(save_directory, *args, **kwargs)
        finally:
            self.config.donor = donor
        if self.config.vision_config is not None:
            from .processing_norn import NornProcessor

            custom_object_save(NornProcessor, save_directory)
        if card:
            self.carried_files = {**self.carried_files, CARD: true_card(card, self.loaded_sample, weights)}
        for name, content in self.carried_files.items():
            if not (path := Path(save_directory, name)).exists() or (name == CARD and path.read_bytes() == card):
                with staged_file(path) as partial:
                    partial.write_bytes(content)

    def _upload_modified_files(self, working_dir: str | Path, *args: Any, **kwargs: Any) -> Any:
        """By now the folder has the Hub repository's own card, which stays, or transformers' blank one."""
        found = ModelCard.load(path := Path(working_dir, CARD))
        if CARD in self.carried_files and BLANK_CARD_SAYS in found.text:
            card = ModelCard(self.carried_files[CARD].decode("utf-8-sig"))
            card.data["tags"] = list(
                dict.fromkeys(tag for each in (card, found) for tag in each.data.get("tags") or ())
            )
            card.save(path)
        return super()._upload_modified_files(working_dir, *args, **kwargs)


ADDED_PARTS = re.compile(r"memory\.|scorer\.|holograms\.|spelling\.|vision\.")
SAMPLES = 256  # of each tensor
CLAIMS = {
    rb"\s+For the first \d+ tokens it gives the donor's logits\.": b"",
    rb"The donor's weights are unchanged\.": b"It has been fine-tuned since, so its weights are no longer the donor's.",
}


def sample_donor_weights(weights: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Enough to tell later whether they were trained."""
    return {
        name: tensor.detach().flatten()[:: tensor.numel() // SAMPLES | 1].to("cpu", copy=True)
        for name, tensor in weights.items()
        if type(tensor.data) is Tensor and not tensor.is_meta and not ADDED_PARTS.search(name)  # not shards
    }


def true_card(card: bytes, loaded: Mapping[str, Tensor], weights: Mapping[str, Tensor]) -> bytes:
    """`loaded` is the sample that was taken when the card was read."""
    now = sample_donor_weights(weights)
    if not all(torch.equal(loaded[name].to(now[name].dtype), now[name]) for name in loaded.keys() & now.keys()):
        for claim, truth in CLAIMS.items():
            card = re.sub(claim, truth, card)
    return card
