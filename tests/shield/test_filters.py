import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium import spaces

import safety_sb3 as s3
from tests.known import brake, known, perfect_cart
from tests.toys import CAR, CART, Noise, quick, reference

SYSTEM = s3.envs.DoubleIntegrator()
STATES = SYSTEM.start(np.random.default_rng(0).random((300, 2))).astype(np.float32)


def dynamics(obs, action):
    after = SYSTEM.step(obs, *action.T)
    return after, SYSTEM.g(after)


FILTERS = {
    "value": lambda model, threshold=0, **kwargs: s3.ValueFilter(model, threshold, **kwargs),
    "barrier": lambda model, threshold=0, **kwargs: s3.BarrierFilter(model, threshold, **kwargs),
    "rollout": lambda model, threshold=0, **kwargs: s3.RolloutFilter(model, dynamics, 3, threshold, **kwargs),
}


@pytest.fixture(params=FILTERS)
def build(request):
    return FILTERS[request.param]


def test_the_value_filter_follows_the_models_own_answers(family):
    env = reference(family, "tensor")
    model, obs = quick("Safety", family, env).learn(256), s3.make_tensor_env("safety_sb3/Dubins-v0", 50).reset()
    space = model.policy.action_space
    space.seed(0)
    proposals = np.array([space.sample() for _ in obs])
    judged = model.q_value(obs, proposals) if hasattr(model, "q_value") else model.value(obs)
    shield = s3.ValueFilter(model, np.median(judged))
    actions, intervened = shield(obs, proposals)
    np.testing.assert_array_equal(intervened, judged < shield.threshold)
    np.testing.assert_array_equal(actions[~intervened], proposals[~intervened])
    np.testing.assert_allclose(actions[intervened], model.predict(obs, deterministic=True)[0][intervened], atol=1e-6)
    assert (shield.n_decisions, shield.n_interventions, shield.intervention_rate) == (
        50,
        intervened.sum(),
        intervened.mean(),
    )
    assert 0 < intervened.sum() < 50
    action, flag = shield(obs[0], proposals[0])
    assert space.contains(action)
    assert flag.shape == ()


def test_a_reckless_driver_never_crashes_behind_an_exact_value(build):
    shield, states = build(perfect_cart(with_q=True), 0.01), STATES[SYSTEM.true_value(STATES) > 0.01]
    for _ in range(80):
        states, g = dynamics(states, shield(states, np.ones((len(states), 1)))[0])
        assert (g >= 0).all()
    assert np.median(states[:, 0]) > 0.9


@pytest.mark.parametrize("proposal", [np.nan, np.inf, -np.inf])
def test_an_unusable_proposal_is_replaced(build, proposal):
    actions, intervened = build(perfect_cart(with_q=True))([[0, 0.1]] * 2, [[proposal], [1]])
    np.testing.assert_allclose(actions, [[-1], [1]], atol=1e-5)
    assert intervened.tolist() == [True, False]


def test_a_proposal_outside_the_box_is_clipped_and_then_judged(build):
    # Only at the last state is full throttle too much.
    obs, proposals = [[0, 0.1], [0, 0.1], [0, 0.1], [0.5, 0.97]], [[1.0000002], [1e30], [-7], [1.001]]
    actions, intervened = build(perfect_cart(with_q=True))(obs, proposals)
    assert actions[:3].tolist() == [[1], [1], [-1]]
    assert intervened.tolist() == [False, False, False, True]
    assert actions[3] < 1


@pytest.mark.parametrize("proposal", [-1, 3, 0.5, 1 + 1e-9, np.nan])
def test_an_unusable_discrete_proposal_is_replaced(proposal):
    shield = s3.ValueFilter(quick("Safety", "DQN", reference("DQN", "tensor", env_id=CART)).learn(64), -10)
    actions, intervened = shield([[0, 0]] * 2, [proposal, 2])
    assert intervened.tolist() == [True, False]
    assert actions.dtype == np.int64
    assert actions[0] in range(3)


@pytest.mark.parametrize("bad", [np.nan, np.inf])
def test_an_unreadable_observation_gets_the_emergency_action(build, bad):
    shield = build(perfect_cart(with_q=True), emergency_action=[-0.25])
    with pytest.warns(UserWarning, match="emergency_action"):
        actions, intervened = shield([[bad, 0], [0, 0]], [[1], [1]])
    assert (actions.tolist(), intervened.tolist()) == ([[-0.25], [1]], [True, False])


