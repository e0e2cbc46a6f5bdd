"""From exact weights to 16-bit ones.

Rounding to nearest drops every update that is smaller than half a step. Stochastic rounding goes up
or down with a chance that follows the distance, so on average it keeps them all.
"""

import hashlib
from functools import cache

import torch

from relora.seeds import derive_seed

ROUNDINGS = ("stochastic", "nearest")
_PERIOD = 65_521  # of the noise; a prime, so that it lines up with no tensor's rows
_SPARE_BITS = {torch.bfloat16: 16, torch.float16: 13}  # of a float32, beyond what each keeps


def round_to(
    exact: torch.Tensor, dtype: torch.dtype, rounding: str, name: str, offset: int = 0
) -> torch.Tensor:
    """`exact` holds the entries of the tensor `name` from `offset` on, row by row.

    The noise depends on those two alone, so any split into blocks or ranks gives the same bytes.
    """
    if rounding not in ROUNDINGS:
        raise ValueError(f"unknown rounding {rounding!r}")
    if rounding == "nearest" or dtype not in _SPARE_BITS or exact.dtype == dtype:
        return exact.to(dtype)
    wide, spare = exact.float().contiguous(), _SPARE_BITS[dtype]
    start = (derive_seed("rounding", name) + offset) % _PERIOD
    noise = _noise(spare, exact.device)[start : start + _PERIOD]
    if dtype == torch.bfloat16:
        return _cut(wide, noise, spare).to(dtype)
    # Below its smallest normal number, float16 has the even steps that it has just above it.
    size, smallest = wide.abs(), torch.finfo(dtype).smallest_normal
    lift = (size < smallest) * smallest
    return _cut(size.add_(lift), noise, spare).sub_(lift).copysign_(wide).to(dtype)


def _cut(wide: torch.Tensor, noise: torch.Tensor, spare: int) -> torch.Tensor:
    """Add noise to the spare bits, which may carry into the others, and clear them."""
    bits = wide.view(-1).view(torch.int32)
    noisy = torch.empty_like(bits)
    end = len(bits) - len(bits) % _PERIOD  # of the last full period
    torch.add(bits[:end].view(-1, _PERIOD), noise, out=noisy[:end].view(-1, _PERIOD))
    torch.add(bits[end:], noise[: len(bits) - end], out=noisy[end:])
    return noisy.bitwise_and_(-(1 << spare)).view(torch.float32).view(wide.shape)


@cache
def _noise(bits: int, device: torch.device) -> torch.Tensor:
    """Evenly spread values in a random order, twice over, so that any period is one slice."""
    # From a hash, since a generator's numbers may change with the version of torch.
    stream = bytearray(hashlib.shake_128(b"rounding").digest(8 * _PERIOD))
    order = torch.frombuffer(stream, dtype=torch.int64).argsort()
    return (((2 * order + 1) << bits) // (2 * _PERIOD)).int().repeat(2).to(device)
