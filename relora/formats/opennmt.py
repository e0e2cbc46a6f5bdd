"""OpenNMT-py 3 LoRA checkpoints of decoders, under the names of transformers' Llama."""

import re
from argparse import Namespace
from pathlib import Path

import torch

from relora.formats.adapter import Adapter
from relora.formats.peft import from_peft_keys
from relora.formats.weight_files import explain_damage, map_file
from relora.util.errors import UserError

_IN_A_LAYER = {
    "self_attn.linear_query": "self_attn.q_proj",
    "self_attn.linear_keys": "self_attn.k_proj",
    "self_attn.linear_values": "self_attn.v_proj",
    "self_attn.final_linear": "self_attn.o_proj",
    "feed_forward.w_1": "mlp.gate_proj",
    "feed_forward.w_2": "mlp.down_proj",
    "feed_forward.w_3": "mlp.up_proj",
    "layer_norm_1": "input_layernorm",
    "feed_forward.layer_norm": "post_attention_layernorm",
}
_OUTSIDE = {
    "decoder.embeddings.make_embedding.emb_luts.0": "model.embed_tokens",
    "decoder.layer_norm": "model.norm",
    "generator": "lm_head",
}


def read_opennmt(path: Path) -> Adapter:
    """Read `NAME_step_N.pt`, with the safetensors file of that name if the tensors are there."""
    tensor_file = path.with_suffix(".safetensors")
    path = path.with_suffix(".pt") if path == tensor_file else path
    if not path.is_file():
        raise UserError(
            f"{tensor_file} does not record the LoRA scale. Pass a PEFT adapter's folder, or put "
            f"OpenNMT's {path.name} beside it."
        )
    with explain_damage(path):
        with torch.serialization.safe_globals([Namespace]):
            saved = torch.load(path, map_location="cpu", weights_only=True)
        opt = saved.get("opt")
        if not hasattr(opt, "lora_rank"):
            raise UserError(f"{path} is not an OpenNMT LoRA file. For PEFT, pass the folder.")
        if not saved.get("model") and not tensor_file.is_file():
            raise UserError(f"{path} holds no tensors. Put {tensor_file.name} beside it.")
        state = dict(saved.get("model") or map_file(tensor_file))
        state |= {
            f"generator.{key}": value for key, value in (saved.get("generator") or {}).items()
        }

        tensors = {}
        for key, tensor in state.items():
            name = _peft_key(key)
            rotated = re.search(r"[qk]_proj\.(lora_B\.weight|weight|bias)$", name)
            tensors[name] = _halves_from_pairs(tensor, opt) if rotated else tensor
        config = {"peft_type": "LORA", "task_type": "CAUSAL_LM", "r": opt.lora_rank}
        config["bias"] = "all" if any(name.endswith(".bias") for name in tensors) else "none"
        return from_peft_keys(config | {"lora_alpha": opt.lora_alpha}, tensors)


def _peft_key(key: str) -> str:
    module, _, leaf = key.rpartition(".")
    layer = re.fullmatch(r"decoder\.transformer_layers\.(\d+)\.(.+)", module)
    if layer and layer[2] in _IN_A_LAYER:
        module = f"model.layers.{layer[1]}.{_IN_A_LAYER[layer[2]]}"
    elif module in _OUTSIDE:
        module = _OUTSIDE[module]
    else:
        raise UserError(f"{key} has no place in a Llama-style decoder. Merge it with OpenNMT.")
    if leaf.startswith("lora_"):
        leaf = leaf.replace("_", "_embedding_") if "embed" in module else f"{leaf}.weight"
    return f"{module}.{leaf}"


def _halves_from_pairs(rows: torch.Tensor, opt: Namespace) -> torch.Tensor:
    """Reorder Q or K rows from interleaved RoPE pairs (2i, 2i + 1) to pairs (i, i + half)."""
    # Checkpoints from before the option existed are interleaved.
    if getattr(opt, "max_relative_positions", -1) != -1 or not getattr(opt, "rotary_interleave", 1):
        return rows
    width = opt.hidden_size if getattr(opt, "hidden_size", -1) > 0 else opt.dec_hid_size
    size = getattr(opt, "head_dim", None) or width // opt.heads
    if getattr(opt, "rotary_dim", 0) not in (0, size):
        raise UserError(
            "rotary_interleave with a partial rotary_dim can only be merged by OpenNMT."
        )
    return rows.unflatten(0, (-1, size // 2, 2)).transpose(1, 2).flatten(0, 2)