def test_a_check_that_gives_nan_or_raises_lets_nothing_through(build):
    env = s3.make_tensor_env(CART, 1)
    model = known(env, q=lambda obs, _: obs[:, 0] * torch.nan, control=lambda obs: 0 * obs[:, :1])
    action, intervened = build(model)([0, 0], [1])
    assert (action.tolist(), intervened) == ([0], True)
    with pytest.raises(ZeroDivisionError):
        build(known(env, q=lambda *_: 1 / 0))([0, 0], [1])


def test_the_latch_holds_each_row_until_it_is_reset(build):
    shield, calm, full = build(perfect_cart(with_q=True), latch=True), [[0, 0.1]] * 3, [[1]] * 3
    assert shield([[0.9, 1], [0.9, 1], [0, 0]], full)[1].tolist() == [True, True, False]
    np.testing.assert_allclose(shield(calm, full)[0], [[-1], [-1], [1]], atol=1e-5)
    shield.reset(torch.tensor([0, 1, 0]))
    assert shield(calm, full)[1].tolist() == [True, False, False]
    with pytest.raises(s3.ContractError, match="reset"):
        shield(calm[0], full[0])
    shield.reset()
    assert not shield(calm[0], full[0])[1]


def test_a_release_hands_control_back_once_the_value_has_recovered(build):
    shield, full = build(perfect_cart(with_q=True), release=0.5), [[1]] * 3
    assert shield([[0.9, 1], [0.9, 1], [0, 0]], full)[1].tolist() == [True, True, False]
    # At rest, the value is the distance to the wall.
    assert shield([[0.6, 0], [0.4, 0], [0.6, 0]], full)[1].tolist() == [True, False, False]
    assert shield([[0.6, 0]] * 3, full)[1].tolist() == [True, False, False]
    assert shield.counts.by_cause()["latch"] == 2
    for settings in ({"release": np.nan}, {"release": 0.5, "latch": False}):
        with pytest.raises(s3.ContractError, match="release"):
            build(shield.model, **settings)


def test_a_wrappers_statistics_are_applied_once(tmp_path):
    env = s3.TensorVecNormalize(s3.make_tensor_env(CART, 8))
    model = quick("Safety", "PPO", env).learn(256)
    values = model.value(env.normalize_obs(torch.as_tensor(STATES)))
    model.save(tmp_path / "model.zip")
    shield = s3.ValueFilter(s3.load(tmp_path / "model.zip"), np.median(values))
    np.testing.assert_array_equal(shield(STATES, np.zeros((300, 1)))[1], values < shield.threshold)


def test_a_strict_mode_does_not_pass_a_value_of_zero():
    env = s3.make_tensor_env("safety_sb3/Dubins-v0", 1)
    for prefix, intervenes in (("ReachAvoid", False), ("LipschitzReachAvoid", True)):
        model = known(env, value=lambda obs: 0 * obs[:, 0], prefix=prefix)
        assert s3.ValueFilter(model, 0).on_trial()([0, 0, 1, 0], [0])[1] == intervenes


@pytest.mark.parametrize("width", [1, 2, 5])
def test_the_barrier_filter_projects_onto_a_ball(width):
    # Q = 1 - |a - c|, so that the condition holds within 1 - τ - κ (1 - τ) = 0.4 of c, in the unit box.
    centre, space = torch.full((width,), 0.2), spaces.Box(0, np.arange(1, width + 1, dtype=np.float32))
    env = Noise(spaces.Box(-1, 1, (1,)), space)
    model = known(env, q=lambda _, a: 1 - (a - centre).norm(dim=1), control=lambda obs: centre.expand(len(obs), -1))
    unit = np.random.default_rng(0).uniform(-1, 1, (200, width))
    actions, intervened = s3.BarrierFilter(model, 0.2, kappa=0.5)(np.zeros((200, 1)), (unit + 1) / 2 * space.high)
    distances = np.linalg.norm(unit - 0.2, axis=1, keepdims=True)
    np.testing.assert_array_equal(intervened, distances[:, 0] > 0.4)
    np.testing.assert_allclose(
        2 * actions / space.high - 1, 0.2 + (unit - 0.2) * np.minimum(1, 0.4 / distances), atol=2e-3
    )


