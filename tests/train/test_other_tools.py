"""Configs and flags in the names of Axolotl, the paper's authors, transformers and ms-swift."""

import dataclasses
import json
import re

import pytest
import yaml
from tiny import assert_identical, eval_losses, rows, tiny_model, train

import train_relora
from relora.formats.run_folder import Manifest
from relora.methods.targets import select_unfrozen
from relora.run.cli.parse import parse_config
from relora.util.errors import UserError

AXOLOTL = """
base_model: someone/model
model_type: LlamaForCausalLM
datasets:
  - path: someone/instructions
    type: alpaca
val_set_size: 0.1
adapter: qlora
load_in_4bit: true
load_in_8bit: false
lora_r: 4
lora_alpha: 8
lora_target_modules:
lora_target_linear: true
sequence_len: 400
sample_packing: true
gradient_accumulation_steps: 2
micro_batch_size: 1
num_epochs: 1
optimizer: adamw_bnb_8bit
learning_rate: 5e-3
bf16: auto
fp16: false
tf32: false
flash_attention: true
evals_per_epoch: 2
wandb_project:
deepspeed:
special_tokens:
  eos_token: "</s>"
"""
OLD_KEYS = "relora_steps: 3\nrelora_warmup_steps: 1\nrelora_anneal_steps: 2\n"
NEW_KEYS = (
    "relora: true\njagged_restart_steps: 3\n"
    "jagged_restart_warmup_steps: 1\njagged_restart_anneal_steps: 2\n"
)


@pytest.fixture
def axolotl(tmp_path):
    def parse(more="", flags="", **changes):
        text = yaml.safe_dump(yaml.safe_load(AXOLOTL) | changes) if changes else AXOLOTL
        (tmp_path / "config.yml").write_text(text + more)
        return parse_config(["--config", str(tmp_path / "config.yml"), *flags.split()])

    return parse


def assert_means(config, flags):
    """It has the values of these flags of ours."""
    names = [word[2:] for word in flags.split() if word.startswith("--")]
    ours = dataclasses.asdict(parse_config(flags.split()))
    assert {name: getattr(config, name) for name in names} == {name: ours[name] for name in names}


@pytest.mark.parametrize("keys", [OLD_KEYS, NEW_KEYS])
def test_an_axolotl_file_has_its_meanings_and_its_defaults(axolotl, keys, capsys):
    config = axolotl(keys)
    idle = [line for line in capsys.readouterr().err.splitlines() if "no bearing" in line]
    assert len(idle) == 1 and "model_type" in idle[0] and "flash_attention" in idle[0]
    assert_means(
        config,
        """--model_name_or_path someone/model --dataset someone/instructions --chat_template alpaca
        --method relora --relora_steps 3 --relora_warmup_steps 1 --relora_anneal_steps 2
        --optimizer_reset magnitude --prune_ratio 0.9 --quantize nf4 --double_quantization
        --target_modules all-linear --max_length 400 --packing --drop_long_examples
        --total_batch_size 2 --per_device_train_batch_size 1 --optim adamw_8bit --min_lr_ratio 0
        --warmup_ratio 0.03 --warmup_steps 100 --val_set_size 0.1 --evals_per_epoch 2""",
    )


