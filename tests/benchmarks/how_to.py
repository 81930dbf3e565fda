"""The first block of docs/environments.md, run in full, against the pendulum's own dynamics."""

import re
from pathlib import Path

import numpy as np

import safety_sb3 as s3
from tests.benchmarks.table import Table

PAGE = Path(__file__).parents[2] / "docs" / "environments.md"


def can_be_held(angle, speed):
    """Whether full torque one way never lets it fall over the other limit, for both ways. Pendulum-v1's equations."""
    held = np.ones(len(angle), bool)
    for side in (-1, 1):
        x, v = side * angle, side * speed
        for _ in range(100):
            v = v + (15 * np.sin(x) - 3 * 2) * 0.05
            x = np.maximum(x + v * 0.05, -1)
            held &= x <= 1
    return held


def how_to(page, seed):
    names = {"print": lambda *_: None}
    exec(re.search(r"```python\n(.*?)```", PAGE.read_text(), re.DOTALL)[1].replace("seed=0", f"seed={seed}"), names)
    angle, speed = np.random.default_rng(0).uniform([-1, -4], [1, 4], (10_000, 2)).T
    truth, claimed = can_be_held(angle, speed), names["model"].value(np.c_[np.cos(angle), np.sin(angle), speed]) >= 0
    report = s3.evaluate(names["model"], names["env"], 500, seed=1000 + seed)
    return {
        "truly safe %": (100 * truth.mean(), ".1f"),
        "wrong sign %": (100 * np.mean(truth != claimed), ".1f"),
        "false safe %": (100 * report.false_safe_rate, ".1f"),
        "success %": (100 * report.success_rate, ".1f"),
    }


TABLES = {"how-to": Table(how_to, [{"page": "Pendulum"}], (0,))}
