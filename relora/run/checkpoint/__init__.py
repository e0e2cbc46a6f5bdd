"""Saving and resuming a run, and keeping its output folder in order."""

from relora.run.checkpoint.state import TrainState

__all__ = ["TrainState"]
