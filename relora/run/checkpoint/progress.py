"""How far a run has come. The loop advances this, and each checkpoint records it."""

from dataclasses import dataclass, fields
from typing import Self

from relora.formats.run_folder import Checkpoint, Manifest


@dataclass
class Progress:
    step: int = 0  # the steps that are done
    tokens: int = 0
    restarts: int = 0
    last_restart: int = 0  # the step after which the last restart happened, or 0 if none has
    loss: float | None = None  # this step's training loss, over all processes, if it is finite
    eval_loss: float | None = None  # of this step, once it has been measured
    nonfinite_steps: int = 0  # consecutive steps that were not finite, or above --max_loss
    checkpoint: Checkpoint | None = None  # the newest

    @classmethod
    def at(cls, manifest: Manifest, checkpoint: Checkpoint | None) -> Self:
        """The counters of `manifest`: a new run's, or the checkpoint's in the current format."""
        names = [field.name for field in fields(cls) if field.name != "checkpoint"]
        return cls(**{name: getattr(manifest, name) for name in names}, checkpoint=checkpoint)

    @property
    def has_unsaved_steps(self) -> bool:
        return self.step > (self.checkpoint.manifest.step if self.checkpoint else 0)
