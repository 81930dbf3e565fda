import subprocess
import sys

import gymnasium as gym
import mujoco
import numpy as np
import pytest
import torch
from gymnasium.utils.env_checker import check_env
from scipy.integrate import solve_ivp
from scipy.spatial.transform import Rotation
from stable_baselines3.common.vec_env import DummyVecEnv

import safety_sb3 as s3
from safety_sb3.shield.provenance import identify_env
from safety_sb3_tasks import trained_filter
from safety_sb3_tasks.crane import Crane
from safety_sb3_tasks.go1 import Go1, _simulator, model_file
from safety_sb3_tasks.puzzle import puzzle
from safety_sb3_tasks.quadrotor import LoadedQuadrotor, PlanarQuadrotor, pd_driver
from safety_sb3_tasks.quadrotor13 import Quadrotor13
from safety_sb3_tasks.robots import runner
from safety_sb3_tasks.walking import WalkingGo1, trot

CRANE, KLOTSKI, PENDULUM, HOPPER, LIMITS, WALKING = (
    f"safety_sb3/{name}-v0" for name in ("Crane", "Klotski", "InvertedPendulum", "Hopper", "HopperLimits", "WalkingGo1")
)


@pytest.mark.parametrize("first", ["safety_sb3_tasks", "safety_sb3"])
def test_importing_either_package_registers_the_envs_once_and_quietly(first):
    code = f"import {first}, gymnasium, sys; gymnasium.make({CRANE!r}); import safety_sb3; safety_sb3.list_learners()"
    code += f"; gymnasium.make({CRANE!r})"
    code += "; print([p.source for p in safety_sb3.registry.REGISTRY.accepted if p.name == 'tasks'])"
    result = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=False)
    assert (result.stdout, result.stderr) == ("['safety-sb3-tasks']\n", "")


@pytest.mark.filterwarnings("ignore:.*(symmetric and normalized|infinity|different from the unwrapped)")
@pytest.mark.parametrize("env_id", [CRANE, KLOTSKI, PENDULUM, HOPPER, LIMITS])
def test_gymnasiums_checker_passes(env_id):
    check_env(env := gym.make(env_id), skip_render_check=True, skip_close_check=True)
    assert "rgb_array" in gym.make(env_id, render_mode="rgb_array").metadata["render_modes"]
    assert env.spec.max_episode_steps >= 200


@pytest.mark.parametrize("env_id", [CRANE, KLOTSKI])
def test_pictures_show_the_state(env_id):
    env = gym.make(env_id, render_mode="rgb_array")
    frames = [(env.reset(seed=seed), env.step(env.action_space.sample()), env.render())[2] for seed in (0, 1)]
    assert (frames[0].dtype, frames[0].shape[2]) == (np.uint8, 3)
    assert (frames[0] != frames[1]).any()


@pytest.mark.parametrize(("discrete", "largest"), [(False, np.float32([0.1])), (False, [5.0]), (True, 2)])
def test_the_largest_action_gives_exactly_a_tenth_of_a_metre_per_second_squared(discrete, largest):
    env = gym.make(CRANE, discrete=discrete).unwrapped
    env.reset(options={"load_speed": 0.7})
    for t in (1, 2, 3):
        _, g, *_ = env.step(largest)
        np.testing.assert_allclose([*env.state[:2], g], [0.05 * t**2, 0.1 * t, 2 - 0.05 * t**2], rtol=1e-14)


def test_the_quadrotor_follows_newtons_laws():
    def slope(_, s):
        thrust = 0.5 * 9.81 + 1.5 - 0.5
        return [
            *s[3:],
            (thrust * np.sin(s[2]) + 0.3) / 0.5,
            (thrust * np.cos(s[2]) - 0.2) / 0.5 - 9.81,
            2 * 0.15 / 0.01,
        ]

    state = np.array([1.0, 2.0, 0.3, -1.0, 0.5, 1.5])

    def error(dt):
        exact = solve_ivp(slope, (0, dt), state, rtol=1e-11, atol=1e-11).y[:, -1]
        return np.abs(PlanarQuadrotor(dt=dt).step(state, np.array([1.5, -0.5]), np.array([0.3, -0.2])) - exact).max()

    # One step of a second-order method errs by dt³. Any wrong force would err by dt.
    assert error(0.02) / error(0.01) == pytest.approx(8, rel=0.05)
    assert error(0.01) < 1e-4


