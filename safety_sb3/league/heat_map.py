"""The picture of a payoff matrix."""

import numpy as np
from matplotlib.figure import Figure


def draw_heat_map(rows: list[str], columns: list[str], scores: np.ndarray) -> Figure:
    """The scores as coloured cells with their numbers."""
    figure = Figure(figsize=(3.5 + 0.8 * len(columns), 2 + 0.5 * len(rows)), layout="constrained")
    axes = figure.subplots()
    image = axes.imshow(scores, cmap="Blues", aspect="auto")
    for (i, j), score in np.ndenumerate(scores):
        is_dark = score - scores.min() > 0.6 * np.ptp(scores)
        axes.text(j, i, f"{score:.3g}", ha="center", va="center", color="white" if is_dark else "black")
    axes.set_xticks(range(len(columns)), columns, rotation=30, ha="right", parse_math=False)
    axes.set_yticks(range(len(rows)), rows, parse_math=False)
    axes.set(xlabel="disturbance", ylabel="control, best first")
    figure.colorbar(image, label="the control's score")
    return figure
