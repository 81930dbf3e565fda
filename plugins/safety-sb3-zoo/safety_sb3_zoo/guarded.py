"""Learners of a task that learn their own safety filter beside it, and practise behind that."""

import math
from typing import Any

import safety_sb3 as s3
from safety_sb3_zoo.guard import Guard, Spaces, Terms


class Guarded:
    """What `CumulativeGuardedSAC1P` and `CumulativeGuardedPPO1P` add to their algorithms.

    A Safety learner learns from every step that the policy takes, and its `BarrierFilter` guards the next ones.
    `predict` is the policy alone. Deploy it behind `shield`.

    Args:
        policy: As for the algorithm.
        env: An env of any kind with a task's reward and margins, as `with_margins` makes it.
        args: As for the algorithm.
        intervention_cost: What the policy pays when the filter acts, in units of a step's mean reward. In a Box, it
            pays in proportion to the change, and in full for one of half the Box's width.
        failure_cost: What it pays for a step with `g < 0`, in those units.
        failure_rate: The share of a run's steps that may fail. Each failure raises the filter's threshold, which sinks
            again as this allows: fast at first, and hardly at all near the end.
        filter_kwargs: Keywords of the filter's `SafetySAC1P`, or with Discrete actions its `SafetyDQN1P`.
        kwargs: The algorithm's keywords, and those of every learner.
    """

    learns_task = True
    env: Any
    device: Any
    observation_space: Any
    action_space: Any
    _current_progress_remaining: float
    _wrap_env: Any

    def __init__(
        self,
        policy: Any,
        env: Any,
        *args: Any,
        intervention_cost: float = 1.0,
        failure_cost: float = 10.0,
        failure_rate: float = 5e-4,
        filter_kwargs: dict[str, Any] | None = None,
        **kwargs: Any,
    ) -> None:
        if not (0 <= intervention_cost < math.inf and 0 <= failure_cost < math.inf):
            raise s3.ContractError(f"Pass costs of 0 or more, not {intervention_cost} and {failure_cost}.")
        if not 0 <= failure_rate < 1:
            raise s3.ContractError(f"failure_rate={failure_rate} is no share. Pass a number from 0 up to 1.")
        self.intervention_cost, self.failure_cost, self.failure_rate = intervention_cost, failure_cost, failure_rate
        self.filter_kwargs = filter_kwargs
        super().__init__(policy, env, *args, **kwargs)  # type: ignore[call-arg]

    def _guarding(self, env: Any) -> Guard:
        costs = self.intervention_cost, self.failure_cost, self.failure_rate
        return Guard(env, Terms(*costs, self.filter_kwargs or {}), self.device)

    def _setup_model(self) -> None:
        given = self.env.venv if isinstance(self.env, Guard) else self.env
        self.guard = self._guarding(given or Spaces(1, self.observation_space, self.action_space, self.device))
        self.env = given and self.guard
        super()._setup_model()  # type: ignore[misc]
        # Only now, since that has seeded the generators.
        self.guard.renew_keeper()

    def set_env(self, env: Any, force_reset: bool = True) -> None:
        """Go on with another env of the same spaces. The filter keeps what it has learned, but not its steps.

        Args:
            env: The new env.
            force_reset: Ignored, since new episodes always begin.
        """
        guard = self._guarding(env.venv if isinstance(env, Guard) else self._wrap_env(env))
        guard.renew_keeper()
        guard.load_state_dict(self.guard.state_dict())
        super().set_env(guard)  # type: ignore[misc]
        guard.helper, self.guard = self.guard.helper, guard

    def _get_torch_save_params(self) -> tuple[list[str], list[str]]:
        networks, variables = super()._get_torch_save_params()  # type: ignore[misc]
        return [*networks, "guard"], variables

    def _update_current_progress_remaining(self, num_timesteps: int, total_timesteps: int) -> None:
        super()._update_current_progress_remaining(num_timesteps, total_timesteps)  # type: ignore[misc]
        self.guard.keeper.progress = 1 - self._current_progress_remaining

    def start_behind(self, shield: s3.SafetyFilter) -> None:
        """Let a finished filter guard the first quarter of the run too, while its own is still poor. It is not saved.

        Args:
            shield: A filter for this env, such as one that `protect` made.
        """
        if not isinstance(shield, s3.SafetyFilter):
            raise s3.ContractError(f"A {type(shield).__name__} is not a filter. Pass what protect or load_filter gave.")
        shield.require_ready()
        self.guard.helper = shield

    @property
    def n_failures(self) -> int:
        """The steps of all training at which `g` was below 0."""
        return int(self.guard.figures["failures"])

    @property
    def shield(self) -> s3.BarrierFilter:
        """The filter as it stands, built anew at each reading. It is certified from `certify` until `learn`."""
        return self.guard.filter()

    def certify(self, env: Any, epsilon: float = 0.01, **kwargs: Any) -> s3.Certificate:
        """Certify the filter with this policy as its driver, and keep the certificate, which `save` then writes too.

        Args:
            env: An env like the one that it learned on.
            epsilon: The highest share of the covered starts that may fail.
            kwargs: Those of `safety_sb3.certify`.
        """
        self.guard.certificate = s3.certify(self.shield, env, epsilon, nominal=self, **kwargs)
        return self.guard.certificate


class CumulativeGuardedSAC1P(Guarded, s3.CumulativeSAC1P):
    """SAC behind a filter that it learns beside the task. Parameters as for `Guarded`."""

    algorithm = "GuardedSAC"


class CumulativeGuardedPPO1P(Guarded, s3.CumulativePPO1P):
    """PPO behind a filter that it learns beside the task. Parameters as for `Guarded`."""

    algorithm = "GuardedPPO"
