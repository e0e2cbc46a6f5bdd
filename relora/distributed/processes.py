"""The processes of a job: setting them up, and keeping them in agreement."""

import itertools
import logging
import os
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from datetime import timedelta
from importlib.util import find_spec
from typing import Any, TypeVar

import torch
import transformers
from accelerate import Accelerator, InitProcessGroupKwargs, PartialState
from accelerate.utils import broadcast_object_list
from torch import distributed

from relora.config import Config
from relora.fast.cpu import is_short_of_memory, return_freed_memory, use_all_cores
from relora.sharded import whole
from relora.util.errors import UserError, warn

_Result = TypeVar("_Result")
_WAITS, _DECISIONS = itertools.count(), itertools.count()
_LAST_DECISIONS: dict[int, str] = defaultdict(str)


def is_set(variable: str) -> bool:
    """Whether the launcher has turned this environment variable on."""
    return os.environ.get(variable, "").lower() in ("true", "1")


def runs_on_cpu() -> bool:
    # A Mac's GPU has no collectives, so several processes there use the CPU.
    shares_a_mac = torch.backends.mps.is_available() and int(os.environ.get("WORLD_SIZE", 1)) > 1
    return is_set("ACCELERATE_USE_CPU") or shares_a_mac or not torch.accelerator.is_available()


@contextmanager
def launched(config: Config) -> Iterator[None]:
    """Create the `Accelerator` inside this block, which closes its process group at the end."""
    _set_up_kernels(config)
    transformers.logging.disable_progress_bar()
    # PEFT imports bitsandbytes, which may warn that it could not fetch a kernel that we never use.
    logging.getLogger("bitsandbytes.backends.cpu.ops").setLevel(logging.ERROR)
    owns_group = not distributed.is_initialized()
    # We apply FSDP ourselves. Hide these variables, or Accelerate shards the model twice and
    # transformers loads it on one rank only.
    with ExitStack() as hidden:
        for name in ("USE_FSDP", "USE_PARALLELISM_CONFIG", "GRADIENT_ACCUMULATION_STEPS"):
            hidden.enter_context(_hidden(f"ACCELERATE_{name}"))
        yield
    if owns_group and distributed.is_initialized():
        wait_for_main(PartialState())
        PartialState().wait_for_everyone()
        distributed.destroy_process_group()


def accelerator_options(config: Config) -> dict[str, Any]:
    """Arguments for `Accelerator`. Its autocast and compiling are off, as we do both ourselves."""
    waiting = InitProcessGroupKwargs(timeout=timedelta(seconds=config.ddp_timeout))
    unused = {"mixed_precision": "no", "dynamo_backend": "no"}
    return {"cpu": runs_on_cpu(), "kwargs_handlers": [waiting], **unused}


def set_up_process(config: Config, accelerator: Accelerator) -> None:
    """Check the process count, and set the threads and the allocator."""
    count = int(os.environ.get("WORLD_SIZE", 1))
    if accelerator.num_processes != count:
        raise UserError(
            f"{count} processes were launched, but each believes that it is alone. "
            "Use a config from launch/, or torchrun."
        )
    use_all_cores()  # even with a GPU, for loading, saving and sampling
    if config.fsdp and count == 1:
        warn("--fsdp has no effect on one process.")
    if config.model_parallel_size > 1 and count == 1:
        warn("tensor and sequence parallelism have no effect on one process.")
    elif count % config.model_parallel_size:
        raise UserError(
            f"--tensor_parallel_size and --sequence_parallel_size make groups of "
            f"{config.model_parallel_size} processes, and {count} were launched. Launch a multiple."
        )
    if runs_on_cpu() and is_short_of_memory(config):  # before the model loads
        return_freed_memory()


def on_main(accelerator: Accelerator, action: Callable[[], _Result]) -> _Result:
    """Run `action` on the main process; every process gets its result or its UserError."""
    outcome: list = [None]
    if accelerator.is_main_process:
        try:
            outcome = [action()]
        except UserError as error:
            outcome = [error]
    wait_for_main(accelerator)
    if isinstance(broadcast_object_list(outcome)[0], UserError):
        raise outcome[0]
    return outcome[0]


def wait_for_main(job: Accelerator | PartialState) -> None:
    """Wait for the main process. Not a barrier, which would time out during a long download."""
    if job.num_processes > 1:
        store, key = distributed.group.WORLD.get_group_store(), f"relora/{next(_WAITS)}"  # type: ignore[union-attr]
        if job.is_main_process:
            store.set(key, "")
        else:
            store.wait([key], timedelta(days=7))


def first_rank_decides(accelerator: Accelerator, place: int, wish: bool) -> bool:
    """Return, on every rank, the `wish` of the rank that made this call first.

    No rank waits for another rank or for a device. There must be a collective between two calls
    with the same `place`.
    """
    if accelerator.num_processes == 1:
        return wish
    store = distributed.group.WORLD.get_group_store()  # type: ignore[union-attr]
    proposal = f"{next(_DECISIONS)} {wish}"
    decision = store.compare_set(f"relora/decision/{place}", _LAST_DECISIONS[place], proposal)
    _LAST_DECISIONS[place] = decision.decode()
    return decision.endswith(b"True")


def sum_over_ranks(accelerator: Accelerator, *values: torch.Tensor | float) -> list[float]:
    """Sum each value over all ranks, with one all-reduce and one device sync for all of them."""
    dtype = torch.float32 if accelerator.device.type == "mps" else torch.float64
    zero = torch.zeros((), dtype=dtype, device=accelerator.device)  # adding a float needs no copy
    parts = [zero + (whole(value) if torch.is_tensor(value) else value) for value in values]
    return accelerator.reduce(torch.stack(parts), "sum").tolist()


def _set_up_kernels(config: Config) -> None:
    """Check and set the kernel options. A dry run only warns, as a login node may have no GPU."""
    try:
        _set_up_kernels_here(config)
    except UserError as error:
        if not config.dry_run:
            raise
        warn(f"this machine could not do the run: {error}")


def _set_up_kernels_here(config: Config) -> None:
    is_cuda = not runs_on_cpu() and torch.cuda.is_available()
    if config.tf32 and not (is_cuda and torch.cuda.is_tf32_supported()):
        raise UserError("--tf32 needs an NVIDIA GPU of the Ampere generation or a later one.")
    if config.use_liger_kernel and runs_on_cpu():
        raise UserError("--use_liger_kernel needs a GPU, and there is none. Leave it out.")
    if config.use_liger_kernel and not find_spec("liger_kernel"):
        raise UserError("--use_liger_kernel needs Liger: pip install liger-kernel.")
    if config.tf32 is not None and is_cuda:
        torch.backends.cuda.matmul.allow_tf32 = torch.backends.cudnn.allow_tf32 = config.tf32


@contextmanager
def _hidden(variable: str) -> Iterator[None]:
    value = os.environ.pop(variable, None)
    try:
        yield
    finally:
        if value is not None:
            os.environ[variable] = value
