"""What follows a run's exports: the last report, the upload and the sample."""

import math
from pathlib import Path
from typing import Any

from accelerate import Accelerator

from relora.config import Config
from relora.distributed.processes import on_main
from relora.formats.run_folder import GENERATIONS, METRICS, numbered_checkpoints
from relora.run.default_rates import RATES
from relora.run.export.sample import load_result, sample
from relora.run.metrics.answers import read_answers, show_answers
from relora.run.metrics.best import Evaluations, evaluations_in, ranked_steps, read_metrics, score
from relora.run.plan import Plan
from relora.run.publish import upload
from relora.schedule import default_cycle
from relora.util.errors import warn
from relora.util.hub import holds_weights
from relora.util.terminal import say

_CLEARLY_HIGHER_LOSS = 0.01  # in nats per token, which is 1% of perplexity


def report_result(plan: Plan, accelerator: Accelerator, is_new: bool = True) -> None:
    """Print what the run has achieved. The upload comes before the sample, which is less vital."""
    config, run = plan.config, Path(str(plan.config.output_dir))
    accelerator.free_memory()  # if DDP outlives its process group, freeing it can deadlock
    logged = on_main(accelerator, lambda: read_metrics(run / METRICS))
    evaluations, last_step = evaluations_in(logged), logged[-1]["step"]
    at_end = {key: v for line in logged if line["step"] == last_step for key, v in line.items()}
    step = at_end.get("exported_step", last_step)

    say("" if is_new else "\nThe run is finished, and nothing is changed.")
    if accelerator.is_main_process:
        say(*_answer_lines(config, evaluations, step), *_result_lines(plan, evaluations, at_end))
    if config.push_to_hub:
        folder, repo = run / config.hub_export, str(config.hub_model_id)
        say(f"uploading {folder}")
        on_main(accelerator, lambda: upload(folder, repo, config.hub_private_repo))
    if config.sample_prompt:
        say("\nloading the model for --sample_prompt")
        say(sample(load_result(plan, accelerator), plan), "")

    has_restarted = any(line.get("restarts") for line in logged)  # a fork may be off schedule
    can_restart = plan.phases_left(last_step - 1)[0].method.restarts
    if can_restart and not has_restarted and config.relora_steps != default_cycle():
        warn(
            f"the run ended at step {last_step}, before its first restart "
            f"(--relora_steps {config.relora_steps}), so it is plain LoRA."
        )
    if step in evaluations:
        if not config.exports_best:
            _warn_if_past_its_best(plan, evaluations, step)
        _warn_if_worse(config, evaluations, step)


def _result_lines(plan: Plan, evaluations: Evaluations, at_end: dict[str, Any]) -> list[str]:
    config, run, last_step = plan.config, Path(str(plan.config.output_dir)), at_end["step"]
    step, metric = at_end.get("exported_step", last_step), config.metric_for_best_model or "loss"
    lines = []
    if step in evaluations:
        before, after = (evaluations[n]["eval_perplexity"] or math.nan for n in (0, step))
        lines.append(f"Held-out perplexity: {before:.2f} before, {after:.2f} after.")
    if last_step < plan.schedule.max_steps:
        lines.append(
            f"The run ended early at step {last_step}, after {config.early_stopping_patience} "
            f"evaluation(s) without a better {metric}."
        )
    if config.exports_best:
        lines.append(f"The exports are of step {step}, the best saved one by its {metric}.")
    estimated = " (estimated from a sample)" if "sample_share" in at_end else ""
    for name, subject in {"final": "final/ itself, as it is stored", "ema": "ema/"}.items():
        if f"{name}_loss" in at_end:
            perplexity, loss = (at_end[f"{name}_{k}"] or math.nan for k in ("perplexity", "loss"))
            lines.append(f"{subject}: perplexity {perplexity:.2f}, loss {loss:.4f}{estimated}.")
    if "exact_base_loss" in at_end:
        lines.append(
            "The run has learnt to make up for the quantization, so final/ holds the base as "
            f"quantized. On the exact base, which adapter/ names, the loss is "
            f"{at_end['exact_base_loss'] or math.nan:.4f}."
        )
    lines.append(f"The model is in {run / 'final'}")
    if holds_weights(run / "adapter"):
        lines.append(f"The run as one PEFT adapter is in {run / 'adapter'}")
    return lines


def _answer_lines(config: Config, evaluations: Evaluations, step: int) -> list[str]:
    """Two of the exported step's answers, and the accuracy before and after."""
    path = Path(str(config.output_dir), GENERATIONS)
    steps = [n for n, evaluation in evaluations.items() if "eval_accuracy" in evaluation]
    if step not in steps or not path.is_file():
        return []
    scores = []
    for shown in dict.fromkeys([steps[0], step]):
        answers = read_answers(path, shown, config)
        right = sum(answer.correct for answer in answers)
        when = "after" if shown == step else f"at step {shown}" if shown else "before"
        scores.append(f"{right / len(answers):.1%} ({right} of {len(answers)}) {when}")
    return [*show_answers(answers), f"All answers are in {path}", f"Accuracy: {', '.join(scores)}."]


def _warn_if_past_its_best(plan: Plan, evaluations: Evaluations, step: int) -> None:
    margins = {"loss": _CLEARLY_HIGHER_LOSS}
    if plan.prompts:
        margins["accuracy"] = 0.5 / math.sqrt(len(plan.prompts))  # its largest standard error
    for metric, margin in margins.items():
        best = next(iter(ranked_steps(evaluations, plan.config, metric)), step)
        at_best, at_end = (score(evaluations[n], metric) for n in (best, step))
        if at_best > at_end + margin:
            flags = "--load_best_model_at_end"
            if metric != (plan.config.metric_for_best_model or "loss"):
                flags += f" --metric_for_best_model {metric}"
            how = f"It has no checkpoint, so train again with {flags}"
            is_warm_start = best == plan.config.warm_start_steps
            if is_warm_start or best in numbered_checkpoints(Path(str(plan.config.output_dir))):
                how = f"To export it, repeat the command with --resume_from_checkpoint auto {flags}"
            warn(
                f"step {best} had a better held-out {metric} than the exported step {step}: "
                f"{abs(at_best):.4f} against {abs(at_end):.4f}. {how}."
            )


def _warn_if_worse(config: Config, evaluations: Evaluations, step: int) -> None:
    before, after = (-score(evaluations[n], "loss") for n in (0, step))
    if after > before:
        # All are named, since a rate that is left out would follow --learning_rate.
        halves = [f"--{name} {rate / 2:g}" for name in RATES if (rate := getattr(config, name))]
        warn(
            f"training made the model worse: the held-out loss rose from {before:.4f} to "
            f"{after:.4f}. Try fewer epochs, or {' '.join(halves)}."
        )
