"""The memory estimate, the flags that it suggests, and the pass that it picks."""

import json
import re

import psutil
import pytest
import torch
import yaml
from tiny import (
    arguments,
    assert_alike,
    assert_identical,
    losses,
    run_process,
    save_base,
    tiny_model,
    torchrun,
    train,
)

import train_relora
from benchmarks.memory import measure
from relora.fast import cpu
from relora.run.cli.parse import parse_config
from relora.run.memory.estimate import USABLE
from relora.run.memory.host import host_needs
from relora.run.memory.peaks import GIB

LLAMA_8B = {"model_type": "llama", "vocab_size": 128256, "hidden_size": 4096}
LLAMA_8B |= {"intermediate_size": 14336, "num_hidden_layers": 32, "num_attention_heads": 32}
LLAMA_8B |= {"num_key_value_heads": 8, "max_position_embeddings": 8192}
TORCHTUNE = "--per_device_train_batch_size 2 --lora_r 8 --gradient_checkpointing"
QLORA = "--quantize nf4 --double_quantization"
AUTO = {"per_device_train_batch_size": "auto"}


@pytest.fixture
def plan_8b(tmp_path, base, capsys):
    """A dry run for a GPU, which returns what it has printed."""
    (tmp_path / "8b.json").write_text(json.dumps(LLAMA_8B))
    rows = (json.dumps({"input_ids": [token] * 2048}) for token in range(40))
    (tmp_path / "rows.jsonl").write_text("\n".join(rows))

    def run(flags):
        capsys.readouterr()
        train_relora.main(
            f"""--model_config {tmp_path}/8b.json --modules_to_save none --tokenizer {base}
            --dataset {tmp_path}/rows.jsonl --max_length 2048 --output_dir {tmp_path}/run
            --dry_run {flags}""".split()
        )
        return capsys.readouterr().out

    return run


def needed(shown):
    return float(re.search(r"^needs ([\d.]+) GiB of", shown, re.MULTILINE)[1])


@pytest.mark.slow
@pytest.mark.parametrize(
    "options",
    [
        {"max_length": 128, "per_device_train_batch_size": 6, "total_batch_size": 6},
        {"max_length": 384, "gradient_checkpointing": True},
        {"quantize": "nf4", "dtype": "bfloat16", "mixed_precision": "bf16"},
        {"dtype": "bfloat16", "mixed_precision": "bf16", "gradient_checkpointing": True}
        | {"per_device_train_batch_size": 10, "total_batch_size": 10},
        {"method": "full", "max_length": 64, "total_batch_size": 8},
    ],
    ids=str,
)
def test_the_estimate_is_within_a_fifth_of_the_tensors_peak(tmp_path, corpus, options):
    shape = {"hidden_size": 128, "intermediate_size": 448, "num_hidden_layers": 4}
    base = save_base(tmp_path / "base", corpus, tiny_model(**shape, vocab_size=1024))
    run = {"model_name_or_path": base, "dataset": corpus, "output_dir": tmp_path / "run"}
    run |= {"max_length": 256, "max_steps": 2, "max_eval_samples": 1}
    estimate, tensors, _ = measure(arguments(**run | options))
    assert estimate.tensors == pytest.approx(tensors, rel=0.2)


@pytest.mark.slow
@pytest.mark.parametrize(("flags", "published"), [("--activation_offloading", 16.2), (QLORA, 7.4)])
def test_the_estimate_is_a_little_below_torchtunes_peaks(plan_8b, flags, published):
    """Those of its README, which counts tensors and no CUDA context.

    Its LoRA figure has no room for the blocks' inputs beside the weights and one block's tensors.
    """
    shown = plan_8b(f"--device_memory 24 {TORCHTUNE} {flags}")
    overhead, total = re.search(r"one device.* ([\d.]+) +([\d.]+) ", shown).groups()
    assert 0.9 * published < float(total) - float(overhead) <= published
    assert "GiB of 24\n" in shown and "it fits" not in shown


@pytest.mark.slow
def test_the_estimate_counts_the_key_heads_that_a_gpu_repeats(plan_8b):
    flags = "--device_memory 80 --per_device_train_batch_size 1 --dtype bfloat16"
    grouped, repeated = (
        needed(plan_8b(f"{flags} --packing {packing}")) for packing in ("false", "true")
    )
    assert repeated - grouped == pytest.approx(32 * 2048 * 2 * (4096 - 1024) * 2 / GIB, abs=0.1)


