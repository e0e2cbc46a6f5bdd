"""Released names that now live in compat.py are still found where they were."""

import importlib
from collections.abc import Callable
from typing import Any

_MOVED = {
    "train_relora": "train restart Run Learner open_run finish sync_gradients clip_gradients",
    "relora.distributed": "start_job replicate sync_gradients",
    "relora.loss": "SummedLoss mean_loss",
    "relora.optim": "clip_gradients",
}


def moved_to_compat(module: str) -> Callable[[str], Any]:
    """The module's `__getattr__`. It imports compat.py only when one of its names is asked for."""

    def find(name: str) -> Any:
        if name not in _MOVED.get(module, "").split():
            raise AttributeError(f"module {module!r} has no attribute {name!r}")
        return getattr(importlib.import_module("relora.compat"), name)

    return find
