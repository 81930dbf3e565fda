"""A function of tensors as a flat list of NumPy calls on fixed memory.

On one observation, nearly all of a filter's time goes into Python and torch's dispatch. A tape leaves out both, every
view, and all that does not depend on the input. It is recorded from the torch code, so nothing is written twice.
With numba, runs of its calls become one.
"""

import threading
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np
import torch as th
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode

from safety_sb3 import kernels
from safety_sb3._swap import swapped

_Call = Callable[[], Any]
_ELEMENTWISE = {
    **{name: getattr(np, name) for name in ("add", "minimum", "maximum", "tanh", "exp", "abs")},
    **{"sub": np.subtract, "mul": np.multiply, "div": np.divide, "neg": np.negative},
    **{"eq": np.equal, "ne": np.not_equal, "lt": np.less, "le": np.less_equal},
    **{"gt": np.greater, "ge": np.greater_equal},
    **{"bitwise_and": np.bitwise_and, "bitwise_or": np.bitwise_or, "bitwise_not": np.invert},
}
_REDUCTIONS = {"all": np.logical_and, "sum": np.add, "amin": np.minimum, "amax": np.maximum, "mean": np.add}
_COPIES = "clone", "_to_copy"
_READS_VALUES = {th.Tag.data_dependent_output, th.Tag.dynamic_output_shape}
_LEAVES_TORCH = {"numpy", "__array__", "tolist", "data_ptr", "__dlpack__"}
_RECORDING = threading.Lock()
"""Recording changes a setting of the whole process."""


class Tape:
    """It gives what `function` does, but for rounding, while all that it reads besides its arguments stays the same.

    Args:
        function: From tensors on the CPU to tensors.
        inputs: Arguments of the shapes and types of all later ones.

    Attributes:
        is_complete: False if the function branches on values, takes them out of torch, draws random numbers or writes
            in place. Do not play it.
    """

    def __init__(self, function: Callable[..., Sequence[th.Tensor]], inputs: Sequence[np.ndarray]) -> None:
        with _RECORDING, th.inference_mode(False), th.no_grad(), th.autocast("cpu", enabled=False):
            own = [th.tensor(array) for array in inputs]
            # The checks in torch's distributions branch on values. They run this once, which refuses broken weights.
            function(*own)
            recorder = _Recorder(own)
            with swapped(th.distributions.Distribution, _validate_args=False), recorder, _Exits(recorder):
                outputs = function(*own)
        self.is_complete, self._calls, self._lock = recorder.is_complete, recorder.calls, threading.Lock()
        self._played = kernels.fused(self._calls) if self.is_complete else []
        self._inputs, self._outputs = [*map(_as_array, own)], [*map(_as_array, outputs)]

    def play(self, inputs: Sequence[np.ndarray]) -> list[np.ndarray]:
        """The outputs for these arrays, in memory of their own."""
        with self._lock, np.errstate(all="ignore"):
            for place, array in zip(self._inputs, inputs, strict=True):
                place[...] = array
            for call in self._played:
                call()
            return [*map(np.ndarray.copy, self._outputs)]


def _as_array(tensor: th.Tensor) -> np.ndarray:
    return tensor.detach().numpy()


def _tensors(*values: Any) -> list[th.Tensor]:
    flat = [one for value in values for one in (value if isinstance(value, list | tuple) else [value])]
    return [one for one in flat if isinstance(one, th.Tensor)]


def _places(*values: Any) -> set[int]:
    """Where the memory of the tensors among these begins."""
    return {one.untyped_storage().data_ptr() for one in _tensors(*values)} - {0}


