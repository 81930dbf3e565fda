from types import SimpleNamespace

import pytest
import torch
from isaac_stand_ins import clock, on_mjlab, without_physics

import safety_sb3 as s3
from safety_sb3_sims import from_isaac_lab

pytestmark = pytest.mark.parametrize("make", [on_mjlab, without_physics])


def adapted(bare, lengths=(1, 3, 20, 20)):
    """The copies fail after so many steps, and time out after 9."""

    def g(env):
        return torch.tensor(lengths) - 0.5 - env.episode_length_buf

    return from_isaac_lab(bare, g, of="simulator", action_bound=1, groups="policy", max_episode_steps=9)


def wanted(ages, episodes):
    return torch.stack([*((ages - lag).clamp(min=0) for lag in (4, 2, 1, 0)), episodes, ages + 1], 1)


def test_a_reset_shows_its_command_and_leaves_the_delays_histories_and_commands_of_the_others(make):
    env = adapted(make(4))
    obs, ages, episodes = env.reset(), torch.zeros(4), torch.full((4,), 2.0)
    for _ in range(25):
        assert obs.tolist() == wanted(ages, episodes).tolist()
        obs, _, dones, *_ = env.step_tensor(torch.zeros(4, 1))
        assert env.final_obs.tolist() == wanted(ages + 1, episodes).tolist()
        ages, episodes = (ages + 1) * ~dones, episodes + dones
    assert episodes.tolist() == [27, 10, 4, 4]


def test_a_memory_that_all_copies_share_is_refused(make):
    def counting(env):
        counting.calls += 1
        return clock(env)

    counting.calls = 0
    (env := adapted(make(4, counting))).reset()
    with pytest.raises(s3.ContractError, match=r"changes observation_manager.*calls"):
        env.step_tensor(torch.zeros(4, 1))


@pytest.mark.parametrize(
    ("event", "words"),
    [
        ({"mode": "reset"}, None),
        ({"mode": "interval", "interval_range_s": (1, 2)}, None),
        ({"mode": "prestartup"}, "its prestartup events"),
        ({"mode": "reset", "min_step_count_between_reset": 50}, "its events with a min_step_count_between_reset"),
        ({"mode": "interval", "interval_range_s": (1, 2), "is_global_time": True}, "its events with is_global_time"),
    ],
)
def test_events_that_outlast_an_episode_are_named(make, event, words):
    assert adapted(make(4, **event)).lasting_draws == words


def test_so_are_the_ground_and_the_assets_that_each_copy_keeps(make):
    scene = (bare := make(4)).cfg.scene
    scene.terrain = SimpleNamespace(terrain_type="generator")
    scene.box = SimpleNamespace(spawn=SimpleNamespace(random_choice=True))
    assert adapted(bare).lasting_draws == "its terrain generator and its choice of assets"
