"""The README's and the docs' code runs, and the reference is complete."""

import inspect
import math
import re
import runpy
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from stable_baselines3 import PPO
from typer.testing import CliRunner

import safety_sb3 as s3
from safety_sb3 import handover
from safety_sb3.cli import app
from safety_sb3.engine.collection import Collector
from safety_sb3.refinement import budget, procedure
from safety_sb3.verify import certification
from safety_sb3.verify.thresholds import Goal
from tests.benchmarks.runner import TABLES

ROOT = Path(__file__).parents[1]
PAGES = (ROOT / "README.md", *sorted(ROOT.glob("docs/**/*.md")), *sorted(ROOT.glob("plugins/*/README.md")))
# A block with a title is a file. Those of the example plugin are installed by tests/registry/test_discovery.py.
BLOCK = re.compile(r'^```(\w+)(?: title="(.*?)")?\n(.*?)^```', re.DOTALL | re.MULTILINE)
COMMAND = re.compile(r"^safety-sb3 (?!sweep|demo|.*sweeps/)(.*)", re.MULTILINE)
BLOCKS = {str(page.relative_to(ROOT)): BLOCK.findall(page.read_text()) for page in PAGES}
CODE = {
    page: blocks
    for page, blocks in BLOCKS.items()
    if any(language == "python" or (language == "sh" and COMMAND.search(text)) for language, _, text in blocks)
}


def run_commands(block):
    """Those of `safety-sb3`, but for sweeps, which tests/experiments/test_sweeps.py runs. And a C build."""
    for line in COMMAND.findall(block.replace("\\\n", " ")):
        result = CliRunner().invoke(app, shlex.split(line, comments=True))
        assert result.exit_code == 0, (line, result.output)
    if block.startswith("cc "):
        # A machine without CMake still runs the lines before it.
        subprocess.run(["sh", "-ec", block if shutil.which("cmake") else block.partition("cmake")[0]], check=True)


@pytest.mark.parametrize("page", CODE)
def test_the_code_runs(page, tmp_path, monkeypatch):
    """It fails on any exception in a Python block, and on any command that does not exit with 0."""
    setup_learn, train, certify = Collector._setup_learn, s3.train, s3.certify
    monkeypatch.setattr(
        Collector, "_setup_learn", lambda model, steps, *rest: setup_learn(model, min(steps, 1200), *rest)
    )

    def train_briefly(recipe, out, overrides=(), **kwargs):
        return train(s3.load_recipe(recipe, overrides), out, {"steps": 1200, "evaluation.episodes": 4}, **kwargs)

    monkeypatch.setattr(s3, "train", train_briefly, raising=False)
    monkeypatch.setattr(budget, "_FULL_SIZE", 2000)
    monkeypatch.setattr(procedure, "_NOISE", math.inf)
    monkeypatch.setattr(handover, "_UPDATES", 10)
    monkeypatch.setattr(sys, "path", [*sys.path])
    # So little training certifies nothing over a whole episode.
    monkeypatch.setattr(s3, "certify", lambda *args, **kwargs: certify(*args, **kwargs | {"horizon": 1}), raising=False)
    monkeypatch.setattr(certification, "_goal", lambda *_, **__: Goal(0.2, 0.1, 200))
    protect, briefly = s3.protect, {"effort": 0.01, "epsilon": 0.3, "confidence": 0.9, "horizon": 10}
    # A filter that has hardly learned covers no start of a swarm.
    briefly |= {"effort": 0.3, "horizon": 60} if page.endswith("swarm.md") else {}
    monkeypatch.setattr(s3, "protect", lambda *args, **kwargs: protect(*args, **kwargs | briefly), raising=False)
    monkeypatch.chdir(tmp_path)
    names = {}
    for language, title, block in CODE[page]:
        if title and "/" not in title:
            Path(title).write_text(block)
        elif language == "python" and not title:
            exec(block, names)
        elif language == "sh":
            run_commands(block)


def test_a_command_that_fails_is_noticed():
    with pytest.raises(AssertionError, match="no-such-recipe"):
        run_commands("safety-sb3 list\nsafety-sb3 train \\\n  no-such-recipe\n")


def is_ours(cls, name):
    """Whether a method is public, and not an override that its base class describes."""
    return name[0] != "_" and not any(name in vars(base) for base in cls.__mro__[1:])


@pytest.mark.parametrize("name", s3.__all__)
def test_every_public_name_is_in_the_reference_with_its_parameters(name):
    reference = "".join(page.read_text() for page in (ROOT / "docs" / "reference").glob("*.md"))
    assert f"::: safety_sb3.{name}\n" in reference
    public = getattr(s3, name)
    if inspect.isclass(public):
        functions = [
            (f, f.__doc__) for key, f in vars(public).items() if inspect.isfunction(f) and is_ours(public, key)
        ]
        functions += [(vars(public)["__init__"], public.__doc__)] if "__init__" in vars(public) else []
    else:
        functions = [(public, public.__doc__)] if inspect.isfunction(public) else []
    for function, docstring in functions:
        for parameter in inspect.signature(function).parameters.keys() - {"self"}:
            assert f"{parameter}:" in docstring, (function, parameter)


def test_the_reference_shows_no_inner_path():
    reference = "".join(page.read_text() for page in (ROOT / "docs" / "reference").glob("*.md"))
    owners = set(re.findall(r"^::: safety_sb3\.(\w+)\.", reference, re.MULTILINE))
    assert owners - set(s3.__all__) == {"backups", "envs", "sdf", "testing"}


def test_each_benchmark_table_has_one_place():
    markers = re.findall(r"^<!-- (\S+) -->\n\n\|", "".join(page.read_text() for page in PAGES), re.MULTILINE)
    assert sorted(markers) == sorted(TABLES)


def test_a_learners_table_has_the_keywords_of_all_its_bases_with_their_real_defaults():
    table = runpy.run_path(str(ROOT / "docs" / "keyword_tables.py"))["table"]("PPO2P")
    rows = dict(re.findall(r"^\| `(\w+)` \| (.*) \|$", table, re.MULTILINE))
    assert rows.keys() >= {"history", "use_leaderboard", "adaptive_lr", "num_slices", "terminal_type"}
    assert inspect.signature(PPO).parameters.keys() - rows.keys() == {"_init_setup_model"}
    assert rows["gamma"].endswith("`0.9`; for ReachAvoid `0.99`")
