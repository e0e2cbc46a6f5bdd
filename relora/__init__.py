"""ReLoRA: high-rank training through low-rank updates."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from relora.library.callback import ReLoRACallback
    from relora.library.loop import ReLoRA

__all__ = ["ReLoRA", "ReLoRACallback"]


def __getattr__(name: str) -> Any:
    """Import lazily, so that merge_lora.py starts without importing PEFT or transformers."""
    if name not in __all__:
        raise AttributeError(f"module 'relora' has no attribute {name!r}")
    module = "loop" if name == "ReLoRA" else "callback"
    return getattr(importlib.import_module(f"relora.library.{module}"), name)
