"""Where a run starts: at step 0, from its own checkpoint or from another run's warm start."""

import dataclasses
import uuid
from pathlib import Path
from typing import Any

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
from relora.formats.saved_model import SavedModel, checkpoint_model, config_fingerprint, find_model
from relora.formats.transformers_model import stored_dtype
from relora.methods.table import ignored_options
from relora.run.checkpoint.old_formats import migrate
from relora.run.checkpoint.progress import Progress
from relora.run.default_rates import ALL_RATES, rates_to_measure
from relora.run.hub_commits import at_commit, model_name
from relora.run.plan import Plan, shape_file
from relora.util.errors import UserError, did_you_mean, warn
from relora.util.hub import base_entries, model_folder

_MODEL_PATHS = ["model_name_or_path", "model_config"]
_SCORING_OPTIONS = ["eval_generations", "answer_pattern", "eval_max_new_tokens"]
_WARM_START_OPTIONS = [
    *("seed", "total_batch_size", "max_steps", "optim", "warm_start_optim", "learning_rate"),
    *("lr_scheduler_type", "warmup_steps", "min_lr_ratio", "weight_decay", "max_grad_norm"),
    "embedding_learning_rate",
]


def find_start(config: Config) -> tuple[SavedModel | None, Checkpoint | None]:
    """The weights to load first (None for a random init), and the checkpoint that they are from."""
    checkpoint = _checkpoint_to_resume(config) or _shared_warm_start(config)
    if checkpoint is None:
        return _named_model(config) if config.model_name_or_path else None, None
    source = checkpoint_model(checkpoint)
    if source.fingerprint and config.model_name_or_path:
        renamed = config.model_name_or_path != checkpoint.manifest.options["model_name_or_path"]
        if renamed or not ("revision" in base_entries(source.base) or Path(source.base).exists()):
            # The base may have moved. A base on the Hub stays at the commit that was saved.
            source = dataclasses.replace(source, base=_named_model(config).base)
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
        fingerprint = _fingerprint(config, source) if reads_base else ""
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
        _check_warm_start(checkpoint.folder, saved, plan, other_data)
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
        _check_same_run(checkpoint.folder, saved, plan, other_data)
        if change := _change_of_schedule(checkpoint.folder, saved, plan):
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


def run_differences(saved: dict[str, Any], config: Config) -> list[str]:
    """Describe each changed option that affects training. Data and model options are left out.

    The data and the model are compared by their content elsewhere, so their paths may change.
    """
    by_content = [*COMPARED_BY_TOKENS, *_MODEL_PATHS, "tokenizer", *ignored_options(config)]
    names = [
        option.name
        for option in dataclasses.fields(config)
        if not option.metadata.get("harmless") and option.name not in by_content
    ]
    return differences(saved, dataclasses.asdict(config), names)


def differences(saved: dict[str, Any], options: dict[str, Any], names: list[str]) -> list[str]:
    saved = dataclasses.asdict(Config()) | saved  # format 1 knew fewer options
    return [
        f"--{name} was {saved[name]}, now {options[name]}"
        for name in names
        if saved[name] != options[name]
    ]


def _is_shared_warm_start(config: Config, checkpoint: Checkpoint) -> bool:
    is_named = config.resume_from_checkpoint not in (None, "auto")
    return bool(config.warm_start_from) and not is_named and not is_own(config, checkpoint)


def _check_warm_start(folder: Path, saved: Manifest, plan: Plan, other_data: list[str]) -> None:
    config = plan.config
    if changed := _model_differences(config, saved):
        raise UserError(f"{folder} is a warm start of another model: {changed[0]}.")
    if not len(plan.data.eval):
        raise UserError(
            f"{folder} was trained on every record that this run could be evaluated on. "
            "Give other data as --eval_dataset."
        )
    names = [name for name in _WARM_START_OPTIONS if name not in rates_to_measure(plan.given)]
    if unlike := other_data + differences(saved.options, vars(config), names):
        warn(f"this run differs from the warm start that it takes: {'; '.join(unlike)}.")


def _check_same_run(folder: Path, saved: Manifest, plan: Plan, other_data: list[str]) -> None:
    """Refuse to resume if anything that affects training has changed, except the schedule."""
    config, now = plan.config, vars(plan.config)
    options = saved.options | {name: now[name] for name in _schedule_options(saved, plan)}
    changed = _model_differences(config, saved) + other_data + run_differences(options, config)
    if config.dtype != "float32" and saved.step < plan.schedule.max_steps:
        changed += differences(options, now, ["rounding"])
    if config.metric_for_best_model == "accuracy" and options.get("eval_generations"):
        changed += differences(options, now, _SCORING_OPTIONS)  # steps must be scored alike
    if changed:
        raise UserError(
            f"cannot resume {folder}, since the run would change: {'; '.join(changed)}. "
            "Restore these, or start a new run from its weights with --model_name_or_path "
            f"{folder} and another --output_dir."
        )


def _schedule_options(saved: Manifest, plan: Plan) -> list[str]:
    """The options that a resume may change although they affect training."""
    names = ["max_steps", *(name for name in ALL_RATES if name not in ignored_options(plan.config))]
    is_resized = plan.schedule.max_steps != saved.options["max_steps"]
    return [*names, "warmup_steps"] if plan.given.warmup_ratio and is_resized else names


def _change_of_schedule(folder: Path, saved: Manifest, plan: Plan) -> str | None:
    """Describe how the learning rates and the length change. Refuse what could have no effect."""
    config, now, max_steps = plan.config, vars(plan.config), plan.schedule.max_steps
    if max_steps < saved.step:
        raise UserError(
            f"{folder} is past --max_steps {max_steps}. Give at least {saved.step}, or name an "
            "earlier checkpoint as --resume_from_checkpoint."
        )
    names = _schedule_options(saved, plan)
    if not (changed := "; ".join(differences(saved.options, now, names))):
        return None
    rates = [name for name in names if name in ALL_RATES and now[name] is not None]
    same_rates = [name for name in rates if saved.options.get(name) == now[name]]
    is_cut_short = max_steps == saved.step and same_rates == rates
    if Progress.at(saved, Checkpoint(folder, saved)).has_ended(config) and not is_cut_short:
        limit = "--max_steps" if max_steps == saved.step else "--early_stopping_patience"
        raise UserError(
            f"no step is left after {folder} for this change: {changed}. "
            f"Raise {limit}, or choose another --output_dir for a new run."
        )
    if same_rates != rates:  # a recipe's rate for the adapters does not follow --learning_rate
        changed += "".join(f"; --{name} stays {now[name]}" for name in same_rates)
    return f"after step {saved.step}: {changed}"


def _named_model(config: Config) -> SavedModel:
    return find_model(at_commit(model_name(config), config))


def _model_differences(config: Config, saved: Manifest) -> list[str]:
    """How the model differs from the saved run's. Another path to the same model is accepted."""
    changed = differences(saved.options, dataclasses.asdict(config), _MODEL_PATHS)
    source = None
    if config.model_name_or_path:
        if not changed:
            return []
        source = _named_model(config)
    if _fingerprint(config, source) == saved.base_fingerprint and not (source and source.adapter):
        return []
    return changed or [f"{config.model_config} has changed"]


def _fingerprint(config: Config, source: SavedModel | None) -> str:
    return source.checked_fingerprint() if source else config_fingerprint(shape_file(config))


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
