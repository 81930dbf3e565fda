"""The running hopper and the walking Go1, alone and behind the shipped filters, which `protect` made.

`SAFETY_SB3_BENCHMARKS=FOLDER python -m tests.benchmarks.legs NAME` makes the `runner` anew, or ships a robot's filter.
"""

import sys
import time
from functools import partial
from pathlib import Path

import gymnasium as gym
import numpy as np
import stable_baselines3 as sb3
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.vec_env import VecNormalize

import safety_sb3 as s3
import safety_sb3_tasks
from safety_sb3_sims import mujoco_dynamics
from safety_sb3_tasks.robots import HOPPER_LIMITS, runner
from safety_sb3_tasks.walking import trot
from tests.benchmarks import store
from tests.benchmarks.table import Table

TRAINED, UNSEEN = Path(safety_sb3_tasks.__file__).parent / "trained", 10_000
GO1 = "safety_sb3/WalkingGo1-v0"
ROBOTS = {
    "hopper": (partial(gym.make, "Hopper-v5"), runner, 0.008, 100),
    "walking-go1": (partial(gym.make, GO1), trot, 0.02, 500),
}
"""The env, the driver, the seconds of a step, and the episodes of the test."""


def train_runner():
    """Stock PPO, stopped as soon as it runs at 2 m/s for 3 s. It has not learned to stay up by then."""
    env, test = VecNormalize(make_vec_env("Hopper-v5", 16, 0)), gym.make("Hopper-v5")
    settings = {"n_steps": 128, "batch_size": 256, "learning_rate": 6e-4, "policy_kwargs": {"log_std_init": -0.7}}
    model, speed, steps = sb3.PPO("MlpPolicy", env, seed=0, **settings), 0, 0
    while speed < 2 or steps < 375:
        model.learn(20_000, reset_num_timesteps=False)
        obs, steps, is_over = test.reset(seed=0)[0], 0, False
        while not is_over:
            obs, _, *ends, info = test.step(model.predict(env.normalize_obs(obs), deterministic=True)[0])
            steps, is_over = steps + 1, any(ends)
        speed = info["x_position"] / (steps * test.unwrapped.dt)
        print(model.num_timesteps, steps, speed, flush=True)
    layers = [*model.policy.mlp_extractor.policy_net[::2], model.policy.action_net]
    arrays = [one.numpy(force=True) for layer in layers for one in (layer.weight.T, layer.bias)]
    np.savez(TRAINED / "hopper-runner.npz", env.obs_rms.mean, np.sqrt(env.obs_rms.var + env.epsilon), *arrays)


def ship(robot):
    asked = {"confidence": 0.99, "seed": 0, "folder": store.path_of(robot, "folder")}
    if robot == "hopper":
        shield = s3.protect("Hopper-v5", runner, HOPPER_LIMITS, epsilon=0.05, budget=1_020_000, **asked)
    else:
        shield = s3.protect(s3.make_tensor_env(GO1, 64), trot, epsilon=0.02, budget=2_000_000, **asked)
    print(shield.report)
    shield.save(TRAINED / f"{robot}.filter")


def looking_ahead(shield):
    dynamics = mujoco_dynamics(gym.make("Hopper-v5"), HOPPER_LIMITS)
    settings = {"clearance": 0.025, "commit": 7, "driver": runner, "stop_early": True}
    return s3.RolloutFilter(shield.controller, dynamics, 67, 0.64, **settings)


def episodes(robot, shield, n, seed, watch=lambda env: None):
    """For each, whether it fell, its distance and its steps. And the seconds of each of the filter's calls."""
    make, driver, *_ = ROBOTS[robot]
    envs, (fell, distance, steps), playing, seconds = [make() for _ in range(n)], np.zeros((3, n)), np.ones(n, bool), []
    obs = np.array([env.reset(seed=UNSEEN * (1 + seed) + i)[0] for i, env in enumerate(envs)])
    if shield is not None:
        shield.reset()
    while playing.any():
        actions, start = driver(obs), time.process_time()
        actions = actions if shield is None else shield(obs, actions)[0]
        seconds.append(time.process_time() - start)
        for i in np.flatnonzero(playing):
            obs[i], _, fell[i], timed_out, info = envs[i].step(actions[i])
            distance[i] = info["x_position"] if robot == "hopper" else distance[i] + info["task_reward"]
            steps[i], playing[i] = steps[i] + 1, not (fell[i] or timed_out)
        watch(envs[0].unwrapped)
    return fell, distance, steps, 1000 * np.array(seconds[1:])


def measure(robot, seed):
    (*_, dt, n), rows = ROBOTS[robot], []
    shields = {"none": None, "networks": safety_sb3_tasks.trained_filter(robot)}
    if robot == "hopper":
        shields["looks ahead"] = looking_ahead(shields["networks"])
    for name, shield in shields.items():
        (fell, distance, steps, _), milliseconds = episodes(robot, shield, n, seed), episodes(robot, shield, 1, seed)[3]
        figures = {
            "falls, %": (100 * fell.mean(), ".1f"),
            "distance, m": (distance.mean(), ".1f"),
            "speed, m/s": (distance.sum() / steps.sum() / dt, ".2f"),
            "env steps to make": (shields["networks"].report.steps if shield else 0, ","),
            "ms a step, mean": (milliseconds.mean(), ".1f"),
            "99th percentile": (np.quantile(milliseconds, 0.99), ".1f"),
        }
        rows.append(({"filter": name}, figures))
    return rows


TABLES = {robot: Table(partial(measure, robot), [{}], (0,)) for robot in ROBOTS}

if __name__ == "__main__":
    if (name := sys.argv[1]) == "runner":
        train_runner()
    else:
        ship(name)
