"""The node, as colcon installs it, in a process of its own beside a plant and a driver. Run it with `make test-ros`."""

import os
import signal
import subprocess
import sys
import time
from importlib.util import find_spec
from pathlib import Path
from xml.etree import ElementTree

import numpy as np
import pytest

if "SAFETY_SB3_ROS" not in os.environ:
    pytest.skip("make test-ros runs these", allow_module_level=True)

import rclpy
from diagnostic_msgs.msg import DiagnosticArray
from geometry_msgs.msg import PointStamped, TwistStamped
from rcl_interfaces.srv import SetParameters
from rclpy.executors import SingleThreadedExecutor
from rclpy.parameter import Parameter
from rclpy.qos import qos_profile_sensor_data
from rclpy.serialization import deserialize_message, serialize_message
from rclpy.time import Time
from rosgraph_msgs.msg import Clock
from sensor_msgs.msg import Imu, JointState
from std_msgs.msg import Float32MultiArray, Int32
from std_srvs.srv import Trigger

HOME = Path(os.environ["SAFETY_SB3_ROS"])
INSTALLED, MS = HOME / "install" / "safety_sb3_ros", 10**6
ROUTE = "rate: 50\naction: /wish:twist.linear.x\noutput: /motor\nemergency_action: [0.125]\n"
WALL = ROUTE + "obs: /pose:point.x\nparameters: {limit: 1}\n"


@pytest.fixture(autouse=True)
def alone(tmp_path, monkeypatch):
    links = subprocess.run(["ip", "-brief", "link", "show", "up"], capture_output=True, text=True, check=True).stdout
    assert [line.split()[0] for line in links.splitlines()] == ["lo"], "Discovery must stay on loopback."
    assert find_spec("torch") is None
    monkeypatch.setenv("ROS_HOME", str(tmp_path))
    # Shared memory would reach out of the namespace.
    monkeypatch.setenv("FASTDDS_BUILTIN_TRANSPORTS", "UDPv4")


class Robot:
    """Two nodes, and what they have heard."""

    def __init__(self, folder):
        self.folder, self.process, self.executor = folder, None, SingleThreadedExecutor()
        self.plant, self.driver = map(rclpy.create_node, ("plant", "driver"))
        self.executor.add_node(self.plant)
        self.executor.add_node(self.driver)
        self.commands, self.reports = {}, []
        self.plant.create_subscription(TwistStamped, "/motor", self._command, 100)
        self.plant.create_subscription(DiagnosticArray, "/safety_filter/status", self.reports.append, 100)

    def _command(self, message):
        self.commands[Time.from_msg(message.header.stamp).nanoseconds] = message, time.perf_counter()

    def start(self, graph, topics, use_sim_time="false"):
        """What the launch file says to do."""
        (self.folder / "robot.yaml").write_text(topics)
        given = {"filter": HOME / graph, "topics": self.folder / "robot.yaml", "use_sim_time": use_sim_time}
        node = ElementTree.parse(INSTALLED / "share/safety_sb3_ros/launch/filter.launch.xml").find("node")
        values = {f"$(var {name})": value for name, value in given.items()}
        words = [word for one in node for word in ("-p", f"{one.get('name')}:={values[one.get('value')]}")]
        path = {"PYTHONPATH": str(next(INSTALLED.glob("lib/python*/site-packages")))}
        program = INSTALLED / "lib" / node.get("pkg") / node.get("exec")
        self.process = subprocess.Popen([program, "--ros-args", *words], env=os.environ | path)

    def cpu_seconds(self):
        ticks = Path(f"/proc/{self.process.pid}/stat").read_text().rpartition(")")[2].split()[11:13]
        return sum(map(int, ticks)) / os.sysconf("SC_CLK_TCK")

    def until(self, condition, meanwhile=lambda: None):
        """The limit is only for a hang."""
        deadline, again = time.monotonic() + 30, 0
        while not (found := condition()):
            assert time.monotonic() < deadline
            if time.monotonic() > again:
                meanwhile()
                again = time.monotonic() + 0.01
            self.executor.spin_once(timeout_sec=0.005)
        return found

    def answer(self, meanwhile=lambda: None, **wanted):
        """The next step with such a status: the status, the command, and when that was received."""
        self.reports.clear()

        def found():
            for report in self.reports:
                status = {one.key: one.value for one in report.status[0].values}
                status["time"] = Time.from_msg(report.header.stamp).nanoseconds
                if wanted.items() <= status.items() and status["time"] in self.commands:
                    return status, *self.commands[status["time"]]
            return None

        return self.until(found, meanwhile)

    def call(self, kind, name, **request):
        client = self.driver.create_client(kind, f"/safety_filter/{name}")
        self.until(client.service_is_ready)
        self.until((future := client.call_async(kind.Request(**request))).done)
        return future.result()


