"""Turns pictures into tokens: a tower gives patch features, and a projector gives embeddings.

They are transformers' SigLIP with Norn's own projector, or both parts of an Idefics3 or SmolVLM donor. Such a donor's
processor cuts a picture into tiles, and here each tile counts as a picture.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers import Idefics3Config, SiglipVisionConfig, SiglipVisionModel

from .configuration_norn import NornConfig

MERGE = 2  # patches along each side of a merged token
EVERY_PLACE = slice(None)
CPU_PICTURES, GPU_PICTURES = 1, 32  # that pass through the tower together, so that its memory stays flat


def tower_config(config: NornConfig) -> SiglipVisionConfig:
    """SigLIP's pooling head is left out: the projector reads the patches."""
    return SiglipVisionConfig(**{**(config.vision_config or {}), "vision_use_head": False})


def tokens_per_picture(config: NornConfig) -> int:
    tower = tower_config(config)
    side = tower.image_size // tower.patch_size
    if config.pixel_shuffle:
        return side**2 // config.pixel_shuffle**2
    return (-(-side // MERGE) if config.merge_patches else side) ** 2


def as_pictures(pixel_values: Tensor, mask: Tensor | None) -> Tensor:
    """Idefics3's processor gives [rows, tiles, channels, size, size], and pads a row with tiles of zeros."""
    if pixel_values.ndim != 5:
        return pixel_values
    is_real = pixel_values.flatten(2).any(2)
    if mask is not None and not mask[is_real.to(mask.device)].all():
        raise ValueError(
            "pixel_attention_mask hides part of a tile; Norn reads whole ones, as the processor makes them"
        )
    return pixel_values.flatten(0, 1) if is_real.all() else pixel_values[is_real]


def merge_patches(patches: Tensor) -> Tensor:
    """[N, side^2, D] to [N, ceil(side / 2)^2, 4 D]: each 2 x 2 block, row by row. An odd grid is padded with zeros."""
    count, area, width = patches.shape
    side = round(area**0.5)
    spare, blocks = -side % MERGE, -(-side // MERGE)
    grid = F.pad(patches.reshape(count, side, side, width), (0, 0, 0, spare, 0, spare))
    return grid.view(count, blocks, MERGE, blocks, MERGE * width).transpose(2, 3).reshape(count, blocks**2, -1)


class Projector(nn.Module):
    """Linear, GELU, Linear. Each token has a bias of its own: SigLIP's last layer hardly says where a patch was."""

    def __init__(self, config: NornConfig) -> None:
        super().__init__()
        self.merges = config.merge_patches
        width = tower_config(config).hidden_size * (MERGE**2 if self.merges else 1)
        self.linear_1 = nn.Linear(width, config.projector_size)
        # Wide and mostly negative, so that from the start each token has hidden units that few others use.
        self.place_bias = nn.Parameter(2 * torch.randn(tokens_per_picture(config), config.projector_size) - 1)
        self.linear_2 = nn.Linear(config.projector_size, config.hidden_size)

    def group(self, patches: Tensor) -> Tensor:
        """One normalised row of features for each token to be made."""
        rows = merge_patches(patches) if self.merges else patches
        return F.layer_norm(rows, rows.shape[-1:])

    def forward(self, rows: Tensor, places: Tensor | slice = EVERY_PLACE) -> Tensor:
        return self.linear_2(F.gelu(self.linear_1(rows) + self.place_bias[places]))


def _own_parts(config: NornConfig) -> tuple[Any, Any]:
    return SiglipVisionModel(tower_config(config)), Projector(config)


def _donors_parts(config: NornConfig) -> tuple[Any, Any]:
    from transformers.models.idefics3.modeling_idefics3 import Idefics3Connector, Idefics3VisionTransformer

    text = {"model_type": "llama", "hidden_size": config.hidden_size, "num_attention_heads": 1}
    both = Idefics3Config(vision_config=config.vision_config, text_config=text, scale_factor=config.pixel_shuffle)
    return Idefics3VisionTransformer(both.vision_config), Idefics3Connector(both)


class NornVision(nn.Module):
    def __init__(self, config: NornConfig) -> None:
        super().__init__()
        self.image_token_id, self.tokens_per_picture = config.image_token_id, tokens_per_picture(config)
        self.tower, self.projector = _donors_parts(config) if config.pixel_shuffle else _own_parts(config)

    def patches(self, pixel_values: Tensor) -> Tensor:
        """[pictures, patches, tower width], from [pictures, channels, size, size]."""
        config = self.tower.config
        expected = [config.num_channels, config.image_size, config.image_size]
        if list(pixel_values.shape[1:]) != expected:
            raise ValueError(f"pixel_values must be {['pictures', *expected]}, not {list(pixel_values.shape)}")
        return self.tower(pixel_values.to(self.tower.device, self.tower.dtype)).last_hidden_state

    def forward(self, pixel_values: Tensor) -> Tensor:
        """[pictures, tokens a picture, hidden]."""
        group = getattr(self.projector, "group", nn.Identity())
        parts = pixel_values.split(CPU_PICTURES if self.tower.device.type == "cpu" else GPU_PICTURES)
        return torch.cat([self.projector(group(self.patches(part))) for part in parts])

    def place(
        self, embeds: Tensor, input_ids: Tensor, pixel_values: Tensor | None, mask: Tensor | None = None
    ) -> Tensor:
        """Puts the pictures, in order, in place of the placeholders, row by row."""
        if pixel_values is None and (input_ids.shape[1] == 1 or torch.compiler.is_compiling()):
            return embeds  # a decoding step must not wait for a count
        pixel_values = None if pixel_values is None else as_pictures(pixel_values, mask)
        placeholders = torch.as_tensor(input_ids == self.image_token_id, device=embeds.device)
        found, given = int(placeholders.sum()), 0 if pixel_values is None else len(pixel_values)
        # The placeholder is one of the donor's own tokens, so text may hold a stray one.
        if not given and found < self.tokens_per_picture:
            return embeds
        self.check_count(found, given)
        return embeds.masked_scatter(placeholders[..., None], self(pixel_values).to(embeds))

    def check_count(self, placeholders: int, pictures: int) -> None:
        if placeholders != pictures * self.tokens_per_picture:
            raise ValueError(
                f"the input has {placeholders} placeholder tokens and {pictures} pictures, and each picture takes "
                f"{self.tokens_per_picture}; the processor makes input_ids and pixel_values that match"
            )
