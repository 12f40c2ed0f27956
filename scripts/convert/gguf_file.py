"""A GGUF file as a donor. transformers reads it, and this file adds the settings that its reader drops."""

from importlib import import_module
from pathlib import Path
from typing import Any

from huggingface_hub import hf_hub_download
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer, GgufConfig, PreTrainedConfig

GEMMA_27B_LAYERS = 62  # the one Gemma 3 whose attention is not scaled by its heads' width, which no file states


def is_gguf(name: str) -> bool:
    return name.lower().endswith(".gguf") and not Path(name).is_dir()


class GgufFile:
    def __init__(self, name: str) -> None:
        """`name` is a path, or OWNER/REPOSITORY/FILE on the Hub."""
        gguf, parts = import_module("gguf"), name.split("/", 2)
        if Path(name).is_file():
            self.path = Path(name)
        elif len(parts) < 3 or Path(parts[0]).exists() or parts[0] == "..":
            raise FileNotFoundError(f"there is no file {name}")
        else:
            self.path = Path(hf_hub_download("/".join(parts[:2]), parts[2]))
        self._where: dict[str, Any] = {"pretrained_model_name_or_path": self.path.parent, "gguf_file": self.path.name}
        try:
            self._reader = gguf.GGUFReader(self.path)
        except (ValueError, IndexError) as error:
            raise ValueError(f"{name} is truncated, or is not a GGUF file: {error}") from None
        if (self.field("split.count") or 1) > 1:
            raise ValueError(f"{name} is one part of several; join them with llama.cpp's `llama-gguf-split --merge`")
        self.config = self._completed(AutoConfig.from_pretrained(**self._where))

    def field(self, key: str) -> Any:
        return (found := self._reader.get_field(key)) and found.contents()

    @property
    def licence(self) -> dict[str, Any]:
        """As the fields of a model card."""
        fields = ("license", "license_name", "license_link")
        return {field: value for field in fields if (value := self.field(f"general.{field.replace('_', '.')}"))}

    def load_model(self, **options: Any) -> Any:
        unpacked = GgufConfig(dequantize=True)
        return AutoModelForCausalLM.from_pretrained(
            **self._where, config=self.config, quantization_config=unpacked, **options
        )

    def load_tokenizer(self) -> Any:
        return AutoTokenizer.from_pretrained(**self._where)

    def _setting(self, key: str) -> Any:
        return self.field(f"{self.field('general.architecture')}.{key}")

    def _completed(self, config: Any) -> PreTrainedConfig:
        if not (rope := getattr(config, "rope_parameters", None)):
            return config
        rope = rope.get("full_attention", rope)
        width = self._setting("attention.key_length") or config.hidden_size // config.num_attention_heads
        config.head_dim = width
        if (turned := self._setting("rope.dimension_count") or width) != width:
            rope["partial_rotary_factor"] = turned / width
        if config.model_type == "gemma3_text":
            is_27b = config.num_hidden_layers == GEMMA_27B_LAYERS
            config.query_pre_attn_scalar = config.hidden_size // config.num_attention_heads if is_27b else width
        if expert_width := self._setting("expert_feed_forward_length"):
            config.moe_intermediate_size = expert_width
        rope |= self._rope_scaling(config.max_position_embeddings)
        if rope["rope_type"] == "longrope":
            config.original_max_position_embeddings = rope["original_max_position_embeddings"]
        return config

    def _rope_scaling(self, longest: int) -> dict[str, Any]:
        """Llama 3's scaling is stored as a divisor for each frequency, which is what LongRoPE's factors are."""
        factors = {each.name: each.data.tolist() for each in self._reader.tensors if each.name.startswith("rope_")}
        original = self._setting("rope.scaling.original_context_length") or longest
        if short := factors.get("rope_factors_short.weight") or factors.get("rope_freqs.weight"):
            return {
                "rope_type": "longrope",
                "short_factor": short,
                "long_factor": factors.get("rope_factors_long.weight", short),
                "factor": longest / original,
                "attention_factor": self._setting("rope.scaling.attn_factor") or 1.0,
                "original_max_position_embeddings": original,
            }
        if (kind := self._setting("rope.scaling.type")) in (None, "none"):
            return {}
        scaling = {"rope_type": kind, "factor": self._setting("rope.scaling.factor")}
        return scaling | ({"original_max_position_embeddings": original} if kind == "yarn" else {})
