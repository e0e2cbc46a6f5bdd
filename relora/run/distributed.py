"""The processes of a job: setting them up, keeping them in agreement, and DDP or FSDP2."""

import dataclasses
import itertools
import os
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from datetime import timedelta
from typing import Any, TypeVar

import torch
import transformers
from accelerate import Accelerator, InitProcessGroupKwargs, PartialState
from accelerate.utils import broadcast_object_list
from torch import distributed, nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard

from relora.config import Config
from relora.fast.cpu import return_freed_memory, use_all_cores
from relora.run.checks import check_options
from relora.run.device import runs_on_cpu, set_up_kernels, with_device_defaults
from relora.sharded import whole
from relora.util.errors import UserError, warn
from relora.util.launcher import launcher_flag

_Result = TypeVar("_Result")
_WAITS, _DECISIONS = itertools.count(), itertools.count()
_LAST_DECISIONS: dict[int, str] = defaultdict(str)

# An Accelerate FSDP config's options as its launcher passes them, and the values that describe
# what happens here. None: any value.
_FSDP_HONOURED: dict[str, tuple[str, ...] | None] = {
    "FSDP_VERSION": ("2",),
    "FSDP_AUTO_WRAP_POLICY": ("TRANSFORMER_BASED_WRAP",),
    "FSDP_SHARDING_STRATEGY": ("FULL_SHARD", "HYBRID_SHARD"),
    "FSDP_RESHARD_AFTER_FORWARD": ("true", "FULL_SHARD", "HYBRID_SHARD"),
    "FSDP_STATE_DICT_TYPE": ("SHARDED_STATE_DICT",),
    "FSDP_ACTIVATION_CHECKPOINTING": None,
    "FSDP_CPU_RAM_EFFICIENT_LOADING": None,
    "FSDP_SYNC_MODULE_STATES": None,
    "FSDP_USE_ORIG_PARAMS": None,
    "FSDP_MIN_NUM_PARAMS": ("100000000.0", "100000000"),  # the launcher's default
}


@contextmanager
def launched(config: Config) -> Iterator[Config]:
    """Fill in the options that the launcher or the device decide, and check them all.

    The process group that an `Accelerator` opens inside this block is closed at its end.
    """
    _check_launcher(config)
    config = with_device_defaults(_with_launcher_fsdp(config))
    check_options(config)
    set_up_kernels(config)
    transformers.logging.disable_progress_bar()
    owns_group = not distributed.is_initialized()
    # Told of FSDP, Accelerate would shard again, and transformers would load on one rank only.
    with _hidden("ACCELERATE_USE_FSDP"), _hidden("ACCELERATE_GRADIENT_ACCUMULATION_STEPS"):
        yield config
    if owns_group and distributed.is_initialized():
        wait_for_main(PartialState())
        PartialState().wait_for_everyone()
        distributed.destroy_process_group()


def accelerator_options(config: Config) -> dict[str, Any]:
    """Autocast and compiling follow our own flags, so Accelerate's are off."""
    waiting = InitProcessGroupKwargs(timeout=timedelta(seconds=config.ddp_timeout))
    unused = {"mixed_precision": "no", "dynamo_backend": "no"}
    return {"cpu": runs_on_cpu(), "kwargs_handlers": [waiting], **unused}


def set_up_process(config: Config, accelerator: Accelerator) -> Config:
    """Check the process count, and set the threads and the allocator. One process has no FSDP."""
    count = int(os.environ.get("WORLD_SIZE", 1))
    if accelerator.num_processes != count:
        raise UserError(
            f"{count} processes were launched, but each believes that it is alone. "
            "Use a config from launch/, or torchrun."
        )
    use_all_cores()  # beside a GPU too, for loading, saving and sampling
    if config.fsdp and count == 1:
        if not config.dry_run:
            warn("--fsdp has no effect on one process.")
        config = dataclasses.replace(config, fsdp=False)
    if runs_on_cpu() and config.fsdp:
        return_freed_memory()
    return config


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
    """Outside any collective, whose time limit a download or a large export would exceed."""
    if job.num_processes > 1:
        store, key = distributed.group.WORLD.get_group_store(), f"relora/{next(_WAITS)}"  # type: ignore[union-attr]
        store.set(key, "") if job.is_main_process else store.wait([key], timedelta(days=7))


