import numpy as np
import pytest

import safety_sb3 as s3
from tests.toys import Rows, quick, reference


def test_step_schedule():
    gammas = [s3.StepGammaAnneal()(fraction) for fraction in (0, 0.19, 0.2, 0.39, 0.4, 1)]
    assert gammas == pytest.approx([0.99, 0.99, 0.999, 0.999, 0.9999, 0.9999])
    assert s3.StepGammaAnneal(0.2, 1, 0.5)(0.6) == pytest.approx(0.9)


def test_geometric_schedule():
    gammas = [s3.GeometricGammaAnneal()(fraction) for fraction in (0, 0.25, 0.5, 1)]
    assert gammas == pytest.approx([0.99, 0.999, 0.9999, 0.9999])


@pytest.mark.parametrize("init", [0, 0.9, 0.99999, 1])
def test_default_schedule_starts_at_init_and_never_falls(init):
    gammas = [s3.make_default_gamma_schedule(init)(fraction) for fraction in np.linspace(0, 1, 50)]
    assert gammas[0] == init
    assert (np.diff(gammas) >= -1e-15).all()
    assert 0.999 < gammas[-1] <= 1


@pytest.mark.parametrize("schedule", [s3.StepGammaAnneal, s3.GeometricGammaAnneal])
def test_a_falling_schedule_is_refused(schedule):
    with pytest.raises(s3.ContractError, match="init <= end"):
        schedule(0.99, 0.9)


def test_learners_follow_the_schedule(algorithm):
    model = quick(
        "Safety", algorithm, reference(algorithm, "tensor"), gamma=0.1, gamma_anneal=lambda done: 0.5 + done / 4
    )
    assert model.gamma == 0.5
    assert model.learn(128).gamma == 0.75


@pytest.mark.parametrize(
    ("prefix", "given", "rises"),
    [("Safety", {}, True), ("Safety", {"gamma_anneal": False}, False), ("Cumulative", {}, False)],
)
def test_who_anneals(prefix, given, rises):
    model = quick(prefix, "A2C", reference("A2C", "tensor"), gamma=0.8, **given)
    assert model.gamma == 0.8
    assert (model.learn(64).gamma > 0.8) == rises


@pytest.mark.parametrize("reset", [True, False])
def test_schedule_steps_spans_learn_calls(reset):
    def schedules(calls):
        model = quick("Safety", "PPO", reference("PPO", "tensor"), schedule_steps=640)
        rows = Rows(model)
        for _ in range(calls):
            model.learn(640 // calls, reset_num_timesteps=reset)
        return rows.column("train/gamma"), rows.column("train/learning_rate")

    assert schedules(10) == schedules(1)


def test_gamma_does_not_fall_in_a_second_call():
    model = quick("Safety", "PPO", reference("PPO", "tensor")).learn(64)
    reached, rows = model.gamma, Rows(model)
    model.learn(640, reset_num_timesteps=False)
    assert min(rows.column("train/gamma")) == reached


def test_a_schedule_outside_the_unit_interval_is_refused():
    model = quick("Safety", "A2C", reference("A2C", "tensor"), gamma_anneal=lambda done: 0.9 + done)
    with pytest.raises(s3.ContractError, match=r"gave γ=1\.4"):
        model.learn(64)
