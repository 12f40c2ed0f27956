"""What `generate` must do differently for a cache of fixed size, and where it recalls."""

import inspect
from collections.abc import Callable
from dataclasses import dataclass, field
from types import SimpleNamespace
from typing import Any, NoReturn

import numpy as np
import torch
from torch import Tensor
from transformers import Cache, GenerationConfig, GenerationMixin, MaxLengthCriteria, StoppingCriteriaList
from transformers.generation import GenerationMode

from .cache_norn import NornCache
from .identity_norn import origin_of
from .positions_norn import pad_left
from .recall_norn import Source, recall_rows, reread, skim_mask


class _RecordedStops(StoppingCriteriaList):
    """Marks in `running` [rows] which rows have stopped."""

    def __init__(self, criteria: StoppingCriteriaList, running: Tensor) -> None:
        super().__init__(criteria)
        self.running = running

    def __call__(self, *args: Any, **kwargs: Any) -> Tensor:
        stopped = super().__call__(*args, **kwargs)
        self.running &= ~stopped
        return stopped


@dataclass
class _Recalled:
    """What one call's prefill tells its end."""

    sources: list[list[Source]] = field(default_factory=list)  # a row each; empty if no row recalled
    prompt_state: NornCache | None = None  # from before the re-reading, if the caller will have the cache
    reply_starts_at: int = 0


class _Prefilled:
    """Stands for a model that has read its prompt, in a loop whose first call passes that prompt and a draft."""

    def __init__(self, model: Any, outputs: Any) -> None:
        self.model, self.outputs = model, outputs

    def __getattr__(self, name: str) -> Any:
        return getattr(self.model, name)

    def __call__(self, **inputs: Any) -> Any:
        outputs, self.outputs = self.outputs, None
        if outputs is None:
            return self.model(**inputs)
        outputs.logits = outputs.logits[:, -1:]
        if drafted := inputs["logits_to_keep"] - 1:
            draft = self.model(
                inputs["input_ids"][:, -drafted:], cache=outputs.cache, output_hidden_states=bool(outputs.hidden_states)
            )
            outputs.logits = torch.cat([outputs.logits, draft.logits], 1)
            if outputs.hidden_states:
                outputs.hidden_states = tuple(
                    map(torch.hstack, zip(outputs.hidden_states, draft.hidden_states, strict=True))
                )
        return outputs


