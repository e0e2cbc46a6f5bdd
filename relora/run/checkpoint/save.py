"""Writing a run's checkpoints and exports atomically: a folder is complete or does not exist."""

import dataclasses
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path

from accelerate import Accelerator

from relora.config import Config
from relora.distributed.processes import on_main, sum_over_ranks, wait_for_main
from relora.formats.model_config import TRAINED_CONFIG
from relora.formats.run_folder import (
    TRAINED_RECORDS,
    WARM_START,
    Checkpoint,
    Manifest,
    checksums,
    write_manifest,
)
from relora.formats.side_files import restore_tokenizer
from relora.run.checkpoint import own_files
from relora.run.checkpoint.best import best_checkpoint, checkpoints_by_step, resume_at
from relora.run.checkpoint.output_dir import delete_old_checkpoints, prepare_folder
from relora.run.checkpoint.progress import Progress
from relora.run.checkpoint.state import TrainState, write_checkpoint
from relora.run.checkpoint.stopping import Stopped, exit_diverged
from relora.run.checkpoint.write_tokenizer import collect_side_files, folder_of, write_side_files
from relora.run.metrics.best import ranked_steps
from relora.run.plan import Phase, Plan
from relora.sharded import local
from relora.util.digests import keeping_digests
from relora.util.errors import explain_out_of_memory
from relora.util.files import atomic_folder, atomic_write


class OutputFolder:
    """Writes to --output_dir. Every rank calls these methods, and only the main one writes."""

    def __init__(self, plan: Plan, accelerator: Accelerator, identity: Manifest) -> None:
        """`identity` has what all the run's manifests share: its options, data, base and id."""
        self.path, self.identity = Path(str(plan.config.output_dir)), identity
        self._plan, self._accelerator = plan, accelerator
        self._side_files: dict[str, bytes] = {}
        on_main(
            accelerator, lambda: self._side_files.update(collect_side_files(plan, identity.base))
        )
        # Computed now, so that a save is quick and does not depend on the token cache.
        is_main = accelerator.is_main_process
        self._trained_records = plan.data.trained_records().to_bytes() if is_main else b""

    @property
    def run_id(self) -> str:
        return self.identity.run_id

    @property
    def changes_config(self) -> bool:
        """Whether the model's config differs from its base's. Valid on the main process only."""
        return TRAINED_CONFIG in self._side_files

    def manifest(self, progress: Progress) -> Manifest:
        return dataclasses.replace(self.identity, **progress.counters())

    def is_finished(self, progress: Progress) -> bool:
        manifest = self.manifest(progress)
        return on_main(self._accelerator, lambda: own_files.is_finished(self.path, manifest))

    def prepare(self, config: Config) -> Plan:
        """Record the final options, and move aside what was saved after the resumed step."""
        plan = self._plan = dataclasses.replace(self._plan, config=config)
        self.identity = dataclasses.replace(self.identity, options=dataclasses.asdict(plan.config))
        on_main(self._accelerator, lambda: prepare_folder(plan.config, plan.checkpoint))
        return plan

    def needs_checkpoint(self, progress: Progress) -> bool:
        """Whether this step is due by --save_steps, ends the run, or is the best to export."""
        config, step = self._plan.config, progress.step
        if self._plan.schedule.is_due(step, config.save_steps) or progress.has_ended(config):
            return True
        if not (
            config.exports_best and progress.has_unsaved_steps and step in progress.evaluations
        ):
            return False
        return on_main(self._accelerator, lambda: self._best_step(progress, step)) == step

    def better_step(self, progress: Progress) -> tuple[Phase, Plan, Progress] | None:
        """The arguments of `set_up_phase` that load the step to export, unless it is the last."""
        if not self._plan.config.exports_best:
            return None
        find = partial(best_checkpoint, self._plan, progress, self.identity)
        best = on_main(self._accelerator, find)
        return resume_at(best, self._plan) if best else None

    @contextmanager
    def saving_if_stopped(self, state: TrainState) -> Iterator[None]:
        """If a stop signal ends the block, save the steps that are done."""
        try:
            yield
        except Stopped:
            if state.progress.has_unsaved_steps:
                self.save(state, state.progress.step == self._plan.config.warm_start_steps)
            raise

    @explain_out_of_memory("saving a checkpoint")
    def save(self, state: TrainState, as_warm_start: bool = False) -> Checkpoint:
        """Write a checkpoint, and delete old ones beyond --save_total_limit."""
        config, progress = self._plan.config, state.progress
        self._refuse_broken_weights(state, progress.step)
        manifest = dataclasses.replace(self.manifest(progress), scaler=state.scaler.state_dict())
        target = self.path / (WARM_START if as_warm_start else f"checkpoint-{progress.step}")
        with self.writing(target, manifest) as folder:
            if folder or config.fsdp:
                write_checkpoint(state, manifest.base, folder, target)
            if folder:
                for log in own_files.logs(self.path):
                    shutil.copy(log, folder)
                self.save_trained_records(folder)
        # After skipped steps, an older checkpoint may be the last one worth having.
        if not as_warm_start and not progress.nonfinite_steps:
            on_main(self._accelerator, lambda: self._delete_old_checkpoints(progress))
        return Checkpoint(target, manifest)

    def save_trained_records(self, checkpoint: Path | None = None) -> None:
        """List the trained records in `checkpoint`, or else in the run's folder for exports."""
        if self._accelerator.is_main_process:
            atomic_write((checkpoint or self.path) / TRAINED_RECORDS, self._trained_records)

    @contextmanager
    def writing(self, target: Path, manifest: Manifest | None = None) -> Iterator[Path | None]:
        """Yield a temporary folder that is renamed to `target` at the end; None on other ranks.

        With a `manifest` the folder is a checkpoint, and otherwise an export.
        """
        if self._accelerator.is_main_process:
            replaceable = partial(own_files.export_files, target)
            with atomic_folder(target, replaceable) as folder, keeping_digests():
                yield folder
                write_side_files(self._side_files, self._plan, folder)
                if manifest:
                    write_manifest(folder, manifest)
                elif base := folder_of(self.identity.base):
                    restore_tokenizer(base, folder, self._plan.config.trust_remote_code)
                files = None if manifest else checksums(folder)
            if files:
                own_files.record_export(target, files)
        else:
            yield None
        wait_for_main(self._accelerator)

    def _best_step(self, progress: Progress, *unsaved: int) -> int | None:
        """The best evaluated step among those with a checkpoint, and the `unsaved` ones."""
        steps = {*checkpoints_by_step(self._plan, self.identity), *unsaved}
        ranked = ranked_steps(progress.evaluations, self._plan.config)
        return next((step for step in ranked if step in steps), None)

    def _delete_old_checkpoints(self, progress: Progress) -> None:
        config = self._plan.config
        best = self.path / f"checkpoint-{self._best_step(progress)}" if config.keeps_best else None
        delete_old_checkpoints(self.path, config.save_total_limit, best, self.run_id)

    def _refuse_broken_weights(self, state: TrainState, step: int) -> None:
        """Exit if a trained weight is NaN or infinite, since no run could resume from it."""
        trained = (local(p) for p in state.weights.model.parameters() if p.requires_grad)
        broken = sum(shard.isfinite().logical_not().sum() for shard in trained)
        if sum_over_ranks(self._accelerator, broken)[0]:
            cause = f"the weights are not finite at step {step}, so they were not saved"
            exit_diverged(cause, state, self._accelerator)
