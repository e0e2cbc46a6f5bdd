"""Everything about a run that can be settled before any weights load."""

import copy
import dataclasses
import math
from dataclasses import dataclass
from pathlib import Path

from transformers import PreTrainedConfig, PreTrainedModel, PreTrainedTokenizerBase

from relora.config import Config
from relora.data.batches import StepBatch, step_batch
from relora.data.encode import USUAL_LENGTH
from relora.data.held_out import Parts
from relora.data.prepare import Data, prepare_data
from relora.data.tokenizer import load_tokenizer, require_end_token
from relora.fast.kernels import set_attention
from relora.formats.base_files import BaseFiles
from relora.formats.model_config import read_beside
from relora.formats.run_folder import Checkpoint, SavedModel
from relora.formats.side_files import GENERATION_CONFIG, stop_ids
from relora.formats.transformers_model import outline, read_model_config
from relora.methods.llamapro import default_block_count
from relora.methods.table import FULL_RANK, Method, ignored_options, method_named
from relora.run.checks import check_length
from relora.run.device import runs_on_cpu
from relora.schedule import Schedule, fitting_cycle, rewarmup_steps
from relora.util.errors import UserError, explain_out_of_memory
from relora.util.hub import at_revision, model_folder, read_json
from relora.util.textfile import read_text
from relora.weights.placement import Storage

_TOKENIZER_FILES = ("tokenizer.json", "tokenizer_config.json", "tokenizer.model", "vocab.json")


@dataclass(frozen=True)
class Phase:
    method: Method
    start: int
    end: int


@dataclass(frozen=True)
class Plan:
    config: Config  # with every default resolved
    empty_model: PreTrainedModel
    base_files: BaseFiles  # of a random init, whose export keeps the keys of its config
    tokenizer: PreTrainedTokenizerBase
    data: Data
    schedule: Schedule
    is_grown: bool  # whether the model already has the blocks that the method adds
    length_is_in_epochs: bool

    @property
    def phases(self) -> list[Phase]:
        switch = self.config.warm_start_steps
        main = Phase(method_named(self.config.method), switch, self.schedule.max_steps)
        return [Phase(FULL_RANK, 0, switch), main] if switch else [main]

    @property
    def widths(self) -> list[int]:
        """At most 16, since a GPU's attention makes a plan for each new shape. A CPU pads less."""
        if runs_on_cpu():
            return []
        longest = self.data.longest
        step = 64 * math.ceil(longest / (16 * 64))
        return [*range(step, longest, step), longest]

    @property
    def max_tokens(self) -> int | None:
        """Of a pass. With no --max_length, long examples go in smaller micro-batches."""
        if self.config.max_length:
            return None
        return self.config.per_device_train_batch_size * USUAL_LENGTH

    def phases_left(self, step: int) -> list[Phase]:
        """The last is always among them, since it ends in the exports."""
        return [phase for phase in self.phases if step < phase.end or phase == self.phases[-1]]

    def batch(self, step: int, rank: int, world_size: int) -> StepBatch:
        return step_batch(
            self.data.train,
            step,
            seed=self.config.seed,
            batch_size=self.config.total_batch_size or 1,
            micro_batch_size=self.config.per_device_train_batch_size,
            rank=rank,
            world_size=world_size,
            widths=self.widths,
            max_tokens=self.max_tokens,
        )


@explain_out_of_memory("preparing the data")
def make_plan(
    config: Config,
    source: SavedModel | None,
    checkpoint: Checkpoint | None,
    world_size: int,
    trained_before: Parts | None = None,
) -> Plan:
    """`source` holds the first weights to load; None stands for a random init."""
    if source:
        model_files = model_folder(source.base, weights=False)
    elif Path(str(config.model_config)).is_file():
        model_files = Path(str(config.model_config))
    else:
        model_files = model_folder(
            at_revision(str(config.model_config), config.model_revision), weights=False
        )
    adapter = source.adapter if source else None
    changes = read_beside(adapter) if adapter else None
    model_config = read_model_config(model_files, config.trust_remote_code, changes)
    text_config = model_config.get_text_config()

    resumed = checkpoint.manifest.options if checkpoint and is_resumed(config, checkpoint) else {}
    one_pass = config.per_device_train_batch_size * world_size
    batch_size = config.total_batch_size or resumed.get("total_batch_size", one_pass)
    config = dataclasses.replace(
        config,
        total_batch_size=batch_size,
        max_length=config.max_length or resumed.get("max_length"),
        relora_steps=config.relora_steps or resumed.get("relora_steps"),
        rounding=config.rounding or resumed.get("rounding") or "stochastic",
    )

    positions = _positions(config, text_config)
    folder = _tokenizer_folder(config, source, checkpoint, model_files)
    tokenizer = load_tokenizer(
        config, folder, text_config.vocab_size, config.trust_remote_code, model_config
    )
    if adapter and not config.tokenizer and (template := adapter / "chat_template.jinja").is_file():
        tokenizer.chat_template = read_text(template)  # also where it lies there with no tokenizer
    stops = _stop_ids([adapter, model_files], text_config) if source else []
    require_end_token(tokenizer, stops)
    if source is None:
        text_config.bos_token_id = tokenizer.bos_token_id
        text_config.eos_token_id = tokenizer.eos_token_id
        text_config.pad_token_id = None  # or that token's embedding would never be trained
    empty_model = outline(model_config, config.trust_remote_code)
    if config.attn_implementation and not config.dry_run:
        set_attention(copy.deepcopy(empty_model), config.attn_implementation)  # before tokenising
    base_files = BaseFiles(
        read_json(model_files / "config.json" if model_files.is_dir() else model_files)
    )
    method = method_named(config.method)
    is_grown = bool(checkpoint and checkpoint.manifest.step > config.warm_start_steps)
    if method.grow and not config.llamapro_blocks:
        blocks = resumed.get("llamapro_blocks") or default_block_count(empty_model)
        config = dataclasses.replace(config, llamapro_blocks=blocks)
    if not config.eval_only:
        method.select(empty_model, config)  # fails sooner than tokenising

    rows_needed = 0 if config.eval_only else config.max_steps and config.max_steps * batch_size
    data = prepare_data(
        config, tokenizer, text_config.vocab_size, rows_needed, stops, positions, trained_before
    )
    rows = (config.num_train_epochs or 1) * len(data.train)
    max_steps = config.max_steps or math.ceil(rows / batch_size)
    in_epochs = config.max_steps is None
    if in_epochs and checkpoint and resumed:  # an earlier release may have made more rows
        max_steps = max(max_steps, checkpoint.manifest.step)
    config = _in_steps(config, max_steps, len(data.train) / batch_size)
    schedule = schedule_of(config, max_steps)
    if not config.eval_only:
        check_length(config, max_steps, len(schedule.restart_steps))
    return Plan(config, empty_model, base_files, tokenizer, data, schedule, is_grown, in_epochs)


