"""What it means for an architecture to pass."""

import contextlib
import io
import json
import re

import tiny
import torch
from architectures.cuda_autocast import cuda_autocast
from architectures.shapes import tiny_config, tiny_model
from peft import PeftModel
from safetensors.torch import load_file

import merge_lora
from relora.formats.transformers_model import tied_weights
from relora.formats.weight_files import map_weights
from relora.util.errors import UserError


def check_with_gpu_types(kind, folder, corpus, **options):
    with cuda_autocast():
        return check(kind, folder, corpus, dtype="bfloat16", mixed_precision="bf16", **options)


def check(kind, folder, corpus, **options):
    """None if it passes, or the one line that refuses it. Anything else is raised."""
    try:
        model = tiny_model(kind)
        for parameter in model.parameters():  # a zero layer would keep the gradient from others
            parameter.data += 0.02 * torch.randn_like(parameter)
    except UserError:  # the trainer must then refuse the config alone
        model = tiny_config(kind)
    base = tiny.save_base(folder / "base", corpus, model)
    settings = {"model_name_or_path": base, "dataset": corpus, "max_eval_samples": 4}
    settings |= {"max_steps": 4, "relora_steps": 2, "relora_warmup_steps": 0} | options
    with contextlib.redirect_stdout(io.StringIO()) as printed, contextlib.redirect_stderr(printed):
        try:
            run = tiny.train(folder / "run", **settings, save_steps=3)
        except SystemExit as stop:
            (line,) = re.findall("^error: (.*)", printed.getvalue(), re.MULTILINE)
            assert stop.code == 2 and not (folder / "run/metrics.jsonl").exists(), line
            return line.replace(str(base), "the base")
        resume = {"resume_from_checkpoint": run / "checkpoint-3"}
        tiny.assert_identical(tiny.train(folder / "resumed", **settings, **resume), run)
        # Two steps, since A has no gradient in the first.
        step = settings | {"max_steps": 2, "method": "lora", "relora_steps": None, "optim": "sgd"}
        fast, plain = (
            tiny.train(folder / f"fast_{on}", **step, fast_paths=on) for on in (True, False)
        )
        exact = None
        if "mixed_precision" in options:
            float32 = {"dtype": "float32", "mixed_precision": "no", "fast_paths": False}
            exact = tiny.train(folder / "exact", **step | float32)
        try:
            merge_lora.main(["--adapter", str(run), "--output_dir", f"{folder}/merged", "--verify"])
        except SystemExit as stop:
            raise AssertionError(f"{stop.code}: {printed.getvalue().splitlines()[-1]}") from None

    def load(path):
        loaded, report = type(model).from_pretrained(path, output_loading_info=True)
        assert not any(report.values()), report
        return loaded.eval()

    before, after = load(base).state_dict(), load(run / "final").state_dict()
    changed = {n.removesuffix(".weight") for n in before if not torch.equal(before[n], after[n])}
    expected = _adapted(printed.getvalue(), run)
    # Each use of a shared weight has an adapter of its own, so such a model must be saved untied.
    ties = {*tied_weights(model)}
    untied = ties if any(f"{name}.weight" in ties for name in expected) else set()
    assert map_weights(run / "final").keys() == map_weights(base).keys() | untied
    if exact:  # where the true gradient is zero, only float32's noise moves an adapter
        expected -= _without_gradient(exact) - changed
    assert changed == expected, f"not as in the summary: {sorted(changed ^ expected)[:4]}"
    torch.testing.assert_close(load(folder / "merged").state_dict(), after, rtol=0, atol=1e-6)
    adapted = PeftModel.from_pretrained(load(base), run / "adapter")
    found, wanted = (_logits(model) for model in (adapted, load(run / "final")))
    assert (found - wanted).norm() < 1e-3 * (wanted - _logits(load(base))).norm()
    if exact:
        _assert_as_accurate(plain, fast, exact)
    else:
        _assert_same_gradients(plain, fast)
    return None


def _logits(model):
    with torch.no_grad():
        return model(input_ids=tiny.IDS, use_cache=False).logits


def _adapted(printed, run):
    """The adapter's modules, once they are seen to be of the kinds that the summary lists."""
    config = json.loads((run / "adapter/adapter_config.json").read_text())
    names = {*config["target_modules"], *config.get("target_parameters", ())}
    names = {name.removesuffix(".weight") for name in names}
    listed = set(
        re.search(r"adapted: (.*?)( \(\d+ blocks.*)?$", printed, re.MULTILINE)[1].split(", ")
    )
    kinds = {re.split(r"\.\d+\.", re.sub(r"\.\d+$", ".N", name))[-1] for name in names}
    assert kinds == listed or ("..." in listed and listed - {"..."} < kinds), kinds ^ listed
    return names


def _gradients(run):
    """SGD's momentum is the sum of the two steps' gradients."""
    return load_file(run / "checkpoint-2/optimizer.safetensors")


def _without_gradient(run):
    norms = {name: part.norm() for name, part in _gradients(run).items() if ".lora_B." in name}
    noise = 1e-7 * max(norms.values())
    return {name.partition(".lora_B.")[0] for name, norm in norms.items() if norm <= noise}


def _assert_same_gradients(plain, fast):
    torch.testing.assert_close(tiny.losses(fast), tiny.losses(plain), rtol=1e-5, atol=0)
    ours, theirs = _gradients(fast), _gradients(plain)
    assert ours.keys() == theirs.keys()
    noise = 1e-7 * max(map(torch.norm, theirs.values()))  # where the true gradient is zero
    for name in theirs:
        assert (ours[name] - theirs[name]).norm() <= 1e-3 * theirs[name].norm() + noise, name


def _assert_as_accurate(plain, fast, exact):
    """In 16 bits, the fast paths are about as close to the float32 run as the plain code is."""
    torch.testing.assert_close(tiny.losses(fast), tiny.losses(exact), rtol=1e-2, atol=0)
    ours, theirs, true = map(_gradients, (fast, plain, exact))
    assert ours.keys() == theirs.keys() == true.keys()
    noise = 0.01 * max(map(torch.norm, true.values()))
    for name in true:
        error, plain_error = ((found[name] - true[name]).norm() for found in (ours, theirs))
        # The last term is for a router that rounding makes pick another expert.
        assert error <= 2 * plain_error + noise + 0.1 * true[name].norm(), name
