"""Pictures of safe sets."""

import numpy as np
from matplotlib.colors import ListedColormap
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.patches import Patch

from safety_sb3.verify.closed_form import Comparison

PICTURE_SUFFIXES = (".png", ".pdf", ".svg", ".jpg")

_COLOURS = {
    "unsafe": "#f1f1f1",
    "safe": "#8fbcdb",
    "unsafe, but called safe": "#d7191c",
    "safe, but called unsafe": "#fdae61",
}


def draw_comparison(comparison: Comparison) -> Figure:
    """The learned safe set with its errors marked, beside the true one."""
    figure = Figure(figsize=(9, 4.6), layout="constrained")
    learned, true = figure.subplots(1, 2, sharex=True, sharey=True)
    position, velocity = np.moveaxis(comparison.states, -1, 0)
    verdicts = np.select([comparison.falsely_safe, comparison.falsely_unsafe, comparison.truth >= 0], [2, 3, 1])
    panels = (
        (learned, verdicts, f"Learned safe set: {comparison.agreement:.1%} agreement"),
        (true, (comparison.truth >= 0).astype(int), "True safe set (closed form)"),
    )
    for axes, classes, title in panels:
        axes.pcolormesh(position, velocity, classes, cmap=ListedColormap(list(_COLOURS.values())), vmin=-0.5, vmax=3.5)
        axes.contour(position, velocity, comparison.truth, levels=[0], colors="black", linewidths=0.8)
        axes.set(title=title, xlabel="position (the walls are the left and right edges)")
    learned.set_ylabel("velocity")
    handles = [Patch(facecolor=colour, edgecolor="grey", label=label) for label, colour in _COLOURS.items()]
    boundary = Line2D([], [], color="black", linewidth=0.8, label="true boundary")
    figure.legend(handles=[*handles, boundary], loc="outside lower center", ncols=5, frameon=False)
    return figure
