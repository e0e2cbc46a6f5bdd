"""A second device, "sim", whose tensors hold real numbers in the CPU's memory.

An operation that mixes devices raises, and waits, copies and operations are counted. Importing this
changes torch for good, so it needs a process of its own. It does not cover DDP, FSDP,
torch.compile, paged optimizers, or branches on the name "cuda".
"""

import os
import sys
from collections import Counter
from contextlib import nullcontext
from functools import partial

import torch
from torch.utils import _pytree as tree
from torch.utils import backend_registration
from torch.utils._python_dispatch import TorchDispatchMode

aten, CPU_KEYS = torch.ops.aten, torch._C.DispatchKeySet(torch._C.DispatchKey.CPU)


class Backend(backend_registration._DummyBackendModule):
    get_amp_supported_dtype = staticmethod(lambda: [torch.bfloat16, torch.float16])
    is_bf16_supported = staticmethod(lambda: True)
    get_rng_state = staticmethod(lambda device=None: torch.get_rng_state())
    set_rng_state = staticmethod(lambda state, device=None: torch.set_rng_state(state))
    device = staticmethod(lambda device: nullcontext())


backend_registration._setup_privateuseone_for_python_backend("sim", Backend())
SIM, HOST = torch.device("sim:0"), torch.device("cpu")
os.environ["ACCELERATE_TORCH_DEVICE"] = "sim:0"
torch.accelerator.is_available = lambda: True
torch.accelerator.empty_cache = lambda: None
torch.get_device_module = lambda device=None: torch.sim
torch.autograd.set_multithreading_enabled(False)


def alias(tensor, device):
    """The same memory, said to be on another device."""
    old = tensor.untyped_storage()
    new = torch._C._construct_storage_from_data_pointer(old.data_ptr(), device, old.nbytes())
    new.owner = old
    if device == SIM:
        empty = torch._C._acc.create_empty_tensor((0,), tensor.dtype)
    else:
        empty = torch.empty(0, dtype=tensor.dtype)
    layout = tensor.storage_offset(), tensor.shape, tensor.stride()
    return aten.set_.source_Storage_storage_offset.redispatch(CPU_KEYS, empty, new, *layout)


def autocast(op, *args, **kwargs):
    dtype = torch.get_autocast_dtype("sim")
    args, kwargs = tree.tree_map_only(
        torch.Tensor, lambda t: t.to(dtype) if t.is_floating_point() else t, (args, kwargs)
    )
    with torch.autocast("sim", enabled=False):
        return op(*args, **kwargs)


def empty_strided(size, stride, dtype=None, **_):
    return alias(torch.empty_strided(size, stride, dtype=dtype), SIM)


def copy_from(source, target, non_blocking=False):
    if COUNTING and not non_blocking:
        COUNTING[0].waits[caller()] += 1
    alias(target, HOST).copy_(alias(source, HOST))
    return target


COUNTING = []
kernels, others = torch.library.Library("aten", "IMPL"), torch.library.Library("_", "IMPL")
for name in ("as_strided", "view", "_reshape_alias", "unfold"):  # these change metadata only
    kernels.impl(name, partial(getattr(aten, name).default.redispatch, CPU_KEYS), "PrivateUse1")
for key in ("PrivateUse1", "AutogradPrivateUse1"):  # lets `parameter.data = ...` change device
    kernels.impl("_has_compatible_shallow_copy_type", lambda a, b: True, key)
others.fallback(torch.library.fallthrough_kernel, "AutocastPrivateUse1")
for name in ("linear", "mm", "matmul", "addmm", "bmm", "scaled_dot_product_attention"):
    kernels.impl(name, partial(autocast, getattr(aten, name).default), "AutocastPrivateUse1")
# torch.tensor(data, device=...) and Tensor.tolist() pass by dispatch modes.
kernels.impl("empty_strided", empty_strided, "PrivateUse1")
kernels.impl("_copy_from", copy_from, "PrivateUse1")


def caller():
    frame = sys._getframe()
    while "/torch/" in frame.f_code.co_filename or frame.f_code.co_filename == __file__:
        frame = frame.f_back
    return f"{frame.f_code.co_filename}:{frame.f_code.co_name}"


class Simulation(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.reset()
        COUNTING[:] = [self]

    def reset(self):
        self.waits = Counter()  # by the function that waits
        self.blocking_bytes = 0  # copied between host and device while the host waits
        self.made = Counter()  # numbers that operations return, by "device operation dtype"

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        if op is aten._has_compatible_shallow_copy_type.default:
            return True
        kwargs = dict(kwargs or {})
        given = [t for t in tree.tree_leaves((args, kwargs)) if torch.is_tensor(t)]
        is_on_sim, target = any(t.device.type == "sim" for t in given), kwargs.get("device")
        ends_on_sim = target.type == "sim" if target else is_on_sim
        if op.is_view or torch.Tag.inplace_view in op.tags or op is aten._unsafe_view.default:
            return op(*args, **kwargs)
        if not (is_on_sim or ends_on_sim):
            return self.note(op, op(*args, **kwargs), "cpu")
        self.check(op, args, kwargs, given, ends_on_sim)
        if target and ends_on_sim:
            kwargs["device"] = HOST
        originals = {}

        def to_host(tensor):
            moved = alias(tensor, HOST) if tensor.device.type == "sim" else tensor
            originals[id(moved)] = tensor
            return moved

        def back(tensor):
            if id(tensor) in originals or not ends_on_sim:
                return originals.get(id(tensor), tensor)
            return alias(tensor, SIM)

        args, kwargs = tree.tree_map_only(torch.Tensor, to_host, (args, kwargs))
        return tree.tree_map_only(torch.Tensor, back, self.note(op, op(*args, **kwargs), "sim"))

    def note(self, op, result, device):
        if torch.is_tensor(result):
            self.made[f"{device} {op.overloadpacket.__name__} {result.dtype}"] += result.numel()
        return result

    def check(self, op, args, kwargs, given, ends_on_sim):
        name, on_host = op.overloadpacket.__name__, [t for t in given if t.device.type != "sim"]
        takes_host_indices = name.startswith("index") and name != "index_select"
        if name in ("_to_copy", "copy_"):
            is_blocking = not (kwargs.get("non_blocking") or args[2:] == (True,))
            if is_blocking and (on_host or not ends_on_sim):
                self.waits[caller()] += 1
                dtype = kwargs.get("dtype") or given[0].dtype
                self.blocking_bytes += given[0].numel() * dtype.itemsize
        elif any(t.ndim for t in on_host) and not (takes_host_indices and args[0].device == SIM):
            raise RuntimeError(f"{op} mixes devices in {caller()}")
        elif name in ("_local_scalar_dense", "nonzero", "equal"):
            self.waits[caller()] += 1
        if kwargs.get("generator"):
            raise RuntimeError(f"a CPU generator for a device's tensor in {caller()}")
