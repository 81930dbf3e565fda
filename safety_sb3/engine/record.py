"""What a learner's training episodes have shown, in a few numbers that are saved with it."""

from typing import Any

import numpy as np

_STRETCHES = 20


def new_record() -> dict[str, Any]:
    """`curve` has a row for each stretch of training: the step at which it began, its episodes, and those won."""
    return {"failures": 0, "curve": [], "stretch": 1000}


def count_episodes(record: dict[str, Any], steps: int, episodes: np.ndarray) -> None:
    """Add judged episodes that ended at this step of training."""
    record["failures"] += len(episodes) - int(np.count_nonzero(episodes["safe"]))
    curve = record["curve"]
    if not curve or steps >= curve[-1][0] + record["stretch"]:
        if len(curve) == 2 * _STRETCHES:
            curve[:] = [[a[0], a[1] + b[1], a[2] + b[2]] for a, b in zip(curve[::2], curve[1::2], strict=True)]
            record["stretch"] = max(2 * record["stretch"], steps // _STRETCHES)
        curve.append([steps, 0, 0])
    curve[-1][1] += len(episodes)
    curve[-1][2] += int(np.count_nonzero(episodes["won"]))
