"""A run's folder stands for the last step that the run reached."""

import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file
from tiny import train, weights

import merge_lora
from relora.formats.run_folder import EXPORT_RECORD
from relora.formats.saved_model import find_model
from relora.util.errors import UserError

FINAL = "final/model.safetensors"


@pytest.fixture
def run(tmp_path, fine_tuning):
    return train(tmp_path / "run", **fine_tuning, save_steps=3, save_total_limit=3)


def test_final_stands_in_for_a_lost_last_checkpoint(tmp_path, run, capsys):
    (run / "checkpoint-7/adapter_model.safetensors").write_bytes(b"")
    assert find_model(str(run)).base == str(run / "final")
    shutil.rmtree(run / "checkpoint-7")
    (run / EXPORT_RECORD).unlink()  # as in a copy without hidden files
    merge_lora.main(["--adapter", str(run), "--output_dir", str(tmp_path / "out")])
    torch.testing.assert_close(weights(tmp_path / "out"), weights(run / "final"))
    shutil.rmtree(run / "final")
    with pytest.raises(UserError, match=r"reached step 7.*checkpoint-6"):
        find_model(str(run))


def test_an_unfinished_run_means_its_newest_checkpoint_and_not_an_earlier_final(run, capsys):
    config, record = run / "config.yaml", run / EXPORT_RECORD
    config.write_text(config.read_text().replace("max_steps: 7", "max_steps: 20"))
    record.write_text('{"made_from": ["id", 3]}')
    assert find_model(str(run)).adapter == run / "checkpoint-7"
    assert "unfinished: taking its step 7" in capsys.readouterr().out
    (run / "checkpoint-7/checkpoint.json").unlink()
    with pytest.raises(UserError, match="reached step 7"):
        find_model(str(run))


def test_a_run_that_needs_its_quantized_base_means_final(tmp_path, run, capsys):
    def merge(source, name, *flags):
        output = tmp_path / name
        merge_lora.main(["--adapter", str(source), "--output_dir", str(output), *flags])
        return weights(output)

    exact = weights(run / "final")
    other = {name: 2 * tensor for name, tensor in load_file(run / FINAL).items()}
    save_file(other, run / FINAL, {"format": "pt"})
    with (run / "metrics.jsonl").open("a") as metrics:
        metrics.write('{"step": 7, "final_loss": 1.0, "exact_base_loss": 2.0}\n')
    assert find_model(str(run)).base == str(run / "final")
    for source in (run, run / "adapter"):
        torch.testing.assert_close(merge(source, f"from_{source.name}"), weights(run / "final"))
    torch.testing.assert_close(merge(run, "exact", "--quantize", "none"), exact)
    with pytest.raises(SystemExit):
        merge(run / "checkpoint-6", "earlier")
    assert "--quantize none" in capsys.readouterr().err
