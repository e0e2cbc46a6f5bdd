"""Q-GaLore's optimizer: projections in 4 bits, renewed less often once they have settled.

python examples/q_galore.py HuggingFaceTB/SmolLM2-135M book.txt OUTPUT_DIR

The weights stay in float32 here, where the paper also holds them in 8 bits.
"""

import sys
from pathlib import Path
from typing import Any

import torch
from transformers import AutoModelForCausalLM

sys.path.insert(0, str(Path(__file__).resolve().parent.parent))  # unless relora is installed

from examples.text_batches import text_batches
from relora.weights.quantize import dequantize, quantize


class QGaLore(torch.optim.Optimizer):
    def __init__(
        self, matrices: list, lr: float, rank: int = 8, interval: int = 5, settled: float = 0.4
    ) -> None:
        super().__init__(matrices, {"lr": lr})
        self.rank, self.interval, self.settled = rank, interval, settled

    @torch.no_grad()
    def step(self, closure: None = None) -> None:  # type: ignore[override]
        for group in self.param_groups:
            for weight in group["params"]:
                state, is_tall = self.state[weight], len(weight) > len(weight.T)
                gradient = weight.grad.T if is_tall else weight.grad  # the shorter side first
                step = state["step"] = state.get("step", 0) + 1
                if step >= state.get("due", 0):
                    self.renew(state, gradient)
                basis = dequantize(*state["basis"])
                low = basis.T @ gradient
                mean = state.setdefault("mean", torch.zeros_like(low)).lerp_(low, 0.1)
                square = state.setdefault("square", torch.zeros_like(low)).lerp_(low**2, 0.001)
                adam = mean / (1 - 0.9**step) / ((square / (1 - 0.999**step)).sqrt() + 1e-8)
                (weight.T if is_tall else weight).addmm_(basis, adam, alpha=-group["lr"])

    def renew(self, state: dict[str, Any], gradient: torch.Tensor) -> None:
        """The interval doubles when the new subspace is like the old one."""
        basis = torch.linalg.svd(gradient, full_matrices=False).U[:, : self.rank]
        state.setdefault("interval", self.interval)
        if "basis" in state:
            overlap = (dequantize(*state["basis"]).T @ basis).square().sum() / basis.shape[1]
            state["interval"] *= 2 if overlap > self.settled else 1
        state["basis"] = quantize(basis, "nf4", double=False)
        state["due"] = state["step"] + state["interval"]


def main(base: str, text: str, output_dir: str) -> Any:
    model = AutoModelForCausalLM.from_pretrained(base, dtype=torch.float32).requires_grad_(False)
    matrices = [p.requires_grad_() for p in model.model.layers.parameters() if p.ndim == 2]
    optimizer = QGaLore(matrices, lr=1e-3)
    for ids in text_batches(base, text, steps=30):
        model(input_ids=ids, labels=ids).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    model.save_pretrained(output_dir)
    return model


if __name__ == "__main__":
    main(*sys.argv[1:])
