"""A dozen unlike architectures. `make sweep` checks them all."""

import pytest
from architectures.checks import check, check_with_gpu_types

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")

UNLIKE = """bloom gemma3 mamba2 rwkv bart jamba qwen3_next qwen2_moe deepseek_v3 glm4_moe gpt_oss
    laguna zaya youtu zamba"""


@pytest.mark.parametrize("kind", UNLIKE.split())
def test_it_trains_resumes_exports_and_merges(tmp_path, corpus, kind):
    assert check(kind, tmp_path, corpus) is None


@pytest.mark.parametrize(
    "kind",
    [
        "mamba",  # it reads a 16-bit weight directly
        "camembert",  # its head comes before the embedding that it is tied to
        pytest.param("dbrx", marks=pytest.mark.slow),  # its experts need inputs of one type
        pytest.param("prophetnet", marks=pytest.mark.slow),  # an embedding returns a tuple
    ],
)
def test_it_passes_with_a_gpus_default_types(tmp_path, corpus, kind):
    assert check_with_gpu_types(kind, tmp_path, corpus) is None


def test_a_model_that_needs_autocast_for_16_bits_is_told_what_works(tmp_path, corpus):
    assert check("mamba", tmp_path, corpus, dtype="bfloat16").endswith("Try --dtype float32.")


@pytest.mark.parametrize(
    ("kind", "cause"), [("xlnet", "is not causal"), ("gemma4_assistant", "shared_kv_states")]
)
def test_it_is_refused_in_one_line(tmp_path, corpus, kind, cause):
    assert cause in check(kind, tmp_path, corpus)
