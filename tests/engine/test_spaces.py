"""Every space that SB3 takes, in any unit."""

import io

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium import spaces

import safety_sb3 as s3
from safety_sb3._observations import map_parts
from tests.toys import CAR, Noise, action_space, batch, quick

VECTOR = spaces.Box(-1, 1, (3,))
IMAGE = spaces.Box(0, 255, (36, 36, 3), np.uint8)
OBSERVATIONS = {
    "matrix": ("MlpPolicy", spaces.Box(-5, 5, (2, 3), np.float64)),
    "discrete": ("MlpPolicy", spaces.Discrete(5)),
    "multi-discrete": ("MlpPolicy", spaces.MultiDiscrete([3, 4])),
    "multi-binary": ("MlpPolicy", spaces.MultiBinary(4)),
    "image": ("CnnPolicy", IMAGE),
    "dict": ("MultiInputPolicy", spaces.Dict([("z", VECTOR), ("camera", IMAGE), ("gear", spaces.Discrete(3))])),
}


@pytest.mark.parametrize("name", OBSERVATIONS)
def test_observation_spaces(algorithm, kind, name):
    policy, space = OBSERVATIONS[name]
    env = batch(kind, [Noise(space, action_space(algorithm)) for _ in range(2)])
    model, file = quick("ReachAvoid", algorithm, env, policy, policy_kwargs={"net_arch": [8]}).learn(32), io.BytesIO()
    assert model._n_updates > 0
    rows = [space.sample() for _ in range(3)]
    values = model.value(map_parts(lambda *parts: np.stack(parts), *rows))
    assert values.shape == (3,)
    assert model.value(rows[1]).shape == ()
    assert model.value(rows[1]) == pytest.approx(values[1], abs=1e-5)
    model.save(file)
    assert s3.load(file).value(rows[1]) == model.value(rows[1])
    assert s3.evaluate(model, env, 3).n_episodes == 3


@pytest.mark.parametrize("algorithm", ["PPO", "A2C"])
@pytest.mark.parametrize("space", [spaces.Discrete(4), spaces.MultiDiscrete([2, 5]), spaces.MultiBinary(3)], ids=str)
def test_discrete_actions(algorithm, kind, space):
    env = Noise(VECTOR, space)
    model = quick("Safety", algorithm, batch(kind, [env])).learn(48)
    assert all(space.contains(action.astype(space.dtype)) for action in env.received)
    assert len(np.unique(env.received, axis=0)) > 3
    assert s3.evaluate(model, batch(kind, [Noise(VECTOR, space)]), 2).n_episodes == 2


@pytest.mark.parametrize("algorithm", ["PPO", "A2C", "SAC"])
@pytest.mark.parametrize("prefix", ["Safety", "Cumulative"])
def test_exploration_is_sized_to_each_side_of_the_action_box(prefix, algorithm, kind):
    low, high = np.float32([[-0.01, 2], [-500, 3]]), np.float32([[0.01, 10], [500, 3]])
    env = Noise(VECTOR, spaces.Box(low, high))
    model = quick(prefix, algorithm, batch(kind, [env]), learning_rate=1e-5).learn(160)
    assert all(env.action_space.contains(action) for action in env.received)
    unit = ((np.array(env.received) - low).reshape(-1, 4)[:, :3] / (high - low).ravel()[:3] * 2 - 1)[20:]
    assert np.abs(unit.mean(axis=0)).max() < 0.3
    assert 0.4 < unit.std(axis=0).min() < unit.std(axis=0).max() < 0.85
    assert env.action_space.contains(model.predict(np.zeros(3))[0])


@pytest.mark.parametrize(("algorithm", "squash"), [("PPO", False), ("PPO", True), ("A2C", False), ("SAC", None)])
def test_gsde(algorithm, squash, kind):
    envs = [Noise(VECTOR, spaces.Box(2, 10, (2,))) for _ in range(2)]
    policy_kwargs = {} if squash is None else {"squash_output": squash}
    model = quick("Safety", algorithm, batch(kind, envs), use_sde=True, sde_sample_freq=4, policy_kwargs=policy_kwargs)
    model.learn(96)
    assert all(envs[0].action_space.contains(action) for action in envs[0].received)
    assert np.std(envs[0].received[20:]) > 0.2
    assert s3.evaluate(model, batch(kind, envs[:1]), 2, deterministic=False).n_episodes == 2


class OtherUnits(gym.Wrapper):
    """Observations, margins and Box actions times a power of two, which floating point represents exactly."""

    def __init__(self, env, factor):
        super().__init__(env)
        self.factor, self.per_action = factor, 1
        if isinstance(env.action_space, spaces.Box):
            self.per_action = factor
            self.action_space = spaces.Box(env.action_space.low * factor, env.action_space.high * factor)

    def reset(self, **kwargs):
        return self.env.reset(**kwargs)[0] * self.factor, {}

    def step(self, action):
        obs, g, terminated, truncated, info = self.env.step(action / self.per_action)
        return obs * self.factor, g * self.factor, terminated, truncated, {"l_x": info["l_x"] * self.factor}


@pytest.mark.parametrize("prefix", ["Safety", "ReachAvoid"])
@pytest.mark.parametrize("factor", [1024, 1 / 1024])
def test_millimetres_learn_the_same_as_metres(prefix, algorithm, factor):
    obs, values = np.random.default_rng(0).uniform(-0.7, 0.7, (50, 4)), []
    for unit in (1, factor):
        env = batch("numpy", [OtherUnits(gym.make(CAR, discrete=algorithm == "DQN"), unit) for _ in range(4)])
        values.append(quick(prefix, algorithm, env).learn(128).value(obs * unit) / unit)
    assert np.ptp(values[0]) > 0.01
    np.testing.assert_allclose(*values, atol=1e-3)


def test_the_policy_itself_takes_and_gives_env_units():
    model = quick("Safety", "PPO", OtherUnits(gym.make(CAR), 1024)).learn(64)
    obs = model.get_env().reset()
    assert np.abs(obs).max() > 300
    np.testing.assert_array_equal(
        model.policy.predict(obs, deterministic=True)[0], model.predict(obs, deterministic=True)[0]
    )
    assert model.value(torch.as_tensor(obs)) == model.value(obs.tolist())


def test_a_float64_box_is_never_left_by_rounding():
    env = Noise(VECTOR, spaces.Box(-0.1, 0.1, (1,), np.float64))
    quick("Safety", "PPO", env).learn(96)
    assert np.abs(env.received).max() == 0.1
