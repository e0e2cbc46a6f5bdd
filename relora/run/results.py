"""What a finished run leaves: its exports, and a last report."""

import json
from contextlib import suppress
from pathlib import Path

import torch
from accelerate import Accelerator
from transformers import PreTrainedTokenizerBase

from relora.adapters.companions import copy_companions, find_companions
from relora.adapters.stream import Totals
from relora.config import Config
from relora.errors import UserError, explain_out_of_memory, warn
from relora.export import write_adapter, write_model
from relora.hub import holds_weights, model_folder
from relora.loss import held_out_loss
from relora.methods.table import EVALUATION
from relora.metrics import evaluation_row
from relora.model import load_model, stored_dtype
from relora.run.checkpoint import TrainState
from relora.run.loading import load_weights
from relora.run.monitor import Monitor
from relora.run.ownership import record_finish
from relora.run.plan import Phase, Plan
from relora.run.preparation import prepare_model
from relora.run.saving import Checkpoints
from relora.saved import METRICS, Manifest, SavedModel
from relora.shards import copied, map_weights
from relora.terminal import say
from relora.weights.exact import ExactWeights
from relora.weights.experts import plain_name

_TOLERATED_LOSS = 0.1


@explain_out_of_memory("exporting the model")
def export(
    state: TrainState,
    plan: Plan,
    checkpoints: Checkpoints,
    accelerator: Accelerator,
    monitor: Monitor,
) -> None:
    """Write adapter/, final/ and ema/. The model in `state` is used up."""
    config, progress, weights, run = (
        plan.config,
        checkpoints.progress,
        state.weights,
        checkpoints.folder,
    )
    if weights.keep_cycles:
        with checkpoints.writing(run / "adapter") as folder:
            if folder or config.fsdp:
                write_adapter(weights, str(progress.base), folder)
    with checkpoints.writing(run / "final") as folder:
        if folder or config.fsdp:
            write_final(weights, config, progress, folder)
    if state.average:
        with checkpoints.writing(run / "ema") as folder:
            if folder or config.fsdp:
                dtype = export_dtype(config, progress)
                write_model(weights.model, weights.layout, state.average.tensor, folder, dtype)
    state.optimizer.state.clear()  # room for the model that is loaded next
    if not config.fsdp:
        state.optimizer.param_groups.clear()
        weights.model.to("meta")
    if state.average:
        loss = evaluate_saved(plan, SavedModel(str(run / "ema")), accelerator)
        row = evaluation_row(progress.step, loss)
        monitor.log({key.replace("eval_", "ema_"): value for key, value in row.items()})
        monitor.say(f"moving average, in {run / 'ema'}: perplexity {row['eval_perplexity']:.2f}")
    if accelerator.is_main_process:
        record_finish(run, progress)


def evaluate_saved(plan: Plan, source: SavedModel | None, accelerator: Accelerator) -> float:
    weights, _ = load_weights(plan, Phase(EVALUATION, 0, 0), source, False, accelerator)
    return held_out_loss(prepare_model(weights.model, plan, accelerator.device), plan, accelerator)


@explain_out_of_memory("sampling from the model")
def report_result(plan: Plan, accelerator: Accelerator, is_new: bool = True) -> None:
    if not accelerator.is_main_process:
        return
    config, run = plan.config, Path(str(plan.config.output_dir))
    rows = map(json.loads, (run / METRICS).read_text("utf-8").splitlines())
    values = [row["eval_perplexity"] or torch.nan for row in rows if "eval_loss" in row]
    say("" if is_new else "\nThe run is finished, and nothing is changed.")
    say(f"Held-out perplexity: {values[0]:.2f} before, {values[-1]:.2f} after.")
    if config.sample_prompt:
        may_not_fit = config.fsdp or config.quantize
        device = torch.device("cpu") if may_not_fit else accelerator.device
        say("A sample:", "", sample(run / "final", plan.tokenizer, config, device), "")
    say(f"The model is in {run / 'final'}")
    if holds_weights(run / "adapter"):
        say(f"The whole run as one PEFT adapter is in {run / 'adapter'}")


def write_final(
    weights: ExactWeights, config: Config, state: Manifest, folder: Path | None
) -> None:
    """The exact sum of all cycles, rounded once. Warns if that costs much of the update."""
    dtype = export_dtype(config, state)
    base, before, stored, totals = None, {}, {}, Totals()
    if folder and state.base:
        with suppress(UserError):  # a dense run does not need its base to be there still
            base = model_folder(state.base)
    if base and dtype != torch.float32:
        with suppress(UserError):
            before = load_model(base, config.trust_remote_code).state_dict()
            stored = {} if config.export_dtype else map_weights(base)
    # A 16-bit model may keep its sensitive tensors, such as a router's bias, in float32.
    in_float32 = {name for name, tensor in stored.items() if tensor.dtype == torch.float32}
    before = {n: before[p] for n in weights.layout if (p := plain_name(weights.model, n)) in before}
    before = before if before.keys() >= weights.layout.keys() else {}  # blocks have moved

    def measured(name: str) -> torch.Tensor:
        exact = weights.tensor(name, with_adapter=True)
        if name in before and before[name].shape == exact.shape and exact.is_floating_point():
            start = copied(before[name], exact.device, exact.dtype)
            totals.add(Totals.of(name, start, exact, exact.to(dtype)))
        return exact

    write_model(weights.model, weights.layout, measured, folder, dtype, in_float32)
    if folder and base:
        files = find_companions([base, folder])
        copy_companions({n: file for n, file in files.items() if not (folder / n).exists()}, folder)
    if totals.lost > _TOLERATED_LOSS:
        warn(
            f"rounding final/ to {str(dtype).removeprefix('torch.')} loses {totals.lost:.0%} of "
            "the update. For an exact model, run again with --resume_from_checkpoint auto "
            "--export_dtype float32."
        )


def export_dtype(config: Config, state: Manifest) -> torch.dtype:
    return getattr(torch, config.export_dtype or state.base_dtype)


def sample(
    folder: Path, tokenizer: PreTrainedTokenizerBase, config: Config, device: torch.device
) -> str:
    """The exported model's continuation of --sample_prompt."""
    model = load_model(folder, config.trust_remote_code)
    model = model.to(device, torch.float32 if device.type == "cpu" else stored_dtype(folder))
    ids = tokenizer(config.sample_prompt).input_ids
    ids = ids[:-1] if ids[-1:] == [tokenizer.eos_token_id] else ids
    inputs = torch.tensor([ids], device=device)
    room = getattr(model.config, "max_position_embeddings", 1024) - len(ids)
    torch.manual_seed(config.seed)
    output = model.generate(
        inputs,
        attention_mask=torch.ones_like(inputs),
        max_new_tokens=max(1, min(room, 80)),
        do_sample=True,
        temperature=0.7,
        top_k=20,
        pad_token_id=tokenizer.eos_token_id,
    )
    return tokenizer.decode(output[0], skip_special_tokens=True)
