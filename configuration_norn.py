"""NornConfig: the donor's fields, the sizes of the fixed cache, and the memory layer."""

from itertools import accumulate, pairwise
from typing import Any, NamedTuple

import transformers
from packaging.version import Version

# Before anything is taken from transformers: older versions lack the names that Norn uses.
if Version(transformers.__version__).release < (5, 27):
    raise ImportError(
        f"Norn needs transformers 5.27 or newer, and this is {transformers.__version__}: pip install -U transformers"
    )

FORMAT_VERSION = 4
MOST_ARCHIVE_TOKENS = 2**24
ROPE_TYPES = ("default", "linear", "dynamic", "llama3", "yarn", "longrope")
FULL, SLIDING, RECURRENT = LAYER_KINDS = ("full_attention", "sliding_attention", "linear_attention")
# The classes of transformers that serve as parts of a block, by the model type that has them.
BORROWED = {
    "qwen3_moe": {"experts": "Qwen3MoeSparseMoeBlock"},
    "qwen3_5_text": {"recurrent": "Qwen3_5GatedDeltaNet"},
    "qwen3_5_moe_text": {"recurrent": "Qwen3_5MoeGatedDeltaNet", "experts": "Qwen3_5MoeSparseMoeBlock"},
}
# What `memory_type` can name. modeling_norn.py fills in these four classes, and a user may add others.
MEMORIES: dict[str, Any] = dict.fromkeys(("hrr", "delta", "rotation", "unitary"))

_V20 = {
    "vocab_size": 151936,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "head_dim": 128,
    "qk_norm": True,
    "max_position_embeddings": 40960,
    "rope_theta": 1e6,
    "num_sinks": 0,
    "num_slots": 0,
    "memory_heads": 16,
    "memory_head_dim": 256,
    "memory_long_retention": False,
    "memory_key_conv": False,
    "memory_unit_keys": False,
    "memory_copies": 1,
}
PRESETS: dict[str, dict[str, Any]] = {
    "small": {  # trains on a CPU
        "hidden_size": 128,
        "num_hidden_layers": 4,
        "intermediate_size": 384,
        "num_attention_heads": 4,
        "num_key_value_heads": 2,
        "sliding_window": 128,
        "num_slots": 0,
        "tie_word_embeddings": True,
    },
    "v20-5b": {**_V20, "hidden_size": 2560, "num_hidden_layers": 36, "intermediate_size": 9728},
    "v20-9b": {**_V20, "hidden_size": 4096, "num_hidden_layers": 32, "intermediate_size": 14336},
}

# The fields that need a format version, once they leave their defaults.
_INTRODUCED = {
    2: "slot_shares memory_type second_memory_type memory_shared_conv vision_config mlp_type early_exit depth_buffer "
    "energy_critic adapter_bank",
    3: "archive_tokens slot_remarks",
    4: "layer_kinds layers_without_rope expert_layers attention_scale attention_gate fused_projections "
    "zero_centered_norms sandwich_norms embedding_scale pixel_shuffle archive_picture_tokens",
}
_SMALLEST = {
    "vocab_size": 1,
    "hidden_size": 1,
    "intermediate_size": 1,
    "num_hidden_layers": 1,
    "num_attention_heads": 1,
    "num_key_value_heads": 1,
    "head_dim": 2,
    "sliding_window": 0,
    "num_sinks": 0,
    "num_slots": 0,
    "slot_span": 0,
    "slot_horizon": 1,
    "scorer_size": 1,
    "archive_tokens": 0,
    "hologram_depth": 0,
    "spelling_tokens": 0,
    "spelling_bytes": 0,
    "memory_heads": 1,
    "memory_head_dim": 2,
    "memory_copies": 1,
    "projector_size": 1,
    "pixel_shuffle": 0,
    "archive_picture_tokens": 0,
    "mixture_components": 1,
    "mixture_rank": 1,
    "mixture_top_k": 1,
    "depth_buffer_every": 1,
    "critic_candidates": 1,
    "adapter_count": 1,
    "adapter_rank": 1,
}


class Attending(NamedTuple):
    """How a layer meets earlier tokens. Layers that are alike in this share one plan of each call."""

    is_local: bool = False  # it has the donor's own short window, and neither sinks nor slots
    rotates: bool = True


