"""Uploads, to a stand-in on localhost, and the cards that go with them."""

import json
import shlex
import shutil

import pytest
import torch
from huggingface_hub import ModelCard
from local_hub import READ_TOKEN, WRITE_TOKEN, Repo
from peft import AutoPeftModelForCausalLM
from tiny import load, logits, snapshot, train

import merge_lora
from relora.run import publish
from relora.run.cli.parse import parse_config

pytestmark = pytest.mark.usefixtures("hub")

PUSH = {"push_to_hub": True, "hub_model_id": "me/tuned", "max_steps": 2}


@pytest.fixture(scope="module")
def finished(tmp_path_factory, fine_tuning):
    return train(tmp_path_factory.mktemp("finished"), **fine_tuning, max_steps=2)


def files_in(folder):
    return {path.name: content for path, content in snapshot(folder).items()}


def assert_no_paths(repo, tmp_path):
    assert not any(tmp_path.parent.name.encode() in content for content in repo.files.values())


def test_a_run_uploads_final_in_private(tmp_path, hub, fine_tuning):
    run = train(tmp_path / "run", **fine_tuning, **PUSH)
    assert hub.repos == {"me/tuned": Repo(True, files_in(run / "final"))}
    assert_no_paths(hub.repos["me/tuned"], tmp_path)
    assert not any(WRITE_TOKEN.encode() in content for content in snapshot(run).values())


def test_an_uploaded_adapter_loads_on_its_base_from_the_hub(tmp_path, hub, base, corpus):
    hub.add("maker/base", base)
    options = {"model_name_or_path": "maker/base", "dataset": corpus, "hub_export": "adapter"}
    run = train(tmp_path / "run", **options, **PUSH, hub_private_repo=False)
    assert not hub.repos["me/tuned"].private
    model = AutoPeftModelForCausalLM.from_pretrained("me/tuned")
    torch.testing.assert_close(logits(model), logits(load(run / "final")))


def test_a_local_base_is_named_only_in_the_local_adapter(tmp_path, hub, finished, capsys):
    before = snapshot(finished)
    publish.main([str(finished / "adapter"), "--hub_model_id", "tuned"])
    repo = hub.repos["me/tuned"]
    assert repo.files.keys() == files_in(finished / "adapter").keys()
    assert json.loads(repo.files["adapter_config.json"])["base_model_name_or_path"] is None
    assert_no_paths(repo, tmp_path)
    assert "names no base" in capsys.readouterr().err and snapshot(finished) == before


@pytest.mark.parametrize(
    ("named", "uploaded"),
    [
        ("gpt2", "gpt2"),
        ("adapter/base", None),
        ("../base", None),
        ("C:\\base", None),
        (f"/cache/models--maker--base/snapshots/{'a' * 40}", "maker/base"),
    ],
)
def test_the_base_of_an_uploaded_adapter(tmp_path, hub, finished, monkeypatch, named, uploaded):
    monkeypatch.chdir(tmp_path)
    path = shutil.copytree(finished / "adapter", tmp_path / "adapter") / "adapter_config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | {"base_model_name_or_path": named}))
    publish.main(["adapter", "--hub_model_id", "me/tuned"])
    config = json.loads(hub.repos["me/tuned"].files["adapter_config.json"])
    assert config["base_model_name_or_path"] == uploaded


def test_only_the_model_is_uploaded_and_only_a_model_replaced(tmp_path, hub, finished):
    folder = shutil.copytree(finished / "final", tmp_path / "model")
    expected = files_in(folder) | {"plot.png": b"theirs"}
    (folder / "notes.txt").write_text("mine")
    stale = {"adapter_config.json": b"{}", "model-00001-of-00002.safetensors": b"old"}
    hub.repos["lab/tuned"] = Repo(True, stale | {"plot.png": b"theirs"})
    publish.main([str(folder), "--hub_model_id", "lab/tuned"])
    assert hub.repos["lab/tuned"].files == expected


@pytest.mark.parametrize(
    ("token", "options", "message"),
    [
        ("", {}, "hf auth login"),
        ("hf_expired", {}, "Invalid user token"),
        (READ_TOKEN, {}, "may only read"),
        (READ_TOKEN, {"hub_model_id": "me/old"}, "no write access"),
        (WRITE_TOKEN, {"hub_model_id": "other/tuned"}, "your token is for me, lab"),
        (WRITE_TOKEN, {"hub_model_id": "me/public"}, "--hub_private_repo false"),
        (WRITE_TOKEN, {"hub_model_id": "a/b/c"}, "OWNER/NAME"),
        (WRITE_TOKEN, {"hub_model_id": None}, "needs --hub_model_id"),
        (WRITE_TOKEN, {"hub_export": "ema"}, "no ema/"),
        (WRITE_TOKEN, {"hub_export": "adapter", "method": "full"}, "no adapter/"),
        (WRITE_TOKEN, {"hub_model_id": "me/old", "model_name_or_path": "me/old"}, "is the base"),
        (WRITE_TOKEN, {"dataset": "missing.jsonl"}, "missing.jsonl"),
        (WRITE_TOKEN, {"hub_token": "hf_secret"}, "HF_TOKEN"),
        (WRITE_TOKEN, {"hub_strategy": "checkpoint"}, "only the result"),
    ],
)
def test_refusals_come_before_anything_is_made(
    tmp_path, hub, base, fine_tuning, refused, monkeypatch, token, options, message
):
    monkeypatch.setenv("HF_TOKEN", token)
    hub.add("me/old", base, private=True)
    hub.repos["me/public"] = Repo(False)
    line = refused(tmp_path / "run", **fine_tuning | PUSH | options)
    assert message in line and "hf_" not in line
    assert hub.repos.keys() == {"me/old", "me/public"} and not (tmp_path / "run").exists()


