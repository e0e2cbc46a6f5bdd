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
from torch.nn.functional import pad

from relora.formats.factors import as_factors, full_rank, product
from relora.formats.rounding import round_to
from relora.restart import adapter_name, add_update, is_lora, is_transposed, live_rank
from relora.sharded import local, own_part, own_range, sharded_like, whole


class MergedCycles:
    """Tensors have the names here that they have in the model without its adapters.

    With `keep_cycles`, the updates are remembered and the base never changes, which makes the
    whole run one LoRA adapter. Without, they are summed into dense float32 weights.
    """

    def __init__(self, model: Any, keep_cycles: bool, device: torch.device | None) -> None:
        self.model, self.keep_cycles = model, keep_cycles
        self.cycles: dict[str, tuple[torch.Tensor, torch.Tensor]] = {}  # A and B, concatenated
        self.ranks: dict[str, list[int]] = {}  # of each of those cycles
        # Modules whose cycles have outgrown their full rank: only their sum is kept from then on.
        self.dense: set[str] = set()
        self.bases: dict[str, Any] = {}  # the adapted weights as the base has them, to subtract
        # For weights whose live copy is rounded: the base's tensor, which may be mapped...
        self.originals: dict[str, Any] = {}
        # ...or, where cycles are not remembered, this rank's rows of the sum, on the CPU.
        self._sums: dict[str, torch.Tensor] = {}
        self.rounding = "nearest"  # of 16-bit live weights
        self._device = device  # where the arithmetic is done

    @torch.no_grad()
    def merge(
        self, module: str, a: torch.Tensor, b: torch.Tensor, ranks: Sequence[int] | None = None
    ) -> None:
        """Add a cycle to a module's weight, or several concatenated: of `ranks`, or else of r."""
        name = f"{module}.weight"
        self.add_to_exact(module, a, b, ranks)
        if len(a) and self._is_rounded(name):
            self.show(name, self._rows(name))

    @torch.no_grad()
    def add_to_exact(
        self, module: str, a: torch.Tensor, b: torch.Tensor, ranks: Sequence[int] | None = None
    ) -> None:
        """Like `merge`, but a rounded or quantized live weight is left as it is."""
        if not len(a):
            return
        name = f"{module}.weight"
        a, b = a.flatten(1).float(), b.flatten(1).float()
        ranks = ranks or self._split(module, len(a))
        remembers = self.keep_cycles and module not in self.dense
        if remembers and not self._is_trained(name):
            self.cycles[module] = self.all_factors(module, (a, b))
            self.ranks[module] = [*self.ranks.get(module, []), *ranks]
        if not self._is_rounded(name):
            self._add(local(self.base_layer(module).weight), module, a, b, ranks)
        elif not remembers:
            self._keep_sum(name, self._add(self._rows(name), module, a, b, ranks))
        if module in self.cycles and name in self.bases:
            rank = sum(self.ranks[module]) + self._live_rank(module)
            if rank > full_rank(a, b, self.experts(module)):
                self._make_dense(module, self._rows(name))

    def show(self, name: str, rows: torch.Tensor) -> None:
        """Make the live weight from this rank's exact rows."""
        live = self.live(name)
        # The noise follows an entry's place in the whole matrix, so rows get their full width.
        columns, offset = own_range(live, 1), own_range(live, 0).start * live.shape[1:].numel()
        if rows.shape[1] < live.shape[1]:
            rows = pad(rows, (columns.start, live.shape[1] - columns.stop))
        rounded = round_to(rows, live.dtype, self.rounding, name, offset)
        local(live.data).copy_(rounded[:, columns])

    def all_factors(
        self, module: str, live: Sequence[torch.Tensor] = ()
    ) -> tuple[torch.Tensor, torch.Tensor]:
        """One A and one B, on the CPU, for the finished cycles and then the factors in `live`."""
        if module in self.dense:
            return self._dense_factors(module, live)
        parts = [self.cycles[module]] if module in self.cycles else []
        if live:
            parts.append((live[0].flatten(1).cpu(), live[1].flatten(1).cpu()))
        return torch.cat([a for a, _ in parts]), torch.cat([b for _, b in parts], 1)

    def scale(self, module: str) -> float:
        """An update inherited by a module that has no adapter now carries its scale in B."""
        layer = self.model.get_submodule(module)
        return layer.scaling[adapter_name(layer)] if is_lora(layer) else 1.0

    def experts(self, module: str) -> int:
        """How many a layer holds fused, or 0."""
        return getattr(self.base_layer(module), "fused_experts", 0)

    def base_layer(self, module: str) -> Any:
        layer: nn.Module = self.model.get_submodule(module)
        return layer.get_base_layer() if isinstance(layer, BaseTunerLayer) else layer

    def live(self, name: str) -> Any:
        """None for a quantized weight, which is no tensor."""
        module, _, leaf = name.rpartition(".")
        layer = self.base_layer(module)
        return layer._parameters.get(leaf, layer._buffers.get(leaf))

    def split_of(self, name: str) -> Any:
        """A tensor that FSDP has split as this one's exact rows are, if they are."""
        live = self.live(name)
        return self.base_layer(name.rpartition(".")[0]).split if live is None else live

    def gather(self, name: str, rows: torch.Tensor) -> torch.Tensor:
        """The whole of a tensor that is split as `name` is, on the model's device."""
        return whole(sharded_like(rows.to(self.model.device), self.split_of(name)))

    def _dense_factors(
        self, module: str, live: Sequence[torch.Tensor]
    ) -> tuple[torch.Tensor, torch.Tensor]:
        name = f"{module}.weight"
        exact = self._merged_tensor(name)
        update = (exact - self._copy(self.bases[name], exact.dtype).to(exact)) / self.scale(module)
        if is_transposed(self.base_layer(module)):
            update = update.mT
        if live:
            update = update + product(live[0], live[1], self.experts(module)).to(update)
        return as_factors(update.reshape(-1, *update.shape[-2:]).cpu())

    def _make_dense(self, module: str, rows: torch.Tensor) -> None:
        self.dense.add(module)
        self.cycles.pop(module, None)
        self.ranks.pop(module, None)
        if self._is_rounded(f"{module}.weight"):  # a float32 live weight is the sum already
            self._keep_sum(f"{module}.weight", rows)

    def _keep_sum(self, name: str, rows: torch.Tensor) -> None:
        self._sums[name] = rows.cpu()
        self.originals.pop(name, None)

    def _is_trained(self, name: str) -> bool:
        return getattr(self.live(name), "requires_grad", False)

    def _is_rounded(self, name: str) -> bool:
        return name in self.originals or name in self._sums

    def _merged_tensor(self, name: str) -> torch.Tensor:
        """All rows of a tensor, with every finished cycle in it."""
        return self._rows(name)

    def _rows(self, name: str) -> torch.Tensor:
        """A float32 copy of this rank's rows of a weight, with every finished cycle in it."""
        if name in self._sums:
            return self._sums[name].to(self._device, copy=True)
        if name not in self.originals:
            return local(self.live(name)).to(self._device, copy=True)
        original = self.originals[name].to(None)  # which joins experts that were stored apart
        original = own_part(original, self.split_of(name))
        rows = self._copy(original, torch.promote_types(original.dtype, torch.float32))
        module = name.removesuffix(".weight")
        if module in self.cycles:
            self._add(rows, module, *self.cycles[module], self.ranks[module])
        return rows

    def _copy(self, stored: Any, dtype: torch.dtype) -> torch.Tensor:
        return stored.to(self._device, dtype, copy=True, memory_format=torch.contiguous_format)

    def _live_rank(self, module: str) -> int:
        return live_rank(self.model.get_submodule(module))

    def _split(self, module: str, total: int) -> list[int]:
        """Cycles of the layer's rank, after an inherited adapter that may have any."""
        rank = self._live_rank(module) or total
        ranks = [rank] * (total // rank)
        if total % rank:
            ranks.insert(0, total % rank)
        return ranks

    def _add(
        self,
        rows: torch.Tensor,
        module: str,
        a: torch.Tensor,
        b: torch.Tensor,
        ranks: Sequence[int],
    ) -> torch.Tensor:
        """Cycle by cycle, so that a resume repeats the arithmetic of the restarts bit for bit."""
        like, transposed = self.split_of(f"{module}.weight"), is_transposed(self.base_layer(module))
        experts = self.experts(module)
        a, b = a.to(rows.device), b.to(rows.device)  # once, and not a cycle at a time
        with without_tf32():
            for cycle_a, cycle_b in zip(a.split(list(ranks)), b.split(list(ranks), 1), strict=True):
                add_update(rows, like, cycle_a, cycle_b, self.scale(module), transposed, experts)
        return rows


@contextmanager
def without_tf32() -> Iterator[None]:
    """It would round the factors to 10 bits."""
    matmul = torch.backends.cuda.matmul
    if matmul.fp32_precision != "tf32":
        yield
        return
    # PyTorch raises if its old and new switches disagree. The old one sets both.
    matmul.allow_tf32 = False
    try:
        yield
    finally:
        matmul.allow_tf32 = True
