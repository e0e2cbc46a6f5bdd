"""The memory of one phase of a run, at each moment where it may peak."""

import dataclasses
import math
from dataclasses import dataclass
from itertools import dropwhile

from torch import nn
from transformers import PreTrainedModel

from relora.config import Config
from relora.data.encode import USUAL_LENGTH
from relora.distributed.processes import runs_on_cpu
from relora.distributed.tensor_parallel import layer_styles, split_axis
from relora.fast.cpu import frees_tensors_early
from relora.fast.head import logits_in_a_chunk
from relora.formats.transformers_model import blocks_of
from relora.methods.table import (
    FULL_RANK,
    Method,
    ignored_options,
    storage_of,
)
from relora.methods.targets import Selection
from relora.optim import hidden_matrices, stateless_rules
from relora.restart import factors, lora_layers
from relora.run.memory.activation_sizes import (
    block_bytes,
    compute_bytes,
    has_chunked_loss,
    learns,
    residual_bytes,
)
from relora.run.model.frozen_ranks import frozen_rank, merges_left
from relora.weights.placement import quantized_layers, storage_types

GIB = 2**30
# Bytes per parameter. The 4-bit types include one scale for each block of 64.
_BYTES = {"float32": 4, "bfloat16": 2, "float16": 2, "int8": 1, "nf4": 0.5625, "fp4": 0.5625}
_DOUBLE_QUANTIZED = {"nf4": 0.516, "fp4": 0.516}
# Bytes of state per trained parameter. Other optimizers keep two float32 moments (8 bytes).
_OPTIMIZER_BYTES = {"adamw_8bit": 2, "paged_adamw_8bit": 2, "sgd": 4}
_CONTEXT = 0.5 * GIB  # the CUDA context, or on a CPU Python and its libraries
# CPU heap fragmentation per byte of activations, in float32 (4) and under autocast (2).
_HEAP_HOLES = {4: 0.3, 2: 1.5}  # fitted to benchmarks/memory.py


@dataclass(frozen=True)
class Peak:
    """Bytes that are held at one moment of a run."""

    during: str
    weights: float
    gradients: float = 0
    optimizer: float = 0
    activations: float = 0  # including the loss computation
    temporary: float = 0  # such as a matrix that is merged, or FSDP's gathered blocks
    overhead: float = _CONTEXT

    @property
    def tensors(self) -> float:
        return self.weights + self.gradients + self.optimizer + self.activations + self.temporary

    @property
    def total(self) -> float:
        return self.tensors + self.overhead


def plans_for_cpu(config: Config) -> bool:
    return runs_on_cpu() and not (config.dry_run and config.device_memory)


def count_trainable(model: nn.Module) -> int:
    return sum(parameter.numel() for parameter in model.parameters() if parameter.requires_grad)


def optimizer_bytes(
    model: PreTrainedModel, selection: Selection, config: Config, optim: str
) -> int:
    per_number = _OPTIMIZER_BYTES.get(optim, 8)
    one_moment = hidden_matrices(model) if optim == "muon" else set()
    no_moments = stateless_rules(model) if optim == "stateless" else {}
    # On a GPU, bitsandbytes pages the state of large tensors out to the host's memory.
    paged_from = 1e5 if optim.startswith("paged") and not plans_for_cpu(config) else math.inf
    total = 0
    for name, parameter in model.named_parameters():
        if name in selection.projected:
            short, long = sorted(parameter.shape)
            total += 4 * min(short, config.galore_rank) * (short + 2 * long)
        elif parameter.requires_grad and parameter not in no_moments:
            if parameter.numel() >= paged_from:
                continue
            total += (4 if parameter in one_moment else per_number) * parameter.numel()
    return total


def _tensor_parallel_parts(model: PreTrainedModel, size: int) -> dict[nn.Parameter, int]:
    """The parameters that are split, each with its number of parts."""
    styles = layer_styles(model, size) if size > 1 else {}
    return {
        parameter: size
        for layer, style in styles.items()
        for name, parameter in model.get_submodule(layer).named_parameters()
        if split_axis(name, style) is not None
    }