@pytest.mark.parametrize(
    ("changes", "flags"),
    [
        ({}, "--method lora"),
        ({"adapter": None, "load_in_4bit": False}, "--method full --quantize none"),
        (
            {"relora_steps": 50, "relora_prune_method": "reset"},
            "--optimizer_reset random --prune_ratio 0.999 --relora_warmup_steps 10",
        ),
        (
            {"max_steps": 9, "eval_steps": 0.33, "evals_per_epoch": None},
            "--max_steps 9 --num_train_epochs none --eval_steps 3",
        ),
        ({"lora_target_modules": ["lm_head"]}, "--target_modules all-linear lm_head"),
        ({"bf16": False, "fp16": True}, "--mixed_precision fp16"),
        ({"bf16": False}, "--mixed_precision no"),
        ({"revision_of_model": "v2"}, "--model_revision v2"),
        ({"resize_token_embeddings_to_32x": True}, "--vocab_multiple 32"),
        (
            {"loraplus_lr_ratio": 4, "loraplus_lr_embedding": 2e-5},
            "--lora_plus_ratio 4 --lora_embedding_learning_rate 2e-5",
        ),
        (
            {"fsdp": ["full_shard", "auto_wrap"], "gradient_checkpointing": "offload"},
            "--fsdp --gradient_checkpointing --activation_offloading",
        ),
        (
            {
                "datasets": [
                    {
                        "path": "a/b",
                        "name": "en",
                        "split": "train[:50]",
                        "type": "completion",
                        "field": "body",
                    }
                ],
                "sample_packing": False,
            },
            """--dataset a/b:en --dataset_slice :50 --text_column body --packing none
            --separate_documents""",
        ),
        (
            {
                "chat_template": "chatml",
                "datasets": [
                    {
                        "path": "json",
                        "data_files": ["a.json", "b.json"],
                        "type": "chat_template",
                        "field_messages": "conversations",
                        "message_property_mappings": {"role": "from", "content": "value"},
                        "roles_to_train": ["assistant"],
                    }
                ],
                "test_datasets": [{"path": "a/b", "split": "test", "type": "chat_template"}],
            },
            "--dataset a.json b.json --chat_template chatml --eval_dataset a/b --eval_split test",
        ),
    ],
    ids=str,
)
def test_more_of_axolotls_settings(axolotl, changes, flags):
    assert_means(axolotl(**changes, strict=False), flags)


CHATS = {"path": "a/b", "type": "chat_template"}
TEXT = {"datasets": None, "pretraining_dataset": "a/b"}


@pytest.mark.parametrize(
    ("changes", "flags"),
    [
        ({"datasets": [CHATS], "chat_template": "llama3"}, "--chat_template own"),
        ({"datasets": [CHATS], "tokenizer_use_mistral_common": True}, "--chat_template own"),
        ({"chat_template": "gemma3"}, "--chat_template alpaca"),
        ({"datasets": [CHATS | {"drop_system_message": True}]}, "--drop_system_messages"),
        (
            {"test_datasets": [CHATS | {"split": "train[95%:]"}]},
            "--eval_dataset a/b --eval_split train --eval_slice 95%:",
        ),
        ({"optimizer": "adamw_torch_4bit"}, "--optim adamw_8bit"),
        ({"optimizer": "sgd"}, "--optim sgd --momentum 0"),
        ({"lr_scheduler": "constant", "warmup_ratio": 0.1}, "--warmup_ratio none --warmup_steps 0"),
        ({"lr_scheduler": "constant_with_warmup", "warmup_steps": 4}, "--warmup_steps 4"),
        ({"relora_steps": 9, "jagged_restart_anneal_steps": False}, "--relora_anneal_steps 0"),
        ({"evals_per_epoch": 0}, "--evals_per_epoch none"),
        ({"loss_watchdog_threshold": 5.0}, "--max_loss 5 --max_nonfinite_steps 3"),
        ({"loraplus_lr_ratio": 4}, "--lora_plus_ratio 4 --lora_embedding_learning_rate 1e-6"),
        (
            {"wandb_mode": "offline", "wandb_entity": "lab"},
            "--wandb_mode offline --wandb_entity lab",
        ),
        (
            {"bnb_config_kwargs": {"bnb_4bit_use_double_quant": False}},
            "--double_quantization false",
        ),
        ({"model_config": {"output_router_logits": True}}, "--output_router_logits"),
        ({"reinit_weights": True}, "--model_config someone/model --model_name_or_path none"),
        ({"use_ray": True, "ray_num_workers": 4}, "--total_batch_size 8"),
        ({"deepspeed": "deepspeed_configs/zero3_bf16.json"}, "--total_batch_size 2"),
        ({"model_config": {"router_aux_loss_coef": 0.1}}, "--router_aux_loss_coef none"),
        ({"lr_scheduler": "linear", "cosine_min_lr_ratio": 0.5}, "--min_lr_ratio 0"),
        ({"cosine_min_lr_ratio": 0.5}, "--min_lr_ratio 0.5"),
        ({"bnb_config_kwargs": {"bnb_4bit_quant_type": None}}, "--quantize nf4"),
        ({"report_to": "tensorboard", "wandb_mode": "disabled"}, "--report_to tensorboard"),
        (
            {"datasets": [CHATS | {"chat_template": "chatml"}], "chat_template_jinja": "{{ a }}"},
            "--chat_template chatml",
        ),
        (TEXT, "--packing --separate_documents"),
        (TEXT | {"pretrain_multipack_attn": False}, "--packing --separate_documents false"),
        (TEXT | {"sample_packing": False}, "--packing false --drop_long_examples false"),
    ],
    ids=str,
)
def test_axolotls_settings_keep_their_meaning(axolotl, changes, flags):
    assert_means(axolotl(**changes), flags)


