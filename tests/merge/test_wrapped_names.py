"""Adapters that were saved from a compiled, checkpointed or sharded model."""

import peft
import pytest
import torch
from merge.tiny import (
    assert_same_logits,
    edit_tensors,
    load,
    lora,
    refusal,
    run,
    save_adapter,
    save_base,
    simple_case,
    tensors,
)
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper


@pytest.mark.parametrize(
    "config",
    [
        lora(use_dora=True, modules_to_save=["lm_head"], rank_pattern={"q_proj": 2}),
        peft.LoHaConfig(r=3, target_modules=["q_proj", "up_proj"]),  # which PEFT itself merges
    ],
    ids=["streamed", "by_peft"],
)
@pytest.mark.parametrize("wrapper", ["_orig_mod", "_checkpoint_wrapped_module"])
def test_wrappers_in_tensor_names(tmp_path, config, wrapper):
    model = save_adapter(tmp_path / "adapter", load(save_base(tmp_path / "base")), config)

    def wrapped(key):
        return f"{wrapper}." + key.replace("layers.1.", f"layers.1.{wrapper}.")

    edit_tensors(tmp_path / "adapter", lambda found: {wrapped(k): t for k, t in found.items()})
    assert_same_logits(run(tmp_path / "adapter", tmp_path / "out", "--verify"), model)


def test_an_adapter_that_peft_saved_from_wrapped_blocks(tmp_path):
    """Its config then names the wrappers too."""
    base = load(save_base(tmp_path / "base"))
    blocks = base.model.layers
    blocks[0], blocks[1] = torch.compile(blocks[0], backend="eager"), checkpoint_wrapper(blocks[1])
    config = lora(alpha_pattern={r"0\._orig_mod\.mlp\.up_proj": 20})
    model = save_adapter(tmp_path / "adapter", base, config)
    assert any("_orig_mod" in key for key in tensors(tmp_path / "adapter"))
    with torch.compiler.set_stance("force_eager"):
        assert_same_logits(run(tmp_path / "adapter", tmp_path / "out", "--verify"), model)


def test_a_tensor_under_two_names_is_refused(tmp_path, capsys):
    simple_case(tmp_path)
    edit_tensors(
        tmp_path / "adapter",
        lambda found: found | {f"_orig_mod.{min(found)}": found[min(found)] + 1},
    )
    assert "a tensor twice" in refusal(capsys, tmp_path / "adapter", tmp_path / "out")
