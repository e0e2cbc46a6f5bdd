"""final/, adapter/ on its base and a merge are one model, and none of them holds NaN."""

import pytest
import torch
from architectures import shapes
from peft import PeftModel
from safetensors.torch import load_file, save_file
from tiny import eval_losses, needs_pinned_transformers, save_base, tiny_model, train
from transformers import AutoModelForCausalLM

import merge_lora
from relora.formats.transformers_model import load_model

DEAD = "model.layers.0.mlp.up_proj"


def merge(adapter, output, *flags):
    merge_lora.main(["--adapter", str(adapter), "--output_dir", str(output), *flags])
    return output


def in_float32(model):
    return {name: t for name, t in model.state_dict().items() if t.dtype == torch.float32}


@pytest.mark.parametrize(
    ("kind", "dtype", "options"),
    [
        ("deepseek_v3", "bfloat16", {"modules_to_save": "gate"}),
        *(
            pytest.param(*case, marks=pytest.mark.slow)
            for case in [
                ("deepseek_v3", "float16", {"method": "full"}),
                ("ernie4_5_moe", "bfloat16", {"method": "full"}),  # its tensors are renamed
                ("gpt_oss", "float16", {"modules_to_save": "all-norm"}),  # in float16 alone
            ]
        ),
    ],
    ids=str,
)
def test_what_transformers_keeps_in_float32_is_never_rounded(
    tmp_path, corpus, kind, dtype, options
):
    model = shapes.tiny_model(kind)
    for tensor in filter(torch.is_floating_point, model.state_dict().values()):
        tensor += 0.02 * torch.randn_like(tensor)
    base = save_base(tmp_path / "base", corpus, model)
    settings = {"model_name_or_path": base, "dataset": corpus, "max_eval_samples": 4}
    run = train(tmp_path / "run", **settings, **options, max_steps=2, export_dtype=dtype)

    def load(folder):
        return AutoModelForCausalLM.from_pretrained(folder, dtype=dtype)

    if (run / "adapter").exists():
        exact = PeftModel.from_pretrained(load(base), run / "adapter").merge_and_unload()
    else:
        exact = load(run / "checkpoint-2")
    wanted = in_float32(exact)
    assert wanted and all(not torch.equal(t, t.to(getattr(torch, dtype))) for t in wanted.values())
    for folder in (run / "final", merge(run, tmp_path / "merged", "--dtype", dtype, "--verify")):
        torch.testing.assert_close(in_float32(load(folder)), wanted, rtol=0, atol=0)
        stored = load_file(folder / "model.safetensors").values()
        assert sum(tensor.dtype == torch.float32 for tensor in stored) == len(wanted)
    # Loading all in float32 for the sake of those few would double the memory.
    assert in_float32(load_model(run / "final").model).keys() == wanted.keys()


@needs_pinned_transformers
def test_a_trained_router_of_a_bf16_base_is_float32_in_the_default_exports(tmp_path, corpus):
    base = save_base(tmp_path / "base", corpus, shapes.tiny_model("deepseek_v3").bfloat16())
    settings = {"model_name_or_path": base, "dataset": corpus, "max_eval_samples": 4}
    run = train(tmp_path / "run", **settings, modules_to_save="gate", max_steps=2)
    saved = load_file(run / "adapter/adapter_model.safetensors")
    routers = {k.removeprefix("base_model.model."): saved[k] for k in saved if ".gate.weight" in k}
    assert routers
    for folder in (run / "final", merge(run, tmp_path / "merged")):
        found = load_file(folder / "model.safetensors")
        torch.testing.assert_close({key: found[key] for key in routers}, routers, rtol=0, atol=0)


@pytest.mark.parametrize(("value", "options"), [(0, {}), (1e-10, {"dtype": "float16"})])
def test_dora_names_the_layers_with_a_row_of_zeros(tmp_path, corpus, refused, value, options):
    model = tiny_model()
    model.get_submodule(DEAD).weight.data[3] = value
    base = save_base(tmp_path / "base", corpus, model)
    settings = {"model_name_or_path": base, "dataset": corpus, "use_dora": True} | options
    assert refused(tmp_path / "run", **settings).endswith(f"--exclude_modules {DEAD}")
    run = train(tmp_path / "run", **settings, exclude_modules=DEAD)
    assert eval_losses(run)[-1] < eval_losses(run)[0]


def test_weights_with_nan_are_refused_before_training(tmp_path, corpus, fine_tuning, refused):
    model = tiny_model()
    model.model.embed_tokens.weight.data[-1, 0] = torch.nan  # which no text may ever use
    base = save_base(tmp_path / "base", corpus, model)
    error = refused(tmp_path / "run", model_name_or_path=base, dataset=corpus)
    assert "model.embed_tokens.weight" in error and "NaN" in error

    adapter = train(tmp_path / "first", **fine_tuning, max_steps=1) / "adapter"
    saved = load_file(path := adapter / "adapter_model.safetensors")
    save_file(saved | {min(saved): saved[min(saved)] * torch.nan}, path)
    assert min(saved) in refused(tmp_path / "run", model_name_or_path=adapter, dataset=corpus)


def test_an_export_with_nan_is_not_written(tmp_path, fine_tuning, refused, monkeypatch):
    """The live weights are finite, and only their merge is not."""

    def magnitude(_layer):
        return torch.tensor([torch.nan])

    monkeypatch.setattr("relora.weights.exact.magnitude", magnitude)
    assert "holds NaN" in refused(tmp_path, **fine_tuning, max_steps=1)
    assert (tmp_path / "checkpoint-1").exists() and not (tmp_path / "final").exists()


def test_a_run_starts_from_an_adapter_with_wrappers_in_its_names(tmp_path, fine_tuning):
    settings = fine_tuning | {"max_steps": 2}
    first = train(tmp_path / "first", **settings, modules_to_save="norm")
    path = first / "adapter/adapter_model.safetensors"
    wrapped = {
        "_orig_mod." + key.replace(".mlp.", "._checkpoint_wrapped_module.mlp."): tensor.clone()
        for key, tensor in load_file(path).items()
    }
    save_file(wrapped, path)
    onward = settings | {"model_name_or_path": first / "adapter"}
    for method in ("lora", "llamapro"):  # the first continues the adapter, the second merges it
        run = train(tmp_path / method, **onward, method=method)
        assert eval_losses(run)[0] == pytest.approx(eval_losses(first)[-1], abs=1e-5)