@pytest.mark.parametrize(
    ("key", "value"),
    [
        ("accelerator_config", {"gradient_accumulation_kwargs": {"num_steps": 4}}),
        ("deepspeed", {"scheduler": {"type": "WarmupLR"}}),
        ("deepspeed", "absent.json"),
        ("dataloader_drop_last", True),
        ("group_by_length", True),
        ("liger_use_token_scaling", True),
        ("model_type", "AutoModelForSequenceClassification"),
        ("model_config", {"rope_theta": 1e6}),
        ("model_quantization_config", "Mxfp4Config"),
        ("base_model_config", "someone/else"),
        ("unfrozen_parameters", ["lm_head"]),
        ("datasets", [CHATS | {"train_on_eos": "none"}]),
        ("datasets", [{"path": "a/b", "type": {"field_instruction": "question"}}]),
        ("chat_template", "chatlm"),
        ("use_mlflow", True),
        ("push_dataset_to_hub", "me/tokens"),
        ("wandb_run_id", "abc"),
    ],
    ids=str,
)
def test_a_setting_that_would_change_the_model_or_where_data_goes_is_refused(axolotl, key, value):
    with pytest.raises(UserError, match=key):
        axolotl(**{key: value})


def test_a_flag_undoes_what_the_files_value_implied(axolotl):
    changes = {"lr_scheduler": "constant", "warmup_steps": 10}
    changes["datasets"] = [CHATS | {"split": "train[:10%]"}]
    config = axolotl(flags="--lr_scheduler_type cosine --dataset_split train", **changes)
    assert_means(config, "--warmup_steps 10 --dataset_slice none")


def test_ranks_that_share_their_rows_make_the_step_no_larger(axolotl, monkeypatch):
    monkeypatch.setenv("WORLD_SIZE", "8")
    assert axolotl(tensor_parallel_size=2, context_parallel_size=2).total_batch_size == 4


def test_unfrozen_parameters_are_matched_as_axolotl_does(axolotl):
    patterns = ["model.layers.1.mlp.*up", "model.layers.0.self_attn.[qk]_", "^lm_head.weight$"]
    config = axolotl(adapter=None, load_in_4bit=False, unfrozen_parameters=patterns)
    assert select_unfrozen(tiny_model(), config).trained == {
        "model.layers.1.mlp.up_proj.weight",
        "model.layers.0.self_attn.q_proj.weight",
        "model.layers.0.self_attn.k_proj.weight",
        "lm_head.weight",
    }


@pytest.mark.parametrize("column", ["q", "input"])
def test_a_type_with_its_own_prompt_is_rendered_as_in_axolotl(tmp_path, base, capsys, column):
    records = [{column: f"Say {n}", "a": "the red fox"} for n in range(3)]
    (data := tmp_path / "data.json").write_text(json.dumps(records))
    kind = {"field_instruction": column, "field_output": "a", "system_prompt": 'Be "brief".\n'}
    kind |= dict.fromkeys(["format", "no_input_format"], "[INST] {instruction} [/INST]")
    settings = {"base_model": str(base), "datasets": [{"path": str(data), "type": kind}]}
    (tmp_path / "config.yml").write_text(yaml.safe_dump(settings))
    train_relora.main(["--config", str(tmp_path / "config.yml"), "--dry_run"])
    row = 'Be "brief".\n[INST] Say 0 [/INST]«the red fox<|endoftext|>»'
    assert row in capsys.readouterr().out


