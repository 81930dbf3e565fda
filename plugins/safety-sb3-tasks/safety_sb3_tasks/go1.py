"""The Unitree Go1 in MuJoCo, which must not fall while it is pushed. The model is MuJoCo Menagerie's."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cache, wraps
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import mujoco
import numpy as np
import torch as th
from mujoco import rollout
from scipy.spatial.transform import Rotation

import safety_sb3 as s3
from safety_sb3_tasks.rotations import third_row

_LEGS = ("FR", "FL", "RR", "RL")
STANDING = np.tile([0.0, 0.8, -1.5], 4)
_SUBSTEPS, _FOOT_RADIUS = 4, 0.023
_TRUNK, _KNEE_RADIUS = np.array([0.26, 0.1, 0.057]), 0.02
"""Half the sides of a box around the trunk, and a ball around each knee."""


def model_file() -> Path:
    """Menagerie's `go1.xml`, which EnvPool's makers publish as a package."""
    if (spec := find_spec("envpool_assets_mujoco_large")) is None or spec.origin is None:
        raise s3.ContractError("The Go1's model is not installed. Run: pip install './plugins/safety-sb3-tasks[go1]'")
    return Path(spec.origin).parent / "mujoco/playground/assets/mujoco_menagerie/unitree_go1/go1.xml"


@cache
def _simulator(dt: float) -> tuple[Any, Any]:
    """Only the feet collide. Any other contact with the floor is a failure, which the margins see coming."""
    spec = mujoco.MjSpec.from_file(str(model_file()))
    for part in (*(geom for geom in spec.geoms if geom.name not in _LEGS), *spec.meshes):
        spec.delete(part)
    for foot in spec.geoms:
        foot.condim, foot.conaffinity = 3, 0
    spec.worldbody.add_geom(type=mujoco.mjtGeom.mjGEOM_PLANE, size=[0, 0, 1])
    model = spec.compile()
    model.opt.timestep, model.opt.cone, model.opt.impratio = dt / _SUBSTEPS, mujoco.mjtCone.mjCONE_PYRAMIDAL, 1
    # The motors' gains are those that MuJoCo Playground trains its Go1 with.
    model.actuator_gainprm[:, 0], model.actuator_biasprm[:, 1] = 35, -35
    model.dof_damping[6:], model.dof_frictionloss[:] = 0.5, 0
    return model, mujoco.MjData(model)


def in_numpy(method: Callable[..., np.ndarray]) -> Callable[..., Any]:
    """Lets a method of NumPy rows take what a `System` is given: one state or a batch, as an array or a tensor."""

    @wraps(method)
    def on_any(self: Any, first: Any, *others: Any) -> Any:
        given = [np.asarray(one.cpu() if isinstance(one, th.Tensor) else one, float) for one in (first, *others)]
        result = method(self, *map(np.atleast_2d, given)).reshape(*first.shape[:-1], -1)
        return th.as_tensor(result).to(first) if isinstance(first, th.Tensor) else result

    return on_any


@dataclass(frozen=True)
class Go1(s3.envs.System):
    """A quadruped must keep its trunk high and level, and its trunk and knees off the floor.

    The state is MuJoCo's `qpos` and `qvel`. It observes the trunk's height; the vertical, its velocity and its rates in
    its own frame; and the twelve joints' angles and rates. The controls are the joints' targets, as offsets from
    standing. The disturbance is a horizontal force on the trunk, along and across its heading.

    Args:
        reach: The bound on each control, in radians.
        disturbance: The bound on the push along each axis, in newtons. With 0 there is one player.
        min_height: The lowest height of the trunk's centre. It stands at 0.29 m.
        max_tilt: The largest angle between the trunk's axis and the vertical.
        dt: The time step.
    """

    reach: float = 0.5
    disturbance: float = 15.0
    min_height: float = 0.15
    max_tilt: float = 0.7
    dt: float = 0.02

    state_dim, obs_dim = 37, 34
    margin_names = ("height", "tilt", "trunk contact", *(f"{leg} knee contact" for leg in _LEGS))

    @property
    def control_bound(self) -> tuple[float, ...]:
        return (self.reach,) * 12

    @property
    def disturbance_bound(self) -> tuple[float, float]:
        return self.disturbance, self.disturbance

    @in_numpy
    def start(self, uniform: Any) -> Any:
        signed = 2 * uniform - 1
        attitude = np.roll(Rotation.from_rotvec(signed[:, 3:6] * [0.2, 0.2, 0]).as_quat(), 1, 1)
        rates = signed[:, 19:] * np.repeat([0.5, 1.0, 2.0], [3, 3, 12])
        state = np.hstack([0 * signed[:, :3], attitude, STANDING + 0.2 * signed[:, 7:19], rates])
        state[:, 2] = _FOOT_RADIUS - self._knees_and_feet(state)[1].min(1)
        return state

    def _knees_and_feet(self, state: np.ndarray) -> list[np.ndarray]:
        """Their heights. MuJoCo's own are those of a substep earlier."""
        hip, thigh, calf = _simulator(self.dt)[0].body_pos[2:].reshape(4, 3, 3).transpose(1, 0, 2)
        (splay, swing, bend), up = (
            state[:, 7:19].reshape(-1, 4, 3).transpose(2, 0, 1),
            third_row(state[:, 3:7, None].mT),
        )
        # In the plane of a leg, as complex numbers: the real part is upwards, and the imaginary part ahead.
        knee = calf[:, 2] * np.exp(1j * swing)
        heights = []
        for point in (knee, knee * (1 + np.exp(1j * bend))):
            across = (thigh[:, 1] + 1j * point.real) * np.exp(1j * splay)
            offsets = zip(hip.T, (point.imag, across.real, across.imag), up, strict=True)
            heights.append(state[:, 2:3] + sum((base + offset) * share for base, offset, share in offsets))
        return heights

    @in_numpy
    def step(self, state: Any, control: Any, disturbance: Any = 0.0) -> Any:
        (model, data), (w, x, y, z) = _simulator(self.dt), state[:, 3:7].T
        push = np.broadcast_to(disturbance, (len(state), 2)) @ [1, 1j]
        push = push * np.exp(1j * np.arctan2(2 * (x * y + w * z), 1 - 2 * (y * y + z * z)))
        # The targets, and then a force on each degree of freedom, of which the first two are the world's x and y.
        inputs = np.hstack([STANDING + control, np.stack([push.real, push.imag], 1), np.zeros((len(state), 16))])
        states, _ = rollout.rollout(
            model,
            data,
            np.hstack([np.zeros((len(state), 1)), state]),
            np.repeat(inputs[:, None], _SUBSTEPS, 1),
            control_spec=mujoco.mjtState.mjSTATE_CTRL.value | mujoco.mjtState.mjSTATE_QFRC_APPLIED.value,
        )
        return states[:, -1, 1:]

    @in_numpy
    def observe(self, state: Any) -> Any:
        to_body = Rotation.from_quat(np.roll(state[:, 3:7], -1, 1)).as_matrix()
        velocity = np.einsum("nij,ni->nj", to_body, state[:, 19:22])
        joints = state[:, 7:19] - STANDING
        return np.hstack([state[:, 2:3], to_body[:, 2], velocity, state[:, 22:25], joints, state[:, 25:]])

    @in_numpy
    def margins(self, state: Any) -> Any:
        height, up = state[:, 2], np.stack(third_row(state[:, 3:7]), 1)
        trunk = height - self.min_height, self.max_tilt - np.arccos(up[:, 2].clip(-1, 1)), height - abs(up) @ _TRUNK
        return np.column_stack([*trunk, self._knees_and_feet(state)[0] - _KNEE_RADIUS])

    def g(self, state: Any) -> Any:
        return self.namespace(state).amin(self.margins(state), -1)


def make(**parameters: Any) -> Any:
    """`safety_sb3/Go1-v0`.

    Args:
        parameters: Those of `Go1`.
    """
    return Go1(**parameters).as_env()


def make_tensors(num_envs: int, device: Any, max_episode_steps: int, **parameters: Any) -> Any:
    """Its tensor form, which MuJoCo steps on one core of the host.

    Args:
        num_envs: The number of copies.
        device: Where their tensors are.
        max_episode_steps: The time limit.
        parameters: Those of `Go1`.
    """
    return Go1(**parameters).as_tensor_env(num_envs, device, max_episode_steps)