@pytest.mark.filterwarnings("ignore:.*(symmetric and normalized|infinity|different from the unwrapped)")
def test_the_quadrotors_driver_flies_from_clear_starts_into_the_obstacle():
    check_env(gym.make(name := "safety_sb3/PlanarQuadrotor-v0"), skip_render_check=True, skip_close_check=True)
    env = s3.make_tensor_env(name, 500)
    assert PlanarQuadrotor().margins(env.reset()).min() > 0.099
    report = s3.evaluate(pd_driver, env, 500, 0)
    assert (report.safe_rate, next(iter(report.failures_by_margin))) == (0, "obstacle")


def test_a_drawn_mass_is_hidden_and_decides_the_climb():
    system = LoadedQuadrotor()
    states = system.start(np.random.default_rng(0).uniform(size=(2000, 7)))
    states[:, 2:6], masses = 0, states[:, 6]
    np.testing.assert_allclose(np.quantile(masses, [0, 0.5, 1]), [0.425, 0.5, 0.575], atol=0.005)
    after = system.step(states, np.zeros((2000, 2)))
    np.testing.assert_allclose(after[:, 4], 0.02 * 9.81 * (0.5 / masses - 1), atol=1e-12)
    assert (after[:, 6] == masses).all()
    assert gym.make("safety_sb3/PlanarQuadrotor-v0", mass_spread=0.15).reset(seed=0)[0].shape == (6,)


def test_the_load_follows_the_pendulums_equation():
    def slope(_, s):
        return [s[1], -0.1, s[3], -0.981 * np.sin(s[2]) + 0.01 * np.cos(s[2]) - 0.981**0.5 / 50 * s[3]]

    state = np.array([0.3, 0.1, 0.05, -0.08])
    exact = solve_ivp(slope, (0, 1), state, rtol=1e-11, atol=1e-11).y[:, -1]
    np.testing.assert_allclose(Crane().step(state, np.array(-0.1)), exact, atol=1e-5)


def test_left_alone_the_fastest_load_needs_three_minutes():
    env = gym.make(CRANE)
    env.reset(options={"load_speed": -1.0})
    inside = [env.step([0.0])[4]["l_x"] >= 0 for _ in range(200)]
    expected = np.log(np.degrees(1 / 98.1**0.5)) * 2 * 50 / 0.981**0.5
    assert inside.index(True) + 1 == pytest.approx(expected, abs=2)
    assert all(inside[183:])


@pytest.mark.parametrize(
    "edge", [[0.1, 0, 0, 0], [0, -0.05, 0, 0], [0, 0, np.radians(1), 0], [0, 0, 0, np.radians(1) * 0.981**0.5]]
)
def test_the_target_has_its_three_limits(edge):
    assert Crane().l(0.999 * np.array(edge)) > 0 > Crane().l(1.001 * np.array(edge))


def test_the_cranes_tensor_form_takes_the_same_steps():
    batched, single = s3.make_tensor_env(CRANE, 1), gym.make(CRANE)
    single.reset(options={"load_speed": 10 * float(batched.reset()[0, 3])})
    for action in (0.1, -0.03, 0.06):
        obs, g, _, _, info = single.step([action])
        other, other_g, _, _, l = batched.step_tensor(torch.tensor([[action]]))
        np.testing.assert_allclose([*other[0], *other_g, *l], [*obs, g, info["l_x"]], atol=1e-5)


@pytest.mark.parametrize(
    ("env_id", "options"),
    [
        (CRANE, {"speed": 1}),
        (CRANE, {"load_speed": np.nan}),
        (KLOTSKI, {"start": "hard"}),
        (KLOTSKI, {"depth": 127}),
        (KLOTSKI, {"deep": 1}),
    ],
)
def test_a_start_that_is_not_understood_is_refused(env_id, options):
    with pytest.raises(s3.ContractError):
        gym.make(env_id).reset(options=options)


def test_exhaustive_search_finds_the_known_size_and_solution():
    assert (len(puzzle().depths), puzzle().depths[0]) == (25_955, 116)
    assert len(np.unique(puzzle().corners.reshape(25_955, -1), axis=0)) == 25_955


