import gymnasium as gym
import numpy as np
import pytest

import safety_sb3 as s3
from safety_sb3_sims import from_costs


class Hazard:
    """Of no Gymnasium class. A push moves it, and beyond 1 each step costs 1."""

    observation_space, action_space = gym.spaces.Box(-2, 2, (1,)), gym.spaces.Box(-1, 1, (1,))

    def __init__(self, has_sixth=True, cost=None):
        self.has_sixth, self.cost = has_sixth, cost or (lambda x: float(x > 1))

    def reset(self, seed=None, options=None):
        self.x, self.age = np.random.uniform(0, 1), 0
        return np.float32([self.x]), {}

    def step(self, action):
        self.x, self.age = float(np.clip(self.x + 0.5 * action[0], -2, 2)), self.age + 1
        obs, cost, ends = np.float32([self.x]), self.cost(self.x), (False, self.age == 10)
        return (obs, self.x, cost, *ends, {}) if self.has_sixth else (obs, self.x, *ends, {"cost": cost})

    def close(self):
        pass


@pytest.mark.parametrize("has_sixth", [True, False])
@pytest.mark.parametrize("terminate", [True, False])
def test_a_cost_is_a_failure_and_the_reward_is_kept(has_sixth, terminate):
    env = from_costs(source := Hazard(has_sixth), terminate)
    env.reset()
    source.x = 0.25
    steps = [env.step(np.float32([1])) for _ in range(2)]
    seen = [(g, ended, info["task_reward"], info["cost"]) for _, g, ended, _, info in steps]
    assert seen == [(1, False, 0.75, 0), (-1, terminate, 1.25, 1)]


def test_costs_of_0_and_1_teach_which_actions_are_safe():
    np.random.seed(0)
    model = s3.SafetySAC1P("MlpPolicy", from_costs(Hazard()), learning_starts=1000, seed=0).learn(2500)
    q = model.q_value([[0.9], [0.9], [0.2]], [[1.0], [-0.5], [0.8]])
    assert (q >= 0).tolist() == [False, True, True]


@pytest.mark.parametrize(("cost", "cause"), [(None, "no cost"), (np.nan, "nan"), (-1, "-1"), ([0, 1], "one finite")])
def test_a_missing_or_unusable_cost_is_refused(cost, cause):
    (env := from_costs(Hazard(False, lambda _: cost))).reset()
    with pytest.raises(s3.ContractError, match=cause):
        env.step(np.float32([0]))
