"""The tower's patch features, computed once a picture and kept on disk under the picture's content."""

import hashlib
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from huggingface_hub import cached_assets_path
from rich.console import Console
from rich.progress import track
from safetensors.torch import load_file
from torch import Tensor

from ...cache_norn import write_tensors
from ...identity_norn import weights_digest
from ...processing_norn import NornProcessor
from .examples import Example


class Features:
    """Indexed as the examples are. Only the files' names are held in memory."""

    def __init__(self, vision: Any, processor: NornProcessor, examples: Sequence[Example]) -> None:
        self._vision, self._processor = vision, processor
        tower = weights_digest(vision.tower.state_dict().items())
        self._folder = cached_assets_path("norn", "features", f"{tower}-{vision.tower.dtype}".replace("torch.", ""))
        console = Console(stderr=True)
        progress = track(examples, "Looking", console=console, transient=True, disable=not console.is_terminal)
        self.files = [self._file(example.picture()) for example in progress]

    def __getitem__(self, indices: Sequence[int]) -> Tensor:
        """The projector's input, fp32 [pictures, tokens, width], on the tower's device."""
        patches = torch.stack([load_file(self.files[index])["patches"] for index in indices])
        return self._vision.projector.group(patches.to(self._vision.tower.device, torch.float32))

    @torch.no_grad()
    def _file(self, picture: Any) -> Path:
        pixels = self._processor.image_processor(picture, return_tensors="pt").pixel_values
        path = self._folder / f"{hashlib.sha256(pixels.numpy().tobytes()).hexdigest()}.safetensors"
        if not path.exists():
            write_tensors(path, {"patches": self._vision.patches(pixels)[0].to("cpu", torch.float16)}, {})
        return path
