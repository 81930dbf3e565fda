"""Lookup, composition, and plugins that are registered in-process."""

import io
import pickle
from dataclasses import replace
from importlib.metadata import entry_points
from types import SimpleNamespace

import gymnasium as gym
import numpy as np
import pytest

import safety_sb3 as s3
from safety_sb3 import testing
from tests.toys import Script, Tensorized, quick, reference, same_weights

TWIN = replace(s3.get_mode("safety"), name="twin", prefix="Twin")


class AbstractOther(s3.AbstractA2C):
    algorithm = "Other"


def hook_for(specs):
    return s3.hookimpl(lambda: specs)


def plugin(**offers):
    return SimpleNamespace(**{f"safety_sb3_{hook}": hook_for(specs) for hook, specs in offers.items()})


@pytest.fixture
def register():
    names = set()
    yield lambda name="mine", **offers: names.add(s3.register_plugin(plugin(**offers), name))
    for name in names:
        s3.unregister_plugin(name)


def test_the_built_ins_come_through_the_entry_point():
    assert entry_points(group="safety_sb3")["builtin"].value == "safety_sb3.registry.builtin"
    written = [name for name in s3.__all__ if name[-2:] in ("1P", "2P") and "Abstract" not in name]
    assert [name for name in s3.list_learners() if name in s3.__all__] == written
    assert all(s3.get_learner(name) is getattr(s3, name) for name in written)


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("safetyppo1p", "Did you mean 'SafetyPPO1P'"),
        ("SafetyA2C2P", "A2C exists only as A2C1P. Two players need an algorithm for them: PPO, SAC"),
        ("SafetyPPO3P", "PPO exists only as PPO1P and PPO2P"),
        ("SafetyTD31P", r"an algorithm \(PPO, SAC.*Plugins add others"),
        ("GameplaySAC", "It is called ReachAvoidSAC2P here"),
    ],
)
def test_an_unknown_name_gets_the_nearest_or_the_reason(name, message):
    with pytest.raises(s3.ContractError, match=message):
        s3.get_learner(name)
    assert not hasattr(s3, name)


def test_one_plugins_mode_works_with_anothers_algorithm(register, kind):
    register("modes", modes=[s3.ModeSpec("twin", "Twin", f"{__name__}:TWIN")])
    register("algorithms", algorithms=[s3.AlgorithmSpec("Other", AbstractOther)])
    from safety_sb3 import TwinOther1P

    assert {"TwinOther1P", "TwinSAC2P", "CumulativeOther1P"} <= set(s3.list_learners()) & set(dir(s3))
    assert TwinOther1P is s3.get_learner("TwinOther1P") is pickle.loads(pickle.dumps(TwinOther1P))
    model = TwinOther1P("MlpPolicy", reference("A2C", kind), n_steps=8, seed=0).learn(64)
    assert same_weights(model, quick("Safety", "A2C", reference("A2C", kind)).learn(64))
    assert type(pickle.loads(pickle.dumps(model.rollout_buffer))) is type(model.rollout_buffer)
    model.save(file := io.BytesIO())
    for loaded in (s3.load(file), TwinOther1P.load(file)):
        assert type(loaded) is TwinOther1P
        assert same_weights(loaded, model)


def test_a_mode_gets_its_own_signals_from_both_kinds_of_env(register):
    def backup(g, v_next, not_done, gamma, fuel):
        return s3.avoid_target(s3.minimum(g, fuel), v_next, not_done, gamma)

    register(
        modes=[s3.ModeSpec("fuelled", "Fuelled", s3.Mode("fuelled", "Fuelled", backup, ("fuel",), initial_value=0.5))]
    )
    testing.check_learner("FuelledPPO1P")
    with pytest.raises(s3.ContractError, match="info has no 'fuel'"):
        quick("Fuelled", "DQN", reference("DQN", "numpy")).learn(4)

    class Tank(gym.Wrapper):
        def step(self, action):
            *results, info = self.env.step(action)
            return *results, {"fuel": info["l_x"]}

    vector = gym.vector.SyncVectorEnv([lambda fuel=fuel: Tank(Script([(1.0, fuel)] * 3)) for fuel in (1, -0.5)])
    assert quick("Fuelled", "A2C", vector).learn(16).rollout_buffer.signals["fuel"].tolist() == [[1, -0.5]] * 8
    with pytest.raises(s3.ContractError, match=r"cannot combine the signals \['fuel'\]"):
        quick("Fuelled", "A2C", s3.repeat_actions(Tank(Script([(1.0, 1.0)])), 2)).learn(4)


def test_an_option_may_not_share_a_name_with_a_keyword(register):
    def backup(g, v_next, not_done, gamma, tau):
        return s3.avoid_target(g - tau, v_next, not_done, gamma)

    register(modes=[s3.ModeSpec("twin", "Twin", replace(TWIN, backup=backup, options={"tau": 0.0}))])
    assert quick("Twin", "A2C", reference("A2C", "numpy"), tau=0.3).learning_mode.options == {"tau": 0.3}
    with pytest.raises(s3.ContractError, match="option 'tau', a name that TwinSAC1P uses itself"):
        quick("Twin", "SAC", reference("SAC", "numpy"))


