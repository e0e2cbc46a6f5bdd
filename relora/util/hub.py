"""Finding a model's files on disk, and downloading them from the Hub if needed."""

import json
import re
import shlex
from contextlib import suppress
from pathlib import Path
from typing import Any

from relora.util.errors import UserError, did_you_mean

# In order of preference. An index stands for the shards that it lists.
_WEIGHTS = (
    "model.safetensors",
    "model.safetensors.index.json",
    "pytorch_model.bin",
    "pytorch_model.bin.index.json",
    "adapter_model.safetensors",
    "adapter_model.bin",
)
QUANTIZATION_KEYS = ("quantization_config", "compression_config", "quantization")
# Where LLaVA, LongLoRA and ms-swift keep the weights that were trained beside an adapter.
TRAINED_IN_FULL = ("non_lora_trainables.bin", "trainable_params.bin", "vit.safetensors")
_HUB_ID = r"\w[\w.-]*(/\w[\w.-]*)?"
_SIDE_FILES = ["*.json", "*.txt", "*.model", "*.jinja", "*.py", "*.tiktoken", "*.spm", "*.codes"]
_SIDE_FILES += ["*.model.v*", "LICEN[CS]E*", "NOTICE*", "README.md"]
_MAIN_FILES = ("config.json", "adapter_config.json", "tokenizer_config.json")
_OTHER_EXPORTS = ["onnx/*", "openvino/*", "coreml/*", "original/*"]
# The files that transformers or PEFT would take for a part of the model in their folder.
_MODEL_FILE = re.compile(
    r"(pytorch_|adapter_)?model(-\d+-of-\d+)?\.(safetensors|bin)(\.index\.json)?"
    r"|((adapter|base_model|generation|tokenizer|((audio|image|video)_)?(pre)?processor)_)?"
    r"config\.json"
    r"|(tokenizer|special_tokens_map|added_tokens|vocab|tekken|normalizer)\.json"
    r"|(tokenizer|spiece|sentencepiece\.bpe)\.model|(merges|vocab)\.txt"
    r"|chat_template\.(jinja|json)|additional_chat_templates"
)


def model_folder(name: str, weights: bool = True) -> Path:
    """Return a local folder as it is, or download the needed files of a Hub repository.

    A repository may be written as owner/name@revision.
    """
    path = Path(name).expanduser()
    if path.is_dir():
        return path
    if path.exists():
        raise UserError(f"{name} is a file. Pass the folder that holds the model.")
    missing = f"there is no folder {name}"
    hint = did_you_mean(str(path), map(str, path.parent.glob("*")))
    if not re.fullmatch(_HUB_ID + "(@.+)?", name):
        raise UserError(f"{missing}.{hint or ' Check the path.'}")
    try:
        return _download(name, weights)
    except UserError:
        raise
    except Exception as error:  # the Hub client and its HTTP library raise many types
        if "/" in name and path.parent.is_dir():
            raise UserError(f"{missing}.{hint or ' Check the path.'}") from error
        raise UserError(
            f"{missing}, and no model of that name could be downloaded ({type(error).__name__})."
            + (hint or " Check the name and the connection; for a gated model, `hf auth login`.")
        ) from error


def at_revision(name: str, revision: Any) -> str:
    """Return `name@revision` for a Hub id with a revision, and otherwise `name`."""
    is_remote = re.fullmatch(_HUB_ID, name) and not Path(name).exists()
    return f"{name}@{revision}" if revision and is_remote else name


def hub_commit(name: str) -> str | None:
    """Return the commit that a Hub id resolves to now, or None for anything else."""
    with suppress(UserError):  # the error is reported when the model is loaded
        if not Path(name).expanduser().exists():
            return model_folder(name, weights=False).name
    return None


def base_entries(name: Any) -> dict[str, Any]:
    """Return the adapter_config.json entries that name the base model and its revision."""
    found = re.fullmatch(f"({_HUB_ID})@(.+)", str(name))
    if not found or Path(name).exists():
        return {"base_model_name_or_path": name}
    return {"base_model_name_or_path": found[1], "revision": found[3]}


def weight_files(folder: Path, prefix: str = "") -> list[Path]:
    """Return a model's weight files, or else an adapter's. `prefix="adapter"` skips the model."""
    names = [name for name in _WEIGHTS if name.startswith(prefix)]
    found = next((folder / name for name in names if (folder / name).is_file()), None)
    if found is None:
        raise UserError(f"{folder} holds no weights. Pass a folder with {' or '.join(names[:4])}.")
    files = [folder / name for name in _shard_names(found)] if found.suffix == ".json" else [found]
    for path in files:
        if not path.is_file():
            raise UserError(f"{path} is missing, though {found.name} lists it. Copy it again.")
    return files


