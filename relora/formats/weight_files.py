"""Weight files, written and read a block of rows at a time."""

import json
import math
import mmap
import os
import re
import struct
import warnings
import weakref
import zipfile
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path

import torch
from safetensors import safe_open

from relora.util.digests import digesting
from relora.util.errors import UserError
from relora.util.hub import read_json, refuse_quantized, weight_files

Specs = dict[str, tuple[torch.dtype, tuple[int, ...]]]

MAX_SHARD_SIZE = 5_000_000_000
_CODES = {
    torch.float64: "F64",
    torch.float32: "F32",
    torch.float16: "F16",
    torch.bfloat16: "BF16",
    torch.float8_e4m3fn: "F8_E4M3",
    torch.float8_e5m2: "F8_E5M2",
    torch.float8_e8m0fnu: "F8_E8M0",
    torch.complex64: "C64",
    torch.bool: "BOOL",
    **{getattr(torch, f"int{bits}"): f"I{bits}" for bits in (8, 16, 32, 64)},
    **{getattr(torch, f"uint{bits}"): f"U{bits}" for bits in (8, 16, 32, 64)},
}
_SCALES_AND_CODES = re.compile(r".*(weight_scale.*|_scale_inv|_proj_scales|\.qweight|\.absmax)")
_MAPPINGS: weakref.WeakSet[mmap.mmap] = weakref.WeakSet()


def write_shards(
    folder: Path,
    specs: Specs,
    blocks: Iterable[torch.Tensor],
    max_shard_size: int = MAX_SHARD_SIZE,
    stem: str = "model",
) -> None:
    """Write `{stem}.safetensors`, or numbered shards and their index, holding one block at a time.

    `blocks` yields whole tensors, or runs of their rows (flat or not), in the order of `specs`.
    """
    sizes = {name: dtype.itemsize * math.prod(shape) for name, (dtype, shape) in specs.items()}
    shards: list[Specs] = [{}]
    filled = 0
    for name, size in sizes.items():
        if shards[-1] and filled + size > max_shard_size:
            shards.append({})
            filled = 0
        shards[-1][name] = specs[name]
        filled += size

    stream = filter(torch.numel, blocks)
    weight_map: dict[str, str] = {}
    for number, shard in enumerate(shards, 1):
        numbering = f"-{number:05d}-of-{len(shards):05d}" if len(shards) > 1 else ""
        path = folder / f"{stem}{numbering}.safetensors"
        _write_shard(path, shard, sizes, stream)
        weight_map |= dict.fromkeys(shard, path.name)
    if next(stream, None) is not None:
        raise ValueError("there are more blocks than the specs describe")
    if len(shards) > 1:
        index = {"metadata": {"total_size": sum(sizes.values())}, "weight_map": weight_map}
        (folder / f"{stem}.safetensors.index.json").write_text(json.dumps(index, indent=2) + "\n")