class _Recorder(TorchDispatchMode):
    def __init__(self, inputs: list[th.Tensor]) -> None:
        super().__init__()
        self.calls: list[_Call] = []
        self.is_complete, self._varying = True, _places(inputs)
        # Alive while recording, so that no later tensor gets their memory.
        self._kept: list[Any] = []

    def __torch_dispatch__(self, operator: Any, _types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        result, read = operator(*args, **kwargs), _places(*args, *kwargs.values())
        is_varying = bool(read & self._varying)
        is_random = th.Tag.nondeterministic_seeded in operator.tags
        if is_random or operator._schema.is_mutable or (is_varying and _READS_VALUES.intersection(operator.tags)):
            self.is_complete = False
        elif is_varying and not (written := _places(result)) <= read:
            self._varying |= written
            name = operator.__name__.partition(".")[0]
            is_plain = isinstance(result, th.Tensor) and (not kwargs or name in _COPIES)
            in_numpy = is_plain and _in_numpy(name, _as_array(result), *args)
            self._kept.append((args, result))
            in_torch = partial(_in_torch, operator, args, kwargs, [*map(_as_array, _tensors(result))])
            self.calls += map(self._laid_out, in_numpy or [in_torch])
        return result

    def _laid_out(self, call: Any) -> _Call:
        """The call with its constants in the result's shape, since NumPy takes several times as long to broadcast."""
        if call.func is np.ndarray.dot and not self._varies(call.args[1]):
            return partial(call.func, call.args[0], np.ascontiguousarray(call.args[1]), call.args[2])
        if not isinstance(call.func, np.ufunc):
            return call
        *operands, out = call.args
        arrays = [one if self._varies(one) else np.broadcast_to(one, out.shape).copy() for one in operands]
        return partial(call.func, *arrays, out=out)

    def _varies(self, array: np.ndarray) -> bool:
        """Only for a tensor's own array. So a composite may keep nothing but constants in memory of its own."""
        return isinstance(array.base, th.Tensor) and bool(_places(array.base) & self._varying)


class _Exits(TorchFunctionMode):
    """Notices values that leave torch, where the recorder would lose them and take what comes back for a constant."""

    def __init__(self, recorder: _Recorder) -> None:
        super().__init__()
        self._recorder = recorder

    def __torch_function__(self, function: Any, _types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if getattr(function, "__name__", "") in _LEAVES_TORCH and _places(*args) & self._recorder._varying:
            self._recorder.is_complete = False
        return function(*args, **kwargs or {})


def _in_torch(operator: Any, args: Any, kwargs: Any, places: list[np.ndarray]) -> None:
    for place, result in zip(places, _tensors(operator(*args, **kwargs)), strict=True):
        place[...] = result.numpy(force=True)


def _in_numpy(name: str, out: np.ndarray, *args: Any) -> list[_Call] | None:
    """Calls that write `result`, if they are known, and no type is promoted: NumPy has other rules for that."""
    if name in _COPIES:
        return [partial(np.copyto, out, _as_array(args[0]), "unsafe")] if out.dtype in (np.float32, bool) else None
    if name == "mul" and [getattr(one, "dtype", None) for one in args] == [th.float32, th.bool]:
        return [partial(np.multiply, *map(_as_array, args), out)]
    if name == "cat":
        pieces = [_as_array(one) for one in args[0]]
        is_uniform = all((one.dtype, one.ndim) == (out.dtype, out.ndim) for one in pieces)
        return [partial(np.concatenate, pieces, args[1] if args[1:] else 0, out)] if is_uniform else None
    tensors = [one for one in args[name == "where" :] if isinstance(one, th.Tensor)]
    if len({one.dtype for one in tensors}) != 1 or tensors[0].dtype not in (th.float32, th.bool):
        return None
    dtype = _as_array(tensors[0]).dtype
    if out.dtype not in (dtype, bool):
        return None
    if name in _REDUCTIONS and args[1:] and args[1] not in (None, []):
        x, axes = _as_array(args[0]), tuple(np.atleast_1d(args[1]).tolist())
        if x.size == out.size and x.dtype == out.dtype:
            return [partial(np.copyto, out, np.squeeze(x, axes) if x.ndim > out.ndim else x)]
        reduction = partial(_REDUCTIONS[name].reduce, x, axes, None, out, x.ndim == out.ndim)
        return [reduction, *[partial(np.divide, out, np.float32(x.size // out.size), out)] * (name == "mean")]
    if dtype.kind == "b" and not all(isinstance(one, th.Tensor | bool) for one in args):
        return None
    if name in _COMPOSITES or (name in _ELEMENTWISE and len(args) == _ELEMENTWISE[name].nin):
        arrays = [_as_array(one) if isinstance(one, th.Tensor) else _as_constant(one, dtype) for one in args]
        if name in _COMPOSITES:
            return _COMPOSITES[name](out, *arrays)
        return [partial(_ELEMENTWISE[name], *arrays, out)]
    return None


def _as_constant(number: float | None, dtype: np.dtype) -> np.ndarray | None:
    return None if number is None else np.array(number, dtype)


def _addmm(out: np.ndarray, bias: np.ndarray, x: np.ndarray, weight: np.ndarray) -> list[_Call]:
    return [partial(np.ndarray.dot, x, weight, out), partial(np.add, out, bias, out)]


def _addcmul(out: np.ndarray, start: np.ndarray, a: np.ndarray, b: np.ndarray) -> list[_Call]:
    return [partial(np.multiply, a, b, out), partial(np.add, out, start, out)]


def _clamp(out: np.ndarray, x: np.ndarray, low: Any = None, high: Any = None) -> list[_Call]:
    raised: list[_Call] = [] if low is None else [partial(np.maximum, x, low, out)]
    return raised if high is None else [*raised, partial(np.minimum, out if raised else x, high, out)]


def _silu(out: np.ndarray, x: np.ndarray) -> list[_Call]:
    steps: Any = (np.negative, x), (np.exp, out), (np.add, out, np.ones_like(out)), (np.divide, x, out)
    return [partial(*step, out) for step in steps]


def _where(out: np.ndarray, condition: np.ndarray, chosen: np.ndarray, other: np.ndarray) -> list[_Call]:
    return [partial(np.copyto, out, other), partial(np.copyto, out, chosen, "no", condition)]


_COMPOSITES: dict[str, Callable[..., list[_Call]]] = {
    "addmm": _addmm,
    "addcmul": _addcmul,
    "clamp": _clamp,
    "silu": _silu,
    "where": _where,
    "relu": lambda out, x: _clamp(out, x, np.zeros_like(x)),
}


class Tapes:
    """The tape of one function, kept up to date. A copy or a pickle of it has none, as a tape is tied to its memory."""

    _PATIENCE = 100
    """The first call records. After a change, so many go without, lest a model that trains be recorded at each step."""

    def __init__(self) -> None:
        self._stamp: Any = None
        self._tape: Tape | None = None
        self._wait, self._lock = 1, threading.Lock()

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), ()

    def current(self, stamp: Any, record: Callable[[], Tape | None]) -> Tape | None:
        """A complete tape that was recorded under this stamp, if there is one."""
        with self._lock:
            if stamp != self._stamp:
                self._tape, self._wait, self._stamp = None, 1 if self._stamp is None else self._PATIENCE, stamp
            self._wait -= 1
            if self._wait == 0 and (tape := record()) is not None and tape.is_complete:
                self._tape = tape
            return self._tape
