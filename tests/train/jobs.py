"""Run several training jobs in one launch, since a launch costs more than a tiny job.

Takes a JSON file of {"argv": [...], "signal_at": step}. Each rank reports what it saw to
OUTPUT_DIR.rankN.json.
"""

import gc
import json
import os
import signal
import sys
from pathlib import Path

import torch
from torch.distributed.tensor import DTensor
from transformers.models.llama.modeling_llama import LlamaRMSNorm

import train_relora
from relora.optimizers.stateless import Stateless
from relora.rank import lower_rank
from relora.restart import lora_layers
from relora.sharded import local

real_restart, real_seed_dropout = train_relora.restart_adapters, train_relora.seed_dropout
real_export, real_full_tensor = train_relora.export, DTensor.full_tensor
real_should_restart = train_relora.should_restart
torch.distributed.init_process_group("gloo")
rank = torch.distributed.get_rank()
gc.freeze()


def held_share(tensors):
    held = sum((t.to_local() if isinstance(t, DTensor) else t).numel() for t in tensors)
    return held / max(1, sum(tensor.numel() for tensor in tensors))


def restart(state, plan, step):
    def full_tensor(tensor):
        report["gathered"].append(list(tensor.shape))
        return real_full_tensor(tensor)

    DTensor.full_tensor = full_tensor
    real_restart(state, plan, step)
    DTensor.full_tensor = real_full_tensor
    if "cycle_ranks" in job:
        cycle_rank = job["cycle_ranks"][state.progress.restarts]
        lower_rank(state.weights.model, state.optimizer, state.weights.merge, cycle_rank)
        for layer in lora_layers(state.weights.model).values():
            layer.scaling["default"] = 5 / cycle_rank
    report["weights"] = held_share(list(state.weights.model.parameters()))
    if codes := [p for p in state.weights.model.parameters() if p.dtype == torch.uint8]:
        report["codes"] = held_share(codes)
    report["parameters_with_state"] = sum(map(bool, state.optimizer.state.values()))
    report["state"] = held_share(
        [
            t
            for kept in state.optimizer.state.values()
            for t in kept.values()
            if getattr(t, "ndim", 0)
        ]
    )


def steered(state, plan):
    return state.progress.step in job["restart_after"]


def seed_dropout(seed, step, *rest):
    """Rank 1 is signalled in the step's last pass, or with `mid_step` both are in its first."""
    is_due = rest == (rank, 1) if job.get("mid_step") else rest == (1, 2)
    if is_due and step + 1 == job.get("signal_at"):
        os.kill(os.getpid(), job.get("signal", signal.SIGTERM))
    real_seed_dropout(seed, step, *rest)


def apply(optimizer, *rest):
    """Counts the matrices that have a gradient while the stateless optimizer updates one."""
    groups = (group["params"] for group in optimizer.param_groups if group["rule"])
    held = 1 + sum(matrix.grad is not None for matrices in groups for matrix in matrices)
    report["most_gradients"] = max(held, report.get("most_gradients", 0))
    real_apply(optimizer, *rest)


def rms_norm(norm, x):
    """With `mixes_tokens`, a layer that looks back one token, as a convolution does."""
    return real_rms_norm(norm, x + torch.nn.functional.pad(x, (0, 0, 1, -1)))


def export(state, *rest):
    held = (local(p).detach().double().square().sum() for p in state.weights.model.parameters())
    report["checksum"] = sum(held).item()
    groups = torch.distributed.distributed_c10d._world.pg_map.keys() - earlier_groups
    backends = (group._get_backend(torch.device("cpu")) for group in groups)
    report["timeouts"] = sorted({backend.options._timeout.total_seconds() for backend in backends})
    real_export(state, *rest)


train_relora.restart_adapters, train_relora.seed_dropout = restart, seed_dropout
train_relora.export = export
real_apply, Stateless._apply = Stateless._apply, apply
real_rms_norm = LlamaRMSNorm.forward
for job in json.loads(Path(sys.argv[1]).read_text()):
    LlamaRMSNorm.forward = rms_norm if job.get("mixes_tokens") else real_rms_norm
    train_relora.should_restart = steered if "restart_after" in job else real_should_restart
    report = {"status": 0, "gathered": []}
    earlier_groups = set(torch.distributed.distributed_c10d._world.pg_map)
    try:
        train_relora.main(job["argv"])
    except SystemExit as stop:
        report["status"] = stop.code
    output_dir = job["argv"][job["argv"].index("--output_dir") + 1]
    Path(f"{output_dir}.rank{rank}.json").write_text(json.dumps(report))
torch.distributed.destroy_process_group()
