"""The built-ins pass the conformance kit, and wrong operators and learners do not."""

import re
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

import safety_sb3 as s3
from safety_sb3.testing import check_learner, check_mode
from tests.test_roster import ROSTER


@pytest.mark.parametrize("name", ROSTER)
def test_every_built_in_learner_conforms(name):
    check_learner(name)


def safety(running):
    def backup(g, v_next, not_done, gamma):
        return s3.where(not_done != 0, running(g, v_next, gamma), g)

    return replace(s3.get_mode("safety"), backup=backup)


def reach_avoid(running):
    def backup(g, v_next, not_done, gamma, l_x):
        return s3.where(not_done != 0, running(g, l_x, v_next, gamma), s3.minimum(l_x, g))

    return replace(s3.get_mode("reach-avoid"), backup=backup, options={})


@pytest.mark.parametrize(
    ("mode", "message"),
    [
        (safety(lambda g, v, gamma: g - gamma * v), "not monotone"),
        (safety(lambda g, v, gamma: s3.minimum(g, v)), "does not contract"),
        (safety(lambda g, v, gamma: g + gamma * v), "exceeds both"),
        (safety(lambda g, v, gamma: g * np.nan), "not finite"),
        (safety(lambda g, v, gamma: g + 0.01 * isinstance(g, np.ndarray)), "differs between NumPy and torch"),
        (safety(lambda g, v, gamma: (1 - gamma) * g + gamma * s3.maximum(g, v)), "a state that must fail"),
        (
            replace(s3.get_mode("safety"), backup=lambda g, v, _, gamma: s3.avoid_target(g, v, True, gamma)),
            "at termination",
        ),
        # The Safety backup's (1-γ) g, carried over to reach-avoid.
        (
            reach_avoid(lambda g, l, v, gamma: (1 - gamma) * g + gamma * s3.minimum(g, s3.maximum(l, v))),
            "never arrives",
        ),
        (reach_avoid(lambda g, l, v, gamma: s3.minimum(g, s3.maximum(l, gamma * v))), "never arrives.*strict=True"),
    ],
)
def test_a_wrong_operator_fails(mode, message):
    with pytest.raises(AssertionError, match=message):
        check_mode(mode)


def test_a_wrong_learner_fails():
    with pytest.raises(AssertionError, match="does not bootstrap through time limits"):
        check_learner("SafetyPPO1P", bootstrap_on_timeout=False)
    with pytest.raises(AssertionError, match="misjudges"):
        check_learner("SafetyPPO1P", 512, learning_rate=0.0)


FOREIGN_NAMES = {
    # Those of Isaac Lab's buffer of past observations, which has no public way to restore some rows.
    *("_buffer", "_num_pushes", "_pointer"),
    # SB3's, which its own subclasses override or call.
    *("_predict", "_setup_model", "_excluded_save_params", "_get_torch_save_params", "_update_learning_rate"),
    *("_update_features_extractor", "_get_action_dist_from_latent", "_current_progress_remaining", "_n_updates"),
    *("_logger", "_last_obs", "_on_step", "_setup_learn", "_update_current_progress_remaining", "_wrap_env"),
    # Gymnasium's, Python's, Playground's and Isaac Lab's.
    *("_get_obs", "_replace", "_config", "_reset_idx"),
}


@pytest.mark.parametrize(
    "path",
    sorted(Path(__file__).parents[1].glob("plugins/*/safety_sb3_*/*.py")),
    ids=lambda p: f"{p.parent.name}/{p.name}",
)
def test_plugins_use_public_names_only(path):
    source = path.read_text()
    assert set(re.findall(r"\bs3\.(?!envs\.)(\w+)", source)) <= set(s3.__all__)
    assert set(re.findall(r"\bs3\.envs\.(\w+)", source)) <= set(s3.envs.__all__)
    assert not re.findall(r"(?:from|import) safety_sb3\.\w", source)
    used = set(re.findall(r"\.(_[a-z]\w*)", source)) - FOREIGN_NAMES
    # A plugin may have private names of its own, which are not those of the bases that it derives from.
    package = "".join(file.read_text() for file in path.parent.glob("*.py"))
    own = set(re.findall(r"(?:def |self\.)(_[a-z]\w*)(?=\(self|[\w., :\[\]|]* = )", package))
    bases = (s3.TensorVecEnv, s3.envs.System, s3.SafetySAC2P, s3.SafetyPPO2P, s3.SafetyDQN1P)
    assert used <= own - {name for base in bases for name in dir(base)}
