"""What travels with the weights when a model is saved or pushed: its code, its identity, its card and its licence."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from huggingface_hub import ModelCard
from transformers import PreTrainedConfig, PreTrainedModel
from transformers.dynamic_module_utils import custom_object_save
from transformers.utils import cached_file

from .identity_norn import weights_digest
from .nf4_norn import allow_nf4_repacking

AUTO_MAP = {
    "AutoConfig": "configuration_norn.NornConfig",
    "AutoModel": "modeling_norn.NornModel",
    "AutoModelForCausalLM": "modeling_norn.NornForCausalLM",
    "AutoModelForSequenceClassification": "modeling_norn.NornForSequenceClassification",
}
VISION_AUTO_MAP = {
    "AutoModelForImageTextToText": "modeling_norn.NornForCausalLM",
    "AutoProcessor": "processing_norn.NornProcessor",
}
CARD = "README.md"
PAPERS = (CARD, "LICENSE", "LICENSE.txt", "LICENSE.md", "NOTICE", "NOTICE.txt", "processor_config.json")
BLANK_CARD_SAYS = "This model card has been automatically generated."
WHERE_TO_LOOK = ("cache_dir", "force_download", "local_files_only", "proxies", "revision", "subfolder", "token")


def auto_map(config: PreTrainedConfig) -> dict[str, str]:
    return AUTO_MAP | (VISION_AUTO_MAP if config.vision_config is not None else {})


class NornHubMixin(PreTrainedModel):
    papers: Mapping[str, bytes] = {}  # the card, licence and processor files of the repository that it came from
    allow_nf4_repacking = allow_nf4_repacking

    @classmethod
    def from_pretrained(cls, pretrained_model_name_or_path: Any, *args: Any, **kwargs: Any) -> Any:
        loaded = super().from_pretrained(pretrained_model_name_or_path, *args, **kwargs)
        model = loaded[0] if kwargs.get("output_loading_info") else loaded
        allow_nf4_repacking(model, False)
        if pretrained_model_name_or_path:
            where = {name: kwargs[name] for name in WHERE_TO_LOOK if name in kwargs}
            where |= {"_raise_exceptions_for_missing_entries": False, "_raise_exceptions_for_connection_errors": False}
            found = {name: cached_file(pretrained_model_name_or_path, name, **where) for name in PAPERS}
            model.papers = {name: Path(path).read_bytes() for name, path in found.items() if path}
        return loaded

    def save_pretrained(self, save_directory: str | Path, *args: Any, **kwargs: Any) -> None:
        self.config.auto_map = auto_map(self.config)
        prefix = "" if self.base_model is self else f"{self.base_model_prefix}."
        weights = kwargs.get("state_dict") or self.state_dict()
        backbone = {name.removeprefix(prefix): tensor for name, tensor in weights.items() if name.startswith(prefix)}
        # Quantised and offloaded weights are the ones that were loaded, and keep their id.
        if all(tensor.is_floating_point() and not tensor.is_meta for tensor in backbone.values()):
            self.config.weights_id = weights_digest(backbone.items())
        super().save_pretrained(save_directory, *args, **kwargs)
        if self.config.vision_config is not None:
            from .processing_norn import NornProcessor

            custom_object_save(NornProcessor, save_directory)
        for name, content in self.papers.items():
            if not (path := Path(save_directory, name)).exists():
                path.write_bytes(content)

    def _upload_modified_files(self, working_dir: str | Path, *args: Any, **kwargs: Any) -> Any:
        """By now the folder has the Hub repository's own card, which stays, or transformers' blank one."""
        found = ModelCard.load(path := Path(working_dir, CARD))
        if CARD in self.papers and BLANK_CARD_SAYS in found.text:
            card = ModelCard(self.papers[CARD].decode("utf-8-sig"))
            card.data["tags"] = list(
                dict.fromkeys(tag for each in (card, found) for tag in each.data.get("tags") or ())
            )
            card.save(path)
        return super()._upload_modified_files(working_dir, *args, **kwargs)
