"""Where rows differ in length, a run meets its largest pass first, and not hours later."""

import math

import torch
from accelerate import PartialState
from transformers import PreTrainedModel

from relora.data.batches import rows_in_a_pass
from relora.loss import autocast, predict
from relora.methods.targets import Selection
from relora.run.plan import Plan
from relora.run.summary import optimizer_bytes
from relora.util.errors import explain_out_of_memory


@explain_out_of_memory("training")
def try_largest_pass(model: PreTrainedModel, selection: Selection, plan: Plan) -> None:
    """On repeated tokens, beside as much memory as the optimizer's state is going to take."""
    config, job = plan.config, PartialState()
    longest = max(part.longest for part in plan.data.train_parts)
    if plan.data.usual_length > 0.9 * longest:
        return  # any step is about as large
    rows_a_process = math.ceil((config.total_batch_size or 1) / job.num_processes)
    most_rows = min(config.per_device_train_batch_size, rows_a_process)
    shapes = {(rows_in_a_pass(longest, most_rows, plan.max_tokens), longest)}
    if plan.max_tokens:
        shapes.add((most_rows, min(longest, plan.max_tokens // most_rows)))

    size = optimizer_bytes(model, selection, config) // (job.num_processes if config.fsdp else 1)
    room_for_optimizer = torch.empty(size, dtype=torch.uint8, device=job.device)
    tokens = torch.from_numpy(plan.data.train[0].input_ids)
    for rows, length in sorted(shapes):
        ids = tokens[torch.arange(length) % len(tokens)].repeat(rows, 1)
        with autocast(config, job.device):
            loss = predict(model, {"input_ids": ids, "labels": ids}).loss
        loss.backward()
    model.zero_grad()
    del room_for_optimizer
