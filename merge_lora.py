"""Merge adapters into their base model without loading it whole. See docs/reference/merging.md."""

import argparse
import dataclasses
import math
import re
from pathlib import Path

import torch

from relora.formats.adapter import Adapter
from relora.formats.low_rank import for_serving
from relora.formats.rounding import ROUNDINGS
from relora.formats.run_folder import is_run_folder
from relora.formats.saved_model import SavedModel, model_of_run, needs_quantized_base
from relora.merge.closest import closest, needs_base, pretrained_base
from relora.merge.locate import read_any_adapter, resolve_adapter
from relora.merge.models import check_output, convert, merge
from relora.merge.nemo_base import is_nemo_model, merge_into_nemo
from relora.merge.qlora import Quantization, recorded_quantization
from relora.run.export.model_card import write_merged_card
from relora.run.publish import add_hub_flags, check_access, upload
from relora.util.errors import ArgumentParser, UserError, exit_on_user_error, explain_out_of_memory
from relora.util.hub import model_folder, weight_files
from relora.util.terminal import say


def _bytes(text: str) -> int:
    match = re.fullmatch(r"(\d+\.?\d*) ?(?:([KMGT])(I?))?B?", text.upper())
    if not match or not float(match[1]):
        raise argparse.ArgumentTypeError(f"{text} is not a size such as 5GB or 500MiB")
    return int(float(match[1]) * (1024 if match[3] else 1000) ** " KMGT".index(match[2] or " "))


def _parse(argv: list[str] | None) -> argparse.Namespace:
    parser = ArgumentParser(description=__doc__, allow_abbrev=False)
    add = parser.add_argument
    formats = "PEFT folder or Hub id, run or checkpoint folder, SWIFT folder, .nemo, OpenNMT .pt"
    add("--adapter", nargs="+", action="extend", required=True, metavar="PATH", help=formats)
    add("--output_dir", type=Path, required=True, metavar="DIR")
    add("--base", metavar="MODEL", help="folder, Hub id or .nemo (default: the adapter's own)")
    weights_help = "a multiplier for each adapter's update (default: 1 each)"
    add("--weights", nargs="+", action="extend", type=float, metavar="W", help=weights_help)
    add("--dtype", choices=["float32", "bfloat16", "float16"], help="default: each tensor's own")
    add("--rounding", choices=ROUNDINGS, help="how to round to 16 bits (default: stochastic)")
    add("--max_shard_size", type=_bytes, default="5GB", metavar="SIZE", help="default: 5GB")
    quantize_help = "merge into the dequantized base, as for QLoRA (default: the adapter's setting)"
    add("--quantize", choices=["nf4", "fp4", "int8", "none"], help=quantize_help)
    add("--double_quantization", action="store_true", help="if training used double quantization")
    add("--verify", action="store_true", help="load the result and compare its logits with PEFT's")
    add("--to_peft", action="store_true", help="write a PEFT adapter instead of merging")
    add("--rank", type=int, metavar="R", help="with --to_peft: approximate the update at this rank")
    add("--trust_remote_code", action="store_true", help="run the base's own model code if needed")
    add("--overwrite", action="store_true", help="replace the model in the output folder")
    add("--push_to_hub", action="store_true", help="upload the result to --hub_model_id")
    add_hub_flags(parser)
    args = parser.parse_args(argv)

    for name in ("weights", "dtype", "rounding", "quantize", "verify"):
        if args.to_peft and getattr(args, name):
            parser.error(f"--{name} is for merging, and cannot go with --to_peft")
    args.weights = args.weights or [1.0] * len(args.adapter)
    if len(args.weights) != len(args.adapter) or not all(map(math.isfinite, args.weights)):
        parser.error("--weights needs one finite number for each adapter")
    if args.to_peft and len(args.adapter) > 1:
        parser.error("--to_peft takes one adapter")
    if args.rank is not None and not (args.to_peft and args.rank > 0):
        parser.error("--rank needs --to_peft, and a number above 0")
    if args.double_quantization and args.quantize not in ("nf4", "fp4"):
        parser.error("--double_quantization needs --quantize nf4 or fp4")
    if args.push_to_hub != bool(args.hub_model_id):
        parser.error("--push_to_hub and --hub_model_id go together")
    return args


def _are_one_hub_model(names: set[str]) -> bool:
    """True if the names are commits of one Hub repository with the same config and weights."""
    if len({name.partition("@")[0] for name in names}) != 1:
        return False
    files = ([folder / "config.json", *weight_files(folder)] for folder in map(model_folder, names))
    return len({tuple(map(Path.resolve, own)) for own in files}) == 1  # the cache links to one copy


def _find_base(given: str | None, named: list[SavedModel]) -> Path:
    names = {given} if given else {saved.base for saved in named}
    if len(names) != 1 and not _are_one_hub_model(names):
        bases = " and ".join(sorted(names)) or "no base, or share a folder with a full model"
        raise UserError(f"the adapter files name {bases}. Pass --base.")
    try:
        base = model_folder(min(names))
    except UserError as error:
        if given:
            raise
        raise UserError(f"pass --base, since the one the adapter names is gone: {error}") from error
    for saved in named:
        if saved.is_dense and base.resolve() != Path(saved.base):
            raise UserError(f"{saved.base} holds trained weights of its own. Leave out --base.")
        if saved.fingerprint:
            dataclasses.replace(saved, base=str(base)).checked_fingerprint()
    return base


