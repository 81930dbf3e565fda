"""What differs between torch's versions, devices and modes."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from itertools import chain
from typing import Any

import torch as th


def widest_float(device: th.device) -> th.dtype:
    """float64, but for Apple's GPUs, which lack it."""
    return th.float32 if device.type == "mps" else th.float64


def keep_freed_memory() -> None:
    """Stop glibc from returning a batch's tensors to the system at each step, which can double a rollout's time.

    It keeps up to twice the largest block that was ever freed, if that is under 32 MB (see `mallopt(3)`). This block
    is never written to, so it costs nothing.
    """
    th.empty(30 * 2**20, dtype=th.uint8, device="cpu")


@contextmanager
def outside_inference_mode() -> Iterator[None]:
    """Tensors made in `torch.inference_mode()` can never be trained, nor written to outside it. Those made here can."""
    has_grad = th.is_grad_enabled()
    with th.inference_mode(False), th.set_grad_enabled(has_grad):
        yield


@contextmanager
def making_float32() -> Iterator[None]:
    """Modules made here are float32 whatever torch's default is, as are all that SB3 and the buffers feed them."""
    default = th.get_default_dtype()
    th.set_default_dtype(th.float32)
    try:
        yield
    finally:
        th.set_default_dtype(default)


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


def has_forward_hooks(*modules: th.nn.Module) -> bool:
    """Whether a hook may run with any of these modules, counting the hooks on all modules."""
    own = (may_have_hooks(module, "_forward_hooks", "_forward_pre_hooks") for module in modules)
    return may_have_hooks(th.nn.modules.module, "_global_forward_hooks", "_global_forward_pre_hooks") or any(own)


class Watch:
    """Notices any change to networks, quickly enough to be asked at every step.

    It compares the bytes of tensors on the CPU, since torch does not count all writes: not those of SB3's
    `load_from_vector`, for one. Reading from another device would wait for it, so there it goes by torch's count.
    """

    def __init__(self, *networks: th.nn.Module) -> None:
        self.networks = networks
        self._look_anew([])

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), self.networks

    def stamp(self) -> object:
        """The same object for as long as nothing has changed."""
        if not self._held or any(self._empty) or self._find_places() != self._places:
            self._look_anew([module for network in self.networks for module in network.modules()])
        if not all(map(bytearray.__eq__, self._copies, self._views)) or self._counts != [*map(_trace, self._others)]:
            self._note_contents()
        return self._stamp

    def _find_places(self) -> list[int]:
        # A module whose method is replaced gains an attribute.
        sizes, addresses = map(len, self._attributes), map(th.Tensor.data_ptr, self._tensors)
        return [*map(id, chain.from_iterable(self._members)), *addresses, *sizes]

    def _look_anew(self, modules: list[th.nn.Module]) -> None:
        names = "_modules", "_parameters", "_buffers", "_forward_hooks", "_forward_pre_hooks"
        dicts = [vars(module)[name] for module in modules for name in names]
        dicts += [vars(one) for one in modules if type(one).get_extra_state is not th.nn.Module.get_extra_state]
        self._empty, self._members = [one for one in dicts if not one], [one.values() for one in dicts if one]
        # Held, so that nothing new gets the id of something old.
        self._held = list(chain.from_iterable(self._members))
        self._tensors = [one for one in self._held if isinstance(one, th.Tensor)]
        self._views = [one.detach().numpy().data for one in self._tensors if one.is_cpu and one.is_contiguous()]
        self._others = [one for one in self._tensors if not (one.is_cpu and one.is_contiguous())]
        self._attributes = [*map(vars, modules)]
        self._places = self._find_places()
        self._note_contents()

    def _note_contents(self) -> None:
        self._copies, self._counts = [*map(bytearray, self._views)], [*map(_trace, self._others)]
        self._stamp = object()


def _trace(tensor: th.Tensor) -> Any:
    """It changes when the tensor is written to. Where that cannot be told, it changes every time."""
    if tensor.is_cpu:
        return tensor.detach().numpy().tobytes()
    return object() if tensor.is_inference() or not hasattr(tensor, "_version") else tensor._version
