"""LoRA and its variants, as PEFT's configuration."""

import dataclasses
import re

from peft import LoraConfig
from transformers import PreTrainedModel
from transformers.pytorch_utils import Conv1D

from relora.config import Config
from relora.methods.targets import Selection, parameters_of, select_adapted, text_modules
from relora.util.errors import UserError
from relora.weights.experts import stack_names


def select_lora(model: PreTrainedModel, config: Config) -> Selection:
    selection = select_adapted(model, config)
    layers = sorted(set(selection.adapted) - set(stack_names(model)))
    if len(layers) < len(selection.adapted):
        _check_suits_fused_experts(config)
    owners = {"none": [], "lora_only": layers, "all": text_modules(model)}
    names = parameters_of(model, owners[config.train_bias])
    biases = {name for name in names if name.endswith(".bias")}
    if config.train_bias != "none" and not biases:
        raise UserError(f"--train_bias {config.train_bias} finds no bias in this model.")
    return dataclasses.replace(selection, trained=selection.trained | biases)


def _check_suits_fused_experts(config: Config) -> None:
    unfit = {
        "--use_dora": config.use_dora,
        "--lora_dropout": config.lora_dropout > 0,
        "--lora_init": config.lora_init != "random",
        "--restart_init": config.restart_init != "random" and config.method == "relora",
    }
    for flag, is_set in unfit.items():
        if is_set:
            raise UserError(
                f"{flag} does not work on fused experts. Leave it at its default, or leave the "
                "experts out of --target_modules."
            )


def lora_config(model: PreTrainedModel, adapted: list[str], config: Config) -> LoraConfig:
    ranks = _per_module(config.rank_pattern, adapted, "--rank_pattern", int)
    # These inits take singular vectors of the weight or its gradient, which limits the rank.
    needed = {"random": 0, "pissa": 1, "olora": 1, "lora_ga": 2}[config.lora_init]
    for name in adapted:
        rank = ranks.get(_exactly(name), config.lora_r)
        side = min(model.get_submodule(name).weight.shape[-2:])
        if needed * rank > side:
            raise UserError(
                f"--lora_init {config.lora_init} allows a rank of at most {side // needed} "
                f"for {name}, not {rank}."
            )
    return LoraConfig(
        r=config.lora_r,
        lora_alpha=config.lora_alpha,
        lora_dropout=config.lora_dropout,
        rank_pattern=ranks,
        alpha_pattern=_per_module(config.alpha_pattern, adapted, "--alpha_pattern", float),
        use_rslora=config.use_rslora,
        use_dora=config.use_dora,
        fan_in_fan_out=any(isinstance(module, Conv1D) for module in model.modules()),
    )


def _per_module(entries: list[str] | None, adapted: list[str], flag: str, kind: type) -> dict:
    """Turn NAME=VALUE entries into PEFT patterns, one for each module. The first match wins."""
    values: dict[str, float] = {}
    for entry in entries or []:
        pattern, _, text = entry.rpartition("=")
        try:
            value = kind(text)
            matches = [
                name for name in adapted if re.fullmatch(rf"(.*\.)?(?:{pattern})(\..*)?", name)
            ]
        except (ValueError, re.error):
            value, matches = 0, []
        if not pattern or not 0 < value < float("inf"):
            raise UserError(f"{flag} takes NAME=NUMBER, such as q_proj=8, and not {entry}.")
        if value > (limit := 1e5 if kind is int else 1e15):  # as for --lora_r and --lora_alpha
            raise UserError(f"{flag} {entry} is above the limit of {limit:g}.")
        if not matches:
            raise UserError(f"{flag} {entry} matches no adapted layer, such as {adapted[0]}.")
        values = dict.fromkeys(map(_exactly, matches), value) | values
    return values


def _exactly(name: str) -> str:
    return "^" + re.escape(name)
