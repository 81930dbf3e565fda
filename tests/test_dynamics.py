"""Each kind of dynamics against a closed form, and the store of transitions."""

import numpy as np
import pytest
import torch as th
from gymnasium import spaces

import safety_sb3 as s3
from tests.known import perfect_cart

RNG = np.random.default_rng(0)
OBS, PUSH = RNG.uniform(-1, 1, (200, 2)), RNG.uniform(-1, 1, (200, 1))
PLANE = spaces.Box(-np.inf, np.inf, (2,))


def cart(obs, action):
    """Constant acceleration for 0.05 s, between walls at plus and minus 1."""
    after = obs + np.column_stack([0.05 * obs[:, 1] + 0.00125 * action[:, 0], 0.05 * action[:, 0]])
    return after, 1 - np.abs(after[:, 0])


class Cart(s3.Dynamics):
    def __call__(self, obs, action):
        return cart(obs, action)


def assert_steps(got, expected, atol=1e-6):
    np.testing.assert_allclose(np.column_stack(got), np.column_stack(expected), atol=atol)


@pytest.mark.parametrize("thing", [cart, Cart()], ids=["function", "subclass"])
def test_every_kind_takes_the_same_step_on_arrays_on_tensors_and_in_a_filter(thing):
    dynamics = s3.as_dynamics(thing)
    assert_steps(dynamics(OBS, PUSH), cart(OBS, PUSH))
    *step, signals = dynamics.simulate(PLANE, th.tensor(OBS).float(), th.tensor(PUSH).float())
    assert_steps(step, cart(OBS, PUSH))
    assert (step[0].dtype, signals) == (th.float32, {})
    intervened = s3.RolloutFilter(perfect_cart(with_q=False), thing, 1, -9.0, clearance=0.3)(OBS, PUSH)[1]
    np.testing.assert_array_equal(intervened, cart(OBS, PUSH)[1] < 0.3)


def test_signals_follow_g_and_dynamics_that_work_in_place_change_nothing_of_the_callers():
    def in_place(obs, action):
        obs[:], g = cart(obs, action)
        action *= 10
        return obs, g, obs[:, 1]

    obs, actions, (after, g) = th.tensor(OBS), th.tensor(PUSH), cart(OBS, PUSH)
    *step, signals = s3.as_dynamics(in_place).simulate(PLANE, obs, actions, ["l_x"])
    assert_steps([*step, signals["l_x"], obs, actions], [after, g, after[:, 1], OBS, PUSH])


def test_whole_numbers_in_a_box_of_floats_are_not_rounded_and_categories_stay_whole():
    space = spaces.Dict(x=PLANE, gear=spaces.Discrete(3))
    dynamics = s3.as_dynamics(lambda obs, action: ({"x": obs["x"] + 0.5, "gear": obs["gear"] + 1}, action))
    after, _, _ = dynamics.simulate(space, {"x": th.tensor([[1, 2]]), "gear": th.tensor([1])}, th.ones(1, 1))
    assert (after["x"].tolist(), after["gear"].tolist(), after["gear"].dtype) == ([[1.5, 2.5]], [2], th.int64)


@pytest.mark.parametrize(
    ("thing", "signals", "message"),
    [
        (3, (), "Pass a function as dynamics"),
        (Cart, (), "an instance of Dynamics"),
        (cart, ["l_x"], r"the tuple \(next_obs, g, l_x\)"),
        (lambda obs, _: obs, (), "must return the tuple"),
        (lambda obs, _: (obs, 1.0), (), "returned the shapes"),
    ],
)
def test_dynamics_that_do_not_fit_are_refused(thing, signals, message):
    with pytest.raises(s3.ContractError, match=message):
        s3.as_dynamics(thing).simulate(PLANE, th.tensor(OBS), th.tensor(PUSH), signals)


def numbered(first, n, width=2):
    """Each column tells the step's number."""
    i = np.arange(first, first + n)
    obs = np.float32(i[:, None]).repeat(width, 1)
    return s3.TransitionBatch(obs, -obs[:, :1], obs + 1, 2 * obs[:, :1], obs[:, :0], i % 7 == 0, i % 3 == 0, i // 10)


@pytest.mark.parametrize("bound", [{"most_rows": 5000}, {"most_numbers": 9 * 5000}])
def test_a_full_store_keeps_whole_rows_and_favours_neither_old_nor_new(bound):
    th.manual_seed(0)
    store = s3.Transitions(**bound)
    for first in range(0, 100_000, 1000):
        store.add(numbered(first, 1000))
        assert len(store) <= 5000
    kept = store.batch().obs[:, 0].long().numpy()
    assert len(kept) == len(set(kept)) == len(store) > 3500
    np.testing.assert_allclose(np.histogram(kept, 4, (0, 100_000))[0] / len(kept), 0.25, atol=0.03)
    for got, expected in zip(store.batch(), numbered(0, 100_000).take(kept), strict=True):
        np.testing.assert_array_equal(got, expected)


def test_a_store_copies_what_it_is_given_and_refuses_what_does_not_fit():
    store, batch = s3.Transitions(), numbered(0, 3)
    with pytest.raises(s3.ContractError, match="empty"):
        store.batch()
    with pytest.raises(s3.ContractError, match="have the shapes"):
        store.add(batch._replace(margins=batch.margins[:, 0]))
    store.add(batch._replace(lost=[1, 0, 0]))
    batch.obs[:] = -1
    for other in (numbered(3, 3, width=4), batch._replace(ends=np.zeros(2, bool))):
        with pytest.raises(s3.ContractError, match="have the shapes"):
            store.add(other)
    store.add(numbered(3, 2))
    assert store.batch().obs[:, 0].tolist() == [0, 1, 2, 3, 4]
    assert store.batch().take(store.batch().lost).obs[:, 0].tolist() == [0, 3]
    with pytest.raises(s3.ContractError, match="1 or more"):
        s3.Transitions(0)
