"""One tiny pass before training, which finds the models that this loop would train wrongly."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import nn

from relora.config import Config
from relora.loss import no_router_loss, router_weight
from relora.methods.targets import has_single_experts, text_modules, without_layer_numbers
from relora.util.errors import UserError, explain_out_of_memory, warn

_LENGTH = 8


@explain_out_of_memory("training")
def probe(model: Any, config: Config, device: torch.device) -> list[str]:
    """Returns the trained parameters that text does not reach."""
    kind, gradients = model.config.model_type, list[torch.Tensor]()

    def watch(module: Any, args: Any, embedded: torch.Tensor) -> torch.Tensor:
        embedded = embedded if embedded.requires_grad else embedded.detach().requires_grad_()
        embedded.register_hook(gradients.append)
        return embedded.clone()

    ids = torch.arange(3, 3 + _LENGTH, device=device)[None]
    asked = {"output_router_logits": True} if router_weight(model) else {}
    hook = model.get_input_embeddings().register_forward_hook(watch)
    try:
        output = model.eval()(input_ids=ids, use_cache=False, **asked)
        with discarding_gradients(model) as reached:
            output.logits[:, : _LENGTH // 2].float().square().mean().backward()
    except Exception as error:  # whatever the architecture's own code raises
        cause = f"{type(error).__name__}: {error}".partition("\n")[0][:200]
        raise UserError(f"this {kind} model fails on a few tokens of text ({cause}).") from error
    finally:
        hook.remove()
    if config.router_aux_loss_coef and not torch.is_tensor(getattr(output, "aux_loss", None)):
        raise no_router_loss(model)

    rows = (gradient.flatten(0, -2)[-_LENGTH:] for gradient in gradients)  # after any prompt
    sizes = [part.float().norm(dim=1) for part in rows if len(part) == _LENGTH]
    looks_ahead = any(size[_LENGTH // 2 :].sum() > 1e-4 * size.sum() for size in sizes)
    if looks_ahead or output.logits.shape[:2] != ids.shape:
        raise UserError(
            f"this {kind} model is not causal: a token's prediction depends on later tokens."
        )

    unreached = [n for n, p in model.named_parameters() if p.requires_grad and p not in reached]
    _check_reach(model, config, unreached)
    return unreached


@contextmanager
def discarding_gradients(model: nn.Module) -> Iterator[set[nn.Parameter]]:
    """Frees each gradient as it arrives, since all may not fit at once. Yields their owners."""
    reached = set()

    def discard(parameter: nn.Parameter) -> None:
        reached.add(parameter)
        parameter.grad = None

    with ExitStack() as hooks:
        for parameter in model.parameters():
            if parameter.requires_grad:
                hooks.enter_context(parameter.register_post_accumulate_grad_hook(discard))
        yield reached


def _check_reach(model: Any, config: Config, unreached: list[str]) -> None:
    missed = [name for name in unreached if not has_single_experts([name])]
    if not missed:
        return
    if len(missed) == sum(parameter.requires_grad for parameter in model.parameters()):
        raise UserError(
            f"text reaches nothing that this run trains, such as {missed[0]}. "
            "Choose other modules to train."
        )
    if any(name.endswith("_rows.weight") for name in missed):
        raise UserError(
            "this model reads its head's weight directly, so single rows of it cannot be trained, "
            "and it could not learn its special tokens. Add the head to --modules_to_save."
        )
    adapters = [name.partition(".lora_")[0] for name in missed if ".lora_" in name]
    kinds = ", ".join(without_layer_numbers(adapters))
    # Such an init takes the adapter's start off the weight, which the model may read directly.
    is_offset = config.lora_init != "random" or config.restart_init == "orthogonal"
    if is_offset and {f"{name}.base_layer" for name in adapters} & {*text_modules(model)}:
        raise UserError(
            f"text does not reach the adapters of {kinds}, so they can only start at random. "
            "Leave them out of --target_modules."
        )
    if adapters:
        warn(f"{_LENGTH} tokens of text do not reach these adapters, which may not learn: {kinds}.")
