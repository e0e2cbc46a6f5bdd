import copy
import io
import json
import signal
import subprocess
import sys

import pytest
import torch
from accelerate import Accelerator
from peft import (
    IA3Config,
    LoraConfig,
    PeftModel,
    get_peft_model,
    get_peft_model_state_dict,
    set_peft_model_state_dict,
)
from tiny import IDS, ROOT, logits, tiny_model
from torch.optim import lr_scheduler
from torch.utils.flop_counter import FlopCounterMode
from transformers import AutoModelForCausalLM, BitsAndBytesConfig

from relora import ReLoRA
from relora.config import CycleOptions
from relora.library.loop import RestartOptions
from relora.restart import factors, lora_layers
from relora.util.errors import UserError

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")

BASES = {
    "float32": {},
    "bfloat16": {"dtype": torch.bfloat16},
    "4bit": {"load_in_4bit": True, "bnb_4bit_quant_type": "nf4"},
    "4bit_double": {"load_in_4bit": True, "bnb_4bit_use_double_quant": True},
    "8bit": {"load_in_8bit": True},
}


def load_base(folder, kind="float32"):
    options = BASES[kind]
    if "bit" in kind:
        options = {"quantization_config": BitsAndBytesConfig(**options), "device_map": "cpu"}
    model = AutoModelForCausalLM.from_pretrained(folder, **options)
    for module in model.modules():  # bitsandbytes' inference kernel for CPUs needs wider layers
        module.support_avx512bf16_for_cpu = False
    return model


@pytest.fixture(scope="module")
def wide_base(tmp_path_factory):
    config, folder = tiny_model().config, tmp_path_factory.mktemp("wide")
    config.update({"hidden_size": 256, "intermediate_size": 512, "num_hidden_layers": 1})
    AutoModelForCausalLM.from_config(config).save_pretrained(folder)
    return folder


def adapted(model, name="default", **options):
    torch.manual_seed(0)
    options = {"r": 3, "lora_alpha": 5, "target_modules": "all-linear"} | options
    return get_peft_model(model, LoraConfig(**options), adapter_name=name)


def adam(model, lr=5e-3):
    return torch.optim.AdamW([p for p in model.parameters() if p.requires_grad], lr=lr)


def run(model, optimizer, restarts, steps, scheduler=None):
    for step in steps:
        ids = torch.randint(301, (4, 12), generator=torch.Generator().manual_seed(step))
        model.train()(input_ids=ids, labels=ids).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        if scheduler:
            scheduler.step()
        restarts.step()


def trained(model, steps=8, **options):
    optimizer = adam(model)
    restarts = ReLoRA(model, optimizer, relora_steps=3, relora_warmup_steps=1, **options)
    run(model, optimizer, restarts, range(steps))
    return restarts


def updates(model):
    return {
        name: layer.scaling[layer.active_adapters[0]] * (factors(layer)[1] @ factors(layer)[0])
        for name, layer in lora_layers(model).items()
    }


def assert_close(first, second, tolerance=2e-6):
    torch.testing.assert_close(first, second, rtol=0, atol=tolerance)


@pytest.mark.parametrize(
    ("kind", "options"),
    [
        ("llama", {}),
        ("gpt2", {}),
        (
            "llama",
            {"use_rslora": True, "rank_pattern": {"q_proj": 2}, "alpha_pattern": {"o_proj": 9}},
        ),
        ("llama", {"use_dora": True}),
        ("llama", {"target_modules": ["embed_tokens", "lm_head"], "modules_to_save": ["norm"]}),
        ("qwen2", {"target_modules": ["embed_tokens", "lm_head", "q_proj"]}),
        ("gemma2", {"target_modules": ["embed_tokens"]}),
        ("qwen2", {"target_modules": ["q_proj"], "lora_bias": True}),
        ("llama", {"name": "french"}),
    ],
    ids=str,
)
def test_what_is_saved_during_and_after_a_run_loads_with_plain_peft(tmp_path, kind, options):
    model = adapted(tiny_model(kind), **options)
    restarts = trained(model)
    live = logits(model)
    assert not torch.allclose(live, logits(tiny_model(kind)), atol=1e-3)
    model.save_pretrained(tmp_path / "during")
    restarts.finish()
    model.save_pretrained(tmp_path / "after")
    assert_close(logits(model), live)
    for folder in ("during", "after"):
        loaded = PeftModel.from_pretrained(
            tiny_model(kind), tmp_path / folder / options.get("name", "")
        )
        assert_close(logits(loaded), live)
        with loaded.disable_adapter():
            assert torch.equal(logits(loaded), logits(tiny_model(kind)))


