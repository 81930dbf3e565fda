"""A cart whose front wall is a parameter, and its closed form as a controller."""

import torch
from gymnasium import spaces

import safety_sb3 as s3
from tests.toys import CART

RANGE = 0.4, 0.9
LIMITS = {"front": lambda obs, wall: wall - obs[..., 0], "back": lambda obs: 1 + obs[..., 0]}


def track(n=None, wall=RANGE):
    """A tensor env, or without `n` a Gymnasium one."""
    env = s3.with_starts(CART if n is None else s3.make_tensor_env(CART, n), spaces.Box(-0.3, 0.3, (2,)))
    return s3.with_margins(env, LIMITS, parameters={"wall": wall})


def full_throttle(obs):
    assert obs.shape[1] == 2
    return obs[:, :1] * 0 + 1


class Braking(s3.Controller):
    """Its value is the room that full braking leaves before the front wall."""

    def __init__(self):
        super().__init__(track().observation_space, spaces.Box(-1, 1, (1,)))

    def control(self, obs):
        return -torch.ones_like(obs[:, :1])

    def value(self, obs):
        return obs[:, 2] - obs[:, 0] - obs[:, 1].clamp(min=0) ** 2 / 2

    def q(self, obs, control):
        speed = obs[:, 1] + 0.05 * control[:, 0]
        return self.value(torch.stack([obs[:, 0] + 0.025 * (obs[:, 1] + speed), speed, obs[:, 2]], 1))


def drive(shield, walls, state=None, steps=100):
    """The states of carts at full throttle, from rest in the middle, and the cause of each decision."""
    cart, held, path, causes = s3.envs.DoubleIntegrator(), shield.initial_state(len(walls)), [], []
    state = torch.zeros(len(walls), 2).numpy() if state is None else state
    for _ in range(steps):
        decision, held = shield.step(held, state, full_throttle(state), wall=walls)
        path.append(state := cart.step(state, decision.action[:, 0]))
        causes.append(decision.cause)
    return path, causes
