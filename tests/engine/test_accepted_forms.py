"""Each way of writing an env's results teaches the same weights as the clean one."""

from functools import cache, partial

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium.vector import AsyncVectorEnv, AutoresetMode, SyncVectorEnv
from stable_baselines3.common.vec_env import DummyVecEnv, SubprocVecEnv

import safety_sb3 as s3
from tests.toys import Script, Tensorized, action_space, buffer_of, quick, same_weights

WHOLE = [[(2.0, -1.0), (1.0, 1.0), (-1.0, -2.0)], [(3.0, -2.0), (2.0, -1.0)]]
FRACTIONS = [[(0.5, -0.25), (0.75, 0.5), (0.25, -0.75), (-0.5, -0.5)]]
NUMBERS = {
    "int": int,
    "float32": np.float32,
    "int64": np.int64,
    "0-d array": np.array,
    "one-element array": lambda x: np.array([x]),
    "0-d tensor": torch.tensor,
    "one-element tensor": lambda x: torch.tensor([[x]], requires_grad=True),
}


class Restyled(gym.Wrapper):
    def __init__(self, env, g=float, l=float, obs=np.asarray, flag=bool):
        super().__init__(env)
        self.styles = g, l, obs, flag

    def step(self, action):
        obs, reward, terminated, truncated, info = self.env.step(action)
        g, l, observe, flag = self.styles
        return observe(obs), g(reward), flag(terminated), flag(truncated), {"l_x": l(info["l_x"])}


def script(family, episodes=WHOLE):
    return Script(*episodes, actions=action_space(family))


def trained(family, env):
    model = quick("ReachAvoid", family, env).learn(48)
    model.env.close()
    assert model._n_updates > 0
    return model


@cache
def clean(family, n_envs):
    return trained(family, DummyVecEnv([partial(script, family, steps) for steps in (WHOLE, FRACTIONS)[:n_envs]]))


@pytest.mark.parametrize(
    "styles",
    [
        *({"g": style, "l": style} for style in NUMBERS.values()),
        {"obs": np.float64},
        {"flag": float},
        {"flag": np.bool_},
    ],
    ids=[*NUMBERS, "float64 observations", "float flags", "NumPy flags"],
)
def test_one_gymnasium_env(family, styles):
    assert same_weights(trained(family, Restyled(script(family), **styles)), clean(family, 1))


@pytest.mark.parametrize(
    "restyle",
    [
        lambda obs, g, dones, timeouts, l: (obs.double(), g.long(), dones.float(), timeouts.float(), l.int()),
        lambda obs, *columns: (obs, *(column[:, None] for column in columns)),
        lambda obs, *columns: (obs, *(column[0] for column in columns)),
        lambda obs, g, dones, timeouts, l: (obs, g.requires_grad_(), dones.long(), timeouts.byte(), l.half()),
    ],
    ids=["other dtypes", "columns", "0-d", "gradients"],
)
def test_one_tensor_env(family, restyle):
    env = Tensorized([script(family)])
    step_tensor = env.step_tensor
    env.step_tensor = lambda actions: restyle(*step_tensor(actions))
    assert same_weights(trained(family, env), trained(family, Tensorized([script(family)])))


BATCHES = {
    **{
        f"{cls.__name__} {mode.value}": partial(cls, autoreset_mode=mode)
        for cls in (SyncVectorEnv, AsyncVectorEnv)
        for mode in AutoresetMode
    },
    "infos as a list": lambda makers: gym.wrappers.vector.DictInfoToList(SyncVectorEnv(makers)),
    "SubprocVecEnv": partial(SubprocVecEnv, start_method="fork"),
    "DummyVecEnv": DummyVecEnv,
}


@pytest.mark.parametrize("batch", BATCHES)
@pytest.mark.parametrize("family", ["PPO", "DQN", "SAC2P"])
def test_a_batch_whose_first_env_reports_integers(family, batch):
    env = BATCHES[batch]([lambda: Restyled(script(family), int, int), partial(script, family, FRACTIONS)])
    model = trained(family, env)
    assert set(np.ravel(buffer_of(model).signals["l_x"][:16, 1])) == {-0.25, 0.5, -0.75, -0.5}
    assert same_weights(model, clean(family, 2))


@pytest.mark.parametrize("style", NUMBERS)
def test_target_margins_of_mixed_forms_in_a_vector_env(style):
    env = SyncVectorEnv([lambda: Restyled(script("PPO"), l=NUMBERS[style]), partial(script, "PPO", FRACTIONS)])
    assert same_weights(trained("PPO", env), clean("PPO", 2))


def test_a_vector_env_that_has_already_rounded_the_target_margin():
    class Hidden(gym.vector.VectorWrapper):
        unwrapped = property(lambda self: self)

    makers = [lambda: Restyled(script("A2C"), l=int), partial(script, "A2C", FRACTIONS)]
    env = Hidden(SyncVectorEnv(makers, autoreset_mode=AutoresetMode.SAME_STEP))
    env.autoreset_mode = AutoresetMode.SAME_STEP
    with pytest.raises(s3.ContractError, match=r"float\(l_x\)"):
        trained("A2C", env)


def test_a_vector_env_that_invents_a_step_even_after_a_reset():
    env = AsyncVectorEnv([partial(script, "A2C")], shared_memory=False)
    with pytest.raises(s3.ContractError, match="shared_memory=True"):
        trained("A2C", env)
    env.close()


@pytest.mark.parametrize(
    ("l", "message"), [(bool, "False would count as 0"), (lambda x: [x, x], "one number"), (str, "one number")]
)
def test_a_target_margin_that_is_no_number(l, message):
    with pytest.raises(s3.ContractError, match=f"In env 0 at step 1, info.'l_x'. is .*{message}"):
        trained("A2C", Restyled(script("A2C"), l=l))


def test_large_finite_numbers_are_not_taken_for_infinite_ones(kind):
    env = Restyled(script("A2C"), obs=lambda obs: obs * 0 + 3e38)
    model = quick("Safety", "PPO", Tensorized([env]) if kind == "tensor" else env)
    model._setup_learn(1)
    assert model._port.step(torch.zeros(1, 1)).next_obs.min() > 1e38
