"""What a step and a gradient step cost on the tensor path, counted and not timed."""

import sys

import pytest
import torch
from torch.overrides import TorchFunctionMode

import safety_sb3 as s3
from tests.toys import quick, reference

READS = {"cpu", "item", "tolist", "nonzero", "linalg_eigh", "__bool__", "__float__", "__int__", "__index__"}


class Reads(TorchFunctionMode):
    """Counts the calls that would wait for a device. `numpy` alone fails on one, so it is no way round."""

    count = 0

    def __torch_function__(self, function, types, args=(), kwargs=None):
        name = getattr(function, "__name__", "")
        masks = name == "__getitem__" and getattr(args[1], "dtype", None) is torch.bool
        self.count += name in READS or masks or (name == "numpy" and bool(kwargs))
        return function(*args, **kwargs or {})


@pytest.fixture
def as_on_a_device(monkeypatch):
    """Buffers take the branch that they take on a GPU."""
    monkeypatch.setattr(torch.Tensor, "is_cpu", False)


def reads_in(function):
    with Reads() as reads:
        function()
    return reads.count


def test_the_counter_counts():
    x = torch.ones(2)
    assert reads_in(lambda: (x.cpu(), bool(x[0]), x.sum().item(), x[x > 0], x.numpy(force=True), x + 1)) == 5


@pytest.mark.usefixtures("as_on_a_device")
@pytest.mark.parametrize("family", ["PPO", "PPO2P", "SAC", "SAC2P", "DQN"])
def test_a_step_reads_once_and_a_gradient_step_never(family):
    def reads(steps, updates):
        on_policy = {"n_steps": steps, "n_epochs": updates}
        work = on_policy if "PPO" in family else {"train_freq": steps, "gradient_steps": updates}
        model = quick("ReachAvoid", family, reference(family, "tensor", 8, max_episode_steps=5), **work).learn(
            8 * steps
        )
        return reads_in(lambda: model.learn(8 * steps, log_interval=None, reset_num_timesteps=False))

    assert reads(40, 1) - reads(8, 1) == 32
    assert reads(8, 25) == reads(8, 1)


@pytest.mark.parametrize("family", ["PPO", "SAC"])
def test_a_step_runs_no_python_for_each_env(family, monkeypatch):
    monkeypatch.setattr("safety_sb3.updates.ppo_fast._PIECE", 10**6)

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
