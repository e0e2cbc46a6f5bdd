"""Tensor and sequence parallelism, on real processes."""

import json

import pytest
import torch
from launching import FSDP, UNEVEN, launch, needs_recent_fsdp, reports
from tiny import IDS, assert_alike, assert_identical, losses, save_base, tiny_model, train
from torch.distributed import _functional_collectives
from torch.distributed.device_mesh import init_device_mesh
from torch.testing._internal.distributed.fake_pg import FakeStore

from relora.config import Config
from relora.distributed.mesh import check_layout
from relora.distributed.tensor_parallel import layer_styles, split_layers
from relora.formats.base_files import BaseFiles
from relora.run.checkpoint.write_weights import write_model, write_tensors
from relora.run.model.sanity_check import check_sequences_can_split
from relora.util.errors import UserError

LAYOUTS = {"tensor": {"tensor_parallel_size": 2}, "sequence": {"sequence_parallel_size": 2}}
NAMES = ["pretraining", "packed", "narrow", "head_norms", "fused", "window", "muon", "stateless"]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("split")


@pytest.fixture(scope="module")
def recipes(folder, pretraining, fine_tuning, corpus):
    def on(kind, **shape):
        shape = tiny_model().config.to_diff_dict() | {"head_dim": 8, "pad_token_id": None} | shape
        del shape["model_type"]
        model = tiny_model(kind, **shape)
        for parameter in model.parameters():
            if parameter.ndim == 1:  # so that a bias or a norm that is split wrongly shows
                parameter.data.uniform_(0.5, 1.5)
        base = save_base(folder / kind, corpus, model)
        return {"model_name_or_path": base, "dataset": corpus, "warm_start_steps": 2}

    pairs = [{"input_ids": [5 + n * k % 90 for k in range(3 + n % 9)]} for n in range(80)]
    (examples := folder / "examples.jsonl").write_text("\n".join(map(json.dumps, pairs)))
    packed = {"dataset": examples, "packing": True, "max_length": 23}
    narrow = {"dtype": "bfloat16", "gradient_checkpointing": True, "lora_init": "pissa"}
    recipes = {
        "pretraining": pretraining,
        "packed": fine_tuning | packed | {"ema_decay": 0.5},
        "narrow": fine_tuning | narrow,
        "head_norms": on("qwen3", attention_bias=True) | {"train_bias": "all"},
        "fused": on("phi3"),
        "window": on("mistral", sliding_window=5) | packed,
        "muon": pretraining | {"optim": "muon", "restart_init": "orthogonal"},
        "stateless": pretraining | {"optim": "stateless"},
    }
    return {
        name: UNEVEN | {"save_steps": 6, "max_steps": 12} | own for name, own in recipes.items()
    }


@pytest.fixture(scope="module")
def alone(folder, recipes):
    return {name: train(folder / f"alone_{name}", **recipe) for name, recipe in recipes.items()}


@pytest.fixture(scope="module")
def two(folder, recipes, alone, corpus):
    jobs = [(f"{k}_{name}", recipes[name] | LAYOUTS[k]) for k in LAYOUTS for name in NAMES]
    for kind, other in (("tensor", "sequence"), ("sequence", "tensor")):
        for start, run in {
            "itself": f"{kind}_pretraining",
            "other": f"{other}_pretraining",
        }.items():
            resume = {"resume_from_checkpoint": folder / run / "checkpoint-6"}
            jobs.append((f"{kind}_from_{start}", recipes["pretraining"] | LAYOUTS[kind] | resume))
        bf16 = {"mixed_precision": "bf16", "dtype": "bfloat16"}
        jobs.append((f"{kind}_bf16", recipes["pretraining"] | LAYOUTS[kind] | bf16))
    sharded = LAYOUTS["sequence"] | FSDP
    jobs.append(("sequence_nf4", recipes["pretraining"] | sharded | {"quantize": "nf4"}))
    jobs.append(("mixing", recipes["pretraining"] | LAYOUTS["sequence"]))
    done = launch(folder, 2, jobs, mixing={"mixes_tokens": True})
    assert done.returncode == 0 and "not only attention mixes" in done.stderr, done.stderr
    return folder


@pytest.mark.slow
@pytest.mark.parametrize("kind", LAYOUTS)
@pytest.mark.parametrize("name", NAMES)
def test_two_processes_equal_one(two, alone, kind, name):
    assert_alike(two / f"{kind}_{name}", alone[name], tolerance=1e-4)


