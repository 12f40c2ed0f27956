"""Norn: a Llama-style decoder whose state does not grow.

Every layer attends to a window and to a bank of older tokens (attention_norn.py). Some layers also read a memory, by
default the holographic one (titans_hrr_layer.py). The text itself is kept in an archive, from which `generate` re-reads
what a question needs (recall_norn.py). A donor's layers that have a short window or a recurrent state keep it instead.
Modules hold weights only; all state is in a NornCache.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from itertools import pairwise, zip_longest
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from transformers import initialization as init
from transformers.activations import ACT2FN
from transformers.modeling_layers import GenericForSequenceClassification, GradientCheckpointingLayer
from transformers.modeling_outputs import BaseModelOutputWithPast, CausalLMOutputWithPast
from transformers.modeling_utils import slice_logits_to_keep
from transformers.utils import can_return_tuple
from transformers.utils.deprecation import deprecate_kwarg

from .attention_norn import NornAttention, ZeroCenteredNorm, make_norm
from .borrowed_norn import borrow, read_recurrent
from .cache_norn import LayerState, NornCache, Undo
from .configuration_norn import MEMORIES, RECURRENT, NornConfig
from .decoding_norn import STEP_TOKENS, FastDecoder, enable_fast_decoding
from .generation_norn import NornGenerationMixin, as_norn_cache
from .hub_norn import NornHubMixin
from .identity_norn import origin_of
from .layout_norn import Layout, plan_layout, uncached_layout
from .linear_norn import linear
from .memory_cayley import RotationMemory, UnitaryMemory
from .memory_delta import DeltaMemory
from .memory_layer import Memory, MemoryState
from .option_critic import CriticSamplingMixin, EnergyCritic
from .option_loop import Halting, run_with_options
from .option_modules import AdapterBank, DepthRead, MixtureMLP
from .positions_norn import Call, NornRotary, host_can_read, locate_tokens, mask_and_starts
from .precision_norn import KEPT_IN_FP32
from .recall_archive import Archive
from .recall_holograms import Holograms
from .recall_transcript import Spelling
from .slots_norn import SlotScorer, find_system_turn, marker_ids
from .titans_hrr_layer import HRRMemory
from .trace_norn import trace_memory

PREFILL_CHUNK = 1024  # tokens a row that a long prompt is read in
MEMORIES.update(hrr=HRRMemory, delta=DeltaMemory, rotation=RotationMemory, unitary=UnitaryMemory)

Inputs = dict[str, Tensor | None]

accepts_past_key_values = deprecate_kwarg("past_key_values", "6.0.0", new_name="cache")


@dataclass
class NornOutput(BaseModelOutputWithPast):
    auxiliary_loss: Tensor | None = None  # [B, T]: what the block options add to each token's loss, while training


class Reading(NamedTuple):
    hidden: Tensor
    layer_inputs: list[Tensor]  # if asked for
    losses: list[Tensor]  # the block options', while training
    undo: list[Undo]  # for each token, if the cache is recording its past


class ScaledEmbedding(nn.Embedding):
    def __init__(self, *sizes: Any, scale: float) -> None:
        super().__init__(*sizes)
        self.embed_scale = scale  # peft reads this name

    def forward(self, ids: Tensor) -> Tensor:
        return super().forward(ids) * torch.tensor(self.embed_scale, dtype=self.weight.dtype)  # rounded, as the donor's


def make_embedding(config: NornConfig) -> nn.Embedding:
    kind = partial(ScaledEmbedding, scale=config.embedding_scale) if config.embedding_scale else nn.Embedding
    return kind(config.vocab_size, config.hidden_size, config.pad_token_id)


class NornMLP(nn.Module):
    def __init__(self, config: NornConfig) -> None:
        super().__init__()
        self.is_fused = config.fused_projections
        if self.is_fused:
            self.gate_up_proj = nn.Linear(config.hidden_size, 2 * config.intermediate_size, bias=config.mlp_bias)
        else:
            self.gate_proj = nn.Linear(config.hidden_size, config.intermediate_size, bias=config.mlp_bias)
            self.up_proj = nn.Linear(config.hidden_size, config.intermediate_size, bias=config.mlp_bias)
        self.down_proj = nn.Linear(config.intermediate_size, config.hidden_size, bias=config.mlp_bias)
        self.act_fn = ACT2FN[config.hidden_act]

    def forward(self, x: Tensor) -> Tensor:
        if self.is_fused:
            gate, up = linear(self.gate_up_proj, x, any_layout=True).chunk(2, -1)
        else:
            gate, up = linear(self.gate_proj, x, any_layout=True), linear(self.up_proj, x, any_layout=True)
        return linear(self.down_proj, self.act_fn(gate) * up, any_layout=True)


class NornBlock(GradientCheckpointingLayer):
    def __init__(self, config: NornConfig, index: int, mlp: Callable[[NornConfig], nn.Module] = NornMLP) -> None:
        super().__init__()
        self.attending, is_recurrent = config.attending(index), config.layer_kind(index) == RECURRENT
        self.has_experts, self.is_sandwiched = index in (config.expert_layers or ()), config.sandwich_norms
        self.input_layernorm = make_norm(config)
        self.self_attn = NornAttention(config, index) if config.sliding_window and not is_recurrent else None
        self.linear_attn = borrow(config, "recurrent", index) if is_recurrent else None
        kinds = (config.memory_type, config.second_memory_type) if index in config.memory_layers else (None, None)
        self.memory, self.second_memory = (MEMORIES[kind](config) if kind else None for kind in kinds)
        self.post_attention_layernorm = make_norm(config)  # on the MLP's input, or in a sandwich on attention's output
        if self.is_sandwiched:
            self.pre_feedforward_layernorm, self.post_feedforward_layernorm = make_norm(config), make_norm(config)
        self.mlp: Any = borrow(config, "experts") if self.has_experts else mlp(config)

    def forward(self, hidden: Tensor, layout: Layout, state: LayerState | None = None) -> tuple[Tensor, LayerState]:
        hidden, state = self.mix_tokens(hidden, layout, state)
        return self.feed_forward(hidden), state

    def mix_tokens(self, hidden: Tensor, layout: Layout, state: LayerState | None = None) -> tuple[Tensor, LayerState]:
        """Adds what attention and the memories read. An uncached pass has a memory only if it is given its state."""
        entries, remarks, memory, second_memory, recurrent, _ = state or LayerState()
        x, remembers = self.input_layernorm(hidden), layout.attend is None or state is not None
        attention_before: list[Any] = []
        memory_before = second_before = recurrent_before = attention_before
        if self.self_attn is not None:
            attended, entries, remarks, attention_before = self.self_attn(x, layout, entries, remarks)
            hidden = hidden + self.after_attention(attended)
        if self.linear_attn is not None:
            read, recurrent, recurrent_before = _recur(partial(read_recurrent, self.linear_attn), x, layout, recurrent)
            hidden = hidden + self.after_attention(read)
        if self.memory is not None and remembers:
            hidden, memory, memory_before = _add_read(hidden, self.memory, x, layout, memory)
        if self.second_memory is not None and remembers:
            hidden, second_memory, second_before = _add_read(hidden, self.second_memory, hidden, layout, second_memory)
        by_token = zip_longest(attention_before, (), memory_before, second_before, recurrent_before)
        before = tuple(LayerState(*parts) for parts in by_token)
        return hidden, LayerState(entries, remarks, memory, second_memory, recurrent, before)

    def after_attention(self, attended: Tensor) -> Tensor:
        return self.post_attention_layernorm(attended) if self.is_sandwiched else attended

    def before_mlp(self, hidden: Tensor) -> Tensor:
        return (self.pre_feedforward_layernorm if self.is_sandwiched else self.post_attention_layernorm)(hidden)

    def feed_forward(self, hidden: Tensor) -> Tensor:
        out = self.mlp(self.before_mlp(hidden))
        return hidden + (self.post_feedforward_layernorm(out) if self.is_sandwiched else out)


def _add_read(
    hidden: Tensor, memory: Memory, x: Tensor, layout: Layout, state: MemoryState | None
) -> tuple[Tensor, MemoryState | None, list[Any]]:
    read, state, before = _recur(partial(memory, silent=layout.faded_out), x, layout, state)
    if layout.faded_out:
        return hidden, state, before
    return hidden + (read if layout.fade_in is None else read * layout.fade_in), state, before


def _recur(
    run: Callable, x: Tensor, layout: Layout, state: MemoryState | None
) -> tuple[Any, MemoryState | None, list[Any]]:
    """What a memory or a recurrent layer reads, its new state, and its state before each token of an undoable call."""
    reads, before = [], []
    for t, part in enumerate(x.split(1, 1) if layout.undoable else [x]):
        before += [state and MemoryState(*(tensor.clone() for tensor in state))] if layout.undoable else []
        mask = layout.of_token(t).mask if layout.undoable else layout.mask
        read, state = run(part, state, mask, layout.starts, in_place=layout.in_place)
        reads.append(read)
    return reads[0] if len(reads) == 1 or not reads[0].ndim else torch.cat(reads, 1), state, before


class NornOptionBlock(NornBlock):
    """The block of a model with the depth buffer, the mixture MLP or early exit. option_loop.py runs it."""

    def __init__(self, config: NornConfig, index: int) -> None:
        depth_read = DepthRead(config, index) if config.depth_buffer and index else None
        super().__init__(config, index, MixtureMLP if config.mlp_type == "mixture" else NornMLP)
        self.depth_read, self.is_mixture = depth_read, config.mlp_type == "mixture"

    def forward(  # type: ignore[override]
        self, hidden: Tensor, layout: Layout, state: LayerState | None = None, stored: Tensor | None = None
    ) -> tuple[Tensor, LayerState, Tensor | None]:
        """`stored` is the depth buffer. Also returns the mixture's balancing loss, while training."""
        if self.depth_read is not None and stored is not None:
            hidden = hidden + self.depth_read(hidden, stored)
        hidden, state = self.mix_tokens(hidden, layout, state)
        balances = self.training and self.is_mixture
        loss = self.mlp.imbalance(self.before_mlp(hidden), layout.mask) if balances else None
        return self.feed_forward(hidden), state, loss


