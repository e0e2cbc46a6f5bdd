"""A 16-bit export keeps updates that are far smaller than its steps."""

import re

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from safetensors.torch import load_file
from tiny import losses, save_base, tiny_model, train, weights

import merge_lora
from relora.formats import streaming as stream
from relora.formats.rounding import round_to

NARROW = [torch.bfloat16, torch.float16]
AUTO = {"resume_from_checkpoint": "auto"}


@pytest.mark.parametrize("dtype", NARROW)
@pytest.mark.parametrize("value", [1.0001, -0.0213, 300.3, 1.3e-6, -2e-8, 6.1e-5])
def test_it_takes_one_of_the_two_neighbours_and_is_unbiased(dtype, value):
    rounded = round_to(torch.full((65_521,), value), dtype, "stochastic", "w")
    low, high = rounded.unique()
    assert low.double() < value < high.double() and torch.nextafter(low, high) == high
    assert abs(rounded.double().mean() - value) < 3e-4 * (high - low).double()


@pytest.mark.parametrize("dtype", NARROW)
def test_every_value_that_the_type_holds_keeps_its_bytes(dtype):
    bits = torch.arange(-(2**15), 2**15).short()
    bits = bits[~bits.view(dtype).isnan()]
    rounded = round_to(bits.view(dtype).float(), dtype, "stochastic", "w")
    assert torch.equal(rounded.view(torch.int16), bits)


@given(st.integers(0, 150_000), st.sampled_from(NARROW))
def test_the_bytes_follow_the_name_and_not_the_split(cut, dtype):
    exact = torch.randn(150_000, generator=torch.Generator().manual_seed(0))
    whole = round_to(exact, dtype, "stochastic", "w")
    parts = [round_to(exact[a:b], dtype, "stochastic", "w", a) for a, b in [(0, cut), (cut, None)]]
    assert torch.equal(torch.cat(parts), whole)
    assert not torch.equal(round_to(exact, dtype, "stochastic", "v"), whole)


@pytest.fixture
def small_update(tmp_path, corpus):
    model = tiny_model(hidden_size=128, intermediate_size=256).bfloat16()
    base = save_base(tmp_path / "base", corpus, model)
    return {"model_name_or_path": base, "dataset": corpus, "learning_rate": 1e-5, "max_steps": 20}


def merged(run, output, *flags):
    merge_lora.main(["--adapter", str(run), "--output_dir", str(output), *flags])
    return output


def flat(folder):
    return torch.cat([tensor.flatten() for tensor in weights(folder).values()]).double()


@pytest.mark.parametrize(("rounding", "least", "most"), [(None, 0.9, 1.1), ("nearest", 0, 0.5)])
def test_final_and_the_merge_keep_the_same_share(
    tmp_path, small_update, capsys, rounding, least, most
):
    run = train(tmp_path / "run", **small_update, rounding=rounding)
    out = merged(run, tmp_path / "out", "--verify", *(["--rounding", rounding] if rounding else []))
    printed = capsys.readouterr()
    start = flat(small_update["model_name_or_path"])
    update = flat(merged(run, tmp_path / "exact", "--dtype", "float32")) - start
    reported = re.findall(r"lost to rounding: ([\d.]+)%", printed.out)
    for folder, lost in zip((run / "final", out), reported, strict=True):
        kept = ((flat(folder) - start) @ update / (update @ update)).item()
        assert least < kept < most and float(lost) == pytest.approx(
            max(0, 100 - 100 * kept), abs=0.2
        )
    assert printed.err.count("--rounding stochastic") == (2 if rounding else 0)
    assert (
        flat(out) != flat(run / "final")
    ).double().mean() < 1e-3  # float32 sums in another order
    files = [small_update["model_name_or_path"], run / "final", out]
    heads = [load_file(folder / "model.safetensors")["lm_head.weight"] for folder in files]
    assert torch.equal(heads[0], heads[1]) and torch.equal(heads[0], heads[2])


@pytest.mark.parametrize("kind", ["llama", "gpt_oss", "mixtral"])
@pytest.mark.parametrize("rounding", ["stochastic", "nearest"])
def test_verify_catches_a_wrong_merge_that_rounding_hides(
    tmp_path, corpus, monkeypatch, kind, rounding
):
    from architectures.shapes import tiny_model

    base = save_base(tmp_path / "base", corpus, tiny_model(kind).bfloat16())
    targets = "all-linear" if kind == "llama" else "all-experts"
    settings = {"model_name_or_path": base, "dataset": corpus, "target_modules": targets}
    run, flags = train(tmp_path / "run", **settings, learning_rate=1e-4), ["--rounding", rounding]
    right = merged(run, tmp_path / "right", "--verify", *flags)
    monkeypatch.setattr(stream, "_BLOCK", 100)
    assert torch.equal(flat(merged(run, tmp_path / "in_blocks", *flags)), flat(right))
    real = stream.Change.factors
    monkeypatch.setattr(stream.Change, "factors", lambda c: (0.5 * real(c)[0], real(c)[1]))
    with pytest.raises(SystemExit, match="--verify failed"):
        merged(run, tmp_path / "wrong", "--verify", *flags)


@pytest.mark.parametrize("options", [{"method": "full"}, {"warm_start_steps": 15}], ids=str)
def test_dense_weights_keep_their_update_too(tmp_path, small_update, options):
    run, start = train(tmp_path / "run", **small_update, **options), flat(tmp_path / "base")
    update = flat(merged(run, tmp_path / "exact")) - start
    for folder in (run / "final", merged(run, tmp_path / "out", "--dtype", "bfloat16", "--verify")):
        assert 0.9 < (flat(folder) - start) @ update / (update @ update) < 1.1


def test_a_resumed_run_keeps_its_rounding_until_it_is_finished(tmp_path, small_update, capsys):
    settings = small_update | {"dtype": "bfloat16", "save_steps": 10}
    run = train(tmp_path / "run", **settings, rounding="nearest")
    nearest, resume = flat(run / "final"), {"resume_from_checkpoint": run / "checkpoint-10"}
    again = train(tmp_path / "again", **settings, **resume)
    assert torch.equal(flat(again / "final"), nearest) and losses(again) == losses(run)
    with pytest.raises(SystemExit):
        train(tmp_path / "other", **settings, **resume, rounding="stochastic")
    assert "--rounding was nearest" in capsys.readouterr().err
    train(run, **settings, **AUTO, rounding="stochastic")
    assert not torch.equal(flat(run / "final"), nearest)
