"""The naming law: a name's mode, algorithm and players are what the class does."""

import re

import numpy as np
import pytest
import stable_baselines3 as sb3
import torch

import safety_sb3 as s3
from tests.toys import Script, action_space, buffer_of, quick

LAW = re.compile(r"(Safety|ReachAvoid|Cumulative)(PPO|SAC|A2C|DQN)([12])P")
ROSTER = [
    name
    for name in s3.__all__
    if hasattr(getattr(s3, name), "learn") and not re.match("Abstract|O.*Learner|PairOf", name)
]


def test_the_roster_is_every_lawful_name_and_nothing_else():
    suffixes = ["PPO1P", "SAC1P", "A2C1P", "DQN1P", "PPO2P", "SAC2P"]
    assert set(ROSTER) == {prefix + suffix for prefix in ("Safety", "ReachAvoid", "Cumulative") for suffix in suffixes}


@pytest.mark.parametrize("name", ROSTER)
def test_a_name_says_what_the_class_does(name):
    prefix, algorithm, players = LAW.fullmatch(name).groups()
    family = algorithm + "2P" * (players == "2")
    env = Script([(1.0, -0.5), (-0.25, -1.0)], actions=action_space(family))
    settings = {"gae_lambda": 1.0} if algorithm in ("PPO", "A2C") else {"n_steps": 2}
    model = quick(prefix, family, env, gamma=0.5, gamma_anneal=False, failure_penalty=0, **settings).learn(32)
    assert type(model) is getattr(s3, name)
    assert [base.__name__ for base in (sb3.PPO, sb3.SAC, sb3.A2C, sb3.DQN) if isinstance(model, base)] == [algorithm]

    buffer = buffer_of(model)
    if algorithm in ("PPO", "A2C"):
        first_return = buffer.returns[0, 0]
    else:
        first_return = buffer.targets(buffer._get_samples(np.zeros(1, int)), torch.zeros(1, 1), 0.5).item()
    by_hand = {"Safety": 0.5 * 1 + 0.5 * -0.25, "ReachAvoid": 0.5 * -0.5 + 0.5 * -0.5, "Cumulative": 1 + 0.5 * -0.25}
    assert first_return == pytest.approx(by_hand[prefix])

    assert model.predict([0, 0])[0].size == 1
    assert env.received[0].size == int(players)
    assert hasattr(model, "predict_disturbance") == (players == "2")