class NornPreTrainedModel(NornHubMixin):
    config: NornConfig
    base_model_prefix = "model"
    supports_gradient_checkpointing = True
    _no_split_modules = ["NornBlock", "NornOptionBlock"]
    _keep_in_fp32_modules = list(KEPT_IN_FP32)
    _keep_in_fp32_modules_strict = list(KEPT_IN_FP32)
    _keys_to_ignore_on_load_unexpected = [r"\.scorer\.", r"memory\.", r"holograms\.", r"spelling\."]  # if turned off
    _supports_sdpa = True
    _can_compile_fullgraph = True

    def _initialize_weights(self, module: nn.Module, is_custom_code: bool = False) -> None:
        # For custom code transformers would skip a memory, whose weights all belong to its children.
        super()._initialize_weights(module, is_custom_code=False)

    @torch.no_grad()
    def _init_weights(self, module: nn.Module) -> None:
        options = MixtureMLP, DepthRead, Halting, AdapterBank
        if isinstance(module, (ZeroCenteredNorm, SlotScorer, Memory, Holograms, Spelling, *options)):
            module.reset_parameters()
        elif isinstance(module, NornBlock) and module.has_experts:  # theirs are in no nn.Linear
            for weight in module.mlp.parameters():
                init.normal_(weight, std=self.config.initializer_range)
        elif isinstance(module, NornRotary):
            init.copy_(module.steps, module.frequencies()[0])
        else:
            super()._init_weights(module)


