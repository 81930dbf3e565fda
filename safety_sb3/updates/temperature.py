"""The weight of entropy in one SAC actor's loss."""

import math

import torch as th

from safety_sb3.updates.stepper import Stepper


class Temperature:
    """Learned if it has an optimiser, in which case `tensor` is its logarithm; otherwise `tensor` is its value."""

    _stepper: Stepper | None

    def __init__(
        self,
        tensor: th.Tensor,
        optimizer: th.optim.Optimizer | None,
        target_entropy: float,
        bounds: tuple[float | None, float | None],
    ) -> None:
        self.tensor, self.optimizer, self.target_entropy = tensor, optimizer, target_entropy
        self._log_bounds = [math.log(bound) if bound else None for bound in bounds]
        if optimizer is not None:
            optimizer.param_groups[0]["fused"] = True
        self._first = tensor.item()
        self.reset()

    def __call__(self) -> th.Tensor:
        return self.tensor if self.optimizer is None else self.tensor.detach().exp()

    def learn(self, log_prob: th.Tensor) -> None:
        """Rise if the actor's entropy is below its target, and fall if it is above."""
        if self.optimizer is not None:
            self.tensor.grad = -self.target_entropy - log_prob.detach().mean(0, keepdim=True)
            self._stepper = self._stepper or Stepper(self.optimizer)
            self._stepper.step()
            self._bound()

    def reset(self) -> None:
        """Go back to the first value."""
        self.forget_stepper()
        if self.optimizer is not None:
            self.tensor.data.fill_(self._first)
            self.optimizer.state.clear()
            self._bound()

    def forget_stepper(self) -> None:
        """The optimiser's state may have been replaced since the last step."""
        self._stepper = None

    def _bound(self) -> None:
        if self._log_bounds != [None, None]:
            self.tensor.data.clamp_(*self._log_bounds)
