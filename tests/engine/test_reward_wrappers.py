"""A wrapper that changes the reward moves the margin's zero level."""

import os
from contextlib import closing
from functools import partial

import gymnasium as gym
import pytest
from gymnasium import wrappers
from gymnasium.wrappers import vector
from stable_baselines3.common import atari_wrappers
from stable_baselines3.common.vec_env import DummyVecEnv, SubprocVecEnv, VecFrameStack, VecMonitor, VecNormalize

import safety_sb3 as s3
from tests.toys import CART, Script, quick, reference


class Shaped(gym.RewardWrapper):
    def reward(self, reward):
        return reward - 0.1


class OwnMargin(Shaped):
    supplies_margin = True


SINGLE = {
    "NormalizeReward": wrappers.NormalizeReward,
    "ClipReward": partial(wrappers.ClipReward, min_reward=0),
    "TransformReward": partial(wrappers.TransformReward, func=abs),
    "MaxAndSkipObservation": wrappers.MaxAndSkipObservation,
    "RepeatAction": lambda env: wrappers.RepeatAction(env, 2),
    "ClipRewardEnv": atari_wrappers.ClipRewardEnv,
    "MaxAndSkipEnv": atari_wrappers.MaxAndSkipEnv,
    "Shaped": Shaped,
}
BATCHED = {
    "NormalizeReward": lambda: vector.RecordEpisodeStatistics(vector.NormalizeReward(gym.make_vec(CART, 2))),
    "ClipReward": lambda: vector.ClipReward(gym.make_vec(CART, 2), 0),
    "TransformReward": lambda: vector.TransformReward(gym.make_vec(CART, 2), abs),
    "VecNormalize": lambda: VecMonitor(VecFrameStack(VecNormalize(DummyVecEnv([lambda: gym.make(CART)])), 1)),
}
BATCHES = {
    "dummy": DummyVecEnv,
    "subproc": partial(SubprocVecEnv, start_method="fork"),
    "sync": gym.vector.SyncVectorEnv,
    "async": gym.vector.AsyncVectorEnv,
}


def margins(env):
    return s3.with_margins(env, lambda obs: 1 - abs(obs[0]))


@pytest.mark.parametrize("name", SINGLE)
def test_it_is_refused_outside_the_margin_and_a_frame_skip_inside_too(name):
    def buried():
        return wrappers.RecordEpisodeStatistics(s3.repeat_actions(SINGLE[name](margins(gym.make(CART))), 1))

    with pytest.raises(s3.ContractError, match=f"{name} around env 0.*(with_margins|repeat_actions)"):
        quick("Safety", "A2C", buried())
    assert quick("Cumulative", "A2C", buried()).learn(8)._n_updates
    if name in ("MaxAndSkipObservation", "RepeatAction", "MaxAndSkipEnv"):
        with pytest.raises(s3.ContractError, match=f"after {name} miss the failures"):
            margins(SINGLE[name](gym.make(CART)))
    else:
        assert quick("Safety", "A2C", margins(SINGLE[name](gym.make(CART)))).learn(8)._n_updates


@pytest.mark.parametrize("name", BATCHED)
def test_wrappers_around_a_whole_batch(name):
    with pytest.raises(s3.ContractError, match=name):
        quick("Safety", "A2C", BATCHED[name]())
    assert quick("Cumulative", "A2C", BATCHED[name]()).learn(16)._n_updates


@pytest.mark.parametrize("batch", BATCHES)
def test_it_is_found_in_any_env_of_any_batch(batch):
    fine = [lambda: margins(Shaped(gym.make(CART))), lambda: OwnMargin(Shaped(gym.make(CART)))]
    good, bad = BATCHES[batch](fine), BATCHES[batch]([*fine, lambda: gym.Wrapper(Shaped(margins(gym.make(CART))))])
    assert quick("Safety", "A2C", good).learn(16)._n_updates
    with pytest.raises(s3.ContractError, match="Shaped around env 2"):
        quick("Safety", "A2C", bad)
    good.close()
    bad.close()


@pytest.mark.parametrize("batch", BATCHES)
@pytest.mark.parametrize("skip", [wrappers.MaxAndSkipObservation, partial(s3.repeat_actions, times=2)])
def test_a_frame_skip_inside_a_margin_of_ones_own(batch, skip):
    env = BATCHES[batch]([lambda: OwnMargin(skip(gym.make(CART)))])
    with closing(env), pytest.raises(s3.ContractError, match="miss the failures between two decisions"):
        s3.check_env(env)


@pytest.mark.parametrize("door", ["constructor", "set_env", "load", "Class.load", "evaluate", "check_env"])
def test_no_door_lets_it_in(family, door, tmp_path):
    model, env = (
        quick("ReachAvoid", family, reference(family, "numpy", 1)),
        Shaped(reference(family, "numpy", 1).envs[0]),
    )
    model.save(tmp_path / "model")
    own_env = model.env
    doors = {
        "constructor": lambda: quick("ReachAvoid", family, env),
        "set_env": lambda: model.set_env(env),
        "load": lambda: s3.load(tmp_path / "model", env),
        "Class.load": lambda: type(model).load(tmp_path / "model", env),
        "evaluate": lambda: s3.evaluate(model, env, 1),
        "check_env": lambda: s3.check_env(env),
    }
    with pytest.raises(s3.ContractError, match="Shaped"):
        doors[door]()
    assert model.env is own_env


def test_the_leagues_env_is_checked_before_training(duo):
    with pytest.raises(s3.ContractError, match="Shaped"):
        quick("Safety", duo, reference(duo, "numpy"), leaderboard_eval_env=Shaped(reference(duo, "numpy", 1).envs[0]))


@pytest.mark.parametrize("batch", ["subproc", "async"])
@pytest.mark.parametrize("inner", [lambda: gym.make(CART), lambda: Script([1.0])], ids=["with an id", "without"])
def test_a_class_that_only_the_subprocess_knows(batch, inner):
    bad = BATCHES[batch]([lambda: type(f"Bonus{os.getpid()}", (Shaped,), {})(inner())])
    good = BATCHES[batch]([lambda: type(f"Plain{os.getpid()}", (gym.Wrapper,), {})(inner())])
    with pytest.raises(s3.ContractError, match=r"Bonus\d+ around env 0.*Import its module"):
        quick("Safety", "A2C", bad)
    assert quick("Safety", "A2C", good).learn(8)._n_updates
    good.close()
    bad.close()
