"""An observation that moves in digits which float32 drops is refused, and one that merely keeps still is not."""

import gymnasium as gym
import numpy as np
import pytest
from gymnasium import spaces

import safety_sb3 as s3
from tests.toys import batch, quick


class Corridor(gym.Env):
    """It fails a metre from the middle. It observes its speed, and what `sense` makes of its position."""

    action_space, max_episode_steps = spaces.Box(-1, 1, (1,)), 30

    def __init__(self, sense, bounds=(-np.inf, np.inf), dtype=np.float64):
        self.sense = sense
        self.observation_space = spaces.Box(*np.array([[-2, bounds[0]], [2, bounds[1]]], dtype), dtype=dtype)

    def observe(self, speed):
        return np.array([speed, self.sense(self.x)], self.observation_space.dtype)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.x, self.t = self.np_random.uniform(-0.9, 0.9), 0
        return self.observe(self.np_random.uniform(-1, 1)), {}

    def step(self, action):
        self.x, self.t = self.x + 0.1 * float(action[0]), self.t + 1
        return self.observe(action[0]), 1 - abs(self.x), abs(self.x) > 1, self.t >= 30, {}


class Idle(s3.Controller):
    def __init__(self):
        super().__init__(spaces.Box(-np.inf, np.inf, (2,)), Corridor.action_space)

    def control(self, obs):
        return obs[:, 0].sign()

    def value(self, obs):
        return 1 + 0 * obs[:, 0]


TOOLS = {
    "learn": lambda env: quick("Safety", "PPO", env, n_steps=64).learn(512),
    "evaluate": lambda env: s3.evaluate(Idle(), env, 24, seed=0),
    "certify": lambda env: s3.certify(Idle(), env, 0.5, 0.9, 0, horizon=30),
    "check_env": s3.check_env,
}
COARSE = {
    "metres": (lambda x: 5.3e6 + x,),
    "degrees": (lambda x: 47.37 + x / 111e3,),
    "degrees in a narrow box": (lambda x: 5.6 + x / 111e3, (5.5999, 5.6001)),
    "rounded by the env": (lambda x: 5.3e6 + x, (-np.inf, np.inf), np.float32),
}
FINE = {
    "a quaternion": lambda x: 1 - 1e-7 * x * x,
    "gravity": lambda x: 9.81 + 1e-6 * x,
    "a noisy constant": lambda x: 101325 + np.random.normal(0, 0.01),
    "a drifting constant": lambda x: 250 + 1e-9 * x,
    "a constant": lambda x: 5.3e6 + 0.1,
    "an origin nearby": lambda x: 1000 + x,
    "small units": lambda x: 5.3e6 * x,
}


@pytest.mark.parametrize("tool", TOOLS)
@pytest.mark.parametrize("case", COARSE)
def test_a_position_on_a_map_is_refused(kind, case, tool):
    with pytest.raises(s3.ContractError, match=r"Entry 1 of the observation .* float32.* Subtract a nearby origin"):
        TOOLS[tool](batch(kind, [Corridor(*COARSE[case]) for _ in range(8)]))


@pytest.mark.parametrize("case", FINE)
def test_an_entry_that_loses_nothing_that_matters_is_not(kind, case):
    ours, plain = (
        TOOLS["evaluate"](batch(kind, [Corridor(sense) for _ in range(2)])) for sense in (FINE[case], lambda x: x)
    )
    assert ours.safe_rate == plain.safe_rate < 1
