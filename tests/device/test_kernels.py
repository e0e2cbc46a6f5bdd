"""Attention for packed examples, the options for other kernels, and the compiler's graphs."""

import inspect
import sys
from itertools import pairwise
from types import ModuleType, SimpleNamespace

import pytest
import torch
import yaml
from tiny import assert_alike, rows, save_base, tiny_model, train
from torch.distributed.utils import _recursive_to
from torch.nn import functional

import train_relora
from relora.config import Config
from relora.distributed import processes
from relora.fast import packed, sdpa
from relora.fast.head import chunked_loss
from relora.loss import predict
from relora.run.model.sanity_check import keeps_examples_apart
from relora.util.errors import UserError
from relora.weights.cycles import without_tf32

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
        # cuDNN would make a plan for each length of an example.
        assert torch.backends.cuda.cudnn_sdp_enabled() == needs_mask
        return real(*tensors, attn_mask=attn_mask, **options)

    monkeypatch.setattr(functional, "scaled_dot_product_attention", watched)
    found = loss_and_gradients(model, [packed_batch()])
    torch.testing.assert_close(found, expected, rtol=1e-4, atol=1e-5)
    assert set(masks) == {needs_mask}


DEEPSEEK = {"hidden_size": 32, "intermediate_size": 52, "num_hidden_layers": 2}
DEEPSEEK |= {
    "num_attention_heads": 4,
    "num_key_value_heads": 4,
    "kv_lora_rank": 8,
    "q_lora_rank": 8,
}
DEEPSEEK |= {"qk_rope_head_dim": 8, "qk_nope_head_dim": 8, "v_head_dim": 8}


@pytest.mark.parametrize(("kind", "changes"), [("llama", {}), ("deepseek_v3", DEEPSEEK)])
def test_the_variable_length_kernel_gets_what_its_signature_asks_for(monkeypatch, kind, changes):
    """It runs on CUDA alone, so its documented meaning stands in for it."""
    signature, calls = inspect.signature(packed.varlen_attn), []

    def reference(*arguments, **options):
        given = SimpleNamespace(**signature.bind(*arguments, **options).arguments)
        assert given.query.shape == given.key.shape == given.value.shape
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

    model = tiny_model(kind, **changes)
    expected = one_by_one(model)
    packed.attend_by_example(model)
    monkeypatch.setattr(packed, "has_flash_kernel", lambda *_: True)
    monkeypatch.setattr(packed, "varlen_attn", reference)
    found = loss_and_gradients(model, [packed_batch()])
    torch.testing.assert_close(found, expected, rtol=1e-4, atol=1e-5)
    assert calls == [([0, 5, 8, 12, 14, 24], torch.int32, (-1, 0))] * 2


@pytest.fixture
def pretend_cuda(monkeypatch):
    """Make CPU tensors pass for those of a GPU."""

    def pretend(capability, is_built=True):
        monkeypatch.setattr(torch.Tensor, "is_cuda", True)
        monkeypatch.setattr(torch.version, "cuda", "13.0")
        monkeypatch.setattr(torch.cuda, "get_device_capability", lambda: capability)
        monkeypatch.setattr(torch.backends.cuda, "is_flash_attention_available", lambda: is_built)

    return pretend


@pytest.mark.parametrize(
    ("head_size", "is_built", "expected"),
    [
        (64, True, True),
        (64, False, False),
        (256, True, True),
        (208, True, False),
        (512, True, False),
    ],
)
def test_which_heads_get_the_variable_length_kernel(pretend_cuda, head_size, is_built, expected):
    pretend_cuda((9, 0), is_built)
    query = torch.empty(1, 2, 8, head_size, dtype=torch.bfloat16)
    assert packed._has_varlen_kernel(query, query, 0) == expected


@pytest.mark.parametrize(
    ("capability", "dtype", "key_heads"),
    [((7, 5), torch.float16, 4), ((9, 0), torch.float32, 4), ((9, 0), torch.bfloat16, 2)],
)
@pytest.mark.parametrize("is_padded", [False, True])
def test_key_heads_are_repeated_where_sdpa_would_take_its_quadratic_kernel(
    monkeypatch, pretend_cuda, capability, dtype, key_heads, is_padded
):
    model, batch = tiny_model().to(dtype), {"input_ids": packed_batch()["input_ids"]}
    batch["attention_mask"] = (torch.arange(12) >= is_padded).expand(2, -1)
    expected, seen, real = model(**batch).logits, set(), functional.scaled_dot_product_attention

    def watched(query, key, value, **options):
        seen.add(key.shape[1])
        return real(query, key, value, **options)

    sdpa.replace_sdpa()
    pretend_cuda(capability)
    monkeypatch.setattr(functional, "scaled_dot_product_attention", watched)
    torch.testing.assert_close(model(**batch).logits, expected)
    assert seen == {4 if is_padded else key_heads}  # with a mask, transformers repeats them too


