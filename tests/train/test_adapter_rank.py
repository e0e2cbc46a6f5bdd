"""No adapter outgrows its layer, and any run has a closest adapter of a given rank."""

import re
import shutil

import pytest
import torch
from architectures.shapes import tiny_model
from merge import tiny as merging
from peft import PeftModel
from safetensors.torch import load_file
from tiny import assert_identical, load, logits, save_base, train, weights

import merge_lora
from relora.formats.peft import read_peft

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")

EXPERTS = {"target_modules": "all-linear,all-experts"}
LONG = {"lora_r": 7, "relora_steps": 1, "relora_warmup_steps": 0, "max_steps": 9}


def start(tmp_path, corpus, kind):
    return {
        "model_name_or_path": save_base(tmp_path / "base", corpus, tiny_model(kind)),
        "dataset": corpus,
    }


@pytest.mark.parametrize(
    ("kind", "options"),
    [
        ("llama", {}),
        ("llama", {"dtype": "bfloat16", "restart_init": "orthogonal"}),
        ("llama", {"use_dora": True, "target_modules": "all-linear,all-embedding"}),
        ("gpt2", {"quantize": "nf4"}),
        ("gpt_oss", EXPERTS | {"quantize": "int8"}),
        ("mixtral", EXPERTS),
    ],
    ids=str,
)
@pytest.mark.slow
def test_a_history_beyond_full_rank_stops_growing_and_resumes(tmp_path, corpus, kind, options):
    settings = start(tmp_path, corpus, kind) | LONG | options | {"save_steps": 1}
    run = train(tmp_path / "run", **settings)
    for step in (2, 7):  # before and after the history has become dense
        resume = {"resume_from_checkpoint": run / f"checkpoint-{step}"}
        assert_identical(run, train(tmp_path / f"from_{step}", **settings, **resume))
    sizes = [
        sum(f.stat().st_size for f in run.glob(f"checkpoint-{n}/*.safetensors")) for n in (6, 9)
    ]
    assert sizes[0] == sizes[1]
    for folder in (run / "adapter", run / "checkpoint-9"):
        adapted = PeftModel.from_pretrained(load(tmp_path / "base"), folder)
        assert max(m.r["default"] for m in adapted.modules() if hasattr(m, "lora_A")) == 32
        torch.testing.assert_close(logits(adapted), logits(load(run / "final")), rtol=0, atol=2e-5)


def test_a_dense_history_changes_no_weight(tmp_path, fine_tuning, monkeypatch):
    run = train(tmp_path / "run", **fine_tuning, **LONG, dtype="bfloat16")
    monkeypatch.setattr("relora.weights.cycles.full_rank", lambda *_: 10**6)
    factored = train(tmp_path / "factored", **fine_tuning, **LONG, dtype="bfloat16", save_steps=7)
    assert_identical(run, factored)
    monkeypatch.undo()  # such a checkpoint is what format 1 stored
    resume = {"resume_from_checkpoint": factored / "checkpoint-7"}
    assert_identical(run, train(tmp_path / "on", **fine_tuning, **LONG, dtype="bfloat16", **resume))


def assert_closest(before, exact, found, rank, printed):
    """Against a plain SVD of each weight's update."""
    kept = whole = 0
    for name, update in ((name, exact[name] - before[name]) for name in before):
        if re.search(r"(proj|c_attn|c_fc)(\.weight)?$", name) and update.any():
            u, values, v = torch.linalg.svd(update.double(), full_matrices=False)
            kept, whole = kept + values[..., :rank].square().sum(), whole + values.square().sum()
            update = (u[..., :rank] * values[..., None, :rank] @ v[..., :rank, :]).float()
        assert (found[name] - before[name] - update).norm() <= 2e-3 * update.norm(), name
    assert f"rank {rank} keeps {kept / whole:.1%}" in printed


@pytest.mark.parametrize(
    ("kind", "options"),
    [
        ("llama", {"rank_pattern": "q_proj=5"}),
        ("gpt2", {"warm_start_steps": 2}),
        ("llama", {"method": "full"}),
        ("llama", {"method": "loha"}),
        ("mixtral", EXPERTS),
        ("gpt_oss", EXPERTS | {"warm_start_steps": 2}),
    ],
    ids=str,
)
def test_both_scripts_write_the_closest_adapter(tmp_path, corpus, capsys, kind, options):
    run = train(tmp_path / "run", **start(tmp_path, corpus, kind), **options, adapter_rank=2)
    before, exact = weights(tmp_path / "base"), weights(run / "final")
    for folder in (run / "adapter", tmp_path / "out"):
        if not folder.exists():
            merge_lora.main(f"--adapter {run} --to_peft --rank 2 --output_dir {folder}".split())
        adapted = PeftModel.from_pretrained(load(tmp_path / "base"), folder)
        config = adapted.active_peft_config
        assert config.r == 2 and not config.rank_pattern and not config.alpha_pattern
        found = adapted.merge_and_unload().state_dict()
        assert_closest(before, exact, found, 2, capsys.readouterr().out)


@pytest.mark.parametrize(
    "options",
    [{"use_rslora": True, "alpha_pattern": {"v_proj": 1}}, {"init_lora_weights": "pissa"}],
)
def test_any_lora_adapter_has_a_closest_one(tmp_path, capsys, options):
    base = merging.save_base(tmp_path / "base")
    config = merging.lora(**options)
    exact = merging.save_adapter(tmp_path / "in", merging.load(base), config).merge_and_unload()
    merge_lora.main(
        f"--adapter {tmp_path}/in --to_peft --rank 2 --output_dir {tmp_path}/out".split()
    )
    found = PeftModel.from_pretrained(merging.load(base), tmp_path / "out").merge_and_unload()
    states = (model.state_dict() for model in (merging.load(base), exact, found))
    assert_closest(*states, 2, capsys.readouterr().out)


def test_a_finished_run_exports_again_at_another_rank(tmp_path, fine_tuning):
    run = train(tmp_path, **fine_tuning)
    final = load_file(run / "final/model.safetensors")
    for rank, expected in [(4, 4), (100, 9), (None, 9)]:
        train(run, **fine_tuning, resume_from_checkpoint="auto", adapter_rank=rank)
        assert {len(update.A) for update in read_peft(run / "adapter").updates.values()} == {
            expected
        }
    torch.testing.assert_close(load_file(run / "final/model.safetensors"), final, rtol=0, atol=0)


def test_a_run_with_no_checkpoint_left_points_to_its_adapter(tmp_path, fine_tuning, capsys):
    run = train(tmp_path / "run", **fine_tuning)
    shutil.rmtree(run / "checkpoint-7")
    assert "run's adapter/" in merging.refusal(
        capsys, run, tmp_path / "a", "--to_peft", "--rank", 2
    )
    merging.run(run / "adapter", tmp_path / "b", "--to_peft", "--rank", 2)
    assert {len(update.A) for update in read_peft(tmp_path / "b").updates.values()} == {2}


def test_a_random_init_has_no_adapter(tmp_path, pretraining, capsys):
    with pytest.raises(SystemExit):
        train(tmp_path / "run", **pretraining, adapter_rank=2)
    assert "needs a pretrained base" in capsys.readouterr().err
    run = train(tmp_path / "run", **pretraining)
    with pytest.raises(SystemExit):
        merge_lora.main(f"--adapter {run} --to_peft --rank 2 --output_dir {tmp_path}/out".split())
    assert "from a random init" in capsys.readouterr().err
