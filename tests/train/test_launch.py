"""The files in launch/, under the real launcher."""

import os
import signal
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import psutil
import pytest
from accelerate.commands.config.config_args import load_config_from_file
from accelerate.utils import compare_versions
from tiny import ROOT, arguments, assert_alike, free_port, losses, run_process, train

from relora.formats.run_folder import open_checkpoint

LAUNCH = ROOT / "launch"
SCRIPT = ROOT / "train_relora.py"
ACCUMULATION = "ACCELERATE_GRADIENT_ACCUMULATION_STEPS"


def accelerate(config, *flags, port=None):
    launcher = [sys.executable, "-m", "accelerate.commands.launch", "--config_file", config]
    return [*launcher, "--main_process_port", port or free_port(), *flags, SCRIPT]


@pytest.fixture(scope="module")
def alone(tmp_path_factory, pretraining):
    return train(tmp_path_factory.mktemp("alone"), **pretraining)


@pytest.mark.parametrize("path", sorted(LAUNCH.glob("*.yaml")), ids=lambda path: path.stem)
def test_accelerate_parses_each_config(path):
    config = load_config_from_file(str(path))
    assert (config.num_processes > 1) == (config.distributed_type != "NO")


@pytest.mark.slow
def test_the_cpu_ddp_config_really_gives_two_processes(tmp_path, pretraining, alone):
    command = accelerate(LAUNCH / "cpu_ddp.yaml") + arguments(output_dir=tmp_path, **pretraining)
    done = run_process(command)
    assert "2 cpu process" in done.stdout, done.stderr
    assert_alike(tmp_path, alone)


@pytest.mark.slow
@pytest.mark.parametrize("limited", [False, True])
def test_a_launched_process_takes_all_cores_unless_the_user_limits_it(
    tmp_path, monkeypatch, limited
):
    script = tmp_path / "threads.py"
    script.write_text(
        "import torch, relora.fast.cpu as cpu; cpu.use_all_cores(); print(torch.get_num_threads())"
    )
    if not limited:
        monkeypatch.delenv("OMP_NUM_THREADS")
    done = run_process([*accelerate(LAUNCH / "cpu.yaml")[:-1], script])
    cores = min(psutil.cpu_count(logical=False), len(psutil.Process().cpu_affinity()))
    assert int(done.stdout) == (1 if limited else cores), done.stderr


@pytest.mark.slow
def test_an_fsdp_config_shards_and_names_what_it_does_not_honour(tmp_path, pretraining, alone):
    flags = ["--num_processes", 2, "--mixed_precision", "no", "--fsdp_offload_params", "true"]
    command = accelerate(LAUNCH / "fsdp.yaml", *flags)
    done = run_process(command + arguments(output_dir=tmp_path, **pretraining))
    assert "under FSDP" in done.stdout, done.stderr
    assert "not honoured: fsdp_offload_params: true.\n" in done.stderr
    assert_alike(tmp_path, alone)


@pytest.mark.slow
@pytest.mark.parametrize(("kind", "part"), [("tensor", "layer"), ("sequence", "sequence")])
def test_a_parallelism_config_splits_layers_or_rows(tmp_path, pretraining, alone, kind, part):
    flags = ["--num_processes", 2, "--mixed_precision", "no"]
    command = accelerate(LAUNCH / f"{kind}_parallel.yaml", *flags)
    done = run_process(command + arguments(output_dir=tmp_path, **pretraining))
    assert f"each {part} is split over 2 processes" in done.stdout, done.stderr
    assert "warning:" not in done.stderr
    assert_alike(tmp_path, alone)


@pytest.mark.slow
def test_two_launchers_train_together_as_two_nodes(tmp_path, pretraining, alone):
    port = free_port()
    argv = arguments(
        output_dir=tmp_path, **pretraining, fsdp_within_node=True, mixed_precision="no"
    )
    flags = ["--num_processes", 4, "--main_process_ip", "127.0.0.1", "--machine_rank"]
    nodes = [accelerate(LAUNCH / "multi_node.yaml", *flags, n, port=port) + argv for n in (0, 1)]
    with ThreadPoolExecutor() as pool:
        first, second = pool.map(run_process, nodes)
    assert (first.returncode, second.returncode) == (0, 0), first.stderr + second.stderr
    assert "4 cpu process(es) under FSDP" in first.stdout
    assert_alike(tmp_path, alone)


@pytest.mark.parametrize(
    ("environment", "options", "advice"),
    [
        ({"ACCELERATE_USE_DEEPSPEED": "true"}, {}, "Use FSDP instead"),
        ({"ACCELERATE_USE_FSDP": "true"}, {"method": "galore"}, "does not work with FSDP"),
        ({"ACCELERATE_USE_MEGATRON_LM": "true"}, {}, "Use FSDP instead"),
        ({}, {"tensor_parallel_size": 2, "quantize": "nf4"}, "does not work with --quantize"),
        ({ACCUMULATION: "3"}, {}, "12 sequences per step, but --total_batch_size is 4"),
        ({ACCUMULATION: "1.000"}, {}, "must be a whole number"),
        ({"WORLD_SIZE": "2"}, {}, "each believes that it is alone"),
    ],
)
def test_set_ups_that_cannot_work_are_refused(
    tmp_path, fine_tuning, alone, refused, monkeypatch, environment, options, advice
):
    for name, value in environment.items():
        monkeypatch.setenv(name, value)
    assert advice in refused(tmp_path, **fine_tuning, **options)


