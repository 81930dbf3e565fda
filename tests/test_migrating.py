"""What programs written for safety-stable-baselines expect."""

import numpy as np
import pytest
import torch
from gymnasium import spaces
from stable_baselines3.common.callbacks import ConvertCallback, StopTrainingOnMaxEpisodes

import safety_sb3 as s3
from safety_sb3 import backups
from tests.toys import CART, Duel, Script, Tensorized, quick

BOX, ROW = spaces.Box(-1, 1, (1,)), np.zeros((1, 1), np.float32)


def test_the_safety_modes_are_those_with_margins():
    assert tuple(name for name in backups.MODES if s3.get_mode(name).is_margin) == backups.SAFETY_MODES


@pytest.mark.parametrize("cls", [s3.SafetyRolloutBuffer, s3.TensorReachAvoidRolloutBuffer])
def test_a_rollout_buffer_takes_a_mode_and_has_its_attributes(cls):
    buffer = cls(1, BOX, BOX, "cpu", mode=backups.REACH_AVOID)
    buffer.rewards[0], buffer.l_x[0] = 1.0, -0.5
    for terminal_type, expected in [(buffer.terminal_type, -0.5), ("g", 1.0)]:
        buffer.terminal_type = terminal_type
        buffer.compute_returns_and_advantage(torch.zeros(1), np.ones(1, bool))
        assert buffer.returns.item() == expected
    assert not hasattr(cls(1, BOX, BOX, "cpu", mode=backups.AVOID), "l_x")


def test_a_learner_refuses_a_buffer_of_another_mode():
    with pytest.raises(s3.ContractError, match="does not compute safety returns"):
        quick("Safety", "PPO", CART, rollout_buffer_kwargs={"mode": backups.CUMULATIVE})


def test_the_replay_buffer_reads_the_target_margin_from_infos():
    buffer = s3.ReachAvoidReplayBuffer(4, BOX, BOX, "cpu", mode=backups.REACH_AVOID)
    buffer.add(ROW, ROW, ROW, np.ones(1), np.zeros(1), [{"l_x": -0.25}])
    assert (buffer.l_x[0, 0], buffer.terminal_type) == (-0.25, "all")


def test_each_networks_rate_holds_from_the_start():
    sac = quick("Safety", "SAC2P", Duel(), learning_rate=0.1, critic_learning_rate=0.2, dstb_learning_rate=0.3)
    ppo = quick("Safety", "PPO2P", Duel(), dstb_learning_rate=0.4)
    networks = (sac.actor, sac.critic, sac.dstb_actor, ppo.dstb_policy)
    assert [network.optimizer.param_groups[0]["lr"] for network in networks] == [0.1, 0.2, 0.3, 0.4]
    assert ppo.dstb_policy.predict(ROW, deterministic=True)[0] == ppo.predict_disturbance(ROW)


@pytest.mark.parametrize("algorithm", ["PPO", "SAC"])
def test_callbacks_get_tensors_that_sb3s_own_can_count(algorithm):
    seen = []

    def note(local, _):
        dones, timeouts = local["dones"], local["timeouts"]
        seen.append(torch.stack([dones, dones & ~timeouts]).int().tolist())
        assert np.flatnonzero(dones).tolist() == np.flatnonzero(dones.astype(int) & np.ones(2, bool) & dones).tolist()
        return True

    env = Tensorized([Script([1.0, 1.0]), Script([-1.0])])
    quick("Safety", algorithm, env).learn(64, [ConvertCallback(note), StopTrainingOnMaxEpisodes(1)])
    assert seen == [[[0, 1], [0, 1]], [[1, 1], [0, 1]]]


@pytest.mark.parametrize(
    ("old", "new"), [("IsaacsSAC", "SafetySAC2P"), ("GameplayPPO", "ReachAvoidPPO2P"), ("SafetySAC", "SafetySAC1P")]
)
def test_an_old_learners_name_gives_the_new_one(old, new):
    with pytest.raises(ImportError, match=f"called {new} here"):
        exec(f"from safety_sb3 import {old}")
    with pytest.raises(AttributeError, match=f"called {new} here"):
        getattr(s3, old)
    with pytest.raises(s3.ContractError, match=f"called {new} here"):
        s3.load_recipe("dubins", {"learner": old})


@pytest.mark.parametrize("line", ["from safety_sb3.testing import bicycle5d", "import safety_sb3.testing.bicycle5d"])
def test_the_old_car_gives_the_new_one(line):
    with pytest.raises(ImportError, match="safety_sb3/Bicycle5D-v0"):
        exec(line)
