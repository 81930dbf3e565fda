"""Evaluation during training."""

import copy
from os import PathLike
from pathlib import Path
from typing import Any

from stable_baselines3.common.callbacks import BaseCallback

from safety_sb3 import backups
from safety_sb3.errors import ContractError
from safety_sb3.stepping.batching import AnyEnv, as_batch
from safety_sb3.verify.evaluation import EvaluationReport, evaluate


class SafeSuccessRateEvalCallback(BaseCallback):
    """Runs `evaluate` as training goes, logs it under `eval/`, and keeps the best model by success rate.

    SB3's `EvalCallback` ranks by the sum of rewards, which for margins puts a long crash above a short safe run. Here
    a tie in success rate goes to the safer model, and then to the later one, whose value has had longer to settle.
    For a Cumulative learner it goes to the higher return.

    Args:
        eval_env: An env of any kind, or its id, that is not the training env.
        n_rollouts: The number of episodes in an evaluation.
        eval_freq: The env steps between evaluations, summed over all training envs. 0 turns them off.
        reach_avoid: Whether success means reaching the target (True) or staying safe (False). By default the
            learner's mode decides.
        max_ep_steps: Ends episodes earlier than the env would.
        deterministic: Whether to play the most likely action.
        verbose: 1 prints each report.
        best_model_save_path: A folder in which to write `best_model.zip`.
        seed: Gives every evaluation the same starts, and leaves training's random numbers alone. With None, the
            starts differ each time.
        adversary: On a game, who plays the disturbance, as in `evaluate`. By default the model's own, which improves
            as training goes and so flatters early models; a fixed one ranks them more fairly.
        early_end: As in `evaluate`.

    Attributes:
        last_report: The latest `EvaluationReport`, or None.
        best_report: The best one, or None.
        best_parameters: The weights that earned it, for `model.set_parameters`.
    """

    model: Any

    def __init__(
        self,
        eval_env: AnyEnv,
        n_rollouts: int = 100,
        eval_freq: int = 10_000,
        reach_avoid: bool | None = None,
        max_ep_steps: int | None = None,
        deterministic: bool = True,
        verbose: int = 0,
        *,
        best_model_save_path: str | PathLike[str] | None = None,
        seed: int | None = 0,
        adversary: Any = "auto",
        early_end: str | None = None,
    ) -> None:
        super().__init__(verbose)
        if n_rollouts < 1:
            raise ContractError(f"n_rollouts={n_rollouts} evaluates nothing. Pass 1 or more.")
        self.eval_env = eval_env if isinstance(eval_env, str) else as_batch(eval_env, monitor_wrapper=False)
        self.n_rollouts, self.eval_freq, self.reach_avoid = n_rollouts, eval_freq, reach_avoid
        self.max_ep_steps, self.deterministic, self.seed = max_ep_steps, deterministic, seed
        self.best_model_save_path, self.adversary, self.early_end = best_model_save_path, adversary, early_end
        self.last_report: EvaluationReport | None = None
        self.best_report: EvaluationReport | None = None
        self.best_parameters: dict[str, Any] | None = None

    def _on_step(self) -> bool:
        before = self.num_timesteps - self.model.n_envs
        if self.eval_freq > 0 and self.num_timesteps // self.eval_freq > before // self.eval_freq:
            self.last_report = report = evaluate(
                self.model,
                self.eval_env,
                self.n_rollouts,
                self.seed,
                adversary=self.adversary,
                deterministic=self.deterministic,
                max_ep_steps=self.max_ep_steps,
                early_end=self.early_end,
                mode=None if self.reach_avoid is None else backups.REACH_AVOID if self.reach_avoid else backups.AVOID,
            )
            self._log(report)
            if self.best_report is None or rank_of(self.model, report) >= rank_of(self.model, self.best_report):
                self.best_report, self.best_parameters = report, copy.deepcopy(self.model.get_parameters())
                if self.best_model_save_path is not None:
                    self.model.save(Path(self.best_model_save_path) / "best_model.zip")
        return True

    def _log(self, report: EvaluationReport) -> None:
        log_report(self.model, report)
        self.logger.record("train/gamma", self.model.gamma)
        self.logger.record("time/total_timesteps", self.num_timesteps, exclude="tensorboard")
        self.logger.dump(self.num_timesteps)
        if self.verbose >= 1:
            print(f"After {self.num_timesteps} steps: {report}")


def return_of(model: Any, report: EvaluationReport) -> float:
    """The mean sum of what the learner takes as its reward."""
    is_task = getattr(model, "learns_task", False) and report.task_return is not None
    return report.task_return if is_task else report.mean_return  # type: ignore[return-value]


def rank_of(model: Any, report: EvaluationReport) -> tuple[float, float]:
    """Higher for the better of two evaluations."""
    return report.success_rate, report.safe_rate if model.learning_mode.is_margin else return_of(model, report)


def log_report(model: Any, report: EvaluationReport) -> None:
    """Record a report in the model's logger."""
    for name in ("safe", "success", "false_safe"):
        low, high = getattr(report, f"{name}_interval")
        for suffix, figure in (("", getattr(report, f"{name}_rate")), ("_low", low), ("_high", high)):
            model.logger.record(f"eval/{name}_rate{suffix}", figure)
    model.logger.record("eval/lowest_margin", report.lowest_margin)
    model.logger.record("eval/mean_ep_length", report.mean_length)
    model.logger.record("eval/mean_reward", return_of(model, report))
