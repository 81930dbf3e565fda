"""What GRPO and DPO share: no critic, and groups of whole episodes from the same start, each with its outcome."""

from abc import abstractmethod
from collections.abc import Iterator
from numbers import Integral
from typing import Any, NamedTuple

import numpy as np
import torch as th
from stable_baselines3 import PPO
from stable_baselines3.common.on_policy_algorithm import OnPolicyAlgorithm

import safety_sb3 as s3


class Episodes(NamedTuple):
    """The steps of several episodes, one row each."""

    observations: Any
    actions: th.Tensor
    episode: th.Tensor
    """The number of the episode that each step belongs to."""

    def take(self, rows: th.Tensor) -> "Episodes":
        """Those rows, or the rows with a flag."""
        return Episodes(*(_each(lambda column: column[rows], field) for field in self))

    @staticmethod
    def joined(parts: list["Episodes"]) -> "Episodes":
        """The rows of all."""
        return Episodes(*(_each(lambda *columns: th.cat(columns), *fields) for fields in zip(*parts, strict=True)))

    def log_probs(self, policy: Any) -> th.Tensor:
        """Of each step's action, under a policy."""
        return policy.get_distribution(self.observations).log_prob(self.actions)


def _each(function: Any, *fields: Any) -> Any:
    if isinstance(fields[0], dict):
        return {key: function(*(field[key] for field in fields)) for key in fields[0]}
    return function(*fields)


def require_positive(whole: bool = False, **numbers: Any) -> None:
    """Refuse a keyword that is not above 0, or that should be `whole` and is not."""
    for name, number in numbers.items():
        if not number > 0 or (whole and not isinstance(number, Integral)):
            raise s3.ContractError(
                f"{name}={number} is not usable. Pass a positive {'integer' if whole else 'number'}."
            )


class WithoutCritic(OnPolicyAlgorithm):
    """SB3's on-policy base, without the keywords of a critic."""

    policy_aliases = PPO.policy_aliases

    def __init__(
        self,
        policy: Any,
        env: Any,
        learning_rate: Any = 3e-4,
        n_steps: int = 100,
        group_size: int = 4,
        n_epochs: int = 4,
        n_minibatches: int = 4,
        gamma: float = 0.99,
        max_grad_norm: float = 0.5,
        stats_window_size: int = 100,
        tensorboard_log: str | None = None,
        policy_kwargs: dict[str, Any] | None = None,
        verbose: int = 0,
        seed: int | None = None,
        device: th.device | str = "auto",
        _init_setup_model: bool = True,
    ) -> None:
        require_positive(
            whole=True, group_size=group_size, n_steps=n_steps, n_epochs=n_epochs, n_minibatches=n_minibatches
        )
        if group_size < 2:
            raise s3.ContractError(f"group_size={group_size} leaves nothing to compare. Pass 2 or more.")
        super().__init__(
            policy,
            env,
            learning_rate,
            n_steps,
            gamma,
            gae_lambda=1.0,
            ent_coef=0.0,
            vf_coef=0.0,
            max_grad_norm=max_grad_norm,
            use_sde=False,
            sde_sample_freq=-1,
            stats_window_size=stats_window_size,
            tensorboard_log=tensorboard_log,
            policy_kwargs=policy_kwargs,
            verbose=verbose,
            seed=seed,
            device=device,
            _init_setup_model=False,
        )
        self.group_size, self.n_epochs, self.n_minibatches = group_size, n_epochs, n_minibatches
        if _init_setup_model:
            self._setup_model()


