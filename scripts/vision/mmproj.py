"""`norn export mmproj`: the tower and projector as a GGUF file that llama.cpp loads beside the donor.

llama.cpp has a fixed list of projector types. "internvl" is the one with Norn's steps at a fixed picture size: merge,
LayerNorm, Linear, GELU, Linear. It adds the first bias by broadcasting, so that can carry each token's own. It also
insists on a class token, which SigLIP lacks: an average blank patch stands in, and its output is dropped.
"""

from pathlib import Path
from typing import Any

import gguf
import torch
from torch import Tensor

from ...files_norn import staged_file
from ...vision_encoder import MERGE
from ..common.loading import load_projector_processor, load_stored

IN_A_LAYER = {
    "layer_norm1": "ln1",
    "layer_norm2": "ln2",
    "self_attn.q_proj": "attn_q",
    "self_attn.k_proj": "attn_k",
    "self_attn.v_proj": "attn_v",
    "self_attn.out_proj": "attn_out",
    "mlp.fc1": "ffn_up",
    "mlp.fc2": "ffn_down",
}


def export(name: str, out: Path) -> None:
    pixels = load_projector_processor(name).image_processor
    model = load_stored(name).requires_grad_(False)
    vision, merge = model.model.vision, MERGE if model.config.merge_patches else 1
    tower = vision.tower.config
    if getattr(model, "is_quantized", False):
        raise ValueError(f"{name} is quantised; export the model that it was made from")
    if (tower.image_size // tower.patch_size) % merge:
        raise ValueError("llama.cpp cannot merge an odd grid of patches; convert with --no-merge")
    if "gelu" not in tower.hidden_act:
        raise ValueError(f"llama.cpp would run this tower with GELU, and it uses {tower.hidden_act}")
    with staged_file(out) as partial:
        writer = gguf.GGUFWriter(partial, "clip")
        _describe(writer, tower, pixels, model.config.hidden_size, merge)
        for tensor_name, tensor in _tensors(vision.float()).items():
            is_matrix = tensor_name.endswith(".weight") and tensor.ndim > 1 and "position" not in tensor_name
            writer.add_tensor(tensor_name, (tensor.half() if is_matrix else tensor).contiguous().numpy())
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_tensors_to_file()
        writer.close()
    print(f"Wrote {out}. llama.cpp runs it beside the donor's GGUF, with full attention and without Norn's memory.")


def _describe(writer: gguf.GGUFWriter, tower: Any, pixels: Any, width: int, merge: int) -> None:
    writer.add_type(gguf.GGUFType.MMPROJ)
    writer.add_file_type(gguf.LlamaFileType.MOSTLY_F16)
    writer.add_clip_has_vision_encoder(True)
    writer.add_clip_projector_type(gguf.VisionProjectorType.INTERNVL)
    writer.add_vision_projection_dim(width)
    writer.add_vision_projector_scale_factor(merge)
    writer.add_vision_image_size(tower.image_size)
    writer.add_vision_patch_size(tower.patch_size)
    writer.add_vision_embedding_length(tower.hidden_size)
    writer.add_vision_feed_forward_length(tower.intermediate_size)
    writer.add_vision_block_count(tower.num_hidden_layers)
    writer.add_vision_head_count(tower.num_attention_heads)
    writer.add_vision_attention_layernorm_eps(tower.layer_norm_eps)
    writer.add_vision_use_gelu(True)
    writer.add_vision_image_mean(list(pixels.image_mean))
    writer.add_vision_image_std(list(pixels.image_std))
    writer.add_vision_preproc_min_tiles(1)
    writer.add_vision_preproc_max_tiles(1)


def _tensors(vision: Any) -> dict[str, Tensor]:
    tower, projector = vision.tower, vision.projector
    modules = {"v.patch_embd": tower.embeddings.patch_embedding, "v.post_ln": tower.post_layernorm}
    for index, layer in enumerate(tower.encoder.layers):
        modules |= {f"v.blk.{index}.{theirs}": layer.get_submodule(ours) for ours, theirs in IN_A_LAYER.items()}
    modules |= {"mm.model.mlp.1": projector.linear_1, "mm.model.mlp.3": projector.linear_2}
    tensors = {f"{name}.{kind}": value for name, module in modules.items() for kind, value in module.named_parameters()}
    positions = tower.embeddings.position_embedding.weight
    return tensors | {
        "v.class_embd": tower.embeddings.patch_embedding.bias,
        "v.position_embd.weight": torch.cat([positions, positions.mean(0, keepdim=True)]),  # the class token is last
        "mm.model.mlp.0.weight": torch.ones(projector.linear_1.in_features),
        "mm.model.mlp.0.bias": torch.zeros(projector.linear_1.in_features),
        "mm.model.mlp.1.bias": projector.linear_1.bias + projector.place_bias,
    }
