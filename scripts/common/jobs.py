"""Names a piece of work by all that decides its result, and keeps its state so that it can resume.

Work that runs on Trainer uses Trainer's checkpoints instead.
"""

import hashlib
import json
from pathlib import Path
from typing import Any, NamedTuple

from safetensors import SafetensorError, safe_open
from torch import Tensor
from torch.utils._pytree import tree_flatten, tree_unflatten, treespec_dumps, treespec_loads

from ...cache_norn import write_tensors


def digest(value: Any) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True, default=str).encode()).hexdigest()[:12]


class Checkpoint(NamedTuple):
    """One safetensors file, which serves only the job that wrote it."""

    path: Path
    job: str  # its digest

    def save(self, state: Any) -> None:
        """`state` is any nest of dicts, lists and tuples that hold JSON's values and tensors with no shared memory."""
        leaves, nesting = tree_flatten(state)
        tensors = {str(place): leaf for place, leaf in enumerate(leaves) if isinstance(leaf, Tensor)}
        values = json.dumps([None if isinstance(leaf, Tensor) else leaf for leaf in leaves])
        write_tensors(self.path, tensors, {"job": self.job, "nesting": treespec_dumps(nesting), "values": values})

    def load(self) -> Any:
        """The state, on the CPU; None if this job has saved none."""
        if not self.path.exists():
            return None
        try:
            with safe_open(self.path, "pt") as file:
                if (notes := file.metadata() or {}).get("job") != self.job:
                    return None
                leaves = json.loads(notes["values"])
                for place, tensor in file.get_tensors().items():
                    leaves[int(place)] = tensor.clone()  # not the file's pages
        except SafetensorError:
            raise ValueError(f"{self.path} is truncated or damaged; delete it to start again") from None
        return tree_unflatten(leaves, treespec_loads(notes["nesting"]))
