"""Gives a conversion a tower, a projector and a processor: the donor's own, or SigLIP's tower and a new projector."""

from importlib import import_module
from pathlib import Path
from typing import Any, NamedTuple

import torch
import transformers
from torch import Tensor
from transformers import PreTrainedTokenizerBase

from ...configuration_norn import NornConfig
from ...processing_norn import NornProcessor, NornTilingProcessor, SeesAsAPerson
from ...vision_encoder import NornVision, Projector, tokens_per_picture
from .donor import Donor, DonorOutline
from .projector_file import UNTRAINED, ProjectorFile

PLACEHOLDER = "<|image_pad|>"
ARCHIVED_PICTURES = 64  # of the largest size
DONORS_PARTS = {"model.vision_model.": "model.vision.tower.", "model.connector.": "model.vision.projector."}
TOWER_FIELDS = (
    "hidden_size intermediate_size num_hidden_layers num_attention_heads num_channels image_size patch_size "
    "hidden_act layer_norm_eps"
)


class VisionChoices(NamedTuple):
    tower: str
    projector: Path | None
    projector_size: int | None
    merge: bool | None
    seed: int


class Vision(NamedTuple):
    name: str
    settings: dict[str, Any]  # NornConfig fields
    tensors: dict[str, Tensor]
    processor: SeesAsAPerson
    knows: str | None  # None where it is the donor's own


def own_vision_settings(donor: DonorOutline) -> dict[str, Any]:
    """The NornConfig fields of a donor whose vision is kept, but for those that its tokenizer decides."""
    import_module("PIL")  # so that a missing extra is named
    whole, pixels = (
        donor.whole_config,
        transformers.Idefics3ImageProcessorPil.from_pretrained(donor.base or donor.source),
    )
    tower = {field: getattr(whole.vision_config, field) for field in TOWER_FIELDS.split()}
    side = -(-pixels.size.longest_edge // tower["image_size"]) if pixels.do_image_splitting else 1
    tokens = (side**2 + (side > 1)) * (tower["image_size"] // tower["patch_size"]) ** 2 // whole.scale_factor**2
    return {
        "vision_config": tower,
        "image_token_id": whole.image_token_id,
        "pixel_shuffle": whole.scale_factor,
        "archive_picture_tokens": ARCHIVED_PICTURES * tokens,
    }


def keep_vision(donor: Donor, tokenizer: PreTrainedTokenizerBase) -> Vision:
    """SmolVLM's processor differs from Idefics3's only for video, which is left out."""
    settings, pixels = own_vision_settings(donor), transformers.Idefics3ImageProcessorPil.from_pretrained(donor.folder)
    config = NornConfig(**donor.settings, **settings, sliding_window=1)
    processor = NornTilingProcessor(pixels, tokenizer, tokens_per_picture(config), tokenizer.chat_template)
    if processor.image_token_id != config.image_token_id:
        raise ValueError(f"{donor.name}'s config and tokenizer give different ids for {processor.image_token}")
    tensors = {
        ours + name: each for theirs, ours in DONORS_PARTS.items() for name, each in donor.left_out(theirs).items()
    }
    with torch.device("meta"):
        needed = NornVision(config).state_dict(prefix="model.vision.")
    for name in sorted(needed.keys() ^ tensors.keys()) or [
        name for name in needed if needed[name].shape != tensors[name].shape
    ]:
        raise ValueError(f"{donor.name}'s vision weights and its config disagree on {name}")
    return Vision(donor.name, settings | {"last_tile_id": processor.global_image_token_id}, tensors, processor, None)


def make_vision(choices: VisionChoices, donor: Donor, tokenizer: PreTrainedTokenizerBase) -> Vision:
    """Also gives `tokenizer` a placeholder, and a chat template that takes image parts."""
    import_module("PIL")  # so that a missing extra is named
    tower = _load_tower(choices.tower, donor.dtype)
    placeholder = _choose_placeholder(tokenizer, donor)
    tokenizer.chat_template = with_image_parts(tokenizer.chat_template, placeholder)
    settings = {
        "vision_config": {field: getattr(tower.config, field) for field in TOWER_FIELDS.split()},
        "image_token_id": tokenizer.convert_tokens_to_ids(placeholder),
        "projector_size": choices.projector_size or NornConfig.projector_size,
        "merge_patches": choices.merge is not False,
    }
    trained = None
    if choices.projector:
        trained = ProjectorFile.load(choices.projector, donor.tensor("model.embed_tokens.weight"), tower)
        settings |= trained.notes["settings"]
    config = NornConfig(**donor.settings, **settings, sliding_window=1)
    settings["archive_picture_tokens"] = ARCHIVED_PICTURES * tokens_per_picture(config)
    torch.manual_seed(choices.seed)
    parts = {"tower": tower.state_dict(), "projector": trained.tensors if trained else Projector(config).state_dict()}
    tensors = {
        f"model.vision.{part}.{name}": tensor.to(donor.dtype) for part in parts for name, tensor in parts[part].items()
    }
    pixels = transformers.SiglipImageProcessorPil.from_pretrained(choices.tower)
    processor = NornProcessor(pixels, tokenizer, placeholder, tokens_per_picture(config), tokenizer.chat_template)
    name = Path(choices.tower).resolve().name if Path(choices.tower).is_dir() else choices.tower
    return Vision(name, settings, tensors, processor, trained.notes["knows"] if trained else UNTRAINED)


def _load_tower(name: str, dtype: torch.dtype) -> Any:
    fields, _ = transformers.PreTrainedConfig.get_config_dict(name)  # a whole SiglipConfig warns about its text half
    if (kind := fields.get("model_type")) not in ("siglip", "siglip_vision_model"):
        raise ValueError(f"--vision {name} is not a SigLIP model: its model_type is {kind}")

    class Tower(transformers.SiglipVisionModel):
        _keys_to_ignore_on_load_unexpected = [r"text_model\.", r"logit_", r"head\."]

    tower, report = Tower.from_pretrained(name, vision_use_head=False, dtype=dtype, output_loading_info=True)
    if report["missing_keys"]:
        raise ValueError(f"{name} has no tensor {min(report['missing_keys'])}, which its config calls for")
    return tower


def _choose_placeholder(tokenizer: PreTrainedTokenizerBase, donor: Donor) -> str:
    """The vocabulary never grows, since that would change the text's logits."""
    if PLACEHOLDER in tokenizer.get_added_vocab() or len(tokenizer) < donor.config.vocab_size:
        tokenizer.add_tokens([PLACEHOLDER], special_tokens=True)
        return PLACEHOLDER
    busy = {tokenizer.bos_token, tokenizer.eos_token, tokenizer.pad_token}
    for _, token in sorted(tokenizer.added_tokens_decoder.items(), reverse=True):
        if token.special and token.content not in busy and token.content not in str(tokenizer.chat_template):
            return token.content
    raise ValueError(f"{donor.name} has no spare embedding and no unused special token to stand for a picture")


def with_image_parts(template: str | dict[str, str], placeholder: str) -> str | dict[str, str]:
    prelude = Path(__file__).with_name("image_parts.jinja").read_text(encoding="utf-8")
    prelude = prelude.replace("PLACEHOLDER", placeholder)
    return prelude + template if isinstance(template, str) else {name: prelude + t for name, t in template.items()}
