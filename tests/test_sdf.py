import numpy as np
import pytest
import torch
from scipy.spatial import KDTree

import safety_sb3 as s3
from safety_sb3 import sdf

POINTS = np.random.default_rng(0).uniform(-3, 3, (500, 2))
T = np.linspace(0, 1, 4001)[:, None]
CORNERS = np.array([[-1, 0], [2, 0], [2, 1], [-1, 1], [-1, 0]])
X, Y = POINTS.T
# Each shape with points along its boundary, and which of POINTS are inside.
SHAPES = {
    "ball": (
        lambda p: sdf.ball(p, [1, 0], 1.5),
        [1, 0] + 1.5 * np.c_[np.cos(2 * np.pi * T), np.sin(2 * np.pi * T)],
        (X - 1) ** 2 + Y**2 < 2.25,
    ),
    "box": (
        lambda p: sdf.box(p, [-1, 0], [2, 1]),
        np.concatenate([CORNERS[i] + T * (CORNERS[i + 1] - CORNERS[i]) for i in range(4)]),
        (X > -1) & (X < 2) & (Y > 0) & (Y < 1),
    ),
    "strip": (
        lambda p: sdf.box(p, [-np.inf, -1], [np.inf, 1]),
        np.concatenate([[-3, y] + T * [6, 0] for y in (-1, 1)]),
        abs(Y) < 1,
    ),
    "half space": (lambda p: sdf.half_space(p, [3, 4], 4), [-4, 4] + T * [8, -6], 3 * X + 4 * Y < 4),
}


@pytest.mark.parametrize("shape", SHAPES)
@pytest.mark.parametrize("convert", [np.asarray, torch.as_tensor])
def test_the_distance_is_that_to_the_nearest_boundary_point(shape, convert):
    function, boundary, inside = SHAPES[shape]
    result = function(convert(POINTS))
    assert type(result) is type(convert(POINTS))
    np.testing.assert_allclose(result, np.where(inside, -1, 1) * KDTree(boundary).query(POINTS)[0], atol=2e-3)
    assert function(POINTS[0].tolist()) == pytest.approx(float(result[0]))


@pytest.mark.parametrize("convert", [np.asarray, torch.as_tensor])
def test_unions_and_intersections(convert):
    distances = [function(convert(POINTS)) for function, _, _ in SHAPES.values()]
    insides = [inside for _, _, inside in SHAPES.values()]
    np.testing.assert_array_equal(sdf.union(*distances) < 0, np.any(insides, axis=0))
    np.testing.assert_array_equal(sdf.intersection(*distances) < 0, np.all(insides, axis=0))


def test_integer_points_one_number_for_all_axes_and_gradients():
    assert sdf.ball(torch.tensor([[3, 4]]), 0, 0.5).tolist() == [4.5]
    assert sdf.half_space([1, 1], 1) == pytest.approx(2**0.5)
    point = torch.tensor([0.5, 0.1], requires_grad=True)
    sdf.box(point, -1, 1).backward()
    assert point.grad.tolist() == [1, 0]


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: sdf.ball(POINTS[:, 0], [0.0], 1), "last axis"),
        (lambda: sdf.ball(POINTS, 0, -1), "radius=-1"),
        (lambda: sdf.box(POINTS, [0, 2], 1), "low <= high"),
        (lambda: sdf.half_space(POINTS, [0, 0]), "no direction"),
    ],
)
def test_bad_shapes(call, message):
    with pytest.raises(s3.ContractError, match=message):
        call()
