"""The node's logic, with dataclasses in place of ROS messages."""

import array
import subprocess
import sys
from dataclasses import dataclass, field
from types import SimpleNamespace

import numpy as np
import pytest
import typer
from gymnasium import spaces
from ros_filters import by_hand
from typer.testing import CliRunner

import safety_sb3 as s3
from safety_sb3_ros import Field, SetupError, Topics
from safety_sb3_ros.commands import Commands
from safety_sb3_ros.exporting import command, export
from safety_sb3_ros.graph import Graph
from safety_sb3_ros.guard import Guard
from tests.toys import CART, quick, reference

MS, NOW = 10**6, 1000 * 10**9
KEYS = {"rate": 100, "obs": "/x:data", "action": "/u:data", "emergency_action": 0.125}
LIMIT = {"limit": 1.0}


@dataclass
class Numbers:
    data: object = field(default_factory=lambda: array.array("d"))
    header: object = None
    name: list = field(default_factory=list)
    gain: float = 0.0
    gear: int = 0


def stamped(value, time, frame=""):
    return Numbers(value, SimpleNamespace(stamp=SimpleNamespace(sec=0, nanosec=time), frame_id=frame))


@pytest.fixture
def wall(tmp_path):
    return lambda **keys: Guard(Graph(by_hand(tmp_path / "wall.onnx")), Topics(**KEYS | keys))


def answer(guard, now=NOW, limits=LIMIT, **heard):
    for topic, one in heard.items():
        guard.hear(f"/{topic}", one if isinstance(one, Numbers) else Numbers(one), now)
    status = guard.step(now, limits)
    return status.action.tolist(), status.cause


def test_a_proposal_is_judged_by_the_present_limit(wall):
    guard = wall()
    assert answer(guard, x=0.5, u=0.25) == ([0.25], "")
    assert answer(guard, limits={"limit": 0.7}) == ([-1], "value")
    assert answer(guard, limits={"limit": 0.4}) == ([-1], "outside")
    assert [bool(guard.refusal("limit", one)) for one in (0.3, 1, 0.29, 1.01, np.nan, "1", True, None)] == [0, 0] + [
        1
    ] * 6


@pytest.mark.parametrize("bad", [np.nan, np.inf, 1e300, [0.1, 0.2], "text"])
def test_a_state_that_is_missing_or_bad_gives_the_emergency_action_at_once(wall, bad):
    assert answer(guard := wall(), u=0.25) == ([0.125], "missing state")
    assert answer(guard, x=0) == ([0.25], "")
    assert answer(guard, x=bad) == ([0.125], "bad state")


def test_a_state_is_as_old_as_its_stamp(wall):
    guard, pose = wall(), stamped(0, NOW)
    assert [answer(guard, NOW + ms * MS, x=pose, u=0.25)[1] for ms in (0, 20, 21)] == ["", "", "stale state"]
    assert answer(guard, NOW + 22 * MS, x=stamped(0.9, NOW + 22 * MS))[1] == "value"
    assert answer(guard, NOW + 23 * MS, x=stamped(0, NOW + 21 * MS))[1] == "value"
    assert answer(wall(), x=stamped(0, 2 * NOW), u=0)[1] == "stale state"
    assert answer(wall(clock="arrival"), x=stamped(0, 5), u=0)[1] == ""
    assert answer(guard, 5 * MS, x=stamped(0, 5 * MS), u=0)[1] == "", "the clock was set back"


def test_a_silent_or_broken_driver(wall):
    assert answer(guard := wall(), x=0) == ([-1], "silent driver")
    assert answer(guard, u=0.25) == ([0.25], "")
    assert answer(guard, NOW + 21 * MS, x=0) == ([-1], "silent driver")
    assert answer(guard, x=0, u=np.nan) == ([-1], "bad input")
    assert answer(guard := wall(max_age={"/u": 1}), x=0, u=0.25) == answer(guard, NOW + 900 * MS, x=0)
    assert [answer(wall(idle_action=0.5), x=x)[0] for x in (0, 0.75)] == [[0.5], [-1]]


def test_joints_and_frames_are_never_mixed(wall):
    guard = wall(obs="/x:data[lift]")
    assert answer(guard, x=Numbers([0, 0.9], name=["wrist", "lift"]), u=0.25)[1] == "value"
    assert answer(guard, x=Numbers([0], name=["finger"]))[1] == "value"
    assert answer(guard, x=Numbers([0, 0.9], name=["lift", "wrist"]))[1] == ""
    assert answer(wall(obs="/x:data[0]"), x=Numbers([0], name=["lift"]), u=0)[1] == "bad state"
    guard = wall()
    assert [answer(guard, x=stamped(0, NOW, frame), u=0)[1] for frame in ("odom", "map", "odom")] == [
        "",
        *["bad state"] * 2,
    ]
    guard.reset()
    assert answer(guard)[1] == ""


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"emergency_action": None}, "Add an emergency_action"),
        ({"emergency_action": [0, 5]}, "has 1 numbers"),
        ({"parameters": {"limt": 1}}, "no parameter limt"),
    ],
)
def test_it_does_not_start_without_what_it_needs(wall, keys, message):
    with pytest.raises(SetupError, match=message):
        wall(**keys)


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("max_age: 0,1", "max_age is the text '0,1'"),
        ("max_age: {/y: 1}", "only topics among /x, /u"),
        ("rate: 10", "duplicate key"),
        ("outptu: /a", "unknown key 'outptu'"),
        ("output: /u", "a topic of its own"),
        ("idle_action: [.nan]", "list of numbers"),
        ("g:\n  - /x: data", "no space after its colon"),
        ("g: [/x:data[0]]", "in quotes"),
        pytest.param("#" * 100_001, "100 kB", id="large"),
    ],
)
def test_a_mistake_in_the_file_is_named(tmp_path, line, message):
    (path := tmp_path / "robot.yaml").write_text(f"rate: 50\nobs: /x:data\naction: /u:data\n{line}")
    with pytest.raises(SetupError, match=message):
        Topics.load(path)


