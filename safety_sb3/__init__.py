"""Hamilton-Jacobi safety and reach-avoid reinforcement learning on Stable-Baselines3.

Names are imported on first use, so that importing the package does not import torch.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from safety_sb3 import envs as envs
from safety_sb3 import registry as _registry
from safety_sb3 import sdf as sdf
from safety_sb3._version import __version__ as __version__

if TYPE_CHECKING:
    from safety_sb3.a2c import *  # noqa: F403
    from safety_sb3.backups import *  # noqa: F403
    from safety_sb3.buffers_replay import *  # noqa: F403
    from safety_sb3.buffers_rollout import *  # noqa: F403
    from safety_sb3.buffers_tensor import *  # noqa: F403
    from safety_sb3.callbacks import *  # noqa: F403
    from safety_sb3.composition import *  # noqa: F403
    from safety_sb3.dqn import *  # noqa: F403
    from safety_sb3.engine.off_policy import *  # noqa: F403
    from safety_sb3.engine.on_policy import *  # noqa: F403
    from safety_sb3.engine.players import *  # noqa: F403
    from safety_sb3.engine.soap import *  # noqa: F403
    from safety_sb3.envs import *  # noqa: F403
    from safety_sb3.errors import *  # noqa: F403
    from safety_sb3.eval_callbacks import *  # noqa: F403
    from safety_sb3.experiments.curves import *  # noqa: F403
    from safety_sb3.experiments.reading import *  # noqa: F403
    from safety_sb3.experiments.recipe import *  # noqa: F403
    from safety_sb3.experiments.run import *  # noqa: F403
    from safety_sb3.experiments.sweeping import *  # noqa: F403
    from safety_sb3.experiments.training import *  # noqa: F403
    from safety_sb3.experiments.trials import *  # noqa: F403
    from safety_sb3.gamma_anneal import *  # noqa: F403
    from safety_sb3.hindsight import *  # noqa: F403
    from safety_sb3.leaderboard import *  # noqa: F403
    from safety_sb3.loading import *  # noqa: F403
    from safety_sb3.modes import *  # noqa: F403
    from safety_sb3.policies import *  # noqa: F403
    from safety_sb3.ppo_1p import *  # noqa: F403
    from safety_sb3.ppo_2p import *  # noqa: F403
    from safety_sb3.ppo_base import *  # noqa: F403
    from safety_sb3.reach_avoid_mixin import *  # noqa: F403
    from safety_sb3.registry import *  # noqa: F403
    from safety_sb3.sac_1p import *  # noqa: F403
    from safety_sb3.sac_2p import *  # noqa: F403
    from safety_sb3.sac_base import *  # noqa: F403
    from safety_sb3.shield.barrier import *  # noqa: F403
    from safety_sb3.shield.certificate import *  # noqa: F403
    from safety_sb3.shield.export import *  # noqa: F403
    from safety_sb3.shield.filter import *  # noqa: F403
    from safety_sb3.shield.rollout import *  # noqa: F403
    from safety_sb3.tensor_env import *  # noqa: F403
    from safety_sb3.two_stage import *  # noqa: F403
    from safety_sb3.verify.attack import *  # noqa: F403
    from safety_sb3.verify.certification import *  # noqa: F403
    from safety_sb3.verify.comparison import *  # noqa: F403
    from safety_sb3.verify.env_check import *  # noqa: F403
    from safety_sb3.verify.evaluation import *  # noqa: F403
    from safety_sb3.verify.fixed_starts import *  # noqa: F403
    from safety_sb3.verify.grid import *  # noqa: F403
    from safety_sb3.verify.oracle import *  # noqa: F403
    from safety_sb3.verify.plots import *  # noqa: F403
    from safety_sb3.verify.trajectories import *  # noqa: F403
    from safety_sb3.verify.trajectory_plots import *  # noqa: F403
    from safety_sb3.warm_starts import *  # noqa: F403
    from safety_sb3.wrappers import *  # noqa: F403

_EXPORTS = {
    "a2c": "AbstractA2C CumulativeA2C1P ReachAvoidA2C1P SafetyA2C1P",
    "backups": "AVOID CUMULATIVE MODES REACH_AVOID avoid_target cumulative_target reach_avoid_target target "
    "maximum minimum where",
    "buffers_replay": "ReachAvoidReplayBuffer TensorReplayBuffer",
    "buffers_rollout": "CumulativeRolloutBuffer ReachAvoidRolloutBuffer SafetyRolloutBuffer rollout_buffer_classes",
    "buffers_tensor": "TensorCumulativeRolloutBuffer TensorReachAvoidRolloutBuffer TensorSafetyRolloutBuffer",
    "callbacks": "StdCapCallback",
    "composition": "compose_stages",
    "dqn": "AbstractDQN CumulativeDQN1P ReachAvoidDQN1P SafetyDQN1P",
    "engine.off_policy": "OffPolicyLearner",
    "engine.on_policy": "OnPolicyLearner",
    "engine.players": "OnePlayer",
    "engine.soap": "Soap",
    "envs": "make_tensor_env",
    "errors": "CertificationError ContractError",
    "eval_callbacks": "SafeSuccessRateEvalCallback",
    "experiments.curves": "compare_runs plot_runs",
    "experiments.reading": "list_recipes load_recipe",
    "experiments.recipe": "Recipe",
    "experiments.run": "Run",
    "experiments.sweeping": "resume_sweep sweep",
    "experiments.training": "make_env make_learner resume train",
    "experiments.trials": "SweepResult Trial",
    "gamma_anneal": "GammaAnnealMixin GeometricGammaAnneal StepGammaAnneal make_default_gamma_schedule",
    "hindsight": "HindsightReplayBuffer",
    "leaderboard": "Leaderboard LeagueEvaluator",
    "loading": "load",
    "modes": "Mode",
    "policies": "TwoPlayerSACPolicy",
    "ppo_1p": "AbstractPPO1P CumulativePPO1P ReachAvoidPPO1P SafetyPPO1P",
    "ppo_2p": "AbstractPPO2P CumulativePPO2P ReachAvoidPPO2P SafetyPPO2P",
    "ppo_base": "AbstractPPO",
    "reach_avoid_mixin": "ReachAvoidMixin",
    "registry": "AlgorithmSpec CommandSpec EnvSpec LearnerSpec ModeSpec RecipeSpec get_learner get_mode hookimpl "
    "list_learners register_plugin unregister_plugin",
    "sac_1p": "AbstractSAC1P CumulativeSAC1P ReachAvoidSAC1P SafetySAC1P",
    "sac_2p": "AbstractSAC2P CumulativeSAC2P ReachAvoidSAC2P SafetySAC2P",
    "sac_base": "AbstractSAC",
    "shield.barrier": "BarrierFilter",
    "shield.certificate": "Certificate",
    "shield.export": "export_onnx",
    "shield.filter": "SafetyFilter ValueFilter",
    "shield.rollout": "RolloutFilter",
    "tensor_env": "TensorVecEnv TensorVecNormalize",
    "two_stage": "TwoStageController",
    "verify.attack": "AttackResult best_response_attack",
    "verify.certification": "certify",
    "verify.comparison": "Comparison compare",
    "verify.fixed_starts": "StartsReport evaluate_starts",
    "verify.grid": "Grid",
    "verify.oracle": "GridSolution solve_grid",
    "verify.plots": "plot_reliability plot_value",
    "verify.trajectories": "Trajectory record_trajectories",
    "verify.trajectory_plots": "animate_trajectories plot_trajectories",
    "verify.env_check": "check_env",
    "verify.evaluation": "EvaluationReport evaluate",
    "warm_starts": "freeze prime_normalizer unfreeze warm_start",
    "wrappers": "FixedDisturbance flatten_actions incremental_actions repeat_actions with_disturbance with_filter "
    "with_handover with_margins with_starts within_target",
}
_HOMES = {name: module for module, names in _EXPORTS.items() for name in names.split()}

if not TYPE_CHECKING:
    __all__ = sorted(_HOMES)

    def __getattr__(name: str) -> Any:
        if name in _HOMES:
            return getattr(import_module(f"{__name__}.{_HOMES[name]}"), name)
        if name in _EXPORTS or name == "testing":
            return import_module(f"{__name__}.{name}")
        if name[:1].isupper() and name.endswith(("1P", "2P")):
            if name in _registry.list_learners():
                return _registry.get_learner(name)
            raise AttributeError(f"No learner is named {name!r}. {_registry.REGISTRY.catalogue().why_not(name)}")
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")

    def __dir__() -> list[str]:
        return sorted({*_HOMES, *_registry.list_learners(), "__version__", "envs", "sdf", "testing"})


# Last, since plugins import this package. It registers their envs, and ours, with Gymnasium.
_registry.REGISTRY.catalogue()
