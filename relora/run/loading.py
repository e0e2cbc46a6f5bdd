"""From files to a model that is ready to train. A fresh start and a resume take the same path."""

import shutil
from pathlib import Path

import torch
from accelerate import Accelerator
from transformers import PreTrainedModel

from relora.adapters.layout import layout_of
from relora.adapters.peft_format import init_changes_base, read_peft
from relora.adapters.plain import Adapter
from relora.adapters.stacks import name_parameters
from relora.adapters.with_peft import merge_into
from relora.distributed import on_main, sharder
from relora.errors import UserError, explain_out_of_memory
from relora.export import write_random_model
from relora.files import temporary_name
from relora.hub import model_folder
from relora.methods.table import make_trainable, separate_experts, untie_adapted
from relora.methods.targets import Selection, takes_adapter
from relora.methods.tuners import TUNERS
from relora.model import load_model, random_model, tied_weights, untie
from relora.restart import factors, lora_layers, magnitude, reinit
from relora.run.checkpoint import read_cycle_ranks, read_dense_history
from relora.run.plan import Phase, Plan
from relora.saved import SavedModel
from relora.seeds import derive_seed, generator_for
from relora.sharded import assign
from relora.weights.exact import ExactWeights
from relora.weights.placement import place


@explain_out_of_memory("loading the model")
def load_weights(
    plan: Plan, phase: Phase, source: SavedModel | None, resuming: bool, accelerator: Accelerator
) -> tuple[ExactWeights, Selection]:
    """When `resuming`, `source` is a checkpoint of this phase, and ends with its live adapters."""
    config, method, device = plan.config, phase.method, accelerator.device
    saved = read_peft(source.adapter) if source and source.adapter else Adapter()
    has_adapter = saved.peft_folder is not None
    if saved.config.get("target_parameters"):
        saved = name_parameters(saved, layout_of(plan.empty_model, {}, {}))
    needs_peft = has_adapter and not resuming and not _can_be_a_cycle(saved, plan, phase)
    model = _load_base(plan, source, accelerator, read_experts=bool(needs_peft or method.grow))
    # A checkpoint's own weights may be retired, so no later checkpoint can refer to them.
    base_lasts = source is not None and not source.is_dense
    keep_cycles = bool(method.adapters and base_lasts and not phase.start)
    if resuming:
        keep_cycles = bool(source and source.fingerprint)
    elif needs_peft:
        model, saved, keep_cycles = _merged_by_peft(model, saved), Adapter(), False
    if method.grow and not resuming:
        model = method.grow(model, config)

    replaced = _replace_tensors(model, saved)
    selection = method.select(model, config)
    untie_adapted(model, [*selection.adapted, *saved.updates])
    separate_experts(model, selection, config, saved.updates)
    weights = ExactWeights(
        model, keep_cycles, torch.device("cpu") if config.merge_on_cpu else device
    )
    weights.replaced, weights.rounding = replaced, config.rounding or "nearest"
    torch.manual_seed(derive_seed("adapters", config.seed))
    weights.wrapper = make_trainable(model, method, selection, config)
    is_bf16 = (config.mixed_precision, config.dtype) == ("bf16", "bfloat16")
    gather_as = torch.bfloat16 if is_bf16 else None
    shard = sharder(accelerator, config.fsdp_within_node, gather_as) if config.fsdp else None
    place(weights, config, device, shard)
    if not base_lasts and not config.eval_only:
        weights.release_files()
    if source is None and config.fsdp:
        accelerator.wait_for_everyone()
        on_main(accelerator, lambda: shutil.rmtree(_initial_folder(plan), ignore_errors=True))

    for name, layer in lora_layers(model).items():
        reinit(layer, generator_for("init", config.seed, phase.start, name))
    _replay(weights, saved, resuming)
    return weights, selection


def _load_base(
    plan: Plan, source: SavedModel | None, accelerator: Accelerator, read_experts: bool
) -> PreTrainedModel:
    config = plan.config
    if source:
        return load_model(model_folder(source.base), config.trust_remote_code, read_experts)
    if not config.fsdp:
        return random_model(plan.empty_model, config.seed)
    folder = _initial_folder(plan)  # no rank may hold the whole model, so it goes through a file
    on_main(accelerator, lambda: write_random_model(plan.empty_model, config.seed, folder))
    return load_model(folder, config.trust_remote_code, read_experts)


