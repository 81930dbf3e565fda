"""An optimiser's step, without the overhead of `Optimizer.step` where that is known to add nothing."""

from typing import Any

import torch as th

from safety_sb3._torch import foreach, may_have_hooks, private
from safety_sb3.updates.mlp import untracked
from safety_sb3.updates.soap import Soap


class Stepper:
    """Steps one optimiser. It is valid while the optimiser's state is not replaced."""

    def __init__(self, optimizer: th.optim.Optimizer) -> None:
        self._optimizer = optimizer
        self.parameters: list[th.Tensor] = [p for group in optimizer.param_groups for p in group["params"]]
        self._group, *others = optimizer.param_groups
        # A scheduler of torch's replaces `step` on the instance.
        hooks = "_optimizer_step_pre_hooks", "_optimizer_step_post_hooks"
        is_watched = may_have_hooks(optimizer, *hooks) or "step" in vars(optimizer)
        self._kind = None if is_watched else type(optimizer)
        is_plain = not (others or any(map(self._group.get, ("amsgrad", "weight_decay"))))
        self._is_plain_adam = self._kind is th.optim.Adam and is_plain
        self._fused_adam: Any = private("_fused_adam_") if self._is_plain_adam and self._group["fused"] else None
        self._moments: dict[tuple[int, ...], list[list[th.Tensor]]] = {}

    def forget_gradients(self) -> None:
        """What `zero_grad` does."""
        for parameter in self.parameters:
            parameter.grad = None

    def step(self, max_norm: float | None = None) -> None:
        """Step the parameters that have gradients, which are first scaled down to `max_norm` together."""
        optimizer: Any = self._optimizer
        if self._kind is Soap and len(optimizer.param_groups) == 1:
            with untracked():
                return optimizer._step_group(0, max_norm)
        if not (parameters := [p for p in self.parameters if p.grad is not None]):
            return None
        grads: list[Any] = [p.grad for p in parameters]
        if max_norm is not None:
            norm = th.linalg.vector_norm(th.stack(foreach("norm", grads)))
            foreach("mul_", grads, (max_norm / (norm + 1e-6)).clamp_(max=1))
        if (key := tuple(map(id, parameters))) not in self._moments:
            states = [optimizer.state.get(p) for p in parameters]
            if not (self._fused_adam and all(states)):
                return optimizer.step()
            self._moments[key] = [[state[name] for state in states] for name in ("exp_avg", "exp_avg_sq", "step")]
        (means, squares, steps), (beta1, beta2) = self._moments[key], self._group["betas"]
        settings = {name: self._group[name] for name in ("lr", "eps", "weight_decay", "amsgrad", "maximize")}
        with untracked():
            foreach("add_", steps, 1)
            return self._fused_adam(parameters, grads, means, squares, [], steps, beta1=beta1, beta2=beta2, **settings)
