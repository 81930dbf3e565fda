"""The C code does what the filter in Python does."""

import json
import os
import pickle
import shutil
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch
from gymnasium import spaces
from stable_baselines3.common.vec_env import VecNormalize

import safety_sb3 as s3
from safety_sb3.protection.networks import controller_of
from safety_sb3.protection.sizing import size_of
from safety_sb3_deploy import export_c, load_c, program
from safety_sb3_tasks import trained_filter
from tests import machines
from tests.benchmarks import in_c
from tests.protection.test_sizes import builder
from tests.toys import CART, Noise, batch, quick, reference

pytestmark = pytest.mark.filterwarnings("ignore:An observation")
needs_board = pytest.mark.skipif(not os.environ.get("SAFETY_SB3_BOARD"), reason="needs an emulator: make test-board")

NAME = 'left */ #error "x" /* ??/ \\\n Größe %s'
WIDE, VECTOR = spaces.Box(np.float32([2, -0.01]), np.float32([10, 0.03])), spaces.Box(100, 300, (3,))


def cart(n):
    env = s3.with_starts(reference("SAC", "tensor", n, CART), spaces.Box(-0.3, 0.3, (2,)))
    return s3.with_margins(env, {NAME: lambda obs: 1 + obs[..., 0], "right": lambda obs: 1 - obs[..., 0]})


@pytest.fixture(scope="module")
def exported(tmp_path_factory):
    """A small refined model with a memory, behind a certified barrier filter."""
    model = s3.refine(quick("Safety", "SAC", cart(4), history=2), cart(256), effort=0.05, width=20, max_ep_steps=20)
    level = np.quantile(model.value(np.random.default_rng(0).uniform(-0.3, 0.3, (200, 2))), 0.3)
    proof = s3.certify(s3.BarrierFilter(model, level), cart(64), 0.1, 0.9, 0, horizon=3, nominal="random", starts=NAME)
    export_c(shield := s3.BarrierFilter(model, certificate=proof), folder := tmp_path_factory.mktemp("c"))
    return shield, folder


def drive(shield, obs, actions, begins):
    """Python's answers, with a column of envs for each step."""
    answers, state = [], shield.initial_state(len(actions))
    for step in range(actions.shape[1]):
        given = {key: part[:, step] for key, part in obs.items()} if isinstance(obs, dict) else obs[:, step]
        decision, state = shield.step(shield.restarted(state, begins[:, step]), given, actions[:, step])
        answers.append(decision[:2])
    safe, intervened = (np.stack(column, 1) for column in zip(*answers, strict=True))
    return safe.reshape(intervened.size, -1), intervened.ravel()


def cart_inputs():
    rng = np.random.default_rng(0)
    obs, actions = (machines.spoiled(rng, rng.uniform(-1.05, 1.05, (100, 10, d)), 0.02) for d in (2, 1))
    return obs, actions, (np.arange(10) == 0) | (rng.random((100, 10)) < 0.1)


def rows(*arrays):
    return [array.reshape(array.shape[0] * array.shape[1], -1) for array in arrays]


def test_it_agrees_over_episodes_with_bad_inputs_under_the_sanitizers(exported):
    (shield, folder), (obs, actions, begins) = exported, cart_inputs()
    got = machines.on_host(folder, *rows(obs, actions), begins.ravel(), machines.SANITIZED)
    safe, intervened = drive(shield, obs, actions, begins)
    assert (np.abs(got.actions - safe) > 1e-4).mean() < 0.005
    assert (got.intervened != intervened).mean() < 0.005
    assert 0.1 < intervened.mean() < 0.95
    assert (np.abs(got.actions) <= 1).all()
    obs = obs.reshape(-1, 2)
    is_bad = ~(np.abs(obs) < 1e5).all(1)
    assert got.intervened[is_bad].all()
    assert np.isnan([got.value[is_bad], got.start_value[is_bad]]).all()
    near = (np.abs(obs) < 0.3).all(1)
    np.testing.assert_allclose(got.start_value[near], shield.model.value(obs[near]), atol=1e-5)


