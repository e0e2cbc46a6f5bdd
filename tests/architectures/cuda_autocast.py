"""CUDA's autocast on a CPU. It runs more operations in float32, so models meet other types."""

from contextlib import contextmanager
from functools import partial

import torch
from torch.utils._pytree import tree_map_only

# Those of AT_FORALL_FP32 and its neighbours, in ATen/autocast_mode.h, that language models use.
_IN_FLOAT32 = """exp expm1 log log1p reciprocal rsqrt softplus logsumexp pow.Tensor_Scalar
    pow.Tensor_Tensor layer_norm rms_norm group_norm softmax.int log_softmax.int cumsum cumprod
    sum sum.dim_IntList linalg_vector_norm"""


@contextmanager
def cuda_autocast():
    with torch.library._scoped_library("aten", "IMPL") as kernels:
        for name in _IN_FLOAT32.split():
            packet, _, overload = name.partition(".")
            op = getattr(getattr(torch.ops.aten, packet), overload or "default")
            kernels.impl(name, partial(_in_float32, op), "AutocastCPU")
        yield


def _in_float32(op, *args, **kwargs):
    if not any(isinstance(value, torch.dtype) for value in (*args, *kwargs.values())):
        args = tree_map_only(
            torch.Tensor, lambda x: x.float() if x.is_floating_point() else x, args
        )
    with torch._C._DisableAutocast():
        return op(*args, **kwargs)
