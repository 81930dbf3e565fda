"""The two-player PPO learners: two actors and one value."""

from typing import Any, ClassVar

import numpy as np
from gymnasium import spaces
from stable_baselines3.common.utils import update_learning_rate

from safety_sb3 import backups
from safety_sb3.engine.two_players import TwoPlayers
from safety_sb3.errors import ContractError, require_counts
from safety_sb3.networks.actors import Player
from safety_sb3.ppo_base import AbstractPPO
from safety_sb3.reach_avoid_mixin import ReachAvoidMixin
from safety_sb3.stepping.batching import AnyEnv
from safety_sb3.stepping.game import split_box
from safety_sb3.stepping.ports import Port


class AbstractPPO2P(TwoPlayers, AbstractPPO):
    """Two-player PPO in the mode given as `mode=`. The disturbance learns from the control's advantage, negated.

    Both players learn from every rollout unless a cycle keyword is given. The value is fitted only to play against
    the current disturbance: play against archived ones teaches the control alone.

    Args:
        policy: `"MlpPolicy"`, `"CnnPolicy"`, `"MultiInputPolicy"` or a policy class, of which each player gets one.
        env: A game env of any kind.
        args: The further positional arguments of SB3's `PPO`.
        dstb_ent_coef: The disturbance's entropy bonus; by default `ent_coef`.
        num_slices: With a league, the number of groups of envs that each get an opponent. A quarter of the groups,
            and at least one, meet archived disturbances. A single group meets one in every fourth rollout.
        dstb_pretrain_rollouts: The first rollouts, from which the disturbance learns and the control does not.
        ctrl_rollouts_per_cycle: After those, the length of the control's turn; 1 if only the next is given.
        dstb_rollouts_per_cycle: The length of the disturbance's turn, which follows; 1 if only the last is given.
        kwargs: The keywords of `AbstractPPO`, and
            [those of every two-player learner][learner-keywords].
    """

    SAVED_STATE: ClassVar[dict[str, str]] = {"rollouts": "_rollouts"}
    _AVOID_RATE = 8e-4
    """A learning adversary adds to the noise."""
    _rollouts = 0

    def __init__(
        self,
        policy: Any,
        env: AnyEnv | None,
        *args: Any,
        dstb_ent_coef: float | None = None,
        num_slices: int = 4,
        dstb_pretrain_rollouts: int | None = None,
        ctrl_rollouts_per_cycle: int | None = None,
        dstb_rollouts_per_cycle: int | None = None,
        **kwargs: Any,
    ) -> None:
        require_counts(num_slices=num_slices)
        turns = {"ctrl_rollouts_per_cycle": ctrl_rollouts_per_cycle, "dstb_rollouts_per_cycle": dstb_rollouts_per_cycle}
        require_counts(0, dstb_pretrain_rollouts=dstb_pretrain_rollouts, **turns)
        if ctrl_rollouts_per_cycle == dstb_rollouts_per_cycle == 0:
            raise ContractError(f"With {turns} no one would learn. Give one of them 1 or more.")
        self.dstb_ent_coef, self.num_slices = dstb_ent_coef, num_slices
        self.dstb_pretrain_rollouts = dstb_pretrain_rollouts
        self.ctrl_rollouts_per_cycle, self.dstb_rollouts_per_cycle = ctrl_rollouts_per_cycle, dstb_rollouts_per_cycle
        super().__init__(policy, env, *args, **kwargs)

    def _make_policy(
        self, cls: Any, observations: spaces.Space, actions: spaces.Space, *args: Any, **kwargs: Any
    ) -> Any:
        ctrl, dstb = split_box(actions, self.ctrl_action_dim)
        policy = super()._make_policy(cls, observations, ctrl, *args, **kwargs)
        # The disturbance has no use for a value of its own, so that half of its policy gets no hidden layers.
        layers = policy.net_arch.get("pi", []) if isinstance(policy.net_arch, dict) else policy.net_arch
        policy.dstb_actor = cls(observations, dstb, *args, **kwargs | {"net_arch": {"pi": layers}})
        return policy

    @property
    def dstb_policy(self) -> Any:
        """The disturbance's policy. Its value head is not trained: the game has one value, the control's."""
        return self.policy.dstb_actor

    def _setup_model(self) -> None:
        super()._setup_model()
        self._set_disturbance_rate()

    def actors(self) -> tuple[Any, Any]:
        return self.policy, self.policy.dstb_actor

    def _learning_players(self) -> list[Player]:
        ctrl, dstb = self._players
        done = self._rollouts - (self.dstb_pretrain_rollouts or 0)
        turns = self.ctrl_rollouts_per_cycle, self.dstb_rollouts_per_cycle
        if done < 0:
            return [dstb]
        if turns == (None, None):
            return [ctrl, dstb]
        ctrl_turn, dstb_turn = (1 if turn is None else turn for turn in turns)
        return [ctrl if done % (ctrl_turn + dstb_turn) < ctrl_turn else dstb]

    def _entropy_weights(self) -> dict[Player, float]:
        own = self.ent_coef if self.dstb_ent_coef is None else self.dstb_ent_coef
        return {player: self.ent_coef if player.sign > 0 else own for player in self._learning_players()}

    def _set_learning_rate(self, kl: float | None = None) -> None:
        super()._set_learning_rate(kl)
        self._set_disturbance_rate()

    def _set_disturbance_rate(self) -> None:
        rate = self._rate(self.dstb_learning_rate, self.policy.optimizer.param_groups[0]["lr"])
        update_learning_rate(self.policy.dstb_actor.optimizer, rate)

    def _after_rollout(self) -> None:
        self._rollouts += 1

    def _step_cost(self) -> float:
        return 1 + self.n_envs / 48

    def _archived_slices(self) -> list[slice]:
        groups = min(self.num_slices, self.n_envs)
        if self._players[0] not in self._learning_players() or (groups == 1 and self._rollouts % 4 != 3):
            return []
        edges = [self.n_envs * i // groups for i in range(groups + 1)]
        return [slice(edges[i], edges[i + 1]) for i in range(max(1, groups // 4))]

    def _start_rollout(self) -> Port:
        port = super()._start_rollout()
        self.rollout_buffer.live = np.ones(self.n_envs, np.float32) if self._opponents else None
        for envs, _ in self._opponents:
            self.rollout_buffer.live[envs] = 0  # type: ignore[index]
        return port


class SafetyPPO2P(AbstractPPO2P):
    """Learns from which states failure can be avoided whatever the disturbance does."""

    mode = backups.AVOID


class ReachAvoidPPO2P(ReachAvoidMixin, AbstractPPO2P):
    """Learns from which states the target can be reached safely whatever the disturbance does."""


class CumulativePPO2P(AbstractPPO2P):
    """The zero-sum game on an ordinary reward, with SB3's defaults."""

    mode = backups.CUMULATIVE
