"""Merges each cycle's LoRA update into the weights, so that no update is lost to rounding.

The "exact" weight is the base plus each cycle's update, added in order in float32. The model
computes with the "live" weight. A low-precision live weight is always derived from the exact one,
since "dequantize, add, quantize" would round most of a typical update away.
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
    """Tracks the merged cycles of each layer. Tensors are named as in the model without adapters.

    With `keep_cycles`, each cycle's A and B are kept apart from the base, so the whole run can be
    saved as one LoRA adapter. Otherwise the updates are summed into dense float32 weights.
    """

    def __init__(self, model: Any, keep_cycles: bool, device: torch.device | None) -> None:
        self.model, self.keep_cycles = model, keep_cycles
        self.cycles: dict[str, tuple[torch.Tensor, torch.Tensor]] = {}  # A and B, concatenated
        self.ranks: dict[str, list[int]] = {}  # the rank of each cycle in `cycles`
        # Modules whose cycles' total rank exceeds the weight's full rank. Only their sum is kept.
        self.dense: set[str] = set()
        self.bases: dict[str, Any] = {}  # base weights; exact minus base gives a dense update
        # For low-precision live weights: the base's tensor, which may be memory-mapped...
        self.originals: dict[str, Any] = {}
        # ...or, where cycles are not remembered, this rank's rows of the sum, on the CPU.
        self._sums: dict[str, torch.Tensor] = {}
        self.rounding = "nearest"  # of 16-bit live weights
        self._device = device  # where the arithmetic is done

    @torch.no_grad()
    def merge(
        self, module: str, a: torch.Tensor, b: torch.Tensor, ranks: Sequence[int] | None = None
    ) -> None:
        """Merge one or more concatenated cycles. `ranks` gives their ranks (default: r each)."""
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
        """Set the live weight by rounding `rows`, this process's shard of the exact weight."""
        live = self.live(name)
        # Stochastic rounding depends on an entry's index in the full matrix, so pad to full width.
        columns, offset = own_range(live, 1), own_range(live, 0).start * live.shape[1:].numel()
        if rows.shape[1] < live.shape[1]:
            rows = pad(rows, (columns.start, live.shape[1] - columns.stop))
        rounded = round_to(rows, live.dtype, self.rounding, name, offset)
        local(live.data).copy_(rounded[:, columns])

    def all_factors(
        self, module: str, live: Sequence[torch.Tensor] = ()
    ) -> tuple[torch.Tensor, torch.Tensor]:
        """Concatenate the finished cycles and the factors in `live` into one A and B on the CPU."""
        if module in self.dense:
            return self._dense_factors(module, live)
        parts = [self.cycles[module]] if module in self.cycles else []
        if live:
            parts.append((live[0].flatten(1).cpu(), live[1].flatten(1).cpu()))
        return torch.cat([a for a, _ in parts]), torch.cat([b for _, b in parts], 1)

    def scale(self, module: str) -> float:
        """Return the LoRA scale, or 1 for a module without an adapter, whose B includes it."""
        layer = self.model.get_submodule(module)
        return layer.scaling[adapter_name(layer)] if is_lora(layer) else 1.0

    def experts(self, module: str) -> int:
        """Return the number of fused experts in the layer, or 0 for an ordinary layer."""
        return getattr(self.base_layer(module), "fused_experts", 0)

    def base_layer(self, module: str) -> Any:
        layer: nn.Module = self.model.get_submodule(module)
        return layer.get_base_layer() if isinstance(layer, BaseTunerLayer) else layer

    def live(self, name: str) -> Any:
        """Return the tensor that the model computes with, or None if it is quantized."""
        module, _, leaf = name.rpartition(".")
        layer = self.base_layer(module)
        return layer._parameters.get(leaf, layer._buffers.get(leaf))

    def split_of(self, name: str) -> Any:
        """Return a tensor that is sharded like this weight, as a template for its exact copy."""
        live = self.live(name)
        return self.base_layer(name.rpartition(".")[0]).split if live is None else live

    def gather(self, name: str, rows: torch.Tensor) -> torch.Tensor:
        """Gather the shards `rows` of the weight `name` into a full tensor on the model device."""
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
        """Return the full tensor, with every finished cycle merged in."""
        return self._rows(name)

    def _rows(self, name: str) -> torch.Tensor:
        """Return a float32 copy of this process's shard, with every finished cycle merged in."""
        if name in self._sums:
            kept = self._sums[name]
            return kept.to(self._device, torch.promote_types(kept.dtype, torch.float32), copy=True)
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
        """Split `total` into cycles of rank r. A remainder, from a loaded adapter, goes first."""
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
        """Add the cycles to `rows` one by one, so that a resume matches the run bit for bit."""
        like, transposed = self.split_of(f"{module}.weight"), is_transposed(self.base_layer(module))
        experts = self.experts(module)
        a, b = a.to(rows.device), b.to(rows.device)  # once, and not a cycle at a time
        with without_tf32():
            for cycle_a, cycle_b in zip(a.split(list(ranks)), b.split(list(ranks), 1), strict=True):
                add_update(rows, like, cycle_a, cycle_b, self.scale(module), transposed, experts)
        return rows


@contextmanager
def without_tf32() -> Iterator[None]:
    """Turn off TF32 matmuls, which would round the factors to 10 bits of mantissa."""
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
