"""What a finished run leaves: its exports, and a last report."""

import json
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

import torch
from accelerate import Accelerator
from transformers import PreTrainedTokenizerBase

from relora.adapters.closest import closest, pretrained_base
from relora.adapters.companions import copy_companions, find_companions, finish_tokenizer
from relora.adapters.peft_format import read_peft, write_peft
from relora.adapters.stream import Totals
from relora.config import Config
from relora.errors import UserError, explain_out_of_memory
from relora.export import write_adapter, write_model
from relora.hub import base_entries, holds_weights, model_folder
from relora.loss import held_out_losses
from relora.methods.table import EVALUATION, method_named
from relora.metrics import evaluation_row
from relora.model import auto_class_for, load_model, stored_dtype
from relora.run.card import write_card
from relora.run.checkpoint import TrainState
from relora.run.loading import load_weights
from relora.run.monitor import Monitor
from relora.run.ownership import record_finish
from relora.run.plan import Phase, Plan
from relora.run.preparation import prepare_model
from relora.run.saving import Checkpoints
from relora.saved import METRICS, Manifest, SavedModel
from relora.shards import map_weights
from relora.terminal import say
from relora.weights.exact import ExactWeights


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
    auto_class = auto_class_for(weights.model.config).__name__
    with checkpoints.writing(run / "final") as folder:
        if folder or config.fsdp:
            note = write_final(weights, config, progress, folder)
        if folder:
            write_card(folder, "transformers", auto_class, config, progress, note)
    if weights.keep_cycles or config.adapter_rank:
        with checkpoints.writing(run / "adapter") as folder:
            note = "the whole run, exactly"
            if not config.adapter_rank and (folder or config.fsdp):
                write_adapter(weights, str(progress.base), folder, to_resume=False)
            elif folder:
                note = _write_closest(checkpoints.source, config, folder, accelerator.device)
            if folder:
                _copy_base_files(config, progress, folder)
                write_card(folder, "peft", auto_class, config, progress, note)
    if state.average:
        with checkpoints.writing(run / "ema") as folder:
            if folder or config.fsdp:
                _write_export(weights, state.average.tensor, config, progress, folder)
    state.optimizer.state.clear()  # room for the model that is loaded next
    if not config.fsdp:
        state.optimizer.param_groups.clear()
        weights.model.to("meta")
    if state.average:
        losses = saved_losses(plan, SavedModel(str(run / "ema")), accelerator)
        row = evaluation_row(progress.step, *losses)
        monitor.log({key.replace("eval_", "ema_", 1): value for key, value in row.items()})
        monitor.say(f"moving average, in {run / 'ema'}: perplexity {row['eval_perplexity']:.2f}")
    if accelerator.is_main_process:
        record_finish(run, progress)


def saved_losses(
    plan: Plan, source: SavedModel | None, accelerator: Accelerator
) -> tuple[float, dict[str, float]]:
    weights, _ = load_weights(plan, Phase(EVALUATION, 0, 0), source, False, accelerator)
    return held_out_losses(
        prepare_model(weights.model, plan, accelerator.device), plan, accelerator
    )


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
        say(f"The run as one PEFT adapter is in {run / 'adapter'}")


def write_final(weights: ExactWeights, config: Config, state: Manifest, folder: Path | None) -> str:
    """The exact sum of all cycles, rounded once. Says, and returns, what that costs."""
    exact = partial(weights.tensor, with_adapter=True)
    totals = _write_export(weights, exact, config, state, folder)
    remedy = (
        "--rounding stochastic or " * (config.rounding != "stochastic") + "--export_dtype float32"
    )
    lines = totals.report(f"running again with --resume_from_checkpoint auto and {remedy}")
    if lines:
        say(f"final/: {lines[-1]}")
    return "; ".join([str(export_dtype(config, state)).removeprefix("torch."), *lines[-1:]])


def _write_export(
    weights: ExactWeights,
    tensor_named: Callable[[str], torch.Tensor],
    config: Config,
    state: Manifest,
    folder: Path | None,
) -> Totals:
    dtype, stored = export_dtype(config, state), {}
    if folder and state.base and dtype != torch.float32:
        with suppress(UserError):  # a dense run does not need its base to be there still
            stored = map_weights(model_folder(state.base))
    # A 16-bit model may keep its sensitive tensors, such as a router's bias, in float32.
    wide = {n for n, t in stored.items() if t.dtype == torch.float32 and not config.export_dtype}
    before = {} if method_named(config.method).grow else stored  # its blocks have moved
    rounding = config.rounding or "nearest"
    model, layout = weights.model, weights.layout
    totals = write_model(model, layout, tensor_named, folder, dtype, wide, rounding, before)
    if folder:
        _copy_base_files(config, state, folder)
    return totals


def _write_closest(saved: Any, config: Config, folder: Path, device: torch.device) -> str:
    """From the last checkpoint, as merge_lora.py --to_peft --rank does."""
    base = pretrained_base(saved) if saved.is_dense else saved.base
    live = read_peft(saved.adapter, mapped=True) if saved.adapter else None
    rank = config.adapter_rank or 0
    adapter, report = closest(live, saved, base, rank, config.trust_remote_code, device)
    adapter.config |= base_entries(base)
    write_peft(adapter, folder)
    say(f"adapter/: {report}")
    return report


def _copy_base_files(config: Config, state: Manifest, folder: Path) -> None:
    """Its processor, its licence and so on. Its tokenizer too, as older tools read it."""
    if not state.base:
        return
    with suppress(UserError):
        base = model_folder(state.base, weights=False)
        files = find_companions([base, folder])
        files |= {file.name: file for file in base.glob("generation_config.json")}
        copy_companions({n: f for n, f in files.items() if f != folder / n}, folder)
        finish_tokenizer(vars(config), base, folder, config.trust_remote_code)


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
