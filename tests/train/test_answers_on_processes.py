"""Answers, the best step and the sample, on two real processes."""

import json

import pytest
from launching import FSDP, launch, reports
from tiny import assert_alike, rows, save_base, tiny_model, train, write_questions

pytestmark = pytest.mark.slow
LAYOUTS = {
    "ddp": {},
    "fsdp": FSDP,
    "tensor": {"tensor_parallel_size": 2},
    "sequence": {"sequence_parallel_size": 2},
}


def answers(run):
    return list(map(json.loads, (run / "generations.jsonl").read_text("utf-8").split("\n")[:-1]))


def test_every_layout_answers_stops_and_exports_as_one_process_does(tmp_path, corpus):
    base = save_base(tmp_path / "base", corpus, tiny_model(initializer_range=0.3))
    settings = {"model_name_or_path": base, "dataset": write_questions(tmp_path / "q.jsonl")}
    # Three batches of prompts, so that the processes' shares are unequal.
    settings |= {"max_length": 64, "val_set_size": 40, "eval_generations": 40, "eval_steps": 2}
    settings |= {"eval_max_new_tokens": 12, "packing": True, "sample_prompt": "fox"}
    settings |= {"early_stopping_patience": 1, "metric_for_best_model": "accuracy"}
    alone = train(tmp_path / "alone", **settings)
    assert rows(alone, "exported_step")[0]["step"] == 4
    older = {"load_best_model_at_end": True, "resume_from_checkpoint": alone / "checkpoint-2"}
    older |= {"learning_rate": 1.0, "max_steps": 4}  # which makes step 2 the better one
    jobs = [(name, settings | layout) for name, layout in LAYOUTS.items()]
    jobs += [(f"{name}_older", settings | older | LAYOUTS[name]) for name in ("ddp", "fsdp")]
    done = launch(tmp_path, 2, jobs)
    assert done.returncode == 0, done.stderr
    assert done.stdout.count("A sample:") == len(jobs)
    for name in LAYOUTS:
        assert [report["status"] for report in reports(tmp_path, name)] == [0, 0]
        assert answers(tmp_path / name) == answers(alone)
        assert_alike(tmp_path / name, alone, 2e-4)
    for name in ("ddp_older", "fsdp_older"):
        assert rows(tmp_path / name, "exported_step") == [{"step": 4, "exported_step": 2}]
