"""Each family and each kind of file converts to a model that gives its donor's logits."""

import json
import re

import gguf
import pytest
import tiny
import torch
from peft import LoraConfig, PromptTuningConfig, get_peft_model
from safetensors.torch import load_file, save_file
from test_convert import LLAMA3, QUICK, convert
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText

from norn.scripts.common.loading import load_model, load_tokenizer
from norn.scripts.convert.donor import Donor, DonorOutline

TOWER = {"hidden_size": 16, "intermediate_size": 16}
TOWERS = {
    "gemma3": {**TOWER, "num_hidden_layers": 1, "num_attention_heads": 2, "image_size": 32, "patch_size": 2},
    "qwen3_5": {**TOWER, "depth": 1, "num_heads": 2, "out_hidden_size": 64},
}
NO_FITTING = ["--window", "32", "--slots", "0", "--archive-tokens", "0", "--calibration-tokens", "160"]


def multimodal(family):
    torch.manual_seed(0)
    text = tiny.donor_config(f"{family}_text").to_dict()
    config = AutoConfig.for_model(family, text_config=text, vision_config=TOWERS[family], tie_word_embeddings=True)
    return AutoModelForImageTextToText.from_config(config).eval()


@torch.no_grad()
def assert_converts_to(donor, source, out, arguments=NO_FITTING):
    assert convert(source, out, *arguments).exit_code == 0
    model, ids = load_model(str(out), "cpu", "float32"), tiny.ids(32)
    assert tiny.relative_error(model(ids).logits, donor(ids).logits) < 1e-4
    assert not list(out.parent.glob(f".{out.name}*"))
    return model


@pytest.mark.parametrize("family", tiny.TRAITS)
@torch.no_grad()
def test_each_family_converts_to_the_sizes_that_check_gave(family, tmp_path):
    donor = tiny.donor(family)
    donor.config.save_pretrained(tmp_path / "donor")
    said = convert("--check", tmp_path / "donor", *QUICK[:4]).output
    model = assert_converts_to(donor, tiny.save(donor, tmp_path / "donor"), tmp_path / "norn", QUICK)
    assert f"{donor.num_parameters():,} parameters" in said
    assert f"at most {model.bfloat16()(tiny.ids(3)).cache.nbytes / 1e6:.1f} MB" in said
    for index, layer in enumerate(model.model.layers):
        is_bounded = index in model.config.full_layers
        assert bool(getattr(layer.self_attn, "scorer", None)) == is_bounded
        assert layer.memory is None or (is_bounded and layer.memory.out_proj.weight.any())


@pytest.mark.parametrize("family", TOWERS)
def test_a_multimodal_checkpoint_gives_its_language_model(family, tmp_path):
    donor = multimodal(family)
    assert_converts_to(donor, tiny.save(donor, tmp_path / "donor"), tmp_path / "norn")


def test_a_donor_with_no_full_attention_is_its_donor_at_any_length(tmp_path):
    donor, ids = tiny.donor("gemma3_text", layer_types=["sliding_attention"] * 3), tiny.ids(99)
    model = assert_converts_to(donor, tiny.save(donor, tmp_path / "donor"), tmp_path / "norn", QUICK)
    assert tiny.relative_error(model(ids).logits, donor(ids).logits) < 1e-4


@pytest.mark.parametrize(
    ("family", "fields", "arguments", "message"),
    [
        ("gemma3_text", {"final_logit_softcapping": 30.0}, [], "sets final_logit_softcapping"),
        ("gemma3_text", {"use_bidirectional_attention": True}, [], "sets use_bidirectional_attention"),
        ("phi3", {}, ["--window", "129"], "can attend: 128 tokens"),
        ("phi3", {"sliding_window": 64}, ["--window", "65"], "can attend: 64 tokens"),
        ("gemma2", {}, [], "is a gemma2 model"),
    ],
)
def test_check_refuses_from_the_config_alone(family, fields, arguments, message, tmp_path):
    tiny.donor_config(family, **fields).save_pretrained(tmp_path)
    with pytest.raises(ValueError, match=message):
        convert("--check", tmp_path, *arguments)


