"""PEFT's other tuners, by name. They train with their own layers and merge with their own code."""

import copy
import dataclasses
import re
import warnings
from typing import Any

import torch
import yaml
from peft import PEFT_TYPE_TO_CONFIG_MAPPING, PeftConfig, PeftModel, get_peft_model
from peft.config import PromptLearningConfig
from torch import nn
from transformers import PreTrainedModel
from transformers.pytorch_utils import Conv1D

from relora.config import Config
from relora.methods.targets import OUTPUT_PROJECTIONS
from relora.restart import ADAPTER
from relora.seeds import derive_seed
from relora.util.errors import UserError, did_you_mean

TUNERS = {kind.value.lower(): options for kind, options in PEFT_TYPE_TO_CONFIG_MAPPING.items()}
TUNERS["bone"] = TUNERS["miss"]  # MiSS is Bone's successor in PEFT
del TUNERS["lora"]
SKIP_MODULES = ("loha", "lokr")  # methods whose dropout may skip a layer's whole adapter
SEED_OPTION = re.compile("(^|_)(seed|prng_key)$")

# The trainer sets these, from its own flags.
_RESERVED = (
    *("target_modules", "exclude_modules", "modules_to_save", "layers_to_transform"),
    *("layers_pattern", "target_parameters", "bias", "fan_in_fan_out", "total_step"),
    *(field.name for field in dataclasses.fields(PeftConfig)),
)


