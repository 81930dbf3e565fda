"""The ROS 2 node."""

import importlib
import math
import signal
import sys
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import rclpy
from diagnostic_msgs.msg import DiagnosticArray, DiagnosticStatus, KeyValue
from rcl_interfaces.msg import ParameterDescriptor, SetParametersResult
from rclpy.clock import Clock, ClockType
from rclpy.duration import Duration
from rclpy.executors import SingleThreadedExecutor
from rclpy.node import Node
from rclpy.qos import DurabilityPolicy, QoSProfile, ReliabilityPolicy
from rclpy.signals import SignalHandlerOptions
from std_srvs.srv import Trigger

from safety_sb3_ros.commands import Commands
from safety_sb3_ros.errors import SetupError
from safety_sb3_ros.graph import Graph
from safety_sb3_ros.guard import Guard, Status
from safety_sb3_ros.topics import Topics


class FilterNode(Node):
    """Its parameters `filter` and `topics` name the two files."""

    def __init__(self) -> None:
        super().__init__("safety_filter")
        files = [
            self.declare_parameter(name, "", ParameterDescriptor(read_only=True)).value for name in ("filter", "topics")
        ]
        if not all(files):
            raise SetupError("Name both files: --ros-args -p filter:=shield.onnx -p topics:=robot.yaml")
        self._topics, self._graph = Topics.load(Path(files[1]).expanduser()), Graph(Path(files[0]).expanduser())
        self._guard = Guard(self._graph, self._topics)
        self._declare_limits()
        self._kinds: dict[str, Any] = {}
        self._outputs: dict[str, Any] = {}
        self._commands: Commands | None = None
        self._said = ""
        # The state's first, since subscriptions that are ready together are served in their order.
        self._unheard = list(dict.fromkeys(one.topic for one in (*self._topics.obs, *self._topics.action)))
        self._status = self.create_publisher(DiagnosticArray, "~/status", 10)
        self.create_service(Trigger, "~/reset", self._reset)
        # The system's time may be set back, which would stall a timer on it.
        steady = Clock(clock_type=ClockType.STEADY_TIME)
        clock = self.get_clock() if self.get_parameter("use_sim_time").value else steady
        self._timer = self.create_timer(1 / self._topics.rate, self._step, clock=clock)
        self._search = self.create_timer(0.05, self._connect, clock=steady)

    def _declare_limits(self) -> None:
        for name in self._graph.parameters:
            if self.has_parameter(name):
                raise SetupError(f"The filter's parameter {name} has the name of one of the node's. Rename it.")
            described = ParameterDescriptor(description="A run-time parameter of the filter", dynamic_typing=True)
            value = self.declare_parameter(name, self._topics.parameters.get(name), described).value
            if refusal := self._guard.refusal(name, value):
                raise SetupError(f"{refusal} Its first value goes under `parameters` in the topics' file.")
        self.add_on_set_parameters_callback(self._check)

    def _check(self, changed: list[Any]) -> SetParametersResult:
        reason = "".join(
            self._guard.refusal(one.name, one.value) for one in changed if one.name in self._graph.parameters
        )
        return SetParametersResult(successful=not reason, reason=reason)

    def _connect(self) -> None:
        """A topic's type is that of whoever is at its other end, so each is joined once they are there."""
        for topic in [*self._unheard]:
            if ends := self.get_publishers_info_by_topic(topic):
                qos = QoSProfile(depth=10, reliability=ReliabilityPolicy.BEST_EFFORT)
                is_kept = all(one.qos_profile.durability == DurabilityPolicy.TRANSIENT_LOCAL for one in ends)
                if is_kept and self._topics.max_age.get(topic) == math.inf:
                    qos = QoSProfile(depth=10, durability=DurabilityPolicy.TRANSIENT_LOCAL)
                self.create_subscription(_kind(ends), topic, partial(self._hear, topic), qos)
                self._unheard.remove(topic)
        for topic, output in self._topics.output.items():
            ends = self.get_publishers_info_by_topic(topic) or self.get_subscriptions_info_by_topic(output)
            if ends and topic not in self._kinds:
                self._kinds[topic] = _kind(ends)
                self._outputs[topic] = self.create_publisher(self._kinds[topic], output, 1)
        if self._commands is None and len(self._kinds) == len(self._topics.output):
            self._commands = Commands(self._topics.action, self._kinds, self._graph.n_action)
        if self._commands is not None and not self._unheard:
            self._search.cancel()

    def _hear(self, topic: str, message: Any) -> None:
        if self._guard.hear(topic, message, self.get_clock().now().nanoseconds):
            self._timer.reset()
            self._step()

    def _step(self) -> None:
        now = self.get_clock().now()
        status = self._guard.step(
            now.nanoseconds, {name: self.get_parameter(name).value for name in self._graph.parameters}
        )
        self._send(status.action, stamp := now.to_msg())
        (report := DiagnosticArray(status=[_described(status, self.get_name())])).header.stamp = stamp
        self._status.publish(report)
        if status.detail and status.detail != self._said:
            self.get_logger().warning(f"{status.cause}: {status.detail}", throttle_duration_sec=1.0)
        self._said = status.detail

    def _send(self, action: np.ndarray, stamp: Any) -> None:
        for topic, message in self._commands.carrying(action).items() if self._commands else ():
            if hasattr(message, "header"):
                message.header.stamp, message.header.frame_id = stamp, self._guard.frame(topic)
            self._outputs[topic].publish(message)

    def _reset(self, _: Any, response: Any) -> Any:
        self._guard.reset()
        response.success = True
        return response

    def halt(self) -> None:
        """Send the emergency action, so that the machine is not left with a command that no one watches."""
        self._send(self._guard.emergency_action, self.get_clock().now().to_msg())
        for output in self._outputs.values():
            output.wait_for_all_acked(Duration(seconds=1))


def _kind(ends: list[Any]) -> Any:
    package, _, name = ends[0].topic_type.rpartition("/")
    try:
        return getattr(importlib.import_module(package.replace("/", ".")), name)
    except (ImportError, AttributeError) as error:
        raise SetupError(f"{ends[0].topic_type} is not installed here. Source the workspace that has it.") from error


def _described(status: Status, name: str) -> DiagnosticStatus:
    entries = {
        "value": repr(status.value),
        "intervened": str(bool(status.cause)).lower(),
        "cause": status.cause,
        "covered": "unknown" if status.covered is None else str(status.covered).lower(),
        "proposal": " ".join(map(repr, status.proposal.tolist())),
    }
    level = DiagnosticStatus.ERROR if status.detail else DiagnosticStatus.WARN if status.cause else DiagnosticStatus.OK
    values = [KeyValue(key=key, value=text) for key, text in entries.items()]
    return DiagnosticStatus(level=level, name=name, message=status.detail or status.cause, values=values)


def main() -> None:
    """Run the node until it is interrupted or fails, and then send the emergency action."""
    # rclpy's own handlers would close the context before that can be sent.
    rclpy.init(signal_handler_options=SignalHandlerOptions.NO)
    signals: list[int] = []
    try:
        node, executor = FilterNode(), SingleThreadedExecutor()
        for number in (signal.SIGINT, signal.SIGTERM):
            signal.signal(number, lambda number, _: signals.append(number))
        executor.add_node(node)
        try:
            while not signals:
                executor.spin_once(timeout_sec=0.1)
        finally:
            node.halt()
    except (SetupError, OSError) as error:
        sys.exit(f"Error: {error}")
    finally:
        rclpy.try_shutdown()


if __name__ == "__main__":
    main()
