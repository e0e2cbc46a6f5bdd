"""`--verify`: comparing a merge's output with PEFT's own result for the same files."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

from relora.formats.adapter import Adapter
from relora.formats.layout import Layout, untie_parameters
from relora.formats.rounding import round_to
from relora.formats.weight_files import copied, map_weights
from relora.merge.with_peft import attach, load_in_fp32, tensors_changed_by_peft
from relora.util.errors import UserError


@torch.no_grad()
def verify_output(
    load_base: Callable[[], Any],
    adapters: list[tuple[Adapter, float]],
    adopted: dict[str, torch.Tensor],
    layout: Layout,
    output: Path,
    rounding: str,
) -> str:
    """Compare the output with PEFT's merge, allowing what rounding explains."""
    changed = [(tensors_changed_by_peft(load_base(), a, layout), weight) for a, weight in adapters]
    model = load_base()
    untie_parameters(model)
    adopted = {twin: new for name, new in adopted.items() for twin in layout.twins(name)} | adopted
    for name, tensor in model.state_dict().items():
        if name in adopted:
            tensor.copy_(adopted[name])
        for difference in [w * (own[name] - tensor) for own, w in changed if name in own]:
            tensor += difference.to(tensor.dtype)
    trained = {name for own, _ in changed for name in own}
    del changed
    tokens = _tokens(model, [adapter for adapter, _ in adapters])
    expected = _logits(model, tokens)
    _round_as_written(model, layout, map_weights(output), trained, rounding)
    noise = _distance(_logits(model, tokens), expected)
    del model
    if [weight for _, weight in adapters] == [1]:  # only then is there an unmerged model to run
        expected = _logits(attach(load_base(), adapters[0][0], layout), tokens)

    error = _distance(_logits(load_in_fp32(output, layout), tokens), expected)
    result = (
        f"logits differ from PEFT's by {error:.1e} of their norm; rounding explains {noise:.1e}"
    )
    if not error <= 2 * noise + 1e-4:
        raise _failure(result)
    scope = " on text alone" if hasattr(layout.model.config, "vision_config") else ""
    return f"verified{scope}: {result}"


def _round_as_written(
    model: Any,
    layout: Layout,
    written: dict[str, torch.Tensor],
    trained: set[str],
    rounding: str,
) -> None:
    """Round PEFT's weights with the same noise as the output, and fail unless they then agree.

    The logits alone could not tell: rounding may move them more than a small update does.
    """
    floats = {tensor.dtype for tensor in written.values() if tensor.is_floating_point()}
    coarsest = max(floats, key=lambda dtype: torch.finfo(dtype).eps)
    for name, parameter in model.named_parameters():
        parts = {
            key: parameter[expert, rows] for expert, key, rows in layout.expert_parts(name, written)
        }
        if layout.stored_as.get(name) in written:
            parts[layout.stored_as[name]] = parameter
        if not parts:
            parameter.copy_(round_to(parameter, coarsest, rounding, name))
        for key, exact in parts.items():
            found = copied(written[key])
            if found.dtype.itemsize != 2:
                continue
            slack = 4e-6 * (exact.abs() + exact.abs().mean())  # float32's own rounding
            low = round_to(exact - slack, found.dtype, rounding, key)
            high = round_to(exact + slack, found.dtype, rounding, key)
            wrong = int(((found < low) | (found > high)).sum())
            is_cast = name not in trained and torch.equal(found, exact.to(found.dtype))
            if wrong and not is_cast:
                raise _failure(f"{wrong} entries of {key} differ from PEFT's after rounding")
            exact.copy_(found)


def _failure(cause: str) -> SystemExit:
    return SystemExit(f"error: --verify failed, and nothing was written: {cause}")


def _distance(logits: torch.Tensor, expected: torch.Tensor) -> float:
    return ((logits - expected).norm() / expected.norm()).item()


def _tokens(model: Any, adapters: list[Adapter]) -> torch.Tensor:
    """Return test input ids: the last token, some tokens with trained rows, then random ones."""
    vocabulary = getattr(model.config.get_text_config(), "vocab_size", 1)
    trained = {token for a in adapters for rows in a.token_rows.values() for token in rows}
    chosen = [vocabulary - 1, *sorted(trained)[-15:]]
    tokens = torch.randint(
        min(vocabulary, 1000), (1, 32), generator=torch.Generator().manual_seed(0)
    )
    tokens[0, : len(chosen)] = torch.tensor(chosen)
    return tokens


def _logits(model: Any, tokens: torch.Tensor) -> torch.Tensor:
    config, generator = model.config, torch.Generator().manual_seed(0)
    if model.main_input_name == "input_ids":
        inputs = {"input_ids": tokens}
    elif model.main_input_name == "pixel_values":
        size = getattr(config, "image_size", 224)
        inputs = {"pixel_values": torch.randn(1, 3, size, size, generator=generator)}
    else:
        raise UserError(f"--verify cannot generate {model.main_input_name}. Drop --verify.")
    if getattr(config, "is_encoder_decoder", False):
        inputs["decoder_input_ids"] = tokens
    options = {"use_cache": False} if model.can_generate() else {}
    return model(**inputs, **options)[0]