def _write_shard(
    path: Path, specs: Specs, sizes: dict[str, int], blocks: Iterator[torch.Tensor]
) -> None:
    header: dict[str, dict] = {"__metadata__": {"format": "pt"}}
    end = 0
    # safetensors allows no gaps, so put the largest dtypes first to keep every tensor aligned.
    for name, (dtype, shape) in sorted(specs.items(), key=lambda item: -item[1][0].itemsize):
        start, end = end, end + sizes[name]
        header[name] = {"dtype": _CODES[dtype], "shape": shape, "data_offsets": (start, end)}
    encoded = json.dumps(header, separators=(",", ":")).encode()
    encoded += b" " * (-len(encoded) % 8)

    with path.open("wb") as file, digesting(path, file) as write:
        write(len(encoded).to_bytes(8, "little") + encoded)
        for name, (dtype, shape) in specs.items():
            file.seek(8 + len(encoded) + header[name]["data_offsets"][0])
            left = sizes[name]
            while left:
                block = next(blocks, None)
                if block is None:
                    raise ValueError(f"the blocks end before {name} is complete")
                fits = block.shape[1:] in (shape[1:], ()) and block.nbytes <= left
                if block.dtype != dtype or not fits:
                    raise ValueError(f"{block.dtype} {block.shape} does not fit into {name}")
                flat = block.detach().contiguous().as_strided([block.numel()], [1])
                left -= write(flat.view(torch.uint8).numpy().data)
                del block, flat  # free this block before the next one is computed
            if hasattr(os, "posix_fadvise") and sizes[name] > 2**22:
                # Start writing to disk now, so that the final fsync has little left to wait for.
                os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def map_weights(folder: Path, prefix: str = "") -> dict[str, torch.Tensor]:
    """Memory-map all tensors of a model or a PEFT adapter. See `map_file`."""
    files = weight_files(folder, prefix)
    tensors: dict[str, torch.Tensor] = {}
    for path in files:
        shard = map_file(path)
        if repeated := shard.keys() & tensors.keys():
            raise UserError(f"{min(repeated)} is in two shards of {folder}. Copy it again.")
        tensors |= shard
    for index in folder.glob(f"*{files[0].suffix}.index.json"):
        listed = read_json(index).get("weight_map")
        in_use = isinstance(listed, dict) and files[0].name in listed.values()
        if in_use and (missing := set(listed or ()) - tensors.keys()):
            raise UserError(f"{index} lists {min(missing)}, which no shard holds. Copy it again.")
    return tensors


def map_base(folder: Path) -> dict[str, torch.Tensor]:
    """Memory-map a base model's tensors, and refuse a quantized model."""
    refuse_quantized(folder)  # first, since its files may be of types that cannot be mapped
    tensors = map_weights(folder)
    refuse_quantized(folder, quantized_tensor(tensors))
    return tensors


def quantized_tensor(tensors: dict[str, torch.Tensor]) -> str | None:
    """Return the name and dtype of a tensor that shows the model to be quantized, if any."""
    for name, tensor in tensors.items():
        is_float = tensor.is_floating_point()
        is_code = tensor.dtype.itemsize == 1 if is_float else name.endswith(".weight")
        if is_code or _SCALES_AND_CODES.fullmatch(name):
            return f"{name} ({tensor.dtype})"
    return None


def commonest_dtype(tensors: dict[str, torch.Tensor]) -> torch.dtype:
    sizes: Counter[torch.dtype] = Counter()
    for tensor in filter(torch.is_floating_point, tensors.values()):
        sizes[tensor.dtype] += tensor.numel()
    return sizes.most_common(1)[0][0]


def has_nan(tensor: torch.Tensor) -> bool:
    """Whether the tensor holds a NaN. It uses `amax`, since `isnan` would allocate a full mask."""
    return tensor.is_floating_point() and tensor.numel() > 0 and bool(tensor.amax().isnan())


def check_no_nan(folder: Path, prefix: str = "") -> None:
    """Refuse a model or an adapter with a NaN. This reads all weights, a block at a time."""
    for name, tensor in (map_weights(folder, prefix) if prefix else map_base(folder)).items():
        for block in tensor.flatten().split(2**24):
            if has_nan(block):
                raise UserError(f"{name} in {folder} holds NaN. Start from intact weights.")
            drop_mapped_pages()


def map_file(path: Path) -> dict[str, torch.Tensor]:
    """Memory-map a file's tensors, which use RAM only between a read and `drop_mapped_pages`.

    They are read-only: writing to one crashes the process, so clone it first.
    """
    with explain_damage(path):
        return _map_safetensors(path) if path.suffix == ".safetensors" else _map_pickle(path)


class Unfused:
    """Experts that are stored one by one. `to` reads them and stacks them into one tensor."""

    def __init__(self, experts: list[list[torch.Tensor]]) -> None:
        self._experts, self.dtype = experts, experts[0][0].dtype

    def to(self, device: torch.device | None) -> torch.Tensor:
        return torch.stack([torch.cat([t.to(device) for t in parts]) for parts in self._experts])


