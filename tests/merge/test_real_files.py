"""Adapters that the real tools have saved, against those tools' own logits. See real/write.py."""

import io
import shutil
import tarfile
from pathlib import Path

import pytest
import torch
import yaml
from merge.real.write import LINEAR, TOKENS
from merge.tiny import edit_json, load, refusal, run
from safetensors.torch import load_file

from relora.formats.nemo import load_rank

REAL = Path(__file__).with_name("real")
BASE, LORA = REAL / "megatron_base.nemo", REAL / "megatron_lora.nemo"
MEGATRON = load_file(REAL / "megatron.logits.safetensors")
OLDER = {
    "decoder": "language_model.encoder",
    "linear_qkv": "query_key_value",
    "linear_proj": "dense",
    "linear_fc1": "dense_h_to_4h",
    "linear_fc2": "dense_4h_to_h",
}


def assert_logits(model, expected):
    torch.testing.assert_close(model(input_ids=TOKENS).logits, expected, atol=2e-5, rtol=1e-4)


@pytest.mark.parametrize(
    "name",
    [
        *("swift1", "swift4", "swift4_peft"),
        *("opennmt_step_1.pt", "opennmt_interleaved_step_1.safetensors"),
    ],
)
def test_the_merge_has_the_tools_own_logits(tmp_path, name):
    expected = load_file(REAL / f"{name.partition('_step')[0]}.logits.safetensors")["logits"]
    assert_logits(load(run(REAL / name, tmp_path / "out", "--base", REAL / "base")), expected)
    assert (load(REAL / "base")(input_ids=TOKENS).logits - expected).abs().max() > 0.1


def test_embedding_factors_that_swift_did_not_save_are_refused(tmp_path, capsys):
    adapter = shutil.copytree(REAL / "swift1", tmp_path / "adapter")
    edit_json(adapter / "default/adapter_config.json", target_modules=[*LINEAR, "embed_tokens"])
    message = refusal(capsys, adapter, tmp_path / "out", "--base", REAL / "base")
    assert "no factors for its target embed_tokens" in message


def members(path):
    with tarfile.open(path) as archive:
        return {m.name[2:]: archive.extractfile(m).read() for m in archive if m.isfile()}


def states(path):
    files = sorted(item for item in members(path).items() if item[0].endswith(".ckpt"))
    return [load_rank(io.BytesIO(content)) for _, content in files]


def as_llama(ranks):
    """Load two tensor-parallel ranks' weights into a Llama. Each rank has one group of heads."""

    def joined(key, rows=slice(None), dim=0):
        return torch.cat([state[f"model.{key}.weight"][rows] for state in ranks], dim)

    model = load(REAL / "base")
    model.model.embed_tokens.weight.data = joined("embedding.word_embeddings")
    model.lm_head.weight.data = joined("output_layer")
    for number, block in enumerate(model.model.layers):
        attention, mlp = (f"decoder.layers.{number}.{p}.linear" for p in ("self_attention", "mlp"))
        for name, weight in {
            "self_attn.q_proj": joined(f"{attention}_qkv", slice(0, 8)),
            "self_attn.k_proj": joined(f"{attention}_qkv", slice(8, 12)),
            "self_attn.v_proj": joined(f"{attention}_qkv", slice(12, 16)),
            "self_attn.o_proj": joined(f"{attention}_proj", dim=1),
            "mlp.gate_proj": joined(f"{mlp}_fc1", slice(0, 12)),
            "mlp.up_proj": joined(f"{mlp}_fc1", slice(12, 24)),
            "mlp.down_proj": joined(f"{mlp}_fc2", dim=1),
        }.items():
            block.get_submodule(name).weight.data = weight
    return model


def test_a_nemo_adapter_merges_into_either_form_of_its_base(tmp_path):
    assert_logits(model := as_llama(states(BASE)), MEGATRON["base"])
    model.save_pretrained(tmp_path / "llama")
    assert_logits(load(run(LORA, tmp_path / "a", "--base", tmp_path / "llama")), MEGATRON["lora"])
    merged = run(LORA, tmp_path / "b", "--base", BASE) / BASE.name
    assert_logits(as_llama(states(merged)), MEGATRON["lora"])


def unpacked(folder, files, **config):
    settings = yaml.safe_load(members(BASE)["model_config.yaml"]) | config
    for name, content in (files | {"model_config.yaml": yaml.safe_dump(settings).encode()}).items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(content) if isinstance(content, bytes) else torch.save(
            content, folder / name
        )
    return folder


