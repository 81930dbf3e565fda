import shlex
from functools import cache

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium.utils.env_checker import check_env
from typer.testing import CliRunner

import safety_sb3 as s3
import safety_sb3_logs as logs
from safety_sb3.cli import app

CART, CAR, LEARNED = (f"safety_sb3/{name}-v0" for name in ("DoubleIntegrator", "Dubins", "Learned"))


@pytest.mark.parametrize(
    "make",
    [
        lambda: CAR,
        lambda: s3.make_tensor_env(CAR, 7),
        lambda: gym.make_vec(CAR, 3, disturbance=0.3),
        lambda: gym.make(CAR, disturbance=0.3),
    ],
)
def test_a_rows_margins_are_its_own_and_its_action_leads_to_the_next(make):
    log, system = logs.collect(make(), steps=300, seed=0), s3.envs.Dubins()
    states, rows = (
        np.column_stack([log.obs[:, :2], np.arctan2(log.obs[:, 3], log.obs[:, 2])]),
        np.flatnonzero(~log.is_last),
    )
    assert log.n_transitions == 300
    np.testing.assert_allclose([log.g, log.l], [system.g(states), system.l(states)], atol=1e-5)
    np.testing.assert_allclose(
        system.observe(system.step(states[rows], *log.action[rows].T)), log.obs[rows + 1], atol=1e-5
    )
    assert log.is_last[log.g < 0].all()
    np.testing.assert_array_equal(logs.collect(make(), steps=300, seed=0).obs, log.obs)


def test_the_log_has_what_ran_behind_a_filter_and_flat_goals():
    model = s3.SafetyPPO1P("MultiInputPolicy", env := gym.make(CART, goal_conditioned=True), seed=0)
    log = logs.collect(env, lambda obs: np.ones((1, 1)), 50, 0, shield=s3.ValueFilter(model, 99.0))
    assert (log.obs.shape[1], np.nanmax(np.abs(log.action)) < 0.1) == (6, True)
    assert logs.collect(CART, steps=5).l is None


def test_an_interruption_keeps_the_finished_episodes():
    calls, kept = iter(range(25)), []
    with pytest.raises(StopIteration):
        logs.collect(gym.make(CART, wall=1e4), lambda _: [[0 * next(calls)]], 100, 0, max_ep_steps=10, keep=kept.append)
    assert [log.n_transitions for log in kept] == [18]


@pytest.mark.parametrize("early_end", [None, "failure"])
def test_a_crash_that_the_margin_does_not_show_is_never_logged(early_end):
    kept = []
    with pytest.raises(s3.ContractError, match="with g = 1 and outside any target"):
        logs.collect("CartPole-v1", steps=100, seed=0, early_end=early_end, keep=kept.append)
    assert not kept
    assert logs.collect("CartPole-v1", steps=100, seed=0, early_end="safe").n_transitions == 100


def swinging(obs, action):
    return obs + 0.1 * np.column_stack([obs[:, 1], np.sin(3 * obs[:, 0]) + action[:, 0]])


