"""The loader's limits are for hostile files. What `save` wrote passes them."""

import io

import gymnasium as gym
import numpy as np
import pytest
from gymnasium import spaces
from stable_baselines3.common.callbacks import ConvertCallback

import safety_sb3 as s3
from tests.toys import CART, quick, same_weights


class Spaces(gym.Env):
    """Enough of an env to build a learner on."""

    def __init__(self, width, action_space, n_players):
        self.observation_space, self.action_space = spaces.Box(-1, 1, (width,)), action_space
        self.ctrl_action_dim = 1 if n_players == 2 else None


def built(name, width, **settings):
    cls = s3.get_learner(name)
    if not any(part in name for part in ("DQN", "IQN", "Maskable")):
        actions = spaces.Box(-1, 1, (cls.n_players,))
    else:
        actions = spaces.MultiDiscrete([2, 2]) if cls.n_players == 2 else spaces.Discrete(2)
    small = {"buffer_size": 8} if issubclass(cls, s3.OffPolicyLearner) else {"n_steps": 4}
    return cls("MlpPolicy", Spaces(width, actions, cls.n_players), device="cpu", **small | settings)


def reloaded(model):
    model.save(file := io.BytesIO())
    return s3.load(file, device="cpu")


@pytest.mark.parametrize(("width", "net_arch"), [(1, []), (2, [32, 32]), (3000, [1] * 10)])
@pytest.mark.parametrize("name", [name for name in s3.list_learners() if name.startswith("Safety")])
def test_every_learner_loads_at_any_size(name, width, net_arch):
    model = built(name, width, policy_kwargs={"net_arch": net_arch})
    loaded = reloaded(model)
    assert same_weights(loaded, model)
    obs = np.random.default_rng(0).uniform(-1, 1, (5, width)).astype(np.float32)
    np.testing.assert_array_equal(*(one.predict(obs, deterministic=True)[0] for one in (loaded, model)))


def test_a_batch_of_the_whole_rollout_loads():
    pytest.importorskip("safety_sb3_contrib")
    assert reloaded(built("SafetyMaskablePPO1P", 2, batch_size=None)).batch_size is None


def test_a_model_that_was_to_learn_until_stopped_loads():
    model = quick("Safety", "PPO", CART).learn(int(1e100), ConvertCallback(lambda *_: False))
    assert reloaded(model).num_timesteps == model.num_timesteps == 1
