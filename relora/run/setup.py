"""Every check before the first step, and the two modes that do not train."""

import json
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

from accelerate import Accelerator

from relora.config import Config
from relora.formats.run_folder import CONFIG, METRICS, Checkpoint, SavedModel
from relora.run.distributed import on_main
from relora.run.evaluation_data import evaluation_plan
from relora.run.folder import (
    check_folder_is_free,
    check_folder_is_not_foreign,
    check_is_same_attempt,
    locked,
)
from relora.run.metrics import append_row, check_trackers, evaluation_row
from relora.run.ownership import holds_own_metrics
from relora.run.plan import Plan, make_plan
from relora.run.results import saved_losses
from relora.run.resume import find_start, first_manifest
from relora.run.saving import Checkpoints
from relora.run.summary import memory_table, summarise, warn_if_too_large
from relora.util.errors import warn
from relora.util.terminal import say


@contextmanager
def locked_folder(config: Config, accelerator: Accelerator) -> Iterator[None]:
    with ExitStack() as held:
        on_main(accelerator, lambda: check_folder_is_not_foreign(config))
        on_main(accelerator, lambda: held.enter_context(locked(Path(str(config.output_dir)))))
        yield


def plan_run(config: Config, accelerator: Accelerator) -> tuple[Plan, Checkpoints]:
    """Find where to go on from, prepare the data and print the summary. Loads no weights."""
    plan, source, checkpoint = _checked_plan(config, accelerator)
    summary = summarise(plan, accelerator.num_processes, accelerator.device.type)
    progress = on_main(accelerator, lambda: first_manifest(plan, source, checkpoint))
    if checkpoint is None:
        on_main(accelerator, lambda: check_is_same_attempt(plan.config))
    else:
        summary += f"\ngoing on from: {checkpoint.folder}, after step {progress.step}"
    say(summary)
    warn_if_too_large(plan, accelerator)
    return plan, Checkpoints(plan, accelerator, progress, source, checkpoint)


def print_plan(config: Config, accelerator: Accelerator) -> None:
    on_main(accelerator, lambda: check_folder_is_not_foreign(config))
    plan, *_ = _checked_plan(config, accelerator)
    summary = summarise(plan, accelerator.num_processes, accelerator.device.type)
    say(summary, "", memory_table(plan), "", plan.data.examples(plan.tokenizer))


def _checked_plan(
    config: Config, accelerator: Accelerator
) -> tuple[Plan, SavedModel | None, Checkpoint | None]:
    check_trackers(config)
    source, checkpoint = on_main(accelerator, lambda: find_start(config))
    on_main(accelerator, lambda: check_folder_is_free(config, checkpoint))
    return make_plan(config, source, checkpoint, accelerator.num_processes), source, checkpoint


def evaluate_only(config: Config, accelerator: Accelerator) -> None:
    source, checkpoint = on_main(accelerator, lambda: find_start(config))
    plan = evaluation_plan(config, source, checkpoint, accelerator.num_processes)
    if source and source.fingerprint:
        on_main(accelerator, source.checked_fingerprint)
    step = checkpoint.manifest.step if checkpoint else 0
    row = evaluation_row(step, *saved_losses(plan, source, accelerator))
    say(plan.data.summary()[-1], json.dumps(row))
    folder = Path(str(config.output_dir))
    if not accelerator.is_main_process or not config.output_dir or (folder / CONFIG).exists():
        return
    if (folder / METRICS).exists() and not holds_own_metrics(folder, None):
        warn(f"{folder / METRICS} was not written by a run, so the result is not added to it.")
    else:
        folder.mkdir(parents=True, exist_ok=True)
        append_row(folder / METRICS, row)
