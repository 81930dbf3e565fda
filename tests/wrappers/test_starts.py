import gymnasium as gym
import numpy as np
import pytest
from gymnasium import spaces

import safety_sb3 as s3
from safety_sb3.modes import SAFETY
from safety_sb3.stepping.batching import as_batch
from safety_sb3.stepping.ports import open_port
from tests.toys import CART, Script

FORMS = {
    "box": spaces.Box(np.float32([0.5, -0.1]), np.float32([0.6, 0.1])),
    "rows": [[0.5, 0.1], [0.6, -0.1]],
    "function": lambda rng, n: np.c_[rng.uniform(0.5, 0.6, n), np.zeros(n)],
}


def cart(kind):
    return s3.make_tensor_env(CART, 3, max_episode_steps=1) if kind == "tensor" else gym.make(CART, max_episode_steps=1)


def starts_and_arrivals(env, seed=0):
    port = open_port(as_batch(env), SAFETY)
    port.env.seed(seed)
    first = port.reset()
    steps = [port.step(port.units.uniform(port.n_envs) * 0) for _ in range(30)]
    return np.concatenate([first, *(s.obs for s in steps[:-1])]), np.concatenate([s.next_obs for s in steps])


@pytest.mark.parametrize("form", FORMS)
def test_every_episode_starts_as_asked_and_the_seed_decides_where(kind, form):
    starts, arrivals = starts_and_arrivals(s3.with_starts(cart(kind), FORMS[form]))
    assert (np.abs(starts - [0.55, 0]) <= [0.0501, 0.1001]).all()
    assert np.ptp(starts[:, 0]) > 0.07
    np.testing.assert_allclose(arrivals[:, 0], starts[:, 0] + 0.05 * starts[:, 1], atol=1e-6)
    again, other = (starts_and_arrivals(s3.with_starts(cart(kind), FORMS[form]), seed)[0] for seed in (0, 1))
    assert np.array_equal(again, starts)
    assert not np.array_equal(other, starts)


def test_an_episode_that_margins_end_starts_anew_as_asked(kind):
    env = s3.make_tensor_env(CART, 3) if kind == "tensor" else CART
    starts, _ = starts_and_arrivals(s3.with_margins(s3.with_starts(env, [[0.5, 1.0]]), lambda obs: 0.52 - obs[..., 0]))
    assert (starts == [0.5, 1]).all()


def test_inner_wrappers_see_the_placed_observation():
    def place(env, state):
        env.state = state
        return env._get_obs()

    env = s3.with_starts(gym.wrappers.FrameStackObservation(gym.make("Pendulum-v1"), 2), [[0.0, 3.0]], place)
    assert env.reset(seed=0)[0].tolist() == [[1, 0, 3]] * 2
    assert env.reset(options={"x_init": 1e-9, "y_init": 1e-9})[0][0, 2] == pytest.approx(0, abs=1e-8)
    assert "reset" not in vars(env.unwrapped)


@pytest.mark.parametrize(
    ("starts", "place", "message"),
    [
        (spaces.Box(0, np.inf, (2,)), None, "finite bounds"),
        ([0.5, 0.1], None, "a row for each state"),
        ([[0.5, 0.1, 0.0]], None, "A state has 2 numbers"),
        (lambda rng, n: rng.random(2), None, "rows, one for each state"),
        ([[0.5, 0.1]], lambda *_: None, "place returned None"),
    ],
)
def test_bad_arguments(kind, starts, place, message):
    with pytest.raises(s3.ContractError, match=message):
        s3.with_starts(cart(kind), starts, place).reset()


def test_envs_that_cannot_be_placed():
    with pytest.raises(s3.ContractError, match="Script has no method place"):
        s3.with_starts(Script([1.0]), [[0.0]])
    with pytest.raises(s3.ContractError, match="before other wrappers"):
        s3.with_starts(s3.TensorVecNormalize(cart("tensor")), [[0.0, 0.0]])
    with pytest.raises(s3.ContractError, match="from with_starts already"):
        s3.with_starts(s3.with_starts(CART, [[0.0, 0.0]]), [[0.5, 0.0]])
