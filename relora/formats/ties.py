"""Parameters that several modules share."""

from collections import Counter

from torch import nn


def untie_parameters(model: nn.Module, copy: bool = True) -> None:
    """Give each user its own. Without `copy`, they share memory until something replaces it."""
    uses = Counter(parameter for _, parameter in model.named_parameters(remove_duplicate=False))
    for module in model.modules():
        for name, parameter in list(module.named_parameters(recurse=False)):
            if uses[parameter] > 1:
                data = parameter.data.clone() if copy else parameter.data
                setattr(module, name, nn.Parameter(data, parameter.requires_grad))
