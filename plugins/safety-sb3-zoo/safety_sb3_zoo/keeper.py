"""The safety learner inside a guarded one. It owns the env, and learns from the steps that the task's policy takes."""

from typing import Any, NamedTuple

import numpy as np
import torch as th
from gymnasium import spaces
from stable_baselines3.common.callbacks import ConvertCallback
from stable_baselines3.common.logger import Logger
from stable_baselines3.common.type_aliases import TrainFreq, TrainFrequencyUnit

import safety_sb3 as s3

_ONE_STEP = TrainFreq(1, TrainFrequencyUnit.STEP)
_FEWEST_UPDATES = 100


class Stepped(NamedTuple):
    """A step of all envs. Observations are tensors, and the rest has a NumPy entry for each env."""

    obs: Any
    arrived: Any
    g: np.ndarray
    task_reward: np.ndarray
    dones: np.ndarray
    timeouts: np.ndarray


class _Follower(s3.OffPolicyLearner):
    """A learner that is told each action, one step at a time, in place of `learn`."""

    progress = 0.0
    """The share of the run that is done, which its schedules follow."""

    def begin(self) -> Any:
        """Start new episodes, and give their observations."""
        self.set_logger(Logger(None, []))
        self._setup_learn(1)
        self._onlooker, self._n_followed = ConvertCallback(None), 0
        self._onlooker.init_callback(self)
        return self._last_obs

    def _update_current_progress_remaining(self, num_timesteps: int, total_timesteps: int) -> None:
        super()._update_current_progress_remaining(round(self.progress * 10**6), 10**6)

    @property
    def has_learned(self) -> bool:
        """Whether it knows enough to be better than no filter."""
        return self._n_updates >= _FEWEST_UPDATES

    def state_dict(self) -> dict[str, Any]:
        """All but its replay buffer."""
        return {"parameters": self.get_parameters(), "updates": self._n_updates, "names": [*self.margin_names]}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """The inverse of `state_dict`."""
        if (names := tuple(state["names"])) != self.margin_names:
            raise s3.ContractError(f"The filter has learned the margins {names}. Use an env that names the same ones.")
        self.set_parameters(state["parameters"])
        self._n_updates = state["updates"]

    def explore(self, obs: Any, actions: th.Tensor) -> th.Tensor:
        return self._told.to(actions).view_as(actions)

    def follow(self, actions: th.Tensor) -> Stepped:
        """Take these actions, which are in the env's units, and learn as often as `learn` would."""
        if isinstance(space := self.action_space, spaces.Box):
            low, high = (actions.new_tensor(bound).flatten() for bound in (space.low, space.high))
            actions = 2 * (actions.flatten(1) - low) / (high - low) - 1
        self._told, self._n_followed = actions, self._n_followed + 1
        # During a warm-up that never ends, its own actor is not asked.
        self.collect_rollouts(self.env, self._onlooker, _ONE_STEP, self.replay_buffer, learning_starts=2**62)
        if self.replay_buffer.size() * self.n_envs > self.learning_starts and not self._n_followed % self.train_freq[0]:  # type: ignore[index]
            with th.enable_grad():
                self.train(self.gradient_steps, self.batch_size)
        step = self._onlooker.locals["step"]
        return Stepped(step.obs, step.next_obs, step.g, self._task_rewards(step.infos), step.dones, step.timeouts)

    def _task_rewards(self, infos: list[dict[str, Any]]) -> np.ndarray:
        if isinstance(self.env, s3.TensorVecEnv):
            kept = getattr(self.env, "task_reward", None)
            rewards = [None] if kept is None else kept.tolist()
        else:
            rewards = [info.get("task_reward") for info in infos]
        if None in rewards:
            raise s3.ContractError(
                "A guarded learner needs a task's reward and margins, and the env has no task_reward. Give it its "
                "limits with safety_sb3.with_margins, which keeps the reward there."
            )
        return np.array(rewards, np.float32).reshape(self.n_envs)


class KeeperSAC(_Follower, s3.SafetySAC1P):
    """For a Box of actions."""


class KeeperDQN(_Follower, s3.SafetyDQN1P):
    """For Discrete ones."""


def new_keeper(env: Any, **settings: Any) -> Any:
    """Untrained, for this env."""
    if not isinstance(env.action_space, spaces.Box | spaces.Discrete):
        raise s3.ContractError(f"A guarded learner cannot search {env.action_space}. Use a Box or a Discrete action.")
    cls = KeeperSAC if isinstance(env.action_space, spaces.Box) else KeeperDQN
    policy = "MultiInputPolicy" if isinstance(env.observation_space, spaces.Dict) else "MlpPolicy"
    # With a discount given, it never holds an action for several steps.
    keeper = cls(**{"policy": policy, "env": env, "gamma": 0.99} | settings)
    if keeper.get_vec_normalize_env() is not None or keeper.history:
        raise s3.ContractError(
            "A guarded learner needs the env's own observations. Use normalize_obs=True, and no history."
        )
    return keeper