@pytest.mark.slow
def test_stateless_training_needs_about_what_lora_does(plan_8b):
    flags = "--device_memory 24 --gradient_checkpointing --per_device_train_batch_size 1"
    lora = needed(plan_8b(f"{flags} --method lora"))
    stateless = f"{flags} --method full --optim stateless"
    assert needed(plan_8b(stateless)) < 1.25 * lora
    sums = needed(plan_8b(f"{stateless} --total_batch_size 2")) - needed(plan_8b(stateless))
    assert sums == pytest.approx(4 * 8.03e9 / 2**30, rel=0.1)  # in float32
    warm_start = f"{flags} --max_steps 9 --warm_start_steps 2"
    assert needed(plan_8b(f"{warm_start} --warm_start_optim stateless")) < 1.25 * lora
    assert needed(plan_8b(warm_start)) > 6 * lora


@pytest.mark.slow
def test_paged_state_takes_no_room_on_a_gpu_unless_its_tensor_is_small(plan_8b):
    def state(flags):
        return float(re.search(r"one device +\S+ +\S+ +(\S+)", plan_8b(flags))[1])

    paged = "--method lora --optim paged_adamw --lora_r"
    assert state(f"{paged} 128 --device_memory 24") == 0
    # bitsandbytes pages neither tensors of fewer than 100,000 entries, nor any on a CPU.
    assert state(f"{paged} 6 --device_memory 24") == pytest.approx(8 * 15.7e6 / GIB, abs=0.01)
    assert state(f"{paged} 128") == pytest.approx(8 * 335.5e6 / GIB, abs=0.01)


@pytest.mark.slow
def test_a_stateless_run_is_fitted_as_one_pass_where_several_do_not_fit(plan_8b):
    step = "--per_device_train_batch_size 1 --total_batch_size 2"
    shown = plan_8b(f"--device_memory 24 --method full --optim stateless {step}")
    assert "it fits with --gradient_checkpointing --per_device_train_batch_size 2 (" in shown


def test_a_dry_run_for_a_gpu_takes_a_gpus_defaults(tmp_path, fine_tuning, capsys):
    train(tmp_path, **fine_tuning, dry_run=True, device_memory=24)
    shown = capsys.readouterr().out
    assert "frozen weights in bfloat16, autocast bf16" in shown and "cpu process" not in shown


@pytest.mark.slow
@pytest.mark.parametrize(("memory", "quantizes"), [(24, False), (14, True)])
def test_the_suggested_flags_fit_and_keep_the_step(plan_8b, memory, quantizes):
    shown = plan_8b(f"--device_memory {memory}")
    assert needed(shown) > memory
    flags, promised = re.search(r"it fits.* with (--.*) \(([\d.]+) GiB\)", shown).groups()
    assert ("--quantize" in flags) == quantizes
    again = plan_8b(f"--device_memory {memory} {flags}")
    assert needed(again) == float(promised) <= USABLE * memory
    assert "batch: 8 sequences" in again and "it fits" not in again


@pytest.mark.slow
def test_auto_takes_the_largest_pass_that_fits(plan_8b):
    flags = "--device_memory 40 --gradient_checkpointing --total_batch_size 32"
    shown = plan_8b(f"{flags} --per_device_train_batch_size auto")
    rows = int(re.search(r"of up to (\d+) sequences \(auto\)", shown)[1])
    assert "batch: 32 sequences" in shown and needed(shown) <= USABLE * 40
    larger = plan_8b(f"{flags} --per_device_train_batch_size {rows + 1}")
    assert larger.startswith("This run does not fit") and needed(larger) >= USABLE * 40


@pytest.mark.slow
@pytest.mark.parametrize(
    ("memory", "method"), [(24, "--optim stateless"), (12, "--quantize nf4")], ids=str
)
def test_another_method_is_named_before_more_devices(plan_8b, memory, method):
    run = f"--device_memory {memory} --method full --per_device_train_batch_size 1"
    answer, needs, advice, *_ = (shown := plan_8b(run)).splitlines()
    assert answer == "This run does not fit the device." and needs.startswith("needs ")
    assert "next method in the README's table" in advice and method in advice
    assert "such devices" not in shown  # a step of one sequence cannot use them
    flags = re.search(r"with (--.*) \(", advice)[1]
    assert plan_8b(f"{run} {flags}").startswith("This run fits the device.")


