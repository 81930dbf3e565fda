"""Several limits with a name each: through the wrappers and buffers, and into a value for each."""

import json
import zipfile
from dataclasses import dataclass
from functools import partial

import gymnasium as gym
import numpy as np
import onnxruntime
import pytest
import torch
from gymnasium import spaces
from hypothesis import given, strategies as st
from stable_baselines3.common.vec_env import DummyVecEnv, VecMonitor, VecNormalize

import safety_sb3 as s3
from safety_sb3.envs import DoubleIntegrator
from safety_sb3.networks.named_margins import NamedUnits
from safety_sb3.stepping.batching import as_batch
from safety_sb3.stepping.ports import open_port
from tests.toys import CART, Graph, Resettable, batch, quick, reference, same_weights

WALLS = {"left": lambda obs: 1 + obs[..., 0], "right": lambda obs: 1 - obs[..., 0]}
LEARNERS = ["PPO", "SAC", "PPO2P", "SAC2P"]


@dataclass(frozen=True)
class Walls(DoubleIntegrator):
    margin_names = ("left", "right")

    def margins(self, state):
        return self.namespace(state).stack([1 + state[..., 0], 1 - state[..., 0]], -1)


def named(kind, limits=WALLS, wrap=lambda env: env, l=None, n=4, **kwargs):
    if kind == "tensor":
        return wrap(s3.with_margins(s3.make_tensor_env(CART, n, **kwargs), limits, l))
    return DummyVecEnv([lambda: wrap(s3.with_margins(gym.make(CART, **kwargs), limits, l))] * n)


def for_learner(family, kind="tensor", **kwargs):
    return named(kind, disturbance=0.3 * family.endswith("2P"), discrete=family == "DQN", **kwargs)


def pushed_right(env, n_steps=40):
    port = open_port(as_batch(env), s3.get_mode("safety"))
    port.env.seed(0)
    port.reset()
    return port.margin_names, [port.step(torch.ones(port.n_envs, *env.action_space.shape)) for _ in range(n_steps)]


def assert_are_the_walls(names, steps):
    assert names == ("left", "right")
    assert any(step.dones.any() for step in steps)
    for step in steps:
        x = step.next_obs[:, 0].numpy()
        np.testing.assert_allclose(step.margins, np.stack([1 + x, 1 - x], 1), atol=1e-6)


@pytest.mark.parametrize(
    "wrap",
    [
        lambda env: env,
        partial(s3.with_disturbance, bound=0.1),
        partial(s3.incremental_actions, max_change=0.5),
        lambda env: s3.with_filter(env, s3.ValueFilter(quick("Safety", "SAC", gym.make(CART)), -9), reward="margin"),
    ],
)
def test_they_belong_to_the_state_arrived_in(kind, wrap):
    assert_are_the_walls(*pushed_right(named(kind, wrap=wrap)))


@pytest.mark.parametrize(
    "make",
    [
        lambda: Walls().as_tensor_env(4, "cpu", 30),
        lambda: Walls().as_tensor_env(4, "cpu", 30).as_numpy(),
        lambda: gym.wrappers.TimeLimit(Walls().as_env(), 30),
        lambda: s3.with_starts(Walls().as_tensor_env(4, "cpu", 30), [[0.5, 1.0]]),
        lambda: s3.with_starts(Walls().as_env(), [[0.5, 1.0]]),
        lambda: VecMonitor(VecNormalize(named("numpy"), norm_obs=False, norm_reward=False)),
        lambda: s3.FixedDisturbance(named("tensor", disturbance=0.2)),
        lambda: as_batch(gym.vector.SyncVectorEnv([Walls().as_env] * 3)),
        lambda: as_batch(gym.vector.SyncVectorEnv([Walls().as_env] * 3, autoreset_mode="SameStep")),
    ],
)
def test_every_form_of_env_carries_them(make):
    assert_are_the_walls(*pushed_right(make()))


def test_functions_of_the_env_are_read_before_its_reset():
    limits = {"left": lambda env: 1 + env.state[:, 0], "right": lambda env: 1 - env.state[:, 0]}
    assert_are_the_walls(*pushed_right(s3.with_margins(s3.make_tensor_env(CART, 4), limits, of="env")))


def test_repeats_keep_the_lowest_of_each(kind):
    # The cart passes x = 0.1 at step 1 and goes on to the right, so the two margins are lowest at opposite ends.
    inner = Walls().as_tensor_env(1, "cpu", 30) if kind == "tensor" else Walls().as_env()
    _, (step,) = pushed_right(s3.repeat_actions(s3.with_starts(inner, [[0.0, 1.0]]), 3), 1)
    np.testing.assert_allclose(step.margins, [[1.05125, 1 - 0.16125]], atol=1e-6)


