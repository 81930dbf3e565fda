import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from matplotlib.image import imread
from typer.testing import CliRunner

from safety_sb3.cli import app
from safety_sb3.envs import DoubleIntegrator
from tests.benchmarks.filters import compare_with_closed_form

ROOT = Path(__file__).parents[2]


def run(*command, **kwargs):
    result = subprocess.run([str(part) for part in command], capture_output=True, text=True, **kwargs)
    assert result.returncode == 0, result.stderr
    return result.stdout


def test_help_does_not_import_torch():
    code = "import sys, safety_sb3.cli as c; c.app(['--help'], standalone_mode=False); print('torch' in sys.modules)"
    output = run(sys.executable, "-c", code)
    assert "demo" in output
    assert output.endswith("False\n")


def test_the_comparison_counts_each_kind_of_error():
    system = DoubleIntegrator()
    assert compare_with_closed_form(system.true_value, system).agreement > 0.9999
    optimist = compare_with_closed_form(lambda obs: np.ones(len(obs)), system)
    # The safe set's area is 16/3, in a box of 2 by 4.4.
    assert optimist.agreement == pytest.approx(16 / 3 / 8.8, abs=0.002)
    assert (optimist.falsely_safe.mean(), optimist.falsely_unsafe.mean()) == pytest.approx((1 - optimist.agreement, 0))


@pytest.mark.parametrize("out", ["picture.txt", "absent/picture.png"])
def test_a_bad_path_is_refused_before_the_work(out, tmp_path):
    result = CliRunner().invoke(app, ["demo", "--out", str(tmp_path / out)])
    assert result.exit_code == 2
    assert "pilot" not in result.output


@pytest.mark.parametrize("source", ["wheel", "git"])
def test_the_demo_runs_when_installed_outside_the_checkout(source, tmp_path):
    project, site, elsewhere = tmp_path / "project", tmp_path / "site", tmp_path / "elsewhere"
    shutil.copytree(ROOT / "safety_sb3", project / "safety_sb3", ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("pyproject.toml", "README.md", "LICENSE", ".gitignore"):
        shutil.copy(ROOT / name, project)
    if source == "wheel":
        run(sys.executable, "-m", "hatchling", "build", "--target", "wheel", cwd=project)
        (requirement,) = (project / "dist").glob("*.whl")
    else:
        for command in ("init", "add .", "-c user.name=test -c user.email=test@localhost commit --no-gpg-sign -m test"):
            run("git", *command.split(), cwd=project)
        requirement = f"git+{project.as_uri()}"
    offline = "--no-deps", "--no-index", "--no-build-isolation"
    run(sys.executable, "-m", "pip", "install", *offline, "--target", site, requirement)
    elsewhere.mkdir()
    installed = {"cwd": elsewhere, "env": os.environ | {"PYTHONPATH": str(site)}}
    assert run(sys.executable, "-c", "import safety_sb3; print(safety_sb3.__file__)", **installed).startswith(str(site))
    assert (site / "safety_sb3" / "py.typed").exists()
    assert "SafetySAC1P" in run(site / "bin" / "safety-sb3", "list", "--names", **installed)
    if source == "git":
        # It installs the same files, and the demo takes a minute.
        return
    output = run(site / "bin" / "safety-sb3", "demo", "--steps", 5000, **installed)
    assert re.search(r"failures +\d+\.\d%.*\n +score kept +\d+\.\d%.*\n +steps used +[\d,]+ .*\n$", output)
    assert imread(elsewhere / "safe_set.png").std() > 0.05
