"""The rank that each quantized layer reserves for its frozen factors."""

from typing import Any

from peft.tuners.tuners_utils import BaseTunerLayer
from transformers.pytorch_utils import Conv1D

from relora.config import Config
from relora.methods.table import method_named
from relora.restart import factors, is_lora
from relora.schedule import Schedule
from relora.weights.frozen_factors import max_frozen_rank

_MIN_CYCLES = 4  # for narrow layers. In 16 bits, that is half of the adapter's training memory.


def frozen_rank(layer: Any, config: Config, held: int, steps_done: int) -> int:
    """The rank `held` at the start, plus what the rest of the run merges, up to the bound."""
    base = layer.get_base_layer() if isinstance(layer, BaseTunerLayer) else layer
    sides = (
        (base.nx, base.nf) if isinstance(base, Conv1D) else (base.in_features, base.out_features)
    )
    rank = len(factors(layer)[0]) if is_lora(layer) else 0
    needed = held + rank * _merges_left(config, steps_done)
    # An evaluation must measure the adapter as it is, whatever its rank.
    at_least = held if config.eval_only else _MIN_CYCLES * (rank or config.lora_r)
    return min(needed, max_frozen_rank(*sides, at_least))


def _merges_left(config: Config, steps_done: int) -> int:
    """One for each restart, and one for each init that subtracts its B @ A from the weight."""
    cycle = config.relora_steps if method_named(config.method).restarts else None
    start = config.warm_start_steps
    schedule = Schedule(config.max_steps or 0, warm_start_steps=start, relora_steps=cycle)
    # The restart at `steps_done` counts, since a finished run that is extended has yet to do it.
    restarts = len(schedule.restart_steps) - schedule.restarts_done(steps_done - 1)
    is_orthogonal = config.restart_init == "orthogonal"
    first = steps_done <= start and (is_orthogonal or config.lora_init != "random")
    return first + restarts * (2 if is_orthogonal else 1)
