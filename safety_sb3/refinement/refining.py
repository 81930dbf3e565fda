"""`refine`: its checks, and the order of its stages."""

import math
import warnings
from numbers import Real
from typing import Any

import torch as th
from gymnasium import spaces
from stable_baselines3.common.preprocessing import get_action_dim, is_image_space
from tqdm.auto import tqdm

from safety_sb3._observations import parts
from safety_sb3._torch import making_float32, outside_inference_mode
from safety_sb3.controller import Controller, as_controller, name_of, observed_space, require_spaces
from safety_sb3.errors import ContractError, require_counts
from safety_sb3.learned import RefinedController
from safety_sb3.modes import REACH_AVOID, SAFETY, TWO_STAGE_GOALS
from safety_sb3.networks.privileged import without
from safety_sb3.refinement.budget import Budget, Ledger
from safety_sb3.refinement.procedure import Procedure
from safety_sb3.stepping.allowance import OutOfStepsError
from safety_sb3.stepping.arena import derived_seed
from safety_sb3.stepping.batching import AnyEnv, BatchedEnv
from safety_sb3.stepping.game import control_dim, has_disturbance, refuse_game, split
from safety_sb3.verify.contests import contest
from safety_sb3.verify.drivers import require_driver

_MOST_STATES = 2048
"""The most entries of an observation, with categories one-hot."""


def refine(
    model: Any,
    env: AnyEnv,
    nominal: Any = None,
    risk: float | None = None,
    seed: int = 0,
    *,
    effort: float = 1.0,
    steps: int | None = None,
    improve: bool = True,
    width: int | None = None,
    max_ep_steps: int | None = None,
    early_end: str | None = None,
    progress_bar: bool | None = None,
) -> Any:
    """Improve a trained model's controller, and then fit its V and Q to real rollouts of that controller.

    A learner is changed in place. It then acts, judges, saves and exports with what was fitted, until further `learn`
    discards that. If fresh episodes show that refining did not help, it warns and leaves the model as it was. Either
    way, `model.refinement` is a `RefinementReport`. A `Controller` stays as it is, and a new one is returned.

    Args:
        model: A Safety or ReachAvoid learner or `Controller`, of one or two players. It must not observe images.
        env: An env of any kind with the model's spaces, or its id. Many copies, such as 1,024, are much faster. If it
            names its margins, the refined model has a value for each.
        nominal: The controller that will drive behind a filter, as in `certify`. The value is then also fitted where
            that driving goes. In reach-avoid, it then also requires that no failure follows the arrival.
        risk: For a random env. `V >= 0` then means that the controller wins with probability at least `1 - risk`. By
            default the zero level is set so that about 0.6% of the states that are called safe fail, but no higher
            than `risk=0.05` would set it, and no lower than `risk=0.5`.
        seed: Decides the result, together with the state of an env that cannot be seeded.
        effort: A factor on the default budget of env steps and gradient steps, which grows with the observation's size.
        steps: The most env steps to take, summed over all envs. If they cannot hold the rounds of episodes that it
            needs, it refuses, and says how many would. The default is at most 14 million, times any `effort` above 1.
        improve: Whether to look for a better controller, and on a game for a stronger adversary.
        width: The most units in a hidden layer, such as 32, for a filter that must fit a small processor. Smaller
            networks then take over from the model's, even if they do worse. By default that of an earlier `refine`.
        max_ep_steps: Ends episodes earlier than the env would.
        early_end: As in `evaluate`.
        progress_bar: Whether to show progress, and the report at the end; by default only on a terminal.

    Returns:
        The learner; or the new controller, which has the attribute `refinement`, if that is the better one.
    """
    before = require_refinable(model)
    _check_numbers(risk, effort)
    require_counts(steps=steps, width=width, max_ep_steps=max_ep_steps)
    if width is None and isinstance(before, RefinedController):
        width = before.fit.width
    if nominal is not None:
        require_driver(nominal)
    hidden, ledger = None if progress_bar is None else not progress_bar, Ledger(steps, effort)
    # A certificate or an evaluation with the same seed must not meet the starts that were fitted to.
    with (
        outside_inference_mode(),
        making_float32(),
        th.enable_grad(),
        ledger.counted(),
        contest("refine", before, env, 32, derived_seed(seed, 16)) as match,
        tqdm(disable=hidden, leave=False, unit_scale=True) as bar,
    ):
        _require_same_game(before, match.env)
        port, traits = match.open_port(before.mode), before.traits
        # Past observations repeat much of the present one, but each past control adds to what must be told apart.
        n_states = spaces.flatdim(without(observed_space(before), traits.critic_only))
        n_states += (traits.memory.length if traits.memory else 0) * spaces.flatdim(before.action_space)
        budget = Budget.for_problem(n_states, port.n_envs, steps, effort, bar, traits.time_scale, risk)
        settings = max_ep_steps, early_end, nominal is not None, risk, width, improve
        try:
            run = Procedure(match.controller, port, budget, ledger, *settings)
            run.measure(nominal)
            report, is_shown = run.judge(nominal), not bar.disable
        except OutOfStepsError:
            raise ledger.refusal() from None
    if not report.is_kept:
        warnings.warn(
            f"refine did not help. Give it more steps or effort, or use the model as it is.\n{report}", stacklevel=2
        )
    elif is_shown:
        tqdm.write(str(report))
    after = run.refined(run.fit.frozen()) if report.is_kept else None
    if isinstance(model, Controller):
        if after is None:
            return model
        (after := after.snapshot().to(after.device)).refinement = report
        return after
    model.keep_refinement(after, report)
    return model


