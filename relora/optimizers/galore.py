"""The GaLore optimizer."""

import math
from typing import Any

import torch


class GaLore(torch.optim.Optimizer):
    """Adam in the top singular subspace of each matrix's gradient (Zhao et al., 2024)."""

    def __init__(
        self,
        groups: Any,
        rank: int,
        update_steps: int,
        scale: float,
        betas: tuple[float, float],
        eps: float,
    ) -> None:
        super().__init__(groups, {"weight_decay": 0.0})
        self.rank, self.update_steps, self.scale = rank, update_steps, scale
        self.betas, self.eps = betas, eps

    @torch.no_grad()
    def step(self, closure: None = None) -> None:  # type: ignore[override]
        for group in self.param_groups:
            for parameter in group["params"]:
                if parameter.grad is not None:
                    self._update(parameter, parameter.grad, group["lr"])
                    parameter.mul_(1 - group["lr"] * group["weight_decay"])

    def _update(self, weight: torch.Tensor, gradient: torch.Tensor, lr: float) -> None:
        state = self.state[weight]
        is_wide = len(weight) < len(weight.T)  # the smaller side is the one projected
        if state.setdefault("step", 0) % self.update_steps == 0:
            left, _, right = torch.linalg.svd(gradient, full_matrices=False)
            state["basis"] = (left.T if is_wide else right)[: self.rank].contiguous().clone()
        if is_wide:
            weight, gradient = weight.T, gradient.T
        projected = gradient @ state["basis"].T
        if "exp_avg" not in state:
            state["exp_avg"], state["exp_avg_sq"] = (torch.zeros_like(projected) for _ in range(2))

        state["step"] += 1
        beta1, beta2 = self.betas
        state["exp_avg"].lerp_(projected, 1 - beta1)
        state["exp_avg_sq"].lerp_(projected.square(), 1 - beta2)
        direction = state["exp_avg"] / (state["exp_avg_sq"].sqrt() + self.eps)
        correction = math.sqrt(1 - beta2 ** state["step"]) / (1 - beta1 ** state["step"])
        weight.addmm_(direction, state["basis"], alpha=-lr * self.scale * correction)
