"""Adding tokens to a tokenizer: --add_tokens, --add_template_tokens and --special_tokens."""

import re
from collections.abc import Collection
from contextlib import suppress

from transformers import AddedToken, PreTrainedTokenizerBase

from relora.data.chat.format import WRITTEN_IN_MESSAGES, named_templates
from relora.data.chat.templates import Template
from relora.data.options import DataOptions
from relora.util.errors import UserError

_ROLES = ("bos_token", "eos_token", "pad_token", "unk_token")
_MARKER = re.compile(r"<+[^\s<>]+>+|\[/?[A-Z_]+\]")  # such as <|im_start|>, <<SYS>> and [/INST]


def extend_tokenizer(
    tokenizer: PreTrainedTokenizerBase, options: DataOptions, settled: Collection[str] = ()
) -> list[int]:
    """Add the tokens that the options ask for, and return the ids of those that are new.

    `settled` are the --special_tokens of the checkpoint that the tokenizer is from. Earlier
    releases ignored one that the vocabulary lacked, so a resumed run must not add it either.
    """
    known = tokenizer.get_vocab()
    required = []
    for pair in options.special_tokens or []:
        role, _, token = pair.partition("=")
        if role not in (*_ROLES, "required") or not token:
            raise UserError(f"--special_tokens takes pairs such as eos_token=TOKEN, not {pair}.")
        if role == "required":  # an end-of-turn token from another tool's config
            required.append(token)
        elif token in known:
            setattr(tokenizer, role, token)
        elif pair not in settled:
            tokenizer.add_special_tokens({role: token})

    wanted = list(options.add_tokens or [])
    markers = missing_markers(tokenizer, options) if wanted or options.add_template_tokens else []
    if options.add_template_tokens:
        wanted += markers
    present = tokenizer.get_vocab()
    for token in dict.fromkeys(wanted):
        if not token:
            raise UserError("--add_tokens has an empty token. Put each in single quotes.")
        # Only turn markers become special tokens. Other tokens may appear inside messages too.
        is_special = token in markers and not WRITTEN_IN_MESSAGES.search(token)
        if token not in present:
            tokenizer.add_tokens(AddedToken(token, special=is_special, normalized=False))

    vocabulary = tokenizer.get_vocab()
    if lacking := [token for token in required if token not in vocabulary]:
        raise UserError(f"the tokenizer lacks {lacking[0]}. Add it with --add_tokens.")
    added = sorted(vocabulary.keys() - known.keys(), key=vocabulary.get)
    # A byte-level tokenizer decodes a letter such as ö in an added token as a single raw byte.
    if garbled := [t for t in added if "\ufffd" in tokenizer.convert_tokens_to_string([t])]:
        raise UserError(
            f"this tokenizer would decode the new token {garbled[0]} as "
            f"{tokenizer.convert_tokens_to_string(garbled[:1])}. Leave it out."
        )
    return [vocabulary[token] for token in added]


def missing_markers(tokenizer: PreTrainedTokenizerBase, options: DataOptions) -> list[str]:
    """Return the chat template's turn markers that are not single tokens of the vocabulary."""
    template = Template(
        tokenizer, named_templates(tokenizer, options.read_chat_template())["default"]
    )
    frames = ""
    for roles in (["user", "assistant"], ["system", "user", "assistant", "user"]):
        with suppress(UserError):  # a template may refuse a system message
            frames += template.apply([{"role": role, "content": "?"} for role in roles], [], True)
    vocabulary = tokenizer.get_vocab()
    return [marker for marker in dict.fromkeys(_MARKER.findall(frames)) if marker not in vocabulary]
