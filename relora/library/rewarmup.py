"""The re-warmup after a restart: multiplies the learning rate that any scheduler has set."""

import math
from typing import Any

import torch


class Rewarmup:
    """Lowers the learning rate for each optimizer step, and restores it right afterwards.

    Many schedulers compute a rate from the previous one, so they must never see the lowered rate.
    """

    def __init__(self, optimizer: torch.optim.Optimizer) -> None:
        self._optimizer = optimizer
        self._factor = 1.0
        self.scheduled_rates: list[float] = []  # each group's rate before it was lowered
        self._hooks = [
            optimizer.register_step_pre_hook(lambda *_: self.apply(self._factor)),
            optimizer.register_step_post_hook(lambda *_: self.restore()),
        ]

    def apply(self, factor: float, scheduled_rates: list[float] | None = None) -> None:
        self.restore()
        self._factor = factor
        groups = self._optimizer.param_groups
        if factor != 1:
            self.scheduled_rates = scheduled_rates or [float(group["lr"]) for group in groups]
            for group, rate in zip(groups, self.scheduled_rates, strict=True):
                _set_rate(group, rate * factor)

    def restore(self) -> None:
        for group, own in zip(self._optimizer.param_groups, self.scheduled_rates, strict=False):
            rate, lowered = float(group["lr"]), own * self._factor
            if math.isclose(rate, lowered, rel_tol=1e-7):
                _set_rate(group, own)
            # A scheduler changed the rate. If it is nearer the lowered rate, it was based on that.
            elif rate * rate < own * lowered:
                _set_rate(group, rate / self._factor)
        self.scheduled_rates = []

    def remove(self) -> None:
        self.restore()
        for hook in self._hooks:
            hook.remove()


def _set_rate(group: dict[str, Any], rate: float) -> None:
    if torch.is_tensor(group["lr"]):
        group["lr"].fill_(rate)
    else:
        group["lr"] = rate
