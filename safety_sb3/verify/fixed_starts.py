"""One episode from each of some chosen starts."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import closing
from copy import deepcopy
from dataclasses import dataclass
from functools import partial
from numbers import Real
from typing import Any

import gymnasium as gym
import numpy as np
from matplotlib.figure import Figure
from stable_baselines3.common.vec_env import DummyVecEnv

from safety_sb3._observations import Obs, parts
from safety_sb3.envs.system import System
from safety_sb3.errors import ContractError, require_counts
from safety_sb3.stepping.batching import PlainReward
from safety_sb3.stepping.episodes import run_episodes
from safety_sb3.stepping.reward_wrappers import gym_wrappers
from safety_sb3.verify.contests import contest

_AT_ONCE = 32
_WON, _LOST = "#2166ac", "#d7191c"


@dataclass(frozen=True)
class StartsReport:
    """What `evaluate_starts` found, with an entry for each start. Print it for a table.

    Attributes:
        starts: The options that each `reset` was given.
        value: The model's value of the start. NaN for a Cumulative learner.
        safe: Whether `g` was never negative after a step.
        won: Whether the episode was won, as in `evaluate`.
        arrival: The step at which the target was reached; for reach-and-stay, for good. NaN if it was not.
        lowest_margin: The episode's lowest `g`.
    """

    starts: list[dict[str, Any]]
    value: np.ndarray
    safe: np.ndarray
    won: np.ndarray
    arrival: np.ndarray
    lowest_margin: np.ndarray

    def __str__(self) -> str:
        labels = [", ".join(f"{key}={_shown(value)}" for key, value in start.items()) for start in self.starts]
        width = max(map(len, ["start", *labels]))
        lines = [f"{'start':<{width}}     value  outcome  arrival  lowest margin"]
        for i, label in enumerate(labels):
            outcome = "won" if self.won[i] else "safe" if self.safe[i] else "failed"
            arrival = "-" if np.isnan(self.arrival[i]) else f"{self.arrival[i]:.0f}"
            lines.append(
                f"{label:<{width}}  {self.value[i]:8.3g}  {outcome:<7}  {arrival:>7}  {self.lowest_margin[i]:13.3g}"
            )
        return "\n".join([*lines, f"Of {len(labels)} starts, {self.safe.sum()} were safe and {self.won.sum()} won."])

    def plot(self) -> Figure:
        """Draw the value, the lowest margin and any arrival against the option that varies, or the start's number."""
        varying = [key for key in self.starts[0] if all(isinstance(start.get(key), Real) for start in self.starts)]
        varying = [key for key in varying if len({start[key] for start in self.starts}) > 1]
        name, x = "start", np.arange(len(self.starts))
        if len(varying) == 1:
            name, x = varying[0], np.array([start[varying[0]] for start in self.starts])
        panels = {"value of the start": self.value, "lowest margin": self.lowest_margin, "arrival step": self.arrival}
        panels = {label: column for label, column in panels.items() if not np.isnan(column).all()}
        figure = Figure(figsize=(6.5, 0.8 + 1.7 * len(panels)), layout="constrained")
        axes = figure.subplots(len(panels), sharex=True, squeeze=False)[:, 0]
        for ax, (label, column) in zip(axes, panels.items(), strict=True):
            ax.axhline(0, color="black", linewidth=0.6)
            ax.plot(x[self.won], column[self.won], ".", color=_WON, label=f"won ({self.won.sum()})")
            ax.plot(x[~self.won], column[~self.won], "x", color=_LOST, label=f"not won ({(~self.won).sum()})")
            ax.set_ylabel(label)
        axes[-1].set_xlabel(name, parse_math=False)
        figure.legend(*axes[0].get_legend_handles_labels(), loc="outside upper center", ncols=2, frameon=False)
        return figure


def _shown(value: Any) -> str:
    if np.asarray(value).dtype.kind != "f":
        return str(value)
    return f"{value:.4g}" if np.ndim(value) == 0 else f"[{', '.join(f'{entry:.4g}' for entry in np.ravel(value))}]"


