"""Merging cycles into a PEFT model that someone else has loaded."""

from collections import Counter
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import nn
from torch.distributed.tensor import DTensor

from relora.formats.low_rank import as_factors, full_rank, product
from relora.restart import adapter_name, factors, lora_layers, magnitude
from relora.util.errors import UserError, warn
from relora.weights.cycles import MergedCycles
from relora.weights.precision import store_weight


class ForeignWeights(MergedCycles):
    """Some weights cannot take an update, so their finished cycles run beside the live adapter.

    A quantized weight lies on its grid, and quantizing it again would round small updates away.
    A tied weight, or one under other adapters, would change for its other users too.
    """

    def __init__(self, model: nn.Module, keep_cycles: bool, on_cpu: bool = False) -> None:
        super().__init__(model, keep_cycles, torch.device("cpu") if on_cpu else None)
        check_layers(model)
        self.adapter = adapter_name(next(iter(lora_layers(model).values())))
        self.beside: set[str] = set()
        self._unwrapped: list[tuple[nn.Module, str, Any]] = []
        self._on_device: dict[str, list[torch.Tensor]] = {}
        uses = Counter(parameter for _, parameter in model.named_parameters(remove_duplicate=False))
        is_shared = keep_cycles and len(getattr(model, "peft_config", ())) > 1
        for module, layer in lora_layers(model).items():
            weight = self.live(f"{module}.weight")
            is_plain = type(weight) is nn.Parameter and weight.dtype.itemsize > 1
            is_plain = is_plain and weight.is_floating_point() and not weight.is_meta
            if not is_plain or uses[weight] > 1 or is_shared:
                self.beside.add(module)
                for method in ("forward", "get_delta_weight"):
                    self._unwrapped.append((layer, method, vars(layer).get(method)))
                    setattr(layer, method, partial(self._widened, module, getattr(layer, method)))
            elif keep_cycles or (weight.dtype.itemsize < 4 and not weight.requires_grad):
                self.originals[f"{module}.weight"] = weight.detach().to("cpu", copy=True)

    @classmethod
    def of(cls, model: nn.Module) -> "ForeignWeights":
        """The exact weights of a model in someone's own loop, which last from call to call."""
        if "_relora_weights" not in vars(model):
            weights = vars(model)["_relora_weights"] = cls(model, keep_cycles=False)
            if weights.beside:
                warn(
                    f"{min(weights.beside)} is quantized or tied, so its finished cycles are held "
                    "beside it and are not saved with the model. relora.ReLoRA saves them."
                )
        return vars(model)["_relora_weights"]

    def merge(
        self, module: str, a: torch.Tensor, b: torch.Tensor, ranks: Sequence[int] | None = None
    ) -> None:
        if module not in self.beside:
            super().merge(module, a, b, ranks)
        elif len(a):
            a, b = (factor.detach().flatten(1).float() for factor in (a, b))
            self._remember(module, a, b, ranks or self._split(module, len(a)))
            self._on_device.pop(module, None)

    def load(
        self,
        cycles: dict[str, tuple[torch.Tensor, torch.Tensor]],
        ranks: dict[str, list[int]],
        samples: dict[str, torch.Tensor],
    ) -> None:
        """Take another run's cycles. `samples` are the first entries of its original weights."""
        originals = dict(self.originals)
        for name in samples.keys() & originals.keys():
            module, sample = name.removesuffix(".weight"), samples[name].cpu()
            found = originals[name]
            if module in cycles and not torch.equal(found.flatten()[: len(sample)], sample):
                a, b = cycles[module]  # a saved model was loaded first, with these merged into it
                is_exact = found.dtype.itemsize >= 4
                found = (
                    self._add(found.clone(), module, a, -b, ranks[module]) if is_exact else found
                )
            if not torch.allclose(found.flatten()[: len(sample)].to(sample), sample, 0, 1e-6):
                raise UserError(
                    f"{name} is not the weight that this state was saved for. Make the ReLoRA "
                    "from the original base, and load saved weights after that."
                )
            originals[name] = found
        self.cycles = {module: (a.cpu(), b.cpu()) for module, (a, b) in cycles.items()}
        self.originals, self.ranks, self._on_device = originals, dict(ranks), {}
        self.show_cycles()

    def show_base(self) -> None:
        """Put the original weights back. The cycles stay remembered."""
        for name, original in self.originals.items():
            store_weight(self.base_layer(name.removesuffix(".weight")), original)

    def show_cycles(self) -> None:
        for name in self.originals:
            store_weight(self.base_layer(name.removesuffix(".weight")), self._rows(name))

    def shows_cycles(self) -> bool:
        weights = ((self.live(name), self._rows(name)) for name in self.originals)
        return all(torch.allclose(live, exact.to(live), 0, 1e-7) for live, exact in weights)

    def detach(self) -> None:
        """Leave the model as it was given, but for its live adapter."""
        self.show_base()
        for layer, method, own in self._unwrapped:
            delattr(layer, method) if own is None else setattr(layer, method, own)

    def _remember(
        self, module: str, a: torch.Tensor, b: torch.Tensor, ranks: Sequence[int]
    ) -> None:
        """Beyond the layer's full rank, the cycles are multiplied out."""
        super()._remember(module, a, b, ranks)
        if len(self.cycles[module][0]) > full_rank(a, b):
            self.cycles[module] = as_factors(product(*self.cycles[module]))
            self.ranks[module] = self._split(module, full_rank(a, b))

    def _widened(self, module: str, method: Callable, *args: Any, **kwargs: Any) -> Any:
        """PEFT's own code, on factors that have the finished cycles before the live one."""
        layer = self.model.get_submodule(module)
        name = adapter_name(layer)
        if module not in self.cycles or name != self.adapter:
            return method(*args, **kwargs)
        live = factors(layer)
        if module not in self._on_device:
            self._on_device[module] = shaped_like(self.cycles[module], live)
        slots = [(layer.lora_embedding_A, name), (layer.lora_embedding_B, name)]
        if name in layer.lora_A:
            slots = [(layer.lora_A[name], "weight"), (layer.lora_B[name], "weight")]
        try:
            for axis, (owner, key) in enumerate(slots):
                past = self._on_device[module][axis].to(live[axis])
                owner._parameters[key] = torch.cat([past, live[axis]], axis)
            return method(*args, **kwargs)
        finally:
            for (owner, key), factor in zip(slots, live, strict=True):
                owner._parameters[key] = factor


