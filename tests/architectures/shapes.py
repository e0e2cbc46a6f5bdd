"""A tiny config for any architecture: its default one, with every size that is known made small."""

import torch
from tiny import VOCAB
from transformers import CONFIG_MAPPING

from relora.formats.transformers_model import build_empty_model

_SIZES = {
    32: """hidden_size d_model n_embd n_embed emb_dim dim embedding_dim embedding_size embed_dim
        word_embed_proj_dim attention_hidden_size lru_width hidden_dim out_hidden_size d_embed
        projection_dim output_dim input_embedding_size output_embedding_size true_hidden_size
        projector_input_dim projector_output_dim vision_output_dim shape_embed_dim
        pronunciation_embed_dim adapter_in_dim adapter_out_dim adapter_input_size""",
    48: """intermediate_size ffn_dim n_inner d_ff dff ffn_hidden_size decoder_ffn_dim d_inner
        encoder_ffn_dim intermediate_size_mlp dense_intermediate_size dim_ff feed_forward_size
        mlp_dim block_ff_dim prefix_dense_intermediate_size""",
    24: """moe_intermediate_size shared_expert_intermediate_size shared_intermediate_size
        expert_ffn_hidden_size moe_shared_expert_intermediate_size expert_intermediate_size""",
    16: "kv_lora_rank q_lora_rank o_lora_rank mamba_d_head mamba_head_dim index_head_dim",
    8: """head_dim kv_channels v_head_dim qk_rope_head_dim qk_nope_head_dim linear_key_head_dim
        linear_value_head_dim d_kv d_head dim_head rotary_dim state_size mamba_d_state chunk_size
        ssm_state_size mamba_chunk_size hidden_size_per_layer_input laurel_rank global_head_dim
        attention_head_size swa_head_dim linear_head_dim index_topk patch_size""",
    4: """num_attention_heads n_head n_heads num_heads decoder_attention_heads attention_heads
        encoder_attention_heads linear_num_value_heads mamba_n_heads mamba_num_heads num_experts
        num_local_experts n_routed_experts moe_num_experts time_step_rank mamba_dt_rank
        linear_num_heads index_n_heads""",
    2: """num_key_value_heads num_kv_heads kv_n_heads linear_num_key_heads num_experts_per_tok
        moe_topk moe_k moe_top_k top_k_experts num_experts_per_token zero_expert_num o_groups""",
    1: "n_group topk_group n_groups mamba_n_groups first_k_dense_replace num_dense_layers",
    0: "num_kv_shared_layers bos_token_id eos_token_id pad_token_id num_nextn_predict_layers",
    64: "max_position_embeddings n_positions max_seq_len context_length",
    VOCAB: "vocab_size vocab_size_per_layer_input",
}
_SIZE_OF = {name: size for size, names in _SIZES.items() for name in names.split()}
_DEPTHS = {"num_hidden_layers", "n_layer", "n_layers", "num_layers", "decoder_layers", "depth"}
_DEPTHS |= {"encoder_layers", "num_blocks"}

