import pytest
import torch
from library.trainer_job import make_trainer
from peft import PeftModel
from safetensors.torch import load_file
from tiny import IDS, ROOT, VOCAB, logits, run_process, tiny_model, torchrun
from transformers import (
    AutoModelForCausalLM,
    BitsAndBytesConfig,
    T5Config,
    T5ForConditionalGeneration,
    Trainer,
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
