"""Machines as they are: the quadrotor with delay, noise and an unknown mass; a fast loop; and what `risk` means."""

import tempfile
import time
from dataclasses import dataclass

import numpy as np
import onnxruntime
import torch

import safety_sb3 as s3
from safety_sb3_tasks import trained_filter
from safety_sb3_tasks.quadrotor import pd_driver
from tests.benchmarks import store
from tests.benchmarks.filters import compare_with_closed_form
from tests.benchmarks.models import STEPS
from tests.benchmarks.table import Table
from tests.benchmarks.tasks import UNSEEN, percent, trained

FLIGHTS = 20_000


def flown_in_onnx(shield, env, adversary, seed):
    """One episode in each env, behind the exported graph: which starts it accepts, and which episodes fail."""
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    with tempfile.TemporaryDirectory() as folder:
        s3.export_onnx(shield, path := f"{folder}/shield.onnx")
        session = onnxruntime.InferenceSession(path, options)
    env.seed(seed)
    obs, n = env.reset().numpy(), env.num_envs
    memory = {one.name: np.zeros((n, one.shape[1]), np.float32) for one in session.get_inputs()[2:]}
    accepted, (failed, ended), gust_state = shield.model.value(obs) >= shield.threshold, np.zeros((2, n), bool), None
    while not ended.all():
        action, _, _, *state = session.run(None, {"obs": obs, "action": np.float32(pd_driver(obs))} | memory)
        memory = dict(zip(memory, state, strict=True))
        gust = adversary.predict_disturbance(obs, state=gust_state)
        gust_state = adversary.remember(adversary.predict(obs, gust_state, deterministic=True)[1], action)
        obs, g, dones, *_ = env.step_tensor(torch.tensor(np.hstack([action, gust])))
        obs, failed, ended = obs.numpy(), failed | (g.numpy() < 0) & ~ended, ended | dones.numpy()
    return accepted, failed


def rough_quadrotor(trained_on, seed):
    run = trained("rough-quadrotor", seed)
    model = run.model()

    def certificate():
        return s3.certify(s3.BarrierFilter(model), run.make_env(512), 0.005, seed=seed, nominal=pd_driver)

    if trained_on == "clean":
        shield = trained_filter("planar-quadrotor")
    else:
        shield = s3.BarrierFilter(model, certificate=store.once(certificate, "rough certificate", seed))
    accepted, failed = flown_in_onnx(shield, run.make_env(FLIGHTS), model, UNSEEN + seed)
    return {
        "certified for, %": percent(shield.certificate.epsilon),
        "starts certified, %": percent(shield.certificate.coverage),
        "new starts accepted, %": percent(accepted.mean()),
        "of those lost, %": percent(failed[accepted].mean(), 2),
    }


@dataclass(frozen=True)
class IcyCart(s3.envs.DoubleIntegrator):
    """The tyres pass on a share of the control, from 0.3 to 1, which is drawn for each episode and not observed."""

    state_dim = 3

    def start(self, uniform):
        return self.namespace(uniform).concatenate([super().start(uniform[..., :2]), 0.3 + 0.7 * uniform[..., 2:]], -1)

    def step(self, state, control, disturbance=0.0):
        moved = super().step(state[..., :2], control * state[..., 2], disturbance)
        return self.namespace(state).concatenate([moved, state[..., 2:]], -1)

    def observe(self, state):
        return state[..., :2]


def icy(n):
    return IcyCart().as_tensor_env(n, "cpu", 200)


def refined_at(risk, seed):
    if not (learned := store.path_of("icy", seed).with_suffix(".zip")).exists():
        s3.SafetySAC1P("MlpPolicy", icy(64), seed=seed).learn(STEPS["SAC"]).save(learned)
    if not (path := store.path_of("icy", risk, seed).with_suffix(".zip")).exists():
        s3.refine(s3.load(learned), icy(1024), risk=risk, seed=seed).save(path)
    return s3.load(path)


def at_the_edge(risk, seed):
    model, rng = refined_at(risk, seed), np.random.default_rng(UNSEEN + seed)
    starts = IcyCart().start(rng.uniform(size=(400_000, 3)))
    edge = starts[np.abs(model.value(starts[:, :2])).argsort()[:4000]]
    report = s3.evaluate(model, s3.with_starts(icy(len(edge)), lambda _rng, _n: edge), len(edge), UNSEEN + seed)
    return {"lost from the edge, %": percent(1 - report.success_rate)}


RISKS = 0.05, 0.2, 0.5


def fast_loop(algorithm, hertz, seed):
    def env(n):
        return cart.as_tensor_env(n, "cpu", 5 * hertz)

    cart, start = s3.envs.DoubleIntegrator(dt=1 / hertz), time.process_time()
    model = s3.get_learner(f"Safety{algorithm}1P")("MlpPolicy", env(64), seed=seed).learn(3 * STEPS[algorithm])
    seconds = time.process_time() - start
    return {
        "steps counted as one": (model._time_scale, "d"),
        "wrong sign %": percent(1 - compare_with_closed_form(model.value, cart).agreement),
        "false safe %": percent(s3.evaluate(model, env(2000), 4000, UNSEEN + seed).false_safe_rate),
        "CPU seconds": (seconds, ".0f"),
    }


TABLES = {
    "rough-quadrotor": Table(rough_quadrotor, [{"trained_on": name} for name in ("clean", "rough")], (0,)),
    "risk": Table(at_the_edge, [{"risk": risk} for risk in RISKS], (0,)),
    "fast-loops": Table(fast_loop, [{"algorithm": name, "hertz": 1000} for name in ("SAC", "PPO")], (0,)),
}
