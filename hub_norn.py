"""What travels with the weights when a model is saved or pushed: its code, its identity and its model card."""

from pathlib import Path
from typing import Any

from huggingface_hub import ModelCard
from transformers import PreTrainedModel
from transformers.utils import cached_file

from .identity_norn import weights_digest

AUTO_MAP = {
    "AutoConfig": "configuration_norn.NornConfig",
    "AutoModel": "modeling_norn.NornModel",
    "AutoModelForCausalLM": "modeling_norn.NornForCausalLM",
    "AutoModelForSequenceClassification": "modeling_norn.NornForSequenceClassification",
}
CARD = "README.md"
BLANK_CARD_SAYS = "This model card has been automatically generated."
WHERE_TO_LOOK = ("cache_dir", "force_download", "local_files_only", "proxies", "revision", "subfolder", "token")


class NornHubMixin(PreTrainedModel):
    model_card: bytes | None = None  # that of the repository this model came from; it names the donor's licence

    @classmethod
    def from_pretrained(cls, pretrained_model_name_or_path: Any, *args: Any, **kwargs: Any) -> Any:
        loaded = super().from_pretrained(pretrained_model_name_or_path, *args, **kwargs)
        card = pretrained_model_name_or_path and cached_file(
            pretrained_model_name_or_path,
            CARD,
            _raise_exceptions_for_missing_entries=False,
            _raise_exceptions_for_connection_errors=False,
            **{name: kwargs[name] for name in WHERE_TO_LOOK if name in kwargs},
        )
        if card:
            (loaded[0] if kwargs.get("output_loading_info") else loaded).model_card = Path(card).read_bytes()
        return loaded

    def save_pretrained(self, save_directory: str | Path, *args: Any, **kwargs: Any) -> None:
        self.config.auto_map = dict(AUTO_MAP)
        prefix = "" if self.base_model is self else f"{self.base_model_prefix}."
        weights = kwargs.get("state_dict") or self.state_dict()
        backbone = {name.removeprefix(prefix): tensor for name, tensor in weights.items() if name.startswith(prefix)}
        # Quantised and offloaded weights are the ones that were loaded, and keep their id.
        if all(tensor.is_floating_point() and not tensor.is_meta for tensor in backbone.values()):
            self.config.weights_id = weights_digest(backbone.items())
        super().save_pretrained(save_directory, *args, **kwargs)
        if self.model_card and not (card := Path(save_directory, CARD)).exists():
            card.write_bytes(self.model_card)

    def _upload_modified_files(self, working_dir: str | Path, *args: Any, **kwargs: Any) -> Any:
        """By now the folder has the Hub repository's own card, which stays, or transformers' blank one."""
        found = ModelCard.load(path := Path(working_dir, CARD))
        if self.model_card and BLANK_CARD_SAYS in found.text:
            card = ModelCard(self.model_card.decode("utf-8-sig"))
            card.data["tags"] = list(
                dict.fromkeys(tag for each in (card, found) for tag in each.data.get("tags") or ())
            )
            card.save(path)
        return super()._upload_modified_files(working_dir, *args, **kwargs)
