"""Making a run's plan: reading the model's config, the tokenizer and the data."""

import copy
from dataclasses import replace
from pathlib import Path

from transformers import PreTrainedConfig, PreTrainedTokenizerBase

from relora.config import Config
from relora.data.eval_split.trained import TrainedRecords
from relora.data.prepare import Data, prepare_data
from relora.data.prompts import Prompt, choose_prompts
from relora.data.tokens.new_tokens import extend_tokenizer
from relora.data.tokens.tokenizer import find_chat_templates, load_tokenizer, require_end_token
from relora.distributed.mesh import check_layout
from relora.fast.kernels import set_attention
from relora.formats.base_files import BaseFiles
from relora.formats.model_config import read_trained_config
from relora.formats.run_folder import Checkpoint
from relora.formats.saved_model import SavedModel
from relora.formats.side_files import GENERATION_CONFIG, stop_ids
from relora.formats.transformers_model import build_empty_model, read_model_config
from relora.formats.vocabulary import grow_vocabulary, vocabulary_size
from relora.methods.table import method_named
from relora.run.cli.validate import check_length, check_ranks_agree
from relora.run.hub_commits import at_commit, model_name
from relora.run.model.vocabulary import plan_new_tokens
from relora.run.options import resolve_options, schedule_of
from relora.run.plan import Plan, with_end_tokens
from relora.util.errors import UserError, explain_out_of_memory
from relora.util.hub import model_folder, read_json

_TOKENIZER_FILES = ("tokenizer.json", "tokenizer_config.json", "tokenizer.model", "vocab.json")


@explain_out_of_memory("preparing the data")
def make_plan(
    given: Config,
    source: SavedModel | None,
    checkpoint: Checkpoint | None,
    processes: int,
    trained_before: TrainedRecords | None = None,
    by_position: bool = False,
) -> Plan:
    """Read the model's config, prepare the tokenizer and the data, and resolve the defaults.

    `trained_before` and `by_position` are as in `prepare_data`.
    """
    model_files = _model_files(given, source)
    adapter = source.adapter if source else None
    changes = read_trained_config(adapter) if adapter else None
    model_config = read_model_config(model_files, given.trust_remote_code, changes)
    text_config = model_config.get_text_config()
    positions = _context_length(given, text_config)

    folder = _tokenizer_folder(given, source, checkpoint, model_files)
    vocab_size = text_config.vocab_size
    tokenizer = load_tokenizer(given, folder, vocab_size, given.trust_remote_code, model_config)
    template_folders = (
        [adapter, folder, model_files] if source and not given.tokenizer else [folder]
    )
    tokenizer.chat_template = find_chat_templates(template_folders) or tokenizer.chat_template
    is_saved = checkpoint and folder == checkpoint.folder
    settled = checkpoint.manifest.options.get("special_tokens") if checkpoint and is_saved else None
    added = extend_tokenizer(tokenizer, given, settled or [])
    stops = _stop_ids([adapter, model_files], text_config) if source else []
    require_end_token(tokenizer, stops)
    if source is None:
        text_config.bos_token_id = tokenizer.bos_token_id
        text_config.eos_token_id = tokenizer.eos_token_id
        text_config.pad_token_id = None  # or that token's embedding would never be trained

    # Check the options against the model now, since tokenizing may take a long time.
    model = build_empty_model(model_config, given.trust_remote_code)
    new_tokens = plan_new_tokens(model, tokenizer, added, source, checkpoint, given.vocab_multiple)
    grow_vocabulary(model, new_tokens.grown_to or 0)
    vocab_size = vocabulary_size(model)
    needs_gpu = "flash" in str(given.attn_implementation) or "/" in str(given.attn_implementation)
    if given.attn_implementation and not (given.dry_run and needs_gpu):
        set_attention(copy.deepcopy(model), given.attn_implementation)
    if not given.eval_only:
        method_named(given.method).select(model, given)
        check_ranks_agree(given, model, processes)
    if processes > 1:
        check_layout(model, given)
    checkpoints = given.gradient_checkpointing or given.activation_offloading
    if checkpoints and not model.supports_gradient_checkpointing:
        raise UserError(f"{type(model).__name__} does not support --gradient_checkpointing.")

    sequences_needed = 0 if given.eval_only else None
    resumed = checkpoint.manifest if checkpoint else None
    if resumed and given.warm_start_from and resumed.step == given.warm_start_steps:
        resumed = None  # it is another run's
    # Knowing the length turns streaming on for a large dataset, and a resume must not do that.
    may_stream = not resumed or resumed.is_streamed is not False
    if given.max_steps and may_stream and not given.eval_only:
        sequences_needed = given.max_steps * given.global_batch_size(processes)

    def prepare(options: Config, trained: TrainedRecords | None) -> Data:
        return prepare_data(
            options, tokenizer, vocab_size, sequences_needed, stops, positions, trained, by_position
        )

    data = prepare(given, trained_before)
    if not len(data.eval) and (given.eval_only or not checkpoint):
        raise UserError(
            "the model was trained on every record of the eval set, so its loss would mean "
            "nothing. Give other data as --eval_dataset."
        )
    stops = with_end_tokens(given, tokenizer, data, stops)
    prompts = []
    if given.eval_generations:
        marked = data
        if given.train_on_prompts:  # then the labels do not show where a response starts
            trained = trained_before if given.eval_only else data.trained_records()
            marked = prepare(replace(given, train_on_prompts=False), trained)
        prompts = _held_out_prompts(given, tokenizer, marked, stops)

    steps_done = checkpoint.manifest.step if checkpoint else 0
    config = resolve_options(given, model, data, processes, steps_done, source)
    schedule = schedule_of(config, config.max_steps or 0)
    if not config.eval_only:
        check_length(config, schedule, bool(resumed))
    config_file = model_files / "config.json" if model_files.is_dir() else model_files
    base_files = BaseFiles(read_json(config_file))
    return Plan(
        config,
        given,
        source,
        checkpoint,
        model,
        base_files,
        tokenizer,
        data,
        schedule,
        new_tokens,
        stops,
        prompts,
    )


