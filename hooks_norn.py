"""The private parts of torch and transformers that Norn overrides. Were one renamed, Norn's would silently not run."""

import inspect

import torch
import transformers
from torch.nn import Module
from transformers import GenerationMixin, PreTrainedModel

# Each with the parameters that Norn's own version names.
HOOKS: dict[type, dict[str, str]] = {
    Module: {"_apply": "fn recurse"},
    PreTrainedModel: {
        "_auto_class": "",
        "_can_compile_fullgraph": "",
        "_init_weights": "module",
        "_initialize_weights": "module is_custom_code",
        "_keep_in_fp32_modules": "",
        "_keep_in_fp32_modules_strict": "",
        "_keys_to_ignore_on_load_unexpected": "",
        "_no_split_modules": "",
        "_supports_sdpa": "",
        "_tied_weights_keys": "",
        "_upload_modified_files": "working_dir",
    },
    GenerationMixin: {
        "_assisted_decoding": "input_ids generation_config",
        "_beam_search": "input_ids generation_config",
        "_expand_inputs_for_generation": "",
        "_get_stopping_criteria": "",
        "_prefill": "input_ids generation_config model_kwargs is_first_iteration",
        "_prepare_cache_for_generation": "generation_config model_kwargs generation_mode batch_size max_cache_length",
        "_prepare_generated_length": "generation_config has_default_max_length input_ids_length",
        "_prepare_generation_config": "generation_config",
        "_prepare_position_ids_for_generation": "inputs_tensor model_kwargs",
        "_sample": "input_ids stopping_criteria generation_config",
        "_update_model_kwargs_for_generation": "",
        "_valid_auto_compile_criteria": "model_kwargs generation_config",
    },
}


def check_hooks() -> None:
    for owner, hooks in HOOKS.items():
        for name, parameters in hooks.items():
            if not (hasattr(owner, name) and _takes(getattr(owner, name), parameters.split())):
                raise ImportError(
                    f"{owner.__name__}.{name}, which Norn builds on, has changed in torch {torch.__version__} with "
                    f"transformers {transformers.__version__}. Update Norn, or: "
                    "pip install 'torch==2.16.*' 'transformers==5.27.*'"
                )


def _takes(hook: object, parameters: list[str]) -> bool:
    """In this order."""
    taken = inspect.signature(hook).parameters if callable(hook) else ()
    return [name for name in taken if name in parameters] == parameters
