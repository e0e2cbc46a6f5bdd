"""Models in which each rank's own data decides which layers run."""

import json

import pytest
from launching import FSDP, launch, needs_recent_fsdp, reports
from tiny import losses, save_base, tiny_model, train
from transformers import AutoModelForCausalLM

from relora.config import Config
from relora.run.cli.validate import check_ranks_agree
from relora.util.errors import UserError

_CODE = """
import torch
from torch import nn
from transformers import LlamaConfig, LlamaForCausalLM


class RoutedConfig(LlamaConfig):
    model_type = "routed"


class Mixture(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.experts = nn.ModuleList(nn.Linear(width, width, bias=False) for _ in range(16))

    def forward(self, x):
        output, choices = torch.zeros_like(x), x[..., :16].argmax(-1)
        for number in choices.unique().tolist():
            chosen = choices == number
            output[chosen] = self.experts[number](x[chosen]).to(x.dtype)
        return output


class Routed(LlamaForCausalLM):
    config_class = RoutedConfig

    def __init__(self, config):
        super().__init__(config)
        for layer in self.model.layers:
            layer.mlp = Mixture(config.hidden_size)
        self.post_init()
"""


@pytest.mark.slow
@needs_recent_fsdp
def test_experts_that_a_rank_does_not_reach(tmp_path, corpus, monkeypatch):
    base = save_base(tmp_path / "base", corpus, tiny_model())
    (base / "routed.py").write_text(_CODE)
    classes = {"AutoConfig": "routed.RoutedConfig", "AutoModelForCausalLM": "routed.Routed"}
    config = json.loads((base / "config.json").read_text())
    (base / "config.json").write_text(
        json.dumps(config | {"model_type": "routed", "auto_map": classes})
    )
    monkeypatch.setenv("HF_MODULES_CACHE", modules := str(tmp_path / "modules"))
    monkeypatch.setattr("transformers.dynamic_module_utils.HF_MODULES_CACHE", modules)
    AutoModelForCausalLM.from_pretrained(base, trust_remote_code=True).save_pretrained(base)
    common = {"model_name_or_path": base, "dataset": corpus, "trust_remote_code": True}
    common |= {"method": "full", "weight_decay": 0, "packing": False, "max_steps": 4}
    common |= {"per_device_train_batch_size": 1, "max_eval_samples": 4}
    sgd = common | {"optim": "sgd", "momentum": 0, "learning_rate": 0.1}
    stateless = common | {"optim": "stateless"}
    jobs = {"ddp": sgd, "fsdp": sgd | FSDP, "stateless": stateless | FSDP}
    others = {
        "refused": stateless,
        "bf16": sgd | FSDP | {"mixed_precision": "bf16", "dtype": "bfloat16"},
    }
    done = launch(tmp_path, 2, (jobs | others).items())
    assert done.returncode == 0, done.stderr
    for name, settings in jobs.items():
        alone = train(tmp_path / f"{name}_alone", **settings)
        assert losses(tmp_path / name) == pytest.approx(losses(alone), abs=1e-4)
    assert losses(tmp_path / "bf16") == pytest.approx(losses(tmp_path / "fsdp"), abs=0.03)
    assert [report["status"] for report in reports(tmp_path, "refused")] == [2, 2]
    assert "uses different experts" in done.stderr


@pytest.mark.parametrize(
    ("changes", "options", "cause"),
    [
        ({"layerdrop": 0.1}, {}, "LayerDrop"),
        (
            {},
            {"method": "loha", "optim": "stateless", "tuner_options": ["module_dropout=0.1"]},
            "module_dropout",
        ),
    ],
)
def test_layers_that_each_rank_skips_at_random_are_refused(changes, options, cause):
    model, config = tiny_model("opt", **changes), Config(**options)
    check_ranks_agree(config, model, processes=1)
    check_ranks_agree(Config(method=config.method, optim=config.optim), tiny_model("opt"), 2)
    with pytest.raises(UserError, match=cause):
        check_ranks_agree(config, model, processes=2)
