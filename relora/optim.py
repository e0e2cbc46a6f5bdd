"""Parameter groups and optimizers."""

import sys
from collections import defaultdict
from collections.abc import Callable, Collection
from functools import partial
from typing import Any

import torch
from peft.tuners.tuners_utils import BaseTunerLayer
from torch import nn
from transformers import PreTrainedModel

from relora.config import Config
from relora.optimizers.galore import GaLore
from relora.optimizers.muon import Float32Muon
from relora.optimizers.stateless import Stateless
from relora.optimizers.unsharded import OnOwners
from relora.restart import factors, lora_layers
from relora.sharded import whole
from relora.weights.precision import can_be_low_precision
from relora.weights.token_rows import row_parameters

Groups = list[dict[str, Any]]  # each has its `params`, `lr` and `weight_decay`


def _adam(config: Config) -> dict[str, Any]:
    return {"betas": (config.adam_beta1, config.adam_beta2), "eps": config.adam_epsilon}


def _bitsandbytes(name: str, groups: Groups, config: Config) -> torch.optim.Optimizer:
    import bitsandbytes

    return getattr(bitsandbytes.optim, name)(groups, **_adam(config))


def _muon(groups: Groups, config: Config) -> torch.optim.Optimizer:
    on_cpu = config.fast_paths and groups[0]["params"][0].device.type == "cpu"
    momentum = 0.95 if config.momentum is None else config.momentum
    kind = Float32Muon if on_cpu else torch.optim.Muon
    return kind(groups, momentum=momentum, adjust_lr_fn="match_rms_adamw")


def _sgd(groups: Groups, config: Config) -> torch.optim.Optimizer:
    return torch.optim.SGD(groups, momentum=0.9 if config.momentum is None else config.momentum)


# The values of --optim. To add an optimizer, add an entry here.
OPTIMIZERS: dict[str, Callable[[Groups, Config], torch.optim.Optimizer]] = {
    "adamw": lambda groups, config: torch.optim.AdamW(groups, fused=True, **_adam(config)),
    "adamw_8bit": partial(_bitsandbytes, "AdamW8bit"),
    "paged_adamw": partial(_bitsandbytes, "PagedAdamW32bit"),
    "paged_adamw_8bit": partial(_bitsandbytes, "PagedAdamW8bit"),
    "muon": _muon,
    "stateless": lambda groups, config: Stateless(groups, config.seed, **_adam(config)),
    "sgd": _sgd,
}


def build_optimizer(
    model: PreTrainedModel, config: Config, name: str, projected: Collection[str] = ()
) -> torch.optim.Optimizer:
    """Build the optimizer `name`. GaLore and Muon update only matrices, and AdamW the rest.

    `projected` names the matrices that GaLore updates.
    """
    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
    if name == "stateless":
        return OPTIMIZERS[name](_groups_by_rule(model, trained, config), config)
    if name != "muon" and not projected:
        return _for_shards(name, _parameter_groups(model, trained, config), config)
    special = set(map(model.get_parameter, projected)) or hidden_matrices(model)
    optimizers: list[torch.optim.Optimizer] = []
    if matrices := _parameter_groups(model, [p for p in trained if p in special], config):
        galore = config.galore_rank, config.galore_update_steps, config.galore_scale
        optimizers.append(
            GaLore(matrices, *galore, **_adam(config))
            if projected
            else _for_shards("muon", matrices, config)
        )
    if rest := _parameter_groups(model, [p for p in trained if p not in special], config):
        optimizers.append(OPTIMIZERS["adamw"](rest, config))
    return _Combined(optimizers) if len(optimizers) > 1 else optimizers[0]


def _for_shards(name: str, groups: Groups, config: Config) -> torch.optim.Optimizer:
    """Build an optimizer that works under FSDP. Only AdamW and SGD can update shards directly."""
    if config.fsdp and name not in ("adamw", "sgd"):
        return OnOwners(groups, lambda groups: OPTIMIZERS[name](groups, config))
    return OPTIMIZERS[name](groups, config)


def state_owners(optimizer: torch.optim.Optimizer) -> dict[nn.Parameter, int]:
    """Map each parameter whose optimizer state is kept on a single rank to that rank."""
    parts = optimizer.parts if isinstance(optimizer, _Combined) else [optimizer]
    return next((part.owners for part in parts if isinstance(part, OnOwners)), {})


class _Combined(torch.optim.Optimizer):
    """Several optimizers of disjoint parameters that act as one, with one shared `state`."""

    def __init__(self, optimizers: list[torch.optim.Optimizer]) -> None:
        super().__init__([group for part in optimizers for group in part.param_groups], {})
        self.parts = optimizers
        for part in optimizers:
            part.state = self.state

    def step(self, closure: None = None) -> None:  # type: ignore[override]
        for part in self.parts:
            part.step()


def release_paged_state() -> None:
    """Move a finished phase's paged optimizer state off the GPU: bitsandbytes cannot free it."""
    if functional := sys.modules.get("bitsandbytes.functional"):
        pages = functional.GlobalPageManager.get_instance()
        pages.prefetch_all(to_cpu=True)
        pages.paged_tensors.clear()


