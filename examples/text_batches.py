"""The data of the examples that train on a text file."""

from collections.abc import Iterator
from pathlib import Path

import torch
from transformers import AutoTokenizer


def text_batches(base: str, path: str, steps: int, length: int = 32) -> Iterator[torch.Tensor]:
    """Yield one batch per step: four random windows of `length` tokens from the text."""
    tokenizer = AutoTokenizer.from_pretrained(base)
    tokens = torch.tensor(tokenizer.encode(Path(path).read_text("utf-8"), verbose=False))
    windows, generator = tokens.unfold(0, length, 1), torch.Generator().manual_seed(0)
    for _ in range(steps):
        yield windows[torch.randint(len(windows), (4,), generator=generator)]