@pytest.mark.parametrize("kind", BASES)
def test_tiny_updates_all_reach_the_adapter_and_the_base_is_given_back(tmp_path, base, kind):
    model = adapted(load_base(base, kind))
    original, optimizer, cycles = logits(model), adam(model, lr=1e-5), []
    restarts = ReLoRA(model, optimizer, relora_steps=2, relora_warmup_steps=0)
    restart = restarts.restart
    restarts.restart = lambda: (cycles.append(updates(model)), restart())
    run(model, optimizer, restarts, range(8))
    restarts.finish()
    model.save_pretrained(tmp_path)

    for name, update in updates(PeftModel.from_pretrained(load_base(base), tmp_path)).items():
        expected = sum(cycle[name] for cycle in cycles)
        assert (update - expected).norm() < 1e-5 * expected.norm()
        assert torch.linalg.matrix_rank(update, rtol=1e-5) == 4 * 3
    assert json.loads((tmp_path / "adapter_config.json").read_text())["r"] == 4 * 3
    with model.disable_adapter():
        assert_close(logits(model), original, 0)


@pytest.mark.parametrize("kind", BASES)
def test_a_restart_keeps_an_update_far_below_the_weights_rounding_on_average(wide_base, kind):
    model = adapted(load_base(wide_base, kind), r=24, lora_alpha=12, target_modules=["up_proj"])
    restarts, (layer,) = trained(model, steps=0), lora_layers(model).values()
    inputs = torch.eye(256, dtype=model.dtype)
    before = layer(inputs).float()
    factors(layer)[1].data.normal_(std=2e-3 if "4bit" in kind else 2e-4)
    (update,) = updates(model).values()
    restarts.restart()
    kept = ((layer(inputs).float() - before) * update.T).sum() / update.square().sum()
    assert kept.item() == pytest.approx(1, abs=0.15)


@pytest.mark.parametrize("kind", ["4bit", "4bit_double", "8bit"])
def test_past_the_bound_a_quantized_layer_keeps_the_largest_directions(wide_base, kind):
    model = adapted(load_base(wide_base, kind), r=16, lora_alpha=8, target_modules=["up_proj"])
    restarts, (layer,) = trained(model, steps=0), lora_layers(model).values()
    inputs, total = torch.eye(256), 0
    base = layer(inputs)
    for _ in range(2):  # the bound is 21. Each cycle has two large directions, and 14 small ones.
        factors(layer)[1].data.normal_(std=1e-5)[:, :2] *= 100
        total += updates(model).popitem()[1].T
        restarts.restart()
    assert not torch.allclose(layer(inputs), base + total, atol=1e-6)
    assert (layer(inputs) - base - total).norm() < (
        0.3 if kind == "4bit_double" else 0.1
    ) * total.norm()


def test_merging_the_adapter_into_a_quantized_base_includes_the_frozen_factors(base):
    model = adapted(load_base(base, "8bit"))
    trained(model, steps=9)
    live = logits(model)
    with model.disable_adapter():
        original = logits(model)
    model.merge_adapter()
    assert (logits(model) - live).norm() < 0.1 * (original - live).norm()


def test_a_quantized_layer_is_not_quantized_again_while_its_cycles_are_cheap_to_run(wide_base):
    model = adapted(load_base(wide_base, "4bit"), target_modules=["up_proj"])
    restarts, before = trained(model), logits(model)
    restarts.restart()
    assert_close(logits(model), before, 1e-5)


@pytest.mark.parametrize("kind", ["4bit", "8bit"])
def test_a_step_on_a_quantized_base_stops_growing_with_the_restarts(base, kind):
    def operations(steps):
        trained(model := adapted(load_base(base, kind)), steps)
        with FlopCounterMode(display=False) as counter:
            model(IDS, labels=IDS).loss.backward()
        return counter.get_total_flops()

    assert operations(16) == operations(7) < 1.25 * operations(1)


@pytest.mark.parametrize("kind", BASES)
def test_a_disabled_adapter_shows_the_original_model_between_forward_and_backward(base, kind):
    model = adapted(load_base(base, kind))
    trained(model)
    expected = torch.autograd.grad(
        model(IDS, labels=IDS).loss, adam(model).param_groups[0]["params"]
    )
    loss = model(IDS, labels=IDS).loss
    with model.disable_adapter(), torch.no_grad():
        assert_close(model(IDS).logits, load_base(base, kind).train()(IDS).logits.detach(), 0)
    assert_close(torch.autograd.grad(loss, adam(model).param_groups[0]["params"]), expected, 0)


