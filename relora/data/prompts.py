"""The held-out prompts that --eval_generations answers, read back from the eval set's tokens.

A prompt is therefore exactly what precedes a response in training, template and all.
"""

import hashlib
import heapq
from collections.abc import Collection, Iterator
from typing import NamedTuple

import numpy as np

from relora.data.tokens.mixture import AnySequences


class Prompt(NamedTuple):
    input_ids: list[int]
    reference_ids: list[int]  # the data's own response, without its stop token


def choose_prompts(
    sequences: AnySequences, count: int, stop_ids: Collection[int], start_tokens: int
) -> list[Prompt]:
    """Choose up to `count` prompts by a hash, so that neither order nor packing changes them.

    `start_tokens` is how many special tokens may begin plain text. Those alone are not a prompt.
    """
    # A response with no stop token was cut at --max_length, so no answer could equal it.
    usable = (
        Prompt(prompt.tolist(), response[:-1].tolist())
        for prompt, response in _last_responses(sequences)
        if len(prompt) > max(1, start_tokens) and response[-1] in stop_ids
    )
    return heapq.nsmallest(count, usable, key=_hash)


def _last_responses(sequences: AnySequences) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """Split each example before its last run of trained tokens."""
    for index in range(len(sequences)):
        input_ids, labels, position_ids = sequences[index]
        for example in np.split(np.arange(len(labels)), np.flatnonzero(position_ids == 0)[1:]):
            ids, is_trained = input_ids[example], labels[example] != -100
            edges = np.flatnonzero(np.diff(is_trained, prepend=False, append=False))
            if len(edges):
                start, end = edges[-2:]
                yield ids[:start], ids[start:end]


def _hash(prompt: Prompt) -> bytes:
    return hashlib.sha256(repr(prompt).encode()).digest()
