"""Run the training jobs of a JSON file on the simulated device.

Each writes what it counted, in each step and each restart, to OUTPUT_DIR.json.
"""

import contextlib
import gc
import io
import json
import sys
import traceback
from importlib import import_module
from pathlib import Path

import bitsandbytes  # noqa: F401  (which must not see the device as it is imported)

import train_relora
from relora.run.checkpoint import stopping

gc.freeze()
simulation = import_module("simulated").Simulation()
real = vars(train_relora) | vars(stopping)


def counts():
    found = {key: getattr(simulation, key) for key in ("waits", "blocking_bytes", "made")}
    simulation.reset()
    return found


def set_learning_rate(*arguments):
    simulation.reset()
    return real["set_learning_rate"](*arguments)


def count_bad_step(*arguments):
    report["steps"].append(counts())
    real["count_bad_step"](*arguments)


def restart_adapters(*arguments):
    simulation.reset()
    real["restart_adapters"](*arguments)
    report["restarts"].append(counts())


def compute_losses(state, batch):
    report["shapes"].append(batch["input_ids"].shape)
    return real["compute_losses"](state, batch)


stopping.count_bad_step = count_bad_step
for function in (set_learning_rate, restart_adapters, compute_losses):
    setattr(train_relora, function.__name__, function)
for argv in json.loads(Path(sys.argv[1]).read_text()):
    report = {"steps": [], "restarts": [], "shapes": [], "error": None}
    with simulation, contextlib.redirect_stdout(io.StringIO()) as printed:
        try:
            train_relora.main(argv)
        except (Exception, SystemExit):
            report["error"] = traceback.format_exc()
    output_dir = argv[argv.index("--output_dir") + 1]
    Path(f"{output_dir}.json").write_text(json.dumps(report | {"printed": printed.getvalue()}))
