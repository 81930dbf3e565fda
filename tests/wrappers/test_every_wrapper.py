"""What holds for all wrappers, on both kinds of env."""

import pickle
from copy import deepcopy
from functools import partial

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium import spaces
from stable_baselines3.common.vec_env import SubprocVecEnv

import safety_sb3 as s3
from tests.known import known
from tests.toys import CART, Resettable


class Winch(gym.Env):
    """With `reuses`, it scales its action in place, and returns the same arrays and the same info each time."""

    observation_space, action_space = spaces.Box(-9, 9, (2,), np.float64), spaces.Box(-1, 1, (1,), np.float64)
    margin_names = ("wall",)

    def __init__(self, reuses, reports=True):
        self.give, self.reports = (lambda x: x) if reuses else deepcopy, reports
        self.x, self.g, self.ran, self.info = np.zeros(2), np.zeros(1), np.zeros(1), {}

    def place(self, state):
        self.x[:] = state
        return self.give(self.x)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.info.clear()
        return self.place([self.np_random.uniform(-0.3, 0.3), 0]), self.give(self.info)

    def step(self, action):
        self.ran[:] = action = self.give(action)
        action *= 0.1
        self.x += [action[0], 0.125]
        self.g[:] = 1 - abs(self.x[0])
        self.info |= {"l_x": 0.6 - self.x[0], "margins": self.g, "task_reward": self.g}
        self.info |= {"executed_action": self.ran} if self.reports else {}
        return self.give((self.x, float(self.g[0]), bool(self.g[0] < 0), bool(self.x[1] >= 1), self.info))


class Winches(Resettable):
    margin_names = Winch.margin_names

    def step_tensor(self, actions):
        result = super().step_tensor(actions)
        self.margins = result[1][:, None]
        return result

    def place(self, states, envs):
        rows = [env.place(state) if m else env.x for env, state, m in zip(self.envs, states, envs, strict=True)]
        self.obs = self._stack("obs", rows)
        return self.obs


def wall(obs):
    return 0.4 - abs(obs[..., 0])


def shield():
    return s3.ValueFilter(known(Winch(False), value=wall, control=lambda obs: -0.5 + 0 * obs[:, :1]), 0)


WRAPPERS = {
    "with_starts": lambda env: s3.with_starts(env, [[0.1, 0.0], [0.2, 0.5]]),
    "with_margins": lambda env: s3.with_margins(env, {"wall": wall}, wall),
    "flatten_actions": s3.flatten_actions,
    "with_disturbance": lambda env: s3.with_disturbance(env, 0.1),
    "with_delay": lambda env: s3.with_delay(env, (0, 2)),
    "with_noise": lambda env: s3.with_noise(env, 0.01),
    "repeat_actions": lambda env: s3.repeat_actions(env, 3),
    "incremental_actions": lambda env: s3.incremental_actions(env, 0.5),
    "within_target": s3.within_target,
    "with_filter": lambda env: s3.with_filter(env, shield()),
}


def play(env):
    """All that it returns, copied at once."""
    is_tensor = isinstance(env, s3.TensorVecEnv)
    record = [deepcopy((env.seed(0), env.reset()) if is_tensor else env.reset(seed=0))]
    for push in np.linspace(1, -0.5, 20):
        action = torch.full((2, *env.action_space.shape), push) if is_tensor else np.full(env.action_space.shape, push)
        result = (env.step_tensor if is_tensor else env.step)(action)
        assert (action == push).all()
        record.append(deepcopy((*result, env.final_obs, env.executed_action, env.margins) if is_tensor else result))
        if not is_tensor and (result[2] or result[3]):
            record.append(deepcopy(env.reset()))
    return record


@pytest.mark.parametrize("reports", [False, True])
@pytest.mark.parametrize("name", WRAPPERS)
def test_an_env_may_change_its_action_and_reuse_what_it_returned(kind, name, reports):
    def record(reuses):
        env = Winches([Winch(False, reports) for _ in "ab"], reuses) if kind == "tensor" else Winch(reuses, reports)
        return play(WRAPPERS[name](env))

    torch.testing.assert_close(record(True), record(False), rtol=0, atol=0)


@pytest.mark.parametrize("name", sorted(WRAPPERS.keys() - {"with_filter"}))
def test_a_pickled_copy_plays_the_same(kind, name):
    env = s3.make_tensor_env(CART, 2) if kind == "tensor" else gym.make(CART)
    env = WRAPPERS[name](env if name == "with_starts" else s3.with_margins(env, {"wall": wall}, wall))
    twin = pickle.loads(pickle.dumps(env))
    assert type(twin) is type(env)
    torch.testing.assert_close(play(twin), play(env), rtol=0, atol=0)


def test_a_wrapped_env_can_be_sent_to_a_worker():
    env = s3.repeat_actions(s3.with_margins(CART, wall), 2)
    there = SubprocVecEnv([partial(pickle.loads, pickle.dumps(env))], "fork")
    there.seed(0)
    np.testing.assert_array_equal(there.reset()[0], env.reset(seed=0)[0])
    assert there.step(np.ones((1, 1)))[1] == env.step(np.ones(1))[1]
    there.close()


@pytest.mark.parametrize("name", sorted(WRAPPERS.keys() - {"incremental_actions"}))
def test_float64_keeps_its_digits(name):
    env = WRAPPERS[name](Winch(False))
    env.reset(seed=0)
    obs, g, terminated, _, info = env.step(np.full(env.action_space.shape, 0.1))
    assert obs[0] != float(np.float32(obs[0]))
    assert (type(g), type(info["l_x"]), type(terminated)) == (float, float, bool)


@pytest.mark.parametrize(
    "name", sorted(WRAPPERS.keys() - {"with_starts", "with_margins", "within_target", "with_filter"})
)
def test_a_step_does_not_wait_for_the_device(name, monkeypatch):
    env = WRAPPERS[name](s3.make_tensor_env(CART, 2))
    env.reset()
    reads = []
    for method in ("__bool__", "item", "tolist", "numpy", "cpu"):
        own = getattr(torch.Tensor, method)
        monkeypatch.setattr(torch.Tensor, method, lambda *args, own=own: reads.append(own) or own(*args))
    env.step_tensor(torch.zeros(2, *env.action_space.shape))
    # repeat_actions asks once whether an episode has ended.
    assert len(reads) == (name == "repeat_actions")