def test_only_a_run_of_an_earlier_release_keeps_how_its_file_was_read(axolotl, monkeypatch):
    began = dataclasses.asdict(axolotl(optimizer="sgd")) | {"momentum": None}
    manifest = Manifest(4, 0, 0, began, "", None, "", "float32", "id")
    monkeypatch.setattr("relora.run.cli.parse.manifest_to_resume", lambda *_: manifest)
    assert axolotl(optimizer="sgd").momentum == 0  # a difference, which the resume then refuses
    manifest.first_format = 2
    resumed = axolotl(optimizer="sgd", learning_rate=0.5)
    assert (resumed.momentum, resumed.learning_rate) == (None, 0.5)  # an edit is then refused
    assert axolotl(optimizer="sgd", flags="--momentum 0").momentum == 0


def test_flags_override_the_file_and_its_batch_grows_with_the_processes(axolotl, monkeypatch):
    monkeypatch.setenv("WORLD_SIZE", "3")
    config = axolotl(
        flags="--max_steps 5 --eval_steps 2 --lr 1e-2 --chat_template plain", chat_template="llama3"
    )
    assert_means(
        config,
        "--total_batch_size 6 --num_train_epochs none --evals_per_epoch none --learning_rate 1e-2",
    )


@pytest.mark.parametrize(
    ("in_file", "flags", "means"),
    [
        ({"bnb_config_kwargs": {"bnb_4bit_quant_type": "fp4"}}, "--quantize nf4", "--quantize nf4"),
        ({"bnb_config_kwargs": {"bnb_4bit_quant_type": "fp4"}}, "--quant_bits 4", "--quantize fp4"),
        (
            {"relora": 8, "scheduler": "cosine"},
            "--relora_warmup_steps 5",
            "--relora_warmup_steps 5",
        ),
        (
            {"datasets": None, "pretraining_dataset": [{"path": "a/b", "type": "pretrain"}]},
            "--packing true",
            "--packing true --separate_documents true",
        ),
    ],
)
def test_a_flag_overrides_what_the_file_implies(axolotl, in_file, flags, means):
    assert_means(axolotl(flags=flags, **in_file), means)


@pytest.mark.parametrize("flag", ["model_name_or_path", "base_model", "model_config"])
def test_a_flag_for_the_model_neither_drops_the_files_adapter_nor_is_dropped(axolotl, flag):
    with pytest.raises(UserError, match="lora_model_dir is where the run starts"):
        axolotl(lora_model_dir="old", flags=f"--{flag} new")


@pytest.mark.parametrize(
    ("flags", "began"),
    [
        ("--warmup_ratio 0 --warmup_steps 3", {"warmup_steps": 0}),
        ("--relora_warmup_steps 1", {"relora_warmup_steps": 0}),
        ("--quantize nf4", {"quantize": "fp4"}),
    ],
)
def test_a_run_of_an_earlier_release_keeps_what_overrode_its_flags(
    axolotl, monkeypatch, flags, began
):
    options = dataclasses.asdict(axolotl(flags=flags)) | began
    manifest = Manifest(4, 0, 0, options, "", None, "", "float32", "id", first_format=2)
    monkeypatch.setattr("relora.run.cli.parse.manifest_to_resume", lambda *_: manifest)
    assert vars(axolotl(flags=flags)).items() >= began.items()


def test_eager_attention_is_taken_and_another_kernel_is_listed(axolotl, capsys):
    assert axolotl(attn_implementation="eager").attn_implementation == "eager"
    assert axolotl(eager_attention=True).attn_implementation == "eager"
    assert "attn_implementation" not in capsys.readouterr().err
    assert axolotl(attn_implementation="flash_attention_2").attn_implementation is None
    assert "attn_implementation" in capsys.readouterr().err


