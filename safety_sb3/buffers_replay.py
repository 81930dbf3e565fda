"""Replay buffers for SAC and DQN, in every mode. Learners choose the right one themselves."""

from pathlib import Path
from typing import Any, ClassVar, NamedTuple
from zipfile import BadZipFile

import numpy as np
import torch as th
from gymnasium import spaces
from stable_baselines3.common.buffers import BaseBuffer, ReplayBuffer

from safety_sb3 import backups
from safety_sb3._arrays import Array, upload
from safety_sb3._migration import ReachAvoidAttributes
from safety_sb3._observations import Obs, parts, to_device, to_numpy
from safety_sb3.errors import ContractError
from safety_sb3.files.atomic import write_atomically
from safety_sb3.modes import Mode
from safety_sb3.networks.scales import ValueUnits
from safety_sb3.registry import get_mode
from safety_sb3.storage.columns import Storage, write
from safety_sb3.storage.returns import nested_returns
from safety_sb3.tensor_env import TensorVecNormalize

_STORED = "observations", "next_observations", "actions", "rewards", "signals", "dones", "timeouts", "usable"


class ReplayChains(NamedTuple):
    """A batch of runs of up to `n_steps` consecutive steps. The last four fields have the shape `(batch, n_steps)`."""

    observations: Obs
    """Where each run starts."""
    actions: th.Tensor
    next_observations: Obs
    """Where each run ends."""
    dones: th.Tensor
    rewards: th.Tensor
    signals: dict[str, th.Tensor]
    continues: th.Tensor
    """1 where the next entry belongs to the run too."""


