"""Helpers for tensors that FSDP or tensor parallelism has sharded. Plain tensors work too."""

import math
from typing import Any

import torch
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Replicate, Shard


def local(tensor: torch.Tensor) -> torch.Tensor:
    """Return this rank's shard, which shares the tensor's memory."""
    tensor = tensor.detach()
    return tensor.to_local() if isinstance(tensor, DTensor) else tensor


def whole(tensor: torch.Tensor) -> torch.Tensor:
    """Gather the full tensor. Every rank must call this for the same tensors in the same order."""
    tensor = tensor.detach()
    return tensor.full_tensor() if isinstance(tensor, DTensor) else tensor


def own_part(tensor: torch.Tensor, like: torch.Tensor) -> torch.Tensor:
    """Cut from the full `tensor` the shard that this rank holds of `like`."""
    if not isinstance(like, DTensor):
        return tensor
    return tensor[tuple(own_range(like, axis) for axis in range(min(2, like.ndim)))]


def own_range(like: torch.Tensor, axis: int) -> slice:
    """The entries along `axis` that this rank holds. The last ranks may hold fewer."""
    if not isinstance(like, DTensor):
        return slice(0, None)
    mesh, owned = like.device_mesh, range(like.shape[axis])
    for number in reversed(range(mesh.ndim)):  # FSDP splits what tensor parallelism has split
        if getattr(like.placements[number], "dim", None) == axis:
            size, rank = math.ceil(len(owned) / mesh.size(number)), mesh.get_local_rank(number)
            owned = owned[size * rank : size * (rank + 1)]
    return slice(owned.start, owned.stop)


def sharded_like(rows: torch.Tensor, like: torch.Tensor) -> torch.Tensor:
    """Wrap `rows`, this rank's shard, in a DTensor that is sharded in the same way as `like`."""
    if not isinstance(like, DTensor):
        return rows
    return DTensor.from_local(
        rows, like.device_mesh, like.placements, shape=like.shape, stride=like.stride()
    )


def assign(tensor: torch.Tensor, value: torch.Tensor) -> None:
    """Copy the full tensor `value` into `tensor`, which may be sharded, in place."""
    local(tensor).copy_(own_part(value, tensor))


def row_split(shape: torch.Size, mesh: DeviceMesh | None) -> Any:
    """Return an empty DTensor sharded by rows, to pass as `like` for e.g. a quantized weight."""
    if mesh is None:
        return None
    placements = [*(Replicate() for _ in range(mesh.ndim - 1)), Shard(0)]
    stride = torch.empty(shape, device="meta").stride()
    return DTensor.from_local(torch.empty(0), mesh, placements, shape=shape, stride=stride)
