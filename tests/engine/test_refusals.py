"""Input that would give a wrong result without a crash."""

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium import spaces
from stable_baselines3 import HerReplayBuffer
from stable_baselines3.common.buffers import ReplayBuffer, RolloutBuffer
from stable_baselines3.common.vec_env import VecNormalize

import safety_sb3 as s3
from tests.toys import CART, Noise, Script, action_space, batch, quick, reference


def test_reach_avoid_without_a_target_margin(kind, family):
    env = Script([(1.0, -1.0), (1.0, -1.0), 1.0], actions=action_space(family))
    with pytest.raises(s3.ContractError, match=r"step 3.*l_x"):
        quick("ReachAvoid", family, batch(kind, [env])).learn(16)


@pytest.mark.parametrize(("step", "message"), [((np.nan, 0.0), "the reward is nan"), ((1.0, -np.inf), "l_x is -inf")])
def test_a_margin_that_is_not_finite_leaves_the_model_usable(kind, family, step, message, tmp_path):
    fine = [(1.0, -1.0)] * 30
    envs = [Script(steps, fine, actions=action_space(family)) for steps in (fine, [*fine[:20], step, *fine])]
    model = quick("ReachAvoid", family, batch(kind, envs))
    with pytest.raises(s3.ContractError, match=f"In env 1 at step 21, {message}"):
        model.learn(100)
    model.learn(32, reset_num_timesteps=False).save(tmp_path / "model")
    assert np.isfinite(s3.load(tmp_path / "model").value([0, 1]))


def test_an_observation_that_is_not_finite(kind):
    env = gym.wrappers.TransformObservation(Script([1.0] * 4), lambda obs: obs * (np.nan if obs[1] == 4 else 1), None)
    with pytest.raises(s3.ContractError, match=r"In env 0 at step 4, the observation is \[nan nan\]"):
        quick("Safety", "PPO", batch(kind, [env])).learn(16)


@pytest.mark.parametrize(
    ("position", "value", "message"),
    [
        (0, torch.zeros(4), r"observations of shape \(4,\)"),
        (1, torch.zeros(4, 2), r"g is a tensor of shape \(4, 2\) on cpu"),
        (1, torch.zeros(4, device="meta"), "g is a tensor .* on meta"),
        (1, torch.ones(4, dtype=bool), "g is a tensor of bools"),
        (2, np.zeros(4), "dones is a ndarray"),
        (3, torch.ones(4), "timeouts is set but dones is not"),
    ],
)
def test_wrong_results_from_step_tensor(position, value, message):
    env = reference("PPO", "tensor")
    step_tensor = env.step_tensor
    env.step_tensor = lambda actions: [value if i == position else x for i, x in enumerate(step_tensor(actions))]
    with pytest.raises(s3.ContractError, match=message):
        quick("Safety", "PPO", env).learn(16)


def test_safety_ignores_a_placeholder_target(kind):
    model = quick("Safety", "A2C", batch(kind, [Script([(1.0, np.nan)] * 3)])).learn(16)
    assert np.isfinite(model.value([0, 1]))


def test_normalised_rewards_are_for_cumulative_learners_only(algorithm):
    env = VecNormalize(reference(algorithm, "numpy"))
    with pytest.raises(s3.ContractError, match="norm_reward=False"):
        quick("Safety", algorithm, env)
    with pytest.raises(s3.ContractError, match="norm_reward=False"):
        quick("Safety", algorithm, reference(algorithm, "numpy")).set_env(env)
    assert quick("Cumulative", algorithm, env).learn(64)._n_updates > 0