def test_a_warmup_ratio_of_zero_leaves_the_steps_as_in_transformers(tmp_path, fine_tuning):
    run = train(tmp_path, **fine_tuning, warmup_ratio=0.0, warmup_steps=4)
    assert rows(run)[0]["lr"] == pytest.approx(5e-3 / 4)


def test_the_authors_saved_dataset_is_evaluated_on_its_validation_split(tmp_path):
    flags = ["--dataset_path", str(tmp_path), "--batch_size", "2"]
    assert parse_config(flags).eval_split is None
    (tmp_path / "validation").mkdir()
    assert parse_config(flags).eval_split == "validation"


def test_ms_swift_freezes_parameters_by_the_start_of_their_names_or_a_search():
    model = tiny_model(num_hidden_layers=11)
    flags = """--model m --tuner_type full --freeze_parameters model.layers.1 model.embed
        --freeze_parameters_regex norm\\.weight|mlp --trainable_parameters_regex 10.*up_"""
    expected = {
        name
        for name, _ in model.named_parameters()
        if not name.startswith(("model.layers.1", "model.embed"))
        and not re.search(r"norm\.weight|mlp", name)
    }
    expected.add("model.layers.10.mlp.up_proj.weight")
    assert select_unfrozen(model, parse_config(flags.split())).trained == expected


@pytest.mark.slow
@pytest.mark.parametrize(
    ("tuner", "expected"),
    [
        ("lora", {"r": 8}),
        ("adalora", {"lora_alpha": 32, "lora_dropout": 0.05, "tinit": 0, "tfinal": 0}),
        ("ia3", {"feedforward_modules": ".*mlp.*"}),
        ("bone", {"r": 4}),
    ],
)
def test_an_ms_swift_command_trains_its_tuner(tmp_path, base, corpus, tuner, expected):
    flags = f"--model {base} --dataset {corpus} --tuner_type {tuner} --max_steps 3 --max_length 64"
    train_relora.main([*flags.split(), "--truncation_strategy=right", f"--output_dir={tmp_path}"])
    saved = json.loads((tmp_path / "checkpoint-3/adapter_config.json").read_text())
    assert {name: saved[name] for name in expected} == expected


@pytest.mark.parametrize(
    ("flags", "began"),
    [
        ("--model m", {"method": "relora", "learning_rate": 1e-3, "num_train_epochs": None}),
        ("--num_training_steps 9 --scheduler linear", {"min_lr_ratio": 0.1, "schedule_span": None}),
        ("--model m --tuner_type full --freeze_parameters mlp", {"freeze_modules": ["mlp"]}),
    ],
)
def test_a_stored_run_keeps_what_its_command_meant_when_it_began(monkeypatch, flags, began):
    options = dataclasses.asdict(parse_config(flags.split())) | began
    manifest = Manifest(4, 0, 0, options, "", None, "", "float32", "id", first_format=3)
    monkeypatch.setattr("relora.run.cli.parse.manifest_to_resume", lambda *_: manifest)
    assert vars(parse_config(flags.split())).items() >= began.items()


def test_a_flag_can_make_a_baseline_of_a_relora_file(axolotl):
    assert axolotl(NEW_KEYS, "--method lora").method == "lora"


def test_instructions_beside_chats_are_refused_with_a_remedy_that_works(axolotl):
    chats = {"path": "a/chats", "type": "chat_template"}
    with pytest.raises(UserError, match=r"type: alpaca beside chats.*remove that line"):
        axolotl(datasets=[{"path": "a/tasks", "type": "alpaca"}, chats])
    config = axolotl(datasets=[{"path": "a/tasks"}, chats])
    assert (config.dataset, config.chat_template) == (["a/tasks", "a/chats"], None)


def test_all_that_cannot_be_honoured_is_reported_at_once(axolotl):
    datasets = [{"path": "a/b", "type": "oasst", "train_on_eos": "last"}]
    with pytest.raises(UserError) as error:
        axolotl(
            rl="dpo",
            neftune_noise_alpha=5,
            lr_scheduler="rex",
            sample_paking=False,
            jagged_restart_steps=9,
            datasets=datasets,
            gptq=False,
        )
    for part in (
        "rl dpo",
        "neftune",
        "rex",
        "oasst",
        "train_on_eos",
        "without relora",
        "mean sample_packing?",
    ):
        assert part in str(error.value)
    assert "gptq" not in str(error.value)


