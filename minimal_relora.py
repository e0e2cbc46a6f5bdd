"""ReLoRA in one file, on one device or with DDP.

    accelerate launch minimal_relora.py --model_name_or_path MODEL --dataset train.jsonl

Each line of the data is {"text": ...} or {"messages": [...]}, and is one training sequence.
On the same batches, `train_relora.py --packing false` gives the same weights. That script adds
what this one leaves out: the warm start, 16-bit and quantized weights, gradient accumulation,
FSDP, packing, other data formats, tools and reasoning in chats, an automatic eval split, default
learning rates, the adapter export, logging, and checks of the input.
"""

import argparse
from functools import lru_cache
from pathlib import Path
from typing import Any

import torch
from accelerate import Accelerator
from datasets import Dataset
from peft import LoraConfig, get_peft_model
from torch.nn.functional import cross_entropy
from torch.nn.utils.rnn import pad_sequence
from transformers import AutoModelForCausalLM, AutoTokenizer

from relora.reset import reset_optimizer
from relora.restart import is_transposed, merge_and_reinit, named_factors
from relora.schedule import Schedule
from relora.seeds import generator_for, seed_dropout

IGNORED = -100  # the label of a token that is not learned


def parse_args(argv: list[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model_name_or_path", required=True)
    parser.add_argument("--dataset", required=True, help="a JSONL file")
    parser.add_argument("--eval_dataset", help="a JSONL file")
    parser.add_argument("--resume_from_checkpoint", type=Path, help="a checkpoint-N folder")
    defaults = {"output_dir": Path("runs/minimal"), "max_steps": 1000, "max_length": 1024}
    defaults |= {"per_device_train_batch_size": 8, "learning_rate": 2e-4, "warmup_steps": 0}
    defaults |= {"lora_r": 16, "lora_alpha": 32.0, "relora_steps": 200, "relora_warmup_steps": 20}
    defaults |= {"prune_ratio": 0.99, "save_steps": 500, "eval_steps": 500, "seed": 42}
    for name, value in defaults.items():
        parser.add_argument(f"--{name}", type=type(value), default=value, help=f"default: {value}")
    args = parser.parse_args(argv)
    if not args.resume_from_checkpoint and any(args.output_dir.glob("*")):
        parser.error(f"{args.output_dir} is not empty. Choose another --output_dir.")
    return args


def tokenize(record: dict[str, Any], tokenizer: Any, max_length: int) -> dict[str, list[int]]:
    """All of a text is learned. Of a chat, each response is, up to its end-of-sequence token."""
    if "messages" not in record:
        ids = [*tokenizer(record["text"]).input_ids, tokenizer.eos_token_id]
        return {"input_ids": ids[:max_length], "labels": ids[:max_length]}
    messages = record["messages"]
    ids = tokenizer.apply_chat_template(messages).input_ids
    labels = [IGNORED] * len(ids)
    for turn in (n for n, message in enumerate(messages) if message["role"] == "assistant"):
        prompt = tokenizer.apply_chat_template(messages[:turn], add_generation_prompt=True)
        start = len(prompt.input_ids)
        if ids[:start] != prompt.input_ids or tokenizer.eos_token_id not in ids[start:]:
            raise SystemExit("This model's chat template needs train_relora.py.")
        end = ids.index(tokenizer.eos_token_id, start) + 1
        labels[start:end] = ids[start:end]
    return {"input_ids": ids[:max_length], "labels": labels[:max_length]}


@lru_cache(maxsize=2)
def shuffled(size: int, seed: int, epoch: int) -> list[int]:
    return torch.randperm(size, generator=generator_for("data", seed, epoch)).tolist()


def summed_loss(model: Any, batch: dict[str, Any], device: Any) -> tuple[torch.Tensor, ...]:
    """The cross-entropy summed over the batch's target tokens, and their number."""
    ids = pad_sequence([*map(torch.tensor, batch["input_ids"])], batch_first=True)
    labels = pad_sequence([*map(torch.tensor, batch["labels"])], True, padding_value=IGNORED)
    # The padding is on the right, where causal attention needs no mask.
    logits = model(input_ids=ids.to(device), use_cache=False).logits[:, :-1]
    targets = labels[:, 1:].flatten().to(device)
    return cross_entropy(logits.flatten(0, 1), targets, reduction="sum"), (targets != IGNORED).sum()


@torch.no_grad()
def eval_loss(model: Any, data: Dataset, batch_size: int, accelerator: Accelerator) -> float:
    totals = torch.zeros(2, device=accelerator.device)
    own = data.select(range(len(data))[accelerator.process_index :: accelerator.num_processes])
    model.eval()
    for batch in own.iter(batch_size):
        totals += torch.stack(summed_loss(model, batch, accelerator.device))
    model.train()
    loss, targets = accelerator.reduce(totals, "sum")
    return (loss / targets).item()


def main(argv: list[str] | None = None) -> None:
    args = parse_args(argv)
    accelerator = Accelerator(cpu=not torch.accelerator.is_available())
    rank, world_size = accelerator.process_index, accelerator.num_processes
    tokenizer = AutoTokenizer.from_pretrained(args.model_name_or_path)
    if "a b" not in tokenizer.decode(tokenizer.encode("a b")):  # DeepSeek's, in transformers 5.17
        raise SystemExit("error: this tokenizer drops spaces. Use train_relora.py, which mends it.")

    def load_data(path: str) -> Dataset:
        data = Dataset.from_json(path)
        options = {"tokenizer": tokenizer, "max_length": args.max_length}
        return data.map(tokenize, fn_kwargs=options, remove_columns=data.column_names)

    with accelerator.main_process_first():  # the other processes then read its cache
        train_data = load_data(args.dataset)
        eval_data = load_data(args.eval_dataset) if args.eval_dataset else None

    model = AutoModelForCausalLM.from_pretrained(args.model_name_or_path, dtype=torch.float32)
    lora = LoraConfig(r=args.lora_r, lora_alpha=args.lora_alpha, target_modules="all-linear")
    peft_model = get_peft_model(model, lora)  # adds the adapters to `model` in place

    def merge(name: str, a: torch.Tensor, b: torch.Tensor) -> None:
        layer = model.get_submodule(name)
        update = args.lora_alpha / args.lora_r * b @ a
        layer.base_layer.weight.add_(update.T if is_transposed(layer) else update)

    merge_and_reinit(model, args.seed, 0, merge)  # B is zero, so this only draws A from the seed
    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
    optimizer = torch.optim.AdamW(trained, args.learning_rate, weight_decay=0.0)
    ddp_model, optimizer = accelerator.prepare(model.train(), optimizer)
    schedule = Schedule(
        args.max_steps,
        warmup_steps=args.warmup_steps,
        relora_steps=args.relora_steps,
        relora_warmup_steps=args.relora_warmup_steps,
    )

    def evaluate(step: int) -> None:
        if eval_data:
            loss = eval_loss(model, eval_data, args.per_device_train_batch_size, accelerator)
            accelerator.print(f"step {step}: eval loss {loss:.6f}")

    first_step = 0
    if args.resume_from_checkpoint:
        accelerator.load_state(args.resume_from_checkpoint)
        first_step = int(args.resume_from_checkpoint.name.removeprefix("checkpoint-"))
    evaluate(first_step)

    size, batch_size = len(train_data), args.per_device_train_batch_size * world_size
    for step in range(first_step, args.max_steps):
        # The batch, the rate and dropout depend only on the seed and the step: a resume is exact.
        positions = range(step * batch_size + rank, (step + 1) * batch_size, world_size)
        batch = train_data[[shuffled(size, args.seed, n // size)[n % size] for n in positions]]
        for group in optimizer.param_groups:
            group["lr"] = args.learning_rate * schedule.lr_factor(step)  # dips after each restart
        seed_dropout(args.seed, step, rank)

        loss, targets = summed_loss(ddp_model, batch, accelerator.device)
        loss = loss / accelerator.reduce(targets, "sum").clamp(min=1)
        accelerator.backward(loss * world_size)  # DDP averages the gradients, and we need their sum
        accelerator.clip_grad_norm_(trained, 1.0)
        optimizer.step()
        optimizer.zero_grad()
        done = step + 1
        accelerator.print(f"step {done}: loss {accelerator.reduce(loss.detach(), 'sum'):.6f}")

        if done in schedule.restart_steps:  # W += s * B @ A, new adapters, and a pruned optimizer
            merge_and_reinit(model, args.seed, done, merge)
            factors = named_factors(model)
            reset_optimizer(optimizer, factors, "magnitude", args.prune_ratio, args.seed, done)
        if schedule.is_due(done, args.eval_steps):
            evaluate(done)
        if schedule.is_due(done, args.save_steps):
            accelerator.save_state(args.output_dir / f"checkpoint-{done}")

    if accelerator.is_main_process:
        peft_model.merge_and_unload().save_pretrained(args.output_dir / "final")
        tokenizer.save_pretrained(args.output_dir / "final")
    del ddp_model  # if DDP outlives its process group, freeing it can deadlock
    accelerator.free_memory()
    accelerator.end_training()


if __name__ == "__main__":
    main()
