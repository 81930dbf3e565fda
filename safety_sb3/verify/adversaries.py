"""The adversaries that a certificate on a game faces, unless the user names one."""

from dataclasses import dataclass
from itertools import product
from typing import Any

import numpy as np
import torch as th
from gymnasium import spaces

from safety_sb3._observations import flat
from safety_sb3.controller import Controller
from safety_sb3.questions import values
from safety_sb3.stepping import game
from safety_sb3.stepping.actions import ActionUnits
from safety_sb3.stepping.ports import Port

_MOST_CONSTANTS, _MOST_FINALISTS, _STEPS = 8, 3, 2000


@dataclass(frozen=True, eq=False)
class Descent:
    """Pushes each entry of the disturbance to the bound that lowers the value, by a linear model of its effect."""

    traits = None
    model: Controller
    effects: th.Tensor
    """For each entry, what its upper bound adds to the next observation, as against its middle."""
    box: Any

    def __call__(self, obs: np.ndarray) -> np.ndarray:
        rows = th.as_tensor(obs, device=self.effects.device)[:, None]
        up, down = (values(self.model, (rows + sign * self.effects).flatten(0, 1)) for sign in (1, -1))
        return np.where((up <= down).reshape(len(obs), -1).cpu().numpy(), self.box.high, self.box.low)


def _effects(port: Port, dim: int) -> th.Tensor:
    """By least squares, on steps with random actions."""
    inputs, changes = list[th.Tensor](), []
    while len(inputs) * port.n_envs < _STEPS:
        obs = port.reset()
        for _ in range(4):
            step = port.step(port.units.from_unit(unit := port.units.uniform(port.n_envs)))
            kept = th.as_tensor(~step.lost, device=unit.device)
            inputs.append(th.cat([unit, flat(obs), th.ones_like(unit[:, :1])], 1)[kept])
            changes.append(flat(step.next_obs - obs)[kept])
            obs = step.obs
    given, wanted = (th.cat(rows).double().cpu().numpy() for rows in (inputs, changes))
    solution = np.linalg.lstsq(given, wanted)[0]
    return th.tensor(solution[dim : len(port.units.low)], dtype=th.float32)


def contenders(model: Controller, port: Port, dim: int) -> dict[str, Any]:
    """By their names: the model's own, gusts, constant pushes, and one that follows the value downhill."""
    box = game.split(port.env.action_space, dim)[1]
    found: dict[str, Any] = {"learned": "learned"} if model.disturbance_space is not None else {}
    found["random"] = "random"
    if isinstance(box, spaces.Discrete):
        return found | {f"the constant {i}": np.array([i]) for i in range(int(box.n))}
    if 2 ** len(box.low) <= _MOST_CONSTANTS:
        signs = np.array([*product((-1, 1), repeat=len(box.low))])
    else:
        signs = ActionUnits(box, th.device("cpu")).uniform(_MOST_CONSTANTS // 2).sign().numpy()
        signs = np.vstack([signs, -signs])
    for corner in np.where(signs > 0, box.high, box.low):
        found[f"the constant [{', '.join(f'{one:.3g}' for one in corner)}]"] = corner
    space = model.observation_space
    if isinstance(space, spaces.Box) and len(space.shape) == 1 and model.traits.memory is None:
        found["descent of the value"] = Descent(model, _effects(port, dim).to(model.device), box)
    return found


def finalists(failed: np.ndarray, lowest: np.ndarray) -> list[int]:
    """From a row for each contender and a column for each start, the few that between them do the most harm."""
    chosen = [int(np.lexsort([lowest.mean(1), -failed.sum(1)])[0])]
    while len(chosen) < min(_MOST_FINALISTS, len(failed)):
        # One more is worth its episodes if it fails other starts, or brings many clearly nearer to failing.
        slack = 0.05 * np.abs(lowest).mean()
        deeper = (lowest < lowest[chosen].min(0) - slack).mean(1)
        others = (failed & ~failed[chosen].any(0)).sum(1)
        best = int(np.lexsort([-deeper, -others])[0])
        if not others[best] and deeper[best] < 0.05:
            break
        chosen.append(best)
    return chosen
