"""From a bag's two times, the recorder's and the stamps, to one time for each message."""

from collections.abc import Iterator, Sequence
from itertools import pairwise
from typing import NamedTuple

import numpy as np

import safety_sb3 as s3
from safety_sb3_logs.mixtures import require_one_source
from safety_sb3_logs.resampling import Series, usual_step

CLOCK = "/clock"
_APART = 1e9
"""Stamps that are usually further than this from the others' are taken to be of another clock."""
_JITTER = 0.25e9
"""The most by which one topic's delay is taken to vary."""


class Track(NamedTuple):
    """A field's messages in the order of their arrival. Times are nanoseconds, and a stamp of 0 is none."""

    arrivals: np.ndarray
    stamps: np.ndarray
    values: np.ndarray

    def only(self, rows: np.ndarray) -> "Track":
        """Some of the messages."""
        return Track(*(one[rows] for one in self))

    @property
    def is_stamped(self) -> bool:
        """Whether any message has a stamp."""
        return bool(self.stamps.any())


def takes(topics: Sequence[str], arrivals: np.ndarray, digests: Sequence[int]) -> list[np.ndarray]:
    """The messages of each stretch in which the recorder's clock ran forwards, without a split file's copies."""
    found: list[list[int]] = []
    seen: set[tuple[str, int, int]] = set()
    last: dict[str, int] = {}
    keys = list(zip(topics, arrivals.tolist(), digests, strict=True))
    for piece in np.split(np.arange(len(keys)), np.flatnonzero(np.diff(arrivals) < 0) + 1):
        new = [i for i in piece.tolist() if keys[i] not in seen]
        if not found or any(keys[i][1] < last.get(topics[i], 0) for i in new):
            found.append([])
            new, seen, last = piece.tolist(), set(), {}
        found[-1] += new
        seen.update(keys[i] for i in new)
        last.update(keys[i][:2] for i in new)
    return [np.array(one) for one in found]


def restarts(track: Track) -> np.ndarray:
    """The arrivals at which its stamps go back for good. Messages that were overtaken do not count."""
    track = track.only(track.stamps > 0)
    track = track.only(np.diff(track.stamps, prepend=0) != 0)
    stamps, back = track.stamps, np.flatnonzero(np.diff(track.stamps) < 0) + 1
    usual = usual_step(np.diff(np.sort(stamps)))

    def fills_holes(i: int) -> bool:
        if stamps[i - 1] - stamps[i] > _JITTER:
            return False
        n = int(2 * _JITTER / usual) + 1
        late = stamps[i : i + n][stamps[i : i + n] <= stamps[i - 1]][:100]
        return bool(abs(late[:, None] - stamps[max(i - n, 0) : i]).min() > 0.6 * usual)

    is_alone = np.append(stamps, 0)[back + 1] >= stamps[back - 1]
    return track.arrivals[[i for i in back[~is_alone] if not fills_holes(i)]]


def stretches(tracks: dict[str, Track], cuts: np.ndarray, lasting: set[str]) -> Iterator[dict[str, Track]]:
    """The tracks between the cuts. A `lasting` one begins each stretch with the message that it still holds."""
    for begin, end in pairwise([0, *np.unique(cuts), np.iinfo(np.int64).max]):
        parts = {}
        for name, track in tracks.items():
            first, stop = np.searchsorted(track.arrivals, [begin, end])
            parts[name] = track.only(np.arange(max(first - (name in lasting), 0), stop))
        yield parts


def timed(tracks: dict[str, Track], observed: Sequence[str], actions: Sequence[str]) -> dict[str, Series]:
    """Each field on the plant's clock, which is `/clock` or else a field's stamps.

    A message without a stamp of that clock is placed among those with one, by its arrival.
    """
    ticking = {name: _rising(track) for name, track in tracks.items()}
    usable = [name for name, track in ticking.items() if len(track.stamps) > 1]
    source = max(usable, key=lambda name: (name == CLOCK, name in observed, len(ticking[name].stamps)), default=None)
    first = min(track.arrivals[:1] for track in tracks.values() if len(track.arrivals))
    clock = Track(first, first, first) if source is None else ticking[source]
    # In whole numbers first, since a float loses the last digits of a date.
    arrived, stamped = clock.arrivals - clock.arrivals[0], clock.stamps - clock.stamps[0]
    series = {}
    for name, track in tracks.items():
        times = _placed(track.arrivals - clock.arrivals[0], arrived, stamped)
        is_new = np.zeros(len(times), bool)
        is_new[np.unique(track.stamps, return_index=True)[1]] = True
        is_new &= track.stamps > 0
        lead = (own := (track.stamps - clock.stamps[0]).astype(float))[is_new] - times[is_new]
        if name in usable and source != CLOCK and name in observed:
            _require_same_pace(lead, times[is_new], name, source)
        if name == source or (is_new.any() and abs(np.median(lead)) <= _APART):
            times = np.where(is_new, own, times)
        if name in observed:
            _require_one_value(track, name)
            is_ordered = track.is_stamped and (np.diff(track.stamps) >= 0).all()
            require_one_source(name, track.stamps if is_ordered else track.arrivals, track.values)
        # A command acts whatever its stamp, but a state that is sent again is no news.
        is_news = is_new | (track.stamps == 0) | (name in actions)
        order = np.argsort(times, kind="stable")
        series[name] = Series(times[order], track.values[order], is_news[order], track.is_stamped)
    return series


def _placed(arrivals: np.ndarray, arrived: np.ndarray, stamped: np.ndarray) -> np.ndarray:
    """Arrivals as stamps. Jitter that they share with the clock's messages cancels, and any other is averaged out."""
    found = []
    for width in (1, 21) if len(arrived) > 42 else (1,):
        x, y = (np.convolve(one, np.ones(width) / width, "valid") for one in (arrived, stamped))
        pace = np.median(np.diff(y) / np.diff(x).clip(1)) if len(x) > 1 else 1.0
        found.append(np.interp(arrivals, x, y) + pace * (arrivals - arrivals.clip(x[0], x[-1])))
    return min(found, key=lambda times: np.square(np.diff(times, 2)).sum())


def _rising(track: Track) -> Track:
    """The messages whose stamp is later than all before."""
    return track.only(np.diff(np.maximum.accumulate(track.stamps), prepend=0) > 0)


def _require_same_pace(lead: np.ndarray, times: np.ndarray, name: str, source: str | None) -> None:
    if abs(lead[-1] - lead[0]) > max(_JITTER, 0.05 * np.ptp(times)):
        raise s3.ContractError(
            f"The stamps of {name} and of {source} run at different speeds, so one is not the plant's time. Record "
            "/clock too, or set use_sim_time in every node. If the recorder's time is right, pass clock='arrival'."
        )


def _require_one_value(track: Track, name: str) -> None:
    is_twin = (np.diff(track.arrivals) == 0) & (np.diff(track.stamps) == 0) & (track.stamps[1:] > 0)
    differs = ~np.isclose(track.values[1:], track.values[:-1], 0, 0, equal_nan=True).all(1)
    if (is_twin & differs).any():
        raise s3.ContractError(
            f"{name} has different values with the same stamp and arrival. Two publishers share it, or a simulator "
            "was reset while the recorder used its time. Record each publisher or run apart."
        )