def _initial_folder(plan: Plan) -> Path:
    return temporary_name(Path(plan.config.output_dir or ".") / "initial", tag="0" * 8)


def _can_be_a_cycle(saved: Adapter, plan: Plan, phase: Phase) -> bool:
    """Plain LoRA can stand beside the new run's factors, as the first of its cycles."""
    updates = saved.updates.values()
    is_plain = not saved.not_plain and all(
        update.bias is None and update.magnitude is None and update.A.ndim == 2
        for update in updates
    )
    is_other_kind = phase.method.adapters and (plan.config.method in TUNERS or plan.config.use_dora)
    layers = dict(plan.empty_model.named_modules())
    is_on_layers = all(  # and not on a router's weight, say
        update.experts or name not in layers or takes_adapter(layers[name])
        for name, update in saved.updates.items()
    )
    return is_plain and is_on_layers and not (is_other_kind or phase.method.grow)


def _merged_by_peft(model: PreTrainedModel, saved: Adapter) -> PreTrainedModel:
    if init_changes_base(saved.config):
        raise _cannot_start(saved, f"the init {saved.config['init_lora_weights']} changed its base")
    ties = tied_weights(model)
    touched = [*saved.updates, *saved.tensors]
    if any(
        name.removesuffix(".weight") in key for name in {*ties, *ties.values()} for key in touched
    ):
        untie(model)
    for tensor in model.state_dict(keep_vars=True).values():  # mapped tensors are read-only
        tensor.data = tensor.data.to(
            torch.float32 if tensor.is_floating_point() else None, copy=True
        )
    try:
        model = merge_into(model, saved)
    except UserError as error:
        raise _cannot_start(saved, f"PEFT cannot merge it ({str(error)[:200]})") from error
    model.tie_weights()
    return model


def _replace_tensors(model: PreTrainedModel, saved: Adapter) -> dict[str, torch.Tensor]:
    shapes = {name: tuple(tensor.shape) for name, tensor in model.state_dict().items()}
    # A tuner's own tensors come from the checkpoint's exact copy of its state.
    tensors = {k: v for k, v in saved.tensors.items() if k in shapes or not saved.not_plain}
    for name, tensor in tensors.items():
        if shapes.get(name) != tuple(tensor.shape):
            raise _cannot_start(saved, f"the base has no {name} of shape {tuple(tensor.shape)}")
    for module, update in saved.updates.items():
        shape = tuple(size // (update.experts or 1) for size in (len(update.B), update.A.shape[-1]))
        found = shapes[module][1:] if update.experts else shapes.get(f"{module}.weight")
        if found not in (shape, shape[::-1]):
            raise _cannot_start(saved, f"the base has no layer {module} of shape {shape}")
    for pair in tied_weights(model).items():
        ends = [tensors[name] for name in pair if name in tensors]
        if len(ends) == 1 or (ends and not torch.equal(*ends)):
            untie(model)
    current = model.state_dict(keep_vars=True)
    for name, tensor in tensors.items():
        current[name].data = tensor
        getattr(model, "unread_experts", {}).pop(current[name], None)
    return tensors


def _replay(weights: ExactWeights, saved: Adapter, resuming: bool) -> None:
    """Merge the saved cycles. When resuming, the last is no cycle yet, but the live adapter."""
    live = lora_layers(weights.model)
    ranks = read_cycle_ranks(saved.peft_folder) if resuming and saved.peft_folder else {}
    dense = read_dense_history(saved.peft_folder) if resuming and saved.peft_folder else {}
    for module, update in saved.updates.items():
        a, b = update.A.float(), update.B.float()
        if f"{module}.weight" in dense:
            weights.load_dense(module, dense[f"{module}.weight"])
            a, b = dense[f"{module}.A"], dense[f"{module}.B"]
        if not resuming:
            b = b * (update.scale / weights.scale(module))
        elif module in live:
            live_a, live_b = factors(live[module])
            past = len(a) - len(live_a)
            assign(live_a, a[past:])
            assign(live_b, b[:, past:])
            a, b = a[:past], b[:, :past]
            if (norms := magnitude(live[module])) is not None and update.magnitude is not None:
                assign(norms, update.magnitude)
        weights.merge(module, a, b, ranks.get(module))


def _cannot_start(saved: Adapter, reason: str) -> UserError:
    return UserError(
        f"cannot start from the adapter in {saved.peft_folder}: {reason}. "
        "Merge it with merge_lora.py, and start from the result."
    )
