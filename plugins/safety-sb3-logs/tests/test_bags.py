"""Bags as robots really record them. The machine moves at 1 m/s, so its position is the true time."""

import shutil
import sqlite3
from pathlib import Path

import numpy as np
import pytest
from rosbags import rosbag2
from rosbags.typesys import Stores, get_typestore
from ruamel.yaml import YAML
from typer.testing import CliRunner

import safety_sb3 as s3
import safety_sb3_logs as logs
from safety_sb3.cli import app

pytestmark = pytest.mark.filterwarnings("error")
STORE, DATE = get_typestore(Stores.LATEST), 1_800_000_000
POSE = {"obs": "/pose:point.x", "action": "/u:data", "g": lambda obs: 100 - obs[:, 0]}
TIMES = np.arange(100) / 50


def new(name, *values, store=STORE):
    return store.types[name.replace("/", "/msg/")](*values)


def header(seconds, frame="", date=DATE):
    return new(
        "std_msgs/Header", new("builtin_interfaces/Time", *divmod(date * 10**9 + round(seconds * 1e9), 10**9)), frame
    )


def pose(stamp, x=None, **kwargs):
    point = new("geometry_msgs/Point", stamp if x is None else x, 0, 0)
    return new("geometry_msgs/PointStamped", header(stamp, **kwargs), point)


def number(value):
    return new("std_msgs/Float64", value)


def joints(stamp, **positions):
    values = np.float64([*positions.values()])
    return new("sensor_msgs/JointState", header(stamp), [*positions], values, np.zeros(0), np.zeros(0))


def transforms(stamp, *moves):
    def one(parent, child, x):
        move = new("geometry_msgs/Vector3", x, 0, 0), new("geometry_msgs/Quaternion", 0, 0, 0, 1)
        return new(
            "geometry_msgs/TransformStamped", header(stamp, parent), child, new("geometry_msgs/Transform", *move)
        )

    return new("tf2_msgs/TFMessage", [one(*move) for move in moves])


def sonar(stamp, distance, frame=""):
    return new("sensor_msgs/Range", header(stamp, frame), 0, 0.3, 0.25, 4.0, distance, 0)


def commands(times=TIMES):
    return [(t, "/u", number(t)) for t in times]


def poses(times=TIMES):
    return [(t, "/pose", pose(t)) for t in times]


def record(path, messages, store=STORE):
    """`messages` are (seconds of arrival, topic, message)."""
    with rosbag2.Writer(path, version=9) as bag:
        kinds = {topic: message.__msgtype__ for _, topic, message in messages}
        links = {topic: bag.add_connection(topic, kind, typestore=store) for topic, kind in kinds.items()}
        for t, topic, message in sorted(messages, key=lambda one: one[0]):
            bag.write(links[topic], DATE * 10**9 + round(t * 1e9), store.serialize_cdr(message, kinds[topic]))
    return path


@pytest.fixture
def read(tmp_path):
    def read(messages, rate=50, **fields):
        return logs.read_bag(record(tmp_path / str(len([*tmp_path.iterdir()])), messages), rate, **POSE | fields)

    return read


def episodes(log):
    return [log.obs[log.episode == i, 0].round(6).tolist() for i in range(log.n_episodes)]


def assert_steps(log, times):
    """One episode with these states, each followed by the command that answered it."""
    assert episodes(log) == [np.round(times, 6).tolist()]
    np.testing.assert_allclose(log.action[:-1, 0], times[:-1], atol=1e-6)


@pytest.mark.parametrize("is_stamped", [True, False])
@pytest.mark.parametrize(("hertz", "stride"), [(50, 1), (50.4, 1), (49.7, 1), (200, 4)])
def test_neither_jitter_nor_drift_repeats_or_skips_a_message(read, hertz, stride, is_stamped):
    times, rng = np.arange(400) / hertz, np.random.default_rng(0)
    late = times + rng.uniform(0, 0.3 / hertz, (2, 400))
    sent = [(at, "/pose", pose(t) if is_stamped else number(t)) for at, t in zip(late[0], times, strict=True)]
    sent += [(at, "/u", number(t)) for at, t in zip(late[1], times, strict=True)]
    assert_steps(read(sent, obs="/pose:point.x" if is_stamped else "/pose:data"), times[::stride])


