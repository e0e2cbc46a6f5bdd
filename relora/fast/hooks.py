"""Detects module hooks. A fast path would skip them, so it is not used on hooked modules."""

from torch import nn
from torch.nn.modules import module as registry


def is_hooked(*modules: nn.Module) -> bool:
    for module in modules:
        if module._forward_hooks or module._forward_pre_hooks:
            return True
        if module._backward_hooks or module._backward_pre_hooks:
            return True
    return bool(registry._global_forward_hooks or registry._global_forward_pre_hooks)
