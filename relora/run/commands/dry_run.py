"""The part of --dry_run that previews model loading, with no download and no forward pass."""

import copy
from contextlib import suppress

from relora.formats.saved_model import SavedModel
from relora.formats.transformers_model import load_model, stored_dtype
from relora.methods.table import untie_adapted
from relora.methods.tokens import add_token_rows
from relora.run.model.load import choose_what_trains, reason_to_merge, say_if_untied
from relora.run.model.start_from_adapter import read_adapter
from relora.run.plan import Plan
from relora.util.errors import UserError
from relora.util.hub import model_folder, weight_files
from relora.util.terminal import say


def is_on_disk(source: SavedModel | None) -> bool:
    with suppress(UserError):
        return bool(source and weight_files(model_folder(source.base, weights=False)))
    return False


def rehearse_loading(plan: Plan) -> None:
    """Run the checks that loading would, and print those that need a real run.

    The weights are memory-mapped. The only matrices that are read are the embedding and the head.
    """
    config, source = plan.config, plan.source
    step = plan.checkpoint.manifest.step if plan.checkpoint else 0
    phase = plan.phases_left(step)[0]
    resuming = step > phase.start
    saved = read_adapter(source, plan)
    changes_base = reason_to_merge(saved, plan, phase, source, resuming) or phase.method.grow
    left = ["whether the model is causal, and whether every adapter gets a gradient"]
    if source and is_on_disk(source) and not changes_base:
        folder = model_folder(source.base, weights=False)
        dtype = stored_dtype(folder)  # one dtype, or a few float32 tensors would upcast the rest
        loaded = load_model(folder, config.trust_remote_code, False, saved.model_config, dtype)
        choices = choose_what_trains(loaded, saved, plan, phase, source, resuming)
        for layers, rows in choices.trained_rows.items():
            add_token_rows(choices.loaded.model, list(layers), rows)
    else:
        model = copy.deepcopy(plan.empty_model)
        untie_adapted(model, [*phase.method.select(model, config).adapted, *saved.updates])
        say_if_untied(model, plan)
        if source:
            left.insert(0, "the weights, and which token rows are trained")
    if plan.phases_left(step)[1:]:
        left.append("which token rows are trained after the warm start")
    say(f"not checked until the run starts: {'; '.join(left)}")
