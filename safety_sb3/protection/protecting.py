"""`protect`: its checks, and what becomes of the work if it is cut short."""

import math
import os
from collections.abc import Callable, Mapping
from contextlib import ExitStack, closing
from itertools import pairwise
from numbers import Real
from typing import Any

import numpy as np
import torch as th
from tqdm.auto import tqdm

from safety_sb3._torch import making_float32
from safety_sb3.dynamics import as_dynamics
from safety_sb3.errors import CertificationError, ContractError, require_counts
from safety_sb3.protection.envs import batch_of
from safety_sb3.protection.finishing import Finish
from safety_sb3.protection.logged import logged_steps
from safety_sb3.protection.losses import Losses
from safety_sb3.protection.planning import Request
from safety_sb3.protection.progress import Progress
from safety_sb3.protection.resuming import Folder
from safety_sb3.protection.sizing import UNLIMITED, Size
from safety_sb3.protection.stages import Protection
from safety_sb3.refinement.refining import require_effort, require_small
from safety_sb3.shield.filter import SafetyFilter
from safety_sb3.stepping.allowance import Allowance, OutOfStepsError
from safety_sb3.stepping.arena import arena, derived_seed
from safety_sb3.stepping.episodes import require_meaning
from safety_sb3.verify.drivers import require_driver

_SHARES = 0.0, 0.04, 0.32, 0.56, 0.78, 1.0
"""Of the time, as each stage usually begins."""


class InterruptedProtectionError(CertificationError, KeyboardInterrupt):
    """Ctrl-C, with the best filter so far."""


def protect(
    env: Any,
    driver: Any,
    limits: Mapping[str, Callable[[Any], Any]] | None = None,
    epsilon: float = 0.01,
    confidence: float = 0.999,
    budget: int | None = None,
    dynamics: Any = None,
    early_end: str | None = None,
    workers: int = 1,
    seed: int | None = None,
    *,
    log: Any = None,
    horizon: int | None = None,
    effort: float = 1.0,
    max_flash: float | None = None,
    max_instructions: float | None = None,
    deadline: float | None = None,
    folder: str | os.PathLike[str] | None = None,
    progress_bar: bool | None = None,
) -> SafetyFilter:
    """From a simulator, its limits and a driver to a certified filter that lets the driver do its job.

    It lets the driver play, with pushes, and fits a model to those steps. Inside the model it learns a fallback and its
    value, and it then explores again behind the filter. Real episodes choose the rule and the threshold, for the
    highest score that is still safe, and fresh ones certify the result.

    Args:
        env: An env of any kind, its id, or a function that makes one. It keeps its own starts. An id or a function is
            much faster than one Gymnasium env, since it allows several copies.
        driver: The controller to protect, as `nominal` in `certify`: a model, or a function from a batch of NumPy
            observations to a batch of controls. One with memory needs a method `reset(indices)`.
        limits: By their names, functions of the observation that are `>= 0` where the limit is kept. The env's own
            reward is then the score. Without them, its reward must be the margin, as after `with_margins`.
        epsilon: The highest share of the covered starts that may fail.
        confidence: The probability that the result is not a wrong certificate.
        budget: A hard limit on the env's steps, summed over its copies and the certificate's included. By default it
            times the env, and takes what a few minutes allow besides the certificate.
        dynamics: A model of one step that is at hand at run time, as for `RolloutFilter`. The filter then looks ahead
            with it, unless networks alone do better. Its calls do not count against the budget.
        early_end: What it means when the env ends an episode with `g >= 0`: `"safe"` or `"failure"`. If that happens
            and this is not given, it refuses.
        workers: The cores to use: torch's threads, and processes for a slow env that a function or an id makes.
        seed: Makes the result repeatable.
        log: Steps that were recorded earlier: a `Log` of the logs plugin, or `Transitions`. They teach the model, and
            do not count against the budget. Their margins are not read, since the limits are the env's.
        horizon: The steps within which failures count; by default the env's time limit, or 1,000 if it has none.
        effort: A factor on the gradient steps.
        max_flash: The most bytes that the filter may take as C on a Cortex-M4F. With neither limit, one that sees up to
            eight numbers keeps to 128,000 and a million instructions, unless contacts need more. `math.inf` lifts that.
        max_instructions: The most that one step may take there.
        deadline: The seconds that a step or a reset may always take before it counts as hung; by default 10. An env
            that was seen to be slow gets more. An episode that hangs, raises or gives NaN counts as a failure.
        folder: Where it keeps its work after each stage. The same call with the same folder goes on from there.
        progress_bar: Whether to show progress, and the report at the end; by default only on a terminal.

    Returns:
        The filter, with its `certificate` and its `report`.

    Raises:
        CertificationError: If nothing could be certified, or on Ctrl-C. It says what held it back, and carries the
            best filter so far as `shield`, and its `report`.
    """
    require_counts(budget=budget, workers=workers, horizon=horizon)
    require_counts(0, seed=seed)
    require_driver(driver)
    require_meaning(early_end)
    require_effort(effort)
    if not (0 < epsilon < 1 and 0 < confidence < 1):
        raise ContractError(f"epsilon={epsilon} and confidence={confidence} must both lie between 0 and 1.")
    if deadline is not None and not deadline > 0:
        raise ContractError(f"deadline={deadline} is not usable. Pass a positive number of seconds, or math.inf.")
    size = _size_limit(max_flash, max_instructions, dynamics)
    if dynamics is not None:
        as_dynamics(dynamics)
    seed = int(np.random.randint(2**31) if seed is None else seed)
    with ExitStack() as stack:
        progress = Progress(progress_bar)
        allowance, is_shown = Allowance(int(budget) if budget else math.inf, progress.stepped), not progress.bar.disable
        stack.callback(th.set_num_threads, th.get_num_threads())
        th.set_num_threads(int(workers))
        for context in (closing(progress.bar), allowance.counted(), making_float32(), th.enable_grad()):
            stack.enter_context(context)
        given = batch_of(env, limits, budget, int(workers), stack, losses := Losses(), deadline)
        batch = stack.enter_context(arena(given, 1, None, derived_seed(seed, 17)))
        require_small(batch.observation_space, "protect")
        asked = float(epsilon), float(confidence), early_end, horizon and int(horizon), effort, seed
        request = Request(driver, *asked, None if log is None else logged_steps(log, batch), dynamics, size)
        shield = _run(Protection(batch, request, allowance, progress), folder, losses)
    if is_shown:
        tqdm.write(str(shield.report))
    return shield