def evaluate_starts(
    model: Any,
    env: str | Callable[[], gym.Env],
    starts: Sequence[Any],
    seed: int = 0,
    *,
    adversary: Any = "auto",
    max_ep_steps: int | None = None,
    early_end: str | None = None,
) -> StartsReport:
    """Play a learner's deterministic controller once from each start. A start that the env does not take is refused.

    Each start is tried under three seeds and beside a plain `reset`. It is refused if the first observation depends on
    the seed, or does not depend on an option that varies. A `System` also refuses a start that has already failed.
    Other envs report no margin at their reset, so that cannot be checked for them.

    Args:
        model: A learner, a `Controller` or a `TwoStageController`.
        env: A Gymnasium id, or a function that returns a Gymnasium env.
        starts: For each, the dict that `reset` takes as `options`; or a state, which stands for `{"state": state}`.
            An env that is wrapped `with_starts` is put into such a state by its `place`.
        seed: Seeds whatever else is random.
        adversary: As in `evaluate`, but for `"worst"`.
        max_ep_steps: Ends episodes earlier than the env would.
        early_end: As in `evaluate`.
    """
    require_counts(max_ep_steps=max_ep_steps)
    options = [dict(start) if isinstance(start, Mapping) else {"state": np.asarray(start)} for start in starts]
    if not (options and all(options)):
        raise ContractError(
            "starts is empty, or holds an empty start, which would be a random one. Give each a state or options."
        )
    for start in options:
        if isinstance(start.get("state"), list | np.ndarray) and not _is_finite(start["state"]):
            raise ContractError(f"The start {start['state']} is not all finite numbers. Correct it.")
    if not (isinstance(env, str) or callable(env)):
        raise ContractError(f"Each start needs its own env. Pass an id or a function that builds one, not {env}.")
    make = partial(gym.make, env) if isinstance(env, str) else env
    copies = [_FixedStart(make()) for _ in options[:_AT_ONCE]]
    with closing(DummyVecEnv([partial(PlainReward, one) for one in copies])) as vector:
        copies[0].require_taken(options, seed)
        for start in options:
            if copies[0].start_margin(start) < 0:
                raise ContractError(f"The start {start} has already failed, with g < 0. Leave it out.")
        with contest("evaluate_starts", model, vector, len(options), seed) as match:
            (act,), port = match.against(adversary, only_one=True), match.open_port(match.controller.mode)
            rounds = []
            for first in range(0, len(options), len(copies)):
                for one, start in zip(copies, options[first:] + options[: len(copies)], strict=False):
                    one.options = start
                n = len(options[first:][: len(copies)])
                played = run_episodes(port, act, match.value, n, max_ep_steps, early_end=early_end)
                rounds.append(played[played["env"].argsort()])
    episodes = np.concatenate(rounds)
    arrival = np.where(episodes["arrived"], episodes["arrival"], np.nan)
    return StartsReport(
        options, episodes["start_value"], episodes["safe"], episodes["won"], arrival, episodes["lowest"]
    )


class _FixedStart(gym.Wrapper):
    """Every reset gets `options`."""

    options: dict[str, Any]

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[Any, dict[str, Any]]:
        placers: list[Any] = [wrapper for wrapper in gym_wrappers(self.env) if hasattr(wrapper, "next_start")]
        if placers and set(self.options) == {"state"}:
            placers[0].next_start = np.asarray(self.options["state"], float)
            return self.env.reset(seed=seed)
        try:
            return self.env.reset(seed=seed, options=deepcopy(self.options))
        except TypeError as error:
            if "unexpected keyword argument 'options'" not in str(error):
                raise
            raise ContractError(f"{error}. Add that keyword, or wrap the env with_starts and give states.") from error

    def require_taken(self, starts: list[dict[str, Any]], seed: int) -> None:
        """Refuse starts that the env ignores."""
        plain, differs = _flat(self.env.reset(seed=seed)[0]), False
        for self.options in starts:
            first, *others = (_flat(self.reset(seed=seed + i)[0]) for i in range(3))
            if not all(np.array_equal(first, other) for other in others):
                raise ContractError(
                    f"With options={self.options}, the env's first observation is still random, so the start is not "
                    "fixed. Make its reset take those options, or wrap it with_starts and give states."
                )
            differs |= not np.array_equal(first, plain)
        if not differs:
            raise ContractError(
                f"The env starts the same with and without options such as {starts[0]}, so it seems to ignore them. "
                "Make its reset take them, or add a start that differs from its own."
            )
        for key in {key for start in starts for key in start}:
            base, *rest = (start for start in starts if key in start)
            variants = [base | {key: start[key]} for start in rest if not np.array_equal(start[key], base[key])]
            if variants and all(np.array_equal(self._first_seen(base), self._first_seen(one)) for one in variants):
                raise ContractError(
                    f"The option {key!r} changes nothing in the env's first observation, so it seems to be ignored. "
                    "Check its spelling."
                )

    def _first_seen(self, start: dict[str, Any]) -> np.ndarray:
        self.options = start
        return _flat(self.reset(seed=0)[0])

    def start_margin(self, start: dict[str, Any]) -> float:
        """`g` of a start, which only a `System` tells; otherwise infinity."""
        env: Any = self.unwrapped
        self._first_seen(start)
        is_plain = isinstance(getattr(env, "system", None), System)
        return float(env.system.g(env.state)) if is_plain else np.inf


def _is_finite(state: Any) -> bool:
    return np.asarray(state).dtype.kind in "iufb" and bool(np.isfinite(state).all())


def _flat(obs: Obs) -> np.ndarray:
    return np.concatenate([np.ravel(part) for part in parts(obs).values()])
