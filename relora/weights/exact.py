"""Every exact tensor of a transformers model in training, for checkpoints and exports."""

import copy

import torch
from peft import PeftModel
from peft.tuners.tuners_utils import BaseTunerLayer
from torch import nn
from transformers import PreTrainedModel
from transformers.pytorch_utils import Conv1D

from relora.model import plain_layout, tied_weights
from relora.restart import factors, is_lora, is_transposed, magnitude
from relora.sharded import sharded_like, whole
from relora.weights.cycles import MergedCycles


class ExactWeights(MergedCycles):
    """Made from the plain model, before it gets adapters."""

    def __init__(self, model: PreTrainedModel, keep_cycles: bool, device: torch.device) -> None:
        super().__init__(model, keep_cycles, device)
        self.wrapper: PeftModel | None = None
        self.tied = tied_weights(model)
        self.layout = plain_layout(model)
        self.replaced: dict[str, torch.Tensor] = {}  # frozen tensors from an inherited adapter

    @torch.no_grad()
    def tensor(self, name: str, with_adapter: bool) -> torch.Tensor:
        """One whole exact tensor, with or without the live adapter. All ranks must ask together."""
        module, _, leaf = name.rpartition(".")
        layer = self.model.get_submodule(module)
        if not with_adapter or not isinstance(layer, BaseTunerLayer):
            return self._base_tensor(name)
        if not is_lora(layer):
            return getattr(self._merged_by_tuner(module), leaf)
        if leaf != "weight":
            return self._base_tensor(name)
        a, b = map(whole, factors(layer))
        weight = self.gather(name, self._add(self._rows(name), module, a, b, [len(a)]))
        if (norms := magnitude(layer)) is not None:
            outputs = weight.T if is_transposed(layer) else weight
            outputs *= (whole(norms) / torch.linalg.vector_norm(outputs, dim=1))[:, None]
        return weight

    def gather(self, name: str, rows: torch.Tensor) -> torch.Tensor:
        """The whole of a tensor that is split as `name` is, on the model's device."""
        return whole(sharded_like(rows.to(self.model.device), self.live(name)))

    def release_files(self) -> None:
        """Copy what is still mapped. On a network disk, a mapping dies with its file."""
        for name in list(self.originals):
            self._sums[name] = self._rows(name).cpu()
            del self.originals[name]

    def trained(self) -> set[str]:
        """The tensors that are trained in full."""
        return set(filter(self._is_trained, self.layout))

    def changing(self) -> set[str]:
        """The tensors that training changes, directly or through an adapter."""
        layers = {name: self.model.get_submodule(name.rpartition(".")[0]) for name in self.layout}
        return self.trained() | {n for n, m in layers.items() if isinstance(m, BaseTunerLayer)}

    def adapter_tensors(self) -> dict[str, torch.Tensor]:
        """The parameters and buffers that the adapters have added to the model."""
        plain = {*self.layout, *self.tied}
        tensors = self.model.state_dict(keep_vars=True).items()
        return {name: t for name, t in tensors if name.replace(".base_layer", "") not in plain}

    def _base_tensor(self, name: str) -> torch.Tensor:
        return (
            self.gather(name, self._rows(name))
            if self._is_rounded(name)
            else whole(self.live(name))
        )

    def _merged_by_tuner(self, module: str) -> nn.Module:
        """The tuner's own merge, on a copy of its layer around the exact weights."""
        layer, base = self.model.get_submodule(module), self.base_layer(module)
        with torch.device("meta"):
            exact = Conv1D(1, 1) if is_transposed(base) else nn.Linear(1, 1)
        exact.out_features, exact.in_features = layer.out_features, layer.in_features
        for leaf in ("weight", "bias"):
            name = f"{module}.{leaf}"
            value = nn.Parameter(self._base_tensor(name).clone()) if name in self.layout else None
            setattr(exact, leaf, value)
        copy.deepcopy(layer, {id(base): exact}).eval().merge()
        return exact.requires_grad_(False)
