"""The table of training methods, and the code that applies one to a model."""

import copy
import warnings
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

from peft import PeftConfig, PeftModel, get_peft_model
from peft.utils.constants import DUMMY_TARGET_MODULES
from transformers import PreTrainedModel

from relora.config import Config
from relora.formats.transformers_model import LoadedModel, tied_weights, untie
from relora.methods.llamapro import expand, select_new_blocks
from relora.methods.lora import lora_config, select_lora
from relora.methods.targets import Selection, select_adapted, select_projected, select_unfrozen
from relora.methods.tuners import TUNERS, tuner_config
from relora.restart import ADAPTER
from relora.util.errors import UserError, did_you_mean
from relora.weights.experts import Stack, StackLora, make_stacks, stack_names
from relora.weights.placement import Storage


@dataclass(frozen=True)
class Method:
    select: Callable[[PreTrainedModel, Config], Selection]
    options: tuple[str, ...] = ()  # options that this method uses and others may ignore
    adapters: Callable[[PreTrainedModel, list[str], Config], PeftConfig] | None = None
    restarts: bool = False
    grow: Callable[[LoadedModel, Config], LoadedModel] | None = None
    shards: bool = True  # whether it works under FSDP
    # whether it keeps the warm start's optimizer, and skips re-warmup
    keeps_optimizer: bool = False


_ADAPTERS = ("target_modules", "exclude_modules", "modules_to_save", "lora_learning_rate")
_LORA = (
    *_ADAPTERS,
    *("lora_r", "lora_alpha", "lora_dropout", "rank_pattern", "alpha_pattern", "use_rslora"),
    *("use_dora", "lora_plus_ratio", "train_bias", "lora_init", "gradient_batch_size"),
    "lora_embedding_learning_rate",
)
_RESTARTS = (
    "relora_steps",
    "relora_anneal_steps",
    "restart_init",
    "optimizer_reset",
    "prune_ratio",
)
_GALORE = ("target_modules", "galore_rank", "galore_update_steps", "galore_scale")

METHODS = {
    "relora": Method(select_lora, (*_LORA, *_RESTARTS), lora_config, restarts=True),
    "lora": Method(select_lora, _LORA, lora_config),
    "full": Method(
        select_unfrozen,
        ("freeze_modules", "freeze_layers", "trainable_modules"),
        keeps_optimizer=True,
    ),
    "galore": Method(select_projected, _GALORE, shards=False),
    "llamapro": Method(select_new_blocks, ("llamapro_blocks",), grow=expand),
    **dict.fromkeys(
        TUNERS, Method(select_adapted, (*_ADAPTERS, "tuner_options"), tuner_config, shards=False)
    ),
}
FULL_RANK = Method(lambda model, _: select_unfrozen(model, Config()), keeps_optimizer=True)
EVALUATION = Method(lambda model, config: Selection([], set()))


def method_named(name: str) -> Method:
    if name not in METHODS:
        raise UserError(
            f"unknown --method {name}.{did_you_mean(name, METHODS)} Choose relora, lora, full, "
            "galore, llamapro or the name of a PEFT tuner, such as vera or ia3."
        )
    return METHODS[name]


def storage_of(config: Config, method: Method, optim: str) -> Storage:
    """Adapters are always float32, since they are small and their updates are merged exactly."""
    # FSDP needs one dtype for all trained parameters of a block, and norms are always float32.
    trains_in_dtype = optim == "stateless" and not (method.adapters or config.fsdp)
    return Storage(str(config.dtype), config.quantize, config.double_quantization, trains_in_dtype)


def ignored_options(config: Config) -> list[str]:
    """The options that can have no effect, given the method and the other options."""
    method = method_named(config.method)
    known = dict.fromkeys(option for other in METHODS.values() for option in other.options)
    ignored = [option for option in known if option not in method.options]
    warms_up_again = config.warm_start_steps and not method.keeps_optimizer
    if warms_up_again and config.relora_warmup_steps is None and not method.restarts:
        ignored.remove("relora_steps")  # it sets the default length of that warm-up
    optimizers = config.optimizers
    conditions = {
        "prune_ratio": config.optimizer_reset in ("magnitude", "random"),
        "relora_warmup_steps": method.restarts or warms_up_again,
        "new_schedule_after_warm_start": warms_up_again and not config.schedule_span,
        "relora_anneal_steps": not config.schedule_span,
        "gradient_batch_size": config.lora_init == "lora_ga"
        or (method.restarts and config.restart_init == "gradient"),
        "decay_steps": config.lr_scheduler_type == "warmup_stable_decay",
        "min_lr_ratio": config.lr_scheduler_type != "constant",
        "warm_start_optim": config.warm_start_steps > 0,
        "momentum": any("adamw" not in name and name != "stateless" for name in optimizers),
        **dict.fromkeys(["adam_beta1", "adam_beta2", "adam_epsilon"], optimizers != ["sgd"]),
    }
    return list(dict.fromkeys(ignored + [name for name, used in conditions.items() if not used]))


def untie_adapted(model: PreTrainedModel, adapted: list[str]) -> None:
    """Untie the head and embedding if either is adapted, since an adapter changes only one."""
    ties = tied_weights(model)
    if {f"{name}.weight" for name in adapted} & {*ties, *ties.values()}:
        untie(model)


def separate_experts(
    model: PreTrainedModel, selection: Selection, config: Config, inherited: Iterable[str] = ()
) -> None:
    """Turn the fused expert tensors that will be adapted or quantized into `Stack` layers."""
    quantized = set(stack_names(model)) - selection.trained if config.quantize else ()
    make_stacks(model, [*selection.adapted, *inherited, *quantized])


def make_trainable(
    model: PreTrainedModel, method: Method, selection: Selection, config: Config
) -> PeftModel | None:
    """Add the adapters to `model`. Freeze everything except them and `selection.trained`."""
    trained = [model.get_parameter(name) for name in selection.trained]
    model.requires_grad_(False)
    wrapper = _add_adapters(model, method, selection.adapted, config) if method.adapters else None
    for parameter in trained:
        parameter.requires_grad_(True)
    return wrapper


def _add_adapters(model: PreTrainedModel, method: Any, adapted: list[str], config: Config) -> Any:
    stacks = [name for name in adapted if isinstance(model.get_submodule(name), Stack)]
    if stacks and method.adapters is not lora_config:
        raise UserError(f"--method {config.method} cannot adapt fused experts. Use relora or lora.")
    adapters = method.adapters(model, adapted, config)
    # Use a regex: given a list, PEFT also matches every longer name that ends with an entry.
    patterns = [name.replace(".", r"\.") for name in adapted if name not in stacks]
    adapters.target_modules = "|".join(patterns) or DUMMY_TARGET_MODULES
    try:
        with warnings.catch_warnings(), _targets_as_given(model):
            warnings.filterwarnings("ignore", ".*(fan_in_fan_out|tie_word_embeddings)")
            wrapper = get_peft_model(model, adapters)
    except (ValueError, TypeError, NotImplementedError) as error:
        raise UserError(f"--method {config.method} does not fit this model: {error}") from error
    for name in stacks:
        model.set_submodule(name, StackLora(model.get_submodule(name), name, adapters, ADAPTER))
    return wrapper


@contextmanager
def _targets_as_given(model: PreTrainedModel) -> Iterator[None]:
    """Hide an MoE model's type from PEFT, which may cut each target down to its last component."""
    own = model.config
    if any("xpert" in type(module).__name__ for module in model.modules()):
        model.config = copy.copy(own)
        model.config.model_type = "custom"
    try:
        yield
    finally:
        model.config = own
