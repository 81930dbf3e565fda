"""SOAP (Vyas et al., 2024): Adam in the eigenbasis of each layer's gradient covariances."""

import warnings
from collections.abc import Iterable
from typing import Any

import torch as th

from safety_sb3._torch import foreach

WIDEST = 129
"""A longer side of a layer, its bias counted, is not rotated: that would cost more than the layer's own products."""
OBSERVE, _REFRESH = 2, 20
"""Steps between updates of the covariances, and of the bases."""
MEMORY = 0.95
"""The share of a covariance that an update keeps."""
_WARM_UP = 100
"""The first steps are Adam's. The bases of so few gradients would turn rounding errors into whole steps."""
RIDGE = 1e-6
"""It holds a basis still where the gradients have never pointed."""


def refreshes(t: int) -> bool:
    """Whether step `t` turns the bases that there are."""
    return t % _REFRESH == 0 and t > _WARM_UP


class Soap(th.optim.Optimizer):
    """Layers of one shape are rotated together, each weight with its bias as a column.

    A small network on a few inputs is badly conditioned, and this fits it far more closely than Adam in as many steps.
    It is the default with the default networks. For others, pass `policy_kwargs={"optimizer_class": Soap}`.

    Args:
        params: The parameters, or groups of them. A layer's side that is longer than 128 is stepped as by Adam.
        lr: The learning rate.
        betas: The decay of the two moments, as in Adam.
    """

    def __init__(self, params: Iterable[th.Tensor], lr: float, betas: tuple[float, float] = (0.9, 0.99)) -> None:
        super().__init__(params, {"lr": lr, "betas": betas, "rotates": True})
        self._layouts: dict[int, _Layout] = {}

    @staticmethod
    def wrote(state_dict: Any) -> bool:
        """Whether a state is SOAP's.

        Args:
            state_dict: What any optimiser's `state_dict` gave.
        """
        return "rotates" in state_dict["param_groups"][0]

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Take on a state. Another optimiser's says nothing of these bases, so SOAP then starts afresh, and warns."""
        if not self.wrote(state_dict):
            warnings.warn("This state is another optimiser's, so SOAP starts afresh.", stacklevel=2)
            state_dict = self.state_dict() | {"state": {}}
        super().load_state_dict(state_dict)

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        self._layouts = {}

    def step(self, closure: Any = None) -> Any:
        """Step the parameters that have gradients. A closure is called first, and its loss returned."""
        loss = None if closure is None else th.enable_grad()(closure)()
        with th.no_grad():
            for index in range(len(self.param_groups)):
                self._step_group(index)
        return loss

    def laid_out(self, index: int) -> tuple["_Layout", dict[str, Any]]:
        """A group's layout in flat tensors and its state, which are made anew if the state was cleared or replaced.

        Args:
            index: The group's place in `param_groups`.
        """
        parameters = self.param_groups[index]["params"]
        if not (state := self.state[parameters[0]]) or index not in self._layouts:
            self._layouts[index] = _Layout(parameters, state)
        return self._layouts[index], state

    def _step_group(self, index: int) -> None:
        group = self.param_groups[index]
        (layout, state), (beta1, beta2) = self.laid_out(index), group["betas"]
        parameters, places, grads = layout.parameters, layout.grads, [p.grad for p in layout.parameters]
        if any(grad is None for grad in grads):
            if not (moving := [row for row in zip(parameters, places, grads, strict=True) if row[2] is not None]):
                return
            parameters, places, grads = map(list, zip(*moving, strict=True))
            layout.grad.zero_()
        foreach("copy_", places, grads)
        t = state["step"] = state.get("step", 0) + 1
        for stack in layout.stacks if t % OBSERVE == 0 else ():
            stack.observe()
        layout.turn(t)
        for stack in layout.stacks:
            stack.rotate_in()
        mean, square, correction = state["mean"], state["square"], (1 - beta2**t) ** 0.5 / (1 - beta1**t)
        mean.lerp_(layout.rotated, 1 - beta1)
        square.lerp_(layout.rotated.square_().add_(1e-15), 1 - beta2)
        # A direction that a new basis has just turned to may not have its scale yet.
        th.rsqrt(square, out=layout.rotated).mul_(mean).clamp_(-3 / correction, 3 / correction)
        for stack in layout.stacks:
            stack.rotate_out()
        foreach("add_", parameters, places, alpha=-group["lr"] * correction)


