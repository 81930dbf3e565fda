"""Parameters and combinations in C."""

import numpy as np

import safety_sb3 as s3
from safety_sb3_deploy import export_c, load_c
from tests.walls import RANGE, Braking, Planes, Side, drive, full_throttle, track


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


def test_a_combination_in_c_keeps_to_the_corner_of_two_planes(tmp_path):
    shield = s3.combine([(s3.BarrierFilter(Side(), 0.0, 0.0), np.arange(6).reshape(2, 3))])
    proof = export_c(shield, tmp_path, env=Planes(2), nominal="random", epsilon=0.1, confidence=0.9, seed=0)
    action, intervened = load_c(tmp_path, shield, certificate=proof)([1, 0, 0.2, 0, 1, 0.5], [1, 1])
    assert intervened
    np.testing.assert_allclose(action, [0.2, 0.5], atol=0.03)
