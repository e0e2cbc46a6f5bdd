"""What a finished run leaves: its exports, and a last report."""

import json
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
from relora.formats.run_folder import METRICS, Manifest
from relora.formats.streaming import Totals
from relora.formats.transformers_model import auto_class_for
from relora.formats.weight_files import map_weights
from relora.merge.closest import closest, pretrained_base
from relora.methods.table import method_named
from relora.run.checkpoint.own_files import record_finish
from relora.run.checkpoint.save import OutputFolder
from relora.run.checkpoint.state import TrainState
from relora.run.checkpoint.write_weights import write_adapter, write_model
from relora.run.default_rates import RATES
from relora.run.export.model_card import write_card
from relora.run.export.sample import sample
from relora.run.metrics.evaluate import export_losses, loss_if_different
from relora.run.metrics.logger import Monitor
from relora.run.metrics.measure import eval_metrics
from relora.run.plan import Plan
from relora.run.publish import upload
from relora.util.errors import UserError, explain_out_of_memory, warn
from relora.util.hub import base_entries, holds_weights, model_folder
from relora.util.terminal import say
from relora.weights.exact import ExactWeights

_REALLY_WORSE = 0.01  # in nats per token, which is 1% of perplexity


@explain_out_of_memory("exporting the model")
def export(
    state: TrainState,
    plan: Plan,
    output: OutputFolder,
    accelerator: Accelerator,
    monitor: Monitor,
) -> None:
    """Write final/, adapter/ and ema/. This clears the state of `state.optimizer`."""
    config, run = plan.config, output.path
    weights, progress = state.weights, state.progress
    manifest = output.manifest(progress)
    auto_class = auto_class_for(weights.model.config).__name__
    modes = [kwargs for kwargs, _ in plan.data.thinking_modes]
    state.optimizer.state.clear()  # frees memory for evaluating the exports

    output.save_trained_records()
    with output.writing(run / "final") as folder:
        note, losses = _write_final(weights, plan, manifest, folder, accelerator)
        if folder:
            write_card(folder, "transformers", auto_class, config, manifest, note, losses, modes)
    if "final_loss" in losses:
        perplexity = eval_metrics(progress.step, losses["final_loss"])["eval_perplexity"]
        monitor.log({"step": progress.step, **losses, "final_perplexity": perplexity})

    if weights.keep_cycles or config.adapter_rank:
        with output.writing(run / "adapter") as folder:
            note = "the whole run, exactly"
            if not config.adapter_rank and (folder or config.fsdp):
                write_adapter(weights, str(manifest.base), folder, to_resume=False)
            elif folder:
                saved = plan.weights_at(progress.checkpoint)
                note = _write_closest(saved, config, folder, accelerator.device)
            if folder:
                has_config = output.changes_config
                write_card(
                    folder, "peft", auto_class, config, manifest, note, losses, modes, has_config
                )

    if state.average:
        with output.writing(run / "ema") as folder:
            if folder or config.fsdp:
                _write_export(weights, state.average.tensor, config, manifest, folder)
        averaged = export_losses(run / "ema", weights.model, plan, accelerator)
        line = eval_metrics(progress.step, *averaged)
        monitor.log({key.replace("eval_", "ema_", 1): value for key, value in line.items()})
        monitor.say(f"moving average, in {run / 'ema'}: perplexity {line['eval_perplexity']:.2f}")
    if accelerator.is_main_process:
        record_finish(run, manifest)


def report_result(plan: Plan, accelerator: Accelerator, is_new: bool = True) -> None:
    """Print what the run has achieved, and upload it if asked."""
    config = plan.config
    if accelerator.is_main_process:
        _print_result(plan, accelerator.device, is_new)
    if config.push_to_hub:
        folder, repo = Path(str(config.output_dir), config.hub_export), str(config.hub_model_id)
        on_main(accelerator, lambda: upload(folder, repo, config.hub_private_repo))
    if accelerator.is_main_process:
        _warn_if_never_restarted(config)
        if len(plan.data.eval):
            _warn_if_worse(config)


def _read_metrics(config: Config) -> list[dict[str, Any]]:
    lines = Path(str(config.output_dir), METRICS).read_text("utf-8").splitlines()
    return list(map(json.loads, lines))


