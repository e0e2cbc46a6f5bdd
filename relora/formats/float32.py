"""The tensors that transformers keeps in float32 when it loads a model in 16 bits.

They are the sensitive ones, such as a router's weight and bias. A file that held them in 16 bits
would load as a different model from the one that was trained.
"""

import copy
from typing import Any

import torch

from relora.formats.layout import Layout


def names_kept_in_float32(architecture: Any, config: Any, dtype: torch.dtype) -> set[str]:
    """Return the tensors that the model class lists to keep in float32, or creates in float32."""
    if dtype.itemsize != 2:
        return set()
    from transformers.core_model_loading import build_glob_alternation

    with torch.device("meta"):
        model = architecture._from_config(copy.deepcopy(config), dtype=dtype)
    state = model.state_dict()
    names = {name for name, tensor in state.items() if tensor.dtype == torch.float32}
    if listed := list(model._get_dtype_plan(dtype)):
        names.update(filter(build_glob_alternation(listed)[0].search, state))
    return names


def keys_kept_in_float32(layout: Layout, dtype: torch.dtype) -> set[str]:
    """Return the names that the tensors of `names_kept_in_float32` have in the weight files."""
    names = names_kept_in_float32(type(layout.model), layout.model.config, dtype)
    converted = {key for key, name in layout.loaded_into.items() if name in names}
    return converted | {key for name, key in layout.stored_as.items() if name in names}
