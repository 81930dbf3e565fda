import numpy as np
import pytest
from gymnasium import spaces
from numpy.testing import assert_allclose

import safety_sb3 as s3
from tests.toys import CAR, PLANES, Noise, Script, batch, quick, reference

PAIR = spaces.Box(np.float32([2, -1]), np.float32([10, 1]))
NAMED = spaces.Dict(gust=spaces.Box(-0.5, 0.5, (1,)), motors=spaces.Box(0, 4, (2, 1)))


def script(actions=PAIR, **kwargs):
    return Script([1.0] * 3, actions=actions, **kwargs)


def test_a_disturbance_adds_to_the_control_within_the_envs_box(played):
    env = script()
    run = played(env, lambda inner: s3.with_disturbance(inner, [0, 0.5]))
    assert (run.env.ctrl_action_dim, run.env.action_space.high.tolist()) == (2, [10, 1, 0.5])
    for action in [(3, 0.2, -0.5), (3, 0.8, 0.5), (3, 5, -0.5)]:
        run.step(*action)
    assert_allclose(env.received, [[3, -0.3], [3, 1], [3, 0.5]], atol=1e-6)


def test_any_env_becomes_a_game(kind, duo):
    env = s3.with_disturbance(reference("PPO", "tensor") if kind == "tensor" else "Pendulum-v1", 0.1)
    model = quick("Cumulative", duo, env, ctrl_action_dim=None).learn(64)
    assert model.ctrl_action_dim == 1
    assert abs(model.predict_disturbance(model.observation_space.sample() * 0)) <= 0.1


@pytest.mark.parametrize(
    ("wrap", "action", "recorded"),
    [
        (lambda env: s3.with_disturbance(env, 0.25), (9, 1, 0.25, -0.25), [3.75, 0.75, 0.25, -0.25]),
        (lambda env: s3.incremental_actions(env, 3), (3, 1), [2, 0.5]),
        (s3.flatten_actions, (9, 1), [4, 0.5]),
    ],
)
def test_what_a_filter_ran_is_reported_in_the_wrappers_terms(played, wrap, action, recorded):
    assert_allclose(played(script(executed=[4, 0.5]), wrap).step(*action).executed_action[0], recorded)


def test_dict_actions_are_flattened_with_the_disturbance_last(played):
    class Keeps(Script):
        def step(self, action):
            self.last = action
            return super().step(0)

    env = Keeps([1.0] * 3, actions=NAMED)
    run = played(env, lambda inner: s3.flatten_actions(inner, disturbance="gust"))
    assert (run.env.ctrl_action_dim, run.env.action_space.high.tolist()) == (2, [4, 4, 0.5])
    run.step(1, 3, -0.25)
    assert {key: part.tolist() for key, part in env.last.items()} == {"gust": [-0.25], "motors": [[1], [3]]}
    assert env.last in NAMED


def test_nested_actions():
    env = Noise(PAIR, spaces.Tuple([NAMED, PAIR]))
    env.step = lambda action: (action, 1.0, False, False, {})
    action, *_ = s3.flatten_actions(env).step([0.25, 1, 2, 3, -1])
    assert spaces.flatten(env.action_space, action).tolist() == [0.25, 1, 2, 3, -1]


def test_increments_add_up_show_in_the_observation_and_restart(played):
    env = script()
    run = played(env, lambda inner: s3.incremental_actions(inner, [3, 0.25]))
    assert run.first.tolist() == [[0, 0, 2, 0]]
    table = run.table(4, 9, -0.25)
    assert_allclose(env.received, [[5, -0.25], [8, -0.5], [10, -0.75], [5, -0.25]])
    assert_allclose(table[2, 3:], [0, 3, 10, -0.75, 1, 0, 2, 0])


def test_increments_leave_a_disturbance_alone(played):
    env = script()
    env.ctrl_action_dim = 1
    run = played(env, lambda inner: setattr(inner, "ctrl_action_dim", 1) or s3.incremental_actions(inner, 1, initial=6))
    run.table(2, -1, 0.5)
    assert_allclose(env.received, [[5, 0.5], [4, 0.5]])


@pytest.mark.parametrize("seen", [spaces.Discrete(3), spaces.Dict(a=PAIR), spaces.Box(0, 255, (3, 36, 36), np.uint8)])
def test_other_observations_get_a_key_for_the_held_action(kind, seen):
    env = s3.incremental_actions(batch("tensor", [Noise(seen, PAIR)]) if kind == "tensor" else Noise(seen, PAIR), 0.1)
    model = quick("Safety", "SAC", env, "MultiInputPolicy").learn(20)
    held = np.asarray(model.replay_buffer.next_observations["held_action"][:20, 0])
    assert 0 < np.abs(held - [2, 0]).max() <= 0.5001


@pytest.mark.parametrize(
    ("wrap", "message"),
    [
        (lambda: s3.with_disturbance(PLANES, 0.1), "a game already"),
        (lambda: s3.with_disturbance("CartPole-v1", 0.1), "continuous Box"),
        (lambda: s3.with_disturbance(script(NAMED), 0.1), "flatten_actions"),
        (lambda: s3.with_disturbance(CAR, [0.1, 0.2]), "does not fit a control of 1"),
        (lambda: s3.with_disturbance(CAR, 0), "disturbs nothing"),
        (lambda: s3.flatten_actions(script(NAMED), "gusts"), "Did you mean 'gust'"),
        (lambda: s3.flatten_actions(script(NAMED), list(NAMED)), "leaves no control"),
        (lambda: s3.flatten_actions(script(spaces.Dict(a=spaces.Discrete(2)))), "continuous Box"),
        (lambda: s3.incremental_actions(CAR, -1), "max_change=-1"),
        (lambda: s3.incremental_actions(CAR, 1, initial=5), "initial=5 is outside"),
    ],
)
def test_bad_arguments(wrap, message):
    with pytest.raises(s3.ContractError, match=message):
        wrap()
