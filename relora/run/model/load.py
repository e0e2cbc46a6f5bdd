"""From files to a model that is ready to train. A fresh start and a resume take the same path."""

import shutil
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch
from accelerate import Accelerator
from accelerate.utils import release_memory
from transformers import PreTrainedModel

from relora.distributed.mesh import fsdp_sharding
from relora.distributed.processes import on_main
from relora.formats.adapter import Adapter
from relora.formats.base_files import written_config
from relora.formats.saved_model import SavedModel
from relora.formats.transformers_model import (
    LoadedModel,
    load_model,
    random_model,
    tied_weights,
)
from relora.formats.vocabulary import grow_vocabulary
from relora.loss import set_router_weight
from relora.methods.table import (
    EVALUATION,
    make_trainable,
    separate_experts,
    storage_of,
    untie_adapted,
)
from relora.methods.targets import Selection
from relora.methods.tokens import add_token_rows
from relora.optim import release_paged_state
from relora.restart import (
    ADAPTER,
    factors,
    is_transposed,
    live_rank,
    lora_layers,
    magnitude,
    reinit,
)
from relora.run.checkpoint.old_formats import with_saved_seeds, with_saved_targets
from relora.run.checkpoint.state import (
    read_cycle_ranks,
    read_dense_history,
    read_frozen_factors,
    read_reserved_ranks,
    read_trained_tokens,
)
from relora.run.checkpoint.write_weights import write_random_model
from relora.run.model.frozen_ranks import frozen_rank, merges_left, warn_if_approximated
from relora.run.model.new_token_embeddings import (
    TrainedRows,
    replace_rows,
    rows_to_train,
    saved_in_full,
    start_new_tokens,
    with_tied_head,
)
from relora.run.model.start_from_adapter import (
    Rows,
    cannot_start,
    check_rows_fit,
    merged_by_peft,
    read_adapter,
    replace_tensors,
    why_no_cycle,
)
from relora.run.model.vocabulary import token_names
from relora.run.plan import Phase, Plan
from relora.seeds import derive_seed, generator_for
from relora.sharded import assign
from relora.util.errors import UserError, explain_out_of_memory
from relora.util.files import temporary_name
from relora.util.hub import model_folder
from relora.util.terminal import say
from relora.weights.exact import ExactWeights
from relora.weights.placement import place, quantized_layers
from relora.weights.token_rows import token_rows


@dataclass
class Choices:
    """What is decided while the weights are memory-mapped, before any is copied to the device."""

    loaded: LoadedModel
    saved: Adapter  # the part of the starting or resumed adapter that is yet to be applied
    replaced: dict[str, torch.Tensor]  # the model's tensors that this adapter replaces whole
    inherited_rows: Rows
    selection: Selection
    trained_rows: TrainedRows


