from functools import partial

import numpy as np
import pytest
import torch
from hypothesis import given, strategies as st
from numpy.testing import assert_allclose

import safety_sb3 as s3
from tests.toys import CART, Resettable, Script, Tensorized
from tests.wrappers.conftest import Played


def thrice(env):
    return s3.repeat_actions(env, 3)


@pytest.mark.parametrize(
    ("steps", "g", "l"),
    [
        ([(3, -3), (1, 2), (2, -1)], 1, 2),
        ([(5, -3), (-1, 2), (5, 4)], -1, -3),
        ([(-1, 2), (5, 3), (5, 4)], -1, -1),
        ([(2, 1), (1, -1), (-2, 5)], -2, 1),
    ],
)
def test_margins_are_combined_and_not_added(played, steps, g, l):
    assert_allclose(played(Script([*steps, (1, 1)]), thrice, "reach-avoid").table(1)[0, :3], [g, l, 0])


@given(st.lists(st.tuples(*[st.sampled_from([-2.0, -1.0, 0.0, 1.0])] * 2), min_size=3, max_size=3))
def test_a_combined_win_is_a_real_win(steps):
    tables = [Played(kind, Script(steps), thrice, "reach-avoid").table(1) for kind in ("numpy", "tensor")]
    assert_allclose(*tables)
    first_failure = next((i for i, (g, _) in enumerate(steps) if g < 0), 3)
    assert (tables[0][0, 0] >= 0) == (first_failure == 3)
    assert (tables[0][0, 1] >= 0) == any(l >= 0 for _, l in steps[:first_failure])


@pytest.mark.parametrize(("last", "timeout"), [(0.5, 1), (-0.5, 0)])
def test_the_next_episode_does_not_leak_into_the_last(played, last, timeout):
    run = played(Script([(1, -1), (last, -1)], [(0.1, 9)] * 9), thrice, "reach-avoid")
    g, l, done, timed_out, *arrived, _, next_t = run.table(1)[0]
    assert (g, l, done, timed_out, arrived, next_t) == (last, -1, 1, timeout, [0, 2], 0)


def test_leaving_the_target_between_two_decisions_is_not_staying(played):
    run = played(Script([(5, 1), (5, -0.5), (5, 2), (5, 2)]), lambda env: s3.within_target(thrice(env)))
    assert_allclose(run.table(1)[0, :3], [-0.5, 1, 0])


def test_without_reset_where_the_next_episode_has_begun():
    run = Played("tensor", Script([1.0, 0.5], [0.1] * 9), thrice, tensor_class=Tensorized)
    assert_allclose(run.table(1)[0], [0.5, 1, 1, 0, 2, 1, 1])


def test_the_action_is_held_and_the_task_reward_is_added_up(played, kind):
    env = Script([2.0] * 9)
    run = played(env, lambda inner: thrice(s3.with_margins(inner, lambda obs: 9 - obs[..., 1])))
    step = run.step(0.25)
    assert np.ravel(env.received).tolist() == [0.25] * 3
    assert (step.g[0], run.env.task_reward.item() if kind == "tensor" else step.infos[0]["task_reward"]) == (6, 6)


@pytest.mark.parametrize(
    ("middle", "message"), [((np.nan, 1), "reward is nan"), ((1, np.nan), "l_x is nan"), (1.0, "some of the repeated")]
)
def test_a_bad_margin_in_the_middle_is_not_hidden(played, middle, message):
    with pytest.raises(s3.ContractError, match=message):
        played(Script([(1, 1), middle, (1, 1), (1, 1)]), thrice, "reach-avoid").step()


@pytest.mark.parametrize("times", [0, 1.5])
def test_a_bad_count(times):
    with pytest.raises(s3.ContractError, match=f"times={times}"):
        s3.repeat_actions(CART, times)


def test_a_final_observation_that_was_never_given_stays_lost():
    def wrap(env):
        return thrice(s3.with_margins(env, lambda _: torch.ones(1), of="env"))

    run = Played("tensor", Script([1.0] * 2), wrap, tensor_class=partial(Resettable, gives_final_obs=False))
    assert run.step().lost.tolist() == [True]


def test_a_final_observation_that_is_set_only_when_an_episode_ends_is_kept():
    class Sparing(Tensorized):
        def step_tensor(self, actions):
            result = super().step_tensor(actions)
            self.final_obs = self.final_obs if result[2].any() else None
            return result

    env = s3.repeat_actions(Sparing([Script([1.0, 1.0], [1.0] * 9)]), 3)
    env.reset()
    env.step_tensor(torch.zeros(1, 1))
    assert env.final_obs.tolist() == [[0, 2]]
