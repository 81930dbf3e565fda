"""Learning a task behind a filter. The task is to be near a wall, which a cart that rushes there hits."""

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium import spaces

import safety_sb3 as s3
from safety_sb3.eval_callbacks import rank_of
from tests.known import perfect_cart

CART = "safety_sb3/DoubleIntegrator-v0"
LIMITS = {"front": lambda obs: 1 - obs[..., 0], "back": lambda obs: 1 + obs[..., 0]}
SMALL = {"policy_kwargs": {"net_arch": [32, 32]}, "seed": 0, "filter_kwargs": {"learning_starts": 64, "batch_size": 32}}


def task(n=16, discrete=False):
    """The cart's own reward is its distance from the nearer wall, so 1 less that pays for being at one."""
    carts = s3.with_starts(s3.make_tensor_env(CART, n, discrete=discrete, max_episode_steps=50), [[0.0, 0.0]])
    step = carts.step_tensor

    def paid(actions):
        obs, g, *rest = step(actions)
        return obs, 1 - g, *rest

    carts.step_tensor = paid
    return s3.with_margins(carts, LIMITS)


def single():
    return s3.with_margins(gym.wrappers.TransformReward(s3.with_starts(CART, [[0.0, 0.0]]), lambda g: 1 - g), LIMITS)


@pytest.mark.parametrize("algorithm", ["SAC", "PPO"])
def test_it_learns_the_task_with_far_fewer_failures_than_without_a_filter(algorithm):
    settings = {"SAC": {"gradient_steps": 2}, "PPO": {"n_steps": 32, "batch_size": 128}}[algorithm]
    settings |= {"learning_rate": 3e-3, "seed": 0, "policy_kwargs": {"net_arch": [32, 32]}}
    cls, unguarded = s3.get_learner(f"CumulativeGuarded{algorithm}1P"), {"filter_kwargs": {"learning_starts": 10**9}}
    model, bare = (cls("MlpPolicy", task(), failure_cost=0, **settings | one).learn(40_000) for one in ({}, unguarded))
    assert model.n_failures < bare.n_failures / 3
    report = s3.evaluate(model.shield, task(), 16, seed=0, nominal=model)
    assert report.safe_rate == 1
    assert report.task_return > 15


def test_the_policy_is_paid_the_tasks_reward_less_its_costs_for_its_own_proposals():
    model = s3.CumulativeGuardedSAC1P("MlpPolicy", task(4), intervention_cost=3, learning_starts=10**6, **SMALL)
    model.start_behind(s3.ValueFilter(perfect_cart(True), 9))
    model.learn(160)
    own, kept = model.replay_buffer, model.guard.keeper.replay_buffer
    pushes = (own.next_observations - own.observations)[:40, :, 1] / 0.05
    torch.testing.assert_close(kept.actions[:40, :, 0], pushes, atol=1e-4, rtol=0)
    is_changed = (own.actions[:40, :, 0] - pushes).abs() > 1e-4
    assert is_changed.all(1).tolist() == [True] * 10 + [False] * 30
    paid = own.next_observations[:40, :, 0].abs()
    usual = paid.mean(1).cumsum(0)[:, None] / torch.arange(1, 41)[:, None]
    torch.testing.assert_close(
        own.rewards[:40], paid - 3 * usual * (own.actions[:40, :, 0] - pushes).abs().clamp(max=1), atol=1e-4, rtol=0
    )


@pytest.mark.parametrize(
    ("name", "make"),
    [("SAC", single), ("SAC", task), ("PPO", lambda: task(discrete=True))],
    ids=["one", "many", "discrete"],
)
def test_one_file_holds_the_policy_and_its_certified_filter(name, make, tmp_path):
    settings = {"SAC": {"train_freq": 16}, "PPO": {"n_steps": 8}}[name]
    model = s3.get_learner(f"CumulativeGuarded{name}1P")("MlpPolicy", make(), **SMALL | settings).learn(256)
    assert not model.shield.is_certified
    certificate = model.certify(make(), 0.5, horizon=2, seed=0, n_episodes=64)
    model.save(path := tmp_path / "model.zip")
    states = np.random.default_rng(0).uniform(-0.05, 0.05, (20, 2)).astype(np.float32)
    for loaded in (s3.load(path), type(model).load(path), s3.load(path, make())):
        assert loaded.shield.certificate == certificate
        actions = [one.shield(states, one.predict(states, deterministic=True)[0])[0] for one in (model, loaded)]
        np.testing.assert_allclose(*actions, atol=1e-5)
    (resumed := s3.load(path)).set_env(make())
    assert resumed.shield.is_certified
    assert not resumed.learn(16, reset_num_timesteps=False).shield.is_certified


