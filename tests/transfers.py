"""A device's rules, played on the CPU: each tensor is marked as the host's or the device's, and crossings are noted."""

import sys
from contextlib import contextmanager
from pathlib import Path
from unittest import mock

import numpy as np
import torch
from torch.overrides import TorchFunctionMode

from safety_sb3.storage.columns import Storage

READS = {"item", "tolist", "__bool__", "__float__", "__int__", "__index__"}
SIZED_BY_VALUES = {"nonzero", "masked_select", "unique", "linalg_eigh", "equal", "allclose"}
LOOKS = {"__get__", "__set__", "_has_compatible_shallow_copy_type", "type_as", "_assert_tensor_metadata"}


def on_host(tensor):
    return vars(tensor).get("on_host", False)


def marked(result, is_host):
    for one in leaves(result):
        if isinstance(one, torch.Tensor):
            vars(one)["on_host"] = is_host
    return result


def leaves(value):
    return [leaf for one in value for leaf in leaves(one)] if isinstance(value, list | tuple) else [value]


class Transfers(TorchFunctionMode):
    """Whatever is given a device is the device's. Other new tensors, and what `cpu` gives, are the host's.

    Attributes:
        blocking: The file and the call of each transfer that waits for the device, in either direction.
        queued: The same for copies to the device that were made with `non_blocking`.
    """

    def __init__(self):
        super().__init__()
        self.blocking, self.queued = [], []

    def note(self, name, is_queued=False):
        frame = sys._getframe(2)
        while frame.f_back and "/torch/" in frame.f_code.co_filename:
            frame = frame.f_back
        (self.queued if is_queued else self.blocking).append(f"{Path(frame.f_code.co_filename).name}: {name}")

    def __torch_function__(self, function, types, args=(), kwargs=None):
        name, kwargs = getattr(function, "__name__", ""), kwargs or {}
        result, given = function(*args, **kwargs), leaves([args, list(kwargs.values())])
        tensors = [one for one in given if isinstance(one, torch.Tensor)]
        far = [one for one in tensors if not on_host(one)]
        if name in LOOKS:
            return marked(result, not far) if name == "__get__" and function.__self__.__name__ != "grad" else result
        if name in ("to", "tensor", "as_tensor") or not tensors:
            is_host = not isinstance(args[0], torch.Tensor) or on_host(args[0]) if args else True
            goes = kwargs.get("device") is not None or any(isinstance(one, torch.device) for one in args)
            goes |= name == "to" and any(not on_host(one) for one in tensors[1:])
            if goes and is_host and name in ("to", "tensor", "as_tensor"):
                self.note(name, kwargs.get("non_blocking", False))
                result = result.clone()
            if name == "to" and args[1:2] == ("cpu",):
                self.blocking += [] if is_host else ["to the host"]
                return marked(result.clone(), True)
            return marked(result, is_host and not goes)
        if not far:
            return marked(result, True)
        if name in ("cpu", "numpy"):
            assert name == "cpu" or kwargs.get("force"), "NumPy cannot read a device's memory"
            self.note(name)
            return marked(result.clone(), True) if name == "cpu" else result
        near = [one for one in tensors if on_host(one) and one.ndim]
        if name in ("__getitem__", "__setitem__", "copy_"):
            index = () if name == "copy_" else args[1] if isinstance(args[1], tuple) else (args[1],)
            is_masked = any(getattr(one, "dtype", None) is torch.bool for one in index)
            if near or is_masked or any(isinstance(one, list | np.ndarray) for one in index):
                self.note(name, kwargs.get("non_blocking", False))
            return result
        assert not near, f"{name} got tensors of the host and of the device"
        if name in READS | SIZED_BY_VALUES:
            self.note(name)
        return result


@contextmanager
def as_on_a_device():
    """Within the block, buffers and updates take the branches that they take on a GPU."""

    def column(buffer, shape=(), dtype=torch.float32):
        return torch.zeros(buffer.buffer_size, buffer.n_envs, *shape, dtype=dtype, device=buffer.device)

    def moved(module, *args, original=torch.nn.Module.to, **kwargs):
        marked([*module.parameters(), *module.buffers()], False)
        return original(module, *args, **kwargs)

    def from_numpy(array, original=torch.from_numpy):
        return marked(original(array), True)

    with (
        mock.patch.object(torch.Tensor, "is_cpu", property(on_host), create=True),
        mock.patch.object(torch, "from_numpy", from_numpy),
        mock.patch.object(torch.nn.Module, "to", moved),
        mock.patch.object(Storage, "_column", column),
        Transfers() as transfers,
    ):
        yield transfers