def _require_same_game(model: Controller, env: BatchedEnv) -> None:
    sides = [env.action_space]
    if model.disturbance_space is None:
        refuse_game(env, name_of(model))
    elif has_disturbance(model.action_space, env.action_space):
        sides = [*split(env.action_space, control_dim(env, get_action_dim(model.action_space)))]
    require_spaces(model, env, sides[0])
    if sides != (own := [one for one in (model.action_space, model.disturbance_space) if one is not None]):
        raise ContractError(
            f"The model acts in {' and '.join(map(str, own))}, but the env has {env.action_space}. Build the env as it "
            "was built for training."
        )


def require_refinable(model: Any) -> Controller:
    """The model's controller, if `refine` can work on it."""
    name, controller = type(model).__name__, as_controller(model, "refine", claims=True, alone=True)
    if (mode := controller.mode) in TWO_STAGE_GOALS.values():
        raise ContractError(
            f"refine needs a safety_sb3 learner or a Controller, not a {name}. Refine each of its stages."
        )
    if mode.backup not in (SAFETY.backup, REACH_AVOID.backup):
        raise ContractError(
            f"refine knows the outcomes of Safety and ReachAvoid, not of {mode.name}. Use {name} as it is."
        )
    require_small(without(controller.observation_space, controller.traits.critic_only), "refine")
    return controller


def require_small(space: spaces.Space, user: str) -> None:
    """Refuse observations that a `Fit` is not made for."""
    if any(map(is_image_space, parts(space).values())) or spaces.flatdim(space) > _MOST_STATES:
        raise ContractError(
            f"{user} fits networks for states of up to {_MOST_STATES} numbers, not for images or {space}. "
            "Use a learner as it is, and let certify choose its threshold."
        )


def _check_numbers(risk: Any, effort: Any) -> None:
    if risk is not None and not (isinstance(risk, Real) and 0 < float(risk) < 1):
        raise ContractError(f"risk={risk!r} is no probability. Pass a number between 0 and 1, or None.")
    require_effort(effort)


def require_effort(effort: Any) -> None:
    """Check the argument of that name."""
    if not (isinstance(effort, Real) and 0 < float(effort) < math.inf):
        raise ContractError(f"effort={effort!r} is not usable. Pass a positive number; 1 is the default budget.")
