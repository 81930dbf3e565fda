import gymnasium as gym
import numpy as np
import onnxruntime
import pytest
from gymnasium import spaces

import safety_sb3 as s3
from safety_sb3 import handover
from safety_sb3.networks.fitted import Fit
from tests.experiments.plants import SMALL
from tests.toys import CAR, CART, Graph, Script, batch, quick, reference, same_weights

STAY, AVOID = "reach-and-stay", "reach-always-avoid"
N = 12


def holds_for_ever(edges, allowed):
    """The allowed states with an endless path through allowed states."""
    for _ in range(N):
        allowed = allowed & allowed[edges].any(1)
    return allowed


def can_reach(edges, safe, target):
    """The states with a path of at least one step, through safe states, into the target."""
    wins = np.zeros(N, bool)
    for _ in range(N):
        wins = (safe & (target | wins))[edges].any(1)
    return wins


def problems(goal, count):
    """Random graphs on which the second stage matters: some arrivals lead nowhere, and some starts still win."""
    rng, found = np.random.default_rng(0), []
    while len(found) < count:
        edges, safe, target = rng.integers(N, size=(N, 2)), rng.random(N) < 0.7, rng.random(N) < 0.35
        holds = holds_for_ever(edges, safe & target if goal == STAY else safe)
        wins = can_reach(edges, safe, target & holds)
        if (wins & safe).sum() >= 3 and (can_reach(edges, safe, target) & ~wins & safe).any():
            found.append((edges, safe, target, wins))
    return found


def learned(prefix, envs):
    settings = {"learning_starts": 400, "train_freq": 1, "batch_size": 64, "exploration_final_eps": 0.5}
    # With a discount near 1, a loop looks as good as the way to the target.
    settings |= {"gamma": 0.95, "gamma_anneal": False, "sharpen_margins": True} if prefix == "ReachAvoid" else {}
    return s3.get_learner(f"{prefix}DQN1P")("MlpPolicy", envs, seed=0, policy_kwargs={"net_arch": [32]}, **settings)


@pytest.mark.parametrize("index", range(3))
@pytest.mark.parametrize("goal", [STAY, AVOID])
def test_both_compositions_agree_with_graph_search(goal, index):
    edges, safe, target, wins = problems(goal, 3)[index]

    def make(**kwargs):
        return Graph(edges, np.where(safe, 1.0, -1), np.where(target, 1.0, -1), actions=spaces.Discrete(2), **kwargs)

    def envs():
        return batch("tensor", [make(limit=6) for _ in range(8)])

    held = batch("numpy", [s3.within_target(make(limit=6)) for _ in range(8)]) if goal == STAY else envs()
    first = learned("Safety", held).learn(5000)
    second = learned("ReachAvoid", s3.with_handover(envs(), first)).learn(5000)
    controller = s3.compose_stages(first, second, envs(), goal, steps=1000)
    np.testing.assert_array_equal((controller.value(np.eye(N)) >= 0)[safe], wins[safe])
    actions = controller.predict(np.eye(N), deterministic=True)[0]
    for start in np.flatnonzero(wins & safe):
        path = [start]
        for _ in range(3 * N):
            path.append(edges[path[-1], actions[path[-1]]])
        assert safe[path].all()
        assert target[path[N:]].all() if goal == STAY else target[path].any()


@pytest.fixture(autouse=True)
def _brief_fit(monkeypatch):
    monkeypatch.setattr(handover, "_UPDATES", 100)


def composed(env, goal=STAY, algorithm="PPO"):
    first, second = (
        quick(prefix, algorithm, env, policy_kwargs={"net_arch": [8]}) for prefix in ("Safety", "ReachAvoid")
    )
    first.learn(32 * getattr(env, "num_envs", 1))
    return s3.compose_stages(first, second, env, goal, steps=400)


OUT, IN, CRASH = (1, -1), (1, 1), (-1, 1)