class _Layout:
    """Every parameter's place in flat tensors. `grad` holds the gradients first, and in the end the updates."""

    def __init__(self, parameters: list[th.Tensor], state: dict[str, Any]) -> None:
        self.grad, self.rotated, *moments = parameters[0].new_zeros(4, sum(p.numel() for p in parameters))
        for name, moment in zip(("mean", "square"), moments, strict=True):
            state.setdefault(name, moment.clone())
        self.parameters: list[th.Tensor] = []
        self.grads: list[th.Tensor] = []
        self.stacks, start = [], 0
        for (rows, columns), layers in _by_shape(parameters).items():
            span = slice(start, start := start + len(layers) * rows * columns)
            views = (
                column[span].view(-1, rows, columns)
                for column in (self.grad, self.rotated, state["mean"], state["square"])
            )
            grad, rotated, mean, square = views
            self.stacks.append(stack := _Stack(grad, rotated, mean, square, state, f"{rows}x{columns}"))
            for matrix, layer in zip(stack.grad, layers, strict=True):
                pieces = matrix.split([p.numel() // rows for p in layer], dim=1)
                self.grads += [piece.view(p.shape) for piece, p in zip(pieces, layer, strict=True)]
                self.parameters += layer

    def turn(self, t: int) -> None:
        """Find new bases, if step `t` is one that does."""
        for stack in self.stacks if t == _WARM_UP or refreshes(t) else ():
            stack.begin() if t == _WARM_UP else stack.refresh()


def _by_shape(parameters: list[th.Tensor]) -> dict[tuple[int, int], list[list[th.Tensor]]]:
    layers: list[list[th.Tensor]] = []
    for p in parameters:
        if layers and len(layers[-1]) == 1 and layers[-1][0].ndim == 2 and p.shape == layers[-1][0].shape[:1]:
            layers[-1].append(p)
        else:
            layers.append([p])
    shapes: dict[tuple[int, int], list[list[th.Tensor]]] = {}
    for layer in layers:
        rows = len(layer[0]) if layer[0].ndim else 1
        shapes.setdefault((rows, sum(p.numel() for p in layer) // rows), []).append(layer)
    return shapes


class _Stack:
    """Layers of one shape. Each side has a covariance and a basis, or None if it is not rotated."""

    def __init__(
        self, grad: th.Tensor, rotated: th.Tensor, mean: th.Tensor, square: th.Tensor, state: dict[str, Any], name: str
    ) -> None:
        self.grad, self.rotated, self.mean, self.square = grad, rotated, mean, square

        def side(key: str, size: int) -> Any:
            if not 1 < size <= WIDEST:
                return None
            eye = th.eye(size, dtype=grad.dtype, device=grad.device).repeat(len(grad), 1, 1)
            return state.setdefault(f"{name} {key} covariance", 0 * eye), state.setdefault(f"{name} {key} basis", eye)

        self.left, self.right = side("left", grad.shape[1]), side("right", grad.shape[2])
        self._inwards = grad, self.left and self.left[1].mT, self.right and self.right[1], rotated
        self._outwards = rotated, self.left and self.left[1], self.right and self.right[1].mT, grad

    def observe(self) -> None:
        if self.left:
            self.left[0].baddbmm_(self.grad, self.grad.mT, beta=MEMORY)
        if self.right:
            self.right[0].baddbmm_(self.grad.mT, self.grad, beta=MEMORY)

    def begin(self) -> None:
        """Find the first bases. The second moments of the old axes say nothing of them, but for their size."""
        for _ in range(10):
            self.refresh()
        if self.left or self.right:
            self.square.copy_(self.square.mean(dim=(1, 2), keepdim=True).expand_as(self.square))

    def refresh(self) -> None:
        """One step of orthogonal iteration, which unlike `eigh` does not wait for the device. The momentum follows."""
        for side, mean in ((self.left, self.mean), (self.right, self.mean.mT)):
            if side:
                covariance, basis = side
                trace = covariance.diagonal(dim1=1, dim2=2).sum(1)[:, None, None]
                new = th.linalg.qr(th.baddbmm(basis, covariance / (trace + 1e-30), basis, beta=RIDGE)).Q
                mean.copy_(new.mT @ basis @ mean)
                basis.copy_(new)

    def rotate_in(self) -> None:
        _rotate(*self._inwards)

    def rotate_out(self) -> None:
        _rotate(*self._outwards)


def _rotate(x: th.Tensor, left: th.Tensor | None, right: th.Tensor | None, out: th.Tensor) -> None:
    x = x if left is None else th.bmm(left, x)
    if right is None:
        out.copy_(x)
    else:
        th.bmm(x, right, out=out)
