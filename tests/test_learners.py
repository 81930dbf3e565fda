"""The learners' keywords, and their updates against SB3's."""

import inspect

import gymnasium as gym
import numpy as np
import pytest
import stable_baselines3 as sb3
import torch
from gymnasium import spaces
from stable_baselines3.common.buffers import ReplayBuffer

import safety_sb3 as s3
from tests.toys import CAR, QUICK, Noise, Rows, Script, quick, reference, same_weights


def test_the_same_seed_gives_the_same_weights(prefix, family, kind):
    first, again, other = (quick(prefix, family, reference(family, kind), seed=seed).learn(128) for seed in (1, 1, 2))
    assert same_weights(first, again)
    assert not same_weights(first, other)


def test_cumulative_learners_keep_sb3s_defaults(algorithm):
    env_id = "CartPole-v1" if algorithm == "DQN" else "Pendulum-v1"
    stock = getattr(sb3, algorithm)("MlpPolicy", env_id)
    ours = s3.get_learner(f"Cumulative{algorithm}1P")("MlpPolicy", env_id)
    names = inspect.signature(type(stock)).parameters.keys() & vars(stock).keys()
    for name in names - {"policy", "env", "rollout_buffer_class", "replay_buffer_class"}:
        assert repr(getattr(ours, name)) == repr(getattr(stock, name)), name
    assert (ours.gamma_anneal, ours.normalize_obs) == (False, False)


@pytest.mark.parametrize(
    ("algorithm", "keywords"),
    [("PPO", {}), ("PPO", {"clip_range_vf": 0.01, "ent_coef": 0.1}), ("PPO", {"target_kl": 1e-7}), ("A2C", {})],
)
def test_cumulative_on_policy_learners_take_sb3s_very_steps(algorithm, keywords):
    # The two buffers lay a rollout out in different orders; with one env, both orders are time.
    settings = QUICK[algorithm] | keywords | {"seed": 0, "device": "cpu"}
    stock, ours = (
        cls("MlpPolicy", Noise(spaces.Box(-1, 1, (3,)), spaces.Box(-1, 1, (2,))), **settings).learn(96)
        for cls in (getattr(sb3, algorithm), s3.get_learner(f"Cumulative{algorithm}1P"))
    )
    np.testing.assert_allclose(ours.policy.parameters_to_vector(), stock.policy.parameters_to_vector(), atol=2e-5)
    assert ours._n_updates == stock._n_updates


@pytest.mark.parametrize("algorithm", ["SAC", "DQN"])
def test_cumulative_off_policy_updates_are_sb3s(algorithm, monkeypatch):
    env = reference(algorithm, "numpy", max_episode_steps=5)
    stock = getattr(sb3, algorithm)("MlpPolicy", env, learning_starts=1000, seed=0, device="cpu").learn(100)
    ours = quick("Cumulative", algorithm, env, replay_buffer_class=ReplayBuffer, learning_starts=1000).learn(100)
    ours.replay_buffer = stock.replay_buffer
    # The two draw their noise in different orders, so both get the same constant instead.
    monkeypatch.setattr(torch, "randn_like", lambda like: torch.full_like(like, 0.5))
    monkeypatch.setattr(torch.distributions.Normal, "rsample", lambda normal: normal.loc + 0.5 * normal.scale)
    before = stock.policy.parameters_to_vector()
    for model in (stock, ours):
        np.random.seed(0)
        model.train(gradient_steps=5, batch_size=32)
    assert np.abs(stock.policy.parameters_to_vector() - before).max() > 4e-4
    np.testing.assert_allclose(ours.policy.parameters_to_vector(), stock.policy.parameters_to_vector(), atol=2e-5)
    if algorithm == "SAC":
        assert ours.log_ent_coef.item() == pytest.approx(stock.log_ent_coef.item(), abs=1e-6)


def test_a_cumulative_learner_takes_sb3s_her_buffer():
    class Goals(Noise):
        def compute_reward(self, achieved, desired, info):
            return -np.abs(achieved - desired).sum(axis=-1)

    box = spaces.Box(-1, 1, (1,))
    env = Goals(spaces.Dict(dict.fromkeys(["observation", "achieved_goal", "desired_goal"], box)), box)
    model = quick("Cumulative", "SAC", env, "MultiInputPolicy", replay_buffer_class=sb3.HerReplayBuffer).learn(40)
    assert model._n_updates > 0


def test_sb3s_positional_arguments_keep_their_places():
    model = s3.SafetyPPO1P("MlpPolicy", CAR, 1e-4, 32, 8)
    assert (model.learning_rate, model.n_steps, model.batch_size) == (1e-4, 32, 8)


@pytest.mark.parametrize("n_envs", [1, 3, 100, 4096])
def test_defaults_fit_any_env_count(algorithm, n_envs, recwarn):
    model = s3.get_learner(f"Safety{algorithm}1P")("MlpPolicy", reference(algorithm, "tensor", n_envs), device="cpu")
    assert model.learn(max(1100, 5 * n_envs))._n_updates > 0
    assert not recwarn.list


def test_the_users_policy_kwargs_win_and_are_not_changed(algorithm):
    given = {"activation_fn": torch.nn.Tanh, "optimizer_class": torch.optim.RMSprop}
    model = quick("Safety", algorithm, reference(algorithm, "tensor"), policy_kwargs=given).learn(64)
    assert model.policy.activation_fn is torch.nn.Tanh
    assert len(given) == 2


def test_mode_on_an_abstract_class_is_the_named_learner():
    named = quick("ReachAvoid", "SAC", CAR).learn(40)
    assert same_weights(
        s3.AbstractSAC1P("MlpPolicy", CAR, mode=s3.REACH_AVOID, seed=0, device="cpu", **QUICK["SAC"]).learn(40), named
    )


