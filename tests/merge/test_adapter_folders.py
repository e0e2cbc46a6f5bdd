"""Everything in an adapter's folder is merged, or the merge is refused."""

import json
from pathlib import Path

import peft
import pytest
import torch
from architectures.shapes import tiny_model
from merge.tiny import VOCABULARY, load, logits, lora, refusal, run, save_adapter, save_base
from safetensors.torch import load_file, save_file

import merge_lora

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


def merged(tmp_path, *flags):
    folders = {"adapter": "adapter", "base": "base", "output_dir": "out"}
    merge_lora.main([*(f"--{flag}={tmp_path / name}" for flag, name in folders.items()), *flags])
    return load(tmp_path / "out")


@pytest.mark.parametrize(("width", "stacks"), [(8, 2), (12, 2), (8, 1)])
def test_experts_from_before_peft_0_19_are_transposed(tmp_path, width, stacks):
    """At width 8, gate_up_proj is square. If it is the only target, peft_version must decide."""
    state = load(save_base(tmp_path / "base", "mixtral", intermediate_size=width)).state_dict()
    targets, tensors, owner = (
        ["gate_up_proj", "down_proj"][:stacks],
        {},
        "model.layers.0.mlp.experts",
    )
    for number, stack in enumerate(targets):
        experts, rows, columns = state[f"{owner}.{stack}"].shape
        a, b = torch.randn(experts, 2, rows) / 10, torch.randn(columns, 2, experts) / 10
        key = f"base_model.model.{owner}" + ".base_layer" * (stacks - 1 - number)
        tensors |= {f"{key}.lora_A.weight": a.flatten(0, 1), f"{key}.lora_B.weight": b.flatten(1)}
        state[f"{owner}.{stack}"] += 3 * torch.einsum("eri,ore->eio", a, b)
    (tmp_path / "adapter").mkdir()
    save_file(tensors, tmp_path / "adapter/adapter_model.safetensors")
    config = {"peft_type": "LORA", "peft_version": "0.18.1", "r": 2, "lora_alpha": 6}
    config |= {"target_modules": [], "target_parameters": [f"experts.{name}" for name in targets]}
    (tmp_path / "adapter/adapter_config.json").write_text(json.dumps(config))
    torch.testing.assert_close(merged(tmp_path, "--verify").state_dict(), state)


@pytest.mark.parametrize("kind", ["llama", "tied"])
def test_trained_rows_of_added_tokens_grow_the_model(tmp_path, kind, capsys):
    model, new = load(save_base(tmp_path / "base", kind)), [VOCABULARY, VOCABULARY + 1]
    model.resize_token_embeddings(VOCABULARY + 2, mean_resizing=False)
    rows = new if kind == "tied" else {"embed_tokens": new, "lm_head": new}
    tuned = save_adapter(
        tmp_path / "adapter", model, lora(target_modules=["q_proj"], trainable_token_indices=rows)
    )
    ids = torch.tensor([[3, *new, 4]])
    torch.testing.assert_close(merged(tmp_path, "--verify")(ids).logits, tuned(ids).logits)
    assert "random" not in capsys.readouterr().err


