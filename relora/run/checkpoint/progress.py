"""How far a run has come. The loop advances this, and each checkpoint records it."""

from dataclasses import dataclass, fields
from typing import Self

from relora.formats.run_folder import Checkpoint, Manifest


@dataclass
class Progress:
    step: int = 0  # the steps that are done
    tokens: int = 0
    restarts: int = 0
    last_restart: int = 0  # the step that it followed, or 0 if there has been none
    loss: float | None = None  # this step's training loss, over all processes, if it is finite
    eval_loss: float | None = None  # of this step, once it has been measured
    nonfinite_steps: int = 0  # skipped in a row
    checkpoint: Checkpoint | None = None  # the newest

    @classmethod
    def at(cls, manifest: Manifest, checkpoint: Checkpoint | None) -> Self:
        """`manifest` is the checkpoint's in today's format, or that of a new run."""
        names = [field.name for field in fields(cls) if field.name != "checkpoint"]
        return cls(**{name: getattr(manifest, name) for name in names}, checkpoint=checkpoint)

    @property
    def has_unsaved_steps(self) -> bool:
        return self.step > (self.checkpoint.manifest.step if self.checkpoint else 0)
