"""Writing a finished run's exports: final/, adapter/ and ema/."""

import math
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

import torch
from accelerate import Accelerator

from relora.config import Config
from relora.distributed.processes import on_main
from relora.formats.peft import read_peft, write_peft
from relora.formats.run_folder import Manifest
from relora.formats.streaming import Totals
from relora.formats.transformers_model import auto_class_for
from relora.formats.weight_files import map_weights
from relora.merge.closest import closest, pretrained_base
from relora.methods.table import method_named
from relora.run.checkpoint.own_files import record_finish
from relora.run.checkpoint.progress import Progress
from relora.run.checkpoint.save import OutputFolder
from relora.run.checkpoint.state import TrainState
from relora.run.checkpoint.stopping import StopRequests
from relora.run.checkpoint.write_weights import write_adapter, write_model
from relora.run.export.loss import batch_stride, export_loss
from relora.run.export.model_card import write_card
from relora.run.metrics.logger import Monitor
from relora.run.metrics.measure import eval_metrics
from relora.run.plan import Plan
from relora.util.errors import UserError, explain_out_of_memory
from relora.util.hub import base_entries, model_folder
from relora.util.terminal import say
from relora.weights.exact import ExactWeights

_REALLY_WORSE = 0.01  # in nats per token, which is 1% of perplexity


@explain_out_of_memory("exporting the model")
def export(
    state: TrainState,
    progress: Progress,
    plan: Plan,
    output: OutputFolder,
    accelerator: Accelerator,
    monitor: Monitor,
    stop: StopRequests,
) -> None:
    """Write the exports of `state`, which is at `progress` or else at the run's best step.

    This clears the state of `state.optimizer`.
    """
    config, run, weights, step = plan.config, output.path, state.weights, state.progress.step
    evaluation = progress.evaluations.get(step, {})
    state.progress.eval_loss = evaluation.get("eval_loss")  # a stop may have delayed it
    manifest = output.manifest(state.progress)
    auto_class = auto_class_for(weights.model.config).__name__
    modes = [kwargs for kwargs, _ in plan.data.thinking_modes]
    state.optimizer.state.clear()  # frees memory for evaluating the exports
    if step < plan.schedule.max_steps:
        monitor.log({"step": progress.step, "exported_step": step})

    def loss_of(folder: Path | None) -> float:
        written = Path(on_main(accelerator, lambda: str(folder)))
        return export_loss(written, state, plan, accelerator, stop)

    def sampling() -> dict[str, float]:
        stride = batch_stride(plan, accelerator)
        return {"sample_share": 1 / stride} if stride > 1 else {}

    def log_loss(name: str, loss: float, others: dict[str, float]) -> None:
        line = eval_metrics(progress.step, loss) | others
        monitor.log({key.replace("eval_", f"{name}_", 1): value for key, value in line.items()})

    monitor.say(f"exporting step {step}")
    output.save_trained_records()
    with output.writing(run / "final") as folder:
        note, losses = _write_final(weights, plan, manifest, folder, loss_of)
        losses |= sampling() if losses else {}
        card = auto_class, config, manifest
        if folder:
            write_card(folder, "transformers", *card, note, evaluation | losses, modes)
    if losses:
        log_loss("final", losses["final_loss"], losses)

    if weights.keep_cycles or config.adapter_rank:
        with output.writing(run / "adapter") as folder:
            note = "the whole run, exactly"
            if not config.adapter_rank and (folder or config.fsdp):
                write_adapter(weights, str(manifest.base), folder, to_resume=False)
            elif folder:
                saved = plan.weights_at(state.progress.checkpoint)
                note = _write_closest(saved, config, folder, accelerator.device)
            if folder:
                has_config = output.changes_config
                write_card(folder, "peft", *card, note, evaluation | losses, modes, has_config)

    if config.ema_decay:
        exact = partial(weights.tensor, with_adapter=True)  # a warm start has no average yet
        averaged = state.average.tensor if state.average else exact
        with output.writing(run / "ema") as folder:
            if folder or config.fsdp:
                _write_export(weights, averaged, config, manifest, folder)
        log_loss("ema", loss_of(run / "ema"), sampling())
    if accelerator.is_main_process:
        record_finish(run, output.manifest(progress))


