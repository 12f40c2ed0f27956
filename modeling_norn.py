"""Norn: a Llama-style decoder whose state does not grow.

Every layer attends to a window and to a bank of older tokens (attention_norn.py). Some layers also read a
holographic memory (titans_hrr_layer.py). Modules hold weights only; all state is in a NornCache.
"""

from itertools import pairwise
from typing import Any

import torch
from torch import Tensor, nn
from transformers import initialization as init
from transformers.activations import ACT2FN
from transformers.modeling_layers import GenericForSequenceClassification, GradientCheckpointingLayer
from transformers.modeling_outputs import BaseModelOutputWithPast, CausalLMOutputWithPast
from transformers.modeling_utils import slice_logits_to_keep
from transformers.utils import can_return_tuple
from transformers.utils.deprecation import deprecate_kwarg

from .attention_norn import NornAttention, NornRMSNorm
from .cache_norn import LayerState, NornCache
from .configuration_norn import NornConfig
from .generation_norn import NornGenerationMixin, as_norn_cache
from .hub_norn import NornHubMixin
from .identity_norn import origin_of
from .linear_norn import linear
from .memories_norn import MEMORIES
from .positions_norn import Layout, NornRotary, find_system_turn, keep_longer, locate_tokens, plan_layout
from .scorer_norn import SlotScorer
from .trace_norn import trace_memory

PREFILL_CHUNK = 1024  # tokens a row that a long prompt is read in

accepts_past_key_values = deprecate_kwarg("past_key_values", "6.0.0", new_name="cache")


class NornMLP(nn.Module):
    def __init__(self, config: NornConfig) -> None:
        super().__init__()
        self.gate_proj = nn.Linear(config.hidden_size, config.intermediate_size, bias=config.mlp_bias)
        self.up_proj = nn.Linear(config.hidden_size, config.intermediate_size, bias=config.mlp_bias)
        self.down_proj = nn.Linear(config.intermediate_size, config.hidden_size, bias=config.mlp_bias)
        self.act_fn = ACT2FN[config.hidden_act]

    def forward(self, x: Tensor) -> Tensor:
        return linear(self.down_proj, self.act_fn(linear(self.gate_proj, x)) * linear(self.up_proj, x))


class NornBlock(GradientCheckpointingLayer):
    def __init__(self, config: NornConfig, index: int) -> None:
        super().__init__()
        self.input_layernorm = NornRMSNorm(config.hidden_size, config.rms_norm_eps)
        self.self_attn = NornAttention(config, index) if config.sliding_window else None
        kinds = (config.memory_type, config.second_memory_type) if index in config.memory_layers else (None, None)
        self.memory, self.second_memory = (MEMORIES[kind](config) if kind else None for kind in kinds)
        self.post_attention_layernorm = NornRMSNorm(config.hidden_size, config.rms_norm_eps)
        self.mlp = NornMLP(config)

    def forward(self, hidden: Tensor, layout: Layout, state: LayerState | None) -> tuple[Tensor, LayerState]:
        entries, remarks, memory, second_memory = state or LayerState()
        x = self.input_layernorm(hidden)
        if self.self_attn is not None:
            attended, entries, remarks = self.self_attn(x, layout, entries, remarks)
            hidden = hidden + attended
        if self.memory is not None:
            hidden, memory = _add_recall(hidden, self.memory, x, layout, memory)
        if self.second_memory is not None:
            hidden, second_memory = _add_recall(hidden, self.second_memory, hidden, layout, second_memory)
        hidden = hidden + self.mlp(self.post_attention_layernorm(hidden))
        return hidden, LayerState(entries, remarks, memory, second_memory)


def _add_recall(hidden: Tensor, memory: nn.Module, x: Tensor, layout: Layout, state: Any) -> tuple[Tensor, Any]:
    recalled, state = memory(x, state, layout.mask, layout.starts, in_place=layout.in_place, silent=layout.faded_out)
    return hidden + (recalled if layout.fade_in is None else recalled * layout.fade_in), state


