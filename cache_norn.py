"""NornCache: all that a model keeps between calls. Its size is fixed by the config and the number of rows."""

import hashlib
import json
import os
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor
from transformers import Cache

from .attention_norn import Entries
from .configuration_norn import FULL
from .files_norn import staged_file
from .identity_norn import Origin
from .memory_layer import MemoryState
from .recall_archive import NO_ID, Archive, archive_bytes
from .slots_norn import EMPTY, POSITION_RANGE

STATE_FORMAT_VERSION = 4
BACKLOG = 2**15  # columns that compiled calls can record before any other use of the cache
SKIPPED, STARTS = -2, -4  # as recorded: a skipped token, and STARTS - id for the first token of a document
STORED_AS = {"matrix": "trace"}  # a field's name in saved states
IN_FP32 = (".trace", ".remarks")  # whatever the model's dtype


class LayerState(NamedTuple):
    """A part is None in a layer that lacks it."""

    attention: Any = None  # Entries
    remarks: Any = None  # fp32 [B, W], see slots_norn.py
    memory: MemoryState | None = None
    second_memory: MemoryState | None = None
    recurrent: MemoryState | None = None  # of a donor's own recurrent layer
    before: tuple[Any, ...] = ()  # for each token of an undoable call: its Overwritten, and the rest as it was

    @property
    def recurrences(self) -> tuple[MemoryState | None, ...]:
        return self.memory, self.second_memory, self.recurrent


class Undo(NamedTuple):
    """What a cache was before one token."""

    positions: Tensor  # [rows, 1]
    system_closed: Tensor
    layers: list[LayerState]  # from `LayerState.before`


PARTS: dict[str, Any] = {"attention": Entries} | dict.fromkeys(("memory", "second_memory", "recurrent"), MemoryState)


