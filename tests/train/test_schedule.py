import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from transformers import get_scheduler

from relora.run.cli.parse import parse_config
from relora.run.options import schedule_of
from relora.schedule import Schedule


def factors(**settings):
    schedule = Schedule(**settings)
    return [schedule.lr_factor(step) for step in range(schedule.max_steps)]


@pytest.mark.parametrize(
    ("shape", "expected"),
    [
        ("constant", [0.5, 1, 1, 1, 1, 1]),
        ("linear", [0.5, 1, 1, 0.8, 0.6, 0.4]),
        ("cosine", [0.5, 1, 1, 0.6 + 0.4 / math.sqrt(2), 0.6, 0.6 - 0.4 / math.sqrt(2)]),
        ("warmup_stable_decay", [0.5, 1, 1, 1, 1, 0.6]),
    ],
)
def test_base_schedules(shape, expected):
    found = factors(max_steps=6, shape=shape, warmup_steps=2, min_lr_ratio=0.2, decay_steps=2)
    assert found == pytest.approx(expected)


def test_the_rate_dips_after_the_warm_start_and_around_each_restart():
    dips = {"relora_steps": 5, "relora_warmup_steps": 2, "relora_anneal_steps": 2}
    found = factors(max_steps=12, shape="constant", warm_start_steps=2, **dips)
    first_cycle, last_cycle = [0.001, 0.5005, 1, 0.5005, 0.001], [0.001, 0.5005, 1, 1, 1]
    assert found == pytest.approx([1, 1, *first_cycle, *last_cycle])


def test_without_a_warm_start_the_first_cycle_has_no_dip():
    found = factors(max_steps=5, shape="constant", relora_steps=3, relora_warmup_steps=1)
    assert found == [1, 1, 1, 0.001, 1]


def test_dips_can_be_turned_off():
    assert factors(max_steps=9, warm_start_steps=2, relora_steps=3) == factors(max_steps=9)


@given(st.integers(1, 60), st.integers(0, 20), st.integers(1, 20), st.integers(1, 5))
def test_restarts_follow_whole_cycles_and_each_starts_at_the_floor(steps, warm, cycle, warmup):
    schedule = Schedule(
        steps, warm_start_steps=warm, relora_steps=cycle, relora_warmup_steps=warmup
    )
    expected = [step for step in range(warm + 1, steps) if (step - warm) % cycle == 0]
    assert list(schedule.restart_steps) == expected
    for count, step in enumerate(expected, 1):
        assert (schedule.restarts_done(step - 1), schedule.restarts_done(step)) == (
            count - 1,
            count,
        )
        assert schedule.lr_factor(step) == pytest.approx(0.001 * Schedule(steps).lr_factor(step))


@pytest.mark.parametrize("scale", [1, 50])
@pytest.mark.parametrize("method", ["relora", "lora"])
def test_the_papers_recipes_follow_the_authors_second_schedule(scale, method):
    total, start, warmup, rewarmup = (steps // scale for steps in (20_000, 5000, 500, 100))
    flags = f"""--config paper_130m --method {method} --max_steps {total} --warm_start_steps {start}
        --relora_steps {start} --warmup_steps {warmup} --relora_warmup_steps {rewarmup}"""
    schedule = schedule_of(parse_config(flags.split()), total)
    for since in range(total - start):
        cosine = 0.1 + 0.45 * (1 + math.cos(math.pi * (since - warmup) / (total - warmup)))
        expected = since / warmup if since < warmup else cosine
        if method == "relora" and since >= start:
            expected *= min(1, since % start / rewarmup)
        assert abs(schedule.lr_factor(start + since) - expected) <= 0.001


def test_full_training_has_no_second_schedule():
    config = parse_config(["--config", "paper_130m", "--method", "full"])
    assert schedule_of(config, 20_000).lr_factor(5000) > 0.85


def rates_of(flags, steps):
    schedule = schedule_of(parse_config(flags.split()), steps)
    return [schedule.lr_factor(step) for step in range(schedule.warm_start_steps, steps)]


def cosine(progress):
    return 0.55 + 0.45 * math.cos(math.pi * progress)


def test_the_authors_readme_command_gets_their_schedule(tmp_path):
    (tmp_path / "checkpoint.json").write_text('{"step": 5000}')
    flags = f"""--use_peft --relora 5000 --cycle_length 5000 --restart_warmup_steps 100
        --scheduler cosine_restarts --warmup_steps 500 --num_training_steps 20000
        --warmed_up_model {tmp_path}"""
    expected = [step / 500 for step in range(500)] + [cosine(n / 14_500) for n in range(14_500)]
    for restart in (5000, 10_000):  # a straight line from 0 to the cosine
        expected[restart : restart + 100] = [expected[restart + 100] * n / 100 for n in range(100)]
    assert rates_of(flags, 20_000) == pytest.approx(expected)


def test_the_authors_default_scheduler_repeats_in_each_cycle():
    flags = "--use_peft --relora 10 --cycle_length 10 --warmup_steps 4 --num_training_steps 20"
    first = [0, 0.25, 0.5, 0.75, *(cosine(n / 6) for n in range(6))]
    assert rates_of(flags, 20) == pytest.approx([*first, 1e-7, 1e-7, *first[2:]])


@pytest.mark.parametrize(
    ("flags", "name"),
    [
        ("--num_training_steps 20 --scheduler linear", "linear"),
        ("--model m", "cosine"),
        ("--model m --lr_scheduler_type constant", "constant"),
        ("--model m --lr_scheduler_type constant_with_warmup", "constant_with_warmup"),
    ],
)
def test_schedules_that_other_tools_take_from_transformers(flags, name):
    optimizer = torch.optim.SGD([torch.zeros(1)], lr=1.0)
    [factor] = get_scheduler(name, optimizer, 4, 20).lr_lambdas
    assert rates_of(f"{flags} --warmup_steps 4", 20) == pytest.approx(list(map(factor, range(20))))
