"""The paper's rank analysis: the singular values of a run's total update."""

import math
import re
import statistics
import tempfile
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import torch
import transformers

from relora.analysis.history import History
from relora.formats.adapter import Adapter
from relora.formats.base_files import BaseFiles
from relora.formats.peft import read_peft
from relora.formats.run_folder import WARM_START, numbered_checkpoints, open_checkpoint
from relora.formats.saved_model import checkpoint_model, find_model
from relora.formats.transformers_model import build_empty_model, load_model, read_model_config
from relora.formats.weight_files import copied
from relora.methods.targets import decoder_blocks
from relora.run.checkpoint.write_weights import write_random_model
from relora.run.hub_commits import at_commit, model_name
from relora.util.errors import UserError
from relora.util.hub import model_folder

_MOST_CHECKPOINTS = 16
Spectra = dict[str, list[torch.Tensor]]  # by kind of layer, one tensor for each block


def update_spectra(run: History) -> Spectra:
    """Return the singular values of final/ minus the warm start (or the base or random init).

    Both models stay in their files, and one matrix at a time is read.
    """
    config, final = run.config, run.folder / "final"
    if not final.is_dir() or run.exported_step not in run.series("eval_loss"):  # or was extended
        raise UserError("it has no final/ yet.")
    if config.method == "llamapro":
        raise UserError("its new blocks have no weights to start from.")
    spectra = defaultdict(list)
    with _first_model(run) as start:
        first = start.state_dict()
        after = load_model(final, config.trust_remote_code).model
        for name, weight in after.state_dict().items():
            kind = re.search(r"\.\d+\.(.+?)(\.weight)?$", name)
            if not kind or weight.ndim != 2:
                continue
            if name not in first or first[name].shape != weight.shape:
                raise UserError(f"the model that it started from has no {name} of this shape.")
            if (update := copied(weight, dtype=torch.float32) - first[name]).any():
                spectra[kind[1]].append(torch.linalg.svdvals(update))
    return dict(spectra)


def update_ranks(run: History) -> dict[int, float]:
    """Return the mean rank of the middle block's updates, by the step of each kept checkpoint."""
    config = run.config
    ranks = {}
    checkpoints = numbered_checkpoints(run.folder)
    steps = [step for step in checkpoints if step > config.warm_start_steps]
    if len(steps) < 2 or config.method not in ("relora", "lora", "full", "galore"):
        return {}
    stride = math.ceil(len(steps) / _MOST_CHECKPOINTS)
    with _first_model(run) as start:
        blocks, first = decoder_blocks(start), start.state_dict()
        middle = f"{blocks[len(blocks) // 2]}."
        names = [name for name in first if name.startswith(middle) and first[name].ndim == 2]
        for step in sorted(steps[::-stride]):
            saved = checkpoint_model(open_checkpoint(checkpoints[step], verify=False))
            base = load_model(model_folder(saved.base), config.trust_remote_code).model.state_dict()
            live = read_peft(saved.adapter) if saved.adapter else Adapter()
            found = []
            for name in names:
                update = copied(base[name], dtype=torch.float32) - first[name]
                if factors := live.updates.get(name.removesuffix(".weight")):
                    product = factors.scale * factors.B @ factors.A
                    update += product.T if live.config.get("fan_in_fan_out") else product
                if update.any():  # singular values below `floor` are rounding noise
                    floor = 1e-6 * float(first[name].float().norm() + update.norm())
                    found.append(int(torch.linalg.matrix_rank(update, atol=floor)))
            ranks[step] = statistics.fmean(found or [0])
    return ranks


def rank_table(spectra: dict[str, Spectra], threshold: float) -> list[list[str]]:
    kinds = kinds_in(spectra)
    table = [[f"singular values below {threshold:g}", *(kind.split(".")[-1] for kind in kinds)]]
    for label, by_kind in spectra.items():
        pooled = [torch.cat(by_kind.get(kind, [torch.zeros(0)])) for kind in kinds]
        counts = [f"{int((v < threshold).sum())} of {len(v)}" if len(v) else "-" for v in pooled]
        table.append([label, *counts])
    return table


def kinds_in(spectra: dict[str, Spectra]) -> list[str]:
    return list(dict.fromkeys(kind for by_kind in spectra.values() for kind in by_kind))


@contextmanager
def _first_model(run: History) -> Iterator[transformers.PreTrainedModel]:
    """The model that the run's update is measured from."""
    transformers.logging.disable_progress_bar()
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as scratch:
        yield load_model(_start_folder(run, Path(scratch)), run.config.trust_remote_code).model


def _start_folder(run: History, scratch: Path) -> Path:
    config = run.config
    if config.warm_start_steps:
        owners = [run.folder]
        if config.warm_start_from:  # as it was typed, or beside this run if both have moved
            shared = Path(config.warm_start_from).expanduser()
            owners += [shared, run.folder.parent / shared.name]
        names = (WARM_START, f"checkpoint-{config.warm_start_steps}", "")
        for folder in (owner / name for owner in owners for name in names):
            if (folder / "config.json").is_file():
                return folder
        raise UserError(f"its warm start is no longer in {config.warm_start_from or run.folder}.")
    if config.model_name_or_path:
        start = find_model(at_commit(model_name(config), config))
        if start.adapter:
            raise UserError("it began from an adapter, whose update would count as its own.")
        return model_folder(start.base)
    shape = read_model_config(run.folder / "final", config.trust_remote_code)
    empty = build_empty_model(shape, config.trust_remote_code)
    write_random_model(empty, BaseFiles(), config.seed, scratch / "init")
    return scratch / "init"