class ReachAvoidReplayBuffer(ReachAvoidAttributes, Storage, ReplayBuffer):
    """SB3's replay buffer with a column for the target margin, and nested n-step targets. It serves every mode.

    It stores margins and not targets, so that each update folds them with the discount then in use.

    Args:
        buffer_size: The number of transitions, over all envs.
        observation_space: Any space that SB3 takes, Dict included.
        action_space: The space of the joint action. Box actions are stored in [-1, 1], as in SB3.
        device: Where batches are delivered.
        n_envs: The number of envs.
        optimize_memory_usage: Must be False: it would overwrite the final observations.
        handle_timeout_termination: Whether targets bootstrap through a time limit.
        n_steps: The most steps that one target folds.
        mode: The backup; by default the class's, which is reach-avoid.
        n_margins: The number of named margins, which are kept as `signals["margins"]` and each backed up; 0 for none.
        options: The keywords of that backup, such as `terminal_type`.

    Attributes:
        rewards: The margins `g`, as the env gave them.
        signals: A column for each signal of the mode, such as `signals["l_x"]`.
        usable: Which entries are sampled.
        is_weighted: Set it in a subclass whose `draw` is not uniform. The learner then calls `weigh` for each batch.
    """

    is_weighted: ClassVar[bool] = False

    _ALSO_STORED: ClassVar[tuple[str, ...]] = ()
    """The columns that a subclass adds to a run folder's copy of the buffer."""

    mode: str = backups.REACH_AVOID

    def __init__(
        self,
        buffer_size: int,
        observation_space: spaces.Space,
        action_space: spaces.Space,
        device: th.device | str = "auto",
        n_envs: int = 1,
        optimize_memory_usage: bool = False,
        handle_timeout_termination: bool = True,
        n_steps: int = 1,
        mode: str | None = None,
        n_margins: int = 0,
        **options: Any,
    ) -> None:
        if optimize_memory_usage:
            raise ContractError(
                "optimize_memory_usage=True overwrites the final observations that time limits bootstrap from. "
                "Leave it False, and lower buffer_size if memory is short."
            )
        if n_steps < 1:
            raise ContractError(f"n_steps={n_steps} folds nothing. Pass 1 or more.")
        BaseBuffer.__init__(self, max(buffer_size // n_envs, 1), observation_space, action_space, device, n_envs)
        self.optimize_memory_usage, self.handle_timeout_termination = False, handle_timeout_termination
        self.n_steps, self.mode, self.options, self._n_margins = n_steps, mode or self.mode, options, n_margins
        self.observations, self.next_observations = self._observation_column(), self._observation_column()
        self.actions, self.rewards = self._action_column(), self._column()
        self.dones, self.timeouts = self._column(dtype=th.bool), self._column(dtype=th.bool)
        self.signals = self._signal_columns(self._mode.with_options(**options).signals)
        self.reset()

    @property
    def _mode(self) -> Mode:
        return get_mode(self.mode)

    def reset(self) -> None:
        """Forget every transition."""
        super().reset()
        # Sampling is decided on the host, so that a gradient step reads nothing from the device.
        self.usable, self._continues = np.zeros((2, self.buffer_size, self.n_envs), bool)
        self.n_usable = 0
        self.interrupt()

    def interrupt(self) -> None:
        """Note that the next step does not follow the last one, as after a reset from outside."""
        self._running = np.zeros(self.n_envs, bool)

    def attach(self, env: Any) -> None:
        """A learner calls this when it takes the buffer over, or changes its env.

        Args:
            env: The env that it collects from, or None.
        """

    def _columns(self) -> dict[str, Array]:
        """Every array with a row for each step of all envs."""
        named = {name: getattr(self, name) for name in (*_STORED, "_continues", *self._ALSO_STORED)}
        return {f"{name}/{key}": part for name, column in named.items() for key, part in parts(column).items()}

    def store(self, path: Path) -> None:
        """Write the filled rows, without pickle.

        Args:
            path: The `.npz` file to write.
        """
        filled = {name: to_numpy(th.as_tensor(column[: self.size()])) for name, column in self._columns().items()}
        with write_atomically(path) as file:
            np.savez(file, position=self.pos, **filled)

    def restore(self, path: Path) -> None:
        """Read stored rows into a new buffer of the same size.

        Args:
            path: What `store` wrote.
        """
        try:
            with np.load(path, allow_pickle=False) as stored:
                for name, column in self._columns().items():
                    rows = th.from_numpy(stored[name])
                    th.as_tensor(column)[: len(rows)] = rows
                self.pos, self.full = int(stored["position"]), len(stored["rewards/"]) == self.buffer_size
        except (BadZipFile, EOFError, KeyError, RuntimeError, ValueError) as error:
            raise ContractError(f"{path} is damaged ({error!r:.200}). Delete it to go on without it.") from error
        self.n_usable = int(self.usable.sum())

    def add(
        self,
        obs: Obs,
        next_obs: Obs,
        action: Array,
        reward: Array,
        done: Array,
        infos: list[dict[str, Any]] | None = None,
        *,
        timeouts: Array | None = None,
        usable: np.ndarray | None = None,
        **signals: Array,
    ) -> None:
        """Store one step of every env.

        Args:
            obs: Where the step started.
            next_obs: Where it arrived, before any reset.
            action: What ran.
            reward: The margin `g` of the state arrived in.
            done: Where the episode ended, time limits included.
            infos: SB3's info dicts. They are read for what the keywords below leave out.
            timeouts: Where a time limit ended the episode.
            usable: Where the step may be learned from; by default everywhere.
            signals: The mode's signals, such as `l_x=`.
        """
        for name in self.signals.keys() - signals.keys():
            if not infos or any(info.get(name) is None for info in infos):
                raise ContractError(f"A {self.mode} buffer needs {name} on every step. Put it in each info dict.")
            signals[name] = np.array([info[name] for info in infos])
        if timeouts is None:
            timeouts = np.array([info.get("TimeLimit.truncated", False) for info in infos or [{}] * self.n_envs])
        usable = np.ones(self.n_envs, bool) if usable is None else usable
        row = self.pos
        write(self.observations, row, obs)
        write(self.next_observations, row, next_obs)
        write(self.actions, row, action)
        write(self.rewards, row, reward)
        write(self.dones, row, done)
        write(self.timeouts, row, timeouts)
        for name, column in self.signals.items():
            write(column, row, signals[name])
        self.n_usable += int(usable.sum() - self.usable[row].sum())
        self.usable[row] = usable
        self._continues[row - 1] = self._running & usable
        self._continues[row] = False
        self._running = np.ravel(to_numpy(done) if isinstance(done, th.Tensor) else done) == 0
        self.pos = (row + 1) % self.buffer_size
        self.full |= self.pos == 0

    def sample(self, batch_size: int, env: Any = None) -> ReplayChains:  # type: ignore[override]
        """Runs of steps from the starts that `draw` gives. With `n_steps=1`, SB3's fields are shaped as there.

        Args:
            batch_size: The number of runs.
            env: A `VecNormalize` or `TensorVecNormalize` whose present statistics are applied.
        """
        if self.n_usable == 0:
            raise RuntimeError("The replay buffer holds no transition to sample. Collect some first.")
        return self._get_samples(self.draw(batch_size), env)

    def draw(self, batch_size: int) -> np.ndarray:
        """Where the runs of a batch start, as `row * n_envs + env`; by default uniformly among the `usable` entries.

        Args:
            batch_size: The number of runs.
        """
        stored = self.size() * self.n_envs
        starts = np.empty(0, np.int64)
        while len(starts) < batch_size:
            drawn = np.random.randint(stored, size=-(-batch_size * stored // self.n_usable))
            starts = np.concatenate([starts, drawn[self.usable.ravel()[drawn]]])
        return starts[:batch_size]

    def weigh(self, errors: th.Tensor) -> th.Tensor:
        """A factor on the critic's loss for each run of the last batch. Only a buffer that `is_weighted` is asked.

        Args:
            errors: For each run, how far the critic is from the mode's target, in the networks' units.
        """
        return th.ones_like(errors)

    def _get_samples(self, batch_inds: np.ndarray, env: Any = None) -> ReplayChains:  # type: ignore[override]
        # A run that stops early repeats its last step; `continues` keeps the repeats out of the target.
        links, steps = self._continues.ravel(), [batch_inds]
        for _ in range(self.n_steps - 1):
            steps.append((steps[-1] + self.n_envs * links[steps[-1]]) % links.size)
        batch = self._chains(np.stack(steps, axis=1))
        if env is None:
            return batch
        ends = batch.observations, batch.next_observations
        if isinstance(env, TensorVecNormalize):
            obs, next_obs = map(env.normalize_obs, ends)
        else:
            obs, next_obs = (to_device(env.normalize_obs(to_numpy(raw)), self.device) for raw in ends)
            batch = batch._replace(rewards=self.to_torch(env.normalize_reward(to_numpy(batch.rewards))))
        return batch._replace(observations=obs, next_observations=next_obs)

    def _chains(self, chain: np.ndarray) -> ReplayChains:
        """The runs with these steps, as they are stored."""
        index = self._index(chain)
        dones, rewards = self._gather(self.dones, index), self._gather(self.rewards, index)
        if self.handle_timeout_termination:
            dones = dones & ~self._gather(self.timeouts, index)
        obs, next_obs = self._gather(self.observations, index[:, 0]), self._gather(self.next_observations, index[:, -1])
        signals = {name: self._gather(column, index) for name, column in self.signals.items()}
        continues = upload(self._continues.ravel()[chain].astype(np.float32), self.device)
        return ReplayChains(
            obs, self._gather(self.actions, index[:, 0]), next_obs, dones.float(), rewards, signals, continues
        )

    def targets(
        self, batch: ReplayChains, v_next: th.Tensor, gamma: float, calibration: ValueUnits | None = None
    ) -> th.Tensor:
        """Fold each run of a batch into the target for its first step, in the env's units.

        Args:
            batch: What `sample` returned.
            v_next: The values of `batch.next_observations`, of shape `(batch, k)`. Each of the `k` is backed up.
            gamma: The discount.
            calibration: The learner's failure cost and ceiling; by default neither.
        """

        # On a batch this small, NumPy takes half of torch's time.
        in_numpy = v_next.is_cpu and not v_next.requires_grad

        def by_time(column: Array) -> Array:
            column = column.numpy() if in_numpy else column
            return column.swapaxes(0, 1).reshape(self.n_steps, len(column), -1)

        returns = nested_returns(
            self._mode.with_options(**self.options),
            by_time(batch.rewards),
            {name: by_time(column) for name, column in batch.signals.items()},
            by_time(batch.dones) != 0,
            by_time(v_next[:, None].expand(-1, self.n_steps, -1)),
            by_time(batch.continues),
            gamma,
            calibration or ValueUnits(),
        )
        return th.as_tensor(returns[0], dtype=v_next.dtype)


class TensorReplayBuffer(ReachAvoidReplayBuffer):
    """`ReachAvoidReplayBuffer` with tensors on `device` as columns, for a `TensorVecEnv`. Same parameters."""

    on_device = True
