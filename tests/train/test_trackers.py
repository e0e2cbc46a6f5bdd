import json
import sys
import threading

import pytest
from accelerate.tracking import TensorBoardTracker
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from tiny import losses, train, write_questions


def wandb_records(path):
    """A .wandb file is a LevelDB log: blocks of 32 KiB, with 7 bytes before each fragment."""
    from wandb.proto.wandb_internal_pb2 import Record

    data, position, payload = path.read_bytes(), 7, b""
    while position + 7 <= len(data):
        if (room := -position % 32768) in range(1, 7):
            position += room
        size, kind = int.from_bytes(data[position + 4 : position + 6], "little"), data[position + 6]
        payload += data[position + 7 : position + 7 + size]
        position += 7 + size
        if kind in (1, 4):  # a whole record, or the end of one
            yield Record.FromString(payload)
            payload = b""


def wandb_history(path):
    history = (record.history.item for record in wandb_records(path))
    rows = [{i.key or i.nested_key[0]: json.loads(i.value_json) for i in row} for row in history]
    return [row for row in rows if "loss" in row]


def exit_codes(path):
    return [record.exit.exit_code for record in wandb_records(path) if record.HasField("exit")]


@pytest.mark.slow
def test_a_run_that_fails_is_shown_as_failed(tmp_path, fine_tuning, monkeypatch):
    monkeypatch.setenv("WANDB_MODE", "offline")
    monkeypatch.setenv("WANDB_ERROR_REPORTING", "false")
    with pytest.raises(SystemExit, match="5 steps in a row had a loss above --max_loss"):
        train(tmp_path, **fine_tuning, report_to="wandb", wandb_entity="lab", max_loss=0.5)
    (log,) = tmp_path.glob("wandb/offline-run-*/*.wandb")
    assert exit_codes(log) == [1] and len(losses(tmp_path)) == 5
    assert "lab" in [record.run.entity for record in wandb_records(log)]


@pytest.mark.slow
def test_trackers_mirror_the_metrics_and_continue_after_a_resume(
    tmp_path, fine_tuning, monkeypatch
):
    monkeypatch.setenv("WANDB_MODE", "disabled")  # which the option overrides
    monkeypatch.setenv("WANDB_ERROR_REPORTING", "false")
    settings = fine_tuning | {
        "report_to": ["wandb", "tensorboard"],
        "wandb_mode": "offline",
        "resume_from_checkpoint": "auto",
    }
    train(tmp_path, **settings, max_steps=4)
    run = train(tmp_path, **settings, max_steps=7)

    attempts = sorted(run.glob("wandb/offline-run-*/*.wandb"))
    assert len(attempts) == 2 and attempts[0].name == attempts[1].name
    assert [exit_codes(path) for path in attempts] == [[0], [0]]
    history = [row for path in attempts for row in wandb_history(path)]
    assert [(row["step"], row["loss"]) for row in history] == list(enumerate(losses(run), 1))
    events = EventAccumulator(str(run / "tensorboard")).Reload().Scalars("loss")
    assert [event.value for event in events] == pytest.approx(losses(run))


@pytest.mark.slow
def test_wandb_gets_a_table_of_each_evaluations_answers(tmp_path, base, monkeypatch):
    monkeypatch.setenv("WANDB_ERROR_REPORTING", "false")
    for name in ("WANDB_DATA_DIR", "WANDB_CACHE_DIR"):
        monkeypatch.setenv(name, str(tmp_path / "wandb_data"))
    settings = {"model_name_or_path": base, "dataset": write_questions(tmp_path / "q.jsonl")}
    settings |= {"max_length": 64, "max_steps": 1, "val_set_size": 2, "eval_generations": 2}
    run = train(
        tmp_path / "run", **settings, report_to=["wandb", "tensorboard"], wandb_mode="offline"
    )
    paths = run.glob("wandb/offline-run-*/files/media/table/generations*.json")
    tables = [json.loads(path.read_text()) for path in paths]
    found = [dict(zip(t["columns"], row, strict=True)) for t in tables for row in t["data"]]
    logged = (run / "generations.jsonl").read_text("utf-8").split("\n")[:-1]
    assert sorted(found, key=lambda row: row["step"]) == list(map(json.loads, logged))


@pytest.mark.parametrize("method", ["log", "finish"])
@pytest.mark.parametrize("fault", ["raises", "hangs"])
def test_a_broken_tracker_costs_the_run_nothing(
    tmp_path, fine_tuning, monkeypatch, capsys, method, fault
):
    released = threading.Event()

    def broken(*_, **__):
        if fault == "raises":
            raise ConnectionResetError
        released.wait()

    monkeypatch.setattr(TensorBoardTracker, method, broken)
    monkeypatch.setattr("relora.run.metrics.trackers._SECONDS_TO_FINISH", 0.2)
    try:
        train(tmp_path, **fine_tuning, report_to="tensorboard", max_steps=4)
    finally:
        released.set()
    assert len(losses(tmp_path)) == 4 and (tmp_path / "checkpoint-4").is_dir()
    assert capsys.readouterr().err.count("tensorboard has failed") == 1


def test_trackers_are_off_by_default(tmp_path, fine_tuning):
    names = {path.name for path in train(tmp_path, **fine_tuning).iterdir()}
    records = {".lock", ".relora-exports.json", "config.yaml", "metrics.jsonl"}
    assert names == records | {"trained_records.npz", "checkpoint-7", "final", "adapter"}


def test_a_missing_tracker_is_an_error(tmp_path, fine_tuning, refused, monkeypatch):
    monkeypatch.setitem(sys.modules, "tensorboard", None)
    assert "pip install tensorboard" in refused(tmp_path, **fine_tuning, report_to="tensorboard")
