"""Each of these examples has the property that defines its method."""

import json

import pytest
import torch
import transformers
from peft import PeftModel
from PIL import Image
from tiny import IDS, load, logits, tiny_config, train
from torch.nn.functional import scaled_dot_product_attention

from examples import (
    bottleneck_adapters,
    longlora,
    loreft,
    q_galore,
    several_adapters,
    vision_language,
)
from examples.text_batches import text_batches

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


@pytest.fixture
def trained(base, corpus, tmp_path):
    def run(example, *more):
        torch.manual_seed(0)
        model = example.main(str(base), str(corpus), str(tmp_path), *more).eval()
        ids = next(text_batches(str(base), str(corpus), 1))
        assert model(input_ids=ids, labels=ids).loss < load(base)(input_ids=ids, labels=ids).loss
        return model

    return run


def test_bottlenecks_start_as_the_identity_and_learn_something_not_linear(base, tmp_path, trained):
    fresh = bottleneck_adapters.with_bottlenecks(str(base))
    assert torch.equal(logits(fresh), logits(load(base)))
    model = trained(bottleneck_adapters)
    torch.testing.assert_close(logits(PeftModel.from_pretrained(fresh, tmp_path)), logits(model))
    bottleneck, x = model.model.model.layers[0].bottleneck, torch.randn(100, 32)
    change = bottleneck(x) - bottleneck(0 * x)
    assert torch.linalg.matrix_rank(change) == 8
    assert not torch.allclose(bottleneck(-x) - bottleneck(0 * x), -change, atol=1e-3)


def test_loreft_sets_a_subspace_at_its_positions_and_leaves_the_rest(base, tmp_path, trained):
    model = trained(loreft)
    assert all("loreft" in name for name, p in model.named_parameters() if p.requires_grad)
    edit, hidden = (
        model.model.model.layers[0].loreft.modules_to_save["default"],
        torch.randn(12, 32),
    )
    change, rows, at = edit(hidden[None])[0] - hidden, edit.rows(), loreft.POSITIONS
    assert change.any(1).nonzero().flatten().tolist() == at
    torch.testing.assert_close(change @ rows.T @ rows, change)
    torch.testing.assert_close((hidden + change)[at] @ rows.T, edit.source(hidden[at]))
    again = PeftModel.from_pretrained(loreft.with_edits(str(base)), tmp_path)
    torch.testing.assert_close(logits(again), logits(model))


def test_longlora_attends_within_shifted_groups_and_trains_embeddings_and_norms(
    base, tmp_path, trained
):
    query, key, value = torch.randn(3, 1, 4, 16, 8)
    groups = torch.stack([(torch.arange(16) + shift) // 4 for shift in (0, 0, 2, 2)])
    mask = (groups[:, :, None] == groups[:, None]).tril()
    found, _ = longlora.shifted_sparse_attention(None, query, key, value, None)
    torch.testing.assert_close(
        found.transpose(1, 2), scaled_dot_product_attention(query, key, value, mask)
    )

    model, before = trained(longlora, "32"), load(base).state_dict()
    after = PeftModel.from_pretrained(load(base), tmp_path).merge_and_unload()
    torch.testing.assert_close(logits(after), logits(model))
    same = {
        name for name, weight in after.state_dict().items() if torch.equal(weight, before[name])
    }
    assert same == {name for name in before if "mlp" in name or "lm_head" in name}


def test_q_galore_holds_four_bits_and_grows_lazy_only_where_the_subspace_settles(trained):
    trained(q_galore)
    steady, restless = weights = [torch.zeros(64, 96, requires_grad=True) for _ in range(2)]
    optimizer, gradient = q_galore.QGaLore(weights, lr=0.1, rank=4, interval=2), torch.randn(64, 96)
    for _ in range(16):
        steady.grad, restless.grad = gradient, torch.randn(64, 96)
        optimizer.step()
    assert [optimizer.state[weight]["interval"] for weight in weights] == [16, 2]
    assert optimizer.state[steady]["basis"][0].nbytes == 64 * 4 / 2
    assert torch.linalg.matrix_rank(steady, rtol=1e-4) == 4


def test_adapters_are_switched_and_lose_nothing_while_idle(tmp_path, base, fine_tuning, capsys):
    runs = {name: train(tmp_path / name, **fine_tuning, seed=len(name)) for name in ("a", "bb")}
    folders = {name: str(run / "adapter") for name, run in runs.items()}
    for swap_dir, held in ((None, {"a", "bb"}), (tmp_path / "swap", {"a"})):
        board = several_adapters.Switchboard(load(base), folders, swap_dir)
        board.use("a")(input_ids=IDS, labels=IDS).loss.backward()
        torch.optim.SGD(board.model.parameters(), lr=1).step()
        tuned = logits(board.use("a"))
        torch.testing.assert_close(logits(board.use("bb")), logits(load(runs["bb"] / "final")))
        torch.testing.assert_close(logits(board.use("a")), tuned)
        assert {n.split(".")[-2] for n, _ in board.model.named_parameters() if "lora_" in n} == held
    capsys.readouterr()
    several_adapters.main(str(base), "the red", *folders.values())
    assert capsys.readouterr().out.count("adapter: 'the red") == 2


@pytest.mark.parametrize("parts", [["tower"], ["projector", "language"]])
def test_only_the_chosen_parts_of_a_vision_language_model_learn(tmp_path, base, parts):
    tokenizer = transformers.AutoTokenizer.from_pretrained(
        base, extra_special_tokens={"image_token": "<image>"}
    )
    vision = {
        "model_type": "clip_vision_model",
        "image_size": 8,
        "patch_size": 4,
        "hidden_size": 16,
    }
    vision |= {"intermediate_size": 20, "num_hidden_layers": 2, "num_attention_heads": 2}
    config = transformers.LlavaConfig(
        vision_config=vision,
        text_config=tiny_config(vocab_size=len(tokenizer)),
        image_token_index=tokenizer.image_token_id,
    )
    torch.manual_seed(0)
    (original := transformers.LlavaForConditionalGeneration(config)).save_pretrained(
        tmp_path / "base"
    )
    images = transformers.CLIPImageProcessorPil(
        size={"shortest_edge": 8}, crop_size={"height": 8, "width": 8}
    )
    processor = transformers.LlavaProcessor(
        images,
        tokenizer,
        patch_size=4,
        vision_feature_select_strategy="default",
        num_additional_image_tokens=1,
    )
    processor.save_pretrained(tmp_path / "base")
    records = [
        {"image": str(tmp_path / f"{c}.png"), "prompt": "sees", "response": c}
        for c in ("red", "blue")
    ]
    for record in records:
        Image.new("RGB", (9, 9), record["response"]).save(record["image"])
    (tmp_path / "data.jsonl").write_text("\n".join(map(json.dumps, records)))

    def loss(model):
        return sum(model(**vision_language.example(processor, record)).loss for record in records)

    before, start = {n: t.clone() for n, t in original.state_dict().items()}, loss(original)
    vision_language.main(*(str(tmp_path / name) for name in ("base", "data.jsonl", "out")), *parts)
    tuned = PeftModel.from_pretrained(original, tmp_path / "out").merge_and_unload()
    changes = {name: (t - before[name]) for name, t in tuned.state_dict().items()}
    assert {name.split(".")[1] for name in changes if changes[name].any()} == {
        vision_language.PARTS[p] for p in parts
    }
    assert max(torch.linalg.matrix_rank(c, rtol=1e-3) for c in changes.values() if c.ndim == 2) > 4
    assert loss(tuned) < start
