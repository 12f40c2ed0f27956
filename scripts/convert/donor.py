"""The pretrained model that is converted: its settings, and its weights one tensor at a time."""

import json
import re
from functools import cached_property
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import torch
from huggingface_hub import ModelCard
from safetensors import safe_open
from safetensors.torch import load_file
from torch import Tensor
from yaml import YAMLError

from ...configuration_norn import SLIDING, NornConfig
from ...identity_norn import weights_digest
from ...modeling_norn import NornForCausalLM
from ..common.loading import load_config, naming_config
from .families import FAMILIES
from .gguf_file import GgufFile, is_gguf
from .unpacking import base_of_adapter, fetch, is_pickled, merge_adapter, unpack_gguf, unpack_pickled

FP32_PARAMETERS = 10**9  # a larger donor is unpacked, and writes its prose on a CPU, in bf16, to fit in memory
EMBEDDINGS, HEAD = "model.embed_tokens.weight", "lm_head.weight"
# transformers stacks a layer's experts, which most checkpoints store one by one.
STACKED = re.compile(r"(.*\.experts)\.(gate_up|down)_proj")


class DonorOutline:
    """What a donor's config alone says. It refuses one that Norn cannot reproduce."""

    def __init__(self, name: str) -> None:
        self.is_local = Path(name).exists()
        self.source = str(Path(name).resolve()) if self.is_local else name
        self.name = Path(self.source).name if self.is_local else name  # a card must not publish a private path
        self.gguf = GgufFile(name) if is_gguf(name) else None
        self.base = None if self.gguf else base_of_adapter(name)
        if self.gguf and not self.is_local:
            self.name = "/".join(name.split("/")[:2])
        self._describe(self.base or name, self.gguf.config if self.gguf else load_config(self.base or name))

    def _describe(self, name: str, whole: Any) -> None:
        if whole.model_type not in FAMILIES:
            raise ValueError(f"{name} is a {whole.model_type} model; Norn converts {', '.join(FAMILIES)}")
        if getattr(whole, "quantization_config", None):
            raise ValueError(f"{name} is quantised; convert the original, then load the result in NF4")
        self.whole_config, self.family = whole, FAMILIES[whole.model_type]
        self.config = getattr(whole, self.family.text_config) if self.family.text_config else whole
        if self.family.text_config:  # the head is the whole model's
            self.config.tie_word_embeddings = whole.tie_word_embeddings
        if self.family.keeps_vision and self.config.model_type != "llama":
            raise ValueError(
                f"{name}'s language model is a {self.config.model_type}; with vision, Norn converts a llama"
            )
        for field in self.family.refused:
            if getattr(self.config, field, None):
                raise ValueError(f"{name} sets {field}, which Norn cannot reproduce")
        with naming_config(Path(name, "config.json")), torch.device("meta"):
            self.bare_config = NornConfig(**self.settings, sliding_window=1, num_slots=0, memory_layers=[])
            self.shapes = {key: weight.shape for key, weight in NornForCausalLM(self.bare_config).named_parameters()}

    @property
    def settings(self) -> dict[str, Any]:
        """The NornConfig fields that make it compute what this donor does."""
        return self.family.settings(self.config)

    @property
    def reach(self) -> int:
        """The longest distance over which every layer that Norn bounds has been trained to attend."""
        own_window = getattr(self.config, "sliding_window", None) or 0
        kinds = getattr(self.config, "layer_types", None) or [SLIDING]
        is_kept = self.bare_config.layer_kinds is not None
        limited = own_window and self.config.model_type != "llama" and SLIDING in kinds and not is_kept
        return min(self.bare_config.trained_length, own_window) if limited else self.bare_config.trained_length

    @property
    def num_parameters(self) -> int:
        return sum(shape.numel() for shape in self.shapes.values())

    @property
    def dtype(self) -> torch.dtype:
        """Dequantised and merged weights are exact only in fp32."""
        if self.gguf or self.base:
            return torch.float32 if self.num_parameters <= FP32_PARAMETERS else torch.bfloat16
        return self.whole_config.dtype or self.config.dtype or torch.float32