def test_stamps_that_jitter_and_messages_in_bursts(read):
    jitter = np.random.default_rng(0).uniform(-0.002, 0.002, (2, 100))
    sent = [
        ((t + 0.01) // 0.1 * 0.1 + 0.1 + t / 1e3, "/pose", pose(t + off, t))
        for t, off in zip(TIMES, jitter[0], strict=True)
    ]
    sent += [(t + 0.003, "/u", pose(t + off, t)) for t, off in zip(TIMES, jitter[1], strict=True)]
    assert_steps(read(sent, action="/u:point.x"), TIMES)


@pytest.mark.parametrize("told_by", ["stamps", "clock", "clock, with stamps of the wall"])
def test_a_slow_simulation_is_read_in_its_own_time(read, told_by):
    times = np.arange(200) / 250
    state = {"stamps": lambda t: pose(t, date=0), "clock": number}.get(told_by, lambda t: pose(t / 0.4, t))
    sent = [(t / 0.4, "/pose", state(t)) for t in times] + [(t / 0.4, "/u", number(t)) for t in times]
    if told_by != "stamps":
        sent += [(t / 0.4, "/clock", new("rosgraph_msgs/Clock", header(t, date=0).stamp)) for t in times]
    assert_steps(read(sent, obs="/pose:data" if told_by == "clock" else "/pose:point.x"), times[::5])


def test_a_topic_with_a_clock_of_its_own_is_placed_by_its_arrival(read):
    log = read(
        poses() + commands() + [(t, "/imu", pose(t, date=77)) for t in TIMES], obs=["/pose:point.x", "/imu:point.x"]
    )
    np.testing.assert_allclose(log.obs, np.c_[TIMES, TIMES])
    fast = [(t, "/imu", pose(2 * t)) for t in TIMES]
    with pytest.raises(s3.ContractError, match="different speeds"):
        read(poses() + commands() + fast, obs=["/pose:point.x", "/imu:point.x"])
    assert_steps(read(poses() + commands() + fast, obs=["/pose:point.x", "/imu:point.x"], clock="arrival"), TIMES)


@pytest.mark.parametrize("n", [1, 20])
@pytest.mark.parametrize("is_resent", [True, False])
def test_a_pose_that_is_lost_or_sent_again_is_a_gap(read, n, is_resent):
    kept = np.delete(TIMES, slice(40, 40 + n))
    again = [(t, "/pose", pose(TIMES[39])) for t in TIMES[40 : 40 + n] if is_resent]
    with pytest.warns(UserWarning, match="a gap in /pose:point.x ends an episode, first at 0.780 s"):
        log = read(poses(kept) + again + commands())
    assert episodes(log) == [kept[:40].round(6).tolist(), kept[40:].round(6).tolist()]


def test_a_message_that_was_overtaken_takes_its_place(read):
    assert_steps(
        read(
            [(t + 0.03 * (t == 1), "/pose", pose(t)) for t in TIMES] + [(t, "/u", pose(t)) for t in TIMES],
            action="/u:point.x",
        ),
        TIMES,
    )


def test_a_reset_of_the_simulator_ends_an_episode(read):
    sent = [(t, "/pose", pose(round(t % 1, 6), t, date=0)) for t in TIMES]
    with pytest.warns(UserWarning, match="backwards"):
        assert episodes(read(sent + commands())) == TIMES.reshape(2, 50).round(6).tolist()


def test_a_command_is_held_for_a_while_or_as_long_as_is_asked(read):
    sent = poses() + commands(np.delete(TIMES, [10, *range(40, 60)]))
    with pytest.warns(UserWarning, match="/u:data is silent for over 0.06 s"):
        log = read(sent)
    assert (log.action[10, 0], episodes(log)[0][-1], episodes(log)[1][0]) == (0.18, 0.8, 1.2)
    assert read(sent, max_age={"/u": np.inf}).action[59, 0] == 0.78


def test_a_state_that_does_not_fit_the_rate(read):
    with pytest.raises(s3.ContractError, match=r"10 times a second.*Lower the rate"):
        read(poses(TIMES[::5]) + commands())
    assert episodes(read(poses(TIMES[::5]) + commands(), max_age=0.2))[0][:6] == [0] * 5 + [0.1]
    with pytest.warns(UserWarning, match="50 Hz, no multiple of the rate"):
        read(poses() + commands(), 30)


def split(folder, *parts):
    whole = record(folder / "whole", parts[0])
    described = YAML().load(whole / "metadata.yaml")
    for i, part in enumerate(parts[1:]):
        shutil.copy(next(record(folder / str(i), part).glob("*.db3")), whole / f"part{i}.db3")
        described["rosbag2_bagfile_information"]["relative_file_paths"].append(f"part{i}.db3")
    YAML().dump(described, whole / "metadata.yaml")
    return logs.read_bag(whole, 50, **POSE)


def test_split_files_that_overlap(tmp_path):
    assert_steps(
        split(tmp_path, poses(TIMES[:60]) + commands(TIMES[:55]), poses(TIMES[50:]) + commands(TIMES[55:])), TIMES
    )


def test_split_files_that_go_back_in_time(tmp_path):
    later = [(t, "/pose", pose(t, t + 7)) for t in TIMES[20:]] + commands(TIMES[20:])
    with pytest.warns(UserWarning, match="backwards"):
        log = split(tmp_path, poses() + commands(), later)
    assert episodes(log) == [TIMES.round(6).tolist(), (TIMES[20:] + 7).round(6).tolist()]


def test_two_runs_under_one_time_are_refused(read):
    with pytest.raises(s3.ContractError, match="same stamp and arrival"):
        read(poses() + [(t, "/pose", pose(t, 5 - t)) for t in TIMES] + commands())


@pytest.mark.parametrize(("failing", "row"), [([41, 42, 43], 11), ([40], 10), ([197], 49)])
@pytest.mark.parametrize("g", ["/pose:point.x", "/wall:data", lambda obs: obs[:, 0]])
def test_a_failure_between_two_rows_is_kept(read, g, failing, row):
    margins = np.where(np.isin(np.arange(200), failing), -0.25, 1.0)
    sent = [(i / 200, "/pose", pose(i / 200, x)) for i, x in enumerate(margins)]
    sent += [(i / 200, "/wall", number(x)) for i, x in enumerate(margins)]
    assert read(sent + commands(TIMES[:50]), g=g).g.tolist() == [-0.25 if i == row else 1 for i in range(50)]


def test_a_crash_that_takes_the_pose_with_it_is_kept(read):
    sent = poses(np.delete(TIMES, slice(40, 60))) + [(t, "/wall", number(-1 if t == 0.9 else 1)) for t in TIMES]
    with pytest.warns(UserWarning, match="gap"):
        log = read(sent + commands(), g="/wall:data")
    assert np.flatnonzero(log.g < 0).tolist() == [39]


def test_joints_are_chosen_by_name_from_two_publishers(read):
    arm = [(t, "/j", joints(t, lift=t, wrist=-t) if t < 1 else joints(t, wrist=-t, lift=t)) for t in TIMES]
    hand = [(t + 0.001, "/j", joints(t, finger=5 + t, thumb=9)) for t in TIMES]
    log = read(arm + hand + commands(), obs=["/j:position[lift, wrist]", "/j:position[finger]"])
    np.testing.assert_allclose(log.obs, np.c_[TIMES, -TIMES, 5 + TIMES])
    assert log.names[:3] == ("/j:position[lift]", "/j:position[wrist]", "/j:position[finger]")
    for sent in (arm, arm[:50] + hand):
        with pytest.raises(s3.ContractError, match=r"Choose by name, with \[lift\]"):
            read(sent + commands(), obs="/j:position[0]")
    with pytest.raises(s3.ContractError, match=r"No message .* has all that /j:position.lfit. names"):
        read(arm + commands(), obs="/j:position[lfit]")


def test_bags_with_joints_in_another_order_merge_by_name(read):
    first = read([(t, "/j", joints(t, a=1, b=2)) for t in TIMES] + commands(), obs="/j:position")
    second = read([(t, "/j", joints(t, b=2, a=1)) for t in TIMES] + commands(), obs="/j:position")
    assert (first.merged(second).obs == [1, 2]).all()


def test_transforms_are_chosen_by_frame_and_timed_by_their_own_stamps(read):
    sent = [(t * 2, "/tf", transforms(t, ("/odom", "base", t))) for t in TIMES]
    sent += [(t * 2 + 0.01, "/tf", transforms(t + 9, ("base", "left", 7), ("base", "right", 8))) for t in TIMES]
    sent += [(t * 2, "/u", number(t)) for t in TIMES]
    for frame in ("base", "odom -> /base"):
        assert_steps(read(sent, obs=f"/tf:transforms[{frame}].transform.translation.x"), TIMES)
    with pytest.raises(s3.ContractError, match=r"\[odom->base\] in place of the index"):
        read(sent, obs="/tf:transforms[0].transform.translation.x")
    with pytest.raises(s3.ContractError, match="mixes the frames odom->base and map->base"):
        read(
            [*sent, (1, "/tf", transforms(0.5, ("map", "base", 3)))], obs="/tf:transforms[base].transform.translation.x"
        )


def test_sensors_that_share_a_topic(read):
    sent = [(t + i / 1e3, "/s", sonar(t, 1 + i, frame)) for t in TIMES for i, frame in enumerate(("front", "rear"))]
    assert (read(sent + commands(), obs=["/s[rear]:range", "/s[front]:range"]).obs == [2, 1]).all()
    with pytest.raises(s3.ContractError, match=r"/s\[front\]:FIELD"):
        read(sent + commands(), obs="/s:range")


def test_an_infinite_range_is_the_farthest_or_no_distance(read):
    distances, times = [1, np.inf, -np.inf, 2], TIMES[:4]
    pairs = [*zip(times, distances, strict=True)]
    sent = [(t, "/s", sonar(t, x)) for t, x in pairs] + [(t, "/bare", number(x)) for t, x in pairs] + commands(times)
    sent += [
        (
            t,
            "/scan",
            new("sensor_msgs/LaserScan", header(t), 0, 1, 1, 0, 0, 0.25, 8, np.float32([x, np.inf]), np.float32([])),
        )
        for t, x in pairs
    ]
    log = read(sent, obs=["/s:range", "/scan:ranges"], g="/scan:ranges")
    assert (log.obs.T.tolist(), log.g.tolist()) == ([[1, 4, 0, 2], [1, 8, 0, 2], [8] * 4], [1, 8, 0, 2])
    assert read(sent, obs="/s:range", g="/bare:data").g.tolist() == [1, 2, -2, 2]


@pytest.mark.parametrize("release", [Stores.ROS2_FOXY, Stores.ROS2_HUMBLE, Stores.LATEST])
def test_a_bag_that_does_not_describe_its_messages(tmp_path, release):
    store, more = get_typestore(release), [0] * (release == Stores.LATEST)
    sent = [(t, "/s", new("sensor_msgs/Range", header(t), 0, 0.3, 0, 4, 1.5, *more, store=store)) for t in TIMES]
    file = next(record(tmp_path / "bag", sent + commands(), store).glob("*.db3"))
    (base := sqlite3.connect(file)).executescript(
        "UPDATE schema SET schema_version = 3; DROP TABLE message_definitions"
    )
    base.close()
    assert logs.read_bag(file, 50, obs="/s:range", action="/u:data", g="/s:range").g.tolist() == [1.5] * 100


@pytest.mark.parametrize("file", sorted((Path(__file__).parent / "data" / "mcap").iterdir()), ids=lambda one: one.stem)
def test_mcap_files_without_their_optional_parts(file):
    """The package mcap wrote them."""
    log = logs.read_bag(file, 50, obs="/x:data", action="/u:data", g="/x:data")
    assert log.g.tolist() == [*range(10)] == [*-log.action[:9, 0], 9]


def test_a_file_of_topics_gives_what_the_keywords_do(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    bag = record(tmp_path / "bag", [(t, "/j", joints(t, lift=t)) for t in TIMES] + commands())
    Path("bag_limits.py").write_text("def room(obs):\n    return 1 - obs[:, 0]")
    text = "rate: 50\nobs:\n  - /j:position[lift]\naction: /u:data\ng: bag_limits:room\noutput: /motor\n"
    Path("robot.yaml").write_text(text)
    assert (
        CliRunner().invoke(app, ["logs", "convert", "bag", "--topics", "robot.yaml", "--out", "a.csv"]).exit_code == 0
    )
    assert_steps(log := logs.read_log("a.csv"), TIMES)
    np.testing.assert_allclose(log.g, 1 - TIMES)
    assert len(logs.read_bag(bag, 25, topics="robot.yaml").g) == 50
    Path("robot.yaml").write_text(text.replace("lift", "0"))
    with pytest.raises(s3.ContractError, match="Choose by name"):
        logs.read_bag(bag, topics="robot.yaml")


def test_messages_that_overtake_several_others_are_no_reset_but_a_small_step_back_is(read):
    times = np.arange(400) / 200
    sent = [
        (at, "/pose", pose(t))
        for at, t in zip(times + np.random.default_rng(0).uniform(0, 0.03, 400), times, strict=True)
    ]
    assert_steps(read(sent + [(t, "/u", pose(t)) for t in times], action="/u:point.x"), times[::4])
    with pytest.warns(UserWarning, match="backwards"):
        log = read([(t, "/pose", pose(t - 0.07 * (t >= 1), t)) for t in TIMES] + commands())
    assert episodes(log) == TIMES.reshape(2, 50).round(6).tolist()


@pytest.mark.parametrize(("hertz", "phase"), [(50, 0.01), (50, 0.003), (49, 0.0071), (33, 0.004), (10, 0.006)])
@pytest.mark.parametrize("other", [lambda t: 0.0, lambda t: t + 0.5])
def test_two_publishers_of_one_joint_are_refused(read, hertz, phase, other):
    times = np.arange(200) / 50
    sent = [(t, "/joints", joints(t, lift=t)) for t in times]
    sent += [(t, "/joints", joints(t, lift=other(t))) for t in np.arange(4 * hertz) / hertz + phase]
    with pytest.raises(s3.ContractError, match="Two publishers"):
        read(sent + commands(times), obs="/joints:position[lift]")


@pytest.mark.parametrize("stamps", ["none", "set back", "their own"])
def test_a_recorders_clock_that_was_set_back_within_a_file_is_refused(read, stamps):
    times = np.arange(400) / 50
    arrivals = times - 1.013 * (times >= 4)
    kinds = {"none": lambda t, at: number(t), "set back": lambda t, at: pose(at, t), "their own": lambda t, at: pose(t)}
    sent = [(at, "/pose", kinds[stamps](t, at)) for t, at in zip(times, arrivals, strict=True)]
    sent += [(at, "/u", number(t)) for t, at in zip(times, arrivals, strict=True)]
    with pytest.raises(s3.ContractError, match="set back"):
        read(sent, obs="/pose:data" if stamps == "none" else "/pose:point.x")


@pytest.mark.parametrize("jitter", [0, 0.004])
@pytest.mark.parametrize("kind", ["noise", "flicker", "wrap", "dropouts"])
def test_one_restless_sensor_is_not_taken_for_two(read, kind, jitter):
    times, rng = np.arange(1000) / 50, np.random.default_rng(0)
    noise, coin = rng.normal(0, 0.001, 1000), rng.random(1000)
    values = {
        "noise": noise,
        "flicker": np.arange(1000) % 2 * 0.01,
        "wrap": (-1.0) ** np.arange(1000) * np.pi + noise,
        "dropouts": (1 + times) * (coin > 0.15),
    }[kind]
    stamps = times + rng.uniform(0, jitter, 1000)
    sent = [(t, "/joints", joints(t, lift=x)) for t, x in zip(stamps, values, strict=True)]
    np.testing.assert_allclose(read(sent + commands(times), obs="/joints:position[lift]").obs[:, 0], values, atol=1e-6)


@pytest.mark.parametrize("hertz", [50, 100])
def test_a_state_whose_times_are_lost_in_jitter_is_refused(read, hertz):
    times = np.arange(400) / hertz
    late = times + np.random.default_rng(0).uniform(0, 1 / hertz, 400)
    sent = [(at, "/pose", number(t)) for at, t in zip(late, times, strict=True)] + commands(times)
    with pytest.raises(s3.ContractError, match="in bunches"):
        read(sent, obs="/pose:data")
