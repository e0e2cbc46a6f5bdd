"""Models and datasets from a hub on localhost: their commits, and their caches offline."""

import shutil

import datasets
import pytest
import yaml
from huggingface_hub.utils import httpx
from local_hub import Repo
from tiny import assert_identical, eval_losses, losses, save_base, tiny_model, train
from transformers import AutoModelForCausalLM, AutoTokenizer

import merge_lora
from relora.data.files import hub as hub_datasets
from relora.util.errors import UserError
from relora.util.hub import model_folder, read_json, weight_files

FROM_HUB = {"model_name_or_path": "lab/model", "dataset": "lab/data"}


@pytest.fixture(autouse=True)
def published(hub, tmp_path, base, corpus, monkeypatch):
    monkeypatch.setenv("RELORA_CACHE", str(tmp_path / "tokens"))
    hub.add("lab/model", base)
    hub.repos["lab/model"].files |= {"LICENSE": b"Keep this.", "eval_results.json": b"{}"}
    hub.repos["lab/data"] = Repo(False, {"train.jsonl": corpus.read_bytes()})
    as_a_new_process()


def as_a_new_process():
    hub_datasets._resolve_once.cache_clear()


def go_offline(monkeypatch):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    monkeypatch.setattr("datasets.config.HF_HUB_OFFLINE", True)
    as_a_new_process()


def push_changes(hub, tmp_path, corpus):
    hub.add("lab/model", save_base(tmp_path / "new", corpus, tiny_model(num_hidden_layers=1)))
    hub.repos["lab/model"].files["generation_config.json"] = b'{"max_length": 77}'
    hub.repos["lab/data"].files["train.jsonl"] = corpus.read_bytes().replace(b"fox", b"tree")
    shutil.rmtree(tmp_path / "tokens")
    as_a_new_process()


@pytest.mark.parametrize(
    "options",
    [{}, {"warm_start_steps": 2}, {"model_name_or_path": None, "model_config": "lab/model"}],
    ids=str,
)
def test_a_resume_has_the_commits_of_the_first_step(tmp_path, hub, corpus, options):
    options = FROM_HUB | options | {"save_steps": 4}
    run = train(tmp_path / "run", **options)
    push_changes(hub, tmp_path, corpus)
    resumed = train(tmp_path / "resumed", **options, resume_from_checkpoint=run / "checkpoint-4")
    assert_identical(resumed, run)
    assert "77" not in (resumed / "final" / "generation_config.json").read_text()


def test_the_exports_and_the_config_name_those_commits(tmp_path, hub, corpus):
    model, data = hub.commit_of("lab/model"), hub.commit_of("lab/data")
    run = train(tmp_path / "run", **FROM_HUB)
    push_changes(hub, tmp_path, corpus)
    adapter = read_json(run / "adapter" / "adapter_config.json")
    assert (adapter["base_model_name_or_path"], adapter["revision"]) == ("lab/model", model)
    commits = yaml.safe_load((run / "config.yaml").read_text())["hub_commits"]
    assert commits == [f"lab/model={model}", f"datasets/lab/data={data}"]
    merge_lora.main(["--adapter", str(run / "adapter"), "--output_dir", str(tmp_path / "merged")])
    for export in (run / "final", tmp_path / "merged"):
        assert read_json(export / "config.json")["num_hidden_layers"] == 2
        assert (export / "LICENSE").read_text() == "Keep this."
    assert losses(train(tmp_path / "new_run", **FROM_HUB)) != losses(run)


def test_revisions_choose_earlier_commits(tmp_path, hub, corpus, fine_tuning):
    revisions = {"model_revision": hub.commit_of("lab/model")}
    revisions["dataset_revision"] = hub.commit_of("lab/data")
    (tmp_path / "tokens").mkdir()
    push_changes(hub, tmp_path, corpus)
    run = train(tmp_path / "run", **FROM_HUB, **revisions)
    assert losses(run) == losses(train(tmp_path / "local", **fine_tuning))


