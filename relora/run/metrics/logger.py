"""Logging a run's progress. Every rank calls these methods, and only the main one writes."""

import itertools
import math
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, Self

from accelerate import Accelerator
from tqdm import tqdm
from transformers import PreTrainedModel

from relora.distributed.processes import on_main
from relora.formats.run_folder import GENERATIONS, METRICS
from relora.run.checkpoint.progress import Progress
from relora.run.memory.peaks import count_trainable
from relora.run.metrics.answers import append_answers
from relora.run.metrics.evaluate import Evaluation, mean_loss, own_batches
from relora.run.metrics.measure import (
    append_metrics,
    describe_evaluation,
    flops_per_token,
    peak_flops,
    peak_memory,
)
from relora.run.metrics.trackers import Mirror, start_trackers
from relora.run.plan import Plan
from relora.util.errors import explain_out_of_memory
from relora.util.terminal import printable

_PROBE_BATCHES = 4


class Monitor:
    """Writes each metrics line to metrics.jsonl, and then to the trackers and the terminal."""

    def __init__(
        self, plan: Plan, progress: Progress, run_id: str, accelerator: Accelerator
    ) -> None:
        self._plan, self._accelerator = plan, accelerator
        self._folder = Path(str(plan.config.output_dir))
        self._first_step, self._began = progress.step, time.monotonic()
        self._seconds, self._logged_tokens = 0.0, progress.tokens
        self._mirrors: list[Mirror] = []
        on_main(
            accelerator,
            lambda: self._mirrors.extend(
                start_trackers(plan.config, self._folder, progress.step, run_id)
            ),
        )
        self._bar = tqdm(
            total=plan.schedule.max_steps,
            initial=progress.step,
            unit="step",
            dynamic_ncols=True,
            file=sys.stdout,  # Accelerate's launcher pipes standard error
            disable=not (accelerator.is_main_process and sys.stdout.isatty()),
        )

    def __enter__(self) -> Self:
        return self

    def __exit__(self, error_type: object, *_: object) -> None:
        self._bar.close()
        for mirror in self._mirrors:
            mirror.close(has_finished=error_type is None)

    def log(self, metrics: dict[str, Any]) -> None:
        """Log one line. `step` must be its first key, and values are numbers or scalar tensors."""
        if self._accelerator.is_main_process:
            metrics = {k: v.item() if hasattr(v, "item") else v for k, v in metrics.items()}
            append_metrics(self._folder / METRICS, metrics)
            for mirror in self._mirrors:
                mirror.pending.put(metrics)

    def say(self, message: str) -> None:
        if self._accelerator.is_main_process:
            tqdm.write(printable(message))
            sys.stdout.flush()

    def count_step(self, seconds: float) -> None:
        self._seconds += seconds
        self._bar.update()

    def log_step(
        self, metrics: dict[str, Any], progress: Progress, model: PreTrainedModel, skipped: bool
    ) -> None:
        """Log `metrics` with the run's counters, its speed since the last call and its memory."""
        config, device = self._plan.config, self._accelerator.device
        speed = (progress.tokens - self._logged_tokens) / self._seconds
        self._seconds, self._logged_tokens = 0.0, progress.tokens
        metrics = metrics | {
            "tokens": progress.tokens,
            "tokens_per_second": speed,
            "restarts": progress.restarts,
            "trainable_parameters": count_trainable(model),
            "peak_memory": peak_memory(device),
        }
        if peak := peak_flops(device, config.mixed_precision):
            flops = speed * flops_per_token(model, self._plan.data.usual_length)
            metrics["utilisation"] = flops / peak / self._accelerator.num_processes
        if skipped:
            metrics["skipped"] = True
        if skipped and progress.nonfinite_steps:
            cause = f"loss {metrics['loss']}, gradient norm {metrics['grad_norm']}"
            outcome = "update skipped"
            if self._plan.phases_left(progress.step - 1)[0].optim == "stateless":
                outcome += ", except in matrices whose own gradient was finite"
            self.say(f"step {progress.step}: {cause}; {outcome}")
        self.log(metrics)
        self._show(metrics)

    def log_evaluation(self, evaluation: Evaluation, progress: Progress) -> None:
        """Log an evaluation, and add it to `progress`."""
        metrics, answers = evaluation
        loss = metrics["eval_loss"]
        progress.evaluations[progress.step] = metrics
        progress.eval_loss = loss if math.isfinite(loss) else None
        if answers and self._accelerator.is_main_process:
            append_answers(self._folder / GENERATIONS, answers)
            for mirror in self._mirrors:
                mirror.log_table(progress.step, "generations", answers)
        self.log(metrics)
        self.say(f"step {progress.step}: {describe_evaluation(metrics)}")

    @contextmanager
    def logging_restart(self, model: PreTrainedModel, progress: Progress) -> Iterator[None]:
        """Log a restart. On a quantized base it can move the loss, so log that before and after."""
        step = progress.step
        metrics: dict[str, Any] = {"step": step, "restart": progress.restarts + 1}
        before = self._probe_loss(model) if self._plan.config.quantize else None
        with explain_out_of_memory("restarting the adapters"):
            yield
        if before is not None:
            after = self._probe_loss(model)
            metrics |= {"loss_before_restart": before, "loss_after_restart": after}
            self.say(f"step {step}: the restart moves the loss from {before:.4f} to {after:.4f}")
        elif step not in self._plan.schedule.restart_steps:  # the summary has listed the others
            self.say(f"step {step}: restart {progress.restarts + 1}")
        self.log(metrics)

    def _probe_loss(self, model: PreTrainedModel) -> float:
        plan, accelerator = self._plan, self._accelerator
        batches = itertools.islice(own_batches(plan.data.eval, plan, accelerator), _PROBE_BATCHES)
        return mean_loss(model, batches, plan, accelerator)

    def _show(self, metrics: dict[str, Any]) -> None:
        """Update the progress bar, or print a line if the output is not a terminal."""
        status = f"loss {metrics['loss']:.4f}, {metrics['tokens_per_second']:,.0f} tokens/s"
        self._bar.set_postfix_str(status)
        if self._bar.disable:
            step, max_steps = metrics["step"], self._plan.schedule.max_steps
            pace = (time.monotonic() - self._began) / (step - self._first_step)
            left = tqdm.format_interval(pace * (max_steps - step))
            self.say(f"step {step}/{max_steps}: {status}, lr {metrics['lr']:.2e}, {left} left")
