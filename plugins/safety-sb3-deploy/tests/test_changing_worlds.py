"""Parameters and combinations in C."""

import numpy as np

import safety_sb3 as s3
from safety_sb3_deploy import export_c, load_c
from tests.walls import RANGE, Braking, drive, full_throttle, track


def test_c_stops_at_any_wall_and_is_certified_for_the_range(tmp_path):
    shield, options = s3.BarrierFilter(Braking(), 0.02), {"epsilon": 0.1, "confidence": 0.9, "horizon": 40, "seed": 0}
    proof = export_c(shield, tmp_path, env=track(64), nominal=full_throttle, n_episodes=64, **options)
    compiled, walls = load_c(tmp_path, shield, certificate=proof), np.linspace(*RANGE, 6)
    assert compiled.parameters == {"wall": RANGE}
    assert "float *safe_action, float p_wall);" in (tmp_path / "shield.h").read_text()
    np.testing.assert_allclose(np.max(drive(compiled, walls, steps=70)[0], 0)[:, 0], walls - 0.02, atol=0.01)
    obs = [[0.6, 0, 0.9], [0.6, 0, 0.4], [0.6, 0, 0.95]]
    decision, state = compiled.step(compiled.initial_state(3), obs, np.ones((3, 1)))
    assert decision.cause.tolist() == ["", "outside", "bad input"]
    assert state.n_blind.tolist() == [0, 0, 1]