def _in_steps(config: Config, max_steps: int, steps_an_epoch: float) -> Config:
    """The options that depend on the data's length, as the steps that they come to."""
    config = dataclasses.replace(config, max_steps=max_steps, num_train_epochs=None)
    if config.warmup_ratio is not None:
        steps = math.ceil(round(config.warmup_ratio * max_steps, 9))
        config.warmup_steps, config.warmup_ratio = min(steps, config.warmup_steps or steps), None
    if config.relora_steps is None and "relora_steps" not in ignored_options(config):
        dips = (config.relora_warmup_steps or 0) + config.relora_anneal_steps
        config.relora_steps = fitting_cycle(max_steps - config.warm_start_steps, dips)
    if not method_named(config.method).restarts:
        config.restart_init = "random"
    if config.evals_per_epoch:
        config.eval_steps = math.ceil(steps_an_epoch / config.evals_per_epoch)
    if config.saves_per_epoch:
        config.save_steps = math.ceil(steps_an_epoch / config.saves_per_epoch)
    return dataclasses.replace(config, evals_per_epoch=None, saves_per_epoch=None)


def _stop_ids(folders: list[Path | None], text_config: PreTrainedConfig) -> list[int]:
    """The tokens at which the model's `generate` ends, by the first folder that says."""
    for folder in filter(None, folders):
        generation = folder / GENERATION_CONFIG
        if generation.is_file() and (stops := stop_ids(read_json(generation))):
            return stops
    return stop_ids(vars(text_config))


def is_own(config: Config, checkpoint: Checkpoint) -> bool:
    return checkpoint.folder.resolve().parent == Path(str(config.output_dir)).resolve()


def is_resumed(config: Config, checkpoint: Checkpoint | None) -> bool:
    """False for a fresh start, and for one from another run's warm start."""
    if checkpoint is None or not config.warm_start_from:
        return checkpoint is not None
    return config.resume_from_checkpoint not in (None, "auto") or is_own(config, checkpoint)


def _positions(config: Config, text_config: object) -> int | None:
    """The longest row that the model was made for. Only rotary embeddings can go beyond it."""
    limit = getattr(text_config, "max_position_embeddings", None) or 0
    if limit <= 0:
        return None
    if (config.max_length or 0) > limit and not getattr(text_config, "rope_parameters", None):
        raise UserError(
            f"--max_length {config.max_length} is beyond the model's {limit} positions. Lower it."
        )
    return limit


def _tokenizer_folder(
    config: Config, source: SavedModel | None, checkpoint: Checkpoint | None, model_files: Path
) -> Path | None:
    """None asks for a tokenizer trained on the data."""
    if checkpoint and config.tokenizer in (None, checkpoint.manifest.options["tokenizer"]):
        return checkpoint.folder
    if config.tokenizer:
        return model_folder(config.tokenizer, weights=False)
    for folder in filter(None, [source.adapter if source else None, model_files]):
        if any((folder / name).is_file() for name in _TOKENIZER_FILES):
            return folder
    return model_files if source else None


def schedule_of(config: Config, max_steps: int) -> Schedule:
    method = method_named(config.method)
    dip = rewarmup_steps(config.relora_steps or 1, config.relora_warmup_steps)
    return Schedule(
        max_steps=max_steps,
        shape=config.lr_scheduler_type,
        warmup_steps=config.warmup_steps,
        decay_steps=config.decay_steps,
        min_lr_ratio=config.min_lr_ratio,
        warm_start_steps=config.warm_start_steps,
        relora_steps=config.relora_steps if method.restarts else None,
        relora_warmup_steps=0 if method.keeps_optimizer else dip,
        relora_anneal_steps=config.relora_anneal_steps,
        starts_anew=config.new_schedule_after_warm_start and not method.keeps_optimizer,
    )


def storage_of(config: Config) -> Storage:
    return Storage(config.dtype or "float32", config.quantize, config.double_quantization)
