"""Whatever happens to a file, a merge ends with a result or a `UserError`, never a traceback."""

import json
import shutil

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from merge import foreign, tiny

from relora.merge.locate import read_any_adapter, resolve_adapter
from relora.merge.models import merge
from relora.util.errors import UserError

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")

# The file to damage: the adapter and the base that it belongs to.
FILES = {
    "adapter/adapter_config.json": ("adapter", "base"),
    "adapter/adapter_model.safetensors": ("adapter", "base"),
    "base/config.json": ("adapter", "base"),
    "base/model.safetensors": ("adapter", "base"),
    "sharded/model.safetensors.index.json": ("adapter", "sharded"),
    "pickled/pytorch_model.bin": ("adapter", "pickled"),
    "a.nemo": ("a.nemo", "base"),
    "zipped.nemo": ("zipped.nemo", "base"),
    "swift/default/adapter_config.json": ("swift", "base"),
    "swift/default/adapter_model.bin": ("swift", "base"),
    "m.pt": ("m.pt", "base"),
}


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    root = tmp_path_factory.mktemp("damage")
    model = tiny.simple_case(root, target_modules=["q_proj"])
    tiny.load(root / "base").save_pretrained(root / "sharded", max_shard_size="9KB")
    shutil.copytree(root / "base", root / "pickled", ignore=shutil.ignore_patterns("model.*"))
    torch.save(tiny.tensors(root / "base"), root / "pickled/pytorch_model.bin")
    foreign.save_nemo(root / "a.nemo", foreign.megatron_factors(), ranks=2)
    foreign.save_nemo(root / "zipped.nemo", foreign.megatron_factors(), mode="w:gz")
    foreign.save_opennmt(root / "m.pt", model, interleave=True)
    foreign.save_swift(root / "swift", model, old=True)
    return root


def merged_with(root, file, damage):
    """The output's bytes when `file` is damaged, or None if that is refused."""
    adapter, base = FILES[file]
    whole = (root / file).read_bytes()
    (root / file).unlink()  # a new file, since the old one may still be mapped
    (root / file).write_bytes(damage(whole))
    try:
        path, _ = resolve_adapter(str(root / adapter))
        merge(root / base, [(read_any_adapter(path), 1.0)], root / "out")
        return (root / "out/model.safetensors").read_bytes()
    except UserError:
        return None
    finally:
        (root / file).unlink()
        (root / file).write_bytes(whole)


PLACE = st.integers(0, 2**16 - 1)


@pytest.mark.parametrize("file", FILES)
def test_a_truncated_file_is_refused_unless_only_padding_was_lost(root, file):
    intact = merged_with(root, file, bytes)
    assert intact

    @settings(max_examples=20)
    @given(PLACE)
    def check(place):
        assert merged_with(root, file, lambda data: data[: place % len(data)]) in (None, intact)

    check()


@pytest.mark.parametrize("examples", [20, pytest.param(500, marks=pytest.mark.slow)])
@pytest.mark.parametrize("file", FILES)
def test_overwritten_bytes_never_cause_a_traceback(root, file, examples):
    @settings(max_examples=examples)
    @given(PLACE, st.binary(min_size=1, max_size=3) | st.sampled_from([b"0", b"9", b"x", b"-"]))
    def check(place, noise):
        def overwrite(data):
            start = place % len(data)
            return data[:start] + noise + data[start + len(noise) :]

        merged_with(root, file, overwrite)

    check()


@pytest.mark.slow
@pytest.mark.parametrize("file", [name for name in FILES if name.endswith(".json")])
def test_values_of_the_wrong_type_never_cause_a_traceback(root, file):
    original = tiny.read(root / file)
    for key in original:
        for value in [None, 0, -1.5, "x", [], [1], {"x": "y"}]:
            text = json.dumps(original | {key: value}).encode()
            merged_with(root, file, lambda _, text=text: text)
