"""Several tiny runs in one launch of real processes."""

import json
from pathlib import Path

import pytest
from tiny import arguments, run_process, torchrun

from relora.distributed.mesh import HAS_RECENT_FSDP

JOBS = Path(__file__).parent / "train" / "jobs.py"
# Rows of unequal length, and a batch that neither the ranks nor their micro-batches divide.
UNEVEN = {"packing": False, "total_batch_size": 5, "per_device_train_batch_size": 2}
FSDP = {"fsdp": True}
needs_recent_fsdp = pytest.mark.skipif(not HAS_RECENT_FSDP, reason="needs PyTorch 2.13")


def launch(folder, processes, jobs, **extras):
    listed = [
        {"argv": arguments(output_dir=folder / name, **options), **extras.get(name, {})}
        for name, options in jobs
    ]
    (folder / "jobs.json").write_text(json.dumps(listed))
    return run_process(torchrun(processes, JOBS, folder / "jobs.json"))


def reports(folder, name):
    return [json.loads(path.read_text()) for path in sorted(folder.glob(f"{name}.rank*.json"))]
