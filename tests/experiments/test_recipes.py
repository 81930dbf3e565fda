import re

import numpy as np
import pytest
import torch
from hypothesis import given, strategies as st
from ruamel.yaml import YAML

import safety_sb3 as s3
from safety_sb3.experiments import yaml_file
from safety_sb3.experiments.recipe import parts_of
from tests.experiments.plants import PPO
from tests.toys import CART

CLEAN = f"""\
learner: SafetySAC1P
env: {CART}
steps: 1000000
seed: 10
hyperparameters:
  learning_rate: 0.0003
  buffer_size: 1000000
"""


def loaded(tmp_path, content, *overrides):
    (path := tmp_path / "my recipe.yaml").write_bytes(content if isinstance(content, bytes) else content.encode())
    return s3.load_recipe(path, overrides)


@pytest.mark.parametrize(
    "content",
    [
        CLEAN.encode("utf-8-sig"),
        CLEAN.replace("\n", "\r\n").encode("utf-16"),
        b"\xfe\xff" + CLEAN.encode("utf-16-be"),
        *(CLEAN.replace("1000000", other) for other in ("1e6", "1E6", "1.0e+6", "1_000_000", "1000000.0", "'1000000'")),
        *(CLEAN.replace("0.0003", other) for other in ("3e-4", ".0003", '"3e-4"')),
        CLEAN.replace("SafetySAC1P", "safetysac1p"),
        CLEAN.replace("seed: 10", "seed: 010"),
        f"---\n# Größe\n{CLEAN}  batch_size:\nenv_kwargs:\nwrappers:\n",
        CLEAN.replace("  learning_rate: 0.0003", "  <<: {learning_rate: 0.0003, buffer_size: 5}"),
    ],
)
def test_a_recipe_as_people_save_it_is_the_clean_one(tmp_path, content):
    recipe = loaded(tmp_path, content)
    assert (recipe.learner, recipe.steps, recipe.seed) == ("SafetySAC1P", 1_000_000, 10)
    assert repr(sorted(recipe.hyperparameters.items())) == "[('buffer_size', 1000000), ('learning_rate', 0.0003)]"


