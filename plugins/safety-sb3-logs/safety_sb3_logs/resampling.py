"""From signals with their own times to a log at one rate."""

import warnings
from bisect import bisect_left, bisect_right
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

import safety_sb3 as s3
from safety_sb3_logs.log import Log
from safety_sb3_logs.mixtures import require_steady

Margin = Sequence[str] | Callable[[np.ndarray], Any]
GAP = 1.5
"""A step that is this many times the usual one has lost a message, or a row."""
_PATIENCE = 3
"""The periods of silence that a signal may have, if a late message cannot be told from a lost one."""
_IN_STEP = 0.03
"""By how much a period may differ from the log's and still be taken for it."""
_MOST_ROWS = 5_000_000


@dataclass(frozen=True)
class Series:
    """A signal's rows of values, at rising times in nanoseconds. One that is not news can only show a failure."""

    times: np.ndarray
    values: np.ndarray
    is_news: np.ndarray
    is_stamped: bool


@dataclass(frozen=True)
class Plan:
    """Which signals make a row. `max_age` has seconds by signal, and `source` names the file in messages."""

    source: str
    rate: float
    obs: Sequence[str]
    action: Sequence[str]
    margins: Mapping[str, Margin]
    max_age: Mapping[str, float]

    @cached_property
    def names(self) -> list[str]:
        """Every signal, once."""
        listed = [name for margin in self.margins.values() if not callable(margin) for name in margin]
        return list(dict.fromkeys([*self.obs, *self.action, *listed]))


