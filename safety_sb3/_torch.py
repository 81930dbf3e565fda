"""What differs between torch's versions, devices and modes."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch as th


def widest_float(device: th.device) -> th.dtype:
    """float64, but for Apple's GPUs, which lack it."""
    return th.float32 if device.type == "mps" else th.float64


@contextmanager
def outside_inference_mode() -> Iterator[None]:
    """Tensors made in `torch.inference_mode()` can never be trained, nor written to outside it. Those made here can."""
    has_grad = th.is_grad_enabled()
    with th.inference_mode(False), th.set_grad_enabled(has_grad):
        yield


def private(name: str) -> Any:
    """A function that torch does not promise to keep, or None."""
    return getattr(th, name, None)


def foreach(method: str, tensors: Sequence[th.Tensor], *args: Any, **kwargs: Any) -> Any:
    """Call a method of each tensor, in one call to torch if it can. A list argument has an entry for each tensor."""
    if (together := private(f"_foreach_{method}")) is not None:
        return together(tensors, *args, **kwargs)
    rows = zip(tensors, *(arg if isinstance(arg, list) else [arg] * len(tensors) for arg in args), strict=True)
    return [getattr(tensor, method)(*rest, **kwargs) for tensor, *rest in rows]


def may_have_hooks(owner: Any, *names: str) -> bool:
    """Whether any of these private lists of hooks has one, or is no longer where it was."""
    return any(getattr(owner, name, True) for name in names)


def write_count(tensor: th.Tensor) -> Any:
    """It changes when the tensor is written to. Where torch does not count, it changes every time."""
    return object() if tensor.is_inference() or not hasattr(tensor, "_version") else tensor._version


def write_stamp(tensors: Sequence[th.Tensor]) -> list[Any]:
    """It changes when any is written to, also by SB3's `load_from_vector`, whose writes torch does not count."""
    stamp = [(write_count(tensor), tensor.data_ptr()) for tensor in tensors]
    # Reading from a GPU would make every step wait for it.
    near = [tensor.detach() for tensor in tensors if tensor.is_cpu and tensor.is_floating_point()]
    return [*stamp, th.stack(foreach("norm", near)).numpy().tobytes()] if near else stamp
