"""The chores around the loop: counting, logging, evaluating, saving and stopping."""

import dataclasses
import functools
import math
import shutil
import signal
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

import torch
from accelerate import Accelerator

from relora.data.batches import StepBatch, step_batch
from relora.distributed import on_main, sum_over_ranks
from relora.errors import explain_out_of_memory
from relora.files import atomic_folder
from relora.metrics import Metrics, evaluation_row, peak_flops, peak_memory
from relora.run.checkpoint import load_training_state, write_checkpoint
from relora.run.folder import METRICS, prepare_folder, retire_checkpoints
from relora.run.learner import Learner, build_learner, held_out_loss
from relora.run.ownership import export_files, record_export
from relora.run.plan import Phase, Plan
from relora.run.stopping import stop_requests
from relora.run.summary import count_trainable, flops_per_token
from relora.saved import (
    EXPORTS,
    WARM_START,
    Checkpoint,
    Manifest,
    SavedModel,
    checkpoint_model,
    checksums,
    write_manifest,
)
from relora.sharded import local

_PROBE_BATCHES = 4


class Run:
    """Every rank has one and calls the same methods in the same order; only the main one writes."""

    def __init__(
        self,
        plan: Plan,
        accelerator: Accelerator,
        state: Manifest,
        source: SavedModel | None,
        checkpoint: Checkpoint | None,
        cleanup: ExitStack,
    ) -> None:
        self.plan, self.config, self.accelerator, self.state = plan, plan.config, accelerator, state
        self.folder = Path(str(self.config.output_dir))
        self._source, self._checkpoint, self._cleanup = source, checkpoint, cleanup
        self._metrics: Metrics | None = None
        self._signals: list[int] | None = None
        self._batch_of = functools.lru_cache(maxsize=1)(
            functools.partial(
                step_batch,
                plan.data.train,
                seed=self.config.seed,
                batch_size=self.config.total_batch_size or 1,
                micro_batch_size=self.config.per_device_train_batch_size,
                rank=accelerator.process_index,
                world_size=accelerator.num_processes,
            )
        )
        self._stop_requested = False
        self._seconds, self._logged_tokens, self._step_began = 0.0, state.tokens, 0.0

    def start_phase(self, phase: Phase) -> Learner:
        """From the newest checkpoint, if any: the adapter phase loads the saved warm start."""
        step = self.state.step
        learner = build_learner(self.plan, phase, self._source, step, self.accelerator)
        saved = self._checkpoint
        same_optimizer = saved and saved.manifest.options["optim"] == self.config.optim
        if saved and (step > phase.start or (phase.method.keeps_optimizer and same_optimizer)):
            load_training_state(learner, saved.folder, step > phase.start)
            if self.state.scaler:
                learner.scaler.load_state_dict(self.state.scaler)
        if self._signals is None:  # only now that the model has loaded is the folder touched
            on_main(self.accelerator, self._open_folder)
            self._signals = self._cleanup.enter_context(stop_requests())
        if step == 0:
            self.evaluate(learner)
        return learner

    def batch(self, step: int) -> StepBatch:
        self._step_began = time.perf_counter()
        return self._batch_of(step)

    def agree_on(self, loss: torch.Tensor | float, grad_norm: torch.Tensor) -> tuple[float, float]:
        """The step's loss and gradient norm on every rank. A step's only wait for the device."""
        if self.state.step + 1 < self.plan.schedule.max_steps:
            self._batch_of(self.state.step + 1)  # made while the device is still at work
        main_norm = grad_norm if self.accelerator.is_main_process else 0.0
        stops = len(self._signals or ())
        total, norm, stops_anywhere = sum_over_ranks(self.accelerator, loss, main_norm, stops)
        self._stop_requested = stops_anywhere > 0
        return total, norm

    @contextmanager
    def restarting(self, learner: Learner, step: int) -> Iterator[None]:
        """Quantizing the new weights moves the loss, so it is logged on both sides."""
        before = self._held_out_loss(learner, _PROBE_BATCHES) if self.config.quantize else None
        with explain_out_of_memory("restarting the adapters"):
            yield
        self.state.restarts += 1
        if before is not None:
            after = self._held_out_loss(learner, _PROBE_BATCHES)
            self.log({"step": step, "loss_before_restart": before, "loss_after_restart": after})
            self.say(f"step {step}: the restart moves the loss from {before:.4f} to {after:.4f}")

    def record(
        self, learner: Learner, batch: StepBatch, loss: float, grad_norm: float, lr: float
    ) -> None:
        state = self.state
        state.step, state.tokens, state.eval_loss = (
            state.step + 1,
            state.tokens + batch.tokens,
            None,
        )
        self._seconds += time.perf_counter() - self._step_began
        skipped = not math.isfinite(loss + grad_norm)
        if not skipped:
            state.nonfinite_steps = 0
        elif not (math.isfinite(loss) and learner.scaler.get_scale() > 1):  # fp16 finding its range
            state.nonfinite_steps += 1
            self.say(f"step {state.step}: loss {loss}, gradient norm {grad_norm}; update skipped")
        if self._metrics:
            self._metrics.advance()
        if skipped or self._is_due(self.config.logging_steps):
            row = {
                "step": state.step,
                "loss": loss,
                "lr": lr,
                "grad_norm": grad_norm,
                "tokens": state.tokens,
                "tokens_per_second": (state.tokens - self._logged_tokens) / self._seconds,
                "restarts": state.restarts,
                "trainable_parameters": count_trainable(learner.model),
                "peak_memory": peak_memory(self.accelerator.device),
            }
            if peak := peak_flops(self.accelerator.device, self.config.mixed_precision):
                flops = flops_per_token(learner.model, self.config.max_length or 0)
                row["utilisation"] = (
                    row["tokens_per_second"] * flops / peak / self.accelerator.num_processes
                )
            self.log(row | {"skipped": True} if skipped else row)
            self._seconds, self._logged_tokens = 0.0, state.tokens

    def evaluation_is_due(self) -> bool:
        config = self.config
        ranks_checkpoint = config.keep_best_checkpoint and self._is_due(config.save_steps)
        return self._is_due(config.eval_steps) or ranks_checkpoint

    def evaluate(self, learner: Learner) -> None:
        row = evaluation_row(self.state.step, self._held_out_loss(learner))
        self.state.eval_loss = row["eval_loss"] if math.isfinite(row["eval_loss"]) else None
        self.log(row)
        self.say(
            f"step {row['step']}: held-out loss {row['eval_loss']:.4f}, "
            f"perplexity {row['eval_perplexity']:.2f}"
        )

    def save_is_due(self) -> bool:
        ends_warm_start = self.state.step == self.config.warm_start_steps
        return self._is_due(self.config.save_steps) or ends_warm_start or self._must_stop()

    @explain_out_of_memory("saving a checkpoint")
    def save(self, learner: Learner) -> None:
        """Ends the process afterwards, if a signal or a run of non-finite steps calls for that."""
        config, step = self.config, self.state.step
        trained = (local(p) for p in learner.model.parameters() if p.requires_grad)
        broken = sum(rows.isfinite().logical_not().sum() for rows in trained)
        if sum_over_ranks(self.accelerator, broken)[0]:
            self._diverged(f"the weights are not finite at step {step}, so they were not saved")
        if step == config.warm_start_steps:
            self._write(learner, self.folder / WARM_START)
        if self._is_due(config.save_steps) or self._must_stop():
            self._write(learner, self.folder / f"checkpoint-{step}")
        if not self.state.nonfinite_steps:  # an older checkpoint may be the last one worth having
            limit, keep_best = config.save_total_limit, config.keep_best_checkpoint
            on_main(
                self.accelerator,
                lambda: retire_checkpoints(self.folder, limit, keep_best, self.state.run_id),
            )
        if self.state.nonfinite_steps >= config.max_nonfinite_steps:
            self._diverged(
                f"{self.state.nonfinite_steps} steps in a row had a non-finite loss or gradient. "
                f"Their updates were skipped, and checkpoint-{step} holds the state before them"
            )
        if self._must_stop():
            self.say(f"Stopped at step {step}. Go on with --resume_from_checkpoint auto.")
            self.accelerator.wait_for_everyone()
            raise SystemExit(128 + (self._signals or [signal.SIGTERM])[0])

    @contextmanager
    def writing(self, target: Path) -> Iterator[Path | None]:
        """A folder that becomes `target`, with the tokenizer in it; None on the other ranks."""
        if self.accelerator.is_main_process:
            with atomic_folder(target, functools.partial(export_files, target)) as folder:
                self.plan.tokenizer.save_pretrained(folder)
                yield folder
                files = checksums(folder) if target.name in EXPORTS else None
            if files:
                record_export(target, files)
        else:
            yield None
        self.accelerator.wait_for_everyone()

    def say(self, message: str) -> None:
        if self._metrics:
            self._metrics.say(message)

    def _write(self, learner: Learner, target: Path) -> None:
        self.state.scaler = learner.scaler.state_dict()
        with self.writing(target) as folder:
            if folder or self.config.fsdp:
                write_checkpoint(learner, self.state.base, folder, target)
            if folder:
                shutil.copy(self.folder / METRICS, folder)
                write_manifest(folder, self.state)
        self._checkpoint = Checkpoint(target, dataclasses.replace(self.state))
        self._source = checkpoint_model(self._checkpoint)

    def _open_folder(self) -> None:
        prepare_folder(self.config, self._checkpoint)
        state = self.state
        self._metrics = Metrics(self.config, self.folder / METRICS, state.step, state.run_id)
        self._cleanup.callback(self._metrics.close)

    def _held_out_loss(self, learner: Learner, max_batches: int | None = None) -> float:
        return held_out_loss(self.plan, learner.loss_of, self.accelerator, max_batches)

    def log(self, row: dict) -> None:
        if self._metrics:
            self._metrics.log(row)

    def _is_due(self, interval: int) -> bool:
        step = self.state.step
        return step == self.plan.schedule.max_steps or (interval > 0 and step % interval == 0)

    def _must_stop(self) -> bool:
        unfinished = self._stop_requested and self.state.step < self.plan.schedule.max_steps
        return unfinished or self.state.nonfinite_steps >= self.config.max_nonfinite_steps

    def _diverged(self, what: str) -> None:
        self.accelerator.wait_for_everyone()
        raise SystemExit(
            f"error: {what}. Start a new run, from a checkpoint with --model_name_or_path if you "
            "like, with a lower learning rate or with bf16 instead of fp16."
        )
