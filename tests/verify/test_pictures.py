import numpy as np
import pytest
from matplotlib.collections import LineCollection
from matplotlib.contour import ContourSet
from PIL import Image

import safety_sb3 as s3
from tests.known import Lottery, known, perfect_cart
from tests.toys import CART, Script, batch, quick, reference


def throttle(obs):
    return np.ones((len(obs), 1))


def labels(figure):
    return [text.get_text() for text in figure.axes[0].get_legend().get_texts()]


def test_a_slice_draws_each_boundary_where_it_is():
    def ball(radius):
        return lambda states: radius - np.linalg.norm(states, axis=1)

    sets = {"g": ball(1.8), "l": ball(0.8), "truth": ball(1.2)}
    figure = s3.plot_value(ball(1.5), [-2, 0.6, -2], [2, 0.6, 2], threshold=0.5, **sets)
    lines = [item for item in figure.axes[0].collections if isinstance(item, ContourSet) and not item.filled]
    radii = [np.hypot(np.linalg.norm(line.allsegs[0][0], axis=1).mean(), 0.6) for line in lines]
    np.testing.assert_allclose(radii, [1.5, 1.0, 1.2, 0.8], atol=1e-3)
    assert labels(figure) == ["value = 0", "value = 0.5", "true boundary", "target", "failure set"]
    with pytest.raises(s3.ContractError, match="two entries"):
        s3.plot_value(ball(1), [0, 0, 0], [1, 1, 1])


def test_the_reliability_plot_shows_the_true_rate():
    env = Lottery(lambda x, _: 1 - x)
    figure = s3.plot_reliability(known(env, value=lambda obs: obs[:, 0]), env, 20_000, 0, bins=10)
    values, shares = figure.axes[0].lines[0].get_data()
    np.testing.assert_allclose(shares, values, atol=0.04)


def test_trajectories_follow_the_dynamics_from_the_same_starts(kind):
    system, shield = s3.envs.DoubleIntegrator(), s3.ValueFilter(perfect_cart(with_q=True), 0.01)
    env = reference("PPO", kind, 6, CART)
    alone, behind = (s3.record_trajectories(throttle, env, 6, 0, shield=s, max_ep_steps=90) for s in (None, shield))
    for one, other in zip(alone, behind, strict=True):
        np.testing.assert_array_equal(one.observations[0], other.observations[0])
        np.testing.assert_allclose(
            system.step(other.observations[:-1], other.actions[:, 0]), other.observations[1:], atol=1e-5
        )
        np.testing.assert_array_equal(other.intervened | (other.actions[:, 0] == 1), True)
        assert one.failed
        assert other.failed == (system.true_value(other.observations[0]) < 0)


def test_trajectories_on_a_game(duo):
    env = reference(duo, "tensor", 2, CART)
    model = quick("Safety", duo, env)
    (episode,) = s3.record_trajectories(model, env, 1, 0, max_ep_steps=3)
    np.testing.assert_allclose(episode.actions[:, 1:], model.predict_disturbance(episode.observations[:-1]), atol=1e-6)
    (episode,) = s3.record_trajectories(throttle, env, 1, 0, adversary=[0.25], max_ep_steps=1)
    assert episode.actions.tolist() == [[1, 0.25]]


def test_interventions_and_failures_are_marked_and_animated(tmp_path):
    path = np.arange(8.0).reshape(4, 2)
    episode = s3.Trajectory(path, np.zeros((3, 1)), np.array([1, 1, -1]), np.array([False, True, False]))
    figure = s3.plot_trajectories([episode])
    (lines,) = (item for item in figure.axes[0].collections if isinstance(item, LineCollection))
    first, second, third = lines.get_colors().tolist()
    assert first == third != second
    assert figure.axes[0].lines[-1].get_xydata().tolist() == [[6, 7]]
    assert labels(figure) == ["start", "driver acts", "filter intervenes", "failure"]
    s3.animate_trajectories([episode], tmp_path / "run.gif")
    with Image.open(tmp_path / "run.gif") as image:
        assert image.n_frames == 4
    with pytest.raises(s3.ContractError, match="project="):
        s3.plot_trajectories([episode], (0, 2))


def test_episodes_that_follow_each_other_in_an_env_are_kept_apart(kind):
    env = batch(kind, [Script([1, -1], [2, 2, 2]), Script([3], [4, 4, 4, -4])])
    episodes = s3.record_trajectories(throttle, env, 4)
    assert [episode.g.tolist() for episode in episodes] == [[1, -1], [3], [4, 4, 4, -4], [2, 2, 2]]
    assert episodes[3].observations.tolist() == [[1, 0], [1, 1], [1, 2], [1, 3]]


def test_dollar_signs_in_names_stay_text():
    ones = np.ones(2)
    s3.StartsReport([{"$a_$": 0}, {"$a_$": 1}], ones, ones > 0, ones > 0, ones, ones).plot().draw_without_rendering()
    (board := s3.Leaderboard()).admit(0, "control", "disturbance", lambda *_: 1.0, name="$a_$")
    board.plot().draw_without_rendering()
