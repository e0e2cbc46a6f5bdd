"""How the options, data and model differ from a checkpoint's, and which differences are allowed."""

import dataclasses
from pathlib import Path
from typing import Any

from relora.config import Config
from relora.data.options import COMPARED_BY_TOKENS
from relora.formats.run_folder import (
    Checkpoint,
    Manifest,
)
from relora.formats.saved_model import SavedModel, config_fingerprint, find_model
from relora.methods.table import ignored_options
from relora.run.checkpoint.progress import Progress
from relora.run.default_rates import ALL_RATES, rates_to_measure
from relora.run.hub_commits import at_commit, model_name
from relora.run.make_plan import shape_file
from relora.run.plan import Plan
from relora.util.errors import UserError, warn

_MODEL_PATHS = ["model_name_or_path", "model_config"]
_SCORING_OPTIONS = ["eval_generations", "answer_pattern", "eval_max_new_tokens"]
_WARM_START_OPTIONS = [
    *("seed", "total_batch_size", "max_steps", "optim", "warm_start_optim", "learning_rate"),
    *("lr_scheduler_type", "warmup_steps", "min_lr_ratio", "weight_decay", "max_grad_norm"),
    "embedding_learning_rate",
]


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


def check_warm_start(folder: Path, saved: Manifest, plan: Plan, other_data: list[str]) -> None:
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


def check_same_run(folder: Path, saved: Manifest, plan: Plan, other_data: list[str]) -> None:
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


def change_of_schedule(folder: Path, saved: Manifest, plan: Plan) -> str | None:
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


def named_model(config: Config) -> SavedModel:
    return find_model(at_commit(model_name(config), config))


def _model_differences(config: Config, saved: Manifest) -> list[str]:
    """How the model differs from the saved run's. Another path to the same model is accepted."""
    changed = differences(saved.options, dataclasses.asdict(config), _MODEL_PATHS)
    source = None
    if config.model_name_or_path:
        if not changed:
            return []
        source = named_model(config)
    if model_fingerprint(config, source) == saved.base_fingerprint and not (
        source and source.adapter
    ):
        return []
    return changed or [f"{config.model_config} has changed"]


def model_fingerprint(config: Config, source: SavedModel | None) -> str:
    return source.checked_fingerprint() if source else config_fingerprint(shape_file(config))