BOMB = "a0: &a0 [1, 1]\n" + "".join(f"a{i + 1}: &a{i + 1} [*a{i}, *a{i}]\n" for i in range(60))


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (CLEAN.replace("steps", "stpes"), "line 3: unknown key 'stpes'. Did you mean 'steps'"),
        (CLEAN.replace("learning_rate", "learnig_rate"), "line 6: .*Did you mean 'learning_rate'"),
        (CLEAN + "evaluation:\n  evry: 5", "line 9: unknown key 'evaluation.evry'. Did you mean 'every'"),
        (CLEAN + "gamma: 0.9", "line 8: .*hyperparameters.gamma"),
        (CLEAN.replace("SAC1P", "SCA1P"), "line 1: .*Did you mean 'SafetySAC1P'"),
        (CLEAN.replace("Double", "Dubble"), f"line 2: .*Did you mean '{CART}'"),
        (CLEAN.replace(CART, "nowhere_at_all:make"), "line 2: nowhere_at_all:make cannot be imported"),
        (CLEAN + "seed: 3", "line 8: duplicate key 'seed', first given on line 4"),
        (CLEAN.replace("  buffer", "\tbuffer"), "line 7: there is a tab"),
        (CLEAN.replace("env: ", "env:\u00a0"), "line 2 has a non-breaking space"),
        (CLEAN.replace("0.0003", "0,0003"), "line 6: 0,0003 has a decimal comma"),
        (CLEAN.replace("1000000", "1,000,000"), "line 3: .*thousands separator"),
        (CLEAN + "env_kwargs: {dt: 0,1}", "line 8: 0,1 has a decimal comma"),
        (CLEAN.replace("0.0003", "fast"), "line 6: learning_rate is 'fast', but should be a number"),
        (CLEAN.replace("steps: 1000000", "steps: 300.000"), "line 3: steps: 300.000 may have a thousands separator"),
        (CLEAN + "  batch_size: 1.000", "line 8: 1.000 may have a thousands separator"),
        (CLEAN.replace("steps: 1000000", 'steps: "300.000"'), "line 3: .*Write 300 or 300_000"),
        (CLEAN + "  batch_size: '1.024'", "line 8: 1.024 may have a thousands separator"),
        (CLEAN + "env_kwargs:\n  max_episode_steps: 2.000", "line 9: 2.000 may have a thousands separator"),
        (CLEAN + "evaluation:\n  env_kwargs: {max_episode_steps: 1.500}", "line 9: .*Write 1.5 or 1_500"),
        (CLEAN + "wrappers:\n- repeat_actions: {times: 1.000}", "line 9: 1.000 may have a thousands separator"),
        (CLEAN + "env_kwargs:\n  discrete: flase", "line 9: discrete is 'flase', but should be true or false"),
        (f"```yaml\n{CLEAN}```", "line 1: .*code fence"),
        (CLEAN + "  gamma: yes", "line 8: gamma is True, but should be a number"),
        (CLEAN + "  policy: Mlp", "line 8: no policy is named 'Mlp'"),
        (CLEAN + "  policy_kwargs:\n    net_arc: [8]", "line 9: .*Did you mean 'net_arch'"),
        (CLEAN.replace("steps: 1000000", "steps: 1.5"), "line 3: steps is 1.5"),
        (CLEAN.replace("steps: 1000000", "steps: yes"), "line 3: .*not a number"),
        (CLEAN.replace("steps: 1000000", "steps: 1:30"), "line 3: steps is '1:30'"),
        (CLEAN.replace("steps: 1000000\n", ""), "the key 'steps' is missing"),
        (CLEAN.replace("learner: SafetySAC1P\n", ""), "the key 'learner' is missing"),
        (CLEAN + "  seed: 1", "line 8: seed cannot be set under"),
        (CLEAN + "  policy_kwargs:\n    activation_fn: Rellu", "line 9: .*Did you mean 'ReLU'"),
        (CLEAN + "  gamma_anneal: {StepGamaAnneal: {}}", "line 8: .*Did you mean 'StepGammaAnneal'"),
        (CLEAN + "wrappers:\n- repeat_action", "line 9: .*Did you mean 'repeat_actions'"),
        (CLEAN + "wrappers:\n- with_starts:\n    start: [[0, 0]]", "line 10: .*Did you mean 'starts'"),
        (CLEAN + "new_key: 1\nformat_version: 2", "line 9: .*Upgrade safety_sb3"),
        (CLEAN + "n_envs: !!python/object/apply:os.getpid []", "line 8: .*plain data"),
        (CLEAN + "n_envs: !!int many", "does not fit its tag"),
        (CLEAN + "env_kwargs: [", "line 8: this is not valid YAML"),
        ((CLEAN + "# Größe").encode("cp1252"), "Save it as UTF-8"),
        ("", "is empty"),
        ("learner:SafetySAC1P", "a space after the colon"),
        pytest.param(CLEAN + "#" * 1_000_000, "larger than 1 MB", id="large"),
        pytest.param(BOMB, "aliases", id="bomb"),
        pytest.param("a: " + "[" * 1000 + "]" * 1000, "nested too deeply", id="deep"),
        pytest.param("a: " + "1" * 500_000 + "x", "line 1: a value has more than 4,096 characters", id="long"),
        pytest.param(f"a: &a {'x' * 4000}\nb: [{'*a, ' * 300}]", "line 2: .*1 MB once aliases", id="long aliases"),
        pytest.param(f"a: &a {'[' * 20}{']' * 20}\nb: {'[' * 20}*a{']' * 20}", "too deeply", id="deep aliases"),
        ("a: {<<: {b: 1}, c: 1,\n c: 2}", "line 2: duplicate key 'c', first given on line 1"),
        ("%YAML 1.7\n---\na: 1", "unknown %YAML version"),
        ("a: !!int 1:1:1", "does not fit its tag"),
        ("a: &a [*a]", "alias to itself"),
    ],
)
def test_a_fault_is_named_on_one_line_with_its_place(tmp_path, content, message):
    with pytest.raises(s3.ContractError, match=message) as caught:
        loaded(tmp_path, content)
    assert re.fullmatch(r".*my recipe\.yaml.*", str(caught.value))


def test_reading_stops_at_the_first_value_past_the_limit(tmp_path, monkeypatch):
    monkeypatch.setattr(yaml_file, "MAX_VALUES", 10)
    with pytest.raises(s3.ContractError, match="line 1: there are more than"):
        loaded(tmp_path, f"a: [{'1, ' * 20}]\nb: [never closed")