@pytest.mark.parametrize(
    ("family", "observations", "actions", "kind", "settings"),
    [
        ("DQN", spaces.Dict({"x": VECTOR, "gear": spaces.Discrete(3)}), spaces.Discrete(3), s3.BarrierFilter, {}),
        ("PPO", VECTOR, spaces.MultiDiscrete([2, 3]), s3.ValueFilter, {"latch": True}),
        ("SAC2P", VECTOR, WIDE, s3.BarrierFilter, {"emergency_action": [3.0]}),
    ],
)
def test_other_learners_and_spaces(family, observations, actions, kind, settings, tmp_path):
    is_dict, rng = isinstance(observations, spaces.Dict), np.random.default_rng(0)
    env = batch("numpy", [Noise(observations, actions) for _ in range(2)])
    env = env if is_dict else VecNormalize(env, norm_reward=False)
    policy = "MultiInputPolicy" if is_dict else "MlpPolicy"
    model = quick("Safety", family, env, policy, policy_kwargs={"net_arch": [21]}).learn(64)
    x, gear = rng.uniform(100, 300, (50, 4, 3)).astype(np.float32), rng.integers(0, 3, (50, 4))
    values = model.value({"x": x[:, 0], "gear": gear[:, 0]} if is_dict else env.normalize_obs(x[:, 0]))
    export_c(shield := kind(model, np.quantile(values, 0.2) - 1e-3, **settings), tmp_path)
    (space := shield.controller.action_space).seed(0)
    proposals = machines.spoiled(rng, np.reshape([space.sample() for _ in range(200)], (50, 4, -1)), 0.05)
    x, begins = machines.spoiled(rng, x), np.tile(np.arange(4) == 0, (50, 1))
    flat = np.dstack([gear, x]) if is_dict else x
    got = machines.on_host(tmp_path, *rows(flat, proposals), begins.ravel(), machines.SANITIZED)
    safe, intervened = drive(shield, {"x": x, "gear": gear} if is_dict else x, proposals, begins)
    assert np.isclose(got.actions, safe, 0, 1e-3).mean() > 0.99
    np.testing.assert_array_equal(got.intervened, intervened)
    assert 0.1 < intervened.mean() < 0.99
    assert "NO CERTIFICATE" in (tmp_path / "shield.h").read_text()


def test_the_object_has_no_heap_no_mutable_globals_and_refuses_fast_math(exported, tmp_path):
    compile_it = "cc", *machines.STRICT, "-fno-stack-protector", "-c", exported[1] / "shield.c", "-o", tmp_path / "o"
    machines.run(*compile_it)
    symbols = [line.split()[-2:] for line in machines.run("nm", tmp_path / "o").decode().splitlines()]
    assert {kind for kind, _ in symbols} <= set("TtrU")
    assert {name for kind, name in symbols if kind == "T"} == {
        f"shield_{name}" for name in ("reset", "step", "covers", "start_value")
    }
    assert {name for kind, name in symbols if kind == "U"} <= {"truncf", "rintf", "floorf", "sqrtf"}
    # MSVC's C99 mode lacks this keyword.
    machines.run(*compile_it, "-Drestrict=@")
    with pytest.raises(AssertionError, match="broken sensor"):
        machines.run(*compile_it, "-ffast-math")


def test_two_filters_link_together_and_names_stay_text(exported, tmp_path):
    shield, folder = exported
    export_c(s3.ValueFilter(shield.model, 100.0), other := tmp_path / "other", prefix="wary")
    (tmp_path / "main.c").write_text("""#include <stdio.h>
#include "shield.h"
#include "wary.h"
int main(void) {
    const char *names[] = SHIELD_MARGIN_NAMES;
    float obs[WARY_OBS_SIZE] = {0, 0}, action[SHIELD_ACTION_SIZE] = {0};
    shield_state a; wary_state b;
    shield_reset(&a); wary_reset(&b);
    shield_step(&a, obs, action, action);
    printf("%d %s", wary_step(&b, obs, action, action), names[0]);
    return 0;
}
""")
    sources = tmp_path / "main.c", folder / "shield.c", other / "wary.c"
    machines.run("cc", *machines.STRICT, "-I", folder, "-I", other, *sources, "-o", tmp_path / "main", "-lm")
    assert machines.run(tmp_path / "main").decode() == f"1 {NAME}"
    assert str(shield.certificate).split("\n")[0] in (folder / "shield.h").read_text()


