"""Limits and facts that are set at run time."""

import json

import gymnasium as gym
import numpy as np
import onnxruntime
import pytest
import torch

import safety_sb3 as s3
from tests.toys import CART, quick
from tests.walls import LIMITS, RANGE, Braking, drive, full_throttle, track

WALLS = np.linspace(*RANGE, 6)


@pytest.fixture(scope="module")
def shield():
    shield = s3.BarrierFilter(Braking(), 0.02)
    proof = s3.certify(shield, track(64), 0.1, 0.9, 0, horizon=40, n_episodes=64, nominal=full_throttle)
    return s3.BarrierFilter(Braking(), certificate=proof)


def test_a_tensor_env_draws_for_each_episode_and_judges_an_arrival_by_the_old_draw():
    (env := track(64)).seed(0)
    obs, n_ended = env.reset(), 0
    assert RANGE[0] <= obs[:, 2].min() < 0.5 < 0.8 < obs[:, 2].max() <= RANGE[1]
    for _ in range(40):
        after, g, dones, *_ = env.step_tensor(torch.ones(64, 1))
        x = torch.where(dones, env.final_obs[:, 0], after[:, 0])
        torch.testing.assert_close(g, torch.minimum(obs[:, 2] - x, 1 + x))
        assert torch.equal(after[:, 2] != obs[:, 2], dones)
        assert torch.equal(env.final_obs[dones, 2], obs[dones, 2])
        obs, n_ended = after, n_ended + dones.sum()
    assert n_ended > 30


def test_a_gymnasium_env_follows_its_seed_and_its_sensors_noise_spares_the_parameters():
    env = s3.with_noise(track(), observation=0.1)
    first, again, other = (env.reset(seed=seed)[0][2] for seed in (0, 0, 1))
    assert first == again != other
    assert env.step([0.0])[0][2] == other


def test_a_plant_is_told_its_parameters():
    class Crane(gym.Env):
        observation_space, action_space = gym.spaces.Box(-9, 9, (1,)), gym.spaces.Box(-1, 1, (1,))

        def set_parameters(self, payload):
            self.payload = payload

        def reset(self, *, seed=None, options=None):
            return np.zeros(1, np.float32), {}

        def step(self, action):
            return np.float32(action / self.payload), 0.0, False, False, {}

    env = s3.with_margins(Crane(), lambda obs: 1 - obs[-1], parameters={"payload": (2, 4)})
    payload = env.reset(seed=0)[0][1]
    assert env.step(np.ones(1))[1] == pytest.approx(1 - 1 / payload)


@pytest.mark.parametrize(
    ("parameters", "message"),
    [
        ({"wal": RANGE}, "takes 'wall', which is no parameter. Did you mean 'wal'"),
        (None, "takes 'wall', which is no parameter"),
        ({"wall": RANGE, "mass": (1, 2)}, "Nothing reads the parameter mass"),
        ({"wall": (1, 0)}, "two finite numbers"),
        ({"wall": (0, np.inf)}, "two finite numbers"),
        ({"wall": 0.5}, "two finite numbers"),
        ({"obs": RANGE}, "cannot name a parameter"),
        ({"a wall */": RANGE}, "cannot name a parameter"),
        (["wall"], "Pass a dict"),
    ],
)
def test_a_wrong_declaration_is_refused(parameters, message):
    with pytest.raises(s3.ContractError, match=message):
        s3.with_margins(CART, LIMITS, parameters=parameters)


def test_each_cart_stops_at_its_own_wall_also_after_saving(shield, tmp_path):
    shield.save(tmp_path / "cart.filter")
    for one in (shield, s3.load_filter(tmp_path / "cart.filter")):
        assert one.parameters == {"wall": RANGE}
        np.testing.assert_allclose(np.max(drive(one, WALLS, steps=70)[0], 0)[:, 0], WALLS - 0.02, atol=0.01)
        assert one.covers([[0.5, 0.0]] * 2, wall=[0.4, 0.9]).tolist() == [False, True]


def test_a_wall_that_moves_past_the_cart_is_reported_until_it_is_back(shield):
    path, causes = drive(shield, [0.4], np.float32([[0.8, 0.0]]), 30)
    assert [cause[0] == "outside" for cause in causes[1:]] == [state[0, 0] > 0.4 for state in path[:-1]]
    assert path[-1][0, 0] < 0.4


