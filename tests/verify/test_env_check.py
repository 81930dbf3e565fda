import gymnasium as gym
import numpy as np
import pytest
from gymnasium import spaces
from stable_baselines3.common.vec_env import VecNormalize

import safety_sb3 as s3
from tests.toys import CAR, CART, PLANES, Noise, Script, Tensorized, batch, reference

FAILS = [(1.0, -1.0), (0.5, 0.5), (0.1, -0.5), (-0.1, -1.0)]


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(("env_id", "mode"), [(CART, "safety"), (CAR, "reach-avoid"), (PLANES, "safety")])
@pytest.mark.parametrize("algorithm", ["PPO", "DQN", "PPO2P"])
def test_the_reference_envs_pass(kind, env_id, mode, algorithm):
    assert s3.check_env(reference(algorithm, kind, 8, env_id), mode) == []


@pytest.mark.parametrize(
    ("episodes", "message"),
    [
        ([[(1.0, -1.0), (0.0, 1.0)]], r"never went negative.*lowest was 0\)"),
        ([FAILS] * 9 + [[(-5.0, -1.0)]], "g as low as -5.*already failed"),
        ([FAILS, [(-0.1, -1.0)]], "50.0% of the episodes.*already failed"),
        ([[(g, -1.0) for g, _ in FAILS]], r"l_x is constant \(l_x from -1 to -1"),
        ([[(g, l - 2) for g, l in FAILS]], "target was never reached"),
        ([FAILS * 100], "No episode ended in 300 steps"),
    ],
)
def test_each_likely_mistake_gives_its_one_warning(kind, episodes, message):
    with pytest.warns(UserWarning, match=message):
        findings = s3.check_env(batch(kind, [Script(*episodes)]), "reach-avoid", steps=300)
    assert len(findings) == 1


@pytest.mark.parametrize(
    ("steps", "message"),
    [
        ([(-1.0, -1.0)], "already failed, or g has the wrong sign"),
        ([(g, 0.0) for g, _ in FAILS], r"inside the target \(constant l_x from 0 to 0"),
        ([1.0, -1.0], "l_x"),
        ([(np.nan, 0.0)], "the reward is nan"),
    ],
)
def test_what_cannot_be_learned_from_is_refused(kind, steps, message):
    with pytest.raises(s3.ContractError, match=message):
        s3.check_env(batch(kind, [Script(steps)]), mode="reach-avoid", steps=50)


def test_an_ordinary_env_passes_only_as_cumulative():
    assert s3.check_env("CartPole-v1", "cumulative", steps=300) == []
    with pytest.warns(UserWarning, match="never went negative|terminated with g >= 0"):
        assert len(s3.check_env("CartPole-v1", steps=300)) == 2
    with pytest.raises(s3.ContractError, match="norm_reward"):
        s3.check_env(VecNormalize(reference("PPO", "numpy")))


def test_faults_in_observations():
    narrow = Script(FAILS)
    narrow.observation_space = spaces.Box(0, 3, (2,))
    aliased = reference("PPO", "tensor", 8, CART)
    step_tensor = aliased.step_tensor

    def step_and_alias(actions):
        result = step_tensor(actions)
        aliased.final_obs = result[0]
        return result

    aliased.step_tensor = step_and_alias
    for env, message in [
        (narrow, "held 4, which is outside"),
        (aliased, "equal those after the reset"),
        (Tensorized([Script(FAILS, [1.0])], gives_final_obs=False), "without a final observation"),
    ]:
        with pytest.warns(UserWarning, match=message):
            assert len(s3.check_env(env, steps=100)) == 1


@pytest.mark.parametrize("actions", [spaces.MultiDiscrete([2, 3]), spaces.MultiBinary(2), spaces.Box(2, 3, (2, 2))])
def test_actions_of_every_kind_are_drawn_from_their_space(actions):
    env = Noise(spaces.Box(0, 1, (1,)), actions)
    s3.check_env(gym.Wrapper(env), steps=200)
    assert all(action in actions for action in env.received)
    assert len(np.unique(env.received, axis=0)) > 2


@pytest.mark.parametrize(
    ("actions", "mask", "allowed"),
    [
        (spaces.Discrete(3), [1, 0, 1], [[0], [2]]),
        (spaces.MultiDiscrete([2, 3]), [0, 1, 1, 0, 1], [[1, 0], [1, 2]]),
        (spaces.MultiBinary(2), [1, 1, 0, 1], [[0, 1], [1, 1]]),
    ],
)
def test_masks_are_respected(actions, mask, allowed):
    env = Noise(spaces.Box(0, 1, (1,)), actions)
    env.action_masks = lambda: np.array(mask)
    s3.check_env(env, steps=100)
    assert np.unique(np.reshape(env.received, (100, -1)), axis=0).tolist() == allowed