class EpisodeLearner(s3.OnePlayer, s3.OnPolicyLearner, WithoutCritic):
    """A learner that compares whole episodes. It has no value until `refine` fits one.

    Each round, every env plays `group_size` episodes after the same seed. They form a group, and share their start if
    the env can be seeded. An episode's outcome is the mode's backup, folded over its steps. Without a target, those
    that fail rank below all others, and among themselves by how long they lasted.

    Args:
        policy: `"MlpPolicy"`, `"CnnPolicy"`, `"MultiInputPolicy"` or an actor-critic policy class.
        env: An env of any kind. Use many copies, since each gives one group.
        args: Further positional arguments, in the order of `kwargs` below.
        kwargs: `learning_rate`; `n_steps` (100), after which an episode is cut off and judged as it stands;
            `group_size` (4); `n_epochs` (4) and `n_minibatches` (4), for the updates of a round; `gamma`, which is 1 in
            a margin mode; SB3's `max_grad_norm`, `policy_kwargs`, `seed` and so on; and those of every learner.
    """

    has_critic = False

    def __init__(self, policy: Any, env: Any, *args: Any, **kwargs: Any) -> None:
        kwargs["gamma_anneal"] = kwargs.get("gamma_anneal") or False
        super().__init__(policy, env, *args, **kwargs)

    def margin_defaults(self, env: Any, given: dict[str, Any]) -> dict[str, Any]:
        usual = super().margin_defaults(env, given)
        networks = usual["policy_kwargs"]
        if "net_arch" in networks:
            networks["net_arch"] = {"pi": networks["net_arch"], "vf": []}
        # Without the discount, a late failure never outranks a narrow win.
        return {"learning_rate": usual["learning_rate"], "policy_kwargs": networks, "gamma": 1.0}

    def network_value(self, obs: Any) -> th.Tensor:
        return super().network_value(obs) * th.nan

    def value(self, obs: Any, state: Any = None) -> np.ndarray:
        if self.refinement is None:
            raise s3.ContractError(
                f"{type(self).__name__} learns no value. Fit one with safety_sb3.refine(model, env)."
            )
        return super().value(obs, state)

    def collect_rollouts(self, env: Any, callback: Any, rollout_buffer: Any, n_rollout_steps: int) -> bool:
        seed, played = int(np.random.randint(2**30)), []
        for member in range(self.group_size):
            self.restart_episodes(seed)
            if not super().collect_rollouts(env, callback, rollout_buffer, n_rollout_steps):
                return False
            played.append(self._first_episodes(rollout_buffer, member))
        steps, outcomes = zip(*played, strict=True)
        self._round = Episodes.joined(list(steps)), th.stack(outcomes)
        return True

    def _first_episodes(self, buffer: Any, member: int) -> tuple[Episodes, th.Tensor]:
        """Each env's first episode in a rollout, and its outcome. Later ones have other starts."""

        def tensor(column: Any) -> th.Tensor:
            return th.as_tensor(column, device=self.device)

        mode, g = self.learning_mode, tensor(buffer.rewards)
        is_last = (tensor(buffer.episode_starts) != 0).roll(-1, 0) | mode.failed(g)
        is_last[-1] = True
        outcome = th.zeros_like(g[0])
        for t in reversed(range(len(g))):
            signals = {name: tensor(buffer.signals[name][t]) for name in mode.signals}
            outcome = mode.target(g[t], outcome, ~is_last[t], self.gamma, signals)
        is_first = is_last.cumsum(0) - is_last.long() == 0
        if mode.keeps_pessimism:
            # A failure's margin only says how far its last step overshot. The later it comes, the nearer to a save.
            lasted = is_first.sum(0) - len(g) + outcome.tanh()
            outcome = th.where((mode.failed(g) & is_first).any(0), lasted - 1, outcome)
        is_own = is_first & tensor(buffer.policy_mask)
        numbers = member * self.n_envs + th.arange(self.n_envs, device=self.device).expand_as(g)
        actions = tensor(buffer.actions).float().reshape(*g.shape, *(-1,) * len(self.action_space.shape or ()))
        return Episodes(_each(tensor, buffer.observations), actions, numbers).take(is_own), outcome

    def train(self) -> None:
        """Update the policy from the round just played."""
        steps, outcomes = vars(self).pop("_round")
        self.descend(self.losses(steps, outcomes))

    @abstractmethod
    def losses(self, steps: Episodes, outcomes: th.Tensor) -> Iterator[th.Tensor]:
        """The loss of each update of a round, in turn.

        Args:
            steps: Those of all episodes. An episode's number is its place in the flattened `outcomes`.
            outcomes: A column for each group.
        """

    def descend(self, losses: Iterator[th.Tensor]) -> None:
        """Take a gradient step on each loss.

        Args:
            losses: Each is computed once the step before it has been taken.
        """
        optimizer = self.policy.optimizer
        self.policy.set_training_mode(True)
        self._update_learning_rate(optimizer)
        for loss in losses:
            if loss.requires_grad:
                optimizer.zero_grad()
                loss.backward()
                th.nn.utils.clip_grad_norm_(self.policy.parameters(), self.max_grad_norm)
                optimizer.step()
            self.logger.record("train/loss", loss.item())
        self._n_updates += 1

    def shuffled(self, n: int) -> Iterator[th.Tensor]:
        """The minibatches of all epochs.

        Args:
            n: How many things there are to learn from. Each minibatch holds some of their numbers.
        """
        for _ in range(self.n_epochs if n else 0):
            yield from th.randperm(n, device=self.device).chunk(self.n_minibatches)