def _warn_if_never_restarted(config: Config) -> None:
    """Warn if ReLoRA never restarted. Checked at the end, as a fork may restart off schedule."""
    has_restarted = any(line.get("restarts") for line in _read_metrics(config))
    if method_named(config.method).restarts and not has_restarted:
        warn(
            f"the run ended at step {config.max_steps}, before its first restart "
            f"(--relora_steps {config.relora_steps}), so it is plain LoRA."
        )


def _warn_if_worse(config: Config) -> None:
    logged = _read_metrics(config)
    losses = [line["eval_loss"] for line in logged if "eval_loss" in line]
    before, after = (math.inf if loss is None else loss for loss in (losses[0], losses[-1]))
    if after > before:
        # All are named, since a rate that is left out would follow --learning_rate.
        halves = [f"--{name} {rate / 2:g}" for name in RATES if (rate := getattr(config, name))]
        warn(
            f"training made the model worse: the held-out loss rose from {before:.4f} to "
            f"{after:.4f}. Try fewer epochs, or {' '.join(halves)}."
        )


def _print_result(plan: Plan, device: torch.device, is_new: bool) -> None:
    config, run = plan.config, Path(str(plan.config.output_dir))
    logged = _read_metrics(config)
    values = [line["eval_perplexity"] or torch.nan for line in logged if "eval_loss" in line]
    say("" if is_new else "\nThe run is finished, and nothing is changed.")
    if len(plan.data.eval):
        say(f"Held-out perplexity: {values[0]:.2f} before, {values[-1]:.2f} after.")
    final = [line for line in logged if "eval_loss" in line or "final_loss" in line][-1]
    if "final_loss" in final:
        perplexity, loss = (final[f"final_{name}"] or torch.nan for name in ("perplexity", "loss"))
        say(f"final/ itself, as it is stored: perplexity {perplexity:.2f}, loss {loss:.4f}.")
    if "exact_base_loss" in final:
        say(
            "The run has learnt to make up for the quantization, so final/ holds the base as "
            f"quantized. On the exact base, which adapter/ names, the loss is "
            f"{final['exact_base_loss'] or torch.nan:.4f}."
        )
    if config.sample_prompt:
        say(sample(run / "final", plan, device), "")
    say(f"The model is in {run / 'final'}")
    if holds_weights(run / "adapter"):
        say(f"The run as one PEFT adapter is in {run / 'adapter'}")


def _write_final(
    weights: ExactWeights,
    plan: Plan,
    manifest: Manifest,
    folder: Path | None,
    accelerator: Accelerator,
) -> tuple[str, dict[str, float]]:
    """Write final/: the exact base plus all cycles, rounded once to the export's dtype.

    After a quantized run, the base as quantized is used instead if its eval loss is clearly lower.
    Returns a note for the model card, and the eval losses that may differ from the logged one.
    """
    config, dtype = plan.config, _export_dtype(plan.config, manifest)
    is_exact = dtype == torch.float32 and config.dtype == "float32" and not config.quantize

    def write(tensor_named: Callable[[str], torch.Tensor]) -> tuple[Totals, float | None]:
        totals = Totals()
        if folder or config.fsdp:
            totals = _write_export(weights, tensor_named, config, manifest, folder)
        if is_exact:
            return totals, None
        written = Path(on_main(accelerator, lambda: str(folder)))
        return totals, loss_if_different(written, weights.model, plan, accelerator)

    exact = partial(weights.tensor, with_adapter=True)
    totals, loss = write(exact)
    notes = [str(dtype).removeprefix("torch.")]
    losses = {} if loss is None else {"final_loss": loss}
    if config.quantize and loss and loss > (manifest.eval_loss or math.inf) + _REALLY_WORSE:
        totals, as_trained = write(weights.as_trained)
        if as_trained is not None and as_trained < loss - _REALLY_WORSE:
            losses = {"final_loss": as_trained, "exact_base_loss": loss}
            notes.append(f"on the base as training saw it, quantized to {config.quantize}")
        else:  # the export's own rounding was the cause
            totals, _ = write(exact)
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
