import dataclasses
import re

import pytest
import yaml
from tiny import ROOT, assert_identical, save_base, snapshot, tiny_config, tiny_model, train

import train_relora
from relora.config import Config
from relora.run.cli.parse import parse_config
from relora.run.cli.validate import check_options
from relora.util.errors import UserError


def from_recipe(tmp_path, content, *flags):
    path = tmp_path / "recipe.yaml"
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    return parse_config(["--config", str(path), *flags])


def test_no_arguments_mean_the_demo():
    assert parse_config([]) == parse_config(["--config", "demo"])


@pytest.mark.parametrize("recipe", sorted((ROOT / "recipes").glob("*.yaml")), ids=lambda p: p.stem)
def test_shipped_recipes_are_found_by_name(recipe, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert parse_config(["--config", recipe.stem]).output_dir == f"runs/{recipe.stem}"


def test_flags_override_the_recipe_and_its_alternatives(tmp_path):
    recipe = "lora_r: 4\nseed: 7\nmax_steps: 9\nmodel_config: llama_tiny\npacking: true"
    flags = [
        "--lora-r=8",
        "--num_train_epochs",
        "2",
        "--model_name_or_path",
        "m",
        "--packing",
        "no",
    ]
    config = from_recipe(tmp_path, recipe, *flags)
    assert (config.lora_r, config.seed, config.packing) == (8, 7, False)
    assert (config.max_steps, config.num_train_epochs, config.model_config) == (None, 2, None)


@pytest.mark.parametrize(("words", "value"), [([], True), (["true"], True), (["False"], False)])
def test_booleans(words, value):
    assert parse_config(["--packing", *words]).packing is value


@pytest.mark.parametrize(
    "flags",
    [
        "--max_steps 1.000",
        "--save_steps 1,000",
        "--val_set_size 1.000",
        "--gradient_accumulation_steps 1.000",
        "--gradient_accumulation_steps 2 --per_device_train_batch_size 1.000",
        "--relora 1.000",
        "--cycle_length 1.000 --relora 1",
    ],
)
def test_a_count_with_grouped_thousands_is_refused(flags):
    with pytest.raises(UserError, match="write 1000"):
        parse_config(flags.split())


def test_a_dot_is_a_decimal_point_in_what_is_no_count(tmp_path):
    config = from_recipe(tmp_path, "lora_r: 8.0\nlora_alpha: 16.000\nval_set_size: 0.100")
    assert (config.lora_r, config.lora_alpha, config.val_set_size) == (8, 16, 0.1)
    with pytest.raises(UserError, match=r"line 1: max_steps 10\.000 .* write 10000"):
        from_recipe(tmp_path, "max_steps: 10.000")


@pytest.mark.parametrize(
    ("flags", "name"),
    [
        ("--dataset a --dataset b c", "dataset"),
        ("--dataset a --train_file b --train_file=c", "dataset"),
        ("--val_dataset a b --val_dataset c", "eval_dataset"),
        ("--eval-dataset a --eval_dataset b --validation_file c", "eval_dataset"),
        ("--lora_target_modules a --lora_target_modules b c", "target_modules"),
        ("--modules_to_save a b --lora_modules_to_save c", "modules_to_save"),
    ],
)
def test_a_repeated_list_flag_adds_up_and_replaces_the_recipes(tmp_path, flags, name):
    assert getattr(from_recipe(tmp_path, f"{name}: z", *flags.split()), name) == ["a", "b", "c"]


def test_of_a_repeated_single_flag_the_last_counts():
    config = parse_config(["--lr", "1", "--lr", "2", "--seed", "3", "--seed", "4"])
    assert (config.learning_rate, config.seed) == (2, 4)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--config demo --config finetune", "one recipe"),
        ("--train_file a --dataset b --dataset_weights 1 2", "every source by --dataset"),
    ],
)
def test_repeats_that_cannot_add_up_are_refused(flags, message):
    with pytest.raises(UserError, match=message):
        parse_config(flags.split())


def test_yamls_surprises_are_read_as_meant(tmp_path):
    recipe = "learning_rate: 1e-4\nmixed_precision: no\nquantize: None\noptimizer_reset: None\n"
    config = from_recipe(tmp_path, recipe + "max_steps: 10_000\ntarget_modules: q_proj\nseed:")
    assert (config.learning_rate, config.mixed_precision, config.quantize) == (1e-4, "no", None)
    assert (config.optimizer_reset, config.max_steps) == ("none", 10_000)
    assert (config.target_modules, config.seed) == (["q_proj"], 42)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_recipes_as_people_save_them(tmp_path, encoding):
    text = "\r\nRun_Name : café\r\n\r\nlora-r:\xa04\r\nmethod: LoRA\r\n"
    config = from_recipe(tmp_path, text.encode(encoding))
    assert (config.run_name, config.lora_r, config.method) == ("café", 4, "lora")


