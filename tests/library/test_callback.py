import pytest
import torch
from datasets import Dataset
from library.trainer_job import make_trainer, sequences
from peft import LoraConfig, PeftModel, get_peft_model, inject_adapter_in_model
from safetensors.torch import load_file
from tiny import IDS, ROOT, VOCAB, logits, run_process, tiny_model, torchrun
from transformers import (
    AutoModelForCausalLM,
    BitsAndBytesConfig,
    T5Config,
    T5ForConditionalGeneration,
    Trainer,
    TrainerCallback,
    TrainingArguments,
)

from relora import ReLoRACallback
from relora.util.errors import UserError

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


def saved(folder):
    return load_file(folder / "adapter_model.safetensors")


def finished(folder, checkpoint=None, **options):
    trainer = make_trainer(folder, **options)
    trainer.train(checkpoint and str(checkpoint))
    trainer.save_model()
    return trainer


def logged(trainer, key):
    return [row[key] for row in trainer.state.log_history if key in row]


def assert_close(first, second, tolerance=2e-6):
    torch.testing.assert_close(first, second, rtol=0, atol=tolerance)


def test_the_saved_adapter_has_rank_cycles_times_r_and_reloads_with_plain_peft(tmp_path):
    trainer = finished(tmp_path, lr_scheduler_type="constant")
    loaded = PeftModel.from_pretrained(tiny_model(), tmp_path)
    assert_close(logits(loaded), logits(trainer.model))
    name = "model.layers.1.mlp.up_proj.weight"
    update = loaded.merge_and_unload().state_dict()[name] - tiny_model().state_dict()[name]
    assert torch.linalg.matrix_rank(update, rtol=1e-4) == 9
    assert logged(trainer, "learning_rate") == pytest.approx([5e-3] * 3 + [5e-6, 5e-3, 5e-3] * 2)


@pytest.mark.parametrize(
    ("loading", "options"),
    [
        ({}, {"gradient_accumulation_steps": 2, "cycle": {"restart_init": "orthogonal"}}),
        ({}, {"name": "french", "optim": "adafactor"}),
        ({"dtype": torch.bfloat16}, {"cycle": {"relora_warmup_steps": 2}}),
        ({"quantization_config": BitsAndBytesConfig(load_in_4bit=True), "device_map": "cpu"}, {}),
    ],
    ids=["accumulating", "named", "bfloat16", "4bit"],
)
@pytest.mark.slow
def test_a_resumed_run_equals_the_uninterrupted_one(tmp_path, base, loading, options):
    def run(folder, checkpoint=None):
        model = AutoModelForCausalLM.from_pretrained(base, **loading)
        trainer = finished(tmp_path / folder, checkpoint, model=model, **options)
        return saved(tmp_path / folder / options.get("name", "")), logged(trainer, "loss")

    whole = run("whole")
    for step in (3, 7):
        assert_close(run(f"from_{step}", tmp_path / f"whole/checkpoint-{step}"), whole, 0)


def test_the_same_trainer_resumes_after_it_has_finished(tmp_path):
    trainer = finished(tmp_path)
    expected = logits(trainer.model)
    trainer.train(str(tmp_path / "checkpoint-4"))
    assert torch.equal(logits(trainer.model), expected)


@pytest.mark.parametrize("name", ["default", "french"])
def test_the_best_model_is_loaded_with_its_own_cycles(tmp_path, name):
    options = {"eval_strategy": "steps", "eval_steps": 1, "load_best_model_at_end": True}
    trainer = make_trainer(tmp_path, name=name, metric_for_best_model="score", **options)
    trainer.compute_metrics = lambda _: {"score": -abs(trainer.state.global_step - 5)}
    trainer.train()
    trainer.save_model()
    losses = logged(trainer, "eval_loss")
    assert trainer.evaluate()["eval_loss"] == pytest.approx(losses[4], abs=1e-6)
    assert abs(losses[4] - losses[-1]) > 1e-4
    inner = name.replace("default", "")
    assert_close(saved(tmp_path / inner), saved(tmp_path / "checkpoint-5" / inner), 0)


def test_an_encoder_decoder(tmp_path):
    def t5():
        torch.manual_seed(0)
        shape = {"d_model": 16, "d_kv": 4, "d_ff": 24, "num_layers": 1, "num_heads": 2}
        return T5ForConditionalGeneration(
            T5Config(vocab_size=VOCAB, decoder_start_token_id=0, **shape)
        )

    evaluation = {"eval_strategy": "steps", "eval_steps": 9, "per_device_eval_batch_size": 4}
    trainer = finished(tmp_path, model=t5(), task="SEQ_2_SEQ_LM", **evaluation)
    loaded = PeftModel.from_pretrained(t5(), tmp_path).eval()
    ids = torch.stack([row["labels"] for row in trainer.eval_dataset])
    loss = loaded(input_ids=ids, labels=ids).loss.item()
    assert loss == pytest.approx(logged(trainer, "eval_loss")[-1], abs=1e-5)
    assert loaded.peft_config["default"].r == 8  # three cycles of 3, on layers of 8 outputs


@pytest.mark.slow
def test_two_processes_train_and_resume_as_one_does(tmp_path):
    command = torchrun(2, ROOT / "tests/library/trainer_job.py", tmp_path)
    done = run_process(command, PYTHONPATH=f"{ROOT}:{ROOT / 'tests'}")
    assert done.returncode == 0, done.stderr[-3000:]
    assert_close(saved(tmp_path / "resumed"), saved(tmp_path / "whole"), 0)
    alone = finished(tmp_path / "alone", per_device_train_batch_size=4).model
    loaded = PeftModel.from_pretrained(tiny_model(), tmp_path / "whole")
    assert_close(loaded(IDS).logits, logits(alone), 2e-4)