def test_a_run_is_judged_by_the_tasks_return():
    model = s3.CumulativeGuardedPPO1P("MlpPolicy", task(), n_steps=8, **SMALL)
    model.learn(128, judge := s3.SafeSuccessRateEvalCallback(task(), n_rollouts=4, eval_freq=128))
    assert rank_of(model, judge.last_report)[1] == judge.last_report.task_return < 25 < judge.last_report.mean_return


def test_a_seed_repeats_the_filter_too():
    first, second = (s3.CumulativeGuardedPPO1P("MlpPolicy", task(), n_steps=8, **SMALL).learn(256) for _ in "ab")
    assert first.shield.controller.fingerprint() == second.shield.controller.fingerprint()


def test_each_failure_raises_the_threshold():
    settings = {"failure_rate": 0, "learning_starts": 10**6, "filter_kwargs": {"learning_starts": 0, "batch_size": 8}}
    doomed = s3.with_margins(s3.with_starts(s3.make_tensor_env(CART, 16), [[0.5, 2.0]]), LIMITS)
    model = s3.CumulativeGuardedSAC1P("MlpPolicy", doomed, **settings)
    model.learn(16 * 200)
    before, level = model.n_failures, model.guard.figures["level"]
    model.guard.figures["level"] = 0.1
    model.learn(16 * 12, reset_num_timesteps=False)
    assert level > 0.1
    assert model.guard.figures["level"] == pytest.approx(0.1 + 0.002 * (model.n_failures - before))
    assert model.n_failures >= before + 32


def test_the_allowance_of_failures_is_spent_early_and_adds_up_to_the_rate():
    roomy = s3.with_margins(
        s3.with_starts(s3.make_tensor_env(CART, 16, wall=1000), [[0.0, 0.0]]), lambda obs: 9 + 0 * obs[:, 0]
    )
    eager = {"learning_starts": 0, "batch_size": 8}
    model = s3.CumulativeGuardedSAC1P("MlpPolicy", roomy, failure_rate=0.01, learning_starts=10**6, filter_kwargs=eager)
    model.guard.keeper._n_updates, levels = 100, []
    model.learn(1600, lambda *_: levels.append(model.guard.figures["level"]) is None)
    spent = (0.1 - np.array(levels)) / 0.002
    assert spent[-1] == pytest.approx(0.01 * 1600, rel=0.03)
    assert spent[49] == pytest.approx(7 / 8 * spent[-1], rel=0.02)


@pytest.mark.parametrize(
    ("make", "settings", "cause"),
    [
        (lambda: CART, {}, "with_margins"),
        (single, {"failure_cost": -1}, "0 or more"),
        (single, {"failure_rate": 2}, "no share"),
        (lambda: gym.wrappers.TransformAction(single(), abs, spaces.MultiBinary(1)), {}, "Box or a Discrete"),
    ],
)
def test_what_it_cannot_learn_from_is_refused(make, settings, cause):
    with pytest.raises(s3.ContractError, match=cause):
        s3.CumulativeGuardedPPO1P("MlpPolicy", make(), n_steps=64, **settings).learn(1)


@pytest.mark.parametrize("shield", ["safety_sb3_tasks:HOPPER_FILTER", None])
@pytest.mark.parametrize("wrapper", ["with_filter", "safety_sb3_zoo:behind_filter"])
def test_a_recipe_puts_a_stored_filter_before_a_random_hopper(wrapper, shield):
    pytest.importorskip("safety_sb3_tasks")
    env = s3.make_env(
        s3.load_recipe("hopper-behind-filter", {"wrappers": [{wrapper: {"shield": shield, "penalty": 7}}]})
    )
    env.action_space.seed(0)
    ended, n_steps = env.reset(seed=0) is None, 0
    while not ended and n_steps < 100:
        _, reward, ended, _, info = env.step(env.action_space.sample())
        assert reward == info["task_reward"] - 7 * ended
        n_steps += 1
    assert ended == info["failed"] == (shield is None)
