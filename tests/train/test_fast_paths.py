import copy

import pytest
import torch
from peft import LoraConfig, inject_adapter_in_model
from tiny import VOCAB, assert_alike, losses, tiny_model, train
from torch.utils._python_dispatch import TorchDispatchMode

import train_relora
from relora.config import Config
from relora.fast import head
from relora.fast.activations import recompute_activations
from relora.fast.lora import _DroppedProduct, speed_up_lora
from relora.loss import autocast, predict
from relora.optimizers.muon import Float32Muon
from relora.run.metrics.measure import flops_per_token

CPU = torch.device("cpu")
KINDS = ["llama", "gpt2", "gpt_neox", "qwen2", "gemma2"]

pytestmark = pytest.mark.filterwarnings("ignore:fan_in_fan_out")


def adapted(kind, rank=3, dropout=0.0):
    """With every parameter off its init, and all but the adapted weights trainable."""
    model = tiny_model(kind)
    lora = LoraConfig(r=rank, lora_alpha=5, lora_dropout=dropout, target_modules="all-linear")
    for name, parameter in inject_adapter_in_model(lora, model).named_parameters():
        parameter.data += 0.05 * torch.randn_like(parameter)
        parameter.requires_grad = "base_layer.weight" not in name
    return model


def batch(rows, length):
    ids = torch.randint(VOCAB, (rows, length), generator=torch.Generator().manual_seed(0))
    labels = ids.clone()
    labels[0, : length // 2] = labels[-1, -1] = -100
    return {"input_ids": ids, "labels": labels}


def sped_up(model, precision="no", checkpointing=False):
    speed_up_lora(model)
    recompute_activations(model, checkpointing)
    if checkpointing:
        enable = getattr(model, "activation_checkpointing_enable", None)  # its newer name
        (enable or model.gradient_checkpointing_enable)({"use_reentrant": False})
    head.skip_logits_if_possible(model, CPU)

    def loss_of(**inputs):
        with autocast(Config(mixed_precision=precision), CPU):
            return predict(model, inputs).loss

    return loss_of


def assert_matches_the_models_own_loss(plain, inputs, precision="no", checkpointing=False):
    fast = copy.deepcopy(plain)
    loss_of = sped_up(fast, precision, checkpointing)
    torch.manual_seed(0)
    expected = plain(**inputs).loss
    expected.backward()
    torch.manual_seed(0)
    found = loss_of(**inputs) / (inputs["labels"][:, 1:] != -100).sum()
    found.backward()
    tolerance = 1e-5 if precision == "no" else 0.04
    assert found.item() == pytest.approx(expected.item(), rel=tolerance / 10)
    for (name, theirs), ours in zip(plain.named_parameters(), fast.parameters(), strict=True):
        if theirs.requires_grad:
            assert (ours.grad - theirs.grad).norm() <= tolerance * theirs.grad.norm() + 1e-7, name


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize(
    ("rank", "rows", "dropout"),
    [(3, 5, 0), (20, 5, 0), (3, 1, 0), (3, 5, 0.3)],
    ids=["summed", "dense_gradient", "two_branches", "dropout"],
)
def test_loss_and_gradients_are_the_plain_ones(monkeypatch, kind, rank, rows, dropout):
    def with_the_fast_paths_masks(layer, x):
        ones = torch.ones_like(x).flatten(0, -2)
        return x * _DroppedProduct.apply(ones, torch.eye(x.shape[-1]), layer.p).view(x.shape)

    if dropout:
        monkeypatch.setattr(torch.nn.Dropout, "forward", with_the_fast_paths_masks)
    monkeypatch.setitem(head._CHUNK, "cpu", 7 * VOCAB)
    assert_matches_the_models_own_loss(adapted(kind, rank, dropout), batch(rows, 15))


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("precision", ["no", "bf16", "fp16"])
@pytest.mark.parametrize("checkpointing", [False, True])
def test_also_under_autocast_and_checkpointing(monkeypatch, kind, precision, checkpointing):
    monkeypatch.setitem(head._CHUNK, "cpu", 30 * VOCAB)
    assert_matches_the_models_own_loss(adapted(kind), batch(5, 15), precision, checkpointing)


def test_the_loss_is_no_view_which_fsdp_would_warn_of():
    targets = torch.arange(2)
    loss = head.chunked_loss(torch.nn.Linear(4, 5), targets, targets, torch.ones(1, 2, 4))
    assert loss._base is None


def test_a_head_with_a_bias():
    model = adapted("llama")
    model.lm_head.bias = torch.nn.Parameter(torch.randn(VOCAB))
    assert_matches_the_models_own_loss(model, batch(5, 15))


@pytest.mark.parametrize(
    ("kind", "changes", "is_chunked"),
    [
        *[(kind, {}, True) for kind in KINDS[:4]],
        ("gemma2", {"final_logit_softcapping": None}, True),
        ("gemma2", {"final_logit_softcapping": 30.0}, False),
        ("granite", {"logits_scaling": 8.0, "num_hidden_layers": 0, "hidden_size": 64}, False),
    ],
)
def test_capped_or_scaled_logits_fall_back(kind, changes, is_chunked):
    assert head.head_gives_the_logits(tiny_model(kind, **changes), CPU) == is_chunked


@pytest.mark.parametrize(
    ("kind", "changes", "count"),
    [("llama", {}, 7), ("llama", {"hidden_act": "gelu"}, 5), ("gemma2", {}, 0)],
)
def test_only_modules_that_pass_the_probe_are_changed(kind, changes, count):
    model = tiny_model(kind, **changes)
    recompute_activations(model, checkpointing=False)
    assert sum("forward" in vars(module) for module in model.modules()) == count


class Watch(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.largest, self.syncs = 0, 0

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **(kwargs or {}))
        self.largest = max(self.largest, result.numel() if torch.is_tensor(result) else 0)
        self.syncs += function is torch.ops.aten._local_scalar_dense.default
        return result


@pytest.mark.parametrize("kind", KINDS[:4])
def test_a_pass_holds_no_whole_logits_and_adds_no_wait_for_the_device(monkeypatch, kind):
    monkeypatch.setitem(head._CHUNK, "cpu", 20 * VOCAB)
    loss_of, stock, inputs = sped_up(adapted(kind)), tiny_model(kind), batch(8, 30)
    with Watch() as seen:
        loss_of(**inputs).backward()
    with Watch() as models_own:  # transformers reads one value back, to find packed rows
        stock(input_ids=inputs["input_ids"], use_cache=False)
    assert seen.largest < 8 * 30 * VOCAB / 2 <= models_own.largest
    assert seen.syncs == models_own.syncs <= 1


def test_one_flag_turns_them_off_and_the_run_is_the_same(tmp_path, pretraining, monkeypatch):
    fast = train(tmp_path / "fast", **pretraining)
    real_export = train_relora.export

    def export(state, *rest):
        assert not head.can_skip_logits(state.weights.model)
        assert not any("forward" in vars(module) for module in state.weights.model.modules())
        real_export(state, *rest)

    monkeypatch.setattr(train_relora, "export", export)
    plain = train(tmp_path / "plain", **pretraining, fast_paths=False)
    assert_alike(fast, plain)
    assert losses(fast) != losses(plain)


@pytest.mark.slow
@pytest.mark.parametrize("options", [{}, {"quantize": "nf4"}], ids=str)
def test_compiled_blocks_match_and_a_restart_compiles_nothing(
    tmp_path, fine_tuning, monkeypatch, options
):
    eager = train(tmp_path / "eager", **fine_tuning, **options)
    real_restart, graphs = train_relora.restart_adapters, []

    def restart(*arguments):
        graphs.append(torch._dynamo.utils.counters["stats"]["unique_graphs"])
        real_restart(*arguments)

    torch._dynamo.reset()
    torch._dynamo.utils.counters.clear()
    monkeypatch.setattr(train_relora, "restart_adapters", restart)
    assert_alike(train(tmp_path / "compiled", **fine_tuning, **options, compile=True), eager)
    assert 0 < graphs[0] == graphs[1] == torch._dynamo.utils.counters["stats"]["unique_graphs"]


def test_a_frozen_matrix_counts_two_thirds_of_a_trained_one():
    model = tiny_model("qwen2")
    body = sum(p.numel() for name, p in model.named_parameters() if name.endswith("proj.weight"))
    attention = 6 * 2 * 32 * 24
    assert flops_per_token(model, 24) == 6 * (body + 32 * VOCAB) + attention
    assert flops_per_token(model.requires_grad_(False), 24) == 4 * (body + 32 * VOCAB) + attention


def test_muon_in_float32_makes_pytorchs_update_without_its_rounding():
    def update(kind):
        weight = torch.nn.Parameter(torch.zeros(12, 20))
        weight.grad = torch.randn(12, 20, generator=torch.Generator().manual_seed(0))
        kind([weight], lr=1.0, weight_decay=0.0, adjust_lr_fn="match_rms_adamw").step()
        return weight.detach()

    plain, fast = update(torch.optim.Muon), update(Float32Muon)
    torch.testing.assert_close(fast, plain, rtol=0, atol=0.026)
    assert not torch.equal(fast, fast.bfloat16().float())


@pytest.mark.parametrize("p", [0.1, 0.5])
def test_quick_masks_drop_their_share_evenly_and_have_dropouts_gradients(p):
    x, a = torch.randn(999, 65, requires_grad=True), torch.randn(3, 65, requires_grad=True)

    def product(factor):
        torch.manual_seed(0)
        return _DroppedProduct.apply(x, factor, p)

    is_kept = product(torch.eye(65)) != 0
    for lane in range(4):  # of the four numbers that one draw serves
        assert is_kept.flatten()[lane::4].float().mean() == pytest.approx(1 - p, abs=0.015)
    found, expected = product(a), (x * is_kept / (1 - p)) @ a.T
    torch.testing.assert_close(found, expected)
    gradients = [torch.autograd.grad(y.square().mean(), [x, a]) for y in (found, expected)]
    torch.testing.assert_close(*gradients)