@pytest.mark.parametrize("name", ["DeepSpeed", "FSDP"])
def test_sharding_is_refused_by_name(tmp_path, name):
    trainer = make_trainer(tmp_path)
    setattr(trainer.args, name.lower(), "on")
    with pytest.raises(UserError, match=name):
        ReLoRACallback().on_init_end(trainer.args, trainer.state, trainer.control, trainer.model)


def test_a_model_that_was_loaded_from_the_checkpoint_resumes_too(tmp_path):
    whole, checkpoint = finished(tmp_path / "whole"), tmp_path / "whole/checkpoint-7"
    model = PeftModel.from_pretrained(tiny_model(), checkpoint, is_trainable=True)
    callback = ReLoRACallback(3, relora_warmup_steps=1, prune_ratio=0.6)
    Trainer(model, whole.args, train_dataset=whole.train_dataset, callbacks=[callback]).train(
        str(checkpoint)
    )
    assert torch.equal(logits(model), logits(whole.model))


class Reporter(TrainerCallback):
    """Comes before ReLoRA's callback, as those of `report_to` do."""

    def __init__(self):
        self.rows = []

    def on_log(self, args, state, control, logs, **_):
        self.rows.append(logs | {"step": state.global_step})


@pytest.mark.parametrize("kind", ["SFT", "DPO", "GRPO"])
def test_trl_logs_the_restarts_and_the_true_rate_and_keeps_its_reference(tmp_path, base, kind):
    import trl

    records = {
        "SFT": {"text": "the quick fox"},
        "DPO": {"prompt": "the", "chosen": " quick fox", "rejected": " lazy dog"},
        "GRPO": {"prompt": "the"},
    }
    options = {"max_steps": 6, "learning_rate": 5e-3, "lr_scheduler_type": "constant"}
    options |= {"use_cpu": True, "bf16": False, "per_device_train_batch_size": 2}
    lora = LoraConfig(r=3, target_modules="all-linear", task_type="CAUSAL_LM")
    model, given = AutoModelForCausalLM.from_pretrained(base), {"peft_config": lora}
    if kind == "DPO":  # its reference is then a second adapter; GRPO's is the disabled one
        model, given = get_peft_model(model, lora), {}
    if kind == "GRPO":
        options |= {"num_generations": 2, "max_completion_length": 4, "beta": 0.1}
        given["reward_funcs"] = lambda completion_ids, **_: [float(c[0]) for c in completion_ids]
    reporter = Reporter()
    trainer = getattr(trl, f"{kind}Trainer")(
        model,
        args=getattr(trl, f"{kind}Config")(str(tmp_path), **options),
        train_dataset=Dataset.from_list([records[kind]] * 8),
        callbacks=[reporter, ReLoRACallback(3)],
        **given,
    )
    trainer.train()
    for history in (trainer.state.log_history, reporter.rows):
        assert [(row["step"], row["restart"]) for row in history if "restart" in row] == [(3, 1)]
        rates = {row["step"]: row["learning_rate"] for row in history if "learning_rate" in row}
        assert rates[4] == pytest.approx(5e-6)
    original = AutoModelForCausalLM.from_pretrained(base)
    with trl.trainer.utils.use_adapter(trainer.model, "ref" if kind == "DPO" else None):
        assert_close(logits(trainer.model), logits(original))
    assert not torch.allclose(logits(trainer.model), logits(original), atol=1e-3)
    loaded = PeftModel.from_pretrained(original, tmp_path / "checkpoint-6")
    assert_close(logits(loaded), logits(trainer.model))


def test_a_resume_that_gives_no_cycle_keeps_the_one_that_the_run_began_with(tmp_path):
    finished(tmp_path, cycle={"relora_steps": 2}, max_steps=4)
    longer = finished(
        tmp_path, tmp_path / "checkpoint-2", cycle={"relora_steps": None}, max_steps=7
    )
    assert [row["step"] for row in longer.state.log_history if "restart" in row] == [2, 4, 6]


def test_a_cycle_that_leaves_no_restart_is_honoured_with_a_warning(tmp_path, capsys):
    assert logged(finished(tmp_path, max_steps=3), "restart") == []
    assert "before its first restart (relora_steps=3)" in capsys.readouterr().err


class Wrapper(torch.nn.Module):
    def __init__(self, inner):
        super().__init__()
        self.inner = inner

    def forward(self, input_ids, labels=None):
        return self.inner(input_ids, labels=labels)


@pytest.mark.parametrize(
    "adapt",
    [
        lambda lora: Wrapper(get_peft_model(tiny_model(), lora)),
        lambda lora: inject_adapter_in_model(lora, tiny_model()),
    ],
    ids=["inside_a_module", "injected"],
)
def test_adapters_outside_a_peft_model_resume_too(tmp_path, adapt):
    args = TrainingArguments(tmp_path, max_steps=6, save_steps=5, learning_rate=1e-2, use_cpu=True)

    def trained(checkpoint=None):
        model = adapt(LoraConfig(r=2, target_modules=["q_proj", "v_proj"]))
        Trainer(model, args, train_dataset=sequences(0), callbacks=[ReLoRACallback(2)]).train(
            checkpoint
        )
        return model(IDS).logits

    assert torch.equal(trained(), trained(str(tmp_path / "checkpoint-5")))
