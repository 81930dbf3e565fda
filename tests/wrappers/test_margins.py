import gymnasium as gym
import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose
from stable_baselines3.common.atari_wrappers import MaxAndSkipEnv

import safety_sb3 as s3
from safety_sb3.tensor_env import TensorWrapper
from tests.toys import CART, Resettable, Script, Tensorized, quick, reference
from tests.wrappers.conftest import Played


def countdown(obs):
    return 1.5 - obs[..., 1]


def test_a_failure_ends_the_episode(played):
    run = played(
        Script([7.0] * 9), lambda env: s3.with_margins(env, countdown, lambda obs: obs[..., 0] - 1), "reach-avoid"
    )
    assert_allclose(
        run.table(3), [[0.5, -1, 0, 0, 0, 1, 0, 1], [-0.5, -1, 1, 0, 0, 2, 1, 0], [0.5, 0, 0, 0, 1, 1, 1, 1]]
    )


def test_running_on_and_the_envs_own_reward_and_target(played, kind):
    run = played(Script([(7.0, 0.25)] * 9), lambda env: s3.with_margins(env, countdown, terminate=False), "reach-avoid")
    assert_allclose(run.table(3)[:, :3], [[0.5, 0.25, 0], [-0.5, 0.25, 0], [-1.5, 0.25, 0]])
    step = run.step()
    assert (run.env.task_reward.item() if kind == "tensor" else step.infos[0]["task_reward"]) == 7


@pytest.mark.parametrize("of", ["observation", "env"])
@pytest.mark.parametrize(("length", "last"), [(1, [0.5, 1, 1]), (2, [-0.5, 1, 0])])
def test_the_last_margin_is_read_before_the_envs_own_reset(played, of, length, last):
    def of_env(env):
        return torch.tensor([1.5 - env.envs[0].t]) if isinstance(env, Tensorized) else 1.5 - env.t

    run = played(Script([7.0] * length), lambda env: s3.with_margins(env, of_env if of == "env" else countdown, of=of))
    assert_allclose(run.table(length)[-1], [*last, 0, length, 1, 0])


def test_the_reference_envs_agree_with_their_own_margins():
    plain, wrapped = (reference("PPO", "tensor", 50, CART, max_episode_steps=5) for _ in range(2))
    wrapped = s3.with_margins(wrapped, lambda env: 1 - env.state[:, 0].abs(), of="env")
    for env in (plain, wrapped):
        env.seed(0)
        env.reset()
    for _ in range(30):
        expected, got = (env.step_tensor(torch.ones(50, 1))[:4] for env in (plain, wrapped))
        torch.testing.assert_close(got, expected)


@pytest.mark.parametrize(
    ("env", "keywords", "message"),
    [
        (Tensorized, {}, "reset_where, or pass terminate=False"),
        (Tensorized, {"terminate": False, "of": "env"}, "Env 0 was reset before.*through its reset_where"),
        (lambda envs: Resettable(envs, gives_final_obs=False), {}, "Env 0 was reset before.*set final_obs"),
    ],
)
def test_a_tensor_env_that_hides_its_last_state(env, keywords, message):
    with pytest.raises(s3.ContractError, match=message):
        quick("Safety", "A2C", s3.with_margins(env([Script([1.0] * 3)]), lambda _: torch.ones(1), **keywords)).learn(8)


def test_a_plain_tensor_env_can_run_on():
    run = Played(
        "tensor", Script([7.0] * 2), lambda env: s3.with_margins(env, countdown, terminate=False), "safety", Tensorized
    )
    assert_allclose(run.table(3)[:, 0], [0.5, -0.5, 0.5])


@pytest.mark.parametrize(
    ("g", "message"),
    [
        (lambda obs: obs[..., 1] < 2, "False would count as 0"),
        (lambda obs: obs, "The margin g is"),
        (lambda _: None, "None"),
    ],
)
def test_a_function_that_gives_no_margin(played, g, message):
    with pytest.raises(s3.ContractError, match=message):
        played(Script([1.0] * 3), lambda env: s3.with_margins(env, g)).step()


@pytest.mark.parametrize(
    ("env", "keywords", "message"),
    [
        (CART, {"g": 0.5}, "g=0.5 cannot be called"),
        (CART, {"of": "state"}, "of='state'"),
        (gym.make_vec(CART, 2), {}, "before it is vectorised"),
        (gym.wrappers.NormalizeObservation(gym.make(CART)), {}, "standardised observations"),
        (s3.TensorVecNormalize(s3.make_tensor_env(CART, 1)), {}, "standardised observations"),
        (s3.repeat_actions(CART, 2), {}, "Apply with_margins first"),
    ],
)
def test_bad_arguments(env, keywords, message):
    with pytest.raises(s3.ContractError, match=message):
        s3.with_margins(env, **{"g": np.sum} | keywords)


@pytest.mark.parametrize("of", ["observation", "env"])
@pytest.mark.parametrize("skip", [gym.wrappers.MaxAndSkipObservation, MaxAndSkipEnv])
def test_a_frame_skip_inside_is_refused(skip, of):
    with pytest.raises(s3.ContractError, match=r"miss the failures between two decisions.*repeat_actions"):
        s3.with_margins(gym.wrappers.TimeLimit(skip(gym.make(CART), 2), 5), np.sum, of=of)


class Stuttering(gym.Wrapper):
    """Its second step is two."""

    n = 0

    def step(self, action):
        self.n += 1
        return [self.env.step(action) for _ in range(self.n)][-1]


class TensorStuttering(TensorWrapper):
    n = 0

    def step_tensor(self, actions):
        self.n += 1
        return [TensorWrapper.step_tensor(self, actions) for _ in range(self.n)][-1]


@pytest.mark.parametrize("of", ["observation", "env"])
def test_a_frame_skip_of_ones_own_is_refused_when_it_skips(kind, played, of):
    skip = TensorStuttering if kind == "tensor" else Stuttering
    g = (lambda _: torch.ones(1)) if of == "env" else (lambda obs: obs[..., 1])
    run = played(Script([5.0] * 9), lambda env: s3.with_margins(skip(env), g, of=of))
    assert run.step().g == [1]
    with pytest.raises(s3.ContractError, match="takes 2 steps miss the failures"):
        run.step()