def test_the_self_test_notices_a_changed_threshold(exported, tmp_path):
    folder = shutil.copytree(exported[1], tmp_path / "copy")
    source = (folder / "shield.c").read_text()
    (folder / "shield.c").write_text(source.replace("(0.8f)", "(0.7f)"))
    machines.run("cc", *machines.STRICT, folder / "shield.c", folder / "self_test.c", "-o", tmp_path / "test", "-lm")
    with pytest.raises(AssertionError, match="FAILED"):
        machines.run(tmp_path / "test")


def test_the_compiled_code_is_certified_and_its_certificate_fits_nothing_else(exported, tmp_path):
    shield, folder = exported
    compiled, settings = load_c(folder, shield.model), {"horizon": 3, "nominal": "random", "starts": NAME}
    # As a Ray worker gets it.
    compiled._run = pickle.loads(pickle.dumps(compiled._run))
    proof = s3.certify(compiled, cart(64), 0.1, 0.9, 0, **settings)
    share = shield.certificate.driver_share
    assert proof.driver_share == pytest.approx(share, abs=0.002)
    assert replace(proof, settings=shield.certificate.settings, driver_share=share) == shield.certificate
    reports = [s3.evaluate(one, cart(16), 16, 0, nominal="hostile", max_ep_steps=9) for one in (shield, compiled)]
    assert reports[1].intervention_rate == pytest.approx(reports[0].intervention_rate, abs=0.02)

    assert load_c(folder, shield.model, certificate=proof).is_certified
    export_c(shield, tmp_path, certificate=proof)
    assert "This code itself played" in (tmp_path / "shield.h").read_text()
    assert load_c(tmp_path, shield.model, certificate=proof).is_certified
    with pytest.raises(s3.ContractError, match="code_sha256"):
        s3.BarrierFilter(shield.model, certificate=proof)
    with pytest.raises(s3.ContractError, match="not made by running"):
        load_c(folder, shield.model, certificate=shield.certificate)

    # What is played is the C, and not the model in torch.
    source = (tmp_path / "shield.c").read_text()
    (tmp_path / "shield.c").write_text(source.replace("intervened = intervened[0] != 0.0f", "intervened = 1"))
    assert s3.evaluate(load_c(tmp_path, shield.model), cart(4), 4, nominal="random").intervention_rate == 1
    with pytest.raises(s3.ContractError, match="code_sha256"):
        load_c(tmp_path, shield.model, certificate=proof)
    compiled.threshold = 0.0
    with pytest.raises(s3.ContractError, match="part of the exported code"):
        compiled([0, 0], [0])


def test_a_loaded_filter_exports_as_the_one_that_was_saved(exported, tmp_path):
    (shield, folder), (obs, actions, begins) = exported, cart_inputs()
    shield.save(tmp_path / "cart.filter")
    export_c(loaded := s3.load_filter(tmp_path / "cart.filter"), tmp_path)
    got, wanted = (drive(load_c(one, loaded), obs, actions, begins) for one in (tmp_path, folder))
    assert np.isclose(got[0], wanted[0], 0, 1e-4).mean() > 0.995
    assert (got[1] == wanted[1]).mean() > 0.995
    assert str(shield.certificate).split("\n")[0] in (tmp_path / "shield.h").read_text()


def test_a_folder_of_format_1_decides_as_it_did_and_keeps_its_certificate():
    folder = Path(__file__).parent / "data" / "export1"
    stored = json.loads((folder / "expected.json").read_text())
    shield = load_c(folder, s3.load(folder / "model.zip"), certificate=s3.Certificate.load(folder / "certificate.json"))
    steps = zip(np.float32(stored["obs"]), stored["actions"], strict=True)
    np.testing.assert_allclose([np.column_stack(shield(*step)) for step in steps], stored["decisions"], atol=1e-5)
    # That code gives zero on a bad frame, and must not be said to hold.
    assert (shield.is_certified, shield.hold_steps, shield.emergency_action) == (True, 0, [0])


