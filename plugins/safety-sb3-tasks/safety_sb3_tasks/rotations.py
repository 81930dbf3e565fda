"""Parts of the rotation matrix of unit quaternions, scalar first, for NumPy and torch."""

from typing import Any


def third_column(quaternion: Any) -> tuple[Any, Any, Any]:
    """The body's upward axis, in the world's frame."""
    w, x, y, z = (quaternion[..., i] for i in range(4))
    return 2 * (x * z + w * y), 2 * (y * z - w * x), 1 - 2 * (x * x + y * y)


def third_row(quaternion: Any) -> tuple[Any, Any, Any]:
    """The world's upward axis, in the body's frame."""
    w, x, y, z = (quaternion[..., i] for i in range(4))
    return 2 * (x * z - w * y), 2 * (y * z + w * x), 1 - 2 * (x * x + y * y)
