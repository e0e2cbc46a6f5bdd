"""What people who edit the script rely on."""

import re
import shutil
import sys
from pathlib import Path

import pytest
import torch
from peft import LoraConfig, get_peft_model
from tiny import (
    IDS,
    ROOT,
    arguments,
    assert_identical,
    logits,
    rows,
    run_process,
    tiny_model,
    train,
)

import train_relora
from relora import optim
from relora.fast.lora import speed_up_lora
from relora.restart import lora_layers


class Learning(torch.optim.SGD):
    """Keeps what it learns in its groups, as Prodigy and its kin do."""

    def step(self):
        for group in self.param_groups:
            group["gain"] = group.get("gain", 1.0) * 1.5
            group["lr"] *= group["gain"]
        super().step()


@pytest.mark.parametrize("kind", [Learning, torch.optim.Adafactor, torch.optim.NAdam])
def test_a_new_optimizer_is_one_row_and_resumes(tmp_path, fine_tuning, monkeypatch, kind):
    monkeypatch.setitem(optim.OPTIMIZERS, "new", lambda groups, config: kind(groups))
    run = train(tmp_path / "run", **fine_tuning, optim="new", save_steps=4)
    resume = {"resume_from_checkpoint": run / "checkpoint-4"}
    assert_identical(train(tmp_path / "resumed", **fine_tuning, optim="new", **resume), run)
    assert len(rows(run, "restart")) == 2


@pytest.fixture
def fast():
    lora = LoraConfig(r=3, target_modules="all-linear", init_lora_weights=False)
    model = get_peft_model(tiny_model(), lora)
    speed_up_lora(model)
    return model


def test_the_fast_path_steps_aside_for_a_disabled_or_merged_adapter(fast):
    adapted = logits(fast)
    with fast.disable_adapter():
        assert torch.equal(logits(fast), logits(tiny_model()))
    fast.merge_adapter()
    torch.testing.assert_close(logits(fast), adapted)


def test_hooks_inside_a_fast_layer_fire(fast):
    seen = []
    for layer in lora_layers(fast).values():
        layer.lora_A["default"].register_forward_hook(lambda *_: seen.append(1))
    fast(input_ids=IDS)
    assert len(seen) == len(lora_layers(fast))


@pytest.mark.parametrize("method", ["loha", "lokr", "vera", "fourierft"])
def test_the_seed_decides_a_tuners_init(tmp_path, fine_tuning, monkeypatch, method):
    starts = []

    def stop(end, state, *_):
        tensors = state.weights.adapter_tensors().values()
        indices = [m.indices["default"] for m in state.model.modules() if hasattr(m, "indices")]
        starts.append(torch.cat([t.detach().flatten().float() for t in [*tensors, *indices]]))
        raise StopIteration

    monkeypatch.setattr(train_relora, "train_phase", stop)
    options = {"tuner_options": "n_frequency=50"} if method == "fourierft" else {}
    for number, seed in enumerate([1, 1, 2]):
        with pytest.raises(StopIteration):
            settings = {"method": method, "seed": seed}
            train(tmp_path / str(number), **fine_tuning, **options, **settings)
    assert torch.equal(starts[0], starts[1])
    assert not torch.equal(starts[0], starts[2])


@pytest.mark.slow
def test_every_edit_in_the_forkers_page_applies_and_the_edited_script_trains(tmp_path, fine_tuning):
    shutil.copytree(ROOT / "relora", tmp_path / "relora")
    shutil.copytree(ROOT / "recipes", tmp_path / "recipes")
    script = Path(shutil.copy(ROOT / "train_relora.py", tmp_path))
    imports = "from relora.restart import lora_layers\nfrom relora.sharded import whole\n"
    imports += "from relora.rank import lower_rank\n"
    script.write_text(imports + script.read_text())
    names = [
        "restart",
        "schedule",
        "optim",
        "config",
        "methods/table",
        "data/options",
        "data/encode",
    ]
    files = [script, *(tmp_path / f"relora/{name}.py" for name in names)]
    for diff in re.findall("```diff\n(.*?)```", (ROOT / "docs/hacking.md").read_text(), re.DOTALL):
        lines = diff.splitlines(keepends=True)
        old, new = ("".join(line[1:] for line in lines if line[0] != sign) for sign in "+-")
        (file,) = (file for file in files if old in file.read_text())
        file.write_text(file.read_text().replace(old, new))

    def run(name, **options):
        options = fine_tuning | {"optim": "adamax", "max_steps": 12, "save_steps": 4} | options
        flags = arguments(output_dir=tmp_path / name, cycle_momentum=0.5, **options)
        return run_process([sys.executable, script, *flags])

    done = run("run")
    assert done.returncode == 0, done.stderr
    assert [row["step"] for row in rows(tmp_path / "run", "restart")] == [3, 9]
    assert {"z_loss", "grad_norm/model.layers.0.mlp.up_proj.B"} < rows(tmp_path / "run")[0].keys()
    resume = {"resume_from_checkpoint": tmp_path / "run/checkpoint-4"}
    assert run("again", **resume).returncode == 0
    assert_identical(tmp_path / "again", tmp_path / "run")
    refusal = run("changed", **resume, z_loss_weight=0.5, lowercase=True).stderr
    assert "--z_loss_weight was 0.0001, now 0.5" in refusal
    assert "--lowercase was False, now True" in refusal
