"""How far a run has come. The loop advances this, and each checkpoint records it."""

from dataclasses import dataclass, field, fields
from typing import Any, Self

from relora.config import Config
from relora.formats.run_folder import METRICS, Checkpoint, Manifest
from relora.run.metrics.best import Evaluations, evaluations_in, is_out_of_patience, read_metrics


@dataclass
class Progress:
    step: int = 0  # the steps that are done
    tokens: int = 0
    restarts: int = 0
    last_restart: int = 0  # the step after which the last restart happened, or 0 if none has
    loss: float | None = None  # this step's training loss, over all processes, if it is finite
    eval_loss: float | None = None  # of this step, once it has been measured
    nonfinite_steps: int = 0  # consecutive steps that were not finite, or above --max_loss
    tokens_per_process: int | None = None  # of a step, when the run began
    checkpoint: Checkpoint | None = None  # the newest
    evaluations: Evaluations = field(default_factory=dict)  # all so far, by step

    @classmethod
    def at(cls, manifest: Manifest, checkpoint: Checkpoint | None) -> Self:
        """The counters of `manifest`: a new run's, or the checkpoint's in the current format."""
        counters = {name: getattr(manifest, name) for name in cls().counters()}
        logged = read_metrics(checkpoint.folder / METRICS) if checkpoint else []
        return cls(**counters, checkpoint=checkpoint, evaluations=evaluations_in(logged))

    def counters(self) -> dict[str, Any]:
        """The fields that a manifest has too."""
        return {f.name: getattr(self, f.name) for f in fields(Manifest) if f.name in vars(self)}

    @property
    def has_unsaved_steps(self) -> bool:
        return self.step > (self.checkpoint.manifest.step if self.checkpoint else 0)

    def has_ended(self, config: Config) -> bool:
        """Whether the run is at --max_steps, or ends here by --early_stopping_patience."""
        is_last = self.step == config.max_steps
        return is_last or is_out_of_patience(config, self.evaluations, self.step)
