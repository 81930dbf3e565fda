"""Runs each row of each table over its seeds, and writes medians and ranges into the docs."""

import argparse
import multiprocessing
import os
import re
import tempfile
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path

import torch

from tests.benchmarks import (
    ablations,
    budgets,
    changing,
    cumulative,
    filters,
    from_logs,
    games,
    how_to,
    in_c,
    legs,
    named_margins,
    oracle,
    overheads,
    protecting,
    quadrotor,
    refining,
    rough,
    safe_sets,
    shipped,
    speed,
    store,
    tasks,
    velocity,
    workers,
    zoo,
)
from tests.benchmarks.pictures import PICTURES
from tests.benchmarks.table import markdown

DOCS = Path(__file__).parents[2] / "docs"
MODULES = (
    protecting,
    changing,
    budgets,
    safe_sets,
    refining,
    named_margins,
    ablations,
    speed,
    oracle,
    filters,
    games,
    how_to,
    in_c,
    cumulative,
    overheads,
    tasks,
    quadrotor,
    rough,
    shipped,
    legs,
    from_logs,
    velocity,
    workers,
    zoo,
)
TABLES = {name: table for module in MODULES for name, table in module.TABLES.items()}


def measured(name, row, seed):
    torch.set_num_threads(1)
    return store.once(partial(TABLES[name].measure, seed=seed, **row), name, *row.values(), seed)


def write(name, text):
    for page in (one for one in DOCS.rglob("*.md") if f"<!-- {name} -->" in one.read_text()):
        page.write_text(re.sub(rf"(<!-- {name} -->\n\n)(\|.*\n)*", lambda found: found[1] + text, page.read_text()))
    for picture, draw in PICTURES.get(name, {}).items():
        draw().savefig(DOCS / "images" / f"{picture}.png", dpi=110)
    if name == "swarm":
        changing.animate(DOCS / "images" / "swarm.gif")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("tables", nargs="*", metavar="TABLE", help=f"any of {', '.join(TABLES)}; by default all")
    parser.add_argument("--seeds", nargs="+", type=int, help="other seeds; the page is then left alone")
    parser.add_argument("--rows", default="", metavar="REGEX", help="only rows that match; the page is left alone")
    parser.add_argument("--processes", type=int, default=2)
    parser.add_argument("--keep", metavar="DIR", help="keep results here, and reuse those that are there")
    args = parser.parse_args()
    if unknown := set(args.tables) - set(TABLES):
        parser.error(f"no table is named {', '.join(unknown)}; choose from {', '.join(TABLES)}")

    with tempfile.TemporaryDirectory() as scratch:
        os.makedirs(folder := args.keep or scratch, exist_ok=True)
        os.environ |= {store.FOLDER: folder, "OMP_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1"}
        for name in args.tables or TABLES:
            rows = [row for row in TABLES[name].rows if re.search(args.rows, " ".join(map(str, row.values())))]
            # A pool for each table, so that one table's peers and memory are gone before the next.
            with ProcessPoolExecutor(args.processes, multiprocessing.get_context("spawn")) as pool:
                jobs = [[pool.submit(measured, name, row, s) for s in args.seeds or TABLES[name].seeds] for row in rows]
                results = [(row, [job.result() for job in seeds]) for row, seeds in zip(rows, jobs, strict=True)]
            if results:
                print(f"\n{name}\n\n{markdown(results)}", flush=True)
            if not (args.seeds or args.rows):
                write(name, markdown(results))
