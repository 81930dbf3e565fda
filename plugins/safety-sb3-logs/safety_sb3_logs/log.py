"""A log in memory."""

import re
from collections import Counter
from collections.abc import Callable, Container
from dataclasses import dataclass, replace
from operator import itemgetter
from typing import Any

import numpy as np

import safety_sb3 as s3


@dataclass(frozen=True, eq=False)
class Log:
    """One row for each time step. An episode's rows follow each other, and its last holds the final observation.

    Args:
        episode: Each row's episode, as a number or a text.
        obs: The observations, of shape `(rows, d)`.
        action: The action that led to the next row, of shape `(rows, m)`. On an episode's last row it becomes NaN.
        g: The safety margin of the row's observation.
        l: Its target margin, if there is a target.
        names: The columns of `obs` and then of `action`; by default `obs_0`, ... and `action_0`, ... Any text will do.
    """

    episode: np.ndarray
    obs: np.ndarray
    action: np.ndarray
    g: np.ndarray
    l: np.ndarray | None = None
    names: tuple[str, ...] = ()

    def __post_init__(self) -> None:
        fields: dict[str, Any] = {"episode": np.asarray(self.episode)}
        if fields["episode"].ndim != 1 or not (n := len(fields["episode"])):
            raise s3.ContractError("A log needs rows, and one entry of `episode` for each.")
        for name in ("obs", "action", "g", *["l"] * (self.l is not None)):
            array = np.asarray(getattr(self, name))
            if (
                array.dtype.kind not in "iuf"
                or array.shape[:1] != (n,)
                or not n <= array.size <= (n if len(name) == 1 else np.inf)
            ):
                raise s3.ContractError(
                    f"{name} is {array.dtype} of shape {array.shape}. Give numbers for each of {n} rows."
                )
            fields[name] = array.astype(float).reshape(n if len(name) == 1 else (n, -1))
        widths = {name: fields[name].shape[1] for name in ("obs", "action")}
        fields["names"] = tuple(self.names) or tuple(
            f"{name}_{i}" for name, width in widths.items() for i in range(width)
        )
        if len(fields["names"]) != sum(widths.values()):
            raise s3.ContractError(
                f"There are {len(self.names)} names for {sum(widths.values())} columns. Give one each."
            )
        vars(self).update(fields)
        self.action[self.is_last] = np.nan
        columns = self.columns()
        actions = set(list(columns)[widths["obs"] : len(self.names)])
        check_rows(self.episode, columns, actions, lambda row, name: f"row {row + 1}, column {name or 'episode'}")

    @property
    def is_last(self) -> np.ndarray:
        """Which rows end their episode."""
        return last_rows(self.episode)

    @property
    def n_episodes(self) -> int:
        """The number of episodes."""
        return int(self.is_last.sum())

    @property
    def n_transitions(self) -> int:
        """The number of rows that have a next one."""
        return len(self.episode) - self.n_episodes

    def transitions(self) -> "s3.Transitions":
        """All its steps in their order, with episodes numbered from 0. A log shows no ending but `g < 0`."""
        rows, is_last = np.flatnonzero(~self.is_last), self.is_last
        g, signals = self.g[rows + 1], np.empty((len(rows), 0)) if self.l is None else self.l[rows + 1, None]
        batch = s3.TransitionBatch(
            obs=self.obs[rows],
            action=self.action[rows],
            next_obs=self.obs[rows + 1],
            margins=g[:, None],
            signals=signals,
            ends=g < 0,
            lost=np.zeros(len(rows), bool),
            episode=is_last.cumsum()[rows],
        )
        store = s3.Transitions(len(is_last), most_numbers=np.inf)
        store.add(batch)
        return store

    def columns(self) -> dict[str, np.ndarray]:
        """Every column of numbers, by name. A name that is taken, such as `g`, gets its position: `g[0]`."""
        margins = {"g": self.g} if self.l is None else {"g": self.g, "l": self.l}
        uses, keys = Counter([*self.names, *margins]), []
        for i, name in enumerate(self.names):
            key = name
            while uses[key] > (key == name):
                key = f"{key}[{i}]"
            keys.append(key)
        return dict(zip(keys, [*self.obs.T, *self.action.T], strict=True)) | margins

    def summary(self) -> dict[str, Any]:
        """Its counts, and the range of each column."""
        ranges = {name: column[~np.isnan(column)] for name, column in self.columns().items()}
        return {
            "episodes": self.n_episodes,
            "rows": len(self.episode),
            "transitions": self.n_transitions,
            "failed_episodes": len(np.unique(self.episode[self.g < 0])),
            "ranges": {name: [c.min() + 0.0, c.max() + 0.0] if len(c) else None for name, c in ranges.items()},
        }

    def __str__(self) -> str:
        summary, width = self.summary(), max(map(len, ["column", *self.columns()]))
        lines = [
            "{episodes} episodes ({failed_episodes} with g < 0), {rows} rows, {transitions} transitions".format(
                **summary
            ),
            f"{'column':<{width}}  {'lowest':>12}  {'highest':>12}",
        ]
        for name, span in summary["ranges"].items():
            lines.append(f"{name:<{width}}  " + ("empty" if span is None else f"{span[0]:12.6g}  {span[1]:12.6g}"))
        return "\n".join(lines)

    def merged(self, later: "Log") -> "Log":
        """This log followed by another, whose episodes get new numbers.

        Args:
            later: A log with the same columns. If either log's are only numbered, they count by position.
        """
        later = self.continuation(later)
        episode = np.concatenate(
            [self.episode, later.episode if self.episode.dtype.kind in "iuf" else later.episode.astype(str)]
        )
        joined = {name: np.concatenate([getattr(self, name), getattr(later, name)]) for name in ("obs", "action", "g")}
        l = None if self.l is None or later.l is None else np.concatenate([self.l, later.l])
        return Log(episode, **joined, l=l, names=self.names)

    def continuation(self, later: "Log") -> "Log":
        """The other log, with this one's names and with episode numbers that follow this one's.

        Args:
            later: As for `merged`.
        """
        own, theirs = ((log.obs.shape[1], log.action.shape[1], log.l is not None) for log in (self, later))
        are_named = not any(all(name.partition("_")[2].isdigit() for name in log.names) for log in (self, later))
        d, moves = own[0], are_named and self.names != later.names
        kinds = [(set(list(log.columns())[:d]), set(log.columns())) for log in (self, later)]
        if own != theirs or (moves and kinds[0] != kinds[1]):
            raise s3.ContractError(
                f"The earlier log has the columns {', '.join(self.columns())}, and the later one "
                f"{', '.join(later.columns())}. Keep them in separate files."
            )
        if moves:
            ordered = np.column_stack(itemgetter(*self.columns())(later.columns()))
            later = replace(later, obs=ordered[:, :d], action=ordered[:, d : len(self.names)])
        labels = [str(label).removesuffix(".0") for label in self.episode[self.is_last]]
        first = max((int(label) + 1 for label in labels if re.fullmatch("[0-9]{1,18}", label)), default=0)
        return replace(later, episode=first + later.is_last.cumsum() - later.is_last, names=self.names)


def last_rows(episode: np.ndarray) -> np.ndarray:
    """Which rows end their episode."""
    return np.append(episode[1:] != episode[:-1], True)


def check_rows(
    episode: np.ndarray, columns: dict[Any, np.ndarray], actions: Container[Any], place: Callable[[int, Any], str]
) -> None:
    """Refuse a gap, and an episode whose rows are apart. `place` says where a cell is, or with None a row's label."""
    is_last = last_rows(episode)
    for name, column in columns.items():
        if (gaps := ~np.isfinite(column) & ~(is_last & (name in actions))).any():
            raise s3.ContractError(
                f"{place(int(gaps.argmax()), name)}: the value is missing. Fill it in, or delete the row and give the "
                "rest of its episode a new number."
            )
    starts = np.flatnonzero(np.roll(is_last, 1))
    if len(again := np.setdiff1d(starts, starts[np.unique(episode[starts], return_index=True)[1]])):
        raise s3.ContractError(
            f"{place(int(again[0]), None)}: episode {episode[again[0]]} came before, with other rows in between. "
            "Sort the rows by episode and time, or give each episode its own number."
        )