def _write_final(
    weights: ExactWeights,
    plan: Plan,
    manifest: Manifest,
    folder: Path | None,
    loss_of: Callable[[Path | None], float],
) -> tuple[str, dict[str, float]]:
    """Write final/: the exact base plus all cycles, rounded once to the export's dtype.

    After a quantized run, the base as quantized is used instead if its eval loss is clearly lower.
    Returns a note for the model card, and the eval losses that may differ from the logged one.
    """
    config, dtype = plan.config, _export_dtype(plan.config, manifest)
    is_exact = dtype == torch.float32 and config.dtype == "float32" and not config.quantize

    def write(tensor_named: Callable[[str], torch.Tensor]) -> Totals:
        if not (folder or config.fsdp):
            return Totals()
        return _write_export(weights, tensor_named, config, manifest, folder)

    exact = partial(weights.tensor, with_adapter=True)
    totals, notes, losses = write(exact), [str(dtype).removeprefix("torch.")], {}
    if len(plan.data.eval) and not is_exact:
        loss = losses["final_loss"] = loss_of(folder)
        if config.quantize and loss > (manifest.eval_loss or math.inf) + _REALLY_WORSE:
            say("final/ is worse than the quantized model was, so it is written from that instead")
            totals = write(weights.as_trained)
            if (as_trained := loss_of(folder)) < loss - _REALLY_WORSE:
                losses = {"final_loss": as_trained, "exact_base_loss": loss}
                notes.append(f"on the base as training saw it, quantized to {config.quantize}")
            else:
                say("that is no better, so final/ is written from the exact base again")
                totals = write(exact)
    remedy = "--export_dtype float32"
    if config.rounding != "stochastic":
        remedy = f"--rounding stochastic or {remedy}"
    if lines := totals.report(f"running again with --resume_from_checkpoint auto and {remedy}"):
        say(f"final/: {lines[-1]}")
    return "; ".join([*notes, *lines[-1:]]), losses


def _write_export(
    weights: ExactWeights,
    tensor_named: Callable[[str], torch.Tensor],
    config: Config,
    manifest: Manifest,
    folder: Path | None,
) -> Totals:
    dtype, stored = _export_dtype(config, manifest), {}
    if folder and manifest.base and dtype != torch.float32:
        with suppress(UserError):  # a run with dense checkpoints may have lost its base
            stored = map_weights(model_folder(manifest.base))
    # A 16-bit model may keep its sensitive tensors, such as a router's bias, in float32.
    fp32 = {n for n, t in stored.items() if t.dtype == torch.float32 and not config.export_dtype}
    before = {} if method_named(config.method).grow else stored  # growing renumbers blocks
    rounding = config.rounding or "nearest"
    model, layout = weights.model, weights.layout
    return write_model(
        model, weights.base_files, layout, tensor_named, folder, dtype, fp32, rounding, before
    )


def _write_closest(saved: Any, config: Config, folder: Path, device: torch.device) -> str:
    """Write the closest adapter of --adapter_rank to `saved`, like merge_lora.py --to_peft."""
    base = pretrained_base(saved) if saved.is_dense else saved.base
    live = read_peft(saved.adapter, mapped=True) if saved.adapter else None
    rank = config.adapter_rank or 0
    adapter, report = closest(live, saved, base, rank, config.trust_remote_code, device)
    adapter.config |= base_entries(base)
    write_peft(adapter, folder)
    say(f"adapter/: {report}")
    return report


def _export_dtype(config: Config, manifest: Manifest) -> torch.dtype:
    return getattr(torch, config.export_dtype or manifest.base_dtype)
