"""`check_adapter` notices what real simulators get wrong, and a bare simulator is told its adapter."""

from collections import UserDict

import gymnasium as gym
import pytest
import torch
from gymnasium import spaces

import safety_sb3 as s3
from safety_sb3.testing import check_adapter


def margin(obs):
    return 1 - obs[:, 0].abs()


class Walk(s3.TensorVecEnv):
    """Random walks between walls, with at most one fault."""

    max_episode_steps = 6

    def __init__(self, fault=None):
        super().__init__(8, spaces.Box(-2, 2, (1,)), spaces.Box(-0.5, 0.5, (1,)))
        self.fault, self.x, self.age = fault, torch.zeros(8, 1), torch.zeros(8)
        self.seed(0)

    def seed(self, seed=None):
        self.generator = torch.Generator()
        self.generator.seed() if self.fault == "ignores its seed" else self.generator.manual_seed(seed)
        self.cached = self.drawn()

    def drawn(self):
        return torch.rand(8, 1, generator=self.generator) - 0.5

    def reset(self):
        return self.reset_where(torch.ones(8, dtype=bool))

    def reset_where(self, envs):
        self.x = torch.where(envs[:, None], self.cached if self.fault == "caches starts" else self.drawn(), self.x)
        self.age = self.age * ~envs
        return self.x

    def step_tensor(self, actions):
        self.x, self.age = self.x + actions, self.age + 1
        self.final_obs, g = self.x, margin(self.x) * (0.02 if self.fault == "scales by dt" else 1)
        dones = (g < 0) | (self.age >= 6)
        obs = self.reset_where(dones)
        if self.fault == "observes after the reset":
            self.final_obs = obs
        timeouts = dones & (g >= 0) & (self.fault != "ends at the time limit")
        return self.final_obs if self.fault == "resets a step late" else obs, g, dones, timeouts, None


def test_a_right_adapter_passes():
    assert check_adapter(Walk(), margin) is None


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        ("caches starts", "same start"),
        ("scales by dt", "the states arrived in"),
        ("observes after the reset", "the states arrived in"),
        ("ends at the time limit", "timeouts is"),
        ("resets a step late", "in place of a start"),
        ("ignores its seed", "same seed"),
    ],
)
def test_a_wrong_one_fails(fault, message):
    with pytest.raises(AssertionError, match=message):
        check_adapter(Walk(fault), margin)


def test_an_isaac_lab_env_is_not_taken_for_a_single_one():
    base = type("ManagerBasedRLEnv", (gym.Env,), {"__module__": "isaaclab.envs"})
    with pytest.raises(s3.ContractError, match="from_isaac_lab"):
        s3.SafetyPPO1P("MlpPolicy", gym.wrappers.OrderEnforcing(type("Task", (base,), {})()))


def test_a_mapping_that_is_no_dict_counts_as_one():
    """As a TensorDict is."""

    class Grouped(Walk):
        def reset(self):
            return UserDict(policy=super().reset())

        def step_tensor(self, actions):
            obs, *rest = super().step_tensor(actions)
            self.final_obs = UserDict(policy=self.final_obs)
            return UserDict(policy=obs), *rest

    env = Grouped()
    env.observation_space = spaces.Dict(policy=env.observation_space)
    assert s3.SafetyPPO1P("MultiInputPolicy", env, n_steps=8).learn(64).value({"policy": [0.0]}).shape == ()
