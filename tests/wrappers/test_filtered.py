import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium import spaces

import safety_sb3 as s3
from tests.known import known, perfect_cart
from tests.toys import CART, Duel, Noise, Rows, Script, Tensorized, batch, quick


def filtered(kind, envs, shield):
    if kind == "tensor":
        return s3.with_filter(Tensorized(envs, overwrite=True), shield)
    return batch(kind, [s3.with_filter(env, shield) for env in envs])


def test_a_task_policy_learns_without_failing_and_replay_stores_what_ran(kind):
    shield = s3.ValueFilter(perfect_cart(with_q=True), 0.01)

    def envs():
        return [s3.with_starts(gym.make(CART), [[0.5, 0.95]]) for _ in range(4)]

    lowest = []
    for env in (batch(kind, envs()), filtered(kind, envs(), shield)):
        model = quick("Cumulative", "SAC", env, learning_starts=100).learn(120)
        buffer = model.replay_buffer
        lowest.append(float(buffer.rewards[:30].min()))
        pushes = (buffer.next_observations - buffer.observations)[:30, :, 1] / 0.05
        np.testing.assert_allclose(buffer.actions[:30, :, 0], pushes, atol=1e-4)
    assert lowest[0] < 0 <= lowest[1]
    assert 0 < shield.n_interventions < shield.n_decisions == 120


def test_each_env_has_its_own_latch_which_its_next_episode_opens(kind):
    envs = [Script([1, 1, 1, 1]), Script([1, 1, 1])]
    # Unsafe only at the second step of an episode.
    model = known(envs[0], value=lambda obs: (obs[:, 1] - 1).abs() - 0.5, control=lambda obs: 0 * obs[:, :1])
    env = filtered(kind, envs, s3.ValueFilter(model, 0, latch=True))
    env = env.as_numpy() if kind == "tensor" else env
    env.reset()
    for _ in range(6):
        env.step(np.ones((2, 1), np.float32))
    assert [np.ravel(one.received).tolist() for one in envs] == [[1, 0, 0, 0, 1, 0], [1, 0, 0, 1, 0, 0]]


def test_on_a_game_the_disturbance_passes(kind, duo):
    model, envs = quick("Safety", duo, Duel()), [Duel()]
    env = filtered(kind, envs, s3.ValueFilter(model, 1e6))
    env = env.as_numpy() if kind == "tensor" else env
    obs = env.reset()
    env.step(np.float32([[2, 0.025]]))
    np.testing.assert_allclose(envs[0].received, [[model.predict(obs, deterministic=True)[0].item(), 0.025]], rtol=1e-6)


def test_images_with_channels_last_and_discrete_actions(kind):
    def env():
        return Noise(spaces.Box(0, 255, (36, 40, 3), np.uint8), spaces.Discrete(3))

    shield, envs = s3.ValueFilter(quick("Safety", "DQN", env(), "CnnPolicy", buffer_size=10).learn(20), -9), [env()]
    task = quick("Cumulative", "A2C", filtered(kind, envs, shield), "CnnPolicy")
    log = Rows(task)
    task.learn(8).dump_logs()
    assert all(action.dtype == np.int64 for action in envs[0].received)
    assert log.column("env/intervention_rate") == ([0] if kind == "tensor" else [])


def test_an_env_that_does_not_fit_is_refused():
    model = perfect_cart(with_q=False)
    normalized = s3.TensorVecNormalize(s3.make_tensor_env(CART, 2))
    for env, shield, message in [
        (CART, model, "not a filter"),
        (gym.make(CART, max_acceleration=2), s3.ValueFilter(model), "controls"),
        (normalized, s3.ValueFilter(model), "own units"),
        (gym.wrappers.NormalizeObservation(gym.make(CART)), s3.ValueFilter(model), "own units"),
    ]:
        with pytest.raises(s3.ContractError, match=message):
            s3.with_filter(env, shield)
    env = s3.with_filter(normalized.venv, s3.ValueFilter(model, -9))
    env.reset()
    env.step_tensor(torch.tensor([[torch.nan], [0.5]]))
    assert env.intervened.tolist() == [True, False]


def paid_to_push(kind, shield, *args, **kwargs):
    """The script's rewards are the task's. Its second step is where the filter acts, and its third fails."""
    script = Script([5, 6, 7, 8])
    model = known(script, value=lambda obs: (obs[:, 1] - 1).abs() - 0.5, control=lambda obs: 0 * obs[:, :1])
    env = Tensorized([script]) if kind == "tensor" else script
    env = s3.with_margins(env, lambda obs: 2.5 - obs[..., 1], terminate=False)
    return s3.with_filter(env, shield or s3.ValueFilter(model, 0), *args, **kwargs)


def rewards_of(env):
    env = env.as_numpy() if isinstance(env, s3.TensorVecEnv) else batch("numpy", [env])
    env.reset()
    return [float(env.step(np.ones((1, 1), np.float32))[1][0]) for _ in range(3)]


def test_it_gives_back_the_tasks_reward_less_the_penalties(kind):
    assert rewards_of(paid_to_push(kind, None)) == [5, 6, 7]
    assert rewards_of(paid_to_push(kind, None, 10, intervention_penalty=2)) == [5, 4, -3]
    assert rewards_of(paid_to_push(kind, None, reward="margin")) == [1.5, 0.5, -0.5]


def test_a_tasks_reward_is_never_taken_for_a_margin(kind):
    views = [s3.TensorVecEnv.as_numpy] * (kind == "tensor")
    for wrap in (lambda env: env, lambda env: s3.with_noise(env, observation=0.1), *views):
        with pytest.raises(s3.ContractError, match="reward='margin'"):
            quick("Safety", "SAC", wrap(paid_to_push(kind, None))).learn(4)
    again = s3.with_margins(paid_to_push(kind, None), lambda obs: 9 - obs[..., 1], terminate=False)
    assert float(quick("Safety", "SAC", again).learn(1).replay_buffer.rewards[0, 0]) == 8


@pytest.mark.parametrize(
    ("settings", "cause"),
    [({"reward": "g"}, "unknown"), ({"penalty": -1}, "0 or more"), ({"reward": "margin", "penalty": 1}, "zero level")],
)
def test_penalties_that_make_no_sense_are_refused(settings, cause):
    with pytest.raises(s3.ContractError, match=cause):
        paid_to_push("numpy", None, **settings)


def test_a_penalty_without_margins_is_refused():
    with pytest.raises(s3.ContractError, match="with_margins"):
        rewards_of(s3.with_filter(CART, s3.ValueFilter(perfect_cart(True), 0), 1))