def copied(
    tensor: torch.Tensor | Unfused,
    device: torch.device | None = None,
    dtype: torch.dtype | None = None,
) -> torch.Tensor:
    """Return a writable copy of a tensor, and release the memory of all mapped files."""
    # Move first, then cast: low precision is less to transfer, and a GPU casts faster.
    moved = tensor.to(device)
    copy = moved.to(
        dtype or tensor.dtype, copy=moved is tensor, memory_format=torch.contiguous_format
    )
    drop_mapped_pages()
    return copy


def drop_mapped_pages() -> None:
    """Release the RAM that mapped files use. Their tensors stay valid and are reread on use."""
    if hasattr(mmap, "MADV_DONTNEED"):
        for mapping in _MAPPINGS:
            mapping.madvise(mmap.MADV_DONTNEED)


@contextmanager
def explain_damage(path: Path) -> Iterator[None]:
    """Parsers raise nearly every type of error on a damaged file; turn them into one."""
    try:
        yield
    except (UserError, MemoryError):
        raise
    except Exception as error:
        cause = f"{type(error).__name__}: {error}"[:120]
        if "weights_only" in str(error):  # torch's own text advises turning the protection off
            cause = "its pickle holds more than tensors and plain data"
        raise UserError(
            f"cannot read {path}: it is cut short, damaged or in another format ({cause}). "
            "Copy or download it again; in a Git clone, run `git lfs pull`."
        ) from error


def _map_bytes(path: Path) -> torch.Tensor:
    # torch and safetensors map files copy-on-write, and such pages cannot safely be released.
    with path.open("rb") as file:
        mapping = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
    _MAPPINGS.add(mapping)
    with warnings.catch_warnings(action="ignore"):  # torch warns that the buffer is not writable
        return torch.frombuffer(mapping, dtype=torch.uint8)


def _view(data: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    """View bytes as `dtype` through a new storage, since a file need not align its tensors."""
    if not len(data):
        return torch.empty(0, dtype=dtype)
    return torch.frombuffer(data.numpy(), dtype=dtype)


def _map_safetensors(path: Path) -> dict[str, torch.Tensor]:
    with safe_open(path, "numpy") as file:  # checks the header against the file
        names = file.offset_keys()
    data = _map_bytes(path)
    start = 8 + int.from_bytes(data[:8].numpy().tobytes(), "little")
    header = json.loads(data[8:start].numpy().tobytes())
    dtypes = {code: dtype for dtype, code in _CODES.items()}
    tensors = {}
    for name in names:
        entry = header[name]
        part = data[start:][slice(*entry["data_offsets"])]
        tensors[name] = _view(part, dtypes[entry["dtype"]]).view(entry["shape"])
    return tensors


def _map_pickle(path: Path) -> dict[str, torch.Tensor]:
    if zipfile.is_zipfile(path):
        data, records = _map_bytes(path), {}
        with zipfile.ZipFile(path) as archive:
            for member in archive.infolist():
                if member.compress_type == zipfile.ZIP_STORED:
                    end = member.header_offset + 30  # two lengths end the fixed part of a header
                    start = end + sum(struct.unpack_from("<HH", data.numpy().data, end - 4))
                    records[start] = data[start : start + member.file_size]
        on_meta = torch.load(path, map_location="meta", weights_only=True)
        starts = [getattr(t.untyped_storage(), "_checkpoint_offset", -1) for t in on_meta.values()]
        if set(starts) <= records.keys():
            return {
                name: _view(records[start], t.dtype).as_strided(
                    t.shape, t.stride(), t.storage_offset()
                )
                for (name, t), start in zip(on_meta.items(), starts, strict=True)
            }
    # Files from before PyTorch 1.6, and repacked ones, can only be loaded whole.
    loaded = torch.load(path, map_location="cpu", weights_only=True)
    return {name: tensor.detach() for name, tensor in loaded.items()}
