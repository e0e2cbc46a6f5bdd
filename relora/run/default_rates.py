"""The default learning rates. docs/reference/defaults.md has the measurements behind them."""

from transformers import PreTrainedModel

from relora.config import Config
from relora.methods.table import method_named
from relora.methods.targets import model_width

# Peak learning rates at a hidden size of 96, for full weights and for adapters. A wider model's are
# lower in inverse proportion. Optimizers that are not listed, except SGD, use AdamW's rates.
_WIDTH = 96
_RATES = {
    "adamw": {"dense": 4e-3, "adapters": 1e-2},
    "stateless": {"dense": 1.2e-2, "adapters": 4e-2},
}
# Pretrained weights use this fraction of the dense rate, or more if the model is tiny.
_FINETUNING_SHARES = {"adamw": 0.2, "stateless": 0.4}
_SGD_RATE = 0.2  # not scaled by the width, since SGD's steps scale with the gradient

RATES = ("learning_rate", "lora_learning_rate", "embedding_learning_rate")
ALL_RATES = (*RATES, "lora_embedding_learning_rate")  # the last has no default of its own


def rates_to_measure(given: Config) -> list[str]:
    """Return the rate options that may be lowered after measuring the loaded model's gradients."""
    if given.learning_rate is not None or given.model_config:
        return []
    return [name for name in RATES if getattr(given, name) is None]


def default_rates(config: Config, model: PreTrainedModel) -> dict[str, float]:
    """Return the default --learning_rate, and --lora_learning_rate if the adapters need one."""
    width_factor = min(1, _WIDTH / model_width(model))

    def rate(optimizer: str, kind: str, share: float = 1) -> float:
        if optimizer == "sgd":
            return _SGD_RATE
        return float(f"{_RATES.get(optimizer, _RATES['adamw'])[kind] * width_factor * share:.2g}")

    first = config.optimizers[0]
    share = max(width_factor, _FINETUNING_SHARES.get(first, _FINETUNING_SHARES["adamw"]))
    dense = rate(first, "dense", 1 if config.model_config else share)
    if not method_named(config.method).adapters:
        return {"learning_rate": dense}
    adapters = config.lora_learning_rate
    if adapters is None:
        adapters = rate(config.optim, "adapters")
    if config.warm_start_steps or config.model_config:
        return {"learning_rate": dense, "lora_learning_rate": adapters}
    return {"learning_rate": adapters}
