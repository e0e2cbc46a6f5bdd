"""ReLoRA for transformers' Trainer, and so for the trainers built on it."""

import inspect
import os
import traceback
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from transformers import TrainerCallback
from transformers.trainer_callback import CallbackHandler

from relora.library.adapter import RestartingAdapter
from relora.library.loop import ReLoRA, restart_options
from relora.restart import ADAPTER
from relora.util.errors import UserError


class ReLoRACallback(TrainerCallback):
    """Takes `ReLoRA`'s options; the seed is the Trainer's by default.

    Pass it in `callbacks=`: a Trainer loads a checkpoint before it tells a later one anything.
    """

    def __init__(
        self,
        relora_steps: int | None = None,
        *,
        lora_r: int | None = None,
        seed: int | None = None,
        sample_loss: Callable[[], torch.Tensor] | None = None,
        merge_on_cpu: bool = False,
        **options: Any,
    ) -> None:
        restart_options(relora_steps, sample_loss, options)
        self._options: dict[str, Any] = {"sample_loss": sample_loss, "merge_on_cpu": merge_on_cpu}
        self._options |= options
        self._cycle = relora_steps
        self._rank = lora_r
        self._seed = seed
        self._restarts: Any = None

    def on_init_end(self, args: Any, state: Any, control: Any, model: Any, **_: Any) -> None:
        for name in ("DeepSpeed", "FSDP"):
            launcher = os.environ.get(f"ACCELERATE_USE_{name.upper()}", "").lower()
            if getattr(args, name.lower(), None) or launcher in ("true", "1"):
                raise UserError(
                    f"ReLoRACallback cannot restart adapters that {name} "
                    "holds in shards. Use DDP, or train_relora.py --fsdp."
                )
        adapter = RestartingAdapter.of(model)
        adapter.weights.merge_on_cpu = self._options["merge_on_cpu"]
        adapter.unfold(self._rank)

    def on_train_begin(
        self, args: Any, state: Any, control: Any, model: Any, optimizer: Any, **_: Any
    ) -> None:
        self.on_init_end(args, state, control, model)
        if self._restarts:  # of a train() that was interrupted
            self._restarts.rewarmup.remove()
        # Checkpoints hold this, so that a resumed run keeps its cycle even if it is made longer.
        saved = state.stateful_callbacks.setdefault("relora", {})
        self._restarts = ReLoRA(
            model,
            optimizer,
            self._cycle or saved.get("relora_steps"),
            seed=args.seed if self._seed is None else self._seed,
            max_steps=state.max_steps,
            first_step=state.global_step,
            **self._options,
        )
        saved["relora_steps"] = self._restarts.schedule.relora_steps

    def on_step_begin(
        self, args: Any, state: Any, control: Any, lr_scheduler: Any, **_: Any
    ) -> None:
        """Every checkpoint is saved before this restart, so a resumed run makes it too."""
        if self._restarts.prepare_step(state.global_step):
            number = self._restarts.schedule.restarts_done(state.global_step)
            _log(args, state, control, {"restart": number})
            if args.logging_strategy != "no":
                control.should_log = True  # so that the first rate of the re-warmup is seen
        rates = [group["lr"] for group in self._restarts.optimizer.param_groups]
        lr_scheduler._last_lr = rates  # which the Trainer logs

    def on_optimizer_step(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        self._restarts.rewarmup.restore()  # also where a gradient scaler has skipped the step

    def on_train_end(self, args: Any, state: Any, control: Any, model: Any, **_: Any) -> None:
        adapter, best = RestartingAdapter.of(model), state.best_model_checkpoint
        # The Trainer does not find an adapter that has a name, and so a folder, of its own.
        has_folder = adapter.name != ADAPTER and best and Path(best, adapter.name).is_dir()
        if args.load_best_model_at_end and has_folder:
            adapter.model.load_adapter(str(Path(best, adapter.name)), adapter.name)
        self._restarts.finish()
        self._restarts = None


def _log(args: Any, state: Any, control: Any, logs: dict[str, float]) -> None:
    """As `Trainer.log` does: into the history, and to the console and every reporter."""
    logs["epoch"] = state.epoch
    state.log_history.append(logs | {"step": state.global_step})
    # A callback is given no way to reach the others, so take their handler from its caller.
    for frame, _ in traceback.walk_stack(inspect.currentframe()):
        caller = frame.f_locals.get("self")
        if isinstance(caller, CallbackHandler):
            caller.on_log(args, state, control, logs)
            return
