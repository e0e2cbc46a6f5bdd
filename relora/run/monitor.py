"""What a run reports about itself. Every rank calls these methods, and the main one writes."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, Self

from accelerate import Accelerator
from transformers import PreTrainedModel

from relora.formats.run_folder import METRICS, Manifest
from relora.run.distributed import on_main
from relora.run.evaluation import held_out_loss
from relora.run.metrics import Metrics, evaluation_row, peak_flops, peak_memory
from relora.run.plan import Plan
from relora.run.summary import count_trainable, flops_per_token
from relora.util.errors import explain_out_of_memory

_PROBE_BATCHES = 4


class Monitor:
    """metrics.jsonl comes first, and the terminal and the trackers mirror it."""

    def __init__(self, plan: Plan, progress: Manifest, accelerator: Accelerator) -> None:
        self._plan, self._progress, self._accelerator = plan, progress, accelerator
        self._metrics: Metrics | None = None
        self._seconds, self._logged_tokens = 0.0, progress.tokens

    def __enter__(self) -> Self:
        def start() -> None:
            config, progress = self._plan.config, self._progress
            path = Path(str(config.output_dir)) / METRICS
            self._metrics = Metrics(config, path, progress.step, progress.run_id)

        on_main(self._accelerator, start)
        return self

    def __exit__(self, *_: object) -> None:
        if self._metrics:
            self._metrics.close()

    def log(self, row: dict[str, Any]) -> None:
        """A row has `step` first, and then numbers or tensors of one number."""
        if self._metrics:
            self._metrics.log({k: v.item() if hasattr(v, "item") else v for k, v in row.items()})

    def say(self, message: str) -> None:
        if self._metrics:
            self._metrics.say(message)

    def count_step(self, seconds: float) -> None:
        self._seconds += seconds
        if self._metrics:
            self._metrics.advance()

    def log_step(self, row: dict[str, Any], model: PreTrainedModel, skipped: bool) -> None:
        """`row` with the run's counters, its speed since the previous row and its memory."""
        config, progress, device = self._plan.config, self._progress, self._accelerator.device
        speed = (progress.tokens - self._logged_tokens) / self._seconds
        self._seconds, self._logged_tokens = 0.0, progress.tokens
        row = row | {
            "tokens": progress.tokens,
            "tokens_per_second": speed,
            "restarts": progress.restarts,
            "trainable_parameters": count_trainable(model),
            "peak_memory": peak_memory(device),
        }
        if peak := peak_flops(device, config.mixed_precision):
            flops = speed * flops_per_token(model, self._plan.data.usual_length)
            row["utilisation"] = flops / peak / self._accelerator.num_processes
        if skipped and progress.nonfinite_steps:
            cause = f"loss {row['loss']}, gradient norm {row['grad_norm']}"
            self.say(f"step {progress.step}: {cause}; update skipped")
        self.log(row | {"skipped": True} if skipped else row)

    def log_evaluation(self, loss: float, by_source: dict[str, float] | None = None) -> None:
        row = evaluation_row(self._progress.step, loss, by_source)
        self.log(row)
        perplexity = row["eval_perplexity"]
        each = "".join(f"; {name} {value:.4f}" for name, value in (by_source or {}).items())
        self.say(f"step {row['step']}: held-out loss {loss:.4f}, perplexity {perplexity:.2f}{each}")

    @contextmanager
    def logging_restart(self, model: PreTrainedModel, step: int) -> Iterator[None]:
        """Quantizing the new weights moves the loss, so that is then measured on both sides."""
        row: dict[str, Any] = {"step": step, "restart": self._progress.restarts + 1}
        probe = model, self._plan, self._accelerator, _PROBE_BATCHES
        before = held_out_loss(*probe) if self._plan.config.quantize else None
        with explain_out_of_memory("restarting the adapters"):
            yield
        if before is not None:
            after = held_out_loss(*probe)
            row |= {"loss_before_restart": before, "loss_after_restart": after}
            self.say(f"step {step}: the restart moves the loss from {before:.4f} to {after:.4f}")
        self.log(row)