# Values from the published config.json files, less the class's defaults. Phi's factors are stand-ins.
PUBLISHED = {
    "gemma-3-27b": """{"model_type": "gemma3", "text_config": {"head_dim": 128, "hidden_size": 5376,
        "intermediate_size": 21504, "num_attention_heads": 32, "num_hidden_layers": 62, "num_key_value_heads": 16,
        "query_pre_attn_scalar": 168, "rope_scaling": {"factor": 8.0, "rope_type": "linear"},
        "sliding_window": 1024}}""",
    "Phi-4-mini": """{"model_type": "phi3", "num_attention_heads": 24, "num_key_value_heads": 8, "vocab_size": 200064,
        "max_position_embeddings": 131072, "partial_rotary_factor": 0.75, "sliding_window": 262144,
        "tie_word_embeddings": true,
        "rope_scaling": {"type": "longrope", "short_factor": ONES, "long_factor": ONES}}""",
    "Qwen3-30B-A3B": """{"model_type": "qwen3_moe", "head_dim": 128, "num_hidden_layers": 48, "norm_topk_prob": true,
        "max_position_embeddings": 40960, "rope_theta": 1000000.0, "sliding_window": null}""",
    "Qwen3.5-9B": """{"model_type": "qwen3_5", "text_config": {"max_position_embeddings": 262144, "rope_parameters": {
        "mrope_interleaved": true, "mrope_section": [11, 11, 10], "rope_type": "default", "rope_theta": 10000000,
        "partial_rotary_factor": 0.25}}}""",
}


@pytest.mark.parametrize(
    ("name", "reach", "bounded"),
    [("gemma-3-27b", 131072, 10), ("Phi-4-mini", 4096, 32), ("Qwen3-30B-A3B", 40960, 48), ("Qwen3.5-9B", 262144, 8)],
)
def test_a_published_config_gives_the_tensors_of_transformers_own_class(name, reach, bounded, tmp_path):
    (tmp_path / "config.json").write_text(PUBLISHED[name].replace("ONES", str([1.0] * 48)))
    donor = DonorOutline(str(tmp_path))
    with torch.device("meta"):
        own = AutoModelForCausalLM.from_config(donor.config)
    assert donor.shapes == {name: weight.shape for name, weight in own.named_parameters()}
    assert (donor.reach, len(donor.bare_config.full_layers)) == (reach, bounded)


def test_without_check_an_output_is_needed(tiny_donor_folder):
    result = convert(tiny_donor_folder)
    assert result.exit_code == 2 and "give the folder to write" in result.output


def test_a_tower_is_refused_where_its_projector_could_not_be_trained(tmp_path):
    with pytest.raises(ValueError, match="layers all attend alike"):
        convert(tiny.save(tiny.donor("smollm3"), tmp_path / "donor"), tmp_path / "norn", "--vision", "tower")


def test_a_missing_expert_is_named(tmp_path):
    file = tiny.save(tiny.donor("qwen3_moe"), tmp_path) / "model.safetensors"
    save_file({name: tensor for name, tensor in load_file(file).items() if ".3.up_proj" not in name}, file)
    with pytest.raises(ValueError, match=r"has no tensor model\.layers\.1\.mlp\.experts\.3\.up_proj\.weight"):
        Donor(str(tmp_path))


def test_pickled_weights_convert_and_a_pickled_program_is_refused(tmp_path):
    folder = tiny.save(donor := tiny.donor(), tmp_path / "donor")
    (folder / "model.safetensors").unlink()
    (folder / "LICENSE").write_text("Terms.")
    torch.save(donor.state_dict(), folder / "pytorch_model.bin")
    assert_converts_to(donor, folder, tmp_path / "norn")
    assert (tmp_path / "norn/LICENSE").read_text() == "Terms."
    torch.save(donor.state_dict() | {"program": json.dumps}, folder / "pytorch_model.bin")
    with pytest.raises(ValueError, match="not only tensors"):
        convert(folder, tmp_path / "other")
    assert sorted(path.name for path in tmp_path.iterdir()) == ["donor", "norn"]


def adapter_for(base, folder, settings):
    base.name_or_path = str(tiny.save(base, folder / "base"))
    (adapted := get_peft_model(base, settings).eval()).save_pretrained(folder / "adapter")
    return adapted


