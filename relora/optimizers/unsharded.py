"""Runs optimizers that need unsharded tensors, such as Muon and the 8-bit ones, under FSDP."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from accelerate import PartialState
from torch import distributed, nn

from relora.sharded import assign, whole


class OnOwners(torch.optim.Optimizer):
    """Each parameter has one rank as its owner, which holds all of its state and computes its step.

    The result and the saved state then equal those of a single-process run, for any optimizer.
    """

    def __init__(self, groups: Any, build: Callable[[Any], torch.optim.Optimizer]) -> None:
        self._inner = build(groups)
        super().__init__(self._inner.param_groups, {})
        self.is_paged = getattr(self._inner, "is_paged", False)
        self._group_of = {p: group for group in self.param_groups for p in group["params"]}
        # In each round, every rank updates one parameter. Sorting by size balances the work.
        by_size, ranks = sorted(self._group_of, key=torch.numel), distributed.get_world_size()
        self._rounds = [by_size[start : start + ranks] for start in range(0, len(by_size), ranks)]
        self.owners = {p: rank for members in self._rounds for rank, p in enumerate(members)}

    @torch.no_grad()
    def step(self, closure: None = None) -> None:  # type: ignore[override]
        for members in self._rounds:
            learning = [parameter for parameter in members if parameter.grad is not None]
            copies: dict[nn.Parameter, Any] = {}
            for parameter in learning:
                copy = nn.Parameter(whole(parameter))
                copy.grad = whole(parameter.grad)
                if self.owners[parameter] == distributed.get_rank():
                    copies[parameter] = copy
            for parameter, copy in copies.items():
                self._as_only_parameter(parameter, copy, self._inner.step)
            for parameter in learning:
                updated = copies.get(parameter)
                if updated is None:
                    updated = torch.empty(parameter.shape, device=parameter.device)
                distributed.broadcast(updated, self.owners[parameter])
                assign(parameter, updated)

    def init_state(self, group: dict[str, Any], parameter: nn.Parameter, *indices: int) -> None:
        """Let the inner bitsandbytes optimizer create the state, as only it can page memory."""
        inner: Any = self._inner
        copy = nn.Parameter(torch.empty(parameter.shape, device=parameter.device))
        self._as_only_parameter(parameter, copy, lambda: inner.init_state(group, copy, *indices))

    def _as_only_parameter(
        self, parameter: nn.Parameter, copy: nn.Parameter, action: Callable[[], object]
    ) -> None:
        self._inner.param_groups = [self._group_of[parameter] | {"params": [copy]}]
        self._inner.state[copy] = self.state[parameter]
        action()
        self._inner.param_groups = []
        del self._inner.state[copy]


class OnOneRank(NamedTuple):
    """An optimizer state tensor that only `owner` holds. Other ranks know its dtype and shape."""

    owner: int
    dtype: torch.dtype
    shape: torch.Size
    value: torch.Tensor | None = None

    def fetch(self) -> torch.Tensor:
        """Broadcast the tensor from its owner and return it. Every rank must make this call."""
        tensor = torch.empty(self.shape, dtype=self.dtype, device=PartialState().device)
        if self.value is not None:
            tensor.copy_(self.value)
        distributed.broadcast(tensor, self.owner)
        return tensor


def announced(state: dict[str, Any], owner: int) -> dict[str, Any]:
    """Broadcast a parameter's state from `owner`, with each tensor replaced by an `OnOneRank`."""
    tensors = {key: value for key, value in state.items() if torch.is_tensor(value)}
    message = [state | {key: OnOneRank(owner, t.dtype, t.shape) for key, t in tensors.items()}]
    distributed.broadcast_object_list(message, owner)
    return message[0] | {key: OnOneRank(owner, t.dtype, t.shape, t) for key, t in tensors.items()}
