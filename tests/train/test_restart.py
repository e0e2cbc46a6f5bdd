import pytest
import torch
from peft import LoraConfig, get_peft_model
from tiny import IDS, logits, tiny_model, train, weights

from relora.restart import factors, lora_layers, merge_and_reinit
from relora.weights.cycles import MergedCycles


def restart(model, seed, step):
    merge_and_reinit(model, seed, step, MergedCycles(model, keep_cycles=False, device=None).merge)


def adapted(kind, targets):
    model = get_peft_model(tiny_model(kind), LoraConfig(r=3, lora_alpha=5, target_modules=targets))
    for parameter in model.parameters():
        if parameter.requires_grad:
            parameter.data.normal_(std=0.1)
    return model


@pytest.mark.filterwarnings("ignore:fan_in_fan_out")
@pytest.mark.parametrize(
    ("kind", "targets"),
    [("llama", "all-linear"), ("gpt2", "all-linear"), ("llama", ["embed_tokens", "lm_head"])],
)
def test_a_restart_leaves_the_logits_unchanged_and_the_adapters_able_to_learn(kind, targets):
    model = adapted(kind, targets)
    before, tensors = logits(model), [p.data_ptr() for p in model.parameters()]
    assert not torch.allclose(before, logits(tiny_model(kind)), atol=1e-3)

    restart(model, seed=1, step=10)

    torch.testing.assert_close(logits(model), before, rtol=0, atol=1e-6)
    assert [p.data_ptr() for p in model.parameters()] == tensors
    model(input_ids=IDS, labels=IDS).loss.backward()
    for layer in lora_layers(model).values():
        zero, other = sorted(factors(layer), key=lambda factor: factor.abs().sum())
        assert not zero.any() and other.any() and zero.grad.any()


def test_new_factors_depend_on_seed_step_and_layer_and_not_on_the_global_random_state():
    def fresh(seed, step, global_seed=0):
        model = adapted("llama", ["q_proj"])
        torch.manual_seed(global_seed)
        restart(model, seed, step)
        return torch.stack([factors(layer)[0] for layer in lora_layers(model).values()])

    first = fresh(1, 10)
    assert torch.equal(first, fresh(1, 10, global_seed=5))
    for other in (fresh(2, 10), fresh(1, 20), first.flip(0)):
        assert not torch.equal(first, other)


@pytest.mark.parametrize(("method", "rank"), [("relora", 4 * 3), ("lora", 3)])
def test_each_cycle_adds_r_to_the_rank_of_the_update(tmp_path, base, fine_tuning, method, rank):
    run = train(tmp_path, **fine_tuning, method=method, max_steps=12)
    name = "model.layers.1.mlp.up_proj.weight"
    update = weights(run / "final")[name] - weights(base)[name]
    assert torch.linalg.matrix_rank(update, rtol=1e-4) == rank