def test_a_stage_adds_the_target_and_one_function_replaces_them(kind):
    staged = named(kind, l=lambda obs: 0.9 - abs(obs[..., 1]), wrap=s3.within_target)
    names, steps = pushed_right(staged)
    assert names == ("left", "right", "inside the target")
    for step in steps:
        np.testing.assert_allclose(step.margins[:, 2], 0.9 - step.next_obs[:, 1].abs(), atol=1e-6)
    names, steps = pushed_right(named(kind, wrap=lambda env: s3.with_margins(env, lambda obs: obs[..., 1] + 5)))
    assert (names, steps[0].margins) == ((), None)


class Lying(gym.Wrapper):
    margin_names = ("left", "right")

    def __init__(self, change):
        super().__init__(Walls().as_env())
        self.change = change

    def step(self, action):
        *result, info = self.env.step(action)
        return *result, {"margins": self.change(info["margins"])}


class LyingTensors(Resettable):
    margin_names = Lying.margin_names

    def step_tensor(self, actions):
        result = super().step_tensor(actions)
        margins = self.envs[0].change(Walls().margins(self.final_obs[0].numpy()))
        self.margins = None if margins is None else torch.as_tensor(np.array(margins))[None]
        return result


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda m: None, r"margins'?\]? is None, and margin_names is \('left', 'right'\)"),
        (lambda m: [*m, 5.0], "and margin_names is"),
        (lambda m: m > 0, "False would count as 0"),
        (lambda m: m + 0.01, "the reward is .* but the lowest named margin, '(left|right)', is"),
        (lambda m: np.where(m == m.max(), np.nan, m), "the margin '(left|right)' is nan"),
    ],
)
def test_margins_that_disagree_are_refused(kind, change, message):
    env = LyingTensors([Lying(change)]) if kind == "tensor" else Lying(change)
    with pytest.raises(s3.ContractError, match=message):
        quick("Safety", "SAC", env).learn(4)


@pytest.mark.parametrize("names", ["floor", ("a", "a"), ("a", 1), ("a", "")])
def test_unusable_names_are_refused(names):
    (env := Lying(lambda m: m)).margin_names = names
    with pytest.raises(s3.ContractError, match="different strings"):
        quick("Safety", "PPO", env)


def test_check_env_mentions_margins_without_names():
    class Unnamed(gym.Wrapper):
        def step(self, action):
            *result, info = self.env.step(action)
            return *result, info | {"margins": [result[1]]}

    with pytest.warns(UserWarning, match="no margin_names"):
        s3.check_env(Unnamed(Graph(EDGES, LIMITS.min(1), actions=spaces.Discrete(2))), steps=500)


@given(st.lists(st.floats(-30, 30, width=32), min_size=2), st.sampled_from([None, 0.06, 0.3]))
def test_the_units_keep_signs_and_order_and_have_an_inverse(values, edge):
    sizes = np.float32([1e-3, 1, 1e4])
    units = NamedUnits(0.7, edge=edge, sizes=sizes, signal_sizes={}, ceilings=sizes)
    x = np.sort(np.float32(values).round(6))[:, None] * sizes
    y = units.to_network(x)
    assert ((y >= 0) == (x >= 0)).all()
    assert (np.diff(y, axis=0) >= -1e-6).all()
    np.testing.assert_allclose(units.to_env(y) / sizes, x / sizes, rtol=1e-4, atol=1e-6)


# 0 chooses between the loops 1 and 2. In 1 the second limit gets close, in 2 the first. 3 must slide into breaking it.
EDGES = [[1, 2], [1, 1], [2, 2], [4, 4], [5, 5], [5, 5]]
LIMITS = np.array([[1, 1], [0.9, 0.1], [0.6, 0.8], [1, 1], [0.5, 0.7], [-0.5, 0.4]]) * [1, 1000]


