"""The optimizer reset: without it, old momentum steers new adapters into the old subspace."""

from collections.abc import Mapping
from typing import Any

import torch

from relora.seeds import generator_for
from relora.sharded import local, own_part, whole

RESETS = ("zero", "magnitude", "random", "none")
_FIRST_MOMENTS = ("exp_avg", "state1", "momentum_buffer")  # as each optimizer names it
_BLOCK = 256  # entries that share a scale in bitsandbytes' 8-bit state
_ENCODING = ("qmap", "absmax")  # the tables that decode that state
_NOT_MOMENTS = ("step_size", "ax", "z")  # step sizes and weight copies, which must not be zeroed


@torch.no_grad()
def reset_optimizer(
    optimizer: torch.optim.Optimizer,
    parameters: Mapping[str, torch.Tensor],
    mode: str,
    prune_ratio: float,
    seed: int,
    step: int,
    masks: Mapping[str, torch.Tensor] | None = None,
) -> None:
    """Zero the optimizer state of `parameters`: all, or the smallest or a random `prune_ratio`.

    `masks` limits that to some entries of each parameter, and is broadcast to its shape.
    State that is not stored per weight, such as Adafactor's, is deleted as a whole.
    """
    if mode not in RESETS:
        raise ValueError(f"unknown optimizer reset {mode!r}; choose one of {', '.join(RESETS)}")
    if mode == "none":
        return
    for name, parameter in parameters.items():
        if not (state := optimizer.state.get(parameter)):
            continue
        allowed = (masks[name].cpu() if masks else torch.tensor(True)).expand(parameter.shape)
        count = round((1 if mode == "zero" else prune_ratio) * int(allowed.sum()))
        moments, scalars = _sort_state(state, parameter)
        clears_all = count == parameter.numel()
        if count and (not moments or (clears_all and set(scalars) - {"step"})):
            state.clear()  # the optimizer creates it again at its next step
            continue
        if clears_all and "step" in state:
            state["step"] *= 0  # or bias correction makes the next updates far too large
        if mode == "zero" or clears_all or not count:
            cleared = allowed & (count > 0)
        else:
            if mode == "magnitude":
                scores = decoded_moment(state, moments[0]).abs()
            else:
                generator = generator_for("reset", seed, step, name)
                scores = torch.rand(parameter.shape, generator=generator)
            scores = scores.where(allowed.to(scores.device), torch.inf) if masks else scores
            cleared = _lowest(scores, count)
        # One mask for all moments: momentum without variance would be divided by epsilon.
        cleared = own_part(cleared, state[moments[0]]) if moments else cleared
        for key in moments:
            moment = local(state[key])  # paged state is a CPU tensor, even for a weight on a GPU
            moment.masked_fill_(cleared.to(moment.device), _stored_zero(state, key))


def _sort_state(state: dict[str, Any], parameter: torch.Tensor) -> tuple[list[str], list[str]]:
    """Return the keys of the moments (momentum first; none if any state is unknown) and scalars."""
    keys = [
        key for key, value in state.items() if value is not None and not key.startswith(_ENCODING)
    ]
    shapes = {key: getattr(state[key], "shape", ()) for key in keys}
    moments = [key for key in keys if shapes[key] == parameter.shape and key not in _NOT_MOMENTS]
    scalars = [key for key in keys if not shapes[key] and not isinstance(state[key], list | dict)]
    moments.sort(key=lambda key: (key not in _FIRST_MOMENTS, key))
    return moments if len(moments) + len(scalars) == len(keys) else [], scalars


def decoded_moment(state: dict[str, Any], key: str) -> torch.Tensor:
    """A moment's values, whether the optimizer stores them as floats or as 8-bit codes."""
    stored = whole(state[key])
    if stored.dtype != torch.uint8:
        return stored
    levels, scales = state[f"qmap{key[-1]}"], state[f"absmax{key[-1]}"]
    scales = scales.repeat_interleave(_BLOCK)[: stored.numel()].view_as(stored)
    return levels[stored.to(levels.device, torch.long)] * scales


def _stored_zero(state: dict[str, Any], key: str) -> int:
    """Return the stored value that means zero. In signed 8-bit state, code 0 is the minimum."""
    return int(state[f"qmap{key[-1]}"].abs().argmin()) if state[key].dtype == torch.uint8 else 0


def _lowest(scores: torch.Tensor, count: int) -> torch.Tensor:
    """Return a mask of the `count` lowest scores. Among equal scores, the earliest are taken."""
    flat = scores.flatten()
    threshold = flat.topk(len(flat) - count + 1, sorted=False).values.min()
    below, tied = flat < threshold, flat == threshold
    return (below | (tied & (tied.cumsum(0) <= count - below.sum()))).view_as(scores)