@pytest.fixture
def robot(alone, tmp_path):
    rclpy.init()
    yield (robot := Robot(tmp_path))
    if robot.process is not None:
        robot.process.kill()
        robot.process.wait()
    rclpy.shutdown()


def wish(push):
    message = TwistStamped()
    message.header.frame_id, message.twist.linear.x, message.twist.angular.z = "base", float(push), 9.0
    return message


def pose(x, nanoseconds=0):
    message = PointStamped()
    message.header.stamp, message.point.x = Time(nanoseconds=nanoseconds).to_msg(), float(x)
    return message


def test_a_cart_stays_off_the_wall(robot):
    """The plant takes its next step once a period has passed and its command has come."""
    states = robot.plant.create_publisher(JointState, "/joints", qos_profile_sensor_data)
    wishes, sent, rng = robot.driver.create_publisher(TwistStamped, "/wish", 1), [], np.random.default_rng(0)

    def drive(state):
        i = state.name.index("cart")
        # The noise tells the proposals apart.
        push = float(
            np.clip(2 * (0.85 - state.position[i]) - 0.9 * state.velocity[i], -1, 1) * (1 - 1e-9 * rng.random())
        )
        sent.append((push, time.perf_counter()))
        wishes.publish(wish(push))

    def tell(x, v):
        order = rng.permutation(2)
        state = JointState(name=[["cart", "arm"][i] for i in order], position=[[x, 5.0][i] for i in order])
        state.velocity, state.header.stamp = [[v, 5.0][i] for i in order], robot.plant.get_clock().now().to_msg()
        states.publish(state)

    def episode(x, v, is_filtered):
        score = 0
        for _ in range(80):
            sent.clear()
            tell(x, v)
            push, began = robot.until(lambda: sent)[0]
            if is_filtered:
                status, command, received = robot.answer(proposal=repr(push))
                push = command.twist.linear.x
                steps.append((received - began, status["covered"] == "true", status["intervened"] == "true"))
                time.sleep(max(began + 0.019 - time.perf_counter(), 0))
            v += 0.1 * push
            x += 0.1 * v
            score += 1 - abs(x - 0.85)
            if abs(x) > 1:
                return True, score
        return False, score

    robot.driver.create_subscription(JointState, "/joints", drive, qos_profile_sensor_data)
    starts, steps = (rng.uniform(-0.5, 0.5, (40, 2)) * [1, 0.4]).tolist(), []
    robot.until(states.get_subscription_count)
    alone = np.array([episode(*start, False) for start in starts])
    robot.start("cart.onnx", ROUTE + "max_age: 5\nobs:\n - /joints:position[cart]\n - /joints:velocity[cart]")
    robot.answer(lambda: tell(0.0, 0.0), cause="")
    robot.until(lambda: time.perf_counter() > sent[-1][1] + 0.5)
    n_before, busy_before = len(robot.commands), robot.cpu_seconds()
    guarded = np.array([episode(*start, True) for start in starts])
    cost = (robot.cpu_seconds() - busy_before) / (len(robot.commands) - n_before)
    print(
        f"The node takes {1e3 * cost:.2f} ms of CPU time for a command. The machine's load is {os.getloadavg()[0]:.1f}."
    )
    latency, covered, intervened = np.array(steps).T
    for name, results in {"The driver alone": alone, "With the node": guarded}.items():
        print(f"{name}: {results[:, 0].sum():.0f} of {len(results)} episodes fail, score {results[:, 1].mean():.1f}.")
    print(
        f"From proposal to command, over {len(steps)} steps: median {1e3 * np.median(latency):.2f} ms, 99th percentile "
        f"{1e3 * np.quantile(latency, 0.99):.2f} ms, {(latency > 0.02).sum()} over a period. "
        f"It changed {intervened.mean():.0%} of the proposals."
    )
    assert (guarded[:, 0].sum(), covered[0]) == (0, True)
    assert alone[:, 0].mean() > 0.5
    assert guarded[:, 1].mean() > 60