def test_with_known_commits_a_process_asks_the_hub_for_no_file(tmp_path, hub):
    """As every rank but the main one does."""
    run = train(tmp_path / "run", **FROM_HUB, max_steps=2)
    commits = yaml.safe_load((run / "config.yaml").read_text())["hub_commits"]
    as_a_new_process()
    hub.asked.clear()
    train(tmp_path / "again", **FROM_HUB, hub_commits=commits, dry_run=True)
    assert hub.asked == []


def test_what_transformers_and_datasets_have_cached_trains_offline(
    tmp_path, fine_tuning, monkeypatch
):
    AutoModelForCausalLM.from_pretrained("lab/model"), AutoTokenizer.from_pretrained("lab/model")
    datasets.load_dataset("lab/data")
    go_offline(monkeypatch)
    run = train(tmp_path / "run", **FROM_HUB)
    assert losses(run) == losses(train(tmp_path / "local", **fine_tuning))


@pytest.mark.parametrize("cause", ["offline", "no answer"])
def test_without_the_hub_a_cached_commit_is_taken_if_it_has_the_weights(hub, monkeypatch, cause):
    def no_answer(*_, **__):
        raise httpx.ConnectError("no route")

    name = f"lab/model@{hub.commit_of('lab/model')}"
    AutoTokenizer.from_pretrained("lab/model")
    for has_weights in (False, True):
        if has_weights:
            AutoModelForCausalLM.from_pretrained("lab/model")
        with monkeypatch.context() as cut_off:
            if cause == "offline":
                go_offline(cut_off)
            else:
                cut_off.setattr("huggingface_hub.HfApi.list_repo_tree", no_answer)
            assert (model_folder(name, weights=False) / "tokenizer.json").is_file()
            if has_weights:
                assert (model_folder(name) / "model.safetensors").is_file()
            else:
                with pytest.raises(UserError):
                    weight_files(model_folder(name))


def test_tokens_that_were_prepared_online_train_offline(
    tmp_path, base, monkeypatch, capsys, refused
):
    options = FROM_HUB | {"model_name_or_path": base}
    train(tmp_path / "run", **options, dry_run=True)
    go_offline(monkeypatch)
    assert len(losses(train(tmp_path / "run", **options))) == 7
    assert "so the one seen last is used" in capsys.readouterr().err
    assert "--dry_run online" in refused(tmp_path / "other", **options, max_length=32)


def test_a_cached_copy_of_another_commit_is_not_taken(tmp_path, base, monkeypatch, refused):
    datasets.load_dataset("lab/data")
    go_offline(monkeypatch)
    options = FROM_HUB | {"model_name_or_path": base, "dataset_revision": "a" * 40}
    assert "the cached copy is of" in refused(tmp_path / "run", **options)


def test_a_push_of_the_card_changes_neither_the_licence_nor_the_base(tmp_path, hub):
    hub.repos["lab/model"].files["README.md"] = b"---\nlicense: mit\n---\n"
    run = train(tmp_path / "run", **FROM_HUB, save_steps=4)
    hub.repos["lab/model"].files["README.md"] = b"---\nlicense: other\n---\n"
    resumed = train(tmp_path / "resumed", **FROM_HUB, resume_from_checkpoint=run / "checkpoint-4")
    assert "license: mit" in (resumed / "final" / "README.md").read_text()
    later = train(tmp_path / "later", **FROM_HUB)
    adapters = [str(folder / "adapter") for folder in (run, later)]
    merge_lora.main(["--adapter", *adapters, "--output_dir", str(tmp_path / "merged")])
    assert (tmp_path / "merged" / "model.safetensors").is_file()


def test_a_run_is_evaluated_on_the_commit_that_it_has_trained_on(tmp_path, hub, corpus):
    run = train(tmp_path / "run", **FROM_HUB)
    push_changes(hub, tmp_path, corpus)
    again = train(tmp_path / "again", **FROM_HUB | {"model_name_or_path": run}, eval_only=True)
    assert eval_losses(again) == pytest.approx(eval_losses(run)[-1:], abs=1e-5)
