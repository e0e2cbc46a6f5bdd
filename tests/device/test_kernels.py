"""Attention for packed examples, the options for other kernels, and the compiler's graphs."""

import inspect
import sys
from itertools import pairwise
from types import ModuleType, SimpleNamespace

import pytest
import torch
import yaml
from tiny import assert_alike, rows, save_base, tiny_model, train
from torch.nn import functional

import train_relora
from relora.config import Config
from relora.fast import packed
from relora.loss import predict
from relora.run import distributed
from relora.util.errors import UserError

LENGTHS = [[5, 3, 4], [2, 10]]


def packed_batch():
    ids = torch.randint(301, (2, 12), generator=torch.Generator().manual_seed(0))
    positions = torch.stack([torch.cat([torch.arange(n) for n in row]) for row in LENGTHS])
    labels = ids.masked_fill(positions == 0, -100)
    return {"input_ids": ids, "labels": labels, "position_ids": positions}


def loss_and_gradients(model, batches):
    model.eval().zero_grad()
    (loss := sum(predict(model, batch).loss for batch in batches)).backward()
    return loss, [parameter.grad.clone() for parameter in model.parameters()]


def one_by_one(model):
    examples = packed_batch()["input_ids"].view(1, -1).split([*LENGTHS[0], *LENGTHS[1]], 1)
    return loss_and_gradients(model, [{"input_ids": ids, "labels": ids} for ids in examples])


@pytest.mark.parametrize(
    ("kind", "changes", "needs_mask"),
    [
        *[(kind, {}, False) for kind in ("llama", "qwen2", "gpt_neox", "mixtral")],
        ("mixtral", {"sliding_window": 4}, True),
    ],
)
def test_packed_examples_are_attended_to_one_by_one(monkeypatch, kind, changes, needs_mask):
    model = tiny_model(kind, **changes)
    expected, masks, real = one_by_one(model), [], functional.scaled_dot_product_attention
    packed.attend_by_example(model)

    def watched(*tensors, attn_mask=None, **options):
        masks.append(attn_mask is not None)
        return real(*tensors, attn_mask=attn_mask, **options)

    monkeypatch.setattr(functional, "scaled_dot_product_attention", watched)
    found = loss_and_gradients(model, [packed_batch()])
    torch.testing.assert_close(found, expected, rtol=1e-4, atol=1e-5)
    assert set(masks) == {needs_mask}


def test_the_variable_length_kernel_gets_what_its_signature_asks_for(monkeypatch):
    """It runs on CUDA alone, so its documented meaning stands in for it."""
    signature, calls = inspect.signature(packed.varlen_attn), []

    def reference(*arguments, **options):
        given = SimpleNamespace(**signature.bind(*arguments, **options).arguments)
        calls.append((given.cu_seq_q.tolist(), given.cu_seq_q.dtype, given.window_size))
        parts = [
            functional.scaled_dot_product_attention(
                *(t[start:end].transpose(0, 1) for t in (given.query, given.key, given.value)),
                is_causal=True,
                scale=given.scale,
            )
            for start, end in pairwise(given.cu_seq_q)
        ]
        return torch.cat(parts, 1).transpose(0, 1)

    model = tiny_model()
    expected = one_by_one(model)
    packed.attend_by_example(model)
    monkeypatch.setattr(packed, "_has_varlen_kernel", lambda *_: True)
    monkeypatch.setattr(packed, "varlen_attn", reference)
    found = loss_and_gradients(model, [packed_batch()])
    torch.testing.assert_close(found, expected, rtol=1e-4, atol=1e-5)
    assert calls == [([0, 5, 8, 12, 14, 24], torch.int32, (-1, 0))] * 2


def test_the_chosen_attention_is_used_and_not_exported(tmp_path, fine_tuning, monkeypatch):
    usual = train(tmp_path / "usual", **fine_tuning)
    monkeypatch.delattr(functional, "scaled_dot_product_attention")
    eager = train(tmp_path / "eager", **fine_tuning, attn_implementation="eager")
    monkeypatch.undo()
    assert_alike(eager, usual)
    assert "eager" not in (eager / "final" / "config.json").read_text()