def plant(flag=True, mass=1.0, label="", count=1, **others):
    """For its signature."""


@pytest.mark.parametrize(
    ("env", "written", "meant"),
    [
        (CART, "discrete: 'false', goal_conditioned: 'No'", {"discrete": False, "goal_conditioned": False}),
        (CART, "discrete: None, wall: '1.5', dt: 1.000", {"discrete": None, "wall": 1.5, "dt": 1.0}),
        (CART, "max_episode_steps: '2e3'", {"max_episode_steps": 2000}),
        (f"{__name__}:plant", "flag: 'off', mass: 2.000, count: 1.125", {"flag": False, "mass": 2.0, "count": 1.125}),
        (f"{__name__}:plant", "label: 'false', a: none", {"label": "false", "a": "none"}),
        (f"{__name__}:plant", "a: {b: ['FALSE', None, 1.250]}", {"a": {"b": [False, None, 1.25]}}),
    ],
)
@pytest.mark.filterwarnings("error")
def test_an_envs_keywords_are_what_they_spell(tmp_path, env, written, meant):
    keywords = loaded(tmp_path, CLEAN.replace(CART, env) + f"env_kwargs: {{{written}}}").env_kwargs
    assert repr(keywords) == repr(meant)


@pytest.mark.parametrize(
    "written", ["env_kwargs.count=2.000", "env_kwargs.a=[2.000]", "hyperparameters.policy_kwargs.net_arch=[2.000]"]
)
def test_what_may_be_two_or_two_thousand_is_refused(tmp_path, written):
    with pytest.raises(s3.ContractError, match="Write 2 or 2_000"):
        loaded(tmp_path, CLEAN.replace(CART, f"{__name__}:plant"), written)


def test_a_quoted_numeral_of_no_known_type_stays_text(tmp_path):
    with pytest.warns(UserWarning, match="as the text"):
        assert loaded(tmp_path, CLEAN.replace(CART, f"{__name__}:plant"), "env_kwargs.a='7'").env_kwargs == {"a": "7"}


def test_nested_and_shared_hyperparameters_are_typed_too():
    nested = {"policy_kwargs": {"net_arch": ["8"], "ortho_init": "false"}}
    assert s3.load_recipe(PPO | {"hyperparameters": nested}).hyperparameters == {
        "policy_kwargs": {"net_arch": [8], "ortho_init": False}
    }
    recipe = s3.load_recipe("crane", ["hyperparameters.normalize_obs='false'", "hyperparameters.max_alpha=1.125"])
    assert "  normalize_obs: false\n  max_alpha: 1.125\n" in recipe.to_yaml()


def test_a_class_without_a_value_is_the_default():
    model = s3.make_learner(PPO, ["hyperparameters.policy_kwargs.activation_fn="])
    assert model.policy.activation_fn is s3.make_learner(PPO).policy.activation_fn


def test_overrides_reach_into_sections_and_are_blamed_for_their_own_faults(tmp_path):
    recipe = loaded(tmp_path, CLEAN, "seed=3", "hyperparameters.policy_kwargs.net_arch=[8, 8]", "env_kwargs.dt=1e-2")
    assert (recipe.seed, recipe.env_kwargs) == (3, {"dt": 0.01})
    assert recipe.hyperparameters == {
        "learning_rate": 3e-4,
        "buffer_size": 10**6,
        "policy_kwargs": {"net_arch": [8, 8]},
    }
    for override, message in [("sed=3", "override of sed: .*'seed'"), ("steps", "key=value"), ("steps.a=1", "no keys")]:
        with pytest.raises(s3.ContractError, match=message):
            loaded(tmp_path, CLEAN, override)


@pytest.mark.parametrize(
    ("written", "meant"),
    [
        ("[yes, No, ON, off, y, n, tRue]", [True, False, True, False, "y", "n", "tRue"]),
        ("[1e-3, 1e3, 1_000, 010, 09, -.5]", [0.001, 1000, 1000, 10, 9, -0.5]),
        ("[0x10, 0o10, 0b1, 1:30, 2024-01-02, =, .nan]", ["0x10", "0o10", "0b1", "1:30", "2024-01-02", "=", ".nan"]),
        ("{wall:, g: a.b:c, dt:}", {"wall": None, "g": "a.b:c", "dt": None}),
        ("[wall:, 'g:', {dt :}]", [{"wall": None}, "g:", {"dt": None}]),
        ("{z: 0, <<: [{a: 1}, {a: 2, z: 3}]}", {"a": 1, "z": 0}),
    ],
)
@pytest.mark.parametrize("header", ["", "%YAML 1.1\n---\n", "%YAML 1.2\n---\n"])
def test_what_yamls_versions_disagree_on_has_one_meaning(header, written, meant):
    assert repr(yaml_file.parse(header + written, "text").data) == repr(meant)


