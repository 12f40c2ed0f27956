"""Chooses the device and the precision of a command."""

import sys
from functools import cache

import torch

from ...configuration_norn import NornConfig
from ...modeling_norn import NornForCausalLM

TRUSTED = ("cpu", "cuda")  # any other kind of device is tried before it is used
TRIAL = {"vocab_size": 32, "hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2}


def pick_device(name: str = "auto") -> torch.device:
    accelerator = torch.accelerator.current_accelerator(check_available=True)
    if name == "auto":
        return _usable_or_cpu(accelerator) if accelerator else torch.device("cpu")
    try:
        device = torch.device(name)
    except RuntimeError:
        raise ValueError(f"--device {name} is not a device; try cpu, cuda or cuda:1") from None
    present = accelerator and device.type == accelerator.type and (device.index or 0) < torch.accelerator.device_count()
    if device.type != "cpu" and not present:
        raise ValueError(f"--device {name} is not available on this machine")
    if device.type not in TRUSTED and (fault := find_fault(device)):
        raise ValueError(f"--device {name} cannot run Norn: {fault}; use --device cpu")
    return device


def pick_dtype(name: str, device: torch.device) -> torch.dtype:
    if name != "auto":
        return getattr(torch, name)
    if device.type == "cpu":
        return torch.bfloat16 if torch.cpu.get_capabilities().get("avx512_bf16") else torch.float32
    if device.type == "cuda" and not torch.version.hip and torch.cuda.get_device_capability(device) < (8, 0):
        return torch.float16
    return torch.bfloat16


@cache
def find_fault(device: torch.device) -> str | None:
    """Runs a tiny model there and on the CPU. Slots are ranked by whole numbers above 2^62, which must stay exact."""
    ranks = 2**62 + torch.tensor([1, 3, 0, 2])
    with torch.random.fork_rng([], device_type="cpu"), torch.no_grad():
        torch.default_generator.manual_seed(0)
        config = NornConfig(**TRIAL, sliding_window=4, num_slots=4, initializer_range=0.2)
        model, ids = NornForCausalLM(config).eval(), torch.randint(config.vocab_size, (1, 24))
        expected = model(ids).logits[:, -1]
        try:
            if ranks.to(device).topk(2).indices.tolist() != [1, 3]:
                return "it does not compare 64-bit integers exactly"
            model, ids = model.to(device), ids.to(device)
            logits = model(ids[:, -1:], cache=model(ids[:, :-1]).cache).logits[:, -1].cpu()
        except (RuntimeError, TypeError) as error:
            return str(error).strip().partition("\n")[0][:200]
    return None if torch.allclose(logits, expected, atol=1e-2) else "its logits differ from the CPU's"


@cache  # so that it is said once
def _usable_or_cpu(device: torch.device) -> torch.device:
    if device.type in TRUSTED or not (fault := find_fault(device)):
        return device
    print(f"Running on the CPU, since {device.type} cannot run Norn: {fault}", file=sys.stderr)
    return torch.device("cpu")
