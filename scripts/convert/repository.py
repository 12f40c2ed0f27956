"""Writes a complete Norn repository: weights, config, code, tokenizer and model card."""

import json
import shutil
from pathlib import Path

from huggingface_hub import ModelCard, ModelCardData, split_state_dict_into_shards_factory
from torch import Tensor
from transformers import GenerationConfig, PreTrainedTokenizerBase
from transformers.dynamic_module_utils import custom_object_save

from ...cache_norn import write_tensors
from ...configuration_norn import NornConfig
from ...contents_norn import CARD, LICENCES, leads_outside
from ...hub_norn import auto_map
from ...identity_norn import weights_digest
from ...modeling_norn import NornForCausalLM
from .added import AddedWeights
from .donor import Donor
from .sizing import cache_bytes
from .vision import Vision

SHARD_SIZE = "2GB"


def write_repository(
    folder: Path,
    donor: Donor,
    config: NornConfig,
    generation: GenerationConfig,
    tokenizer: PreTrainedTokenizerBase,
    added: AddedWeights,
    vision: Vision | None,
) -> None:
    own = added.tensors | (vision.tensors if vision else {})

    def tensor(name: str) -> Tensor:  # the donor's are read a shard at a time
        return own[name] if name in own else donor.tensor(name)

    width = donor.dtype.itemsize
    sizes = {name: shape.numel() * width for name, shape in donor.shapes.items()}
    sizes |= {name: each.nbytes for name, each in own.items()}
    shards = split_state_dict_into_shards_factory(
        sizes, get_storage_size=int, filename_pattern="model{suffix}.safetensors", max_shard_size=SHARD_SIZE
    )
    for file, names in shards.filename_to_tensors.items():
        write_tensors(folder / file, {name: tensor(name) for name in names}, {"format": "pt"})
    if shards.is_sharded:
        index = {"metadata": shards.metadata, "weight_map": shards.tensor_to_filename}
        (folder / "model.safetensors.index.json").write_text(json.dumps(index, indent=2), encoding="utf-8")

    backbone = ((name.removeprefix("model."), tensor(name)) for name in sizes if name.startswith("model."))
    config.update(
        {"architectures": ["NornForCausalLM"], "auto_map": auto_map(config), "weights_id": weights_digest(backbone)}
    )
    config.save_pretrained(folder)
    custom_object_save(NornForCausalLM, folder)
    for file in shards.filename_to_tensors:
        shutil.copymode(folder / "config.json", folder / file)  # safetensors makes its files private
    generation.save_pretrained(folder)
    _save_tokenizer(vision.processor if vision else tokenizer, folder)
    for notice in donor.folder.iterdir():
        if LICENCES.fullmatch(notice.name) and notice.is_file() and not leads_outside(donor.folder, notice.name):
            shutil.copyfile(notice, folder / notice.name)
    _card(donor, config, added, vision).save(folder / CARD)


def _save_tokenizer(tokenizer: PreTrainedTokenizerBase, folder: Path) -> None:
    try:
        tokenizer.save_pretrained(folder)
    except Exception as error:  # the tokenizers library raises nothing narrower, even for a full disk
        raise OSError(f"could not write the tokenizer: {error}") from None


def _card(donor: Donor, config: NornConfig, added: AddedWeights, vision: Vision | None) -> ModelCard:
    data = ModelCardData(
        library_name="transformers",
        pipeline_tag="image-text-to-text" if vision else "text-generation",
        tags=["norn", "custom_code"],
        base_model=None if donor.is_local else donor.name,
        **donor.licence,
    )
    return ModelCard.from_template(
        data,
        template_path=str(Path(__file__).with_name("card.jinja")),
        donor=donor.name,
        licence=donor.licence.get("license_name") or donor.licence.get("license"),
        config=config,
        cache_megabytes=cache_bytes(config) / 1e6,
        notes=added.notes,
        vision=vision,
    )
