"""Two measures of how new a row of numbers is. Both give about 1 for a new row, and less for a familiar one."""

from collections import Counter
from typing import Any

import numpy as np
import torch as th
from stable_baselines3.common.torch_layers import create_mlp
from torch import nn


class VisitCounts:
    """`1 / sqrt(1 + visits)`, where rows are told apart by a 64-bit hash."""

    def __init__(self, width: int, _device: th.device) -> None:
        self._visits: Counter[int] = Counter()
        self._factors = np.random.default_rng(0).integers(2**63, size=width) | 1

    def hashes(self, rows: th.Tensor) -> list[int]:
        """What each row is known by."""
        # Adding 0 turns -0.0 into 0.0. Whole numbers end in zero bits as floats, which the shift fills.
        bits = (rows.numpy(force=True) + np.float32(0)).view(np.uint32).astype(np.int64)
        return ((bits ^ bits >> 20) @ self._factors).tolist()

    def __call__(self, rows: th.Tensor) -> th.Tensor:
        return th.tensor([self._visits[key] + 1.0 for key in self.hashes(rows)], device=rows.device).rsqrt()

    def visit(self, rows: th.Tensor) -> None:
        """Count these rows."""
        self._visits.update(self.hashes(rows))

    def state_dict(self) -> dict[str, th.Tensor]:
        """The hashes and their counts."""
        return {"visits": th.tensor(list(self._visits.items()), dtype=th.int64)}

    def load_state_dict(self, state: dict[str, th.Tensor], strict: bool = True) -> None:
        """The inverse of `state_dict`."""
        self._visits = Counter(dict(state["visits"].tolist()))


class Distillation:
    """How badly a network imitates a fixed random one (Burda et al., ICLR 2019), against twice its usual error."""

    BATCH = 256

    def __init__(self, width: int, device: th.device) -> None:
        self.networks: Any = nn.ModuleDict(
            {
                "scaler": nn.BatchNorm1d(width, affine=False, momentum=None),
                "fixed": nn.Sequential(*create_mlp(width, 16, [64])).requires_grad_(False),
                "imitator": nn.Sequential(*create_mlp(width, 16, [64, 64])),
            }
        )
        self.networks.register_buffer("usual_error", th.tensor(0.0))
        self.networks.to(device).eval()
        self.state_dict, self.load_state_dict = self.networks.state_dict, self.networks.load_state_dict
        self._optimizer = th.optim.Adam(self.networks["imitator"].parameters())
        self._waiting: list[th.Tensor] = []

    def _errors(self, rows: th.Tensor) -> th.Tensor:
        inputs = self.networks.scaler(rows).clamp(-5, 5)
        return (self.networks.imitator(inputs) - self.networks.fixed(inputs)).square().mean(dim=1)

    @th.no_grad()
    def __call__(self, rows: th.Tensor) -> th.Tensor:
        usual = self.networks.usual_error
        return th.where(usual > 0, self._errors(rows) / (2 * usual), 1.0).sqrt()

    @th.enable_grad()
    def visit(self, rows: th.Tensor) -> None:
        """Learn to imitate on these rows, once a batch of them has gathered."""
        self._waiting.append(rows)
        if sum(map(len, self._waiting)) < self.BATCH:
            return
        batch, self._waiting = th.cat(self._waiting), []
        self.networks.scaler.train()(batch)
        self.networks.scaler.eval()
        loss = self._errors(batch).mean()
        self._optimizer.zero_grad()
        loss.backward()
        self._optimizer.step()
        usual = self.networks.usual_error
        usual.lerp_(loss.detach(), 0.05 if usual > 0 else 1.0)
