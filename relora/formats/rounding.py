"""Rounding float32 weights to 16 bits.

Rounding to nearest drops every update below half the gap between two 16-bit values. Stochastic
rounding picks the nearer value with higher probability, so that on average no update is lost.
"""

import hashlib
from functools import cache

import torch

from relora.seeds import derive_seed

ROUNDINGS = ("stochastic", "nearest")
_PERIOD = 65_521  # of the noise; a prime, so that it does not line up with a tensor's rows
_SPARE_BITS = {torch.bfloat16: 16, torch.float16: 13}  # mantissa bits that float32 has in excess


def round_to(
    exact: torch.Tensor, dtype: torch.dtype, rounding: str, name: str, offset: int = 0
) -> torch.Tensor:
    """Round `exact`, which is the part of the flattened tensor `name` that starts at `offset`.

    The noise depends only on name and position, so any split into blocks gives the same bytes.
    """
    if rounding not in ROUNDINGS:
        raise ValueError(f"unknown rounding {rounding!r}")
    if rounding == "nearest" or dtype not in _SPARE_BITS or exact.dtype == dtype:
        return exact.to(dtype)
    fp32, spare = exact.float().contiguous(), _SPARE_BITS[dtype]
    start = (derive_seed("rounding", name) + offset) % _PERIOD
    noise = _noise(spare, exact.device)[start : start + _PERIOD]
    if dtype == torch.bfloat16:
        return _truncate(fp32, noise, spare).to(dtype)
    # float16's subnormals are spaced like its smallest normals, so shift them there and back.
    size, smallest = fp32.abs(), torch.finfo(dtype).smallest_normal
    lift = (size < smallest) * smallest
    return _truncate(size.add_(lift), noise, spare).sub_(lift).copysign_(fp32).to(dtype)


def _truncate(fp32: torch.Tensor, noise: torch.Tensor, spare: int) -> torch.Tensor:
    """Add noise to the low `spare` bits, which may carry into the higher ones, then clear them."""
    bits = fp32.view(-1).view(torch.int32)
    noisy = torch.empty_like(bits)
    end = len(bits) - len(bits) % _PERIOD  # of the last full period
    torch.add(bits[:end].view(-1, _PERIOD), noise, out=noisy[:end].view(-1, _PERIOD))
    torch.add(bits[end:], noise[: len(bits) - end], out=noisy[end:])
    return noisy.bitwise_and_(-(1 << spare)).view(torch.float32).view(fp32.shape)


@cache
def _noise(bits: int, device: torch.device) -> torch.Tensor:
    """Return shuffled, evenly spread noise, repeated so that a period can start at any offset."""
    # The order comes from a hash, since torch's random numbers may change between versions.
    stream = bytearray(hashlib.shake_128(b"rounding").digest(8 * _PERIOD))
    order = torch.frombuffer(stream, dtype=torch.int64).argsort()
    return (((2 * order + 1) << bits) // (2 * _PERIOD)).int().repeat(2).to(device)