class NornGenerationMixin(GenerationMixin):
    def init_continuous_batching(self, *_: Any, **__: Any) -> NoReturn:
        raise ValueError("generate_batch needs a paged cache, and Norn has its own; use generate or `norn serve`")

    def _prepare_generation_config(
        self, generation_config: GenerationConfig | None, **kwargs: Any
    ) -> tuple[GenerationConfig, dict[str, Any]]:
        """`recall` and `skim` may be arguments, or fields of a generation config."""
        settings, model_kwargs = super()._prepare_generation_config(generation_config, **kwargs)
        for name, default in (("recall", True), ("skim", False)):
            value = model_kwargs.pop(name, getattr(settings, name, None))
            if value not in (None, False, True):
                raise ValueError(f"{name} must be True or False, not {value!r}")
            setattr(settings, name, default if value is None else value)
        if model_kwargs.get("pixel_values") is not None:
            from .vision_encoder import as_pictures

            mask = model_kwargs.pop("pixel_attention_mask", None)
            model_kwargs["pixel_values"] = as_pictures(model_kwargs["pixel_values"], mask)
        if settings.skim and not self.config.archive_tokens:
            raise ValueError("skim=True leaves text to the archive, and this model has none; see `norn add-recall`")
        settings.recall = settings.recall and self.config.archive_tokens > 0 and not settings.is_assistant
        return settings, model_kwargs

    def _prepare_generated_length(
        self, generation_config: GenerationConfig, has_default_max_length: bool, input_ids_length: int, **kwargs: Any
    ) -> GenerationConfig:
        """The default length is not cut to the donor's trained length, which the prompt may already have passed."""
        if has_default_max_length and generation_config.max_new_tokens is None:
            generation_config.max_new_tokens = generation_config.max_length
        return super()._prepare_generated_length(
            generation_config, has_default_max_length, input_ids_length=input_ids_length, **kwargs
        )

    def _get_stopping_criteria(self, *args: Any, **kwargs: Any) -> StoppingCriteriaList:
        criteria = super()._get_stopping_criteria(*args, **kwargs)
        for criterion in criteria:
            if isinstance(criterion, MaxLengthCriteria):
                criterion.max_position_embeddings = None  # nor is there cause to warn of passing it
        return criteria

    def _prepare_position_ids_for_generation(self, inputs_tensor: Tensor, model_kwargs: dict[str, Any]) -> None:
        """The cache counts each row's positions."""

    def create_masks_for_generate(
        self, attention_mask: Tensor | None, inputs_embeds: Tensor, **_: Any
    ) -> Tensor | None:
        """Only the new columns matter, and a compiled step needs them in a fixed shape."""
        if attention_mask is None:
            return None
        return attention_mask[:, -inputs_embeds.shape[1] :].clone(memory_format=torch.contiguous_format)

    def _prepare_cache_for_generation(
        self,
        generation_config: GenerationConfig,
        model_kwargs: dict[str, Any],
        generation_mode: GenerationMode,
        batch_size: int,
        max_cache_length: int,
    ) -> None:
        drafts = generation_mode == GenerationMode.ASSISTED_GENERATION or generation_config.is_assistant
        if drafts and self.config.has_block_options:
            raise ValueError("a model with block options cannot take rejected tokens back, as drafted decoding must")
        if (kind := generation_config.cache_implementation) not in (None, "dynamic", "static"):
            raise ValueError(f"Norn has its own cache of fixed size, so cache_implementation={kind!r} does not apply")
        given = model_kwargs.get("cache")
        if generation_config.use_cache is False:
            if given is not None:
                raise ValueError("generate was given a cache and use_cache=False; pass use_cache=True")
            if not (generation_config.recall or generation_config.skim):
                return
            generation_config.use_cache = True  # the archive is in the cache, and the tokens are the same
        fixed = kind == "static" or generation_config.compile_config is not None
        fixed = fixed or getattr(given, "is_compileable", False)
        cache = model_kwargs["cache"] = as_norn_cache(given)
        cache._is_user_defined, cache.is_compileable = given is not None, fixed and not drafts
        if generation_config.is_assistant:
            cache.activate_past_recording()
        if (copies := _copies(generation_config)) > 1 and cache.batch_size == batch_size:
            cache.batch_repeat_interleave(copies)

    def _valid_auto_compile_criteria(self, model_kwargs: dict[str, Any], generation_config: GenerationConfig) -> bool:
        """transformers would not compile an NF4 model, though bitsandbytes' 4-bit layers do compile."""
        judged: Any = self
        if getattr(self, "is_loaded_in_4bit", False):
            judged = SimpleNamespace(
                device=self.device, config=self.config, hf_device_map=getattr(self, "hf_device_map", {})
            )
        return GenerationMixin._valid_auto_compile_criteria(judged, model_kwargs, generation_config)

    def _sample(
        self,
        input_ids: Tensor,
        stopping_criteria: StoppingCriteriaList,
        generation_config: GenerationConfig,
        **kwargs: Any,
    ) -> Any:
        """A row that ends early is fed padding, which no later mask could take out of a cache that is kept."""
        cache, rows = kwargs.get("cache"), len(input_ids)
        if _is_kept(cache, generation_config) and rows > 1 and generation_config.eos_token_id is not None:
            kwargs["running"] = input_ids.new_ones(rows, dtype=torch.bool)
            stopping_criteria = _RecordedStops(stopping_criteria, kwargs["running"])
            if kwargs["attention_mask"] is None:
                kwargs["attention_mask"] = input_ids.new_ones(rows, generation_config._mask_length)
        return self._decode(
            super()._sample, input_ids, generation_config, stopping_criteria=stopping_criteria, **kwargs
        )

    def _beam_search(self, input_ids: Tensor, generation_config: GenerationConfig, **kwargs: Any) -> Any:
        return self._decode(super()._beam_search, input_ids, generation_config, **kwargs)

    def _assisted_decoding(self, input_ids: Tensor, generation_config: GenerationConfig, **kwargs: Any) -> Any:
        """transformers reads the prompt together with the first draft. Here it is read first, so that it can recall."""

        def verify_drafts(input_ids: Tensor, generation_config: GenerationConfig, **kwargs: Any) -> Any:
            named = inspect.signature(GenerationMixin._assisted_decoding).parameters
            model_kwargs = {name: value for name, value in kwargs.items() if name not in named}
            if model_kwargs.get("inputs_embeds") is not None:
                raise ValueError("drafted decoding continues input_ids, and cannot start from inputs_embeds")
            model = _Prefilled(self, self._prefill(input_ids, generation_config, model_kwargs))
            kwargs.pop("pixel_values", None)
            try:
                return GenerationMixin._assisted_decoding(
                    model, input_ids, generation_config=generation_config, **kwargs
                )
            finally:
                kwargs["cache"].stop_past_recording()

        return self._decode(verify_drafts, input_ids, generation_config, **kwargs)

    def _decode(self, method: Callable[..., Any], input_ids: Tensor, settings: GenerationConfig, **kwargs: Any) -> Any:
        """After a recall the cache holds what was re-read. It goes back to the prompt's state, and reads the reply."""
        cache, recalled = kwargs.get("cache"), _Recalled()
        settings._recalled = recalled
        try:
            output = method(input_ids, generation_config=settings, **kwargs)
            if cache is not None and recalled.prompt_state is not None:
                replies = [archive.ids().tolist() for archive in cache.archives]
                steps = cache.get_seq_length() - recalled.reply_starts_at
        finally:
            if cache is not None and recalled.prompt_state is not None:
                cache.become(recalled.prompt_state)
        if recalled.prompt_state is not None and steps:
            self(*pad_left(replies, self.device, width=steps), cache=cache, logits_to_keep=1)
        if settings.return_dict_in_generate:
            rows = len(input_ids) // _copies(settings)
            each = recalled.sources[:: _copies(settings)] or [[] for _ in range(rows)]
            output["sources"] = [sources for sources in each for _ in range(settings.num_return_sequences)]
        return output

    def _update_model_kwargs_for_generation(self, *args: Any, **kwargs: Any) -> dict[str, Any]:
        model_kwargs = super()._update_model_kwargs_for_generation(*args, **kwargs)
        if (cache := model_kwargs.get("cache")) is not None and cache.is_compileable:
            self.get_decoder().index_archives(cache)  # a compiled step cannot
        if "running" in model_kwargs:
            model_kwargs["attention_mask"][:, -1] = model_kwargs["running"]
        return model_kwargs

    def _prefill(
        self,
        input_ids: Tensor,
        generation_config: GenerationConfig,
        model_kwargs: dict[str, Any],
        is_first_iteration: bool = True,
    ) -> Any:
        """Reads what the cache has not seen. `forward` does the chunking, and the prompt is never compiled."""
        cache: Any = model_kwargs.get("cache")  # None only with use_cache=False
        mask, embeds = model_kwargs.get("attention_mask"), model_kwargs.get("inputs_embeds")
        given = (input_ids if embeds is None else embeds).shape[1]
        total = getattr(generation_config, "_mask_length", given) if mask is None else mask.shape[1]
        seen = 0 if cache is None else cache.get_seq_length()
        unseen = given - seen if total == given else given
        if unseen < 1:
            raise ValueError(
                f"the cache has read {seen} tokens and generate was given {given}: pass the whole sequence, "
                "with at least one token that the cache has not read"
            )
        if seen and unseen == 1 and not generation_config.is_assistant:  # `forward` would take it for a reply's step
            cache.check_origin(origin_of(self.get_decoder()))
            if (fast := self.get_decoder().fast_decoder) is not None:
                fast.forget()
        if seen and total == given and embeds is None:
            _check_continues(cache, input_ids[:, :seen], mask, generation_config)
        copies = _copies(generation_config)
        if (pictures := model_kwargs.get("pixel_values")) is not None and embeds is None:
            model_kwargs["pixel_values"] = self._unseen_pictures(pictures, input_ids[::copies], unseen, copies)
        inputs = self.prepare_inputs_for_generation(
            input_ids, next_sequence_length=unseen, is_first_iteration=True, **model_kwargs
        )
        if mask is not None:
            _move_padding_left(inputs, mask[:, -unseen:])
        if generation_config.skim and embeds is None:
            inputs["skimmed"] = skim_mask(self.get_decoder(), cache, inputs["input_ids"], inputs.get("attention_mask"))
        outputs = self(**inputs, prefill_chunk_size=generation_config.prefill_chunk_size, return_dict=True)
        if generation_config.recall and hasattr(generation_config, "_recalled"):
            self._recall(cache, outputs, generation_config)
        if cache is not None and cache.is_compileable:
            for tensor in cache.updated_in_place():
                torch._dynamo.mark_static_address(tensor, guard=False)  # lets a CUDA graph update it in place
        return outputs

    def _recall(self, cache: NornCache, outputs: Any, settings: GenerationConfig) -> None:
        """Re-reads in each row that has something to recall, and gives that row's new logits to `outputs`."""
        recollections = recall_rows(self.get_decoder(), cache)
        if not any(recollections):
            return
        recalled = settings._recalled
        recalled.sources = [each.sources if each else [] for each in recollections]
        recalled.prompt_state = cache.clone() if _is_kept(cache, settings) else None
        hidden = reread(self.get_decoder(), cache, recollections)
        recalled.reply_starts_at = cache.get_seq_length()
        rows = [row for row, each in enumerate(recollections) if each]
        outputs.logits[rows, -1:] = self.lm_head(hidden[rows]).to(outputs.logits)

    def _expand_inputs_for_generation(self, *args: Any, pixel_values: Tensor | None = None, **kwargs: Any) -> Any:
        """A row may have any number of pictures, so `_unseen_pictures` copies them for its beams."""
        input_ids, model_kwargs = super()._expand_inputs_for_generation(*args, **kwargs)
        return input_ids, model_kwargs if pixel_values is None else {**model_kwargs, "pixel_values": pixel_values}

    def _unseen_pictures(self, pictures: Tensor, input_ids: Tensor, unseen: int, copies: int) -> Tensor | None:
        """Those of each row's last `unseen` tokens, once a copy. The caller may give only these, or all of them."""
        if (vision := self.get_decoder().vision) is None:
            return pictures  # for `forward` to refuse
        placeholders, size = input_ids == vision.image_token_id, vision.tokens_per_picture
        given = new = placeholders[:, -unseen:].sum(1)
        if new.sum() != len(pictures) * size:
            given = placeholders.sum(1)
        vision.check_count(int(given.sum()), len(pictures))
        if (new % size).any():
            raise ValueError("a row or its cache ends inside a picture; a picture's placeholders are read in one call")
        rows = zip(pictures.split((given // size).tolist()), (new // size).tolist(), strict=True)
        chosen = torch.cat([row[len(row) - count :] for row, count in rows for _ in range(copies)])
        return chosen if len(chosen) else None


def _copies(settings: GenerationConfig) -> int:
    """Rows for each prompt."""
    return max(settings.num_beams, settings.num_return_sequences)


def _is_kept(cache: NornCache | None, settings: GenerationConfig) -> bool:
    return cache is not None and (cache._is_user_defined or settings.return_dict_in_generate)


def _check_continues(cache: NornCache, seen: Tensor, mask: Tensor | None, settings: GenerationConfig) -> None:
    """Refuses a sequence whose first columns, `seen`, are not the tokens that the cache has read."""
    if len(seen) != cache.batch_size:
        return  # for `forward` to refuse
    ends = [
        token.view(-1).cpu() for token in (settings._pad_token_tensor, settings._eos_token_tensor) if token is not None
    ]
    for row, archive in enumerate(cache.archives):
        ids, columns = seen[row].cpu().numpy(), np.arange(seen.shape[1])
        if mask is not None:
            columns = columns[mask[row, : len(ids)].bool().cpu().numpy()]
        if len(columns) > archive.length and ends:  # the mask need not mark the padding after a reply that ended early
            is_end = np.isin(ids[columns], torch.cat(ends))
            columns = columns[~((ids[columns] == int(ends[0][0])) & np.append(True, is_end[:-1]))]
        if (place := archive.first_difference(ids[columns])) is not None:
            where = f"at token {np.append(columns, len(ids))[place]}" if place >= 0 else f"before token {archive.first}"
            raise ValueError(
                f"row {row} differs {where} from what the cache has read: pass the whole sequence, "
                "or a mask that also covers the cache's tokens"
            )


def _move_padding_left(inputs: dict[str, Any], mask: Tensor) -> None:
    """`generate` continues from the last column, so that must be a real token in every row."""
    if mask[:, -1].all():
        return
    order = mask.byte().argsort(dim=1, stable=True)
    inputs["attention_mask"] = mask
    for name in ("input_ids", "inputs_embeds", "position_ids", "attention_mask"):
        if (tensor := inputs.get(name)) is not None:
            index = order.to(tensor.device)
            inputs[name] = tensor.take_along_dim(index[..., None] if tensor.ndim == 3 else index, 1)


def as_norn_cache(cache: Any) -> NornCache:
    """The given cache, or a new one."""
    if cache is None:
        return NornCache()
    # Not isinstance: a folder's remote code and the installed package each define the class.
    if type(cache).__name__ != NornCache.__name__:
        if not isinstance(cache, Cache) or cache.get_seq_length():
            raise TypeError(f"Norn keeps its state in a NornCache, and cannot continue from a {type(cache).__name__}")
        # Scripts written for Llama pass an empty DynamicCache, and expect that very object to hold the state after.
        cache.__class__ = NornCache
        cache.reset()
    return cache
