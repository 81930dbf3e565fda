"""Whether an observation and an action decide what follows, judged without any way to set the env's state."""

from typing import NamedTuple

import numpy as np
import torch as th
from gymnasium import spaces

from safety_sb3._observations import Obs, batch_length
from safety_sb3.networks.fitted import Features, Products, as_rows
from safety_sb3.refinement.descent import Descent, quantile_loss, some_rows
from safety_sb3.stepping.episodes import Watcher, run_episodes
from safety_sb3.stepping.memory import PAST, newest
from safety_sb3.stepping.ports import Port, Step
from safety_sb3.transitions import Table

_LONGEST = 40
"""Episodes are cut short, so that the steps come from many of them."""
_UPDATES = 600
"""Few, since the fit only has to show whether its error still falls."""
_NOTICEABLE = 0.08
"""The share of an entry's usual change that may stay unexplained, since so short a fit errs on any env."""
_PLATEAU = 0.85
"""If four times the data and training leave this much of the error, then it is not the network's."""


class _Gatherer(Watcher):
    def __init__(self, port: Port, space: spaces.Space, steps: Table) -> None:
        super().__init__()
        self._port, self._space, self._episodes = port, space, np.zeros(port.n_envs, int)
        self._steps = steps

    def act(self, obs: Obs) -> th.Tensor:
        self._actions = self._port.units.uniform(batch_length(obs))
        return self._port.units.from_unit(self._actions)

    def starts(self, envs: np.ndarray, values: np.ndarray) -> np.ndarray:
        self._episodes[envs] = self._episodes.max() + 1 + np.arange(envs.sum())
        return envs

    def _present(self, obs: Obs) -> th.Tensor:
        if isinstance(self._space, spaces.Dict):
            return as_rows(spaces.Dict({key: own for key, own in self._space.items() if key != PAST}), obs)
        return as_rows(self._space, newest(self._port.env.observation_space, obs))

    def stepped(self, obs: Obs, step: Step, envs: np.ndarray) -> None:
        inputs = th.cat([as_rows(self._space, obs), as_rows(self._port.env.action_space, self._actions)], 1)
        changes, kept = (
            self._present(step.next_obs) - self._present(obs),
            th.as_tensor(envs & ~step.lost & ~step.broken),
        )
        self._steps.add(inputs.cpu()[kept], changes.cpu()[kept], th.tensor(self._episodes)[kept])


def random_steps(port: Port, space: spaces.Space, n_steps: int) -> Table:
    """About so many random steps of a new port: the observation in `space` with the action, its change, the episode."""
    steps = Table(n_steps + _LONGEST * port.n_envs)
    gatherer, longest = _Gatherer(port, space, steps), min(_LONGEST, max(8, n_steps // port.n_envs))
    while port.n_steps * port.n_envs < 8 * n_steps and len(steps) < n_steps:
        run_episodes(port, gatherer.act, None, port.n_envs, longest, watcher=gatherer)
    return steps


class Misses(NamedTuple):
    """For each entry of the observation, the share of its usual change that a fit misses, and whether that lasts.

    An error that still falls with more data may be the network's own.
    """

    errors: np.ndarray
    is_lasting: np.ndarray

    @property
    def share(self) -> float:
        """Of the entry that is least predictable, the share that no fit explains; 0 if each is explained."""
        return min(float(self.errors[self.is_lasting].max(initial=0)), 1.0)


def misses_of(steps: Table) -> Misses:
    """From two fits to these steps, of which one has four times the data.

    Medians are taken, since the rare jumps of contacts are hard to fit and yet not random.
    """
    if not len(steps):
        return Misses(np.zeros(0), np.zeros(0, bool))
    inputs, changes, episodes = steps.columns()
    misses = Misses(np.zeros(changes.shape[1]), np.zeros(changes.shape[1], bool))
    sizes = (changes - changes.median(0).values).abs().median(0).values
    # A change that is lost in the rounding of its entry looks random.
    moves = sizes > 1e-5 * inputs.abs().median(0).values.max()
    is_held_out, is_few = episodes % 5 == 0, episodes % 5 == 1
    if not moves.any() or min(is_held_out.sum(), is_few.sum()) < 200:
        return misses
    features = Features(spaces.Box(-np.inf, np.inf, inputs.shape[1:]))
    features.measure(inputs)
    inputs, targets = features(inputs), (changes - changes.mean(0))[:, moves] / sizes[moves]

    def errors(rows: th.Tensor, n_updates: int) -> th.Tensor:
        network, given, wanted = Products(inputs.shape[1], targets.shape[1], 64, 3), inputs[rows], targets[rows]
        descent = Descent(network.parameters(), 1e-2)
        for update in range(n_updates):
            i = some_rows(given, 256)
            descent.step(quantile_loss(network(given[i]) - wanted[i], 0.5, 0.1).mean(), update / n_updates)
        return (network(inputs[is_held_out]).detach() - targets[is_held_out]).abs().median(0).values

    rough = errors(is_few, _UPDATES // 4)
    if rough.max() < _NOTICEABLE:
        return misses
    fine = errors(~is_held_out, _UPDATES)
    misses.errors[moves.numpy()] = fine.numpy()
    misses.is_lasting[moves.numpy()] = ((fine > _NOTICEABLE) & (fine > _PLATEAU * rough)).numpy()
    return misses
