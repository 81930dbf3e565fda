"""A table of the docs."""

import statistics
from collections.abc import Callable
from dataclasses import dataclass


@dataclass(frozen=True)
class Table:
    """`measure(seed=, **row)` gives `{column: (number, format)}`, or a list of such, each after labels of its own."""

    measure: Callable
    rows: list[dict]
    seeds: tuple[int, ...] = (0, 1, 2)


def cell(figures):
    values, style = [value for value, _ in figures], figures[0][1]
    median, low, high = (f"{pick(values):{style}}" for pick in (statistics.median, min, max))
    return median.replace("nan", "none") if low == high else f"{median} ({low} to {high})"


def markdown(results):
    """For pairs of a row and what each of its seeds measured."""
    lines = []
    for row, runs in results:
        for parts in zip(*(run if isinstance(run, list) else [({}, run)] for run in runs), strict=True):
            labels, figures = row | parts[0][0], [part[1] for part in parts]
            cells = [f"{label:,}" if isinstance(label, int) else str(label) for label in labels.values()]
            lines.append(cells + [cell([seed[column] for seed in figures]) for column in figures[0]])
    header = [*labels, *figures[0]]
    return "".join(f"| {' | '.join(line)} |\n" for line in (header, ["---"] * len(header), *lines))