def test_another_adapter_on_the_same_base_is_left_alone():
    model = adapted(tiny_model())
    model.add_adapter("reference", LoraConfig(target_modules=["q_proj"], init_lora_weights=False))
    model.set_adapter("reference")
    expected = logits(model)
    model.set_adapter("default")
    trained(model)
    live = logits(model)
    model.set_adapter("reference")
    assert torch.equal(logits(model), expected)
    model.set_adapter("default")
    assert_close(logits(copy.deepcopy(model).merge_and_unload()), live)


SCHEDULERS = {
    "none": lambda optimizer: None,
    "absolute": lambda optimizer: lr_scheduler.LambdaLR(optimizer, lambda step: 1 - step / 40),
    "chained": lambda optimizer: lr_scheduler.CosineAnnealingLR(optimizer, 40),
}


@pytest.mark.parametrize("scheduler_is_last", [False, True])
@pytest.mark.parametrize("kind", SCHEDULERS)
def test_the_dip_multiplies_any_schedule(kind, scheduler_is_last):
    def rates(dips):
        model = adapted(tiny_model())
        optimizer, seen = adam(model), []
        scheduler = SCHEDULERS[kind](optimizer)
        restarts = ReLoRA(model, optimizer, 5, relora_warmup_steps=2 * dips, max_steps=10)
        optimizer.register_step_pre_hook(lambda o, *_: seen.append(o.param_groups[0]["lr"]))
        for _ in range(10):
            optimizer.step()
            for stepper in [scheduler, restarts][:: -1 if scheduler_is_last else 1]:
                if stepper:
                    stepper.step()
        return torch.tensor(seen, dtype=torch.float64)

    assert (rates(True) / rates(False)).tolist() == pytest.approx(
        [1] * 5 + [0.001, 0.5005, 1, 1, 1]
    )


@pytest.mark.parametrize("stop", [3, 4, 7])
@pytest.mark.parametrize(
    ("kind", "model_is_loaded", "init"),
    [
        ("float32", "never", "orthogonal"),
        ("float32", "first", "random"),
        ("bfloat16", "last", "random"),
        ("4bit", "never", "random"),
    ],
)
def test_a_loaded_state_goes_on_as_the_run_would_have(base, kind, model_is_loaded, init, stop):
    def start(saved_model=None):
        model = adapted(load_base(base, kind))
        optimizer = adam(model)
        scheduler = SCHEDULERS["chained"](optimizer)
        options = {"relora_warmup_steps": 2, "restart_init": init, "prune_ratio": 0.5}
        restarts = ReLoRA(model, optimizer, 3, **options)
        if saved_model:
            model.load_state_dict(saved_model)
        return model, optimizer, restarts, scheduler

    first, file = start(), io.BytesIO()
    run(*first[:3], range(stop), first[3])
    torch.save([part.state_dict() for part in first], file)
    run(*first[:3], range(stop, 11), first[3])

    states = torch.load(io.BytesIO(file.getvalue()), weights_only=True)
    second = start(states[0] if model_is_loaded == "first" else None)
    for number in [1, 2, 3] + [0] * (model_is_loaded == "last"):
        second[number].load_state_dict(states[number])
    run(*second[:3], range(stop, 11), second[3])
    for _, _, restarts, _ in (first, second):
        restarts.finish()
    assert_close(updates(first[0]), updates(second[0]), 0)
    assert_close(logits(first[0]), logits(second[0]), 0)


def test_a_state_for_another_base_or_rank_is_refused():
    state = trained(adapted(tiny_model())).state_dict()
    with pytest.raises(UserError, match="original base"):
        trained(adapted(tiny_model(seed=1)), steps=0).load_state_dict(state)
    with pytest.raises(UserError, match="another rank"):
        trained(adapted(tiny_model(), r=4), steps=0).load_state_dict(state)


@pytest.mark.parametrize("init", ["gradient", "orthogonal"])
def test_an_adapter_that_was_trained_before_is_kept_by_another_init(init):
    model = adapted(tiny_model(), init_lora_weights=False)
    before = logits(model)
    trained(model, 0, restart_init=init, sample_loss=lambda: model(IDS, labels=IDS).loss).finish()
    assert_close(logits(model), before)


def test_accelerates_accumulation_counts_optimizer_steps():
    accelerator, model = Accelerator(gradient_accumulation_steps=2, cpu=True), adapted(tiny_model())
    model, optimizer = accelerator.prepare(model, adam(model))
    restarts, restarted = ReLoRA(model, optimizer, relora_steps=2), []
    for _ in range(8):
        with accelerator.accumulate(model):
            accelerator.backward(model(IDS, labels=IDS).loss)
            optimizer.step()
            restarted.append(restarts.step())
            optimizer.zero_grad()
    Accelerator(cpu=True)  # the count of micro-batches is global
    assert restarted == [False, False, False, True] * 2


