"""Weight files are written and read a block at a time, and fetched without extras."""

import fnmatch
import re
import sys
import weakref
from pathlib import Path

import huggingface_hub
import pytest
import torch
from safetensors.torch import load_file

from relora.formats.adapter import Update
from relora.formats.streaming import Change, Totals, merged_blocks
from relora.formats.weight_files import map_file, map_weights, write_shards
from relora.util.hub import model_folder, weight_files


def specs(tensors):
    return {name: (tensor.dtype, tuple(tensor.shape)) for name, tensor in tensors.items()}


@pytest.mark.parametrize(("limit", "files"), [(10**6, 1), (40, 3)])
def test_safetensors_reads_what_was_written(tmp_path, limit, files):
    tensors = {
        "odd": torch.randn(3).bfloat16(),
        "scalar": torch.tensor(3.0, dtype=torch.float64),
        "empty": torch.zeros(0, 4),
        "transposed": torch.randn(4, 5).T,
        "flags": torch.tensor([True, False]),
    }
    blocks = (block for t in tensors.values() for block in (t.split(2) if t.dim() else [t]))
    write_shards(tmp_path, specs(tensors), blocks, limit)
    assert len(weight_files(tmp_path)) == files
    loaded = {name: t for path in weight_files(tmp_path) for name, t in load_file(path).items()}
    torch.testing.assert_close(loaded, tensors, atol=0, rtol=0)
    torch.testing.assert_close(map_weights(tmp_path), tensors, atol=0, rtol=0)


@pytest.mark.parametrize("shapes", [[(2, 2)], [(4, 2)], [(2, 3)], [(3, 2), (1, 2)]])
def test_blocks_that_do_not_match_the_specs_are_an_error(tmp_path, shapes):
    with pytest.raises(ValueError):
        write_shards(tmp_path, {"w": (torch.float32, (3, 2))}, map(torch.ones, shapes))


def test_a_block_is_freed_before_the_next_is_made(tmp_path):
    made = []

    def block(_):
        assert all(reference() is None for reference in made)
        tensor = torch.ones(1, 2)
        made.append(weakref.ref(tensor))
        return tensor

    write_shards(tmp_path, {"w": (torch.float32, (3, 2))}, map(block, range(3)))
    assert len(made) == 3


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
@pytest.mark.parametrize("name", ["model.safetensors", "model.bin"])
def test_memory_does_not_grow_with_the_tensor(tmp_path, name):
    def resident():
        return int(re.search(r"VmRSS:\s+(\d+)", Path("/proc/self/status").read_text())[1]) * 1024

    weights = {"w": torch.ones(2**16, 1024)}
    size = weights["w"].nbytes
    if name.endswith(".bin"):
        torch.save(weights, tmp_path / name)
    else:
        write_shards(tmp_path, specs(weights), weights.values())
    change = Change(1.0, update=Update(torch.ones(2, 1024), torch.ones(2**16, 2), 1.0))
    del weights
    before = resident()
    task = ("w", map_file(tmp_path / name)["w"], [change], torch.float32)
    blocks = merged_blocks([task], Totals())
    assert max(resident() for _ in blocks) - before < size / 2


@pytest.mark.parametrize(
    ("offered", "weights", "wanted"),
    [
        (["model.safetensors", "pytorch_model.bin"], True, ["model.safetensors"]),
        (["model.safetensors"], False, []),
        (["pytorch_model.bin", "tf_model.h5"], True, ["pytorch_model.bin"]),
        (["model.safetensors.index.json", "1.safetensors", "whole.safetensors"], True, None),
    ],
)
def test_only_the_needed_files_are_downloaded(tmp_path, monkeypatch, offered, weights, wanted):
    def download(repo, revision, allow_patterns, ignore_patterns):
        for name in [*offered, "config.json", "LICENSE", "onnx/config.json", "onnx/model.onnx"]:
            allowed, ignored = (
                any(fnmatch.fnmatch(name, pattern) for pattern in patterns)
                for patterns in (allow_patterns, ignore_patterns)
            )
            if allowed and not ignored:
                (tmp_path / name).write_text('{"weight_map": {"w": "1.safetensors"}}')
        return str(tmp_path)

    monkeypatch.setattr(huggingface_hub, "snapshot_download", download)
    found = {path.name for path in model_folder("someone/model", weights).iterdir()}
    assert found == {"config.json", "LICENSE", *(offered[:2] if wanted is None else wanted)}
