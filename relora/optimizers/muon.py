"""Muon's orthogonalized update, and a Muon optimizer that is fast on a CPU."""

import torch


class Float32Muon(torch.optim.Muon):
    """Muon in float32 on a CPU. PyTorch's uses bfloat16 matmuls, which are slow on most CPUs.

    It corresponds to adjust_lr_fn="match_rms_adamw" with the default Newton-Schulz iterations.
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
    """Return the factor that gives Muon's update the size of AdamW's, so one lr suits both."""
    return 0.2 * max(weight.shape[-2:]) ** 0.5


def orthogonalised(matrix: torch.Tensor) -> torch.Tensor:
    """Move the singular values of a matrix, or a batch of them, near 1 by Newton-Schulz steps."""
    is_tall = matrix.shape[-2] > matrix.shape[-1]
    x = matrix.mT if is_tall else matrix  # the side that makes the smaller Gram matrix
    x = x.to(torch.bfloat16 if x.is_cuda else torch.float32)
    x = x / x.norm(dim=(-2, -1), keepdim=True).clamp(min=1e-7)
    add_product = torch.addmm if x.ndim == 2 else torch.baddbmm
    for _ in range(5):
        gram = x @ x.mT
        x = add_product(x, add_product(gram, gram, gram, beta=-4.775, alpha=2.0315), x, beta=3.4445)
    return x.mT if is_tall else x
