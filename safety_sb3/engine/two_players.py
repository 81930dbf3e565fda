"""What PPO and SAC with two players share: the disturbance's learning rate, and the league."""

import os
import tempfile
import time
from abc import abstractmethod
from functools import partial
from pathlib import Path
from typing import Any, ClassVar, Self

import numpy as np
import torch as th
from gymnasium import spaces
from stable_baselines3.common.type_aliases import Schedule
from stable_baselines3.common.utils import FloatSchedule

from safety_sb3._observations import map_parts, to_device
from safety_sb3.engine.checkpoints import Checkpointed
from safety_sb3.engine.controllers import PastActor
from safety_sb3.engine.players import PairOfPlayers
from safety_sb3.errors import require_counts
from safety_sb3.league.board import Leaderboard
from safety_sb3.league.evaluator import LeagueEvaluator, opened, score
from safety_sb3.questions import controls
from safety_sb3.stepping.batching import AnyEnv, as_batch, simulator
from safety_sb3.stepping.critic_obs import with_critic_obs
from safety_sb3.stepping.game import Act, split_box
from safety_sb3.stepping.ports import Port, Step, open_port
from safety_sb3.stepping.user_normalizer import observed_with, standardized

_ROUNDS = 10
"""By default, the most rounds of the league in one run."""
_SHARE = 0.08
"""By default, a round waits until the earlier ones have cost at most this share of training."""


