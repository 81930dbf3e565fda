"""The Go1 on the move: a scripted trot, and shoves that it does not see coming."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from safety_sb3_tasks.go1 import STANDING, Go1, in_numpy

_BODY, _SHOVES = Go1.state_dim, 8
_THIGH, _HEIGHT, _STRIDE, _LIFT, _BEHIND = 0.213, 0.34, 0.2, 0.08, 0.08
"""In metres. The calf is as long as the thigh. The feet tread behind the hips, or the soft joints let it sit down."""


@dataclass(frozen=True)
class WalkingGo1(Go1):
    """The same robot and limits. It is paid for the distance that it walks, and is shoved from any side.

    The state and the observation are `Go1`'s, followed by the gait's clock: the observation has its cosine and sine.
    The shoves' times and directions are drawn at the start, and are hidden.

    Args:
        shove: The force of a shove, in newtons. The robot weighs 125 N.
        shove_time: For how long it acts.
        interval: There is one shove in each interval, at a random moment of its second half.
        frequency: The gait's cycles in a second.
    """

    disturbance: float = 0.0
    shove: float = 100.0
    shove_time: float = 0.1
    interval: float = 2.0
    frequency: float = 3.0

    state_dim, obs_dim = _BODY + 1 + 2 * _SHOVES, Go1.obs_dim + 2
    may_be_zero = ("disturbance", "shove")

    @in_numpy
    def start(self, uniform: Any) -> Any:
        # It starts nearly at rest, with the clock at 0.
        body = super().start(0.5 + 0.2 * (uniform[:, :_BODY] - 0.5))
        return np.hstack([body, 0 * body[:, :1], uniform[:, _BODY + 1 :]])

    @in_numpy
    def step(self, state: Any, control: Any, disturbance: Any = 0.0) -> Any:
        n_past, time = np.divmod(state[:, _BODY] + self.dt / 2, self.interval)
        draws = state[:, _BODY + 1 :].reshape(-1, _SHOVES, 2)
        moment, direction = draws[np.arange(len(state)), n_past.astype(int) % _SHOVES].T
        since = time - (self.interval + moment * (self.interval - 2 * self.shove_time)) / 2
        force = self.shove * ((since >= 0) & (since < self.shove_time)) * np.exp(2j * np.pi * direction)
        body = super().step(state[:, :_BODY], control, np.stack([force.real, force.imag], 1) + disturbance)
        return np.hstack([body, state[:, _BODY, None] + self.dt, state[:, _BODY + 1 :]])

    @in_numpy
    def observe(self, state: Any) -> Any:
        phase = 2 * np.pi * self.frequency * state[:, _BODY]
        return np.column_stack([super().observe(state[:, :_BODY]), np.cos(phase), np.sin(phase)])

    def task_reward(self, state: Any) -> Any:
        return self.dt * super().observe(state[..., :_BODY])[..., 4]


def trot(obs: np.ndarray) -> np.ndarray:
    """A driver for `WalkingGo1`. Diagonal legs swing together by the clock, and it does nothing to keep its balance.

    Args:
        obs: A batch of observations.
    """
    phase = (obs[:, -2:-1] + 1j * obs[:, -1:]) * [1, -1, -1, 1]
    ahead, below = -_BEHIND - _STRIDE / 2 * phase.real, _HEIGHT - _LIFT * phase.imag.clip(0)
    bend = -2 * np.arccos(np.hypot(ahead, below) / (2 * _THIGH))
    swing = -np.arctan2(ahead, below) - bend / 2
    return np.stack([0 * bend, swing, bend], 2).reshape(len(obs), 12) - STANDING


def make(**parameters: Any) -> Any:
    """`safety_sb3/WalkingGo1-v0`.

    Args:
        parameters: Those of `WalkingGo1`.
    """
    return WalkingGo1(**parameters).as_env()


def make_tensors(num_envs: int, device: Any, max_episode_steps: int, **parameters: Any) -> Any:
    """Its tensor form, which MuJoCo steps on one core of the host.

    Args:
        num_envs: The number of copies.
        device: Where their tensors are.
        max_episode_steps: The time limit.
        parameters: Those of `WalkingGo1`.
    """
    return WalkingGo1(**parameters).as_tensor_env(num_envs, device, max_episode_steps)
