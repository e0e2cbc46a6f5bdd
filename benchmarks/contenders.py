"""The programs that train.py compares. Each runs whole, from loading to saving.

python benchmarks/contenders.py CONTENDER SHAPE VARIANT FOLDER TURNS [trainer flags]
"""

import json
import random
import statistics
import sys
import time
from pathlib import Path
from typing import Any, NamedTuple

import torch

sys.path.insert(0, str(Path(__file__).resolve().parent.parent))

from relora.fast.cpu import reuse_freed_memory
from relora.run.metrics.measure import peak_memory

GPU = torch.cuda.is_available()
DEVICE = torch.device("cuda" if GPU else "cpu")
STEPS_A_TURN = 5 if GPU else 1


class Shape(NamedTuple):
    hidden_size: int
    intermediate_size: int
    num_hidden_layers: int
    num_attention_heads: int
    num_key_value_heads: int
    vocab_size: int
    tie_word_embeddings: bool
    rank: int
    rows: int
    length: int
    pretrains: bool = True  # from a random init, with the embeddings, the norms and the head


class Variant(NamedTuple):
    dropout: float = 0.0
    bf16: bool = GPU
    nf4: bool = False


SHAPES = {
    "tiny": Shape(64, 128, 2, 2, 2, 512, False, 4, 2, 32),
    "60m": Shape(512, 1376, 8, 8, 8, 32100, False, 128, 8, 256),
    "350m_4_layers": Shape(1024, 2736, 4, 16, 16, 32100, False, 128, 4, 512),
    "smollm2_135m": Shape(576, 1536, 30, 9, 3, 49152, True, 16, 4, 256, pretrains=False),
    "smollm2_12_layers": Shape(576, 1536, 12, 9, 3, 8192, False, 16, 4, 256, pretrains=False),
    "1b": Shape(2048, 8192, 16, 32, 8, 128256, True, 16, 16 if GPU else 1, 512, pretrains=False),
    "350m": Shape(1024, 2736, 24, 16, 16, 32100, False, 128, 32, 512),
    "1.3b": Shape(2048, 5461, 24, 32, 32, 32100, False, 128, 8, 512),
    "7b_4_layers": Shape(4096, 11008, 4, 32, 32, 32000, False, 16, 16, 512, pretrains=False),
}
VARIANTS = {
    "plain": Variant(),
    "dropout": Variant(dropout=0.1),  # the paper's
    "bf16": Variant(bf16=True),
    "nf4": Variant(nf4=True),
}
METHODS = {
    "relora": "--method relora",
    "lora": "--method lora",
    "full": "--method full",
    "stateless": "--method full --optim stateless",
}


class Turns:
    """Times the steps of whoever calls `end_step`, and holds it until a line of input comes."""

    def __init__(self, count: int) -> None:
        self.steps = count * STEPS_A_TURN
        self.facts: dict[str, float] = {}
        self._times: list[float] = []
        self.began = 0.0

    def begin(self) -> None:
        input()
        self.began = now()

    def end_step(self) -> None:
        self._times.append(now() - self.began)
        self.began = now()
        if len(self._times) % STEPS_A_TURN == 0:
            torch.cuda.empty_cache()  # the others need the room
            self.tell(seconds=statistics.median(self._times[-STEPS_A_TURN:]))
            self.begin()

    def tell(self, **figures: float) -> None:
        print(json.dumps(self.facts | figures), flush=True)


class Job(NamedTuple):
    name: str
    shape: Shape
    variant: Variant
    folder: Path
    turns: Turns
    flags: list[str]


def now() -> float:
    if GPU:
        torch.cuda.synchronize()
    return time.perf_counter()


def write_inputs(job: Job) -> None:
    from tokenizers import Tokenizer, models
    from transformers import AutoModelForCausalLM, LlamaConfig, PreTrainedTokenizerFast

    shape, base = job.shape, job.folder / "base"
    config = LlamaConfig(**dict(list(shape._asdict().items())[:7]))
    with torch.device(DEVICE):
        model = AutoModelForCausalLM.from_config(config)
    model.to(torch.bfloat16 if job.variant.bf16 else torch.float32).save_pretrained(base)
    words = Tokenizer(models.WordLevel({"<unk>": 0, "</s>": 1, "a": 2, "b": 3}, "<unk>"))
    PreTrainedTokenizerFast(tokenizer_object=words, eos_token="</s>").save_pretrained(base)
    for name, count in (("train", 8 * shape.rows), ("eval", 1)):
        rows = (random.choices(range(shape.vocab_size), k=shape.length) for _ in range(count))
        (job.folder / name).with_suffix(".jsonl").write_text(
            "".join(f'{{"input_ids": {row}}}\n' for row in rows)
        )


