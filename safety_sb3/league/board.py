"""The payoff matrix of the best players so far, and what follows from it."""

from collections.abc import Callable
from os import PathLike
from typing import Any, NamedTuple

import numpy as np
import torch as th

from safety_sb3.errors import ContractError


class Member(NamedTuple):
    """A player in the league. `agent` is whatever the function that plays pairings takes."""

    name: str
    step: int
    agent: Any


class Leaderboard:
    """The best controls and disturbances so far, and each pairing's score. Print it for a table.

    A score is the control's success rate, or its mean return in the Cumulative mode.

    Args:
        save_top_k_ctrl: How many controls are kept: those with the best worst score, and then the best mean.
        save_top_k_dstb: How many disturbances are kept: those with the lowest mean score.
        softmax_rationality: β in an opponent's weight, `exp(-β × the newest control's score against it)`. Scores
            that do not lie in [0, 1] are first stretched to it. 0 draws uniformly.
        opponent_sampling: `"softmax"` for those weights, or `"nash"` for the matrix game's equilibrium mixture.

    Attributes:
        board: The scores, with a row for each control and a column for each disturbance. The last column is the
            idle disturbance.
        ctrls: The `Member` of each row.
        dstbs: That of each column but the last.
        newest: The newest control's scores, which are kept even if that control is not.
        nash_gap: What the newest two players could gain, together, by each switching to the league's best reply to
            the other. 0 at an equilibrium; NaN before the first admission.
    """

    def __init__(
        self,
        save_top_k_ctrl: int = 5,
        save_top_k_dstb: int = 5,
        softmax_rationality: float = 5.0,
        opponent_sampling: str = "softmax",
    ) -> None:
        if min(save_top_k_ctrl, save_top_k_dstb) < 1:
            raise ContractError(
                f"save_top_k_ctrl={save_top_k_ctrl} and save_top_k_dstb={save_top_k_dstb} must both be 1 or more."
            )
        if not 0 <= softmax_rationality < np.inf:
            raise ContractError(f"softmax_rationality={softmax_rationality} is not usable. Pass 0 or more.")
        if opponent_sampling not in ("softmax", "nash"):
            raise ContractError(f"opponent_sampling={opponent_sampling!r} is unknown. Pass 'softmax' or 'nash'.")
        self.save_top_k_ctrl, self.save_top_k_dstb = save_top_k_ctrl, save_top_k_dstb
        self.softmax_rationality, self.opponent_sampling = softmax_rationality, opponent_sampling
        self.ctrls: list[Member] = []
        self.dstbs: list[Member] = []
        self.board, self.newest, self.nash_gap = np.zeros((0, 1)), np.zeros(1), float("nan")

    @property
    def ctrl_steps(self) -> list[int]:
        """The env steps after which each row's control was archived."""
        return [member.step for member in self.ctrls]

    @property
    def dstb_steps(self) -> list[int]:
        """The same for each column's disturbance, but for the idle one."""
        return [member.step for member in self.dstbs]

    def admit(self, step: int, ctrl: Any, dstb: Any, play: Callable[[Any, Any], float], name: str = "") -> None:
        """Play the pairings that two new players add, and then evict the weakest beyond the limits; the older on a tie.

        Args:
            step: The env steps that they have learned from.
            ctrl: The new control, in any form that `play` takes.
            dstb: The new disturbance, or None for a control that has none.
            play: `play(ctrl, dstb)` gives the score. It gets None for the idle disturbance.
            name: Their label in tables; by default the step.
        """
        name = name or f"{step:,}"
        board, dstbs = self.board, self.dstbs
        if dstb is not None:
            board = np.insert(board, len(dstbs), [play(member.agent, dstb) for member in self.ctrls], axis=1)
            dstbs = [*dstbs, Member(name, step, dstb)]
        newest = np.array([play(ctrl, member.agent) for member in dstbs] + [play(ctrl, None)], float)
        self.board, self.newest = np.vstack([board, newest]), newest
        self.ctrls, self.dstbs = [*self.ctrls, Member(name, step, ctrl)], dstbs
        self.nash_gap = float(self.board[:, -1 if dstb is None else -2].max() - newest.min())
        if len(self.ctrls) > self.save_top_k_ctrl:
            weakest = int(self._weakest_first()[0])
            del self.ctrls[weakest]
            self.board = np.delete(self.board, weakest, axis=0)
        if len(self.dstbs) > self.save_top_k_dstb:
            mildest = int(self.board[:, :-1].mean(axis=0).argmax())
            del self.dstbs[mildest]
            self.board, self.newest = np.delete(self.board, mildest, axis=1), np.delete(self.newest, mildest)

    def _weakest_first(self) -> np.ndarray:
        return np.lexsort((self.board.mean(axis=1), self.board.min(axis=1)))

    def ranking(self) -> list[str]:
        """The controls' names, best first."""
        return [self.ctrls[i].name for i in self._weakest_first()[::-1]]

    def nash(self) -> tuple[np.ndarray, np.ndarray, float]:
        """The equilibrium of the matrix game without the idle column: both players' mixtures, and its value."""
        if not self.dstbs:
            raise ContractError("The league has no disturbance yet. Train a two-player learner, or admit one.")
        ctrl, value = _maximin(self.board[:, :-1])
        return ctrl, _maximin(-self.board[:, :-1].T)[0], value

    def opponent_weights(self) -> np.ndarray:
        """The probability with which each archived disturbance is drawn as an opponent."""
        if self.opponent_sampling == "nash" or not self.dstbs:
            return self.nash()[1]
        above_lowest = self.newest[:-1] - self.newest[:-1].min()
        if self.board.min() < 0 or self.board.max() > 1:
            above_lowest /= above_lowest.max() or 1
        weights = np.exp(-self.softmax_rationality * above_lowest)
        return weights / weights.sum()

    def ranked(self) -> tuple[list[str], list[str], np.ndarray]:
        """The controls' names, best first, those of the disturbances, and the scores in that order."""
        columns = [member.name for member in self.dstbs] + ["idle"]
        return self.ranking(), columns, self.board[self._weakest_first()[::-1]]

    def __str__(self) -> str:
        rows, columns, scores = self.ranked()
        table = [["control \\ disturbance", *columns, "worst", "mean"]]
        for name, row in zip(rows, scores, strict=True):
            table.append([name, *(f"{score:.3f}" for score in (*row, row.min(), row.mean()))])
        first, *widths = (max(map(len, column)) for column in zip(*table, strict=True))
        return "\n".join("  ".join([name.ljust(first), *map(str.rjust, cells, widths)]) for name, *cells in table)

    def plot(self, path: str | PathLike[str] | None = None) -> Any:
        """A heat map of the scores, with the best control on top.

        Args:
            path: A picture file to write.

        Returns:
            The matplotlib figure.
        """
        from matplotlib.figure import Figure

        if not self.ctrls:
            raise ContractError("The league has no members to draw yet.")
        rows, columns, scores = self.ranked()
        figure = Figure(figsize=(3.5 + 0.8 * len(columns), 2 + 0.5 * len(rows)), layout="constrained")
        axes = figure.subplots()
        image = axes.imshow(scores, cmap="Blues", aspect="auto")
        for (i, j), score in np.ndenumerate(scores):
            is_dark = score - scores.min() > 0.6 * np.ptp(scores)
            axes.text(j, i, f"{score:.3g}", ha="center", va="center", color="white" if is_dark else "black")
        axes.set_xticks(range(len(columns)), columns, rotation=30, ha="right", parse_math=False)
        axes.set_yticks(range(len(rows)), rows, parse_math=False)
        axes.set(xlabel="disturbance", ylabel="control, best first")
        figure.colorbar(image, label="the control's score")
        if path is not None:
            figure.savefig(path, dpi=150)
        return figure

    def state_dict(self) -> dict[str, Any]:
        """The members and scores as lists and tensors, which is how a checkpoint holds them."""
        members = {"ctrls": [list(member) for member in self.ctrls], "dstbs": [list(m) for m in self.dstbs]}
        return members | {"board": th.tensor(self.board), "newest": th.tensor(self.newest), "nash_gap": self.nash_gap}

    def load_state_dict(self, state: dict[str, Any], strict: bool = True) -> None:
        """Take over members and scores.

        Args:
            state: What `state_dict` returned.
            strict: Unused; SB3 passes it.
        """
        self.ctrls, self.dstbs = ([Member(*member) for member in state[side]] for side in ("ctrls", "dstbs"))
        self.board, self.newest = (state[name].cpu().numpy().copy() for name in ("board", "newest"))
        self.nash_gap = state["nash_gap"]


def _maximin(payoff: np.ndarray) -> tuple[np.ndarray, float]:
    """The mixture of rows whose worst column is best, and that payoff: maximise v with `mixture @ payoff >= v`."""
    from scipy.optimize import linprog

    n_rows, n_columns = payoff.shape
    solution = linprog(
        c=np.r_[np.zeros(n_rows), -1],
        A_ub=np.c_[-payoff.T, np.ones(n_columns)],
        b_ub=np.zeros(n_columns),
        A_eq=[np.r_[np.ones(n_rows), 0]],
        b_eq=[1],
        bounds=[(0, 1)] * n_rows + [(None, None)],
    )
    if not solution.success:
        raise RuntimeError(f"The league's matrix game was not solved: {solution.message}")
    mixture = solution.x[:-1].clip(0)
    return mixture / mixture.sum(), float(solution.x[-1])