def test_commands_hold_the_action_and_nothing_else():
    def written(size, *names):
        return Commands([*map(Field, names)], {"/a": Numbers, "/b": Numbers}, size).carrying(np.arange(size) + 0.75)

    assert written(4, "/a:gear", "/b:data", "/a:gain") == {
        "/a": Numbers(gear=1, gain=3.75),
        "/b": Numbers(array.array("d", [1.75, 2.75])),
    }
    assert written(3, "/a:data[3]", "/a:data[0:2]")["/a"] == Numbers(array.array("d", [1.75, 2.75, 0, 0.75]))
    assert written(3, "/a:data[p,q]", "/a:data[r]")["/a"] == Numbers(
        array.array("d", [0.75, 1.75, 2.75]), name=["p", "q", "r"]
    )
    for names, message in {"/a:gain": "do not fit", "/a:name": "no number", "/a:name[0].x": "list of messages"}.items():
        with pytest.raises(SetupError, match=message):
            written(2, names)


class Braking(s3.Controller):
    """The double integrator's closed form."""

    system = s3.envs.DoubleIntegrator()

    def control(self, obs):
        return -obs[:, 1:].sign()

    def value(self, obs):
        return 1 - (obs[:, 0] + obs[:, 1] * obs[:, 1].abs() / 2).abs().maximum(obs[:, 0].abs())

    def q(self, obs, control):
        return self.value(obs + 0.05 * (obs[:, 1:] * obs.new_tensor([1, 0]) + control * obs.new_tensor([0.025, 1])))


def assert_agrees(shield, guard, proposals, observed):
    """Returns the causes and the coverage that occurred."""
    state, seen = shield.initial_state(), set()
    for i, (obs, proposal) in enumerate(zip(observed, proposals, strict=True)):
        if i % 4 == 0:
            guard.reset()
            state = shield.initial_state()
        wanted, state = shield.step(state, obs, proposal)
        guard.hear("/x", Numbers(obs), NOW)
        guard.hear("/u", Numbers(proposal), NOW)
        status = guard.step(NOW, {})
        np.testing.assert_allclose([*status.action, status.value], [*np.ravel(wanted.action), wanted.value], atol=1e-4)
        assert (status.cause, status.covered) == (wanted.cause, shield.is_certified and shield.covers(obs))
        seen |= {status.cause, status.covered}
    return seen


def test_the_exported_filter_decides_as_in_python(tmp_path):
    model, rng = Braking(spaces.Box(-3, 3, (2,)), spaces.Box(-1, 1, (1,))), np.random.default_rng(0)
    options = {"nominal": "random", "epsilon": 0.3, "confidence": 0.9, "horizon": 5, "seed": 0}
    proof = s3.certify(s3.ValueFilter(model, 0.1, latch=True), s3.make_tensor_env(CART, 64), **options)
    export(shield := s3.ValueFilter(model, certificate=proof), path := tmp_path / "cart.onnx")
    observed = rng.uniform(-1, 1, (80, 2))
    observed[8] = 1e6
    seen = assert_agrees(shield, Guard(Graph(path), Topics(**KEYS)), rng.uniform(-2, 2, (80, 1)), observed)
    assert seen == {"", "value", "latch", "range", True, False}


def test_it_imports_neither_torch_nor_the_library(tmp_path):
    path = by_hand(tmp_path / "wall.onnx")
    code = (
        "import sys, pathlib, safety_sb3_ros.guard as g; g.Graph(pathlib.Path(sys.argv[1]))\n"
        "sys.exit(bool({'torch', 'safety_sb3'} & sys.modules.keys()))"
    )
    subprocess.run([sys.executable, "-c", code, path], check=True)


@pytest.mark.parametrize("kind", ["saved, with a history", "discrete, by the command", "export_onnx, holding"])
def test_other_filters(tmp_path, kind):
    rng, algorithm = np.random.default_rng(0), "DQN" if "discrete" in kind else "SAC"
    more = {"history": 2} if "history" in kind else {}
    model = quick("Safety", algorithm, reference(algorithm, "tensor", 2, CART), **more).learn(256)
    shield = s3.ValueFilter(model, float(model.value(np.zeros(2))))
    shield.save(path := tmp_path / "cart.filter")
    if "command" in kind:
        (app := typer.Typer()).command()(command)
        assert CliRunner().invoke(app, [str(path), "--out", str(path := tmp_path / "a.onnx")]).exit_code == 0
    elif "holding" in kind:
        s3.export_onnx(shield, path := tmp_path / "a.onnx", hold=True)
    proposals = rng.choice([0, 1, 1, 0.5, np.nan], (60, 1))
    guard = Guard(Graph(path), Topics(**KEYS | {"emergency_action": 0}))
    assert assert_agrees(shield, guard, proposals, rng.uniform(-0.3, 0.3, (60, 2))) >= {"", "value", "bad input"}
    assert guard.hear("/u", Numbers(0), NOW) == ("history" not in kind)
