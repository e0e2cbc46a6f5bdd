"""Our own arithmetic against the packages that the methods come from."""

import copy

import pytest
import torch
from galore_torch import GaLoreAdamW
from peft import LoraConfig, get_peft_model
from safetensors.torch import load_file
from tiny import IDS, load, tiny_model, train

from relora.inits import visit_gradients
from relora.optimizers.galore import GaLore
from relora.reset import reset_optimizer
from relora.restart import factors, lora_layers

LAYER = "base_model.model.model.layers.0.mlp.up_proj"


@pytest.mark.parametrize("shape", [(12, 20), (20, 12), (12, 12)])
@pytest.mark.parametrize("rank", [4, 100])
def test_galore_takes_the_steps_of_galore_torch(shape, rank):
    torch.manual_seed(0)
    ours = torch.nn.Parameter(torch.randn(shape))
    theirs, start = copy.deepcopy(ours), ours.detach().clone()
    common = {"lr": 0.01, "weight_decay": 0.1}
    subspace = {"rank": rank, "update_proj_gap": 3, "scale": 0.25, "proj_type": "std"}
    optimizers = [
        GaLore([{"params": [ours], **common}], rank, 3, 0.25, (0.9, 0.999), 1e-6),
        GaLoreAdamW([{"params": [theirs], **subspace}], **common, no_deprecation_warning=True),
    ]
    for _ in range(8):
        ours.grad = theirs.grad = torch.randn(shape)
        for optimizer in optimizers:
            optimizer.step()
        torch.testing.assert_close(ours - start, theirs - start, rtol=0, atol=2e-6)


@pytest.mark.parametrize("init", ["pissa", "olora"])
def test_the_first_factors_multiply_to_what_pefts_do(tmp_path, base, fine_tuning, init):
    run = train(
        tmp_path, **fine_tuning, method="lora", lora_init=init, learning_rate=0, max_steps=1
    )
    ours = load_file(run / "checkpoint-1" / "adapter_model.safetensors")
    lora = LoraConfig(r=3, lora_alpha=5, target_modules=["up_proj"], init_lora_weights=init)
    a, b = factors(get_peft_model(load(base), lora).get_submodule(LAYER))
    product = ours[f"{LAYER}.lora_B.weight"][:, 3:] @ ours[f"{LAYER}.lora_A.weight"][3:]
    torch.testing.assert_close(product, b @ a)


def test_visited_gradients_are_the_dense_weights_own():
    dense = tiny_model()
    dense(input_ids=IDS, labels=IDS).loss.backward()
    adapted = get_peft_model(tiny_model(), LoraConfig(target_modules="all-linear"))
    layers = lora_layers(adapted.base_model.model)
    found = visit_gradients(layers, lambda: adapted(input_ids=IDS, labels=IDS).loss, lambda _, g: g)
    torch.testing.assert_close(
        found, {name: dense.get_submodule(name).weight.grad for name in layers}
    )


@pytest.mark.parametrize("kind", [torch.optim.Muon, torch.optim.SGD])
@pytest.mark.parametrize(("mode", "kept"), [("zero", 0), ("magnitude", 12), ("random", 12)])
def test_the_reset_understands_a_momentum_buffer(kind, mode, kept):
    factor = torch.nn.Parameter(torch.randn(6, 8))
    optimizer, factor.grad = kind([factor], momentum=0.9), torch.randn(6, 8)
    optimizer.step()
    reset_optimizer(optimizer, {"a": factor}, mode, 0.75, seed=0, step=1)
    assert optimizer.state[factor]["momentum_buffer"].count_nonzero() == kept
