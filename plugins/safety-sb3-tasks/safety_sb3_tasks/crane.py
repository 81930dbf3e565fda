"""An overhead crane that must bring a swinging load to rest."""

import math
from dataclasses import dataclass
from numbers import Real
from typing import Any

import numpy as np

import safety_sb3 as s3

GRAVITY = 9.81
_SWING, _OFFSET, _SPEED = math.radians(1), 0.1, 0.05
"""The target's limits."""


@dataclass(frozen=True)
class Crane(s3.envs.System):
    """A trolley on a rail carries a load on a wire. It must damp the swing and stop in the middle.

    The state and the observation are the trolley's position and speed, and the wire's angle and its rate. The control
    is the trolley's acceleration. `g` is the distance to the rail's nearer end. The target is a swing amplitude under
    1°, a position within 0.1 m and a speed under 0.05 m/s; `l` is the smallest of the three shares that are left,
    times 0.1.

    An episode starts with the trolley at rest in the middle, and the load passing under it.
    `reset(options={"load_speed": v})` chooses the load's speed, and `reset(options={"state": s})` any state.

    Args:
        rail: The rail's ends are at plus and minus this, in metres.
        wire: The wire's length.
        quality: The pendulum's quality factor.
        max_acceleration: The bound on the control.
        load_speed: Starts have a load speed within plus and minus this.
        dt: The time step, which is integrated by RK4 in substeps of at most 0.25 s.
    """

    rail: float = 2.0
    wire: float = 10.0
    quality: float = 50.0
    max_acceleration: float = 0.1
    load_speed: float = 1.0
    dt: float = 1.0

    disturbance = 0.0
    state_dim = obs_dim = 4

    @property
    def control_bound(self) -> float:
        return self.max_acceleration

    def start(self, uniform: Any) -> Any:
        rate = self.load_speed / self.wire * (2 * uniform[..., 3] - 1)
        return self.namespace(uniform).stack([0 * rate, 0 * rate, 0 * rate, rate], -1)

    def start_from(self, options: dict[str, Any]) -> Any:
        if set(options) == {"state"}:
            return options["state"]
        speed = options.get("load_speed")
        if len(options) > 1 or not isinstance(speed, Real) or not math.isfinite(speed):
            raise s3.ContractError(f"reset got options={options}. Pass 'load_speed', a number in m/s, or 'state'.")
        return [0.0, 0.0, 0.0, float(speed) / self.wire]

    def step(self, state: Any, control: Any, disturbance: Any = 0.0) -> Any:
        xp, damping = self.namespace(state), math.sqrt(GRAVITY / self.wire) / self.quality

        def slope(now: Any) -> Any:
            angle, rate = now[..., 2], now[..., 3]
            swing = -(GRAVITY * xp.sin(angle) + control * xp.cos(angle)) / self.wire - damping * rate
            return xp.stack([now[..., 1], control + 0 * rate, rate, swing], -1)

        substeps = math.ceil(self.dt / 0.25)
        for _ in range(substeps):
            state = self.runge_kutta(slope, state, self.dt / substeps)
        return state

    def amplitude(self, state: Any) -> Any:
        """The angle that the load would swing out to under a resting trolley, without damping.

        Args:
            state: One state or a batch.
        """
        xp = self.namespace(state)
        # Its energy, in half angles, which keep their digits for a small swing.
        half = xp.hypot(xp.sin(state[..., 2] / 2), state[..., 3] * math.sqrt(self.wire / GRAVITY) / 2)
        return 2 * xp.arcsin(half.clip(0, 1))

    def g(self, state: Any) -> Any:
        return self.rail - abs(state[..., 0])

    def l(self, state: Any) -> Any:  # noqa: E743
        trolley = s3.maximum(abs(state[..., 0]) / _OFFSET, abs(state[..., 1]) / _SPEED)
        return 0.1 * (1 - s3.maximum(trolley, self.amplitude(state) / _SWING))

    def draw(self, state: np.ndarray, ax: Any) -> None:
        x, _, angle, _ = state
        load = x + self.wire * math.sin(angle), -self.wire * math.cos(angle)
        ax.plot([-self.rail, self.rail], [0, 0], "|-", color="#8c8c8c", linewidth=3, markersize=14)
        ax.plot([x, load[0]], [0, load[1]], color="black", linewidth=1)
        ax.plot(x, 0, "s", color="#2166ac", markersize=12)
        ax.plot(*load, "o", color="#1a9850" if self.l(state) >= 0 else "#ff7f00", markersize=14)
        half_width = max(1.2 * self.rail, 0.6 * self.wire)
        ax.set(xlim=(-half_width, half_width), ylim=(-1.1 * self.wire, 0.1 * self.wire), aspect="equal")
        ax.set_title(f"swing {math.degrees(self.amplitude(state)):.1f}°")


def make(discrete: bool = False, render_mode: str | None = None, **parameters: Any) -> Any:
    """`safety_sb3/Crane-v0`.

    Args:
        discrete: Three actions (full acceleration to the left, none, to the right) in place of a Box.
        render_mode: `"rgb_array"` or None.
        parameters: Those of `Crane`.
    """
    return Crane(**parameters).as_env(discrete, render_mode)


def make_tensors(num_envs: int, device: Any, max_episode_steps: int, discrete: bool = False, **parameters: Any) -> Any:
    """Its tensor form.

    Args:
        num_envs: The number of copies.
        device: Where they run.
        max_episode_steps: The time limit.
        discrete: As in `make`.
        parameters: Those of `Crane`.
    """
    return Crane(**parameters).as_tensor_env(num_envs, device, max_episode_steps, discrete)
