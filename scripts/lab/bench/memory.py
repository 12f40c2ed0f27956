"""The bytes that a preset needs in NF4, with random weights: weights, cache and a prefill chunk's activations."""

from collections.abc import Callable
from itertools import accumulate
from typing import Any

import bitsandbytes as bnb
import torch
from torch import nn
from torch.profiler import ProfilerActivity, profile
from transformers import BitsAndBytesConfig

from ....configuration_norn import NornConfig
from ....modeling_norn import PREFILL_CHUNK, NornForCausalLM

CASES = {"v20-5b": "plain", "v20-9b": "compact"}  # the manual gives both settings
SETTINGS: dict[str, dict[str, Any]] = {
    "plain": {},
    "compact": {"bnb_4bit_use_double_quant": True, "llm_int8_skip_modules": []},
}
SAMPLE_VOCABULARY = 4096
WHOLE = "measured: the whole model reads four chunks; the peak is the allocator's"
SAMPLED = (
    f"counted on a CPU: two layers of full width (one with a memory) and {SAMPLE_VOCABULARY} rows of the vocabulary "
    "are quantised and read one chunk into a full cache; their bytes are scaled to the whole model, "
    "and the activations are that run's measured peak"
)


def peak_bytes(work: Callable[[], object], device: torch.device) -> int:
    """The most that `work` holds at once, beyond what was allocated before it."""
    if device.type != "cpu":
        torch.accelerator.reset_peak_memory_stats(device)
        before = torch.accelerator.memory_allocated(device)
        work()
        return torch.accelerator.max_memory_allocated(device) - before
    with profile(activities=[ProfilerActivity.CPU], profile_memory=True) as run:
        work()
    assert run.profiler is not None
    events = [event for event in run.profiler.kineto_results.events() if event.name() == "[memory]"]
    return max(accumulate(event.nbytes() for event in sorted(events, key=lambda event: event.start_ns())))


def weight_bytes(module: nn.Module) -> int:
    """Parameters and buffers, with the scales and code books of the quantised ones."""
    tensors = [*module.parameters(), *module.buffers()]
    for weight in module.parameters():
        if state := getattr(weight, "quant_state", None):
            tensors += [value for value in state.as_dict().values() if isinstance(value, torch.Tensor)]
    return sum(tensor.nbytes for tensor in tensors)


def build(config: NornConfig, settings: str, device: torch.device) -> NornForCausalLM:
    """Loads random weights as a user's are loaded. Each matrix repeats one row, which is quick to draw."""
    with torch.device("meta"):
        shapes = {name: tensor.shape for name, tensor in NornForCausalLM(config).state_dict().items()}
    weights = {name: (0.02 * torch.randn(shape[-1])).bfloat16().expand(shape) for name, shape in shapes.items()}
    nf4 = BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4", **SETTINGS[settings])
    model = NornForCausalLM.from_pretrained(
        None, config=config, state_dict=weights, quantization_config=nf4, dtype=torch.bfloat16, device_map=device
    )
    model.config.weights_id = "random"
    for weight in model.parameters():
        weight.data = weight.data.contiguous()  # or a product would make that copy, and be charged for it
    if settings == "compact":
        table = model.get_input_embeddings()
        packed = bnb.nn.EmbeddingNF4(*table.weight.shape, dtype=table.weight.dtype)
        packed.load_state_dict(table.state_dict())
        model.set_input_embeddings(packed.to(device))
    return model


@torch.no_grad()
def read(model: NornForCausalLM, chunks: int, chunk: int) -> tuple[list[int], int]:
    """Each layer's bytes of cache, and the peak of activations, far into a document."""
    ids = torch.randint(model.config.vocab_size, (1, chunks * chunk), device=model.device)
    cache = model(ids[:, :1]).cache
    cache.positions += 1_000_000  # every place of the cache now counts as taken
    peak = peak_bytes(lambda: model(ids, cache=cache, logits_to_keep=1, prefill_chunk_size=chunk), model.device)
    sizes = [
        sum(tensor.nbytes for name, tensor in cache.tensors().items() if name.startswith(f"layers.{index}."))
        for index in range(len(cache.layers))
    ]
    return sizes, peak


def measure_whole(config: NornConfig, settings: str, device: torch.device, chunk: int) -> dict[str, int]:
    model = build(config, settings, device)
    caches, activations = read(model, 4, chunk)
    return {"weights": weight_bytes(model), "cache": sum(caches), "activations": activations}


def count_from_sample(config: NornConfig, settings: str, device: torch.device, chunk: int) -> dict[str, int]:
    rows = min(SAMPLE_VOCABULARY, config.vocab_size)
    sample = {"num_hidden_layers": 2, "memory_layers": [1], "vocab_size": rows}
    model = build(NornConfig(**config.to_dict() | sample), settings, device)
    caches, activations = read(model, 1, chunk)

    def in_all_layers(plain: int, with_memory: int) -> int:
        return config.num_hidden_layers * plain + len(config.memory_layers) * (with_memory - plain)

    layers = in_all_layers(*map(weight_bytes, model.model.layers))
    vocabulary = (weight_bytes(model.model.embed_tokens) + weight_bytes(model.lm_head)) * config.vocab_size // rows
    weights = layers + vocabulary + weight_bytes(model.model.norm) + weight_bytes(model.model.rotary_emb)
    return {"weights": weights, "cache": in_all_layers(*caches), "activations": activations}


def run(device: torch.device) -> dict[str, Any]:
    measure, method = (count_from_sample, SAMPLED) if device.type == "cpu" else (measure_whole, WHOLE)
    cases = []
    for preset, settings in CASES.items():
        parts = measure(NornConfig.from_preset(preset), settings, device, PREFILL_CHUNK)
        cases.append({"preset": preset, "settings": settings, "bytes": {**parts, "total": sum(parts.values())}})
    return {"method": method, "chunk_tokens": PREFILL_CHUNK, "bitsandbytes": bnb.__version__, "cases": cases}


def describe(results: dict[str, Any]) -> str:
    lines = [
        f"{case['preset']} ({case['settings']}): "
        + ", ".join(f"{part} {size / 1e9:.2f} GB" for part, size in case["bytes"].items())
        for case in results["cases"]
    ]
    return "\n".join([*lines, results["method"]])
