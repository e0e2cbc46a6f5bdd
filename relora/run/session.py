"""A run's beginning and end: every check before the first step, and the exports after the last."""

import json
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

import torch
import transformers
from accelerate import Accelerator

from relora.config import Config
from relora.distributed import on_main, start_job
from relora.errors import explain_out_of_memory, warn
from relora.export import write_adapter, write_model
from relora.hub import holds_weights
from relora.methods.table import EVALUATION
from relora.metrics import append_row, check_trackers, evaluation_row
from relora.run.chores import Run
from relora.run.folder import (
    CONFIG,
    METRICS,
    check_folder_is_free,
    check_folder_is_not_foreign,
    check_is_same_attempt,
    locked,
)
from relora.run.learner import Learner, held_out_loss, prepare_loss
from relora.run.loading import load_weights
from relora.run.ownership import holds_own_metrics, is_finished, record_finish
from relora.run.plan import Phase, Plan, make_plan
from relora.run.results import export_dtype, sample, write_final
from relora.run.resume import find_start, first_manifest
from relora.run.summary import memory_table, summarise, warn_if_too_large
from relora.saved import SavedModel
from relora.terminal import say


@contextmanager
def open_run(config: Config) -> Iterator[Run | None]:
    """Yields None where there is nothing to train: after --dry_run or --eval_only."""
    transformers.logging.disable_progress_bar()
    with start_job(config) as (accelerator, config), ExitStack() as cleanup:
        check_trackers(config)
        if not config.eval_only:
            on_main(accelerator, lambda: check_folder_is_not_foreign(config))
        if not config.dry_run and not config.eval_only:
            folder = Path(str(config.output_dir))
            on_main(accelerator, lambda: cleanup.enter_context(locked(folder)))
        source, checkpoint = on_main(accelerator, lambda: find_start(config))
        if not config.eval_only:
            on_main(accelerator, lambda: check_folder_is_free(config, checkpoint))
        plan = make_plan(config, source, checkpoint, accelerator.num_processes)

        if config.eval_only:
            _evaluate_only(plan, source, checkpoint.manifest.step if checkpoint else 0, accelerator)
            yield None
            return
        summary = summarise(plan, accelerator.num_processes, accelerator.device.type)
        if config.dry_run:
            say(summary, "", memory_table(plan), "", plan.data.examples(plan.tokenizer))
            yield None
            return
        state = on_main(accelerator, lambda: first_manifest(plan, source, checkpoint))
        if checkpoint is None:
            on_main(accelerator, lambda: check_is_same_attempt(plan.config))
        else:
            summary += f"\ngoing on from: {checkpoint.folder}, after step {state.step}"
        say(summary)
        if on_main(accelerator, lambda: is_finished(folder, state)):
            say("The run is finished, and nothing is changed.")
            if accelerator.is_main_process:
                say(_closing_words(plan, accelerator))
            yield None
            return
        warn_if_too_large(plan, accelerator)
        cleanup.enter_context(explain_out_of_memory("training"))
        yield Run(plan, accelerator, state, source, checkpoint, cleanup)


@explain_out_of_memory("exporting the model")
def finish(run: Run, learner: Learner) -> None:
    config, state, weights = run.config, run.state, learner.weights
    dtype = export_dtype(config, state)
    if weights.keep_cycles:
        with run.writing(run.folder / "adapter") as folder:
            if folder or config.fsdp:
                write_adapter(weights, str(state.base), folder)
    with run.writing(run.folder / "final") as folder:
        if folder or config.fsdp:
            write_final(weights, config, state, folder)
    if learner.average:
        with run.writing(run.folder / "ema") as folder:
            if folder or config.fsdp:
                write_model(weights.model, weights.layout, learner.average.tensor, folder, dtype)
    learner.optimizer.state.clear()  # room for the model that is loaded next
    if not config.fsdp:
        learner.optimizer.param_groups.clear()
        learner.model.to("meta")
    if learner.average:
        loss = _evaluate_saved(run.plan, SavedModel(str(run.folder / "ema")), run.accelerator)
        row = evaluation_row(state.step, loss)
        run.log({key.replace("eval_", "ema_"): value for key, value in row.items()})
        run.say(f"moving average, in {run.folder / 'ema'}: perplexity {row['eval_perplexity']:.2f}")
    if run.accelerator.is_main_process:
        record_finish(run.folder, state)
        run.say(_closing_words(run.plan, run.accelerator))


def _closing_words(plan: Plan, accelerator: Accelerator) -> str:
    config, folder = plan.config, Path(str(plan.config.output_dir))
    final = folder / "final"
    rows = map(json.loads, (folder / METRICS).read_text("utf-8").splitlines())
    values = [row["eval_perplexity"] or torch.nan for row in rows if "eval_loss" in row]
    lines = [f"\nHeld-out perplexity: {values[0]:.2f} before, {values[-1]:.2f} after."]
    if config.sample_prompt:
        may_not_fit = config.fsdp or config.quantize
        device = torch.device("cpu") if may_not_fit else accelerator.device
        text = sample(final, plan.tokenizer, config, device)
        lines.append(f"A sample:\n\n{text}\n")
    lines.append(f"The model is in {final}")
    if holds_weights(folder / "adapter"):
        lines.append(f"The whole run as one PEFT adapter is in {folder / 'adapter'}")
    return "\n".join(lines)


def _evaluate_only(
    plan: Plan, source: SavedModel | None, step: int, accelerator: Accelerator
) -> None:
    config = plan.config
    if source and source.fingerprint:
        on_main(accelerator, source.checked_fingerprint)
    row = evaluation_row(step, _evaluate_saved(plan, source, accelerator))
    say(plan.data.summary()[-1], json.dumps(row))
    folder = Path(str(config.output_dir))
    if accelerator.is_main_process and config.output_dir and not (folder / CONFIG).exists():
        if (folder / METRICS).exists() and not holds_own_metrics(folder, None):
            warn(f"{folder / METRICS} was not written by a run, so the result is not added to it.")
            return
        folder.mkdir(parents=True, exist_ok=True)
        append_row(folder / METRICS, row)


def _evaluate_saved(plan: Plan, source: SavedModel | None, accelerator: Accelerator) -> float:
    weights, _ = load_weights(plan, Phase(EVALUATION, 0, 0), source, False, accelerator)
    return held_out_loss(plan, prepare_loss(plan, weights.model, accelerator), accelerator)