def test_the_bounds_that_are_read_on_the_cpu_are_not_moved_by_ddp():
    packed.attend_by_example(model := tiny_model())
    arguments = packed.example_boundaries(model, packed_batch()["position_ids"], lambda x: x)
    (moved,) = _recursive_to(arguments, torch.device("meta"), False)
    assert moved["cu_seq_lens_q"].is_meta
    assert moved["bounds_on_cpu"].tolist() == [0, 5, 8, 12, 14, 24]


def test_rounding_that_depends_on_other_tokens_is_not_taken_for_a_leak():
    """As in a mixture of experts in bf16, whose routing it can flip."""

    def add_noise(module, args, output):
        return output + 0.05 * output.detach().roll(4, 1)

    model = tiny_model("mixtral")
    model.model.layers[0].input_layernorm.register_forward_hook(add_noise)
    assert keeps_examples_apart(model)


def test_the_heads_gradient_does_not_overflow_in_fp16():
    head, count = torch.nn.Linear(4, 8, bias=False), 2048
    torch.nn.init.zeros_(head.weight)
    hidden, targets = torch.full((1, count, 4), 100.0), torch.zeros(count, dtype=torch.long)
    with torch.autocast("cpu", torch.float16):
        chunked_loss(head, torch.arange(count), targets, hidden).backward()
    assert head.weight.grad[0, 0].item() == pytest.approx(-count * 100 * 7 / 8, rel=2e-3)


def test_a_merge_leaves_pytorchs_two_switches_for_tf32_in_agreement():
    matmul = torch.backends.cuda.matmul
    matmul.allow_tf32 = True
    try:
        with without_tf32():
            assert (matmul.allow_tf32, matmul.fp32_precision) == (False, "ieee")
        assert (matmul.allow_tf32, matmul.fp32_precision) == (True, "tf32")
    finally:
        matmul.allow_tf32 = False


def test_several_processes_on_a_mac_use_the_cpu(monkeypatch):
    monkeypatch.setattr(torch.backends.mps, "is_available", lambda: True)
    monkeypatch.setattr(torch.accelerator, "is_available", lambda: True)
    assert not processes.runs_on_cpu()
    monkeypatch.setenv("WORLD_SIZE", "2")
    assert processes.runs_on_cpu()


def test_a_warm_starts_paged_state_is_moved_off_the_gpu(tmp_path, pretraining, monkeypatch):
    import bitsandbytes.functional as bnb

    moved = []
    monkeypatch.setattr(bnb, "prefetch_tensor", lambda page, to_cpu: moved.append((page, to_cpu)))
    monkeypatch.setattr(bnb.GlobalPageManager.get_instance(), "paged_tensors", ["page"])
    train(tmp_path, **pretraining | {"max_steps": 3})
    assert moved == [("page", True)]


def test_the_chosen_attention_is_used_and_not_exported(tmp_path, fine_tuning, monkeypatch):
    usual = train(tmp_path / "usual", **fine_tuning)
    monkeypatch.delattr(functional, "scaled_dot_product_attention")
    eager = train(tmp_path / "eager", **fine_tuning, attn_implementation="eager")
    monkeypatch.undo()
    assert_alike(eager, usual)
    assert "eager" not in (eager / "final" / "config.json").read_text()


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
    monkeypatch.setattr(processes, "runs_on_cpu", lambda: False)
    monkeypatch.setattr(processes, "find_spec", lambda name: None)
    with pytest.raises(UserError, match="pip install liger-kernel"):
        processes._set_up_kernels(Config(use_liger_kernel=True))


def test_our_fast_paths_leave_what_liger_has_patched(tmp_path, fine_tuning, monkeypatch):
    """Liger needs Triton. Like it, this stand-in patches a model's MLPs."""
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
    monkeypatch.setattr("relora.distributed.processes._set_up_kernels", lambda config: None)
    run = train(tmp_path / "liger", **fine_tuning, use_liger_kernel=True, sample_prompt="a")
    assert sum(passes) == 2 * (1 + 7 + 1)  # the probe, the steps, and the probe before the sample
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
