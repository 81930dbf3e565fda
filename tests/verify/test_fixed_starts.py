import gymnasium as gym
import numpy as np
import pytest

import safety_sb3 as s3
from tests.experiments.plants import Counter
from tests.toys import CAR, quick, reference


def test_each_start_gets_the_episode_that_a_plain_loop_gives():
    model, env = quick("ReachAvoid", "PPO", reference("PPO", "tensor")), gym.make(CAR, max_episode_steps=30)
    starts = s3.envs.Dubins().start(np.random.default_rng(0).random((45, 3)))
    report = s3.evaluate_starts(model, lambda: gym.make(CAR, max_episode_steps=30), starts)
    for i, start in enumerate(starts):
        obs, steps, done = env.reset(options={"state": start})[0], [], False
        assert report.value[i] == pytest.approx(model.value(obs), abs=1e-5)
        while not done:
            obs, g, terminated, truncated, info = env.step(model.predict(obs, deterministic=True)[0])
            steps.append((g, info["l_x"]))
            done = terminated or truncated
        arrival = next((t + 1 for t, (_, l) in enumerate(steps) if l >= 0), np.nan)
        np.testing.assert_allclose([report.arrival[i], report.lowest_margin[i]], [arrival, min(steps)[0]], atol=1e-5)
        assert (report.won[i], report.safe[i]) == (arrival > 0, not terminated)
    assert 0 < report.won.sum() < 45
    assert f"Of 45 starts, {report.safe.sum()} were safe" in str(report)


def pendulum():
    return s3.with_margins("Pendulum-v1", lambda obs: obs[0])


def place(env, state):
    env.state = state
    return env._get_obs()


@pytest.mark.parametrize(("make", "message"), [(pendulum, "still random"), (Counter, "seems to ignore")])
def test_an_env_that_ignores_the_options_is_refused(make, message):
    with pytest.raises(s3.ContractError, match=message):
        s3.evaluate_starts(quick("Safety", "PPO", make()), make, [{"angle": 0.1}, {"angle": 0.2}])


class Drifting(gym.Env):
    """It keeps the array that it is started from, and moves it in place."""

    observation_space = action_space = gym.spaces.Box(-9, 9, (1,), np.float64)

    def reset(self, *, seed=None, options=None):
        self.x = options["state"] if options else np.zeros(1)
        return self.x.copy(), {}

    def step(self, action):
        self.x += 1
        return self.x.copy(), float(5 - self.x[0]), False, False, {}


def test_an_env_may_change_the_start_that_it_was_given():
    starts = np.array([[1.0], [2.0]])
    report = s3.evaluate_starts(quick("Safety", "PPO", Drifting()), Drifting, starts, max_ep_steps=2)
    assert (starts.tolist(), report.lowest_margin.tolist()) == ([[1], [2]], [2, 1])


def test_with_starts_lends_its_place():
    def make():
        return s3.with_starts(pendulum(), gym.spaces.Box(-1, 1, (2,)), place)

    report = s3.evaluate_starts(quick("Safety", "PPO", make()), make, [[0, 0], [3, 0]], max_ep_steps=1)
    np.testing.assert_allclose(report.lowest_margin, np.cos([0, 3]), atol=0.01)


@pytest.mark.parametrize("starts", [[], [{}]])
def test_no_start_is_no_random_start(starts):
    with pytest.raises(s3.ContractError, match="random one"):
        s3.evaluate_starts(quick("Safety", "PPO", CAR), CAR, starts)


class Placed(Counter):
    def reset(self, *, seed=None, options=None):
        return super().reset()[0] + (options or {}).get("x", 0), {}


def test_one_ignored_option_among_others_and_a_failed_start_are_refused():
    with pytest.raises(s3.ContractError, match="'v' changes nothing"):
        s3.evaluate_starts(quick("Safety", "PPO", Placed()), Placed, [{"x": x, "v": v} for x in (1, 2) for v in (0, 5)])
    for start, message in [([1.01, 0, 3], "already failed"), ([0, "a", 0], "finite numbers")]:
        with pytest.raises(s3.ContractError, match=message):
            s3.evaluate_starts(quick("Safety", "PPO", CAR), CAR, [start])