def with_trained_base():
    return adapted(tiny_model()).requires_grad_(True)


@pytest.mark.parametrize(
    ("make", "options", "cause"),
    [
        (tiny_model, {}, "get_peft_model"),
        (lambda: get_peft_model(tiny_model(), IA3Config()), {}, "IA3"),
        (lambda: adapted(tiny_model(), init_lora_weights="pissa"), {}, "pissa"),
        (with_trained_base, {}, "trainable.*Freeze it"),
        (lambda: adapted(tiny_model()), {"relora_step": 3}, "Did you mean relora_steps"),
        (lambda: adapted(tiny_model()), {"optimizer_reset": "all"}, "optimizer_reset must be"),
        (lambda: adapted(tiny_model()), {"relora_steps": 0}, "relora_steps.*at least 1"),
        (lambda: adapted(tiny_model()), {"restart_init": "gradient"}, "sample_loss"),
    ],
)
def test_what_cannot_work_is_refused_at_the_start(make, options, cause):
    model = make()
    with pytest.raises(UserError, match=cause):
        ReLoRA(model, adam(model), **options)


def test_a_factor_that_the_optimizer_lacks_is_named():
    model = adapted(tiny_model())
    optimizer = torch.optim.SGD([p for n, p in model.named_parameters() if "lora_A" in n])
    with pytest.raises(UserError, match=r"q_proj\.B is frozen or missing from the optimizer"):
        ReLoRA(model, optimizer)


def test_importing_the_package_loads_neither_peft_nor_transformers():
    code = "import sys, relora; print({'peft', 'transformers'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", code], cwd=ROOT).strip() == b"set()"


def test_a_model_that_is_merged_before_the_end_keeps_its_cycles():
    model = adapted(tiny_model())
    restarts, live = trained(model), logits(model)
    merged = model.merge_and_unload()
    restarts.finish()
    assert_close(logits(merged), live)


def test_other_ways_to_the_base_find_the_original():
    model, original = adapted(tiny_model()), logits(tiny_model())
    trained(model)
    live = logits(model)
    model.merge_adapter()
    with model.disable_adapter():
        assert torch.equal(logits(model), original)
    model.add_adapter("new", LoraConfig(target_modules=["q_proj"]))
    model.set_adapter("new")
    assert torch.equal(logits(model), original)
    model.set_adapter("default")
    assert_close(logits(model), live)
    assert torch.equal(logits(model.unload()), original)


@pytest.mark.parametrize(("kind", "targets"), [("llama", "all-linear"), ("qwen2", ["lm_head"])])
def test_the_usual_ways_to_save_or_copy_give_the_trained_model(tmp_path, kind, targets):
    def fresh(**options):
        return adapted(tiny_model(kind), target_modules=targets, **options)

    restarts = trained(model := fresh())
    expected = logits(model)
    torch.save(model, tmp_path / "model.pt")
    copies = [copy.deepcopy(model), torch.load(tmp_path / "model.pt", weights_only=False)]
    copies += [wide := fresh(r=9, lora_alpha=15), in_training := fresh()]
    set_peft_model_state_dict(wide, get_peft_model_state_dict(model))
    trained(in_training, steps=0)
    in_training.load_state_dict(model.state_dict())
    model.save_pretrained(tmp_path)
    model.load_adapter(tmp_path, "copy")
    run(model, restarts.optimizer, restarts, range(3))
    model.set_adapter("copy")
    for other in [*copies, model]:
        assert_close(logits(other), expected)


def test_an_earlier_state_dict_brings_back_its_own_cycles():
    restarts = trained(model := adapted(tiny_model()), steps=4)
    best, expected = copy.deepcopy(model.state_dict()), logits(model)
    run(model, restarts.optimizer, restarts, range(4))
    model.load_state_dict(best)
    restarts.finish()
    assert_close(logits(model), expected)
    with model.disable_adapter():
        assert torch.equal(logits(model), logits(tiny_model()))


def test_a_copy_or_a_load_that_would_lose_cycles_is_refused():
    model = adapted(tiny_model())
    model.add_adapter("teacher", model.peft_config["default"])
    restarts, expected = trained(model), logits(model)
    with pytest.raises(UserError, match="would lack the finished cycles"):
        model.add_adapter("copy", model.peft_config["default"])
    with pytest.raises(UserError, match="teacher has rank 3"):
        set_peft_model_state_dict(model, get_peft_model_state_dict(model), "teacher")
    with pytest.raises(UserError, match="another base weight"):
        model.load_state_dict(dict(model.named_parameters()))
    assert torch.equal(logits(model), expected)
    model.set_adapter("teacher")
    for refused in (restarts.restart, lambda: trained(model)):
        with pytest.raises(UserError, match="set_adapter"):
            refused()


