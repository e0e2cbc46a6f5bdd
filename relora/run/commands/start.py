"""Every check before the first step, and --dry_run, which ends there."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

from accelerate import Accelerator

from relora.config import Config
from relora.data.tokens.new_tokens import missing_markers
from relora.distributed.processes import on_main
from relora.formats.saved_model import SavedModel
from relora.formats.weight_files import check_no_nan
from relora.methods.table import method_named
from relora.run.checkpoint.earlier_runs import trained_records
from relora.run.checkpoint.lock import check_can_lock, locked
from relora.run.checkpoint.output_dir import (
    check_folder_is_free,
    check_folder_is_not_foreign,
    check_is_same_attempt,
    preview_folder,
)
from relora.run.checkpoint.progress import Progress
from relora.run.checkpoint.resume import find_start, first_manifest
from relora.run.checkpoint.save import OutputFolder
from relora.run.commands.dry_run import is_on_disk, rehearse_loading
from relora.run.commands.summary import summarise
from relora.run.default_rates import rates_to_measure
from relora.run.hub_commits import with_hub_commits
from relora.run.make_plan import make_plan
from relora.run.memory.advice import memory_table, verdict, warn_if_too_large
from relora.run.metrics.trackers import check_trackers
from relora.run.model.vocabulary import token_names
from relora.run.plan import Plan
from relora.run.publish import check_access, create_repository
from relora.util.errors import UserError
from relora.util.hub import model_folder
from relora.util.terminal import say


@contextmanager
def locked_folder(config: Config, accelerator: Accelerator) -> Iterator[None]:
    with ExitStack() as held:
        on_main(accelerator, lambda: check_folder_is_not_foreign(config))
        on_main(accelerator, lambda: held.enter_context(locked(Path(str(config.output_dir)))))
        yield


def plan_run(given: Config, accelerator: Accelerator) -> tuple[Plan, OutputFolder]:
    """Find any checkpoint, prepare the data and print the summary. Loads no weights."""
    plan = _checked_plan(given, accelerator)
    lines = [summarise(plan, accelerator.num_processes, accelerator.device.type)]
    lines += _token_lines(plan)
    # A dry run never downloads the base model, and reads it only to check it against a checkpoint.
    reads_base = not given.dry_run or bool(plan.checkpoint and is_on_disk(plan.source))
    identity = on_main(accelerator, lambda: first_manifest(plan, reads_base))
    if plan.checkpoint:
        lines.append(f"resuming from: {plan.checkpoint.folder}, after step {identity.step}")
    else:
        on_main(accelerator, lambda: check_is_same_attempt(plan.config, rates_to_measure(given)))
        if not given.dry_run:
            on_main(accelerator, lambda: _check_weights(plan.source))
    if given.push_to_hub and not given.dry_run:  # last, so that a refusal leaves no repository
        repo = str(given.hub_model_id)
        on_main(accelerator, lambda: create_repository(repo, given.hub_private_repo))
    if given.dry_run:
        say(*verdict(plan), "")
    say(*lines)
    warn_if_too_large(plan, accelerator)
    return plan, OutputFolder(plan, accelerator, identity)


def print_plan(given: Config, accelerator: Accelerator) -> None:
    """--dry_run: do a run's checks and print its summary, without changing the output folder."""
    on_main(accelerator, lambda: check_folder_is_not_foreign(given))
    on_main(accelerator, lambda: check_can_lock(Path(str(given.output_dir))))
    plan, folder = plan_run(given, accelerator)
    if folder.is_finished(Progress.at(folder.identity, plan.checkpoint)):
        say("The run is finished, and nothing would change.")
    else:
        on_main(accelerator, lambda: rehearse_loading(plan))
        on_main(accelerator, lambda: preview_folder(plan.config, plan.checkpoint))
    say("", memory_table(plan), "", plan.data.examples(plan.tokenizer))


def _check_weights(source: SavedModel | None) -> None:
    """Refuse weights with NaN now, since the export would refuse them after all the training."""
    if source:
        check_no_nan(model_folder(source.base))
    if source and source.adapter:
        check_no_nan(source.adapter, "adapter")


def _token_lines(plan: Plan) -> list[str]:
    new, lines = plan.new_tokens, []
    if new.ids:
        rows = f"grows to {new.grown_to:,} rows" if new.grown_to else "has spare rows for them"
        lines.append(f"new tokens: {token_names(plan.tokenizer, new.ids)}; the embedding {rows}")
    if plan.config.chat_template == "own" and plan.data.end_token:
        lines.append("chat template: the model's own, also used for templates named after a model")
    has_other_template = plan.config.read_chat_template() and plan.data.end_token
    if has_other_template and (markers := missing_markers(plan.tokenizer, plan.config)):
        lines.append(
            f"chat markers that split into several tokens: {' '.join(markers)}; "
            "--add_template_tokens makes each a token"
        )
    return lines


def _checked_plan(given: Config, accelerator: Accelerator) -> Plan:
    check_trackers(given)
    given = with_hub_commits(given, accelerator)
    source, checkpoint = on_main(accelerator, lambda: find_start(given))
    on_main(accelerator, lambda: check_folder_is_free(given, checkpoint))
    if given.push_to_hub:
        on_main(accelerator, lambda: _check_upload(given, source))
    trained = trained_records(given, source, checkpoint)
    return make_plan(given, source, checkpoint, accelerator.num_processes, trained)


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
