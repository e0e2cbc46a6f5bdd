"""Where a run starts: at step 0, from its own checkpoint or from another run's warm start."""

import dataclasses
import uuid
from pathlib import Path

from accelerate import PartialState

from relora.config import Config
from relora.data.options import COMPARED_BY_TOKENS
from relora.formats.run_folder import (
    FORMAT_VERSION,
    MANIFEST,
    WARM_START,
    Checkpoint,
    Manifest,
    newest_intact_checkpoint,
    open_checkpoint,
)
from relora.formats.saved_model import SavedModel, checkpoint_model
from relora.formats.transformers_model import stored_dtype
from relora.run.checkpoint.changes import (
    change_of_schedule,
    check_same_run,
    check_warm_start,
    differences,
    model_fingerprint,
    named_model,
)
from relora.run.checkpoint.old_formats import migrate
from relora.run.plan import Plan
from relora.util.errors import UserError, did_you_mean, warn
from relora.util.hub import base_entries, model_folder


def find_start(config: Config) -> tuple[SavedModel | None, Checkpoint | None]:
    """The weights to load first (None for a random init), and the checkpoint that they are from."""
    checkpoint = _checkpoint_to_resume(config) or _shared_warm_start(config)
    if checkpoint is None:
        return named_model(config) if config.model_name_or_path else None, None
    source = checkpoint_model(checkpoint)
    if source.fingerprint and config.model_name_or_path:
        renamed = config.model_name_or_path != checkpoint.manifest.options["model_name_or_path"]
        if renamed or not ("revision" in base_entries(source.base) or Path(source.base).exists()):
            # The base may have moved. A base on the Hub stays at the commit that was saved.
            source = dataclasses.replace(source, base=named_model(config).base)
    return source, checkpoint


def is_own(config: Config, checkpoint: Checkpoint) -> bool:
    return checkpoint.folder.resolve().parent == Path(str(config.output_dir)).resolve()


def first_manifest(plan: Plan, reads_base: bool = True) -> Manifest:
    """The manifest that the run starts with. Refuses a checkpoint of a different run.

    With `reads_base=False` it lacks the base model's fingerprint and dtype, and must not be saved.
    """
    config, source, checkpoint = plan.config, plan.source, plan.checkpoint
    options = dataclasses.asdict(config)
    run_id = uuid.uuid4().hex[:12]
    tokens_per_process = round(plan.tokens_per_step / PartialState().num_processes)
    if checkpoint is None:
        fingerprint = model_fingerprint(config, source) if reads_base else ""
        dtype = stored_dtype(model_folder(source.base)) if source and reads_base else "float32"
        return Manifest(
            step=0,
            tokens=0,
            restarts=0,
            options=options,
            data_fingerprint=plan.data.fingerprint,
            base=source.base if source else None,
            base_fingerprint=fingerprint,
            base_dtype=str(dtype).removeprefix("torch."),
            run_id=run_id,
            new_tokens=plan.new_tokens.ids,
            grown_to=plan.new_tokens.grown_to,
            is_streamed=plan.data.is_streamed,
            tokens_per_process=tokens_per_process,
        )

    data_options = [name for name in [*COMPARED_BY_TOKENS, "tokenizer"] if name != "cache_dir"]
    causes = differences(checkpoint.manifest.options, options, data_options)
    saved = migrate(checkpoint, plan, causes)
    if saved.restarts and not saved.last_restart:  # up to format 3, restarts kept to the schedule
        last_restart = plan.schedule.last_restart(min(saved.step, plan.saved_max_steps - 1))
        saved = dataclasses.replace(saved, last_restart=last_restart)
    base = saved.base
    if source and source.fingerprint:
        if reads_base:
            source.checked_fingerprint()
        base = source.base
    other_data = []
    if saved.data_fingerprint != plan.data.fingerprint:
        other_data = [f"the data's tokens ({', '.join(causes) or 'the files have changed'})"]
    if _is_shared_warm_start(config, checkpoint):
        check_warm_start(checkpoint.folder, saved, plan, other_data)
        saved = dataclasses.replace(  # this run is new
            saved,
            first_format=FORMAT_VERSION,
            changes=[],
            earlier_folders=[],
            tokens_per_process=tokens_per_process,
        )
    else:
        if plan.new_tokens.unstarted:
            other_data.append("the vocabulary would gain tokens")
        check_same_run(checkpoint.folder, saved, plan, other_data)
        if change := change_of_schedule(checkpoint.folder, saved, plan):
            warn(f"the learning-rate schedule changes {change}.")
            saved = dataclasses.replace(saved, changes=[*saved.changes, change])
        if not is_own(config, checkpoint):
            earlier = str(checkpoint.folder.resolve().parent), saved.run_id, saved.step
            saved = dataclasses.replace(saved, earlier_folders=[*saved.earlier_folders, earlier])
    return dataclasses.replace(
        saved,
        options=options,
        data_fingerprint=plan.data.fingerprint,
        base=base,
        run_id=saved.run_id if is_own(config, checkpoint) else run_id,
        new_tokens=plan.new_tokens.ids,
        grown_to=plan.new_tokens.grown_to,
        is_streamed=plan.data.is_streamed,
    )


def _is_shared_warm_start(config: Config, checkpoint: Checkpoint) -> bool:
    is_named = config.resume_from_checkpoint not in (None, "auto")
    return bool(config.warm_start_from) and not is_named and not is_own(config, checkpoint)


def _checkpoint_to_resume(config: Config) -> Checkpoint | None:
    name = config.resume_from_checkpoint
    if name is None or name == "auto":
        return newest_intact_checkpoint(Path(str(config.output_dir))) if name else None
    folder = Path(name).expanduser()
    if not folder.is_dir():
        known = ["auto", *map(str, folder.parent.glob("checkpoint-*"))]
        raise UserError(
            f"--resume_from_checkpoint {name} is neither a folder nor auto."
            + did_you_mean(name, known)
        )
    newest = None if (folder / MANIFEST).exists() else newest_intact_checkpoint(folder)
    return newest or open_checkpoint(folder)


def _shared_warm_start(config: Config) -> Checkpoint | None:
    if not config.warm_start_from:
        return None
    run, step = Path(config.warm_start_from).expanduser(), config.warm_start_steps
    found = [
        open_checkpoint(folder, verify=False)
        for folder in (run, run / WARM_START, run / f"checkpoint-{step}")
        if (folder / MANIFEST).is_file() and (folder / "config.json").is_file()
    ]
    found = [checkpoint for checkpoint in found if _trained_everything(checkpoint.manifest)]
    for checkpoint in found:
        if checkpoint.manifest.step == step:
            return open_checkpoint(checkpoint.folder)
    instead = f" Its warm start ended at step {found[0].manifest.step}." if found else ""
    raise UserError(
        f"--warm_start_from {run} holds no fully trained weights of step {step}.{instead} "
        "Pass the folder of a run with the same --warm_start_steps."
    )


def _trained_everything(saved: Manifest) -> bool:
    options = saved.options
    has_frozen = options["freeze_modules"] or options["freeze_layers"]
    is_full = options["method"] == "full" and not has_frozen
    return is_full or saved.step <= options["warm_start_steps"]
