"""A model as it is deployed: functions of tensors in the env's units, with no branch on their values."""

from copy import copy, deepcopy
from typing import Any

import numpy as np
import torch as th
from gymnasium import spaces
from torch import nn

from safety_sb3._observations import Obs, map_parts, parts, storage_dtype
from safety_sb3.engine.learner import Learner
from safety_sb3.engine.off_policy import OffPolicyLearner
from safety_sb3.engine.on_policy import OnPolicyLearner
from safety_sb3.errors import ContractError
from safety_sb3.stepping.actions import ActionUnits
from safety_sb3.stepping.user_normalizer import standardized
from safety_sb3.two_stage import TwoStageController


def require_deployable(model: Any, user: str) -> None:
    """Refuse what cannot act on an observation alone."""
    if isinstance(model, TwoStageController):
        raise ContractError(f"{user} judges by one value. Pass the two-stage controller's `first` or `second`.")
    if not isinstance(model, Learner):
        raise ContractError(f"{user} needs a safety_sb3 learner, not a {type(model).__name__}.")
    if getattr(type(model), "actor_inputs", OnPolicyLearner.actor_inputs) is not OnPolicyLearner.actor_inputs:
        raise ContractError(
            f"{user} gives a controller only the observation, and {type(model).__name__} needs more from its env, "
            "such as action masks. Use another algorithm."
        )


def require_claim(model: Learner | TwoStageController, user: str) -> None:
    """Refuse a model whose value says nothing of safety."""
    if not model.learning_mode.is_margin:
        raise ContractError(
            f"{user} needs a value whose sign means safe, and {type(model).__name__}'s is a sum of rewards. "
            "Train a Safety or ReachAvoid learner on a margin."
        )


def members(space: Any, rows: th.Tensor) -> th.Tensor:
    """Which flat rows of numbers lie in the space."""
    if isinstance(space, spaces.Box):
        low, high = (
            th.tensor(np.ravel(bound).astype(np.float32), device=rows.device) for bound in (space.low, space.high)
        )
        return ((rows >= low) & (rows <= high)).all(1)
    counts = 2 if isinstance(space, spaces.MultiBinary) else np.ravel(getattr(space, "nvec", getattr(space, "n", 0)))
    return ((rows >= 0) & (rows < th.tensor(counts, device=rows.device)) & (rows == rows.floor())).all(1)


def flat(batch: th.Tensor) -> th.Tensor:
    """One row of floats for each entry of a batch."""
    return batch.reshape(batch.shape[0], -1).float()


class Deployed:
    """The deterministic controller and the values of a model, which it reads as it is at each call."""

    def __init__(self, model: Any) -> None:
        self.model, self.space = model, model.policy.action_space
        self.units = ActionUnits(self.space, model.device)
        self.has_q = isinstance(model, OffPolicyLearner)

    def inputs(self, obs: Obs) -> tuple[Obs, th.Tensor]:
        """What the networks take for observations in the env's units, and which rows are readable.

        An unreadable row is zeroed, so that it breaks no other.
        """
        checks = [
            flat(part).isfinite().all(1) if isinstance(space, spaces.Box) else members(space, flat(part))
            for space, part in ((space, parts(obs)[key]) for key, space in parts(self.model.observation_space).items())
        ]
        readable = th.stack(checks).all(0) if len(checks) > 1 else checks[0]

        def clean(space: spaces.Space, part: th.Tensor) -> th.Tensor:
            if part.dtype == th.uint8 and isinstance(space, spaces.Box):
                return part
            return th.where(readable.reshape(-1, *[1] * (part.ndim - 1)), part, 0)

        cleaned = map_parts(clean, self.model.observation_space, obs)
        return standardized(cleaned, self.model._wrapper_statistics()), readable

    def control(self, inputs: Obs) -> th.Tensor:
        """The controller's actions, as flat rows of floats."""
        own = flat(self.model._greedy(self.model._players[0], inputs))
        return flat(self.units.clip(self.units.from_unit(own) if self.model.policy.squash_output else own))

    def value(self, inputs: Obs) -> th.Tensor:
        """`V`, in the margins' units."""
        return self.model._in_env_units(self.model.network_value(inputs))

    def q(self, inputs: Obs, controls: th.Tensor) -> th.Tensor:
        """`Q` of flat controls, against the learned disturbance if there is one."""
        return self.model._q_of_control(inputs, self.units.to_unit(controls))

    def as_actions(self, rows: th.Tensor) -> th.Tensor:
        """Flat rows as a batch of the space's members."""
        return rows.reshape(-1, *self.space.shape).to(storage_dtype(self.space))

    def detached(self) -> "Deployed":
        """The same on a CPU copy of the networks, which tracing may leave its marks on."""
        model = copy(self.model)
        substitutes: dict[int, Any] = {}
        for module in model.policy.modules():
            # A distribution caches tensors of the last update, which cannot be deep-copied.
            for name, substitute in (("action_dist", copy), ("optimizer", lambda _: None)):
                if name in vars(module):
                    substitutes[id(vars(module)[name])] = substitute(vars(module)[name])
        owned = {
            name: value for name, value in vars(model).items() if isinstance(value, nn.Module) or name == "_players"
        }
        vars(model).update(deepcopy(owned, substitutes))
        model.device = th.device("cpu")
        model._units = ActionUnits(model.action_space, model.device)
        model.policy.cpu().requires_grad_(False).set_training_mode(False)
        return Deployed(model)


class DeployedStages(Deployed):
    """The same for a `TwoStageController`."""

    def control(self, inputs: Obs) -> th.Tensor:
        first, second = (Deployed(stage).control(inputs) for stage in (self.model.first, self.model.second))
        return th.where(self.model._hands_over(inputs)[:, None], first, second)

    def value(self, inputs: Obs) -> th.Tensor:
        return Deployed(self.model.second).value(inputs)

    def detached(self) -> "Deployed":
        first, second = (Deployed(stage).detached().model for stage in (self.model.first, self.model.second))
        return DeployedStages(self.model._with_stages(first, second, deepcopy(self.model._arrival).cpu()))
