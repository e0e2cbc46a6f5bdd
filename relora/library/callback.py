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
    """Adds ReLoRA's restarts to a Trainer. Takes `ReLoRA`'s options, and the Trainer's seed.

    `seed=` overrides that seed. Pass the callback in `callbacks=`, not with `add_callback`: it must
    prepare the model in `on_init_end`, before the Trainer loads a checkpoint.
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
                    f"ReLoRACallback cannot restart adapters that are sharded by {name}. "
                    "Use DDP, or train_relora.py --fsdp."
                )
        adapter = RestartingAdapter.of(model)
        adapter.weights.merge_on_cpu = self._options["merge_on_cpu"]
        adapter.unfold(self._rank)

    def on_train_begin(
        self, args: Any, state: Any, control: Any, model: Any, optimizer: Any, **_: Any
    ) -> None:
        self.on_init_end(args, state, control, model)
        if self._restarts:  # left over from an interrupted train()
            self._restarts.rewarmup.remove()
        # Checkpoints store this dict, so a resumed run keeps its cycle if the default changes.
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
        """Restart if it is due. The step's checkpoint comes first, so a resume restarts too."""
        if self._restarts.prepare_step(state.global_step):
            number = self._restarts.schedule.restarts_done(state.global_step)
            _log(args, state, control, {"restart": number})
            if args.logging_strategy != "no":
                control.should_log = True  # log the first learning rate of the re-warmup
        rates = [group["lr"] for group in self._restarts.optimizer.param_groups]
        lr_scheduler._last_lr = rates  # which the Trainer logs

    def on_optimizer_step(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        self._restarts.rewarmup.restore()  # also where a gradient scaler has skipped the step

    def on_train_end(self, args: Any, state: Any, control: Any, model: Any, **_: Any) -> None:
        adapter, best = RestartingAdapter.of(model), state.best_model_checkpoint
        # A named adapter is saved in a subfolder, where load_best_model_at_end does not look.
        has_folder = adapter.name != ADAPTER and best and Path(best, adapter.name).is_dir()
        if args.load_best_model_at_end and has_folder:
            adapter.model.load_adapter(str(Path(best, adapter.name)), adapter.name)
        self._restarts.finish()
        self._restarts = None


def _log(args: Any, state: Any, control: Any, logs: dict[str, float]) -> None:
    """Log as `Trainer.log` does: to the log history, the console and every tracker."""
    logs["epoch"] = state.epoch
    state.log_history.append(logs | {"step": state.global_step})
    # A callback has no reference to the other callbacks, so find their handler on the call stack.
    for frame, _ in traceback.walk_stack(inspect.currentframe()):
        caller = frame.f_locals.get("self")
        if isinstance(caller, CallbackHandler):
            caller.on_log(args, state, control, logs)
            return