class TwoPlayers(PairOfPlayers):
    """The keywords and methods of every two-player learner, beside those of its algorithm.

    Args:
        policy: `"MlpPolicy"`, `"CnnPolicy"`, `"MultiInputPolicy"` or a policy class.
        env: An env of any kind whose Box action is the control followed by the disturbance.
        args: The SB3 parent's further positional arguments.
        ctrl_action_dim: How many leading entries of the action are the control; by default the env's attribute.
        dstb_learning_rate: The disturbance's learning rate or schedule; by default the control's.
        use_leaderboard: Whether to keep a league and to train against it. By default only if `leaderboard_dir`,
            `leaderboard_eval_env` or `leaderboard_freq` is given.
        leaderboard_dir: Where each run makes a folder of its own, with the league's table and a checkpoint for each
            round. Without it the league writes nothing.
        leaderboard_eval_env: The env, or the id, on which pairings are played. Without it they are played on the
            training env, whose episodes then start afresh. It is not saved with the model.
        leaderboard_freq: The env steps between rounds, summed over all envs. By default up to ten rounds, spaced so
            that they stay a small part of the run.
        n_eval_episodes: The episodes for each pairing; by default one for each env, from 8 to 256.
        save_top_k_ctrl: How many controls the league keeps.
        save_top_k_dstb: How many disturbances the league keeps.
        softmax_rationality: β in an opponent's weight, `exp(-β × the control's success rate against it)`.
        opponent_sampling: `"softmax"` for those weights, or `"nash"` for the league's equilibrium mixture.
        kwargs: The algorithm's keywords.

    Attributes:
        leaderboard: The `Leaderboard`, or None without a league.
    """

    SAVED_STATE: ClassVar[dict[str, str]] = {"league_step": "_league_step", "league_cost": "_league_cost"}
    _NOT_SETTINGS = Checkpointed._NOT_SETTINGS | {"leaderboard_eval_env"}  # noqa: SLF001
    _league_step, _league_cost = 0, 0.0
    policy: Any

    def __init__(
        self,
        policy: Any,
        env: AnyEnv | None,
        *args: Any,
        ctrl_action_dim: int | None = None,
        dstb_learning_rate: float | Schedule | None = None,
        use_leaderboard: bool | None = None,
        leaderboard_dir: str | os.PathLike[str] | None = None,
        leaderboard_eval_env: AnyEnv | None = None,
        leaderboard_freq: int | None = None,
        n_eval_episodes: int | None = None,
        save_top_k_ctrl: int = 5,
        save_top_k_dstb: int = 5,
        softmax_rationality: float = 5.0,
        opponent_sampling: str = "softmax",
        **kwargs: Any,
    ) -> None:
        require_counts(leaderboard_freq=leaderboard_freq, n_eval_episodes=n_eval_episodes)
        if isinstance(space := getattr(env, "action_space", None), spaces.MultiDiscrete):
            # It raises, and names the learner that plays discrete games.
            split_box(space, ctrl_action_dim)
        if use_leaderboard is None:
            use_leaderboard = any(x is not None for x in (leaderboard_dir, leaderboard_eval_env, leaderboard_freq))
        self.dstb_learning_rate, self.use_leaderboard = dstb_learning_rate, use_leaderboard
        self.leaderboard_dir = None if leaderboard_dir is None else os.fspath(leaderboard_dir)
        self.leaderboard_eval_env, self.leaderboard_freq = leaderboard_eval_env, leaderboard_freq
        self.n_eval_episodes = n_eval_episodes
        self.save_top_k_ctrl, self.save_top_k_dstb = save_top_k_ctrl, save_top_k_dstb
        self.softmax_rationality, self.opponent_sampling = softmax_rationality, opponent_sampling
        super().__init__(policy, env, *args, ctrl_action_dim=ctrl_action_dim, **kwargs)

    @abstractmethod
    def _step_cost(self) -> float:
        """What a step of all envs costs with its share of the updates, roughly in milliseconds on a cheap simulator."""

    @abstractmethod
    def _archived_slices(self) -> list[slice] | None:
        """The groups of envs that meet archived opponents from now on; None to go on with those they have."""

    def _setup_model(self) -> None:
        super()._setup_model()
        self.leaderboard: Leaderboard | None = None
        if self.use_leaderboard:
            limits = self.save_top_k_ctrl, self.save_top_k_dstb
            self.leaderboard = Leaderboard(*limits, self.softmax_rationality, self.opponent_sampling)
        self._opponents: list[tuple[slice, Act]] = []
        self._league_folder: Path | None = None

    def _adopt_env(self) -> None:
        super()._adopt_env()
        self._evaluator: LeagueEvaluator | None = None
        if self.leaderboard_eval_env is not None:
            self.leaderboard_eval_env = with_critic_obs(self.leaderboard_eval_env, self.critic_only or ())
            batch: Any = as_batch(self.leaderboard_eval_env, monitor_wrapper=False)
            self._check_spaces(batch)
            with observed_with(batch, None):
                open_port(batch, self._mode)

    def _excluded_save_params(self) -> list[str]:
        derived = ["leaderboard", "leaderboard_eval_env", "_evaluator", "_opponents", "_league_folder"]
        return [*super()._excluded_save_params(), *derived]

    def _get_torch_save_params(self) -> tuple[list[str], list[str]]:
        state_dicts, variables = super()._get_torch_save_params()
        return [*state_dicts, "policy.dstb_actor.optimizer", *["leaderboard"] * self.use_leaderboard], variables

    def _with_own_parts(self, parameters: dict[str, Any]) -> dict[str, Any]:
        if self.leaderboard is None:
            return {name: state for name, state in parameters.items() if name != "leaderboard"}
        return {"leaderboard": self.leaderboard.state_dict()} | parameters

    def _rate(self, own: float | Schedule | None, otherwise: float) -> float:
        """The present value of a learning rate keyword."""
        return otherwise if own is None else FloatSchedule(own)(self._current_progress_remaining)

    def _archived_disturbances(self) -> list[Act]:
        past = [] if self.leaderboard is None else [self._revived(1, m.agent) for m in self.leaderboard.dstbs]
        statistics = self._wrapper_statistics()
        return [partial(lambda act, obs: act(standardized(obs, statistics)), one) for one in past]

    def _revived(self, side: int, weights: dict[str, th.Tensor]) -> Act:
        past = PastActor(self._players[side], self.policy)
        past.load_state_dict(weights)
        return partial(controls, past)

    def learn(self, total_timesteps: int, *args: Any, **kwargs: Any) -> Self:
        super().learn(total_timesteps, *args, **kwargs)
        if self.leaderboard is not None and (self._round_is_due() or not self.leaderboard.ctrl_steps):
            self._play_round(self.leaderboard)
            self.logger.dump(self.num_timesteps)
        return self

    def _start_rollout(self) -> Port:
        if (league := self.leaderboard) is not None:
            if self._round_is_due():
                self._play_round(league)
            if league.dstb_steps and (slices := self._archived_slices()) is not None:
                drawn = np.random.choice(len(league.dstb_steps), len(slices), p=league.opponent_weights())
                opponents = [self._revived(1, league.dstbs[i].agent) for i in drawn]
                self._opponents = list(zip(slices, opponents, strict=True))
        return super()._start_rollout()

    def _step_envs(self, port: Port, actions: th.Tensor) -> tuple[Step, np.ndarray]:
        if self._opponents:
            obs, actions = to_device(self._last_obs, self.device), actions.clone()
            for envs, opponent in self._opponents:
                actions[envs, self.ctrl_action_dim :] = opponent(map_parts(lambda part, envs=envs: part[envs], obs))
        return super()._step_envs(port, actions)

    def _round_is_due(self) -> bool:
        if self.leaderboard_freq is not None:
            return self._steps_learned // self.leaderboard_freq > self._league_step // self.leaderboard_freq
        # Costs are modelled and not timed, so that a seed still decides the run.
        affordable = self._league_cost <= _SHARE * self._step_cost() * self._steps_learned / self.n_envs
        waited = self._steps_learned - self._league_step
        return affordable and waited >= max(1, (self.schedule_steps or self._total_timesteps) / _ROUNDS)

    def _play_round(self, league: Leaderboard) -> None:
        env: Any = self.env if self.leaderboard_eval_env is None else self.leaderboard_eval_env
        if self._evaluator is None:
            n_envs = 32 if isinstance(env, str) else getattr(env, "num_envs", 1)
            self._evaluator = LeagueEvaluator(env, self.n_eval_episodes or min(max(n_envs, 8), 256), self.seed or 0)
        evaluator = self._evaluator
        self.policy.set_training_mode(False)
        ctrl, dstb = (PastActor(player, self.policy).state_dict() for player in self._players)
        with opened(evaluator, self.mode, self._wrapper_statistics(), self._memory) as port:

            def play(ctrl: Any, dstb: Any) -> float:
                opponent = None if dstb is None else self._revived(1, dstb)
                return score(evaluator, port, self.ctrl_action_dim, self._revived(0, ctrl), opponent)

            league.admit(self._steps_learned, ctrl, dstb, play)
        self._league_step = self._steps_learned
        self._league_cost += port.n_steps * (0.6 + port.n_envs / 512)
        if self.env is not None and simulator(port.env) is simulator(self.env):
            # The league left the env seeded for its own starts.
            self.env.seed(int(np.random.randint(2**30)))
            self._last_obs = None
        self.logger.record("league/nash_gap", league.nash_gap)
        self.logger.record("league/worst_score", float(league.newest.min()))
        self.logger.record("league/opponents", len(league.dstb_steps))
        if self.leaderboard_dir is not None:
            self._write_round(league, Path(self.leaderboard_dir))

    def _write_round(self, league: Leaderboard, parent: Path) -> None:
        if self._league_folder is None:
            parent.mkdir(parents=True, exist_ok=True)
            self._league_folder = Path(tempfile.mkdtemp(prefix=time.strftime("%Y%m%d-%H%M%S-"), dir=parent))
        self.save(self._league_folder / f"step_{self._steps_learned}.zip")
        (self._league_folder / "board.txt").write_text(f"{league}\n", encoding="utf-8")
