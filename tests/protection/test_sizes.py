"""Limits on the size of what `protect` makes. `make test-board` compares the estimates with an emulated board."""

import math
import re
from functools import partial

import pytest

import safety_sb3 as s3
from safety_sb3.modes import SAFETY
from safety_sb3.protection import stages
from safety_sb3.protection.networks import new_fit
from safety_sb3.protection.sizing import UNLIMITED, Size, size_of, widest_within
from safety_sb3.stepping.game import declared_control_dim, split
from safety_sb3.stepping.ports import open_port
from tests.protection.test_protect import QUICK, Parking, eager, played


def builder(name, **kwargs):
    env = s3.make_tensor_env(f"safety_sb3/{name}-v0", 2, **kwargs)
    players = [env.action_space] if (dim := declared_control_dim(env)) is None else [*split(env.action_space, dim)]
    return partial(new_fit, open_port(env, SAFETY), players)


@pytest.mark.parametrize("name", ["DoubleIntegrator", "Dubins", "PlanarQuadrotor"])
def test_a_small_robots_default_fits_a_small_board_and_is_no_narrower_than_need_be(name):
    width = widest_within(None, build := builder(name))
    assert size_of(build(width)).is_within(board := Size(128_000, 1_000_000))
    assert not size_of(build(width + 8)).is_within(board)
    assert widest_within(UNLIMITED, build) is None


def test_a_larger_robot_keeps_the_usual_networks_unless_it_is_asked():
    assert widest_within(None, build := builder("Quadrotor13")) is None
    assert widest_within(Size(128_000, math.inf), build) < 48


@pytest.mark.parametrize("is_rough", [False, True])
def test_the_filter_keeps_to_the_limit_and_still_does_the_job(is_rough, monkeypatch):
    if is_rough:
        monkeypatch.setattr(stages, "_SURPRISE", -1)
        monkeypatch.setattr(stages, "_OFTEN", -1)
    settings = QUICK | ({"effort": 0.02, "epsilon": 0.3, "horizon": 5} if is_rough else {})
    shield = s3.protect(Parking(), eager, budget=300_000, max_flash=60_000, **settings)
    assert any("cannot foresee" in note for note in shield.report.notes) == is_rough
    stated = int(re.search(r"at most ([\d,]+) bytes", str(shield.report))[1].replace(",", ""))
    assert 4 * sum(one.numel() for one in shield.controller.parameters()) < stated <= 60_000
    if not is_rough:
        failed, score = played(Parking(500), eager, shield)
        assert (failed < 0.02, score > 55) == (True, True)


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ({"max_flash": 128}, r"smallest filter for this env takes up to [\d,]+ bytes"),
        ({"max_instructions": 10_000}, "Raise max_flash and max_instructions"),
        ({"max_flash": 0}, "positive numbers"),
        ({"max_flash": "128kB"}, "positive numbers"),
        ({"max_instructions": math.nan}, "positive numbers"),
        ({"max_flash": 128_000, "dynamics": lambda obs, action: None}, "cannot be exported"),
    ],
)
def test_a_limit_that_cannot_be_kept_is_refused_before_any_step(given, message):
    with pytest.raises(s3.ContractError, match=message):
        s3.protect(env := Parking(), eager, **QUICK, **given)
    assert env.n_steps == 0
