"""Finding the checkpoint of a run's best step."""

from contextlib import suppress
from pathlib import Path

from relora.formats.run_folder import (
    WARM_START,
    Checkpoint,
    DamagedCheckpoint,
    Manifest,
    open_checkpoint,
)
from relora.run.checkpoint.own_files import own_checkpoints
from relora.run.checkpoint.progress import Progress
from relora.run.metrics.best import ranked_steps
from relora.run.plan import Phase, Plan
from relora.util.errors import warn
from relora.util.terminal import say


def checkpoints_by_step(plan: Plan, identity: Manifest) -> dict[int, Path]:
    """The run's checkpoints, with those of its earlier steps if it began in another folder."""
    found = [plan.checkpoint] if plan.checkpoint and plan.checkpoint.folder.is_dir() else []
    for folder, run_id, last_step in identity.earlier_folders:
        found += [c for c in _saved_in(Path(folder), run_id) if c.manifest.step <= last_step]
    found += _saved_in(Path(str(plan.config.output_dir)), identity.run_id)
    return {checkpoint.manifest.step: checkpoint.folder for checkpoint in found}


def best_checkpoint(plan: Plan, progress: Progress, identity: Manifest) -> Checkpoint | None:
    """The best intact checkpoint, or None if the last step is better than any."""
    saved = checkpoints_by_step(plan, identity)
    ranked = ranked_steps(progress.evaluations, plan.config)
    if ranked and ranked[0] not in (progress.step, *saved):
        warn(f"the best step, {ranked[0]}, has no checkpoint. Taking the best one that has.")
    for step in ranked:
        if step == progress.step:
            break
        try:
            if step in saved:
                return open_checkpoint(saved[step])
        except DamagedCheckpoint as error:
            warn(f"{error} Taking the next best step.")
    return None


def resume_at(checkpoint: Checkpoint, plan: Plan) -> tuple[Phase, Plan, Progress]:
    """What `set_up_phase` takes to load a checkpoint of this run, as a resume would."""
    step = checkpoint.manifest.step
    say(f"loading the best step, {step}")
    plan = plan.starting_from(plan.weights_at(checkpoint), checkpoint)
    return plan.phases_left(step - 1)[0], plan, Progress.at(checkpoint.manifest, checkpoint)


def _saved_in(folder: Path, run_id: str) -> list[Checkpoint]:
    found = own_checkpoints(folder, run_id)
    with suppress(DamagedCheckpoint):
        found.append(open_checkpoint(folder / WARM_START, verify=False))
    return [checkpoint for checkpoint in found if checkpoint.manifest.run_id == run_id]