# What the rules above get wrong.
_ROPE = {"rope_type": "default", "rope_theta": 1e4}
_INDEXER = {"indexer_n_heads": 2, "indexer_kv_heads": 1, "indexer_head_dim": 8}
_INDEXER |= {"indexer_budget": 8, "indexer_compress_ratio": 2, "hc_lowrank": 8}
_PER_LAYER_INPUT = ["hidden_size_per_layer_input", "vocab_size_per_layer_input"]
_BYTES = {"hidden_size_global": 32}
_HYBRID = {"num_hidden_layers": 3, "layers_block_type": ["linear_attention", "hybrid", "hybrid"]}
_HYBRID |= {"attention_hidden_size": 64, "attention_head_dim": 16}
_NOTE = {"per_layer_config": {}, "head_dim": 16}
_OWN = {
    "blt": {
        "encoder_hash_byte_group_vocab": 50,
        "encoder_config": _BYTES,
        "decoder_config": _BYTES,
    },
    "cohere_compass_text": {
        "rope_parameters": {"full_attention": _ROPE | {"mrope_section": [2, 1, 1]}}
    },
    "dbrx": {"attn_config": {"rope_theta": 1e4, "clip_qkv": 8.0}},
    "dory": dict.fromkeys(["n_input_layers", "n_recurrent_layers", "n_output_layers"], 2)
    | {"num_hidden_layers": 6, "layer_types": ["sliding_attention", "full_attention"] * 3},
    "bamba": {"attn_layer_indices": [1]},
    "jamba": {"attn_layer_period": 2, "attn_layer_offset": 1},
    "granitemoehybrid": {"layer_types": ["linear_attention", "full_attention"]},
    "recurrent_gemma": {"num_hidden_layers": 3},
    "deepseek_v4": {"head_dim": 16, "partial_rotary_factor": 0.5, "rope_parameters": ...}
    | {"compress_rates": {"compressed_sparse_attention": 2, "heavily_compressed_attention": 4}},
    "dots3_note": {"text_config": _NOTE},
    "dots3_note_text": _NOTE,
    "musicgen": {"is_encoder_decoder": True},
    "musicgen_melody": {"is_encoder_decoder": True},
    "dots1": {"n_shared_experts": 1},
    "emu3": {
        "vocabulary_map": {"<image>": 299, "<|extra_200|>": 300},
        "vq_config": {"base_channels": 32, "channel_multiplier": [1], "codebook_size": 8},
    },
    "falcon_h1": {"mamba_d_ssm": 64},
    "gemma4_assistant": {"text_config": dict.fromkeys(_PER_LAYER_INPUT, 0)},
    "gpt_neo": {"attention_types": [[["global", "local"], 1]], "num_layers": 2},
    "inkling2_text": {"unpadded_vocab_size": VOCAB},
    "inkling2_loop_text": {"unpadded_vocab_size": VOCAB},
    "kolibri1_1": {"head_dim": 16, "index_num_heads": 1},
    "lfm2_moe": {"layer_types": ["conv", "full_attention"]},
    "mamba2": {"head_dim": 16},
    "qwen4_exp": {"text_config": _INDEXER},
    "qwen4_exp_text": _INDEXER,
    "reformer": {"axial_pos_embds_dim": [16, 16], "axial_pos_shape": [8, 8]},
    "xmod": {"default_language": "en_XX"},
    "zamba": _HYBRID,
    "zaya": {"num_experts_per_tok": 1},
}


def tiny_config(kind):
    start = {}
    if kind == "gemma4_assistant":  # its own defaults contradict each other
        start = {"text_config": dict.fromkeys(_PER_LAYER_INPUT, 0)}
    default = CONFIG_MAPPING[kind](**start)
    return type(default)(**_merged(_shrunk(default), _OWN.get(kind, {})))


def tiny_model(kind):
    """Of the class that the trainer takes for it, which for some models also sees images."""
    torch.manual_seed(0)
    empty = build_empty_model(tiny_config(kind))
    return type(empty)._from_config(empty.config, dtype=torch.float32)


def _shrunk(config):
    values = config.to_dict()
    fields = getattr(config, "__dataclass_fields__", {})
    depth = next((values[name] for name in sorted(_DEPTHS & values.keys())), None)
    # Two layers, or one of each kind.
    lists = {k: v for k, v in values.items() if isinstance(v, list) and len(v) == depth and v}
    kinds = list(dict.fromkeys(zip(*(map(str, v) for v in lists.values()), strict=True)))
    layers = list(zip(*(map(str, v) for v in lists.values()), strict=True))
    kept = sorted({0, 1, *map(layers.index, kinds)})[:4]
    small = {}
    for name, value in values.items():
        if name in config.sub_configs and value:
            inner = getattr(config, name)
            small[name] = _shrunk(inner) | (
                {"model_type": inner.model_type} if inner.model_type else {}
            )
        elif name not in fields:
            continue
        elif name in lists and name not in _SIZE_OF:
            small[name] = [value[layer] for layer in kept if layer < len(value)]
        elif name in _DEPTHS:
            small[name] = len(kept)
        elif name in _SIZE_OF and not isinstance(value, bool):
            small[name] = _SIZE_OF[name]
        elif "drop" in name and isinstance(value, float):
            small[name] = 0.0
        elif name == "is_decoder":
            small[name] = True
        elif name == "is_encoder_decoder":
            small[name] = False
    if "kv_lora_rank" in small and "num_key_value_heads" in small:  # latent attention has no groups
        small["num_key_value_heads"] = small["num_attention_heads"]
    small.pop("per_layer_config", None)
    return small


def _merged(values, changes):
    nested = {
        k: _merged(values[k], v) for k, v in changes.items() if isinstance(values.get(k), dict)
    }
    return {k: v for k, v in (values | changes | nested).items() if v != ...}
