"""The learning rate and the restarts, as functions of the step."""

import math
from bisect import bisect_right
from collections.abc import Sequence
from dataclasses import dataclass

DIP_FLOOR = 0.001  # the fraction of the learning rate that a re-warmup starts from


def default_cycle(at_least: int = 0) -> int:
    """Steps between restarts: the fewest that the paper uses. See docs/reference/defaults.md."""
    return max(2000, at_least)


def rewarmup_steps(relora_steps: int, given: int | None) -> int:
    """Return `given`, or by default a tenth of the cycle and at most 100 steps."""
    return min(100, math.ceil(relora_steps / 10), relora_steps - 1) if given is None else given


@dataclass(frozen=True)
class Schedule:
    """A run's schedule. `step` is the number of completed steps, so the first update has step 0.

    The trainer fills in the fields from its options, in `schedule_of` in run/options.py.
    """

    max_steps: int
    shape: str = "cosine"
    warmup_steps: int = 0
    decay_steps: int | None = None
    min_lr_ratio: float = 0.1
    warm_start_steps: int = 0
    relora_steps: int | None = None  # None: no restarts
    relora_warmup_steps: int = 0
    relora_anneal_steps: int = 0
    new_schedule_after_warm_start: bool = False  # start the warm-up and the decay again after it
    span: str | None = None  # "phase" or "cycle": exactly the schedules of the paper's code

    @property
    def restart_steps(self) -> Sequence[int]:
        """The steps after which the trainer restarts (unless `should_restart` is edited), in order.

        No restart follows the last step, since nothing would train the new adapters.
        """
        if self.relora_steps is None:
            return range(0)
        return range(self.warm_start_steps + self.relora_steps, self.max_steps, self.relora_steps)

    def restarts_done(self, step: int) -> int:
        return bisect_right(self.restart_steps, step)

    def is_due(self, step: int, interval: int) -> bool:
        """True every `interval` steps (never if it is 0), and always after the last step."""
        return step == self.max_steps or (interval > 0 and step % interval == 0)

    def last_restart(self, step: int) -> int:
        """The latest scheduled restart up to `step`, or 0 if there has been none."""
        done = self.restarts_done(step)
        return self.restart_steps[done - 1] if done else 0

    def lr_factor(self, step: int, last_restart: int | None = None) -> float:
        """Return the fraction of the peak learning rate for the update after `step` steps.

        The re-warmup begins at `last_restart`, which by default is the scheduled one.
        """
        if last_restart is None:
            last_restart = self.last_restart(step)
        if self.span:
            return self._as_in_papers_code(step, last_restart)
        if not (self.new_schedule_after_warm_start and 0 < self.warm_start_steps <= step):
            return self._base(step) * self._around_restarts(step, last_restart)
        # As in the paper's runs, the new schedule is max_steps long, so the run cuts it short.
        since = step - self.warm_start_steps
        base = since / self.warmup_steps if since < self.warmup_steps else self._base(since)
        return base * self._around_restarts(step, last_restart)

    def _as_in_papers_code(self, step: int, last_restart: int) -> float:
        """Return the factor for --schedule_span: each phase or cycle warms up from 0 and decays."""
        start = self.warm_start_steps if step >= self.warm_start_steps else 0
        since, length = step - start, self.max_steps - start
        has_restarted, in_cycle = last_restart > 0, step - (last_restart or start)
        if self.span == "cycle" and self.relora_steps and step >= self.warm_start_steps:
            if has_restarted and in_cycle < min(2, self.warmup_steps):
                return 1e-7
            since, length = min(in_cycle, self.relora_steps), self.relora_steps
        if since < self.warmup_steps:
            return since / self.warmup_steps
        if has_restarted and in_cycle < self.relora_warmup_steps:
            target = self._decay(since - in_cycle + self.relora_warmup_steps, length)
            return target * in_cycle / self.relora_warmup_steps
        return self._decay(since, length)

    def _base(self, step: int) -> float:
        if step < self.warmup_steps:
            return (step + 1) / self.warmup_steps
        return self._decay(step, self.max_steps)

    def _decay(self, step: int, length: int) -> float:
        """Return the factor at a `step` after the warm-up, in a schedule of `length` steps."""
        if self.shape == "constant":
            return 1.0
        decay_start = self.warmup_steps
        if self.shape == "warmup_stable_decay":
            decay_steps = self.decay_steps or math.ceil(length / 5)
            decay_start = max(decay_start, length - decay_steps)
        progress = max(0, step - decay_start) / max(1, length - decay_start)
        height = (1 + math.cos(math.pi * progress)) / 2 if self.shape == "cosine" else 1 - progress
        return self.min_lr_ratio + (1 - self.min_lr_ratio) * height

    def _around_restarts(self, step: int, last_restart: int) -> float:
        """Return the multiplier for the re-warmup after a restart and the anneal before one."""
        if step < self.warm_start_steps:
            return 1.0
        restarts, done = self.restart_steps, self.restarts_done(step)
        cycle_start = last_restart or self.warm_start_steps
        height = 1.0
        if (
            self.relora_warmup_steps
            and cycle_start > 0
            and (last_restart or not self.new_schedule_after_warm_start)
        ):
            height = (step - cycle_start) / self.relora_warmup_steps
        if self.relora_anneal_steps and done < len(restarts):
            height = min(height, (restarts[done] - 1 - step) / self.relora_anneal_steps)
        return 1.0 if height >= 1 else DIP_FLOOR + (1 - DIP_FLOOR) * height