def test_the_launchers_accumulation_is_honoured_and_a_resumed_run_keeps_its_batch(
    tmp_path, fine_tuning, monkeypatch
):
    settings = fine_tuning | {"method": "lora", "max_steps": 2, "save_steps": 1}
    large = train(tmp_path / "large", **settings, total_batch_size=12)
    monkeypatch.setenv(ACCUMULATION, "3")
    assert losses(train(tmp_path / "run", **settings, total_batch_size=None)) == losses(large)
    monkeypatch.setenv(ACCUMULATION, "2")
    resume = {"resume_from_checkpoint": large / "checkpoint-1", "total_batch_size": None}
    assert losses(train(tmp_path / "resumed", **settings, **resume)) == losses(large)


# The launcher is signalled in the fourth pass, and the save then outlasts its 5 seconds.
SLOW_SAVE = """
import itertools, os, signal, time
import train_relora
from relora.run.checkpoint import save
compute, write, passes = train_relora.compute_losses, save.write_checkpoint, itertools.count(1)
def compute_losses(*arguments):
    if next(passes) == 4:
        os.kill(os.getppid(), signal.SIGTERM)
        time.sleep(1)
    return compute(*arguments)
train_relora.compute_losses = compute_losses
save.write_checkpoint = lambda *arguments: time.sleep(5) or write(*arguments)
train_relora.main()
"""


@pytest.mark.slow
def test_the_launcher_lets_a_slow_save_finish_and_its_own_flag_sets_the_batch(
    tmp_path, fine_tuning
):
    (script := tmp_path / "slow.py").write_text(SLOW_SAVE)
    launcher = accelerate(LAUNCH / "cpu.yaml", "--gradient_accumulation_steps", 3)[:-1]
    argv = arguments(output_dir=tmp_path / "run", **fine_tuning, total_batch_size=None)
    done = run_process([*launcher, script, *argv])
    # An older launcher dies of the signal, and the trainer saves when it notices that.
    passes_it_on = compare_versions("accelerate", ">=", "1.16")
    assert done.returncode == (143 if passes_it_on else -signal.SIGTERM), done.stderr
    assert (
        open_checkpoint(tmp_path / "run" / "checkpoint-1").manifest.options["total_batch_size"]
        == 12
    )


SLURM_STAND_INS = {
    "srun": """echo "$2" > "$STATE/cpus"; shift 2
        for n in $(seq 0 $((SLURM_NTASKS - 1))); do
            SLURM_PROCID=$n SLURM_LOCALID=$n "$@" & tasks="$tasks $!"
        done
        echo $tasks > "$STATE/tasks"
        for task in $tasks; do wait $task || status=$?; done; exit ${status:-0}""",
    "scancel": 'kill -TERM $(cat "$STATE/tasks")',
    "scontrol": """case "$1 $2" in
        "show hostnames") echo 127.0.0.1;;
        "show job") echo "PreemptTime=${PREEMPTED_AT:-None}";;
        requeue*) touch "$STATE/requeued";; esac""",
}
SBATCH = ["bash", LAUNCH / "slurm.sbatch"]


@pytest.fixture
def slurm(tmp_path):
    """The environment of a job with two tasks."""
    for name, body in SLURM_STAND_INS.items():
        (tmp_path / name).write_text(f"#!/bin/sh\n{body}\n")
        (tmp_path / name).chmod(0o755)
    return os.environ | {
        "PATH": f"{tmp_path}:{Path(sys.executable).parent}:{os.environ['PATH']}",
        "STATE": str(tmp_path),
        "SLURM_JOB_ID": str(os.getpid()),
        "SLURM_JOB_NODELIST": "here",
        "SLURM_CPUS_PER_TASK": "2",
        **dict.fromkeys(["SLURM_NTASKS", "SLURM_NTASKS_PER_NODE", "SLURM_GPUS_ON_NODE"], "2"),
    }


@pytest.mark.slow
def test_the_slurm_script_saves_on_a_signal_requeues_and_resumes(tmp_path, fine_tuning, slurm):
    run, metrics = tmp_path / "run", tmp_path / "run" / "metrics.jsonl"
    command = [*SBATCH, *arguments(output_dir=run, **fine_tuning, max_steps=200)]

    with subprocess.Popen(command, cwd=ROOT, env=slurm) as job:
        while job.poll() is None and not (metrics.exists() and "grad_norm" in metrics.read_text()):
            time.sleep(0.01)
        for task in map(int, (tmp_path / "tasks").read_text().split()):
            assert "train_relora.py" in psutil.Process(task).cmdline()[:3]  # no launcher to kill it
        job.send_signal(signal.SIGUSR1)
    stopped_at = len(losses(run))
    assert stopped_at < 200 and (run / f"checkpoint-{stopped_at}").is_dir()
    (tmp_path / "requeued").unlink()

    done = subprocess.run(command, cwd=ROOT, env=slurm, capture_output=True, text=True, check=True)
    assert "2 cpu process" in done.stdout
    assert len(losses(run)) == 200 and not (tmp_path / "requeued").exists()
    assert (tmp_path / "cpus").read_text() == "--cpus-per-task=2\n"


@pytest.mark.parametrize(
    ("trainers_status", "changes", "status", "is_requeued"),
    [
        (143, {"PREEMPTED_AT": "2026-01-01T00:00:00"}, 143, True),
        (0, {"PREEMPTED_AT": "2026-01-01T00:00:00"}, 0, False),
        (143, {}, 143, False),
        (0, {"SLURM_GPUS_ON_NODE": "4"}, 2, False),
    ],
)
def test_the_slurm_script_requeues_a_job_that_stops_in_its_grace_time_and_needs_a_task_per_gpu(
    tmp_path, slurm, trainers_status, changes, status, is_requeued
):
    (tmp_path / "python").write_text(f"#!/bin/sh\nexit {trainers_status}\n")
    (tmp_path / "python").chmod(0o755)
    assert subprocess.run(SBATCH, env=slurm | changes).returncode == status
    assert (tmp_path / "requeued").exists() == is_requeued
