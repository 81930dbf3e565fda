"""The two-player learners and their keywords."""

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium import spaces

import safety_sb3 as s3
from tests.toys import CART, Duel, Noise, batch, quick, reference

X = np.linspace(-1, 1, 9, dtype=np.float32)[:, None]


def steps_of(network):
    """How many optimiser steps a network's first layer has had."""
    return int(network.optimizer.state.get(next(network.parameters()), {}).get("step", 0))


def rate_of(optimizer):
    return optimizer.param_groups[0]["lr"]


@pytest.mark.parametrize(("prefix", "n_envs"), [("Safety", 1), ("ReachAvoid", 8), ("Cumulative", 8)])
def test_both_players_find_the_saddle_point(prefix, duo, n_envs):
    # The control is best at 8 and the disturbance worst at 0, where the value is 1.
    env = batch("numpy", [Duel(lambda x, u, d: 1 - ((u - 8) / 4) ** 2 + (d / 0.02) ** 2) for _ in range(n_envs)])
    settings = {"learning_rate": lambda left: 8e-3 * left, "policy_kwargs": {"net_arch": [32, 32]}, "batch_size": 64}
    if duo == "PPO2P":
        model = quick(prefix, duo, env, n_steps=128 // n_envs, n_epochs=4, **settings).learn(4000)
    else:
        turns = {"train_freq": 8 // n_envs, "gradient_steps": 4, "ctrl_update_period": 2, "learning_starts": 500}
        model = quick(prefix, duo, env, ent_coef=0.05, **turns, **settings).learn(1500)
    assert model.predict(X, deterministic=True)[0].mean() == pytest.approx(8, abs=0.8)
    assert model.predict_disturbance(X).mean() == pytest.approx(0, abs=0.004)


def test_shapes_and_units(duo, kind):
    envs = [Duel(lambda x, u, *d: 1, low=(2, -0.01, 5), high=(10, 0.03, 6)) for _ in range(2)]
    model = quick("Safety", duo, batch(kind, envs)).learn(64)
    assert all(action in envs[0].action_space for action in envs[0].received)
    assert (np.ptp(envs[0].received, axis=0) > [2, 0.01, 0.25]).all()
    assert (model.predict(X)[0].shape, model.predict(X[0])[0].shape) == ((9, 1), (1,))
    assert (model.predict_disturbance(X).shape, model.predict_disturbance(X[0]).shape) == ((9, 2), (2,))
    joint = np.c_[model.predict(X)[0], model.predict_disturbance(X, deterministic=False)]
    assert all(action in envs[0].action_space for action in joint)


@pytest.mark.parametrize("use_sde", [False, True])
def test_dict_observations_with_a_league(duo, kind, use_sde):
    parts = {"x": spaces.Box(-1, 1, (2,)), "gear": spaces.Discrete(3), "eye": spaces.Box(0, 255, (36, 36, 1), np.uint8)}
    env = batch(kind, [Noise(spaces.Dict(parts), spaces.Box(-1, 1, (2,))) for _ in range(2)])
    settings = {"leaderboard_freq": 32, "n_eval_episodes": 2, "use_sde": use_sde}
    model = quick("ReachAvoid", duo, env, "MultiInputPolicy", **settings).learn(64)
    obs = spaces.Dict(parts).sample()
    assert np.isfinite([model.value(obs), *model.predict(obs)[0], *model.predict_disturbance(obs)]).all()
    assert model.leaderboard.dstb_steps == [32, 64]


def test_q_value_is_against_the_learned_disturbance():
    model = quick("Safety", "SAC2P", Duel()).learn(64)
    control = model.predict(X, deterministic=True)[0]
    np.testing.assert_allclose(model.q_value(X, control), model.value(X), atol=1e-5)
    assert isinstance(model.policy, s3.TwoPlayerSACPolicy)


@pytest.mark.parametrize("dim", [None, 0, 1.7, 2, -1, True, "1"])
def test_a_wrong_ctrl_action_dim(duo, dim):
    with pytest.raises(s3.ContractError, match=f"ctrl_action_dim={dim!r}.*from 1 to 1"):
        quick("Safety", duo, Noise(spaces.Box(0, 1, (1,)), spaces.Box(-1, 1, (2,))), ctrl_action_dim=dim)


@pytest.mark.parametrize("actions", [spaces.Discrete(3), spaces.MultiDiscrete([2, 2]), spaces.Box(-1, 1, (1,))])
def test_an_action_that_cannot_be_shared(duo, actions):
    with pytest.raises(s3.ContractError, match="one flat Box"):
        quick("Safety", duo, Noise(spaces.Box(0, 1, (1,)), actions))


def test_ctrl_action_dim_is_read_from_the_env(duo, kind):
    assert quick("Safety", duo, reference(duo, kind), ctrl_action_dim=None).ctrl_action_dim == 1
    vector = gym.make_vec(CART, 2, "sync", disturbance=0.2)
    assert quick("Safety", duo, vector, ctrl_action_dim=None).ctrl_action_dim == 1
    with pytest.raises(s3.ContractError, match="the env declares 1"):
        quick("Safety", duo, Duel(low=(0, 0, 0), high=(1, 1, 1)), ctrl_action_dim=2)


def test_dstb_learning_rate(duo):
    for given, expected in ((None, 1e-3), (5e-4, 5e-4), (lambda left: 2e-4, 2e-4)):
        model = quick("Safety", duo, Duel(), learning_rate=1e-3, dstb_learning_rate=given).learn(32)
        assert [rate_of(actor.optimizer) for actor in model.actors()] == [1e-3, expected]


@pytest.mark.parametrize(
    ("keywords", "turns"),
    [
        ({}, ["cd"] * 5),
        ({"dstb_pretrain_rollouts": 2}, ["d", "d", "cd", "cd", "cd"]),
        ({"ctrl_rollouts_per_cycle": 2}, list("ccdcc")),
        ({"dstb_pretrain_rollouts": 1, "ctrl_rollouts_per_cycle": 1, "dstb_rollouts_per_cycle": 2}, list("dcddc")),
    ],
)
def test_whose_turn_it_is(keywords, turns):
    model = quick("Safety", "PPO2P", Duel(), **keywords)
    layers = {"c": model.policy.action_net, "d": model.policy.dstb_actor.action_net, "v": model.policy.value_net}
    for turn in turns:
        before = {key: layer.weight.clone() for key, layer in layers.items()}
        model.learn(16, reset_num_timesteps=False)
        assert "".join(key for key, layer in layers.items() if not torch.equal(layer.weight, before[key])) == turn + "v"


def test_dstb_ent_coef():
    settings = {"ent_coef": -10.0, "dstb_ent_coef": 10.0}
    model = quick("Safety", "PPO2P", Duel(low=(-1, -1), high=(1, 1)), **settings).learn(64)
    assert model.policy.log_std.item() < -0.5 < model.policy.dstb_actor.log_std.item()


def test_update_periods():
    model = quick("Safety", "SAC2P", Duel(), ctrl_update_period=3, dstb_update_period=2).learn(40)
    assert [steps_of(network) for network in (model.critic, model.actor, model.dstb_actor)] == [12, 4, 6]


def test_each_player_has_its_own_temperature_and_the_critic_its_own_rate():
    rates = {"critic_learning_rate": 2e-4, "ent_coef_lr": 0.0, "dstb_ent_coef_lr": 0.05}
    model = quick("Safety", "SAC2P", Duel(), ent_coef="auto_0.1", learning_rate=1e-3, **rates).learn(40)
    assert (rate_of(model.critic.optimizer), rate_of(model.actor.optimizer)) == (2e-4, 1e-3)
    assert model.log_ent_coef.exp().item() == pytest.approx(0.1)
    assert model.dstb_log_ent_coef.exp().item() < 0.09


@pytest.mark.parametrize(("steps", "expected"), [(18, 1e-3), (30, 5e-4), (50, 2.5e-4), (90, 2e-4)])
def test_step_decay(steps, expected):
    decay = {"lr_schedule": True, "lr_period": 20, "lr_decay": 0.5, "lr_end": 2e-4}
    model = quick("Safety", "SAC2P", batch("numpy", [Duel(), Duel()]), learning_rate=1e-3, train_freq=1, **decay)
    model.learn(steps)
    assert [rate_of(net.optimizer) for net in (model.critic, model.actor, model.dstb_actor)] == [expected] * 3
    assert callable(model.lr_schedule)


@pytest.mark.parametrize(
    ("family", "keywords", "message"),
    [
        ("PPO2P", {"num_slices": 0}, "num_slices=0"),
        ("PPO2P", {"ctrl_rollouts_per_cycle": 0, "dstb_rollouts_per_cycle": 0}, "no one would learn"),
        ("PPO2P", {"leaderboard_freq": 0}, "leaderboard_freq=0"),
        ("PPO2P", {"use_leaderboard": True, "opponent_sampling": "best"}, "'softmax' or 'nash'"),
        ("PPO2P", {"dstb_update_period": 2}, "no keyword"),
        ("SAC2P", {"lr_schedule": lambda left: left}, "True or False"),
        ("SAC2P", {"lr_decay": 2}, "lr_decay"),
        ("SAC2P", {"use_leaderboard": True, "save_top_k_ctrl": 0}, "save_top_k_ctrl=0"),
    ],
)
def test_bad_keywords(family, keywords, message):
    with pytest.raises(s3.ContractError, match=message):
        quick("Safety", family, Duel(), **keywords)