def tuner_config(model: PreTrainedModel, adapted: list[str], config: Config) -> PeftConfig:
    kind = TUNERS[config.method]
    fields = {field.name: field for field in dataclasses.fields(kind) if field.init}
    if issubclass(kind, PromptLearningConfig):
        raise UserError(_unmergeable(config, "it adds virtual tokens and changes no weight"))
    if "target_modules" not in fields or config.method in ("adaption_prompt", "poly", "xlora"):
        raise UserError(_unmergeable(config, "it does not update individual layers"))

    layers = [model.get_submodule(name) for name in adapted]
    shapes = [layer.weight.shape for layer in layers]
    steps = (config.max_steps or 10**6) - config.warm_start_steps
    feedforward = [
        name for name in adapted if re.search(rf"(mlp|ffn)\.({OUTPUT_PROJECTIONS})$|fc2$", name)
    ]
    defaults = {
        "target_modules": adapted,
        "fan_in_fan_out": any(isinstance(layer, Conv1D) for layer in layers),
        # FourierFT
        "init_weights": True if config.method == "fourierft" else None,
        "n_frequency": min(1000, *(shape.numel() for shape in shapes)),
        # MiSS
        "r": min(64, *map(min, shapes)) if kind is TUNERS["miss"] else None,
        # IA3 scales the input of these, and the output of the rest.
        "feedforward_modules": feedforward,
        # AdaLoRA
        **{"total_step": steps, "tinit": steps // 10, "tfinal": max(1, steps // 5)},
    }
    # Derive the tuner's seeds, such as VeRA's projection_prng_key, from --seed.
    seeds = [name for name in fields if SEED_OPTION.search(name)]
    defaults |= dict.fromkeys(seeds, derive_seed("tuner", config.seed) % 2**31)
    options = {name: v for name, v in defaults.items() if name in fields and v is not None}
    options |= _user_options(config, {name: field.default for name, field in fields.items()})
    try:
        tuner = kind(**options)
        with torch.random.fork_rng(devices=[]):
            _try_on_one_layer(tuner, layers[0], config)
    except UserError:
        raise
    except Exception as error:  # each tuner checks its options in its own way
        raise UserError(
            f"--method {config.method} does not work with these layers and --tuner_options: {error}"
        ) from error
    return tuner


def _user_options(config: Config, defaults: dict[str, Any]) -> dict[str, Any]:
    known = [name for name in defaults if name not in _RESERVED]
    options = {}
    for entry in config.tuner_options or []:
        name, equals, text = entry.partition("=")
        if not equals or name not in known:
            raise UserError(
                f"--tuner_options {entry} is not NAME=VALUE for an option of {config.method}."
                f"{did_you_mean(name, known)} It has: {', '.join(known)}."
            )
        kind = type(defaults[name])
        try:
            value = float(text) if kind is float else yaml.safe_load(text)
        except (ValueError, yaml.YAMLError):
            value = text
        if kind in (int, float) and type(value) not in (int, float):
            raise UserError(f"--tuner_options {name} must be a number, not {text!r}.")
        if kind is int and type(value) is not int:
            raise UserError(f"--tuner_options {name} must be a whole number, with no dot: {text}.")
        options[name] = value
    return options


@torch.no_grad()
def _try_on_one_layer(tuner: PeftConfig, like: Any, config: Config) -> None:
    """Check on a dummy layer that the tuner starts as the identity and can be merged."""
    torch.manual_seed(0)
    sides = like.weight.shape[::-1]
    layer = Conv1D(*sides) if isinstance(like, Conv1D) else nn.Linear(*sides)
    if like.bias is None:
        layer.bias = None
    # Where BOFT's CUDA kernel builds, PEFT uses it whatever the tensors' device.
    layer.to("cuda" if torch.cuda.is_available() else "cpu")
    inputs = sides[1] if isinstance(like, Conv1D) else sides[0]
    x = torch.randn(2, 3, inputs, device=layer.weight.device)
    weight, plain_output = layer.weight.clone(), layer(x)
    trial = copy.deepcopy(tuner)
    trial.target_modules = "layer"
    with warnings.catch_warnings(action="ignore"):
        tuned = get_peft_model(nn.ModuleDict({"layer": layer}), trial).eval().base_model.model.layer
        if not torch.equal(layer.weight, weight):
            raise UserError(f"--method {config.method} is unsupported: its init changes the base.")
        if not torch.allclose(tuned(x), plain_output, atol=1e-3):
            raise UserError(
                f"--method {config.method} would not start as the identity with these "
                "--tuner_options, so it would begin from a damaged model."
            )
        for parameter in tuned.parameters():
            if parameter.requires_grad:
                parameter += 0.01 * torch.randn_like(parameter)
        tuned_output = tuned(x)
        try:
            tuned.merge()
        except NotImplementedError as error:
            raise UserError(_unmergeable(config, "PEFT has no merge for it")) from error
    if (layer(x) - tuned_output).norm() > 0.1 * (plain_output - tuned_output).norm():
        raise UserError(_unmergeable(config, "PEFT's merge leaves the update out of the weight"))


def _unmergeable(config: Config, reason: str) -> str:
    return f"--method {config.method} cannot be merged into a plain model: {reason}."


def is_adalora(wrapper: PeftModel | None) -> bool:
    return wrapper is not None and wrapper.peft_type == "ADALORA"


def orthogonality_penalty(wrapper: PeftModel) -> torch.Tensor:
    """Return AdaLoRA's extra loss, which keeps its factors near orthonormal, as in an SVD."""
    layers = [module for module in wrapper.modules() if hasattr(module, "lora_E")]
    sides = [side for m in layers for side in (m.lora_A[ADAPTER], m.lora_B[ADAPTER].T)]
    with torch.autocast(sides[0].device.type, enabled=False):
        errors = [(s @ s.T - torch.eye(len(s), device=s.device)).norm() for s in sides]
    return wrapper.active_peft_config.orth_reg_weight * torch.stack(errors).mean()


_IMPORTANCE = ("ipt", "exp_avg_ipt", "exp_avg_unc")


def tuner_state(wrapper: PeftModel, own: dict[str, torch.Tensor]) -> dict[str, torch.Tensor]:
    """Return the state to save: the tuner's tensors `own`, plus AdaLoRA's scores and masks."""
    state = {f"model/{name}": tensor for name, tensor in own.items()}
    if is_adalora(wrapper):
        allocator, kept = wrapper.base_model.rankallocator, wrapper.active_peft_config.rank_pattern
        for part in _IMPORTANCE:
            state |= {f"{part}/{name}": value for name, value in getattr(allocator, part).items()}
        state |= {f"kept/{name}": torch.tensor(mask) for name, mask in (kept or {}).items()}
    return state


def load_tuner_state(
    wrapper: PeftModel, own: dict[str, torch.Tensor], saved: dict[str, torch.Tensor]
) -> None:
    for name, tensor in own.items():
        tensor.data.copy_(saved[f"model/{name}"])
    for key, value in saved.items():
        part, _, name = key.partition("/")
        if part in _IMPORTANCE:
            scores = getattr(wrapper.base_model.rankallocator, part)
            scores[name] = value.to(own[name].device, copy=True)
        elif part == "kept":
            options = wrapper.active_peft_config
            options.rank_pattern = (options.rank_pattern or {}) | {name: value.tolist()}