def first_rank_decides(accelerator: Accelerator, place: int, wish: bool) -> bool:
    """Every rank gets the `wish` of the one that came first. None waits for another or a device.

    A collective must lie between two calls with the same `place`.
    """
    if accelerator.num_processes == 1:
        return wish
    store = distributed.group.WORLD.get_group_store()  # type: ignore[union-attr]
    proposal = f"{next(_DECISIONS)} {wish}"
    decision = store.compare_set(f"relora/decision/{place}", _LAST_DECISIONS[place], proposal)
    _LAST_DECISIONS[place] = decision.decode()
    return decision.endswith(b"True")


def sum_over_ranks(accelerator: Accelerator, *values: torch.Tensor | float) -> list[float]:
    """One collective and one wait for the device, however many values there are."""
    dtype = torch.float32 if accelerator.device.type == "mps" else torch.float64
    zero = torch.zeros((), dtype=dtype, device=accelerator.device)  # a sum with it needs no copy
    parts = [zero + (whole(value) if torch.is_tensor(value) else value) for value in values]
    return accelerator.reduce(torch.stack(parts), "sum").tolist()


def sharder(
    accelerator: Accelerator, within_node: bool, gather_as: torch.dtype | None = None
) -> Callable[[nn.Module], object]:
    """A function that makes a module one FSDP2 unit. Blocks' weights travel in `gather_as`."""
    world = accelerator.num_processes
    shards = int(os.environ.get("LOCAL_WORLD_SIZE", world)) if within_node else world
    sizes = {"replicate": world // shards, "shard": shards} if shards < world else {"shard": world}
    mesh = init_device_mesh(
        accelerator.device.type, tuple(sizes.values()), mesh_dim_names=tuple(sizes)
    )

    def shard(module: nn.Module) -> object:
        # The embeddings stay wide, and with them the residual stream.
        is_narrow = gather_as and not isinstance(module, transformers.PreTrainedModel)
        if accelerator.device.type == "cpu":  # whose layer norm takes no 16-bit weight on float32
            is_narrow = is_narrow and not any(isinstance(m, nn.LayerNorm) for m in module.modules())
        types = (gather_as, torch.float32) if is_narrow else (None, None)
        policy = MixedPrecisionPolicy(types[0], types[1], cast_forward_inputs=False)
        # Resharding the root too means that between passes, the parameters are always the shards.
        return fully_shard(module, mesh=mesh, reshard_after_forward=True, mp_policy=policy)

    return shard


def _check_launcher(config: Config) -> None:
    if _is_set("ACCELERATE_USE_DEEPSPEED"):
        raise UserError(
            "DeepSpeed is not supported: it undoes a restart's changes to the adapters. "
            "Use FSDP instead (launch/fsdp.yaml, or --fsdp)."
        )
    if _is_set("ACCELERATE_USE_MEGATRON_LM") or _is_set("ACCELERATE_USE_PARALLELISM_CONFIG"):
        raise UserError(
            "the launcher's Megatron-LM and parallelism configs are not supported: each process "
            "trains on rows of its own. Use FSDP instead (launch/fsdp.yaml, or --fsdp)."
        )
    clipping = launcher_flag("gradient_clipping")
    if clipping and float(clipping) != config.max_grad_norm:
        raise UserError(
            f"the launcher's --gradient_clipping {clipping} reaches only DeepSpeed. "
            f"Give the script --max_grad_norm {clipping}."
        )


def _with_launcher_fsdp(config: Config) -> Config:
    if not _is_set("ACCELERATE_USE_FSDP"):
        return dataclasses.replace(config, fsdp=config.fsdp or config.fsdp_within_node)
    given = {name: value for name, value in os.environ.items() if name.startswith("FSDP_")}
    ignored = [
        f"{name.lower()}: {value}"
        for name, value in sorted(given.items())
        if (honoured := _FSDP_HONOURED.get(name, ("false", "None"))) and value not in honoured
    ]
    if ignored:
        warn(f"these options of the FSDP config are not honoured: {', '.join(ignored)}.")
    return dataclasses.replace(
        config,
        fsdp=True,
        fsdp_within_node=config.fsdp_within_node or "HYBRID_SHARD" in given.values(),
        gradient_checkpointing=config.gradient_checkpointing
        or _is_set("FSDP_ACTIVATION_CHECKPOINTING"),
    )


@contextmanager
def _hidden(variable: str) -> Iterator[None]:
    value = os.environ.pop(variable, None)
    try:
        yield
    finally:
        if value is not None:
            os.environ[variable] = value


def _is_set(variable: str) -> bool:
    return os.environ.get(variable, "").lower() in ("true", "1")