def shaped_like(flat: Sequence[torch.Tensor], live: Sequence[torch.Tensor]) -> list[torch.Tensor]:
    """A and B as matrices of any rank, with the axes, the type and the device of `live`."""
    (a, b), (live_a, live_b) = flat, live
    a, b = a.view(-1, *live_a.shape[1:]), b.view(len(live_b), -1, *live_b.shape[2:])
    return [a.to(live_a).contiguous(), b.to(live_b).contiguous()]


def check_layers(model: nn.Module) -> None:
    """Refuse the layers whose update is not `scale * B @ A` on their weight."""
    layers = lora_layers(model)
    if not layers:
        kinds = [
            str(config.peft_type.value) for config in getattr(model, "peft_config", {}).values()
        ]
        raise UserError(
            f"ReLoRA restarts LoRA adapters, and this model has {' and '.join(kinds) or 'none'}. "
            "Pass the result of get_peft_model(model, LoraConfig(...))."
        )
    uses = Counter(parameter for _, parameter in model.named_parameters(remove_duplicate=False))
    for module, layer in layers.items():
        base, (a, _) = layer.get_base_layer(), factors(layer)
        variant = layer.lora_variant.get(adapter_name(layer))
        faults = {
            "is sharded by FSDP or DeepSpeed; use DDP, or train_relora.py --fsdp": (
                isinstance(a, DTensor) or a.ndim < 2 or hasattr(a, "ds_id")
            ),
            "has several active adapters; choose one with set_adapter": (
                len(set(layer.active_adapters) & set(layer.r)) > 1
            ),
            "is merged; call unmerge_adapter first": layer.merged,
            f"has the variant {type(variant).__name__}, which cannot restart": (
                variant is not None and magnitude(layer) is None
            ),
            "is a grouped convolution, whose adapter does not merge": getattr(base, "groups", 1)
            > 1,
            f"adapts a parameter of {type(base).__name__} rather than a layer; leave it out": (
                isinstance(base, nn.MultiheadAttention) or hasattr(layer, "parameter_name")
            ),
            "shares its factors with another layer; turn ensure_weight_tying off": uses[a] > 1,
        }
        for fault, is_found in faults.items():
            if is_found:
                raise UserError(f"ReLoRA cannot restart {module}: it {fault}.")