def test_sequences_of_one_batch_can_take_the_base_and_the_adapter():
    trained(model := adapted(tiny_model()))
    mixed = model.eval()(IDS[:2], adapter_names=["__base__", "default"]).logits
    assert_close(mixed[0], logits(tiny_model())[0])
    assert_close(mixed[1], logits(model)[1])


@pytest.mark.parametrize("method", ["restart", "finish"])
def test_ctrl_c_waits_until_every_layer_is_done(monkeypatch, method):
    restarts = trained(model := adapted(tiny_model()))
    expected, cat = logits(model), torch.cat
    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(torch, "cat", lambda *args: signal.raise_signal(signal.SIGINT) or cat(*args))
        getattr(restarts, method)()
    signal.signal(signal.SIGINT, previous)
    assert_close(logits(model), expected)
    for a, b in map(factors, lora_layers(model).values()):
        assert not b.any() if method == "restart" else len(a) == 9


def test_a_schedule_free_optimizer_is_refused():
    optimizer = adam(model := adapted(tiny_model()))
    optimizer.train = optimizer.eval = lambda: None
    with pytest.raises(UserError, match="schedule-free"):
        ReLoRA(model, optimizer)


def test_orthogonal_factors_do_not_decay_into_the_weights():
    model = adapted(tiny_model())
    restarts = trained(model, steps=0, restart_init="orthogonal")
    (0 * model(IDS).logits.sum()).backward()
    restarts.optimizer.step()
    assert_close(logits(model), logits(tiny_model()))
    with pytest.raises(UserError, match="group of their own"):
        trained(adapted(tiny_model(), modules_to_save=["norm"]), restart_init="orthogonal")


def test_the_options_have_the_defaults_of_the_flags():
    flags = {name: v for name, v in vars(CycleOptions()).items() if "warm_start" not in name}
    assert vars(RestartOptions()) == flags


def test_a_saved_run_trains_on_at_its_own_rank(tmp_path):
    first = adapted(tiny_model())
    trained(first).finish()
    first.save_pretrained(tmp_path)
    model = PeftModel.from_pretrained(tiny_model(), tmp_path, is_trainable=True)
    restarts = trained(model, steps=0, lora_r=3)
    assert_close(logits(model), logits(first))
    run(model, restarts.optimizer, restarts, range(5))
    restarts.finish()
    assert model.peft_config["default"].r == 9 + 3


@pytest.mark.parametrize("kind", ["float32", "bfloat16"])
def test_the_history_stops_growing_at_full_rank_and_loses_nothing(base, monkeypatch, kind):
    def finished():
        model = adapted(load_base(base, kind), r=8, target_modules=["k_proj"])
        trained(model, steps=14).finish()
        return model

    bounded = finished()
    monkeypatch.setattr("relora.weights.cycles.full_rank", lambda *_: 1000)
    monkeypatch.setattr("relora.library.layer.full_rank", lambda *_: 1000)
    whole = finished()
    assert [m.peft_config["default"].r for m in (bounded, whole)] == [16, 40]
    tolerance = 1e-5 if kind == "float32" else 1e-3
    torch.testing.assert_close(updates(bounded), updates(whole), rtol=0, atol=tolerance)


def replica_of(model):
    """As DataParallel makes one for each GPU: new modules, whose weights are plain tensors."""
    copies = {module: module._replicate_for_data_parallel() for module in model.modules()}
    for module, replica in copies.items():
        replica._modules = {name: copies[child] for name, child in module._modules.items()}
        for name, parameter in module._parameters.items():
            setattr(replica, name, None if parameter is None else parameter.clone())
    return copies[model]


def test_a_replica_under_data_parallel_has_the_finished_cycles():
    model = adapted(tiny_model("qwen2"), target_modules=["q_proj", "lm_head"])
    restarts = ReLoRA(model, optimizer := adam(model), relora_steps=2, relora_warmup_steps=0)
    start = logits(model)
    for _ in range(3):
        model(input_ids=IDS, labels=IDS).loss.backward()
        optimizer.step()
        restarts.step()
    assert not torch.allclose(logits(model), start, atol=1e-3)
    torch.testing.assert_close(logits(replica_of(model)), logits(model))
