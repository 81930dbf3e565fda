"""Two learners as one controller: the second reaches the target, and the first takes over there."""

import io
import zipfile
from collections.abc import Callable
from copy import copy
from functools import partial
from typing import Any, Self

import numpy as np
import torch as th
from gymnasium import spaces
from stable_baselines3.common.preprocessing import preprocess_obs
from torch import nn

from safety_sb3._observations import Obs, parts, to_device
from safety_sb3.errors import ContractError
from safety_sb3.files.archive import Checkpoint, write_checkpoint
from safety_sb3.files.atomic import File
from safety_sb3.modes import TWO_STAGE_GOALS
from safety_sb3.stepping.batching import BatchedEnv
from safety_sb3.stepping.game import Act


class Arrival(nn.Module):
    """Tells from an observation that `l >= 0`, which an env says only in its `info`. Until it is fitted, never."""

    centre: th.Tensor
    gain: th.Tensor
    level: th.Tensor

    def __init__(self, space: spaces.Space) -> None:
        super().__init__()
        self._space, width = space, spaces.flatdim(space)
        self.net = nn.Sequential(nn.Linear(width, 64), nn.ReLU(), nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, 1))
        self.register_buffer("centre", th.zeros(width))
        self.register_buffer("gain", th.ones(width))
        self.register_buffer("level", th.tensor(th.inf))

    def features(self, obs: Obs) -> th.Tensor:
        """A flat row for each observation."""
        encoded = [preprocess_obs(parts(obs)[key], space) for key, space in parts(self._space).items()]
        return th.cat([part.reshape(part.shape[0], -1) for part in encoded], 1)  # type: ignore[union-attr]

    def score(self, features: th.Tensor) -> th.Tensor:
        """Higher where the target is likelier."""
        return self.net(((features - self.centre) * self.gain).clamp(-10, 10)).flatten()

    def forward(self, obs: Obs) -> th.Tensor:
        return self.score(self.features(obs)) > self.level


class TwoStageController:
    """A ReachAvoid learner that hands over to a Safety learner. `compose_stages` makes one, and `load` opens one.

    The first stage's controller acts where the target is reached and its value is at least `threshold`. In
    reach-always-avoid it also acts where only it sees a win. The rule has no memory, so the second stage takes over
    again if the target is left and can be reached anew. `evaluate`, `certify` and `export_onnx` take it as a learner.

    Attributes:
        first: The Safety learner.
        second: The ReachAvoid learner.
        mode: `"reach-and-stay"` or `"reach-always-avoid"`.
        threshold: The level of the first stage's value at which it takes over.
    """

    @classmethod
    def _of(cls, first: Any, second: Any, goal: str, threshold: float) -> Self:
        self = cls()
        self._assemble(first, second, goal, threshold, Arrival(second.observation_space).to(second.device))
        return self

    def _assemble(self, first: Any, second: Any, goal: str, threshold: float, arrival: Arrival) -> None:
        self.first, self.second, self.mode, self.threshold, self._arrival = first, second, goal, threshold, arrival
        self.learning_mode = self._mode = TWO_STAGE_GOALS[goal]
        self.observation_space, self.action_space = second.observation_space, second.action_space
        self.device, self.n_players = second.device, second.n_players
        self._steps_learned = first._steps_learned + second._steps_learned

    @property
    def policy(self) -> Any:
        """All that decides its answers, as one module."""
        whole: Any = nn.ModuleDict({"first": self.first.policy, "second": self.second.policy, "arrival": self._arrival})
        whole.register_buffer("threshold", th.tensor(self.threshold, device=self.device))
        whole.action_space = self.second.policy.action_space
        whole.__dict__["obs_normalizer"] = getattr(self.second.policy, "obs_normalizer", None)
        return whole

    def _with_stages(self, first: Any, second: Any, arrival: Arrival) -> Self:
        other = copy(self)
        other._assemble(first, second, self.mode, self.threshold, arrival)
        return other

    def _hands_over(self, obs: Obs) -> th.Tensor:
        safety = self.first._value(obs)
        has_arrived = self._arrival(obs) & (safety >= self.threshold)
        # To stay, the first stage has learned nothing outside the target.
        return has_arrived if self._mode._must_stay else has_arrived | ((safety >= 0) & (self._value(obs) < 0))

    def hands_over(self, obs: Any) -> np.ndarray:
        """Whether the first stage's controller is the one that acts.

        Args:
            obs: One observation or a batch.
        """
        with th.no_grad():
            return self.second._answer(obs, lambda batch: self._hands_over(batch).float()) == 1

    def predict(
        self, observation: Any, state: Any = None, episode_start: Any = None, deterministic: bool = False, **kwargs: Any
    ) -> tuple[np.ndarray, Any]:
        """A learner's `predict`, on the observations of the bare env.

        Args:
            observation: One observation or a batch.
            state: Unused.
            episode_start: Unused.
            deterministic: Whether to give the most likely action, which is the one to deploy.
            kwargs: Passed to both stages, such as `action_masks`.
        """
        first, second = (
            m.predict(observation, deterministic=deterministic, **kwargs)[0] for m in (self.first, self.second)
        )
        is_first = np.asarray(self.hands_over(observation))
        return np.where(is_first.reshape(is_first.shape + (1,) * (first.ndim - is_first.ndim)), first, second), state

    def value(self, obs: Any) -> np.ndarray:
        """The second stage's value: `>= 0` means that a state from which the first can hold can be reached safely.

        Args:
            obs: One observation or a batch.
        """
        return self.second.value(obs)

    def save(self, path: File) -> None:
        """Write one file with both stages, which `safety_sb3.load` opens without pickle.

        Args:
            path: A file name, which gets `.zip` if it has no suffix, or an open binary file.
        """
        writers = {"first.zip": self.first.save, "second.zip": self.second.save}
        writers["arrival.pth"] = partial(th.save, self._arrival.state_dict())
        with zipfile.ZipFile(content := io.BytesIO(), "w") as archive:
            for name, write in writers.items():
                write(entry := io.BytesIO())
                archive.writestr(name, entry.getvalue())
        write_checkpoint(path, content, {"two_stage": {"goal": self.mode, "threshold": self.threshold}})

    @classmethod
    def _from_checkpoint(cls, checkpoint: Checkpoint, load: Callable[[io.BytesIO], Any]) -> Self:
        first, second = (load(checkpoint.inner(f"{name}.zip")) for name in ("first", "second"))
        settings = checkpoint.manifest["two_stage"]
        self = cls._of(first, second, settings["goal"], float(settings["threshold"]))
        self._arrival.load_state_dict(checkpoint.tensors("arrival", self.device))
        return self

    # What the episode runner asks of a learner.

    def _value(self, obs: Obs) -> th.Tensor:
        return self.second._value(obs)

    def _certifier(self) -> Act:
        return self._value

    def _wrapper_statistics(self) -> None:
        return None

    def _archived_disturbances(self) -> list[Act]:
        raise ContractError("A two-stage controller has no league. Pass adversary='learned', or a model.")

    def _enter(self, env: BatchedEnv, control_dim: int | None) -> None:
        self.first._enter(env, control_dim)
        self.second._enter(env, control_dim)

    def _own_acts(self, deterministic: bool, env: BatchedEnv) -> list[Act]:
        @th.no_grad()
        def act(first: Act, second: Act, obs: Obs) -> th.Tensor:
            return th.where(self._hands_over(to_device(obs, self.device))[:, None], first(obs), second(obs))

        pairs = zip(self.first._own_acts(deterministic, env), self.second._own_acts(deterministic, env), strict=True)
        return [partial(act, *pair) for pair in pairs]
