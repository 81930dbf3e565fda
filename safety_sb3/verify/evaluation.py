"""Play episodes with a learned controller, and report how often it stays safe, wins, and was wrongly sure to."""

from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any

import gymnasium as gym
import numpy as np
import torch as th
from scipy.special import betaincinv
from stable_baselines3.common.vec_env import DummyVecEnv

from safety_sb3._observations import map_parts
from safety_sb3.engine.batching import AnyEnv, Batch, as_batch, simulator
from safety_sb3.engine.episodes import run_episodes
from safety_sb3.engine.learner import Learner
from safety_sb3.engine.ports import open_port
from safety_sb3.engine.user_normalizer import observed_with
from safety_sb3.errors import ContractError
from safety_sb3.modes import get_mode

__all__ = ["EvaluationReport", "evaluate"]

Interval = tuple[float, float]


@dataclass(frozen=True)
class EvaluationReport:
    """What `evaluate` found. Intervals are exact (Clopper-Pearson) and two-sided. Print it for a table.

    Attributes:
        n_episodes: The number of episodes played.
        confidence: The confidence of each interval.
        safe_rate: The share of episodes in which `g` was never negative.
        safe_interval: Its interval.
        success_rate: The share that was won: in reach-avoid, by reaching the target before any failure; otherwise by
            staying safe.
        success_interval: Its interval.
        n_certified: The number of episodes whose start the model valued `>= 0`. A Cumulative model certifies none.
        false_safe_rate: The share of those that was not won. 0 if there were none.
        false_safe_interval: Its interval; (0, 1) if there were none.
        lowest_margin: The lowest `g` of all episodes.
        mean_lowest_margin: The mean over episodes of their lowest `g`.
        mean_length: The mean number of steps.
        mean_return: The mean sum of rewards. It ranks Cumulative learners, and says little about margins.
    """

    n_episodes: int
    confidence: float
    safe_rate: float
    safe_interval: Interval
    success_rate: float
    success_interval: Interval
    n_certified: int
    false_safe_rate: float
    false_safe_interval: Interval
    lowest_margin: float
    mean_lowest_margin: float
    mean_length: float
    mean_return: float

    def __str__(self) -> str:
        def row(name: str, rate: float, interval: Interval) -> str:
            return f"{name:<14}{rate:7.1%}  [{interval[0]:.1%}, {interval[1]:.1%}]"

        false_safe = row("false safe", self.false_safe_rate, self.false_safe_interval)
        return "\n".join(
            [
                f"{self.n_episodes} episodes, {100 * self.confidence:g}% intervals",
                row("safe", self.safe_rate, self.safe_interval),
                row("success", self.success_rate, self.success_interval),
                f"{false_safe}  of {self.n_certified} starts valued >= 0",
                f"{'lowest margin':<14}{self.lowest_margin:7.3g}",
            ]
        )


def evaluate(
    model: Learner,
    env: AnyEnv,
    n_episodes: int = 1000,
    seed: int | None = None,
    *,
    deterministic: bool = True,
    max_ep_steps: int | None = None,
    confidence: float = 0.95,
    mode: str | None = None,
) -> EvaluationReport:
    """Play a learner's controller from the env's own starts.

    Each env plays a share of the episodes that is fixed in advance, so short episodes are not favoured. An episode
    counts up to its first failure, its end or `max_ep_steps`: the rates say nothing of what happens later.

    Args:
        model: Any learner.
        env: An env of any kind, or its id. If the model was trained behind a normalising wrapper, its statistics are
            applied exactly once, whether or not this env has such a wrapper.
        n_episodes: The number of episodes.
        seed: Seeds the env and the policy's noise, to make the result repeatable.
        deterministic: Whether to play the most likely action.
        max_ep_steps: Ends episodes earlier than the env would. An env without a time limit needs it.
        confidence: The confidence of each interval.
        mode: The mode by which episodes are judged; by default the model's own.
    """
    if not isinstance(model, Learner):
        raise ContractError(f"evaluate needs a safety_sb3 learner, not a {type(model).__name__}.")
    if n_episodes < 1 or (max_ep_steps is not None and max_ep_steps < 1) or not 0 < confidence < 1:
        raise ContractError(
            "Pass n_episodes >= 1, max_ep_steps >= 1 or None, and 0 < confidence < 1, "
            f"not {n_episodes}, {max_ep_steps} and {confidence}."
        )
    with ExitStack() as stack:
        if isinstance(env, str):
            env = stack.enter_context(closing(DummyVecEnv([partial(gym.make, env)] * min(n_episodes, 32))))
        batch = stack.enter_context(observed_with(as_batch(env, monitor_wrapper=False), model._wrapper_statistics()))
        _check_spaces(model, batch)
        if model.env is not None and simulator(batch) is simulator(model.env):
            if model._is_learning:
                raise ContractError("This is the training env, whose episodes it would cut. Pass a second instance.")
            # Training cannot pick its episodes up where it left them.
            model._last_obs = None
        stack.enter_context(_seeded(batch, seed))
        model.policy.set_training_mode(False)
        port = open_port(batch, get_mode(mode or model.mode))
        act = partial(model._act, deterministic=deterministic)
        episodes = run_episodes(port, act, model._value, n_episodes, max_ep_steps)
    certified = (episodes["start_value"] >= 0) & model._mode.is_margin
    return EvaluationReport(
        n_episodes,
        confidence,
        *_rate(episodes["safe"], confidence),
        *_rate(episodes["won"], confidence),
        int(certified.sum()),
        *_rate(~episodes["won"][certified], confidence),
        lowest_margin=float(episodes["lowest"].min()),
        mean_lowest_margin=float(episodes["lowest"].mean()),
        mean_length=float(episodes["length"].mean()),
        mean_return=float(episodes["total"].mean()),
    )


def _check_spaces(model: Learner, env: Batch) -> None:
    def shapes(space: gym.Space) -> Any:
        return map_parts(lambda part: (part.shape, gym.spaces.flatdim(part)), space)

    if shapes(env.observation_space) != shapes(model.observation_space) or shapes(env.action_space) != shapes(
        model.action_space
    ):
        raise ContractError(
            f"The model observes {model.observation_space} and acts in {model.action_space}, but the env has "
            f"{env.observation_space} and {env.action_space}. Build the env as it was built for training."
        )


@contextmanager
def _seeded(env: Batch, seed: int | None) -> Iterator[None]:
    """Seed the env and the global generators, and give the latter back as they were."""
    if seed is None:
        yield
        return
    numpy_state = np.random.get_state()
    with th.random.fork_rng(devices=range(th.cuda.device_count())):
        th.manual_seed(seed)
        np.random.seed(seed)
        env.seed(seed)
        try:
            yield
        finally:
            np.random.set_state(numpy_state)


def _rate(hits: np.ndarray, confidence: float) -> tuple[float, Interval]:
    k, n, tail = int(hits.sum()), len(hits), (1 - confidence) / 2
    low = float(betaincinv(k, n - k + 1, tail)) if k > 0 else 0.0
    high = float(betaincinv(k + 1, n - k, 1 - tail)) if k < n else 1.0
    return k / max(n, 1), (low, high)
