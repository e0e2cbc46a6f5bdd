"""An optimizer that updates each matrix inside the backward pass, and keeps no moments for it.

A gradient is freed as soon as it is applied, so training all weights takes little more memory than
the weights themselves.
"""

from collections import deque
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from typing import Any

import torch
from torch import distributed, nn
from torch.distributed.tensor import DTensor

from relora.formats.rounding import round_to
from relora.optimizers.muon import muon_gain, orthogonalised, orthogonalised_in_blocks
from relora.sharded import local, own_part, whole

_ENTRIES_AT_ONCE = 2**22  # how many entries of a matrix are upcast to float32 at a time
# Orthogonalizing a matrix costs 4 * its shorter side / tokens of its forward and backward pass.
_LARGEST_SHARE = 1 / 8
_SMALL_SIDE = 128  # up to this, as for most adapter factors, the cost is small in any step


class Stateless(torch.optim.AdamW):
    """A group's `rule` is "orthogonal" for hidden matrices, or "rows" for embeddings and the head.

    Groups with no rule, which hold the vectors, get AdamW's update in `step`.
    """

    def __init__(self, groups: Any, seed: int, betas: tuple[float, float], eps: float) -> None:
        super().__init__(groups, betas=betas, eps=eps, fused=True)
        self._seed = seed
        self._group_of = {p: group for group in self.param_groups for p in group["params"]}
        self._numbers = {parameter: number for number, parameter in enumerate(self._group_of)}
        self._sums: dict[nn.Parameter, torch.Tensor] = {}
        # FSDP averages the gradients itself. DDP would too, but it holds all of them at once.
        is_sharded = any(isinstance(parameter, DTensor) for parameter in self._group_of)
        self._has_replicas = distributed.is_initialized() and not is_sharded
        # Replicas average their gradients in this order, so it must be the same on every rank.
        # The closer it is to the order of the backward pass, the fewer gradients wait in memory.
        self.gradient_order: list[nn.Parameter] = []
        self.applied_norms: list[torch.Tensor] = []  # of the gradients that this step has freed
        # One process's share of a step. With None, every matrix is orthogonalized as a whole.
        self.tokens_per_process: int | None = None

    def earlier_micro_batch(self) -> AbstractContextManager:
        """Wrap each micro-batch of a step but the last in this, to accumulate in float32."""
        return self._on_each_gradient(self._sum_in_float32)

    @contextmanager
    def last_micro_batch(self) -> Iterator[None]:
        """Wrap a step's last micro-batch in this. Its backward pass then updates the matrices."""
        self.applied_norms = []
        # The order in which gradients arrive can depend on a rank's data, so all-reduces must
        # follow a fixed order.
        order = list(self.gradient_order) if self._has_replicas else []
        waiting, arrived = deque(order), set()

        def on_gradient(parameter: nn.Parameter) -> None:
            arrived.add(parameter)
            if not self._has_replicas:
                self._finish(parameter)
            while waiting and waiting[0] in arrived:
                self._finish(waiting.popleft())

        with self._on_each_gradient(on_gradient):
            yield
        for parameter in waiting:
            self._finish(parameter)
        finished = set(order) if self._has_replicas else arrived
        for parameter in self._with_gradients([p for p in self._group_of if p not in finished]):
            self._finish(parameter)

    def step(self, closure: None = None) -> None:  # type: ignore[override]
        for group in self.param_groups:
            group["steps"] = group.get("steps", 0) + 1
        super().step()

    @contextmanager
    def _on_each_gradient(self, hook: Callable[[Any], None]) -> Iterator[None]:
        with ExitStack() as hooks:
            for parameter in self._group_of:
                hooks.enter_context(parameter.register_post_accumulate_grad_hook(hook))
            yield

    def _sum_in_float32(self, parameter: Any) -> None:
        """Accumulate a gradient in float32. In bf16, the error would grow with each micro-batch."""
        if parameter.dtype == torch.float32:
            return
        if parameter in self._sums:
            self._sums[parameter] += parameter.grad
        else:
            self._sums[parameter] = parameter.grad.float()
        parameter.grad = None

    def _with_gradients(self, parameters: list[nn.Parameter]) -> list[nn.Parameter]:
        """Return the parameters that have a gradient on at least one rank."""
        found = [p.grad is not None or p in self._sums for p in parameters]
        if self._has_replicas and parameters:
            counts = torch.tensor(found, dtype=torch.int32, device=parameters[0].device)
            distributed.all_reduce(counts)
            found = counts.tolist()
        return [parameter for parameter, count in zip(parameters, found, strict=True) if count]

    @torch.no_grad()
    def _finish(self, parameter: Any) -> None:
        """Finish accumulating and averaging a gradient. For a matrix, also apply and free it."""
        if parameter.grad is None:  # only another rank, or an earlier micro-batch, has reached it
            parameter.grad = torch.zeros_like(parameter)
        gradient = parameter.grad
        if parameter in self._sums:
            gradient = self._sums.pop(parameter).add_(gradient)
        if self._has_replicas:
            _average_over_ranks(gradient)
        if (group := self._group_of[parameter]).get("rule"):
            gradient, parameter.grad = whole(gradient), None
            self._apply(group, parameter, gradient)

    def _apply(self, group: dict[str, Any], parameter: Any, gradient: torch.Tensor) -> None:
        norm = torch.linalg.vector_norm(gradient, dtype=torch.float32)
        self.applied_norms.append(norm)
        # Zero a non-finite gradient with a mask, since an `if` would force a GPU sync.
        is_finite = norm.isfinite()
        gradient.masked_fill_(~is_finite, 0)
        rate = group["lr"]
        decay = torch.where(is_finite, 1 - rate * group["weight_decay"], 1)
        if group["rule"] == "orthogonal":
            rule = orthogonalised if self._is_cheap(gradient.shape) else orthogonalised_in_blocks
            direction, rate = rule(gradient), rate * muon_gain(parameter)
        else:
            direction = self._scaled_rows(group, parameter, gradient, is_finite)
        # Weights that were copied or split from one tensor share autograd's version counter.
        # Without `.data`, updating one of them would make autograd raise an error at the next.
        weight = local(parameter).data
        if weight.dtype == torch.float32:
            weight.mul_(decay).add_(own_part(direction, parameter), alpha=-rate)
            return
        # Round stochastically: most updates are below half the spacing of bf16 values, so rounding
        # to nearest would drop them.
        noise = f"update {self._seed} {group.get('steps', 0)} {self._numbers[parameter]}"
        rows, offset = max(1, _ENTRIES_AT_ONCE // weight[0].numel()), 0
        for part, change in zip(weight.split(rows), direction.split(rows), strict=True):
            exact = part.float().mul_(decay).add_(change, alpha=-rate)
            part.copy_(round_to(exact, weight.dtype, "stochastic", noise, offset))
            offset += part.numel()

    def _is_cheap(self, shape: torch.Size) -> bool:
        """Whether orthogonalizing a matrix as a whole, which learns best, adds little to a step."""
        side, experts = min(shape[-2:]), shape[:-2].numel()  # experts share out the tokens
        if self.tokens_per_process is None or side <= _SMALL_SIDE:
            return True
        return 4 * side * experts <= _LARGEST_SHARE * self.tokens_per_process

    def _scaled_rows(
        self,
        group: dict[str, Any],
        weight: nn.Parameter,
        gradient: torch.Tensor,
        is_finite: torch.Tensor,
    ) -> torch.Tensor:
        """Adam with no momentum, and one second moment for each token instead of each entry."""
        state, (_, decay) = self.state[weight], group["betas"]
        squares = torch.linalg.vector_norm(gradient, dim=1, dtype=torch.float32).square_()
        if not state:
            state["row_avg_sq"] = torch.zeros_like(squares)
        average = state["row_avg_sq"].lerp_(squares / gradient.shape[1], is_finite * (1 - decay))
        unbiased = average / (1 - decay ** (group.get("steps", 0) + 1))
        return gradient.div_((unbiased.sqrt() + group["eps"])[:, None])


def _average_over_ranks(gradient: torch.Tensor) -> None:
    """All-reduce the mean in float32, so that the error does not grow with the number of ranks."""
    for part in gradient.view(-1).split(_ENTRIES_AT_ONCE):
        exact = part.float().div_(distributed.get_world_size())
        distributed.all_reduce(exact)
        part.copy_(exact)