@pytest.mark.parametrize(
    ("algorithm", "keywords", "message"),
    [
        ("PPO", {"gama_anneal": True}, "no keyword 'gama_anneal'. Did you mean 'gamma_anneal'"),
        ("SAC2P", {"dstb_lerning_rate": 1}, "Did you mean 'dstb_learning_rate'"),
        ("SAC2P", {"replay_buffer_class": HerReplayBuffer}, "HerReplayBuffer"),
        ("DQN", {"replay_buffer_class": HerReplayBuffer}, "HerReplayBuffer"),
        ("PPO", {"terminal_type": "g"}, "no keyword 'terminal_type'"),
        ("PPO", {"mode": "reach-avoid"}, "learns in the safety mode"),
        ("PPO", {"gamma": 1.5}, "gamma=1.5"),
        ("PPO", {"gamma_anneal": 0.999}, "not a schedule"),
        ("PPO", {"failure_penalty": -1}, "failure_penalty=-1"),
        ("PPO", {"schedule_steps": 0}, "schedule_steps=0"),
        ("PPO", {"adaptive_lr": True, "lr_bounds": (1, 0.1)}, "lr_bounds"),
        ("PPO", {"rollout_buffer_class": RolloutBuffer}, "does not compute safety returns"),
        ("A2C", {"rollout_buffer_class": s3.CumulativeRolloutBuffer}, "does not compute safety returns"),
        ("SAC", {"replay_buffer_class": HerReplayBuffer}, "HerReplayBuffer"),
        ("DQN", {"replay_buffer_class": ReplayBuffer}, "subclass ReachAvoidReplayBuffer"),
        ("SAC", {"replay_buffer_kwargs": {"mode": "cumulative"}}, "for the cumulative backup"),
        ("SAC", {"min_alpha": 1, "max_alpha": 0.1}, "min_alpha <= max_alpha"),
        ("SAC", {"ctrl_update_period": 0}, "ctrl_update_period=0"),
    ],
)
def test_bad_keywords(algorithm, keywords, message):
    with pytest.raises(s3.ContractError, match=message):
        quick("Safety", algorithm, reference(algorithm, "tensor"), **keywords)


def test_a_bad_terminal_type_fails_at_construction():
    with pytest.raises(s3.ContractError, match="terminal_type='l'"):
        quick("ReachAvoid", "PPO", reference("PPO", "tensor"), terminal_type="l")


def test_a_discrete_space_that_does_not_count_from_zero():
    with pytest.raises(s3.ContractError, match="does not count from 0"):
        quick("Safety", "DQN", Noise(spaces.Box(0, 1, (1,)), spaces.Discrete(3, start=-1)))


@pytest.mark.parametrize("bound", [np.inf, np.finfo(np.float32).max])
@pytest.mark.parametrize("family", ["PPO", "A2C", "SAC", "PPO2P", "SAC2P"])
def test_unbounded_actions(kind, prefix, family, bound):
    with pytest.raises(s3.ContractError, match=r"Box\(-1.0, .* is unbounded.*actuators' limits"):
        quick(prefix, family, batch(kind, [Script([1.0], actions=spaces.Box(-1, bound, (2,)))]))


@pytest.mark.parametrize(
    ("algorithm", "env", "message"),
    [
        ("PPO", Script([1.0], actions=spaces.Dict(a=spaces.Box(0, 1))), "flatten_actions"),
        ("SAC", "CartPole-v1", "only supports.*Box.*but Discrete"),
        ("DQN", CART, "only supports.*Discrete.*but Box"),
        ("PPO", [CART], "is no env"),
    ],
)
def test_an_env_that_the_algorithm_cannot_act_in(algorithm, env, message):
    with pytest.raises(s3.ContractError, match=message):
        quick("Safety", algorithm, env)


def test_a_schedule_that_leaves_the_range_of_a_discount(kind, family):
    model = quick("Safety", family, reference(family, kind), gamma_anneal=lambda done: 0.9 + 0.2 * done)
    with pytest.raises(s3.ContractError, match=r"gave γ=1.\d+ at .* in \[0, 1\]"):
        model.learn(256)
    assert model.gamma <= 1


def test_an_executed_action_that_is_not_finite(kind):
    with pytest.raises(s3.ContractError, match=r"In env 0 at step 1, executed_action is \[nan\]"):
        quick("Safety", "SAC", batch(kind, [Script([1.0], executed=[np.nan])])).learn(4)