def test_the_best_solution_is_legal_on_a_board_of_letters():
    env, table = gym.make(KLOTSKI), puzzle()
    board = np.array([list(row) for row in ("ABBC", "ABBC", "DEEF", "DGHF", "I..J")])

    def slid(action):
        cell, way = divmod(action, 4)
        cells = np.argwhere(board == (letter := board.flat[cell]))
        there = cells + [(-1, 0), (0, 1), (1, 0), (0, -1)][way]
        if letter == "." or cells[0] @ (4, 1) != cell or (there < 0).any() or (there >= (5, 4)).any():
            return None
        after = np.where(board == letter, ".", board)
        is_free = (after[tuple(there.T)] == ".").all()
        after[tuple(there.T)] = letter
        return after if is_free else None

    obs, _ = env.reset(options={"start": "classic"})
    for step in range(116):
        assert env.unwrapped.action_masks().tolist() == [slid(action) is not None for action in range(80)]
        np.testing.assert_array_equal(obs[80:], board.ravel() == ".")
        board = slid(action := int(table.depths[table.successors[env.unwrapped.state]].argmin()))
        obs, g, terminated, _, info = env.step(action)
        assert (g, terminated, info["l_x"] >= 0) == (1, step == 115, step == 115)
    assert (board[3:, 1:3] == "B").all()


def test_starts_have_the_depth_that_is_asked_for_and_a_masked_move_changes_nothing():
    env = gym.make(KLOTSKI, max_depth=5)
    assert {env.reset(seed=seed)[1]["depth"] for seed in range(100)} == {1, 2, 3, 4, 5}
    obs, info = env.reset(options={"depth": 20})
    assert info["depth"] == env.reset(options={"start": 20})[1]["depth"] == 20
    obs, _ = env.reset(options={"start": "classic"})
    np.testing.assert_array_equal(env.step(0)[0], obs)


@pytest.mark.parametrize(("is_expert", "frontier"), [(True, 40), (False, 1)])
def test_the_curriculum_moves_only_as_episodes_succeed(is_expert, frontier):
    env, table = (
        s3.make_tensor_env(KLOTSKI, 256, max_episode_steps=4, curriculum=True, max_depth=40, detour=0),
        puzzle(),
    )
    env.reset()
    for _ in range(400):
        ahead = table.depths[table.successors[env.state]]
        assert torch.equal(env.action_masks(), torch.as_tensor(table.successors[env.state] != env.state[:, None]))
        _, _, dones, timeouts, l = env.step_tensor(torch.as_tensor(ahead.argmin(1) if is_expert else ahead.argmax(1)))
        assert torch.equal(dones & ~timeouts, l > 0)
    assert env.metrics() == {"frontier": frontier}
    env.reset()
    far = env.state[table.depths[env.state] > 30]
    assert (table.depths[far] + table.distances[far] == 116).all()


@pytest.mark.parametrize(
    ("env_id", "stock_id"), [(PENDULUM, "InvertedPendulum-v5"), (HOPPER, "Hopper-v5"), (LIMITS, "Hopper-v5")]
)
def test_a_robot_fails_exactly_when_gymnasiums_falls(env_id, stock_id):
    ours, stock = gym.make(env_id, spread=0), gym.make(stock_id)
    ours.action_space.seed(0)
    for seed in range(10):
        np.testing.assert_array_equal(ours.reset(seed=seed)[0], stock.reset(seed=seed)[0])
        fell = False
        while not fell:
            obs, g, terminated, _, _ = ours.step(action := ours.action_space.sample())
            same, _, fell, _, _ = stock.step(action)
            np.testing.assert_array_equal(obs, same)
            assert (g < 0) == terminated == fell
    wide = gym.make(env_id)
    assert 0.1 < np.abs([wide.reset(seed=seed)[0][1] for seed in range(50)]).max() < 0.2


def test_a_filter_that_was_stored_with_the_hoppers_earlier_margin_still_opens():
    shield = trained_filter("standing-hopper")
    assert shield.certificate.env == identify_env(DummyVecEnv([lambda: gym.make(HOPPER)]))
    assert shield.covers(gym.make(HOPPER, spread=0).reset(seed=0)[0])


def test_the_hoppers_limits_have_no_other_term():
    env = gym.make(LIMITS)
    env.reset(seed=0)
    (height, tilt, *_), *_, info = env.step(np.ones(3))
    assert env.get_wrapper_attr("margin_names") == ("height", "forward tilt", "backward tilt")
    np.testing.assert_allclose(info["margins"] * [0.55, 0.2, 0.2], [height - 0.7, 0.2 - tilt, 0.2 + tilt])


