"""The chain from a learned value to a deployed filter, on the double integrator."""

import json
import subprocess
import sys
import tempfile
import time
from functools import partial

import numpy as np
import torch

import safety_sb3 as s3
from safety_sb3.tensor_env import TensorWrapper
from tests.benchmarks.models import trained
from tests.benchmarks.store import path_of
from tests.benchmarks.table import Table
from tests.toys import CART

EPISODES = 10_000


def full_throttle(obs):
    return np.ones((len(obs), 1))


def compare_with_closed_form(value, cart):
    """A learned value beside the true one, on a grid over the starts."""
    centres = (np.arange(200) + 0.5) / 200
    return s3.compare(value, cart.true_value, cart.start(np.stack(np.meshgrid(centres, centres), axis=-1)))


def refined(algorithm, push, seed):
    file = path_of("refined cart", algorithm, push, seed).with_suffix(".zip")
    if not file.exists():
        model = trained("cart, pushed" if push else "cart", algorithm, seed)[0]
        s3.refine(model, s3.make_tensor_env(CART, 1024, disturbance=push), full_throttle, seed=seed).save(file)
    return s3.load(file)


class Chain:
    """A refined model, and the certificate for a full-throttle driver behind its barrier filter."""

    def __init__(self, algorithm, push, seed):
        self.system, self.seed = s3.envs.DoubleIntegrator(disturbance=push), seed
        self.model = refined(algorithm, push, seed)
        # The optimal disturbance pushes the way that the cart is going.
        self.adversary = (lambda obs: push * np.sign(obs[:, 1:])) if push else "none"
        self.certificate = self.certify(s3.BarrierFilter(self.model), nominal=full_throttle)

    def env(self, n):
        return s3.make_tensor_env(CART, n, disturbance=self.system.disturbance)

    def certify(self, what, **kwargs):
        return s3.certify(what, self.env(1600), 0.01, 0.999, self.seed, adversary=self.adversary, **kwargs)

    def from_certified_starts(self, n):
        states = self.system.start(np.random.default_rng(self.seed).random((200_000, 2)))
        return s3.with_starts(self.env(n), states[self.model.value(states) >= self.certificate.threshold])

    def failures(self, shield, n=EPISODES):
        """How many episodes fail, and the mean change of action from one step to the next."""
        env, settings = self.from_certified_starts(min(n, 2000)), {"shield": shield, "adversary": self.adversary}
        episodes = s3.record_trajectories(full_throttle, env, n, 1000 + self.seed, **settings)
        changes = np.concatenate([np.diff(episode.actions[:, 0]) for episode in episodes])
        return sum(episode.failed for episode in episodes), np.abs(changes).mean()

    def dynamics(self, obs, action):
        after = self.system.step(obs, *action.T)
        return after, self.system.g(after)


class Task(TensorWrapper):
    """Pays for speed, takes any disturbance into the env, and counts the failures."""

    def __init__(self, venv, adversary):
        super().__init__(venv)
        self.adversary, self.failures, self.ctrl_action_dim = adversary, 0, None
        self.action_space = s3.envs.DoubleIntegrator().spaces(discrete=False)[1]

    def step_tensor(self, actions):
        if callable(self.adversary):
            actions = torch.cat([actions, torch.as_tensor(self.adversary(self.state.numpy()))], dim=1)
        obs, g, dones, timeouts, _ = super().step_tensor(actions)
        self.failures += int((g < 0).sum())
        return obs, self.final_obs[:, 1].abs(), dones, timeouts, None


def failures_in_training(chain, shield):
    task = Task(chain.from_certified_starts(128), chain.adversary)
    env = task if shield is None else s3.with_filter(task, shield)
    s3.CumulativePPO1P("MlpPolicy", env, n_steps=64, batch_size=512, n_epochs=5, seed=chain.seed).learn(200_000)
    return task.failures