@pytest.mark.parametrize(
    ("recipe", "message"),
    [
        ("seed: 1\nlora_alfa: 4", "line 2: unknown key lora_alfa. Did you mean lora_alpha"),
        ("seed: 1\nlora_r: 2\nseed: 2", "line 3: seed is also on line 1"),
        ("lora_r: 2.5", "line 1: lora_r must be a whole number"),
        ("seed: [1, 2]", "one value"),
        ("rank_pattern:\n  mlp:\n    up: 4", "line 1: .*no nesting"),
        ("seed: 1\n\tlora_r: 2", "line 2: not valid YAML"),
        ("", "not a recipe"),
        pytest.param("a: " + "[" * 100_000, "over 20 levels", id="deep"),
        pytest.param("#" * 1_000_001, "too large", id="large"),
    ],
)
def test_a_broken_recipe_is_explained(tmp_path, recipe, message):
    with pytest.raises(UserError, match=message):
        from_recipe(tmp_path, recipe)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"relora_step": 5}, "Did you mean --relora_steps?"),
        ({"gradient_accumulation_steps": 2}, "8 sequences, which differs from --total_batch_size"),
        ({"optimizer_reset": "magnitud"}, "Did you mean magnitude?"),
        ({"method": "relor"}, "Did you mean relora?"),
        ({"config": "dmeo"}, "Did you mean demo?"),
        ({"lora_dropout": 1}, "--lora_dropout must lie in [0, 1)"),
        ({"learning_rate": "nan"}, "--learning_rate must lie in"),
        ({"model_config": "llama_tiny"}, "exactly one of"),
        ({"dataset": None}, "--dataset is required"),
        ({"dataset": "./absent.txt"}, "absent.txt"),
        ({"model_name_or_path": "./absent"}, "no folder ./absent"),
        ({"num_train_epochs": 1}, "not both"),
        ({"warm_start_steps": 7}, "leaves nothing"),
        ({"relora_anneal_steps": 3}, "more than a cycle"),
        ({"warm_start_from": "runs"}, "needs --warm_start_steps"),
        ({"method": "full", "quantize": "nf4"}, "--quantize needs adapters"),
        ({"double_quantization": True}, "needs --quantize nf4"),
        ({"target_modules": "query"}, "matches nothing"),
        ({"resume_from_checkpoint": "atuo"}, "Did you mean auto?"),
    ],
    ids=str,
)
def test_mistakes_end_in_one_line_before_any_weights_load(
    tmp_path, corpus, refused, options, message
):
    base = save_base(tmp_path / "base", corpus, tiny_model())
    (base / "model.safetensors").unlink()
    settings = {"model_name_or_path": base, "dataset": corpus} | options
    assert message in refused(tmp_path / "run", **settings)
    assert not (tmp_path / "run").exists()


def test_unusable_models_are_refused_by_cause(tmp_path, corpus, refused):
    base = save_base(tmp_path / "base", corpus, tiny_model("gpt2"))
    settings = {"model_name_or_path": base, "dataset": corpus}
    assert "beyond the model's 64 positions" in refused(tmp_path / "run", **settings, max_length=65)
    for config, message in [
        (tiny_config("gpt2", n_layer=3), "does not fit its config.json"),
        (tiny_config("gpt2", quantization_config={"quant_method": "awq"}), "already quantized"),
        (tiny_config("t5"), "not a causal language model"),
        (tiny_config("bert"), "not a causal language model"),
    ]:
        config.save_pretrained(base)
        assert message in refused(tmp_path / "run", **settings)
    tiny_config("gpt2").save_pretrained(base)
    (base / "model.safetensors").write_bytes((base / "model.safetensors").read_bytes()[:-9])
    assert "cut short" in refused(tmp_path / "run", **settings)


def test_ignored_options_get_one_warning(corpus, capsys):
    options = {"method": "full", "lora_r": 4, "relora_steps": 5}
    check_options(Config(model_config="llama_tiny", dataset=[str(corpus)], **options))
    (warning,) = capsys.readouterr().err.splitlines()
    assert warning.endswith("--lora_r, --relora_steps.")


def test_a_run_shorter_than_a_cycle_only_warns(tmp_path, fine_tuning, capsys):
    assert (train(tmp_path, **fine_tuning, max_steps=2) / "final").is_dir()
    assert "before its first restart" in capsys.readouterr().err


def test_a_folder_with_a_run_is_left_alone(tmp_path, fine_tuning, refused):
    before = snapshot(train(tmp_path, **fine_tuning))
    assert "already holds a run" in refused(tmp_path, **fine_tuning)
    assert snapshot(tmp_path) == before


def test_config_yaml_holds_every_option_and_gives_the_same_run(tmp_path, pretraining):
    run = train(tmp_path / "run", **pretraining, mixed_precision="no", target_modules=["[qv]_proj"])
    saved = yaml.safe_load((run / "config.yaml").read_text())
    assert saved.keys() == dataclasses.asdict(Config()).keys()
    train_relora.main(
        ["--config", str(run / "config.yaml"), "--output_dir", str(tmp_path / "again")]
    )
    assert_identical(run, tmp_path / "again")


def test_help_lists_each_flag_once_with_the_common_ones_first(capsys):
    with pytest.raises(SystemExit, match="0"):
        parse_config(["--help"])
    listed = re.findall(r"^  --([\w-]+)", capsys.readouterr().out, re.MULTILINE)
    assert sorted(listed) == sorted(["config", *vars(Config())])
    assert listed[:3] == ["config", "model_name_or_path", "dataset"]
    assert parse_config(["--lora-r", "5", "--dataset", "a", "--dataset", "b"]).lora_r == 5