def test_a_vector_env_that_invents_steps():
    with pytest.raises(s3.ContractError, match="made-up reward"):
        quick("Safety", "DQN", gym.make_vec("CartPole-v1", 2, vectorization_mode="vector_entry_point"))


@pytest.mark.parametrize(
    ("algorithm", "control", "message"),
    [("SAC", [1.5], "outside"), ("SAC", [np.nan], "outside"), ("DQN", 0.5, "outside"), ("SAC", np.zeros(2), "shape")],
)
def test_q_value_of_a_control_that_was_never_learned(algorithm, control, message):
    with pytest.raises(s3.ContractError, match=message):
        quick("Safety", algorithm, reference(algorithm, "tensor", env_id=CART)).q_value(np.zeros((3, 2)), control)


def test_one_player_may_not_steer_a_games_disturbance(kind):
    game = reference("PPO2P", kind)
    with pytest.raises(s3.ContractError, match=r"ctrl_action_dim=1.*2P learner"):
        quick("Safety", "PPO", game)
    model = quick("Safety", "PPO", Noise(game.observation_space, game.action_space))
    with pytest.raises(s3.ContractError, match="in its own favour"):
        s3.evaluate(model, game, 1)
    assert quick("Safety", "PPO", s3.FixedDisturbance(game)).learn(64)._n_updates


def test_a_learned_adversary_does_not_stand_in_for_a_stronger_one(duo):
    model, stronger = quick("Safety", duo, reference(duo, "tensor")), reference(duo, "tensor", disturbance=0.6)
    with pytest.raises(s3.ContractError, match="would not test this game"):
        s3.evaluate(model, stronger, 4)
    assert s3.evaluate(model, stronger, 4, adversary=model, max_ep_steps=2).n_episodes == 4


def test_a_mode_object_is_not_taken_for_its_name():
    with pytest.raises(s3.ContractError, match="is no name"):
        s3.AbstractA2C("MlpPolicy", CART, mode=s3.get_mode("reach-avoid").with_options(terminal_type="g"))


def test_a_vector_normaliser_that_cannot_reset_one_env_is_refused_before_any_step():
    vector = gym.wrappers.vector
    env = vector.ClipAction(normaliser := vector.NormalizeObservation(gym.make_vec(CART, 2, "sync")))
    for use in (lambda: quick("Cumulative", "A2C", env), lambda: s3.evaluate(lambda obs: obs[:, :1], env, 4)):
        with pytest.raises(s3.ContractError, match="NormalizeObservation cannot reset single envs"):
            use()
    assert normaliser.obs_rms.count < 1


def test_statistics_that_cannot_be_saved():
    with pytest.raises(s3.ContractError, match="NormalizeObservation are neither saved"):
        quick("Safety", "A2C", gym.wrappers.NormalizeObservation(gym.make(CART)))
    inner = VecNormalize(batch("numpy", [gym.make(CART)]), norm_reward=False)
    for env in (VecNormalize(inner), s3.TensorVecNormalize(s3.TensorVecNormalize(s3.make_tensor_env(CART, 2)))):
        with pytest.raises(s3.ContractError, match="two normalising wrappers"):
            quick("Safety", "A2C", env)


@pytest.mark.parametrize("step", [0, 20])
def test_a_nan_observation_does_not_stay_in_a_wrappers_statistics(kind, algorithm, step, tmp_path):
    script = Script([1.0] * 30, actions=action_space(algorithm))
    env = batch(
        kind,
        [gym.wrappers.TransformObservation(script, lambda x: x * (np.nan if x.tolist() == [0, step] else 1), None)],
    )
    model = quick(
        "Safety", algorithm, s3.TensorVecNormalize(env) if kind == "tensor" else VecNormalize(env, norm_reward=False)
    )
    with pytest.raises(s3.ContractError, match=f"at step {step}, the observation is"):
        model.learn(100)
    model.learn(32, reset_num_timesteps=False).save(tmp_path / "model")
    report = s3.evaluate(s3.load(tmp_path / "model"), Script([1.0] * 3, actions=action_space(algorithm)), 1)
    assert report.mean_return == 3
