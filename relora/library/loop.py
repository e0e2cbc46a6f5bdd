"""ReLoRA for any training loop."""

import sys
from collections.abc import Callable
from typing import Any

import torch
from accelerate.utils import extract_model_from_parallel
from torch import nn

from relora.config import CycleOptions
from relora.inits import start_cycle
from relora.library.rewarmup import Rewarmup
from relora.library.whole_run import WholeRun
from relora.reset import reset_optimizer
from relora.restart import factors, merge_and_reinit, named_factors
from relora.run.checks import check_cycle
from relora.schedule import Schedule, fitting_cycle, rewarmup_steps
from relora.sharded import assign
from relora.util.errors import UserError, did_you_mean, warn

_SAMPLE = 64  # entries of each original weight, by which a saved state knows its base


class ReLoRA:
    """Restarts a PEFT model's LoRA adapter. Call `step` after each step of the optimizer.

    `options` are the cycle's flags: relora_steps, relora_warmup_steps, relora_anneal_steps,
    optimizer_reset, prune_ratio and restart_init. No restart follows step `max_steps`.
    `lora_r` is the rank to train, if the model's adapter has earlier cycles in it too.
    `sample_loss` gives a loss for restart_init="gradient". `first_step` counts the steps that
    the model has behind it.
    """

    def __init__(
        self,
        model: nn.Module,
        optimizer: torch.optim.Optimizer,
        relora_steps: int | None = None,
        *,
        lora_r: int | None = None,
        seed: int = 42,
        max_steps: int | None = None,
        first_step: int = 0,
        sample_loss: Callable[[], torch.Tensor] | None = None,
        merge_on_cpu: bool = False,
        **options: Any,
    ) -> None:
        self.options = cycle = cycle_options(relora_steps, sample_loss, options)
        dips = (cycle.relora_warmup_steps or 0) + cycle.relora_anneal_steps
        relora_steps = relora_steps or fitting_cycle(max_steps or sys.maxsize, dips)
        self.seed, self.steps_done, self._sample_loss = seed, first_step, sample_loss
        self.schedule = Schedule(
            max_steps or sys.maxsize,
            shape="constant",
            relora_steps=relora_steps,
            relora_warmup_steps=rewarmup_steps(relora_steps, cycle.relora_warmup_steps),
            relora_anneal_steps=cycle.relora_anneal_steps,
        )
        self._accumulation = getattr(optimizer, "gradient_state", None)  # Accelerate's
        while hasattr(optimizer, "optimizer"):
            optimizer = optimizer.optimizer
        self.optimizer, self._run = optimizer, whole_run(model, merge_on_cpu)
        self._run.unfold(lora_r)
        self._check_optimizer()
        self.rewarmup, self._is_finished = Rewarmup(optimizer), False
        if cycle.restart_init != "random" and not first_step:
            layers = self._run.layers.values()
            if any(all(factor.any() for factor in factors(layer)) for layer in layers):
                merge_and_reinit(self._run.model, seed, 0)  # what it has learnt is the first cycle
            self._start_cycle()
        self.rewarmup.dip(self.schedule.lr_factor(first_step))

    def step(self) -> bool:
        """The re-warmup, and the restart when it is due. Returns whether it was."""
        if self._accumulation and not self._accumulation.sync_gradients:
            return False
        return self.prepare_step(self.steps_done + 1)

    def prepare_step(self, steps_done: int) -> bool:
        """`step`, for a loop that counts the steps itself."""
        self._check_is_running()
        self.steps_done = steps_done
        if is_due := steps_done in self.schedule.restart_steps:
            self.restart()
        self.rewarmup.dip(self.schedule.lr_factor(steps_done))
        return is_due

    def restart(self) -> None:
        """Merge the adapter, start it afresh and reset its optimizer state, now."""
        model, cycle, when = self._run.model, self.options, (self.seed, self.steps_done)
        self._run.check_is_whole()
        merge_and_reinit(model, *when, merge=self._run.unfold().merge)
        self._start_cycle()
        reset_optimizer(
            self.optimizer, named_factors(model), cycle.optimizer_reset, cycle.prune_ratio, *when
        )

    def finish(self) -> None:
        """Leave the original base, under one adapter that holds the whole run."""
        self.rewarmup.remove()
        self._run.fold(keep_idle=False)
        self._is_finished = True

    def state_dict(self) -> dict[str, Any]:
        """Every cycle, the live adapter and the step. Save the optimizer's state beside it."""
        self._check_is_running()
        weights = self._run.unfold()
        return {
            "step": self.steps_done,
            "own_rates": self.rewarmup.own_rates,
            "live": {n: f.detach().clone() for n, f in named_factors(self._run.model).items()},
            "cycles": dict(weights.cycles),
            "ranks": dict(weights.ranks),
            "base": {n: t.flatten()[:_SAMPLE].clone() for n, t in weights.originals.items()},
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._check_is_running()
        weights, live = self._run.unfold(), named_factors(self._run.model)
        if {n: f.shape for n, f in live.items()} != {n: f.shape for n, f in state["live"].items()}:
            raise UserError("this state was saved with other target modules or another rank.")
        weights.load(state["cycles"], state["ranks"], state["base"])
        for name, factor in live.items():
            assign(factor, state["live"][name])
        self.steps_done = state["step"]
        self.rewarmup.dip(self.schedule.lr_factor(self.steps_done), state["own_rates"])

    def _start_cycle(self) -> None:
        init, loss = self.options.restart_init, self._sample_loss
        start_cycle(
            self._run.model, self._run.unfold().merge, init, self.seed, self.steps_done, loss
        )

    def _check_is_running(self) -> None:
        if self._is_finished:
            raise UserError("this ReLoRA has finished. Make a new one to train on.")

    def _check_optimizer(self) -> None:
        groups = {p: group for group in self.optimizer.param_groups for p in group["params"]}
        for name, factor in named_factors(self._run.model).items():
            if factor not in groups or not factor.requires_grad:
                raise UserError(
                    f"the LoRA factor {name} is frozen or missing from the optimizer. Build the "
                    "optimizer after get_peft_model, and load adapters with is_trainable=True."
                )
            moment = self.optimizer.state.get(factor, {}).get("exp_avg", factor)
            if moment.numel() != factor.numel():  # a fused optimizer would write beyond it
                raise UserError(f"the optimizer has state for another rank of {name}. Pass lora_r.")
        dips = self.schedule.relora_warmup_steps or self.schedule.relora_anneal_steps
        if dips and any(group.get("lr") is None for group in groups.values()):
            raise UserError("the optimizer has no learning rate to dip. Set relora_warmup_steps=0.")
        if self.options.restart_init == "orthogonal" and groups[factor].get("weight_decay"):
            warn("weight decay adds the random start of orthogonal factors to the weights. Use 0.")


def cycle_options(
    relora_steps: int | None, sample_loss: object, options: dict[str, Any]
) -> CycleOptions:
    known = [name for name in vars(CycleOptions()) if not name.startswith("warm_start")]
    for name in options.keys() - known:
        hint = (
            " Train the plain model first." if "warm_start" in name else did_you_mean(name, known)
        )
        raise UserError(f"ReLoRA has no option {name}.{hint}")
    cycle = CycleOptions(relora_steps=relora_steps, **options)
    try:
        check_cycle(cycle)
    except UserError as error:
        raise UserError(str(error).replace("--", "")) from None
    if not isinstance(relora_steps, int | None):
        raise UserError(f"relora_steps is a whole number of steps, not {relora_steps!r}.")
    if cycle.restart_init == "gradient" and sample_loss is None:
        raise UserError('restart_init="gradient" needs sample_loss, a function that gives a loss.')
    return cycle


def whole_run(model: nn.Module, merge_on_cpu: bool) -> WholeRun:
    """Of the model inside any DDP or torch.compile wrapper."""
    if "DeepSpeed" in type(model).__name__:
        raise UserError("DeepSpeed is not supported: it undoes a restart's changes. Use DDP.")
    run = WholeRun.of(extract_model_from_parallel(model, keep_torch_compile=False))
    run.merge_on_cpu = merge_on_cpu
    return run