def test_a_dry_run_checks_and_creates_nothing(tmp_path, hub, fine_tuning, refused, capsys):
    train(tmp_path / "run", **fine_tuning, **PUSH, dry_run=True)
    assert "final/ to me/tuned (private)" in capsys.readouterr().out and not hub.repos
    hub.repos["me/tuned"] = Repo(False)
    assert "is public" in refused(tmp_path / "run", **fine_tuning, **PUSH, dry_run=True)


def test_a_failed_upload_says_how_to_try_again(tmp_path, hub, fine_tuning, refused):
    hub.refuses_commits = True
    line = refused(tmp_path / "my run", **fine_tuning, **PUSH, hub_private_repo=False)
    assert "storage limit" in line and not hub.repos["me/tuned"].files
    hub.refuses_commits = False
    publish.main(shlex.split(line.partition(f"python -m {publish.__name__}")[2]))
    assert hub.repos["me/tuned"] == Repo(False, files_in(tmp_path / "my run/final"))


def test_a_finished_run_is_uploaded_by_repeating_its_command(hub, finished, fine_tuning):
    train(finished, **fine_tuning, **PUSH, resume_from_checkpoint="auto")
    assert hub.repos["me/tuned"].files == files_in(finished / "final")


def test_a_checkpoint_is_not_uploaded(hub, finished):
    with pytest.raises(SystemExit):
        publish.main([str(finished / "checkpoint-2"), "--hub_model_id", "me/tuned"])
    assert not hub.repos


@pytest.mark.parametrize("flags", [[], ["--to_peft", "--rank", "2"]], ids=str)
def test_the_merge_uploads_too(tmp_path, hub, finished, flags):
    command = ["--adapter", str(finished), "--output_dir", str(tmp_path / "out"), *flags]
    command += ["--push_to_hub", "--hub_model_id"]
    with pytest.raises(SystemExit):
        merge_lora.main([*command, "other/merged"])
    assert not (tmp_path / "out").exists()
    merge_lora.main([*command, "me/merged"])
    repo = hub.repos["me/merged"]
    assert repo.private and repo.files.keys() == files_in(tmp_path / "out").keys()
    assert_no_paths(repo, tmp_path)


def test_a_merge_renews_its_card_unless_that_was_edited(tmp_path, hub, base, finished):
    hub.add("maker/base", base)
    card = tmp_path / "out/README.md"
    command = ["--adapter", str(finished), "--output_dir", str(card.parent), "--overwrite"]
    merge_lora.main(command)
    merge_lora.main([*command, "--base", "maker/base"])
    assert ModelCard.load(card).data.base_model == "maker/base"
    card.write_text(edited := card.read_text() + "My notes.")
    merge_lora.main(command)
    assert card.read_text() == edited


def test_axolotl_uploads_whenever_it_names_a_repository(tmp_path):
    recipe = tmp_path / "axolotl.yml"
    recipe.write_text("base_model: maker/base\nhub_model_id: me/tuned\n")
    assert parse_config(["--config", str(recipe)]).push_to_hub
    assert not parse_config(["--config", str(recipe), "--push_to_hub", "false"]).push_to_hub


@pytest.mark.parametrize("start", ["final", "checkpoint-1", "joined"])
def test_the_card_of_a_second_stage_names_the_real_base(tmp_path, hub, base, corpus, start):
    hub.add("maker/base", base)
    hub.repos["maker/base"].files["README.md"] = b"---\nlicense: mit\n---\n"
    options = {"dataset": corpus, "max_steps": 1}
    first = train(tmp_path / "first", model_name_or_path="maker/base", method="full", **options)
    merge_lora.main(["--adapter", str(first), "--output_dir", str(first / "joined")])
    second = train(tmp_path / "second", model_name_or_path=first / start, **options)
    card = ModelCard.load(second / "final/README.md")
    assert (card.data.base_model, card.data.license) == ("maker/base", "mit")
    assert "base: maker/base" in card.text and start not in card.content
    if start == "final":  # the adapter fits the first stage, and not the base
        code = (second / "adapter/README.md").read_text().split("```python")[1].split("```")[0]
        exec(code, names := {"folder": second / "adapter", "earlier_stage": first / start})
        torch.testing.assert_close(logits(names["model"]), logits(load(second / "final")))
