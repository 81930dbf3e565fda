"""The many robots and the rooms, against geometry."""

import numpy as np
import pytest
import torch
from scipy.spatial import distance

import safety_sb3 as s3
from safety_sb3.protection.envs import memory_for
from safety_sb3_tasks.rooms import Rooms
from safety_sb3_tasks.swarm import Pair, Swarm, cruising, each_neighbour


class Shy(s3.Controller):
    """It backs away from the other, and values the gap after a step."""

    def __init__(self):
        super().__init__(*Pair(0.0).spaces(False))

    def control(self, obs):
        return -2 * obs[:, 2:4].sign()

    def value(self, obs):
        return Pair().g(obs)

    def q(self, obs, control):
        return Pair().g(Pair().step(obs, control))


def test_a_swarm_filters_every_robot_and_fails_when_any_two_touch():
    shield = s3.combine([(s3.BarrierFilter(Shy(), 0.5), each_neighbour(2))])
    swarm = Swarm(shield, 5, 2)
    state = swarm.start(np.random.default_rng(0).random(30))
    for _ in range(5):
        controls = shield.step(s3.FilterState(), obs := torch.tensor(swarm.observe_all(state)), cruising(obs).float())[
            0
        ]
        wanted, state = swarm.move(state, controls.action), swarm.step(state, controls.action[0].numpy())
        np.testing.assert_allclose(state, wanted, atol=1e-5)
        assert swarm.g(state) == pytest.approx(distance.pdist(state.reshape(5, 6)[:, :2]).min() - 0.4)
    assert controls.intervened[1:].any()
    assert shield.controller.fingerprint()[:16] in repr(swarm)


def test_a_neighbour_moves_as_the_other_of_a_pair():
    swarm, rng = Swarm(None, 2, 1), np.random.default_rng(0)
    state, controls = rng.uniform(-1, 1, 12), rng.uniform(-0.5, 0.5, (2, 2))
    after = Pair().step(swarm.observe(state), *controls)
    np.testing.assert_allclose(swarm.observe(swarm.move(state, controls))[2:], after[2:])


def test_each_beam_ends_on_the_rooms_edge():
    rooms, bearings = Rooms(), 2 * np.pi * np.arange(12) / 12
    for state in rooms.start(np.random.default_rng(0).random((20, 15))):
        normals, scan = np.array([np.cos(state[3:9]), np.sin(state[3:9])]), rooms.observe(state)[4:]
        ends = scan[:, None] * np.array([np.cos(bearings), np.sin(bearings)]).T
        room = (state[9:] - ends @ normals).min(1)
        np.testing.assert_allclose(room[scan < 4], 0, atol=1e-9)
        assert (room > -1e-9).all()
        assert scan.min() - 0.25 == pytest.approx(rooms.g(state), abs=0.11)


def test_a_scan_gets_no_memory_that_only_makes_it_harder_to_fit():
    for seed in range(3):
        torch.manual_seed(seed)
        memory, left = memory_for(env := Rooms().as_tensor_env(256, "cpu", 150), env.action_space, 4000)
        assert memory is None
        assert left > 0.1