def test_what_is_refused(exported, tmp_path):
    shield, folder = exported
    for prefix in ("", "2x", "a-b", "../x", "math", "x;int y"):
        with pytest.raises(s3.ContractError, match="not usable in C"):
            export_c(shield, tmp_path, prefix=prefix)
    with pytest.raises(s3.ContractError, match="is no filter"):
        export_c(shield.model, tmp_path)
    with pytest.raises(s3.ContractError, match=r"no filter\.json"):
        load_c(tmp_path, shield.model)
    model = quick("Safety", "PPO", cart(2), policy_kwargs={"activation_fn": torch.nn.Hardswish, "net_arch": [4]})
    model.learn(32)
    with pytest.raises(s3.ContractError, match="other weights"):
        load_c(folder, model)
    with pytest.raises(s3.ContractError, match="the operator HardSwish"):
        export_c(s3.ValueFilter(model, 0.0), tmp_path)
    with pytest.raises(s3.ContractError, match="Pass env= too"):
        export_c(shield, tmp_path, nominal="random")
    assert not list(tmp_path.iterdir())
    (tmp_path / "CMakeLists.txt").write_text("mine")
    with pytest.raises(s3.ContractError, match="another folder"):
        export_c(shield, tmp_path)


def test_wrong_code_is_not_written(tmp_path, monkeypatch):
    monkeypatch.setattr(program, "BLOCKS", (8, 4))
    with pytest.raises(s3.ContractError, match="nothing was written"):
        export_c(
            s3.ValueFilter(quick("Safety", "PPO", cart(2), policy_kwargs={"net_arch": [16]}).learn(32), 0.0), tmp_path
        )
    assert not list(tmp_path.iterdir())


@needs_board
def test_the_board_gives_the_hosts_very_answers(exported):
    obs, actions, begins = cart_inputs()
    given = exported[1], *rows(obs, actions), begins.ravel()
    np.testing.assert_equal(machines.on_board(*given)[0][:4], machines.on_host(*given)[:4])


@needs_board
def test_the_shipped_quadrotor_filter_fits_a_small_board(tmp_path):
    export_c(shield := trained_filter("planar-quadrotor"), tmp_path)
    given = tmp_path, *in_c.inputs(shield, 500, 0)
    board, flash, ram = machines.on_board(*given)
    print(f"flash {flash:,} B, RAM {ram:,} B, at most {board.nanoseconds.max():,.0f} instructions a step")
    np.testing.assert_equal(board[:4], machines.on_host(*given)[:4])
    assert flash <= 128_000
    assert ram <= 16_000
    assert board.nanoseconds.max() <= 1_000_000


@needs_board
@pytest.mark.parametrize(
    ("name", "kwargs", "width"),
    [
        ("PlanarQuadrotor", {}, 36),
        ("PlanarQuadrotor", {}, 44),
        ("PlanarQuadrotor", {}, 16),
        ("DoubleIntegrator", {}, None),
        ("Quadrotor13", {}, 32),
        ("Dubins", {"discrete": True}, 24),
    ],
)
def test_the_board_takes_no_more_than_protect_says_and_not_much_less(name, kwargs, width, tmp_path):
    fit = (build := builder(name, **kwargs))(width)
    for weights in (*fit.parameters(), fit.dynamics.linear):
        weights.detach().normal_(0, 0.15)
    export_c(s3.BarrierFilter(controller_of(fit, build.args[0]), 0.1), tmp_path)
    obs = np.random.default_rng(0).normal(size=(40, fit.features.size))
    board, flash, _ = machines.on_board(tmp_path, obs, np.ones((40, *fit.player_spaces[0].shape)))
    for measured, stated in zip((flash, board.nanoseconds.max()), size_of(fit), strict=True):
        assert 0.75 * stated < measured <= stated
