"""Optimizers that PyTorch lacks: GaLore, and a Muon that is quick on a CPU."""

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


class Float32Muon(torch.optim.Muon):
    """Muon orthogonalises in bfloat16, whose products most CPUs can only emulate, slowly.

    This is its form with adjust_lr_fn="match_rms_adamw" and the default iterations.
    """

    @torch.no_grad()
    def step(self, closure: None = None) -> None:  # type: ignore[override]
        for group in self.param_groups:
            for weight in (p for p in group["params"] if p.grad is not None):
                state, momentum, lr = self.state[weight], group["momentum"], group["lr"]
                if "momentum_buffer" not in state:
                    state["momentum_buffer"] = torch.zeros_like(weight)
                average = state["momentum_buffer"].lerp_(weight.grad, 1 - momentum)
                update = weight.grad.lerp(average, momentum) if group["nesterov"] else average
                weight.mul_(1 - lr * group["weight_decay"])
                weight.add_(orthogonalised(update), alpha=-lr * muon_gain(weight))


def muon_gain(weight: torch.Tensor) -> float:
    """Scales an orthogonal update to the size of AdamW's, so that one rate suits both."""
    return 0.2 * max(weight.shape[-2:]) ** 0.5


def orthogonalised(matrix: torch.Tensor) -> torch.Tensor:
    """With its singular values near 1, by Muon's Newton-Schulz iterations. Takes a stack too."""
    is_tall = matrix.shape[-2] > matrix.shape[-1]
    x = matrix.mT if is_tall else matrix  # the side that makes the smaller Gram matrix
    x = x.to(torch.bfloat16 if x.is_cuda else torch.float32)
    x = x / x.norm(dim=(-2, -1), keepdim=True).clamp(min=1e-7)
    add_product = torch.addmm if x.ndim == 2 else torch.baddbmm
    for _ in range(5):
        gram = x @ x.mT
        x = add_product(x, add_product(gram, gram, gram, beta=-4.775, alpha=2.0315), x, beta=3.4445)
    return x.mT if is_tall else x
