"""What `generate` must do differently for a cache of fixed size."""

from typing import Any

import torch
from torch import Tensor
from transformers import Cache, GenerationConfig, GenerationMixin
from transformers.generation import GenerationMode

from .cache_norn import NornCache

NO_ROLLBACK = (
    "assisted and prompt-lookup decoding must take rejected tokens back, which a NornCache cannot do; "
    "call generate without assistant_model and prompt_lookup_num_tokens"
)


class NornGenerationMixin(GenerationMixin):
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
        if generation_mode == GenerationMode.ASSISTED_GENERATION or generation_config.is_assistant:
            raise ValueError(NO_ROLLBACK)
        if (kind := generation_config.cache_implementation) not in (None, "dynamic", "static"):
            raise ValueError(f"Norn has its own cache of fixed size, so cache_implementation={kind!r} does not apply")
        given = model_kwargs.get("cache")
        if generation_config.use_cache is False:
            if given is not None:
                raise ValueError("generate was given a cache and use_cache=False; pass use_cache=True")
            return
        cache = model_kwargs["cache"] = as_norn_cache(given)
        cache._is_user_defined = given is not None
        cache.is_compileable = kind == "static" or generation_config.compile_config is not None
        copies = max(generation_config.num_beams, generation_config.num_return_sequences)
        if copies > 1 and cache.batch_size == batch_size:
            cache.batch_repeat_interleave(copies)

    def _prefill(
        self,
        input_ids: Tensor,
        generation_config: GenerationConfig,
        model_kwargs: dict[str, Any],
        is_first_iteration: bool = True,
    ) -> Any:
        """Reads what the cache has not seen. `forward` does the chunking, and the prompt is never compiled."""
        cache, mask, embeds = (model_kwargs.get(name) for name in ("cache", "attention_mask", "inputs_embeds"))
        given = (input_ids if embeds is None else embeds).shape[1]
        total = getattr(generation_config, "_mask_length", given) if mask is None else mask.shape[1]
        seen = 0 if cache is None else cache.get_seq_length()
        unseen = given - seen if total == given else given
        if unseen < 1:
            raise ValueError(
                f"the cache has read {seen} tokens and generate was given {given}: pass the whole sequence, "
                "with at least one token that the cache has not read"
            )
        inputs = self.prepare_inputs_for_generation(
            input_ids, next_sequence_length=unseen, is_first_iteration=True, **model_kwargs
        )
        if mask is not None:
            _move_padding_left(inputs, mask[:, -unseen:])
        outputs = self(**inputs, prefill_chunk_size=generation_config.prefill_chunk_size, return_dict=True)
        if cache is not None and cache.is_compileable:
            for tensor in (*cache.tensors().values(), cache.columns):
                torch._dynamo.mark_static_address(tensor, guard=False)  # lets a CUDA graph update it in place
        return outputs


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
