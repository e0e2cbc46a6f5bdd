"""Everything about a run that can be settled before any weights load."""

import math
from dataclasses import dataclass, replace

from torch import Tensor
from transformers import PreTrainedModel, PreTrainedTokenizerBase

from relora.config import Config
from relora.data.batches import StepBatch, step_batch
from relora.data.encode import USUAL_LENGTH
from relora.data.prepare import Data
from relora.data.prompts import Prompt
from relora.distributed.sequence_parallel import part_of_sequences
from relora.formats.base_files import BaseFiles
from relora.formats.run_folder import Checkpoint
from relora.formats.saved_model import SavedModel, checkpoint_model
from relora.methods.table import FULL_RANK, Method, method_named
from relora.run.memory.peaks import plans_for_cpu
from relora.run.model.vocabulary import NewTokens
from relora.schedule import Schedule


@dataclass(frozen=True)
class Phase:
    """The steps from `start` to `end` that use one method: the warm start, or the rest."""

    method: Method
    start: int
    end: int
    optim: str = ""


@dataclass(frozen=True)
class Plan:
    config: Config  # with every default resolved
    given: Config  # as the user gave it
    source: SavedModel | None  # the first weights to load; None for a random init
    checkpoint: Checkpoint | None  # the one to resume from, or another run's warm start
    empty_model: PreTrainedModel  # on the meta device
    base_files: BaseFiles  # the original config.json, whose keys a random init's export keeps
    tokenizer: PreTrainedTokenizerBase
    data: Data
    schedule: Schedule
    new_tokens: NewTokens
    stop_ids: list[int]  # the tokens that end an answer
    prompts: list[Prompt]  # for --eval_generations

    @property
    def phases(self) -> list[Phase]:
        config, end = self.config, self.schedule.max_steps
        switch = min(config.warm_start_steps, end)  # a resume may end the run in its warm start
        warm_start = Phase(FULL_RANK, 0, switch, config.optimizers[0])
        main = Phase(method_named(config.method), switch, end, config.optim)
        return [phase for phase in (warm_start, main) if phase.start < phase.end]

    @property
    def steps_done(self) -> int:
        return self.checkpoint.manifest.step if self.checkpoint else 0

    @property
    def saved_max_steps(self) -> int:
        """--max_steps when the checkpoint was saved. It may have been changed since."""
        options = self.checkpoint.manifest.options if self.checkpoint else vars(self.config)
        return options["max_steps"]

    @property
    def tokens_per_step(self) -> float:
        """The average over the data, for all processes together."""
        train = self.data.train
        return (self.config.total_batch_size or 1) * train.count_all()[0] / len(train)

    @property
    def widths(self) -> list[int]:
        """The lengths to pad to: at most 16, as GPU attention is planned again for each shape."""
        if plans_for_cpu(self.config):
            return []
        step = 64 * math.ceil(self.data.longest / (16 * 64))
        return [*range(step, self.data.longest, step), self.data.longest]

    @property
    def max_tokens(self) -> int | None:
        """A micro-batch's token limit. Without --max_length, long examples get smaller batches."""
        if self.config.max_length:
            return None
        return self.config.per_device_train_batch_size * USUAL_LENGTH

    def phases_left(self, step: int) -> list[Phase]:
        """Return the unfinished phases. The last one is always included, since it exports."""
        return [phase for phase in self.phases if step < phase.end or phase == self.phases[-1]]

    def weights_at(self, checkpoint: Checkpoint | None) -> SavedModel | None:
        if checkpoint is None or checkpoint == self.checkpoint:
            return self.source  # unlike the checkpoint, it has the base model's current path
        return self.on_current_base(checkpoint_model(checkpoint))

    def on_current_base(self, saved: SavedModel) -> SavedModel:
        """A checkpoint names the base model by the path that it had then, and it may have moved."""
        return replace(saved, base=self.source.base) if saved.fingerprint and self.source else saved

    def starting_from(self, source: SavedModel | None, checkpoint: Checkpoint | None) -> "Plan":
        """The plan for loading weights that this run has saved, which have its new tokens."""
        rows = self.new_tokens.grown_to or self.new_tokens.saved_rows
        new_tokens = replace(self.new_tokens, unstarted=[], saved_rows=rows)
        given = replace(self.given, learning_rate=self.config.learning_rate)  # it is settled
        return replace(
            self, given=given, source=source, checkpoint=checkpoint, new_tokens=new_tokens
        )

    def evaluates_at(self, step: int) -> bool:
        config, is_due = self.config, self.schedule.is_due
        ranks_checkpoint = config.keep_best_checkpoint and is_due(step, config.save_steps)
        is_asked_for = step == 0 or is_due(step, config.eval_steps) or ranks_checkpoint
        return is_asked_for and len(self.data.eval) > 0

    def batch(self, step: int, rank: int, world_size: int, size: int | None = None) -> StepBatch:
        """Return this rank's part of a step's batch, or of a single batch of `size` sequences."""
        config = self.config
        batch = step_batch(
            self.data.train,
            step,
            seed=config.seed,
            batch_size=size or config.global_batch_size(world_size),
            micro_batch_size=size or config.per_device_train_batch_size,
            rank=rank // config.model_parallel_size,
            world_size=config.data_parallel_size(world_size),
            widths=self.widths,
            max_tokens=None if size else self.max_tokens,
        )
        parts = [self.own_tokens(micro_batch, rank) for micro_batch in batch.micro_batches]
        # Tensor-parallel ranks compute the same loss, so the sum over ranks counts it repeatedly.
        return StepBatch(parts, batch.targets * config.tensor_parallel_size, batch.tokens)

    def own_tokens(self, micro_batch: dict[str, Tensor], rank: int) -> dict[str, Tensor]:
        parts = self.config.sequence_parallel_size
        part = rank // self.config.tensor_parallel_size % parts
        return part_of_sequences(micro_batch, part, parts) if parts > 1 else micro_batch


def with_end_tokens(
    config: Config, tokenizer: PreTrainedTokenizerBase, data: Data, stop_ids: list[int]
) -> list[int]:
    """Return a model's `stop_ids`, and the tokens that end this run's documents and responses."""
    if config.tokenizer:  # the model's stop ids may be ordinary words in another tokenizer
        stop_ids = [token for token in stop_ids if token in tokenizer.added_tokens_decoder]
    ends = filter(None, [tokenizer.eos_token, data.end_token])
    return list(dict.fromkeys([*stop_ids, *map(tokenizer.convert_tokens_to_ids, ends)]))
