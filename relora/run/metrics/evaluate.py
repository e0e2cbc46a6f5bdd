"""One evaluation: the loss on the eval set, and the answers to its prompts."""

import math
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import torch
from accelerate import Accelerator
from torch import nn

from relora.data.batches import eval_batches
from relora.data.tokens.mixture import AnySequences
from relora.distributed.processes import sum_over_ranks
from relora.fast.compiling import uncompiled
from relora.loss import autocast, predict
from relora.run.checkpoint.stopping import Stoppable, StopRequests
from relora.run.metrics.answers import Answer, accuracy, answer_prompts
from relora.run.metrics.measure import eval_metrics
from relora.run.plan import Plan
from relora.util.errors import explain_out_of_memory
from relora.util.heartbeat import with_heartbeat

Batch = dict[str, torch.Tensor]


class Evaluation(NamedTuple):
    metrics: dict[str, Any]  # the line for metrics.jsonl
    answers: list[Answer]


def evaluate(
    model: nn.Module, plan: Plan, accelerator: Accelerator, step: int, stop: StopRequests
) -> Evaluation:
    metrics = eval_metrics(step, *_losses_by_source(Stoppable(model, stop), plan, accelerator))
    if not plan.prompts:
        return Evaluation(metrics, [])
    answers = answer_prompts(model, plan, accelerator, step, stop)
    return Evaluation(metrics | {"eval_accuracy": accuracy(answers)}, answers)


def own_batches(sequences: AnySequences, plan: Plan, accelerator: Accelerator) -> Iterator[Batch]:
    """This rank's batches of `sequences`. Every rank has the same number."""
    return eval_batches(
        sequences,
        micro_batch_size=plan.config.per_device_train_batch_size,
        rank=accelerator.process_index // plan.config.model_parallel_size,
        world_size=plan.config.data_parallel_size(accelerator.num_processes),
        widths=plan.widths,
        max_tokens=plan.max_tokens,
    )


@explain_out_of_memory("evaluating")
@torch.no_grad()
def mean_loss(
    model: nn.Module, batches: Iterable[Batch], plan: Plan, accelerator: Accelerator
) -> float:
    """The loss per predicted token, over all ranks' batches."""
    model.eval()
    losses, count = [], 0
    for batch in with_heartbeat(batches, "evaluating"):
        with autocast(plan.config, accelerator.device), uncompiled(plan.config):
            prediction = predict(model, plan.own_tokens(batch, accelerator.process_index))
        losses.append(prediction.loss)
        count += prediction.count
    model.train()
    if not losses:  # an old checkpoint's eval set may be lost; see old_formats.py
        return math.nan
    total, targets = sum_over_ranks(accelerator, sum(torch.stack(losses).tolist()), count)
    return total / targets


def _losses_by_source(
    model: nn.Module, plan: Plan, accelerator: Accelerator
) -> tuple[float, dict[str, float]]:
    """The loss over the whole eval set, and the loss of each source if there are several."""

    def loss_on(sequences: AnySequences) -> float:
        return mean_loss(model, own_batches(sequences, plan, accelerator), plan, accelerator)

    if not (sources := plan.data.eval_sources):
        return loss_on(plan.data.eval), {}
    losses = {name: loss_on(sequences) for name, sequences in sources.items()}
    total = sum(losses[name] * sequences.count_all()[1] for name, sequences in sources.items())
    return total / plan.data.eval.count_all()[1], losses
