"""Finding the parameter, such as fused experts, behind each `target_parameters` key of PEFT."""

from dataclasses import replace

from relora.formats.adapter import Adapter, Update
from relora.formats.layout import Layout
from relora.formats.peft import rank_and_scale
from relora.util.errors import UserError


def name_parameters(adapter: Adapter, layout: Layout) -> Adapter:
    """Return the adapter with updates keyed by what they change, without `target_parameters`."""
    if not adapter.config.get("target_parameters") or adapter.not_plain:
        return adapter
    targets = {module: _target(module, adapter, layout) for module in adapter.updates}
    stacks = {module: t for module, t in targets.items() if t and len(layout.shapes[t]) == 3}
    is_old = _is_old_layout(adapter, layout, stacks)
    updates = {}
    for module, update in adapter.updates.items():
        target = targets[module]
        rank, scale = rank_and_scale(adapter.config, target or module)  # patterns match that name
        experts = layout.shapes[stacks[module]][0] if module in stacks else 0
        if (len(update.A), update.B.shape[1]) != (rank * (experts or 1),) * 2:
            raise UserError(f"the rank of {module} differs from adapter_config.json. Correct it.")
        update = replace(update, scale=scale)
        if module in stacks:
            flip = is_old and stacks[module] not in layout.transposed
            updates[stacks[module]] = _by_rank(update, experts, flip)
        else:
            updates[(target or module).removesuffix(".weight")] = update
    config = {key: value for key, value in adapter.config.items() if key != "target_parameters"}
    return replace(adapter, updates=updates, config=config, is_amended=adapter.is_amended or is_old)


def _by_rank(update: Update, experts: int, flip: bool) -> Update:
    """Convert from PEFT's layout (A's rows: expert, rank; B's columns: rank, expert) to ours."""
    a = update.A.unflatten(0, (experts, -1))
    b = update.B.unflatten(1, (-1, experts)).permute(2, 0, 1)
    a, b = (b.mT, a.mT) if flip else (a, b)
    return replace(update, A=a.transpose(0, 1).flatten(1), B=b.flatten(0, 1), experts=experts)


def _is_old_layout(adapter: Adapter, layout: Layout, stacks: dict[str, str]) -> bool:
    """Whether PEFT before 0.19 saved this: it took all fused experts to be (experts, in, out).

    A non-square weight shows this by its factors' shapes. Otherwise the recorded version decides.
    """
    plain = {m: layout.shapes[name] for m, name in stacks.items() if name not in layout.transposed}
    for module, (_, rows, columns) in plain.items():
        if rows != columns:
            return len(adapter.updates[module].B) == columns
    version = str(adapter.config.get("peft_version") or "0.17")  # the first to record it was 0.18
    return bool(plain) and version.startswith(("0.17", "0.18"))


def _target(module: str, adapter: Adapter, layout: Layout) -> str | None:
    """Return the parameter that a key adapts, or None for an ordinary LoRA layer.

    PEFT's keys do not name it. Their `.base_layer` depth does: the first parameter is the deepest.
    """
    targets = adapter.config["target_parameters"]
    owner = module.replace(".base_layer", "")
    names = {(f"{owner}.{target.rpartition('.')[2]}", target) for target in targets}
    found = {layout.resolve(name) for name, target in names if f".{name}".endswith(f".{target}")}
    ordered = [name for name in layout.shapes if name in found] if found else []
    depth = module.count(".base_layer")
    return ordered[-1 - depth] if depth < len(ordered) else None
