"""ReLoRA for transformers' Trainer, and so for the trainers built on it."""

import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from transformers import TrainerCallback

from relora.library.loop import ReLoRA, cycle_options, whole_run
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
        cycle_options(relora_steps, sample_loss, options)
        self._options: dict[str, Any] = {"relora_steps": relora_steps, "sample_loss": sample_loss}
        self._options |= options
        self._rank, self._seed, self._merge_on_cpu = lora_r, seed, merge_on_cpu
        self._restarts: Any = None

    def on_init_end(self, args: Any, state: Any, control: Any, model: Any, **_: Any) -> None:
        for name in ("DeepSpeed", "FSDP"):
            launcher = os.environ.get(f"ACCELERATE_USE_{name.upper()}", "").lower()
            if getattr(args, name.lower(), None) or launcher in ("true", "1"):
                raise UserError(
                    f"ReLoRACallback cannot restart adapters that {name} "
                    "holds in shards. Use DDP, or train_relora.py --fsdp."
                )
        whole_run(model, self._merge_on_cpu).unfold(self._rank)

    def on_train_begin(
        self, args: Any, state: Any, control: Any, model: Any, optimizer: Any, **_: Any
    ) -> None:
        self.on_init_end(args, state, control, model)
        if self._restarts:  # of a train() that was interrupted
            self._restarts.rewarmup.remove()
        self._restarts = ReLoRA(
            model,
            optimizer,
            seed=args.seed if self._seed is None else self._seed,
            max_steps=state.max_steps,
            first_step=state.global_step,
            merge_on_cpu=self._merge_on_cpu,
            **self._options,
        )

    def on_step_begin(
        self, args: Any, state: Any, control: Any, lr_scheduler: Any, **_: Any
    ) -> None:
        """Every checkpoint is saved before this restart, so a resumed run makes it too."""
        self._restarts.prepare_step(state.global_step)
        rates = [group["lr"] for group in self._restarts.optimizer.param_groups]
        lr_scheduler._last_lr = rates  # which the Trainer logs

    def on_optimizer_step(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        self._restarts.rewarmup.lift()  # also where a gradient scaler has skipped the step

    def on_train_end(self, args: Any, state: Any, control: Any, model: Any, **_: Any) -> None:
        run = whole_run(model, self._merge_on_cpu)
        # The Trainer does not find an adapter that has a name, and so a folder, of its own.
        if args.load_best_model_at_end and state.best_model_checkpoint and run.name != ADAPTER:
            run.model.load_adapter(str(Path(state.best_model_checkpoint) / run.name), run.name)
        self._restarts.finish()
        self._restarts = None
