import numpy as np
import pytest
import torch

from safety_sb3._observations import to_numpy
from safety_sb3.registry import get_mode
from safety_sb3.stepping.batching import as_batch
from safety_sb3.stepping.ports import open_port
from tests.toys import Resettable


class Played:
    """One env behind a wrapper, in either form, stepped as a learner steps it."""

    def __init__(self, kind, env, wrap, mode="safety", tensor_class=Resettable):
        self.env = wrap(tensor_class([env], overwrite=True) if kind == "tensor" else env)
        self.port = open_port(as_batch(self.env), get_mode(mode))
        self.port.env.seed(0)
        self.first = to_numpy(self.port.reset())

    def step(self, *action):
        return self.port.step(torch.tensor([action or [0.0] * len(self.port.units.low)], dtype=torch.float32))

    def table(self, n, *action):
        """For each of `n` steps: g, any l, done, timeout, where it arrived and where the next starts."""
        steps = [self.step(*action) for _ in range(n)]
        columns = [(s.g, *s.signals.values(), s.dones, s.timeouts, s.next_obs[0], s.obs[0]) for s in steps]
        return np.array([np.concatenate(row, dtype=float) for row in columns])


@pytest.fixture
def played(kind):
    return lambda *args, **kwargs: Played(kind, *args, **kwargs)
