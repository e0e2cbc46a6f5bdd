"""Loading a saved adapter: one that a run starts from, or the one in its own checkpoint."""

import torch
from transformers import PreTrainedModel

from relora.formats.adapter import Adapter
from relora.formats.layout import layout_of
from relora.formats.peft import init_changes_base, read_peft
from relora.formats.peft_experts import name_parameters
from relora.formats.saved_model import SavedModel
from relora.formats.torchtune import may_be_reordered, order_magnitudes
from relora.formats.transformers_model import LoadedModel, tied_weights, untie
from relora.formats.vocabulary import token_layers
from relora.formats.weight_files import map_weights
from relora.merge.with_peft import merge_into
from relora.methods.targets import takes_adapter
from relora.methods.tuners import TUNERS
from relora.run.plan import Phase, Plan
from relora.util.errors import UserError
from relora.util.hub import model_folder, read_json

Rows = dict[str, dict[int, torch.Tensor]]  # by layer and token


def read_adapter(source: SavedModel | None, plan: Plan) -> Adapter:
    if source is None or source.adapter is None:
        return Adapter()
    saved = read_peft(source.adapter)
    if saved.config.get("target_parameters"):
        saved = name_parameters(saved, layout_of(plan.empty_model, {}, {}))
    if may_be_reordered(saved):
        base = model_folder(source.base)
        stored, config = map_weights(base), read_json(base / "config.json")
        order_magnitudes(saved, layout_of(plan.empty_model, config, stored), stored)
    return saved


def why_no_cycle(saved: Adapter, plan: Plan, phase: Phase) -> str | None:
    """Why the saved adapter cannot count as the new run's first cycle, or None if it can."""
    config, method, layers = plan.config, phase.method, dict(plan.empty_model.named_modules())
    if saved.not_plain:
        return f"it has {saved.not_plain}"
    if method.grow or (method.adapters and config.method in TUNERS):
        return f"--method {config.method} is not LoRA"
    for name, update in saved.updates.items():
        if update.A.ndim > 2 or (name in layers and not takes_adapter(layers[name])):
            return f"{name} is neither a linear layer nor an embedding"
        if update.bias is not None and getattr(layers.get(name), "bias", None) is None:
            return f"it gives {name} a bias, which the base lacks"
        is_growing = (plan.new_tokens.grown_to or 0) > plan.new_tokens.saved_rows
        if is_growing and name in token_layers(plan.empty_model):
            return f"it adapts {name}, which the new tokens make longer"
    continues_dora = bool(method.adapters and config.use_dora)
    if not continues_dora and saved.config.get("use_dora"):
        return "it is DoRA, and this run has no --use_dora"
    adapted = method.select(plan.empty_model, config).adapted if continues_dora else saved.updates
    if missed := saved.updates.keys() - adapted:
        return f"with --use_dora, --target_modules must include its {min(missed)}"
    return None


def merged_by_peft(model: PreTrainedModel, saved: Adapter) -> PreTrainedModel:
    if init_changes_base(saved.config):
        raise cannot_start(saved, f"the init {saved.config['init_lora_weights']} changed its base")
    for tensor in model.state_dict(keep_vars=True).values():  # mapped tensors are read-only
        tensor.data = tensor.data.to(
            torch.float32 if tensor.is_floating_point() else None, copy=True
        )
    try:
        model = merge_into(model, saved)
    except UserError as error:
        raise cannot_start(saved, f"PEFT cannot merge it ({str(error)[:200]})") from error
    for pair in tied_weights(model).items():
        if not torch.equal(*map(model.get_parameter, pair)):
            untie(model)
    model.tie_weights()
    return model


def replace_tensors(loaded: LoadedModel, saved: Adapter) -> dict[str, torch.Tensor]:
    """Put the adapter's fully saved tensors and LoRA biases into the model, and return them."""
    model = loaded.model
    current = model.state_dict()
    shapes = {name: tuple(tensor.shape) for name, tensor in current.items()}
    # Skip the tensors of a tuner other than LoRA. They are loaded from its state in the checkpoint.
    tensors = {k: v for k, v in saved.tensors.items() if k in shapes or not saved.not_plain}
    for name, tensor in tensors.items():
        if shapes.get(name) != tuple(tensor.shape):
            raise cannot_start(saved, f"the base has no {name} of shape {tuple(tensor.shape)}")
    for module, update in saved.updates.items():
        shape = tuple(size // (update.experts or 1) for size in (len(update.B), update.A.shape[-1]))
        found = shapes[module][1:] if update.experts else shapes.get(f"{module}.weight")
        if found not in (shape, shape[::-1]):
            raise cannot_start(saved, f"the base has no layer {module} of shape {shape}")
        if update.bias is not None:
            bias = tensors.get(f"{module}.bias", current[f"{module}.bias"])
            tensors[f"{module}.bias"] = bias.float() + update.scale * update.bias.float()
    for pair in tied_weights(model).items():
        ends = [tensors[name] for name in pair if name in tensors]
        if len(ends) == 1 or (ends and not torch.equal(*ends)):
            untie(model)
    current = model.state_dict(keep_vars=True)
    for name, tensor in tensors.items():
        current[name].data = tensor
        loaded.unread_experts.pop(current[name], None)
    return tensors


def check_rows_fit(model: PreTrainedModel, saved: Adapter) -> None:
    parameters = dict(model.named_parameters(remove_duplicate=False))
    for layer, own in saved.token_rows.items():
        matrix = parameters.get(f"{layer}.weight", torch.empty(0))
        if any(token >= len(matrix) or row.shape != matrix.shape[1:] for token, row in own.items()):
            raise cannot_start(saved, f"the base has no rows in {layer} for its trained tokens")


def cannot_start(saved: Adapter, reason: str) -> UserError:
    return UserError(
        f"cannot start from the adapter in {saved.peft_folder}: {reason}. "
        "Merge it with merge_lora.py, and start from the result."
    )
