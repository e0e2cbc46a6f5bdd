"""The default learning rates. docs/finetuning.md has the measurements behind them."""

from transformers import PreTrainedModel

from relora.config import Config
from relora.methods.table import method_named, optimizers_of

# The peak rates at a width of 96, for the dense weights and for adapters. AdamW's row also serves
# its 8-bit and paged forms, and any optimizer that a fork adds.
_WIDTH = 96
_RATES = {
    "adamw": {"dense": 4e-3, "adapters": 1e-2},
    "muon": {"dense": 4e-3, "adapters": 1e-2},
    "stateless": {"dense": 1.2e-2, "adapters": 1e-2},
}
_SGD_RATE = 0.1  # its steps follow the gradient's size, and not the width


def default_rates(config: Config, model: PreTrainedModel) -> dict[str, float]:
    """--learning_rate, and --lora_learning_rate where the adapters need another."""
    narrowness = min(1, _WIDTH / model.config.get_text_config().hidden_size)

    def rate(optimizer: str, kind: str, power: float) -> float:
        if optimizer == "sgd":
            return _SGD_RATE
        return float(f"{_RATES.get(optimizer, _RATES['adamw'])[kind] * narrowness**power:.2g}")

    # The best rate falls as a model widens, and fastest for the weights of a pretrained one.
    dense = rate(optimizers_of(config)[0], "dense", power=1 if config.model_config else 1.5)
    if not method_named(config.method).adapters:
        return {"learning_rate": dense}
    adapters = config.lora_learning_rate
    if adapters is None:
        adapters = rate(config.optim, "adapters", power=1)
    if config.warm_start_steps or config.model_config:
        return {"learning_rate": dense, "lora_learning_rate": adapters}
    return {"learning_rate": adapters}
