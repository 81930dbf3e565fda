"""What names for the margins bring to learning alone, before any refinement."""

import time
from dataclasses import dataclass

import safety_sb3 as s3
from safety_sb3._arrays import like, namespace
from safety_sb3.envs import DoubleIntegrator, System
from tests.benchmarks.models import STEPS
from tests.benchmarks.table import Table


@dataclass(frozen=True)
class TenCarts(System):
    """Ten carts with a control and two walls each. The target is for all to be slow and clear of their walls."""

    named: bool
    disturbance: float = 0.0
    state_dim = obs_dim = 20
    control_bound, cart = (1,) * 10, DoubleIntegrator()

    @property
    def margin_names(self):
        return tuple(f"{side} wall {i}" for side in ("left", "right") for i in range(10)) if self.named else ()

    def _carts(self, state):
        return state.reshape(*state.shape[:-1], 10, 2)

    def start(self, uniform):
        return (2 * uniform - 1) * like([0.85, 0.8] * 10, uniform)

    def step(self, state, control):
        return self.cart.step(self._carts(state), control).reshape(state.shape)

    def margins(self, state):
        return namespace(state).concatenate([1 + state[..., ::2], 1 - state[..., ::2]], -1)

    def g(self, state):
        return namespace(state).amin(self.margins(state), -1)

    def l(self, state):  # noqa: E743
        return namespace(state).amin(like([0.7, 0.4] * 10, state) - abs(state), -1)


def measure(mode, algorithm, margins, seed):
    system, start = TenCarts(margins == "named"), time.process_time()
    model = s3.get_learner(f"{mode}{algorithm}1P")("MlpPolicy", system.as_tensor_env(64, "cpu", 100), seed=seed)
    model.learn(STEPS[algorithm])
    seconds, report = time.process_time() - start, s3.evaluate(model, system.as_tensor_env(1000, "cpu", 200), 4000, 1)
    return {
        "won %": (100 * report.success_rate, ".1f"),
        "called safe %": (100 * report.n_certified / report.n_episodes, ".1f"),
        "false safe %": (100 * report.false_safe_rate, ".1f"),
        "CPU seconds": (seconds, ".0f"),
    }


ROWS = [
    {"mode": mode, "algorithm": algorithm, "margins": margins}
    for mode in ("Safety", "ReachAvoid")
    for algorithm in ("PPO", "SAC")
    for margins in ("minimum", "named")
]
TABLES = {"named-margins": Table(measure, ROWS, (0,))}
