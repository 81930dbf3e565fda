"""Refined models with their certified barrier filters, in format 2. Every later release must give the same answers.

A certificate vouches for the filter's search too. So if the actions here change, that search needs a new name.
"""

import json
from pathlib import Path

import numpy as np
import pytest

import safety_sb3 as s3
from tests import stored as code

DATA = Path(__file__).parents[1] / "data" / "format2"
EXPECTED = json.loads((DATA / "expected.json").read_text())


def outputs(shield, observations, proposals):
    """Along one episode, since a model may have a memory."""
    model, state, steps = shield.model, None, []
    for obs, proposal in zip(np.float32(observations), proposals, strict=True):
        found = {"value": model.value(obs, state), "q_value": model.q_value(obs, proposal, state)}
        if model.margin_names:
            found["margin_values"] = model.margin_values(obs, state)
        if model.n_players == 2:
            found["disturbance"] = model.predict_disturbance(obs, state=state)
        found["control"], state = model.predict(obs, state, deterministic=True)
        found["safe_action"], found["intervened"] = shield(obs, proposal)
        steps.append(found)
    return {name: np.array([step[name] for step in steps], float).tolist() for name in steps[0]}


@pytest.mark.parametrize("name", EXPECTED)
def test_a_certified_filter_gives_its_outputs(name):
    shield, stored = s3.load_filter(DATA / f"{name}.zip"), EXPECTED[name]
    written = json.loads((DATA / f"{name}.certificate.json").read_text())
    newer = {"format_version": 3, "early_end": None, "witness": None, "start_level": written["threshold"]}
    assert json.loads(shield.certificate.to_json()) == written | newer
    found = outputs(shield, stored["observations"], stored["proposals"])
    assert found.keys() == stored["outputs"].keys()
    for key, expected in stored["outputs"].items():
        np.testing.assert_allclose(found[key], expected, atol=2e-3 if key == "safe_action" else 1e-5, err_msg=key)


CERTIFIED = DATA.parent / "certified2"
DECIDED = json.loads((CERTIFIED / "expected.json").read_text())


@pytest.mark.parametrize("name", DECIDED["decisions"])
def test_a_certificate_still_fits_its_controller(name):
    kind, *arguments = code.filters(CERTIFIED)[name]
    shield = kind(*arguments, certificate=s3.Certificate.load(CERTIFIED / f"{name}.json"))
    np.testing.assert_allclose(code.decisions(shield), DECIDED["decisions"][name], atol=2e-3)


def test_a_model_that_was_refined_behind_a_normalising_wrapper(tmp_path):
    s3.load(CERTIFIED / "wrapped.zip").save(tmp_path / "again")
    model, stored = s3.load(tmp_path / "again"), DECIDED["wrapped"]
    obs = np.float32(stored["observations"])
    found = {"value": model.value(obs), "control": model.predict(obs)[0], "q_value": model.q_value(obs, [0.5])}
    for key, answer in found.items():
        np.testing.assert_allclose(answer, stored[key], atol=1e-5, err_msg=key)
    s3.Certificate.load(CERTIFIED / "wrapped.json", model)