@pytest.mark.parametrize(
    ("obs", "given", "message"),
    [
        ([0, 0], {}, "wall is missing"),
        ([0, 0], {"wal": 0.5}, "no parameter 'wal'.*Did you mean 'wall'"),
        ([0, 0], {"wall": 0.39}, "wall=0.39 is outside its range, 0.4 to 0.9"),
        ([[0, 0]] * 2, {"wall": [0.5, np.nan]}, "wall=nan is outside"),
        (torch.zeros(2, 2), {"wall": torch.tensor([0.5, 1.0])}, "wall=1.0 is outside"),
        ([[0, 0]] * 2, {"wall": [0.5] * 3}, "one for each of the 2"),
        ([0, 0], {"wall": "0.5"}, "Pass one number"),
        ([0, 0, 0.5], {"wall": 0.5}, r"shape \(3,\).*pass 2 entries"),
    ],
)
def test_a_wrong_call_is_refused(shield, obs, given, message):
    with pytest.raises(s3.ContractError, match=message):
        shield(obs, torch.ones(np.shape(obs)[:-1]), **given)


def test_a_value_out_of_range_inside_the_observation_passes_nothing(shield):
    obs = torch.tensor([[0, 0, 0.9], [0, 0, 0.91]])
    decision, _ = shield.step(shield.initial_state(2), obs, torch.ones(2, 1))
    assert decision.cause.tolist() == ["", "bad input"]
    assert shield.covers(obs).tolist() == [True, False]
    with pytest.raises(s3.ContractError, match="outside its range"):
        shield(obs.numpy(), [[1.0], [1.0]])


def test_a_certificate_needs_the_whole_range_and_an_evaluation_a_part(shield):
    report = s3.evaluate(shield, track(8, (0.5, 0.5)), 8, 0, nominal=full_throttle, max_ep_steps=40)
    assert (report.safe_rate, report.safe_rate_alone) == (1, 0)
    with pytest.raises(s3.ContractError, match="whole of each range"):
        s3.certify(shield, track(8, (0.5, 0.9)), nominal=full_throttle)
    with pytest.raises(s3.ContractError, match=r"the env draws \{'wall': \(0.3, 0.9\)"):
        s3.evaluate(shield, track(8, (0.3, 0.9)), nominal=full_throttle)


def test_a_look_ahead_shows_them_to_the_dynamics_and_not_to_the_driver():
    def dynamics(obs, action):
        after = s3.envs.DoubleIntegrator().step(obs[:, :2], action[:, 0])
        return np.c_[after, obs[:, 2]], obs[:, 2] - after[:, 0]

    shield = s3.RolloutFilter(Braking(), dynamics, 5, 0.02, commit=2, driver=full_throttle)
    assert shield([[0.3, 0.6]] * 2, [[1.0]] * 2, wall=[0.5, 0.9])[1].tolist() == [True, False]
    assert s3.review(shield, [[0.3, 0.6]] * 2, [[1.0]] * 2, wall=[0.9, 0.5]).intervened.tolist() == [False, True]
    for noise in (0.1, [0.1, 0.1], [0.1] * 3):
        assert s3.RolloutFilter(Braking(), dynamics, 5, 0.02, noise=noise).noise == [0.1, 0.1, 0]


@pytest.mark.parametrize("history", [0, 2])
def test_a_learner_keeps_them_in_its_checkpoint(history, tmp_path):
    quick("Safety", "SAC", track(4), history=history).learn(32).save(tmp_path / "model.zip")
    shield = s3.ValueFilter(s3.load(tmp_path / "model.zip"), -9.0)
    assert shield.parameters == {"wall": RANGE}
    assert not shield(np.zeros((9, 2)), np.zeros((9, 1)), wall=0.6)[1].any()


def test_the_graph_takes_them_as_inputs(shield, tmp_path):
    s3.export_onnx(shield, tmp_path / "cart.onnx")
    session = onnxruntime.InferenceSession(tmp_path / "cart.onnx")
    assert json.loads(session.get_modelmeta().custom_metadata_map["parameters"]) == {"wall": [*RANGE]}
    feed = {"obs": np.float32([[0.3, 0.6]] * 3), "action": np.ones((3, 1), np.float32)}
    actions = session.run(None, feed | {"parameter.wall": np.float32([0.4, 0.9, 0.95])})[0]
    np.testing.assert_array_equal(actions[:, 0], [-1, 1, np.nan])
