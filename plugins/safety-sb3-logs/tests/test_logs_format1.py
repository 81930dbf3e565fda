"""Files of the plugin's first release. They are never written anew."""

import json
from pathlib import Path

import numpy as np
import pytest

import safety_sb3_logs as logs

DATA = Path(__file__).parent / "data"
EXPECTED = json.loads((DATA / "expected.json").read_text())


@pytest.mark.parametrize("name", ["log.csv", "log.npz"])
def test_a_log_opens_whole(name):
    assert logs.read_log(DATA / name).summary() == EXPECTED["summary"]


@pytest.mark.parametrize("method", ["gp", "ensemble"])
def test_a_simulator_takes_the_same_step(method):
    step = logs.Simulator.load(DATA / f"{method}.npz").predict([[0.1, 0.2]], [[0.5]])
    np.testing.assert_allclose([*step.obs[0], *step.g, *step.uncertainty], EXPECTED[method], atol=1e-4)
