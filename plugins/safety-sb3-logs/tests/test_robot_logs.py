"""Bags in each format, and a filter over a log."""

import json

import numpy as np
import pytest
from gymnasium import spaces
from rosbags import rosbag1, rosbag2
from rosbags.typesys import Stores, get_typestore
from typer.testing import CliRunner

import safety_sb3 as s3
import safety_sb3_logs as logs
from safety_sb3.cli import app
from tests.toys import CART, quick, reference

EPOCH = 1_800_000_000 * 10**9
FIELDS = {"obs": "/joints:position", "action": "/command:data", "g": ["/joints:effort[0]", "joints:effort[1:]"]}
JOINTS, NUMBER = "sensor_msgs/msg/JointState", "std_msgs/msg/Float64"


def write(folder, joints, commands, kind="mcap"):
    """`joints` are (milliseconds, position, the stamp's lag), and `commands` (milliseconds, number)."""
    is_first = kind == "ros1"
    store, path = (
        get_typestore(Stores.ROS1_NOETIC if is_first else Stores.LATEST),
        folder / ("r.bag" if is_first else "r"),
    )
    types, serialize, messages = store.types, store.serialize_ros1 if is_first else store.serialize_cdr, []
    for ms, position, lag in joints:
        stamp = types["builtin_interfaces/msg/Time"](*divmod(EPOCH + (ms - lag) * 10**6, 10**9))
        header = types["std_msgs/msg/Header"](*[0] * is_first, stamp, "")
        messages.append(
            (ms, JOINTS, types[JOINTS](header, ["a"], np.float64(position), np.zeros(0), np.float64([9, 1 - ms / 100])))
        )
    messages += [(ms, NUMBER, types[NUMBER](number)) for ms, number in commands]
    storage = rosbag2.StoragePlugin.SQLITE3 if kind == "sqlite" else rosbag2.StoragePlugin.MCAP
    with rosbag1.Writer(path) if is_first else rosbag2.Writer(path, version=9, storage_plugin=storage) as bag:
        links = {
            name: bag.add_connection(topic, name, typestore=store)
            for topic, name in (("/joints", JOINTS), ("/command", NUMBER))
        }
        for ms, name, message in sorted(messages, key=lambda one: one[0]):
            bag.write(links[name], EPOCH + ms * 10**6, serialize(message, name))
    return next(path.glob("*.mcap")) if kind == "bare mcap" else path


def steady(times):
    return [(ms, [ms, -ms], 0) for ms in times]


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("kind", ["ros1", "sqlite", "mcap", "bare mcap"])
def test_each_row_holds_a_state_and_the_command_that_followed_it(kind, tmp_path):
    log = logs.read_bag(
        write(tmp_path, steady(range(0, 70, 5)), [(ms, ms) for ms in (1, 22, 39, 61)], kind), 50, **FIELDS
    )
    assert log.obs.tolist() == [[0, 0], [20, -20], [40, -40], [60, -60]]
    np.testing.assert_equal(log.action[:, 0], [1, 22, 39, np.nan])
    np.testing.assert_allclose(log.g, [1, 0.8, 0.6, 0.4])
    assert log.names == ("/joints:position[0]", "/joints:position[1]", "/command:data")


@pytest.mark.parametrize(
    ("joints", "message", "episodes"),
    [
        (
            steady([0, 10, 20, 80, 90]),
            "a gap in /joints:position ends an episode, first at 0.020",
            [[0, 10, 20], [80, 90]],
        ),
        (
            [(ms, [ms, 0], 500 * (ms > 60)) for ms in range(0, 91, 10)],
            "time runs backwards",
            [[*range(0, 61, 10)], [70, 80, 90]],
        ),
        (
            [(ms, [ms, np.nan if ms == 20 else 0], 0) for ms in range(0, 91, 10)],
            "not finite",
            [[0, 10], [*range(30, 91, 10)]],
        ),
    ],
)
def test_trouble_ends_an_episode_and_is_reported(joints, message, episodes, tmp_path):
    with pytest.warns(UserWarning, match=message):
        log = logs.read_bag(write(tmp_path, joints, [(ms, 0) for ms in range(0, 91, 10)]), 100, **FIELDS)
    assert [log.obs[log.episode == i, 0].tolist() for i in range(log.n_episodes)] == episodes


def test_a_clock_that_jumps_by_years(tmp_path):
    times = [0, 10, 20, 30, 10**11, 10**11 + 10]
    path = write(tmp_path, steady(times), [(ms, 0) for ms in times])
    with pytest.warns(UserWarning, match="a gap"):
        assert logs.read_bag(path, 100, **FIELDS).n_episodes == 2
    with pytest.raises(s3.ContractError, match="past the limit"):
        logs.read_bag(path, 100, max_age=np.inf, **FIELDS)