def shape_file(config: Config) -> Path:
    """The file or folder that --model_config names."""
    name = str(config.model_config)
    if Path(name).is_file():
        return Path(name)
    return model_folder(at_commit(model_name(config), config), weights=False)


def _model_files(config: Config, source: SavedModel | None) -> Path:
    return model_folder(source.base, weights=False) if source else shape_file(config)


def _stop_ids(folders: list[Path | None], text_config: PreTrainedConfig) -> list[int]:
    """Return the token ids that end `generate`, from the first folder that lists any."""
    for folder in filter(None, folders):
        generation = folder / GENERATION_CONFIG
        if generation.is_file() and (stops := stop_ids(read_json(generation))):
            return stops
    return stop_ids(vars(text_config))


def _held_out_prompts(
    config: Config, tokenizer: PreTrainedTokenizerBase, data: Data, stop_ids: list[int]
) -> list[Prompt]:
    start_tokens = len(tokenizer("").input_ids)
    prompts = choose_prompts(data.eval, config.eval_generations or 0, stop_ids, start_tokens)
    if not prompts:
        raise UserError(
            "--eval_generations needs instructions or chats, and no held-out record has a prompt "
            "and a response that ends within --max_length. For plain text, use --sample_prompt."
        )
    return prompts


def _context_length(config: Config, text_config: object) -> int | None:
    """Return the model's context length. --max_length may exceed it only with rotary embeddings."""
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
    """Return the folder to load the tokenizer from, or None to train one on the data."""
    if checkpoint and config.tokenizer in (None, checkpoint.manifest.options["tokenizer"]):
        return checkpoint.folder
    if config.tokenizer:
        return model_folder(at_commit(config.tokenizer, config), weights=False)
    for folder in filter(None, [source.adapter if source else None, model_files]):
        if any((folder / name).is_file() for name in _TOKENIZER_FILES):
            return folder
    return model_files if source else None