def test_the_barrier_filter_leaves_the_line_to_the_fallback():
    # Only the first entry matters, so the nearest action keeps the second, in which the fallback differs.
    env = Noise(spaces.Box(-1, 1, (1,)), spaces.Box(-1, 1, (2,)))
    model = known(env, q=lambda _, a: -a[:, 0], control=lambda obs: -torch.ones(len(obs), 2))
    np.testing.assert_allclose(s3.BarrierFilter(model, 0, kappa=0.5)([0], [0.9, 0.7])[0], [-0.5, 0.7], atol=0.03)
    # Below the threshold, no action is as good as the condition asks.
    np.testing.assert_allclose(s3.BarrierFilter(model, 2.0, kappa=0.5)([0], [0.9, 0.7])[0], [-1, -1], atol=1e-5)


def test_the_barrier_filter_takes_the_nearest_discrete_action():
    model = quick(
        "Safety",
        "DQN",
        Noise(spaces.Box(-1, 1, (1,)), spaces.Discrete(5)),
        sharpen_margins=False,
        policy_kwargs={"net_arch": []},
    )
    model.q_net.q_net[0].bias.data = torch.tensor([1.0, 0.6, 0.1, 0.2, 0.7])
    assert s3.BarrierFilter(model, 0, kappa=0.5)(np.zeros((5, 1)), range(5))[0].tolist() == [0, 1, 1, 4, 4]


def test_the_rollout_filter_needs_no_accurate_value():
    env = s3.make_tensor_env(CART, 1)
    optimist = known(env, value=lambda obs: torch.ones(len(obs)), control=brake)
    intervened = s3.RolloutFilter(optimist, dynamics, 50, 0, clearance=0.1)(STATES, np.ones((300, 1)))[1]
    truth = SYSTEM.true_value(SYSTEM.step(STATES, 1.0)) - 0.1
    np.testing.assert_array_equal(intervened[abs(truth) > 0.003], truth[abs(truth) > 0.003] < 0)


def test_the_rollout_filter_plays_the_adversary(duo):
    model, seen = quick("Safety", duo, reference(duo, "tensor", env_id=CART, disturbance=5.0)).learn(64), []

    def spy(obs, action):
        seen.append((obs, action))
        return dynamics(obs, action)

    assert not s3.RolloutFilter(model, spy, 20, -9, adversary="none")([0, 0], [0])[1]
    assert s3.RolloutFilter(model, spy, 20, -9, adversary=[5.0])([0, 0], [0])[1]
    s3.RolloutFilter(model, spy, 2, 0)([0.3, 0.1], [0.5])
    obs, action = seen[-1]
    expected = np.hstack([model.predict(obs, deterministic=True)[0], model.predict_disturbance(obs)])
    np.testing.assert_allclose(action, expected, atol=1e-6)


def test_the_rollout_filter_passes_an_arrival_only_before_a_failure():
    model = known(s3.make_tensor_env(CART, 1), value=lambda obs: -torch.ones(len(obs)), prefix="ReachAvoid")

    def clock(obs, _action):
        """Fails at the step in the first entry, and arrives at the step in the second."""
        return obs - 1, obs[:, 0] - 1.5, 1.5 - obs[:, 1]

    shield = s3.RolloutFilter(model, clock, 5, 0).on_trial()
    intervened = shield([[4, 3], [3, 3], [2, 3], [9, 9], [np.float32(9), 1]], [[0]] * 5)[1]
    assert intervened.tolist() == [False, True, True, True, False]
    shield.dynamics = lambda obs, _: (obs, obs[:, 0] * np.nan, obs[:, 1])
    assert shield([1, 1], [0])[1]


