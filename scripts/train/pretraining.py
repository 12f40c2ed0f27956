"""Trains a new model on text."""

import json
from pathlib import Path
from typing import Any

from torch import Tensor
from transformers import PreTrainedTokenizerBase

from ...configuration_norn import PRESETS, NornConfig
from ...modeling_norn import NornForCausalLM
from ..common.data import read_documents
from ..common.files import read_text
from ..common.loading import check_types, load_config, load_tokenizer, naming_config
from ..convert.chat_format import with_chat_format
from .run import TrainingRun
from .sequences import PackedSequences, text_document, up_to


def pretrain(run: TrainingRun, config_name: str, tokenizer_name: str, data: list[str], length: int) -> None:
    fields = _fields(config_name)
    tokenizer = load_tokenizer(tokenizer_name, alone=True)
    with_chat_format(tokenizer)
    config = _config(config_name, fields, tokenizer)
    documents = (text_document(tokenizer, text) for text in read_documents(data))
    dataset = PackedSequences(up_to(documents, run.tokens(length)), length)
    trainer = run.train(NornForCausalLM(config), dataset, [config.to_json_string(), dataset.digest()])

    def build(weights: dict[str, Tensor]) -> NornForCausalLM:
        return NornForCausalLM.from_pretrained(None, config=_config(config_name, fields, tokenizer), state_dict=weights)

    run.finish(trainer, tokenizer, build, f"Trained from scratch for {trainer.state.global_step} steps.")


def _fields(name: str) -> dict[str, Any]:
    if name in PRESETS:
        fields = PRESETS[name]
    elif Path(name).is_file():
        try:
            fields = dict(json.loads(read_text(Path(name))))
        except (ValueError, TypeError) as error:
            raise ValueError(f"{name} is not a JSON object: {error}") from None
        if unknown := fields.keys() - NornConfig().to_dict().keys() - {"rope_theta", "auto_map"}:
            raise ValueError(f"{name} has fields that NornConfig does not: {', '.join(sorted(unknown))}")
    elif isinstance(loaded := load_config(name), NornConfig):
        fields = loaded.to_dict()
    else:
        raise ValueError(f"{name} is a {loaded.model_type} model, not a Norn model")
    return fields


def _config(name: str, fields: dict[str, Any], tokenizer: PreTrainedTokenizerBase) -> NornConfig:
    special = {field: getattr(tokenizer, field) for field in ("bos_token_id", "eos_token_id", "pad_token_id")}
    fresh = {"donor": None, "weights_id": None, "dtype": "float32"}
    with naming_config(Path(name)):
        config = NornConfig(**{"vocab_size": len(tokenizer), **fields, **special, **fresh})
        check_types(config)
    if config.vocab_size < len(tokenizer):
        raise ValueError(f"vocab_size is {config.vocab_size}, and the tokenizer has {len(tokenizer)} tokens")
    return config