@pytest.mark.filterwarnings("ignore:(The target was never|Most steps)")
@pytest.mark.parametrize(
    ("episode", "stays", "avoids"),
    [
        ([IN, OUT, IN, IN, IN, IN], True, True),
        ([OUT, OUT, OUT, IN, IN, IN], False, True),
        ([IN, IN, IN, IN, IN, OUT], False, True),
        ([IN, IN, IN, IN, IN, CRASH], False, False),
        ([OUT] * 6, False, False),
    ],
)
def test_an_arrival_does_not_settle_an_episode(episode, stays, avoids):
    for goal, is_won in ((STAY, stays), (AVOID, avoids)):
        controller = composed(Script(episode), goal)
        assert s3.evaluate(controller, Script(episode), 3).success_rate == is_won
        if is_won:
            assert s3.certify(controller, Script(episode), 0.5, 0.5, horizon=6, n_episodes=8).failure.startswith(
                "g < 0, or"
            )
        else:
            with pytest.raises(s3.CertificationError):
                s3.certify(controller, Script(episode), 0.5, 0.5, horizon=6, n_episodes=8)


def test_refining_a_stage_changes_the_fingerprint():
    controller = composed(reference("SAC", "tensor", 64), AVOID, "SAC")
    before = controller.as_controller().fingerprint()
    first = controller.first
    first._refined = Fit(first.observation_space, [first.action_space], (), 2, False, [True]).frozen()
    refined = controller.as_controller().fingerprint()
    first._refined.level.add_(0.1)
    assert len({before, refined, controller.as_controller().fingerprint()}) == 3


def test_the_wrappers_give_the_stages_margins(kind):
    def wrapped(wrap):
        return (
            wrap(s3.make_tensor_env(CAR, 8))
            if kind == "tensor"
            else batch(kind, [wrap(gym.make(CAR)) for _ in range(8)])
        )

    first, system = quick("Safety", "SAC", reference("SAC", "tensor")).learn(200), s3.envs.Dubins()
    for episode in s3.record_trajectories(first, wrapped(s3.within_target), 8, 0):
        np.testing.assert_allclose(episode.g, system.l(episode.observations[1:]), atol=1e-5)
    for episode in s3.record_trajectories(first, wrapped(lambda env: s3.with_handover(env, first, 0.4)), 8, 0):
        obs = episode.observations[1:]
        np.testing.assert_allclose(episode.l, np.minimum(system.l(obs), first.value(obs) - 0.4), atol=1e-5)
        np.testing.assert_allclose(episode.g, system.g(obs), atol=1e-5)


def test_where_the_first_stage_has_never_been_is_outside_the_second_stages_target(kind):
    first = quick("Safety", "PPO", Script([IN] * 2)).learn(32)
    envs = [Script([IN] * 20 + [(1, 0), OUT])]
    env = s3.with_handover(batch(kind, envs) if kind == "tensor" else envs[0], first)
    (episode,) = s3.record_trajectories(first, env, 1)
    assert episode.l[0] == pytest.approx(min(1, first.value([0, 1])))
    assert (episode.l[10:] < 0).all()


@pytest.mark.parametrize("algorithm", ["PPO", "SAC2P"])
def test_the_file_and_the_graph_are_the_whole_controller(tmp_path, algorithm):
    controller = composed(reference(algorithm, "tensor", 64), AVOID, algorithm)
    controller.save(tmp_path / "whole")
    s3.export_onnx(loaded := s3.load(tmp_path / "whole"), tmp_path / "whole.onnx")
    obs = s3.envs.Dubins().observe(s3.envs.Dubins().start(np.random.default_rng(0).random((200, 3)))).astype("f")
    parts = [stage.predict(obs, deterministic=True)[0] for stage in (controller.first, controller.second)]
    expected = np.where(controller.hands_over(obs)[:, None], *parts)
    np.testing.assert_array_equal(loaded.predict(obs, deterministic=True)[0], expected)
    np.testing.assert_allclose(loaded.predict(obs[0], deterministic=True)[0], expected[0], atol=1e-6)
    graph = onnxruntime.InferenceSession(tmp_path / "whole.onnx").run(None, {"obs": obs})
    np.testing.assert_allclose(graph[0], expected, atol=1e-4)
    assert same_weights(loaded, controller)


def test_to_stay_it_hands_over_in_the_target_only():
    controller, system = composed(reference("PPO", "tensor", 256)), s3.envs.Dubins()
    states = system.start(np.random.default_rng(0).random((2000, 3)))
    hands_over, l = controller.hands_over(system.observe(states)), system.l(states)
    assert hands_over[l > 0.1].mean() > 0.95
    assert not hands_over[l < -0.05].any()