@pytest.mark.skipif(torch.cuda.is_available(), reason="a GPU may have them")
@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"use_liger_kernel": True}, "needs a GPU"),
        ({"tf32": True}, "needs an NVIDIA GPU"),
        ({"attn_implementation": "flash_attention_2"}, "flash_attention_2 cannot be used"),
        ({"attn_implementation": "spda"}, "spda cannot be used"),
    ],
)
def test_a_kernel_that_is_not_there_is_refused(tmp_path, fine_tuning, refused, options, cause):
    assert cause in refused(tmp_path, **fine_tuning, **options)


def test_a_missing_liger_is_named(monkeypatch):
    monkeypatch.setattr(distributed, "runs_on_cpu", lambda: False)
    monkeypatch.setattr(distributed, "find_spec", lambda name: None)
    with pytest.raises(UserError, match="pip install liger-kernel"):
        distributed._set_up_kernels(Config(use_liger_kernel=True))


def test_our_fast_paths_leave_what_liger_has_patched(tmp_path, fine_tuning, monkeypatch):
    """Liger needs Triton. Like it, this stand-in replaces the `forward` of a model's own MLPs."""
    asked, passes = {}, []

    def apply(model, **options):
        asked.update(options)
        for block in model.model.layers:
            own = block.mlp.forward
            block.mlp.forward = lambda x, own=own: passes.append(x.requires_grad) or own(x)

    module = ModuleType("liger_kernel.transformers")
    module.monkey_patch = SimpleNamespace(
        MODEL_TYPE_TO_APPLY_LIGER_FN={"llama": None}, _apply_liger_kernel_to_instance=apply
    )
    monkeypatch.setitem(sys.modules, module.__name__, module)
    monkeypatch.setattr("relora.run.distributed._set_up_kernels", lambda config: None)
    run = train(tmp_path / "liger", **fine_tuning, use_liger_kernel=True)
    assert sum(passes) == 2 * (1 + 7)  # the probe and the steps
    assert asked == {"cross_entropy": False, "fused_linear_cross_entropy": False}
    assert_alike(run, train(tmp_path / "usual", **fine_tuning))


@pytest.mark.parametrize(
    "options",
    [
        {},
        *[
            pytest.param(options, marks=pytest.mark.slow)
            for options in (
                {"packing": False, "lora_dropout": 0.1, "dtype": "bfloat16"},
                {"gradient_checkpointing": True, "mixed_precision": "bf16"},
                {"quantize": "nf4"},
            )
        ],
    ],
    ids=str,
)
def test_twelve_blocks_share_a_few_graphs(tmp_path, corpus, monkeypatch, options):
    base = save_base(tmp_path / "base", corpus, tiny_model(num_hidden_layers=12))
    graphs, at_restarts, real_restart = [], [], train_relora.restart_adapters

    def count(graph, inputs):
        graphs.append(graph)
        return graph.forward

    def restart(*arguments):
        at_restarts.append(len(graphs))
        real_restart(*arguments)

    real_compile = torch.compile
    monkeypatch.setattr(torch, "compile", lambda function: real_compile(function, backend=count))
    monkeypatch.setattr(train_relora, "restart_adapters", restart)
    torch._dynamo.reset()
    train(tmp_path / "run", model_name_or_path=base, dataset=corpus, compile=True, **options)
    assert 1 <= at_restarts[0] == len(graphs) <= 4


def test_a_resumed_run_keeps_its_precision(tmp_path, fine_tuning):
    first = train(tmp_path / "first", **fine_tuning, mixed_precision="bf16", save_steps=4)
    again = train(tmp_path / "again", **fine_tuning, resume_from_checkpoint=first / "checkpoint-4")
    assert rows(again) == rows(first)
    assert yaml.safe_load((again / "config.yaml").read_text())["mixed_precision"] == "bf16"