@pytest.mark.parametrize("algorithm", ["PPO", "SAC"])
def test_each_margins_value_is_its_own_lowest_along_the_path(algorithm):
    limits = {name: lambda obs, i=i: obs @ LIMITS[:, i] for i, name in enumerate(("metres", "millimetres"))}
    make = partial(Graph, EDGES, LIMITS.min(1), actions=spaces.Box(-1, 1, (1,)), limit=4)
    env = batch("numpy", [s3.with_margins(make(), limits) for _ in range(16)])
    settings = {"gradient_steps": 2, "train_freq": 1, "batch_size": 64, "ent_coef": 0.01} if algorithm == "SAC" else {}
    cls = s3.get_learner(f"Safety{algorithm}1P")
    model = cls("MlpPolicy", env, seed=0, gamma=0.7, gamma_anneal=False, failure_penalty=0, **settings)
    values = model.learn(6000 if algorithm == "SAC" else 40_000).margin_values(np.eye(6)[1:5])
    # The lowest raw margin is higher in loop 1. Measured against each margin's own size, loop 2 is safer.
    assert model.predict(np.eye(6)[0], deterministic=True)[0] > 0
    np.testing.assert_allclose(values[:2] / [1, 1000], [[0.9, 0.1], [0.6, 0.8]], atol=0.06)
    np.testing.assert_allclose(values[2:, 0], [0.3 * 0.5 - 0.7 * 0.5, -0.5], atol=0.06)
    assert (values[2:, 1] > 0).all()
    np.testing.assert_array_equal(model.value(np.eye(6)[1:5]), values.min(1))


@pytest.mark.parametrize("stops", [True, False])
def test_a_crash_has_no_advantage_however_many_margins_are_close(stops):
    # All thirty margins are at 1 and will fall to just above 0. The first env breaks one of them now.
    buffer = s3.SafetyRolloutBuffer(1, spaces.Box(-1, 1, (1,)), spaces.Box(-1, 1, (1,)), "cpu", n_envs=2, n_margins=30)
    buffer.calibration = NamedUnits(1.0, 0.1, sizes=np.ones(30, "f"), signal_sizes={}, ceilings=np.ones(30, "f"))
    margins, values, ended = np.ones((2, 30)), torch.full((2, 30), 0.01), np.array([stops, False])
    margins[0, 0] = -0.01
    buffer.add(
        *np.zeros((2, 2, 1)), margins.min(1), np.ones(2), values, torch.zeros(2), margins=margins, timeouts=ended
    )
    buffer.compute_returns_and_advantage(values, ended)
    np.testing.assert_allclose(buffer.returns[0, 0], [-0.11] + [0.01 + 0.99 * 0.01] * 29, atol=1e-6)
    assert buffer.advantages[0, 0] < buffer.advantages[0, 1]


@pytest.mark.parametrize("prefix", ["Safety", "ReachAvoid"])
@pytest.mark.parametrize("family", LEARNERS)
def test_a_margins_unit_changes_nothing_but_its_values(prefix, family):
    def trained(unit):
        limits = {"left": WALLS["left"], "right": lambda obs: unit * WALLS["right"](obs)}
        return quick(prefix, family, for_learner(family, limits=limits, l=lambda obs: 0.3 - abs(obs[..., 1]))).learn(
            256
        )

    obs = np.random.default_rng(0).uniform(-1, 1, (9, 2))
    one, other = trained(1.0), trained(2.0**-20)
    np.testing.assert_allclose(one.margin_values(obs), other.margin_values(obs) * [1, 2**20], rtol=1e-5)
    np.testing.assert_allclose(*(model.predict(obs, deterministic=True)[0] for model in (one, other)), atol=1e-6)


@pytest.mark.parametrize("family", LEARNERS)
def test_they_are_saved_and_a_run_goes_on_only_with_the_same(kind, family, tmp_path):
    model, obs = quick("Safety", family, for_learner(family, kind)).learn(128), np.eye(2)
    model.save(path := tmp_path / "model.zip")
    assert json.loads(zipfile.ZipFile(path).read("safety_sb3.json"))["format_version"] == 3
    for load in (s3.load, type(model).load):
        loaded = load(path, for_learner(family, kind))
        assert loaded.margin_names == ("left", "right")
        assert same_weights(loaded, model)
        np.testing.assert_array_equal(loaded.margin_values(obs), model.margin_values(obs))
        assert not same_weights(loaded.learn(64), model)
    with pytest.raises(s3.ContractError, match=r"learned the margins \('left', 'right'\), but the env names \('right'"):
        s3.load(path, for_learner(family, kind, limits=dict(reversed(WALLS.items())))).learn(64)


@pytest.mark.parametrize("family", ["PPO", "SAC"])
def test_a_model_of_the_minimum_stays_one_on_an_env_with_names(family, tmp_path):
    (model := quick("Safety", family, reference(family, "tensor", env_id=CART)).learn(64)).save(tmp_path / "model")
    for load in (s3.load, type(model).load):
        assert load(tmp_path / "model", named("tensor")).learn(64).margin_names == ()