@pytest.mark.slow
@pytest.mark.parametrize("kind", LAYOUTS)
def test_a_checkpoint_resumes_on_any_layout(tmp_path, two, recipes, alone, kind):
    assert_identical(two / f"{kind}_from_itself", two / f"{kind}_pretraining")
    checkpoint = two / f"{kind}_pretraining" / "checkpoint-6"
    on_one = train(tmp_path, **recipes["pretraining"], resume_from_checkpoint=checkpoint)
    for run in (on_one, two / f"{kind}_from_other"):
        assert_alike(run, alone["pretraining"])


@pytest.mark.slow
def test_both_work_in_bf16(two, alone):
    for kind in LAYOUTS:
        assert losses(two / f"{kind}_bf16") == pytest.approx(losses(alone["pretraining"]), abs=0.03)


@pytest.mark.slow
@needs_recent_fsdp
def test_split_rows_work_on_a_sharded_4_bit_base(tmp_path, two, recipes):
    quantized = train(tmp_path, **recipes["pretraining"], quantize="nf4")
    assert losses(two / "sequence_nf4") == pytest.approx(losses(quantized), abs=1e-4)


@pytest.mark.slow
def test_split_rows_take_what_split_layers_refuse(tmp_path, fine_tuning):
    variants = {
        "dora": {"use_dora": True},
        "fp16": {"mixed_precision": "fp16"},
        "gradient": {"lora_init": "lora_ga", "restart_init": "gradient"},
        "compiled": {"compile": True, "gradient_checkpointing": True},
        **{name: {"method": name} for name in ("galore", "vera", "ia3", "adalora")},
    }
    recipes = {name: fine_tuning | UNEVEN | own for name, own in variants.items()}
    done = launch(tmp_path, 2, [(n, recipe | LAYOUTS["sequence"]) for n, recipe in recipes.items()])
    assert done.returncode == 0, done.stderr
    for name, recipe in recipes.items():
        alone = train(tmp_path / f"alone_{name}", **recipe | {"compile": False})
        tolerance = 0.01 if name == "fp16" else 1e-4
        assert losses(tmp_path / name) == pytest.approx(losses(alone), abs=tolerance), name


@pytest.mark.slow
def test_a_rank_holds_half_of_the_blocks_and_a_restart_gathers_only_factors(two):
    for report in reports(two, "tensor_pretraining"):
        assert 0.7 < report["weights"] < 0.8  # the other half of the model is its two ends
        assert report["gathered"] and all(3 in shape for shape in report["gathered"])


@pytest.mark.slow
def test_a_layer_that_mixes_tokens_outside_attention_ends_every_rank(two):
    assert [report["status"] for report in reports(two, "mixing")] == [2, 2]


@pytest.mark.slow
def test_on_four_processes_two_kinds_combine(tmp_path, recipes, alone, corpus):
    wide = save_base(tmp_path / "wide", corpus, tiny_model(num_key_value_heads=4))
    both = recipes["pretraining"] | {"model_config": wide / "config.json"}
    patient = recipes["pretraining"] | {"ddp_timeout": 7200}
    jobs = [(kind, patient | layout) for kind, layout in LAYOUTS.items()]
    jobs.append(("narrow", recipes["narrow"] | LAYOUTS["tensor"]))
    jobs.append(("both", both | LAYOUTS["tensor"] | LAYOUTS["sequence"]))
    jobs.append(("uneven", recipes["pretraining"] | {"sequence_parallel_size": 3}))
    done = launch(tmp_path, 4, jobs)
    assert done.returncode == 0 and "groups of 3 processes" in done.stderr, done.stderr
    for kind in LAYOUTS:
        assert_alike(tmp_path / kind, alone["pretraining"])
        assert [report["timeouts"] for report in reports(tmp_path, kind)] == [[7200]] * 4
    assert_alike(tmp_path / "narrow", alone["narrow"], tolerance=1e-4)
    assert_alike(tmp_path / "both", train(tmp_path / "alone", **both))


@pytest.mark.parametrize(
    ("kind", "changes", "sizes", "cause"),
    [
        ("gpt2", {}, {"tensor_parallel_size": 2}, "no plan"),
        ("llama", {}, {"tensor_parallel_size": 4}, "2 does not"),
        ("llama", {}, {"sequence_parallel_size": 4}, "2 key heads"),
        ("mamba", {"hidden_size": 8}, {"sequence_parallel_size": 2}, "plain attention"),
        (
            "llama",
            {"rope_parameters": {"rope_type": "dynamic", "factor": 2.0, "rope_theta": 1e4}},
            {"sequence_parallel_size": 2},
            "rotary",
        ),
    ],
)
def test_a_model_that_cannot_be_split_is_refused(kind, changes, sizes, cause):
    with pytest.raises(UserError, match=cause):
        check_layout(tiny_model(kind, **changes), Config(**sizes))


