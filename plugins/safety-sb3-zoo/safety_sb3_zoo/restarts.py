"""Starting episodes from states that were reached before, on an env with `state` and `place`."""

from typing import Any

import numpy as np
import torch as th

import safety_sb3 as s3

CAPACITY = 2**16


class Archive:
    """The last `CAPACITY` states that were new when an env reached them, each with the row that measures it."""

    def __init__(self) -> None:
        self.states: list[np.ndarray] = []
        self.rows: list[th.Tensor] = []

    def add(self, states: np.ndarray, rows: th.Tensor) -> None:
        """Keep these, and let the oldest go."""
        self.states += list(states)
        self.rows += list(rows)
        del self.states[:-CAPACITY], self.rows[:-CAPACITY]

    def choose(self, n: int, measure: Any, entrants: int = 32) -> np.ndarray:
        """`n` states, each of which is now the newest of some that were drawn at random."""
        drawn = np.random.randint(len(self.states), size=(n, entrants))
        best = measure(th.stack([self.rows[i] for i in drawn.ravel()])).reshape(drawn.shape).argmax(dim=1)
        return np.stack([self.states[i] for i in drawn[np.arange(n), best.cpu().numpy()]])


def can_be_placed(env: Any) -> bool:
    """Whether a batch of envs offers `state` and `place`."""
    has = (lambda name: hasattr(env, name)) if isinstance(env, s3.TensorVecEnv) else env.has_attr
    return has("place") and has("state")


def states_of(env: Any) -> np.ndarray:
    """A copy, with a row for each env."""
    if isinstance(env, s3.TensorVecEnv):
        return th.as_tensor(env.state).numpy(force=True).copy()  # type: ignore[attr-defined]
    return np.array(env.get_attr("state"))


def place(env: Any, states: np.ndarray) -> Any:
    """Put every env into its row of `states`. Returns the observations."""
    if isinstance(env, s3.TensorVecEnv):
        every = th.ones(env.num_envs, dtype=th.bool, device=env.device)
        return env.place(th.as_tensor(states, device=env.device), every)  # type: ignore[attr-defined]
    seen = [env.env_method("place", state, indices=[i])[0] for i, state in enumerate(states)]
    return (
        {key: np.stack([one[key] for one in seen]) for key in seen[0]} if isinstance(seen[0], dict) else np.stack(seen)
    )
