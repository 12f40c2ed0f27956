"""NornCache: all that a model keeps between calls. Its size is fixed by the config and the number of rows."""

import json
import os
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor
from transformers import Cache

from .attention_norn import Entries
from .files_norn import staged_file
from .memory_layer import MemoryState
from .positions_norn import EMPTY, POSITION_RANGE

STATE_FORMAT_VERSION = 2
IN_FP32 = (".trace", ".remarks")  # whatever the model's dtype


class LayerState(NamedTuple):
    """A part is None in a layer that lacks it."""

    attention: Any = None  # Entries
    remarks: Any = None  # fp32 [B, W], see scorer_norn.py
    memory: MemoryState | None = None
    second_memory: MemoryState | None = None


PARTS: dict[str, Any] = {"attention": Entries, "memory": MemoryState, "second_memory": MemoryState}


class Origin(NamedTuple):
    """The model that wrote a cache."""

    name: str
    weights_id: str
    settings: dict[str, object]  # the config fields that shape the state


class NornCache(Cache):
    """Empty until a model first fills it. Rows are independent: they can be copied, dropped and joined."""

    is_croppable = False  # what was written into a superposition, or lost its slot, cannot be taken back
    is_compileable = False  # `generate` sets it when asked to compile

    def __init__(self) -> None:
        super().__init__(layers=[])
        self.layers: list[LayerState]
        self.positions = torch.zeros(0, 0, dtype=torch.long)  # [rows, layers] real tokens of the current document
        self.system_closed = torch.zeros(0, dtype=torch.bool)  # [rows] whether its system turn is over
        self.columns = torch.zeros((), dtype=torch.long)  # tokens given, skipped ones included
        self.origin: Origin | None = None
        self.unchecked = False  # true from `load` until a model has checked the origin
        self.extra: dict[str, str] = {}

    def __repr__(self) -> str:
        return f"NornCache(rows={self.batch_size}, tokens={self.get_seq_length()}, nbytes={self.nbytes})"

    @property
    def nbytes(self) -> int:
        return sum(tensor.nbytes for tensor in self.tensors().values())

    @property
    def batch_size(self) -> int:
        return len(self.positions)

    @property
    def is_initialized(self) -> bool:
        return bool(self.layers)

    def get_seq_length(self, layer_idx: int = 0) -> int:
        return int(self.columns)

    def get_max_length(self, layer_idx: int | None = None) -> int:
        return -1

    def kept_positions(self, layer_idx: int) -> Tensor:
        """[rows, key/value heads, sinks + slots] positions held beyond the window; -1 where a slot is empty."""
        if self.origin is None:
            raise ValueError("this cache has read nothing yet")
        if self.layers[layer_idx].attention is None:
            raise ValueError("a model with sliding_window=0 keeps no tokens")
        priority = self.layers[layer_idx].attention.priority[:, :, self.origin.settings["sliding_window"] :]
        return torch.where(priority == EMPTY, -1, priority % POSITION_RANGE)

    def tensors(self) -> dict[str, Tensor]:
        """Every tensor that has a row for each sequence, by its name in a saved state."""
        named = {"positions": self.positions, "system_closed": self.system_closed}
        for index, layer in enumerate(self.layers):
            if layer.remarks is not None:
                named[f"layers.{index}.remarks"] = layer.remarks
            for part in PARTS:
                fields = {} if (state := getattr(layer, part)) is None else state._asdict()
                named |= {f"layers.{index}.{part}.{field}": tensor for field, tensor in fields.items()}
        return named

    def _set_tensors(self, named: dict[str, Tensor]) -> None:
        self.positions, self.system_closed = named["positions"], named["system_closed"]
        self.layers = []
        for index in range(self.positions.shape[1]):
            parts = {}
            for part, kind in PARTS.items():
                names = [f"layers.{index}.{part}.{field}" for field in kind._fields]
                if any(name in named for name in names):
                    parts[part] = kind(*(named[name] for name in names))
            remarks = named[f"layers.{index}.remarks"] if "attention" in parts else None
            self.layers.append(LayerState(remarks=remarks, **parts))

    def apply_(self, change: Callable[[Tensor], Tensor]) -> "NornCache":
        self._set_tensors({name: change(tensor) for name, tensor in self.tensors().items()})
        return self

    def to(self, device: torch.device, dtype: torch.dtype) -> "NornCache":
        """Moves this cache to a model's device and dtype."""
        self._set_tensors(
            {
                name: tensor.to(device, dtype if tensor.is_floating_point() and not name.endswith(IN_FP32) else None)
                for name, tensor in self.tensors().items()
            }
        )
        self.columns = self.columns.to(device)
        return self

    def _view(self) -> "NornCache":
        view = NornCache()
        view._set_tensors(self.tensors())
        view.columns, view.extra = self.columns.clone(), dict(self.extra)
        view.origin, view.unchecked = self.origin, self.unchecked
        return view

    def clone(self) -> "NornCache":
        return self._view().apply_(torch.clone)

    def __deepcopy__(self, memo: dict) -> "NornCache":
        return self._view().detach().apply_(torch.clone)

    def detach(self) -> "NornCache":
        """Cuts this cache from the autograd graph, so that training can go on with the next segment."""
        return self.apply_(Tensor.detach)

    def select(self, rows: Tensor | Sequence[int]) -> "NornCache":
        """A copy of the given rows."""
        index = torch.as_tensor(rows)
        return self._view().apply_(lambda tensor: tensor[index.to(tensor.device)])

    @staticmethod
    def cat(caches: Sequence["NornCache"]) -> "NornCache":
        """A copy of the rows of all the caches, as if the shorter ones had been padded on the left."""
        joined, named = caches[0]._view(), [cache.tensors() for cache in caches]
        joined._set_tensors({name: torch.cat([tensors[name] for tensors in named]) for name in named[0]})
        joined.columns = torch.stack([cache.columns for cache in caches]).max()
        return joined

    def reorder_cache(self, beam_idx: Tensor) -> None:
        self._set_tensors(self.select(beam_idx).tensors())

    def batch_select_indices(self, indices: Tensor) -> None:
        self.reorder_cache(indices)

    def batch_repeat_interleave(self, repeats: int) -> None:
        self.apply_(lambda tensor: tensor.repeat_interleave(repeats, 0))

    def reset(self) -> None:
        self.__dict__.update(NornCache().__dict__)

    def crop(self, tokens_to_remove: int) -> None:
        if tokens_to_remove:
            raise ValueError("a NornCache cannot be rolled back; keep a copy from `cache.clone()` to return to")

    def begin(self, model: Origin, rows: int, layers: int, device: torch.device) -> None:
        self.origin, self.unchecked = model, False
        self.positions = torch.zeros(rows, layers, dtype=torch.long, device=device)
        self.system_closed = torch.zeros(rows, dtype=torch.bool, device=device)
        self.columns = torch.zeros((), dtype=torch.long, device=device)

    def adopt(self, model: Origin, device: torch.device, dtype: torch.dtype) -> None:
        """Hands a loaded state to the model that wrote it."""
        self.check_origin(model)
        self.to(device, dtype).unchecked = False

    def leave_inference_mode(self) -> None:
        """What inference mode made cannot be updated outside it, and a copy can."""
        first = next((state[0] for layer in self.layers for state in (layer.attention, layer.memory) if state), None)
        if first is not None and (self.positions.is_inference() or first.is_inference()):
            self.apply_(torch.clone).columns = self.columns.clone()

    def check_origin(self, model: Origin) -> None:
        if self.origin is None:
            return
        if self.origin.weights_id != model.weights_id:
            raise ValueError(
                f"this state was written by another model: {self.origin.name} (weights {self.origin.weights_id}), "
                f"not {model.name} (weights {model.weights_id})"
            )
        for field, value in self.origin.settings.items():
            if value != model.settings[field]:
                raise ValueError(
                    f"this state was written by {self.origin.name} with {field}={value}, "
                    f"and {model.name} has {field}={model.settings[field]}"
                )

    def save(self, path: str | os.PathLike, extra: dict[str, str] | None = None) -> None:
        """Writes one safetensors file, whole or not at all. `extra` comes back as the loaded cache's `.extra`."""
        metadata = {
            "format": "norn-state",
            "format_version": str(STATE_FORMAT_VERSION),
            "origin": json.dumps(self.origin and self.origin._asdict()),
            "extra": json.dumps(self.extra if extra is None else extra),
        }
        write_tensors(path, {**self.tensors(), "columns": self.columns}, metadata)

    @classmethod
    def load(cls, path: str | os.PathLike) -> "NornCache":
        """The model that is first given the result checks that the state is its own, and moves it to its device."""
        if not Path(path).is_file():
            raise FileNotFoundError(f"there is no file {path}")
        cache = cls()
        try:
            with safe_open(path, "pt") as file:
                metadata = file.metadata() or {}
                if metadata.get("format") != "norn-state":
                    raise ValueError(f"{path} is not a Norn state")
                if int(version := metadata["format_version"]) > STATE_FORMAT_VERSION:
                    raise ValueError(
                        f"{path} has state format {version}, and this Norn reads up to {STATE_FORMAT_VERSION}"
                    )
                named = {name: tensor.clone() for name, tensor in file.get_tensors().items()}  # not the file's pages
            cache._set_tensors(named)
            cache.columns, cache.extra = named["columns"], json.loads(metadata["extra"])
            origin = json.loads(metadata["origin"])
        except (SafetensorError, KeyError) as error:
            raise ValueError(f"{path} is truncated, or is not a Norn state: {error}") from None
        cache.origin, cache.unchecked = origin and Origin(**origin), True
        return cache


def write_tensors(path: str | os.PathLike, tensors: dict[str, Tensor], metadata: dict[str, str]) -> None:
    """Writes a safetensors file, whole or not at all."""
    try:
        with staged_file(path) as partial:
            save_file({name: tensor.detach().contiguous() for name, tensor in tensors.items()}, partial, metadata)
    except SafetensorError as error:
        raise OSError(f"could not write {path}: {error}") from None