def test_what_an_older_fsdp_cannot_do_is_refused(monkeypatch):
    dense, routed = tiny_model(), tiny_model()
    routed.model.layers[0].mlp.experts = torch.nn.ModuleList([torch.nn.Linear(2, 2)])
    monkeypatch.setattr("relora.distributed.mesh.HAS_RECENT_FSDP", False)
    check_layout(dense, Config(fsdp=True))
    check_layout(routed, Config(quantize="nf4"))
    with pytest.raises(UserError, match=r"--quantize needs PyTorch 2\.13"):
        check_layout(dense, Config(fsdp=True, quantize="nf4"))
    with pytest.raises(UserError, match=r"separate layers needs PyTorch 2\.13"):
        check_layout(routed, Config(fsdp=True))


@pytest.mark.parametrize("in_bf16", [False, True])
def test_rounding_never_decides_whether_sequences_can_be_split(in_bf16):
    def check(model):
        with torch.autocast("cpu", enabled=in_bf16):
            check_sequences_can_split(model)

    noisy = tiny_model()  # no two passes of it give the same logits, as with a GPU's kernels
    for block in noisy.model.layers:
        block.mlp.register_forward_hook(lambda _, __, output: output + torch.randn_like(output))
    check(noisy)
    check(tiny_model("mixtral", sliding_window=3))

    mixing = tiny_model()
    keys = mixing.model.layers[1].self_attn.k_proj
    keys.register_forward_hook(lambda _, __, output: output + 0.01 * output.roll(1, dims=1))
    with pytest.raises(UserError, match="not only attention mixes"):
        check(mixing)

    counting = tiny_model()
    counting.model.register_forward_pre_hook(
        lambda _, args, kwargs: (args, kwargs | {"position_ids": None}), with_kwargs=True
    )
    with pytest.raises(UserError, match="numbers the positions by itself"):
        check(counting)


def test_a_split_block_sends_two_gradients_and_both_in_the_autocast_type(monkeypatch):
    model, sent = tiny_model(num_hidden_layers=1), []
    all_reduce = _functional_collectives.all_reduce

    def noting(tensor, *arguments, **options):
        sent.append((tensor.shape, tensor.dtype))
        return all_reduce(tensor, *arguments, **options)

    torch.distributed.init_process_group("fake", rank=0, world_size=2, store=FakeStore())
    try:
        styles = {model.get_submodule(name): s for name, s in layer_styles(model, 2).items()}
        split_layers(styles, init_device_mesh("cpu", (2,)))
        with torch.autocast("cpu"):
            loss = model(input_ids=IDS, labels=IDS).loss
        monkeypatch.setattr(_functional_collectives, "all_reduce", noting)
        loss.backward()
    finally:
        torch.distributed.destroy_process_group()
    assert sent == [((*IDS.shape, 32), torch.bfloat16)] * 2


def test_a_rank_that_does_not_write_waits_for_each_gather_before_it_queues_the_next(monkeypatch):
    model, events = tiny_model(), []
    monkeypatch.setattr(torch.cpu, "synchronize", lambda: events.append("wait"))

    def gather(name):
        events.append("gather")
        return model.get_parameter(name)

    names = ["lm_head.weight", "model.norm.weight"]
    write_tensors(None, {}, map(gather, names), "optimizer")
    write_model(model, BaseFiles({}), dict.fromkeys(names), gather, None, torch.float32)
    assert events == ["gather", "wait"] * 4


def test_a_dry_run_estimates_both(tmp_path, corpus, capsys):
    shape = {"model_config": "llama_350m", "dataset": corpus, "max_length": 512, "method": "full"}
    # Many sequences, so that the logits' chunk and the weights' casts are a small part.
    shape |= {"per_device_train_batch_size": 16, "total_batch_size": 16}
    train(tmp_path, **shape, dry_run=True, device_memory=24)
    lines = (line.strip().rsplit("  ", 1)[0] for line in capsys.readouterr().out.splitlines())
    table = {" ".join(words[:-7]): words[-7:] for words in map(str.split, lines)}
    one, tensor, sequence = (
        list(map(float, table[name])) for name in ("one device", "tensor over 2", "sequence over 2")
    )
    assert 0.5 < tensor[0] / one[0] < 0.65 and sequence[0] == one[0]
    assert sequence[3] == pytest.approx(one[3] / 2, rel=0.3)
