"""The planar quadrotor's barrier filter as C, on this machine and on an emulated board."""

import warnings

import numpy as np

import safety_sb3 as s3
from safety_sb3_deploy import export_c, load_c
from safety_sb3_tasks.quadrotor import pd_driver
from tests import machines
from tests.benchmarks import quadrotor, shipped, store
from tests.benchmarks.table import Table
from tests.benchmarks.tasks import UNSEEN, percent


def inputs(shield, n, seed):
    """States of filtered flights with the PD driver's actions, or every fourth with a random one. Some are spoiled."""
    rng, env = np.random.default_rng(seed), s3.make_tensor_env(quadrotor.ENV, n // 100)
    episodes = s3.record_trajectories(pd_driver, env, n // 100, seed, shield=shield, adversary=shield.model)
    obs = rng.permutation(np.vstack([one.observations for one in episodes]))[:n]
    actions = np.where(np.arange(n)[:, None] % 4, pd_driver(obs), rng.uniform(-2.1, 2.1, (n, 2)))
    return machines.spoiled(rng, obs, 0.005), machines.spoiled(rng, actions, 0.005)


def in_python(shield, obs, actions):
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "An observation|Entry")
        answers = [shield(obs[i : i + 1000], actions[i : i + 1000]) for i in range(0, len(obs), 1000)]
    return [np.concatenate(column) for column in zip(*answers, strict=True)]


def measure(seed):
    shield = s3.protect(s3.make_tensor_env(quadrotor.ENV, 256), pd_driver, seed=seed)
    print(shield.report)
    export_c(shield, folder := store.path_of("c code", seed))
    obs, actions = inputs(shield, 20_000, UNSEEN + seed)
    host, (safe, intervened) = machines.on_host(folder, obs, actions), in_python(shield, obs, actions)
    assert np.isfinite(host.actions).all()
    gaps = np.abs(host.actions - safe).max(1)
    n = 5000
    checked = machines.on_host(folder, obs[:n], actions[:n], flags=machines.SANITIZED)
    np.testing.assert_equal(checked[:4], tuple(column[:n] for column in host[:4]))
    board, flash, ram = machines.on_board(folder, obs[:1000], actions[:1000])
    np.testing.assert_equal(board[:4], tuple(column[:1000] for column in host[:4]))
    return {
        "starts certified, %": percent(shield.certificate.coverage),
        "env steps to make": (shield.report.steps, ","),
        "other decisions, of 20,000": (int((host.intervened != intervened).sum()), "d"),
        "gap over 1e-4 N, %": percent((gaps > 1e-4).mean(), 0),
        "over 0.01 N, %": percent((gaps > 0.01).mean(), 2),
        "flash, kB": (flash / 1000, ".0f"),
        "RAM, kB": (ram / 1000, ".1f"),
        "most instructions a step": (int(board.nanoseconds.max()), ","),
    }


def certified_in_c(seed):
    shield = shipped.certified("planar-quadrotor", seed)
    export_c(shield, folder := store.path_of("c code", "certified", seed))
    env = s3.make_tensor_env(quadrotor.ENV, 1000)
    proof = s3.certify(load_c(folder, shield.model), env, 0.005, seed=UNSEEN + seed, nominal=pd_driver)
    return {
        "certified starts played": (proof.n_certified, ","),
        "failed": (proof.n_failures, "d"),
        "bound, %": percent(proof.failure_bound, 2),
    }


TABLES = {
    "c": Table(measure, [{}], (0,)),
    "certified-c": Table(certified_in_c, [{}], (0,)),
}
