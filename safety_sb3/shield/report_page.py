"""A `ProtectionReport` as one HTML page."""

import base64
import io
import os
from html import escape
from itertools import cycle
from typing import Any

import numpy as np
from matplotlib.figure import Figure
from matplotlib.ticker import PercentFormatter

from safety_sb3.files.atomic import write_atomically

_ALONE, _FILTERED, _STEPS_IN, _CRASH = "#969696", "#2166ac", "#ff7f00", "#d7191c"
_MOST_LIMITS = 12
_ABOVE: Any = {"frameon": False, "ncols": 3, "loc": "lower center", "bbox_to_anchor": (0.5, 1)}
_STYLE = "body{font-family:sans-serif;max-width:62em;margin:2em auto;padding:0 1em}img{max-width:100%}"
_STYLE += "th{text-align:left;padding-right:2em}pre{white-space:pre-wrap}"


def draw(report: Any) -> Figure:
    """Failures and score against the threshold, one episode, and which limit was at stake."""
    figure = Figure(figsize=(10, 6.5), layout="constrained")
    (failures, scores), (episode, limits) = figure.subplots(2, 2)
    _draw_trials(report, failures, scores)
    _draw_episode(report.episode, episode)
    _draw_limits(report, limits)
    return figure


def _draw_trials(report: Any, failures: Any, scores: Any) -> None:
    has_return = report.chosen.task_return is not None
    score = ("task_return", "task return") if has_return else ("action_change", "change to the driver's actions")
    for ax, (name, label) in ((failures, ("failure_rate", "failures")), (scores, score)):
        # Hollow marks of different shapes, since the trials often coincide.
        for rule, mark in zip(dict.fromkeys(one.rule for one in report.trials), cycle("s^vDP")):
            points = sorted((one.threshold, getattr(one, name)) for one in report.trials if one.rule == rule)
            ax.plot(*zip(*points, strict=True), marker=mark, mfc="none", linewidth=1, label=rule)
        ax.plot(report.chosen.threshold, getattr(report.chosen, name), "ko", ms=13, mfc="none", label="chosen")
        if report.alone is not None:
            ax.axhline(getattr(report.alone, name), color=_ALONE, linestyle="--", label="driver alone")
        ax.margins(y=0.1)
        ax.set(xlabel="threshold", ylabel=label, xlim=(0, 1.15 * max(one.threshold for one in report.trials)))
    failures.yaxis.set_major_formatter(PercentFormatter(1))
    failures.legend(**_ABOVE)


def _draw_episode(episode: dict[str, list[float]], ax: Any) -> None:
    for name, colour in (("alone", _ALONE), ("filtered", _FILTERED)):
        ax.plot(np.arange(len(margins := episode.get(name, []))) + 1, margins, color=colour, label=name)
        if margins and margins[-1] < 0:
            ax.plot(len(margins), margins[-1], "X", color=_CRASH)
    if any(steps := episode.get("intervened", [])):
        band = {"transform": ax.get_xaxis_transform(), "color": _STEPS_IN, "alpha": 0.15, "linewidth": 0}
        ax.stairs(steps, np.arange(len(steps) + 1), fill=True, label="filter steps in", **band)
    ax.axhline(0, color=_CRASH, linewidth=0.8)
    ax.set(xlabel="step", ylabel="margin g")
    ax.legend(**_ABOVE)


def _draw_limits(report: Any, ax: Any) -> None:
    own, alone = report.chosen.at_stake, report.alone.at_stake if report.alone else {}
    names = sorted(own, key=lambda name: -own[name] - alone.get(name, 0))[:_MOST_LIMITS]
    for shares, offset, colour, label in ((alone, -0.2, _ALONE, "alone"), (own, 0.2, _FILTERED, "filtered")):
        widths = [shares.get(name, 0) for name in names]
        ax.barh(np.arange(len(names)) + offset, widths, 0.4, color=colour, label=label)
    ax.legend(**_ABOVE)
    ax.set_yticks(range(len(names)), names, parse_math=False)
    ax.set(xlabel="episodes in which this limit was the nearest", ylim=(max(len(names), 4) - 0.4, -0.6))
    ax.xaxis.set_major_formatter(PercentFormatter(1))


def write_page(report: Any, path: str | os.PathLike[str]) -> None:
    """`ProtectionReport.save_html`."""
    rows = "".join(f"<tr><th>{escape(name)}</th><td>{escape(text)}</td></tr>" for name, text in report.rows().items())
    body = [f"<h1>Safety filter</h1><table>{rows}</table>", *(f"<p>{escape(note)}</p>" for note in report.notes)]
    if report.chosen is not None:
        draw(report).savefig(picture := io.BytesIO(), format="png", dpi=110)
        source = f"data:image/png;base64,{base64.b64encode(picture.getvalue()).decode()}"
        body.append(f'<img src="{source}" alt="Failures and score against the threshold, an episode, and the limits">')
    body.append(f"<h2>Certificate</h2><pre>{escape(report.certificate or 'It has none.')}</pre>")
    head = f'<meta charset="utf-8"><title>Safety filter</title><style>{_STYLE}</style>'
    with write_atomically(path) as file:
        file.write(f'<!doctype html><html lang="en"><head>{head}</head><body>{"".join(body)}</body></html>'.encode())
