"""An optimizer that updates each matrix inside the backward pass, and keeps no moments for it.

A gradient is freed as soon as it is applied, so training all weights takes little more memory than
the weights themselves.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import distributed, nn
from torch.distributed.tensor import DTensor

from relora.fast.optimizers import muon_gain, orthogonalised
from relora.formats.rounding import round_to
from relora.sharded import local, own_part, whole

_ENTRIES_AT_ONCE = 2**22  # of a matrix that are in float32 while it is updated


class Stateless(torch.optim.AdamW):
    """A group's `rule` is "orthogonal" for hidden matrices, or "rows" for embeddings and the head.

    Groups with no rule, which hold the vectors, get AdamW's update in `step`.
    """

    def __init__(self, groups: Any, seed: int, betas: tuple[float, float], eps: float) -> None:
        super().__init__(groups, betas=betas, eps=eps, fused=True)
        self._seed = seed
        self._numbers = {p: n for n, p in enumerate(p for g in groups for p in g["params"])}
        self.applied_norms: list[torch.Tensor] = []  # of the gradients that this step has freed

    @contextmanager
    def last_pass(self) -> Iterator[None]:
        """In a backward pass inside this block, each gradient is complete as it arrives."""
        self.applied_norms = []
        hooks = [
            parameter.register_post_accumulate_grad_hook(partial(self._on_gradient, group))
            for group in self.param_groups
            for parameter in group["params"]
        ]
        try:
            yield
        finally:
            for hook in hooks:
                hook.remove()

    def step(self, closure: None = None) -> None:  # type: ignore[override]
        for group in self.param_groups:
            for parameter in group["params"]:
                if group.get("rule") and parameter.grad is not None:  # the last pass missed it
                    self._apply(group, parameter)
            group["steps"] = group.get("steps", 0) + 1
        super().step()

    def _on_gradient(self, group: dict[str, Any], parameter: Any) -> None:
        # FSDP has averaged the gradient by now. DDP would too, but it holds every gradient.
        if distributed.is_initialized() and not isinstance(parameter, DTensor):
            distributed.all_reduce(parameter.grad.div_(distributed.get_world_size()))
        if group.get("rule"):
            self._apply(group, parameter)

    @torch.no_grad()
    def _apply(self, group: dict[str, Any], weight: Any) -> None:
        gradient, weight.grad = whole(weight.grad), None
        norm = torch.linalg.vector_norm(gradient, dtype=torch.float32)
        self.applied_norms.append(norm)
        # A gradient that is not finite counts as zero. Branching on it would wait for the device.
        gradient.masked_fill_(~norm.isfinite(), 0)
        rate = group["lr"]
        if group["rule"] == "orthogonal":
            direction, rate = orthogonalised(gradient), rate * muon_gain(weight)
        else:
            direction = self._scaled_rows(group, weight, gradient)
        decay = 1 - group["lr"] * group["weight_decay"]
        if weight.dtype == torch.float32:
            local(weight).mul_(decay).add_(own_part(direction, weight), alpha=-rate)
            return
        # Most updates are under half a step of bf16, so rounding to nearest would drop them.
        noise = f"update {self._seed} {group.get('steps', 0)} {self._numbers[weight]}"
        rows, offset = max(1, _ENTRIES_AT_ONCE // weight[0].numel()), 0
        for part, change in zip(weight.split(rows), direction.split(rows), strict=True):
            exact = part.float().mul_(decay).add_(change, alpha=-rate)
            part.copy_(round_to(exact, weight.dtype, "stochastic", noise, offset))
            offset += part.numel()

    def _scaled_rows(
        self, group: dict[str, Any], weight: nn.Parameter, gradient: torch.Tensor
    ) -> torch.Tensor:
        """Adam with no momentum, and one second moment for each token instead of each entry."""
        state, (_, decay) = self.state[weight], group["betas"]
        squares = torch.linalg.vector_norm(gradient, dim=1, dtype=torch.float32).square_()
        if not state:
            state["row_avg_sq"] = torch.zeros_like(squares)
        average = state["row_avg_sq"].lerp_(squares / gradient.shape[1], 1 - decay)
        unbiased = average / (1 - decay ** (group.get("steps", 0) + 1))
        return gradient.div_((unbiased.sqrt() + group["eps"])[:, None])