class NornConfig(transformers.PreTrainedConfig):
    """Every field is described in docs/reference.md."""

    model_type = "norn"
    keys_to_ignore_at_inference = ["cache", "past_key_values"]
    n_positions = 2**30  # the longest document. lm-eval reads this first, and so does not cut prompts short

    # The donor
    vocab_size: int = 49152
    hidden_size: int = 576
    intermediate_size: int = 1536
    num_hidden_layers: int = 30
    num_attention_heads: int = 9
    num_key_value_heads: Any = None  # default: num_attention_heads
    head_dim: Any = None  # default: hidden_size // num_attention_heads
    hidden_act: str = "silu"
    max_position_embeddings: int = 8192  # the donor's trained length; Norn's input is not limited by it
    rope_parameters: Any = None
    rms_norm_eps: float = 1e-6
    attention_bias: bool = False
    attention_output_bias: Any = None  # default: attention_bias
    attention_dropout: float = 0.0
    mlp_bias: bool = False
    qk_norm: bool = False
    tie_word_embeddings: bool = False
    initializer_range: float = 0.02
    use_cache: bool = True
    use_kernels: bool = True
    pad_token_id: int | None = None
    bos_token_id: int | None = None
    eos_token_id: int | list[int] | None = None

    # Where the donor is not a Llama
    layer_kinds: list[str] | None = None  # default: full attention throughout
    local_window: int | None = None
    local_rope_parameters: dict[str, Any] | None = None  # default: rope_parameters
    layers_without_rope: list[int] | None = None
    expert_layers: list[int] | None = None
    borrowed_config: dict[str, Any] | None = None
    attention_scale: float | None = None  # default: head_dim ** -0.5
    attention_gate: bool = False
    fused_projections: bool = False
    zero_centered_norms: bool = False
    sandwich_norms: bool = False
    embedding_scale: float | None = None

    # Window, sinks and slots
    sliding_window: int = 512
    num_sinks: int = 4
    num_slots: int = 512
    slot_shares: list[float] | None = None
    slot_span: int = 0
    slot_horizon: int = 2**21
    slot_remarks: bool = True
    scorer_size: int = 64
    system_start_ids: list[int] | None = None
    system_end_id: int | None = None
    full_prefill: bool = False

    # Archive and recall
    archive_tokens: int = 0
    hologram_depth: int = 3
    spelling_tokens: int = 0
    spelling_bytes: int = 0
    turn_markers: list[dict[str, Any]] | None = None
    recall_exact_match: bool = True
    recall_phrases: dict[str, list[int]] | None = None

    # Memory
    memory_layers: Any = None  # default: the odd layers
    memory_type: str = "hrr"
    second_memory_type: str | None = None
    memory_heads: int = 2
    memory_head_dim: int = 64
    memory_long_retention: bool = True
    memory_key_conv: bool = True
    memory_unit_keys: bool = True
    memory_copies: int = 8
    memory_prior: bool = False
    memory_fade_in: bool = False
    memory_features: str = "quad2"
    memory_feature_dim: int | None = None
    memory_decay: bool = False
    memory_shared_conv: bool = False

    # Vision
    vision_config: dict[str, Any] | None = None
    image_token_id: int | None = None
    projector_size: int = 2048
    merge_patches: bool = False
    pixel_shuffle: int = 0  # Idefics3's scale_factor, if the tower and the projector are such a donor's own
    last_tile_id: int | None = None
    archive_picture_tokens: int = 0

    # Block options
    mlp_type: str = "swiglu"
    mixture_components: int = 64
    mixture_rank: int = 32
    mixture_top_k: int = 8
    early_exit: bool = False
    depth_buffer: bool = False
    depth_buffer_every: int = 12
    energy_critic: bool = False
    critic_candidates: int = 4
    critic_weight: float = 1.0
    adapter_bank: bool = False
    adapter_count: int = 4
    adapter_rank: int = 8
    adapter_threshold: float = 0.5

    donor: str | None = None
    weights_id: str | None = None
    format_version: int = FORMAT_VERSION

    def __post_init__(self, **kwargs: Any) -> None:
        self._check_sizes("hidden_size", "num_attention_heads", "num_hidden_layers")
        if self.num_key_value_heads is None:
            self.num_key_value_heads = self.num_attention_heads
        if self.head_dim is None:
            self.head_dim = self.hidden_size // self.num_attention_heads
        if self.attention_output_bias is None:
            self.attention_output_bias = self.attention_bias
        if self.memory_layers is None:
            self.memory_layers = range(1, self.num_hidden_layers, 2)
        self.memory_layers = list(self.memory_layers)
        super().__post_init__(**kwargs)
        self.check()

    @classmethod
    def from_preset(cls, name: str, **overrides: Any) -> "NornConfig":
        if name not in PRESETS:
            raise ValueError(f"unknown preset {name!r}; the presets are {', '.join(PRESETS)}")
        return cls(**{**PRESETS[name], **overrides})

    def to_dict(self) -> dict[str, Any]:
        """An older folder that has been given a newer field is saved under the version that it now needs."""
        needed = [
            version
            for version, fields in _INTRODUCED.items()
            if any(getattr(self, field) != getattr(NornConfig, field) for field in fields.split())
        ]
        rope = self.rope_parameters or {}
        needed += [4] * (rope.get("rope_type") == "longrope" or rope.get("partial_rotary_factor", 1) != 1)
        return super().to_dict() | {"format_version": max(self.format_version, *needed, 1 + (not self.sliding_window))}

    def layer_kind(self, index: int) -> str:
        return FULL if self.layer_kinds is None else self.layer_kinds[index]

    def attending(self, index: int) -> Attending:
        return Attending(self.layer_kind(index) == SLIDING, index not in (self.layers_without_rope or ()))

    @property
    def full_layers(self) -> list[int]:
        """Those whose attention Norn bounds. The others keep the donor's own window or state."""
        return [index for index in range(self.num_hidden_layers) if self.layer_kind(index) == FULL]

    @property
    def layer_slots(self) -> list[int]:
        """`num_slots` is the mean of the full layers'. Each has one, and the rest are divided by `slot_shares`."""
        shares, kinds = self.slot_shares, self.layer_kinds or [FULL] * self.num_hidden_layers
        if not (shares and self.num_slots):
            return [self.num_slots * (kind == FULL) for kind in kinds]
        edges = [0, *accumulate(shares)]
        unit = (self.num_slots - 1) * len(shares) / edges[-1]
        slots = (1 + round(stop * unit) - round(start * unit) for start, stop in pairwise(edges))
        return [next(slots) if kind == FULL else 0 for kind in kinds]

    @property
    def trained_length(self) -> int:
        """Norn keeps to LongRoPE's short factors, which are the donor's in a short text."""
        if self.rope_parameters["rope_type"] == "longrope":
            return self.rope_parameters["original_max_position_embeddings"]
        return self.max_position_embeddings

    @property
    def archive_picture_bytes(self) -> int:
        """Of the pictures that the archive keeps, in bf16."""
        keeps_any = self.archive_tokens and self.vision_config is not None
        return 2 * self.hidden_size * self.archive_picture_tokens if keeps_any else 0

    @property
    def has_block_options(self) -> bool:
        return self.early_exit or self.depth_buffer or self.mlp_type == "mixture"

    @property
    def largest_bank(self) -> int:
        """The most tokens that any layer keeps from beyond the window."""
        return self.num_sinks + max(self.layer_slots)

    @property
    def most_memory_features(self) -> int:
        """A key's entries, and every pair of them."""
        return self.memory_head_dim * (self.memory_head_dim + 1) // 2

    def check(self) -> None:
        """Refuses what cannot work. The model calls it again, since `from_pretrained` sets fields afterwards."""
        if self.format_version > FORMAT_VERSION:
            raise ValueError(
                f"this model has format version {self.format_version}, and this Norn reads up to {FORMAT_VERSION}"
            )
        self._check_sizes(*_SMALLEST)
        self._check_options()
        self._check_layers()
        self._check_choice("rope_type", self.rope_parameters["rope_type"], ROPE_TYPES)
        if self.num_attention_heads % self.num_key_value_heads:
            raise ValueError(
                f"num_attention_heads ({self.num_attention_heads}) must be a multiple of "
                f"num_key_value_heads ({self.num_key_value_heads})"
            )
        if self.slot_horizon > 2**28:
            raise ValueError(f"slot_horizon must be at most {2**28}, not {self.slot_horizon}")
        if self.head_dim % 2:
            raise ValueError(f"head_dim must be even for RoPE, not {self.head_dim}")
        if self.sliding_window + self.slot_span > self.trained_length:
            raise ValueError(
                f"sliding_window ({self.sliding_window}) plus slot_span ({self.slot_span}) is past the trained length, "
                f"{'original_' * (self.trained_length != self.max_position_embeddings)}max_position_embeddings "
                f"({self.trained_length})"
            )
        shares, count = self.slot_shares, len(self.full_layers)
        if shares is not None and (len(shares) != count or min(shares, default=1) <= 0):
            raise ValueError(f"slot_shares must be {count} positive numbers, one a full-attention layer, not {shares}")
        if not (self.sliding_window or self.memory_layers):
            raise ValueError("with sliding_window=0 there is no attention, so memory_layers must not be empty")
        if self.archive_tokens and not self.spelling_tokens:
            raise ValueError("archive_tokens needs the holograms and spelling that `norn add-recall` gives a model")
        if self.archive_tokens > MOST_ARCHIVE_TOKENS:
            raise ValueError(f"archive_tokens must be at most {MOST_ARCHIVE_TOKENS}, not {self.archive_tokens}")
        if self.archive_tokens and not self.sliding_window:
            raise ValueError("recalled text is re-read through the window, so archive_tokens needs a sliding_window")
        if self.vision_config is not None and self.image_token_id not in range(self.vocab_size):
            raise ValueError(f"a vision_config needs an image_token_id below vocab_size, not {self.image_token_id}")
        self._check_memories()

    def _check_layers(self) -> None:
        count, kinds = self.num_hidden_layers, self.layer_kinds
        for field in ("memory_layers", "layers_without_rope", "expert_layers"):
            layers = getattr(self, field) or []
            if len(set(layers)) != len(layers) or not set(layers) <= set(range(count)):
                raise ValueError(f"{field} must be distinct layers below {count}, not {layers}")
        if kinds is not None and (len(kinds) != count or not set(kinds) <= set(LAYER_KINDS)):
            raise ValueError(f"layer_kinds must be one of {', '.join(LAYER_KINDS)} for each of {count} layers: {kinds}")
        if kinds and not self.sliding_window:
            raise ValueError("with sliding_window=0 there is no attention, so layer_kinds must be None")
        if SLIDING in (kinds or ()) and (self.local_window or 0) < 1:
            raise ValueError(f"{SLIDING} layers need a local_window of at least 1, not {self.local_window}")
        if self.local_rope_parameters is not None:
            self._check_choice("the local rope_type", self.local_rope_parameters.get("rope_type"), ROPE_TYPES)
        for part, is_used in {"experts": self.expert_layers, "recurrent": RECURRENT in (kinds or ())}.items():
            if is_used:
                families = tuple(family for family, parts in BORROWED.items() if part in parts)
                family = (self.borrowed_config or {}).get("model_type")
                self._check_choice(f"for {part} layers, borrowed_config's model_type", family, families)
        if self.mlp_type == "mixture" and (self.expert_layers or self.fused_projections):
            raise ValueError("mlp_type='mixture' cannot replace a donor's experts or fused projections")

    def _check_memories(self) -> None:
        kinds = {"memory_type": self.memory_type, "second_memory_type": self.second_memory_type or self.memory_type}
        for field, kind in kinds.items():
            self._check_choice(field, kind, tuple(MEMORIES))
        if self.memory_shared_conv and not self.memory_key_conv:
            raise ValueError("memory_shared_conv needs the convolution that memory_key_conv=False removes")
        width, size = self.memory_head_dim, self.memory_feature_dim
        if "hrr" in kinds.values() and self.memory_copies > width // 2 + 1:
            raise ValueError(
                f"memory_copies ({self.memory_copies}) must not exceed the {width // 2 + 1} frequency bins of "
                f"memory_head_dim {width}: further copies would repeat the first"
            )
        if "delta" in kinds.values():
            self._check_choice("memory_features", self.memory_features, ("quad2", "none", "rand_linear"))
            fits = size is None or (isinstance(size, int) and width < size <= self.most_memory_features)
            if self.memory_features != "none" and not fits:
                raise ValueError(
                    f"memory_feature_dim must be a whole number above memory_head_dim ({width}) and at most "
                    f"{self.most_memory_features}, not {size!r}"
                )

    def _check_options(self) -> None:
        self._check_choice("mlp_type", self.mlp_type, ("swiglu", "mixture"))
        for name in ("early_exit", "depth_buffer", "energy_critic", "adapter_bank"):
            self._check_choice(name, getattr(self, name), (False, True))
        if self.mixture_top_k > self.mixture_components:
            raise ValueError(
                f"mixture_top_k ({self.mixture_top_k}) must not exceed mixture_components ({self.mixture_components})"
            )
        if self.mlp_type == "mixture" and self.hidden_act != "silu":
            raise ValueError(
                f"mlp_type='mixture' has a bounded SiLU of its own, and not hidden_act={self.hidden_act!r}"
            )
        if (self.early_exit or self.depth_buffer) and self.num_hidden_layers < 2:
            raise ValueError("early_exit and depth_buffer need num_hidden_layers of at least 2")
        if self.adapter_bank and not self.memory_layers:
            raise ValueError("adapter_bank is gated by a memory's surprise, so memory_layers must not be empty")
        if not 0 <= self.adapter_threshold < 1:
            raise ValueError(f"adapter_threshold must be at least 0 and below 1, not {self.adapter_threshold}")

    def _check_sizes(self, *names: str) -> None:
        for name in names:
            value = getattr(self, name)
            if not isinstance(value, int) or value < _SMALLEST[name]:
                raise ValueError(f"{name} must be a whole number of at least {_SMALLEST[name]}, not {value!r}")

    @staticmethod
    def _check_choice(name: str, value: object, choices: tuple[object, ...]) -> None:
        if value not in choices:
            raise ValueError(f"{name} must be {' or '.join(map(repr, choices))}, not {value!r}")


NornConfig.register_for_auto_class()