class NornModel(NornPreTrainedModel):
    def __init__(self, config: NornConfig) -> None:
        config.check()
        super().__init__(config)
        self.embed_tokens = make_embedding(config)
        block = NornOptionBlock if config.has_block_options else NornBlock
        self.layers = nn.ModuleList(block(config, index) for index in range(config.num_hidden_layers))
        self.norm = make_norm(config)
        self.rotary_emb = NornRotary(config)
        self.holograms = Holograms(config) if config.archive_tokens else None
        self.spelling = Spelling(config) if config.archive_tokens else None
        self.halting = Halting(config) if config.early_exit else None
        self.critic = EnergyCritic(config) if config.energy_critic else None
        self.vision = None
        if config.vision_config is not None:
            from .vision_encoder import NornVision

            self.vision = NornVision(config)
        self.gradient_checkpointing = False
        self.fast_decoder: FastDecoder | None = None
        self.post_init()

    def embed(
        self, input_ids: Tensor | None, pixel_values: Tensor | None = None, pixel_mask: Tensor | None = None
    ) -> tuple[Tensor, Tensor | None]:
        """Token embeddings, with each picture's in place of its placeholders, and where those are."""
        if pixel_values is not None and self.vision is None:
            raise ValueError("this model reads no pictures; `norn convert --vision` makes one that does")
        if input_ids is None:
            raise ValueError("pixel_values need input_ids, whose placeholders say where the pictures stand")
        embeds = self.embed_tokens(input_ids)
        if self.vision is not None:
            embeds = self.vision.place(embeds, input_ids, pixel_values, pixel_mask)
        return embeds, None if pixel_values is None else torch.as_tensor(input_ids == self.config.image_token_id)

    @torch.no_grad()
    def early_states(self, ids: np.ndarray) -> Tensor:
        """[T, hidden] after `hologram_depth` layers. The tokens are read on their own, so only they decide it."""
        opening = self.config.bos_token_id or 0  # a first token serves as attention's sink, and says nothing itself
        hidden = self.embed_tokens(torch.tensor([[opening, *ids.clip(min=0).tolist()]], device=self.device))
        positions = torch.arange(len(ids) + 1, device=hidden.device)[None]
        layouts = self.rotary_emb.for_each_layer(partial(uncached_layout, positions=positions, dtype=hidden.dtype))
        for layer, layout in zip(self.layers[: self.config.hologram_depth], layouts, strict=False):
            hidden = layer(hidden, layout)[0]
        return hidden[0, 1:]

    def write_holograms(self, ids: np.ndarray) -> bytes:
        assert self.holograms is not None
        return self.holograms.write(self.holograms(self.early_states(ids)))

    def index_archives(self, cache: NornCache) -> None:
        """Writes the holograms of the pages that have filled since the last call."""
        if self.holograms is not None:
            cache.archives = [archive.indexed(self.write_holograms) for archive in cache.archives]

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
        embedded_ids: Tensor | None = None,
        skimmed: Tensor | None = None,
        **kwargs: Any,
    ) -> NornOutput:
        """A 0 in `attention_mask` skips a token, and a 0 in `position_ids` starts a new document.

        `pictured` [B, T] marks the `inputs_embeds` that come from pictures, which are kept longer than text, and
        `embedded_ids` [B, T] are their ids, for the archive. Tokens marked in `skimmed` [B, T] go to the archive alone.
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
            hidden, pictured = self.embed(input_ids, pixel_values, kwargs.get("pixel_attention_mask"))
        cache, is_given = self._ready_cache(cache, hidden), cache is not None
        mask, starts = mask_and_starts(hidden, attention_mask, position_ids)
        cache.interrupted = True
        may_step = bool(cache.layers) and starts is None and skimmed is None and not torch.is_grad_enabled()
        if cache.past is not None and (not may_step or self.config.has_block_options):
            cache.past = []  # this call cannot be taken back, so nor can any before it
        undoable = cache.past is not None and may_step and not self.config.has_block_options
        ids = embedded_ids if input_ids is None else input_ids
        if undoable:
            archives = cache.record_each(ids, hidden.shape[1], mask)
        elif returns_cache:
            cache.record(ids, hidden.shape[1], mask, starts)
        if returns_cache and pictured is not None and self.config.archive_picture_bytes:
            cache.keep_pictures(hidden, pictured, mask)
        if is_given and not (self.training or torch.compiler.is_compiling()):  # otherwise recall does it
            self.index_archives(cache)
        if skimmed is not None:
            mask = ~skimmed.to(hidden.device) if mask is None else mask & ~skimmed.to(hidden.device)
            if cache.layers and not mask.any():
                cache.interrupted = False
                return NornOutput(last_hidden_state=torch.zeros_like(hidden), cache=cache)

        ids = None
        if self.config.system_start_ids and self.config.num_slots:
            ids = (
                marker_ids(self.config, self.embed_tokens, hidden) if input_ids is None else input_ids.to(hidden.device)
            )
        call, fast = Call(hidden, ids, mask, starts, pictured), self.fast_decoder_now()
        if fast is not None and may_step and (undoable or hidden.shape[1] == 1) and not output_hidden_states:
            parts = (call.of_tokens(slice(at, at + STEP_TOKENS)) for at in range(0, hidden.shape[1], STEP_TOKENS))
            readings = [fast.read(self, part, cache, undoable, hidden.shape[1] <= STEP_TOKENS) for part in parts]
            undo = [token for each in readings for token in each.undo]
            reading = Reading(torch.cat([each.hidden for each in readings], 1), [], [], undo)
        else:
            if fast is not None:
                fast.forget()
            reading = self.read(call, cache, undoable, returns_cache, output_hidden_states)
        if undoable and cache.past is not None:
            cache.past += zip(archives, reading.undo, strict=True)
        cache.interrupted = False
        hidden, losses = reading.hidden, reading.losses
        if self.critic is not None and self.training:
            losses.append(self.critic.loss(hidden))
        return NornOutput(
            last_hidden_state=hidden,
            cache=cache if returns_cache else None,
            hidden_states=(*reading.layer_inputs, hidden) if output_hidden_states else None,
            auxiliary_loss=torch.stack([loss.to(hidden.device) for loss in losses]).sum(0) if losses else None,
        )

    def fast_decoder_now(self) -> FastDecoder | None:
        """None also where the caller wants gradients, autocast or a compiler of its own."""
        if self.fast_decoder is None or self.training or torch.is_grad_enabled() or torch.compiler.is_compiling():
            return None
        return None if torch.is_autocast_enabled("cpu") or torch.is_autocast_enabled("cuda") else self.fast_decoder

    def read(
        self,
        call: Call,
        cache: NornCache,
        undoable: bool = False,
        keeps_states: bool = True,
        keeps_inputs: bool = False,
        blocks: Callable[[Tensor, list[Layout]], list[Callable]] | None = None,
        planner: Callable[..., Layout] = plan_layout,
    ) -> Reading:
        """The device's part of `forward`, which a CUDA graph can capture. `blocks` gives stand-ins for the layers."""
        hidden, length = call.hidden, call.hidden.shape[1]
        tokens = locate_tokens(cache.positions[:, 0], length, call.mask, call.starts, fresh=not cache.layers)
        tokens = tokens._replace(pictured=call.pictured, uniform=blocks is not None)
        closed = cache.system_closed[:, None].repeat(1, length)
        if call.ids is not None and not (call.starts is None and host_can_read(closed) and closed.all()):
            system, closed = find_system_turn(self.config, call.ids, tokens, cache.system_closed)
            tokens = tokens._replace(system=system)
            cache.system_closed.copy_(closed[:, -1])
        if self.config.has_block_options:
            hidden, layer_inputs, losses = run_with_options(self, hidden, tokens, cache, keeps_states, keeps_inputs)
            return Reading(self.norm(hidden), layer_inputs, losses, [])

        plan = partial(planner, tokens=tokens, dtype=hidden.dtype, step=tokens.is_step or undoable, undoable=undoable)
        layouts = self.rotary_emb.for_each_layer(plan)
        cache.positions.copy_(tokens.before[:, -1:])
        states, layer_inputs, before = cache.layer_states(), [], []
        layers: Any = self.layers if blocks is None else blocks(hidden, layouts)
        for index, layer in enumerate(layers):
            layer_inputs += [hidden] if keeps_inputs else []
            hidden, state = layer(hidden, layouts[index], states[index])
            before.append(state.before)
            states[index] = (state._replace(before=()) if undoable else state) if keeps_states else None
        cache.layers = states
        by_token = enumerate(zip(*before, strict=True))
        undo = [Undo(tokens.before[:, t : t + 1], closed[:, t], list(parts)) for t, parts in by_token]
        return Reading(self.norm(hidden), layer_inputs, [], undo)

    def _ready_cache(self, given: NornCache | None, hidden: Tensor) -> NornCache:
        cache = as_norn_cache(given)
        cache.check_whole()
        if not cache.layers:
            archive = Archive(self.config.archive_tokens, picture_capacity=self.config.archive_picture_bytes)
            cache.begin(origin_of(self), len(hidden), len(self.layers), archive, hidden.device)
        elif cache.unchecked:
            cache.adopt(origin_of(self), hidden.device, hidden.dtype)
        elif hidden.shape[1] > 1 and cache.past is None and not torch.compiler.is_compiling():  # too slow for a reply
            cache.check_origin(origin_of(self))
        if cache.batch_size != len(hidden):
            raise ValueError(f"the cache has {cache.batch_size} rows and the input has {len(hidden)}")
        if not (torch.compiler.is_compiling() or torch.is_inference_mode_enabled()):
            cache.leave_inference_mode()
        return cache


