"""The tokenizer and the stop tokens of what is made from one of our checkpoints."""

from contextlib import suppress
from pathlib import Path

from relora.formats.side_files import (
    GENERATION_CONFIG,
    copy_companions,
    read_tokenizer,
    restore_tokenizer,
    stop_ids,
    stopping_at,
)
from relora.util.errors import UserError
from relora.util.hub import read_json


def finish_tokenizer(
    format_version: int, base: Path, folder: Path, trust_remote_code: bool = False
) -> None:
    """In what has been made from one of our checkpoints."""
    if format_version < 3:  # which left the end token out of the stop tokens
        with suppress(UserError):
            _stop_at_end_tokens(base, folder, trust_remote_code)
    restore_tokenizer(base, folder, trust_remote_code)


def _stop_at_end_tokens(base: Path, folder: Path, trust_remote_code: bool) -> None:
    from relora.data.chat import ChatFormat  # which imports transformers

    tokenizer = read_tokenizer(folder, trust_remote_code)
    places = (place / GENERATION_CONFIG for place in (folder, base))
    generation = next(filter(Path.is_file, places), None)
    stops = stop_ids(read_json(generation or base / "config.json"))
    end_token = ChatFormat(tokenizer, None, [], stops).end_token
    tokens = map(tokenizer.get_vocab().get, [tokenizer.eos_token, end_token])
    copy_companions({**stopping_at(tokens, generation, base)}, folder)