def in_layout(ranks, prefix, older, stages, whole):
    """Return the same weights' files as a job with other names or parallelism would save them."""
    if whole:
        both = {
            key: [s[key] for s in ranks] for key, value in ranks[0].items() if value is not None
        }
        ranks = [
            {
                key: torch.cat(pair, int("_proj" in key or "fc2" in key))
                for key, pair in both.items()
            }
        ]
        for key in (key for key in both if "fc1" in key):
            ranks[0][key] = ranks[0][key].unflatten(0, (2, 2, -1)).transpose(0, 1).flatten(0, 2)
    files = {}
    for stage in range(stages):
        for rank, state in enumerate(ranks):
            folder = (
                f"tp_rank_0{rank}_pp_rank_00{stage}/"
                if stages > 1
                else f"mp_rank_0{rank}/" * (not whole)
            )
            own = files[f"{folder}model_weights.ckpt"] = {}
            for key, value in state.items():
                if stages == 1 or f"layers.{1 - stage}." not in key:
                    key = key.replace("model.", prefix).replace("layers.1", f"layers.{1 - stage}")
                    own[".".join(OLDER.get(w, w) if older else w for w in key.split("."))] = value
    return files


@pytest.mark.parametrize(
    "layout",
    [
        ("model.module.", False, 1, False),
        ("model.", True, 2, False),
        ("model.", False, 1, True),
        ("model.module.", True, 2, True),
    ],
)
def test_every_layout_of_a_nemo_base_gets_the_same_weights(tmp_path, layout):
    sizes = {"pipeline_model_parallel_size": layout[2], "tensor_model_parallel_size": 2 - layout[3]}
    base = unpacked(
        tmp_path / "base", in_layout(states(BASE), *layout) | {"a/tokenizer.model": b"T"}, **sizes
    )
    found = members(run(LORA, tmp_path / "out", "--base", base) / "base.nemo")
    expected = in_layout(states(run(LORA, tmp_path / "usual", "--base", BASE) / BASE.name), *layout)
    assert found.pop("a/tokenizer.model") == b"T"
    assert found.pop("model_config.yaml") == (base / "model_config.yaml").read_bytes()
    torch.testing.assert_close({n: torch.load(io.BytesIO(c)) for n, c in found.items()}, expected)


def test_a_bf16_base_stays_so_and_keeps_its_notes_and_a_small_update(tmp_path, capsys):
    ranks = [
        {k: io.BytesIO(b"notes") if v is None else v.bfloat16() for k, v in s.items()}
        for s in states(BASE)
    ]
    base = unpacked(tmp_path / "base", in_layout(ranks, "model.", False, 1, False))
    merged = states(run(LORA, tmp_path / "out", "--base", base, "--weights", 1e-3) / "base.nemo")
    assert {v.dtype if torch.is_tensor(v) else v.getvalue() for v in merged[1].values()} == {
        torch.bfloat16,
        b"notes",
    }
    assert "rounding loses" not in capsys.readouterr().err
    flags = ["--base", base, "--weights", 1e-3, "--rounding", "nearest"]
    run(LORA, tmp_path / "nearest", *flags)
    assert "rounding loses" in capsys.readouterr().err


def test_what_cannot_be_read_is_refused_by_name(tmp_path, capsys):
    files = members(BASE)
    one_layer = [{k: v for k, v in state.items() if "layers.1" not in k} for state in states(BASE)]
    cases = {
        "distributed checkpoint": ({"model_weights/metadata.json": b"{}"}, {}),
        "virtual or uneven": (files, {"virtual_pipeline_model_parallel_size": 2}),
        "mp_rank_02": (files, {"tensor_model_parallel_size": 3}),
        "heads that its config names": (files, {"num_query_groups": 4}),
        "no weight for model.layers.1": (in_layout(one_layer, "model.", False, 1, False), {}),
        "cut short": (files | {"mp_rank_01/model_weights.ckpt": b"PK"}, {}),
    }
    for message, (content, config) in cases.items():
        base = unpacked(tmp_path / "base", content, **config)
        assert message in refusal(capsys, LORA, tmp_path / "out", "--base", base)
        shutil.rmtree(base)
    assert "--verify needs" in refusal(capsys, LORA, tmp_path / "out", "--base", BASE, "--verify")