def this_trainer(job: Job) -> None:
    import train_relora
    from relora.run.checkpoint import stopping
    from relora.run.metrics.measure import flops_per_token

    shape, variant, folder, turns = job.shape, job.variant, job.folder, job.turns
    argv = f"""--{"model_config" if shape.pretrains else "model_name_or_path"} {folder}/base
        --dataset {folder}/train.jsonl --eval_dataset {folder}/eval.jsonl {METHODS[job.name]}
        --max_length {shape.length} --max_steps {turns.steps} --cache_dir {folder}/cache
        --per_device_train_batch_size {shape.rows} --output_dir {folder}/{job.name}"""
    argv += " --mixed_precision bf16 --dtype bfloat16" if variant.bf16 else " --mixed_precision no"
    if job.name in ("relora", "lora"):
        argv += f" --lora_r {shape.rank} --lora_dropout {variant.dropout}"
        argv += " --quantize nf4" if variant.nf4 else ""
    if job.name == "relora":
        argv += f" --relora_steps {turns.steps - 1} --relora_warmup_steps 0"
    real: Any = vars(train_relora) | vars(stopping)

    def train_phase(end: int, state: Any, *rest: Any) -> None:
        turns.facts["flops_a_token"] = flops_per_token(state.weights.model, shape.length)
        turns.begin()
        real["train_phase"](end, state, *rest)

    def count_bad_step(*arguments: Any) -> None:  # the last thing in a step
        real["count_bad_step"](*arguments)
        turns.end_step()

    def restart_adapters(*arguments: Any) -> None:
        began = now()
        real["restart_adapters"](*arguments)
        turns.facts["restart"] = now() - began
        turns.began = now()

    vars(train_relora).update(train_phase=train_phase, restart_adapters=restart_adapters)
    vars(stopping).update(count_bad_step=count_bad_step)
    train_relora.main(argv.split() + job.flags)


def peft_model(job: Job) -> Any:
    """What is trained is in float32, as it is in our trainer."""
    from peft import LoraConfig, get_peft_model
    from transformers import AutoModelForCausalLM, BitsAndBytesConfig

    if job.name.endswith("_tuned"):
        reuse_freed_memory()
    dtype, options = torch.bfloat16 if job.variant.bf16 else torch.float32, {}
    if job.variant.nf4:
        options["quantization_config"] = BitsAndBytesConfig(
            load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_compute_dtype=dtype
        )
    model = AutoModelForCausalLM.from_pretrained(
        job.folder / "base", dtype=dtype, device_map=DEVICE, **options
    )
    lora = {"r": job.shape.rank, "lora_dropout": job.variant.dropout, "task_type": "CAUSAL_LM"}
    model = get_peft_model(model, LoraConfig(target_modules="all-linear", **lora))
    for name, parameter in model.named_parameters():
        if job.shape.pretrains and "base_layer" not in name:
            parameter.requires_grad_().data = parameter.data.float()
    return model.train()


def stock_peft(job: Job) -> None:
    """PEFT's layers, the model's own loss and fused AdamW."""
    model, shape = peft_model(job), job.shape
    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
    optimizer = torch.optim.AdamW(trained, lr=3e-4, weight_decay=0, fused=True)
    job.turns.begin()
    for _ in range(job.turns.steps):
        ids = torch.randint(shape.vocab_size, (shape.rows, shape.length), device=DEVICE)
        with torch.autocast(DEVICE.type, torch.bfloat16, enabled=job.variant.bf16):
            loss = model(input_ids=ids, labels=ids, use_cache=False).loss
        loss.backward()
        torch.nn.utils.clip_grad_norm_(trained, 1.0)
        optimizer.step()
        optimizer.zero_grad()
        job.turns.end_step()
    model.save_pretrained(job.folder / job.name)


def sft_trainer(job: Job) -> None:
    """With its chunked loss or Liger's, and without the recomputation that is its default."""
    from datasets import Dataset
    from transformers import TrainerCallback
    from trl import SFTConfig, SFTTrainer

    class Timing(TrainerCallback):
        def on_train_begin(self, *_: Any, **__: Any) -> None:
            job.turns.begin()

        def on_step_end(self, *_: Any, **__: Any) -> None:
            job.turns.end_step()

    options = SFTConfig(
        output_dir=str(job.folder / job.name),
        max_steps=job.turns.steps,
        per_device_train_batch_size=job.shape.rows,
        bf16=job.variant.bf16,
        use_cpu=not GPU,
        gradient_checkpointing=False,
        optim="adamw_torch_fused",
        use_liger_kernel=job.name == "trl_liger",
        disable_tqdm=True,
        logging_strategy="no",
        report_to="none",
    )
    rows = list(map(json.loads, (job.folder / "train.jsonl").read_text().splitlines()))
    data = Dataset.from_list(rows)
    SFTTrainer(peft_model(job), options, train_dataset=data, callbacks=[Timing()]).train()


def large_product(job: Job) -> None:
    size = 8192 if GPU else min(3072, 6 * job.shape.hidden_size)
    dtype = torch.bfloat16 if job.variant.bf16 else torch.float32
    matrix, product = torch.randn(2, size, size, device=DEVICE, dtype=dtype)
    job.turns.facts["flops"] = 2 * size**3
    job.turns.begin()
    for _ in range(job.turns.steps):
        torch.mm(matrix, matrix, out=product)
        job.turns.end_step()


PROGRAMS = {"inputs": write_inputs, "product": large_product}
PROGRAMS |= dict.fromkeys(["stock", "stock_tuned"], stock_peft)
PROGRAMS |= dict.fromkeys(METHODS, this_trainer)
PROGRAMS |= dict.fromkeys(["trl", "trl_tuned", "trl_liger"], sft_trainer)

if __name__ == "__main__":
    name, shape, variant, folder, count, *flags = sys.argv[1:]
    turns = Turns(int(count))
    PROGRAMS[name](Job(name, SHAPES[shape], VARIANTS[variant], Path(folder), turns, flags))
    turns.tell(memory=peak_memory(DEVICE))