class NornPreTrainedModel(NornHubMixin):
    config: NornConfig
    base_model_prefix = "model"
    supports_gradient_checkpointing = True
    _no_split_modules = ["NornBlock"]
    _keep_in_fp32_modules = ["gates", "scorer"]
    _keep_in_fp32_modules_strict = ["gates", "scorer"]
    _keys_to_ignore_on_load_unexpected = [r"\.scorer\.", r"\.memory\."]  # either can be turned off when loading
    _supports_sdpa = True
    _can_compile_fullgraph = True

    def _initialize_weights(self, module: nn.Module, is_custom_code: bool = False) -> None:
        # For custom code transformers would skip a memory, whose weights all belong to its children.
        super()._initialize_weights(module, is_custom_code=False)

    @torch.no_grad()
    def _init_weights(self, module: nn.Module) -> None:
        if isinstance(module, (SlotScorer, *MEMORIES.values())):
            module.reset_parameters()
        elif isinstance(module, NornRotary):
            init.copy_(module.steps, module.frequencies()[0])
        else:
            super()._init_weights(module)


class NornModel(NornPreTrainedModel):
    def __init__(self, config: NornConfig) -> None:
        config.check()
        super().__init__(config)
        self.embed_tokens = nn.Embedding(config.vocab_size, config.hidden_size, config.pad_token_id)
        self.layers = nn.ModuleList(NornBlock(config, index) for index in range(config.num_hidden_layers))
        self.norm = NornRMSNorm(config.hidden_size, config.rms_norm_eps)
        self.rotary_emb = NornRotary(config)
        self.vision = None
        if config.vision_config is not None:
            from .vision_encoder import NornVision

            self.vision = NornVision(config)
        self.gradient_checkpointing = False
        self.post_init()

    def embed(self, input_ids: Tensor | None, pixel_values: Tensor | None = None) -> tuple[Tensor, Tensor | None]:
        """Token embeddings, with each picture's in place of its placeholders, and where those are."""
        if pixel_values is not None and self.vision is None:
            raise ValueError("this model reads no pictures; `norn convert --vision` makes one that does")
        if input_ids is None:
            raise ValueError("pixel_values need input_ids, whose placeholders say where the pictures stand")
        embeds = self.embed_tokens(input_ids)
        if self.vision is not None:
            embeds = self.vision.place(embeds, input_ids, pixel_values)
        return embeds, None if pixel_values is None else input_ids == self.config.image_token_id

    @accepts_past_key_values
    @can_return_tuple
    def forward(
        self,
        input_ids: Tensor | None = None,
        attention_mask: Tensor | None = None,
        position_ids: Tensor | None = None,
        cache: NornCache | None = None,
        inputs_embeds: Tensor | None = None,
        use_cache: bool | None = None,
        output_hidden_states: bool | None = None,
        output_attentions: bool | None = None,
        pixel_values: Tensor | None = None,
        pictured: Tensor | None = None,
        **kwargs: Any,
    ) -> BaseModelOutputWithPast:
        """A 0 in `attention_mask` skips a token, and a 0 in `position_ids` starts a new document.

        `pictured` [B, T] marks the `inputs_embeds` that come from pictures, which are kept longer than text.
        """
        if (input_ids is None) == (inputs_embeds is None):
            raise ValueError("pass exactly one of input_ids and inputs_embeds")
        if output_attentions:
            raise ValueError("Norn's fused attention has no weights to return; see cache.kept_positions(layer)")
        if output_hidden_states is None:
            output_hidden_states = self.config.output_hidden_states
        returns_cache = _returns_cache(self.config, cache, use_cache)

        hidden: Any = inputs_embeds
        if hidden is None or pixel_values is not None:
            hidden, pictured = self.embed(input_ids, pixel_values)
        cache = self._ready_cache(cache, hidden)
        layout = self._advance(cache, input_ids, hidden, attention_mask, position_ids)
        if pictured is not None:
            layout = keep_longer(layout, pictured, self.config.num_slots)
        states: list[Any] = cache.layers or [None for _ in self.layers]
        hidden_states = []
        for index, layer in enumerate(self.layers):
            if output_hidden_states:
                hidden_states.append(hidden)
            hidden, state = layer(hidden, layout, states[index])
            states[index] = state if returns_cache else None
        cache.layers = states
        hidden = self.norm(hidden)
        return BaseModelOutputWithPast(
            last_hidden_state=hidden,
            cache=cache if returns_cache else None,
            hidden_states=(*hidden_states, hidden) if output_hidden_states else None,
        )

    def _ready_cache(self, given: NornCache | None, hidden: Tensor) -> NornCache:
        cache = as_norn_cache(given)
        if not cache.layers:
            cache.begin(origin_of(self), len(hidden), len(self.layers), hidden.device)
        elif cache.unchecked:
            cache.adopt(origin_of(self), hidden.device, hidden.dtype)
        if cache.batch_size != len(hidden):
            raise ValueError(f"the cache has {cache.batch_size} rows and the input has {len(hidden)}")
        if not (torch.compiler.is_compiling() or torch.is_inference_mode_enabled()):
            cache.leave_inference_mode()
        return cache

    def _advance(
        self, cache: NornCache, ids: Tensor | None, hidden: Tensor, mask: Tensor | None, position_ids: Tensor | None
    ) -> Layout:
        """Places the new tokens after those the cache has read, and moves its counters past them."""
        rows, length, _ = hidden.shape
        if length == 0:
            raise ValueError("the input has no tokens")
        if mask is not None:
            if mask.ndim != 2 or mask.shape[1] < length:
                raise ValueError(f"attention_mask must be [rows, at least {length} tokens], not {list(mask.shape)}")
            mask = mask[:, -length:].to(hidden.device, torch.bool)
        starts = None
        if position_ids is not None:
            starts = (position_ids.to(hidden.device) == 0).expand(rows, length)
            starts = starts if mask is None else starts & mask
            if length == 1 and not torch.compiler.is_compiling() and not starts.any():
                starts = None
        tokens = locate_tokens(cache.positions[:, 0], length, mask, starts, fresh=not cache.layers)
        system = None
        if self.config.system_start_ids and self.config.num_slots:
            ids = self._marker_ids(hidden) if ids is None else ids.to(hidden.device)
            system, closed = find_system_turn(self.config, ids, tokens, cache.system_closed)
            cache.system_closed.copy_(closed)
        cache.positions.copy_(tokens.before[:, -1:])
        cache.columns.add_(length)
        step = length == 1 and starts is None and not torch.is_grad_enabled()
        return plan_layout(self.rotary_emb, tokens, system, hidden.dtype, step)

    @torch.no_grad()
    def _marker_ids(self, embeds: Tensor) -> Tensor:
        """The ids of the tokens that mark a system turn, recognised by their embeddings; -1 elsewhere."""
        ids = torch.full(embeds.shape[:2], -1, device=embeds.device)
        for marker in {*(self.config.system_start_ids or ()), self.config.system_end_id} - {None}:
            token = ids.new_tensor([marker])
            ids = token.where((embeds == self.embed_tokens(token).to(embeds)).all(-1), ids)
        return ids