@pytest.mark.parametrize("build", [tiny.donor, lambda: multimodal("qwen3_5")], ids=["llama", "multimodal"])
def test_an_adapter_is_merged_into_the_model_that_it_names(build, tmp_path):
    adapted = adapter_for(build(), tmp_path, LoraConfig(target_modules=["q_proj", "up_proj"], init_lora_weights=False))
    (tokenizer := tiny.tokenizer()).add_tokens(["<tuned>"])
    tokenizer.save_pretrained(tmp_path / "adapter")
    model = assert_converts_to(adapted, tmp_path / "adapter", tmp_path / "norn")
    assert tiny.relative_error(model(tiny.ids(9)).logits, build()(tiny.ids(9)).logits) > 0.01
    assert "<tuned>" in load_tokenizer(str(tmp_path / "norn")).get_vocab()


def test_an_adapter_that_cannot_be_merged_whole_is_refused(tmp_path):
    adapter_for(tiny.donor(), tmp_path, PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=2))
    with pytest.raises(ValueError, match="learns a prompt"):
        Donor(str(tmp_path / "adapter"))
    adapter_for(tiny.donor(num_hidden_layers=3), tmp_path, LoraConfig(target_modules=["q_proj"]))
    tiny.save(tiny.donor(), tmp_path / "base")
    with pytest.raises(ValueError, match=r"cannot be merged .* only one of them has .*layers\.2"):
        Donor(str(tmp_path / "adapter"))


def write_gguf(donor, path):
    """As llama.cpp stores a Llama, in Q8_0. Rounds the donor's weights to what the file holds."""
    config, writer, vocabulary = donor.config, gguf.GGUFWriter(path, "llama"), tiny.tokenizer().get_vocab()
    writer.add_name("tiny")
    writer.add_license("mit")
    writer.add_block_count(config.num_hidden_layers)
    writer.add_context_length(config.max_position_embeddings)
    writer.add_embedding_length(config.hidden_size)
    writer.add_feed_forward_length(config.intermediate_size)
    writer.add_head_count(config.num_attention_heads)
    writer.add_head_count_kv(config.num_key_value_heads)
    writer.add_layer_norm_rms_eps(config.rms_norm_eps)
    writer.add_rope_freq_base(theta := config.rope_parameters["rope_theta"])
    writer.add_rope_dimension_count(config.head_dim)
    writer.add_vocab_size(config.vocab_size)
    writer.add_tokenizer_model("gpt2")
    writer.add_token_list([*sorted(vocabulary, key=vocabulary.get), "ab"])
    writer.add_token_types([gguf.TokenType.CONTROL] * 3 + [gguf.TokenType.NORMAL] * 257)
    writer.add_token_merges(["a b"])
    writer.add_bos_token_id(1)
    writer.add_eos_token_id(2)
    writer.add_chat_template(tiny.tokenizer().chat_template)
    unscaled = theta ** -(torch.arange(0, config.head_dim, 2) / config.head_dim)
    writer.add_tensor("rope_freqs.weight", (unscaled / donor.model.rotary_emb.inv_freq).numpy())
    names, kind = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, 2), gguf.GGMLQuantizationType.Q8_0
    for name, weight in donor.state_dict().items():
        stored = names.get_name(name, try_suffixes=[".weight"])
        if weight.ndim == 1:
            writer.add_tensor(stored, weight.numpy())
            continue
        rows = torch.arange(len(weight))
        if re.search("[qk]_proj", name):  # its RoPE pairs neighbours
            rows = rows.view(-1, 2, config.head_dim // 2).mT.flatten()
        writer.add_tensor(stored, packed := gguf.quantize(weight[rows].numpy(), kind), raw_dtype=kind)
        weight[rows] = torch.from_numpy(gguf.dequantize(packed, kind))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


def test_a_gguf_file_converts_with_its_rope_scaling_tokenizer_and_licence(tmp_path):
    donor = tiny.donor(rope_parameters={"rope_type": "llama3", "rope_theta": 5e5, **LLAMA3})
    file = write_gguf(donor, tmp_path / "tiny.gguf")
    assert_converts_to(donor, file, tmp_path / "norn")
    messages = [{"role": "user", "content": "Héllo  there,\n12!"}]
    ours, theirs = load_tokenizer(str(tmp_path / "norn")), tiny.tokenizer()
    assert ours.apply_chat_template(messages).input_ids == theirs.apply_chat_template(messages).input_ids
    assert "license: mit" in (tmp_path / "norn/README.md").read_text()

    file.write_bytes(file.read_bytes()[:-9999])
    with pytest.raises(ValueError, match="truncated"):
        DonorOutline(str(file))
    with pytest.raises(FileNotFoundError, match="there is no file"):
        DonorOutline(str(tmp_path / "other.gguf"))