def test_an_axolotl_file_trains_and_its_config_yaml_repeats_the_run(tmp_path, base, capsys):
    records = [
        {"instruction": f"Say {n}", "input": "x" * (n > 9), "output": "the red fox"}
        for n in range(20)
    ]
    (data := tmp_path / "data.json").write_text(json.dumps(records))
    text = AXOLOTL.replace("someone/model", str(base)).replace("someone/instructions", str(data))
    (tmp_path / "config.yml").write_text(text + NEW_KEYS)
    argv = ["--config", str(tmp_path / "config.yml")]
    train_relora.main([*argv, "--dry_run"])
    assert "new tokens: </s>;" in capsys.readouterr().out
    (tmp_path / "config.yml").write_text(text.replace("</s>", "<|endoftext|>") + NEW_KEYS)
    train_relora.main([*argv, "--dry_run", "--packing", "false"])
    printed = capsys.readouterr()
    assert (
        "request.\n\n### Instruction:\nSay 0\n\n### Response:\n«the red fox<|endoftext|>»"
        in printed.out
    )
    assert "further context. Write" in printed.out and "\n\n### Input:\nx\n\n### Res" in printed.out

    train_relora.main([*argv, "--output_dir", str(run := tmp_path / "run")])
    saved = yaml.safe_load((run / "config.yaml").read_text())
    assert [row["step"] for row in rows(run, "eval_loss")] == [
        0,
        saved["eval_steps"],
        saved["max_steps"],
    ]
    assert rows(run, "restart") and eval_losses(run)[-1] < eval_losses(run)[0]
    train_relora.main(
        ["--config", str(run / "config.yaml"), "--output_dir", str(tmp_path / "again")]
    )
    assert_identical(tmp_path / "again", run)


