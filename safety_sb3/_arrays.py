"""Elementwise operations that accept numbers, NumPy arrays and torch tensors, without importing torch."""

import sys
from types import ModuleType
from typing import Any, TypeAlias

import numpy as np

Array: TypeAlias = Any
"""A number, a NumPy array or a torch tensor."""
_NUMPYS = frozenset({np.ndarray, float, bool})


def namespace(*arrays: Array) -> ModuleType:
    """`torch` if any argument is a tensor, else `numpy`."""
    # Whoever holds a tensor has imported torch already.
    torch = sys.modules.get("torch")
    for array in arrays if torch else ():
        # Asking `isinstance` about torch's class is slow.
        if type(array) is not np.ndarray and isinstance(array, torch.Tensor):  # type: ignore[union-attr]
            return torch  # type: ignore[return-value]
    return np


def upload(values: Any, device: Any, dtype: Any = None) -> Array:
    """`torch.as_tensor`. Numbers and arrays are queued for a CUDA device, where that would wait for all its work."""
    torch = sys.modules["torch"]
    if isinstance(values, torch.Tensor):
        return torch.as_tensor(values, dtype=dtype, device=device)
    is_ready = dtype is None and type(values) is np.ndarray
    tensor = torch.from_numpy(values) if is_ready else torch.as_tensor(values, dtype=dtype)
    # CUDA has copied pageable memory by the time that the call returns. Other devices may read it later.
    return tensor.to(device, non_blocking=device.type in ("cuda", "cpu"))


def _elementwise(operation: str, *arrays: Array) -> Array:
    xp = np if _NUMPYS.issuperset(map(type, arrays)) else namespace(*arrays)
    if xp is not np and not all(isinstance(array, xp.Tensor) for array in arrays):
        device = next(array.device for array in arrays if isinstance(array, xp.Tensor))
        arrays = tuple(array if isinstance(array, xp.Tensor) else upload(array, device) for array in arrays)
    return getattr(xp, operation)(*arrays)


def like(values: Any, array: Array) -> Array:
    """`values` as a NumPy array, or as a tensor beside `array` if that is one."""
    return np.asarray(values) if namespace(array) is np else upload(values, array.device, array.dtype)


def take_along(array: Array, index: Array, axis: int) -> Array:
    """NumPy's `take_along_axis`, for tensors too."""
    xp = namespace(array)
    return (np.take_along_axis if xp is np else xp.take_along_dim)(array, index, axis)


def minimum(a: Array, b: Array) -> Array:
    """The smaller of each pair, for numbers, NumPy arrays and tensors.

    Args:
        a: One side.
        b: The other.
    """
    return _elementwise("minimum", a, b)


def maximum(a: Array, b: Array) -> Array:
    """The larger of each pair, for numbers, NumPy arrays and tensors.

    Args:
        a: One side.
        b: The other.
    """
    return _elementwise("maximum", a, b)


def where(condition: Array, a: Array, b: Array) -> Array:
    """A choice for each entry, for numbers, NumPy arrays and tensors.

    Args:
        condition: Where to take `a`.
        a: What is taken there.
        b: What is taken elsewhere.
    """
    return _elementwise("where", condition, a, b)[()]
