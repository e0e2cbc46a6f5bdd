"""The default learning rates. docs/finetuning.md has the measurements behind them."""

from transformers import PreTrainedModel

from relora.config import Config
from relora.methods.table import method_named, optimizers_of

# A peak rate is one of these over the model's width, since the best rate falls as a model widens.
# AdamW's row also serves its 8-bit and paged forms, and any optimizer that a fork adds.
_RATES_TIMES_WIDTH = {
    "adamw": {"pretraining": 0.4, "finetuning": 0.1, "adapters": 0.8},
    "muon": {"pretraining": 0.4, "finetuning": 0.1, "adapters": 0.8},
    "stateless": {"pretraining": 1.2, "finetuning": 0.2, "adapters": 0.8},
}
_NARROWEST = 96  # no narrower model was measured
_SGD_RATE = 0.1  # its steps follow the gradient's size, and not the width


def default_rates(config: Config, model: PreTrainedModel) -> dict[str, float]:
    """--learning_rate, and --lora_learning_rate where the adapters need another."""
    width = max(_NARROWEST, model.config.get_text_config().hidden_size)

    def rate(optimizer: str, use: str) -> float:
        if optimizer == "sgd":
            return _SGD_RATE
        return _RATES_TIMES_WIDTH.get(optimizer, _RATES_TIMES_WIDTH["adamw"])[use] / width

    dense = rate(optimizers_of(config)[0], "pretraining" if config.model_config else "finetuning")
    if not method_named(config.method).adapters:
        return {"learning_rate": dense}
    adapters = config.lora_learning_rate
    if adapters is None:
        adapters = rate(config.optim, "adapters")
    if config.warm_start_steps or config.model_config:
        return {"learning_rate": dense, "lora_learning_rate": adapters}
    return {"learning_rate": adapters}
