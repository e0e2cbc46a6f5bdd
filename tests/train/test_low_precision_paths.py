"""What the fast paths compute, keep and allocate on 16-bit and quantized weights."""

import copy
import weakref
from collections import Counter

import pytest
import torch
from bitsandbytes.functional import get_4bit_type
from peft import LoraConfig, inject_adapter_in_model
from tiny import IDS, eval_losses, losses, save_base, tiny_model, train
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import checkpoint
from transformers.pytorch_utils import Conv1D

import train_relora
from relora.config import Config
from relora.fast import decoding
from relora.fast.activations import recompute_activations
from relora.fast.casts import cast_activations
from relora.fast.lora import speed_up_lora
from relora.formats.transformers_model import blocks_of
from relora.weights.codes import Quantization
from relora.weights.precision import LowPrecisionLinear, QuantizedLinear
from relora.weights.quantize import dequantize, quantize

CPU = torch.device("cpu")
BF16 = {"dtype": "bfloat16", "mixed_precision": "bf16"}

pytestmark = pytest.mark.filterwarnings("ignore:fan_in_fan_out")


class Operations(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.counts, self.largest = Counter(), 0

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **(kwargs or {}))
        self.counts[function.overloadpacket.__name__] += 1
        if torch.is_tensor(result) and not function._schema.returns[0].alias_info:
            self.largest = max(self.largest, result.numel())
        return result


def adapted_layer(kind, conv1d=False):
    torch.manual_seed(0)
    model = torch.nn.Sequential(Conv1D(40, 64) if conv1d else torch.nn.Linear(64, 40))
    lora = LoraConfig(r=3, lora_alpha=5, target_modules=["0"], init_lora_weights=False)
    layer = inject_adapter_in_model(lora, model)[0]
    layer.base_layer.bias.requires_grad_().data.normal_()
    if kind == "bfloat16":
        layer.base_layer.weight.data = layer.base_layer.weight.data.bfloat16()
        layer.base_layer = LowPrecisionLinear(layer.base_layer)
    else:
        layer.base_layer = QuantizedLinear(layer.base_layer, Quantization(kind, False, CPU), 2)
        layer.base_layer.factors.store(torch.randn(2, 64), torch.randn(40, 2))
    return model


@pytest.mark.parametrize("kind", ["nf4", "fp4"])
@pytest.mark.parametrize("shape", [(4, 128), (4, 96), (8, 1376), (3, 1376), (7, 9)], ids=str)
def test_each_weight_is_decoded_with_its_own_scale_when_blocks_span_rows(kind, shape):
    torch.manual_seed(0)
    codes, scales = quantize(torch.randn(shape), kind, False)
    size = shape[0] * shape[1]
    levels = torch.cat([codes >> 4, codes & 15], dim=1).flatten()[:size].long()
    expected = get_4bit_type(kind, "cpu")[levels] * scales.absmax.repeat_interleave(64)[:size]
    torch.testing.assert_close(dequantize(codes, scales), expected.view(shape))


@pytest.mark.parametrize("kind", ["bfloat16", "nf4", "int8"])
@pytest.mark.parametrize("conv1d", [False, True])
@pytest.mark.parametrize("input_learns", [False, True])
def test_a_lora_layer_has_pefts_output_and_gradients(kind, conv1d, input_learns):
    plain, x = adapted_layer(kind, conv1d), torch.randn(2, 5, 64, requires_grad=input_learns)
    speed_up_lora(fast := copy.deepcopy(plain))

    def results(model):
        trained = [tensor for tensor in (x, *model.parameters()) if tensor.requires_grad]
        return (y := model(x)), torch.autograd.grad(y.square().mean(), trained)

    torch.testing.assert_close(results(fast), results(plain), rtol=1e-4, atol=1e-5)


def test_checkpointing_does_not_recompute_the_last_frozen_product():
    speed_up_lora(model := adapted_layer("nf4"))
    output = checkpoint(model, torch.randn(5, 64, requires_grad=True), use_reentrant=False)
    with Operations() as seen:
        output.sum().backward()
    assert seen.counts["dequantize_4bit"] == 1  # for the input's gradient


@pytest.mark.parametrize(("kind", "double"), [("nf4", False), ("fp4", True), ("int8", False)])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_weights_are_decoded_exactly_and_into_no_new_tensor(monkeypatch, kind, double, dtype):
    monkeypatch.setattr(decoding, "_PIECE", 256)
    how = Quantization(kind, double, CPU)
    linears = torch.nn.Linear(34, 46), torch.nn.Linear(46, 64)  # the last piece is uneven
    plain = torch.nn.Sequential(*(QuantizedLinear(linear, how) for linear in linears))
    decoding.decode_into_one_buffer(fast := copy.deepcopy(plain), 0)
    x = torch.randn(2, 34, dtype=dtype, requires_grad=True)

    def results(model):
        return (y := model(x)), torch.autograd.grad(y.square().sum(), x)

    weight = fast[0].weight
    torch.testing.assert_close(results(fast), results(plain), rtol=0, atol=0)
    assert torch.equal(weight, plain[0].weight)  # a weight that was read is not in the buffer
    with Operations() as seen:
        results(fast)
    assert seen.largest <= 256


