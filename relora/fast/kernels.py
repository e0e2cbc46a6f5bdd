"""Other libraries' kernels, where the options ask for them."""

from typing import Any

from relora.util.errors import UserError


def set_attention(model: Any, name: str) -> None:
    try:
        model.set_attn_implementation(name)
    except Exception as error:  # such as a missing library, or a kernel that the model lacks
        cause = " ".join(str(error).split())[:300]
        raise UserError(f"--attn_implementation {name} cannot be used: {cause}") from error
    if model.config._attn_implementation.rpartition("|")[2] != name and "flash" not in name:
        raise UserError(f"{type(model).__name__} cannot change its --attn_implementation.")


def apply_liger(model: Any) -> None:
    """Patch `model` with Liger's kernels.

    Liger's loss stays off, since ours is already chunked. For MoE models its SwiGLU stays off too,
    since its experts would bypass our adapters.
    """
    from liger_kernel.transformers import monkey_patch

    kind = model.config.model_type
    if kind not in monkey_patch.MODEL_TYPE_TO_APPLY_LIGER_FN:
        raise UserError(f"--use_liger_kernel: Liger has no kernels for {kind} models.")
    unused = {"cross_entropy": False, "fused_linear_cross_entropy": False}
    if any("xpert" in type(module).__name__ for module in model.modules()):
        unused["swiglu"] = False
    monkey_patch._apply_liger_kernel_to_instance(model, **unused)