class PhaseMemory:
    """The memory of one phase (the warm start or the main phase) with one set of options."""

    def __init__(
        self,
        method: Method,
        model: PreTrainedModel,
        selection: Selection,
        config: Config,
        length: int,
        processes: int,
        starting_ranks: dict[str, int],
    ) -> None:
        self.model, self.selection = model, selection
        self.optim = config.optimizers[0] if method is FULL_RANK else config.optim
        self.config, self.processes, self.on_cpu = config, processes, plans_for_cpu(config)
        self.length = math.ceil(length / config.sequence_parallel_size)
        self.shards = processes // config.tensor_parallel_size if config.fsdp else 1
        storage = storage_of(config, method, self.optim)
        types = storage_types(model, storage)
        sizes = _BYTES | _DOUBLE_QUANTIZED if config.double_quantization else _BYTES
        self.bytes = {p: sizes[types[name]] for name, p in self.model.named_parameters()}
        merges = merges_left(config)
        is_lora = config.fast_paths and bool(lora_layers(model)) and not config.use_dora
        self.recomputes_adapters = is_lora and config.gradient_checkpointing  # on the fast path
        self.requantizes = bool(config.quantize and method.restarts)
        for name in quantized_layers(model, storage) & lora_layers(model).keys():
            layer = model.get_submodule(name)
            rank = frozen_rank(layer, config, starting_ranks.get(name, 0), merges)
            (a, b), weight = factors(layer), layer.base_layer.weight
            self.bytes[weight] += (
                sizes[storage.dtype] * rank * (a.shape[1] + len(b)) / weight.numel()
            )
        self.parts = _tensor_parallel_parts(model, config.tensor_parallel_size)
        self.bytes = {p: size / self.parts.get(p, 1) for p, size in self.bytes.items()}
        self.blocks = blocks_of(self.model.get_decoder()) or [self.model]
        self.embedding, self.head = (
            self.model.get_input_embeddings().weight,
            self.model.get_output_embeddings().weight,
        )
        in_blocks = (
            p.numel() // self.parts.get(p, 1) for block in self.blocks for p in block.parameters()
        )
        self.largest = max(in_blocks, default=0)
        self.per_token = [
            block_bytes(self.model, block, config, length, self.on_cpu) for block in self.blocks
        ]

    def peaks(self) -> list[Peak]:
        config, model = self.config, self.model
        ranks, sequences = (
            config.data_parallel_size(self.processes),
            config.local_batch_size(self.processes),
        )
        tokens = self._tokens(min(sequences, config.per_device_train_batch_size))
        accumulates = tokens < sequences * self.length
        if "gradient_batch_size" not in ignored_options(config):
            sample = math.ceil(config.gradient_batch_size / ranks) * self.length
            tokens = max(tokens, sample)

        trained = sum(p.numel() / self.parts.get(p, 1) for p in self.bytes if p.requires_grad)
        gradients = 4 * trained / self.shards
        buckets = gradients if self.processes > 1 and not config.fsdp else 0  # DDP never frees them
        if self.optim == "stateless":
            buckets = 0
            if not accumulates:  # one matrix has a gradient at a time, in the weight's own type
                gradients = max(p.numel() * n for p, n in self.bytes.items() if p.requires_grad)
        # Without accumulation, the gradients appear only as the backward pass frees activations.
        held = buckets + gradients if accumulates else buckets
        head_gradient = self.bytes[self.head] * self.head.numel() if self.head.requires_grad else 0
        state = optimizer_bytes(model, self.selection, config, self.optim) / self.shards
        state *= trained / count_trainable(model)
        weights, gathered = self._weights(), self._gathered()
        saved, running = self._saved(tokens), self._running(tokens)
        evaluating = self._evaluating(self._tokens(config.per_device_train_batch_size))
        updating = gathered + self._updating(accumulates)
        if self.optim == "stateless":  # it updates weights during the backward pass
            running += updating
        peaks = [
            Peak("the loss", weights, held, state, saved + self._loss(tokens), gathered),
            Peak("backward", weights, held + head_gradient, state, saved + running, gathered),
            Peak("an update", weights, buckets + gradients, state, 0, updating),
            Peak("evaluation", weights, buckets, state, evaluating, gathered),
            Peak("a restart", weights, buckets, state, 0, self._merging()),
            Peak("the export", weights, buckets, 0, evaluating, self._exported()),
        ]
        if self.on_cpu and not frees_tensors_early(config):  # its heap keeps what is freed
            overhead = _CONTEXT + _HEAP_HOLES[compute_bytes(config)] * (saved + running)
            return [dataclasses.replace(peak, overhead=overhead) for peak in peaks]
        return peaks

    def _tokens(self, sequences: int) -> int:
        """Tokens per micro-batch. Without --max_length, long examples get smaller micro-batches."""
        if self.config.max_length:
            return sequences * self.length
        most = self.config.per_device_train_batch_size * USUAL_LENGTH
        most //= self.config.sequence_parallel_size
        return max(self.length, min(sequences * self.length, most))

    def _weights(self) -> float:
        config = self.config
        total = sum(p.numel() * size for p, size in self.bytes.items())
        if self.on_cpu and (config.model_config or config.warm_start_steps):  # the exact copies
            rounded = (p for p, size in self.bytes.items() if size < 4 and not p.requires_grad)
            total += sum(4 * p.numel() for p in rounded)
        if self.on_cpu and config.ema_decay:
            total += 4 * self.model.num_parameters()
        return total / self.shards

    def _saved(self, tokens: int) -> float:
        """Bytes saved for the backward pass, including autocast's copies of the trained weights."""
        config = self.config
        casts = 0
        if compute_bytes(config) == 2 and self.shards == 1 and not self.recomputes_adapters:
            trained = (p for block in self.blocks for p in block.parameters() if p.requires_grad)
            casts = 2 * sum(p.numel() for p in trained if self.bytes[p] == 4)
        if config.activation_offloading and not self.on_cpu:
            return casts
        if config.gradient_checkpointing:
            inputs = tokens * self.embedding.shape[1] * len(self.blocks)
            return casts + residual_bytes(config) * inputs
        blocks = list(zip(self.blocks, self.per_token, strict=True))
        if not learns(self.model.get_input_embeddings()):  # frozen lower blocks save nothing
            blocks = list(dropwhile(lambda pair: not learns(pair[0]), blocks))
        return casts + tokens * sum(size.saved for _, size in blocks)

    def _running(self, tokens: int) -> float:
        """Bytes for one block's backward pass, plus one dequantized or merged matrix."""
        held = max(size.working for size in self.per_token)
        if self.config.gradient_checkpointing:
            held += max(size.saved for size in self.per_token)
        matrix: float = compute_bytes(self.config) * self.largest
        if self.recomputes_adapters:  # the matrix is freed before the MLP's second gradient exists
            matrix = max(0, matrix - tokens * max(size.widest for size in self.per_token))
        return tokens * held + matrix

    def _loss(self, tokens: int, trains: bool = True) -> float:
        size, (vocabulary, hidden) = compute_bytes(self.config), self.head.shape
        # The last norm's input and output, the hidden states for the head, and their gradient.
        total = (2 * residual_bytes(self.config) + size + 4) * tokens * hidden
        if self.bytes[self.head] != size:  # it is cast
            total += size * self.head.numel()
        if trains and self.head.requires_grad:  # its gradient, and a chunk's 16-bit part of it
            total += (4 if size == 4 else 6) * self.head.numel()
        if not has_chunked_loss(self.model, self.config):  # the logits, their softmax and so on
            return total + (14 if trains else 10) * tokens * vocabulary
        most = logits_in_a_chunk("cpu" if self.on_cpu else "cuda", self.head.requires_grad)
        chunk = min(tokens * vocabulary, most)
        return total + (4 if size == 4 else 6) * chunk

    def _evaluating(self, tokens: int) -> float:
        """A block with no gradient holds three tensors of the MLP's width, and not two."""
        working = tokens * 1.5 * max(size.working for size in self.per_token)
        return max(working, self._loss(tokens, trains=False))

    def _updating(self, accumulates: bool) -> float:
        """Bytes for a second embedding gradient, or for the optimizer's work on one matrix."""
        is_added = accumulates or self.embedding is self.head
        total = 0.0
        if is_added and self.embedding.requires_grad:
            total = self.bytes[self.embedding] * self.embedding.numel()
        if self.optim in ("muon", "stateless") or self.selection.projected:
            trained = [p.numel() for p in hidden_matrices(self.model) if p.requires_grad]
            total = max(total, 12 * max(trained, default=0))
        return total

    def _merging(self) -> float:
        """Bytes for a float32 matrix, its rounding noise and the result; more if quantized."""
        is_elsewhere = self.config.merge_on_cpu and not self.on_cpu
        if self.requantizes:
            return (8 if is_elsewhere else 16) * self.largest
        return 0 if is_elsewhere else 10 * self.largest

    def _exported(self) -> float:
        """Bytes to evaluate final/: its head stays on the device, and the rest load in turn.

        A head that training has not changed is shared with the model in training.
        """
        is_shared = self.shards == 1 and not learns(self.model.get_output_embeddings())
        shared = {self.head} if is_shared else set()
        if self.config.dtype == "float32":
            return 4 * sum(end.numel() for end in {self.embedding, self.head} - shared)
        return (0 if is_shared else 2 * self.head.numel()) + 6 * self.largest

    def _gathered(self) -> float:
        """Bytes that FSDP gathers: its largest unit with gradients, and the prefetched next one."""
        if self.shards == 1:
            return 0
        units = [set(block.parameters()) for block in blocks_of(self.model)]
        units.append(self.bytes.keys() - set().union(*units))
        return max(
            sum(p.numel() * self.bytes[p] * (3 if p.requires_grad else 2) for p in unit)
            for unit in units
        )
