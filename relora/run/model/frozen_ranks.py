"""The rank that each quantized layer reserves for its frozen factors, the merged A and B."""

import math
from typing import Any

from peft.tuners.tuners_utils import BaseTunerLayer
from transformers.pytorch_utils import Conv1D

from relora.config import Config
from relora.formats.adapter import Adapter
from relora.formats.factors import full_rank
from relora.methods.table import method_named
from relora.restart import live_rank
from relora.schedule import Schedule
from relora.util.errors import warn
from relora.weights.frozen_factors import max_frozen_rank

# A layer's limit is never below this many cycles. In 16 bits, they take half the memory that
# training the adapter does.
_MIN_CYCLES = 4


def frozen_rank(layer: Any, config: Config, held: int, merges: int) -> int:
    """The rank `held` at the start plus that of the `merges` to come, capped at a limit."""
    rank = live_rank(layer)
    # An evaluation must measure the adapter as it is, whatever its rank.
    at_least = held if config.eval_only else _MIN_CYCLES * (rank or config.lora_r)
    return min(held + merges * rank, max_frozen_rank(*_in_and_out_features(layer), at_least))


def merges_left(config: Config, restarts_done: int | None = None) -> int:
    """Count the merges to come: one per restart, and one per init that subtracts its B @ A.

    `restarts_done` is None if the adapters have yet to be initialised.
    """
    restarts = max(0, len(restart_schedule(config).restart_steps) - (restarts_done or 0))
    is_orthogonal = config.restart_init == "orthogonal"
    at_start = restarts_done is None and (is_orthogonal or config.lora_init != "random")
    return at_start + restarts * (2 if is_orthogonal else 1)


def warn_if_approximated(saved: Adapter, reserved: dict[str, int]) -> None:
    """Warn if the starting adapter's rank exceeds what a layer has `reserved` for it."""
    ranks = {m: min(len(u.A), full_rank(u.A, u.B, u.experts)) for m, u in saved.updates.items()}
    if too_large := [rank for module, rank in ranks.items() if rank > reserved.get(module, rank)]:
        rank = max(too_large)
        warn(
            f"the starting adapter has rank {rank}, so part of it is quantized with the base, and "
            f"the first loss may be higher. --lora_r {math.ceil(rank / _MIN_CYCLES)} keeps it all."
        )


def restart_schedule(config: Config) -> Schedule:
    cycle = config.relora_steps if method_named(config.method).restarts else None
    return Schedule(
        config.max_steps or 0, warm_start_steps=config.warm_start_steps, relora_steps=cycle
    )


def _in_and_out_features(layer: Any) -> tuple[int, int]:
    base = layer.get_base_layer() if isinstance(layer, BaseTunerLayer) else layer
    return (base.nx, base.nf) if isinstance(base, Conv1D) else (base.in_features, base.out_features)