def holds_weights(folder: Path, prefix: str | tuple[str, ...] = "") -> bool:
    return any((folder / name).is_file() for name in _WEIGHTS if name.startswith(prefix))


def holds_model(folder: Path) -> bool:
    """Whether the folder holds a full model, and not just an adapter."""
    return (folder / "config.json").is_file() and holds_weights(folder, ("model", "pytorch_model"))


def quantization_entries(config: dict[str, Any]) -> list[dict[str, Any]]:
    """Return the quantization settings in a config and in its sub-configs."""
    found: list[dict[str, Any]] = []
    for key, value in config.items():
        if isinstance(value, dict) and value:
            found += [value] if key in QUANTIZATION_KEYS else quantization_entries(value)
    return found


def refuse_quantized(folder: Path, quantized_tensor: str | None = None) -> None:
    """Refuse a quantized model, whose values would be wrong if read without their scales."""
    files = filter(Path.is_file, [folder / "config.json", folder / "hf_quant_config.json"])
    entries = [entry for path in files for entry in quantization_entries(read_json(path))]
    if entries:
        cause = f"with {entries[0].get('quant_method') or entries[0].get('quant_algo', 'a tool')}"
    elif quantized_tensor:
        cause = f"in {quantized_tensor}"
    else:
        return
    cached = re.search(r"models--([^/]+)/snapshots/(\w+)$", folder.as_posix())  # maybe no weights
    name = f"{cached[1].replace('--', '/')}@{cached[2]}" if cached else str(folder)
    raise UserError(
        f"{name} is already quantized, {cause}. Pass the unquantized model (for QLoRA, with "
        "--quantize), or dequantize an FP8 or MXFP4 one first: "
        f"python -m relora.merge.dequantize {shlex.quote(name)} NEW_FOLDER"
    )


def is_model_file(name: str) -> bool:
    return _MODEL_FILE.fullmatch(name) is not None


def read_json(path: Path) -> dict[str, Any]:
    try:
        content = json.loads(path.read_bytes())  # given bytes, json detects BOMs and UTF-16
    except OSError as error:
        raise UserError(f"cannot read {path} ({error.strerror}). Check the folder.") from error
    except (ValueError, RecursionError) as error:
        raise UserError(f"{path} is not valid JSON ({error}). Correct or restore it.") from error
    if not isinstance(content, dict):
        raise UserError(f"{path} does not hold a JSON object. Correct or restore it.")
    return content


def _shard_names(index: Path) -> list[str]:
    weight_map = read_json(index).get("weight_map")
    if not isinstance(weight_map, dict) or not weight_map:
        raise UserError(f"{index} has no weight_map. Correct or restore it.")
    for name in weight_map.values():
        # Check the name but allow symlinks, since the Hub cache is made of them.
        if not isinstance(name, str) or not re.fullmatch(r"[^/\\:\x00]{1,255}", name):
            raise UserError(f"{index} lists {name!r}, which is not a file beside it. Correct it.")
    return sorted(set(weight_map.values()))


def _download(name: str, weights: bool) -> Path:
    from huggingface_hub import try_to_load_from_cache
    from huggingface_hub.errors import LocalEntryNotFoundError, OfflineModeIsEnabled
    from huggingface_hub.utils import httpx

    repo, _, revision = name.partition("@")
    try:
        return _fetch(repo, revision or None, weights)
    except (LocalEntryNotFoundError, OfflineModeIsEnabled, httpx.HTTPError):
        # Without the Hub, what transformers has cached will do, though that is not every side file.
        found = (try_to_load_from_cache(repo, n, revision=revision or None) for n in _MAIN_FILES)
        if folder := next((Path(file).parent for file in found if isinstance(file, str)), None):
            with suppress(UserError):  # if weights are missing, report the failed download
                if not weights or weight_files(folder):
                    return folder
        raise


def _fetch(repo: str, revision: str | None, weights: bool) -> Path:
    from huggingface_hub import snapshot_download

    def fetch(*names: str) -> Path:
        wanted = [*_SIDE_FILES, *names, *TRAINED_IN_FULL] if names else _SIDE_FILES
        patterns: Any = {"allow_patterns": wanted, "ignore_patterns": _OTHER_EXPORTS}
        return Path(snapshot_download(repo, revision=revision, **patterns))

    if not weights:
        return fetch()
    for name in _WEIGHTS:
        if not name.endswith(".json"):  # an index has come with the side files
            folder = fetch(name)
        if (folder / name).is_file():
            return fetch(*_shard_names(folder / name)) if name.endswith(".json") else folder
    return folder
