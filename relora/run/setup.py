"""Every check before the first step, and --dry_run, which ends there."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

from accelerate import Accelerator

from relora.config import Config
from relora.formats.run_folder import SavedModel
from relora.methods.table import method_named
from relora.run.distributed import on_main
from relora.run.folder import (
    check_folder_is_free,
    check_folder_is_not_foreign,
    check_is_same_attempt,
    locked,
)
from relora.run.memory import memory_table, warn_if_too_large
from relora.run.plan import Plan, make_plan
from relora.run.publish import check_access, create_repository
from relora.run.resume import find_start, first_manifest
from relora.run.saving import OutputFolder
from relora.run.summary import summarise
from relora.run.trackers import check_trackers
from relora.util.errors import UserError
from relora.util.terminal import say


@contextmanager
def locked_folder(config: Config, accelerator: Accelerator) -> Iterator[None]:
    with ExitStack() as held:
        on_main(accelerator, lambda: check_folder_is_not_foreign(config))
        on_main(accelerator, lambda: held.enter_context(locked(Path(str(config.output_dir)))))
        yield


def plan_run(given: Config, accelerator: Accelerator) -> tuple[Plan, OutputFolder]:
    """Find where to go on from, prepare the data and print the summary. Loads no weights."""
    plan = _checked_plan(given, accelerator)
    summary = summarise(plan, accelerator.num_processes, accelerator.device.type)
    identity = on_main(accelerator, lambda: first_manifest(plan))
    if plan.checkpoint:
        summary += f"\ngoing on from: {plan.checkpoint.folder}, after step {identity.step}"
    else:
        on_main(accelerator, lambda: check_is_same_attempt(plan.config))
    if given.push_to_hub:  # last, so that a refused run leaves no empty repository
        repo = str(given.hub_model_id)
        on_main(accelerator, lambda: create_repository(repo, given.hub_private_repo))
    say(summary)
    warn_if_too_large(plan, accelerator)
    return plan, OutputFolder(plan, accelerator, identity)


def print_plan(given: Config, accelerator: Accelerator) -> None:
    on_main(accelerator, lambda: check_folder_is_not_foreign(given))
    plan = _checked_plan(given, accelerator)
    summary = summarise(plan, accelerator.num_processes, accelerator.device.type)
    say(summary, "", memory_table(plan), "", plan.data.examples(plan.tokenizer))


def _checked_plan(given: Config, accelerator: Accelerator) -> Plan:
    check_trackers(given)
    source, checkpoint = on_main(accelerator, lambda: find_start(given))
    on_main(accelerator, lambda: check_folder_is_free(given, checkpoint))
    if given.push_to_hub:
        on_main(accelerator, lambda: _check_upload(given, source))
    return make_plan(given, source, checkpoint, accelerator.num_processes)


def _check_upload(config: Config, source: SavedModel | None) -> None:
    has_adapters = method_named(config.method).adapters and not config.warm_start_steps
    keeps_base = has_adapters and source and not source.is_dense
    if config.hub_export == "adapter" and not (keeps_base or config.adapter_rank):
        raise UserError("this run writes no adapter/. Add --adapter_rank, or omit --hub_export.")
    if config.hub_export == "ema" and not config.ema_decay:
        raise UserError("this run writes no ema/. Add --ema_decay, or omit --hub_export.")
    repo = check_access(str(config.hub_model_id), config.hub_private_repo)
    if source and source.base.partition("@")[0].lower() == repo.lower():
        raise UserError(
            f"{repo} is the base, which the checkpoints need. Name another --hub_model_id."
        )
    visibility = "private" if config.hub_private_repo else "public"
    say(f"upload: {config.hub_export}/ to {repo} ({visibility}), when the run ends")