class NornForCausalLM(NornPreTrainedModel, CriticSamplingMixin, NornGenerationMixin):
    _tied_weights_keys = {"lm_head.weight": "model.embed_tokens.weight"}
    trace_memory = trace_memory
    enable_fast_decoding = enable_fast_decoding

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
        pixel_attention_mask: Tensor | None = None,
        pictured: Tensor | None = None,
        skimmed: Tensor | None = None,
        **kwargs: Any,
    ) -> CausalLMOutputWithPast:
        """When only the last logits are wanted, as in `generate`, a long input is read in chunks and in flat memory."""
        embedded_ids = None
        if pixel_values is not None:  # first, since a picture may straddle two chunks
            inputs_embeds, pictured = self.model.embed(input_ids, pixel_values, pixel_attention_mask)
            embedded_ids, input_ids = input_ids, None
        inputs = {
            "input_ids": input_ids,
            "inputs_embeds": inputs_embeds,
            "attention_mask": attention_mask,
            "position_ids": position_ids,
            "pictured": pictured,
            "embedded_ids": embedded_ids,
            "skimmed": skimmed,
        }
        wants_everything = kwargs.get("output_hidden_states") or self.config.output_hidden_states
        returns_cache = _returns_cache(self.config, cache, use_cache)
        reads_whole = self.config.full_prefill and not (cache and cache.layers)
        if isinstance(logits_to_keep, int) and logits_to_keep and not (wants_everything or reads_whole):
            *early, inputs = _split_inputs(inputs, prefill_chunk_size or PREFILL_CHUNK, logits_to_keep)
            for chunk in early:
                cache = self.model(**chunk, cache=cache, use_cache=True, return_dict=True).cache
        outputs = self.model(**inputs, cache=cache, use_cache=use_cache, return_dict=True, **kwargs)

        hidden = slice_logits_to_keep(outputs.last_hidden_state, logits_to_keep)
        fast = self.model.fast_decoder_now()
        logits = linear(self.lm_head, hidden) if fast is None else fast.project(self.lm_head, self.config, hidden)
        loss = None
        if labels is not None:
            if position_ids is not None:  # one packed document does not predict the next
                labels = labels.masked_fill(position_ids.to(labels.device) == 0, -100)
            loss = self.loss_function(logits=logits, labels=labels, vocab_size=self.config.vocab_size, **kwargs)
            if outputs.auxiliary_loss is not None:
                loss = loss + _over_labelled(outputs.auxiliary_loss, labels, **kwargs).to(loss.device)
        return CausalLMOutputWithPast(
            loss=loss,
            logits=logits,
            cache=outputs.cache if returns_cache else None,
            hidden_states=outputs.hidden_states,
        )


def _split_inputs(inputs: Inputs, size: int, last_at_least: int) -> list[Inputs]:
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


def _over_labelled(
    losses: Tensor, labels: Tensor, shift_labels: Tensor | None = None, num_items_in_batch: Any = None, **_: Any
) -> Tensor:
    """Averages [B, T] as the cross-entropy is averaged, so that padding and gradient accumulation change nothing."""
    targets = nn.functional.pad(labels[:, 1:], (0, 1), value=-100) if shift_labels is None else shift_labels
    counted = targets.to(losses.device) != -100
    return losses[counted].sum() / (counted.sum() if num_items_in_batch is None else num_items_in_batch)


def _returns_cache(config: NornConfig, given: NornCache | None, use_cache: bool | None) -> bool:
    return given is not None or (config.use_cache if use_cache is None else use_cache)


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
