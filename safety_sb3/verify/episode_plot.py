"""One episode against time."""

from functools import partial
from operator import itemgetter

import numpy as np
import torch as th
from matplotlib.figure import Figure

from safety_sb3._observations import map_parts
from safety_sb3.controller import Controller
from safety_sb3.errors import ContractError
from safety_sb3.questions import answer, as_tensors, values
from safety_sb3.shield.filter import SafetyFilter
from safety_sb3.verify.trajectories import Trajectory

_MOST_CONTROLS = 6
_PROPOSED, _TAKEN, _FILTERED, _VALUE, _CRASH = "#969696", "#252525", "#ff7f00", "#2166ac", "#d7191c"


def _states(model: Controller, trajectory: Trajectory) -> th.Tensor | None:
    """What a model with memory held at each observation."""
    if (memory := model.traits.memory) is None:
        return None
    states = [th.zeros(1, memory.size)]
    for time, action in enumerate(trajectory.actions):
        window, _ = as_tensors(model, map_parts(itemgetter(time), trajectory.observations), states[-1])
        states.append(memory.after(window, th.tensor(action[None], device=model.device)).cpu())
    return th.cat(states)


def plot_episode(trajectory: Trajectory, shield: SafetyFilter | None = None) -> Figure:
    """Draw the margin of one episode, and for each control what was proposed and what was taken.

    Steps on which the filter intervened are shaded. Of more than six controls, those that it changed most are shown.

    Args:
        trajectory: One of the episodes that `record_trajectories` returned.
        shield: The filter that it was played behind, to draw its value and its threshold too.
    """
    if not isinstance(trajectory, Trajectory):
        raise ContractError(f"plot_episode draws one Trajectory, not a {type(trajectory).__name__}. Pass episodes[0].")
    proposals = trajectory.actions if trajectory.proposals is None else trajectory.proposals
    taken, edges = trajectory.actions[:, : proposals.shape[1]], np.arange(len(trajectory.g) + 1)
    shown = np.sort(np.argsort(-np.nansum(np.abs(taken - proposals), 0), kind="stable")[:_MOST_CONTROLS])
    figure = Figure(figsize=(8, 2.6 + 1.4 * len(shown)), layout="constrained")
    top, *others = figure.subplots(1 + len(shown), sharex=True, height_ratios=[1.6] + [1] * len(shown))
    top.plot(edges[1:], trajectory.g, color=_TAKEN, label="margin g")
    top.axhline(0, color=_CRASH, linewidth=0.8, label="failure")
    if shield is not None:
        model = shield.controller
        said = answer(model, trajectory.observations, partial(values, model), _states(model, trajectory))
        top.plot(edges, said, color=_VALUE, label="value")
        top.axhline(shield.threshold, color=_VALUE, linestyle=":", linewidth=1, label="threshold")
    for ax, i in zip(others, shown, strict=True):
        ax.stairs(proposals[:, i], edges, baseline=None, color=_PROPOSED, linestyle="--", label="proposed")
        ax.stairs(taken[:, i], edges, baseline=None, color=_TAKEN, label="taken")
        ax.set_ylabel(f"control {i}")
    for ax in (top, *others) if trajectory.intervened.any() else ():
        band = {"transform": ax.get_xaxis_transform(), "color": _FILTERED, "alpha": 0.15, "linewidth": 0}
        ax.stairs(trajectory.intervened, edges, fill=True, label="filter intervenes" if ax is top else None, **band)
    top.set(ylabel="margin", ylim=(min(top.get_ylim()[0], -0.08 * top.get_ylim()[1]), None))
    others[-1].set(xlabel="step", xlim=(0, edges[-1]))
    handles = [handle for ax in (top, others[0]) for handle in ax.get_legend_handles_labels()[0]]
    figure.legend(handles=handles, loc="outside upper center", ncols=4, frameon=False)
    return figure
