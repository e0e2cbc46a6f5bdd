"""Wrote the files beside it, with megatron-core 0.16.1, which the tests do not need."""

from pathlib import Path

import numpy as np

# Documents of one or two sequences, of which one is too short to predict anything.
DOCUMENTS = [[[n + 2] * (1 + 7 * n % 23), *[[n + 100] * 3] * (n % 3 == 1)] for n in range(40)]

if __name__ == "__main__":
    import torch
    from megatron.core.datasets.indexed_dataset import IndexedDatasetBuilder

    for dtype in (np.uint16, np.int32):
        prefix = Path(__file__).with_name(dtype.__name__)
        builder = IndexedDatasetBuilder(f"{prefix}.bin", dtype=dtype)
        for document in DOCUMENTS:
            for sequence in document:
                builder.add_item(torch.tensor(sequence))
            builder.end_document()
        builder.finalize(f"{prefix}.idx")
