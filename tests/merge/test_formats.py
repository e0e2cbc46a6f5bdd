"""Other tools' adapters merge to the right model, and any adapter converts to PEFT's format."""

import tarfile

import peft
import pytest
import torch
from merge import foreign, tiny
from merge.tiny import assert_same_logits, load, refusal, run, save_base, simple_case

from relora.formats.adapter import Adapter, Update
from relora.formats.peft import read_peft, write_peft

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")

EVERYTHING = r".*(_proj|embed_tokens)"


def assert_merges_and_converts(adapter, root, model):
    base = root / "base"
    assert_same_logits(run(adapter, root / "out", "--base", base, "--verify"), model)
    converted = run(adapter, root / "peft", "--base", base, "--to_peft")
    with pytest.raises(SystemExit, match="2"):  # and the base stays
        run(adapter, base, "--base", base, "--to_peft", "--overwrite")
    reloaded = peft.PeftModel.from_pretrained(load(base), converted)
    torch.testing.assert_close(tiny.logits(reloaded), tiny.logits(model), atol=5e-5, rtol=1e-4)
    assert_same_logits(run(converted, root / "again"), model)


@pytest.mark.parametrize("canonical", [False, True])
def test_nemo_matches_each_ranks_forward_pass(tmp_path, canonical):
    factors = foreign.megatron_factors(canonical)
    model = foreign.run_as_megatron(load(save_base(tmp_path / "base")), factors, ranks=2)
    archive = foreign.save_nemo(tmp_path / "no_telling_suffix", factors, ranks=2, stages=2)
    assert_merges_and_converts(archive, tmp_path, model)


def test_nemo_gives_one_result_however_it_is_split_or_packed(tmp_path):
    base, factors = save_base(tmp_path / "base"), foreign.megatron_factors()
    splits = [(1, 1), (2, 1), (1, 2), (2, 2)]
    paths = [foreign.save_nemo(tmp_path / f"{t}{p}.nemo", factors, t, p) for t, p in splits]
    old = {"mode": "w:gz", "stack": "language_model.encoder"}
    paths.append(foreign.save_nemo(tmp_path / "old.nemo", factors, **old))
    with tarfile.open(paths[3]) as archive:
        archive.extractall(tmp_path / "unpacked", filter="data")
    results = {
        (run(path, tmp_path / f"out{i}", "--base", base) / "model.safetensors").read_bytes()
        for i, path in enumerate([*paths, tmp_path / "unpacked"])
    }
    assert len(results) == 1
    assert results != {(base / "model.safetensors").read_bytes()}


def test_nemo_without_alpha_has_scale_one(tmp_path):
    base, factors = save_base(tmp_path / "base"), foreign.megatron_factors()
    config = {"lora_tuning": {"adapter_dim": foreign.RANK}}
    archive = foreign.save_nemo(tmp_path / "a.nemo", factors, peft=config)
    out = run(archive, tmp_path / "out", "--base", base, "--weights", foreign.ALPHA / foreign.RANK)
    assert_same_logits(out, foreign.run_as_megatron(load(base), factors, ranks=1))


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"peft": {"lora_tuning": {"adapter_dim": 4, "weight_tying": True}}}, "weight_tying"),
        ({"peft": {"lora_tuning": {"adapter_dim": 8}}}, "rank 4, not 8"),
        ({"virtual_pipeline_model_parallel_size": 2}, "virtual"),
        ({"tensor_model_parallel_size": 4}, "mp_rank_02"),
        ({"stack": "encoder"}, "model.encoder.layers.0"),
    ],
)
def test_nemo_refusals(tmp_path, capsys, changes, cause):
    archive = foreign.save_nemo(tmp_path / "a.nemo", foreign.megatron_factors(), 2, **changes)
    assert cause in refusal(capsys, archive, tmp_path / "out", "--to_peft")


@pytest.mark.parametrize("old", [False, True])
def test_swift(tmp_path, old):
    model = simple_case(tmp_path, target_modules=EVERYTHING)
    assert_merges_and_converts(foreign.save_swift(tmp_path / "swift", model, old), tmp_path, model)


@pytest.mark.parametrize("option", ["use_qa_lora", "use_merged_linear"])
def test_swift_refusals(tmp_path, capsys, option):
    folder = foreign.save_swift(tmp_path / "swift", simple_case(tmp_path), **{option: True})
    assert option in refusal(capsys, folder, tmp_path / "out", "--base", tmp_path / "base")


@pytest.mark.parametrize(("interleave", "safetensors"), [(False, True), (True, False)])
def test_opennmt(tmp_path, interleave, safetensors):
    model = simple_case(tmp_path, "biased", target_modules=EVERYTHING, bias="lora_only")
    path = foreign.save_opennmt(tmp_path / "m_step_9.pt", model, interleave, safetensors)
    path = path.with_suffix(".safetensors") if safetensors else path
    assert_merges_and_converts(path, tmp_path, model)


@pytest.mark.parametrize("lost", ["m.pt", "m.safetensors"])
def test_opennmt_needs_both_of_its_files(tmp_path, capsys, lost):
    foreign.save_opennmt(tmp_path / "m.pt", simple_case(tmp_path), safetensors=True)
    (tmp_path / lost).unlink()
    (left,) = tmp_path.glob("m.*")
    assert lost in refusal(capsys, left, tmp_path / "out", "--to_peft")


@pytest.mark.parametrize(
    ("kind", "options"),
    [
        ("gpt2", {"target_modules": ["c_proj", "wte"], "modules_to_save": ["ln_f"]}),
        ("llama", {"use_dora": True, "use_rslora": True, "rank_pattern": {"0.mlp.up_proj": 5}}),
        ("biased", {"lora_bias": True, "bias": "all", "alpha_pattern": {"k_proj": 2}}),
    ],
)
def test_peft_loads_what_was_read_and_written_back(tmp_path, kind, options):
    model = simple_case(tmp_path, kind, **options)
    (tmp_path / "copy").mkdir()
    write_peft(read_peft(tmp_path / "adapter"), tmp_path / "copy")
    reloaded = peft.PeftModel.from_pretrained(load(tmp_path / "base"), tmp_path / "copy")
    torch.testing.assert_close(tiny.logits(reloaded), tiny.logits(model))


def test_written_factors_and_scales_come_back_exactly(tmp_path):
    updates = {
        f"layers.{layer}.q": Update(torch.randn(rank, 6), torch.randn(rank, 5).T, scale)
        for layer, rank, scale in [(1, 2, 0.5), (11, 3, 2.0), (12, 3, 1 / 3)]
    }
    write_peft(Adapter(updates), tmp_path)
    found = read_peft(tmp_path).updates
    assert found.keys() == updates.keys()
    for name, update in updates.items():
        assert torch.equal(found[name].A, update.A) and torch.equal(found[name].B, update.B)
        assert found[name].scale == update.scale
        found[name].A.zero_()  # a copy, not the read-only file
