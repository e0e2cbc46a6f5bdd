"""Saving a run as it goes, and restoring it. Every rank calls these, and the main one writes."""

import dataclasses
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path

from accelerate import Accelerator

from relora.formats.model_config import TRAINED_CONFIG
from relora.formats.run_folder import (
    EXPORTS,
    METRICS,
    WARM_START,
    Checkpoint,
    Manifest,
    SavedModel,
    checkpoint_model,
    checksums,
    write_manifest,
)
from relora.formats.side_files import restore_tokenizer
from relora.run import ownership
from relora.run.checkpoint import TrainState, load_training_state, write_checkpoint
from relora.run.distributed import on_main, sum_over_ranks, wait_for_main
from relora.run.folder import prepare_folder, retire_checkpoints
from relora.run.plan import Phase, Plan
from relora.run.side_files import collect_side_files, folder_of, write_side_files
from relora.run.stopping import exit_diverged
from relora.sharded import local
from relora.util.digests import keeping_digests
from relora.util.errors import explain_out_of_memory
from relora.util.files import atomic_folder


@dataclasses.dataclass
class Checkpoints:
    plan: Plan
    accelerator: Accelerator
    progress: Manifest  # the step and the other counters, which the loop advances
    source: SavedModel | None  # the weights to load next; None for a random init
    newest: Checkpoint | None

    def __post_init__(self) -> None:
        self._side_files: dict[str, bytes] = {}

        def collect() -> None:
            self._side_files = collect_side_files(self.plan, self.progress.base, self.source)

        on_main(self.accelerator, collect)

    @property
    def folder(self) -> Path:
        return Path(str(self.plan.config.output_dir))

    @property
    def changes_config(self) -> bool:
        """Whether the run's model has another config than its base. The main process knows."""
        return TRAINED_CONFIG in self._side_files

    def run_is_finished(self) -> bool:
        return on_main(self.accelerator, lambda: ownership.is_finished(self.folder, self.progress))

    def prepare_folder(self) -> None:
        """Bring the folder to where the run goes on from. Later work is set aside."""
        on_main(self.accelerator, lambda: prepare_folder(self.plan.config, self.newest))

    def restore(self, state: TrainState, phase: Phase) -> None:
        """All but the weights. A new phase takes the optimizer's state only if it trains alike."""
        if self.newest is None:
            return
        same_phase = self.progress.step > phase.start
        same_optimizer = self.newest.manifest.options["optim"] == self.plan.config.optim
        if same_phase or (phase.method.keeps_optimizer and same_optimizer):
            load_training_state(state, self.newest.folder, same_phase)
            if self.progress.scaler:
                state.scaler.load_state_dict(self.progress.scaler)

    @explain_out_of_memory("saving a checkpoint")
    def save(self, state: TrainState, as_warm_start: bool = False) -> None:
        """Weights that are not finite are an error, since no run could go on from them."""
        progress = self.progress
        trained = (local(p) for p in state.weights.model.parameters() if p.requires_grad)
        broken = sum(rows.isfinite().logical_not().sum() for rows in trained)
        if sum_over_ranks(self.accelerator, broken)[0]:
            cause = f"the weights are not finite at step {progress.step}, so they were not saved"
            exit_diverged(cause, self.accelerator)
        progress.scaler = state.scaler.state_dict()
        target = self.folder / (WARM_START if as_warm_start else f"checkpoint-{progress.step}")
        with self.writing(target) as folder:
            if folder or self.plan.config.fsdp:
                write_checkpoint(state, progress.base, folder, target)
            if folder:
                shutil.copy(self.folder / METRICS, folder)
        self.newest = Checkpoint(target, dataclasses.replace(progress))
        self.source = checkpoint_model(self.newest)

    def retire(self) -> None:
        """Not after skipped steps, when an older checkpoint may be the last one worth having."""
        config, progress = self.plan.config, self.progress
        limits = config.save_total_limit, config.keep_best_checkpoint, progress.run_id
        if not progress.nonfinite_steps:
            on_main(self.accelerator, lambda: retire_checkpoints(self.folder, *limits))

    @contextmanager
    def writing(self, target: Path) -> Iterator[Path | None]:
        """A folder that becomes `target`, with the side files added; None on the other ranks."""
        if self.accelerator.is_main_process:
            with (
                atomic_folder(target, partial(ownership.export_files, target)) as folder,
                keeping_digests(),
            ):
                yield folder
                self._complete(folder, is_export=target.name in EXPORTS)
                files = checksums(folder) if target.name in EXPORTS else None
            if files:
                ownership.record_export(target, files)
        else:
            yield None
        wait_for_main(self.accelerator)

    def _complete(self, folder: Path, is_export: bool) -> None:
        plan, progress = self.plan, self.progress
        write_side_files(self._side_files, plan, folder)
        if not is_export:
            write_manifest(folder, progress)
        elif base := folder_of(progress.base):
            restore_tokenizer(base, folder, plan.config.trust_remote_code)
