"""Convert an FP8 or MXFP4 model to an unquantized bf16 one, one tensor at a time."""

import re
from collections.abc import Iterator
from pathlib import Path

import torch

from relora.formats.side_files import copy_side_files, find_side_files
from relora.formats.streaming import set_dtype, write_plain_model
from relora.formats.weight_files import Specs, map_weights, quantized_tensor
from relora.merge.models import check_output
from relora.util.errors import ArgumentParser, UserError, exit_on_user_error
from relora.util.files import atomic_folder
from relora.util.hub import model_folder, read_json
from relora.util.terminal import say

_SCALE_SUFFIXES = ("_scale_inv", "_scale", "_scales")
# These scales are for activations and the KV cache, so an unquantized model does not need them.
_RUNTIME_SCALE = re.compile(r".*[._](input|output|activation|k|v|kv|q|prob)_scale(_ub)?")


def _dequantize(base: Path, output: Path) -> None:
    stored, config = map_weights(base), read_json(base / "config.json")
    scales = {key: scale for key in stored if (scale := _scale_name(key, stored))}
    kept = [k for k in stored if k not in scales.values() and not _RUNTIME_SCALE.fullmatch(k)]
    if other := quantized_tensor({key: stored[key] for key in kept if key not in scales}):
        raise UserError(
            f"{other} in {base} is not FP8 or MXFP4 with its scales. Get the unquantized model."
        )
    specs: Specs = {}
    for key in kept:
        tensor = stored[key]
        if key in scales and key.endswith("_blocks"):  # two numbers a byte, and transposed
            experts, outputs, *inputs = tensor.shape
            shape = (experts, 2 * inputs[0] * inputs[1], outputs)
            specs[key.removesuffix("_blocks")] = torch.bfloat16, shape
        else:
            specs[key] = torch.bfloat16 if key in scales else tensor.dtype, tuple(tensor.shape)

    def tasks() -> Iterator[tuple]:
        for name, key in zip(specs, kept, strict=True):
            tensor = stored[key]
            if key in scales:
                tensor = _scaled(key, tensor, stored[scales[key]])
            yield name, tensor, []

    set_dtype(config, torch.bfloat16)
    with atomic_folder(output, lambda _: []) as staging:
        write_plain_model(staging, config, specs, tasks(), "nearest")
        copy_side_files(find_side_files([base]), staging)


def _scale_name(key: str, stored: dict[str, torch.Tensor]) -> str | None:
    is_fp8 = stored[key].dtype in (torch.float8_e4m3fn, torch.float8_e5m2)
    if not is_fp8 and not (key.endswith("_blocks") and stored[key].ndim == 4):
        return None
    names = (key.removesuffix("_blocks") + suffix for suffix in _SCALE_SUFFIXES)
    return next((name for name in names if name in stored), None)


def _scaled(key: str, codes: torch.Tensor, scale: torch.Tensor) -> torch.Tensor:
    """Dequantize a tensor. FP8 scales are per tensor, per row, or per block of 2^n x 2^m."""
    if key.endswith("_blocks"):
        from transformers.integrations.mxfp4 import convert_moe_packed_tensors

        return convert_moe_packed_tensors(codes, scale)
    scale = (scale.float() - 127).exp2() if scale.dtype == torch.uint8 else scale.float()
    while scale.ndim < codes.ndim:
        scale = scale.unsqueeze(-1)
    misfit = UserError(f"the scales of {key} have an unknown layout. Get the unquantized model.")
    if scale.ndim > codes.ndim:
        raise misfit
    for axis, (size, count) in enumerate(zip(codes.shape, scale.shape, strict=True)):
        if count not in (1, size):
            block = 1 << ((size - 1) // count).bit_length()  # the last block may be smaller
            if block * (count - 1) >= size:
                raise misfit
            scale = scale.repeat_interleave(block, axis).narrow(axis, 0, size)
    return codes.float() * scale


def main(argv: list[str] | None = None) -> None:
    with exit_on_user_error():
        parser = ArgumentParser(description=__doc__)
        parser.add_argument("model", help="a folder or a Hub id")
        parser.add_argument("output_dir", type=Path, help="a new folder")
        args = parser.parse_args(argv)
        if args.output_dir.expanduser().exists():
            raise UserError(f"{args.output_dir} exists. Pass a new folder.")
        base = model_folder(args.model)
        _dequantize(base, check_output(args.output_dir, [base], overwrite=False))
        say(f"wrote {args.output_dir}")


if __name__ == "__main__":
    main()