class Donor(DonorOutline):
    def __init__(self, name: str, scratch: Path | None = None) -> None:
        """One that is not in safetensors is first unpacked, into `scratch` or a temporary folder."""
        super().__init__(name)
        self.folder = self._unpacked(name, scratch)
        self.licence = self._read_licence()
        self._stored, self._stored_shapes = self._list_tensors()
        self.tensor_names = list(self.shapes)
        self._check_tensors()

    @cached_property
    def digest(self) -> str:
        return weights_digest((name, self.tensor(name)) for name in self.tensor_names)

    @property
    def dtype(self) -> torch.dtype:
        return self.tensor(next(name for name in self.tensor_names if name.endswith("_proj.weight"))).dtype

    def _unpacked(self, name: str, out: Path | None) -> Path:
        if not self.gguf:
            folder = fetch(self.base or name)
            if not (self.base or is_pickled(folder)):
                return folder
        if out is None:
            self._temporary = TemporaryDirectory()
            out = Path(self._temporary.name)
        if self.gguf:
            unpack_gguf(self.gguf, super().dtype, out)
        elif self.base:
            merge_adapter(name, folder, super().dtype, out)
        else:
            unpack_pickled(folder, out)
        self._describe(name, load_config(str(out)))  # an adapter may have added tokens
        return out

    def _read_licence(self) -> dict[str, Any]:
        """The licence fields of its model card."""
        card = self.folder / "README.md"
        try:
            data = ModelCard.load(card, ignore_metadata_errors=True).data.to_dict() if card.is_file() else {}
        except (YAMLError, ValueError) as error:
            raise ValueError(f"{card} cannot be read, and it states the donor's licence: {error}") from None
        return {field: data[field] for field in ("license", "license_name", "license_link") if field in data}

    def tensor(self, name: str) -> Tensor:
        """By its name in the text model. It is mapped from its file, unless it is stacked from several."""
        if name not in self._stored:
            return torch.cat([self.tensor(part) for part in self._parts(name)]).view(self.shapes[name])
        path, stored = self._stored[name]
        with safe_open(path, "pt") as file:
            return file.get_tensor(stored)

    def tensors(self, prefix: str) -> dict[str, Tensor]:
        return {name.removeprefix(prefix): self.tensor(name) for name in self.tensor_names if name.startswith(prefix)}

    def left_out(self, prefix: str) -> dict[str, Tensor]:
        """Tensors that are no part of the text model, by their stored names after `prefix`."""
        files = (load_file(path) for path in self._files())
        return {
            name.removeprefix(prefix): each for file in files for name, each in file.items() if name.startswith(prefix)
        }

    def _parts(self, name: str) -> dict[str, torch.Size]:
        """The stored tensors that make up one of the model's, with the shapes that they must have."""
        if name in self._stored or not (stacked := STACKED.fullmatch(name)):
            return {name: self.shapes[name]}
        (experts, rows, columns), kinds = self.shapes[name], stacked[2].split("_")
        shape = torch.Size([rows // len(kinds), columns])
        return {f"{stacked[1]}.{expert}.{kind}_proj.weight": shape for expert in range(experts) for kind in kinds}

    def _files(self) -> list[Path]:
        paths = [self.folder / "model.safetensors"]
        if not paths[0].exists() and (index := self.folder / "model.safetensors.index.json").exists():
            paths = sorted({self.folder / name for name in json.loads(index.read_bytes())["weight_map"].values()})
        return paths

    def _list_tensors(self) -> tuple[dict[str, tuple[Path, str]], dict[str, torch.Size]]:
        """Each one's file and its name there, and its shape."""
        places, shapes = {}, {}
        for path in self._files():
            if not path.exists():
                raise FileNotFoundError(f"{self.name} has no {path.name}")
            with safe_open(path, "pt") as file:
                for stored in file.keys():  # noqa: SIM118 (not a dict)
                    if name := self.family.name_of(stored):
                        places[name], shapes[name] = (path, stored), torch.Size(file.get_slice(stored).get_shape())
        return places, shapes

    def _check_tensors(self) -> None:
        """Any tensor that Norn would miss or ignore makes this another model."""
        needed = {part: shape for name in self.tensor_names for part, shape in self._parts(name).items()}
        for name, shape in needed.items():
            if self._stored_shapes.get(name) != shape:
                raise ValueError(f"{self.name} has no tensor {name} of shape {list(shape)}, which its config calls for")
        if HEAD in self._stored.keys() - needed and not torch.equal(self.tensor(HEAD), self.tensor(EMBEDDINGS)):
            raise ValueError(f"{self.name} has tie_word_embeddings set, and a head that differs from its embeddings")
        for name in sorted(self._stored.keys() - needed - {HEAD}):
            raise ValueError(f"{self.name} has a tensor {name}, which Norn cannot reproduce")
