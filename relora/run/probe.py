"""One tiny pass before training, which finds the models that this loop would train wrongly."""

from typing import Any

import torch

from relora.config import Config
from relora.errors import UserError, explain_out_of_memory, warn
from relora.methods.targets import has_single_experts, without_layer_numbers
from relora.router import no_router_loss
from relora.sharded import whole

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
    asked = {"output_router_logits": True} if model.router_weight else {}
    hook = model.get_input_embeddings().register_forward_hook(watch)
    try:
        output = model.eval()(input_ids=ids, use_cache=False, **asked)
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

    unreached = [n for n, p in model.named_parameters() if p.requires_grad and p.grad is None]
    model.zero_grad()
    adapters = [
        n.partition(".lora_")[0] for n in unreached if ".lora_" in n and not has_single_experts([n])
    ]
    if adapters:
        kinds = ", ".join(without_layer_numbers(adapters))
        warn(f"{_LENGTH} tokens of text do not reach these adapters, which may not learn: {kinds}.")
    return unreached


@torch.no_grad()
def check_end_token(model: Any, tokenizer: Any, token: str) -> None:
    """A base model's chat tokens often share one row of the head, which then has to learn."""
    head, end = model.get_output_embeddings(), tokenizer.get_vocab().get(token)
    if end is None or any(parameter.requires_grad for parameter in head.parameters()):
        return
    weight = whole(head.weight)
    spare = {*tokenizer.get_added_vocab().values(), *range(len(tokenizer), len(weight))} - {end}
    others = weight[sorted(index for index in spare if index < len(weight))].float()
    usual = weight[:: max(1, len(weight) // 256)].float().norm(dim=1).median()
    if twins := int(((others - weight[end].float()).norm(dim=1) < 0.02 * usual).sum()):
        name = next(name for name, module in model.named_modules() if module is head)
        warn(
            f"responses end with {token}, whose row in the frozen head is that of {twins} other "
            f"token(s), so the model cannot learn to stop. Add --modules_to_save {name}, or start "
            "from the instruction-tuned model."
        )
