"""merge_lora.py on what the trainer saves."""

import shutil

import pytest
import torch
from tiny import save_base, tiny_model, train, weights
from transformers import AutoTokenizer, GenerationConfig

import merge_lora


def merged(adapter, output, *flags):
    merge_lora.main(["--adapter", str(adapter), "--output_dir", str(output), *map(str, flags)])
    assert (output / "tokenizer.json").is_file() and not list(output.glob("*optimizer*"))
    return weights(output)


@pytest.mark.filterwarnings("ignore::UserWarning:peft")
@pytest.mark.parametrize(
    "options",
    [
        {"quantize": "nf4", "modules_to_save": ["all-norm", "lm_head"]},
        {"warm_start_steps": 2},
        {"method": "full"},
        {"method": "llamapro"},
        {"use_dora": True, "lora_init": "pissa", "target_modules": "all-linear,all-embedding"},
        {"method": "adalora"},
        {"method": "ia3", "warm_start_steps": 2},
    ],
    ids=str,
)
def test_a_moved_run_or_its_checkpoint_merges_to_final(tmp_path, corpus, options):
    base = save_base(tmp_path / "base", corpus, tiny_model("qwen2"))
    run = train(tmp_path / "run", model_name_or_path=base, dataset=corpus, save_steps=3, **options)
    run = run.rename(tmp_path / "moved")
    expected = weights(run / "final")
    for source in filter(lambda path: path.exists(), [run, run / "checkpoint-7", run / "adapter"]):
        found = merged(source, tmp_path / f"from_{source.name}", "--verify")
        torch.testing.assert_close(found, expected, rtol=0, atol=1e-6)


def test_the_base_must_be_the_one_that_was_trained_on(tmp_path, base, corpus, fine_tuning, capsys):
    tuned = train(tmp_path / "tuned", **fine_tuning)
    dense = train(tmp_path / "dense", **fine_tuning, warm_start_steps=1)
    other = save_base(tmp_path / "other", corpus, tiny_model(seed=1))
    for run, message in [(tuned, "is not the base model"), (dense, "Leave out --base")]:
        with pytest.raises(SystemExit):
            merged(run, tmp_path / "merged", "--base", other)
        assert message in capsys.readouterr().err
    copy = shutil.copytree(base, tmp_path / "copy")
    found = merged(tuned, tmp_path / "merged", "--base", copy)
    torch.testing.assert_close(found, weights(tuned / "final"))


@pytest.mark.parametrize("end_token", [None, "e"])
def test_every_output_has_the_bases_tokenizer_unless_the_run_changed_it(
    tmp_path, base, corpus, end_token
):
    base = shutil.copytree(base, tmp_path / "base")
    original = (base / "tokenizer.json").read_text() + "\n\n"  # which saving it anew would drop
    (base / "tokenizer.json").write_text(original)
    roles = end_token and f"eos_token={end_token}"
    run = train(tmp_path / "run", model_name_or_path=base, dataset=corpus, special_tokens=roles)
    merged(run, tmp_path / "merged")
    merge_lora.main(f"--adapter {run} --to_peft --rank 2 --output_dir {tmp_path / 'low'}".split())
    for folder in (run / "final", run / "adapter", tmp_path / "merged", tmp_path / "low"):
        tokenizer = AutoTokenizer.from_pretrained(folder)
        assert tokenizer.eos_token == (end_token or "<|endoftext|>")
        if end_token:
            assert tokenizer.eos_token_id in GenerationConfig.from_pretrained(folder).eos_token_id
        assert ((folder / "tokenizer.json").read_text() == original) == (end_token is None)


@pytest.mark.parametrize("method", ["relora", "full"])
def test_generation_stops_at_the_end_token_of_another_tokenizer(tmp_path, base, corpus, method):
    tokenizer = AutoTokenizer.from_pretrained(base, eos_token="e")
    tokenizer.save_pretrained(tmp_path / "chat")
    options = {"model_name_or_path": base, "tokenizer": tmp_path / "chat", "method": method}
    run = train(tmp_path / "run", dataset=corpus, **options)
    merged(run, tmp_path / "merged")
    for folder in (run / "final", tmp_path / "merged"):
        assert AutoTokenizer.from_pretrained(folder).eos_token == "e"
        assert tokenizer.eos_token_id in GenerationConfig.from_pretrained(folder).eos_token_id
