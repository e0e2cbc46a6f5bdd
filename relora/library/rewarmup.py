"""The dip of the learning rate, laid over rates that any scheduler may set."""

import math
from typing import Any

import torch


class Rewarmup:
    """Many schedulers derive a rate from the one before, so they must never see a dipped one.

    The dip is therefore lifted right after each optimizer step, and applied again after theirs.
    """

    def __init__(self, optimizer: torch.optim.Optimizer) -> None:
        self._optimizer, self._factor = optimizer, 1.0
        self.own_rates: list[float] = []  # each group's, while it is dipped
        self._hooks = [
            optimizer.register_step_pre_hook(lambda *_: self.dip(self._factor)),
            optimizer.register_step_post_hook(lambda *_: self.lift()),
        ]

    def dip(self, factor: float, own_rates: list[float] | None = None) -> None:
        self.lift()
        self._factor, groups = factor, self._optimizer.param_groups
        if factor != 1:
            self.own_rates = own_rates or [float(group["lr"]) for group in groups]
            for group, rate in zip(groups, self.own_rates, strict=True):
                _set_rate(group, rate * factor)

    def lift(self) -> None:
        for group, own in zip(self._optimizer.param_groups, self.own_rates, strict=False):
            rate, dipped = float(group["lr"]), own * self._factor
            if math.isclose(rate, dipped, rel_tol=1e-7):
                _set_rate(group, own)
            # The rate was set meanwhile. If it is nearer to the dipped one, it came from that.
            elif rate * rate < own * dipped:
                _set_rate(group, rate / self._factor)
        self.own_rates = []

    def remove(self) -> None:
        self.lift()
        for hook in self._hooks:
            hook.remove()


def _set_rate(group: dict[str, Any], rate: float) -> None:
    if torch.is_tensor(group["lr"]):
        group["lr"].fill_(rate)
    else:
        group["lr"] = rate