@pytest.mark.slow
def test_advice_leaves_a_wider_margin_than_a_run_must(plan_8b):
    shown = plan_8b("--device_memory 24 --total_batch_size 32")
    assert float(re.search(r"it fits with .* \(([\d.]+) GiB", shown)[1]) <= 0.8 * 24


@pytest.mark.parametrize(
    "options",
    [
        {"save_steps": 0},
        {"method": "full", "save_steps": 2, "ema_decay": 0.5},
        {"warm_start_steps": 2, "save_steps": 3, "dtype": "bfloat16"},
    ],
    ids=str,
)
def test_the_planned_disk_space_is_what_the_run_writes(tmp_path, fine_tuning, monkeypatch, options):
    planned, export = [], train_relora.export

    def watched(state, progress, plan, *rest):
        planned.append(host_needs(plan))
        held = [*state.weights._sums.values(), *sum(state.weights.cycles.values(), ())]
        held += state.average._rows.values() if state.average else []
        assert 0 < sum(tensor.nbytes for tensor in held) <= planned[0].memory
        export(state, progress, plan, *rest)

    monkeypatch.setattr(train_relora, "export", watched)
    run = train(tmp_path, **fine_tuning, **options)
    written = sum(path.stat().st_size for path in run.rglob("*.safetensors"))
    assert planned[0].disk == pytest.approx(written, rel=0.15)


def test_absurdly_many_epochs_get_a_warning(tmp_path, fine_tuning, capsys):
    for epochs, warns in {3: False, 500: True}.items():
        train(tmp_path, **fine_tuning, dry_run=True, max_steps=None, num_train_epochs=epochs)
        assert (f"over its data {epochs} times" in capsys.readouterr().err) == warns


def test_a_run_that_nothing_can_fit_is_told_so(tmp_path, fine_tuning, capsys):
    train(tmp_path, **fine_tuning, dry_run=True, device_memory=0.1)
    assert "of 0.1\nno flags make it fit" in capsys.readouterr().out


def test_a_dry_run_with_no_device_named_plans_for_this_machine(tmp_path, fine_tuning, capsys):
    if torch.accelerator.is_available():
        pytest.skip("this machine has a GPU")
    train(tmp_path, **fine_tuning, dry_run=True)
    shown = capsys.readouterr().out
    assert f"GiB of {round(psutil.virtual_memory().total / GIB, 1):g}\n" in shown
    assert "frozen weights in float32" in shown


def options_of(run):
    return yaml.safe_load((run / "config.yaml").read_text())


def test_auto_leaves_the_step_and_the_result_and_resumes(tmp_path, fine_tuning):
    settings = fine_tuning | {"total_batch_size": None, "max_steps": 4, "save_steps": 2}
    plain = train(tmp_path / "plain", **settings, per_device_train_batch_size=None)
    small = train(tmp_path / "small", **settings, **AUTO, device_memory=0.01)
    assert options_of(small)["per_device_train_batch_size"] == 1
    assert options_of(small)["total_batch_size"] == options_of(plain)["total_batch_size"] == 8
    assert_alike(plain, small)
    moved = train(
        tmp_path / "moved", **settings, **AUTO, resume_from_checkpoint=small / "checkpoint-2"
    )
    assert options_of(moved)["per_device_train_batch_size"] == 8
    assert_alike(plain, moved)


@pytest.mark.slow
def test_processes_with_unequal_devices_take_the_smallest_pass(tmp_path, fine_tuning):
    script = tmp_path / "unequal.py"
    script.write_text(
        "import os, sys, train_relora\n"
        "memory = ['80', '0.01'][int(os.environ['RANK'])]\n"
        "train_relora.main([*sys.argv[1:], '--device_memory', memory])\n"
    )
    flags = arguments(output_dir=tmp_path / "run", **fine_tuning, **AUTO, max_steps=2)
    done = run_process(torchrun(2, script, *flags))
    assert done.returncode == 0, done.stderr
    assert options_of(tmp_path / "run")["per_device_train_batch_size"] == 1


