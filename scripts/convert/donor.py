"""The pretrained model that is converted: its settings, and its weights one tensor at a time."""

import json
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
from huggingface_hub import ModelCard, snapshot_download
from safetensors import safe_open
from torch import Tensor
from yaml import YAMLError

from ...configuration_norn import NornConfig
from ...contents_norn import SETTINGS, TOKENIZER, WEIGHTS, check_intact
from ...identity_norn import weights_digest
from ...modeling_norn import NornForCausalLM
from ..common.loading import load_config

FAMILIES: dict[str, dict[str, Any]] = {
    "llama": {},
    "mistral": {"attention_bias": False, "mlp_bias": False},
    "qwen2": {"attention_bias": True, "attention_output_bias": False, "mlp_bias": False},
    "qwen3": {"qk_norm": True, "mlp_bias": False},
}
COPIED = (
    "vocab_size hidden_size intermediate_size num_hidden_layers num_attention_heads num_key_value_heads head_dim "
    "hidden_act max_position_embeddings rope_parameters rms_norm_eps attention_bias attention_dropout mlp_bias "
    "tie_word_embeddings initializer_range pad_token_id bos_token_id eos_token_id"
)
DOWNLOADED = ["model*.safetensors", "*.json", "*.jinja", "*.txt", "*.model", "README.md", "LICENSE*", "NOTICE*"]


class Donor:
    def __init__(self, name: str) -> None:
        self.config = load_config(name)
        if self.config.model_type not in FAMILIES:
            raise ValueError(f"{name} is a {self.config.model_type} model; Norn converts {', '.join(FAMILIES)}")
        if getattr(self.config, "quantization_config", None):
            raise ValueError(f"{name} is quantised; convert the original, then load the result in NF4")
        if self.config.rope_parameters.get("partial_rotary_factor", 1) != 1:
            raise ValueError(f"{name} rotates only part of each head, which Norn cannot reproduce")
        self.is_local = Path(name).is_dir()
        self.folder = Path(name if self.is_local else snapshot_download(name, allow_patterns=DOWNLOADED)).resolve()
        self.name = self.folder.name if self.is_local else name  # a card must not publish a private path
        self.source = str(self.folder) if self.is_local else name
        if (self.folder / "adapter_config.json").exists():
            raise ValueError(
                f"{name} has a LoRA adapter beside its weights, which transformers would apply; "
                "merge it with peft's merge_and_unload and convert the result, or move adapter_config.json away"
            )
        check_intact(self.folder, SETTINGS, TOKENIZER, WEIGHTS)
        self.licence = self._read_licence()
        self._files, self._shapes = self._list_tensors()
        self.tensor_names = self._check_tensors()

    @property
    def reach(self) -> int:
        """The longest distance over which every layer has been trained to attend."""
        own_window = getattr(self.config, "sliding_window", None) or 0
        kinds = getattr(self.config, "layer_types", None) or ["sliding_attention"]
        limited = own_window and self.config.model_type != "llama" and "sliding_attention" in kinds
        return min(self.config.max_position_embeddings, own_window) if limited else self.config.max_position_embeddings

    @property
    def num_parameters(self) -> int:
        return sum(self._shapes[name].numel() for name in self.tensor_names)

    @cached_property
    def digest(self) -> str:
        return weights_digest((name, self.tensor(name)) for name in self.tensor_names)

    @property
    def dtype(self) -> torch.dtype:
        return self.tensor("model.layers.0.self_attn.k_proj.weight").dtype

    @property
    def settings(self) -> dict[str, Any]:
        """The NornConfig fields that make it compute what this donor does."""
        copied = {field: getattr(self.config, field) for field in COPIED.split() if hasattr(self.config, field)}
        return {**copied, **FAMILIES[self.config.model_type]}

    def _read_licence(self) -> dict[str, Any]:
        """The licence fields of its model card."""
        card = self.folder / "README.md"
        try:
            data = ModelCard.load(card, ignore_metadata_errors=True).data.to_dict() if card.is_file() else {}
        except (YAMLError, ValueError) as error:
            raise ValueError(f"{card} cannot be read, and it states the donor's licence: {error}") from None
        return {field: data[field] for field in ("license", "license_name", "license_link") if field in data}

    def tensor(self, name: str) -> Tensor:
        with safe_open(self._files[name], "pt") as file:
            return file.get_tensor(name)

    def tensors(self, prefix: str) -> dict[str, Tensor]:
        return {name.removeprefix(prefix): self.tensor(name) for name in self.tensor_names if name.startswith(prefix)}

    def _list_tensors(self) -> tuple[dict[str, Path], dict[str, torch.Size]]:
        paths = [self.folder / "model.safetensors"]
        if not paths[0].exists() and (index := self.folder / "model.safetensors.index.json").exists():
            paths = sorted({self.folder / name for name in json.loads(index.read_bytes())["weight_map"].values()})
        files, shapes = {}, {}
        for path in paths:
            if not path.exists():
                raise FileNotFoundError(f"{self.name} has no {path.name}; Norn reads safetensors weights")
            with safe_open(path, "pt") as file:
                for name in file.keys():  # noqa: SIM118 (not a dict)
                    files[name], shapes[name] = path, torch.Size(file.get_slice(name).get_shape())
        return files, shapes

    def _check_tensors(self) -> list[str]:
        """The names of the tensors to copy. Any tensor that Norn would miss or ignore makes this another model."""
        with torch.device("meta"):
            bare = NornForCausalLM(NornConfig(**self.settings, sliding_window=1, num_slots=0, memory_layers=[]))
        needed = {name: weight.shape for name, weight in bare.named_parameters()}
        for name, shape in needed.items():
            if self._shapes.get(name) != shape:
                raise ValueError(f"{self.name} has no tensor {name} of shape {list(shape)}, which its config calls for")
        if "lm_head.weight" in self._shapes.keys() - needed and not torch.equal(
            self.tensor("lm_head.weight"), self.tensor("model.embed_tokens.weight")
        ):
            raise ValueError(f"{self.name} has tie_word_embeddings set, and a head that differs from its embeddings")
        for name in self._shapes.keys() - needed - {"lm_head.weight"}:
            if not name.endswith("rotary_emb.inv_freq"):
                raise ValueError(f"{self.name} has a tensor {name}, which Norn cannot reproduce")
        return list(needed)