def test_a_run_with_stages_resumes_in_either_and_ends_in_one_controller(tmp_path):
    settings = {"hyperparameters": SMALL | {"n_steps": 32}, "env": CAR, "env_kwargs": {"max_episode_steps": 10}}
    stages = {
        "goal": STAY,
        "first": {"learner": "SafetyPPO1P", "steps": 1},
        "second": {"learner": "ReachAvoidA2C1P", "steps": 3},
    }
    run = s3.train(settings | {"n_envs": 4, "steps": 1024, "seed": 0, "stages": stages}, tmp_path, time_budget=1e-9)
    with pytest.raises(s3.ContractError, match="resume"):
        run.model()
    while run.steps < 260:
        s3.resume(tmp_path, time_budget=1e-9)
    controller = s3.load(s3.resume(tmp_path).path / "model.zip")
    assert (controller.first.num_timesteps // 128, controller.second.num_timesteps // 128) == (2, 6)
    assert (np.diff(run.metrics()["time/total_timesteps"]) > 0).all()
    assert run.metrics()["stage"][[0, -1]].tolist() == [1, 2]
    env = gym.make(CAR)
    assert env.action_space.contains(controller.predict(env.reset()[0])[0])


def test_a_league_judges_it_as_evaluate_does():
    controller = composed(env := reference("PPO2P", "tensor", 64), AVOID, "PPO2P")
    board = s3.LeagueEvaluator(env, 64, seed=3).rank([controller]).board
    assert board[0].tolist() == [
        s3.evaluate(controller, env, 64, 3, adversary=a).success_rate for a in ("learned", None)
    ]


@pytest.mark.parametrize("goal", [STAY, AVOID])
def test_an_env_that_ends_in_its_target_is_refused(tmp_path, goal, kind):
    recipe = {
        "env": CART,
        "env_kwargs": {"goal_conditioned": True, "tolerance": 9},
        "tensor": kind == "tensor",
        "steps": 64,
    }
    stages = {"goal": goal, "first": {"learner": "SafetyA2C1P"}, "second": {"learner": "ReachAvoidA2C1P"}}
    with pytest.raises(s3.ContractError, match="run on there"):
        s3.train(recipe | {"stages": stages}, tmp_path)
    models = (s3.make_learner(recipe | stages[name]) for name in ("first", "second"))
    with pytest.raises(s3.ContractError, match="run on there"):
        s3.compose_stages(*models, s3.make_env(recipe | stages["first"]), goal)


def test_misuse_is_refused(tmp_path):
    controller = composed(env := reference("PPO", "tensor", 64))
    controller.save(tmp_path / "whole.zip")
    stages = {"goal": STAY, "first": {"learner": "ReachAvoidPPO1P"}, "second": {"learner": "ReachAvoidPPO1P"}}
    for call, message in [
        (lambda: s3.compose_stages(controller.second, controller.first, env, STAY), "needs a Safety learner"),
        (lambda: s3.compose_stages(controller.first, controller.second, env, "stay"), "reach-and-stay"),
        (lambda: s3.with_handover(env, controller.first, -0.1), "0 or more"),
        (lambda: s3.check_env(s3.within_target("safety_sb3/DoubleIntegrator-v0")), "needs a target"),
        (lambda: s3.check_env(s3.within_target(gym.wrappers.NormalizeReward(gym.make(CAR)))), "NormalizeReward"),
        (lambda: s3.ValueFilter(controller), "`first` or `second`"),
        (lambda: s3.SafetyPPO1P.load(tmp_path / "whole.zip"), "two-stage"),
        (lambda: s3.load(tmp_path / "whole.zip", env), "does not learn on"),
        (lambda: s3.load_recipe({"env": CAR, "steps": 9, "stages": stages}), "first stage needs a Safety learner"),
    ]:
        with pytest.raises(s3.ContractError, match=message):
            call()


def test_an_attack_judges_by_the_whole_goal():
    # It stays safe and never arrives, so it is safe but does not win.
    game = Script([OUT] * 6, actions=spaces.Box(-1, 1, (2,)))
    game.ctrl_action_dim = 1
    with pytest.warns(UserWarning, match="never reached"):
        controller = s3.compose_stages(
            quick("Safety", "SAC2P", game), quick("ReachAvoid", "SAC2P", game), game, AVOID, steps=12
        )
    report = s3.best_response_attack(controller, game, 32, 3, n_steps=16, batch_size=16).report
    assert (report.safe_rate, report.success_rate) == (1, 0)