@cache
def fitted(method):
    rng = np.random.default_rng(0)
    obs, action = rng.uniform(-1, 1, (3000, 2)), rng.uniform(-1, 1, (3000, 1))
    rows = np.stack([obs, swinging(obs, action)], 1).reshape(-1, 2)
    log = logs.Log(np.arange(6000) // 2, rows, action.repeat(2, 0), 2 - rows[:, 0] ** 2, rows[:, 1])
    return logs.fit(log, method, action_space=gym.spaces.Box(-1, 1, (1,)))


each_method = pytest.mark.parametrize("method", ["gp", "ensemble"])


@each_method
def test_the_fit_is_as_good_as_it_reports_and_doubts_what_it_has_not_seen(tmp_path, method):
    fitted(method).save(tmp_path / "simulator")
    simulator, rng = logs.Simulator.load(tmp_path / "simulator"), np.random.default_rng(1)
    obs, action = rng.uniform(-1, 1, (2000, 2)), rng.uniform(-1, 1, (2000, 1))
    step, truth = simulator.predict(obs, action), swinging(obs, action)
    np.testing.assert_array_equal(step.obs, fitted(method).predict(obs, action).obs)
    for name, got, wanted in [("obs_1", step.obs[:, 1], truth[:, 1]), ("g", step.g, 2 - truth[:, 0] ** 2)]:
        assert (
            simulator.errors[name] / 3 < np.sqrt(np.mean((got - wanted) ** 2)) < min(2 * simulator.errors[name], 0.01)
        )
    assert np.mean(step.uncertainty < simulator.limit) > 0.95
    for far_obs, far_action in [(obs + np.array([3, 0]), action), (100 * np.sign(obs), action), (obs, action + 3)]:
        assert np.mean(simulator.predict(far_obs, far_action).uncertainty > simulator.limit) > 0.99


@each_method
def test_leaving_the_data_is_a_failure_in_both_forms(method):
    simulator, states = fitted(method), np.array([[0.2, 0.1], [0.2, 3.0]])
    step = simulator.predict(states, [[0.5], [0.5]])
    for limit, expected in [(None, [min(step.g[0], simulator.limit - step.uncertainty[0]), None]), (np.inf, step.g)]:
        single = gym.make(LEARNED, simulator=simulator, limit=limit)
        batched = s3.with_starts(s3.make_tensor_env(LEARNED, 2, simulator=simulator, limit=limit), lambda *_: states)
        batched.reset()
        _, margins, dones, _, l = batched.step_tensor(torch.full((2, 1), 0.5))
        for i, state in enumerate(states):
            single.reset(options={"state": state})
            obs, g, terminated, _, info = single.step([0.5])
            assert g < 0 if expected[i] is None else g == pytest.approx(expected[i], abs=1e-3)
            assert terminated == dones[i] == (g < 0)
            np.testing.assert_allclose([*batched.final_obs[i], margins[i], l[i]], [*obs, g, info["l_x"]], atol=1e-3)
    check_env(single.unwrapped, skip_render_check=True)


def test_a_log_converts_to_its_steps():
    log = logs.Log(["a", "a", "a", "b", "c", "c"], np.arange(6), 10 + np.arange(6), [3, 2, -1, 5, 4, 1], -np.arange(6))
    steps = log.transitions().batch()
    assert torch.column_stack(steps).tolist() == [
        [0, 10, 1, 2, -1, False, False, 0],
        [1, 11, 2, -1, -2, True, False, 0],
        [4, 14, 5, 1, -5, False, False, 2],
    ]


def test_a_simulator_is_dynamics_in_which_leaving_the_data_fails():
    rng = np.random.default_rng(2)
    obs, action = rng.uniform(-0.8, 0.8, (100, 2)), rng.uniform(-0.8, 0.8, (100, 1))
    (after, g, l), truth = fitted("gp")(obs, action), swinging(obs, action)
    np.testing.assert_allclose([*after.T, l], [*truth.T, truth[:, 1]], atol=0.01)
    assert ((g > 0) & (g < 2.01 - truth[:, 0] ** 2)).all()
    g = fitted("gp")([[0.2, 0.1], [0.2, 3.0], [np.inf, 0]], [[0.5]] * 3)[1]
    assert (g[0] > 0, g[1] < 0, np.isnan(g[2])) == (True, True, True)


class Brakes(s3.Controller):
    """Its value passes everything, so that only the simulation decides."""

    def control(self, obs):
        return (-20 * obs[:, 1:]).clamp(-1, 1)

    def value(self, obs):
        return torch.ones(len(obs))


def test_a_rollout_filter_on_a_simulator_stops_in_time_and_its_certificate_fits_the_saved_one(tmp_path):
    env = s3.make_tensor_env(CART, 256)
    simulator = logs.fit(logs.collect(env, steps=5000, seed=0, max_ep_steps=4), action_space=env.action_space)
    brakes = Brakes(env.observation_space, env.action_space)
    obs = np.random.default_rng(0).uniform(-0.9, 0.9, (300, 2))
    intervened = s3.RolloutFilter(brakes, simulator, 25, 0)(obs, np.zeros((300, 1)))[1]
    room = 1 - np.abs(obs[:, 0] + 0.05 * obs[:, 1] + obs[:, 1] * np.abs(obs[:, 1]) / 2)
    assert intervened[room < -0.02].all()
    assert (room < -0.02).sum() > 10
    assert intervened[room > 0.1].mean() < 0.1

    certificate = s3.certify(s3.RolloutFilter(brakes, simulator, 2), env, 0.5, nominal="random", horizon=1)
    simulator.save(tmp_path / "simulator")
    assert s3.RolloutFilter(brakes, logs.Simulator.load(tmp_path / "simulator"), certificate=certificate).horizon == 2
    with pytest.raises(s3.ContractError, match="dynamics"):
        s3.RolloutFilter(brakes, fitted("gp"), certificate=certificate)


def test_starts_lie_in_the_data_and_around_it():
    inside, around = (
        s3.make_tensor_env(LEARNED, 500, simulator=fitted("gp"), outside=share).reset() for share in (0, 1)
    )
    assert inside.abs().max() <= 1 < 3 < around.abs().max() <= 4


def test_one_long_episode_and_a_constant_column_can_be_fitted():
    t = np.arange(400.0)
    log = logs.Log(0 * t, np.column_stack([np.sin(t / 9), np.cos(t / 9), 0 * t + 5]), np.sin(t), 1 + 0 * t)
    simulator = logs.fit(log)
    seen, unseen = simulator.predict([[*log.obs[9]], [*log.obs[9, :2], 5.1]], log.action[[9, 9]]).uncertainty
    assert seen < simulator.limit < unseen


def test_what_cannot_be_fitted_is_refused(tmp_path):
    log = logs.collect(CART, steps=100, seed=0)
    logs.add_to_log(tmp_path / "log.npz", log)
    for call, message in [
        (lambda: logs.fit(log, "forest"), "'gp' or 'ensemble'"),
        (lambda: logs.fit(logs.collect(CART, steps=10)), "Collect more"),
        (lambda: logs.fit(logs.collect(CART, lambda obs: 0 * obs[:, :1], 100)), "never varies"),
        (lambda: logs.fit(log, action_space=gym.spaces.Box(-1, 1, (2,))), "1 action columns"),
        (lambda: logs.fit(log, action_space=gym.spaces.Discrete(3)), "count from 0"),
        (lambda: gym.make(LEARNED), "keyword simulator"),
        (lambda: gym.make(LEARNED, simulator=tmp_path / "log.npz"), "no simulator"),
        (lambda: logs.clone(s3.SafetyDQN1P("MlpPolicy", gym.make(CART, discrete=True)), log), "needs an actor"),
        (lambda: logs.clone(s3.SafetyPPO1P("MlpPolicy", CART, history=2), log), "without history"),
        (lambda: logs.clone(s3.SafetyPPO1P("MlpPolicy", CAR), log), "2 obs columns"),
        (lambda: logs.clone(s3.SafetyPPO1P("MlpPolicy", gym.make(CART, max_acceleration=0.1)), log), "its units"),
    ]:
        with pytest.raises(s3.ContractError, match=message):
            call()


@pytest.mark.parametrize(
    ("name", "keywords"),
    [
        ("PPO1P", {}),
        ("SAC1P", {}),
        ("SAC2P", {"disturbance": 1}),
        ("PPO2P", {"disturbance": 1}),
        ("A2C1P", {"discrete": True}),
    ],
)
def test_a_clone_acts_as_the_logged_controller_on_new_states(name, keywords):
    def teacher(obs):
        force = -np.tanh(obs[:, :1] / 100 + obs[:, 1:] / 50)
        return 2 * (force[:, 0] > 0) if "discrete" in keywords else 25 * force

    env = s3.make_tensor_env(CART, 256, wall=100, max_acceleration=30, max_episode_steps=4, **keywords)
    model = s3.get_learner(f"Safety{name}")("MlpPolicy", env, seed=0)
    heads = [parameter.clone() for head in model.value_heads() for parameter in head.parameters()]
    error = logs.clone(model, logs.collect(env, teacher, 2000, 0), updates=300)
    obs = 0.9 * env.reset().numpy()
    actions = model.predict(obs, deterministic=True)[0]
    measured = (
        np.mean(actions != teacher(obs)) if "discrete" in keywords else np.abs(actions - teacher(obs)).mean() / 30
    )
    assert max(error, measured) < 0.03
    assert all(map(torch.equal, heads, (parameter for head in model.value_heads() for parameter in head.parameters())))


def test_the_loop_runs_from_the_command_line(tmp_path, monkeypatch):
    def run(line, status=0):
        result = CliRunner().invoke(app, shlex.split(line))
        assert result.exit_code == status, result.output
        return result.output

    monkeypatch.chdir(tmp_path)
    (tmp_path / "r.yaml").write_text(
        f"learner: SafetyPPO1P\nenv: {LEARNED}\nenv_kwargs: {{simulator: simulator.npz}}\nsteps: 64"
    )
    run(f"logs collect {CART} --out log.csv --steps 200 --env-kwarg wall=2 --max-steps 10")
    first = logs.read_log("log.csv")
    assert first.g.max() > 1
    assert "rms error" in run("logs fit log.csv --action=-1:1")
    run("logs clone log.csv r.yaml --updates 5")
    run("train r.yaml warm_start.model=clone.zip evaluation.episodes=2 --out run")
    assert "no certificate" in run(f"logs collect {CART} --out log.csv --steps 100 --filter run", 1)
    assert "300 transitions" in run(f"logs collect {CART} --out log.csv --steps 100 --filter run --threshold 0")
    np.testing.assert_array_equal(logs.read_log("log.csv").obs[: len(first.obs)], first.obs)
    spare = run(f"logs collect {CAR} --out log.csv --steps 20", 1).split()[-1].removesuffix(".")
    assert logs.read_log(spare).n_transitions == 20
    assert "is no simulator" in run("logs fit log.csv --out log.csv", 1)
    trained_on = (tmp_path / "simulator.npz").read_bytes()
    assert "Warning" not in run("evaluate run --episodes 2 --max-steps 2")
    assert "kept as simulator.1.npz" in run("logs fit log.csv --action=-1:1")
    assert (tmp_path / "simulator.1.npz").read_bytes() == trained_on
    assert "simulator.npz has changed since the run began" in run("evaluate run --episodes 2 --max-steps 2", 1)
    assert "Warning" not in run("evaluate run --episodes 2 --max-steps 2 --env-kwarg simulator=simulator.1.npz")


def test_protect_starts_from_a_log():
    def driver(obs):
        return np.ones((len(obs), 1))

    def make():
        return gym.make(CART, max_episode_steps=40)

    log = logs.collect(make(), steps=5000, seed=0)
    shield = s3.protect(make, driver, None, 0.2, 0.9, budget=8000, seed=0, log=log, effort=0.1)
    assert "5,000 logged steps" in str(shield.report)
    report = s3.evaluate(shield, make, 200, 1, nominal=driver)
    assert report.safe_rate > report.safe_rate_alone + 0.3