@pytest.mark.parametrize(
    ("kind", "rows", "stays_tied"),
    [
        ("tied", [7, 5], True),
        ("tied", {"embed_tokens": [7, 5], "lm_head": [7, 5]}, True),
        ("tied", {"embed_tokens": [7], "lm_head": [5]}, False),
        ("tied", {"lm_head": [5]}, False),
        ("llama", [7, 5], False),
    ],
)
def test_trained_rows_are_streamed_and_kept_at_a_lower_rank(
    tmp_path, capsys, kind, rows, stays_tied
):
    model = load(save_base(tmp_path / "base", kind))
    tuned = save_adapter(tmp_path / "adapter", model, lora(trainable_token_indices=rows))
    ids = torch.arange(10)[None]
    result = merged(tmp_path, "--verify")
    torch.testing.assert_close(result(ids).logits, tuned(ids).logits)
    assert result.config.tie_word_embeddings == stays_tied
    assert "loads the model" not in capsys.readouterr().err
    same = run(tmp_path / "adapter", tmp_path / "same", "--to_peft", "--rank", 64)
    result = peft.PeftModel.from_pretrained(load(tmp_path / "base"), same)
    torch.testing.assert_close(result(ids).logits, tuned(ids).logits, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("saves_embedding", [False, True])
def test_weights_scale_trained_rows_but_not_those_of_added_tokens(tmp_path, saves_embedding):
    model = load(save_base(tmp_path / "base", "tied"))
    before = model.lm_head.weight.detach().clone()
    model.resize_token_embeddings(VOCABULARY + 1, mean_resizing=False)
    tuned = save_adapter(tmp_path / "unused", model, lora(trainable_token_indices=[VOCABULARY, 5]))
    tuned.save_pretrained(tmp_path / "adapter", save_embedding_layers=saves_embedding)
    wanted = tuned.get_input_embeddings().weight.detach().clone()
    wanted[:VOCABULARY] = (wanted[:VOCABULARY] + before) / 2
    same = run(tmp_path / "adapter", tmp_path / "same", "--to_peft", "--rank", 64)
    out = run(same, tmp_path / "out", "--weights", 0.5, "--verify")
    torch.testing.assert_close(load(out).lm_head.weight, wanted)


def test_a_tied_heads_update_is_added_to_the_trained_rows(tmp_path):
    config = lora(target_modules=["lm_head"], trainable_token_indices=[7, 5])
    tuned = save_adapter(tmp_path / "adapter", load(save_base(tmp_path / "base", "tied")), config)
    torch.testing.assert_close(logits(merged(tmp_path)), logits(tuned))


def test_trained_rows_count_as_training_but_do_not_go_into_a_nemo_base(tmp_path, capsys):
    model = load(save_base(tmp_path / "base"))
    tuned = peft.get_peft_model(model, lora(trainable_token_indices=[5]))
    tuned.get_input_embeddings().token_adapter.trainable_tokens_delta["default"].data.fill_(3)
    tuned.save_pretrained(tmp_path / "adapter")
    assert merged(tmp_path).get_input_embeddings().weight[5].eq(3).all()
    nemo = Path(__file__).with_name("real") / "megatron_base.nemo"
    assert "only plain LoRA" in refusal(
        capsys, tmp_path / "adapter", tmp_path / "b", "--base", nemo
    )


def test_an_overwritten_adapter_leaves_no_settings_of_the_earlier_one(tmp_path, tuned):
    flags = ["--to_peft", "--rank", 2, "--overwrite"]
    out = run(tmp_path / "adapter", tmp_path / "out", *flags)
    (out / "base_model_config.json").write_text('{"max_position_embeddings": 7}')
    run(tmp_path / "adapter", out, *flags)
    assert not (out / "base_model_config.json").exists()


def test_repeated_weights_add_up_as_repeated_adapters_do(tmp_path, tuned):
    flags = ["--weights", "0.25", "--adapter", str(tmp_path / "adapter"), "--weights", "0.75"]
    torch.testing.assert_close(logits(merged(tmp_path, *flags)), logits(tuned))


@pytest.fixture
def tuned(tmp_path):
    return save_adapter(tmp_path / "adapter", load(save_base(tmp_path / "base")))


def test_a_tokenizer_beyond_the_embedding_is_refused(tmp_path, tuned, capsys):
    added = {"added_tokens": [{"id": VOCABULARY + 1, "content": "<a>"}]}
    (tmp_path / "adapter/tokenizer.json").write_text(json.dumps(added))
    message = refusal(capsys, tmp_path / "adapter", tmp_path / "out")
    assert "tokenizer has 52 tokens and the embedding 50 rows" in message


@pytest.mark.parametrize("trained", [[VOCABULARY], {"embed_tokens": [51], "lm_head": [50, 51]}])
def test_added_tokens_need_all_their_rows(tmp_path, capsys, trained):
    model = load(save_base(tmp_path / "base"))
    size = VOCABULARY + len(trained)
    model.resize_token_embeddings(size, mean_resizing=False)
    config = lora(target_modules=["q_proj"], trainable_token_indices=trained)
    tuned = save_adapter(tmp_path / "unused", model, config)
    tuned.save_pretrained(tmp_path / "lacking", save_embedding_layers=False)
    assert "would be random" in refusal(capsys, tmp_path / "lacking", tmp_path / "out")
    tuned.save_pretrained(tmp_path / "adapter", save_embedding_layers=True)
    ids = torch.arange(size)[None]
    torch.testing.assert_close(merged(tmp_path)(ids).logits, tuned(ids).logits)


def test_weights_scale_the_old_rows_of_a_grown_embedding(tmp_path):
    model = load(save_base(tmp_path / "base"))
    before = model.lm_head.weight.detach().clone()
    model.resize_token_embeddings(VOCABULARY + 2, mean_resizing=False)
    config = lora(modules_to_save=["embed_tokens", "lm_head"])
    wanted = save_adapter(tmp_path / "adapter", model, config).lm_head.weight.detach()
    wanted[:VOCABULARY] = (wanted[:VOCABULARY] + before) / 2
    out = run(tmp_path / "adapter", tmp_path / "out", "--weights", 0.5, "--verify")
    torch.testing.assert_close(load(out).lm_head.weight, wanted)


def test_known_files_of_trained_weights_are_applied_and_others_refused(tmp_path, tuned, capsys):
    norm = tuned.base_model.model.model.norm.weight.data.fill_(3)
    torch.save(
        {"base_model.model.model.norm.weight": norm}, tmp_path / "adapter/non_lora_trainables.bin"
    )
    for name in ("optimizer.pt", "training_args.bin"):
        torch.save({}, tmp_path / "adapter" / name)
    torch.testing.assert_close(logits(merged(tmp_path, "--verify")), logits(tuned))
    torch.save({}, tmp_path / "adapter/value_head.bin")
    assert "value_head.bin may hold" in refusal(capsys, tmp_path / "adapter", tmp_path / "other")


@pytest.mark.parametrize("interleaved", [False, True])
def test_torchtunes_dora_has_no_flag_and_its_own_order_of_rows(tmp_path, interleaved):
    model = load(save_base(tmp_path / "base"))
    tuned = save_adapter(tmp_path / "adapter", model, lora(use_dora=True), std=0.01)
    config = {"peft_type": "LORA", "r": 3, "lora_alpha": 7, "target_modules": ["q_proj"]}
    (tmp_path / "adapter/adapter_config.json").write_text(json.dumps(config))
    tensors = load_file(file := tmp_path / "adapter/adapter_model.safetensors")
    for key in tensors if interleaved else ():
        if key.endswith(("q_proj.lora_magnitude_vector", "k_proj.lora_magnitude_vector")):
            tensors[key] = tensors[key].view(-1, 2, 2).transpose(1, 2).flatten()
    save_file({key: tensor.clone() for key, tensor in tensors.items()}, file)
    torch.testing.assert_close(logits(merged(tmp_path, "--verify")), logits(tuned))
    flags = ["--base", tmp_path / "base", "--to_peft", "--rank", 3]
    converted = run(tmp_path / "adapter", tmp_path / "converted", *flags)
    reloaded = peft.PeftModel.from_pretrained(load(tmp_path / "base"), converted)
    torch.testing.assert_close(logits(reloaded), logits(tuned), atol=1e-4, rtol=1e-4)


def test_a_converted_adapter_keeps_neither_the_old_bases_commit_nor_its_init(tmp_path):
    # This init needs an even rank.
    config = lora(r=4, init_lora_weights="orthogonal", revision="abc")
    save_adapter(tmp_path / "adapter", load(save_base(tmp_path / "base")), config)
    out = run(tmp_path / "adapter", tmp_path / "out", "--to_peft", "--rank", 3, "--base", "a/b")
    loaded = peft.PeftModel.from_pretrained(load(tmp_path / "base"), out).active_peft_config
    assert (loaded.r, loaded.base_model_name_or_path, loaded.revision) == (3, "a/b", None)


@pytest.mark.parametrize(("file", "name"), [("adapters.safetensors", "MLX"), ("a.gguf", "GGUF")])
def test_a_format_that_is_not_read_is_refused_by_name(tmp_path, capsys, file, name):
    (tmp_path / "adapter").mkdir()
    (tmp_path / "adapter" / file).touch()
    (tmp_path / "adapter/adapter_config.json").write_text('{"fine_tune_type": "lora"}')
    with pytest.raises(SystemExit):
        merged(tmp_path)
    assert name in capsys.readouterr().err


def test_a_config_with_an_encoded_infinity_is_read_as_transformers_reads_it(tmp_path):
    tiny_model("mamba2").save_pretrained(tmp_path / "base")
    assert "Infinity" in (tmp_path / "base/config.json").read_text()
    tuned = save_adapter(
        tmp_path / "adapter", load(tmp_path / "base"), lora(target_modules=["in_proj"])
    )
    torch.testing.assert_close(logits(merged(tmp_path, "--verify")), logits(tuned))
