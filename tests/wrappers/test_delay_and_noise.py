import gymnasium as gym
import numpy as np
import pytest
from gymnasium import spaces

import safety_sb3 as s3
from tests.known import perfect_cart
from tests.toys import CART, Noise, Resettable, Script, batch

BOX = spaces.Box(np.float32([0, -1]), np.float32([100, 1]))


def wrapped(kind, wrap, envs, **attributes):
    """As a `VecEnv`."""
    if kind == "tensor":
        vars(env := Resettable(envs, overwrite=True)).update(attributes)
        env = wrap(env).as_numpy()
    else:
        for env in envs:
            vars(env).update(attributes)
        env = batch(kind, [wrap(env) for env in envs])
    env.seed(0)
    return env


def test_a_control_acts_late_and_never_in_the_next_episode_while_a_disturbance_acts_at_once(kind):
    inner = Script([1] * 4, actions=BOX, executed=np.zeros(2, np.float32))
    env = wrapped(kind, lambda env: s3.with_delay(env, 2), [inner], ctrl_action_dim=1)
    env.reset()
    infos = [env.step(np.float32([[t, t / 10]]))[3][0] for t in range(8)]
    np.testing.assert_allclose(np.array(inner.received).T, [[50, 50, 0, 1, 50, 50, 4, 5], np.arange(8) / 10], 1e-6)
    assert not any("executed_action" in info for info in infos)


@pytest.mark.parametrize("steps", [(1, 3), [1, 3], range(1, 4)])
def test_a_range_draws_a_delay_for_each_episode(kind, steps):
    runs = []
    for _ in range(2):
        inner = Script([1] * 5, actions=spaces.Discrete(9))
        (env := wrapped(kind, lambda env: s3.with_delay(env, steps, initial=0), [inner])).reset()
        for t in range(200):
            env.step(np.array([1 + t % 5]))
        runs.append({tuple(row) for row in np.reshape(inner.received, (-1, 5)).tolist()})
        runs.append(np.ravel(inner.received).tolist())
    assert runs[0] == {(0, 1, 2, 3, 4), (0, 0, 1, 2, 3), (0, 0, 0, 1, 2)}
    assert runs[1] == runs[3]


def test_noise_has_its_size_and_leaves_the_margins_and_the_disturbance(kind):
    inners = [Script([1.5, 2.5, -3], actions=BOX) for _ in range(50)]
    env = wrapped(kind, lambda env: s3.with_noise(env, [0, 0.1], 2), inners, ctrl_action_dim=1)
    env.reset()
    obs, g, _, infos = zip(*(env.step(np.tile(np.float32([50, 0.5]), (50, 1))) for _ in range(30)), strict=True)
    errors = np.array(obs)[..., 1] - np.tile([1, 2, 0], 10)[:, None]
    final = np.array([[info["terminal_observation"] for info in row] for row in infos[2::3]])[..., 1] - 3
    received = np.array([inner.received for inner in inners])
    assert (np.array(obs)[..., 0] % 1 == 0).all()
    assert (np.tile([1.5, 2.5, -3], 10) == np.array(g).T).all()
    assert (received[..., 1] == 0.5).all()
    np.testing.assert_allclose([errors.std(), final.std(), received[..., 0].std()], [0.1, 0.1, 2], 0.1)
    assert abs(np.corrcoef(final.ravel(), errors[2::3].ravel())[0, 1]) < 0.15


def test_a_dicts_categories_get_no_noise_and_its_boxes_stay_in_their_space():
    space = spaces.Dict({"x": spaces.Box(0, 1, (3,)), "gear": spaces.Discrete(3)})
    clean, noisy = (s3.with_noise(Noise(space, BOX), size).reset(seed=0)[0] for size in (0, 5))
    assert (noisy in space, noisy["gear"], (noisy["x"] != clean["x"]).all()) == (True, clean["gear"], True)


def test_a_certificate_records_both_and_a_recipe_names_them(kind):
    wrappers = [{"with_delay": {"steps": [0, 1]}}, {"with_noise": {"observation": 0.01}}]
    recipe = {"learner": "SafetyPPO1P", "env": CART, "steps": 1, "wrappers": wrappers, "tensor": kind == "tensor"}
    env = s3.make_env(recipe, n_envs=64)
    certificate = s3.certify(perfect_cart(True), env, 0.3, 0.9, 0, horizon=3, nominal="random", n_episodes=128)
    assert certificate.env.endswith("with_delay(steps=[0, 1]), with_noise(observation=0.01)")


@pytest.mark.parametrize(
    ("wrap", "message"),
    [
        *(
            (lambda env, steps=steps: s3.with_delay(env, steps), "is not usable")
            for steps in (-1, 1.5, (3, 1), 257, range(0))
        ),
        (lambda env: s3.with_delay(env, 1, initial=[2]), "outside"),
        (lambda env: s3.with_noise(env, -0.1), "not a standard deviation"),
        (lambda env: s3.with_noise(env, action=np.nan), "not a standard deviation"),
        (lambda env: s3.with_noise(env, [0.1] * 3), r"shape \(2,\)"),
        (lambda env: s3.with_noise(env, {"x": 0.1}), "not a key"),
        (lambda env: s3.with_noise(gym.make(CART, discrete=True), action=0.1), "Box of floats"),
        (lambda env: s3.with_margins(s3.with_noise(env, 0.1), lambda obs: obs[..., 0]), "with_margins first"),
    ],
)
def test_refusals(wrap, message):
    with pytest.raises(s3.ContractError, match=message):
        wrap(s3.make_tensor_env(CART, 2))
