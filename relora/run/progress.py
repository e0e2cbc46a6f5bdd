"""How far a run has come. The loop advances this, and each checkpoint records it."""

from dataclasses import dataclass
from typing import Self

from relora.formats.run_folder import Checkpoint


@dataclass
class Progress:
    step: int = 0  # the steps that are done
    tokens: int = 0
    restarts: int = 0
    eval_loss: float | None = None  # of this step, once it has been measured
    nonfinite_steps: int = 0  # skipped in a row
    checkpoint: Checkpoint | None = None  # the newest

    @classmethod
    def at(cls, checkpoint: Checkpoint | None) -> Self:
        if checkpoint is None:
            return cls()
        saved = checkpoint.manifest
        counters = saved.step, saved.tokens, saved.restarts, saved.eval_loss, saved.nonfinite_steps
        return cls(*counters, checkpoint)

    @property
    def has_unsaved_steps(self) -> bool:
        return self.step > (self.checkpoint.manifest.step if self.checkpoint else 0)
