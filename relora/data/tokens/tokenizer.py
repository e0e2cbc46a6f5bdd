"""Loading a tokenizer, or training one for a model that has none."""

from collections.abc import Iterator
from pathlib import Path

from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers
from transformers import PreTrainedConfig, PreTrainedTokenizerBase, PreTrainedTokenizerFast

from relora.data.files.sources import Source, open_sources, read_sources
from relora.data.options import DataOptions
from relora.data.records.parse import Chat, Text
from relora.data.tokens.cache import cached, options_key
from relora.formats.side_files import read_json_or_empty, read_tokenizer
from relora.util.errors import UserError
from relora.util.textfile import read_text

_END_TOKEN = "<|endoftext|>"
_SAMPLE_CHARACTERS = 50_000_000
_IS_TOKENISED = "is already tokenised. Name its tokenizer with --tokenizer."


def load_tokenizer(
    options: DataOptions,
    folder: Path | None,
    vocab_size: int,
    trust_remote_code: bool,
    model_config: PreTrainedConfig | None = None,
) -> PreTrainedTokenizerBase:
    """Load the tokenizer in `folder`. If that is None, train a byte-level BPE on the data."""
    # transformers adapts a tokenizer to some architectures, and will do so when it loads final/.
    config = model_config if folder is None else None
    if folder is None:
        split = options.dataset_split if options.dataset else options.eval_split
        names = options.dataset or options.eval_dataset
        sources = open_sources(names, options, split)
        for source in sources:
            if source.token_files:
                raise UserError(f"{source.name} {_IS_TOKENISED}")
        key = [[source.identity(options) for source in sources], options_key(options), vocab_size]
        folder = cached(options, "tokenizers", key, lambda new: _train(sources, vocab_size, new))
    return read_tokenizer(folder, trust_remote_code, config)


def find_chat_templates(folders: list[Path | None]) -> str | dict[str, str] | None:
    """Return the chat templates of the first folder that has any, as transformers reads them.

    An adapter's folder may have a template but no tokenizer, or a tokenizer but no template.
    """
    for folder in filter(None, folders):
        files = {path.stem: path for path in folder.glob("additional_chat_templates/*.jinja")}
        files = {"default": folder / "chat_template.jinja"} | files
        if named := {name: read_text(path) for name, path in files.items() if path.is_file()}:
            return named["default"] if list(named) == ["default"] else named
        for name in ("tokenizer_config.json", "processor_config.json", "chat_template.json"):
            found = read_json_or_empty(folder / name).get("chat_template")
            if found and isinstance(found, list):
                return {entry["name"]: entry["template"] for entry in found}
            if found:
                return found
    return None


def require_end_token(tokenizer: PreTrainedTokenizerBase, stop_ids: list[int]) -> None:
    """If the tokenizer has no `eos_token`, set it to the token at which the model stops."""
    if tokenizer.eos_token is not None:
        return
    known = [index for index in stop_ids if 0 <= index < len(tokenizer)]
    token = tokenizer.convert_ids_to_tokens(known[0]) if known else tokenizer.sep_token
    if token is None:
        raise UserError(
            "neither the tokenizer nor the model names an end token, so the model could not "
            "learn to stop. Name one with --special_tokens eos_token=TOKEN."
        )
    tokenizer.eos_token = token


def _train(sources: list[Source], vocab_size: int, folder: Path) -> None:
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    if vocab_size <= len(alphabet):
        raise UserError(
            f"a byte-level tokenizer needs a vocab_size of at least {len(alphabet) + 1}, and the "
            f"model's is {vocab_size}. Raise it, or name a tokenizer with --tokenizer."
        )
    bpe = Tokenizer(models.BPE())
    bpe.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    bpe.decoder = decoders.ByteLevel()
    trainer = trainers.BpeTrainer(
        vocab_size=vocab_size,
        special_tokens=[_END_TOKEN],
        initial_alphabet=alphabet,
        show_progress=False,
    )
    bpe.train_from_iterator(list(_sample(sources)), trainer)
    PreTrainedTokenizerFast(
        tokenizer_object=bpe, eos_token=_END_TOKEN, pad_token=_END_TOKEN
    ).save_pretrained(folder)


def _sample(sources: list[Source]) -> Iterator[str]:
    characters = 0
    for where, record in read_sources(sources, mix=True):
        if isinstance(record, Text):
            text = record.text
        elif isinstance(record, Chat):
            text = "\n".join(message["content"] for message in record.messages)
        else:
            raise UserError(f"{where} {_IS_TOKENISED}")
        yield text
        characters += len(text)
        if characters > _SAMPLE_CHARACTERS:
            return
