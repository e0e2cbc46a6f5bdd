"""A dozen unlike architectures. `make sweep` checks them all."""

import pytest
from architectures.checks import check

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")

UNLIKE = """bloom gemma3 mamba2 rwkv bart jamba qwen3_next qwen2_moe deepseek_v3 glm4_moe gpt_oss
    laguna zaya youtu zamba"""


@pytest.mark.parametrize("kind", UNLIKE.split())
def test_it_trains_resumes_exports_and_merges(tmp_path, corpus, kind):
    assert check(kind, tmp_path, corpus) is None


@pytest.mark.parametrize(
    ("kind", "cause"), [("xlnet", "is not causal"), ("gemma4_assistant", "shared_kv_states")]
)
def test_it_is_refused_in_one_line(tmp_path, corpus, kind, cause):
    assert cause in check(kind, tmp_path, corpus)