class NornForCausalLM(NornPreTrainedModel, NornGenerationMixin):
    _tied_weights_keys = {"lm_head.weight": "model.embed_tokens.weight"}
    trace_memory = trace_memory

    def __init__(self, config: NornConfig) -> None:
        super().__init__(config)
        self.model = NornModel(config)
        self.lm_head = nn.Linear(config.hidden_size, config.vocab_size, bias=False)
        self.post_init()

    @accepts_past_key_values
    @can_return_tuple
    def forward(
        self,
        input_ids: Tensor | None = None,
        attention_mask: Tensor | None = None,
        position_ids: Tensor | None = None,
        cache: NornCache | None = None,
        inputs_embeds: Tensor | None = None,
        labels: Tensor | None = None,
        use_cache: bool | None = None,
        logits_to_keep: int | Tensor = 0,
        prefill_chunk_size: int | None = None,
        pixel_values: Tensor | None = None,
        pictured: Tensor | None = None,
        **kwargs: Any,
    ) -> CausalLMOutputWithPast:
        """When only the last logits are wanted, as in `generate`, a long input is read in chunks and in flat memory."""
        if pixel_values is not None:  # first, since a picture may straddle two chunks
            (inputs_embeds, pictured), input_ids = self.model.embed(input_ids, pixel_values), None
        inputs = {
            "input_ids": input_ids,
            "inputs_embeds": inputs_embeds,
            "attention_mask": attention_mask,
            "position_ids": position_ids,
            "pictured": pictured,
        }
        wants_everything = kwargs.get("output_hidden_states") or self.config.output_hidden_states
        returns_cache = _returns_cache(self.config, cache, use_cache)
        reads_whole = self.config.full_prefill and not (cache and cache.layers)
        if isinstance(logits_to_keep, int) and logits_to_keep and not (wants_everything or reads_whole):
            *early, inputs = _split(inputs, prefill_chunk_size or PREFILL_CHUNK, logits_to_keep)
            for chunk in early:
                cache = self.model(**chunk, cache=cache, use_cache=True, return_dict=True).cache
        outputs = self.model(**inputs, cache=cache, use_cache=use_cache, return_dict=True, **kwargs)

        hidden = slice_logits_to_keep(outputs.last_hidden_state, logits_to_keep)
        logits = linear(self.lm_head, hidden)
        loss = None
        if labels is not None:
            if position_ids is not None:  # one packed document does not predict the next
                labels = labels.masked_fill(position_ids.to(labels.device) == 0, -100)
            loss = self.loss_function(logits=logits, labels=labels, vocab_size=self.config.vocab_size, **kwargs)
        return CausalLMOutputWithPast(
            loss=loss,
            logits=logits,
            cache=outputs.cache if returns_cache else None,
            hidden_states=outputs.hidden_states,
        )


