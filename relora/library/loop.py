"""ReLoRA for any training loop."""

import sys
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from relora.library.adapter import RestartingAdapter, uninterrupted
from relora.library.checks import check_optimizer
from relora.library.rewarmup import Rewarmup
from relora.reset import RESETS, reset_optimizer
from relora.restart import merge_and_reinit, named_factors
from relora.schedule import Schedule, default_cycle, rewarmup_steps
from relora.sharded import assign
from relora.util.errors import UserError, did_you_mean, warn

_SAMPLE = 64  # entries of each base weight that a state stores, to detect a different base


@dataclass(frozen=True)
class RestartOptions:
    """The flags of train_relora.py that have these names, with their defaults."""

    relora_steps: int | None = None
    relora_warmup_steps: int | None = None
    relora_anneal_steps: int = 0
    restart_init: str = "random"
    optimizer_reset: str = "magnitude"
    prune_ratio: float = 0.99

    @property
    def low_rate_steps(self) -> int:
        return (self.relora_warmup_steps or 0) + self.relora_anneal_steps


class ReLoRA:
    """Restarts a PEFT model's LoRA adapter. Call `step` after each step of the optimizer.

    `options` are those of `RestartOptions`. No restart follows step `max_steps`.
    `lora_r` is the rank to train, if the model's adapter already contains earlier cycles.
    `sample_loss` returns a loss for restart_init="gradient". `first_step` is the number of steps
    that the model has already been trained for.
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
        self.options = restart_options(relora_steps, sample_loss, options)
        self.schedule = _schedule(self.options, max_steps or sys.maxsize)
        self.seed = seed
        self.steps_done = first_step
        self._sample_loss = sample_loss
        self._is_finished = False
        self._accumulation = getattr(optimizer, "gradient_state", None)  # Accelerate's
        while hasattr(optimizer, "optimizer"):
            optimizer = optimizer.optimizer
        self.optimizer = optimizer
        self._adapter = adapter = RestartingAdapter.of(model)
        adapter.weights.merge_on_cpu = merge_on_cpu
        adapter.unfold(lora_r)
        check_optimizer(optimizer, named_factors(adapter.model))
        changes_rate = self.schedule.relora_warmup_steps or self.schedule.relora_anneal_steps
        if changes_rate and any(group.get("lr") is None for group in optimizer.param_groups):
            raise UserError("the optimizer has no learning rate. Set relora_warmup_steps=0.")
        self._stop_weight_decay()
        if self.options.restart_init != "random" and not first_step:
            self._start_first_cycle()
        self.rewarmup = Rewarmup(optimizer)
        self.rewarmup.apply(self.schedule.lr_factor(first_step))

    def step(self) -> bool:
        """Apply the re-warmup, and restart if a cycle has ended. Return whether it restarted."""
        if self._accumulation and not self._accumulation.sync_gradients:
            return False
        return self.prepare_step(self.steps_done + 1)

    @uninterrupted()
    def prepare_step(self, steps_done: int) -> bool:
        """Like `step`, for a loop that counts the steps itself."""
        self._check_is_running()
        self.steps_done = steps_done
        is_due = steps_done in self.schedule.restart_steps
        if is_due:
            self.restart()
        self.rewarmup.apply(self.schedule.lr_factor(steps_done))
        return is_due

    @uninterrupted()
    def restart(self) -> None:
        """Restart now: merge the adapter, reinitialize it and reset its optimizer state."""
        self._ready_adapter()
        model, options = self._adapter.model, self.options
        when = self.seed, self.steps_done
        merge_and_reinit(model, *when, merge=self._adapter.weights.merge)
        self._start_cycle()
        factors = named_factors(model)
        reset_optimizer(
            self.optimizer, factors, options.optimizer_reset, options.prune_ratio, *when
        )

    @uninterrupted()
    def finish(self) -> None:
        """Restore the original base weights, and put all cycles into one plain PEFT adapter."""
        self.rewarmup.remove()
        self._adapter.fold(compact=True)
        self._is_finished = True

    def state_dict(self) -> dict[str, Any]:
        """Return all cycles, the current adapter and the step. Save the optimizer's state too."""
        self._ready_adapter()
        weights = self._adapter.weights
        return {
            "step": self.steps_done,
            "own_rates": self.rewarmup.scheduled_rates,
            "live": {n: f.detach().clone() for n, f in named_factors(weights.model).items()},
            "cycles": {m: weights.all_factors(m) for m in weights.layers if weights.has_cycles(m)},
            "base": self._base_samples(),
        }

    @uninterrupted()
    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._ready_adapter()
        weights, live = self._adapter.weights, named_factors(self._adapter.model)
        if {n: f.shape for n, f in live.items()} != {n: f.shape for n, f in state["live"].items()}:
            raise UserError("this state was saved with other target modules or another rank.")
        for name, sample in self._base_samples().items():
            saved = state["base"].get(name, sample).cpu()
            if not torch.allclose(sample.to(saved), saved, rtol=0, atol=1e-6, equal_nan=True):
                raise UserError(
                    f"{name} is not the weight that this state was saved for. Make the ReLoRA "
                    "from the original base, and leave the base weights as they are."
                )
        for name, factor in live.items():
            assign(factor, state["live"][name])
        for module in weights.layers:
            weights.forget(module)
            if module in state["cycles"]:
                weights.merge(module, *state["cycles"][module])
        self.steps_done = state["step"]
        self._stop_weight_decay()
        self.rewarmup.apply(self.schedule.lr_factor(self.steps_done), state["own_rates"])

    def _base_samples(self) -> dict[str, torch.Tensor]:
        weights = self._adapter.weights
        bases = {f"{m}.weight": weights.base_state(m)["weight"] for m in sorted(weights.rewritable)}
        return {name: base.flatten()[:_SAMPLE].cpu().clone() for name, base in bases.items()}

    @uninterrupted()
    def _start_first_cycle(self) -> None:
        weights = self._adapter.weights
        if any(a.any() and b.any() for a, b in map(weights.factors, weights.layers)):
            merge_and_reinit(weights.model, self.seed, 0, weights.merge)  # keep what it has learnt
        self._start_cycle()

    def _start_cycle(self) -> None:
        weights, init = self._adapter.weights, self.options.restart_init
        if init != "random":
            from relora.inits import start_cycle

            loss: Any = self._sample_loss
            start_cycle(weights.model, weights.merge, init, self.seed, self.steps_done, loss)

    def _stop_weight_decay(self) -> None:
        """Turn off weight decay for orthogonal factors: it would leak their random init."""
        if self.options.restart_init != "orthogonal":
            return
        factors = set(named_factors(self._adapter.model).values())
        for group in self.optimizer.param_groups:
            trained = {parameter for parameter in group["params"] if parameter.requires_grad}
            if group.get("weight_decay") and trained & factors:
                if trained - factors:
                    raise UserError(
                        'restart_init="orthogonal" needs LoRA factors without weight decay. '
                        "Give them a parameter group of their own, or set weight_decay=0."
                    )
                group["weight_decay"] = 0.0

    def _ready_adapter(self) -> None:
        self._check_is_running()
        if not self._adapter.is_active():
            raise UserError(f"ReLoRA needs its adapter: call set_adapter({self._adapter.name!r}).")
        self._adapter.unfold()

    def _check_is_running(self) -> None:
        if self._is_finished:
            raise UserError("finish() was called on this ReLoRA. Make a new one to train more.")


