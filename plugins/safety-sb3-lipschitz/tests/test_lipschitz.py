import gymnasium as gym
import pytest

import safety_sb3 as s3
from safety_sb3.testing import check_learner, check_mode
from safety_sb3_lipschitz import MODE


def test_the_operator_conforms():
    check_mode("lipschitz-reach-avoid")


@pytest.mark.parametrize("suffix", ["PPO1P", "DQN1P", "SAC2P"])
def test_its_learners_conform(suffix):
    check_learner(f"LipschitzReachAvoid{suffix}")


@pytest.mark.parametrize("gamma", [0.1, 0.5, 0.99])
@pytest.mark.parametrize(("g_midway", "wins"), [(0.01, True), (-0.01, False)])
def test_the_sign_of_a_long_path_is_exact_at_any_discount(gamma, g_midway, wins):
    value = 0.0
    for g, l in reversed([(1.0, -5.0)] * 10 + [(g_midway, -5.0)] + [(1.0, -5.0)] * 10 + [(1.0, 0.1)]):
        value = MODE.target(g, value, g >= 0, gamma, {"l_x": l})
    assert MODE.certifies(value) == wins


def test_evaluation_takes_a_value_of_zero_for_no_claim():
    env = s3.with_margins(gym.make("Pendulum-v1", max_episode_steps=5), g=lambda _: 1.0, l=lambda _: -0.5)
    model = s3.LipschitzReachAvoidA2C1P("MlpPolicy", env, seed=0).learn(64)
    model.policy.value_net.bias.data.fill_(10)
    # No value is reported above the best that was seen, which without a target is exactly 0.
    assert model.value([1, 0, 0]) == 0
    assert s3.evaluate(model, env, 10).n_certified == 0
