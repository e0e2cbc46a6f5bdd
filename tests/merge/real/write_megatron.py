"""Wrote megatron_*.nemo and their logits, with megatron-core 0.16.1 on two tensor-parallel ranks.

    torchrun --nproc_per_node 2 write_megatron.py

NeMo's own adapter class needs Apex and a GPU. So the model, its weights and the adapters' parallel
layers are Megatron's, while the adapters' names and the archive are made here after NeMo's.
"""

import io
import tarfile
from contextlib import nullcontext
from pathlib import Path

import torch
import yaml
from safetensors.torch import save_file
from torch import distributed

torch.cuda.current_device = lambda: "cpu"

from megatron.core import parallel_state  # noqa: E402
from megatron.core.models.gpt import GPTModel  # noqa: E402
from megatron.core.models.gpt.gpt_layer_specs import get_gpt_layer_local_spec  # noqa: E402
from megatron.core.tensor_parallel import ColumnParallelLinear, RowParallelLinear, random  # noqa: E402
from megatron.core.transformer import TransformerConfig  # noqa: E402

HERE, RANK, ALPHA = Path(__file__).parent, 4, 10
TOKENS = torch.tensor([[4, 9, 17, 30, 5, 11, 23, 8]])
SHAPE = {"num_layers": 2, "hidden_size": 16, "ffn_hidden_size": 24, "num_attention_heads": 4}
SHAPE |= {"num_query_groups": 2, "tensor_model_parallel_size": 2}
ADAPTERS = {
    "self_attention.linear_qkv": "lora_kqv_adapter",
    "self_attention.linear_proj": "lora_dense_attention_adapter",
    "mlp.linear_fc1": "lora_hto4h_adapter",
    "mlp.linear_fc2": "lora_4htoh_adapter",
}


def save(name, state, **more):
    states = [None, None]
    distributed.all_gather_object(states, state)
    files = {
        "model_config.yaml": yaml.safe_dump(SHAPE | {"activation": "fast-swiglu"} | more).encode()
    }
    for rank, own in enumerate(states):
        torch.save(own, buffer := io.BytesIO())
        files[f"mp_rank_{rank:02d}/model_weights.ckpt"] = buffer.getvalue()
    if distributed.get_rank() == 0:
        with tarfile.open(HERE / f"megatron_{name}.nemo", "w:gz") as archive:
            for path, content in files.items():
                member = tarfile.TarInfo(f"./{path}")
                member.size = len(content)
                archive.addfile(member, io.BytesIO(content))


def adapt(layer, config):
    common = {"config": config, "init_method": config.init_method, "bias": False}
    is_row = isinstance(layer, RowParallelLinear)
    if is_row:
        first = RowParallelLinear(
            layer.input_size, RANK, input_is_parallel=True, skip_bias_add=True, **common
        )
    else:
        first = ColumnParallelLinear(layer.input_size, RANK, gather_output=True, **common)
    second = ColumnParallelLinear(RANK, layer.output_size, gather_output=is_row, **common)
    layer.register_forward_hook(
        lambda _, x, y: (y[0] + ALPHA / RANK * second(first(x[0])[0])[0], y[1])
    )
    return {"linear_in.weight": first.weight.data, "linear_out.weight": second.weight.data}


@torch.no_grad()
def main():
    distributed.init_process_group("gloo")
    parallel_state.initialize_model_parallel(2)
    random.CudaRNGStatesTracker.fork = lambda *_: nullcontext()
    torch.manual_seed(0)
    config = TransformerConfig(
        **SHAPE,
        use_cpu_initialization=True,
        normalization="RMSNorm",
        layernorm_epsilon=1e-6,
        gated_linear_unit=True,
        activation_func=torch.nn.functional.silu,
        add_bias_linear=False,
        init_method_std=0.2,
    )
    spec = get_gpt_layer_local_spec(normalization="RMSNorm")
    model = GPTModel(
        config, spec, 32, 16, position_embedding_type="rope", parallel_output=False
    ).eval()
    future = torch.ones(1, 1, 8, 8, dtype=torch.bool).triu(1)
    logits = {"base": model(TOKENS, torch.arange(8)[None], future).contiguous()}
    save("base", {f"model.{key}": value for key, value in model.state_dict().items()})

    state = {}
    for number, block in enumerate(model.decoder.layers):
        for path, name in ADAPTERS.items():
            prefix = f"model.decoder.layers.{number}.{path.split('.')[0]}.adapter_layer.{name}"
            factors = adapt(block.get_submodule(path), config)
            state |= {f"{prefix}.{key}": value for key, value in factors.items()}
    save("lora", state, peft={"lora_tuning": {"adapter_dim": RANK, "alpha": ALPHA}})
    logits["lora"] = model(TOKENS, torch.arange(8)[None], future).contiguous()
    if distributed.get_rank() == 0:
        save_file(logits, HERE / "megatron.logits.safetensors")


if __name__ == "__main__":
    main()
