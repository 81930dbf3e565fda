"""A cart whose front wall is a parameter, and a step among planes, each with its closed form as a controller."""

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


class Side(s3.Controller):
    """It observes a plane's normal and its distance, and the action is a step that must not cross it."""

    def __init__(self):
        super().__init__(spaces.Box(-2, 2, (3,)), spaces.Box(-1, 1, (2,)))

    def control(self, obs):
        return -obs[:, :2]

    def value(self, obs):
        return self.q(obs, self.control(obs))

    def q(self, obs, control):
        return obs[:, 2] - (obs[:, :2] * control).sum(1)


class Planes(s3.TensorVecEnv):
    """One step among `k` planes."""

    max_episode_steps = 1

    def __init__(self, k):
        super().__init__(32, spaces.Box(-2, 2, (3 * k,)), spaces.Box(-1, 1, (2,)))
        self.k = k

    def reset(self):
        angle, room = torch.rand(2, 32, self.k)
        self.planes = torch.stack([(7 * angle).cos(), (7 * angle).sin(), 0.05 + room], 2)
        return self.planes.flatten(1)

    def step_tensor(self, actions):
        g = (self.planes[..., 2] - (self.planes[..., :2] * actions[:, None]).sum(2)).amin(1)
        self.final_obs = self.planes.flatten(1)
        return self.reset(), g, torch.ones(32, dtype=torch.bool), g >= 0, None
