"""Mapping a function over a stream on all cores, in order and in bounded memory."""

import os
import sys
import threading
import time
from collections.abc import Callable, Iterator
from functools import partial
from itertools import chain, islice
from typing import Any, TypeVar

from relora.util.errors import UserError

_T = TypeVar("_T")
_ITEMS_WITHOUT_WORKERS = 8  # small inputs are done before workers would pay off
_MAX_WORKERS = 32


def parallel_map(function: Callable[[Any], _T], items: Iterator[Any]) -> Iterator[_T]:
    yield from map(function, islice(items, _ITEMS_WITHOUT_WORKERS))
    following = list(islice(items, 1))
    items = chain(following, items)
    # Forking is safe only on Linux. Elsewhere, only the tokenizer's own threads run in parallel.
    cores = len(os.sched_getaffinity(0)) if sys.platform == "linux" else 1
    if cores == 1 or not following:
        yield from map(function, items)
        return

    import torch

    # Unlike the standard pools, a DataLoader reads only a little ahead, and does not hang when a
    # worker is killed. The items travel to the workers as its indices.
    loader: Any = torch.utils.data.DataLoader(
        _Results(function),  # type: ignore[arg-type]
        sampler=items,
        batch_size=None,
        collate_fn=lambda result: result,
        num_workers=min(cores, _MAX_WORKERS),
        worker_init_fn=partial(_start_worker, os.getpid()),
        multiprocessing_context="fork",
        generator=torch.Generator(),  # or it would draw from the run's random numbers
    )
    for result in loader:
        if isinstance(result, UserError):
            raise result
        yield result


def _start_worker(parent: int, _: int) -> None:
    def exit_with_parent() -> None:
        # An orphaned worker would wait forever to return its result, and keep the cache locked.
        while os.getppid() == parent:
            time.sleep(0.2)
        os._exit(1)

    os.environ["TOKENIZERS_PARALLELISM"] = "false"
    threading.Thread(target=exit_with_parent, daemon=True).start()


class _Results:
    def __init__(self, function: Callable[[Any], Any]) -> None:
        self._function = function

    def __getitem__(self, item: Any) -> Any:
        try:
            return self._function(item)
        except UserError as error:  # if raised, the DataLoader would add a traceback
            return error
