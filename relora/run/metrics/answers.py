"""--eval_generations: the model's answers to held-out prompts, and whether they are right."""

import json
import math
import re
from collections.abc import Iterable
from pathlib import Path
from typing import Any, NamedTuple

from accelerate import Accelerator
from accelerate.utils import gather_object

from relora.config import Config
from relora.distributed.processes import sum_over_ranks
from relora.run.checkpoint.stopping import StopRequests
from relora.run.metrics.generate import generate, padding_changes_logits
from relora.run.plan import Plan
from relora.util.errors import explain_out_of_memory, warn
from relora.util.files import explain_full_disk
from relora.util.heartbeat import with_heartbeat

_MIN_NEW_TOKENS = 32
_MIN_BATCH_TOKENS = 1024
_SHOWN_CHARACTERS = 400


class Answer(NamedTuple):
    """One line of generations.jsonl."""

    step: int
    prompt: str
    reference: str
    answer: str
    correct: bool
    stopped: bool  # false if the answer was cut at the limit on new tokens


def is_correct(answer: str, reference: str, config: Config) -> bool:
    """Score one answer. Edit this function to score another way."""
    if not config.answer_pattern:
        return answer.strip() == reference.strip()
    expected = _last_match(config.answer_pattern, reference) or (reference.strip(),)
    return _last_match(config.answer_pattern, answer) == expected


def accuracy(answers: list[Answer]) -> float:
    return sum(answer.correct for answer in answers) / len(answers)


def max_new_tokens(plan: Plan) -> int:
    longest = max(len(prompt.reference_ids) for prompt in plan.prompts)
    return plan.config.eval_max_new_tokens or max(2 * longest, _MIN_NEW_TOKENS)


@explain_out_of_memory("generating answers")
def answer_prompts(
    model: Any, plan: Plan, accelerator: Accelerator, step: int, stop: StopRequests
) -> list[Answer]:
    """Answer the plan's prompts greedily. The processes share the work, and all get the result."""
    config, limit, batches = plan.config, max_new_tokens(plan), _batches(plan)
    cannot_pad = padding_changes_logits(model, plan.prompts[0].input_ids, plan)
    if sum_over_ranks(accelerator, cannot_pad)[0]:
        batches = [[index] for batch in batches for index in batch]
    rank = accelerator.process_index // config.model_parallel_size
    world_size = config.data_parallel_size(accelerator.num_processes)
    generated: dict[int, list[int]] = {}
    # FSDP needs as many batches on each process, so the last turn may repeat a batch.
    for turn in with_heartbeat(range(math.ceil(len(batches) / world_size)), "generating"):
        stop.check(turn + 1)
        batch = batches[min(turn * world_size + rank, len(batches) - 1)]
        prompts = [plan.prompts[index].input_ids for index in batch]
        tokens = generate(model, prompts, plan, limit, lambda: bool(stop.signals))
        generated.update(zip(batch, tokens, strict=True))
    stop.share(*sum_over_ranks(accelerator, len(stop.signals)))
    stop.check(1)  # a signal has cut the answers short
    generated = dict(gather_object(list(generated.items())))

    answers = []
    for index, (prompt_ids, reference_ids) in enumerate(plan.prompts):
        stopped = generated[index][-1] in plan.stop_ids
        answer_ids = generated[index][:-1] if stopped else generated[index]
        prompt, reference, answer = map(
            plan.tokenizer.decode, (prompt_ids, reference_ids, answer_ids)
        )
        correct = bool(is_correct(answer, reference, config))
        answers.append(Answer(step, prompt, reference, answer, correct, stopped))
    return answers


def describe_prompts(plan: Plan) -> list[str]:
    """The summary's line. Also warns of references that --answer_pattern does not match."""
    if not plan.prompts:
        return []
    pattern, count = plan.config.answer_pattern, len(plan.prompts)
    references = (plan.tokenizer.decode(prompt.reference_ids) for prompt in plan.prompts)
    if unmatched := pattern and sum(not re.search(pattern, text) for text in references):
        warn(
            f"--answer_pattern matches nothing in {unmatched} of {count} references, "
            "so what it finds in an answer is compared with the whole reference."
        )
    fewer = " (all that are held out)" if count < (plan.config.eval_generations or 0) else ""
    return [f"generations: {count:,} prompts{fewer}, up to {max_new_tokens(plan):,} new tokens"]


def show_answers(answers: list[Answer]) -> list[str]:
    """Two answers for the terminal: a right and a wrong one, if there are both."""
    first = answers[0]
    others = sorted(answers[1:], key=lambda answer: answer.correct == first.correct)
    lines = []
    for answer in [first, *others[:1]]:
        verdict = "right" if answer.correct else "wrong"
        cut = "" if answer.stopped else ", cut at --eval_max_new_tokens"
        lines += [
            f"--- prompt\n{_shortened(answer.prompt)}",
            f"--- reference\n{_shortened(answer.reference)}",
            f"--- answer ({verdict}{cut})\n{_shortened(answer.answer)}\n",
        ]
    return lines


def append_answers(path: Path, answers: Iterable[Answer]) -> None:
    lines = [json.dumps(answer._asdict(), ensure_ascii=False) + "\n" for answer in answers]
    with explain_full_disk(path), path.open("a", encoding="utf-8") as file:
        file.write("".join(lines))


def read_answers(path: Path, step: int, config: Config) -> list[Answer]:
    """A step's answers. They are scored anew, since a resume may change --answer_pattern."""
    with path.open(encoding="utf-8") as file:
        answers = [Answer(**row) for row in map(json.loads, file) if row["step"] == step]
    return [a._replace(correct=bool(is_correct(a.answer, a.reference, config))) for a in answers]


def _last_match(pattern: str, text: str) -> tuple[str, ...] | None:
    """The groups of the last match, or the whole match if the pattern has no group."""
    matches = [match.groups("") or (match[0],) for match in re.finditer(pattern, text)]
    return tuple(group.strip() for group in matches[-1]) if matches else None


def _batches(plan: Plan) -> list[list[int]]:
    """Group the prompts by length. A batch's cache holds about a micro-batch's number of tokens."""
    budget = plan.config.per_device_train_batch_size * plan.data.longest
    budget = max(min(budget, plan.max_tokens or budget), _MIN_BATCH_TOKENS)
    new_tokens = max_new_tokens(plan)
    lengths = [len(prompt.input_ids) + new_tokens for prompt in plan.prompts]
    by_length = sorted(range(len(lengths)), key=lambda index: -lengths[index])
    batches, start = [], 0
    while start < len(by_length):
        size = max(1, budget // lengths[by_length[start]])
        batches.append(by_length[start : start + size])
        start += size
    return batches


def _shortened(text: str) -> str:
    text, half = text.strip(), _SHOWN_CHARACTERS // 2
    return text if len(text) <= _SHOWN_CHARACTERS else f"{text[:half]} [...] {text[-half:]}"
