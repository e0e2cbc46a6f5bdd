"""A run that is given no learning rate."""

import pytest
import yaml
from tiny import assert_identical, rows, train
from transformers import BltConfig, LlamaConfig

from relora.config import Config
from relora.formats.transformers_model import build_empty_model
from relora.run import default_rates
from relora.run.metrics.measure import flops_per_token

PRETRAINED, RANDOM = {"model_name_or_path": "base"}, {"model_config": "shape"}


def rates_at(width, **options):
    shape = LlamaConfig(hidden_size=width, num_hidden_layers=1, num_attention_heads=2)
    return default_rates.default_rates(Config(**options), build_empty_model(shape, False))


@pytest.mark.parametrize(
    ("width", "options", "low", "high"),
    [
        (4096, PRETRAINED | {"method": "full"}, 1e-5, 3e-5),
        (4096, PRETRAINED | {"method": "lora"}, 1e-4, 3e-4),
        (768, RANDOM | {"method": "full"}, 5e-4, 1e-3),
    ],
)
def test_the_rates_of_common_models_are_those_in_common_use(width, options, low, high):
    assert low <= rates_at(width, **options)["learning_rate"] <= high


def test_a_warm_start_has_the_rate_of_its_optimizer_and_the_adapters_have_theirs():
    both = rates_at(512, **PRETRAINED, warm_start_steps=5, warm_start_optim="stateless")
    dense = rates_at(512, **PRETRAINED, method="full", optim="stateless")
    assert both["learning_rate"] == dense["learning_rate"]
    assert both["lora_learning_rate"] == rates_at(512, **PRETRAINED)["learning_rate"]
    assert rates_at(512, **RANDOM, lora_learning_rate=0.5)["lora_learning_rate"] == 0.5


def test_a_resumed_run_keeps_its_rates_when_the_defaults_change(
    tmp_path, pretraining, monkeypatch, capsys
):
    options = pretraining | {"learning_rate": None, "save_steps": 4}
    whole = train(tmp_path / "whole", **options)
    saved = yaml.safe_load((whole / "config.yaml").read_text())
    assert rows(whole)[1]["lr"] == saved["learning_rate"] < saved["lora_learning_rate"]
    assert f"for the adapters {saved['lora_learning_rate']:.3g}" in capsys.readouterr().out
    monkeypatch.setattr(default_rates, "_WIDTH", 8)
    resumed = train(tmp_path / "resumed", **options, resume_from_checkpoint=whole / "checkpoint-4")
    assert_identical(whole, resumed)


def test_a_model_with_no_one_width_has_a_rate_and_a_count_of_operations():
    model = build_empty_model(BltConfig(), False)
    width = model.get_input_embeddings().embedding_dim
    assert default_rates.default_rates(Config(**PRETRAINED), model) == rates_at(width, **PRETRAINED)
    assert flops_per_token(model, 64) > 0
