import os
import sys

import pytest
from tiny import ROOT, run_process

from benchmarks import gpu_check, sharding, train


def test_tests_that_are_not_marked_for_a_gpu_see_none():
    assert os.environ["CUDA_VISIBLE_DEVICES"] == ""


def test_without_a_gpu_it_says_so_and_fails(monkeypatch):
    monkeypatch.setattr("torch.cuda.is_available", lambda: False)
    with pytest.raises(SystemExit, match="no CUDA device"):
        gpu_check.main([])


def test_it_passes_over_absent_libraries_and_fails_if_a_step_does(monkeypatch, capsys):
    monkeypatch.setattr(gpu_check, "find_spec", lambda name: name == "torch")
    monkeypatch.setattr(sys, "executable", "false")
    with pytest.raises(SystemExit, match="1"):
        gpu_check.main(["--rehearse"])
    printed = capsys.readouterr().out
    assert "| training in nf4 | passed over: bitsandbytes is not installed |" in printed
    assert "| training in bf16 | FAILED: exit status 1 |" in printed

    monkeypatch.setattr(gpu_check, "find_spec", lambda name: True)
    monkeypatch.setattr(gpu_check, "HAS_RECENT_FSDP", False)
    with pytest.raises(SystemExit, match="1"):
        gpu_check.main(["--rehearse"])
    assert "| sharded nf4 | passed over: it needs PyTorch 2.13 |" in capsys.readouterr().out

    monkeypatch.setattr(train, "find_spec", lambda name: name != "liger_kernel")
    assert [train.can_run(name) for name in ("trl", "trl_liger")] == [True, False]
    assert "liger_kernel is not installed" in capsys.readouterr().out


@pytest.mark.slow
def test_its_steps_run_on_a_cpu():
    command = [sys.executable, ROOT / "benchmarks" / "gpu_check.py", "--rehearse"]
    done = run_process(command, HF_HUB_OFFLINE="1")
    assert done.returncode == 0, done.stdout + done.stderr
    assert done.stdout.count("resumed within 0e+00") == 2
    for row in ("speed against stock PEFT", "memory against TRL", "a restart"):
        assert f"| {row}" in done.stdout
    measured = [line.split()[:2] for line in done.stdout.splitlines()]
    assert all(["relora", layout] in measured for layout in sharding.LAYOUTS)
    assert all([run, "fsdp"] in measured for run in ("muon", "stateless", "8bit"))
    assert (["nf4", "fsdp"] in measured) == gpu_check.HAS_RECENT_FSDP
