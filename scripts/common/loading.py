"""Loads models and tokenizers for the commands. Norn runs from the installed code, never from a folder's."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from importlib import import_module
from pathlib import Path
from typing import Any

import torch
import transformers
from huggingface_hub.dataclasses import type_validator
from huggingface_hub.errors import HFValidationError, StrictDataclassError
from huggingface_hub.utils import validate_repo_id
from transformers import (
    AutoConfig,
    AutoModelForCausalLM,
    AutoTokenizer,
    BitsAndBytesConfig,
    PreTrainedConfig,
    PreTrainedModel,
    PreTrainedTokenizerBase,
)

from ...configuration_norn import NornConfig
from ...contents_norn import SETTINGS, TOKENIZER, WEIGHTS, check_intact, locate_donor
from ...hub_norn import refuse_mismatched, refuse_missing
from ...linear_norn import cpu_product, is_plain_on_cpu, make_compact
from ...modeling_norn import NornForCausalLM
from ...precision_norn import allow_nf4_repacking
from .devices import pick_device, pick_dtype


def load_config(name: str) -> PreTrainedConfig:
    """From here on, transformers' Auto classes take a Norn folder for the installed code."""
    AutoConfig.register("norn", NornConfig, exist_ok=True)
    AutoModelForCausalLM.register(NornConfig, NornForCausalLM, exist_ok=True)
    if Path(name).exists():
        if not Path(name, "config.json").is_file():
            raise FileNotFoundError(f"{name} is not a model folder: it has no config.json")
        check_intact(Path(name), SETTINGS)
    elif Path(name).suffix in (".json", ".safetensors"):
        raise FileNotFoundError(f"there is no file {name}")
    else:
        try:
            validate_repo_id(name)
        except HFValidationError:
            raise FileNotFoundError(f"there is no folder {name}") from None
    with naming_config(Path(name, "config.json")):
        config = AutoConfig.from_pretrained(name, trust_remote_code=False)
        if isinstance(config, NornConfig):
            check_types(config)
            config.donor = locate_donor(config.donor)
    return config


@contextmanager
def naming_config(path: Path) -> Iterator[None]:
    """A field of the wrong type or shape fails in any of these ways, wherever it is first used."""
    try:
        yield
    except (ValueError, TypeError, LookupError, AttributeError, ArithmeticError, StrictDataclassError) as error:
        raise ValueError(f"{path} is not a usable config: {error}") from error


def check_types(config: NornConfig) -> None:
    for field, kind in NornConfig.__annotations__.items():
        numeric = {float: int | float, list[float] | None: list[int | float] | None}  # JSON writes 1.0 as 1
        type_validator(field, getattr(config, field), numeric.get(kind, kind))


def load_tokenizer(name: str, alone: bool = False) -> PreTrainedTokenizerBase:
    """With `alone`, there need be no model beside it."""
    config = None if alone else load_config(name)
    if Path(name).is_dir():
        check_intact(Path(name), TOKENIZER)
    tokenizer = AutoTokenizer.from_pretrained(name, config=config, trust_remote_code=False)
    tokenizer.model_max_length = int(1e30)  # a donor's limit would only draw warnings
    return tokenizer


def load_processor(name: str, required: bool = False) -> Any:
    """A model's processor; None if it reads only text."""
    if getattr(config := load_config(name), "vision_config", None) is None:
        if required:
            raise ValueError(f"{name} reads no pictures; `norn convert --vision` makes a model that does")
        return None
    import_module("PIL")  # so that a missing extra is named
    from ...processing_norn import NornProcessor, NornTilingProcessor

    kind, pixels = NornProcessor, transformers.SiglipImageProcessorPil
    if config.pixel_shuffle:
        kind, pixels = NornTilingProcessor, transformers.Idefics3ImageProcessorPil
    return kind.from_pretrained(name, image_processor=pixels.from_pretrained(name), tokenizer=load_tokenizer(name))


def load_projector_processor(name: str) -> Any:
    """For the commands that work on a projector of Norn's own."""
    if getattr(load_config(name), "pixel_shuffle", 0):
        raise ValueError(f"{name} has its donor's projector, and this needs one from `norn convert --vision`")
    return load_processor(name, required=True)


def load_model(
    name: str,
    device: str = "auto",
    dtype: str = "auto",
    four_bit: bool = False,
    *,
    eight_bit: bool = False,
    only_generates: bool = False,  # it will not be trained or saved
    unquantised: list[str] | None = None,  # names of modules that NF4 leaves alone
    **overrides: Any,
) -> PreTrainedModel:
    """A Norn model or a donor, in evaluation mode. `overrides` replace fields of its config."""
    config = load_config(name)
    if Path(name).is_dir():
        check_intact(Path(name), WEIGHTS)
    place = pick_device(device)
    precision = pick_dtype(dtype, place)
    if four_bit and eight_bit:
        raise ValueError("give either --4bit or --8bit")
    if four_bit or eight_bit:
        import_module("bitsandbytes")  # so that a missing extra is named
    if eight_bit:
        overrides["quantization_config"] = BitsAndBytesConfig(load_in_8bit=True)
    if four_bit:
        overrides["quantization_config"] = BitsAndBytesConfig(
            load_in_4bit=True,
            bnb_4bit_quant_type="nf4",
            bnb_4bit_compute_dtype=precision,
            llm_int8_skip_modules=unquantised,
        )
    reporting = {"output_loading_info": True, "ignore_mismatched_sizes": True}
    with _without_load_report():
        model, report = AutoModelForCausalLM.from_pretrained(
            name, dtype=precision, device_map=place, trust_remote_code=False, **reporting, **overrides
        )
    refuse_mismatched(name, report)
    if isinstance(config, NornConfig):
        model.config.donor = locate_donor(model.config.donor)
    else:
        refuse_missing(name, report["missing_keys"])
    if eight_bit:
        make_compact(model)
    allow_nf4_repacking(model, only_generates and precision == torch.bfloat16)  # its kernel has no other precision
    return model


@contextmanager
def _without_load_report() -> Iterator[None]:
    """transformers prints a table of what is wrong, where the commands say it in one line."""
    verbosity = transformers.logging.get_verbosity()
    transformers.logging.set_verbosity_error()
    try:
        yield
    finally:
        transformers.logging.set_verbosity(verbosity)


def load_norn(
    name: str, device: str = "auto", dtype: str = "auto", four_bit: bool = False, **overrides: Any
) -> NornForCausalLM:
    """As `load_model`, for the commands that need a Norn model."""
    if (kind := load_config(name).model_type) != "norn":
        raise ValueError(f"{name} is a {kind} model, not a Norn model; make one with: norn convert {name} OUT")
    return load_model(name, device, dtype, four_bit, **overrides)


def load_for_replies(name: str, device: str, dtype: str, four_bit: bool, eight_bit: bool = False) -> NornForCausalLM:
    """A Norn model that decodes as fast as it can here, and that will not be trained or saved."""
    return load_norn(name, device, dtype, four_bit, eight_bit=eight_bit, only_generates=True).enable_fast_decoding()


def load_stored(name: str, **overrides: Any) -> NornForCausalLM:
    """A Norn model as it is on disk: on the CPU, in its own dtype."""
    return load_norn(name, "cpu", str(load_config(name).dtype or torch.float32).removeprefix("torch."), **overrides)


def speed_up(donor: PreTrainedModel) -> PreTrainedModel:
    """Gives a donor on a CPU the faster products that Norn's own layers use."""
    for module in donor.modules():
        if is_plain_on_cpu(module):
            module.forward = partial(cpu_product, weight=module.weight, bias=module.bias)
    return donor