class NornCache(Cache):
    """Empty until a model first fills it. Rows are independent: they can be copied, dropped and joined."""

    is_compileable = False  # `generate` sets it when asked to compile

    def __init__(self) -> None:
        super().__init__(layers=[])
        self.layers: list[LayerState]
        self.positions = torch.zeros(0, 0, dtype=torch.long)  # [rows, layers] real tokens of the current document
        self.system_closed = torch.zeros(0, dtype=torch.bool)  # [rows] whether its system turn is over
        self.columns = torch.zeros((), dtype=torch.long)  # tokens given, skipped ones included
        self._archives: list[Archive] = []  # a row each
        # Compiled code cannot add to an archive, so it leaves its tokens here.
        self._backlog = torch.zeros(0, BACKLOG, dtype=torch.int32)
        self._backlog_size = torch.zeros((), dtype=torch.long)
        self._has_backlog = False
        self.interrupted = False  # true while a call is writing, and so afterwards if that call failed
        self.origin: Origin | None = None
        self.unchecked = False  # true from `load` until a model has checked the origin
        self.extra: dict[str, str] = {}
        self.past: list[tuple[list[Archive], Undo]] | None = None  # the tokens that `crop` can take back, if recording

    def __repr__(self) -> str:
        return f"NornCache(rows={self.batch_size}, tokens={self.get_seq_length()}, nbytes={self.nbytes})"

    @property
    def nbytes(self) -> int:
        """With every archive full. One that is not yet takes less."""
        archives = sum(archive_bytes(archive.capacity) + archive.picture_capacity for archive in self._archives)
        return archives + sum(tensor.nbytes for tensor in self.tensors().values())

    @property
    def archives(self) -> list[Archive]:
        if self._has_backlog:
            if (size := int(self._backlog_size)) > BACKLOG:
                raise ValueError(f"compiled calls read {size} tokens in a row, and a cache can archive only {BACKLOG}")
            self._has_backlog = False
            self._backlog_size.zero_()
            self._archive(self._backlog[:, :size])
        return self._archives

    @archives.setter
    def archives(self, archives: list[Archive]) -> None:
        if len(self.archives) != len(archives):
            self._clear_backlog(len(archives))
        self._archives = archives

    def _clear_backlog(self, rows: int) -> None:
        with torch.inference_mode(False):
            self._backlog = self.columns.new_empty(rows, BACKLOG, dtype=torch.int32)
            self._backlog_size = self.columns.new_zeros(())

    def record(self, ids: Tensor | None, length: int, mask: Tensor | None, starts: Tensor | None) -> None:
        """Counts a call's tokens and archives the real ones. `ids` is None if the call has only embeddings."""
        marked = self.positions.new_full((self.batch_size, length), NO_ID) if ids is None else ids.to(self.columns)
        self.columns.add_(length)
        if starts is not None:
            marked = torch.where(starts, STARTS - marked, marked)
            since_start = torch.where(starts.any(1), starts.flip(1).byte().argmax(1) + 1, self.columns)
            self.columns.copy_(since_start.max())
        if mask is not None:
            marked = marked.where(mask, SKIPPED)
        if torch.compiler.is_compiling():
            places = (self._backlog_size + torch.arange(length, device=marked.device)) % BACKLOG
            self._backlog.index_copy_(1, places, marked.int())
            self._backlog_size.add_(length)
            self._has_backlog = True
        elif not marked.is_meta:
            self._archive(marked)

    def record_each(self, ids: Tensor | None, length: int, mask: Tensor | None) -> list[list[Archive]]:
        """As `record`. Returns the archives as they were before each token."""
        before = []
        for column in (slice(t, t + 1) for t in range(length)):
            before.append(self.archives)
            self.record(None if ids is None else ids[:, column], 1, None if mask is None else mask[:, column], None)
        return before

    def keep_pictures(self, embeds: Tensor, pictured: Tensor, mask: Tensor | None) -> None:
        """Gives the archives those of a recorded call's embeddings [B, T, hidden] that are `pictured` [B, T]."""
        archives = list(self.archives)
        for row, archive in enumerate(archives):
            columns = np.arange(pictured.shape[1]) if mask is None else np.flatnonzero(mask[row].cpu().numpy())
            columns = columns[max(len(columns) - archive.length, 0) :]  # of the row's latest document
            edges = np.flatnonzero(np.diff(pictured[row].cpu().numpy()[columns], prepend=False, append=False))
            for start, stop in edges.reshape(-1, 2).tolist():
                tokens = embeds[row, columns[start:stop].tolist()].detach().to("cpu", torch.bfloat16).view(torch.uint8)
                archives[row] = archives[row].with_picture(
                    archive.length - len(columns) + start, tokens.numpy().tobytes()
                )
        self.archives = archives

    def _archive(self, marked: Tensor) -> None:
        def extended(archive: Archive, row: np.ndarray) -> Archive:
            if len(starts := np.flatnonzero(row < SKIPPED)):
                archive, row = archive.emptied(), np.append(STARTS - row[starts[-1]], row[starts[-1] + 1 :])
            return archive.extended(row[row != SKIPPED])

        rows = zip(self.archives, marked.cpu().numpy(), strict=True)
        self._archives = [extended(archive, row) for archive, row in rows]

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
        """[rows, key/value heads, sinks + slots] positions held beyond the window; -1 where a slot is empty.

        A layer that keeps the donor's own window or state has no such heads.
        """
        if self.origin is None:
            raise ValueError("this cache has read nothing yet")
        if (kinds := self.origin.settings.get("layer_kinds")) and kinds[layer_idx] != FULL:
            return self.positions.new_empty(self.batch_size, 0, 0)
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
                named |= {
                    f"layers.{index}.{part}.{STORED_AS.get(field, field)}": tensor for field, tensor in fields.items()
                }
        return named

    def layer_states(self) -> list[Any]:
        """Each is None until the cache has read something."""
        return self.layers if self.layers else [None] * self.positions.shape[1]

    def updated_in_place(self) -> list[Tensor]:
        return [*self.tensors().values(), self.columns, self._backlog, self._backlog_size]

    def _set_tensors(self, named: dict[str, Tensor]) -> None:
        self.positions, self.system_closed = named["positions"], named["system_closed"]
        self.layers, self.past = [], self.past and []
        for index in range(self.positions.shape[1]):
            parts = {}
            for part, kind in PARTS.items():
                names = [f"layers.{index}.{part}.{STORED_AS.get(field, field)}" for field in kind._fields]
                if any(name in named for name in names):
                    parts[part] = kind(*(named[name] for name in names))
            remarks = named[f"layers.{index}.remarks"] if "attention" in parts else None
            self.layers.append(LayerState(remarks=remarks, **parts))

    def apply_(self, change: Callable[[Tensor], Tensor]) -> "NornCache":
        self._set_tensors({name: change(tensor) for name, tensor in self.tensors().items()})
        return self

    def to(self, device: torch.device, dtype: torch.dtype | None = None, **_: Any) -> "NornCache":
        """Moves this cache to a model's device and dtype."""
        self._set_tensors(
            {
                name: tensor.to(device, dtype if tensor.is_floating_point() and not name.endswith(IN_FP32) else None)
                for name, tensor in self.tensors().items()
            }
        )
        self.columns = self.columns.to(device)
        self._clear_backlog(len(self.archives))
        return self

    def _view(self) -> "NornCache":
        view = NornCache()
        view._set_tensors(self.tensors())
        view.columns, view.extra = self.columns.clone(), dict(self.extra)
        view.origin, view.unchecked, view.interrupted = self.origin, self.unchecked, self.interrupted
        view.archives = self.archives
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
        chosen = self._view()
        chosen.reorder_cache(torch.as_tensor(rows))
        return chosen

    @staticmethod
    def cat(caches: Sequence["NornCache"]) -> "NornCache":
        """A copy of the rows of all the caches, as if the shorter ones had been padded on the left."""
        joined, named = caches[0]._view(), [cache.tensors() for cache in caches]
        joined._set_tensors({name: torch.cat([tensors[name] for tensors in named]) for name in named[0]})
        joined.columns = torch.stack([cache.columns for cache in caches]).max()
        joined.archives = [archive for cache in caches for archive in cache.archives]
        joined.interrupted = any(cache.interrupted for cache in caches)
        return joined

    def reorder_cache(self, beam_idx: Tensor) -> None:
        self.archives = [self.archives[row] for row in torch.arange(self.batch_size)[beam_idx.cpu()].tolist()]
        self.apply_(lambda tensor: tensor[beam_idx.to(tensor.device)])

    def batch_select_indices(self, indices: Tensor) -> None:
        self.reorder_cache(indices)

    def batch_repeat_interleave(self, repeats: int) -> None:
        self.reorder_cache(torch.arange(self.batch_size).repeat_interleave(repeats))

    def reset(self) -> None:
        self.__dict__.update(NornCache().__dict__)

    def become(self, other: "NornCache") -> None:
        """Takes `other`'s state over, for a caller who holds this very object."""
        self.__dict__.update(other.__dict__ | {"is_compileable": self.is_compileable})

    def blank_last(self, counts: Sequence[int]) -> None:
        """Frees the window places of each row's last tokens, for the next ones to take.

        It is no rollback: the tokens that those pushed out of the window do not return, and the memories keep them.
        """
        for row, count in enumerate(counts):
            for layer, length in zip(self.layers, self.positions[row].tolist(), strict=True):
                if layer.attention is None:
                    continue
                window = layer.remarks.shape[1]
                places = [position % window for position in range(max(length - count, 0), length)]
                for tensor, blank in zip(layer.attention, (0, 0, EMPTY), strict=True):
                    tensor[row, :, places] = blank
            self.positions[row] = (self.positions[row] - count).clamp(min=0)

    @property
    def is_croppable(self) -> bool:
        return self.past is not None

    def activate_past_recording(self, **_: Any) -> None:
        """From now on tokens are read one at a time, and what each overwrites is kept until the next `crop`."""
        self.past = self.past or []

    def stop_past_recording(self) -> None:
        self.past = None

    def crop(self, tokens_to_remove: int) -> None:
        """Takes the last tokens back, exactly. As everywhere in transformers, their count is given as a negative."""
        if not 0 <= -tokens_to_remove <= len(self.past or ()):
            raise ValueError(
                f"crop({tokens_to_remove}) must be between -{len(self.past or ())} and 0: a NornCache can take back "
                "only the tokens read since activate_past_recording() or the last crop"
            )
        taken, self.past = (self.past or [])[: tokens_to_remove - 1 : -1], self.past and []
        self.interrupted, was_interrupted = True, self.interrupted
        for archives, undo in taken:
            self.archives = archives
            self.positions.copy_(undo.positions)
            self.system_closed.copy_(undo.system_closed)
            self.columns.sub_(1)
            for layer, before in zip(self.layers, undo.layers, strict=True):
                if before.attention is not None:
                    before.attention.restore(layer.attention, layer.remarks)
                for memory, old in zip(layer.recurrences, before.recurrences, strict=True):
                    for tensor, values in zip(memory or (), old or (), strict=True):
                        tensor.copy_(values)
        self.interrupted = was_interrupted

    def begin(self, model: Origin, rows: int, layers: int, archive: Archive, device: torch.device) -> None:
        self.origin, self.unchecked = model, False
        self.positions = torch.zeros(rows, layers, dtype=torch.long, device=device)
        self.system_closed = torch.zeros(rows, dtype=torch.bool, device=device)
        self.columns = torch.zeros((), dtype=torch.long, device=device)
        self.archives = [archive] * rows

    def adopt(self, model: Origin, device: torch.device, dtype: torch.dtype) -> None:
        """Hands a loaded state to the model that wrote it."""
        self.check_origin(model)
        self.to(device, dtype).unchecked = False

    def leave_inference_mode(self) -> None:
        """What inference mode made cannot be updated outside it, and a copy can."""
        states = (state for layer in self.layers for state in (layer.attention, *layer.recurrences))
        first = next((state[0] for state in states if state), None)
        if first is not None and (self.positions.is_inference() or first.is_inference()):
            self.apply_(torch.clone).columns = self.columns.clone()

    def check_whole(self) -> None:
        if self.interrupted:
            raise ValueError("a call that was writing this cache did not finish; use a copy from before, or a new one")

    def check_origin(self, model: Origin) -> None:
        if self.origin is not None:
            self.origin.check(model)

    def save(self, path: str | os.PathLike, extra: dict[str, str] | None = None) -> None:
        """Writes one safetensors file, whole or not at all. `extra` comes back as the loaded cache's `.extra`."""
        self.check_whole()
        archives = self.archives
        tensors = {**self.tensors(), "columns": self.columns}
        for row, archive in enumerate(archives):
            tensors[f"archives.{row}.ids"] = torch.tensor(archive.ids())
            tensors[f"archives.{row}.holograms"] = torch.tensor(np.frombuffer(b"".join(archive.holograms), np.uint8))
            for position, tokens in archive.pictures:
                tensors[f"archives.{row}.pictures.{position}"] = torch.tensor(np.frombuffer(tokens, np.uint8))
        metadata = {
            "format": "norn-state",
            "format_version": str(STATE_FORMAT_VERSION),
            "origin": json.dumps(self.origin and self.origin._asdict()),
            "archives": json.dumps([archive[:3] for archive in archives]),
            "picture_capacities": json.dumps([archive.picture_capacity for archive in archives]),
            "extra": json.dumps(self.extra if extra is None else extra),
        }
        write_tensors(path, tensors, metadata | {"checksum": _checksum(tensors, metadata)})

    @classmethod
    def load(cls, path: str | os.PathLike) -> "NornCache":
        """The model that is first given the result checks that the state is its own, and moves it to its device."""
        if not Path(path).is_file():
            raise FileNotFoundError(f"there is no file {path}")
        cache = cls()
        try:
            named, metadata = _read_state(path)
            cache._set_tensors(named)
            cache.columns, cache.extra = named["columns"], json.loads(metadata["extra"])
            origin = json.loads(metadata["origin"])
        except (SafetensorError, KeyError) as error:
            raise ValueError(f"{path} is truncated, or is not a Norn state: {error}") from None
        cache.origin, cache.unchecked = origin and Origin(**origin), True
        if "archives" not in metadata:  # before version 3, a state did not know its tokens
            cache.archives = [Archive(0, first, None) for first in cache.positions[:, :1].flatten().tolist()]
            return cache
        archives = []
        for row, (capacity, first, checksum) in enumerate(json.loads(metadata["archives"])):
            ids, holograms = (named[f"archives.{row}.{part}"].numpy() for part in ("ids", "holograms"))
            archive, prefix = (
                Archive.unpack(capacity, first, checksum, ids, holograms.tobytes()),
                f"archives.{row}.pictures.",
            )
            if "picture_capacities" in metadata:  # from version 4
                kept = {int(name.removeprefix(prefix)): each for name, each in named.items() if name.startswith(prefix)}
                pictures = tuple((position, kept[position].numpy().tobytes()) for position in sorted(kept))
                archive = archive._replace(
                    picture_capacity=json.loads(metadata["picture_capacities"])[row], pictures=pictures
                )
            archives.append(archive)
        cache.archives = archives
        return cache