def test_the_large_quadrotor_is_a_rigid_body():
    """Written with a rotation matrix and Euler's equations, where the task has a quaternion."""
    system, control, inertia = Quadrotor13(), np.array([14, 3, -6, 2.0]), np.array([9, 9, 14.0])

    def slope(_, s):
        rotation, rates = s[3:12].reshape(3, 3), s[15:]
        turning = control[1:] - np.cross(rates, inertia * rates) / inertia
        return [*s[12:15], *np.cross(rotation, rates).ravel(), *control[0] * rotation[:, 2] - [0, 0, 9.8], *turning]

    def with_matrix(s):
        return np.hstack([s[:3], Rotation.from_quat(np.roll(s[3:7], -1)).as_matrix().ravel(), s[7:]])

    state = system.start(np.random.default_rng(0).uniform(size=13))
    wanted = solve_ivp(slope, (0, 0.5), with_matrix(state), rtol=1e-9).y[:, -1]
    for _ in range(25):
        state = system.step(state, control)
    np.testing.assert_allclose(with_matrix(state), wanted, atol=0.02)
    # Level, its rim is nearest to the cylinder. On its side and facing it, its centre is.
    level, facing = ([2, 0, 0, np.cos(half), 0, np.sin(half), *[0] * 7] for half in (0, np.pi / 4))
    np.testing.assert_allclose(system.g(np.array([level, facing])), [1.33, 1.5], atol=1e-4)


def test_the_go1s_knees_and_feet_are_where_mujoco_has_them():
    system, rng, data = Go1(), np.random.default_rng(0), mujoco.MjData(mujoco.MjModel.from_xml_path(str(model_file())))
    for state in system.start(rng.uniform(size=(5, 37))):
        data.qpos = state[:19]
        mujoco.mj_kinematics(data.model, data)
        legs = "FR", "FL", "RR", "RL"
        np.testing.assert_allclose(system.margins(state)[3:], [data.body(f"{leg}_calf").xpos[2] - 0.02 for leg in legs])
        assert min(data.geom(leg).xpos[2] for leg in legs) == pytest.approx(0.023)


def test_a_shove_gives_the_walking_go1_its_momentum():
    system = WalkingGo1(interval=0.24)
    state = system.start(np.full(system.state_dim, 0.5))
    # High in the air, and shoved from behind.
    state[2], state[38:40] = 5, (0.3, 0)
    for _ in range(17):
        state = system.step(state, np.zeros(12))
    model, data = _simulator(system.dt)
    data.qpos, data.qvel = state[:19], state[19:37]
    mujoco.mj_forward(model, data)
    mujoco.mj_subtreeVel(model, data)
    np.testing.assert_allclose(data.subtree_linvel[1, :2] * model.body_subtreemass[1], [100 * 0.1, 0], atol=0.3)


@pytest.mark.parametrize(
    ("task", "env_id", "driver", "steps"), [("hopper", LIMITS, runner, 600), ("walking-go1", WALKING, trot, 300)]
)
def test_a_shipped_filter_keeps_a_robot_on_its_legs_and_on_its_way(task, env_id, driver, steps):
    envs = DummyVecEnv([lambda: gym.make(env_id, **{"spread": 0} if task == "hopper" else {})] * 12)
    report = s3.evaluate(shield := trained_filter(task), envs, 12, 0, nominal=driver, max_ep_steps=steps)
    assert shield.certificate.epsilon <= 0.05
    assert report.safe_rate_alone < 0.5 < 0.9 < report.safe_rate
    assert report.task_return > 1.1 * report.task_return_alone


@pytest.mark.parametrize("task", ["planar-quadrotor", "quadrotor13", "go1"])
def test_a_shipped_filter_is_certified_for_its_env_and_protects(task):
    shield, recipe = trained_filter(task), s3.load_recipe(task)
    env = s3.make_tensor_env(recipe.env, 16 if task == "go1" else 200)
    assert shield.is_certified
    assert shield.certificate.env == identify_env(env)
    assert ("the strongest of" in shield.certificate.adversary) == (task != "quadrotor13")
    driver = pd_driver if task == "planar-quadrotor" else "random"
    alone, guarded = (
        s3.evaluate(one, env, env.num_envs, 0, nominal=driver, max_ep_steps=100)
        for one in (s3.ValueFilter(shield.model, -1e9), shield)
    )
    assert guarded.false_safe_rate <= 0.07
    assert guarded.safe_rate > alone.safe_rate
