"""The small file that holds a trained projector, and what a model card says of it."""

import json
import re
from pathlib import Path
from typing import Any, NamedTuple

from torch import Tensor, nn

from ...cache_norn import write_tensors
from ...identity_norn import weights_digest
from ...modeling_norn import NornForCausalLM
from ..common.files import read_noted_tensors

FORMAT = "norn-projector-1"
UNTRAINED = "The projector is untrained, so answers about pictures mean nothing yet: run `norn train projector`."
ON_THE_CARD = re.compile(r"(?<=\n### What the projector knows\n\n).*?(?=\n\n#|\Z)", re.DOTALL)


class ProjectorFile(NamedTuple):
    tensors: dict[str, Tensor]
    notes: dict[str, Any]  # the config fields and weights that it was trained with, and what it knows

    @classmethod
    def of(cls, model: NornForCausalLM, knows: str) -> "ProjectorFile":
        config, vision = model.config, model.model.vision
        notes = {
            "settings": {"projector_size": config.projector_size, "merge_patches": config.merge_patches},
            "trained_with": _partners(model.get_input_embeddings().weight, vision.tower),
            "knows": knows,
        }
        return cls(vision.projector.state_dict(), notes)

    def save(self, path: Path) -> None:
        write_tensors(path, self.tensors, {"format": FORMAT, "notes": json.dumps(self.notes)})

    @classmethod
    def load(cls, path: Path, embeddings: Tensor, tower: nn.Module) -> "ProjectorFile":
        file = cls(*read_noted_tensors(path, FORMAT, "a projector", "norn train projector --save-weights"))
        for partner, digest in _partners(embeddings, tower).items():
            if file.notes["trained_with"][partner] != digest:
                raise ValueError(f"{path} was trained with another {partner}")
        return file


def _partners(embeddings: Tensor, tower: nn.Module) -> dict[str, str]:
    """A projector maps one tower's features to one donor's embeddings, whatever the cache's sizes and the memory."""
    return {"donor": weights_digest([("embeddings", embeddings)]), "tower": weights_digest(tower.state_dict().items())}
