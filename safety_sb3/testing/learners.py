"""What every learner must be able to do."""

import io
from copy import deepcopy
from typing import Any

import numpy as np
from gymnasium import spaces

from safety_sb3.engine.keywords import keywords_of
from safety_sb3.engine.off_policy import OffPolicyLearner
from safety_sb3.errors import ContractError
from safety_sb3.loading import load
from safety_sb3.registry import get_learner, get_mode
from safety_sb3.testing import problem
from safety_sb3.testing.operators import check_mode
from safety_sb3.testing.problem import OBSERVATIONS, GraphEnv, require
from safety_sb3.verify.evaluation import evaluate

_GAMMA = 0.6
# Many small updates and a quick target network suit so small a problem.
_OFF_POLICY = {"batch_size": 64, "learning_starts": 1000, "train_freq": 1, "tau": 0.3, "target_update_interval": 1}
# A prior would keep the policy noisy, and its value below the optimal one.
_ON_POLICY = {"n_steps": 8, "prior_coef": 0.0}


def check_learner(learner: str | type, steps: int | None = None, seed: int = 0, **settings: Any) -> None:
    """Check a learner's mode, and then train it for a few seconds on a graph of nine states.

    Its values must come near the fixed point of its own backup, also where that takes bootstrapping through a time
    limit, and it must choose the better edge at each fork. (One without a critic must only choose well.) It
    must save and load without pickle, with the same values and actions, and then learn and be evaluated on a NumPy env.

    Args:
        learner: A registered learner, or its name.
        steps: The env steps to train for; by default 6,000 off-policy, 10,000 on-policy and 25,000 without a critic.
        seed: Seeds the learner.
        settings: Constructor keywords, in place of the algorithm's margin defaults. Those are used in every mode.
    """
    cls: Any = get_learner(learner) if isinstance(learner, str) else learner
    check_mode(cls.mode, seed)
    is_off_policy = issubclass(cls, OffPolicyLearner)
    env, defaults = _env_and_defaults(cls, _OFF_POLICY if is_off_policy else _ON_POLICY)
    fixed = {"gamma": _GAMMA, "gamma_anneal": False, "failure_penalty": 0, "seed": seed, "device": "cpu"}
    steps = steps or (6000 if is_off_policy else 10_000 if cls.has_critic else 25_000)
    model = cls("MlpPolicy", env, **defaults | fixed | {"schedule_steps": steps} | settings)
    actor = model._players[0].actor
    first_weights = deepcopy(actor.state_dict())
    model.learn(steps // 2)
    if actor is not model.policy:
        # Guided by an untrained critic, an actor can saturate its tanh on the wrong side and never return.
        actor.load_state_dict(first_weights)
    model.learn(steps - steps // 2, reset_num_timesteps=False)
    _check_solution(model)
    _check_round_trip(model, env)


def _env_and_defaults(cls: Any, small: dict[str, Any]) -> tuple[GraphEnv, dict[str, Any]]:
    signals = get_mode(cls.mode).signals
    try:
        probe = cls("MlpPolicy", env := GraphEnv(spaces.Box(-1, 1, (cls.n_players,)), signals), _init_setup_model=False)
    except ContractError:
        # It takes no Box. If that was not the reason, it raises again.
        choices = spaces.Discrete(2) if cls.n_players == 1 else spaces.MultiDiscrete([2, 2])
        probe = cls("MlpPolicy", env := GraphEnv(choices, signals), _init_setup_model=False)
    defaults = probe.margin_defaults(env, small | {"policy_kwargs": {}}) | small
    if not isinstance(env.action_space, spaces.Box):
        # DQN and its kin count this in env steps, and the others in updates.
        defaults["target_update_interval"] = env.num_envs
    return env, {name: value for name, value in defaults.items() if name in keywords_of(cls)}


def _values(model: Any) -> np.ndarray:
    return model.value(OBSERVATIONS) if model.has_critic else model.value_from(OBSERVATIONS, model.network_value)


def _check_solution(model: Any) -> None:
    name, q = type(model).__name__, problem.action_values(model.learning_mode, _GAMMA)
    truth, values = q.max(axis=1), _values(model)
    if not model.has_critic:
        require(np.isnan(values), f"{name} has no critic, but gives the values {values.round(2)}. Give NaN.")
    for states, fault in [
        (problem.SLIDE[-1:], "misjudges the state just before a failure"),
        (problem.SLIDE[:-1], "does not bootstrap through time limits"),
        ([*problem.FORKS, problem.TARGET, problem.LOOP], "does not solve the graph"),
    ] * model.has_critic:
        require(
            np.abs(values - truth)[states] <= 0.12 * np.ptp(truth),
            f"{name} {fault}: it learned {values[states].round(2)}, where its backup gives {truth[states].round(2)}.",
        )
    taken = problem.edge_taken(model.predict(OBSERVATIONS[problem.FORKS], deterministic=True)[0])
    require(q[problem.FORKS, taken] == truth[problem.FORKS], f"{name} takes the worse edge at a fork.")


def _check_round_trip(model: Any, env: GraphEnv) -> None:
    name, file = type(model).__name__, io.BytesIO()
    model.save(file)
    loaded = load(file, device="cpu")
    require(type(loaded) is type(model), f"{name} loads as {type(loaded).__name__}.")
    require(np.array_equal(_values(loaded), _values(model), equal_nan=True), f"{name} has other values after loading.")
    actions, expected = (each.predict(OBSERVATIONS, deterministic=True)[0] for each in (loaded, model))
    require(actions == expected, f"{name} takes other actions after loading.")
    # The NumPy view carries no signal but l_x.
    view = env.as_numpy() if set(model.learning_mode.signals) <= {"l_x"} else env
    loaded.set_env(view)
    loaded.learn(256, reset_num_timesteps=False)
    require(loaded._n_updates > model._n_updates, f"{name} makes no update after loading.")
    require(np.isfinite(evaluate(loaded, view, 16, seed=0).mean_return), f"{name} cannot be evaluated.")
