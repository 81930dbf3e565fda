import gymnasium as gym
import numpy as np
import pytest

import safety_sb3 as s3
from safety_sb3_sims import mujoco_dynamics

mujoco = pytest.importorskip("mujoco")

LIMITS = {"height": lambda obs: obs[0] - 0.7, "tilt": lambda obs: 0.2 - abs(obs[1])}
SLED = """<mujoco><option timestep="0.01" integrator="RK4"/><worldbody><body><joint name="x" type="slide" axis="1 0 0"/>
<geom size="0.1" mass="2"/></body></worldbody><actuator><motor joint="x"/></actuator></mujoco>"""


@pytest.mark.parametrize("name", ["Hopper-v5", "InvertedPendulum-v5"])
def test_it_takes_the_steps_of_gymnasiums_env(name):
    env = gym.make(name)
    env.action_space.seed(0)
    actions = np.array([0.2 * env.action_space.sample() for _ in range(40)])
    path = np.array([env.reset(seed=0)[0], *(env.step(action)[0] for action in actions)])
    after, g = mujoco_dynamics(env, LIMITS)(path[:-1], actions)
    np.testing.assert_allclose(after, path[1:], atol=1e-5)
    np.testing.assert_allclose(g, np.minimum(path[1:, 0] - 0.7, 0.2 - abs(path[1:, 1])), atol=1e-5)


@pytest.mark.parametrize("substeps", [1, 10])
def test_a_file_follows_newton_and_a_step_that_blows_up_is_not_safe(tmp_path, monkeypatch, substeps):
    # MuJoCo writes its warnings to a file here.
    monkeypatch.chdir(tmp_path)
    (tmp_path / "sled.xml").write_text(SLED)
    dynamics = mujoco_dynamics(tmp_path / "sled.xml", {"wall": lambda obs: 1 - obs[0]}, substeps)
    after, g = dynamics(np.array([[0, 1e30], [0.5, 1], [np.nan, 0]]), np.full((3, 1), 4.0))
    t = substeps / 100
    np.testing.assert_allclose([*after[1], g[1]], [0.5 + t + t**2, 1 + 2 * t, 0.5 - t - t**2])
    assert np.isnan(g[[0, 2]]).all()


def test_what_does_not_fit_is_refused():
    model = mujoco.MjModel.from_xml_string(SLED)
    for attempt, message in [
        (lambda: mujoco_dynamics(model, LIMITS), "substeps"),
        (lambda: mujoco_dynamics(model, LIMITS, 1, hidden=2), "hidden"),
        (lambda: mujoco_dynamics(gym.wrappers.RescaleAction(gym.make("Hopper-v5"), 0, 1), LIMITS), "RescaleAction"),
        (lambda: mujoco_dynamics(model, {}, 1), "dict of functions"),
        (lambda: mujoco_dynamics(gym.make("CartPole-v1"), LIMITS), "no MuJoCo model"),
        (lambda: mujoco_dynamics(model, LIMITS, 1)(np.zeros((2, 3)), np.zeros((2, 1))), "not the state"),
    ]:
        with pytest.raises(s3.ContractError, match=message):
            attempt()