def usual_step(steps: np.ndarray) -> float:
    """The mean of those near the median, which jitter and rounding move less. 0 if there are none."""
    if not len(steps := np.sort(steps[steps > 0])):
        return 0.0
    middle = steps[(len(steps) - 1) // 2]
    return float(steps[abs(steps - middle) <= middle / 2].mean())


class _Held:
    """A signal's news, each held until the next, unless a gap follows it."""

    def __init__(self, series: Series, max_age: float | None, period: float) -> None:
        self.times, self.values = series.times[series.is_news], series.values[series.is_news]
        self.usual, self.is_stamped, self._period = usual_step(np.diff(self.times)), series.is_stamped, period
        self.max_age, self.lead = None if max_age is None else max_age * 1e9, 0.0

    def allow(self, is_strict: bool) -> None:
        """Set how long each message holds."""
        usual, silences = self.usual or self._period, np.diff(self.times, append=np.inf)
        longest = max(GAP * usual, self._period) if is_strict else _PATIENCE * max(usual, self._period)
        self.longest = self.max_age or longest
        # Holding on into a gap would show a machine that stands still.
        self.spans = np.where(silences <= self.longest, silences, self.max_age or usual)

    def align(self, ticks: np.ndarray, is_action: bool) -> None:
        """Look a little past each tick, to where messages are rarest, so that jitter moves none to another row.

        An action is the one in force for most of the step. An observation waits only for what is stamped with it.
        """
        cycle, ahead = min(self.usual or self._period, self._period), 0.5 if is_action else 0.1
        before = np.searchsorted(ticks, self.times, "right") - 1
        since = (self.times - ticks[before])[before >= 0]
        turns = np.exp(2j * np.pi * since[since <= self._period] / cycle)
        if abs(turns.sum()) > 0.7 * len(turns):
            ahead += 0.5 - (ahead - np.angle(turns.sum()) / (2 * np.pi)) % 1
        self.lead = ahead * cycle

    def at(self, times: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The message that is held at each time, and whether there is one."""
        held = np.searchsorted(self.times, times + self.lead, "right") - 1
        return held, (held >= 0) & (times + self.lead - self.times[held] < self.spans[held])


def resample(stretches: Iterable[Mapping[str, Series]], plan: Plan, labels: Sequence[str]) -> Log:
    """The log of some stretches, in each of which time runs forwards."""
    parts: list[dict[str, np.ndarray]] = []
    notes: dict[str, list[float]] = {}
    for series in stretches:
        if all(series[name].is_news.any() for name in plan.names):
            parts += _rows(series, plan, notes, _MOST_ROWS - sum(len(part["g"]) for part in parts))
        else:
            notes.setdefault("a stretch lacks a topic, and is left out", []).append(0)
    for cause, times in notes.items():
        warnings.warn(f"{plan.source}: {cause}, first at {times[0] / 1e9:.3f} s ({len(times):,} in all).", stacklevel=3)
    arrays = {key: np.concatenate([part[key] for part in parts]) for key in (parts[0] if parts else ())}
    if not parts or (len(arrays["g"]) > 1 and arrays["begins"].all()):
        raise s3.ContractError(
            f"In {plan.source} these fields never have recent, finite values together for two rows. Raise max_age, or "
            "if the stamps are wrong, pass clock='arrival'."
        )
    episode = arrays.pop("begins").cumsum() - 1
    for key in plan.margins:
        # Nothing in reach is as good as the best that was seen, and "too close" as bad.
        size = np.abs(arrays[key][np.isfinite(arrays[key])]).max(initial=0) or 1.0
        arrays[key] = arrays[key].clip(-size, size)
    return Log(episode, **arrays, names=tuple(labels))


def _rows(
    series: Mapping[str, Series], plan: Plan, notes: dict[str, list[float]], most: int
) -> list[dict[str, np.ndarray]]:
    def note(cause: str, times: np.ndarray) -> None:
        if len(times):
            notes.setdefault(cause, []).extend(times.tolist())

    period = 1e9 / plan.rate
    held = {name: _Held(series[name], plan.max_age.get(name), period) for name in plan.names}
    leader = _leader(held, plan, period)
    for name, one in held.items():
        if name in plan.obs and not one.is_stamped and name not in plan.max_age:
            require_steady(name, one.times, period)
        one.allow(is_strict=name == leader or (name in plan.obs and one.is_stamped))
    stride = _stride(held[leader].usual, period)
    if not stride and period / 5 < held[leader].usual < period and leader not in plan.max_age:
        cause = f"{leader} comes at {1e9 / held[leader].usual:.4g} Hz, no multiple of the rate, so steps are uneven"
        note(cause, held[leader].times[:1])
    end = max(one.times[-1] for one in held.values())
    ticks, begins = _ticks(held[leader], period, stride, end, most, plan.source)
    note(f"a gap in {leader} ends an episode", ticks[:-1][begins[1:]])
    keeps, chosen = np.ones(len(ticks), bool), {}
    for name, one in held.items():
        if name != leader:
            one.align(ticks, is_action=name in plan.action and name not in plan.obs)
        chosen[name], is_held = one.at(ticks)
        if name in plan.action and name not in plan.obs:
            # The row after a last action still shows where that led.
            is_held[1:] |= (is_acted := is_held.copy())[:-1] & ~begins[1:]
            begins[1:] |= ~is_acted[:-1]
        # Topics do not begin or end at the same instant, which is no gap.
        lost = ticks[~is_held & (chosen[name] >= 0) & (abs(ticks - one.times[-1] - one.longest / 2) > one.longest / 2)]
        note(f"{name} is silent for over {one.longest / 1e9:.3g} s, so rows are left out", lost)
        keeps &= is_held

    def stacked(names: Iterable[str]) -> np.ndarray:
        return np.hstack([held[name].values[chosen[name]] for name in names])

    rows = {"obs": stacked(plan.obs), "action": stacked(plan.action)}
    rows |= {key: stacked(margin).min(1) for key, margin in plan.margins.items() if not callable(margin)}
    is_usable = np.isfinite(np.hstack([rows["obs"], rows["action"]])).all(1)
    is_usable &= ~np.any([np.isnan(rows[key]) for key in rows.keys() & {"g", "l"}], 0)
    note("a number is not finite, so rows are left out", ticks[keeps & ~is_usable])
    keeps &= is_usable
    if not keeps.any():
        note("a stretch has no whole row, and is left out", ticks[:1])
        return []
    begins[1:] |= ~keeps[:-1]
    rows = {key: array[keeps] for key, array in (rows | {"begins": begins}).items()}
    rows |= {key: margins(one, rows["obs"], key) for key, one in plan.margins.items() if callable(one)}
    ticks = ticks[keeps]
    for name, times, values in _failures(series, held, {name: one[keeps] for name, one in chosen.items()}, plan):
        row = np.searchsorted(ticks + held[name].lead, times)
        # No step leads to an episode's first row, so the last row before it gets the failure.
        row -= np.append(rows["begins"] & (rows["g"] >= 0), True)[row] & (row > 0)
        is_missed, is_early = rows["g"][row] >= 0, times < ticks[0] - period
        note("g < 0 before the first row, which the log cannot show", times[is_missed & is_early])
        note("g < 0 in a gap, so the row before it gets that", times[is_missed & (times > ticks[row] + period)])
        np.minimum.at(rows["g"], row[is_missed & ~is_early], values[is_missed & ~is_early])
    return [rows]


def margins(function: Callable[[np.ndarray], Any], obs: np.ndarray, key: str) -> np.ndarray:
    """What a user's function makes of rows of observations."""
    if (found := np.array(function(obs), float)).size != len(obs):
        raise s3.ContractError(f"{key} gave shape {found.shape} for {len(obs)} rows. Return one margin for each row.")
    return found.ravel()


def _leader(held: Mapping[str, _Held], plan: Plan, period: float) -> str:
    """The observed signal whose messages set the rows' times: the slowest that keeps up with them."""
    if quick := [name for name in plan.obs if held[name].usual <= period * (1 + _IN_STEP)]:
        return max(quick, key=lambda name: (held[name].usual > 0, held[name].is_stamped, held[name].usual))
    if (name := min(plan.obs, key=lambda name: held[name].usual)) not in plan.max_age:
        raise s3.ContractError(
            f"{name} has a new value {1e9 / held[name].usual:.4g} times a second, so at rate={plan.rate:g} the machine "
            "would seem to stand still and then jump. Lower the rate, or pass max_age to hold each value."
        )
    return name


def _stride(usual: float, period: float) -> int:
    """The messages for each row, or 0 if that is no whole number."""
    stride = round(period / usual) if usual else 0
    return stride if abs(stride * usual - period) <= _IN_STEP * period else 0


def _ticks(leader: _Held, period: float, stride: int, end: float, most: int, source: str) -> tuple[np.ndarray, ...]:
    """The rows' times, and which follow a gap. They keep to the leader's messages, past which a grid would drift."""
    if (n := np.minimum(leader.spans, end - leader.times).sum() / period) > most:
        raise s3.ContractError(f"{source} would give {n:,.0f} rows, past the limit of {_MOST_ROWS:,}. Lower the rate.")
    times, spans = [*leader.times.tolist(), np.inf], leader.spans.tolist()
    ticks, begins = [times[0]], [True]
    reach = max(leader.usual / 2, period / 10) if stride else 0
    while True:
        due, following = ticks[-1] + period, bisect_right(times, ticks[-1])
        after = bisect_left(times, due, following)
        nearest = min(times[max(after - 1, following) : after + 1], key=lambda time: abs(time - due))
        if stride == 1 and not leader.is_stamped:
            # A message that was held up shortens the wait for the next, which is still one step on.
            nearest = times[following] if times[following] > due + reach else (due := times[following])
        if abs(nearest - due) <= reach:
            tick, is_new = nearest, False
        elif (not stride or leader.max_age) and due - times[after - 1] < spans[after - 1]:
            tick, is_new = due, False
        else:
            tick, is_new = times[after], True
        if tick > end:
            return np.array(ticks), np.array(begins)
        ticks.append(tick)
        begins.append(is_new)


def _failures(
    series: Mapping[str, Series], held: Mapping[str, _Held], chosen: Mapping[str, np.ndarray], plan: Plan
) -> Iterable[tuple[str, np.ndarray, np.ndarray]]:
    """For each signal that `g` depends on, the times and the margins of its messages with `g < 0`."""
    if not callable(margin := plan.margins["g"]):
        for name in margin:
            lowest = np.fmin.reduce(series[name].values, 1)
            yield name, series[name].times[lowest < 0], lowest[lowest < 0]
        return
    done: list[np.ndarray] = []
    for name in plan.obs:
        times = np.delete(held[name].times, chosen[name])
        if any(np.array_equal(times, other) for other in done):
            continue
        done.append(times)
        columns, is_whole = [], np.ones(len(times), bool)
        for one in (held[other] for other in plan.obs):
            # Of another signal, the message that is nearest in time.
            rows = np.searchsorted((one.times[1:] + one.times[:-1]) / 2, times)
            is_whole &= abs(one.times[rows] - times) <= one.longest
            columns.append(one.values[rows])
        if (is_whole := is_whole & np.isfinite(obs := np.hstack(columns)).all(1)).any():
            values = margins(margin, obs[is_whole], "g")
            yield name, times[is_whole][values < 0], values[values < 0]
