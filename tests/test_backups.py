import numpy as np
import pytest
import torch
from hypothesis import given, strategies as st

import safety_sb3 as s3
from tests.toys import random_graph, winning_states

numbers = st.floats(-100, 100)
steps = {
    "mode": st.sampled_from(s3.MODES),
    "g": numbers,
    "l": numbers,
    "not_done": st.booleans(),
    "gamma": st.floats(0, 1),
}


@pytest.mark.parametrize("array", [float, np.array, torch.tensor])
@pytest.mark.parametrize(
    ("mode", "g", "l", "v_next", "not_done", "expected"),
    [
        ("safety", 1.0, 0.0, 0.5, 1.0, 0.55),
        ("safety", 0.2, 0.0, 0.5, 1.0, 0.2),
        ("safety", 1.0, 0.0, -1.0, 1.0, -0.8),
        ("safety", 0.3, 0.0, -1.0, 0.0, 0.3),
        ("reach-avoid", 1.0, -0.5, 0.5, 1.0, 0.4),
        ("reach-avoid", 1.0, 0.3, -2.0, 1.0, 0.3),
        ("reach-avoid", 0.1, -0.5, 0.5, 1.0, 0.04),
        ("reach-avoid", -0.2, 0.7, 0.5, 1.0, -0.2),
        ("reach-avoid", 1.0, -0.5, 0.5, 0.0, -0.5),
        ("cumulative", 1.0, 0.0, 0.5, 1.0, 1.45),
        ("cumulative", 1.0, 0.0, 0.5, 0.0, 1.0),
    ],
)
def test_worked_values(array, mode, g, l, v_next, not_done, expected):
    result = s3.target(mode, array(g), array(v_next), array(not_done), 0.9, l=array(l))
    assert float(result) == pytest.approx(expected, abs=1e-6)
    assert isinstance(result, torch.Tensor) == (array is torch.tensor)


def test_terminal_type_changes_only_the_ending():
    g, l, v_next, not_done = torch.ones(2), torch.full((2,), -0.5), torch.zeros(2), torch.tensor([False, True])
    assert s3.reach_avoid_target(g, l, v_next, not_done, 0.9, "g").tolist() == pytest.approx([1, -0.05])
    assert s3.reach_avoid_target(g, l, v_next, not_done, 0.9, "all").tolist() == pytest.approx([-0.5, -0.05])


def test_tensors_mix_with_numbers_and_keep_their_gradient():
    v_next = torch.tensor([0.5, 2.0], requires_grad=True)
    s3.avoid_target(1.0, v_next, 1, 0.9).sum().backward()
    assert v_next.grad.tolist() == pytest.approx([0.9, 0])


@given(a=numbers, b=numbers, **steps)
def test_monotone_and_contracting(mode, g, l, not_done, gamma, a, b):
    low, high = (s3.target(mode, g, v, not_done, gamma, l=l) for v in sorted([a, b]))
    assert -1e-9 <= high - low <= gamma * abs(a - b) + 1e-9


@given(v=numbers, factor=st.floats(1e-3, 1e3), **steps)
def test_a_change_of_unit_is_exact(mode, g, l, not_done, gamma, v, factor):
    scaled = s3.target(mode, factor * g, factor * v, not_done, gamma, l=factor * l)
    assert scaled / factor == pytest.approx(s3.target(mode, g, v, not_done, gamma, l=l), abs=1e-9)


@pytest.mark.parametrize("mode", [s3.AVOID, s3.REACH_AVOID])
@pytest.mark.parametrize("seed", range(25))
def test_tabular_fixed_point_matches_graph_search(mode, seed):
    edges, g, l = random_graph(np.random.default_rng(seed), 30)
    v = np.zeros(30)
    for _ in range(3000):
        v = s3.target(mode, g[edges], v[edges], g[edges] >= 0, 0.995, l=l[edges]).max(axis=1)
    np.testing.assert_array_equal(v >= 0, winning_states(edges, g, l if mode == s3.REACH_AVOID else None))


@pytest.mark.parametrize(
    ("arguments", "message"),
    [({"mode": "avoid"}, "'avoid' is unknown"), ({"l": None}, "l=None"), ({"terminal_type": "l"}, "terminal_type='l'")],
)
def test_refusals(arguments, message):
    with pytest.raises(s3.ContractError, match=message):
        s3.target(**{"mode": s3.REACH_AVOID, "g": 1, "v_next": 0, "not_done": 1, "gamma": 0.9, "l": 0} | arguments)