def test_the_mlp_computes_silu_once_in_backward_and_leaves_a_hooks_gradient_alone():
    plain, x = tiny_model().model.layers[0].mlp, torch.randn(2, 5, 32, requires_grad=True)
    recompute_activations(fast := copy.deepcopy(plain), checkpointing=False)
    output = fast(x)
    with Operations() as seen:
        output.sum().backward()
    assert seen.counts["silu"] == 1
    kept = []
    for mlp in (fast, plain):
        mlp.down_proj.register_full_backward_hook(lambda _, inputs, __: kept.append(inputs[0]))
        mlp(x).sum().backward()
    torch.testing.assert_close(*kept)


def watch_types(monkeypatch):
    """Collect the types of the blocks' inputs, and of their first projections' inputs."""
    found, real = {"residual": set(), "projection": set()}, train_relora.train_phase

    def train_phase(end, state, *rest):
        for block in blocks_of(state.weights.model):
            first = next(m for m in block.modules() if hasattr(m, "lora_A"))
            for name, module in {"residual": block, "projection": first}.items():
                module.register_forward_pre_hook(lambda _, x, n=name: found[n].add(x[0].dtype))
        real(end, state, *rest)

    monkeypatch.setattr(train_relora, "train_phase", train_phase)
    return found


@pytest.mark.parametrize("kind", ["llama", "gpt2", "gemma2", "mixtral"])
def test_a_bf16_run_has_bf16_activations_and_follows_float32(tmp_path, corpus, monkeypatch, kind):
    base = save_base(tmp_path / "base", corpus, tiny_model(kind))
    settings = {"model_name_or_path": base, "dataset": corpus, "max_steps": 4}
    exact = train(tmp_path / "exact", **settings)
    found = watch_types(monkeypatch)
    run = train(tmp_path / "run", **settings, **BF16)
    assert found == {"residual": {torch.bfloat16}, "projection": {torch.bfloat16}}
    for measure in (losses, eval_losses):
        assert measure(run) == pytest.approx(measure(exact), abs=0.01)


@pytest.mark.parametrize(
    ("options", "projection"),
    [
        ({"dtype": "float16", "mixed_precision": "fp16"}, torch.float16),
        ({"dtype": "float32", "mixed_precision": "bf16"}, torch.bfloat16),
        ({"dtype": "bfloat16", "mixed_precision": "no"}, torch.float32),
    ],
    ids=str,
)
def test_other_runs_keep_a_float32_residual(
    tmp_path, fine_tuning, monkeypatch, options, projection
):
    found = watch_types(monkeypatch)
    train(tmp_path, **fine_tuning, **options, max_steps=1)
    assert found == {"residual": {torch.float32}, "projection": {projection}}


def test_a_bf16_block_saves_each_activation_once_and_in_16_bits():
    def saved_per_token(layers):
        model = tiny_model(num_hidden_layers=layers)
        inject_adapter_in_model(LoraConfig(r=3, target_modules="all-linear"), model)
        model.enable_input_require_grads()
        cast_activations(model, Config(**BF16))
        speed_up_lora(model)
        for layer in (module for module in model.modules() if hasattr(module, "lora_A")):
            layer.base_layer = LowPrecisionLinear(layer.base_layer.bfloat16())
        recompute_activations(model, checkpointing=False)
        saved = {}

        def pack(tensor):
            if tensor.numel() % IDS.numel() == 0 and tensor.numel() >= 16 * IDS.numel():
                saved[tensor.data_ptr()] = tensor
            return tensor

        with torch.autocast("cpu"), torch.autograd.graph.saved_tensors_hooks(pack, lambda t: t):
            model(input_ids=IDS, use_cache=False)
        return sum(tensor.nbytes for tensor in saved.values()) / IDS.numel()

    # The inputs and outputs of two norms, q and the attention's output; k and v; gate and up.
    assert saved_per_token(2) - saved_per_token(1) == 2 * (6 * 32 + 2 * 16 + 2 * 52)


def test_a_micro_batchs_graph_is_freed_before_the_next_runs(tmp_path, fine_tuning, monkeypatch):
    earlier, real = [], train_relora.compute_losses

    def compute_losses(*arguments):
        assert not any(marker() for marker in earlier)
        terms = real(*arguments)
        terms["loss"].grad_fn.metadata["marker"] = marker = torch.nn.Identity()
        earlier.append(weakref.ref(marker))
        return terms

    monkeypatch.setattr(train_relora, "compute_losses", compute_losses)
    train(tmp_path, **fine_tuning, max_steps=2, total_batch_size=8)
    assert len(earlier) == 4
