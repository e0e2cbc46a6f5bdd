"""The default learning rates. docs/finetuning.md has the measurements behind them."""

from transformers import PreTrainedModel

from relora.config import Config
from relora.methods.table import method_named
from relora.methods.targets import model_width

# The peak rates at a width of 96, for the dense weights and for adapters. A wider model takes less,
# in proportion. AdamW's row also serves its 8-bit and paged forms, Muon, and a fork's optimizers.
_WIDTH = 96
_RATES = {
    "adamw": {"dense": 4e-3, "adapters": 1e-2},
    "stateless": {"dense": 1.2e-2, "adapters": 4e-2},
}
# The share of the dense rate that pretrained weights take, unless the model is a toy.
_FINETUNING_SHARES = {"adamw": 0.2, "stateless": 0.4}
_SGD_RATE = 0.2  # its steps follow the gradient's size, and not the width

RATES = ("learning_rate", "lora_learning_rate", "embedding_learning_rate")


def rates_to_measure(given: Config) -> list[str]:
    """The rates that may still be lowered once the pretrained weights have loaded."""
    if given.learning_rate is not None or given.model_config:
        return []
    return [name for name in RATES if getattr(given, name) is None]


def default_rates(config: Config, model: PreTrainedModel) -> dict[str, float]:
    """--learning_rate, and --lora_learning_rate where the adapters need another."""
    narrowness = min(1, _WIDTH / model_width(model))

    def rate(optimizer: str, kind: str, share: float = 1) -> float:
        if optimizer == "sgd":
            return _SGD_RATE
        return float(f"{_RATES.get(optimizer, _RATES['adamw'])[kind] * narrowness * share:.2g}")

    first = config.optimizers[0]
    share = max(narrowness, _FINETUNING_SHARES.get(first, _FINETUNING_SHARES["adamw"]))
    dense = rate(first, "dense", 1 if config.model_config else share)
    if not method_named(config.method).adapters:
        return {"learning_rate": dense}
    adapters = config.lora_learning_rate
    if adapters is None:
        adapters = rate(config.optim, "adapters")
    if config.warm_start_steps or config.model_config:
        return {"learning_rate": dense, "lora_learning_rate": adapters}
    return {"learning_rate": adapters}