def _read_state(path: str | os.PathLike) -> tuple[dict[str, Tensor], dict[str, str]]:
    with safe_open(path, "pt") as file:
        metadata = file.metadata() or {}
        if metadata.get("format") != "norn-state" or not (version := metadata["format_version"]).isdecimal():
            raise ValueError(f"{path} is not a Norn state")
        if int(version) > STATE_FORMAT_VERSION:
            raise ValueError(f"{path} has state format {version}, and this Norn reads up to {STATE_FORMAT_VERSION}")
        named = {name: tensor.clone() for name, tensor in file.get_tensors().items()}  # not the file's pages
    checksum = metadata.pop("checksum", None)
    if (checksum or int(version) >= 3) and checksum != _checksum(named, metadata):
        raise ValueError(f"{path} is damaged: its contents do not match its checksum")
    return named, metadata


def _checksum(tensors: dict[str, Tensor], metadata: dict[str, str]) -> str:
    digest = hashlib.sha256(json.dumps(metadata, sort_keys=True).encode())
    for name, tensor in sorted(tensors.items()):
        digest.update(f"{name} {tensor.dtype} {list(tensor.shape)}".encode())
        digest.update(tensor.detach().cpu().flatten().contiguous().view(torch.uint8).numpy().data)
    return digest.hexdigest()


def write_tensors(path: str | os.PathLike, tensors: dict[str, Tensor], metadata: dict[str, str]) -> None:
    """Writes a safetensors file, whole or not at all."""
    try:
        with staged_file(path) as partial:
            save_file({name: tensor.detach().contiguous() for name, tensor in tensors.items()}, partial, metadata)
    except SafetensorError as error:
        raise OSError(f"could not write {path}: {error}") from None