@pytest.mark.parametrize(
    ("theirs", "ours"),
    [
        (
            """--use_peft --relora 50 --cycle_length 50 --restart_warmup_steps 5 --batch_size 6
            --total_batch_size 24 --num_training_steps 200 --lr 1e-3 --scheduler cosine_restarts
            --reset_optimizer_on_relora False --optimizer_magnitude_pruning 0.8
            --tags a --save_dir d""",
            """--method relora --relora_steps 50 --relora_warmup_steps 5 --max_steps 200
            --lora_r 128 --per_device_train_batch_size 6 --learning_rate 1e-3
            --lr_scheduler_type cosine
            --optimizer_reset magnitude --prune_ratio 0.8 --lora_dropout 0.1 --output_dir d""",
        ),
        ("--num_training_steps 9 --batch_size 2", "--method full --warmup_steps 1000"),
        ("--num_training_steps 9 --use_peft True", "--method lora"),
        (
            "--num_training_steps 9 --use_peft --relora 3 --scheduler cosine",
            "--method relora --relora_warmup_steps 0 --optimizer_reset random --prune_ratio 0.999",
        ),
        (
            "--config demo --num_training_steps 9 --lr=0.1",
            "--method relora --max_steps 9 --seed 42",
        ),
        (
            """--gradient_accumulation_steps 4 --per_device_train_batch_size 2 --bf16 --fp16 False
            --optim adamw_torch --eval_strategy epoch --save_strategy no --warmup_steps 0.1
            --max_steps -1 --lr_scheduler_type constant_with_warmup --do_train""",
            """--total_batch_size 8 --mixed_precision bf16 --optim adamw --evals_per_epoch 1
            --save_steps 0 --warmup_ratio 0.1 --max_steps none --lr_scheduler_type constant""",
        ),
        (
            """--model m --train_type lora --lora_rank 8 --dataset a/b#500 c/d#500 --quant_bits 4
            --quant_method bnb --bnb_4bit_quant_type fp4 --torch_dtype bfloat16
            --lorap_lr_ratio 16""",
            """--model_name_or_path m --method lora --lora_r 8 --dataset a/b c/d --quantize fp4
            --draw_records 500 --double_quantization --dtype bfloat16 --lora_plus_ratio 16""",
        ),
        (
            "--model_name_or_path m --dataset_path d --batch_size 2 --use_peft --wandb_watch false",
            "--max_steps 10000 --eval_steps 1000 --lora_r 128 --train_bias all",
        ),
        (
            "--num_training_steps 9 --use_peft --relora 3 --cycle_length 9",
            "--optimizer_reset none --relora_warmup_steps 0 --schedule_span phase",
        ),
        (
            "--model m",
            """--method lora --lora_r 8 --lora_dropout 0.05 --learning_rate 1e-4 --weight_decay 0.1
            --adam_beta2 0.95 --num_train_epochs 3 --per_device_train_batch_size 1
            --total_batch_size 16 --min_lr_ratio 0 --drop_long_examples --gradient_checkpointing""",
        ),
        (
            """--model m --tuner_type full --use_galore --max_steps 9
            --per_device_train_batch_size 3""",
            """--method galore --learning_rate 1e-5 --galore_update_steps 50 --galore_scale 1
            --num_train_epochs none --total_batch_size 18""",
        ),
        ("--model m --lr_scheduler_type constant --warmup_steps 5", "--warmup_steps 0"),
        ("--model m --init_weights lora-ga --lora_ga_batch_size 3", "--gradient_batch_size 6"),
        ("--model m --lorap_lr_ratio 4", "--lora_embedding_learning_rate 1e-6"),
        ("--model m --target_modules a --target_regex b", "--target_modules ^(?:b)$"),
        ("--model m --relora_steps 7", "--method relora --lora_r 8"),
        ("--tuner_type lora --relora_steps 7", "--method relora"),
        ("--config demo --use_galore true", "--method galore"),
        ("--config demo --relora false", "--method lora"),
        ("--config small_lora --relora true", "--method relora"),
        ("--config small_full --relora false", "--method full"),
        (
            "--tuner_type vera --vera_rank 9 --vera_d_initial 0.2",
            "--method vera --tuner_options r=9 d_initial=0.2",
        ),
    ],
    ids=lambda flags: flags[:24],
)
def test_flags_of_other_tools(theirs, ours):
    assert_means(parse_config(theirs.split()), ours)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--lr 1 --learning_rate 2", "--lr contradicts --learning_rate"),
        ("--relora 5 --cycle_length 7 --scheduler cosine_restarts", "cycle_length must be"),
        ("--method relora --use_galore", "--use_galore contradicts --method"),
        ("--method lora --relora 5", "--relora contradicts --method"),
        ("--num_training_steps 9 --relora 3", "without --use_peft"),
        ("--scheduler linear --min_lr_ratio 0.2", "linear ends at 0"),
        ("--reset_optimizer_on_relora true --optimizer_random_pruning 0.5", "a pruning flag needs"),
        ("--model m --quant_bits 4", "without --quant_method bnb"),
        ("--model m --use_galore", "needs --tuner_type full"),
        ("--model m --lorap_lr_ratio 4 --use_dora", "also changes the rates of DoRA"),
        ("--model m --tuner_type vera", "Give --target_modules"),
        ("--freeze_parameters_ratio 0.5", "counts parameters, not blocks"),
        ("--interleave_prob 0.5 0.5", "needs --max_steps"),
        ("--split_dataset_ratio 1", "must be below 1"),
        ("--use_hf false", "ModelScope is not read"),
        ("--lr fast", "--lr must be a number"),
        ("--bf16 perhaps", "true or false"),
        ("--train_scaling --label_smoothing_factor 0.1", "train_scaling.*label_smoothing"),
        ("--lr_schedular_type linear", "Did you mean --lr_scheduler_type"),
        ("--wandb_projekt a --dataloader_num_workers 2", "Did you mean --wandb_project"),
    ],
)
def test_mistakes_in_them_are_named(flags, message):
    with pytest.raises(UserError, match=message):
        parse_config(flags.split())
