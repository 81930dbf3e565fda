"""The running hopper and the walking Go1, alone and behind the filters of `protect`.

`python -m tests.benchmarks.legs runner` trains the hopper's driver anew. With `hopper` or `walking-go1` it ships that filter.
"""

import sys
from pathlib import Path

import gymnasium as gym
import numpy as np
import stable_baselines3 as sb3
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.vec_env import VecNormalize

import safety_sb3_tasks

TRAINED = Path(safety_sb3_tasks.__file__).parent / "trained"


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


if __name__ == "__main__":
    train_runner()
