"""The whole chain on the planar quadrotor: learn, refine, certify a barrier filter, and export it."""

import time

import safety_sb3 as s3
from safety_sb3_tasks.quadrotor import pd_driver
from tests.benchmarks.filters import graph_milliseconds
from tests.benchmarks.store import once
from tests.benchmarks.table import Table
from tests.benchmarks.tasks import UNSEEN, percent, trained

ENV = "safety_sb3/PlanarQuadrotor-v0"


def certified(seed):
    """The filter, and the seconds that its certificate took."""
    model = trained("planar-quadrotor", seed).model()

    def compute():
        start, env = time.process_time(), s3.make_tensor_env(ENV, 512)
        certificate = s3.certify(s3.BarrierFilter(model), env, 0.002, seed=seed, nominal=pd_driver)
        return certificate, time.process_time() - start

    certificate, seconds = once(compute, "quadrotor certificate", seed)
    return s3.BarrierFilter(model, certificate=certificate), seconds


def chain(seed):
    (shield, seconds), fresh = certified(seed), UNSEEN + seed

    def play(played, n, horizons=1, **settings):
        env = s3.make_tensor_env(ENV, min(n, 500), max_episode_steps=150 * horizons)
        return s3.evaluate(played, env, n, fresh, **settings)

    saved = play(shield.model, 20_000).safe_rate
    switching = play(s3.ValueFilter(shield.model, shield.threshold), 1000, nominal=pd_driver)
    smooth, long = play(shield, 1000, nominal=pd_driver), play(shield, 2000, 10, nominal=pd_driver)
    return {
        "fallback saves, %": percent(saved),
        "certified, % of those": percent(shield.certificate.coverage / saved),
        "change of thrust, N": (smooth.action_change, ".3f"),
        "over ValueFilter's": (smooth.action_change / switching.action_change, ".2f"),
        "lost in ten horizons, %": percent(long.false_safe_rate, 2),
        "ms a step, ONNX": (graph_milliseconds(shield, [0.8, 1.5, 0, -1, 0, 0], [0, 0])[0], ".3f"),
        "certifying, minutes": (seconds / 60, ".1f"),
    }


TABLES = {"planar-quadrotor": Table(chain, [{}], (0,))}
