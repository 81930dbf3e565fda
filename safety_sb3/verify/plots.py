"""Pictures of a learned value. Each is drawn into given axes or a new figure, which needs no display."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np
from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.colors import TwoSlopeNorm
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.patches import Patch
from scipy.ndimage import binary_dilation

from safety_sb3.controller import as_controller
from safety_sb3.errors import ContractError, require_counts
from safety_sb3.questions import answer, named_values
from safety_sb3.stepping.batching import AnyEnv
from safety_sb3.stepping.episodes import run_episodes
from safety_sb3.verify.comparison import values_at
from safety_sb3.verify.contests import contest
from safety_sb3.verify.report import rate

_GREY, _GREEN, _BLUE, _PURPLE = "#8c8c8c", "#1a9850", "#2166ac", "#7b3294"
_LIMITS = (_BLUE, "#e66101", "#01857a", "#c51b7d", "#8c510a", "#7f9a00", "#00a6d6")


def canvas(ax: Axes | None) -> tuple[Any, Axes]:
    """The given axes and their figure, or new ones."""
    ax = Figure(figsize=(6, 5.2), layout="constrained").subplots() if ax is None else ax
    return ax.figure, ax


def add_legend(ax: Axes, handles: list[Artist]) -> None:
    """Put a legend under the axes, with what an earlier picture in them had in its own."""
    earlier = [] if (legend := ax.get_legend()) is None else [h for h in legend.legend_handles if h is not None]
    unique = {handle.get_label(): handle for handle in (*earlier, *handles)}
    ax.legend(handles=unique.values(), loc="upper center", bbox_to_anchor=(0.5, -0.13), ncols=2, frameon=False)


def plot_value(
    model: Any,
    low: Sequence[float],
    high: Sequence[float],
    *,
    observe: Callable[[np.ndarray], Any] | None = None,
    g: Callable[[np.ndarray], np.ndarray] | None = None,
    l: Callable[[np.ndarray], np.ndarray] | None = None,
    truth: Any = None,
    threshold: float | None = None,
    labels: Sequence[str] | None = None,
    resolution: int = 200,
    colorbar: bool = True,
    ax: Axes | None = None,
) -> Figure:
    """Draw a slice of a value with its zero contour. If the model has named margins, each one's part has its colour.

    Args:
        model: A learner, a `GridSolution`, or a function from a batch of observations to values.
        low: The slice's lower corner, as a state.
        high: Its upper corner. It differs from `low` in exactly two entries, which are the picture's axes.
        observe: From a batch of states to observations in the env's units; by default they are the same.
        g: From a batch of states to safety margins. The failure set is covered in grey.
        l: From a batch of states to target margins. The target is outlined.
        truth: A `GridSolution` or a function of states, whose boundary is drawn.
        threshold: A further level to draw, such as a certificate's.
        labels: The names of the two axes.
        resolution: The points on each of them.
        colorbar: Whether to add one.
        ax: Matplotlib axes to draw into.
    """
    require_counts(2, resolution=resolution)
    start, end = np.array(low, float, ndmin=1), np.array(high, float, ndmin=1)
    if start.shape != end.shape or len(dims := np.flatnonzero(start != end)) != 2:
        raise ContractError(
            f"A slice has two axes. Pass states low and high that differ in two entries, not {low}, {high}."
        )
    x, y = np.meshgrid(*(np.linspace(start[i], end[i], resolution) for i in dims))
    states = np.tile(start, (resolution, resolution, 1))
    states[..., dims[0]], states[..., dims[1]] = x, y
    margins = np.ones_like(x) if g is None else values_at(g, states)
    # Nothing is learned inside the failure set, so what the networks say there is left out.
    values = np.ma.masked_where(margins < 0, values_at(model, states, observe))
    figure, ax = canvas(ax)
    reach = float(np.abs(values).filled(0).max()) or 1.0
    norm = TwoSlopeNorm(0, min(values.filled(0).min(), -reach / 5), max(values.filled(0).max(), reach / 5))
    mesh = ax.pcolormesh(x, y, values, cmap="RdBu", norm=norm, alpha=0.55, rasterized=True)
    if colorbar:
        figure.colorbar(mesh, ax=ax, label="value").ax.set_yscale("linear")
    handles: list[Artist] = []

    def outline(field: Any, level: float, label: str, colour: str, style: Any = "solid") -> None:
        if (field < level).any() and (field > level).any():
            ax.contour(x, y, field, [level], colors=colour, linestyles=style, linewidths=1.4)
            handles.append(Line2D([], [], color=colour, linestyle=style, label=label))

    at_stake = _limits_at_stake(model, states, observe)
    for name, near in at_stake.items():
        label = "value = 0: " + name.replace("$", r"\$")
        outline(np.ma.masked_where(~near, values), 0, label, _LIMITS[len(handles) % len(_LIMITS)])
    if not at_stake:
        outline(values, 0, "value = 0", _BLUE)
    if threshold is not None:
        outline(values, threshold, f"value = {threshold:.3g}", _PURPLE)
    if truth is not None:
        outline(np.minimum(values_at(truth, states), margins), 0, "true boundary", "black", "dashed")
    if l is not None:
        outline(values_at(l, states), 0, "target", _GREEN)
    if (margins < 0).any():
        ax.contourf(x, y, margins, [-np.inf, 0], colors=_GREY)
        handles.append(Patch(color=_GREY, label="failure set"))
    names = labels or [f"state[{i}]" for i in dims]
    ax.set(xlabel=names[0], ylabel=names[1])
    add_legend(ax, handles)
    return figure


def _limits_at_stake(model: Any, states: np.ndarray, observe: Any) -> dict[str, np.ndarray]:
    """For each named margin, the points of a slice where its value is the lowest, and their neighbours."""
    if not (hasattr(model, "as_controller") and (controller := model.as_controller()).margin_names):
        return {}
    rows = states.reshape(-1, states.shape[-1])
    found = answer(controller, rows if observe is None else observe(rows), partial(named_values, controller))
    lowest = found.argmin(1).reshape(states.shape[:-1])
    return {controller.margin_names[i]: binary_dilation(lowest == i, np.ones((3, 3))) for i in np.unique(lowest)}


def plot_reliability(
    model: Any,
    env: AnyEnv,
    n_episodes: int = 2000,
    seed: int | None = None,
    *,
    adversary: Any = "auto",
    max_ep_steps: int | None = None,
    early_end: str | None = None,
    threshold: float | None = None,
    bins: int = 25,
    ax: Axes | None = None,
) -> Figure:
    """Draw how often the learned controller wins against the value of its start. A perfect value gives a step at 0.

    For a model that was refined with `risk`, a line marks `1 - risk`. If it is calibrated, the curve crosses that at 0.

    Args:
        model: A learner in a margin mode.
        env: An env of any kind, or its id.
        n_episodes: The number of episodes.
        seed: Seeds the env.
        adversary: As in `evaluate`. With `"worst"`, the episodes against all archived ones are pooled.
        max_ep_steps: Ends episodes earlier than the env would.
        early_end: As in `evaluate`.
        threshold: A level to mark, such as a certificate's.
        bins: The number of points, each from equally many episodes, with its exact 95% interval.
        ax: Matplotlib axes to draw into.
    """
    controller = as_controller(model, "plot_reliability", claims=True)
    require_counts(n_episodes=n_episodes, max_ep_steps=max_ep_steps, bins=bins)
    with contest("plot_reliability", model, env, n_episodes, seed) as match:
        acts, port = match.against(adversary), match.open_port(controller.mode)
        played = [run_episodes(port, act, match.value, n_episodes, max_ep_steps, early_end=early_end) for act in acts]
    episodes = np.concatenate(played)
    if not len(episodes := episodes[~np.isnan(episodes["start_value"])]):
        raise ContractError(
            "The model values none of these starts, since it knows nothing of them. Train it on this env."
        )
    groups = np.array_split(episodes[episodes["start_value"].argsort()], min(bins, len(episodes)))
    shares, intervals = (
        np.array(column) for column in zip(*(rate(group["won"], 0.95) for group in groups), strict=True)
    )
    centres = [np.median(group["start_value"]) for group in groups]
    figure, ax = canvas(ax)
    ax.vlines(centres, *intervals.T, color=_BLUE, alpha=0.5)
    handles: list[Artist] = [*ax.plot(centres, shares, "o-", color=_BLUE, markersize=4, label="won, with 95% interval")]
    handles.append(ax.axvline(0, color="black", linestyle="dashed", linewidth=1, label="value = 0"))
    if (risk := controller.traits.risk) is not None:
        handles.append(ax.axhline(1 - risk, color=_GREEN, linewidth=1, label=f"1 - risk = {1 - risk:g}"))
    if threshold is not None:
        handles.append(ax.axvline(threshold, color=_PURPLE, label=f"value = {threshold:.3g}"))
    ax.set(xlabel="value of the start", ylabel="share of episodes won", ylim=(-0.03, 1.03))
    add_legend(ax, handles)
    return figure
