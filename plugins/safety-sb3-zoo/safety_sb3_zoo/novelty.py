"""Exploration by novelty. Nothing may be added to a margin, so there it steers only what is tried and from where."""

import math
from typing import Any

import numpy as np
import torch as th
from gymnasium import spaces
from stable_baselines3.common.type_aliases import ReplayBufferSamples

import safety_sb3 as s3
from safety_sb3_zoo import restarts
from safety_sb3_zoo.measures import Distillation, VisitCounts
from safety_sb3_zoo.returning import Guide, with_lessons

_MEASURES = {"counts": VisitCounts, "distillation": Distillation}
_BOX_CANDIDATES = 8


class NoveltySeeker(s3.OffPolicyLearner):
    """What `NoveltyDQN` and `NoveltySAC` add to their algorithms.

    Args:
        policy: As for the algorithm.
        env: An env of any kind.
        args: As for the algorithm.
        novelty: `"counts"` of visits, for observations that repeat exactly; or `"distillation"` of a random network.
            By default counts, unless the observation has floats.
        novel_actions: The share of steps that take the action which is newest in their state.
        novel_starts: The share of episodes that start from a rarely seen state, in place of the env's own start. It
            needs an env with an attribute `state` and a method `place`, as every `System` has, or a deterministic one
            that `NoveltyDQN` can map. By default 0.5 on such an env, and otherwise 0.
        bonus: For Cumulative only: the reward that is added for arriving in a new state. By default 0.1.
        kwargs: The algorithm's keywords, and those of every learner.
    """

    _is_mapped = False

    def __init__(
        self,
        policy: Any,
        env: Any,
        *args: Any,
        novelty: str | None = None,
        novel_actions: float = 0.25,
        novel_starts: float | None = None,
        bonus: float | None = None,
        **kwargs: Any,
    ) -> None:
        if novelty not in (None, *_MEASURES):
            raise s3.ContractError(f"novelty={novelty!r} is unknown. Pass 'counts' or 'distillation'.")
        for name, share in (("novel_actions", novel_actions), ("novel_starts", novel_starts or 0)):
            if not 0 <= share <= 1:
                raise s3.ContractError(f"{name}={share} is no share. Pass a number from 0 to 1.")
        if bonus and s3.get_mode(kwargs.get("mode") or self.mode).is_margin:
            raise s3.ContractError("A bonus on a margin would make unsafe states look safe. Leave bonus out.")
        self.novelty, self.novel_actions, self.novel_starts, self.bonus = novelty, novel_actions, novel_starts, bonus
        super().__init__(policy, env, *args, **kwargs)

    def _setup_model(self) -> None:
        super()._setup_model()
        space = self.observation_space
        pieces: Any = space.values() if isinstance(space, spaces.Dict) else [space]
        has_floats = any(np.issubdtype(piece.dtype, np.floating) for piece in pieces)
        self.novelty = self.novelty or ("distillation" if has_floats else "counts")
        if self.novelty == "counts" and isinstance(self.action_space, spaces.Box):
            # Continuous actions never repeat.
            pairs: Any = Distillation
        else:
            pairs = _MEASURES[self.novelty]
        self._width = sum(math.prod(piece.shape) for piece in pieces)
        self.state_novelty: Any = _MEASURES[self.novelty](self._width, self.device)
        self.action_novelty: Any = pairs(self._width + math.prod(self.action_space.shape or ()), self.device)
        self._archive, self._placed_env, self._restart_share = restarts.Archive(), None, 0.0

    def _get_torch_save_params(self) -> tuple[list[str], list[str]]:
        networks, variables = super()._get_torch_save_params()
        return [*networks, "state_novelty", "action_novelty"], variables

    def _excluded_save_params(self) -> list[str]:
        return [*super()._excluded_save_params(), "_archive", "_placed_env", "_moved", "_guide"]

    def _rows(self, obs: Any) -> th.Tensor:
        """The observations as flat rows, without any history."""
        pieces = [obs[key] for key in self.observation_space] if isinstance(obs, dict) else [obs]  # type: ignore[attr-defined]
        rows = [th.as_tensor(piece, device=self.device).reshape(len(piece), -1).float() for piece in pieces]
        return th.cat(rows, dim=1)[:, : self._width]

    def explore(self, obs: Any, actions: th.Tensor) -> th.Tensor:
        rows, actions = self._rows(obs), actions.clone()
        if len(chosen := np.flatnonzero(np.random.random(len(rows)) < self.novel_actions)):
            if isinstance(self.action_space, spaces.Discrete):
                # In a random order, so that ties are broken at random.
                options = th.rand(len(chosen), int(self.action_space.n), 1, device=self.device).argsort(dim=1)
            else:
                options = actions.new_empty(len(chosen), _BOX_CANDIDATES, actions.shape[1]).uniform_(-1, 1)
            pairs = th.cat([rows[chosen, None].expand(-1, options.shape[1], -1), options], dim=2)
            newest = self.action_novelty(pairs.flatten(0, 1)).reshape(len(chosen), -1).argmax(dim=1)
            actions[chosen] = options[range(len(chosen)), newest]
        self.action_novelty.visit(th.cat([rows, actions], dim=1))
        return actions

    def after_step(self, arrived: Any, ended: np.ndarray, failed: np.ndarray) -> Any:
        rows = self._rows(arrived)
        is_new = (self.state_novelty(rows) >= 1).cpu().numpy() & ~ended & ~failed
        self.state_novelty.visit(rows)
        if self._placed_env is not self.env and not ended.all():
            self._placed_env, self._restart_share = self.env, self._share_of_restarts(rows, ~ended)  # type: ignore[assignment]
        self._moved = moves = ended & (np.random.random(len(ended)) < self._restart_share)
        if not (self._restart_share and (is_new.any() or moves.any())):
            return None
        states = restarts.states_of(self.env)
        self._archive.add(states[is_new], rows[is_new])
        if not (moves.any() and self._archive.states):
            return None
        states[moves] = self._archive.choose(int(moves.sum()), self.state_novelty)
        return restarts.place(self.env, states)

    def _share_of_restarts(self, rows: th.Tensor, running: np.ndarray) -> float:
        if self.novel_starts == 0:
            return 0.0
        # `place` goes round any wrapper, so it must give what the step has just given.
        if restarts.can_be_placed(self.env):
            again = self._rows(restarts.place(self.env, restarts.states_of(self.env)))
            if again.shape == rows.shape and th.allclose(again[running], rows[running], atol=1e-6):
                return self.novel_starts or 0.5
        if self.novel_starts is None or self._is_mapped:
            return 0.0
        raise s3.ContractError(
            "novel_starts needs an env whose method place(state) gives the observation that belongs to its attribute "
            "state, with no wrapper that changes it. Add those two, or pass novel_starts=0."
        )

    def sample_targets(self, buffer: Any, batch_size: int) -> ReplayBufferSamples:
        batch = super().sample_targets(buffer, batch_size)
        if self.learning_mode.is_margin:
            return batch
        # Measured now, since what was new when it was stored no longer is.
        novelty = self.state_novelty(self._rows(batch.next_observations))[:, None]
        return batch._replace(rewards=batch.rewards + (0.1 if self.bonus is None else self.bonus) * novelty)


