"""Tensors that FSDP has split by rows. On a plain tensor, each function changes nothing."""

import math
from typing import Any

import torch
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Replicate, Shard


def local(tensor: torch.Tensor) -> torch.Tensor:
    """This rank's rows, sharing the tensor's memory."""
    tensor = tensor.detach()
    return tensor.to_local() if isinstance(tensor, DTensor) else tensor


def whole(tensor: torch.Tensor) -> torch.Tensor:
    """All rows. Every rank must call this for the same tensors in the same order."""
    tensor = tensor.detach()
    return tensor.full_tensor() if isinstance(tensor, DTensor) else tensor


def own_rows(rows: torch.Tensor, like: torch.Tensor) -> torch.Tensor:
    """Of all `rows`, those that this rank holds of `like`. The last ranks may hold fewer."""
    if not isinstance(like, DTensor):
        return rows
    size, rank = _split(len(rows), like)
    return rows[size * rank : size * (rank + 1)]


def first_row(tensor: torch.Tensor) -> int:
    """The number of the first row that this rank holds."""
    return math.prod(_split(len(tensor), tensor)) if isinstance(tensor, DTensor) else 0


def _split(rows: int, like: DTensor) -> tuple[int, int]:
    mesh = like.device_mesh
    return -(-rows // mesh.size(mesh.ndim - 1)), mesh.get_local_rank(mesh.ndim - 1)


def sharded_like(rows: torch.Tensor, like: torch.Tensor) -> torch.Tensor:
    """Mark this rank's `rows` as its part of a tensor that is split as `like` is."""
    if not isinstance(like, DTensor):
        return rows
    return DTensor.from_local(
        rows, like.device_mesh, like.placements, shape=like.shape, stride=like.stride()
    )


def assign(tensor: torch.Tensor, value: torch.Tensor) -> None:
    """Copy a whole `value` into `tensor` in place."""
    local(tensor).copy_(own_rows(value, tensor))


def row_split(shape: torch.Size, mesh: DeviceMesh | None) -> Any:
    """A `like` with no data, for a weight that is no tensor, such as a quantized one."""
    if mesh is None:
        return None
    placements = [*(Replicate() for _ in range(mesh.ndim - 1)), Shard(0)]
    stride = torch.empty(shape, device="meta").stride()
    return DTensor.from_local(torch.empty(0), mesh, placements, shape=shape, stride=stride)
