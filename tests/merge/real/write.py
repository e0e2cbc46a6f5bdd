"""Wrote the files beside it: each tool's adapter for base/, and that tool's own logits.

    python write.py base|swift1|swift4|opennmt

Each needs an environment of its own: ms-swift 1.7.3 with transformers 4.38 and PEFT 0.9, ms-swift
4.6.0 with PEFT 0.17, or OpenNMT-py 3.5.1. write_megatron.py does the same with megatron-core.
"""

import sys
from contextlib import chdir
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file

HERE = Path(__file__).parent
SHAPE = {"vocab_size": 32, "hidden_size": 16, "intermediate_size": 24, "num_hidden_layers": 2}
SHAPE |= {"num_attention_heads": 4, "num_key_value_heads": 2, "rms_norm_eps": 1e-6}
TOKENS = torch.tensor([[4, 9, 17, 30, 5, 11, 23, 8]])
LINEAR = ["q_proj", "k_proj", "v_proj", "o_proj", "gate_proj", "up_proj", "down_proj"]


def record(name, logits):
    save_file({"logits": logits.detach().contiguous()}, HERE / f"{name}.logits.safetensors")


def move_off_init(model):
    torch.manual_seed(1)
    for parameter in model.parameters():
        if parameter.requires_grad:
            parameter.data += 0.1 * torch.randn_like(parameter)
    return model.eval()


def llama():
    from transformers import LlamaForCausalLM

    return LlamaForCausalLM.from_pretrained("base")


def base():
    from transformers import LlamaConfig, LlamaForCausalLM

    torch.manual_seed(0)
    LlamaForCausalLM(LlamaConfig(**SHAPE, initializer_range=0.2)).save_pretrained(HERE / "base")


def swift(name):
    from swift.tuners import LoRAConfig, Swift

    embedding = ["embed_tokens"] * (name != "swift1")  # whose factors 1.7 leaves out of its file
    config = LoRAConfig(r=3, lora_alpha=7, target_modules=LINEAR + embedding)
    model = Swift.prepare_model(llama(), config, extra_state_keys=["model.norm.*"])
    record(name, move_off_init(model)(input_ids=TOKENS).logits)
    model.save_pretrained(str(HERE / name), safe_serialization=name == "swift4")
    for path in (HERE / name).glob("README.md"):
        path.unlink()


def swift4():
    """Its own tuner, and the PEFT one that is its default."""
    swift("swift4")
    from swift.tuners import LoraConfig, Swift

    config = LoraConfig(r=3, lora_alpha=7, target_modules=LINEAR, lorap_lr_ratio=16.0)
    model = move_off_init(Swift.prepare_model(llama(), config))
    record("swift4_peft", model(input_ids=TOKENS).logits)
    model.save_pretrained(str(HERE / "swift4_peft"))
    (HERE / "swift4_peft" / "README.md").unlink()


def opennmt(name, interleave, save_format):
    import pyonmttok
    from onmt import opts
    from onmt.model_builder import build_model
    from onmt.models.model_saver import build_model_saver
    from onmt.utils.optimizers import Optimizer
    from onmt.utils.parse import ArgumentParser

    layers = "linear_query linear_keys linear_values final_linear w_1 w_2 w_3"
    flags = f"""-data none -src_vocab none -save_model {name} -save_format {save_format}
        -model_task lm -encoder_type transformer_lm -decoder_type transformer_lm -layers 2 -heads 4
        -num_kv 2 -hidden_size 16 -word_vec_size 16 -transformer_ff 24 -layer_norm rms
        -norm_eps 1e-6 -pos_ffn_activation_fn silu -max_relative_positions -1 -share_vocab
        -self_attn_type scaled-dot -lora_layers {layers} -lora_rank 3 -lora_alpha 7"""
    opts.train_opts(parser := ArgumentParser())
    opt = parser.parse_args(flags.split())
    opt.rotary_interleave = interleave
    ArgumentParser.update_model_opts(opt)
    words = pyonmttok.build_vocab_from_tokens(
        [str(n) for n in range(28)], special_tokens=["<unk>", "<blank>", "<s>", "</s>"]
    )
    vocabs = {"src": words, "tgt": words, "data_task": "lm", "decoder_start_token": "<s>"}
    model = build_model(opt, opt, vocabs, None, -1)

    stored = load_file(HERE / "base" / "model.safetensors")
    names = dict(zip(layers.split(), [*LINEAR[:5], "down_proj", "up_proj"], strict=True))
    model.decoder.embeddings.word_lut.weight.data = stored["model.embed_tokens.weight"]
    model.generator.weight.data = stored["lm_head.weight"]
    model.generator.bias.data.zero_()
    for key, parameter in model.named_parameters():
        *path, leaf = key.split(".")
        if leaf == "weight" and "norm" in key:
            parameter.data.fill_(1)
        elif leaf == "weight" and path[-1] in names:
            block = "mlp" if "w_" in key else "self_attn"
            weight = stored[f"model.layers.{path[2]}.{block}.{names[path[-1]]}.weight"]
            if interleave and path[-1] in ("linear_query", "linear_keys"):
                weight = weight.unflatten(0, (-1, 2, 2)).transpose(1, 2).flatten(0, 2)
            parameter.data = weight.clone()
    model.generator.requires_grad_(False)
    move_off_init(model)
    saver = build_model_saver(opt, opt, model, vocabs, Optimizer.from_opt(model, opt), -1)
    saver.save(1)
    hidden, _ = model(TOKENS[..., None], TOKENS[..., None], torch.tensor([TOKENS.shape[1]]))
    record(name, model.generator(hidden))


if __name__ == "__main__":
    with chdir(HERE):
        if sys.argv[1] == "opennmt":
            opennmt("opennmt", interleave=False, save_format="pytorch")
            opennmt("opennmt_interleaved", interleave=True, save_format="safetensors")
        else:
            {"base": base, "swift1": lambda: swift("swift1"), "swift4": swift4}[sys.argv[1]]()
