"""An exponential moving average of the effective weights, kept on the CPU."""

import torch

from relora.sharded import own_part
from relora.weights.exact import ExactWeights


class MovingAverage:
    """Averages base plus adapter, which a restart does not change, and never A or B themselves.

    The average is bias-corrected like Adam's moments, so the initial weights do not count in it.
    """

    def __init__(
        self, weights: ExactWeights, decay: float, every: int = 1, last_step: int | None = None
    ) -> None:
        self._weights = weights
        self._decay = decay
        self._every = every
        self._last_step = last_step
        self._rows = {name: self._current(name).clone() for name in sorted(weights.changing())}

    def update(self, steps_done: int) -> None:
        since = (steps_done - 1) % self._every + 1
        if since < self._every and steps_done != self._last_step:
            return
        share = (1 - self._decay**since) / (1 - self._decay**steps_done)
        for name, rows in self._rows.items():
            rows.lerp_(self._current(name), share)

    def names(self) -> list[str]:
        return list(self._rows)

    def tensor(self, name: str) -> torch.Tensor:
        """Return one full tensor of the averaged model. Every process must make this call."""
        if name in self._rows:
            return self._weights.gather(name, self._rows[name])
        return self._weights.tensor(name, with_adapter=True)

    def load(self, tensors: dict[str, torch.Tensor]) -> None:
        for name, rows in self._rows.items():
            if name in tensors:  # otherwise it was frozen until now, so it equals its average
                rows.copy_(own_part(tensors[name], self._weights.split_of(name)))

    def _current(self, name: str) -> torch.Tensor:
        return own_part(
            self._weights.tensor(name, with_adapter=True), self._weights.split_of(name)
        ).cpu()