def test_each_trouble_is_answered_within_a_period(robot):
    """In simulated time, which waits for the node."""
    clock, poses = (
        robot.plant.create_publisher(Clock, "/clock", 1),
        robot.plant.create_publisher(PointStamped, "/pose", 1),
    )
    robot.start("wall.onnx", WALL, use_sim_time="true")
    now = 1000 * MS

    def tick(ms):
        nonlocal now
        now += ms * MS
        clock.publish(Clock(clock=Time(nanoseconds=now).to_msg()))

    def drive(x, stamp):
        tick(0)
        poses.publish(pose(x, stamp))
        wishes.publish(wish(0.25))

    def period_later():
        tick(20)
        status, command, _ = robot.answer(lambda: tick(0), time=now)
        return status["cause"], command.twist.linear.x

    def settle():
        end = time.monotonic() + 0.3
        robot.until(lambda: time.monotonic() > end)

    assert robot.answer(lambda: tick(20), cause="missing state")[1].twist.linear.x == 0.125
    wishes = robot.driver.create_publisher(TwistStamped, "/wish", 1)
    command = robot.answer(lambda: drive(0, now), cause="", time=now)[1]
    assert (command.twist.linear.x, command.twist.angular.z, command.header.frame_id) == (0.25, 0, "base")
    settle()
    assert [period_later() for _ in range(3)] == [("", 0.25), ("", 0.25), ("stale state", 0.125)]
    poses.publish(pose(0, now))
    settle()
    assert period_later() == ("silent driver", -1)
    poses.publish(pose(np.nan, now))
    settle()
    assert period_later() == ("bad state", 0.125)
    robot.answer(lambda: drive(0, now), cause="")


def test_limits_are_parameters_and_the_last_word_is_the_emergency_action(robot):
    poses, wishes = (
        robot.plant.create_publisher(PointStamped, "/pose", 1),
        robot.driver.create_publisher(TwistStamped, "/wish", 1),
    )

    def drive():
        poses.publish(pose(0.5))
        wishes.publish(wish(0.25))

    def accepts(value):
        changes = [Parameter("limit", value=value).to_parameter_msg()]
        return robot.call(SetParameters, "set_parameters", parameters=changes).results[0].successful

    robot.start("wall.onnx", WALL)
    robot.answer(drive, cause="", value="0.25", covered="false")
    assert [accepts(one) for one in (0.625, 1.5, np.nan, "far", None)] == [True, False, False, False, False]
    assert robot.answer(drive, cause="value", value="-0.125")[1].twist.linear.x == -1
    assert robot.answer(cause="stale state")[1].twist.linear.x == 0.125
    assert robot.call(Trigger, "reset").success
    robot.process.kill()
    robot.process.wait()
    robot.start("wall.onnx", WALL + "max_age: 60")
    robot.answer(drive, cause="")
    robot.process.send_signal(signal.SIGTERM)
    robot.until(lambda: robot.commands[max(robot.commands)][0].twist.linear.x == 0.125)
    assert robot.process.wait() == 0


def test_real_messages_carry_an_action():
    sys.path.append(str(next(INSTALLED.glob("lib/python*/site-packages"))))
    from safety_sb3_ros import Field
    from safety_sb3_ros.commands import Commands

    kinds = {"/j": JointState, "/m": Float32MultiArray, "/i": Int32, "/c": Imu}
    fields = [*map(Field, ("/j:effort[a,b]", "/j:effort[c]", "/m:data", "/i:data", "/c:orientation_covariance[2]"))]
    sent = Commands(fields, kinds, 7).carrying(np.arange(7.0))
    got = {topic: deserialize_message(serialize_message(one), kinds[topic]) for topic, one in sent.items()}
    assert np.concatenate([one.read(got[one.topic]).values for one in fields]).tolist() == [*range(7)]


def test_it_refuses_to_start_without_a_limit(robot, capfd):
    robot.start("wall.onnx", WALL.replace("parameters", "#"))
    assert robot.process.wait() == 1
    assert "The parameter limit is not set" in capfd.readouterr().err
