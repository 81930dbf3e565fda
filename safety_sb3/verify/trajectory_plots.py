"""Pictures of episodes, still and moving."""

import os
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from matplotlib.animation import FuncAnimation, PillowWriter
from matplotlib.axes import Axes
from matplotlib.collections import LineCollection
from matplotlib.figure import Figure
from matplotlib.lines import Line2D

from safety_sb3.errors import ContractError, require_counts
from safety_sb3.verify.plots import add_legend, canvas
from safety_sb3.verify.trajectories import Trajectory

Project = Sequence[int] | Callable[[Any], np.ndarray]
_FREE, _FILTERED, _CRASH = "#252525", "#ff7f00", "#d7191c"


class _Scene:
    """The artists of some episodes, which can be shown up to any step."""

    def __init__(self, trajectories: Sequence[Trajectory], project: Project, ax: Axes) -> None:
        if not trajectories:
            raise ContractError("There are no trajectories to draw. Pass what record_trajectories returned.")
        self._episodes = [(_points(episode.observations, project), episode) for episode in trajectories]
        self.length = max(len(episode.g) for episode in trajectories)
        self._lines = ax.add_collection(LineCollection([], linewidths=1.3), autolim=False)
        starts = np.array([points[0] for points, _ in self._episodes])
        handles: list[Any] = [
            *ax.plot(*starts.T, "o", color=_FREE, markerfacecolor="white", markersize=5, label="start")
        ]
        (self._heads,) = ax.plot([], [], "o", color=_FREE, markersize=3.5)
        (self._crashes,) = ax.plot([], [], "X", color=_CRASH, markeredgecolor="white", markersize=10, label="failure")
        handles.append(Line2D([], [], color=_FREE, label="driver acts"))
        if any(episode.intervened.any() for episode in trajectories):
            handles.append(Line2D([], [], color=_FILTERED, label="filter intervenes"))
        add_legend(ax, handles + [self._crashes] * any(episode.failed for episode in trajectories))
        ax.update_datalim(np.concatenate([points for points, _ in self._episodes]))
        ax.autoscale_view()

    def show(self, steps: int) -> None:
        segments, colours = [], []
        heads: list[np.ndarray] = []
        crashes: list[np.ndarray] = []
        for points, episode in self._episodes:
            n = min(steps, len(episode.g))
            segments += [points[t : t + 2] for t in range(n)]
            colours += [_FILTERED if flag else _FREE for flag in episode.intervened[:n]]
            (crashes if episode.failed and n == len(episode.g) else heads).append(points[n])
        self._lines.set(segments=segments, color=colours)
        self._heads.set_data(*np.reshape(heads, (-1, 2)).T)
        self._crashes.set_data(*np.reshape(crashes, (-1, 2)).T)


def _points(observations: Any, project: Project) -> np.ndarray:
    if callable(project):
        points = np.asarray(project(observations))
    elif isinstance(observations, dict) or max(project) >= observations[0].size:
        raise ContractError(f"The observations have no entries {project}. Pass a function as project=.")
    else:
        points = observations.reshape(len(observations), -1)[:, list(project)]
    if points.shape[1:] != (2,):
        raise ContractError(f"project gave the shape {points.shape}. Give two coordinates for each observation.")
    return points


def plot_trajectories(trajectories: Sequence[Trajectory], project: Project = (0, 1), ax: Axes | None = None) -> Figure:
    """Draw episodes, with the filter's interventions and the failures marked.

    Args:
        trajectories: What `record_trajectories` returned.
        project: The two entries of the observation to draw, or a function from observations to rows of two numbers.
        ax: Matplotlib axes to draw into, such as `plot_value(...).axes[0]`.
    """
    figure, ax = canvas(ax)
    scene = _Scene(trajectories, project, ax)
    scene.show(scene.length)
    return figure


def animate_trajectories(
    trajectories: Sequence[Trajectory],
    path: str | os.PathLike[str],
    project: Project = (0, 1),
    ax: Axes | None = None,
    *,
    frames: int = 60,
    fps: int = 15,
) -> None:
    """Write `plot_trajectories` as a GIF in which the episodes unfold.

    Args:
        trajectories: What `record_trajectories` returned.
        path: The file to write, ending in `.gif`.
        project: The two entries of the observation to draw, or a function from observations to rows of two numbers.
        ax: Matplotlib axes with a backdrop, such as `plot_value(...).axes[0]`.
        frames: The most frames. Longer episodes take several steps in each.
        fps: Frames a second.
    """
    require_counts(frames=frames, fps=fps)
    if Path(path).suffix.lower() != ".gif":
        raise ContractError(f"An animation is written as a GIF. Pass a path that ends in .gif, not {path}.")
    figure, ax = canvas(ax)
    scene = _Scene(trajectories, project, ax)
    steps = np.unique(np.linspace(scene.length, 0, frames).astype(int)).tolist()
    # Laid out once, so that the axes hold still.
    figure.draw_without_rendering()
    figure.set_layout_engine("none")
    FuncAnimation(figure, scene.show, steps).save(path, PillowWriter(fps))  # type: ignore[arg-type]
