"""What programs written for safety-stable-baselines expect."""

import numpy as np
import pytest
import torch
from gymnasium import spaces
from stable_baselines3.common.callbacks import ConvertCallback, StopTrainingOnMaxEpisodes

import safety_sb3 as s3
from safety_sb3 import backups
from tests.toys import CART, Duel, Noise, Script, Tensorized, batch, quick, same_weights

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
    ("old", "new"),
    [
        ("IsaacsSAC", "SafetySAC2P"),
        ("GameplayPPO", "ReachAvoidPPO2P"),
        ("SafetySAC", "SafetySAC1P"),
        ("ReachAvoidMaskedPPO1P", "ReachAvoidPPO1P"),
    ],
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


@pytest.mark.parametrize("module", ["safety_sb3", "safety_sb3.policies"])
def test_the_asymmetric_policy_leads_to_critic_only(module):
    with pytest.raises(ImportError, match="critic_only"):
        exec(f"from {module} import AsymmetricActorCriticPolicy")


class Reaching:
    _MODE = backups.REACH_AVOID


@pytest.mark.parametrize("base", ["AbstractPPO1P", "SafetyPPO1P", "AbstractSAC1P"])
def test_a_subclass_learns_in_its_declared_mode(base):
    settings = {"n_steps": 16, "batch_size": 16} if "PPO" in base else {"learning_starts": 16, "batch_size": 16}
    mine, ours = (
        cls("MlpPolicy", Noise(BOX, BOX), seed=0, **settings).learn(32)
        for cls in (type("Mine", (Reaching, getattr(s3, base)), {}), getattr(s3, f"ReachAvoid{base[-5:]}"))
    )
    assert same_weights(mine, ours)


def test_a_buffer_has_its_declared_mode_and_two_modes_are_refused():
    assert type("Mine", (Reaching, s3.SafetyRolloutBuffer), {})(1, BOX, BOX, "cpu").l_x.shape == (1, 1)
    replay = type("Mine", (s3.ReachAvoidReplayBuffer,), {"_MODE": backups.AVOID})
    assert replay(4, BOX, BOX, "cpu").mode == backups.AVOID
    with pytest.raises(s3.ContractError, match="Use one mode"):
        quick("ReachAvoid", "SAC", Noise(BOX, BOX), replay_buffer_class=replay)
    with pytest.raises(s3.ContractError, match="Keep one"):
        type("Mine", (s3.AbstractPPO1P,), {"_MODE": backups.AVOID, "mode": backups.REACH_AVOID})


class HandedOver(Tensorized):
    def step_tensor(self, actions):
        self._policy_mask = torch.tensor([True, False])
        return super().step_tensor(actions)


@pytest.mark.parametrize("wrap", [lambda env: env, lambda env: s3.repeat_actions(env, 1), lambda env: env.as_numpy()])
def test_a_private_policy_mask_is_read(wrap):
    model = quick("Safety", "PPO", wrap(HandedOver([Noise(BOX, BOX), Noise(BOX, BOX)]))).learn(32)
    assert model.rollout_buffer.policy_mask.tolist() == [[True, False]] * 16


class Coin(s3.TensorVecEnv):
    """Episodes of one step, whose margin only `critic_obs` tells."""

    def __init__(self):
        super().__init__(32, BOX, BOX)

    def reset(self):
        self.side = torch.randn(32, 1).sign()
        return torch.rand(32, 1)

    def critic_obs(self):
        return self.side

    def step_tensor(self, actions):
        g, dones = self.side[:, 0], torch.ones(32, dtype=torch.bool)
        return self.reset(), g, dones, ~dones, None


@pytest.mark.parametrize(("algorithm", "settings"), [("PPO", {"batch_size": 64}), ("SAC", {"gradient_steps": 4})])
def test_the_critic_reads_critic_obs_and_the_actor_does_without(algorithm, settings, tmp_path):
    model = quick("Safety", algorithm, Coin(), learning_rate=0.01, policy_kwargs={"net_arch": [16]}, **settings)
    model.learn(2048).save(path := tmp_path / "model.zip")
    obs = {"obs": np.float32([[0.5], [0.5]]), "critic_obs": np.float32([[1], [-1]])}
    for one in (model, s3.load(path, Coin()), type(model).load(path, Coin())):
        assert (one.value(obs) * [1, -1] > 0.5).all()
        np.testing.assert_array_equal(*(one.predict(seen, deterministic=True)[0] for seen in (obs, obs["obs"])))
        one.set_env(Coin())
        one.learn(64)
    assert s3.evaluate(model, Coin(), 200, seed=0, early_end="safe").false_safe_rate == 0


@pytest.mark.parametrize(("name", "remedy"), [("critic_obs", "critic_only="), ("_policy_mask", r"info\['policy_mask")])
def test_on_a_gymnasium_env_they_are_refused(name, remedy):
    setattr(env := Noise(BOX, BOX), name, lambda: 0)
    with pytest.raises(s3.ContractError, match=remedy):
        quick("Safety", "PPO", batch("numpy", [env])).learn(16)
