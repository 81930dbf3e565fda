"""What a step and a gradient step cost on the tensor path, counted and not timed."""

import sys
from collections import Counter

import numpy as np
import pytest
import torch

import safety_sb3 as s3
from tests.toys import quick, reference
from tests.transfers import as_on_a_device


def test_the_counter_counts():
    with as_on_a_device() as transfers:
        x, host = torch.ones(2, device="cpu"), np.zeros(2, np.int64)
        for read in (x.cpu, x.tolist, x.nonzero, x.sum().item, x[0].__bool__, lambda: x.numpy(force=True)):
            read()
        assert len(transfers.blocking) == 6
        x[x > 0], x[host], x[[0]], torch.tensor(1.0, device=x.device), torch.from_numpy(host).to(x.device)
        x[:] = x.copy_(torch.zeros(2)).cpu() + 1
        assert len(transfers.blocking) == 6 + 5 + 3
        x + 1, x[0], x.to(x.device), torch.as_tensor(x, device=x.device), torch.ones(2).sum().item()
        torch.as_tensor(host).to(x.device, non_blocking=True)
        assert (len(transfers.blocking), len(transfers.queued)) == (14, 1)
        for mistake in (x.numpy, lambda: x + torch.ones(2)):
            with pytest.raises(AssertionError):
                mistake()


@pytest.mark.parametrize(
    ("prefix", "family", "extra"),
    [
        *(("ReachAvoid", family, None) for family in ("PPO", "PPO2P", "SAC", "SAC2P", "DQN")),
        *(("Safety", family, extra) for family in ("PPO", "SAC") for extra in (None, "history", "named margins")),
    ],
)
def test_a_step_waits_for_the_device_once_and_a_gradient_step_never(prefix, family, extra):
    def waits(steps, updates):
        on_policy = {"n_steps": steps, "n_epochs": updates}
        work = on_policy if "PPO" in family else {"train_freq": steps, "gradient_steps": updates}
        with as_on_a_device() as transfers:
            env = reference(family, "tensor", 8, max_episode_steps=5)
            if extra == "named margins":
                limits = {"x": lambda obs: 9 - obs[:, 0], "y": lambda obs: 9 - obs[:, 1]}
                # To end episodes, this wrapper asks the device whether any has failed.
                env = s3.with_margins(env, limits, terminate=False)
            model = quick(prefix, family, env, history=2 * (extra == "history"), **work).learn(8 * steps)
            transfers.blocking.clear()
            model.learn(8 * steps, log_interval=None, reset_num_timesteps=False)
        return Counter(transfers.blocking)

    least = waits(8, 1)
    assert waits(20, 1) - least == {"ports.py: cpu": 12}
    assert waits(8, 9) == least
    # PPO also reads its figures for the log, once for each rollout.
    assert "PPO" in family or least == {"ports.py: cpu": 8}


@pytest.mark.parametrize("family", ["PPO", "SAC"])
def test_a_step_runs_no_python_for_each_env(family):
    def lines(n_envs):
        work = {"n_steps": 12, "n_epochs": 1, "batch_size": 12 * n_envs} if family == "PPO" else {"gradient_steps": 1}
        model = quick("ReachAvoid", family, reference(family, "tensor", n_envs, max_episode_steps=3), **work)
        model.learn(12 * n_envs)
        count, previous = 0, sys.gettrace()

        def trace(*_):
            nonlocal count
            count += 1
            return trace

        sys.settrace(trace)
        try:
            model.learn(12 * n_envs, log_interval=None, reset_num_timesteps=False)
        finally:
            sys.settrace(previous)
        return count

    assert lines(4096) - lines(1024) < 1000


def test_replay_takes_little_more_than_the_raw_data():
    buffer = s3.ReachAvoidSAC1P("MlpPolicy", reference("SAC", "tensor", 1024), buffer_size=102_400).replay_buffer
    columns = [*vars(buffer).values(), *buffer.signals.values()]
    # Two observations of four, an action and two margins, as float32, and a flag.
    assert 1 <= sum(getattr(column, "nbytes", 0) for column in columns) / (102_400 * (4 * 11 + 1)) <= 1.2