@explain_out_of_memory("loading the model")
def load_weights(
    plan: Plan, phase: Phase, source: SavedModel | None, resuming: bool, accelerator: Accelerator
) -> tuple[ExactWeights, Selection]:
    """Load the model, add its adapters, put it on the device and merge the saved cycles.

    When `resuming`, `source` is a checkpoint of this phase, whose adapter ends with the A and B
    that were being trained.
    """
    config, method, device = plan.config, phase.method, accelerator.device
    saved = read_adapter(source, plan)
    must_merge = bool(reason_to_merge(saved, plan, phase, source, resuming))
    read_experts = must_merge or bool(method.grow)
    loaded = _load_base(plan, source, accelerator, read_experts, saved.model_config)
    choices = choose_what_trains(loaded, saved, plan, phase, source, resuming, must_merge)
    loaded, saved, selection = choices.loaded, choices.saved, choices.selection
    model, trained_rows = loaded.model, choices.trained_rows
    if resuming:
        keep_cycles = bool(source and source.fingerprint)
    else:
        keep_cycles = _can_keep_cycles(phase, source) and not must_merge
    if resuming and saved.peft_folder:
        config = with_saved_seeds(config, saved.config)

    merge_device = torch.device("cpu") if config.merge_on_cpu else device
    weights = ExactWeights(model, loaded.base_files, keep_cycles, merge_device)
    weights.replaced, weights.rounding = choices.replaced, config.rounding or "nearest"
    kept_apart = {name for layers in trained_rows for name in layers}
    replace_rows(weights, choices.inherited_rows, kept_apart)
    if keep_cycles:
        weights.replaced |= saved_in_full(model, plan, weights.replaced, trained_rows)
    torch.manual_seed(derive_seed("adapters", config.seed))
    weights.wrapper = make_trainable(model, method, selection, config)
    weights.first_scales = {n: layer.scaling[ADAPTER] for n, layer in lora_layers(model).items()}
    for layers, own in trained_rows.items():
        add_token_rows(model, list(layers), own)
    sharding = fsdp_sharding(model, config) if config.fsdp else None
    storage = storage_of(config, method, phase.optim)
    if resuming and saved.peft_folder:
        weights.frozen = read_frozen_factors(saved.peft_folder)
    reserved = {
        module: _reserved_rank(weights, saved, plan, resuming, module)
        for module in quantized_layers(model, storage)
    }
    if not resuming:
        warn_if_approximated(saved, reserved)
    elif saved.peft_folder and plan.saved_max_steps == config.max_steps:
        reserved |= read_reserved_ranks(saved.peft_folder)  # a fork may restart off schedule
    weights.reserved_ranks = reserved
    place(weights, storage, device, sharding, loaded.unread_experts, reserved)
    for own_rows in set(token_rows(model).values()):
        own_rows.connect(model)
    if not _base_is_permanent(source) and not config.eval_only:
        weights.release_files()
    if source is None and config.fsdp:
        accelerator.wait_for_everyone()
        on_main(accelerator, lambda: shutil.rmtree(_initial_folder(plan), ignore_errors=True))

    for name, layer in lora_layers(model).items():
        reinit(layer, generator_for("init", config.seed, phase.start, name))
    _apply_saved_adapter(weights, saved, resuming)
    _start_magnitudes(weights, saved, config.uses_fp16)
    return weights, selection


def free_device_memory(accelerator: Accelerator) -> None:
    """Free a model that is no longer referred to, before the next one loads."""
    release_paged_state()
    accelerator.free_memory()
    release_memory()  # Accelerate collects garbage before it drops its own reference to the model


def reason_to_merge(
    saved: Adapter, plan: Plan, phase: Phase, source: SavedModel | None, resuming: bool
) -> str | None:
    """Why the starting adapter must be merged into its base before training, or None."""
    obstacle = why_no_cycle(saved, plan, phase) if saved.peft_folder and not resuming else None
    if obstacle and _can_keep_cycles(phase, source) and not plan.config.adapter_rank:
        raise cannot_start(saved, f"one adapter/ cannot hold both it and this run: {obstacle}")
    return obstacle


def choose_what_trains(
    loaded: LoadedModel,
    saved: Adapter,
    plan: Plan,
    phase: Phase,
    source: SavedModel | None,
    resuming: bool,
    must_merge: bool = False,
) -> Choices:
    """Give the model its final shape, and select what is trained. A dry run calls this too."""
    config, method = plan.config, phase.method
    grow_vocabulary(loaded.model, plan.new_tokens.saved_rows)
    check_rows_fit(loaded.model, saved)
    inherited_rows = with_tied_head(loaded.model, saved.token_rows)
    if must_merge:
        loaded.model, saved = merged_by_peft(loaded.model, saved), Adapter()
    if method.grow and not resuming:
        loaded = method.grow(loaded, config)

    model, replaced = loaded.model, replace_tensors(loaded, saved)
    if source is plan.source:  # a warm start has already trained the new tokens
        start_new_tokens(model, plan)
    if config.router_aux_loss_coef is not None:
        # This applies to training only. The exports keep the base model's own setting.
        exported = loaded.base_files.config_of(model)
        set_router_weight(model, config.router_aux_loss_coef)
        loaded.base_files = replace(
            loaded.base_files, config=exported, as_loaded=written_config(model)
        )
    selection = method.select(model, config)
    if resuming and saved.peft_folder:
        selection = with_saved_targets(selection, model, saved.peft_folder)
    untie_adapted(model, [*selection.adapted, *saved.updates])
    separate_experts(model, selection, config, saved.updates)
    trained_rows = {}
    if method is not EVALUATION:
        say_if_untied(model, plan)
        recorded = read_trained_tokens(source) if source and resuming else None
        trained_rows = rows_to_train(model, plan, selection, saved, inherited_rows, recorded)
    for layers, rows in trained_rows.items():
        say(f"token rows trained in {' and '.join(layers)}: {token_names(plan.tokenizer, rows)}")
    return Choices(loaded, saved, replaced, inherited_rows, selection, trained_rows)