def _returns_cache(config: NornConfig, given: NornCache | None, use_cache: bool | None) -> bool:
    return given is not None or (config.use_cache if use_cache is None else use_cache)


def _split(inputs: dict[str, Tensor | None], size: int, last_at_least: int) -> list[dict[str, Tensor | None]]:
    if size < 1:
        raise ValueError(f"prefill_chunk_size must be at least 1, not {size}")
    tokens = inputs["inputs_embeds"] if inputs["input_ids"] is None else inputs["input_ids"]
    if tokens is None or tokens.shape[1] <= max(size, last_at_least):
        return [inputs]
    # Counted from the end, since a mask may also cover the tokens that the cache has read.
    edges = [*range(-tokens.shape[1], -last_at_least + 1, size), None]
    return [
        {name: None if tensor is None else tensor[:, start:stop] for name, tensor in inputs.items()}
        for start, stop in pairwise(edges)
    ]


class NornForSequenceClassification(GenericForSequenceClassification, NornPreTrainedModel):
    def __init__(self, config: NornConfig) -> None:
        # The generic head would build its backbone through AutoModel, and ask again whether to trust this code.
        super(GenericForSequenceClassification, self).__init__(config)
        self.num_labels = config.num_labels
        self.model = NornModel(config)
        self.score = nn.Linear(config.hidden_size, config.num_labels, bias=False)
        self.post_init()


NornModel.register_for_auto_class("AutoModel")
NornForCausalLM.register_for_auto_class("AutoModelForCausalLM")
NornForSequenceClassification.register_for_auto_class("AutoModelForSequenceClassification")