def test_a_checkpoint_names_the_plugin_that_is_missing():
    name = s3.register_plugin(plugin(modes=[s3.ModeSpec("twin", "Twin", TWIN)]), "safety-sb3-twin")
    quick("Twin", "A2C", reference("A2C", "numpy")).save(file := io.BytesIO())
    s3.unregister_plugin(name)
    with pytest.raises(s3.ContractError, match=r"TwinA2C1P, which needs the plugin safety-sb3-twin\. Install"):
        s3.load(file)


def test_a_written_learner_takes_a_composed_ones_place_and_opens_its_files(register):
    register(algorithms=[s3.AlgorithmSpec("Other", AbstractOther)])
    s3.SafetyOther1P("MlpPolicy", reference("A2C", "numpy")).save(file := io.BytesIO())
    written = type("SafetyOther1P", (AbstractOther,), {"mode": "safety"})
    register("written", learners=[s3.LearnerSpec("SafetyOther1P", written)])
    assert type(s3.load(file)) is s3.SafetyOther1P is written


def test_an_env_in_both_forms(register):
    def tensors(num_envs, device, max_episode_steps, g):
        return Tensorized([Script([g] * max_episode_steps) for _ in range(num_envs)])

    register(envs=[s3.EnvSpec("mine/Flat-v0", lambda g=1.0, **_: Script([g] * 9), 3, tensors)])
    model = quick("Safety", "A2C", "mine/Flat-v0")
    for env in (gym.make("mine/Flat-v0", g=2.0), s3.make_tensor_env("mine/Flat-v0", 2, g=2.0)):
        assert s3.evaluate(model, env, 2).mean_return == 6
    register(recipes=[s3.RecipeSpec("in-its-place", {})])
    assert "mine/Flat-v0" not in gym.registry


@pytest.mark.parametrize(
    ("offers", "message"),
    [
        ({"modes": [s3.ModeSpec("safety", "Mine", TWIN)]}, "safety is offered both by 'builtin'.*and by 'mine'"),
        ({"modes": [s3.ModeSpec("twin", "Safety", TWIN)]}, "SafetyPPO1P is offered both"),
        ({"algorithms": [s3.AlgorithmSpec("PPO", AbstractOther)]}, "PPO1P is offered both"),
        ({"commands": [s3.CommandSpec("demo", print)]}, "demo is offered both"),
        ({"envs": [s3.EnvSpec("Pendulum-v1", Script)]}, "Gymnasium has an env 'Pendulum-v1' already"),
        ({"modes": [s3.ModeSpec("twin", "twin", TWIN)]}, "naming law"),
        ({"algorithms": [s3.AlgorithmSpec("Other", AbstractOther, 3)]}, "naming law"),
        ({"learners": [s3.LearnerSpec("IsaacsSAC", AbstractOther)]}, "naming law"),
        ({"learners": [s3.LearnerSpec("RobustSAC2P", AbstractOther)]}, "naming law"),
        ({"learners": [s3.LearnerSpec("SafetyOther1P", "module.attribute")]}, "module:attribute"),
        ({"modes": [TWIN]}, "Return a list of safety_sb3.ModeSpec"),
        ({"algoritms": []}, "Did you mean 'safety_sb3_algorithms'"),
    ],
)
def test_a_bad_plugin_raises_and_changes_nothing(offers, message):
    before = s3.list_learners(), dict(gym.registry)
    with pytest.raises(s3.ContractError, match=message):
        s3.register_plugin(plugin(**{"recipes": [s3.RecipeSpec("fine", {})]} | offers), "mine")
    assert (s3.list_learners(), gym.registry) == before
    with pytest.raises(s3.ContractError, match="No plugin was registered as 'mine'"):
        s3.unregister_plugin("mine")


@pytest.mark.parametrize(
    ("offers", "name", "message"),
    [
        ({"algorithms": [s3.AlgorithmSpec("Other", "nowhere:Other")]}, "SafetyOther1P", "No module named 'nowhere'"),
        ({"algorithms": [s3.AlgorithmSpec("Other", np.ndarray)]}, "SafetyOther1P", "not a learner"),
        ({"algorithms": [s3.AlgorithmSpec("Other", s3.AbstractA2C)]}, "SafetyOther1P", "is A2C1P in the safety"),
        ({"algorithms": [s3.AlgorithmSpec("Other", AbstractOther, 2)]}, "SafetyOther2P", "is Other1P"),
        ({"learners": [s3.LearnerSpec("ReachAvoidOther1P", AbstractOther)]}, "ReachAvoidOther1P", "in the safety mode"),
        ({"modes": [s3.ModeSpec("double", "Double", TWIN)]}, "DoublePPO1P", "that name and prefix"),
    ],
)
def test_a_target_that_is_not_what_its_name_says(register, offers, name, message):
    register(**offers)
    with pytest.raises(s3.ContractError, match=f"The plugin 'mine'.*{message}"):
        s3.get_learner(name)