def _size_limit(flash: float | None, instructions: float | None, dynamics: Any) -> Size | None:
    if flash is None and instructions is None:
        return None if dynamics is None else UNLIMITED
    if dynamics is not None:
        raise ContractError("A filter that looks ahead cannot be exported. Leave out dynamics, or the limits on size.")
    if not all(one is None or (isinstance(one, Real) and one > 0) for one in (flash, instructions)):
        raise ContractError(f"max_flash={flash!r} and max_instructions={instructions!r} must be positive numbers.")
    return Size(flash or math.inf, instructions or math.inf)


def _run(work: Protection, folder: str | os.PathLike[str] | None, losses: Losses) -> SafetyFilter:
    work.plan.require_room()
    kept = None if folder is None else Folder(folder, work)
    finish, n_done = Finish(work, kept), 0 if kept is None else kept.restore()
    try:
        for index, (stage, shares) in enumerate(zip(work.stages, pairwise(_SHARES), strict=False)):
            if index >= n_done:
                work.progress.begin_stage(*shares)
                stage()
                if kept is not None:
                    kept.save(index + 1)
        work.progress.begin_stage(*_SHARES[-2:])
        shield: Any = finish.certified()
        shield.report.notes.extend(losses.notes())
        return shield
    except (CertificationError, OutOfStepsError, KeyboardInterrupt) as cause:
        error: Any = cause
        if isinstance(cause, OutOfStepsError):
            error = CertificationError(
                f"The budget of {work.plan.allowance.limit:,} steps ran out before a filter was certified. Pass a "
                "larger budget or epsilon."
            )
        elif isinstance(cause, KeyboardInterrupt):
            error = InterruptedProtectionError("protect was interrupted before a filter was certified.")
        work.notes += losses.notes()
        error.args = (" ".join([str(error), *losses.notes()]),)
        error.shield, error.report = finish.best_so_far()
        raise error from (losses.first if error is cause else cause)
    except Exception as other:
        work.notes += losses.notes()
        for name, value in zip(("shield", "report"), finish.best_so_far(), strict=True):
            vars(other).setdefault(name, value)
        raise
    finally:
        if kept is not None:
            kept.save_counts()