def test_what_cannot_be_filtered_is_refused():
    env = gym.make(CART)
    ppo, sac = quick("Safety", "PPO", env), quick("Safety", "SAC", env)
    masked = s3.get_learner("SafetyMaskablePPO1P")("MlpPolicy", gym.make(CART, discrete=True))
    for attempt, message in [
        *((lambda f=f: f(quick("Cumulative", "SAC", env)), "sum of rewards") for f in FILTERS.values()),
        (lambda: s3.ValueFilter("model.zip"), "needs a safety_sb3 learner"),
        (lambda: s3.ValueFilter(masked), "action masks"),
        (lambda: s3.ValueFilter(ppo, np.nan), "finite"),
        (lambda: s3.ValueFilter(ppo, emergency_action=[2]), "outside"),
        (lambda: s3.ValueFilter(ppo, 0)(STATES, [0.0]), "for each"),
        *((lambda f=f: f(sac, None)([0, 0], [0]), "no threshold") for f in FILTERS.values()),
        (lambda: s3.ValueFilter(sac)(STATES, STATES[:, :1]), "no threshold"),
        (lambda: s3.with_filter(env, s3.ValueFilter(sac)), "no threshold"),
        (lambda: s3.evaluate(s3.ValueFilter(sac), env, nominal="random"), "no threshold"),
        (lambda: s3.ValueFilter(quick("ReachAvoid", "PPO", CAR), 0)([0, 0, 1, 0], [0]), "after the target"),
        (lambda: s3.ValueFilter(ppo, hold_steps=-1), "hold_steps"),
        (lambda: s3.BarrierFilter(ppo), "does not learn"),
        (lambda: s3.BarrierFilter(sac, kappa=2), "from 0 to 1"),
        (lambda: s3.RolloutFilter(ppo, dynamics, adversary="random"), "no disturbance"),
        (lambda: s3.RolloutFilter(ppo, lambda obs, _: obs, 1, 0)([0, 0], [0]), "must return the tuple"),
        (lambda: s3.RolloutFilter(ppo, lambda obs, _: (obs, 1.0), 1, 0)(STATES, STATES[:, :1]), "returned the shapes"),
    ]:
        with pytest.raises(s3.ContractError, match=message):
            attempt()


@pytest.mark.parametrize(("n", "passes"), [(30, 20 + 8), (50, 2 + 20 + 8)])
def test_the_barrier_filter_projects_onto_a_plane_with_twenty_controls_and_no_gradients(n, passes):
    # A large batch is first sifted for the proposals that pass.
    normal, rows = torch.linspace(0.5, 1.5, 20), []

    def q(_, actions):
        rows.append(len(actions))
        return actions @ normal

    env = Noise(spaces.Box(-1, 1, (1,)), spaces.Box(-1, 1, (20,)))
    model = known(env, q=q, control=lambda obs: torch.full((len(obs), 20), 0.5))
    proposals = np.random.default_rng(0).uniform(-0.4, 0.4, (n, 20))
    with torch.inference_mode():
        actions, intervened = s3.BarrierFilter(model, 0, kappa=0.5)(np.zeros((n, 1)), proposals)
    lack = 5 - proposals @ normal.numpy()
    np.testing.assert_allclose(actions, proposals + lack[:, None] * (normal / normal.square().sum()).numpy(), atol=2e-3)
    assert intervened.all()
    assert sum(rows) == n * passes


@pytest.mark.parametrize("algorithm", ["PPO", "PPO2P", "DQN"])
def test_on_a_refined_model_each_action_meets_the_barrier_condition_or_is_the_fallback(algorithm):
    env = reference(algorithm, "tensor", 256, CART)
    model = s3.refine(quick("Safety", algorithm, env), env, effort=0.05, max_ep_steps=20)
    fallback = model.predict(STATES, deterministic=True)[0]
    actions, intervened = s3.BarrierFilter(model, 0, kappa=0.95)(
        STATES, 2 - fallback if algorithm == "DQN" else -fallback
    )
    meets = model.q_value(STATES, actions) >= 0.95 * model.q_value(STATES, fallback) - 1e-5
    assert (meets | np.isclose(actions, fallback).reshape(-1)).all()
    assert (meets & intervened).any()


def test_a_reach_avoid_filter_stays_safe_after_the_target_once_refined_for_its_driver():
    def env(n):
        # Every start that moves right fast arrives, and then hits the wall.
        return s3.with_margins(s3.make_tensor_env(CART, n, max_episode_steps=80), SYSTEM.g, lambda s: s[..., 0] - 0.3)

    def throttle(obs):
        return np.ones((len(obs), 1))

    model = s3.ReachAvoidPPO1P("MlpPolicy", env(64), seed=0).learn(60_000)
    with pytest.raises(s3.ContractError, match="after the target"):
        s3.ValueFilter(model, 0.03)([0, 0], [0])
    assert s3.evaluate(s3.ValueFilter(model, 0.03), env(200), 200, 0, nominal=throttle).false_safe_rate > 0.5
    s3.refine(model, env(512), throttle, effort=0.5)
    assert not s3.ValueFilter(model, 0.03)([0, 0], [0])[1]
    report = s3.evaluate(s3.BarrierFilter(model, 0.03), env(200), 200, 0, nominal=throttle)
    assert report.n_certified > 60
    assert report.false_safe_rate < 0.05