def _quantization(args: argparse.Namespace, adapters: list[Adapter]) -> Quantization | None:
    if args.quantize is None:
        return recorded_quantization(adapters)
    if args.quantize == "none":
        return None
    return Quantization(args.quantize, args.double_quantization)


def _final_instead(args: argparse.Namespace, paths: list[Path]) -> Path | None:
    """Return the run's final/ if its adapter needs the quantized base that it was trained on."""
    for path in paths:
        run = path.resolve().parent
        if args.quantize or not needs_quantized_base(run):
            continue
        is_last = path.name == "adapter" or path.resolve() == model_of_run(run).adapter
        if is_last and args.weights == [1] and not args.base and (run / "final").is_dir():
            say(f"{run} is worse on the unquantized base, so its final/ is used instead")
            return run / "final"
        raise UserError(
            f"the run in {run} is worse on the unquantized base than on the quantized one. "
            "Pass the --quantize that it was trained with, or --quantize none."
        )
    return None


def _lower_rank(
    args: argparse.Namespace, adapter: Adapter | None, saved: SavedModel | None, output: Path
) -> str:
    base = args.base or (saved.base if saved else None)
    if saved and saved.is_dense:
        base = pretrained_base(saved, args.base)
        check_output(args.output_dir, [Path(saved.base), model_folder(base)], args.overwrite)
    elif needs_base(adapter, saved):
        folder = _find_base(args.base, [saved] if saved else [])
        check_output(args.output_dir, [folder], args.overwrite)
    found, report = closest(adapter, saved, base, args.rank, args.trust_remote_code)
    return f"{convert(found, base, output)}\n{report}"


def _into_nemo(args: argparse.Namespace, adapters: list[Adapter], output: Path) -> str:
    for name in ("dtype", "quantize", "verify", "to_peft", "push_to_hub"):
        if getattr(args, name):
            raise UserError(f"--{name} needs a base in transformers' format, and not NeMo's.")
    if not adapters:
        raise UserError("a checkpoint of fully trained weights has no adapter for a NeMo base.")
    base = Path(args.base).expanduser()
    weighted = list(zip(adapters, args.weights, strict=True))
    return merge_into_nemo(base, weighted, output, args.rounding or "stochastic")


def _write(args: argparse.Namespace) -> str:
    """Merge or convert, and return a report."""
    found, named = zip(*map(resolve_adapter, args.adapter), strict=True)
    paths = list(filter(None, found))
    if len(paths) < len(found) and (args.weights != [1] or (args.to_peft and not args.rank)):
        raise UserError(
            "a checkpoint of fully trained weights takes no other --adapter and no --weights, "
            "and --to_peft needs --rank."
        )
    bases = [args.base] if args.base else [saved.base for saved in named if saved]
    local_bases = filter(Path.exists, (Path(base).expanduser() for base in bases))
    output = check_output(args.output_dir, [*paths, *local_bases], args.overwrite)
    adapters = [read_any_adapter(path) for path in paths]
    if args.base and is_nemo_model(Path(args.base).expanduser()):
        return _into_nemo(args, adapters, output)
    if args.rank:
        return _lower_rank(args, adapters[0] if adapters else None, named[0], output)
    if args.to_peft:
        if adapters[0].peft_folder:
            raise UserError(
                f"{paths[0]} is a PEFT adapter already. Leave out --to_peft, or add --rank."
            )
        return convert(for_serving(adapters[0]), args.base, output)
    if base := _final_instead(args, paths):
        paths, adapters = [], []
    else:
        base = _find_base(args.base, list(filter(None, named)))
    check_output(args.output_dir, [base], args.overwrite)
    say(f"merging {' '.join(map(str, paths)) or 'nothing'} into {base}")
    report = merge(
        base,
        list(zip(adapters, args.weights, strict=bool(paths))),
        output,
        dtype=args.dtype and getattr(torch, args.dtype),
        max_shard_size=args.max_shard_size,
        rounding=args.rounding or "stochastic",
        quantization=_quantization(args, adapters),
        verify=args.verify,
        trust_remote_code=args.trust_remote_code,
    )
    is_ours = all(is_run_folder(path.resolve().parent) for path in paths)
    origin = args.base or next(filter(None, named)).base
    write_merged_card(output, origin, create=is_ours or args.push_to_hub)
    return report


def main(argv: list[str] | None = None) -> None:
    with exit_on_user_error(), explain_out_of_memory("merging"):
        args = _parse(argv)
        private = args.hub_private_repo == "true"
        if args.push_to_hub:
            check_access(args.hub_model_id, private)
        say(_write(args))
        if args.push_to_hub:
            upload(args.output_dir.expanduser(), args.hub_model_id, private)


if __name__ == "__main__":
    main()
