"""The unrounded tensors of a transformers model in training, for checkpoints and exports."""

import copy
from collections.abc import Sequence
from typing import Any

import torch
from peft import PeftModel
from peft.tuners.tuners_utils import BaseTunerLayer
from torch import nn
from transformers import PreTrainedModel
from transformers.pytorch_utils import Conv1D

from relora.formats.base_files import BaseFiles
from relora.formats.transformers_model import plain_layout, tied_weights
from relora.formats.weight_files import copied
from relora.rank import used_components
from relora.restart import factors, is_lora, is_transposed, magnitude
from relora.sharded import own_part, whole
from relora.weights.experts import Stack
from relora.weights.quantized_cycles import QuantizedCycles
from relora.weights.token_rows import row_parameters, token_rows


class ExactWeights(QuantizedCycles):
    """Gives the exact value of any tensor. Create it before the model gets its adapters."""

    def __init__(
        self, model: PreTrainedModel, base_files: BaseFiles, keep_cycles: bool, device: torch.device
    ) -> None:
        super().__init__(model, keep_cycles, device)
        self.base_files = base_files
        self.wrapper: PeftModel | None = None
        self.tied = tied_weights(model)
        self.layout = plain_layout(model)
        self.replaced: dict[str, torch.Tensor] = {}  # frozen tensors from a loaded adapter
        # Each LoRA layer's scale when it was made. All finished cycles are stored at this scale.
        self.first_scales: dict[str, float] = {}

    def merge(
        self, module: str, a: torch.Tensor, b: torch.Tensor, ranks: Sequence[int] | None = None
    ) -> None:
        """Add B @ A, times the layer's present scale, to its weight."""
        if ranks is None and self.keep_cycles:  # unused components would only grow the adapter
            used = used_components(a, b)
            a, b = a[used], b[:, used]
        super().merge(module, a, self.at_first_scale(module, b), ranks)

    def scale(self, module: str) -> float:
        return self.first_scales.get(module, 1.0)

    def changed_scales(self) -> dict[str, float]:
        """Return the current scale of each layer whose scale a fork changed during training."""
        scales = {module: super(ExactWeights, self).scale(module) for module in self.first_scales}
        return {module: scale for module, scale in scales.items() if scale != self.scale(module)}

    def at_first_scale(self, module: str, b: torch.Tensor) -> torch.Tensor:
        """Rescale `b` so that it gives the same update at the layer's initial scale."""
        return b * (super().scale(module) / self.scale(module))

    def load_dense(self, module: str, exact: torch.Tensor) -> None:
        """Load the full exact weight of a module that a checkpoint lists as `dense`."""
        name = f"{module}.weight"
        rows = copied(own_part(exact, self.split_of(name)), self._device)
        self._make_dense(module, rows)
        if not self._is_quantized(module):
            self.show(name, rows)
        elif module not in self.frozen:  # up to format 3, checkpoints have no frozen factors
            self._freeze(module, *self.all_factors(module))

    @torch.no_grad()
    def tensor(self, name: str, with_adapter: bool) -> torch.Tensor:
        """Return a full exact tensor, with or without the adapter. All processes must call this."""
        module, _, leaf = name.rpartition(".")
        layer = self.model.get_submodule(module)
        if not with_adapter or not isinstance(layer, BaseTunerLayer):
            return self._merged_tensor(name)
        if not is_lora(layer):
            return getattr(self._merged_by_tuner(module), leaf)
        if leaf != "weight":
            return self._merged_tensor(name)
        a, b = map(whole, factors(layer))
        b = self.at_first_scale(module, b)
        weight = self.gather(name, self._add(self._rows(name), module, a, b, [len(a)]))
        if (norms := magnitude(layer)) is not None:
            outputs = weight.T if is_transposed(layer) else weight
            outputs *= (whole(norms) / torch.linalg.vector_norm(outputs, dim=1))[:, None]
        return weight

    def as_trained(self, name: str) -> torch.Tensor:
        """Like `tensor` with the adapter, but start from a quantized layer's dequantized weight."""
        if self.live(name) is not None:
            return self.tensor(name, with_adapter=True)
        layer = self.base_layer(name.removesuffix(".weight"))
        decoded = copy.copy(self)  # the finished cycles are in that weight already
        weight = layer(torch.float32) if isinstance(layer, Stack) else layer.weight
        decoded._sums = {name: own_part(weight, layer.split)}
        return decoded.tensor(name, with_adapter=True)

    def release_files(self) -> None:
        """Copy memory-mapped tensors to RAM: on a network disk, deleting a file breaks its map."""
        unchanged = self.held_in_bfloat16()
        for name in list(self.originals):
            rows = self._rows(name)
            self._keep_sum(name, rows.bfloat16() if name in unchanged else rows)
        unused = self.base_files.unused
        self.base_files.unused = {key: copied(tensor) for key, tensor in unused.items()}

    def trained(self) -> set[str]:
        """The tensors that are trained in full."""
        return set(filter(self._is_trained, self.layout))

    def held_in_bfloat16(self) -> set[str]:
        """In a run that trains bf16 weights, the tensors whose exact values are bf16."""
        if not any(self.live(name).dtype == torch.bfloat16 for name in self.trained()):
            return set()
        exact = {name: self.live(name) for name in self.layout} | self.originals | self._sums
        with_rows = {f"{layer}.weight" for layer in token_rows(self.model)}  # these are float32
        return {name for name in exact if exact[name].dtype == torch.bfloat16} - with_rows

    def changing(self) -> set[str]:
        """The tensors that training changes, directly or through an adapter."""
        layers = {name: self.model.get_submodule(name.rpartition(".")[0]) for name in self.layout}
        adapted = {name for name, layer in layers.items() if isinstance(layer, BaseTunerLayer)}
        with_rows = {f"{rows.layers[0]}.weight" for rows in token_rows(self.model).values()}
        return self.trained() | adapted | with_rows

    def adapter_tensors(self) -> dict[str, torch.Tensor]:
        """The parameters and buffers that the adapters have added to the model."""
        plain, rows = {*self.layout, *self.tied}, row_parameters(self.model)
        return {
            name: tensor
            for name, tensor in self.model.state_dict(keep_vars=True).items()
            if name.replace(".base_layer", "") not in plain and tensor not in rows
        }

    def _copy(self, stored: Any, dtype: torch.dtype) -> torch.Tensor:
        return copied(stored, self._device, dtype)  # also frees a memory-mapped file's pages

    def _merged_tensor(self, name: str) -> torch.Tensor:
        if self._is_rounded(name):
            tensor = self.gather(name, self._rows(name))
        else:
            tensor = whole(self.live(name))
            if tensor.dtype == torch.bfloat16:  # as the stateless optimizer trains it
                tensor = tensor.float()
        if rows := token_rows(self.model).get(name.removesuffix(".weight")):
            return tensor.index_copy(0, rows.index, whole(rows.weight))
        return tensor

    def _merged_by_tuner(self, module: str) -> nn.Module:
        """Run PEFT's merge on a copy of the layer with exact weights. Return the merged layer."""
        layer, base = self.model.get_submodule(module), self.base_layer(module)
        with torch.device("meta"):
            exact = Conv1D(1, 1) if is_transposed(base) else nn.Linear(1, 1)
        exact.out_features, exact.in_features = layer.out_features, layer.in_features
        for leaf in ("weight", "bias"):
            name = f"{module}.{leaf}"
            value = nn.Parameter(self._merged_tensor(name).clone()) if name in self.layout else None
            setattr(exact, leaf, value)
        copy.deepcopy(layer, {id(base): exact}).eval().merge()
        return exact.requires_grad_(False)