@pytest.mark.parametrize(
    ("field", "message"),
    [
        ("/odom:x", r"It has \['/command', '/joints'\]"),
        ("/joints:speed", "position, velocity"),
        ("/joints:position[2]", "the 2 entries"),
        ("/joints:position[0:3]", "the 2 entries"),
        ("/joints:name", "no numbers"),
        ("/joints:header", "no numbers"),
        ("/joints:velocity", "no numbers"),
        ("/joints", "TOPIC:FIELD"),
        ([], "at least one"),
    ],
)
def test_a_wrong_field_is_named(field, message, tmp_path):
    with pytest.raises(s3.ContractError, match=message):
        logs.read_bag(write(tmp_path, steady([0, 10]), [(0, 0)]), 100, **FIELDS | {"obs": field})


@pytest.mark.parametrize("kind", ["ros1", "bare mcap"])
def test_a_bag_that_was_cut_off(kind, tmp_path):
    path = write(tmp_path, steady([0, 10]), [(0, 0)], kind)
    path.write_bytes(path.read_bytes()[:-300])
    with pytest.raises(s3.ContractError, match="cannot be read as a bag"):
        logs.read_bag(path, 100, **FIELDS)


class Braking(s3.Controller):
    """The double integrator's closed form."""

    margin_names, system = ("$left^$", "right"), s3.envs.DoubleIntegrator()

    def control(self, obs):
        return -obs[:, 1:].sign()

    def value(self, obs):
        return self.system.true_value(obs)

    def q(self, obs, control):
        return self.value(self.system.step(obs, control[:, 0]))

    def margin_values(self, obs):
        return 1 + obs[:, :1] * obs.new([1, -1])


def test_the_causes_are_those_of_the_closed_form():
    model = Braking(spaces.Box(-3, 3, (2,)), spaces.Box(-1, 1, (1,)))
    obs = [[0, 0], [0, 0], [0.9, 1], [0.95, 1], [1.05, 1], [-0.9, -1], [0, 1e6], [0, 0]]
    log = logs.Log([0] * 5 + [1] * 3, obs, [0, 7, 1, 1, 0, -1, 0, 0], 1 - np.abs(obs)[:, 0])
    result = logs.replay(s3.ValueFilter(model, 0), log)
    assert result.causes.tolist() == [
        "",
        "",
        "right",
        "right",
        "$left^$",
        "(outside the training range)",
    ]
    found = result.summary()
    assert [(one["first_row"], one["last_row"]) for one in found["stretches"]] == [(2, 3), (5, 5), (6, 6)]
    assert (found["unfamiliar_rate"], found["failures"], found["failures_passed"]) == (pytest.approx(1 / 6), 1, 0)
    result.plot().draw_without_rendering()
    # A Box's action is clipped, but a choice cannot be.
    chooser = s3.ValueFilter(Braking(model.observation_space, spaces.Discrete(2)), 0)
    assert logs.replay(chooser, log).causes.tolist()[:2] == ["", "(action out of bounds)"]
    with pytest.raises(s3.ContractError, match="2 observed numbers and 1 controls"):
        logs.replay(s3.ValueFilter(model, 0), logs.Log([0, 0], [0, 0], [0, 0], [1, 1]))


def test_a_model_with_history_remembers_the_logged_actions():
    model, rng, state, wanted = (
        quick("Safety", "SAC", reference("SAC", "tensor", 2, CART), history=2).learn(256),
        np.random.default_rng(0),
        None,
        [],
    )
    obs, actions = (rng.uniform(-0.5, 0.5, (6, d)).astype(np.float32) for d in (2, 1))
    for seen, action in zip(obs, actions, strict=True):
        wanted.append(model.q_value(seen, action, state=state))
        state = model.remember(model.predict(seen, state)[1], action)
    log = logs.Log([0] * 6 + [1] * 6, np.tile(obs, (2, 1)), np.tile(actions, (2, 1)), np.ones(12))
    result = logs.replay(s3.ValueFilter(model, 100.0, latch=True), log)
    np.testing.assert_allclose(result.steps.value, wanted[:5] * 2, atol=1e-6, equal_nan=False)


def test_the_commands_give_the_same_for_a_bag_and_its_csv(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    quick("Safety", "SAC", reference("SAC", "tensor", 2, CART)).learn(64).save("model")
    times = range(0, 200, 10)
    bag = write(tmp_path, [(ms, [ms / 200, 1e6 * (ms < 50)], 0) for ms in times], [(ms, 0.5) for ms in times])
    fields = "--rate 100 --obs /joints:position --action /command:data --g /joints:effort"
    commands = [f"logs convert {bag} --out log.csv {fields}", "replay model.zip log.csv", f"replay model.zip {bag}"]
    commands += [f"replay model.zip {log} --threshold -100 --json" for log in ("log.csv", f"{bag} {fields}")]
    results = [CliRunner().invoke(app, command.split()) for command in commands]
    assert [result.exit_code == 0 for result in results] == [True, False, False, True, True]
    assert "safety-sb3 certify" in results[1].output
    assert results[3].stdout == results[4].stdout
    assert json.loads(results[3].stdout)["by_cause"] == {"(outside the training range)": 5}
    assert (tmp_path / "replay.png").read_bytes().startswith(b"\x89PNG")
