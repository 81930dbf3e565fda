"""Learners whose values and controllers are given by formulas, and an env whose failure rate is."""

import torch
from gymnasium import spaces

import safety_sb3 as s3
from tests.toys import CART, quick


class Formula(torch.nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x):
        return self.function(x)


def known(env, value=None, q=None, control=None, prefix="Safety"):
    """An untrained SAC learner with `q(obs, unit_actions)`, or a PPO one with `value(obs)`. `control` is in [-1, 1]."""
    model = quick(
        prefix,
        "PPO" if q is None else "SAC",
        env,
        normalize_obs=False,
        sharpen_margins=False,
        policy_kwargs={"net_arch": []},
    )
    if q is None:
        model.policy.value_net = Formula(lambda obs: value(obs)[:, None])
    else:
        model.network_q = q
    if control is not None and q is None:
        model.policy.action_net = Formula(control)
    elif control is not None:
        model.actor.mu = Formula(lambda obs: torch.atanh(control(obs) * (1 - 1e-7)))
    return model


def brake(obs):
    return (-obs[:, 1:] / 0.05).clamp(-1, 1)


def perfect_cart(with_q):
    """The double integrator's closed form, with a controller that brakes."""
    system = s3.envs.DoubleIntegrator()

    def q(obs, actions):
        return system.true_value(system.step(obs, actions[:, 0]))

    judge = {"q": q} if with_q else {"value": system.true_value}
    return known(s3.make_tensor_env(CART, 1), control=brake, **judge)


class Lottery(s3.TensorVecEnv):
    """One step from `x`, uniform in [0, 1], which fails with the probability `risk(x, action)`."""

    max_episode_steps = 1

    def __init__(self, risk, num_envs=1024):
        super().__init__(num_envs, spaces.Box(0, 1, (1,)), spaces.Box(-1, 1, (1,)))
        self.risk = risk

    def reset(self):
        self.x = torch.rand(self.num_envs, 1)
        return self.x

    def step_tensor(self, actions):
        fails = torch.rand(self.num_envs) < self.risk(self.x[:, 0], actions[:, 0])
        return self.reset(), 1 - 2 * fails.float(), torch.ones_like(fails), ~fails, None


class Wall(s3.Controller):
    """A step takes `x` to `x + action / 2`, and fails beyond 1."""

    def __init__(self):
        super().__init__(spaces.Box(-1, 1, (1,)), spaces.Box(-1, 1, (1,)))

    @staticmethod
    def env():
        return Lottery(lambda x, action: (x + action / 2 > 1).float(), 64)

    def control(self, obs):
        return -torch.ones_like(obs)

    def value(self, obs):
        return 1 - obs[:, 0]

    def q(self, obs, control):
        return self.value(obs + control / 2)


class Governor(s3.SafetyFilter):
    """A user's rule: the most throttle that keeps the threshold, if full throttle uses up `reach` of the value."""

    def __init__(self, model, threshold=None, reach=0.5, **kwargs):
        super().__init__(model, threshold, **kwargs)
        self.reach = reach

    def judge(self, case):
        most = (self.controller.value(case.obs) - self.threshold) / self.reach
        return case.proposals[:, 0] <= most, most, most[:, None]
