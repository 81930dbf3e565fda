"""What every learner of the zoo must do."""

import numpy as np
import pytest
from typer.testing import CliRunner

import safety_sb3 as s3
from safety_sb3.cli import app
from safety_sb3.testing import check_learner

FAMILIES = ["IQN1P", "GRPO1P", "DPO1P", "NoveltyDQN1P", "NoveltySAC1P", "DQN2P"]
NAMES = [mode + family for mode in ("Safety", "ReachAvoid", "Cumulative") for family in FAMILIES]
NAMES.remove("CumulativeDQN2P")


@pytest.mark.parametrize("name", NAMES)
def test_every_learner_conforms(name):
    # The graph's true values have no bonus in them.
    check_learner(name, **{"bonus": 0} if "Novelty" in name else {})


def test_the_learners_are_listed():
    rows = CliRunner().invoke(app, ["list"]).output.splitlines()
    assert set(NAMES) <= {"".join(row.split()[:3]) for row in rows}


@pytest.mark.parametrize("method", ["iqn", "prioritized", "grpo", "dpo", "dqn-2p"])
def test_a_recipe_trains_and_its_model_loads(method, tmp_path):
    changes = {"steps": 1500, "n_envs": 8, "evaluation.episodes": 4, "refine": None}
    model = s3.train(f"double-integrator-{method}", tmp_path / "run", changes).model()
    assert type(model).__name__ == s3.load_recipe(f"double-integrator-{method}").learner
    assert model.num_timesteps >= 1500
    assert np.isfinite(model.predict([0.1, 0.2], deterministic=True)[0]).all()
