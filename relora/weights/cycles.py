"""Merging cycles so that no update is rounded away.

The true weight is the base plus each cycle's update, added in order in float32. A live weight below
float32 is always derived from that sum and never from the previous live weight, since "dequantize,
add, quantize" rounds most of a typical update away.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from peft.tuners.tuners_utils import BaseTunerLayer
from torch import nn

from relora.formats.rounding import round_to
from relora.formats.weight_files import copied
from relora.restart import adapter_name, add_update, factors, is_lora, is_transposed
from relora.sharded import first_row, local, own_rows
from relora.weights.experts import Stack
from relora.weights.precision import store_weight


class MergedCycles:
    """Tensors have the names here that they have in the model without its adapters.

    With `keep_cycles`, the updates are remembered and the base never changes, which makes the
    whole run one LoRA adapter. Without, they are summed into dense float32 weights.
    """

    def __init__(self, model: Any, keep_cycles: bool, device: torch.device | None) -> None:
        self.model, self.keep_cycles = model, keep_cycles
        self.cycles: dict[str, tuple[torch.Tensor, torch.Tensor]] = {}  # A and B, side by side
        self.ranks: dict[str, list[int]] = {}  # of each of those cycles
        # For weights whose live copy is rounded: the base's tensor, which may be mapped...
        self.originals: dict[str, torch.Tensor] = {}
        # ...or, once a dense run has merged into it, this rank's rows of the sum, on the CPU.
        self._sums: dict[str, torch.Tensor] = {}
        self.rounding = "nearest"  # of 16-bit live weights
        self._device = device  # where the arithmetic is done; None for each weight's own

    @torch.no_grad()
    def merge(
        self, module: str, a: torch.Tensor, b: torch.Tensor, ranks: Sequence[int] | None = None
    ) -> None:
        """Add a cycle to a module's weight, or several side by side: of `ranks`, or else of r."""
        if not len(a):
            return
        name, layer = f"{module}.weight", self.base_layer(module)
        a, b, ranks = (
            a.flatten(1).float(),
            b.flatten(1).float(),
            ranks or self._split(module, len(a)),
        )
        remembers = self._remembers(module)
        if remembers and not self._is_trained(name):
            self._remember(module, a, b, ranks)
        if not self._is_rounded(name):
            self._add(local(layer.weight), module, a, b, ranks)
        elif remembers:
            self.show(name, self._rows(name))
        else:
            rows = self._add(self._rows(name), module, a, b, ranks)
            self.show(name, rows)
            self._sums[name] = rows.cpu()
            self.originals.pop(name, None)

    def show(self, name: str, rows: torch.Tensor) -> None:
        """Make the live weight from this rank's exact rows."""
        if (live := self.live(name)) is not None:
            offset = first_row(live) * live.shape[1:].numel()
            rows = round_to(rows, live.dtype, self.rounding, name, offset)
        store_weight(self.base_layer(name.removesuffix(".weight")), rows)

    def all_factors(self, module: str, live: Sequence[torch.Tensor]) -> tuple[torch.Tensor, ...]:
        """The remembered cycles and then `live`, which is A and B or nothing, side by side."""
        parts = [self.cycles[module]] if module in self.cycles else []
        parts += [(live[0].flatten(1).cpu(), live[1].flatten(1).cpu())] if live else []
        return torch.cat([a for a, _ in parts]), torch.cat([b for _, b in parts], 1)

    def scale(self, module: str) -> float:
        """An update inherited by a module that has no adapter now carries its scale in B."""
        layer = self.model.get_submodule(module)
        return layer.scaling[adapter_name(layer)] if is_lora(layer) else 1.0

    def experts(self, module: str) -> int:
        """How many a layer holds fused, or 0."""
        return layer.shape[0] if isinstance(layer := self.base_layer(module), Stack) else 0

    def base_layer(self, module: str) -> Any:
        layer: nn.Module = self.model.get_submodule(module)
        return layer.get_base_layer() if isinstance(layer, BaseTunerLayer) else layer

    def live(self, name: str) -> Any:
        """None for a quantized weight, which is no tensor."""
        module, _, leaf = name.rpartition(".")
        layer = self.base_layer(module)
        return layer._parameters.get(leaf, layer._buffers.get(leaf))

    def _remembers(self, module: str) -> bool:
        return self.keep_cycles

    def _remember(
        self, module: str, a: torch.Tensor, b: torch.Tensor, ranks: Sequence[int]
    ) -> None:
        past_a, past_b = self.all_factors(module, (a, b))
        self.cycles[module] = past_a, past_b
        self.ranks[module] = [*self.ranks.get(module, []), *ranks]

    def _is_trained(self, name: str) -> bool:
        return getattr(self.live(name), "requires_grad", False)

    def _is_rounded(self, name: str) -> bool:
        return name in self.originals or name in self._sums

    def _rows(self, name: str) -> torch.Tensor:
        """A float32 copy of this rank's rows of a weight, with every finished cycle in it."""
        live = self.live(name)
        device = self._device or live.device
        if name not in self.originals:
            return (self._sums[name] if name in self._sums else local(live)).to(device, copy=True)
        original = self.originals[name]
        original = own_rows(original if torch.is_tensor(original) else original.to(None), live)
        rows = copied(original, device, torch.promote_types(original.dtype, torch.float32))
        module = name.removesuffix(".weight")
        if module in self.cycles:
            self._add(rows, module, *self.cycles[module], self.ranks[module])
        return rows

    def _split(self, module: str, total: int) -> list[int]:
        """Cycles of the layer's rank, after an inherited adapter that may have any."""
        layer = self.model.get_submodule(module)
        whole, rest = divmod(total, rank := len(factors(layer)[0]) if is_lora(layer) else total)
        return [rest] * bool(rest) + [rank] * whole

    def _add(
        self,
        rows: torch.Tensor,
        module: str,
        a: torch.Tensor,
        b: torch.Tensor,
        ranks: Sequence[int],
    ) -> torch.Tensor:
        """Cycle by cycle, so that a resume repeats the arithmetic of the restarts bit for bit."""
        live, transposed = self.live(f"{module}.weight"), is_transposed(self.base_layer(module))
        experts = self.experts(module)
        a, b = a.to(rows.device), b.to(rows.device)  # once, and not a cycle at a time
        with _without_tf32():
            for cycle_a, cycle_b in zip(a.split(list(ranks)), b.split(list(ranks), 1), strict=True):
                add_update(rows, live, cycle_a, cycle_b, self.scale(module), transposed, experts)
        return rows


@contextmanager
def _without_tf32() -> Iterator[None]:
    """It would round the factors to 10 bits."""
    matmul = torch.backends.cuda.matmul
    chosen, matmul.fp32_precision = matmul.fp32_precision, "ieee"
    try:
        yield
    finally:
        matmul.fp32_precision = chosen
