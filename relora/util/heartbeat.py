"""A sign of life from a loop that is usually quick, and so should usually print nothing."""

import time
from collections.abc import Iterable, Iterator
from typing import TypeVar

from tqdm import tqdm

from relora.util.terminal import say

_Batch = TypeVar("_Batch")
_SECONDS_OF_SILENCE = 60


def with_heartbeat(batches: Iterable[_Batch], activity: str) -> Iterator[_Batch]:
    last_line = time.monotonic()
    for number, batch in enumerate(batches, 1):
        if time.monotonic() - last_line > _SECONDS_OF_SILENCE:
            with tqdm.external_write_mode():
                say(f"still {activity}, at batch {number:,}")
            last_line = time.monotonic()
        yield batch
