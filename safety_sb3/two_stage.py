"""Two learners as one controller: the second reaches the target, and the first takes over there."""

import io
import zipfile
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import torch as th
from gymnasium import spaces
from stable_baselines3.common.preprocessing import preprocess_obs
from torch import nn

from safety_sb3._observations import Obs, parts
from safety_sb3.controller import Controller, Learned, Traits
from safety_sb3.errors import ContractError
from safety_sb3.files.archive import Checkpoint, write_checkpoint
from safety_sb3.files.atomic import File
from safety_sb3.modes import TWO_STAGE_GOALS, Mode
from safety_sb3.networks.ranges import Range
from safety_sb3.questions import answer, controls, disturbances, values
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
        # A feature that varied by no more than rounding has an enormous gain and untrained weights.
        gain = th.where(self.gain * (2e-12 + 1e-7 * self.centre.abs()) < 1, self.gain, 0)
        return self.net(((features - self.centre) * gain).clamp(-10, 10)).flatten()

    def forward(self, obs: Obs) -> th.Tensor:
        return self.score(self.features(obs)) > self.level


class _Stages(Learned):
    """The rule by which one controller hands over to another."""

    threshold: th.Tensor

    def __init__(self, first: Any, second: Any, arrival: Arrival, mode: Mode, threshold: float) -> None:
        super().__init__(second.observation_space, second.action_space, mode, second.disturbance_space)
        self.first, self.second, self.arrival = first, second, arrival
        self.register_buffer("threshold", th.tensor(threshold, device=second.device))
        self.needs_env = first.needs_env or second.needs_env
        self.traits, self.has_learned = Traits("TwoStageController"), second.has_learned
        self.steps_learned = first.steps_learned + second.steps_learned

    def hands_over(self, obs: Obs) -> th.Tensor:
        safety = values(self.first, obs)
        has_arrived = self.arrival(obs) & (safety >= self.threshold)
        # To stay, the first stage has learned nothing outside the target.
        return has_arrived if self.mode.must_stay else has_arrived | ((safety >= 0) & ~(self.value(obs) >= 0))

    def control(self, obs: Obs) -> th.Tensor:
        return th.where(self.hands_over(obs)[:, None], controls(self.first, obs), controls(self.second, obs))

    def disturbance(self, obs: Obs) -> th.Tensor:
        return th.where(self.hands_over(obs)[:, None], disturbances(self.first, obs), disturbances(self.second, obs))

    def estimates(self, obs: Obs) -> th.Tensor:
        return self.second.estimates(obs)

    def known_range(self) -> Range:
        return self.second.known_range()

    def design(self) -> list[Any]:
        return [self.first.design(), self.second.design()]

    def for_env(self, env: BatchedEnv, deterministic: bool = True) -> Controller:
        first, second = (stage.for_env(env, deterministic) for stage in (self.first, self.second))
        return _Stages(first, second, self.arrival, self.mode, float(self.threshold))

    def past_disturbances(self) -> list[Act]:
        raise ContractError("A two-stage controller has no league. Pass adversary='learned', or a model.")

    def weights(self) -> tuple[dict[str, th.Tensor], list[str]]:
        tensors, design = {"threshold": self.threshold, **self.arrival.state_dict(prefix="arrival.")}, []
        for name, (state, own) in (("first", self.first.weights()), ("second", self.second.weights())):
            tensors |= {f"{name}.{key}": tensor for key, tensor in state.items()}
            design += own
        return tensors, design


class TwoStageController:
    """A ReachAvoid learner that hands over to a Safety learner. `compose_stages` makes one, and `load` opens one.

    The first stage's controller acts where the target is reached and its value is at least `threshold`. In
    reach-always-avoid it also acts where only it sees a win. The rule has no memory, so the second stage takes over
    again if the target is left and can be reached anew. `evaluate`, `certify` and `export_onnx` take it as a learner.

    Args:
        first: The Safety learner.
        second: The ReachAvoid learner.
        goal: `"reach-and-stay"` or `"reach-always-avoid"`.
        threshold: The level of the first stage's value at which it takes over.

    Attributes:
        mode: The goal.
        arrival: The network that tells from an observation that the target is reached.
    """

    def __init__(self, first: Any, second: Any, goal: str, threshold: float) -> None:
        self.first, self.second, self.mode, self.threshold = first, second, goal, threshold
        self.arrival, self.learning_mode = Arrival(second.observation_space).to(second.device), TWO_STAGE_GOALS[goal]
        self.observation_space, self.action_space = second.observation_space, second.action_space
        self.device, self.n_players = second.device, second.n_players

    def as_controller(self) -> _Stages:
        """Both stages as one `Controller`, on tensors."""
        stages = self.first.as_controller(), self.second.as_controller()
        return _Stages(*stages, self.arrival, self.learning_mode, self.threshold)

    @property
    def policy(self) -> Any:
        """Both stages' policies and the handover, as one module."""
        whole: Any = nn.ModuleDict({"first": self.first.policy, "second": self.second.policy, "arrival": self.arrival})
        whole.register_buffer("threshold", th.tensor(self.threshold, device=self.device))
        whole.action_space = self.second.policy.action_space
        return whole

    def hands_over(self, obs: Any) -> np.ndarray:
        """Whether the first stage's controller is the one that acts.

        Args:
            obs: One observation or a batch.
        """
        stages = self.as_controller()
        return answer(stages, obs, lambda batch: stages.hands_over(batch).float()) == 1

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
        writers["arrival.pth"] = partial(th.save, self.arrival.state_dict())
        with zipfile.ZipFile(content := io.BytesIO(), "w") as archive:
            for name, write in writers.items():
                write(entry := io.BytesIO())
                archive.writestr(name, entry.getvalue())
        write_checkpoint(path, content, {"two_stage": {"goal": self.mode, "threshold": self.threshold}})


def stages_from(checkpoint: Checkpoint, load: Callable[[io.BytesIO], Any]) -> TwoStageController:
    """The controller in a checkpoint, whose two learners `load` opens."""
    first, second = (load(checkpoint.inner(f"{name}.zip")) for name in ("first", "second"))
    settings = checkpoint.manifest["two_stage"]
    stages = TwoStageController(first, second, settings["goal"], float(settings["threshold"]))
    stages.arrival.load_state_dict(checkpoint.tensors("arrival", stages.device))
    return stages
