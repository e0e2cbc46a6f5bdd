"""The loss that spreads tokens evenly over a mixture's experts. The model computes it."""

from typing import Any

from relora.errors import UserError

_WEIGHT_NAMES = ("router_aux_loss_coef", "aux_loss_coef", "moe_loss_weight")


def router_weight(model: Any, given: float | None = None) -> float:
    """0 if it is off. By default it is on only where the config has `output_router_logits`."""
    config = model.config.get_text_config()
    parts = (config, getattr(config, "ffn_config", None))
    own = [getattr(part, name) for part in parts for name in _WEIGHT_NAMES if hasattr(part, name)]
    if given and not hasattr(config, "output_router_logits"):
        raise no_router_loss(model)
    if given is not None:
        return given
    return own[0] if own and getattr(config, "output_router_logits", False) else 0.0


def no_router_loss(model: Any) -> UserError:
    return UserError(
        f"--router_aux_loss_coef: {model.config.model_type} models compute no balancing loss. "
        "Leave it out."
    )