def set_learning_rate(optimizer: torch.optim.Optimizer, factor: float) -> float:
    """Set each group's rate to `factor` times its peak. Return the adapters' (or blocks') rate."""
    for group in optimizer.param_groups:
        group["lr"] = group["peak_lr"] * factor
    return optimizer.param_groups[0]["lr"]


def clip_gradients(optimizer: torch.optim.Optimizer, max_norm: float) -> torch.Tensor:
    """Clip the gradients and return their total norm before clipping.

    The norm includes the gradients that --optim stateless has already applied and freed.
    """
    by_mesh = defaultdict(list)  # tensor parallelism has two meshes, which torch cannot mix
    for group in optimizer.param_groups:
        for parameter in group["params"]:
            if parameter.grad is not None:
                by_mesh[getattr(parameter, "device_mesh", None)].append(parameter)
    norms = [whole(nn.utils.get_total_norm([p.grad for p in own])) for own in by_mesh.values()]
    if isinstance(optimizer, Stateless):
        norms += optimizer.applied_norms
    norm = norms[0] if len(norms) == 1 else nn.utils.get_total_norm(norms)
    if max_norm:
        for own in by_mesh.values():
            nn.utils.clip_grads_with_norm_(own, max_norm, norm)
    return norm


def stateless_rules(model: PreTrainedModel) -> dict[nn.Parameter, str]:
    """How --optim stateless updates each matrix. AdamW takes the parameters that are not here."""
    rules = dict.fromkeys(hidden_matrices(model), "orthogonal")
    for module in model.modules():
        for parameter in module.parameters(recurse=False):
            if can_be_low_precision(module, parameter):
                is_end = isinstance(module, nn.Embedding) or module is model.get_output_embeddings()
                rules[parameter] = "rows" if is_end else "orthogonal"
    return rules


def _groups_by_rule(model: PreTrainedModel, trained: list[nn.Parameter], config: Config) -> Groups:
    rules, groups = stateless_rules(model), []
    for rule in ("orthogonal", "rows", None):
        parameters = [parameter for parameter in trained if rules.get(parameter) == rule]
        groups += [group | {"rule": rule} for group in _parameter_groups(model, parameters, config)]
    return groups


def _parameter_groups(
    model: PreTrainedModel, parameters: list[nn.Parameter], config: Config
) -> Groups:
    adapters = adapter_parameters(model)
    boosted = {factors(layer)[1] for layer in lora_layers(model).values()}
    ends: set[nn.Parameter] = set()
    if config.embedding_learning_rate is not None:
        ends = embeddings_and_vectors(model)
    own_rates = dict.fromkeys(adapters, config.lora_learning_rate)
    own_rates |= dict.fromkeys(ends, config.embedding_learning_rate)
    if config.lora_embedding_learning_rate is not None:
        embedding_factors = {p for n, p in model.named_parameters() if ".lora_embedding_" in n}
        own_rates |= dict.fromkeys(embedding_factors, config.lora_embedding_learning_rate)
        boosted -= embedding_factors
        ends |= embedding_factors  # so that the first group stays that of the blocks
    is_offset = config.restart_init == "orthogonal"
    rows = row_parameters(model)
    # Checkpoints refer to groups by index, so the order is fixed: adapters first, token rows last.
    order = sorted(
        parameters, key=lambda p: (p in rows, p not in adapters, p in boosted, p in ends)
    )
    groups = defaultdict(list)
    for parameter in order:
        rate = own_rates.get(parameter)
        rate = (config.learning_rate or 0.0) if rate is None else rate
        if parameter in boosted:
            rate *= config.lora_plus_ratio
        # The orthogonal init's B @ A cancels what it took off the weight, so it must not decay.
        decays = parameter.ndim > 1 and not (is_offset and parameter in adapters)
        decays = decays and parameter not in rows  # the rest of their matrix is frozen
        groups[rate, config.weight_decay if decays else 0.0].append(parameter)
    return [
        {"params": members, "lr": rate, "peak_lr": rate, "weight_decay": decay}
        for (rate, decay), members in groups.items()
    ]


def adapter_parameters(model: PreTrainedModel) -> set[nn.Parameter]:
    adapters: set[nn.Parameter] = set()
    for layer in model.modules():
        if isinstance(layer, BaseTunerLayer):
            adapters |= set(layer.parameters()) - set(layer.get_base_layer().parameters())
    return adapters


def embeddings_and_vectors(model: PreTrainedModel) -> set[nn.Parameter]:
    """What --embedding_learning_rate applies to: the embeddings, the head, norms and biases."""
    expert_stacks = {p for p in model.parameters() if p.ndim == 3 and min(p.shape) > 1}
    others = adapter_parameters(model) | hidden_matrices(model) | expert_stacks
    return set(model.parameters()) - others


def hidden_matrices(model: PreTrainedModel) -> set[nn.Parameter]:
    """Return the matrices that Muon suits: all but the embeddings and the output head."""
    ends = [module for module in model.modules() if isinstance(module, nn.Embedding)]
    ends += [model.get_input_embeddings(), model.get_output_embeddings()]
    at_ends = {parameter for module in ends for parameter in module.parameters()}
    at_ends |= row_parameters(model)
    return {p for p in model.parameters() if p.ndim == 2 and min(p.shape) > 1} - at_ends
