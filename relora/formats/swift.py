"""The format of ms-swift before 2.0: a subfolder per adapter, and `extra_states/` beside them."""

import re
from pathlib import Path

from relora.formats.adapter import Adapter
from relora.formats.model_config import read_trained_config
from relora.formats.peft import from_peft_keys
from relora.formats.weight_files import explain_damage, map_weights
from relora.util.errors import UserError
from relora.util.hub import read_json


def read_swift(folder: Path) -> Adapter:
    """Read one adapter's subfolder, such as `default/`."""
    path, extra_states = folder / "adapter_config.json", folder.resolve().parent / "extra_states"
    config = read_json(path)
    tensors = {_peft_key(key): tensor for key, tensor in map_weights(folder).items()}
    if extra_states.is_dir():
        tensors |= {_peft_key(key): tensor for key, tensor in map_weights(extra_states).items()}
    with explain_damage(path):
        adapter = from_peft_keys(config | {"peft_type": config["swift_type"]}, tensors)
    if adapter.not_plain:
        raise UserError(f"{folder} uses {adapter.not_plain}, which only SWIFT itself can merge.")
    targets = config.get("target_modules")
    if not isinstance(targets, list):  # a pattern
        targets = []
    for target in targets:
        if "embed" in target and not any(name.endswith(target) for name in adapter.updates):
            raise UserError(
                f"{folder} has no factors for its target {target}: ms-swift 1.7 did not save them. "
                f"To merge the rest, remove {target} from target_modules in {path.name}."
            )
    own = re.compile(
        "swift_type|use_qa_lora|use_merged_linear|enable_lora|merge_w.*|lora(p_.*|_dtype)|"
        "lr_ratio|model_key_mapping"
    )
    adapter.config = {key: value for key, value in adapter.config.items() if not own.fullmatch(key)}
    adapter.folders = [extra_states.parent, folder]
    adapter.model_config = read_trained_config(extra_states.parent) | read_trained_config(folder)
    return adapter


def _peft_key(key: str) -> str:
    if old := re.fullmatch(r"(.+)\.loramodule_[^.]+\.lora_([AB])", key):
        embedding = re.search(r"(embed_tokens|embed_in|wte|embeddings)$", old[1])
        return old.expand(r"\1.lora_embedding_\2" if embedding else r"\1.lora_\2.weight")
    return re.sub(r"\.(lora_\w+|modules_to_save)\.(?!weight$|bias$)[^.]+", r".\1", key)