def restart_options(
    relora_steps: int | None, sample_loss: object, given: dict[str, Any]
) -> RestartOptions:
    known = vars(RestartOptions())
    for name in given.keys() - known.keys():
        if "warm_start" in name:
            raise UserError(f"ReLoRA has no option {name}. Train the plain model first.")
        raise UserError(f"ReLoRA has no option {name}.{did_you_mean(name, known)}")
    options = RestartOptions(relora_steps, **given)
    for name, least in [
        ("relora_steps", 1),
        ("relora_warmup_steps", 0),
        ("relora_anneal_steps", 0),
    ]:
        steps = getattr(options, name)
        if steps is not None and (not isinstance(steps, int) or steps < least):
            raise UserError(f"{name} must be an integer of at least {least}, not {steps!r}.")
    if not 0 <= options.prune_ratio <= 1:
        raise UserError(f"prune_ratio must lie in [0, 1], not {options.prune_ratio}.")
    inits = ("random", "gradient", "orthogonal")
    for name, choices in [("restart_init", inits), ("optimizer_reset", RESETS)]:
        if getattr(options, name) not in choices:
            raise UserError(f"{name} must be one of {', '.join(choices)}, not {given[name]!r}.")
    if relora_steps and options.low_rate_steps > relora_steps:
        raise UserError(
            f"relora_warmup_steps and relora_anneal_steps add up to {options.low_rate_steps}, more "
            f"than a cycle of {relora_steps} steps. Shorten them, or lengthen the cycle."
        )
    if options.restart_init == "gradient" and sample_loss is None:
        raise UserError('restart_init="gradient" needs sample_loss, a function that gives a loss.')
    return options


def _schedule(options: RestartOptions, max_steps: int) -> Schedule:
    cycle = options.relora_steps or default_cycle(options.low_rate_steps)
    if cycle >= max_steps:
        warn(
            f"the run ends at step {max_steps}, before its first restart "
            f"(relora_steps={cycle}), so it is plain LoRA."
        )
    return Schedule(
        max_steps,
        shape="constant",
        relora_steps=cycle,
        relora_warmup_steps=rewarmup_steps(cycle, options.relora_warmup_steps),
        relora_anneal_steps=options.relora_anneal_steps,
    )
