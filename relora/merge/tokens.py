"""A merged model's tokenizer must fit its weights, and the model must stop at its end tokens."""

import filecmp
import sys
from contextlib import suppress
from pathlib import Path
from typing import Any

from relora.formats.run_folder import MANIFEST
from relora.formats.side_files import (
    GENERATION_CONFIG,
    json_text,
    read_json_or_empty,
    read_tokenizer,
    restore_tokenizer,
    stop_ids,
    vocabulary_files,
)
from relora.util.errors import UserError

_READABLE = {"tokenizer.json", "vocab.json"}


def check_tokenizers(base: Path, adapters: list[Path], config: dict[str, Any]) -> None:
    """Check that the output's tokenizer (the last one) suits every adapter and the embedding."""
    owners = list(filter(vocabulary_files, adapters))
    for folder in owners[:-1]:
        if not _has_tokens_of(owners[-1], folder):
            raise UserError(
                f"the adapters have different tokenizers: that of {owners[-1]} lacks tokens of "
                f"{folder}, or gives them other ids. If one has all the other's tokens, pass it "
                "last; otherwise merge them separately."
            )
    # A folder with no vocabulary may still add tokens to the last one.
    folders = [base, *adapters]
    first = folders.index(owners[-1]) if owners else 0
    tokens, rows = max(map(_count_tokens, folders[first:])), _embedding_rows(config)
    has_shrunk = rows < _embedding_rows(read_json_or_empty(base / "config.json"))
    # Some bases have more tokens than rows themselves, and never use the last ones.
    if tokens > rows and (has_shrunk or tokens > _count_tokens(base)):
        raise UserError(
            f"the tokenizer has {tokens} tokens and the embedding {rows} rows, so the last ones "
            "would crash the model. Save the adapter with its embedding, its head and its own "
            "tokenizer; if those tokens were never trained, remove the tokenizer beside it."
        )


def finish_tokenizer(output: Path, base: Path, sources: list[Path], trust: bool = False) -> None:
    """Make `output` stop at the end tokens of `sources`, the folders that training saved."""
    version = format_version(sources)
    # Where there is a generation config, `generate` reads no end token from config.json.
    names = (GENERATION_CONFIG, "config.json")
    places = [folder / name for name in names for folder in (output, base)]
    source = next(filter(Path.is_file, places), base / "config.json")
    settings = read_json_or_empty(source)
    stops = stop_ids(settings)

    ends = stop_ids(read_json_or_empty(output / "config.json"))
    if ends == stop_ids(read_json_or_empty(base / "config.json")):
        ends = []  # the base's generation config may leave them out on purpose
    for folder in sources:
        if not (folder / GENERATION_CONFIG).is_file():  # as other tools save an adapter
            ends += _end_token_ids(folder)
    if version and version < 3:  # formats 1 and 2 did not save the chat's end token as a stop
        with suppress(UserError):
            ends += _chat_end_ids(output, stops, trust)

    if new := [token for token in dict.fromkeys(ends) if token not in stops]:
        if source.name == "config.json":
            from transformers import GenerationConfig  # slow, so only here

            settings = GenerationConfig.from_model_config(settings).to_diff_dict()
        text = json_text(settings | {"eos_token_id": stops + new})
        (output / GENERATION_CONFIG).write_text(text, encoding="utf-8")
    if version:
        restore_tokenizer(base, output, trust)


def format_version(folders: list[Path]) -> int | None:
    """Return the lowest format version of the relora checkpoints among `folders`, if any."""
    versions = [read_json_or_empty(folder / MANIFEST).get("format_version") for folder in folders]
    return min(filter(None, versions), default=None)


def _chat_end_ids(folder: Path, stops: list[int], trust: bool) -> list[int]:
    from relora.data.chat.format import ChatFormat  # which imports transformers

    tokenizer = read_tokenizer(folder, trust)
    tokens = [tokenizer.eos_token, ChatFormat(tokenizer, None, [], stops).end_token]
    ids = tokenizer.get_vocab()
    return [ids[token] for token in tokens if token in ids]


def _end_token_ids(folder: Path) -> list[int]:
    end = read_json_or_empty(folder / "tokenizer_config.json").get("eos_token")
    if isinstance(end, dict):
        end = end.get("content")
    return [number for token, number in _token_ids(folder).items() if token == end]


def _token_ids(folder: Path) -> dict[str, int]:
    """Return the vocabulary, read without transformers, which most merges do not import."""
    saved = read_json_or_empty(folder / "tokenizer.json")
    ids = saved.get("model", {}).get("vocab") or read_json_or_empty(folder / "vocab.json")
    if isinstance(ids, list):  # Unigram's pairs of a token and its score
        ids = {token: number for number, (token, _) in enumerate(ids)}
    ids |= read_json_or_empty(folder / "added_tokens.json")
    added = read_json_or_empty(folder / "tokenizer_config.json").get("added_tokens_decoder") or {}
    ids |= {token.get("content"): int(number) for number, token in added.items()}
    ids |= {token.get("content"): token.get("id") for token in saved.get("added_tokens") or ()}
    return {token: number for token, number in ids.items() if isinstance(number, int)}


def _count_tokens(folder: Path) -> int:
    return 1 + max(_token_ids(folder).values(), default=-1)


def _has_tokens_of(folder: Path, other: Path) -> bool:
    if all(vocabulary_files(place).keys() & _READABLE for place in (folder, other)):
        return _token_ids(other).items() <= _token_ids(folder).items()
    # Others, such as SentencePiece's, can only be compared as files.
    _, differing, _ = filecmp.cmpfiles(folder, other, vocabulary_files(other), shallow=False)
    return not differing


def _embedding_rows(config: dict[str, Any]) -> int:
    text = config.get("text_config")
    rows = (text if isinstance(text, dict) else config).get("vocab_size")
    return rows if isinstance(rows, int) else sys.maxsize
