"""Signs that a field's messages are not one machine's story, told in order. Times are nanoseconds."""

import re

import numpy as np

import safety_sb3 as s3

_JUMP, _WINDOW = 5, 30
"""A jump is so many times a usual change, and the share of jumps is taken among so many messages."""
_PLACE = re.compile(r"\b(position|translation)\b")


def require_one_source(name: str, times: np.ndarray, values: np.ndarray) -> None:
    """Refuse two series that are shuffled together, which show as values that jump away and come straight back.

    A sensor's glitch or a chattering motor does that too. But a place cannot at each message, and only a second source
    does it just where messages come too soon.
    """
    if len(times) < _WINDOW:
        return
    steps = np.diff(times) / max(np.quantile(np.diff(times), 0.9), 1)
    is_extra = steps[:-1] + steps[1:] < 1.2
    is_suspect = (np.minimum(steps[:-1], steps[1:]) < 0.7) | bool(_PLACE.search(name))
    for is_jump in map(_jumps, values.T):
        # One source's messages fall between the other's, or the two take turns.
        if _highest_share(is_jump[is_extra]) >= 0.6 or _highest_share(is_jump[is_suspect]) >= 0.9:
            raise s3.ContractError(
                f"{name} keeps jumping between two series of values. Two publishers share it, or the recorder's clock "
                "was set back, which mixes two runs. Record each publisher or run apart."
            )


def _jumps(values: np.ndarray) -> np.ndarray:
    """For all but the first and the last: whether it is far from both neighbours, which are near each other."""
    with np.errstate(invalid="ignore"):
        steps, across = abs(np.diff(values)), abs(values[2:] - values[:-2])
    # Of any three messages, two have the same source.
    changes = np.minimum(away := np.minimum(steps[:-1], steps[1:]), across)
    usual = np.median(changes[changes > 0]) if (changes > 0).any() else np.inf
    # An angle that rests at pi changes its sign at will.
    return (away > _JUMP * np.maximum(across, usual)) & (abs(away - 2 * np.pi) > 0.1)


def _highest_share(flags: np.ndarray) -> float:
    return np.convolve(flags, np.ones(_WINDOW)).max() / _WINDOW if len(flags) else 0.0


def require_steady(name: str, arrivals: np.ndarray, period: float) -> None:
    """Refuse a state without stamps whose delay varies so much that a row would get a neighbouring message.

    A lost message only makes a step longer, so the short steps tell.
    """
    if len(arrivals) < _WINDOW:
        return
    usual = np.median(arrivals[10:] - arrivals[:-10]) / 10
    if usual >= period / 5 and np.sum(np.diff(arrivals) < usual / 2) > max(0.02 * len(arrivals), 2):
        raise s3.ContractError(
            f"{name} is timed by its arrival, and its messages come in bunches, so their true times are lost. Use a "
            f"field with stamps, or a rate below {2e8 / usual:.3g}. If it is sent only as it changes, pass max_age."
        )
