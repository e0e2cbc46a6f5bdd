"""--restart_init. Resume, export and several processes are covered with the other variants."""

import gc

import pytest
import torch
from peft import LoraConfig, get_peft_model
from safetensors.torch import load_file
from tiny import IDS, assert_identical, logits, tiny_model, train, weights

from relora.inits import align_with_gradient, linear_lora_layers, top_inputs, visit_gradients
from relora.restart import factors, is_transposed

pytestmark = pytest.mark.filterwarnings("ignore:fan_in_fan_out")


def adapted(kind):
    return get_peft_model(tiny_model(kind), LoraConfig(r=3, target_modules="all-linear")).eval()


def loss(model):
    return model(input_ids=IDS, labels=IDS).loss


@pytest.mark.parametrize("kind", ["llama", "gpt2"])
def test_a_holds_nearly_as_much_of_the_gradient_as_any_could(kind):
    plain, model = tiny_model(kind).eval(), adapted(kind)
    loss(plain).backward()

    align_with_gradient(model, lambda: loss(model))

    torch.testing.assert_close(logits(model), logits(plain))
    assert all(parameter.grad is None for parameter in model.parameters())
    for name, layer in linear_lora_layers(model.base_model.model).items():
        gradient, a = plain.get_submodule(name).weight.grad, factors(layer)[0].detach()
        gradient = gradient.T if is_transposed(layer) else gradient
        torch.testing.assert_close(a @ a.T, torch.eye(3))
        assert (gradient @ a.T).norm() > 0.95 * torch.linalg.svdvals(gradient)[:3].norm()


def test_only_one_dense_gradient_exists_at_a_time():
    model = adapted("llama")
    shapes = {(32, 32), (16, 32), (52, 32), (32, 52)}

    def count_dense(*_):
        found = (item for item in gc.get_objects() if type(item) is torch.Tensor)
        return sum(tuple(tensor.shape) in shapes for tensor in found)

    gc.collect()
    before = count_dense()
    counts = visit_gradients(linear_lora_layers(model), lambda: loss(model), count_dense)
    assert len(counts) == 14 and set(counts.values()) == {before + 1}


def test_odd_gradients_leave_a_usable_factor():
    start = torch.randn(4, 6, generator=torch.Generator().manual_seed(0))
    assert torch.equal(top_inputs(torch.full((5, 6), torch.inf), start), start)
    for gradient in (torch.zeros(5, 6), torch.ones(5, 6), start[:2]):
        assert torch.linalg.matrix_rank(top_inputs(gradient, start)) == 4


@pytest.mark.parametrize("options", [{}, {"quantize": "nf4"}, {"mixed_precision": "fp16"}], ids=str)
def test_the_first_cycle_and_each_restart_are_aligned(tmp_path, fine_tuning, options):
    run = train(tmp_path, **fine_tuning | options, restart_init="gradient", lora_learning_rate=0)
    tensors = load_file(run / "checkpoint-7" / "adapter_model.safetensors")
    cycles = next(a for name, a in tensors.items() if "up_proj.lora_A" in name).view(3, 3, -1)
    torch.testing.assert_close(cycles @ cycles.mT, torch.eye(3).expand(3, 3, 3))
    assert not torch.allclose(cycles[0], cycles[1], atol=0.01)


def test_an_orthogonal_cycle_has_twice_the_rank(tmp_path, base, fine_tuning):
    run = train(tmp_path, **fine_tuning, restart_init="orthogonal", max_steps=9)
    name = "model.layers.1.mlp.up_proj.weight"
    update = weights(run / "final")[name] - weights(base)[name]
    assert torch.linalg.matrix_rank(update, rtol=1e-4) == 3 * 2 * 3


def test_weight_decay_spares_orthogonal_factors(tmp_path, fine_tuning):
    settings = fine_tuning | {"restart_init": "orthogonal"}
    decayed = train(tmp_path / "decayed", **settings, weight_decay=0.5)
    assert_identical(decayed, train(tmp_path / "plain", **settings))
