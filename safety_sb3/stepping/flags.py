"""The tensors that callbacks get as `dones` and `timeouts` on a tensor env."""

from typing import Any

import numpy as np
import torch as th


class Flags(th.Tensor):
    """A bool tensor that NumPy's functions and array methods also take, since SB3's callbacks use those."""

    def __array__(self, dtype: Any = None, copy: Any = None) -> np.ndarray:
        return np.array(self.numpy(force=True), dtype)

    def __array_function__(self, function: Any, _types: Any, args: Any, kwargs: Any) -> Any:
        return function(*_in_numpy(args), **{name: _in_numpy(value) for name, value in kwargs.items()})

    def __array_ufunc__(self, function: Any, method: str, *args: Any, **kwargs: Any) -> Any:
        return self.__array_function__(getattr(function, method), (), args, kwargs)

    def astype(self, dtype: Any) -> np.ndarray:
        """A NumPy array of that type."""
        return np.array(self, dtype)

    def copy(self) -> np.ndarray:
        """A NumPy array."""
        return np.array(self)


def _in_numpy(value: Any) -> Any:
    if isinstance(value, list | tuple):
        return (list if isinstance(value, list) else tuple)(map(_in_numpy, value))
    return value.numpy(force=True) if isinstance(value, th.Tensor) else value
