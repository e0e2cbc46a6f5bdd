"""Checks of the model and optimizer that `ReLoRA` and `ReLoRACallback` run before training."""

from collections import Counter
from collections.abc import Mapping
from typing import Any

import torch
from accelerate.utils import extract_model_from_parallel
from torch import nn
from torch.distributed.tensor import DTensor

from relora.restart import adapter_name, factors, lora_layers, magnitude
from relora.util.errors import UserError


def peft_model_in(wrapped: nn.Module) -> Any:
    """Return the PEFT model, unwrapping DDP, torch.compile or any other enclosing module."""
    if "DeepSpeed" in type(wrapped).__name__:
        raise UserError("DeepSpeed is not supported: it undoes a restart's changes. Use DDP.")
    outer = extract_model_from_parallel(wrapped, keep_torch_compile=False)
    model = next((inner for inner in outer.modules() if hasattr(inner, "peft_config")), outer)
    if len(lora_layers(model)) < len(lora_layers(outer)):
        raise UserError("this module holds several PEFT models. Make a ReLoRA for each.")
    return model


def check_layers(model: Any) -> None:
    """Refuse the layers whose update is not `scale * B @ A` on their weight."""
    from relora.formats.peft import init_changes_base

    layers, configs = lora_layers(model), getattr(model, "peft_config", {})
    if not layers or not configs:
        kinds = " and ".join(str(config.peft_type.value) for config in configs.values())
        raise UserError(
            f"ReLoRA restarts LoRA adapters, and this model has {kinds or 'none'}. "
            "Pass the result of get_peft_model(model, LoraConfig(...))."
        )
    names = {name for layer in layers.values() for name in layer.active_adapters if name in layer.r}
    if len(names) > 1:
        raise UserError("the model has several active adapters. Choose one with set_adapter.")
    config = configs[names.pop()]
    if init_changes_base(config.to_dict()):
        raise UserError(
            f"init_lora_weights={config.init_lora_weights!r} has changed the base, so no "
            "adapter would fit the original. Use the default, or train_relora.py --lora_init."
        )
    uses = Counter(parameter for _, parameter in model.named_parameters(remove_duplicate=False))
    for module, layer in layers.items():
        if fault := _fault(layer, uses):
            raise UserError(f"ReLoRA cannot restart {module}: it {fault}.")


def _fault(layer: Any, uses: Counter) -> str | None:
    base, (a, _) = layer.get_base_layer(), factors(layer)
    variant = layer.lora_variant.get(adapter_name(layer))
    if isinstance(a, DTensor) or a.ndim < 2 or hasattr(a, "ds_id"):
        return "is sharded by FSDP or DeepSpeed; use DDP, or train_relora.py --fsdp"
    if layer.merged:
        return "is merged; call unmerge_adapter first"
    if variant is not None and magnitude(layer) is None:
        return f"has the variant {type(variant).__name__}, which cannot restart"
    if getattr(base, "groups", 1) > 1:
        return "is a grouped convolution, whose adapter does not merge"
    if isinstance(base, nn.MultiheadAttention) or hasattr(layer, "parameter_name"):
        return f"adapts a parameter of {type(base).__name__} rather than a layer; leave it out"
    if uses[a] > 1:
        return "shares its factors with another layer; turn ensure_weight_tying off"
    return None


def check_frozen(layers: Mapping[str, Any]) -> None:
    for module, layer in layers.items():
        if any(p.requires_grad for p in layer.get_base_layer().parameters() if p.ndim > 1):
            raise UserError(
                f"the weight of {module} is trainable and also has an adapter, so the result "
                "cannot be saved as an adapter. Freeze it, or move it to modules_to_save."
            )


def check_optimizer(optimizer: torch.optim.Optimizer, named: Mapping[str, nn.Parameter]) -> None:
    """Check that the optimizer trains the LoRA factors in `named`, and can be restarted."""
    if hasattr(optimizer, "eval"):
        raise UserError(
            f"{type(optimizer).__name__} is schedule-free: it evaluates other weights than it "
            "trains, and a restart cannot merge both. Use AdamW."
        )
    optimized = {parameter for group in optimizer.param_groups for parameter in group["params"]}
    for name, factor in named.items():
        if factor not in optimized or not factor.requires_grad:
            raise UserError(
                f"the LoRA factor {name} is frozen or missing from the optimizer. Build the "
                "optimizer after get_peft_model, and load adapters with is_trainable=True."
            )
        moment = optimizer.state.get(factor, {}).get("exp_avg", factor)
        if moment.numel() != factor.numel():  # a fused optimizer would write out of bounds
            raise UserError(f"the optimizer has state for another rank of {name}. Pass lora_r.")
