"""The first release's interface, for forks of its script, on top of today's pieces.

Nothing else uses this module, and a new fork has no need to read it.
"""

import itertools
import math
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from dataclasses import dataclass
from functools import lru_cache, partial
from pathlib import Path
from typing import Any

import torch
from accelerate import Accelerator
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from transformers import PreTrainedModel

from relora.config import Config
from relora.data.batches import StepBatch, eval_batches
from relora.distributed import accelerator_options, launched, set_up_process, sum_over_ranks
from relora.errors import explain_out_of_memory
from relora.loss import IGNORED, autocast, predict
from relora.methods.inits import start_cycle, start_first_cycle
from relora.methods.table import cycle_init
from relora.methods.tuners import is_adalora, orthogonality_penalty
from relora.optim import build_optimizer, set_learning_rate, trained_parameters
from relora.reset import reset_optimizer
from relora.restart import merge_and_reinit, named_factors
from relora.run import setup
from relora.run.checkpoint import TrainState
from relora.run.loading import load_weights
from relora.run.monitor import Monitor
from relora.run.plan import Phase, Plan
from relora.run.preparation import ddp_options, loss_on_sample, prepare_model
from relora.run.results import export, report_result
from relora.run.saving import Checkpoints
from relora.run.stopping import count_nonfinite, exit_early, must_stop, stop_requests
from relora.saved import Checkpoint, Manifest, SavedModel
from relora.seeds import seed_dropout
from relora.sharded import whole
from relora.weights.average import MovingAverage
from relora.weights.exact import ExactWeights


class SummedLoss(nn.Module):
    """A micro-batch in, its summed token loss out. Other terms add to the gradient only."""

    def __init__(
        self, model: PreTrainedModel, precision: str | None, device: torch.device, chunked: bool
    ) -> None:
        super().__init__()
        self.model, self.device, self.chunked = model, device, chunked
        self._config = Config(mixed_precision=precision)  # type: ignore[arg-type]
        self.penalty: Callable[[], torch.Tensor] | None = None

    def forward(self, labels: torch.Tensor, **inputs: torch.Tensor) -> torch.Tensor:
        self.model.may_skip_logits = self.chunked
        with autocast(self._config, self.device):
            prediction = predict(self.model, inputs | {"labels": labels})
        extras = [prediction.router_loss, self.penalty and self.penalty()] if self.training else []
        extra = sum(term - term.detach() for term in extras if torch.is_tensor(term))
        return prediction.loss + extra * prediction.count


@dataclass
class Learner:
    model: PreTrainedModel
    weights: ExactWeights
    loss_of: SummedLoss
    parallel_loss_of: nn.Module
    optimizer: torch.optim.Optimizer
    scaler: torch.amp.GradScaler
    average: MovingAverage | None
    first_step: int
    apply_restart_init: Callable[[int], None]

    def after_update(self, step: int) -> None:
        _train_state(self).after_update(step)


