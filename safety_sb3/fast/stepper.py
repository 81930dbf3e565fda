"""An optimiser's step, without the overhead of `Optimizer.step` where that is known to add nothing."""

import torch as th


class Stepper:
    """Steps one optimiser. It is valid while the optimiser's state is not replaced."""

    def __init__(self, optimizer: th.optim.Optimizer) -> None:
        self._optimizer = optimizer
        self.parameters: list[th.Tensor] = [p for group in optimizer.param_groups for p in group["params"]]
        group, *others = optimizer.param_groups
        hooks = optimizer._optimizer_step_pre_hooks or optimizer._optimizer_step_post_hooks
        is_adam = type(optimizer) is th.optim.Adam and not (others or hooks)
        self._is_fused_adam = is_adam and group["fused"] and not any(map(group.get, ("amsgrad", "weight_decay")))

    def forget_gradients(self) -> None:
        """What `zero_grad` does."""
        for parameter in self.parameters:
            parameter.grad = None

    def step(self, max_norm: float | None = None) -> None:
        """Step the parameters that have gradients, which are first scaled down to `max_norm` together."""
        parameters = [p for p in self.parameters if p.grad is not None]
        grads: list = [p.grad for p in parameters]
        if not parameters:
            return
        if max_norm is not None:
            norm = th.linalg.vector_norm(th.stack(th._foreach_norm(grads)))
            th._foreach_mul_(grads, (max_norm / (norm + 1e-6)).clamp_(max=1))
        states = [self._optimizer.state.get(p) for p in parameters]
        if not (self._is_fused_adam and all(states)):
            self._optimizer.step()
            return
        group = self._optimizer.param_groups[0]
        means, squares, steps = ([state[key] for state in states] for key in ("exp_avg", "exp_avg_sq", "step"))
        settings = {key: group[key] for key in ("lr", "eps", "weight_decay", "amsgrad", "maximize")}
        with th.no_grad():
            th._foreach_add_(steps, 1)
            beta1, beta2 = group["betas"]
            th._fused_adam_(parameters, grads, means, squares, [], steps, beta1=beta1, beta2=beta2, **settings)