def say_if_untied(model: PreTrainedModel, plan: Plan) -> None:
    if tied_weights(plan.empty_model) and not tied_weights(model):
        say("the head and the embedding are untied, since an adapter changes them differently")


def _base_is_permanent(source: SavedModel | None) -> bool:
    """False for a random init, or weights in a checkpoint, which --save_total_limit may delete."""
    return source is not None and not source.is_dense


def _can_keep_cycles(phase: Phase, source: SavedModel | None) -> bool:
    return bool(phase.method.adapters and _base_is_permanent(source) and not phase.start)


def _load_base(
    plan: Plan,
    source: SavedModel | None,
    accelerator: Accelerator,
    read_experts: bool,
    changes: dict[str, Any],
) -> LoadedModel:
    config = plan.config
    if source:
        return load_model(
            model_folder(source.base), config.trust_remote_code, read_experts, changes
        )
    if not config.fsdp:
        return LoadedModel(random_model(plan.empty_model, config.seed), plan.base_files)
    folder = _initial_folder(plan)  # go through files, so that no rank holds the whole model
    on_main(
        accelerator,
        lambda: write_random_model(plan.empty_model, plan.base_files, config.seed, folder),
    )
    return load_model(folder, config.trust_remote_code, read_experts)


def _initial_folder(plan: Plan) -> Path:
    return temporary_name(Path(plan.config.output_dir or ".") / "initial", tag="0" * 8)


def _reserved_rank(
    weights: ExactWeights, saved: Adapter, plan: Plan, resuming: bool, module: str
) -> int:
    """The rank for a quantized layer's frozen factors: those loaded, plus the merges to come."""
    layer = weights.model.get_submodule(module)
    held = len(saved.updates[module].A) if module in saved.updates else 0
    if module in weights.frozen:
        held = len(weights.frozen[module][0])
    elif resuming:
        held = max(0, held - live_rank(layer))
    restarts_done = plan.checkpoint.manifest.restarts if plan.checkpoint and resuming else None
    return frozen_rank(layer, plan.config, held, merges_left(plan.config, restarts_done))


def _apply_saved_adapter(weights: ExactWeights, saved: Adapter, resuming: bool) -> None:
    """Merge the saved cycles. When resuming, the last A and B go into the trainable adapter."""
    live, restored = lora_layers(weights.model), dict(weights.frozen)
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
        # A layer with saved frozen factors is quantized again from those, below.
        merge = weights.add_to_exact if module in restored else weights.merge
        merge(module, a, b, ranks.get(module))
    for module, (a, b) in restored.items():
        weights.requantize(module, a, b)


def _start_magnitudes(weights: ExactWeights, saved: Adapter, uses_fp16: bool) -> None:
    """Set DoRA's magnitudes to the saved ones, or to the weight's norms, which change nothing."""
    with_zero_rows = []
    for module, layer in lora_layers(weights.model).items():
        if (norms := magnitude(layer)) is None:
            continue
        start = saved.updates[module].magnitude if module in saved.updates else None
        if start is None:
            weight = weights.tensor(f"{module}.weight", with_adapter=False)
            rows = weight.T if is_transposed(layer) else weight
            start = torch.linalg.vector_norm(rows, dim=1)
            if not start.all() or (uses_fp16 and not rows.half().any(dim=1).all()):
                with_zero_rows.append(module)
        assign(norms, start)
    if with_zero_rows:
        raise UserError(
            "DoRA divides each row of a weight by its norm, and some rows are zero. Leave out "
            f"--use_dora, or add --exclude_modules {' '.join(with_zero_rows)}"
        )
