"""Plays pairings of a control and a disturbance, all from the same starts."""

import os
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

import numpy as np
import torch as th

from safety_sb3._observations import Obs, parts
from safety_sb3.controller import Controller, as_controller, require_spaces
from safety_sb3.errors import ContractError
from safety_sb3.league.board import Leaderboard
from safety_sb3.loading import load
from safety_sb3.modes import Mode
from safety_sb3.questions import controls, disturbances
from safety_sb3.registry import get_mode
from safety_sb3.stepping.arena import arena, reseed
from safety_sb3.stepping.batching import AnyEnv
from safety_sb3.stepping.episodes import run_episodes
from safety_sb3.stepping.game import Act, control_dim, declared_control_dim, scripted, split, together
from safety_sb3.stepping.memory import Memory, longest, seen_with
from safety_sb3.stepping.ports import Port, open_port
from safety_sb3.stepping.user_normalizer import Statistics, find_normalizer, in_env_units


def _play_on(port: Port, model: Controller, method: Callable[[Controller, Obs], th.Tensor], obs: Obs) -> th.Tensor:
    return method(
        model, obs if port.memory is None else seen_with(model.traits.memory, port.env.observation_space, obs)
    )


class LeagueEvaluator:
    """Scores controls against disturbances. A pairing's episodes run as one batch across the env's copies.

    Every pairing starts from the same states, which it gets by seeding the env. It warns if the env ignores that.

    Args:
        env: A game env of any kind, or its id.
        n_eval_episodes: The episodes for each pairing.
        seed: Chooses the starts.
        max_ep_steps: Ends episodes earlier than the env would.
    """

    def __init__(self, env: AnyEnv, n_eval_episodes: int = 100, seed: int = 0, max_ep_steps: int | None = None) -> None:
        if n_eval_episodes < 1:
            raise ContractError(f"n_eval_episodes={n_eval_episodes} is too few episodes. Pass 1 or more.")
        self.env, self.n_eval_episodes, self.seed, self.max_ep_steps = env, n_eval_episodes, seed, max_ep_steps
        self.first_starts: np.ndarray | None = None

    def rank(self, agents: Mapping[str, Any] | Sequence[Any], mode: str | None = None) -> Leaderboard:
        """Play every agent's control against every agent's disturbance, and against the idle one.

        Args:
            agents: Learners, controllers or checkpoint paths, as a list or by name. They may come from different runs
                and algorithms. A one-player learner enters with its control only.
            mode: The mode by which episodes are judged; by default the one that the agents share.

        Returns:
            A `Leaderboard` that holds them all.
        """
        if not isinstance(agents, Mapping):
            agents = {
                os.fspath(agent) if isinstance(agent, str | os.PathLike) else f"{i}: {type(agent).__name__}": agent
                for i, agent in enumerate(agents)
            }
        models = {
            name: as_controller(load(agent) if isinstance(agent, str | os.PathLike) else agent, "The league")
            for name, agent in agents.items()
        }
        modes = {mode or model.mode.name: mode or model.mode for model in models.values()}
        if len(modes) != 1:
            raise ContractError(
                f"Ranking needs agents of one mode, but got {sorted(modes)}. Pass at least one agent, and "
                "mode= if their modes differ."
            )
        board = Leaderboard(len(models), len(models))
        memory = longest(*(model.traits.memory for model in models.values()))
        with opened(self, modes.popitem()[1], None, memory) as port:
            width = int(np.prod(next(iter(models.values())).action_space.shape or ()))
            dim = control_dim(port.env, declared_control_dim(port.env) or width)
            for name, model in models.items():
                require_spaces(model, port.env, split(port.env.action_space, dim)[0])
                ready = model.for_env(port.env)
                ctrl, dstb = (partial(_play_on, port, ready, method) for method in (controls, disturbances))
                board.admit(
                    model.steps_learned,
                    ctrl,
                    None if model.disturbance_space is None else dstb,
                    partial(score, self, port, dim),
                    name,
                )
        return board


@contextmanager
def opened(
    evaluator: LeagueEvaluator, mode: str | Mode, statistics: Statistics | None, memory: Memory | None = None
) -> Iterator[Port]:
    """A port on its env."""
    with arena(evaluator.env, evaluator.n_eval_episodes, statistics, evaluator.seed) as batch:
        yield open_port(batch, get_mode(mode), memory)


def score(evaluator: LeagueEvaluator, port: Port, dim: int, ctrl: Act, dstb: Act | None) -> float:
    """Of one pairing."""
    act = together(ctrl, dstb or scripted(None, split(port.env.action_space, dim)[1]))
    fingerprints: list[float] = []

    def new_round(played: int) -> Obs:
        reseed(port.env, evaluator.seed + played)
        obs = port.reset()
        raw = in_env_units(find_normalizer(port.env), obs)
        fingerprints.append(sum(float(th.as_tensor(part).cpu().double().sum()) for part in parts(raw).values()))
        return obs

    episodes = run_episodes(port, act, None, evaluator.n_eval_episodes, evaluator.max_ep_steps, new_round)
    if evaluator.first_starts is None:
        evaluator.first_starts = np.array(fingerprints)
    elif not np.allclose(fingerprints, evaluator.first_starts):
        warnings.warn(
            "The league's env ignores its seed, so pairings start from different states and their scores are "
            "noisier. Make its seed() or reset(seed=) decide the starts.",
            stacklevel=1,
        )
    return float(episodes["won" if port.mode.is_margin else "total"].mean())
