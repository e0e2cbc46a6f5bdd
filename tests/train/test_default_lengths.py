"""With no option for them, the sequence length follows the data, and a cycle has 2,000 steps."""

import json

import pytest
import torch
from tiny import rows, save_base, tiny_model, train

DEFAULT_CYCLE = {"relora_steps": None, "relora_warmup_steps": None}


@pytest.fixture(scope="module")
def uneven(tmp_path_factory, corpus):
    folder = tmp_path_factory.mktemp("uneven")
    lengths = [*range(10, 60), 3000]
    records = [json.dumps({"input_ids": [5 + n % 7 for n in range(size)]}) for size in lengths]
    (folder / "data.jsonl").write_text("\n".join(records))
    base = save_base(folder / "base", corpus, tiny_model(max_position_embeddings=4096))
    return {"model_name_or_path": base, "dataset": folder / "data.jsonl", "max_length": None}


@pytest.fixture
def watch():
    """Call a function with the shape of each training pass."""
    hooks = []

    def start(function):
        def hook(module, args):
            if isinstance(module, torch.nn.Embedding) and module.training:
                function(tuple(args[0].shape))

        hooks.append(torch.nn.modules.module.register_module_forward_pre_hook(hook))

    yield start
    hooks[0].remove()


def test_a_long_example_is_trained_whole_in_a_pass_of_its_own(tmp_path, uneven, watch):
    shapes = []
    watch(shapes.append)
    train(tmp_path, **uneven, max_steps=None)
    assert shapes.count((1, 3000)) == 2  # at the start, and in its step
    assert max(count * length for count, length in shapes) == 4 * 1024


def test_a_run_that_is_short_of_memory_ends_before_its_first_step(tmp_path, uneven, watch, refused):
    def allocate(shape):
        if shape[1] > 2000:
            raise torch.OutOfMemoryError

    watch(allocate)
    assert "out of memory" in refused(tmp_path / "run", **uneven, max_steps=1)
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize(
    ("steps", "restarts"),
    [(600, "none"), (2000, "none"), (3000, "1, after steps 2000;")],
)
def test_the_default_cycle_is_2000_steps(tmp_path, fine_tuning, capsys, steps, restarts):
    train(tmp_path, **fine_tuning, **DEFAULT_CYCLE, max_steps=steps, dry_run=True)
    assert f"restarts: {restarts}" in capsys.readouterr().out


@pytest.mark.parametrize("cycle", [None, 50])
def test_a_run_with_no_restart_warns_only_if_its_cycle_is_not_the_default(
    tmp_path, fine_tuning, capsys, cycle
):
    train(tmp_path, **fine_tuning, relora_steps=cycle)
    assert ("plain LoRA" in capsys.readouterr().err) == bool(cycle)


def test_a_longer_resume_keeps_the_cycle_that_the_run_began_with(tmp_path, fine_tuning):
    train(tmp_path, **fine_tuning, relora_steps=4, relora_warmup_steps=None)
    train(tmp_path, **fine_tuning, **DEFAULT_CYCLE, max_steps=13, resume_from_checkpoint="auto")
    assert [row["step"] for row in rows(tmp_path, "restart")] == [4, 8, 12]