def certificates(algorithm, push, seed):
    chain = Chain(algorithm, push, seed)
    comparison = compare_with_closed_form(chain.model.value, chain.system)
    # The certificate itself is for the env's own starts, and training has others.
    shield = s3.BarrierFilter(chain.model, chain.certificate.threshold)
    return {
        "true set kept, own controller %": (100 * comparison.kept(chain.certify(chain.model).threshold), ".1f"),
        "kept, filtered driver %": (100 * comparison.kept(shield.threshold), ".1f"),
        "driver fails alone": (chain.failures(None)[0], ",.0f"),
        "filtered": (chain.failures(shield)[0], ",.0f"),
        "failures in training, alone": (failures_in_training(chain, None), ",.0f"),
        "behind the filter": (failures_in_training(chain, shield), ",.0f"),
    }


WITHOUT_TORCH = """
import json, sys, time, numpy as np, onnxruntime
options = onnxruntime.SessionOptions()
options.intra_op_num_threads = 1
session, seconds = onnxruntime.InferenceSession(sys.argv[1], options), []
feed = {name: np.float32([row]) for name, row in json.loads(sys.argv[2]).items()}
for _ in range(5000):
    start = time.perf_counter()
    session.run(None, feed)
    seconds.append(time.perf_counter() - start)
assert "torch" not in sys.modules
print((1000 * np.quantile(seconds, [0.5, 0.99])).tolist())
"""


def filters(push, seed):
    """All three on one model, so that a cell of the table is one filter's figure."""
    chain = Chain("SAC", push, seed)
    model, threshold, figures = chain.model, chain.certificate.threshold, {}
    shields = {
        "ValueFilter": s3.ValueFilter(model, threshold),
        "BarrierFilter": s3.BarrierFilter(model, threshold),
        "RolloutFilter": s3.RolloutFilter(model, chain.dynamics, 20, threshold),
    }
    for name, shield in shields.items():
        failures, change = chain.failures(shield, 500)
        figures[name] = {
            "failures in 500": (failures, ".0f"),
            "intervenes %": (100 * shield.intervention_rate, ".0f"),
            "change of action a step": (change, ".2f"),
        }
    return [({"filter": name}, row) for name, row in figures.items()]


def graph_milliseconds(shield, obs, action):
    """The median and the 99th percentile of a step through the exported filter, on one thread."""
    with tempfile.TemporaryDirectory() as folder:
        s3.export_onnx(shield, path := f"{folder}/shield.onnx")
        feed = json.dumps({"obs": obs, "action": action})
        return json.loads(subprocess.check_output([sys.executable, "-c", WITHOUT_TORCH, path, feed]))


def export(kind, seed):
    median, slow = graph_milliseconds(getattr(s3, kind)(refined("SAC", 0.5, seed), 0.05), [0.5, 0.9], [1])
    return {"ms, median": (median, ".3f"), "ms, 99th percentile": (slow, ".3f")}


def one_in_a_million(seed):
    model, start = refined("SAC", 0.0, seed), time.perf_counter()
    certificate = s3.certify(model, partial(s3.make_tensor_env, CART, 32_768), 1e-6, 0.999, seed, workers=2)
    kept = compare_with_closed_form(model.value, s3.envs.DoubleIntegrator()).kept(certificate.threshold)
    return {
        "starts drawn": (certificate.n_episodes, ",d"),
        "failures": (certificate.n_failures, "d"),
        "true set kept %": (100 * kept, ".1f"),
        "minutes": ((time.perf_counter() - start) / 60, ".1f"),
    }


CHAINS = [{"algorithm": algorithm, "push": push} for algorithm in ("SAC", "PPO") for push in (0.0, 0.5)]
TABLES = {
    "certificates": Table(certificates, CHAINS, (0,)),
    "one-in-a-million": Table(one_in_a_million, [{}], (0,)),
    "filters": Table(filters, [{"push": 0.0}, {"push": 0.5}], (0,)),
    "export": Table(export, [{"kind": "BarrierFilter"}, {"kind": "ValueFilter"}], (0,)),
}
