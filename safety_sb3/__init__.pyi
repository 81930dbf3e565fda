# The list of exports. lazy_loader reads it, and so do type checkers.

from . import envs as envs, sdf as sdf, testing as testing
from ._version import __version__ as __version__
from .a2c import (
    AbstractA2C as AbstractA2C,
    CumulativeA2C1P as CumulativeA2C1P,
    ReachAvoidA2C1P as ReachAvoidA2C1P,
    SafetyA2C1P as SafetyA2C1P,
)
from .backups import (
    AVOID as AVOID,
    CUMULATIVE as CUMULATIVE,
    MODES as MODES,
    REACH_AVOID as REACH_AVOID,
    avoid_target as avoid_target,
    cumulative_target as cumulative_target,
    maximum as maximum,
    minimum as minimum,
    reach_avoid_target as reach_avoid_target,
    target as target,
    where as where,
)
from .buffers_replay import ReachAvoidReplayBuffer as ReachAvoidReplayBuffer, TensorReplayBuffer as TensorReplayBuffer
from .buffers_rollout import (
    CumulativeRolloutBuffer as CumulativeRolloutBuffer,
    ReachAvoidRolloutBuffer as ReachAvoidRolloutBuffer,
    SafetyRolloutBuffer as SafetyRolloutBuffer,
    rollout_buffer_classes as rollout_buffer_classes,
)
from .buffers_tensor import (
    TensorCumulativeRolloutBuffer as TensorCumulativeRolloutBuffer,
    TensorReachAvoidRolloutBuffer as TensorReachAvoidRolloutBuffer,
    TensorSafetyRolloutBuffer as TensorSafetyRolloutBuffer,
)
from .callbacks import StdCapCallback as StdCapCallback
from .controller import Controller as Controller
from .diagnosis import Finding as Finding, diagnose as diagnose
from .dqn import (
    AbstractDQN as AbstractDQN,
    CumulativeDQN1P as CumulativeDQN1P,
    ReachAvoidDQN1P as ReachAvoidDQN1P,
    SafetyDQN1P as SafetyDQN1P,
)
from .dynamics import Dynamics as Dynamics, as_dynamics as as_dynamics
from .engine.off_policy import OffPolicyLearner as OffPolicyLearner
from .engine.on_policy import OnPolicyLearner as OnPolicyLearner
from .engine.players import OnePlayer as OnePlayer, PairOfPlayers as PairOfPlayers
from .envs import make_tensor_env as make_tensor_env
from .errors import CertificationError as CertificationError, ContractError as ContractError
from .eval_callbacks import SafeSuccessRateEvalCallback as SafeSuccessRateEvalCallback
from .experiments.certified import load_filter as load_filter
from .experiments.curves import compare_runs as compare_runs, plot_runs as plot_runs
from .experiments.reading import list_recipes as list_recipes, load_recipe as load_recipe
from .experiments.recipe import Recipe as Recipe
from .experiments.run import Run as Run
from .experiments.sweeping import resume_sweep as resume_sweep, sweep as sweep
from .experiments.training import make_env as make_env, make_learner as make_learner, resume as resume, train as train
from .experiments.trials import SweepResult as SweepResult, Trial as Trial
from .files.atomic import write_atomically as write_atomically
from .gamma_anneal import (
    GammaAnnealMixin as GammaAnnealMixin,
    GeometricGammaAnneal as GeometricGammaAnneal,
    StepGammaAnneal as StepGammaAnneal,
    make_default_gamma_schedule as make_default_gamma_schedule,
)
from .handover import compose_stages as compose_stages
from .hindsight import HindsightReplayBuffer as HindsightReplayBuffer
from .leaderboard import Leaderboard as Leaderboard, LeagueEvaluator as LeagueEvaluator
from .loading import load as load
from .modes import Mode as Mode
from .policies import TwoPlayerSACPolicy as TwoPlayerSACPolicy
from .ppo_1p import (
    AbstractPPO1P as AbstractPPO1P,
    CumulativePPO1P as CumulativePPO1P,
    ReachAvoidPPO1P as ReachAvoidPPO1P,
    SafetyPPO1P as SafetyPPO1P,
)
from .ppo_2p import (
    AbstractPPO2P as AbstractPPO2P,
    CumulativePPO2P as CumulativePPO2P,
    ReachAvoidPPO2P as ReachAvoidPPO2P,
    SafetyPPO2P as SafetyPPO2P,
)
from .ppo_base import AbstractPPO as AbstractPPO
from .protection.protecting import protect as protect
from .reach_avoid_mixin import ReachAvoidMixin as ReachAvoidMixin
from .refinement.refining import refine as refine
from .refinement.report import RefinementReport as RefinementReport
from .registry import (
    AlgorithmSpec as AlgorithmSpec,
    ClassSpec as ClassSpec,
    CommandSpec as CommandSpec,
    EnvSpec as EnvSpec,
    LearnerSpec as LearnerSpec,
    ModeSpec as ModeSpec,
    RecipeSpec as RecipeSpec,
    get_learner as get_learner,
    get_mode as get_mode,
    hookimpl as hookimpl,
    list_learners as list_learners,
    register_plugin as register_plugin,
    unregister_plugin as unregister_plugin,
)
from .regression import Regression as Regression
from .sac_1p import (
    AbstractSAC1P as AbstractSAC1P,
    CumulativeSAC1P as CumulativeSAC1P,
    ReachAvoidSAC1P as ReachAvoidSAC1P,
    SafetySAC1P as SafetySAC1P,
)
from .sac_2p import (
    AbstractSAC2P as AbstractSAC2P,
    CumulativeSAC2P as CumulativeSAC2P,
    ReachAvoidSAC2P as ReachAvoidSAC2P,
    SafetySAC2P as SafetySAC2P,
)
from .sac_base import AbstractSAC as AbstractSAC
from .shield.barrier import BarrierFilter as BarrierFilter
from .shield.certificate import Certificate as Certificate
from .shield.combination import combine as combine
from .shield.decision import Case as Case, Decision as Decision, FilterState as FilterState
from .shield.export import export_onnx as export_onnx
from .shield.exported import ExportedFilter as ExportedFilter
from .shield.filter import SafetyFilter as SafetyFilter, ValueFilter as ValueFilter
from .shield.report import ProtectionReport as ProtectionReport
from .shield.review import Review as Review, review as review
from .shield.rollout import RolloutFilter as RolloutFilter
from .stepping.batching import action_masks as action_masks
from .tensor_env import TensorVecEnv as TensorVecEnv, TensorVecNormalize as TensorVecNormalize
from .transitions import TransitionBatch as TransitionBatch, Transitions as Transitions
from .two_stage import TwoStageController as TwoStageController
from .updates.soap import Soap as Soap
from .verify.attack import AttackResult as AttackResult, best_response_attack as best_response_attack
from .verify.certification import certify as certify
from .verify.comparison import Comparison as Comparison, compare as compare
from .verify.env_check import check_env as check_env
from .verify.episode_plot import plot_episode as plot_episode
from .verify.evaluation import evaluate as evaluate
from .verify.fixed_starts import StartsReport as StartsReport, evaluate_starts as evaluate_starts
from .verify.grid import Grid as Grid
from .verify.oracle import GridSolution as GridSolution, solve_grid as solve_grid
from .verify.plots import plot_reliability as plot_reliability, plot_value as plot_value
from .verify.report import EvaluationReport as EvaluationReport
from .verify.trajectories import Trajectory as Trajectory, record_trajectories as record_trajectories
from .verify.trajectory_plots import (
    animate_trajectories as animate_trajectories,
    plot_trajectories as plot_trajectories,
)
from .warm_starts import (
    freeze as freeze,
    prime_normalizer as prime_normalizer,
    unfreeze as unfreeze,
    warm_start as warm_start,
)
from .wrappers import (
    FixedDisturbance as FixedDisturbance,
    flatten_actions as flatten_actions,
    incremental_actions as incremental_actions,
    repeat_actions as repeat_actions,
    with_delay as with_delay,
    with_disturbance as with_disturbance,
    with_filter as with_filter,
    with_handover as with_handover,
    with_margins as with_margins,
    with_noise as with_noise,
    with_starts as with_starts,
    within_target as within_target,
)
