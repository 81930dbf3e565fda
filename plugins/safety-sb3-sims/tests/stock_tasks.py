"""A stock task of each simulator, in which a pole must stay near upright, or robots near the middle."""

import os
from dataclasses import dataclass
from importlib import import_module
from unittest.mock import patch

import gymnasium as gym
import pytest
import torch

import safety_sb3_sims as sims


def needs(package):
    """`make test-sims` installs them all, so there a missing one is a failure."""
    return import_module(package) if os.environ.get("SAFETY_SB3_ALL_SIMS") else pytest.importorskip(package)


@dataclass
class Task:
    bare: object
    """From the number of copies to the simulator."""
    adapt: object
    """From the simulator, the number of copies and keywords to the env."""
    margin: object
    """Of the observation. The adapter's own reads the simulator, where that tells the same."""
    limit: int
    """About as long as random actions take to fail."""
    most_envs: int = 64

    def env(self, n, **settings):
        n = min(n, self.most_envs)
        return self.adapt(self.bare(n), n, **{"max_episode_steps": self.limit} | settings)


def envpool(n):
    return needs("envpool").make_gymnasium("InvertedPendulum-v5", num_envs=n, num_threads=1)


def vmas(n):
    return needs("vmas").make_env("navigation", n, n_agents=2, collisions=False, max_steps=100)


def fence(index):
    return lambda env: 1.05 - env.agents[index].state.pos.abs().amax(1)


def brax(_n):
    needs("brax")
    return import_module("brax.envs").get_environment("inverted_pendulum")


def playground(_n, **config):
    return needs("mujoco_playground").registry.load("CartpoleBalance", config_overrides={"impl": "jax"} | config)


def mjlab(n, name="Mjlab-Cartpole-Balance"):
    needs("mjlab")
    cfg = import_module("mjlab.tasks.registry").load_env_cfg(name)
    cfg.scene.num_envs = n
    return import_module("mjlab.envs").ManagerBasedRlEnv(cfg, "cpu")


def managed(adapter):
    def upright(env):
        return 0.1 - env.scene["cartpole"].data.joint_pos[:, 1].abs()

    return lambda env, _n, **more: adapter(env, upright, of="simulator", **{"action_bound": 1.0} | more)


def maniskill(_n):
    """Its tasks make materials and shapes to draw even when nothing is drawn, and that alone needs a GPU."""
    needs("mani_skill")
    with (
        patch("sapien.render.RenderMaterial"),
        patch("sapien.ActorBuilder.add_box_visual"),
        patch("sapien.ActorBuilder.add_capsule_visual"),
        patch("mani_skill.utils.building._mjcf_loader.RenderMaterial"),
        patch("mani_skill.utils.building._mjcf_loader.RenderTexture2D"),
    ):
        return gym.make("MS-CartpoleBalance-v1", num_envs=1, obs_mode="state", render_backend="none")


def tilted(most, sine, cosine):
    return most - torch.atan2(sine, cosine).abs()


POLE = {"left": lambda obs: 0.15 + obs[:, 1], "right": lambda obs: 0.15 - obs[:, 1]}
TASKS = {
    "envpool": Task(
        envpool, lambda pool, _n, **more: sims.from_envpool(pool, POLE, **more), lambda obs: 0.15 - obs[:, 1].abs(), 5
    ),
    "vmas": Task(
        vmas,
        lambda env, _n, **more: sims.from_vmas(env, {"first": fence(0), "second": fence(1)}, of="simulator", **more),
        lambda obs: 1.05 - obs[:, [0, 1, 6, 7]].abs().amax(1),
        15,
    ),
    "brax": Task(
        brax,
        lambda env, n, **more: sims.from_brax(
            env, n, lambda s: 0.15 - abs(s.pipeline_state.q[:, 1]), of="simulator", **more
        ),
        lambda obs: 0.15 - obs[:, 1].abs(),
        5,
    ),
    "playground": Task(
        playground,
        lambda env, n, **more: sims.from_playground(
            env, n, lambda s: 0.1 - abs(s.data.xmat[:, 2, 0, 2]), of="simulator", **more
        ),
        lambda obs: 0.1 - obs[:, 2].abs(),
        40,
    ),
    "mjlab": Task(mjlab, managed(sims.from_mjlab), lambda obs: tilted(0.1, *obs["critic"][:, [2, 1]].T), 6),
    "isaac interface": Task(
        mjlab, managed(sims.from_isaac_lab), lambda obs: tilted(0.1, *obs["critic"][:, [2, 1]].T), 6
    ),
    "maniskill": Task(
        maniskill,
        lambda env, _n, **more: sims.from_maniskill(
            env, lambda env: 0.1 - env.agent.robot.qpos[:, 1].abs(), of="simulator", **more
        ),
        lambda obs: 0.1 - obs[:, 1].abs(),
        3,
        most_envs=1,
    ),
}