class Run:
    def __init__(
        self,
        plan: Plan,
        accelerator: Accelerator,
        state: Manifest,
        source: SavedModel | None,
        checkpoint: Checkpoint | None,
        cleanup: ExitStack,
    ) -> None:
        self.plan, self.config, self.accelerator, self.state = plan, plan.config, accelerator, state
        self._checkpoints = Checkpoints(plan, accelerator, state, source, checkpoint)
        self._monitor, self._cleanup = Monitor(plan, state, accelerator), cleanup
        self.folder = self._checkpoints.folder
        ranks = {"rank": accelerator.process_index, "world_size": accelerator.num_processes}
        self._batch_of = lru_cache(maxsize=1)(partial(plan.batch, **ranks))
        self._signals: list[int] | None = None
        self._stop_requested, self._step_began = False, 0.0

    def start_phase(self, phase: Phase) -> Learner:
        source, step = self._checkpoints.source, self.state.step
        learner = build_learner(self.plan, phase, source, step, self.accelerator)
        self._checkpoints.restore(_train_state(learner), phase)
        if self._signals is None:
            self._checkpoints.prepare_folder()
            self._cleanup.enter_context(self._monitor)
            self._signals = self._cleanup.enter_context(stop_requests())
        if step == 0:
            self.evaluate(learner)
        return learner

    def batch(self, step: int) -> StepBatch:
        self._step_began = time.perf_counter()
        return self._batch_of(step)

    def agree_on(self, loss: torch.Tensor | float, grad_norm: torch.Tensor) -> tuple[float, float]:
        self._batch_of(self.state.step + 1)
        main_norm = grad_norm if self.accelerator.is_main_process else 0.0
        stops = len(self._signals or ())
        total, norm, stops_anywhere = sum_over_ranks(self.accelerator, loss, main_norm, stops)
        self._stop_requested = stops_anywhere > 0
        return total, norm

    @contextmanager
    def restarting(self, learner: Learner, step: int) -> Iterator[None]:
        with self._monitor.logging_restart(learner.model, step):
            yield
        self.state.restarts += 1

    def record(
        self, learner: Learner, batch: StepBatch, loss: float, grad_norm: float, lr: float
    ) -> None:
        state, skipped = self.state, not math.isfinite(loss + grad_norm)
        state.step, state.tokens = state.step + 1, state.tokens + batch.tokens
        state.eval_loss = None
        count_nonfinite(state, loss, grad_norm, learner.scaler)
        self._monitor.count_step(time.perf_counter() - self._step_began)
        if skipped or self._is_due(self.config.logging_steps):
            row = {"step": state.step, "loss": loss, "lr": lr, "grad_norm": grad_norm}
            self._monitor.log_step(row, learner.model, skipped)

    def evaluation_is_due(self) -> bool:
        ranks_checkpoint = self.config.keep_best_checkpoint and self._is_due(self.config.save_steps)
        return self._is_due(self.config.eval_steps) or ranks_checkpoint

    def evaluate(self, learner: Learner) -> None:
        loss = held_out_loss(self.plan, learner.loss_of, self.accelerator)
        self.state.eval_loss = loss if math.isfinite(loss) else None
        self._monitor.log_evaluation(loss)

    def save_is_due(self) -> bool:
        ends_warm_start = self.state.step == self.config.warm_start_steps
        return self._is_due(self.config.save_steps) or ends_warm_start or self._must_stop()

    def save(self, learner: Learner) -> None:
        if self.state.step == self.config.warm_start_steps:
            self._checkpoints.save(_train_state(learner), as_warm_start=True)
        if self._is_due(self.config.save_steps) or self._must_stop():
            self._checkpoints.save(_train_state(learner))
        self._checkpoints.retire()
        if self._must_stop():
            exit_early(self.state, self.config, self._signals or [], self.accelerator)

    def writing(self, target: Path) -> AbstractContextManager[Path | None]:
        return self._checkpoints.writing(target)

    def say(self, message: str) -> None:
        self._monitor.say(message)

    def log(self, row: dict) -> None:
        self._monitor.log(row)

    def _is_due(self, interval: int) -> bool:
        return self.plan.schedule.is_due(self.state.step, interval)

    def _must_stop(self) -> bool:
        return must_stop(self.state, self.config, self._stop_requested)


@contextmanager
def start_job(config: Config) -> Iterator[tuple[Accelerator, Config]]:
    with launched(config) as config:
        accelerator = Accelerator(**accelerator_options(config))
        yield accelerator, set_up_process(config, accelerator)


@contextmanager
def open_run(config: Config) -> Iterator[Run | None]:
    """Yields None where there is nothing to train."""
    with start_job(config) as (accelerator, config), ExitStack() as cleanup:
        if config.dry_run or config.eval_only:
            (setup.print_plan if config.dry_run else setup.evaluate_only)(config, accelerator)
            yield None
            return
        cleanup.enter_context(setup.locked_folder(config, accelerator))
        plan, saved = setup.plan_run(config, accelerator)
        with explain_out_of_memory("training"):
            yield Run(plan, accelerator, saved.progress, saved.source, saved.newest, cleanup)


def build_learner(
    plan: Plan, phase: Phase, source: SavedModel | None, step: int, accelerator: Accelerator
) -> Learner:
    config, resuming = plan.config, step > phase.start
    weights, selection = load_weights(plan, phase, source, resuming, accelerator)
    model, loss_of = weights.model, prepare_loss(plan, weights.model, accelerator)
    if is_adalora(weights.wrapper):
        loss_of.penalty = partial(orthogonality_penalty, weights.wrapper)

    def apply_restart_init(step: int) -> None:
        sample_loss = partial(loss_on_sample, model, plan, step)
        start_cycle(weights, cycle_init(config), config.seed, step, sample_loss)

    if not resuming:
        start_first_cycle(weights, config, step, partial(loss_on_sample, model, plan, step))
    has_gaps = ddp_options(model, selection, config).find_unused_parameters
    is_averaged = phase == plan.phases[-1]
    return Learner(
        model,
        weights,
        loss_of,
        loss_of if config.fsdp else replicate(loss_of, accelerator, has_gaps),
        build_optimizer(model, config, selection.projected),
        torch.amp.GradScaler(accelerator.device.type, enabled=config.mixed_precision == "fp16"),
        MovingAverage(weights, config.ema_decay) if config.ema_decay and is_averaged else None,
        phase.start,
        apply_restart_init,
    )