@pytest.mark.parametrize(
    ("recipe", "flags", "expected"),
    [
        ({"per_device_train_batch_size": 2}, "--per_device_train_batch_size auto", (True, 2, None)),
        (AUTO, "--per_device_train_batch_size 2", (False, 2, None)),
        (AUTO | {"total_batch_size": 32}, "", (True, 8, 32)),
        ({}, "--auto_find_batch_size --per_device_train_batch_size 2", (True, 2, None)),
        (
            {"base_model": "a/b", "micro_batch_size": 2, "gradient_accumulation_steps": 3},
            "--auto_find_batch_size",
            (True, 2, 6),
        ),
    ],
)
def test_auto_keeps_the_step_that_the_other_options_give(tmp_path, recipe, flags, expected):
    (tmp_path / "recipe.yaml").write_text(yaml.safe_dump(recipe))
    config = parse_config(["--config", str(tmp_path / "recipe.yaml"), *flags.split()])
    sizes = config.per_device_train_batch_size, config.total_batch_size
    assert (config.auto_find_batch_size, *sizes) == expected


@pytest.mark.parametrize("value", [True, "legacy", "disk"])
def test_axolotls_activation_offloading_is_ours(tmp_path, value):
    recipe = {"base_model": "a/b", "activation_offloading": value}
    (tmp_path / "axolotl.yml").write_text(yaml.safe_dump(recipe))
    assert parse_config(["--config", str(tmp_path / "axolotl.yml")]).activation_offloading


def test_offloading_turns_checkpointing_on_and_changes_no_result(tmp_path, fine_tuning):
    offloaded = train(tmp_path / "offloaded", **fine_tuning, activation_offloading=True)
    assert options_of(offloaded)["gradient_checkpointing"]
    kept = train(tmp_path / "kept", **fine_tuning, gradient_checkpointing=True)
    assert_identical(offloaded, kept)


@pytest.mark.gpu
def test_offloading_takes_the_blocks_inputs_off_the_gpu(tmp_path, corpus):
    layers, hidden, rows, length = 32, 256, 16, 256
    model = tiny_model(hidden_size=hidden, num_hidden_layers=layers)
    settings = {"model_name_or_path": save_base(tmp_path / "base", corpus, model)}
    settings |= {"dataset": corpus, "max_length": length, "gradient_checkpointing": True}
    settings |= {"per_device_train_batch_size": rows, "total_batch_size": rows, "max_steps": 2}
    peaks, runs = [], []
    for offloads in (False, True):
        torch.cuda.reset_peak_memory_stats()
        runs.append(train(tmp_path / str(offloads), **settings, activation_offloading=offloads))
        peaks.append(torch.cuda.max_memory_allocated())
    assert peaks[0] - peaks[1] > 0.5 * 4 * layers * hidden * rows * length
    assert losses(runs[1]) == pytest.approx(losses(runs[0]), abs=1e-3)


@pytest.mark.parametrize("optim", ["adamw_8bit", "paged_adamw_8bit"])
def test_an_8_bit_optimizer_makes_a_cpu_return_what_is_freed(
    tmp_path, fine_tuning, monkeypatch, optim
):
    calls = []
    monkeypatch.setattr(
        "relora.distributed.processes.return_freed_memory", lambda: calls.append("return")
    )
    monkeypatch.setattr("relora.fast.cpu.reuse_freed_memory", lambda: calls.append("keep"))
    for name in ("stateless", optim):
        train(tmp_path / name, **fine_tuning, optim=name, max_steps=1)
    train(tmp_path / "warm", **fine_tuning, warm_start_optim=optim, warm_start_steps=1, max_steps=2)
    assert calls == ["keep", "return", "return"]


@pytest.mark.parametrize(("checkpointing", "reused"), [(False, 2**25), (True, 2**20)])
def test_a_quantized_run_decodes_into_its_buffer_what_glibc_would_not_reuse(
    tmp_path, fine_tuning, monkeypatch, checkpointing, reused
):
    options, sizes = {}, []
    monkeypatch.setattr(cpu, "_set_malloc_option", options.__setitem__)
    monkeypatch.setattr(cpu, "decode_into_one_buffer", lambda model, size: sizes.append(size))
    train(
        tmp_path, **fine_tuning, quantize="nf4", gradient_checkpointing=checkpointing, max_steps=1
    )
    assert sizes == [options[cpu._M_MMAP_THRESHOLD]] == [reused]
    assert cpu._M_MMAP_MAX not in options