class AbstractNoveltyDQN(NoveltySeeker, s3.AbstractDQN):
    """DQN that explores by novelty, in the mode given as `mode=`. Parameters as for `NoveltySeeker`.

    With counts, it maps the env for as long as that proves deterministic. The map is not saved.
    """

    algorithm = "NoveltyDQN"

    def _setup_model(self) -> None:
        super()._setup_model()
        self._guide: Any = None

    @property
    def _is_mapped(self) -> bool:  # type: ignore[override]
        is_plain = not (self.history or self.get_vec_normalize_env())
        is_countable = self.novelty == "counts" and isinstance(self.replay_buffer, s3.ReachAvoidReplayBuffer)
        return is_plain and is_countable and (self._guide is None or self._guide.atlas.is_true)

    def set_env(self, env: Any, force_reset: bool = True) -> None:
        super().set_env(env, force_reset)
        self._guide = None

    def explore(self, obs: Any, actions: th.Tensor) -> th.Tensor:
        if not self._is_mapped:
            return super().explore(obs, actions)
        self._guide = self._guide or Guide(self.n_envs, int(self.action_space.n))  # type: ignore[attr-defined]
        # Placing an env is quicker than leading it back.
        returns = 0.0 if self._restart_share else 0.5 if self.novel_starts is None else self.novel_starts
        keys, chosen = self.state_novelty.hashes(self._rows(obs)), actions.numpy(force=True).ravel()
        steered = self._guide.steer(keys, chosen, returns, self.novel_actions)
        return th.as_tensor(steered).to(actions).view_as(actions)

    def after_step(self, arrived: Any, ended: np.ndarray, failed: np.ndarray) -> Any:
        placed = super().after_step(arrived, ended, failed)
        if self._is_mapped:
            self._guide.begins = ended if placed is None else ended & ~self._moved
            self._guide.arrivals = self.state_novelty.hashes(self._rows(arrived))
        return placed

    def _on_step(self) -> None:
        super()._on_step()
        if self._is_mapped:
            self._guide.note(self.replay_buffer, self.learning_mode)

    @th.no_grad()
    def sample_targets(self, buffer: Any, batch_size: int) -> ReplayBufferSamples:
        # A buffer that weighs its rows expects the batch to be its own.
        has_lessons = self._is_mapped and self._guide and self._guide.lessons and not buffer.is_weighted
        if not (has_lessons and (n := batch_size // 4)):
            return super().sample_targets(buffer, batch_size)
        usual, lessons = (
            super().sample_targets(buffer, batch_size - 2 * n),
            super().sample_targets(self._guide.lessons, n),
        )
        return with_lessons(usual, lessons, self.q_net(lessons.observations))


class AbstractNoveltySAC(NoveltySeeker, s3.AbstractSAC1P):
    """SAC that explores by novelty, in the mode given as `mode=`. Parameters as for `NoveltySeeker`."""

    algorithm = "NoveltySAC"