def train(run: Run, learner: Learner, end: int) -> None:
    config, schedule = run.config, run.plan.schedule
    loss_of, optimizer, scaler = learner.parallel_loss_of, learner.optimizer, learner.scaler
    rank, world_size = run.accelerator.process_index, run.accelerator.num_processes
    if run.state.restarts < schedule.restarts_done(run.state.step):
        restart(run, learner, run.state.step)
    for step in range(run.state.step, end):
        lr = set_learning_rate(optimizer, schedule.lr_factor(step))
        batch, loss = run.batch(step), torch.zeros((), device=run.accelerator.device)
        for number, micro_batch in enumerate(batch.micro_batches, 1):
            seed_dropout(config.seed, step, rank, number)
            with sync_gradients(loss_of, number == len(batch.micro_batches)):
                share = loss_of(**micro_batch) / batch.targets
                scaler.scale(share * world_size).backward()
            loss += share.detach()
        scaler.unscale_(optimizer)
        step_loss, grad_norm = run.agree_on(loss, clip_gradients(optimizer, config.max_grad_norm))
        if math.isfinite(step_loss + grad_norm):
            optimizer.step()
            learner.after_update(step)
        scaler.update()
        optimizer.zero_grad()
        if step + 1 in schedule.restart_steps:
            restart(run, learner, step + 1)
        run.record(learner, batch, step_loss, grad_norm, lr)
        if run.evaluation_is_due():
            run.evaluate(learner)
        if run.save_is_due():
            run.save(learner)


def restart(run: Run, learner: Learner, step: int) -> None:
    config, factors = run.config, named_factors(learner.model)
    with run.restarting(learner, step):
        merge_and_reinit(learner.model, config.seed, step, merge=learner.weights.merge)
        learner.apply_restart_init(step)
        mode, ratio = config.optimizer_reset, config.prune_ratio
        reset_optimizer(learner.optimizer, factors, mode, ratio, config.seed, step)


def finish(run: Run, learner: Learner) -> None:
    export(_train_state(learner), run.plan, run._checkpoints, run.accelerator, run._monitor)
    report_result(run.plan, run.accelerator)


def prepare_loss(plan: Plan, model: PreTrainedModel, accelerator: Accelerator) -> SummedLoss:
    chunked = getattr(prepare_model(model, plan, accelerator.device), "may_skip_logits", False)
    return SummedLoss(model, plan.config.mixed_precision, accelerator.device, chunked).train()


def held_out_loss(
    plan: Plan, loss_of: SummedLoss, accelerator: Accelerator, max_batches: int | None = None
) -> float:
    ranks = {"rank": accelerator.process_index, "world_size": accelerator.num_processes}
    size = plan.config.per_device_train_batch_size
    batches = eval_batches(plan.data.eval, micro_batch_size=size, **ranks)
    return mean_loss(loss_of, itertools.islice(batches, max_batches), accelerator)


@torch.no_grad()
def mean_loss(
    loss_of: SummedLoss, batches: Iterable[dict[str, torch.Tensor]], accelerator: Accelerator
) -> float:
    loss_of.eval()
    total, count = 0.0, 0
    for batch in batches:
        total += loss_of(**batch).item()
        count += int((batch["labels"][:, 1:] != IGNORED).sum())
    loss_of.train()
    losses, targets = sum_over_ranks(accelerator, total, count)
    return losses / targets


def replicate(model: nn.Module, accelerator: Accelerator, find_unused: bool) -> nn.Module:
    if accelerator.num_processes == 1:
        return model
    options: dict[str, Any] = {"broadcast_buffers": False, "init_sync": False}
    return DistributedDataParallel(model, find_unused_parameters=find_unused, **options)


def sync_gradients(model: nn.Module, enabled: bool) -> AbstractContextManager:
    skip = isinstance(model, DistributedDataParallel) and not enabled
    return model.no_sync() if skip else nullcontext()  # type: ignore[operator]


def clip_gradients(optimizer: torch.optim.Optimizer, max_norm: float) -> torch.Tensor:
    return whole(nn.utils.clip_grad_norm_(trained_parameters(optimizer), max_norm or math.inf))


def _train_state(it: Learner) -> TrainState:
    return TrainState(it.model, it.weights, it.optimizer, it.scaler, it.first_step, it.average)
