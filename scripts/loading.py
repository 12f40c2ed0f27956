"""Loads models and tokenizers for the commands. Norn runs from the installed code, never from a folder's."""

from functools import partial
from importlib import import_module
from pathlib import Path
from typing import Any

import torch
import transformers
from huggingface_hub.errors import HFValidationError
from huggingface_hub.utils import validate_repo_id
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer, BitsAndBytesConfig, PreTrainedConfig

from ..configuration_norn import NornConfig
from ..linear_norn import cpu_product, is_plain_on_cpu
from ..modeling_norn import NornForCausalLM
from ..nf4_norn import allow_nf4_repacking

AutoConfig.register("norn", NornConfig, exist_ok=True)
AutoModelForCausalLM.register(NornConfig, NornForCausalLM, exist_ok=True)
transformers.logging.disable_progress_bar()


def pick_device(name: str = "auto") -> torch.device:
    accelerator = torch.accelerator.current_accelerator(check_available=True)
    if name == "auto":
        return accelerator or torch.device("cpu")
    try:
        device = torch.device(name)
    except RuntimeError:
        raise ValueError(f"--device {name} is not a device; try cpu, cuda or cuda:1") from None
    present = accelerator and device.type == accelerator.type and (device.index or 0) < torch.accelerator.device_count()
    if device.type != "cpu" and not present:
        raise ValueError(f"--device {name} is not available on this machine")
    return device


def pick_dtype(name: str, device: torch.device) -> torch.dtype:
    if name != "auto":
        return getattr(torch, name)
    return torch.float32 if device.type == "cpu" and not torch.cpu._is_avx512_bf16_supported() else torch.bfloat16


def load_config(name: str) -> PreTrainedConfig:
    if Path(name).exists():
        if not Path(name, "config.json").is_file():
            raise FileNotFoundError(f"{name} is not a model folder: it has no config.json")
    else:
        try:
            validate_repo_id(name)
        except HFValidationError:
            raise FileNotFoundError(f"there is no folder {name}") from None
    return AutoConfig.from_pretrained(name, trust_remote_code=False)


def load_tokenizer(name: str) -> Any:
    tokenizer = AutoTokenizer.from_pretrained(name, config=load_config(name), trust_remote_code=False)
    tokenizer.model_max_length = int(1e30)  # a donor's limit would only draw warnings
    return tokenizer


def load_processor(name: str, required: bool = False) -> Any:
    """A model's NornProcessor; None if it reads only text."""
    if getattr(load_config(name), "vision_config", None) is None:
        if required:
            raise ValueError(f"{name} reads no pictures; `norn convert --vision` makes a model that does")
        return None
    import_module("PIL")  # so that a missing extra is named
    from ..processing_norn import NornProcessor

    pixels = transformers.SiglipImageProcessorPil.from_pretrained(name)
    return NornProcessor.from_pretrained(name, image_processor=pixels, tokenizer=load_tokenizer(name))


def load_model(
    name: str,
    device: str = "auto",
    dtype: str = "auto",
    four_bit: bool = False,
    *,
    only_generates: bool = False,  # it will not be trained or saved
    unquantised: list[str] | None = None,  # names of modules that NF4 leaves alone
    **overrides: Any,
) -> Any:
    """A Norn model or a donor, in evaluation mode. `overrides` replace fields of its config."""
    load_config(name)
    place = pick_device(device)
    precision = pick_dtype(dtype, place)
    if four_bit:
        import_module("bitsandbytes")  # so that a missing extra is named
        overrides["quantization_config"] = BitsAndBytesConfig(
            load_in_4bit=True,
            bnb_4bit_quant_type="nf4",
            bnb_4bit_compute_dtype=precision,
            llm_int8_skip_modules=unquantised,
        )
    model = AutoModelForCausalLM.from_pretrained(
        name, dtype=precision, device_map=place, trust_remote_code=False, **overrides
    )
    allow_nf4_repacking(model, only_generates and precision == torch.bfloat16)  # its kernel has no other precision
    return model


def load_norn(name: str, device: str = "auto", dtype: str = "auto", four_bit: bool = False, **overrides: Any) -> Any:
    """As `load_model`, for the commands that need a Norn model."""
    if (kind := load_config(name).model_type) != "norn":
        raise ValueError(f"{name} is a {kind} model, not a Norn model; make one with: norn convert {name} OUT")
    return load_model(name, device, dtype, four_bit, **overrides)


def load_stored(name: str, **overrides: Any) -> Any:
    """A Norn model as it is on disk: on the CPU, in its own dtype."""
    return load_norn(name, "cpu", str(load_config(name).dtype or torch.float32).removeprefix("torch."), **overrides)


def speed_up(donor: Any) -> Any:
    """Gives a donor on a CPU the faster products that Norn's own layers use."""
    for module in donor.modules():
        if is_plain_on_cpu(module):
            module.forward = partial(cpu_product, weight=module.weight, bias=module.bias)
    return donor