@pytest.mark.parametrize("name", ["SafetyDQN1P", "SafetyA2C1P", "SafetyTQC1P", "LipschitzReachAvoidSAC1P"])
def test_other_learners_train_on_the_minimum(name):
    def trained(limits):
        env = named("tensor", limits, l=lambda obs: obs[..., 1], discrete="DQN" in name)
        settings = {} if "A2C" in name else {"learning_starts": 16, "batch_size": 16}
        return s3.get_learner(name)("MlpPolicy", env, seed=0, **settings).learn(64)

    model = trained(WALLS)
    assert same_weights(model, trained(lambda obs: 1 - obs[..., 0].abs()))
    with pytest.raises(s3.ContractError, match="one value, for the lowest margin"):
        model.margin_values([0, 0])


def test_the_same_names_in_another_order_are_refused_everywhere(tmp_path):
    turned = dict(reversed(WALLS.items()))
    model, other = (quick("Safety", "SAC", named("tensor", limits)).learn(32) for limits in (WALLS, turned))
    other.save(tmp_path / "model")
    other.save_replay_buffer(tmp_path / "replay")
    with pytest.raises(s3.ContractError, match="but the checkpoint names"):
        model.set_parameters(tmp_path / "model")
    with pytest.raises(s3.ContractError, match="but the replay buffer names"):
        model.load_replay_buffer(tmp_path / "replay")
    with pytest.raises(s3.ContractError, match="name their margins both"):
        quick("Safety", "SAC", batch("numpy", [s3.with_margins(CART, limits) for limits in (WALLS, turned)]))


def test_one_name_is_one_column():
    model = quick("Safety", "PPO", named("tensor", {"right": WALLS["right"]})).learn(64)
    assert model.margin_values([0, 0]).tolist() == [model.value([0, 0])]


def test_a_warm_start_takes_no_values_of_other_margins():
    source = quick("Safety", "SAC", reference("SAC", "tensor", env_id=CART)).learn(64)
    model = quick("Safety", "SAC", named("tensor"))
    head = model.critic.qf0[-1].weight.clone()
    s3.warm_start(model, source)
    assert torch.equal(model.critic.qf0[0].weight, source.critic.qf0[0].weight)
    assert torch.equal(model.critic.qf0[-1].weight, head)


def test_a_replay_buffer_of_other_margins_is_refused(tmp_path):
    quick("Safety", "SAC", reference("SAC", "tensor", env_id=CART)).learn(32).save_replay_buffer(tmp_path / "replay")
    with pytest.raises(s3.ContractError, match="keeps 0 named margins, and this learner has 2"):
        quick("Safety", "SAC", named("tensor")).load_replay_buffer(tmp_path / "replay")


class Coasting(s3.Controller):
    margin_names = ("left", "$right")

    def __init__(self):
        super().__init__(spaces.Box(-9, 9, (2,)), spaces.Box(-1, 1, (1,)))

    def control(self, obs):
        return 0 * obs[:, 0]

    def margin_values(self, obs):
        return Walls().margins(obs + obs[:, 1:])

    def value(self, obs):
        return self.margin_values(obs).amin(1)


def test_a_report_counts_the_failures_on_each(kind):
    inner = Walls().as_tensor_env(1, "cpu", 30) if kind == "tensor" else gym.wrappers.TimeLimit(Walls().as_env(), 30)
    starts = iter([[0.0, 2.0], [0.0, -2.0], [0.0, 0.0], [0.0, 2.0]] * 9)
    # A tensor env draws a start for every reset, and its only row takes it.
    report = s3.evaluate(Coasting(), s3.with_starts(inner, lambda rng, n: [next(starts)]), 4)
    assert report.failures_by_margin == {"right": 2, "left": 1}
    assert "failed on     right (2), left (1)" in str(report)


def test_a_picture_says_whose_boundary_is_where(tmp_path):
    figure = s3.plot_value(Coasting(), [-1, -2], [1, 2], resolution=40)
    ax = figure.axes[0]
    assert [text.get_text() for text in ax.get_legend().texts] == ["value = 0: left", r"value = 0: \$right"]
    for contour, wall in zip(ax.collections[1:], (-1, 1), strict=True):
        np.testing.assert_allclose(contour.get_paths()[0].vertices.sum(1), wall, atol=1e-5)
    figure.savefig(tmp_path / "value.png")


def test_the_exported_filter_judges_by_the_lowest(tmp_path):
    model = quick("Safety", "SAC", named("tensor")).learn(128)
    s3.export_onnx(s3.ValueFilter(model, 0), tmp_path / "shield.onnx")
    feed = {"obs": np.float32([[0.5, 0.5], [-0.9, -1]]), "action": np.float32([[0.3], [-1]])}
    value = onnxruntime.InferenceSession(tmp_path / "shield.onnx").run(["value"], feed)[0]
    np.testing.assert_allclose(value, model.q_value(feed["obs"], feed["action"]), atol=1e-5)