def test_reach_avoid_critics_start_below_the_margins(algorithm):
    env = reference(algorithm, "tensor", 64)
    model = quick("ReachAvoid", algorithm, env, learning_rate=0.0).learn(512)
    obs = env.reset()
    assert (model.value(obs) <= np.minimum(env.system.l(env.state).numpy(), env.system.g(env.state).numpy())).all()


def test_no_entropy_enters_a_margin_target():
    targets = []
    for temperature in (1e-6, 100.0):
        model = quick("Safety", "SAC", CAR, ent_coef=temperature, learning_starts=1000).learn(50)
        targets.append(model.sample_targets(model.replay_buffer, 32).rewards)
    assert torch.equal(*targets)


@pytest.mark.parametrize("algorithm", ["SAC", "DQN"])
def test_value_is_the_q_value_of_the_controllers_action(prefix, algorithm):
    env = reference(algorithm, "tensor", turn_rate=7.0)
    model, obs = quick(prefix, algorithm, env).learn(128), env.reset()
    action, _ = model.predict(obs, deterministic=True)
    np.testing.assert_allclose(model.q_value(obs, action), model.value(obs), atol=1e-6)
    assert model.q_value(obs[0], action[0]).shape == ()
    assert model.q_value(obs, action[0]).shape == (4,)


@pytest.mark.parametrize(("desired_kl", "expected"), [(1e-12, 1e-4), (1e3, 2e-3)])
def test_adaptive_lr_moves_to_a_bound_and_is_saved(desired_kl, expected, tmp_path):
    settings = {"desired_kl": desired_kl, "lr_bounds": (1e-4, 2e-3), "adaptive_lr_factor": 2, "learning_rate": 1e-3}
    model = quick("Safety", "PPO", reference("PPO", "tensor"), adaptive_lr=True, **settings).learn(256)
    assert model.policy.optimizer.param_groups[0]["lr"] == expected
    model.save(tmp_path / "model")
    assert s3.load(tmp_path / "model")._adapted_lr == expected


@pytest.mark.parametrize(("target_entropy", "bound", "expected"), [(-50, "min_alpha", 0.09), (50, "max_alpha", 0.11)])
def test_temperature_bounds(target_entropy, bound, expected):
    def temperature(limit):
        settings = {"ent_coef": "auto_0.1", "target_entropy": target_entropy, "learning_rate": 0.02, bound: limit}
        return quick("Safety", "SAC", CAR, **settings).learn(80).log_ent_coef.exp().item()

    assert temperature(expected) == pytest.approx(expected)
    assert abs(temperature(0) - 0.1) > 0.015


def test_each_gamma_jump_resets_the_temperature():
    settings = {"ent_coef": "auto_0.1", "target_entropy": -50, "ctrl_update_period": 1, "learning_rate": 0.02}
    model = quick("Safety", "SAC", Script([1.0] * 2), gamma_anneal=s3.StepGammaAnneal(period_frac=0.5), **settings)
    rows = Rows(model)
    model.learn(100, log_interval=1)
    temperatures = rows.column("train/ent_coef")
    (rise,) = np.flatnonzero(np.diff(temperatures) > 0)
    assert temperatures[rise] < 0.08
    assert temperatures[rise + 1] > 0.097


def test_ctrl_update_period():
    model = quick("Safety", "SAC", gym.make(CAR), ctrl_update_period=3).learn(40)
    critic, actor = (int(next(iter(net.optimizer.state.values()))["step"]) for net in (model.critic, model.actor))
    assert (critic, actor) == (12, 4)


def test_steps_without_any_update_give_no_safety_value():
    model = s3.SafetySAC1P("MlpPolicy", CAR).learn(10)
    assert np.isnan(model.value(model.replay_buffer.observations[0])).all()


def test_an_observation_that_is_not_finite_is_never_safe(algorithm):
    model = quick("Safety", algorithm, reference(algorithm, "tensor")).learn(64)
    assert np.isnan(model.value([[np.inf, 0, 1, 0], [np.nan, 0, 1, 0], [0, 0, 1, 0]])).tolist() == [True, True, False]


@pytest.mark.parametrize(
    ("prefix", "twins", "expected"),
    [("Safety", (0.2, 0.4), 0.4), ("Safety", (-0.4, 0.2), -0.1), ("ReachAvoid", (0.2, 0.4), 0.3)],
)
def test_in_linear_units_sac_bootstraps_from_the_higher_twin_only_where_no_sign_can_change(prefix, twins, expected):
    model = quick(prefix, "SAC", reference("SAC", "tensor"), sharpen_margins=False)
    for network, value in zip(model.critic_target.q_networks, twins, strict=True):
        network[-1].weight.data.zero_()
        network[-1].bias.data.fill_(value)
    assert model.next_value(torch.zeros(1, 4)).item() == pytest.approx(expected)


def test_the_entropy_follows_its_target_from_the_first_to_the_final_one():
    def spread(**settings):
        env = s3.make_tensor_env("safety_sb3/DoubleIntegrator-v0", 16)
        small = {"policy_kwargs": {"net_arch": [16]}, "batch_size": 32, "learning_rate": 0.02, "ent_coef": "auto_0.01"}
        model = s3.CumulativeSAC1P("MlpPolicy", env, seed=0, gamma=0.5, target_entropy=0, **small, **settings).learn(
            8000
        )
        return -float(model.actor.action_log_prob(env.reset())[1].detach().mean())

    assert spread(final_target_entropy=-6) < -2 < -1 < spread()
