"""Run an env briefly, and say what would make a learned safe set wrong."""

import warnings
from collections.abc import Iterator

import numpy as np
import torch as th
from gymnasium import spaces
from stable_baselines3.common.preprocessing import is_image_space
from stable_baselines3.common.vec_env import VecEnv

from safety_sb3 import backups
from safety_sb3._observations import Obs, parts
from safety_sb3.errors import ContractError, require_counts
from safety_sb3.modes import Mode
from safety_sb3.registry import get_mode
from safety_sb3.stepping import game
from safety_sb3.stepping.arena import arena
from safety_sb3.stepping.batching import AnyEnv, action_masks, has_attribute
from safety_sb3.stepping.ports import Port, open_port
from safety_sb3.stepping.reward_wrappers import refuse_reward_wrappers, refuse_unsaved_statistics

_FEWEST = 300
"""The steps that each env takes by default, however many envs there are."""


def check_env(env: AnyEnv, mode: str = backups.AVOID, *, steps: int | None = None, seed: int = 0) -> list[str]:
    """Play random actions in an env, and explain any mistakes in it.

    It raises a `ContractError` if a learner would refuse the env, or could learn nothing from it. It warns of likely
    mistakes. A brief run cannot show that the margins mean what you intend.

    Args:
        env: An env of any kind, or its id. Its episodes are restarted.
        mode: The mode that it is meant for.
        steps: The steps that each env takes; by default 5,000 over all envs, and at least 300 each.
        seed: Seeds the env and the actions.

    Returns:
        The warnings' texts; an empty list if nothing was found.
    """
    require_counts(steps=steps)
    judge = get_mode(mode)
    if judge.is_margin and isinstance(env, VecEnv):
        # Before the arena, which switches VecNormalize's rewards off.
        refuse_reward_wrappers(env)
    with arena(env, 1, None, seed) as batch:
        if (dim := game.declared_control_dim(batch)) is not None:
            game.split(batch.action_space, dim)
        if judge.is_margin:
            refuse_unsaved_statistics(batch)
        run = _Run(open_port(batch, judge), steps or max(_FEWEST, 5000 // batch.num_envs))
    findings = [*_observation_findings(run), *_ending_findings(run)]
    if judge.is_margin:
        findings += [*_safety_findings(run), *_target_findings(run, judge)]
    for finding in findings:
        warnings.warn(finding, stacklevel=2)
    return findings


class _Run:
    """Random play, as columns of shape `(steps, n_envs)`."""

    def __init__(self, port: Port, n_steps: int) -> None:
        self.outside: dict[str, str] = {}
        self._spaces = parts(port.env.observation_space)
        self.ranges: dict[str, tuple[np.ndarray, np.ndarray]] = {}
        self._note_bounds(port.reset())
        rows, stale, hold = [], 0, 0
        is_masked = not port.units.is_box and has_attribute(port.env, "action_masks")
        for _ in range(n_steps):
            # Actions that are held for a while go further than fresh ones at every step.
            if hold == 0 or is_masked:
                actions, hold = _random_actions(port, is_masked), int(np.random.choice([1, 3, 10, 30]))
            step, hold = port.step(actions), hold - 1
            self._note_bounds(step.next_obs)
            stale += int((step.dones & ~step.lost & _same_rows(step.obs, step.next_obs)).sum())
            rows.append([step.g, step.dones, step.timeouts, step.lost, *step.signals.values()])
        self.g, self.dones, self.timeouts, self.lost, *signals = map(np.stack, zip(*rows, strict=True))
        self.signals, self.stale = dict(zip(step.signals, signals, strict=True)), stale
        offers = "margins" in step.infos[0] or isinstance(getattr(port.env, "margins", None), th.Tensor)
        self.has_unnamed_margins = offers and not (port.margin_names or has_attribute(port.env, "margin_names"))
        self.first = np.vstack([np.ones_like(self.dones[:1]), self.dones[:-1]])

    def _note_bounds(self, obs: Obs) -> None:
        for key, space in self._spaces.items():
            if not isinstance(space, spaces.Box):
                continue
            values = parts(obs)[key].cpu().numpy()
            if not (inside := np.isclose(values, values.clip(space.low, space.high), 1e-4)).all():
                self.outside.setdefault(key, f"{values[~inside][0]:.4g}, which is outside {space}")
            if not is_image_space(space):
                low, high = self.ranges.get(key, (values[0], values[0]))
                self.ranges[key] = np.minimum(low, values.min(0)), np.maximum(high, values.max(0))


def _random_actions(port: Port, is_masked: bool) -> th.Tensor:
    if not is_masked:
        return port.units.from_unit(port.units.uniform(port.n_envs))
    # The env's masks have a group of entries for each choice.
    return th.stack([(th.rand(group.shape) + group.cpu()).argmax(dim=1) for group in action_masks(port.env)], dim=1)


def _same_rows(a: Obs, b: Obs) -> np.ndarray:
    equal = [(part == parts(b)[key]).reshape(len(part), -1).all(1) for key, part in parts(a).items()]
    return th.stack(equal).all(0).cpu().numpy()


def _observation_findings(run: _Run) -> Iterator[str]:
    for key, what in run.outside.items():
        name = f"observation[{key!r}]" if key else "An observation"
        yield f"{name} held {what}. Check its units, or widen the space."
    # An entry may be drawn once an episode, like a goal.
    for key, (low, high) in run.ranges.items() if run.dones.sum() >= 5 else ():
        if len(fixed := np.flatnonzero(high - low <= 1e-6 * np.abs(high))):
            name = f"observation[{key!r}]" if key else "the observation"
            yield (
                f"The entries {fixed[:10].tolist()} of {name} never varied, so a model cannot learn what they mean, "
                "and one that standardises its observations ignores them. Vary them in training, or leave them out."
            )
    if run.stale >= 5 and run.stale == run.dones.sum():
        yield (
            f"All {run.stale} final observations equal those after the reset, so a time limit would bootstrap from a "
            "fresh start. Copy the final observation before the env resets."
        )


def _ending_findings(run: _Run) -> Iterator[str]:
    if not run.dones.any():
        yield (
            f"No episode ended in {len(run.g)} steps, so few starts would be seen. Give the env a time limit, or pass "
            "more steps if it has a longer one."
        )
    if (run.timeouts & run.lost).any():
        yield (
            "Episodes time out without a final observation, so those steps cannot be learned from exactly. Set "
            "final_obs on a tensor env, or info['terminal_observation'] on a VecEnv."
        )


def _safety_findings(run: _Run) -> Iterator[str]:
    g, starts = run.g, run.g[run.first]
    if (g < 0).all() or (len(starts) >= 5 and (starts < 0).all()):
        raise ContractError(
            f"Every episode has failed by its first step (g is at most {starts.max():.4g} there). The starts have "
            "already failed, or g has the wrong sign: it must be >= 0 where the state is safe."
        )
    if run.has_unnamed_margins:
        yield (
            "The env gives margins but no margin_names, so only their minimum would be learned. Set the attribute "
            "margin_names to a tuple with a name for each."
        )
    if g.min() >= 0:
        yield (
            f"g never went negative in {g.size:,} random steps (its lowest was {g.min():.4g}), so every state would be "
            "valued safe. Check that it is a signed margin, not a flag or a clipped distance, and start nearer "
            "to failure."
        )
    # A start has failed if its first margin is further below zero than two of any other steps could have moved it.
    stride = np.abs(np.diff(g, axis=0))[~run.first[1:]].max(initial=0)
    if (starts < -2 * stride).any() or np.mean(starts < 0) > 0.25:
        yield (
            f"{np.mean(starts < 0):.1%} of the episodes fail at their first step, with g as low as {starts.min():.4g}, "
            "so some starts seem to have already failed. They lower every rate: draw starts with g >= 0."
        )
    unexplained = run.dones & ~run.timeouts & (g >= 0)
    if unexplained.any():
        yield (
            f"{unexplained.sum()} of {run.dones.sum()} episodes terminated with g >= 0, such as "
            f"{g[unexplained][0]:.4g}. A learner values each as safe for ever, and certify refuses until "
            "early_end='safe' or 'failure' says what it is. If it is a failure, make g negative there, so that it is "
            "learned; if it is a time limit, report it as truncated; at a target, let the episode run on."
        )


def _target_findings(run: _Run, mode: Mode) -> Iterator[str]:
    if mode.arrived is None:
        return
    arrived = mode.arrived(**run.signals)
    ranges = ", ".join(f"{name} from {x.min():.4g} to {x.max():.4g}" for name, x in run.signals.items())
    constant = [name for name, column in run.signals.items() if np.ptp(column) == 0]
    if arrived.all():
        raise ContractError(
            f"Every state was inside the target ({'constant ' * bool(constant)}{ranges}), so reach-avoid would ask "
            "nothing. Make l negative outside the target."
        )
    if constant:
        yield f"{constant[0]} is constant ({ranges}), so nothing leads to the target. Make it a signed distance."
    elif not arrived.any():
        yield (
            f"The target was never reached ({ranges}), and no state is valued >= 0 until it is. Check the sign of l, "
            "and let some episodes start near the target."
        )