@pytest.mark.parametrize("header", ["%YAML 1.1\n---\n", "%YAML 1.2\n---\n"])
def test_other_programs_read_a_saved_recipe_alike(header):
    recipe = s3.Recipe(**PPO | {"env_kwargs": {"a": ["no", "y", "1e3", "09", "1:30", "2024-01-02"], "b": 1e-5}})
    assert YAML(typ="safe", pure=True).load(header + recipe.to_yaml()) == recipe.to_dict()
    assert "b: 1.0e-05\n" in recipe.to_yaml()


scalars = st.none() | st.booleans() | st.integers() | st.floats(-1e15, 1e15) | st.text("01e.-_:xno ", max_size=5)


@given(st.recursive(scalars, lambda inner: st.lists(inner) | st.dictionaries(st.text("ab"), inner), max_leaves=8))
def test_what_is_written_is_read_back(data):
    assert repr(yaml_file.parse(yaml_file.dump(data), "text").data) == repr(data)


def test_classes_objects_and_wrappers_are_built_from_plain_data():
    settings = {
        "policy_kwargs": {"activation_fn": "nn.Tanh", "optimizer_class": "torch.optim:SGD"},
        "gamma_anneal": {"StepGammaAnneal": {"init": 0.8}},
    }
    wrappers = [
        {"with_starts": {"starts": {"Box": {"low": [0.5, 0], "high": [0.6, 0]}}}},
        {"gymnasium.wrappers.TimeLimit": {"max_episode_steps": 1}},
    ]
    model = s3.make_learner(PPO | {"hyperparameters": settings, "wrappers": wrappers})
    assert (model.policy.activation_fn, type(model.policy.optimizer), model.gamma) == (
        torch.nn.Tanh,
        torch.optim.SGD,
        0.8,
    )
    assert np.all(np.abs(model.env.reset()[:, 0] - 0.55) <= 0.05)
    assert model.env.step(np.zeros((4, 1)))[2].all()
    assert isinstance(s3.make_learner(PPO).env, s3.TensorVecEnv)


@pytest.mark.parametrize("tensor", [True, False])
def test_a_misspelt_env_keyword_gets_its_line_and_the_nearest_name(tmp_path, tensor):
    (path := tmp_path / "r.yaml").write_text(CLEAN + "env_kwargs:\n  dt: 1.000\n  wal: 2")
    with pytest.raises(s3.ContractError, match=r"line 10: .*'wal'. Did you mean 'wall'"):
        s3.train(path, tmp_path / "run", {"tensor": tensor})


def test_a_plugins_recipe_is_found_by_name_and_may_be_a_mapping():
    class Plugin:
        @s3.hookimpl
        def safety_sb3_recipes(self):
            return [s3.RecipeSpec("tiny-cart", "tests.experiments.plants:PPO")]

    name = s3.register_plugin(Plugin)
    try:
        assert s3.load_recipe("tiny-cart").steps == 1024
        with pytest.raises(s3.ContractError, match="Did you mean 'tiny-cart'"):
            s3.load_recipe("tiny_car")
    finally:
        s3.unregister_plugin(name)


@pytest.mark.parametrize("name", s3.list_recipes())
def test_every_shipped_recipe_builds_its_learners_and_envs(name):
    recipe = s3.load_recipe(name, {"n_envs": 2})
    for part in parts_of(recipe):
        model = s3.make_learner(part)
        assert type(model).__name__ == part.learner
        assert s3.evaluate(model, s3.make_env(recipe, n_envs=2), 2, max_ep_steps=2).n_episodes == 2


def test_every_reference_env_has_a_recipe():
    envs = {s3.load_recipe(name).env for name in s3.list_recipes()}
    assert envs >= {f"safety_sb3/{name}-v0" for name in ("DoubleIntegrator", "Dubins", "Air3D", "Bicycle5D")}
